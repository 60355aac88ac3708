use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use tokio::task::coop;

use super::body::{Body, BodyKind};
use super::error::InvalidRequest;
use crate::runtime::BoxError;

/// A request body that is being sent. A stream fails if it exceeds `max_bytes` or has the wrong
/// length.
pub(crate) struct Upload {
    /// `None` for a body of bytes, and once the stream has ended.
    stream: Option<UnsyncBoxBody<Bytes, BoxError>>,
    max_bytes: usize,
    declared_length: Option<u64>,
    produced_bytes: u64,
    /// The chunk that completes `declared_length`. It is withheld until the stream has ended
    /// without an error, so that a server never mistakes a failed body for a complete one.
    last_chunk: Option<Bytes>,
    has_ended: bool,
}

impl Upload {
    /// Shares the bytes of `body`, or takes its stream, which can be done only once.
    pub(super) fn new(body: &mut Body, max_bytes: usize) -> Result<Self, InvalidRequest> {
        let bytes = body.as_bytes().cloned().filter(|bytes| !bytes.is_empty());
        let stream = match &mut body.0 {
            BodyKind::Bytes(_) => None,
            BodyKind::Stream { stream, .. } => {
                Some(stream.take().ok_or(InvalidRequest::StreamReplayed)?)
            }
        };
        Ok(Self {
            has_ended: stream.is_none() && bytes.is_none(),
            stream,
            max_bytes,
            declared_length: body.length(),
            produced_bytes: bytes.as_ref().map_or(0, Bytes::len) as u64,
            last_chunk: bytes,
        })
    }

    /// Whether `poll_data` has returned every byte.
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Returns the next chunk, which is never empty, or `None` at the end of the body.
    pub(crate) fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, InvalidRequest>> {
        while let Some(stream) = &mut self.stream {
            // A stream that is always ready must still yield to the deadline.
            ready!(coop::poll_proceed(cx)).made_progress();
            let frame = ready!(Pin::new(&mut *stream).poll_frame(cx)).transpose();
            let frame = frame.map_err(InvalidRequest::Body)?;
            let trailers = frame.as_ref().and_then(Frame::trailers_ref);
            if trailers.is_some_and(|trailers| !trailers.is_empty()) {
                return Poll::Ready(Err(InvalidRequest::Trailers));
            }
            if frame.is_none() || stream.is_end_stream() {
                self.stream = None;
            }
            let chunk = frame.and_then(|frame| frame.into_data().ok());
            let Some(chunk) = chunk.filter(|chunk| !chunk.is_empty()) else {
                continue;
            };
            self.produced_bytes += chunk.len() as u64;
            if self.produced_bytes > self.max_bytes as u64 {
                return Poll::Ready(Err(InvalidRequest::TooLarge(self.max_bytes)));
            }
            match self.declared_length {
                Some(length) if self.produced_bytes > length => break,
                Some(length) if self.produced_bytes == length => self.last_chunk = Some(chunk),
                _ => return Poll::Ready(Ok(Some(chunk))),
            }
        }

        if (self.declared_length).is_some_and(|length| length != self.produced_bytes) {
            return Poll::Ready(Err(InvalidRequest::BodyLength));
        }
        self.has_ended = true;
        Poll::Ready(Ok(self.last_chunk.take()))
    }
}
