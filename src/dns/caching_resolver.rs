//! A resolver behind a cache and a limit on queries.

use std::io;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::cache::Cache;
use super::lookup::{DEFERS_AAAA, DynResolve};
use super::pending::{LookupState, LookupWaiter, PendingLookups};
use super::query_limiter::{QueryKey, QueryLimiter};
use crate::limits::Limiter;
use crate::report::{Cause, ErrorKind, Fault, Phase, Recorder};
use crate::runtime::{Deadline, lock, poll_once};
use crate::url::Origin;

pub(crate) const DEFAULT_MAX_TTL: Duration = Duration::from_secs(30);
/// The default of dnsmasq's `dns-forward-max`.
pub(crate) const DEFAULT_DNS_CAPACITY: usize = 150;
/// A lookup with no tenant holds its permit only this long. That still spreads a burst, and one
/// caller's unanswered names do not stop the whole application's lookups.
const NO_TENANT_PERMIT_TTL: Duration = Duration::from_millis(100);

/// The one message for a blocked name, an unknown name and a failed lookup, so that nobody can tell
/// which internal names exist. Some resolvers answer SERVFAIL for a name that they do not know.
pub(crate) const UNKNOWN_OR_BLOCKED: &str =
    "the host could not be resolved, or is not a public host that may be called";

pub(crate) struct CachingResolver {
    resolver: Box<dyn DynResolve>,
    cache: Mutex<Cache>,
    lookups: PendingLookups,
    a_limiter: QueryLimiter,
    aaaa_limiter: QueryLimiter,
    socket_limiter: Limiter<Origin>,
}

impl CachingResolver {
    /// `capacity` is the number of unanswered queries that the nameserver can hold.
    pub(crate) fn new(
        resolver: Box<dyn DynResolve>,
        max_ttl: Duration,
        capacity: usize,
        socket_limiter: Limiter<Origin>,
    ) -> Self {
        Self {
            resolver,
            cache: Mutex::new(Cache::new(max_ttl)),
            lookups: PendingLookups::default(),
            a_limiter: QueryLimiter::new(capacity.div_ceil(2)),
            aaaa_limiter: QueryLimiter::new(capacity.div_ceil(2)),
            socket_limiter,
        }
    }

    /// Returns the addresses of an origin's host if they need no lookup: a literal, or cached.
    pub(crate) fn get_cached(
        self: &Arc<Self>,
        origin: &Origin,
        tenant: Option<&Arc<str>>,
    ) -> Option<Resolution> {
        if let Some(literal) = origin.address() {
            return Some(Resolution {
                addresses: Arc::new([literal]),
                pending_family: None,
            });
        }
        let cached = lock(&self.cache).get(origin.host(), Instant::now())?;
        Some(Resolution {
            pending_family: (cached.is_partial)
                .then(|| self.create_pending_family(origin, tenant, &cached.addresses, None)),
            addresses: cached.addresses,
        })
    }

    pub(crate) fn count_cached_names(&self) -> usize {
        lock(&self.cache).len()
    }

    /// Returns the addresses of an origin's host. A name that does not exist has none.
    pub(crate) async fn look_up(
        self: &Arc<Self>,
        origin: &Origin,
        tenant: Option<&Arc<str>>,
        deadline: &mut Deadline,
        recorder: &mut Recorder,
    ) -> Result<Resolution, Cause> {
        let waiter = self.join_lookup(origin, tenant, false);
        let scheduled = waiter.wait_until(|state| !matches!(state, LookupState::New));
        deadline.run(scheduled).await?;
        recorder.enter_phase(Phase::Queue);
        let started = waiter.wait_until(|state| !matches!(state, LookupState::Queued));
        deadline.wait_in_queue(started).await?;
        recorder.enter_phase(Phase::Resolve);
        let result = waiter.wait_until(LookupState::has_result);
        let (resolved, is_aaaa_deferred) = match deadline.run(result).await? {
            Some(LookupState::Resolved(resolved, is_deferred)) => (resolved, is_deferred),
            Some(LookupState::Failed(error)) => return Err(Cause::from_io(error, LookupError)),
            _ => return Err(LookupError(io::Error::other("the resolver panicked").into()).into()),
        };
        let waiter = (!is_aaaa_deferred).then_some(waiter);
        Ok(Resolution {
            pending_family: (resolved.is_partial)
                .then(|| self.create_pending_family(origin, tenant, &resolved.addresses, waiter)),
            addresses: resolved.addresses,
        })
    }

    /// If there is no `waiter` for a running lookup, a new one starts when the result is polled.
    fn create_pending_family(
        self: &Arc<Self>,
        origin: &Origin,
        tenant: Option<&Arc<str>>,
        known: &Arc<[IpAddr]>,
        waiter: Option<LookupWaiter>,
    ) -> PendingFamily {
        let (this, origin, tenant, known) =
            (self.clone(), origin.clone(), tenant.cloned(), known.clone());
        PendingFamily(Box::pin(async move {
            let waiter = waiter.unwrap_or_else(|| this.join_lookup(&origin, tenant.as_ref(), true));
            waiter.wait_for_new_addresses(&known).await
        }))
    }

    fn join_lookup(
        self: &Arc<Self>,
        origin: &Origin,
        tenant: Option<&Arc<str>>,
        requires_aaaa: bool,
    ) -> LookupWaiter {
        let key = QueryKey {
            tenant: tenant.cloned(),
            name: origin.host().into(),
        };
        self.lookups
            .join_or_start(key.clone(), requires_aaaa, |state| {
                (self.clone()).run_lookup(key, origin.clone(), requires_aaaa, state)
            })
    }

    /// Runs one lookup from start to end. It is cancelled as soon as no request is waiting for it.
    ///
    /// Only the A query waits for a permit. If the tenant has none to spare for the AAAA query, for
    /// example because those go unanswered, that is deferred until the IPv4 addresses fail.
    async fn run_lookup(
        self: Arc<Self>,
        key: QueryKey,
        origin: Origin,
        requires_aaaa: bool,
        state: watch::Sender<LookupState>,
    ) {
        let mut acquire = pin!(self.a_limiter.acquire_permit(&key));
        let mut a_permit = poll_once(&mut acquire);
        if a_permit.is_none() {
            state.send_replace(LookupState::Queued);
            a_permit = Some(acquire.await);
        }
        let mut release_a_permit = || {
            self.a_limiter.remove_query(&key);
            a_permit = None;
        };
        let aaaa_permit = self.aaaa_limiter.try_acquire_permit(&key);
        let is_aaaa_deferred = aaaa_permit.is_none() && !requires_aaaa;
        // The request's own permit covers one socket.
        let mut second_socket = self
            .socket_limiter
            .create_permit(key.tenant.as_ref(), origin);
        second_socket.set_units(usize::from(!is_aaaa_deferred));

        state.send_replace(LookupState::Started);
        let started_at = Instant::now();
        let publish = |lookup| {
            let resolved = lock(&self.cache).insert(&key.name, lookup, started_at);
            state.send_replace(LookupState::Resolved(resolved, is_aaaa_deferred));
        };
        let mut resolve =
            pin!(DEFERS_AAAA.scope(is_aaaa_deferred, self.resolver.resolve_boxed(&key.name)));
        let mut early_result = None;
        if key.tenant.is_none() {
            self.a_limiter.remove_query(&key);
            early_result = timeout(NO_TENANT_PERMIT_TTL, &mut resolve).await.ok();
            release_a_permit();
        }
        let result = match early_result {
            Some(result) => result,
            None => resolve.await,
        };

        let error_kind = match result {
            Ok(lookup) => {
                let pending_query = (lookup.pending_query.clone()).filter(|_| !is_aaaa_deferred);
                if aaaa_permit.is_some() && lookup.addresses.iter().any(IpAddr::is_ipv4) {
                    release_a_permit();
                }
                publish(lookup);
                match pending_query {
                    Some(query) => query.0.await.map(publish).err(),
                    None => None,
                }
            }
            Err(error) => {
                let kind = error.kind();
                state.send_replace(LookupState::Failed(Arc::new(error)));
                Some(kind)
            }
        };
        // After a timeout, as after a cancellation, the nameserver may still hold a query.
        if error_kind != Some(io::ErrorKind::TimedOut) {
            release_a_permit();
            self.aaaa_limiter.remove_query(&key);
        }
    }
}

/// What is known of a host's addresses.
pub(crate) struct Resolution {
    pub(crate) addresses: Arc<[IpAddr]>,
    /// Set if the query for one address family has failed, or has not been answered yet.
    pub(crate) pending_family: Option<PendingFamily>,
}

/// A future for all the addresses, when only IPv4 or only IPv6 ones have arrived so far. It returns
/// `None` if the other family adds no address.
///
/// It has no deadline of its own, and it keeps its lookup running until it is dropped.
pub(crate) struct PendingFamily(Pin<Box<dyn Future<Output = AllAddresses> + Send + Sync>>);

type AllAddresses = Option<Arc<[IpAddr]>>;

impl Future for PendingFamily {
    type Output = AllAddresses;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{UNKNOWN_OR_BLOCKED}")]
struct LookupError(#[source] Arc<io::Error>);

impl Fault for LookupError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Dns
    }

    fn is_transient(&self) -> bool {
        true
    }
}
