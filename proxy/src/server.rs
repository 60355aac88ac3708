//! A running proxy: its listeners, its tasks, and what they share.

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use egress_guard::{Client, ClientBuilder, LivePolicy};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::accept::{SPARE_CONNECTIONS, accept_connections};
use crate::config::{Config, SetupError};
use crate::eviction::EvictionEntry;
use crate::log::Log;
use crate::rules::{ActiveRules, Rules};
use crate::state::ProxyState;
use crate::{admin, connection};

/// A proxy for many tenants. Dropping it closes its listeners and every connection.
///
/// ```no_run
/// # async fn example() -> Result<(), egress_guard_proxy::SetupError> {
/// use egress_guard::Client;
/// use egress_guard_proxy::{Config, Rules, Server};
///
/// let (config, rules) = (Config::default(), Rules::default());
/// let server = Server::start(config, Client::builder(), rules, std::io::stdout())?;
/// server.shutdown(std::time::Duration::from_secs(25)).await;
/// # Ok(()) }
/// ```
pub struct Server {
    state: Arc<ProxyState>,
    policy: LivePolicy,
    /// Ends once the proxy has stopped accepting and its last connection has closed.
    proxy: JoinSet<()>,
    _admin: JoinSet<()>,
}

impl Server {
    /// Starts serving on the current tokio runtime, and panics if there is none.
    ///
    /// The policy in `rules` replaces any policy set on `client`. A separate thread writes one JSON
    /// object per line to `log`.
    pub fn start(
        config: Config,
        client: ClientBuilder,
        rules: Rules,
        log: impl Write + Send + 'static,
    ) -> Result<Self, SetupError> {
        let policy = LivePolicy::new(rules.policy.clone());
        let client = client.live_policy(&policy).build()?;
        Self::start_with_client(config, client, Some(policy), rules, Some(Log::new(log)?))
    }

    /// `policy` is `None` for a `LocalProxy`, which keeps the policy and tenant of `client`.
    pub(crate) fn start_with_client(
        mut config: Config,
        client: Client,
        policy: Option<LivePolicy>,
        rules: Rules,
        log: Option<Log>,
    ) -> Result<Self, SetupError> {
        config.check(&rules)?;
        let listener = bind_listener(&mut config.listen)?;
        let admin_listener = config.admin.as_mut().map(bind_listener).transpose()?;
        let state = Arc::new(ProxyState {
            is_local_proxy: policy.is_none(),
            ..ProxyState::new(config, client, rules, log)
        });

        let (mut proxy, mut admin) = (JoinSet::new(), JoinSet::new());
        proxy.spawn(serve_until_shutdown(
            listener,
            state.clone(),
            connection::serve_connection,
        ));
        if let Some(listener) = admin_listener {
            admin.spawn(run_admin(listener, state.clone()));
        }
        Ok(Self {
            state,
            policy: policy.unwrap_or_default(),
            proxy,
            _admin: admin,
        })
    }

    /// The address that the proxy listens on. If you asked for port 0, this has the actual port.
    pub fn address(&self) -> SocketAddr {
        self.state.config.listen
    }

    /// The address of `/healthz` and `/metrics`, if they are on.
    pub fn admin_address(&self) -> Option<SocketAddr> {
        self.state.config.admin
    }

    /// Activates `rules`, and closes each tunnel whose destination they block or whose token
    /// they no longer list.
    ///
    /// If it fails, nothing has changed.
    pub fn reload(&self, rules: Rules) -> Result<(), SetupError> {
        self.state.config.check(&rules)?;
        let policy = rules.policy.clone();
        // The policy and the rules change under one lock, so a tunnel that passed the old policy is
        // always notified and checked against the new one.
        self.state.rules.send_modify(|current| {
            self.policy.replace(policy);
            *current = ActiveRules::new(rules, &self.state.client);
        });
        Ok(())
    }

    /// Stops accepting connections, gives open ones up to `grace_period` to finish, and closes the
    /// rest.
    ///
    /// It also waits up to a second for the log to be written.
    pub async fn shutdown(mut self, grace_period: Duration) {
        self.state.grace_period.send_replace(Some(grace_period));
        self.proxy.join_next().await;
        self.state.close_log().await;
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("config", &self.state.config)
            .finish_non_exhaustive()
    }
}

/// Runs `serve` for each connection until shutdown begins, and then for the grace period.
pub(crate) async fn serve_until_shutdown<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    state: Arc<ProxyState>,
    serve: impl Fn(TcpStream, SocketAddr, Arc<EvictionEntry>, Arc<ProxyState>) -> F
    + Clone
    + Send
    + 'static,
) {
    let mut tasks = JoinSet::new();
    let max_connections = (state.config.limits.max_connections).saturating_add(SPARE_CONNECTIONS);
    let shared = state.clone();
    let serve = move |stream, client, eviction| serve(stream, client, eviction, shared.clone());
    let grace_period = tokio::select! {
        grace_period = state.wait_for_shutdown() => grace_period,
        never = accept_connections(listener, max_connections, &mut tasks, serve) => never,
    };
    let finished = async { while tasks.join_next().await.is_some() {} };
    timeout(grace_period, finished).await.ok();
    tasks.shutdown().await;
}

async fn run_admin(listener: TcpListener, state: Arc<ProxyState>) {
    let serve = move |stream, _, _| admin::serve_admin_connection(stream, state.clone());
    accept_connections(listener, ADMIN_CONNECTIONS, &mut JoinSet::new(), serve).await
}

/// Listens on `address`, and fills in its port if that is 0.
fn bind_listener(address: &mut SocketAddr) -> Result<TcpListener, SetupError> {
    let requested_address = *address;
    let mut listen = || {
        let socket = match requested_address {
            SocketAddr::V4(_) => TcpSocket::new_v4(),
            SocketAddr::V6(_) => TcpSocket::new_v6(),
        }?;
        // On Windows this option would let another program take the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(requested_address)?;
        *address = socket.local_addr()?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| SetupError::Listen(requested_address, error))
}

const ADMIN_CONNECTIONS: usize = 16;
const BACKLOG: u32 = 4096;
