//! A socket that counts its bytes. Over HTTP/1, "not sent" means that the operating system accepted
//! no byte of the request.

use std::cell::Cell;
use std::io::{self, IoSlice, Read, Write};
use std::mem;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::coop;

/// rustls reads 4 KiB at a time, which makes system calls most of the cost of a large body.
const READ_AHEAD: usize = 64 * 1024;

thread_local! {
    /// One read-ahead buffer is reused on each thread. Allocating one for each burst of data would
    /// make glibc shrink and regrow its heap.
    static SPARE_BUFFER: Cell<BytesMut> = Cell::default();
}

pub(super) trait AsyncStream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncStream for T {}

/// A connected socket that counts the bytes sent and received.
pub(super) struct Socket {
    raw: RawSocket,
    bytes_sent: u64,
    bytes_received: Arc<AtomicUsize>,
    /// Bytes that were read ahead. It holds no memory while it is empty.
    read_buffer: BytesMut,
    last_read_was_full: bool,
}

pub(super) enum RawSocket {
    Tcp(TcpStream),
    #[cfg(feature = "testing")]
    Memory(tokio::io::DuplexStream),
}

impl Socket {
    pub(super) fn new(raw: RawSocket) -> Self {
        Self {
            raw,
            bytes_sent: 0,
            bytes_received: Arc::default(),
            read_buffer: BytesMut::new(),
            last_read_was_full: false,
        }
    }

    /// The bytes that the operating system has accepted for sending.
    pub(super) fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// The bytes that have been read.
    pub(super) fn bytes_received(&self) -> usize {
        self.bytes_received.load(Relaxed)
    }

    /// A shared handle to the count of bytes read, for use while TLS owns the socket.
    pub(super) fn share_read_counter(&self) -> Arc<AtomicUsize> {
        self.bytes_received.clone()
    }

    pub(super) fn set_zero_linger(&self) -> io::Result<()> {
        match &self.raw {
            RawSocket::Tcp(stream) => stream.set_zero_linger(),
            #[cfg(feature = "testing")]
            RawSocket::Memory(_) => Ok(()),
        }
    }

    /// Reads ahead, unless earlier bytes are still waiting.
    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.read_buffer.is_empty() {
            return Poll::Ready(Ok(()));
        }
        self.read_buffer = SPARE_BUFFER.take();
        self.read_buffer.reserve(READ_AHEAD);
        let read = pin!(self.raw.as_io().read_buf(&mut self.read_buffer)).poll(cx);
        self.last_read_was_full = matches!(read, Poll::Ready(Ok(READ_AHEAD..)));
        self.release_buffer();
        read.map_ok(drop)
    }

    fn release_buffer(&mut self) {
        if self.read_buffer.is_empty() {
            SPARE_BUFFER.set(mem::take(&mut self.read_buffer));
        }
    }
}

impl RawSocket {
    fn as_io(&mut self) -> &mut dyn AsyncStream {
        match self {
            Self::Tcp(stream) => stream,
            #[cfg(feature = "testing")]
            Self::Memory(stream) => stream,
        }
    }
}

/// Reads what has arrived by now. Unlike a poll, this does not trust tokio's cached readiness.
impl Read for Socket {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let read = match &mut self.raw {
            _ if !self.read_buffer.is_empty() => {
                let read = (&mut self.read_buffer).reader().read(buf);
                self.release_buffer();
                read
            }
            RawSocket::Tcp(stream) => (&*SockRef::from(&*stream)).read(buf),
            #[cfg(feature = "testing")]
            RawSocket::Memory(stream) => crate::runtime::poll_once(stream.read(buf))
                .unwrap_or_else(|| Err(io::ErrorKind::WouldBlock.into())),
        }?;
        self.bytes_received.fetch_add(read, Relaxed);
        Ok(read)
    }
}

/// Writes what the operating system takes at once, without waiting.
impl Write for Socket {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        match &mut self.raw {
            RawSocket::Tcp(stream) => stream.try_write(buf),
            #[cfg(feature = "testing")]
            RawSocket::Memory(stream) => {
                crate::runtime::poll_once(tokio::io::AsyncWriteExt::write(stream, buf))
                    .unwrap_or_else(|| Err(io::ErrorKind::WouldBlock.into()))
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let capacity = buf.remaining();
        if self.read_buffer.is_empty() && (!self.last_read_was_full || capacity >= READ_AHEAD) {
            ready!(Pin::new(self.raw.as_io()).poll_read(cx, buf))?;
            self.last_read_was_full = buf.remaining() == 0;
        } else {
            // Buffered bytes are always ready, so spend tokio's task budget to let other tasks run.
            ready!(coop::poll_proceed(cx)).made_progress();
            ready!(self.poll_fill(cx))?;
            let length = capacity.min(self.read_buffer.len());
            buf.put_slice(&self.read_buffer[..length]);
            self.read_buffer.advance(length);
            self.release_buffer();
        }
        self.bytes_received
            .fetch_add(capacity - buf.remaining(), Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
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
        let io = Pin::new(self.raw.as_io());
        let written = ready!(match bufs {
            // `send` costs the kernel less than `writev`.
            [buf] => io.poll_write(cx, buf),
            _ => io.poll_write_vectored(cx, bufs),
        })?;
        self.bytes_sent += written as u64;
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.raw.as_io()).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.raw.as_io()).poll_shutdown(cx)
    }
}
