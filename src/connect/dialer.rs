//! The one place that connects.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpSocket;
use tokio::time::Instant;
use tokio_rustls::TlsConnector;

use super::error::DialError;
use super::failed_addresses::FailedAddressCache;
use super::happy_eyeballs::HappyEyeballs;
use super::socket::{RawSocket, Socket};
use super::transport::{ConnectionMeta, Stream, Transport};
use super::upstream_proxy::UpstreamProxy;
use crate::dns::CachingResolver;
use crate::guard::{Peer, Route, RouteError};
use crate::limits::Limiter;
use crate::policy::HostList;
use crate::report::{Cause, Phase, Recorder};
use crate::runtime::Deadline;
use crate::tls::{SessionCache, TlsConfig};
use crate::url::Origin;

/// Keeps a NAT's mapping for an idle connection, and detects a dead peer within a minute.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(15))
    .with_retries(3);

#[derive(Clone, Copy)]
pub(crate) struct DialOptions<'a> {
    pub(crate) tenant: Option<&'a Arc<str>>,
    pub(crate) tls: &'a TlsConfig,
    /// The protocols to offer in ALPN. With `None` there is no TLS, even for an https origin.
    pub(crate) alpn: Option<&'a [&'a [u8]]>,
}

pub(crate) struct Dialer {
    pub(crate) sockets: SocketFactory,
    pub(crate) socket_limiter: Limiter<Origin>,
    pub(crate) proxy: Option<UpstreamProxy>,
    pub(crate) proxy_bypass: Arc<HostList>,
    pub(crate) resolver: Arc<CachingResolver>,
    pub(crate) sessions: Arc<SessionCache>,
    pub(crate) failed_addresses: FailedAddressCache,
}

impl Dialer {
    /// Connects to whichever of the route's addresses first completes both TCP and TLS. If the
    /// upstream proxy is to resolve the name, the proxy's own addresses are dialed instead.
    pub(super) async fn dial(
        &self,
        route: Route,
        options: DialOptions<'_>,
        recorder: &mut Recorder,
    ) -> Result<(Route, Transport), Cause> {
        let origin = route.origin();
        let proxy = (self.proxy.as_ref()).filter(|_| !self.proxy_bypass.contains(origin));
        let proxy_addresses = match proxy {
            Some(proxy) => self.resolve_proxy(proxy, recorder).await?,
            None => Vec::new(),
        };
        recorder.enter_phase(Phase::Connect);
        let (addresses, to_peer): (_, fn(_) -> _) = match route.addresses() {
            Some(checked) => (checked, Peer::Checked),
            None => (&*proxy_addresses, Peer::ChosenBy),
        };
        let mut attempts = HappyEyeballs::new(self.failed_addresses.sort(origin, addresses));
        let mut previous_address = None;
        let mut start_attempt = |address| {
            // Record the slow or failed address now, since a timeout would cancel this function.
            if let Some(previous_address) = previous_address.replace(address) {
                self.failed_addresses.insert(origin, previous_address);
            }
            self.connect_to_peer(&route, to_peer(address), proxy, &proxy_addresses)
                .boxed()
        };
        // The request's own permit covers one socket.
        let mut extra_sockets = self
            .socket_limiter
            .create_permit(options.tenant, origin.clone());
        let mut reserve_sockets = |count: usize| extra_sockets.try_grow_to(count - 1);

        let (mut connect_error, mut tls_error) = (None, None);
        let (address, stream, meta) = loop {
            let next_step = attempts.next_step(&mut start_attempt, &mut reserve_sockets);
            let Some((address, step)) = next_step.await else {
                // Prefer a TLS error: that attempt got further, so its error is more useful.
                let error = tls_error.map(Cause::from).or(connect_error);
                return Err(error.unwrap_or_else(create_unresolved_proxy_error));
            };
            match (step, options.alpn.filter(|_| origin.is_https())) {
                (Ok(AttemptStep::Connected(socket, meta)), None) => {
                    break (address, Stream::Plain(Box::new(socket)), meta);
                }
                (Ok(AttemptStep::Connected(socket, meta)), Some(alpn)) => {
                    recorder.record_connection(meta.peer.as_checked(), false);
                    recorder.enter_phase(Phase::Tls);
                    let handshake = self.start_tls(socket, meta, options.tls, alpn);
                    attempts.continue_attempt(address, handshake.boxed());
                }
                (Ok(AttemptStep::Secured(stream, meta)), _) => break (address, stream, meta),
                (Ok(AttemptStep::Rejected(error)), _) if error.is_final() => {
                    if let DialError::ProxyByName(reason) = &error {
                        recorder.last_hop_mut().proxy_error = Some(reason.to_string());
                    }
                    return Err(error.into());
                }
                (Ok(AttemptStep::Rejected(error)), _) => tls_error = Some(error),
                (Err(cause), _) => connect_error = Some(cause),
            }
        };
        drop(attempts);
        self.failed_addresses.remove(origin, address);
        recorder.record_connection(meta.peer.as_checked(), false);
        let opened_at = Instant::now();
        let transport = Transport::new(stream, ConnectionMeta { opened_at, ..meta });
        Ok((route, transport))
    }

    /// Returns the upstream proxy's addresses. The operator chose it, so the policy does not apply.
    async fn resolve_proxy(
        &self,
        proxy: &UpstreamProxy,
        recorder: &mut Recorder,
    ) -> Result<Vec<SocketAddr>, Cause> {
        let origin = proxy.origin();
        // The caller's deadline surrounds the whole dial.
        let unlimited = &mut Deadline::after(Duration::MAX);
        let resolution = match self.resolver.get_cached(origin, None) {
            Some(resolution) => Ok(resolution),
            None => (self.resolver.look_up(origin, None, unlimited, recorder)).await,
        };
        let addresses = resolution.map_err(DialError::wrap_proxy_error)?.addresses;
        let addresses = Vec::from_iter(addresses.iter().map(|&ip| (ip, origin.port()).into()));
        Ok(self.failed_addresses.sort(origin, &addresses))
    }

    /// Opens a socket that leads to `peer`, directly or through the proxy.
    async fn connect_to_peer(
        &self,
        route: &Route,
        peer: Peer,
        proxy: Option<&UpstreamProxy>,
        proxy_addresses: &[SocketAddr],
    ) -> Result<AttemptStep, Cause> {
        // A bug in ordering or racing the addresses must not lead to an unchecked address.
        assert!(route.contains_peer(peer));
        let started_at = Instant::now();
        let socket = match (peer, proxy) {
            (Peer::Checked(address), None) => self.sockets.open_socket(address).await?,
            (Peer::Checked(address), Some(proxy)) => {
                let socket = self.connect_to_proxy(proxy_addresses).await?;
                Box::pin(proxy.tunnel_to_address(socket, address)).await?
            }
            (Peer::ChosenBy(address), Some(proxy)) => {
                let socket = self.connect_to_proxy(&[address]).await?;
                match Box::pin(proxy.tunnel_to_name(socket, route.origin())).await {
                    Ok(socket) => socket,
                    Err(error) => return Ok(AttemptStep::Rejected(error)),
                }
            }
            (Peer::ChosenBy(_), None) => {
                unreachable!("with no proxy, there are no proxy addresses")
            }
        };
        let meta = ConnectionMeta {
            origin: route.origin().clone(),
            peer,
            opened_at: started_at,
            round_trip: started_at.elapsed(),
        };
        Ok(AttemptStep::Connected(socket, meta))
    }

    async fn connect_to_proxy(&self, addresses: &[SocketAddr]) -> Result<Socket, Cause> {
        let (mut attempts, mut error) = (HappyEyeballs::new(addresses.to_vec()), None);
        let open_socket = |address| self.sockets.open_socket(address).boxed();
        while let Some((_, result)) = attempts.next_step(open_socket, |_| true).await {
            match result {
                Ok(socket) => return Ok(socket),
                Err(cause) => error = Some(cause),
            }
        }
        Err(error.map_or_else(create_unresolved_proxy_error, DialError::wrap_proxy_error))
    }

    async fn start_tls(
        &self,
        socket: Socket,
        meta: ConnectionMeta,
        tls: &TlsConfig,
        alpn: &[&[u8]],
    ) -> Result<AttemptStep, Cause> {
        let (name, sessions) = (meta.origin.to_server_name()?, self.sessions.clone());
        let config =
            tls.build_connection_config(name.clone(), alpn, sessions, socket.share_read_counter());
        Ok(
            match TlsConnector::from(config).connect(name, socket).await {
                Ok(stream) => AttemptStep::Secured(Stream::Tls(Box::new(stream)), meta),
                Err(error) => AttemptStep::Rejected(DialError::from_handshake(error)),
            },
        )
    }
}

fn create_unresolved_proxy_error() -> Cause {
    DialError::wrap_proxy_error(RouteError::NoSuchName.into())
}

/// How far a connection attempt has come. The metadata stays with the socket from the start.
enum AttemptStep {
    Connected(Socket, ConnectionMeta),
    Secured(Stream, ConnectionMeta),
    Rejected(DialError),
}

/// Where sockets come from.
pub(crate) enum SocketFactory {
    /// Real sockets. If `sources` is not empty, every connection must be bound to one of them.
    Real { sources: Vec<IpAddr> },
    #[cfg(feature = "testing")]
    Memory(crate::testing::Network),
}

impl SocketFactory {
    /// Fails unless `source` is one of this machine's addresses.
    pub(crate) fn check_source(source: IpAddr) -> io::Result<()> {
        create_tcp_socket(source)?.bind((source, 0).into())
    }

    async fn open_socket(&self, peer: SocketAddr) -> Result<Socket, Cause> {
        let raw = match self {
            Self::Real { sources } => connect_tcp(sources, peer).await,
            #[cfg(feature = "testing")]
            Self::Memory(network) => network.connect(peer).await.map(RawSocket::Memory),
        };
        raw.map(Socket::new)
            .map_err(|error| Cause::from_io(error, DialError::Connect))
    }
}

async fn connect_tcp(sources: &[IpAddr], peer: SocketAddr) -> io::Result<RawSocket> {
    let socket = create_tcp_socket(peer.ip())?;
    if !sources.is_empty() {
        let source = sources.iter().find(|ip| ip.is_ipv4() == peer.is_ipv4());
        let source = source.ok_or(io::ErrorKind::NetworkUnreachable)?;
        socket.bind((*source, 0).into())?;
    }
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    #[expect(clippy::disallowed_methods, reason = "the one place that connects")]
    Ok(RawSocket::Tcp(socket.connect(peer).await?))
}

fn create_tcp_socket(family: IpAddr) -> io::Result<TcpSocket> {
    match family {
        IpAddr::V4(_) => TcpSocket::new_v4(),
        IpAddr::V6(_) => TcpSocket::new_v6(),
    }
}
