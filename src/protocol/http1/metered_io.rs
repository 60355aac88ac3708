//! Wrappers for the connection and the request body that count and limit what hyper reads and writes.

use std::io::{self, IoSlice};
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Version;
use http_body::Frame;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::connect::Transport;
use crate::message::{InvalidRequest, Upload};
use crate::report::TransferStats;
use crate::runtime::lock;
use crate::tls::RECORD_FACTOR;

/// Each read spends some of tokio's task budget, so this bounds the bytes parsed in one poll. It
/// also keeps hyper's buffer small: with 64 KiB, a 256 KB response costs twice as much under
/// glibc's allocator.
const MAX_READ_BYTES: u64 = 24 * 1024;

/// The state of one exchange that the [`MeteredIo`] and the [`RequestBody`] inside hyper also need.
#[derive(Default)]
pub(super) struct TransferState {
    /// Taken out when the exchange ends.
    pub(super) transport: Option<Transport>,
    pub(super) stats: TransferStats,
    /// The most HTTP bytes that may be read.
    pub(super) read_limit: u64,
    /// hyper has asked to read past `read_limit`.
    pub(super) has_reached_read_limit: bool,
    /// hyper has been given the last of the request body.
    pub(super) is_body_consumed: bool,
    pub(super) body_error: Option<InvalidRequest>,
    /// A write has failed, or the server has refused the request.
    pub(super) is_write_stopped: bool,
    /// The socket's counters before this exchange.
    initial_bytes_sent: u64,
    initial_bytes_received: usize,
}

impl TransferState {
    pub(super) fn new(transport: Transport, read_limit: u64, upload: &Upload) -> Self {
        Self {
            initial_bytes_sent: transport.socket_bytes_sent(),
            initial_bytes_received: transport.socket_bytes_received(),
            transport: Some(transport),
            read_limit,
            stats: TransferStats {
                version: Some(Version::HTTP_11),
                ..TransferStats::default()
            },
            is_body_consumed: upload.has_ended(),
            ..Self::default()
        }
    }

    pub(super) fn stop_reading(&mut self) {
        self.read_limit = self.stats.bytes_received;
    }
}

/// The connection as hyper sees it. Between exchanges it is detached, and hyper is not polled.
pub(super) struct MeteredIo(pub(super) Arc<Mutex<TransferState>>);

impl MeteredIo {
    fn poll_output<T>(
        &self,
        write: impl FnOnce(Pin<&mut Transport>, &mut TransferStats, bool) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let state = &mut *lock(&self.0);
        let (Some(transport), false) = (&mut state.transport, state.is_write_stopped) else {
            return Poll::Pending;
        };
        let result = write(
            Pin::new(transport),
            &mut state.stats,
            state.is_body_consumed,
        );
        state.stats.may_have_been_sent = transport.socket_bytes_sent() > state.initial_bytes_sent;
        if let Poll::Ready(Err(_)) = result {
            // A server that rejects an upload responds and then closes. Reporting the broken pipe
            // would hide that response, so let hyper read it, or find the end of the stream.
            state.is_write_stopped = true;
            return Poll::Pending;
        }
        result
    }
}

impl AsyncRead for MeteredIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *lock(&self.0);
        let Some(transport) = &mut state.transport else {
            return Poll::Pending;
        };
        let allowed_bytes = state.read_limit - state.stats.bytes_received;
        // TLS records such as tickets carry no HTTP, so they need a limit of their own.
        let socket_bytes =
            (transport.socket_bytes_received()).wrapping_sub(state.initial_bytes_received);
        state.has_reached_read_limit =
            allowed_bytes == 0 || socket_bytes as u64 / RECORD_FACTOR > state.read_limit;
        if state.has_reached_read_limit {
            // Not an error yet: what hyper has buffered may complete the headers or the body.
            return Poll::Pending;
        }

        let allowed_bytes = allowed_bytes.min(MAX_READ_BYTES);
        let mut limited = (&mut *transport).take(allowed_bytes);
        let read = Pin::new(&mut limited).poll_read(cx, buf);
        state.stats.bytes_received += allowed_bytes - limited.limit();
        // A read may write too: replying to a TLS key update can flush buffered request bytes.
        state.stats.may_have_been_sent = transport.socket_bytes_sent() > state.initial_bytes_sent;
        read
    }
}

impl AsyncWrite for MeteredIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_output(|transport, stats, _| {
            let written = ready!(transport.poll_write_vectored(cx, bufs))?;
            stats.bytes_sent += written as u64;
            Poll::Ready(Ok(written))
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// A flush that follows the last of the body means that the whole request has been sent.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_output(|transport, stats, is_body_consumed| {
            if !stats.is_fully_sent {
                ready!(transport.poll_flush(cx))?;
                stats.is_fully_sent = is_body_consumed && stats.bytes_sent > 0;
            }
            Poll::Ready(Ok(()))
        })
    }

    /// Does nothing, since a shutdown can block on the peer indefinitely. Dropping closes the socket.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// The request body for one exchange. hyper takes its length from `Content-Length`.
pub(super) struct RequestBody {
    pub(super) upload: Upload,
    pub(super) state: Arc<Mutex<TransferState>>,
    pub(super) was_pending: bool,
}

impl http_body::Body for RequestBody {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let data = self.upload.poll_data(cx);
        // hyper 1.11.0 polls a pending body again after its flush, and does not flush the result.
        if mem::replace(&mut self.was_pending, data.is_pending()) && data.is_ready() {
            cx.waker().wake_by_ref();
        }
        let data = ready!(data);
        let mut state = lock(&self.state);
        Poll::Ready(match data {
            Ok(data) => {
                state.is_body_consumed = self.upload.has_ended();
                data.map(Frame::data).map(Ok)
            }
            Err(error) => {
                state.body_error = Some(error);
                Some(Err("the request body failed"))
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        self.upload.has_ended()
    }
}
