//! The bytes of every body, known to both ends so that both can verify them.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body::{Body, Frame};

/// The first `length` bytes of one fixed text, without copying.
pub fn get_prefix(length: usize) -> Bytes {
    Bytes::from_static(get_text(length))
}

/// Compares a complete body with the expected `length` bytes.
pub fn verify(body: &[u8], length: usize) -> Result<()> {
    ensure!(
        body == get_text(length),
        "the body differs from the expected {length} bytes"
    );
    Ok(())
}

/// Verifies a body incrementally.
pub struct Verifier {
    expected: &'static [u8],
}

impl Verifier {
    pub fn new(length: usize) -> Self {
        Self {
            expected: get_text(length),
        }
    }

    pub fn feed(&mut self, chunk: &[u8]) -> Result<()> {
        ensure!(self.expected.starts_with(chunk), "the body is corrupt");
        self.expected = &self.expected[chunk.len()..];
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.expected.is_empty()
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.is_complete(), "the body is truncated");
        Ok(())
    }
}

/// A body with no size hint, which is therefore sent with chunked encoding.
pub struct ChunkedBody {
    remaining: Bytes,
}

impl ChunkedBody {
    pub fn new(bytes: Bytes) -> Self {
        Self { remaining: bytes }
    }
}

impl Body for ChunkedBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let length = self.remaining.len().min(CHUNK_SIZE);
        Poll::Ready((length > 0).then(|| Ok(Frame::data(self.remaining.split_to(length)))))
    }
}

/// Returns a deterministic 64-bit hash of `index`.
pub fn hash_index(index: usize) -> u64 {
    let product = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (product ^ (product >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn get_text(length: usize) -> &'static [u8] {
    // Built lazily, so a process that sends no large body does not allocate one.
    static SHORT: OnceLock<Vec<u8>> = OnceLock::new();
    static LONG: OnceLock<Vec<u8>> = OnceLock::new();
    match length <= SHORT_TEXT_LENGTH {
        true => &SHORT.get_or_init(|| generate_records(SHORT_TEXT_LENGTH))[..length],
        false => &LONG.get_or_init(|| generate_records(LONG_TEXT_LENGTH))[..length],
    }
}

/// Returns `length` bytes of JSON lines, with a compression ratio typical of API responses.
fn generate_records(length: usize) -> Vec<u8> {
    // Sized once, because freeing a large block changes how glibc serves later ones.
    let mut text = Vec::with_capacity(length);
    let lines = (0..).map(|id| {
        let token = hash_index(id);
        format!("{{\"id\":{id},\"event\":\"delivered\",\"token\":\"{token:016x}\"}}\n")
    });
    text.extend(lines.flat_map(String::into_bytes).take(length));
    text
}

pub const MEDIA_TYPE: &str = "application/x-ndjson";
pub const KB: usize = 1024;

const CHUNK_SIZE: usize = 4 * KB;
const SHORT_TEXT_LENGTH: usize = 256 * KB;
const LONG_TEXT_LENGTH: usize = 8 * KB * KB;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verify_accepts_only_exact_body() {
        let body = get_prefix(200);
        assert!(verify(&body, 200).is_ok());
        assert!(verify(&body[..199], 200).is_err());
        assert!(verify(&get_prefix(201)[1..], 200).is_err());
    }

    #[test]
    fn verifier_rejects_excess_reordered_and_missing_bytes() {
        let body = get_prefix(200);
        let mut verifier = Verifier::new(200);
        assert!(verifier.feed(&get_prefix(201)).is_err());
        assert!(verifier.feed(&body[100..]).is_err());
        assert!(verifier.feed(&body[..100]).is_ok());
        assert!(verifier.finish().is_err());
    }
}
