//! Reads and decodes a response body, under the request's deadline and the client's limits.

use std::future::poll_fn;
use std::mem;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;

use super::context::RequestContext;
use super::transfer::Transfer;
use crate::limits::{MemoryReservation, TimeSlice};
use crate::message::{BodyBuffer, BodyDecoder, BodyError};
use crate::report::Cause;

/// How much of an unneeded body is read, to give a preview and to keep the connection reusable.
pub(super) const PREVIEW_BYTES: usize = 16 * 1024;
const BRIEF_READ_TIMEOUT: Duration = Duration::from_millis(250);
/// The last bytes of an uncompressed body are read without waiting for a CPU permit. Otherwise a
/// caller that has every byte could stop polling before the connection is back in the pool.
const UNTHROTTLED_BYTES: u64 = 4096;

pub(super) struct ResponseBody {
    /// Bytes that have been read but not yet given to the caller.
    pub(super) buffer: BodyBuffer,
    /// `None` once the body has ended or failed. Boxed, to keep the request's future small.
    reader: Option<Box<BodyReader>>,
}

struct BodyReader {
    transfer: Transfer,
    decoder: BodyDecoder,
    memory: MemoryReservation,
    time_slice: TimeSlice,
}

impl ResponseBody {
    /// If the body will be decoded, removes the `headers` that describe its encoded form.
    pub(super) fn new(
        transfer: Transfer,
        headers: &mut HeaderMap,
        context: &RequestContext,
    ) -> Self {
        let should_decode =
            context.settings.should_decode && transfer.progress.remaining != Some(0);
        let reader = BodyReader {
            transfer,
            decoder: BodyDecoder::new(headers, should_decode, context.settings.max_response_bytes),
            memory: MemoryReservation::default(),
            time_slice: TimeSlice::default(),
        };
        Self {
            buffer: BodyBuffer::default(),
            reader: Some(Box::new(reader)),
        }
    }

    /// Returns the next bytes of the body, beginning with any that are buffered.
    pub(super) fn poll_chunk(
        &mut self,
        cx: &mut Context<'_>,
        context: &mut RequestContext,
    ) -> Poll<Result<Option<Bytes>, Cause>> {
        if !self.buffer.is_empty() {
            return Poll::Ready(Ok(Some(self.buffer.take_bytes())));
        }
        let chunk = ready!(self.poll_read(cx, context))?;
        if chunk.is_some() && self.get_remaining() == Some(0) && !self.is_uploading() {
            // A caller that has every byte may stop polling. Read the end of the body now, so that
            // the connection returns to the pool.
            let end = tokio::task::unconstrained(poll_fn(|cx| self.poll_read(cx, context)));
            _ = std::pin::pin!(end).poll(cx);
        }
        Poll::Ready(Ok(chunk))
    }

    /// Reads the rest of the body into the buffer.
    pub(super) async fn collect(&mut self, context: &mut RequestContext) -> Result<(), Cause> {
        let max_bytes = context.settings.max_response_bytes;
        let declared_length = self.get_remaining().unwrap_or(0);
        if declared_length > max_bytes as u64 {
            self.read_briefly(PREVIEW_BYTES, context).await;
            return Err(BodyError::TooLarge(max_bytes).into());
        }
        self.buffer.expect_bytes(declared_length as usize);
        self.fill_buffer(usize::MAX, context).await
    }

    /// Like [`Self::fill_buffer`], but waits only a short time, and ignores any error.
    pub(super) async fn read_briefly(&mut self, min_bytes: usize, context: &mut RequestContext) {
        let short_deadline = context.deadline.shorten_to(BRIEF_READ_TIMEOUT);
        let deadline = mem::replace(&mut context.deadline, short_deadline);
        self.fill_buffer(min_bytes, context).await.ok();
        context.deadline = deadline;
    }

    /// Reads until `min_bytes` are buffered and the upload has finished, or until the body ends.
    pub(super) async fn fill_buffer(
        &mut self,
        min_bytes: usize,
        context: &mut RequestContext,
    ) -> Result<(), Cause> {
        poll_fn(|cx| {
            while self.needs_more_data(min_bytes) {
                match self.poll_read(cx, context)? {
                    Poll::Ready(Some(chunk)) => self.buffer.push(&chunk),
                    Poll::Pending if self.needs_more_data(min_bytes) => return Poll::Pending,
                    Poll::Ready(None) | Poll::Pending => {}
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Returns how many decoded bytes have yet to be read, if that is known.
    pub(super) fn get_remaining(&self) -> Option<u64> {
        self.reader
            .as_deref()
            .map_or(Some(0), BodyReader::get_remaining)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.reader.is_none()
    }

    /// Whether the whole body has been read and taken from the buffer.
    pub(super) fn is_consumed(&self) -> bool {
        self.has_ended() && self.buffer.is_empty()
    }

    /// Releases the connection and the permits, whether or not the body has ended.
    pub(super) fn close(&mut self) {
        self.reader = None;
    }

    pub(super) fn abort(&mut self, cause: &Cause, context: &mut RequestContext) {
        if let Some(reader) = self.reader.take() {
            reader.transfer.abort(cause, context);
        }
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        context: &mut RequestContext,
    ) -> Poll<Result<Option<Bytes>, Cause>> {
        let Some(reader) = &mut self.reader else {
            return Poll::Ready(Ok(None));
        };
        let chunk = reader.poll_read(cx, self.buffer.len(), context);
        context.record_transfer(reader.transfer.progress.stats);
        if let Poll::Ready(Ok(None)) = chunk {
            self.close();
        }
        chunk
    }

    /// Also true once every byte has been read, since reading the end of the body is what returns
    /// the connection to the pool.
    fn needs_more_data(&self, min_bytes: usize) -> bool {
        self.reader.is_some()
            && (self.buffer.len() < min_bytes
                || self.is_uploading()
                || self.get_remaining() == Some(0))
    }

    fn is_uploading(&self) -> bool {
        (self.reader.as_ref()).is_some_and(|reader| reader.transfer.progress.is_uploading)
    }
}

impl BodyReader {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffered_bytes: usize,
        context: &mut RequestContext,
    ) -> Poll<Result<Option<Bytes>, Cause>> {
        let (client, deadline) = (&context.client, &mut context.deadline);
        let (limiter, tenant) = (&client.shared.memory_limiter, client.tenant.as_ref());
        // Reading the end of a complete body takes no more memory.
        if self.get_remaining() != Some(0) {
            let decoder_bytes = self.decoder.estimate_memory(true);
            ready!(deadline.poll_queue(cx, |cx| {
                (self.memory).poll_grow_to(cx, limiter, tenant, buffered_bytes, decoder_bytes)
            }))?;
        }
        let is_throttled = self.transfer.progress.is_uploading
            || self
                .get_remaining()
                .is_none_or(|remaining| remaining > UNTHROTTLED_BYTES);
        let mut decode = |cx: &mut Context<'_>| {
            (self.decoder).poll_chunk(cx, &client.cpu_limiter, |cx| self.transfer.poll_data(cx))
        };
        let chunk = ready!(deadline.poll(cx, |cx| match is_throttled {
            true => ready!(self.time_slice.poll(cx, &client.cpu_limiter, decode)),
            false => decode(cx),
        }))?;
        // The caller may not poll again soon, so release what the step did not use.
        (self.memory).shrink_to(buffered_bytes, self.decoder.estimate_memory(false));
        Poll::Ready(chunk)
    }

    fn get_remaining(&self) -> Option<u64> {
        self.decoder.get_remaining(self.transfer.progress.remaining)
    }
}
