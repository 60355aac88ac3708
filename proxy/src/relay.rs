//! Copies bytes both ways between two streams. An idle tunnel holds no buffer.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

thread_local! {
    /// The read buffer for all tunnels on this thread. A tunnel copies out of it only the bytes
    /// that it cannot write at once.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; BUFFER_BYTES]);
}

#[derive(Default)]
pub(crate) struct Relay {
    /// From the client to the server.
    pub(crate) upload: Direction,
    pub(crate) download: Direction,
}

/// One direction of a tunnel, which reads from a source and writes to a sink.
#[derive(Default)]
pub(crate) struct Direction {
    pub(crate) byte_count: u64,
    unsent: Bytes,
    state: DirectionState,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum DirectionState {
    #[default]
    Open,
    /// The source has reached end of file, and the sink has not been shut down yet.
    ShuttingDown,
    Closed,
    /// The sink has closed (broken pipe). The other direction may still read what it had sent.
    BrokenPipe,
    /// Writing to the sink failed in another way, so what it had sent may be incomplete.
    Reset,
}

impl Relay {
    /// Ready once both directions have ended. It fails if either connection broke.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut (impl AsyncRead + AsyncWrite + Unpin),
        server: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        loop {
            // One step each, so that a busy direction cannot starve the other.
            let upload = self.upload.poll_step(cx, client, server)?;
            let download = self.download.poll_step(cx, server, client)?;
            let states = [self.upload.state, self.download.state];
            if !states.contains(&DirectionState::Open) {
                return Poll::Ready(match states.contains(&DirectionState::Reset) {
                    true => Err(io::ErrorKind::ConnectionReset.into()),
                    false => Ok(()),
                });
            }
            if upload.is_pending() && download.is_pending() {
                return Poll::Pending;
            }
        }
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        self.upload.byte_count + self.download.byte_count
    }
}

impl Direction {
    pub(crate) fn queue_unsent(&mut self, bytes: &[u8]) {
        self.unsent = Bytes::copy_from_slice(bytes);
    }

    pub(crate) fn take_unsent(&mut self) -> Bytes {
        std::mem::take(&mut self.unsent)
    }

    /// Whether the sink closed while the source was still sending.
    pub(crate) fn has_broken_pipe(&self) -> bool {
        self.state == DirectionState::BrokenPipe
    }

    /// Does one read, write or shutdown. `Ready` means that it made progress.
    fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut (impl AsyncRead + Unpin),
        sink: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        let sink = Pin::new(sink);
        match self.state {
            DirectionState::Closed | DirectionState::BrokenPipe | DirectionState::Reset => {
                return Poll::Pending;
            }
            DirectionState::ShuttingDown => {
                ready!(sink.poll_shutdown(cx)).ok();
                self.state = DirectionState::Closed;
            }
            DirectionState::Open if !self.unsent.is_empty() => {
                let written = self.record_write(ready!(sink.poll_write(cx, &self.unsent)));
                self.unsent.advance(written);
                if self.unsent.is_empty() {
                    self.unsent = Bytes::new();
                }
            }
            DirectionState::Open => {
                return BUFFER.with_borrow_mut(|buffer| {
                    let mut buffer = ReadBuf::new(buffer);
                    ready!(Pin::new(source).poll_read(cx, &mut buffer))?;
                    self.write_or_queue(cx, buffer.filled(), sink);
                    Poll::Ready(Ok(()))
                });
            }
        }
        Poll::Ready(Ok(()))
    }

    fn write_or_queue(
        &mut self,
        cx: &mut Context<'_>,
        read: &[u8],
        sink: Pin<&mut impl AsyncWrite>,
    ) {
        if read.is_empty() {
            self.state = DirectionState::ShuttingDown;
            return;
        }
        let written = match sink.poll_write(cx, read) {
            Poll::Ready(written) => self.record_write(written),
            Poll::Pending => 0,
        };
        self.queue_unsent(&read[written..]);
    }

    fn record_write(&mut self, written: io::Result<usize>) -> usize {
        self.state = match written {
            Ok(written @ 1..) => {
                self.byte_count += written as u64;
                return written;
            }
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => DirectionState::BrokenPipe,
            _ => DirectionState::Reset,
        };
        0
    }
}

const BUFFER_BYTES: usize = 256 * 1024;

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn response_is_relayed_after_broken_pipe_on_upload() {
        let ((mut client, mut client_side), (mut server, mut server_side)) =
            (duplex(4), duplex(64));
        server.write_all(b"the whole answer").await.unwrap();
        drop(server);
        client.write_all(b"more").await.unwrap();

        let (mut relay, mut received) = (Relay::default(), [0; 16]);
        let relay_future = poll_fn(|cx| relay.poll(cx, &mut client_side, &mut server_side));
        tokio::try_join!(relay_future, client.read_exact(&mut received)).unwrap();
        assert!(received == *b"the whole answer" && relay.upload.has_broken_pipe());
    }
}
