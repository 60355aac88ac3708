//! A client's socket: how hyper sees it, and how it is closed.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf, copy, sink};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use crate::activity::ConnectionActivity;

/// The client's socket as hyper sees it. It stops reading after CONNECT, and times out a client
/// that does not read its response.
///
/// hyper treats end of file as a client disconnect, and drops its request. That is right for a
/// forwarded request, but after CONNECT it is a half-close that the tunnel must pass on.
pub(crate) struct ClientIo {
    stream: TcpStream,
    /// Bytes that were already read from `stream`. Reads return them first.
    unparsed: Bytes,
    activity: Arc<ConnectionActivity>,
    write_timeout: Duration,
    /// The timer for `write_timeout` and the request's deadline. It runs while a write is blocked.
    write_timer: Option<Pin<Box<Sleep>>>,
}

impl ClientIo {
    pub(crate) fn new(
        stream: TcpStream,
        unparsed: Bytes,
        activity: Arc<ConnectionActivity>,
        write_timeout: Duration,
    ) -> Self {
        Self {
            stream,
            unparsed,
            activity,
            write_timeout,
            write_timer: None,
        }
    }

    pub(crate) fn is_write_blocked(&self) -> bool {
        self.write_timer.is_some()
    }

    pub(crate) fn into_stream(self) -> TcpStream {
        self.stream
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unparsed.is_empty() {
            let length = self.unparsed.len().min(buf.remaining());
            buf.put_slice(&self.unparsed.split_to(length));
            return Poll::Ready(Ok(()));
        }
        match self.activity.has_seen_connect.load(Relaxed) {
            // hyper never reads again after it responds to CONNECT, so no waker is needed.
            true => Poll::Pending,
            false => Pin::new(&mut self.stream).poll_read(cx, buf),
        }
    }
}

impl AsyncWrite for ClientIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        if written.is_ready() {
            self.write_timer = None;
            return written;
        }
        let this = &mut *self;
        let write_timer = this.write_timer.get_or_insert_with(|| {
            let expires_at = Instant::now() + this.write_timeout;
            let deadline = this.activity.get_deadline().unwrap_or(expires_at);
            Box::pin(sleep_until(expires_at.min(deadline)))
        });
        ready!(write_timer.as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes the socket only after it has written all that it has buffered.
        self.activity.release_unused_permit();
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Shuts down writing, then discards input for up to 2 s. Closing a socket with unread input sends
/// a TCP reset, which could make the client lose the response.
pub(crate) async fn close_gracefully(mut stream: TcpStream) {
    if stream.shutdown().await.is_ok() {
        timeout(DRAIN_TIMEOUT, copy(&mut stream, &mut sink()))
            .await
            .ok();
    }
}

const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;
    use crate::eviction::EvictionEntry;

    #[tokio::test]
    #[expect(clippy::disallowed_methods, reason = "the test is the proxy's client")]
    async fn write_and_shutdown_reach_client() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut client = TcpStream::connect(address).await.unwrap();
        let (stream, _) = listener.accept().await.unwrap();
        let test_timeout = Duration::from_secs(5);
        let eviction = Arc::new(EvictionEntry::new(Arc::default(), 0));
        let activity = Arc::new(ConnectionActivity::new(eviction));
        let mut client_io = ClientIo::new(stream, Bytes::new(), activity, test_timeout);
        client_io.write_all(b"hello").await.unwrap();
        client_io.shutdown().await.unwrap();

        let mut received = String::new();
        let reading = timeout(test_timeout, client.read_to_string(&mut received));
        reading.await.unwrap().unwrap();
        assert_eq!(received, "hello");
    }
}
