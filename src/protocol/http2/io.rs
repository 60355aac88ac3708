//! The transport as h2 sees it. It counts bytes, and fails if the server exceeds the frame limit.

use std::io::{self, IoSlice};
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::state::ConnectionState;
use crate::connect::Transport;
use crate::tls::RECORD_FACTOR;

/// TLS records that carry no HTTP, such as session tickets, may take `RECORD_FACTOR` times this.
const RECORD_ALLOWANCE: u64 = 8 * 1024;

pub(super) struct MeteredIo {
    transport: Transport,
    state: Arc<ConnectionState>,
    /// The socket's byte count at the last read, which may wrap, and the total since the handshake.
    last_socket_count: usize,
    socket_bytes_received: u64,
    has_write_failed: bool,
    is_read_closed: bool,
}

impl MeteredIo {
    pub(super) fn new(transport: Transport, state: Arc<ConnectionState>) -> Self {
        Self {
            last_socket_count: transport.socket_bytes_received(),
            transport,
            state,
            socket_bytes_received: 0,
            has_write_failed: false,
            is_read_closed: false,
        }
    }

    /// Updates the counters after a read that returned `bytes`, and applies the limits.
    fn record_read(&mut self, bytes: &[u8]) -> io::Result<()> {
        let count = self.transport.socket_bytes_received();
        let socket_bytes = count.wrapping_sub(mem::replace(&mut self.last_socket_count, count));
        self.socket_bytes_received += socket_bytes as u64;

        let mut counters = self.state.lock_counters();
        // A read may also write, to answer a TLS key update, and flush request bytes.
        counters.socket_bytes_sent = self.transport.socket_bytes_sent();
        if !bytes.is_empty() {
            counters.bytes_received += bytes.len() as u64;
            counters.last_read = Instant::now();
        }
        let now = counters.last_read;
        counters.has_exceeded_limit |= counters.limiter.receive(bytes, now).is_err()
            || self.socket_bytes_received / RECORD_FACTOR
                > counters.bytes_received + RECORD_ALLOWANCE;
        if counters.limiter.is_server_draining {
            self.state.retire();
        }
        match counters.has_exceeded_limit {
            true => Err(io::ErrorKind::QuotaExceeded.into()),
            false => Ok(()),
        }
    }

    fn poll_output<T>(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut Transport>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.is_read_closed {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if self.has_write_failed {
            return Poll::Pending;
        }
        let result = write(Pin::new(&mut self.transport), cx);
        let mut counters = self.state.lock_counters();
        counters.socket_bytes_sent = self.transport.socket_bytes_sent();
        if matches!(result, Poll::Ready(Err(_))) && counters.limiter.has_settings {
            // Reporting the broken pipe would hide a GOAWAY that the server sent before it closed.
            // So h2 continues to read, until that frame or the end of the input.
            self.has_write_failed = true;
            self.state.retire();
            return Poll::Pending;
        }
        result
    }
}

impl Drop for MeteredIo {
    fn drop(&mut self) {
        if !self.state.lock_counters().is_write_closed {
            // Closing a socket that has unread bytes would discard those not yet delivered.
            self.transport.probe_liveness();
        }
        self.state.record_write_closed();
    }
}

impl AsyncRead for MeteredIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if buf.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        let mut counters = self.state.lock_counters();
        if counters.limiter.is_batch_full() {
            // h2 reads until the input is pending. The driver polls again after it ends the batch.
            return Poll::Pending;
        }
        let needs_probe = mem::take(&mut counters.needs_probe);
        drop(counters);
        // tokio's readiness may be stale. If the server has closed, h2 must learn that before it
        // writes. The probe comes first, because it may replace the waker that a read registers.
        if needs_probe {
            self.transport.probe_liveness();
        }
        let initial_length = buf.filled().len();
        let mut read = Pin::new(&mut self.transport).poll_read(cx, buf);
        if let Poll::Ready(Err(error)) = &mut read {
            let kind_only = error.kind().into();
            self.state.lock_counters().read_error = Some(mem::replace(error, kind_only));
        }
        if let Err(error) = self.record_read(&buf.filled()[initial_length..]) {
            buf.set_filled(initial_length);
            read = Poll::Ready(Err(error));
        }
        if read.is_ready() && buf.filled().len() == initial_length {
            self.is_read_closed = true;
            self.state.record_write_closed();
        }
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
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_output(cx, |transport, cx| transport.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.poll_output(cx, |transport, cx| transport.poll_flush(cx));
        flushed.map_ok(|()| self.state.record_flush())
    }

    /// A shutdown can block on the peer indefinitely. The socket closes when it is dropped.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
