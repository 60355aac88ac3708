//! The settings that stay fixed while a proxy runs.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use egress_guard::{ConfigError, IpNet};

use crate::rules::Rules;

/// Where a [`Server`](crate::Server) listens, which clients it serves, and its limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The proxy's address. The default is 127.0.0.1:4750.
    pub listen: SocketAddr,
    /// Where to serve `/healthz` and `/metrics`. It is off by default.
    pub admin: Option<SocketAddr>,
    /// If this is not empty, only clients in these networks are served.
    pub client_networks: Vec<IpNet>,
    /// The size limits, concurrency limits and timeouts.
    pub limits: Limits,
}

impl Config {
    /// Fails if this would be an open proxy: one that listens on an address other than loopback,
    /// with neither tokens nor client networks. It also fails if the enforced policy restricts any
    /// tenant, and a client could match no tenant's table.
    pub fn check(&self, rules: &Rules) -> Result<(), SetupError> {
        let is_local = self.listen.ip().to_canonical().is_loopback();
        if !is_local && rules.tokens.is_none() && self.client_networks.is_empty() {
            return Err(SetupError::OpenToAll(self.listen));
        }
        match &rules.tokens {
            Some(tokens) => rules
                .policy
                .check_tenant_coverage(tokens.tenants().map(Some)),
            None => rules.policy.check_tenant_coverage([None]),
        }
        .map_err(SetupError::UncoveredTenant)
    }

    pub(crate) fn allows_client(&self, client: IpAddr) -> bool {
        let networks = &self.client_networks;
        networks.is_empty() || networks.iter().any(|network| network.contains(&client))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 4750).into(),
            admin: None,
            client_networks: Vec::new(),
            limits: Limits::default(),
        }
    }
}

/// The proxy's own limits. The deadline and size caps of its [`Client`](egress_guard::Client) also
/// apply to forwarded requests.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The maximum size of a request line and its headers. The default is 64 KiB.
    pub max_head_bytes: usize,
    /// The time for a client to send its request line and headers, counted from when it connects. A
    /// later request on the connection has at least as long from its first byte. The default is
    /// 10 s.
    pub head_timeout: Duration,
    /// The time to resolve the name and connect. For a forwarded request it includes any TLS
    /// handshake. The default is 10 s.
    pub connect_timeout: Duration,
    /// How long a tunnel may go without transferring a byte, a client without reading any of its
    /// response, or a keep-alive connection without a request. The default is 1 hour.
    pub idle_timeout: Duration,
    /// How long a tunnel may stay open. The default is 24 hours.
    pub tunnel_timeout: Duration,
    /// If set, replaces the `Client`'s timeout for forwarded requests. It also resets a client that
    /// is not reading its response, which otherwise holds its permit until `idle_timeout`.
    pub request_timeout: Option<Duration>,
    /// If set, replaces the `Client`'s size cap for forwarded responses. A response whose
    /// `Content-Length` is larger gets a 502 before any of it is passed on.
    pub max_response_bytes: Option<usize>,
    /// How many tunnels and forwarded requests may be open at once. Each holds one permit. The
    /// default is what the process's file descriptor limit allows (416 for 1,024), up to 65,536.
    /// A value above what that limit allows is lowered to it.
    pub max_connections: usize,
    /// How many tunnels one tenant may have open. By default a tenant gets another permit only
    /// while `held * max_connections < free * free`, so it can take 38% of `max_connections`.
    pub max_tunnels_per_tenant: Option<usize>,
    /// How many forwarded requests one tenant may have open. The default is as for tunnels.
    pub max_requests_per_tenant: Option<usize>,
}

impl Limits {
    /// Caps the timeouts at ten years, so that adding one to an `Instant` cannot overflow, and
    /// `max_connections` at what the descriptor limit allows, so that `accept` has a descriptor.
    pub(crate) fn clamp(&mut self) {
        let capacity = get_connection_capacity().unwrap_or(usize::MAX);
        self.max_connections = self.max_connections.min(capacity);
        let timeouts = [
            &mut self.head_timeout,
            &mut self.idle_timeout,
            &mut self.tunnel_timeout,
        ];
        for time in timeouts.into_iter().chain(&mut self.request_timeout) {
            *time = MAX_TIMEOUT.min(*time);
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_head_bytes: 64 * 1024,
            head_timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(60 * 60),
            tunnel_timeout: Duration::from_secs(24 * 60 * 60),
            request_timeout: None,
            max_response_bytes: None,
            max_connections: get_connection_capacity()
                .map_or(7_136, |capacity| capacity.min(65_536)),
            max_tunnels_per_tenant: None,
            max_requests_per_tenant: None,
        }
    }
}

/// Why a proxy could not start, or could not reload its rules.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The address is not loopback, and there are neither tokens nor client networks.
    #[error("anyone who can reach {0} could use the proxy")]
    OpenToAll(SocketAddr),
    /// The policy restricts a tenant, and a client could bypass that by matching no tenant's table.
    #[error(transparent)]
    UncoveredTenant(ConfigError),
    /// The client could not be built.
    #[error(transparent)]
    Client(#[from] ConfigError),
    /// An address could not be bound.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The operating system could not start a thread or supply random bytes.
    #[error(transparent)]
    System(#[from] io::Error),
}

/// Returns how many permits the descriptor limit allows, or `None` if it is unknown.
fn get_connection_capacity() -> Option<usize> {
    #[cfg(unix)]
    if let Ok((soft, _hard)) = rlimit::Resource::NOFILE.get() {
        // A tunnel or request takes two descriptors, so this uses 7/8 of them. The rest are for
        // idle pooled connections, DNS and clients that get a 503.
        let descriptor_limit = usize::try_from(soft).unwrap_or(usize::MAX);
        return Some((descriptor_limit / 16 * 7).saturating_sub(32).max(2));
    }
    None
}

const MAX_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
