//! Decodes a response body, without ever blocking a tokio worker thread for long.

use std::mem;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use tokio::task::{JoinError, coop};

pub(crate) use self::coding::ACCEPTED_CODINGS;
use self::coding::Coding;
use self::pipeline::Pipeline;
use super::BodyError;
use crate::limits::{CpuLimiter, JobKind};
use crate::report::Cause;
use crate::runtime::AbortOnDrop;

#[cfg(feature = "brotli")]
mod brotli;
mod codec;
mod coding;
mod pipeline;
#[cfg(feature = "zstd")]
mod zstd;

/// Enough for an application, its server and a CDN that each compress the body again.
const MAX_CODINGS: usize = 3;
/// The step time on a blocking thread, where a step costs more to start and delays no other task.
const BLOCKING_STEP_TIME: Duration = Duration::from_millis(20);

/// Turns the body of a response into at most `max_bytes` of decoded bytes.
pub(crate) struct BodyDecoder {
    state: DecodeState,
    max_bytes: usize,
    /// Exceeds `max_bytes` once a chunk has been truncated.
    decoded_bytes: usize,
}

enum DecodeState {
    Identity,
    TooManyCodings,
    Ready(Box<Pipeline>),
    OnBlockingThread {
        step: AbortOnDrop<Result<StepResult, JoinError>>,
        required_bytes: usize,
    },
    /// The runtime shut down during a step.
    Cancelled,
}

struct StepResult(Box<Pipeline>, Result<Bytes, BodyError>);

impl BodyDecoder {
    /// If the body will be decoded, removes `Content-Length` and the known `Content-Encoding` names
    /// from `headers`. An unknown name stays.
    pub(crate) fn new(headers: &mut HeaderMap, should_decode: bool, max_bytes: usize) -> Self {
        let codings = Coding::parse_all(headers);
        let state = if !should_decode || codings.is_empty() {
            DecodeState::Identity
        } else if codings.len() > MAX_CODINGS {
            DecodeState::TooManyCodings
        } else {
            Coding::remove_known(headers);
            headers.remove(CONTENT_LENGTH);
            DecodeState::Ready(Box::new(Pipeline::new(&codings, max_bytes)))
        };
        Self {
            state,
            max_bytes,
            decoded_bytes: 0,
        }
    }

    /// How many decoded bytes are left, if that follows from the `encoded_bytes` that are left.
    pub(crate) fn get_remaining(&self, encoded_bytes: Option<u64>) -> Option<u64> {
        let is_identity = matches!(self.state, DecodeState::Identity);
        encoded_bytes.filter(|_| is_identity && self.decoded_bytes <= self.max_bytes)
    }

    /// Returns an upper estimate of the memory in windows, tables and buffers. With
    /// `includes_next_step`, it also covers a window that the next poll could fill at once.
    pub(crate) fn estimate_memory(&self, includes_next_step: bool) -> usize {
        match &self.state {
            DecodeState::Ready(pipeline) => pipeline.estimate_memory(includes_next_step),
            DecodeState::OnBlockingThread { required_bytes, .. } => *required_bytes,
            _ => 0,
        }
    }

    /// Returns the next bytes, never empty. A longer body yields `max_bytes`, and then an error.
    ///
    /// Each call does a small amount of work. If that produces no output, it wakes the task and
    /// returns `Pending`.
    pub(crate) fn poll_chunk(
        &mut self,
        cx: &mut Context<'_>,
        cpu_limiter: &CpuLimiter,
        mut poll_input: impl FnMut(&mut Context<'_>) -> Poll<Result<Option<Bytes>, Cause>>,
    ) -> Poll<Result<Option<Bytes>, Cause>> {
        let Some(allowed_bytes) = self.max_bytes.checked_sub(self.decoded_bytes) else {
            return Poll::Ready(Err(BodyError::TooLarge(self.max_bytes).into()));
        };
        // Buffered data is always ready, so spend tokio's task budget to let other tasks run.
        ready!(coop::poll_proceed(cx)).made_progress();
        if matches!(&self.state, DecodeState::Ready(pipeline) if pipeline.needs_blocking_step()) {
            self.spawn_blocking_step(cpu_limiter);
        }
        let chunk = match &mut self.state {
            DecodeState::Identity => ready!(poll_input(cx))?,
            DecodeState::TooManyCodings => match ready!(poll_input(cx))? {
                Some(_) => return Poll::Ready(Err(BodyError::TooManyCodings(MAX_CODINGS).into())),
                None => None,
            },
            DecodeState::Ready(pipeline) => ready!(pipeline.poll_step(cx, poll_input))?,
            DecodeState::OnBlockingThread { step, .. } => {
                let Ok(StepResult(pipeline, output)) = ready!(step.poll_unpin(cx)).flatten() else {
                    self.state = DecodeState::Cancelled;
                    return Poll::Ready(Err(BodyError::AlreadyFailed.into()));
                };
                self.state = DecodeState::Ready(pipeline);
                Some(output?)
            }
            DecodeState::Cancelled => return Poll::Ready(Err(BodyError::AlreadyFailed.into())),
        };
        let Some(mut chunk) = chunk else {
            return Poll::Ready(Ok(None));
        };

        self.decoded_bytes = self.decoded_bytes.saturating_add(chunk.len());
        chunk.truncate(allowed_bytes);
        if !chunk.is_empty() {
            Poll::Ready(Ok(Some(chunk)))
        } else if self.decoded_bytes > self.max_bytes {
            Poll::Ready(Err(BodyError::TooLarge(self.max_bytes).into()))
        } else {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
    }

    fn spawn_blocking_step(&mut self, cpu_limiter: &CpuLimiter) {
        let state = mem::replace(&mut self.state, DecodeState::Cancelled);
        if let DecodeState::Ready(mut pipeline) = state {
            self.state = DecodeState::OnBlockingThread {
                required_bytes: pipeline.estimate_memory(true),
                step: cpu_limiter.spawn_blocking(JobKind::Decoding, move || {
                    let output = pipeline.run_step(Instant::now() + BLOCKING_STEP_TIME);
                    StepResult(pipeline, output)
                }),
            };
        }
    }
}
