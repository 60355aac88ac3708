use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::server::Acceptor;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, DuplexStream, ReadBuf};
use tokio_rustls::LazyConfigAcceptor;

use super::authority::Authority;
use crate::runtime::{BoxError, forward_writes, lock};

const TLS_HANDSHAKE_RECORD: u8 = 0x16;

/// The server's end of an in-memory connection, inside TLS if the client used it.
///
/// Dropping it closes the connection abruptly. Call `shutdown` first for TLS's `close_notify`.
pub struct ServerStream {
    io: Box<dyn Duplex>,
    is_http2: bool,
}

trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Duplex for T {}

impl ServerStream {
    /// Waits for the client's first byte, which distinguishes TLS from plain HTTP.
    pub(super) async fn accept(
        stream: DuplexStream,
        address: IpAddr,
        authority: &Mutex<Authority>,
        supports_http2: bool,
    ) -> Result<Self, BoxError> {
        let mut stream = BufReader::with_capacity(1, stream);
        if stream.fill_buf().await? != [TLS_HANDSHAKE_RECORD] {
            let (io, is_http2) = (Box::new(stream), false);
            return Ok(Self { io, is_http2 });
        }
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let name = start.client_hello().server_name().map(str::to_owned);
        let offers_http2 = (start.client_hello().alpn())
            .is_some_and(|mut protocols| protocols.any(|protocol| protocol == b"h2"));
        let is_http2 = supports_http2 && offers_http2;
        let name = name.unwrap_or_else(|| address.to_string());
        let config = lock(authority).get_server_config(&name, is_http2)?;
        let io = Box::new(start.into_stream(config).await?);
        Ok(Self { io, is_http2 })
    }

    /// Whether the client and the server negotiated HTTP/2 in the TLS handshake.
    #[cfg(feature = "http2")]
    pub fn is_http2(&self) -> bool {
        self.is_http2
    }

    pub(super) async fn serve_http<F>(
        self,
        handler: Arc<impl Fn(Request<Bytes>) -> F + Send + Sync + 'static>,
    ) where
        F: Future<Output = Response<Bytes>> + Send + 'static,
    {
        let service = service_fn(move |request: Request<Incoming>| {
            let handler = handler.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect().await?.to_bytes());
                Ok::<_, hyper::Error>(handler(request).await.map(Full::new))
            }
        });
        // Connection errors are ignored, because tests routinely disconnect early.
        let _ = if self.is_http2 {
            let server = http2::Builder::new(TokioExecutor::new());
            server.serve_connection(TokioIo::new(self), service).await
        } else {
            let server = http1::Builder::new();
            server.serve_connection(TokioIo::new(self), service).await
        };
    }
}

impl AsyncRead for ServerStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

forward_writes!(AsyncWrite, ServerStream, |this| &mut this.io);

impl fmt::Debug for ServerStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerStream").finish_non_exhaustive()
    }
}
