use http::header::CONTENT_ENCODING;
use http::{HeaderMap, HeaderValue};

use crate::message::list_items;

/// A content coding that can be decoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Coding {
    Gzip,
    /// With zlib's wrapper, as the standard says, or without, as some servers send it.
    Deflate,
    #[cfg(feature = "brotli")]
    Brotli,
    #[cfg(feature = "zstd")]
    Zstd,
}

impl Coding {
    /// The known codings, in the order in which the server applied them.
    ///
    /// Unknown names are skipped, since they are mostly mistakes like `Content-Encoding: UTF-8`.
    pub(super) fn parse_all(headers: &HeaderMap) -> Vec<Self> {
        list_items(headers, CONTENT_ENCODING)
            .filter_map(Self::parse)
            .collect()
    }

    /// Leaves only the unknown names in `Content-Encoding`, for a body that is being decoded.
    pub(super) fn remove_known(headers: &mut HeaderMap) {
        let unknown: Vec<_> = list_items(headers, CONTENT_ENCODING)
            .filter(|name| Self::parse(name).is_none() && !name.eq_ignore_ascii_case(b"identity"))
            .collect();
        match HeaderValue::from_bytes(&unknown.join(&b", "[..])) {
            Ok(names) if !names.is_empty() => headers.insert(CONTENT_ENCODING, names),
            _ => headers.remove(CONTENT_ENCODING),
        };
    }

    fn parse(name: &[u8]) -> Option<Self> {
        match name.to_ascii_lowercase().as_slice() {
            b"gzip" | b"x-gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Deflate),
            #[cfg(feature = "brotli")]
            b"br" => Some(Self::Brotli),
            #[cfg(feature = "zstd")]
            b"zstd" => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// The `Accept-Encoding` that asks for every [`Coding`].
pub(crate) const ACCEPTED_CODINGS: HeaderValue =
    HeaderValue::from_static(match (cfg!(feature = "brotli"), cfg!(feature = "zstd")) {
        (true, true) => "gzip, deflate, br, zstd",
        (true, false) => "gzip, deflate, br",
        (false, true) => "gzip, deflate, zstd",
        (false, false) => "gzip, deflate",
    });
