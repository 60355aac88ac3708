use http::{HeaderName, StatusCode};

use super::retry::is_retryable_status;
use crate::report::{ErrorKind, Fault};
use crate::runtime::{BoxError, ConfigError};

/// Why a request cannot be sent as the caller built it.
#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidRequest {
    #[error(transparent)]
    Setting(ConfigError),
    #[error("a header name is empty or contains an invalid character")]
    HeaderName,
    #[error("the value of the header `{0}` contains a line break or another control character")]
    HeaderValue(HeaderName),
    #[error("the request header `{0}` is reserved and cannot be set by the caller")]
    ReservedHeader(HeaderName),
    #[error("the request header `host` must match the URL's host and port")]
    HostMismatch,
    #[error("the request has more than {0} headers")]
    TooManyHeaders(usize),
    #[error("CONNECT requests cannot be sent")]
    Connect,
    #[error(
        "a streaming body cannot be signed or sent twice; use bytes, or one try and no `before_send`"
    )]
    StreamReplayed,
    #[error("a GET or HEAD cannot have a body of unknown length")]
    StreamOnGet,
    #[error("the length of the request body does not match its `content-length` or size hint")]
    BodyLength,
    #[error("the value given to `query` is not a flat list of names and values")]
    Query(#[source] BoxError),
    #[error("the request body could not be produced")]
    Body(#[source] BoxError),
    #[error("the request body has trailers, which cannot be sent")]
    Trailers,
    #[error("the `before_send` hook failed")]
    Hook(#[source] BoxError),
    #[error("the `on_redirect` hook failed")]
    RedirectHook(#[source] BoxError),
    #[error("`on_redirect` requires `Redirects::follow`")]
    RedirectHookUnused,
    #[error("the request body is larger than {0} bytes (`max_request_bytes`)")]
    TooLarge(usize),
}

impl Fault for InvalidRequest {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::TooLarge(_) => ErrorKind::TooLarge,
            _ => ErrorKind::InvalidRequest,
        }
    }
}

/// Why a response body cannot be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BodyError {
    #[error("the response body is larger than {0} bytes (`max_response_bytes`)")]
    TooLarge(usize),
    #[error("an intermediate content coding of the response decodes to more than {0} bytes")]
    IntermediateTooLarge(usize),
    #[error("the response body has more than {0} gzip members or zstd frames")]
    TooManyStreams(usize),
    #[error("the response has more than {0} content codings")]
    TooManyCodings(usize),
    #[cfg(feature = "zstd")]
    #[error("the response's zstd window is over 8 MiB; the server must use level 19 or lower")]
    ZstdWindow,
    #[error("the compressed response body is corrupt or truncated")]
    Compression,
    #[cfg(feature = "json")]
    #[error("the JSON is invalid or has an unexpected type at line {0}, column {1}")]
    Json(usize, usize),
    #[error("the response body has already failed")]
    AlreadyFailed,
}

impl Fault for BodyError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::TooLarge(_) | Self::IntermediateTooLarge(_) | Self::TooManyStreams(_) => {
                ErrorKind::TooLarge
            }
            _ => ErrorKind::Protocol,
        }
    }
}

/// A 4xx or 5xx status, which `error_for_status` turns into an error.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {}", .0.as_u16())]
pub(crate) struct FailedStatus(pub(crate) StatusCode);

impl Fault for FailedStatus {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Status
    }

    fn is_transient(&self) -> bool {
        is_retryable_status(self.0)
    }
}
