//! The default resolver: the hosts file, and then the nameservers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::{Either, select};
use futures_util::{FutureExt, TryFutureExt};
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use tokio::time::timeout;

use self::config::Config;
use self::nameservers::{Nameservers, select_error};
use self::records::Records;
use self::settings::Settings;
use super::lookup::{DEFERS_AAAA, Lookup, PendingQuery, Resolve};
use crate::runtime::{ConfigError, PeriodicSnapshot};

mod config;
mod nameservers;
mod records;
mod settings;
mod transport;

/// A client's default resolver. It answers as glibc does, but without search domains.
///
/// Wrap it to override some names and leave the others to the system:
///
/// ```
/// use std::{io, time::Duration};
/// use egress_guard::{Client, Lookup, Resolve, SystemResolver};
///
/// struct Staging(SystemResolver);
///
/// impl Resolve for Staging {
///     async fn resolve(&self, name: &str) -> io::Result<Lookup> {
///         match name {
///             "api.example.com" => Ok(Lookup::new([[93, 184, 215, 14].into()], Duration::MAX)),
///             _ => self.0.resolve(name).await,
///         }
///     }
/// }
///
/// let client = Client::builder().resolver(Staging(SystemResolver::new()?)).build()?;
/// # Ok::<(), egress_guard::ConfigError>(())
/// ```
///
/// It works on any number of tokio runtimes. The cache and the limits on lookups belong to the
/// client, so they do not apply if you call it directly. See the manual's page on DNS.
#[derive(Clone)]
pub struct SystemResolver {
    settings: Arc<PeriodicSnapshot<Arc<Settings>>>,
    /// Overrides the nameservers in `settings`.
    custom_nameservers: Option<Arc<Nameservers>>,
}

impl SystemResolver {
    /// Uses the system's hosts file and nameservers, and follows changes to them.
    ///
    /// This reads both immediately, and needs no runtime. It fails only if it cannot start the
    /// background thread that rereads them.
    pub fn new() -> Result<Self, ConfigError> {
        let settings = Settings::get_shared_snapshot().map_err(|error| {
            let problem = format!("cannot watch the system's DNS settings: {error}");
            ConfigError::setting("resolver", problem)
        })?;
        Ok(Self {
            settings,
            custom_nameservers: None,
        })
    }

    /// Uses the system's hosts file, and then these nameservers in order. At least one is needed.
    pub fn with_nameservers(
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Result<Self, ConfigError> {
        let servers = Vec::from_iter(addresses);
        if servers.is_empty() {
            return Err(ConfigError::setting("nameservers", "the list is empty"));
        }
        Ok(Self {
            custom_nameservers: Some(Nameservers::new(Config::new(servers))),
            ..Self::new()?
        })
    }

    fn select_nameservers<'a>(&'a self, settings: &'a Settings) -> &'a Arc<Nameservers> {
        (self.custom_nameservers.as_ref()).unwrap_or(&settings.nameservers)
    }
}

impl Resolve for SystemResolver {
    async fn resolve(&self, name: &str) -> io::Result<Lookup> {
        let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
        // Labels given as bytes are not validated, so names with underscores work.
        let name = Name::from_labels(name.split('.').map(str::as_bytes));
        let name = name.map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;

        let settings = self.settings.get();
        let invalidation = settings.invalidation.clone();
        let build_lookup = move |records: Records, pending_query| Lookup {
            addresses: records.addresses,
            ttl: records.ttl.unwrap_or_default(),
            pending_query,
            invalidation: Some(invalidation.clone()),
        };
        if let Some(addresses) = settings.find_static_addresses(&name) {
            let ttl = Some(Duration::MAX);
            return Ok(build_lookup(Records { addresses, ttl }, None));
        }

        let nameservers = self.select_nameservers(&settings);
        let [v4, v6] = [RecordType::A, RecordType::AAAA].map(|record_type| {
            let query = Query::query(name.clone(), record_type);
            nameservers.clone().resolve_query(query).boxed()
        });
        if nameservers.config.no_aaaa {
            return Ok(build_lookup(v4.await?, None));
        }
        let (first, slower_query, grace_period) = match DEFERS_AAAA.try_get() {
            Ok(true) => (Ok(v4.await?), v6, None),
            _ => match select(v4, v6).await {
                Either::Left((v4, v6)) => (v4, v6, Some(AAAA_GRACE_PERIOD)),
                Either::Right((v6, v4)) => (v6, v4, Some(A_GRACE_PERIOD)),
            },
        };
        match first {
            Ok(first) if !first.addresses.is_empty() => {
                let mut partial = build_lookup(first.clone(), None);
                let merge = move |second| build_lookup(first.merge(second), None);
                let pending_query = PendingQuery::new(slower_query.map_ok(merge));
                if let Some(grace_period) = grace_period
                    && let Ok(Ok(complete)) = timeout(grace_period, pending_query.0.clone()).await
                {
                    return Ok(complete);
                }
                partial.pending_query = Some(pending_query);
                Ok(partial)
            }
            _ => match (first, slower_query.await) {
                (Ok(first), Ok(second)) => Ok(build_lookup(first.merge(second), None)),
                (Err(error), Ok(second)) if !second.addresses.is_empty() => {
                    let failed_query = PendingQuery::new(async { Err(error) });
                    Ok(build_lookup(second, Some(failed_query)))
                }
                // The family that failed may have had addresses, so this is not "no such name".
                (Ok(_), Err(error)) | (Err(error), Ok(_)) => Err(error),
                (Err(first), Err(second)) => Err(select_error(first, second)),
            },
        }
    }
}

impl fmt::Debug for SystemResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = self.settings.get();
        let config = &self.select_nameservers(&settings).config;
        f.debug_tuple("SystemResolver").field(config).finish()
    }
}

/// How long to wait for the AAAA answer once IPv4 addresses have arrived.
const AAAA_GRACE_PERIOD: Duration = Duration::from_millis(250);
/// How long to wait for the A answer once IPv6 addresses have arrived. Many machines cannot use
/// IPv6 at all, so this is long enough for one retransmission.
const A_GRACE_PERIOD: Duration = Duration::from_millis(500);
