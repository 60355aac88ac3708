use std::error::Error as _;
use std::io;
use std::io::ErrorKind::{InvalidData, InvalidInput};

use crate::message::incoming::{MAX_HEAD_BYTES, MAX_RESPONSE_HEADERS};
use crate::report::{ErrorKind, Fault};
use crate::tls::TlsError;

/// Why an HTTP/1 exchange failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Http1Error {
    #[error("the connection ended before the response was complete")]
    Incomplete(#[source] hyper::Error),
    #[error("the connection ended")]
    UploadIncomplete,
    #[error("the response is not valid HTTP/1.1")]
    Malformed(#[source] hyper::Error),
    #[error("the server switched protocols without an `upgrade` request")]
    Upgrade,
    #[error("the response has a transfer coding other than chunked")]
    TransferCoding,
    #[error(
        "the response headers are too large: more than {MAX_HEAD_BYTES} bytes or {MAX_RESPONSE_HEADERS} fields"
    )]
    HeadTooLarge,
    #[error("the encoded response, with its framing, exceeded {0} bytes")]
    ReadLimitExceeded(u64),
    #[error(transparent)]
    Tls(TlsError),
}

impl From<hyper::Error> for Http1Error {
    fn from(error: hyper::Error) -> Self {
        let io_error = error.source().and_then(|source| source.downcast_ref());
        let io_kind = io_error.map(io::Error::kind);
        if let Some(tls_error) = io_error.and_then(TlsError::from_io_error) {
            Self::Tls(tls_error)
        } else if error.is_parse_too_large() {
            Self::HeadTooLarge
        } else if error.is_parse() || matches!(io_kind, Some(InvalidData | InvalidInput)) {
            Self::Malformed(error)
        } else {
            Self::Incomplete(error)
        }
    }
}

impl Fault for Http1Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::HeadTooLarge | Self::ReadLimitExceeded(_) => ErrorKind::TooLarge,
            Self::Tls(_) => ErrorKind::Tls,
            _ => ErrorKind::Protocol,
        }
    }

    fn is_transient(&self) -> bool {
        matches!(self, Self::Incomplete(_) | Self::UploadIncomplete)
    }
}
