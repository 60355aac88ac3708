use std::mem;

use bytes::Bytes;

const BLOCK_BYTES: usize = 64 * 1024;
/// A declared length is allocated once this fraction of it has arrived, since it may be false.
const PREALLOCATION_RATIO: usize = 16;

/// Body bytes that have been read but not yet given to the caller.
///
/// They are stored in 64 KiB blocks, which the allocator can reuse for any other body. Buffers that
/// grew by doubling would fragment the heap, and the process would hold three times the memory that
/// the body budget counts.
#[derive(Default)]
pub(crate) struct BodyBuffer {
    full_blocks: Vec<Vec<u8>>,
    last_block: Vec<u8>,
    len: usize,
    expected_length: Option<usize>,
}

impl BodyBuffer {
    /// If `byte_count` more bytes follow, the body ends up in one block and is not copied again.
    pub(crate) fn expect_bytes(&mut self, byte_count: usize) {
        self.expected_length = Some(self.len + byte_count);
    }

    pub(crate) fn push(&mut self, mut bytes: &[u8]) {
        self.len += bytes.len();
        let should_allocate = |length: &mut usize| *length / PREALLOCATION_RATIO <= self.len;
        if let Some(length) = self.expected_length.take_if(should_allocate) {
            self.last_block = self.join_blocks(length);
        }
        loop {
            let free_bytes = self.last_block.capacity().max(BLOCK_BYTES) - self.last_block.len();
            let (fitting, excess) = bytes.split_at(free_bytes.min(bytes.len()));
            self.last_block.extend_from_slice(fitting);
            if excess.is_empty() {
                return;
            }
            let next_block = Vec::with_capacity(BLOCK_BYTES);
            (self.full_blocks).push(mem::replace(&mut self.last_block, next_block));
            bytes = excess;
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// All of the bytes, or at least the first 64 KiB.
    pub(crate) fn as_prefix(&self) -> &[u8] {
        self.full_blocks.first().unwrap_or(&self.last_block)
    }

    pub(crate) fn take_bytes(&mut self) -> Bytes {
        let mut buffer = mem::take(self);
        match buffer.full_blocks.is_empty() {
            true => buffer.last_block.into(),
            false => buffer.join_blocks(buffer.len).into(),
        }
    }

    fn join_blocks(&mut self, capacity: usize) -> Vec<u8> {
        let mut joined = Vec::with_capacity(capacity);
        let last_block = mem::take(&mut self.last_block);
        for block in self.full_blocks.drain(..).chain([last_block]) {
            joined.extend_from_slice(&block);
        }
        joined
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_is_kept_and_capacity_follows_received_bytes() {
        let body = Vec::from_iter((0..2_000_000_u32).map(|n| (n % 251) as u8));
        for (expected_length, chunk_size) in
            [(0, 1000), (0, 70_000), (100_000, 4096), (body.len(), 333)]
        {
            let mut buffer = BodyBuffer::default();
            buffer.expect_bytes(expected_length);
            for chunk in body.chunks(chunk_size) {
                buffer.push(chunk);
                let max_capacity = expected_length.min(PREALLOCATION_RATIO * buffer.len());
                assert!(buffer.last_block.capacity() <= max_capacity.max(2 * BLOCK_BYTES));
            }
            assert!(buffer.as_prefix().len() >= BLOCK_BYTES);
            assert!(body.starts_with(buffer.as_prefix()));
            assert!(buffer.take_bytes() == body && buffer.is_empty());
        }
    }
}
