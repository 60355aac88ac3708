//! A stream that fails after a set number of bytes. Below TLS, it also truncates records.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::plan::ConnectionFault;

pub struct FaultInjectingStream<S> {
    pub socket: S,
    pub trigger: FaultTrigger,
}

/// Controls when a [`FaultInjectingStream`] fails. It is a shared handle, because TLS and HTTP/2
/// own the stream by the time that it is armed.
#[derive(Clone, Default)]
pub struct FaultTrigger(Arc<Mutex<TriggerState>>);

#[derive(Default)]
struct TriggerState {
    fault_kind: Option<(ConnectionFault, usize)>,
    has_fired: bool,
}

impl FaultTrigger {
    pub fn arm(&self, fault_kind: ConnectionFault, after_bytes: usize) {
        self.0.lock().unwrap().fault_kind = Some((fault_kind, after_bytes));
    }

    /// Returns the fault, once it has fired.
    pub fn fired_fault(&self) -> Option<ConnectionFault> {
        let state = self.0.lock().unwrap();
        state
            .fault_kind
            .filter(|_| state.has_fired)
            .map(|(fault_kind, _)| fault_kind)
    }

    fn limit_length(&self, requested: usize) -> io::Result<usize> {
        let mut state = self.0.lock().unwrap();
        let remaining = state
            .fault_kind
            .map_or(usize::MAX, |(_, remaining)| remaining);
        state.has_fired |= remaining == 0;
        match state.has_fired {
            true => Err(io::ErrorKind::ConnectionAborted.into()),
            false => Ok(requested.min(remaining)),
        }
    }

    fn consume_bytes(&self, bytes: usize) {
        if let Some((_, remaining)) = &mut self.0.lock().unwrap().fault_kind {
            *remaining -= bytes;
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FaultInjectingStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (before, allowed) = (
            buf.filled().len(),
            self.trigger.limit_length(buf.remaining())?,
        );
        ready!(Pin::new(&mut (&mut self.socket).take(allowed as u64)).poll_read(cx, buf))?;
        self.trigger.consume_bytes(buf.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FaultInjectingStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let allowed = self.trigger.limit_length(buf.len())?;
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, &buf[..allowed]))?;
        self.trigger.consume_bytes(written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
