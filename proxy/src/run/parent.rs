//! The parent process, which serves the command's connections from the machine's network.

use std::error::Error;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use egress_guard::ClientBuilder;
use nix::sys::signalfd::SignalFd;
use socket2::Socket;
use tokio::net::{TcpListener, UdpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking, yield_now};

use super::channel::Channel;
use super::dns::serve_dns;
use super::gateway::serve_gateway_connection;
use super::isolation::{describe_namespace_error, is_network_socket, write_id_maps};
use super::network::{NAMESERVERS, PROXY_ADDRESS};
use super::report::BlockReporter;
use super::signals::{block_signals, propagate_status, wait_for_exit};
use crate::config::Config;
use crate::listeners::Listeners;
use crate::log::Log;
use crate::rules::Rules;
use crate::server::serve_until_shutdown;
use crate::state::ProxyState;

/// The settings of the proxy that serves a [`ConfinedProcess`].
#[derive(Debug)]
pub struct RunSettings {
    /// Only its limits are used.
    pub config: Config,
    /// Its policy is replaced by the one in `rules`.
    pub client: ClientBuilder,
    /// Must have no tokens.
    pub rules: Rules,
    /// The tenant of all the command's traffic.
    pub tenant: Option<String>,
    /// Where to write the JSON log.
    pub log: Option<File>,
    /// Turns off the reports of blocked destinations.
    pub is_quiet: bool,
}

/// A helper process that has not executed its command yet. Dropping this kills it.
#[derive(Debug)]
pub struct ConfinedProcess {
    child: Child,
    channel: Channel,
    signals: SignalFd,
    port_count: usize,
}

impl ConfinedProcess {
    /// Spawns the process that `build_helper` returns for a list of ports, which must pass them to
    /// [`execute_confined`](super::execute_confined). Call this before starting any thread.
    pub fn spawn(
        rules: &Rules,
        tenant: Option<&str>,
        build_helper: impl FnOnce(Vec<u16>) -> Command,
    ) -> Result<Self, Box<dyn Error>> {
        if (0..=2).any(is_network_socket) {
            let problem = "a standard stream is a network socket, which the command could \
                           reconnect to any address: use a pipe instead";
            return Err(problem.into());
        }
        let mut ports = rules.policy.list_named_ports(tenant);
        if ports.len() > MAX_NAMED_PORTS {
            let count = ports.len();
            let limit = format!("`run` supports at most {MAX_NAMED_PORTS}");
            return Err(format!("the policy names {count} ports, but {limit}").into());
        }
        ports.extend([80, 443, PROXY_ADDRESS.port()]);
        let (parent_end, helper_end) = UnixStream::pair()?;
        let child = build_helper(ports.iter().copied().collect())
            .stdin(OwnedFd::from(helper_end))
            .spawn()
            .map_err(|error| format!("cannot start the helper process: {error}"))?;
        Ok(Self {
            child,
            channel: Channel(parent_end),
            signals: block_signals()?,
            port_count: ports.len(),
        })
    }

    /// Starts the command, serves it until it exits, and returns its status.
    pub fn serve(self, settings: RunSettings) -> Result<ExitCode, Box<dyn Error>> {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build()?;
        let status = runtime.block_on(self.serve_until_exit(settings));
        runtime.shutdown_background();
        Ok(propagate_status(status?))
    }

    async fn serve_until_exit(
        mut self,
        settings: RunSettings,
    ) -> Result<ExitStatus, Box<dyn Error>> {
        // If SIGCHLD was inherited as ignored, the kernel would discard the command's status.
        drop(signal(SignalKind::child())?);
        let (state, mut listeners) = (create_state(settings)?, JoinSet::new());
        match self.start_command(&state, &mut listeners) {
            // The helper has printed its error, and its exit status is 125.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
            result => result?,
        }
        let status = spawn_blocking(move || self.wait_for_exit()).await??;
        // The command may have exited right after it connected and wrote. The first yield lets the
        // runtime poll the listeners, and the second lets their tasks accept.
        yield_now().await;
        yield_now().await;
        state.grace_period.send_replace(Some(DRAIN_TIMEOUT));
        listeners.join_all().await;
        state.close_log().await;
        Ok(status)
    }

    fn start_command(&self, state: &Arc<ProxyState>, tasks: &mut JoinSet<()>) -> io::Result<()> {
        self.channel.receive_message()?;
        write_id_maps(self.child.id())
            .map_err(|error| io::Error::other(describe_namespace_error(error)))?;
        self.channel.send_message(&[])?;

        let receive_socket = || {
            let socket: Socket = self.channel.receive_descriptor()?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        let names = Arc::default();
        for _ in NAMESERVERS {
            let socket = UdpSocket::from_std(receive_socket()?.into())?;
            tokio::spawn(serve_dns(socket, Arc::clone(&names)));
        }
        for _ in 0..self.port_count {
            let (listener, names) = (
                TcpListener::from_std(receive_socket()?.into())?,
                names.clone(),
            );
            let serve = move |stream, client, eviction, state| {
                serve_gateway_connection(stream, client, eviction, state, names.clone())
            };
            tasks.spawn(serve_until_shutdown(listener, state.clone(), serve));
        }
        self.channel.send_descriptor(io::stdin())
    }

    fn wait_for_exit(&mut self) -> io::Result<ExitStatus> {
        wait_for_exit(&mut self.child, &self.signals)
    }
}

impl Drop for ConfinedProcess {
    fn drop(&mut self) {
        self.child.kill().ok();
    }
}

fn create_state(settings: RunSettings) -> Result<Arc<ProxyState>, Box<dyn Error>> {
    let reporter = (!settings.is_quiet).then(Arc::<BlockReporter>::default);
    let mut client = settings.client.policy(settings.rules.policy.clone());
    if let Some(reporter) = reporter.clone() {
        client = client.observer(move |receipt| {
            receipt.hops.iter().for_each(|hop| reporter.report_hop(hop));
        });
    }
    let log = settings.log.map(Log::new).transpose()?;
    let mut state = ProxyState::new(settings.config, client.build()?, settings.rules, log);
    state.tenant_without_token = settings.tenant.map(Arc::from);
    // There is only one tenant, so no permits are reserved for others.
    let limits = &mut state.config.limits;
    limits.max_tunnels_per_tenant.get_or_insert(usize::MAX);
    limits.max_requests_per_tenant.get_or_insert(usize::MAX);
    state.listeners = Listeners::new([].into_iter());
    if let Some(reporter) = reporter {
        let report = move |origin: &_, cause: &_| reporter.report_block(origin, cause);
        state.on_handshake_blocked = Some(Box::new(report));
    }
    Ok(Arc::new(state))
}

/// Each port takes a listener, so this stays below the usual limit of 1,024 descriptors.
const MAX_NAMED_PORTS: usize = 500;
/// How long connections may stay open after the command exits.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
