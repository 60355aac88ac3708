use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use http::Uri;
use hyper_util::client::legacy::connect::{self, Connected};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, ReadBuf};

use super::handle::ClientHandle;
use crate::connect::Transport;
use crate::guard::Peer;
use crate::pool::reclaim_descriptors;
use crate::report::{Cause, Error, Progress, Receipt, Recorder};
use crate::runtime::{Deadline, forward_writes};
use crate::tls::{ALPN_HTTP1, ALPN_HTTP2};
use crate::url::Target;

/// Opens checked connections for another HTTP stack: hyper-util, tonic or a WebSocket library.
///
/// It is a tower `Service<Uri>` that shares its [`Client`](crate::Client)'s policy, DNS, TLS identity, upstream
/// proxy and observer. `ws` and `wss` URLs are treated as `http` and `https`.
///
/// # What it keeps
///
/// Every *connection* passes the whole policy and goes only to an address that was just checked.
/// The host name is sent in SNI and checked against the certificate. DNS, dialing and TLS share
/// one timeout. Its errors leak nothing, dropping its future frees everything, and no feature or
/// environment variable loosens its checks.
///
/// # What it leaves to the stack
///
/// It never sees a request, so nothing is checked when the stack reuses a connection. If a name
/// starts to resolve to a private address, requests keep going to its old, public address until
/// that connection closes. The stack must set its own deadline, size caps, limits on requests in
/// flight, and rules for redirects and retries.
///
/// Over HTTP/2, hyper also:
///
/// - buffers up to its flow-control windows (2 MiB a stream, 5 MiB a connection), whatever cap you
///   put on a body;
/// - does not limit interim (1xx) responses;
/// - queues requests once the server's stream limit is reached;
/// - does not retry after GOAWAY;
/// - runs the socket on a task that outlives a dropped request;
/// - sends a URI's credentials in `:authority`, so remove them first.
///
/// ```no_run
/// use http_body_util::Empty;
/// use hyper_util::{client::legacy, rt::TokioExecutor};
///
/// let connector = egress_guard::Client::new()?.connector().offer_http2();
/// let hyper: legacy::Client<_, Empty<egress_guard::Bytes>> =
///     legacy::Client::builder(TokioExecutor::new()).build(connector);
/// # Ok::<(), egress_guard::ConfigError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Connector {
    client: Arc<ClientHandle>,
    timeout: Option<Duration>,
    uses_tls: bool,
    alpn: &'static [&'static [u8]],
}

impl Connector {
    pub(super) fn new(client: Arc<ClientHandle>) -> Self {
        Self {
            timeout: None,
            client,
            uses_tls: true,
            alpn: ALPN_HTTP1,
        }
    }

    /// Sets the timeout for opening one connection. By default, the client's
    /// `connect_timeout` and `timeout` both apply.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Offers HTTP/2 as well as HTTP/1.1 in the TLS handshake, as gRPC needs.
    pub fn offer_http2(mut self) -> Self {
        self.alpn = ALPN_HTTP2;
        self
    }

    /// Returns a plain TCP connection even for `https`, for a stack that does TLS itself. That
    /// stack then verifies the certificate, and decides whether to offer HTTP/2.
    pub fn without_tls(mut self) -> Self {
        self.uses_tls = false;
        self
    }

    /// Resolves, checks and connects to a URL's origin.
    pub async fn connect(&self, url: &str) -> Result<Connection, Error> {
        Ok(self.connect_with_receipt(url).await?.0)
    }

    /// Like [`Self::connect`], and also returns the receipt that the observer gets.
    pub async fn connect_with_receipt(&self, url: &str) -> Result<(Connection, Receipt), Error> {
        let mut recorder = self.client.create_recorder(None);
        let transport = (self.open_transport(url, &mut recorder).await)
            .map_err(|cause| recorder.record_failure(cause, Progress::default()))?;
        recorder.record_success();
        Ok((Connection(TokioIo::new(transport)), recorder.take_receipt()))
    }

    async fn open_transport(&self, url: &str, recorder: &mut Recorder) -> Result<Transport, Cause> {
        let (client, target) = (&self.client, Target::parse_websocket_url(url)?);
        let default_deadline = || client.settings.create_connect_deadline();
        let deadline = &mut self.timeout.map_or_else(default_deadline, Deadline::after);
        let origin = target.origin();
        recorder.begin_hop(1, None, origin);
        let mut context = client.create_dial_context(deadline, recorder);
        context.options.alpn = self.uses_tls.then_some(self.alpn);
        loop {
            let result = match context.check_origin(origin).await {
                Ok(route) => context.connect(route).await,
                Err(cause) => Err(cause),
            };
            match result {
                Err(cause) if reclaim_descriptors(&cause).await => {}
                result => return Ok(result?.1),
            }
        }
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector")
            .field("tenant", &self.client.tenant)
            .finish_non_exhaustive()
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = Connection;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Connection, Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { connector.connect(&uri.to_string()).await })
    }
}

/// A connection from a [`Connector`]. It has both tokio's and hyper's I/O traits.
pub struct Connection(TokioIo<Transport>);

impl Connection {
    /// The checked address that this connection leads to, directly or through an upstream proxy.
    ///
    /// If [the proxy chose the address](Self::proxy_chose_address), the server's address is
    /// unknown, and this is the address of the proxy.
    pub fn peer(&self) -> SocketAddr {
        let (Peer::Checked(address) | Peer::ChosenBy(address)) = self.0.inner().meta().peer;
        address
    }

    /// Whether the name was left to the upstream proxy to resolve and check, because the client
    /// [trusts it to](crate::ClientBuilder::trust_proxy_to_check_addresses).
    pub fn proxy_chose_address(&self) -> bool {
        self.0.inner().meta().peer.as_checked().is_none()
    }

    /// Makes dropping this connection send a TCP reset, and no TLS `close_notify`, so that the peer
    /// cannot mistake a truncated stream for a complete one. Unsent data is discarded.
    pub fn reset_on_drop(&mut self) -> io::Result<()> {
        self.0.inner_mut().reset_on_drop()
    }
}

impl connect::Connection for Connection {
    fn connected(&self) -> Connected {
        match self.0.inner().is_http2() {
            true => Connected::new().negotiated_h2(),
            false => Connected::new(),
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(self.0.inner_mut()).poll_read(cx, buf)
    }
}

impl hyper::rt::Read for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

forward_writes!(tokio::io::AsyncWrite, Connection, |this| this.0.inner_mut());
forward_writes!(hyper::rt::Write, Connection, |this| &mut this.0);

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer())
            .field("proxy_chose_address", &self.proxy_chose_address())
            .finish_non_exhaustive()
    }
}
