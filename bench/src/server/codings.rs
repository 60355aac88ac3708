//! Compresses response bodies at the levels that web servers use.

use std::io::Write;

use anyhow::{Result, anyhow, bail};
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};

/// Applies each coding of a `Content-Encoding` value, in order.
pub fn encode(codings: &str, payload: &[u8]) -> Result<Vec<u8>> {
    (codings.split(", ")).try_fold(payload.to_vec(), |bytes, coding| {
        apply_coding(coding, &bytes)
    })
}

fn apply_coding(coding: &str, bytes: &[u8]) -> Result<Vec<u8>> {
    Ok(match coding {
        "gzip" => {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
            encoder.write_all(bytes)?;
            encoder.finish()?
        }
        "deflate" => {
            let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
            encoder.write_all(bytes)?;
            encoder.finish()?
        }
        "br" => {
            let (buffer, quality, window_bits) = (4096, 5, 22);
            let mut encoder =
                brotli::CompressorWriter::new(Vec::new(), buffer, quality, window_bits);
            encoder.write_all(bytes)?;
            encoder.into_inner()
        }
        "zstd" => {
            let mut encoded = Vec::with_capacity(zstd_safe::compress_bound(bytes.len()));
            zstd_safe::compress(&mut encoded, bytes, zstd_safe::CLEVEL_DEFAULT)
                .map_err(|code| anyhow!("zstd failed: {code:?}"))?;
            encoded
        }
        _ => bail!("unknown content coding: {coding}"),
    })
}
