use zstd_safe::zstd_sys::ZSTD_ErrorCode::ZSTD_error_frameParameter_windowTooLarge as WindowTooLarge;
use zstd_safe::{BLOCKSIZE_MAX, DCtx, DParameter, InBuffer, OutBuffer};

use super::codec::{Codec, Progress};
use crate::message::BodyError;

/// 8 MiB, the limit that RFC 9659 sets for HTTP. Levels up to 19 stay within it.
const MAX_ZSTD_WINDOW_BITS: u32 = 23;

/// One zstd frame.
pub(super) struct Zstd {
    context: DCtx<'static>,
    /// An estimate of the memory written to: the context's initial size, plus all input and output.
    touched_bytes: usize,
}

impl Zstd {
    pub(super) fn new() -> Self {
        let mut context = DCtx::create();
        context
            .set_parameter(DParameter::WindowLogMax(MAX_ZSTD_WINDOW_BITS))
            .expect("a new context takes any window that the format allows");
        let touched_bytes = context.sizeof();
        Self {
            context,
            touched_bytes,
        }
    }
}

impl Codec for Zstd {
    fn decode(&mut self, input: &[u8], output: &mut [u8]) -> Result<Progress, BodyError> {
        let (mut input, mut output) = (InBuffer::around(input), OutBuffer::around(output));
        let has_ended = match self.context.decompress_stream(&mut output, &mut input) {
            Ok(next_input_hint) => next_input_hint == 0,
            // zstd returns the negative of an error's number.
            Err(code) if code.wrapping_neg() == WindowTooLarge as usize => {
                return Err(BodyError::ZstdWindow);
            }
            Err(_) => return Err(BodyError::Compression),
        };
        let (read, written) = (input.pos(), output.pos());
        self.touched_bytes = self.touched_bytes.saturating_add(read + written);
        Ok(Progress {
            read,
            written,
            has_ended,
        })
    }

    /// The declared window is reserved at once, but takes memory only as it is written to.
    fn estimate_memory(&self) -> usize {
        let block_and_literals = 2 * BLOCKSIZE_MAX as usize;
        (self.context.sizeof()).min(self.touched_bytes.saturating_add(block_and_literals))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zstd_memory_covers_two_blocks_and_written_window() {
        // A window of 8 MiB, and eight blocks that each repeat one byte 128 Ki times.
        let mut frame = b"\x28\xb5\x2f\xfd\x00\x68".to_vec();
        frame.extend(b"\x02\x00\x10a".repeat(8));
        let mut codec = Zstd::new();
        let initial_bytes = codec.estimate_memory();
        let progress = codec.decode(&frame, &mut vec![0; 2 << 20]).unwrap();
        assert_eq!(progress.written, 1 << 20);
        assert_eq!((codec.estimate_memory() - initial_bytes) >> 10, 1024 + 256);
    }
}
