use h2::Reason;

use crate::message::incoming::{MAX_HEAD_BYTES, MAX_RESPONSE_HEADERS};
use crate::report::{ErrorKind, Fault};
use crate::tls::TlsError;

/// Why an exchange failed. h2's error is not kept, because it quotes the server's text.
#[derive(Debug, thiserror::Error)]
pub(super) enum Http2Error {
    #[error("the connection ended before the response was complete")]
    ConnectionClosed,
    #[error("the server stopped accepting it")]
    UploadStopped,
    #[error("the server did not process the request: {0}")]
    NotProcessed(Reason),
    #[error("the server reset the stream: {0}")]
    Reset(Reason),
    #[error("the response is not valid HTTP/2, or its headers are too large")]
    Malformed,
    #[error("the response headers are too large: more than {MAX_RESPONSE_HEADERS} fields")]
    TooManyHeaders,
    #[error("the encoded response body exceeded {0} bytes")]
    BodyTooLarge(u64),
    #[error(
        "the server exceeded the limit on HTTP/2 overhead ({MAX_HEAD_BYTES} bytes per request)"
    )]
    TooManyFrames,
    #[error(transparent)]
    Tls(TlsError),
}

impl From<h2::Error> for Http2Error {
    fn from(error: h2::Error) -> Self {
        match error.reason() {
            None => Self::ConnectionClosed,
            Some(_) if error.is_library() => Self::Malformed,
            Some(_) if !error.is_remote() => Self::ConnectionClosed,
            // Only a stream above the last id in a GOAWAY gets that frame as its error.
            Some(reason) if error.is_go_away() => Self::NotProcessed(reason),
            Some(reason @ (Reason::REFUSED_STREAM | Reason::HTTP_1_1_REQUIRED)) => {
                Self::NotProcessed(reason)
            }
            Some(reason) => Self::Reset(reason),
        }
    }
}

impl Fault for Http2Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::TooManyHeaders | Self::BodyTooLarge(_) | Self::TooManyFrames => {
                ErrorKind::TooLarge
            }
            Self::Tls(_) => ErrorKind::Tls,
            _ => ErrorKind::Protocol,
        }
    }

    fn is_transient(&self) -> bool {
        use Http2Error::*;
        matches!(
            self,
            ConnectionClosed | UploadStopped | NotProcessed(_) | Reset(_)
        )
    }

    fn is_broken_connection(&self) -> bool {
        matches!(self, Self::ConnectionClosed)
    }
}
