//! Splits a request body into chunks for h2, and tracks how much of it has been written.
//!
//! The request polls its own body, so the caller's code never runs on the connection's task.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};

use super::state::{ConnectionState, UploadProgress};
use crate::message::{InvalidRequest, Upload};

/// h2 buffers whatever it is given, so it gets one chunk at a time, cut to about this size.
const MAX_CHUNK_BYTES: usize = 64 * 1024;
/// Ready frames of the body are joined up to this size, since each chunk wakes both tasks.
const MIN_CHUNK_BYTES: usize = 16 * 1024;

pub(super) struct UploadChunker {
    upload: Upload,
    /// The rest of the last data that `upload` returned.
    remainder: Bytes,
    queued_bytes: u64,
    pub(super) progress: Arc<UploadProgress>,
}

impl UploadChunker {
    pub(super) fn new(upload: Upload) -> Self {
        let progress = Arc::new(UploadProgress::default());
        if upload.has_ended() {
            progress.finish(true);
        }
        Self {
            upload,
            remainder: Bytes::new(),
            queued_bytes: 0,
            progress,
        }
    }

    /// Returns the next chunk, if h2 has written the previous one and the body has data ready.
    pub(super) fn next_chunk(
        &mut self,
        cx: &mut Context<'_>,
        state: &Arc<ConnectionState>,
    ) -> Result<Option<UploadChunk>, InvalidRequest> {
        if self.is_exhausted() {
            return Ok(None);
        }
        self.progress.waker.register(cx.waker());
        if self.progress.written_bytes() < self.queued_bytes {
            return Ok(None);
        }
        let mut bytes = Bytes::new();
        while bytes.len() < MIN_CHUNK_BYTES && !self.is_exhausted() {
            if self.remainder.is_empty() {
                match self.upload.poll_data(cx)? {
                    Poll::Ready(data) => self.remainder = data.unwrap_or_default(),
                    Poll::Pending if bytes.is_empty() => return Ok(None),
                    Poll::Pending => break,
                }
            }
            let data = (self.remainder).split_to(self.remainder.len().min(MAX_CHUNK_BYTES));
            bytes = match bytes.is_empty() {
                true => data,
                false => {
                    let mut joined = Vec::from(bytes);
                    joined.extend_from_slice(&data);
                    joined.into()
                }
            };
        }
        if self.is_exhausted() {
            // Only a response can make the request wait for the last chunk.
            self.progress.waker.take();
        }
        self.queued_bytes += bytes.len() as u64;
        state.lock_counters().limiter.record_upload(bytes.len());
        Ok(Some(UploadChunk {
            is_last: self.is_exhausted(),
            is_written: false,
            bytes,
            progress: self.progress.clone(),
            state: state.clone(),
        }))
    }

    /// Whether the last chunk has been returned.
    pub(super) fn is_exhausted(&self) -> bool {
        self.upload.has_ended() && self.remainder.is_empty()
    }
}

/// A buffer that reports its progress, because h2 accepts data long before it writes it.
pub(super) struct UploadChunk {
    bytes: Bytes,
    pub(super) is_last: bool,
    is_written: bool,
    progress: Arc<UploadProgress>,
    state: Arc<ConnectionState>,
}

impl Buf for UploadChunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.progress.record_write(count);
        if self.is_last && self.bytes.is_empty() && !mem::replace(&mut self.is_written, true) {
            self.state.finish_on_flush(self.progress.clone());
        }
    }
}

impl Drop for UploadChunk {
    fn drop(&mut self) {
        match self.bytes.is_empty() {
            // h2 does not call `advance` for a chunk that only ends the stream.
            true => self.advance(0),
            false => self.progress.finish(false),
        }
    }
}
