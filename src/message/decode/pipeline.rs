//! Decompresses a body in short steps, through one stage for each content coding.

use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};

#[cfg(feature = "brotli")]
use super::brotli::{BLOCKING_STEP_BYTES, Brotli};
use super::codec::{Codec, Flate};
use super::coding::Coding;
#[cfg(feature = "zstd")]
use super::zstd::Zstd;
use crate::message::BodyError;
use crate::report::Cause;

/// A step stops taking input after this long. A limit in bytes would not work: a kilobyte of empty
/// blocks takes as long to decode as a hundred kilobytes of an ordinary body.
const STEP_TIME: Duration = Duration::from_micros(100);
/// The most output of one step, so that the size limit and the deadline stop a compression bomb early.
const STEP_BYTES: usize = 32 * 1024;
/// A stage that feeds another may produce twice the body's limit, plus this. However small that
/// limit is, zstd reads a whole block of up to 128 KiB before it produces a byte.
const INTERMEDIATE_EXTRA_BYTES: usize = 256 * 1024;
/// The most input that a codec gets at once. Empty blocks take time and produce no output, so a
/// limit on output alone would not bound the work. Smaller slices slow down ordinary gzip.
const MAX_INPUT_BYTES: usize = 4096;
/// Limits the gzip members or zstd frames in a body. Each needs a new codec, however small it is.
const MAX_STREAMS: usize = 65_536;

pub(super) struct Pipeline {
    /// The first stage takes the bytes as received, and the last produces the decoded body.
    stages: Vec<Stage>,
    /// Whether one step can take long. A dozen bytes of brotli can fill a window of 16 MiB, and the
    /// library cannot be interrupted while it does so.
    may_block: bool,
    /// The output buffer. It is kept so that it is zeroed only once, and not for every step.
    scratch: Box<[u8]>,
    /// Returned by the next step, after the output that was decoded before it.
    pending_error: Option<BodyError>,
}

impl Pipeline {
    /// Takes `codings` in the order in which the server applied them. The caller must stop once it
    /// has more than `max_bytes` of output.
    pub(super) fn new(codings: &[Coding], max_bytes: usize) -> Self {
        let max_intermediate_bytes =
            (max_bytes.saturating_mul(2)).saturating_add(INTERMEDIATE_EXTRA_BYTES);
        let stages = codings
            .iter()
            .enumerate()
            .rev()
            .map(|(index, &coding)| Stage {
                coding,
                codec: None,
                stream_count: 0,
                input: Bytes::new(),
                may_have_output: false,
                written_bytes: 0,
                max_bytes: if index == 0 {
                    max_bytes
                } else {
                    max_intermediate_bytes
                },
            });
        let (may_block, step_bytes) = match codings {
            #[cfg(feature = "brotli")]
            _ if codings.contains(&Coding::Brotli) => (true, BLOCKING_STEP_BYTES),
            _ => (false, STEP_BYTES),
        };
        Self {
            stages: stages.collect(),
            may_block,
            scratch: vec![0; step_bytes].into(),
            pending_error: None,
        }
    }

    /// If true, the caller must call [`Self::run_step`] on a blocking thread, and not poll.
    pub(super) fn needs_blocking_step(&self) -> bool {
        self.may_block && !self.needs_input()
    }

    /// Polls for decoded bytes. They are empty if a step produced none, and `None` at the end.
    pub(super) fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        mut poll_input: impl FnMut(&mut Context<'_>) -> Poll<Result<Option<Bytes>, Cause>>,
    ) -> Poll<Result<Option<Bytes>, Cause>> {
        // This is the real clock, since tests pause tokio's.
        let deadline = Instant::now() + STEP_TIME;
        loop {
            if self.needs_input() {
                let Some(input) = ready!(poll_input(cx))? else {
                    let is_truncated = self.stages.iter().any(|stage| stage.codec.is_some());
                    return Poll::Ready(match is_truncated {
                        true => Err(BodyError::Compression.into()),
                        false => Ok(None),
                    });
                };
                self.stages[0].input = input;
            }
            if self.may_block {
                // The caller reserves memory for the blocking step before it polls again.
                return Poll::Ready(Ok(Some(Bytes::new())));
            }
            let output = self.run_step(deadline)?;
            if !output.is_empty() || Instant::now() >= deadline {
                return Poll::Ready(Ok(Some(output)));
            }
        }
    }

    /// Decodes until `scratch` is full, the input is consumed or `deadline` has passed.
    pub(super) fn run_step(&mut self, deadline: Instant) -> Result<Bytes, BodyError> {
        if let Some(error) = self.pending_error.take() {
            return Err(error);
        }
        let mut filled = 0;
        // Later stages go first, so that a stage gets input only when it has consumed its last.
        while let Some(index) = self.stages.iter().rposition(Stage::has_work) {
            match self.run_stage(index, filled) {
                Ok(written) => filled += written,
                Err(error) => self.pending_error = Some(error),
            }
            let is_full = filled == self.scratch.len();
            if is_full || self.pending_error.is_some() || Instant::now() >= deadline {
                break;
            }
        }
        Ok(Bytes::copy_from_slice(&self.scratch[..filled]))
    }

    pub(super) fn estimate_memory(&self, includes_next_step: bool) -> usize {
        let includes_window = includes_next_step && !self.needs_input();
        let stages = self.stages.iter().map(|stage| {
            let codec_bytes = stage.codec.as_deref().map_or(0, Codec::estimate_memory);
            // One step can fill brotli's window, whatever the size of its output.
            let window_bytes = match (stage.coding, includes_window) {
                #[cfg(feature = "brotli")]
                (Coding::Brotli, true) => Brotli::get_max_window_bytes(stage.max_bytes),
                _ => 0,
            };
            window_bytes.max(stage.input.len() + codec_bytes)
        });
        self.scratch.len() + stages.sum::<usize>()
    }

    fn needs_input(&self) -> bool {
        self.pending_error.is_none() && !self.stages.iter().any(Stage::has_work)
    }

    /// Runs one stage, and returns how many body bytes it wrote to `scratch` after the first
    /// `filled`. Only the last stage writes any: the others feed the next stage.
    fn run_stage(&mut self, index: usize, filled: usize) -> Result<usize, BodyError> {
        let output = &mut self.scratch[filled..];
        let written = self.stages[index].decode(output)?;
        let [stage, next, ..] = &mut self.stages[index..] else {
            return Ok(written);
        };
        if stage.written_bytes > stage.max_bytes {
            return Err(BodyError::IntermediateTooLarge(stage.max_bytes));
        }
        next.input = Bytes::copy_from_slice(&output[..written]);
        Ok(0)
    }
}

/// Decodes one content coding. Its input may be several streams, with padding after each.
struct Stage {
    coding: Coding,
    /// Set from the first byte of a stream to its last.
    codec: Option<Box<dyn Codec>>,
    stream_count: usize,
    input: Bytes,
    /// The last call filled the output buffer, so the codec may have more without further input.
    may_have_output: bool,
    written_bytes: usize,
    /// Output past this many bytes is never used.
    max_bytes: usize,
}

impl Stage {
    fn has_work(&self) -> bool {
        self.may_have_output || !self.input.is_empty()
    }

    /// Reads at most [`MAX_INPUT_BYTES`] bytes of input, and returns how many it wrote to `output`.
    fn decode(&mut self, output: &mut [u8]) -> Result<usize, BodyError> {
        let input = &self.input[..self.input.len().min(MAX_INPUT_BYTES)];
        let Some(codec) = &mut self.codec else {
            // Servers pad with zeros, and scripts leave a final line break.
            let is_padding = |byte: &&u8| **byte == 0 || byte.is_ascii_whitespace();
            match input.iter().take_while(is_padding).count() {
                padding @ 1.. if self.stream_count > 0 => self.input.advance(padding),
                _ => self.codec = Some(self.create_codec()?),
            }
            return Ok(0);
        };

        let progress = codec.decode(input, output)?;
        self.input.advance(progress.read);
        self.written_bytes = self.written_bytes.saturating_add(progress.written);
        self.may_have_output = progress.written == output.len() && !progress.has_ended;
        if progress.has_ended {
            self.codec = None;
        }
        Ok(progress.written)
    }

    fn create_codec(&mut self) -> Result<Box<dyn Codec>, BodyError> {
        // A stage with no codec has work only while it has input.
        let first_byte = self.input[0];
        self.stream_count += 1;
        Ok(match (self.coding, self.stream_count) {
            (Coding::Gzip, ..=MAX_STREAMS) => Box::new(Flate::gzip()),
            #[cfg(feature = "zstd")]
            (Coding::Zstd, ..=MAX_STREAMS) => Box::new(Zstd::new()),
            (Coding::Deflate, 1) => Box::new(Flate::deflate(first_byte)),
            #[cfg(feature = "brotli")]
            (Coding::Brotli, 1) => Box::new(Brotli::new(self.max_bytes)),
            // A deflate or brotli body is a single stream.
            (_, ..=MAX_STREAMS) => return Err(BodyError::Compression),
            _ => return Err(BodyError::TooManyStreams(MAX_STREAMS)),
        })
    }
}
