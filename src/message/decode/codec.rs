//! The interface of a decompressor, and its implementations for gzip and deflate.

use zlib_rs::{Inflate, InflateFlush, Status};

use crate::message::BodyError;

const FLATE_WINDOW_BITS: u8 = 15;
const FLATE_TABLE_BYTES: usize = 16 * 1024;
/// Added to the window bits, this selects gzip's header in place of zlib's.
const GZIP_HEADER: u8 = 16;

/// The decompressor of one stream: a gzip member, a zstd frame, or a whole deflate or brotli body.
pub(super) trait Codec: Send + Sync {
    /// If this does not fill `output`, all the input that it has read is fully decoded.
    fn decode(&mut self, input: &[u8], output: &mut [u8]) -> Result<Progress, BodyError>;

    /// An upper estimate of the memory in use.
    fn estimate_memory(&self) -> usize;
}

pub(super) struct Progress {
    pub(super) read: usize,
    pub(super) written: usize,
    pub(super) has_ended: bool,
}

/// One gzip member, or one deflate stream.
pub(super) struct Flate(Inflate);

impl Flate {
    pub(super) fn gzip() -> Self {
        Self(Inflate::new(true, GZIP_HEADER + FLATE_WINDOW_BITS))
    }

    pub(super) fn deflate(first_byte: u8) -> Self {
        // A zlib header's low four bits are 8. No encoder starts a raw deflate stream that way.
        Self(Inflate::new(first_byte & 0x0f == 8, FLATE_WINDOW_BITS))
    }
}

impl Codec for Flate {
    fn decode(&mut self, input: &[u8], output: &mut [u8]) -> Result<Progress, BodyError> {
        let (read_before, written_before) = (self.0.total_in(), self.0.total_out());
        let status = (self.0)
            .decompress(input, output, InflateFlush::NoFlush)
            .map_err(|_| BodyError::Compression)?;
        Ok(Progress {
            read: (self.0.total_in() - read_before) as usize,
            written: (self.0.total_out() - written_before) as usize,
            has_ended: status == Status::StreamEnd,
        })
    }

    fn estimate_memory(&self) -> usize {
        (1 << FLATE_WINDOW_BITS) + FLATE_TABLE_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gzip_memory_covers_window_and_tables() {
        assert!((40 << 10..64 << 10).contains(&Flate::gzip().estimate_memory()));
    }
}
