use brotli_decompressor::{
    Allocator, BrotliDecompressStream, BrotliResult, BrotliState, SliceWrapper, StandardAlloc,
};

use super::codec::{Codec, Progress};
use crate::message::BodyError;

/// The most output of one step on a blocking thread. It is large enough that a small response ends,
/// and frees its window, within one step.
pub(super) const BLOCKING_STEP_BYTES: usize = 128 * 1024;
/// The most input for one call. It is less than other codecs get, since a kilobyte of brotli can
/// describe hundreds of Huffman tables.
const MAX_INPUT_BYTES: usize = 1024;

/// One brotli stream.
///
/// The library decodes all the input it can into its window, however small the output buffer is. A
/// few bytes can fill the window, so only the window's size bounds the work of one call.
pub(super) struct Brotli {
    state: BrotliState<ByteCounter, ByteCounter, ByteCounter>,
    /// The most output that is needed. It becomes `None` once the first byte has been read.
    limit: Option<usize>,
}

impl Brotli {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            // Strict means the standard's windows of up to 16 MiB. `new` would allow 1 GiB.
            state: BrotliState::new_strict(ByteCounter(0), ByteCounter(0), ByteCounter(0)),
            limit: Some(limit),
        }
    }

    pub(super) fn get_max_window_bytes(limit: usize) -> usize {
        1 << (17 + (narrow_window(0b1111, limit) >> 1))
    }
}

impl Codec for Brotli {
    fn decode(&mut self, input: &[u8], output: &mut [u8]) -> Result<Progress, BodyError> {
        if let Some(&first_byte) = input.first()
            && let Some(limit) = self.limit.take()
        {
            return self.decode(&[narrow_window(first_byte, limit)], output);
        }

        let input = &input[..input.len().min(MAX_INPUT_BYTES)];
        let (mut read, mut written) = (0, 0);
        let result = BrotliDecompressStream(
            &mut input.len(),
            &mut read,
            input,
            &mut output.len(),
            &mut written,
            output,
            &mut 0,
            &mut self.state,
        );
        match result {
            BrotliResult::ResultFailure => Err(BodyError::Compression),
            _ => Ok(Progress {
                read,
                written,
                has_ended: matches!(result, BrotliResult::ResultSuccess),
            }),
        }
    }

    fn estimate_memory(&self) -> usize {
        let state = &self.state;
        size_of::<Self>() + state.alloc_u8.0 + state.alloc_u32.0 + state.alloc_hc.0
    }
}

/// Rewrites a stream's first byte to declare the smallest window that holds `limit` bytes.
///
/// Until a window is full, its size makes no difference to the output. The low four bits `nnn1`
/// declare 2^(17 + nnn) bytes, and any other pattern a smaller window (RFC 7932, section 9.1).
fn narrow_window(first_byte: u8, limit: usize) -> u8 {
    if first_byte & 1 == 0 {
        return first_byte;
    }
    let declared = first_byte >> 1 & 0b111;
    // The last step may run past the limit, and must still end well inside the window.
    let needed = limit.saturating_add(2 * BLOCKING_STEP_BYTES);
    let narrowed = (1..declared).find(|nnn| 1 << (17 + nnn) >= needed);
    first_byte & 0b1111_0001 | narrowed.unwrap_or(declared) << 1
}

/// An allocator that uses the ordinary heap and counts the bytes in use.
struct ByteCounter(usize);

impl<T: Clone + Default> Allocator<T> for ByteCounter {
    type AllocatedMemory = <StandardAlloc as Allocator<T>>::AllocatedMemory;

    fn alloc_cell(&mut self, length: usize) -> Self::AllocatedMemory {
        self.0 += length * size_of::<T>();
        StandardAlloc::default().alloc_cell(length)
    }

    fn free_cell(&mut self, cell: Self::AllocatedMemory) {
        self.0 = self.0.saturating_sub(size_of_val(cell.slice()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_is_narrowed_to_limit_plus_two_steps() {
        for (first_byte, limit, narrowed) in [
            (0b1111_1111, 0, 0b1111_0011),
            (0b1111_1111, 1, 0b1111_0101),
            (0b0000_0101, usize::MAX, 0b0000_0101),
            // A window of 64 KiB takes one bit, so the next three are data.
            (0b0000_1110, 0, 0b0000_1110),
        ] {
            assert_eq!(narrow_window(first_byte, limit), narrowed);
        }
    }

    #[test]
    fn allocation_is_counted_until_freed() {
        let mut codec = Brotli::new(0);
        let initial_bytes = codec.estimate_memory();
        let window = Allocator::<u8>::alloc_cell(&mut codec.state.alloc_u8, 1000);
        Allocator::<u32>::alloc_cell(&mut codec.state.alloc_u32, 100);
        Allocator::<u32>::alloc_cell(&mut codec.state.alloc_hc, 10);
        assert_eq!(codec.estimate_memory() - initial_bytes, 1440);
        Allocator::<u8>::free_cell(&mut codec.state.alloc_u8, window);
        assert_eq!(codec.estimate_memory() - initial_bytes, 440);
    }
}
