//! Turns the settings into a client.

use std::mem;
use std::sync::Arc;

use http::HeaderValue;
use http::header::{ACCEPT, ACCEPT_ENCODING, USER_AGENT};

use super::ClientBuilder;
use crate::client::api::Client;
use crate::client::handle::{ClientHandle, SharedResources};
use crate::connect::{Dialer, FailedAddressCache, SocketFactory};
use crate::dns::{CachingResolver, DEFAULT_DNS_CAPACITY, DEFAULT_MAX_TTL, SystemResolver};
use crate::guard::{AddressChecker, Guard, Interfaces};
use crate::limits::{CpuLimiter, LimitRules, Limiter, Resource};
use crate::policy::HostList;
use crate::pool::Pool;
use crate::runtime::{ConfigError, get_descriptor_limit};
use crate::tls::{SessionCache, TlsConfig};

const DEFAULT_BODY_BUDGET: usize = 512 << 20;
const DEFAULT_USER_AGENT: &str = concat!("egress-guard/", env!("CARGO_PKG_VERSION"));

impl Client {
    /// A client with the defaults, which are safe for any URL.
    ///
    /// It fails if this machine's DNS configuration or addresses cannot be read, or if no crypto
    /// provider is available.
    pub fn new() -> Result<Self, ConfigError> {
        Self::builder().build()
    }

    /// Returns a builder that starts with the default settings.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }
}

impl ClientBuilder {
    /// Checks the settings and makes the client.
    pub fn build(mut self) -> Result<Client, ConfigError> {
        self.validate()?;
        let proxy_bypass = Arc::new(mem::take(&mut self.proxy_bypass));
        let checker = self.create_address_checker(&proxy_bypass)?;
        let (sockets, interfaces) = self.create_socket_factory()?;
        let resolver = match (self.resolver, self.nameservers) {
            (Some(resolver), _) => resolver,
            (None, Some(addresses)) => Box::new(SystemResolver::with_nameservers(addresses)?),
            (None, None) => Box::new(SystemResolver::new()?),
        };
        let descriptors = self.descriptors.unwrap_or_else(get_descriptor_limit);
        // A quarter of the descriptors is left for the rest of the application.
        let socket_limiter = Limiter::new(LimitRules {
            resource: Resource::Sockets,
            capacity: descriptors - descriptors / 4,
            caps: self.request_caps,
        });
        let max_ttl = self.dns_max_ttl.unwrap_or(DEFAULT_MAX_TTL);
        let capacity = self.dns_capacity.unwrap_or(DEFAULT_DNS_CAPACITY);
        let dns = CachingResolver::new(resolver, max_ttl, capacity, socket_limiter.clone());
        let dns = Arc::new(dns);
        let body_budget = self.body_budget.unwrap_or(DEFAULT_BODY_BUDGET).max(1);
        // Some servers reject a request that has no `Accept`. Leaving out `Accept-Encoding` would
        // tell the server that any compression is acceptable.
        for (name, value) in [
            (USER_AGENT, DEFAULT_USER_AGENT),
            (ACCEPT, "*/*"),
            (ACCEPT_ENCODING, "identity"),
        ] {
            self.headers
                .set_default(name, HeaderValue::from_static(value));
        }

        let shared = SharedResources {
            default_headers: self.headers,
            cross_origin_headers: self.cross_origin_headers,
            dialer: Dialer {
                sockets,
                socket_limiter,
                proxy: self.proxy,
                proxy_bypass,
                resolver: dns.clone(),
                sessions: Arc::new(SessionCache::new()),
                failed_addresses: FailedAddressCache::new(),
            },
            pool: Pool::new(self.pool, descriptors),
            memory_limiter: Limiter::new(LimitRules::new(Resource::Memory, body_budget)),
            observer: self.observer,
        };
        Ok(Client(Arc::new(ClientHandle {
            shared: Arc::new(shared),
            tenant: None,
            cpu_limiter: CpuLimiter::new(),
            settings: self.settings,
            guard: Guard::new(self.policy, dns, interfaces, checker),
            tls: self.tls.map_or_else(|| TlsConfig::builder().build(), Ok)?,
        })))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        self.settings.validate()?;
        for (name, value) in [
            ("nameservers", self.nameservers.as_ref().map(Vec::len)),
            ("dns_capacity", self.dns_capacity),
            ("max_in_flight", self.request_caps.total),
            ("max_in_flight_per_tenant", self.request_caps.per_tenant),
            ("max_in_flight_per_origin", self.request_caps.per_key),
        ] {
            if value == Some(0) {
                let reason = "it must be at least 1, but is 0";
                return Err(ConfigError::setting(name, reason));
            }
        }
        if self.descriptors.is_some_and(|max| max < 2) {
            return Err(ConfigError::setting(
                "max_descriptors",
                "it must be at least 2",
            ));
        }
        self.config_error.clone().map_or(Ok(()), Err)
    }

    fn create_address_checker(
        &self,
        bypass: &Arc<HostList>,
    ) -> Result<AddressChecker, ConfigError> {
        match (&self.proxy, self.trusts_proxy) {
            (None, true) => Err(ConfigError::setting(
                "trust_proxy_to_check_addresses",
                "it needs a `proxy`",
            )),
            (Some(_), true) => Ok(AddressChecker::Proxy {
                except: bypass.clone(),
            }),
            (Some(proxy), false) if proxy.expects_names() => Err(ConfigError::setting(
                "proxy",
                "with socks5h://, no name's addresses would be checked here: write socks5://, or \
                 set `trust_proxy_to_check_addresses` if the proxy checks them",
            )),
            (_, false) => Ok(AddressChecker::Client),
        }
    }

    fn create_socket_factory(&self) -> Result<(SocketFactory, Interfaces), ConfigError> {
        #[cfg(feature = "testing")]
        if let Some(network) = &self.network {
            let interfaces = Interfaces::fixed(crate::testing::Network::CLIENT_ADDRESS);
            return Ok((SocketFactory::Memory(network.clone()), interfaces));
        }

        for &source in &self.sources {
            SocketFactory::check_source(source).map_err(|error| {
                ConfigError::setting("local_address", format!("cannot bind {source}: {error}"))
            })?;
        }
        let interfaces = Interfaces::of_this_machine().map_err(|error| {
            ConfigError::new(format!("cannot list this machine's addresses: {error}"))
        })?;
        let sources = self.sources.clone();
        Ok((SocketFactory::Real { sources }, interfaces))
    }
}
