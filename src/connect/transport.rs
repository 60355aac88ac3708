//! A connected stream, with or without TLS, and the record of where it leads.

use std::future::poll_fn;
use std::io::{self, Read};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::io::{AsyncRead, ReadBuf};
use tokio::task::unconstrained;
use tokio::time::Instant;
use tokio_rustls::client::TlsStream;

use super::socket::{AsyncStream, Socket};
use crate::guard::Peer;
use crate::runtime::forward_writes;
use crate::url::Origin;

/// TLS session tickets take one or two reads. A connection that needs this many is not reused.
const MAX_PROBE_READS: usize = 8;

/// Where a connection leads, and since when. Only the dialer constructs it.
pub(crate) struct ConnectionMeta {
    pub(crate) origin: Origin,
    pub(crate) peer: Peer,
    pub(crate) opened_at: Instant,
    /// The duration of the TCP handshake, including any upstream proxy's.
    pub(crate) round_trip: Duration,
}

pub(crate) struct Transport {
    stream: Stream,
    meta: Arc<ConnectionMeta>,
    /// While a request is incomplete, dropping the transport must not send TLS's `close_notify`.
    is_mid_request: bool,
}

pub(super) enum Stream {
    Plain(Box<Socket>),
    Tls(Box<TlsStream<Socket>>),
}

impl Transport {
    pub(super) fn new(stream: Stream, meta: ConnectionMeta) -> Self {
        Self {
            stream,
            meta: Arc::new(meta),
            is_mid_request: false,
        }
    }

    pub(crate) fn meta(&self) -> &Arc<ConnectionMeta> {
        &self.meta
    }

    pub(crate) fn set_mid_request(&mut self, is_mid_request: bool) {
        self.is_mid_request = is_mid_request;
    }

    pub(crate) fn reset_on_drop(&mut self) -> io::Result<()> {
        self.is_mid_request = true;
        self.socket().set_zero_linger()
    }

    /// Reads without blocking, and returns true if the peer has neither closed the stream nor sent
    /// data on it.
    pub(crate) fn probe_liveness(&mut self) -> bool {
        let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        let (socket, session) = match &mut self.stream {
            Stream::Plain(socket) => return socket.read(&mut [0]).is_err_and(would_block),
            Stream::Tls(stream) => stream.get_mut(),
        };
        for _ in 0..MAX_PROBE_READS {
            if session.process_new_packets().is_err() || !session.wants_read() {
                return false;
            }
            match session.read_tls(socket) {
                Ok(0) => return false,
                Ok(_) => {}
                Err(error) => return would_block(error),
            }
        }
        false
    }

    /// Arranges for `waker` to be woken on input. Returns false if the connection is not live.
    pub(crate) fn register_waker(&mut self, waker: &Waker) -> bool {
        // Input that has already arrived may be only a TLS session ticket.
        self.poll_input(waker).is_pending()
            || (self.probe_liveness() && self.poll_input(waker).is_pending())
    }

    /// The bytes, TLS included, that the operating system has accepted for sending.
    pub(crate) fn socket_bytes_sent(&self) -> u64 {
        self.socket().bytes_sent()
    }

    /// The bytes, TLS included, that have been read. The count may wrap.
    pub(crate) fn socket_bytes_received(&self) -> usize {
        self.socket().bytes_received()
    }

    pub(crate) fn is_http2(&self) -> bool {
        matches!(&self.stream, Stream::Tls(tls) if tls.get_ref().1.alpn_protocol() == Some(b"h2"))
    }

    fn poll_input(&mut self, waker: &Waker) -> Poll<io::Result<()>> {
        let socket = match &mut self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream.get_mut().0,
        };
        let input = pin!(unconstrained(poll_fn(|cx| socket.poll_fill(cx))));
        input.poll(&mut Context::from_waker(waker))
    }

    fn socket(&self) -> &Socket {
        match &self.stream {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => stream.get_ref().0,
        }
    }

    fn as_io(&mut self) -> &mut dyn AsyncStream {
        match &mut self.stream {
            Stream::Plain(socket) => &mut **socket,
            Stream::Tls(stream) => &mut **stream,
        }
    }
}

impl Drop for Transport {
    /// Sends `close_notify` if that can be done without blocking.
    fn drop(&mut self) {
        if let Stream::Tls(stream) = &mut self.stream
            && !self.is_mid_request
        {
            let (socket, session) = stream.get_mut();
            session.send_close_notify();
            session.write_tls(socket).ok();
        }
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(self.get_mut().as_io()).poll_read(cx, buf)
    }
}

forward_writes!(tokio::io::AsyncWrite, Transport, |this| this.as_io());
