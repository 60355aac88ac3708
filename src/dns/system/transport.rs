//! Sends one query to one nameserver through hickory, on one socket at a time and with no task.
//!
//! hickory chooses the random query ID, and ignores a UDP response whose source address, ID or
//! question does not match. Its `NameServerPool` is not used, because that discards the header
//! flags that distinguish a referral from an empty answer.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, ready, select};
use futures_util::{FutureExt, StreamExt};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::{
    DnsUdpSocket, RuntimeProvider, TokioHandle, TokioRuntimeProvider, TokioTime,
};
use hickory_resolver::net::tcp::TcpClientStream;
use hickory_resolver::net::udp::UdpClientStream;
use hickory_resolver::net::xfer::{DnsMultiplexer, DnsRequestSender, FirstAnswer};
use hickory_resolver::proto::op::ResponseCode::{FormErr, NotImp};
use hickory_resolver::proto::op::{DnsRequest, DnsRequestOptions, DnsResponse, Query};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::config::Config;

/// Sends `query` and waits for the response. The caller must apply a timeout.
pub(super) async fn send_query(
    server: SocketAddr,
    query: &Query,
    config: &Config,
) -> io::Result<DnsResponse> {
    let (mut options, mut use_tcp) = (DnsRequestOptions::default(), config.use_tcp);
    options.use_edns = config.use_edns;
    loop {
        let request = DnsRequest::from_query(query.clone(), options);
        let result = match use_tcp {
            true => send_over_tcp(server, request).await,
            false => send_over_udp(server, request).await,
        };
        match result {
            Ok(response)
                if options.use_edns && matches!(response.response_code, FormErr | NotImp) =>
            {
                options.use_edns = false;
            }
            Ok(response) if !use_tcp && response.truncation => use_tcp = true,
            Ok(response) => return Ok(response),
            Err(NetError::Io(error)) if !use_tcp && error.kind() == BUFFER_FULL => use_tcp = true,
            Err(NetError::Io(error)) => {
                return Err(Arc::try_unwrap(error).unwrap_or_else(io::Error::other));
            }
            Err(error) => return Err(io::Error::other(error)),
        }
    }
}

/// Retransmits with exponential backoff. A response to any of the transmissions is accepted.
#[expect(clippy::disallowed_methods, reason = "nameservers are the operator's")]
async fn send_over_udp(server: SocketAddr, request: DnsRequest) -> Result<DnsResponse, NetError> {
    let unspecified: IpAddr = match server {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((unspecified, 0)).await?;
    socket.connect(server).await?;
    // `peer_addr` differs from `server` for `nameserver 0.0.0.0`, which means loopback.
    let mut stream = UdpClientStream::builder(socket.peer_addr()?, ConnectedSocket(socket.into()))
        .with_timeout(Some(Duration::MAX))
        .with_max_retries(0)
        .build();

    let mut interval = INITIAL_RETRANSMIT_INTERVAL;
    loop {
        let response = stream.send_message(request.clone()).first_answer();
        match timeout(interval, response).await {
            Ok(result) => return result,
            Err(_) => interval *= 2,
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "nameservers are the operator's")]
async fn send_over_tcp(server: SocketAddr, request: DnsRequest) -> Result<DnsResponse, NetError> {
    let (stream, sender) = TcpClientStream::new(
        server,
        None,
        Some(Duration::MAX),
        TokioRuntimeProvider::new(),
    );
    let mut connection = DnsMultiplexer::new(stream.await?, sender).with_timeout(Duration::MAX);
    let response = connection.send_message(request).first_answer();
    // Polling `connection` drives its I/O. When it closes, it completes `response`.
    match select(response, connection.next()).await {
        Either::Left((result, _)) => result,
        Either::Right((_, response)) => response.await,
    }
}

/// The socket that hickory gets for every transmission of one query. Unlike hickory's own sockets
/// it is connected, so a closed port fails immediately.
#[derive(Clone)]
struct ConnectedSocket(Arc<UdpSocket>);

impl RuntimeProvider for ConnectedSocket {
    type Handle = TokioHandle;
    type Timer = TokioTime;
    type Udp = Self;
    type Tcp = <TokioRuntimeProvider as RuntimeProvider>::Tcp;

    fn create_handle(&self) -> TokioHandle {
        TokioHandle::default()
    }

    fn connect_tcp(
        &self,
        _: SocketAddr,
        _: Option<SocketAddr>,
        _: Option<Duration>,
    ) -> BoxFuture<'static, io::Result<Self::Tcp>> {
        ready(Err(io::ErrorKind::Unsupported.into())).boxed()
    }

    fn bind_udp(&self, _: SocketAddr, _: SocketAddr) -> BoxFuture<'static, io::Result<Self>> {
        ready(Ok(self.clone())).boxed()
    }
}

#[async_trait::async_trait]
impl DnsUdpSocket for ConnectedSocket {
    type Time = TokioTime;

    /// Overridden because an ICMP error wakes tokio's `recv_from`, but not its `poll_recv_from`.
    async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        match self.0.recv_from(buffer).await? {
            (length, _) if length == buffer.len() => Err(BUFFER_FULL.into()),
            received => Ok(received),
        }
    }

    fn poll_recv_from(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        DnsUdpSocket::poll_recv_from(&*self.0, cx, buffer)
    }

    /// Omits the address, because macOS rejects `send_to` on a connected socket.
    fn poll_send_to(
        &self,
        cx: &mut Context,
        data: &[u8],
        _: SocketAddr,
    ) -> Poll<io::Result<usize>> {
        self.0.poll_send(cx, data)
    }
}

const INITIAL_RETRANSMIT_INTERVAL: Duration = Duration::from_millis(300);
/// Reports a datagram that fills the advertised payload size. It may end inside a record, in which
/// case hickory would ignore it, so the query is repeated over TCP.
const BUFFER_FULL: io::ErrorKind = io::ErrorKind::FileTooLarge;
