use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, Version};

use crate::message::{FailedStatus, ResponseHead, decode_text};
use crate::report::{Delivery, Error, Phase, Progress, Receipt};
use crate::url::Target;

/// A response whose body has been read and decoded. Its status may be anything, 500 included.
pub struct Response {
    head: ResponseHead,
    body: Bytes,
    receipt: Receipt,
}

impl Response {
    pub(super) fn new(head: ResponseHead, body: Bytes, receipt: Receipt) -> Self {
        Self {
            head,
            body,
            receipt,
        }
    }

    /// The status.
    pub fn status(&self) -> StatusCode {
        self.head.status
    }

    /// The HTTP version of the response.
    pub fn version(&self) -> Version {
        self.head.version
    }

    /// The headers. If the body was decompressed, `Content-Length` is removed, and so are the known
    /// codings in `Content-Encoding`. An unknown coding's name stays in that header.
    pub fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }

    /// The URL that the response came from, after any redirects.
    pub fn target(&self) -> &Target {
        &self.head.target
    }

    /// The body. Cloning it is cheap.
    pub fn bytes(&self) -> &Bytes {
        &self.body
    }

    /// The body, without the rest of the response.
    pub fn into_bytes(self) -> Bytes {
        self.body
    }

    /// The body as text, in the charset that `Content-Type` declares or else UTF-8.
    ///
    /// Invalid bytes become U+FFFD. [`decode_text`] has the details.
    pub fn text(&self) -> Cow<'_, str> {
        decode_text(&self.head.headers, &self.body)
    }

    /// Parses the body as JSON, whatever its `Content-Type`.
    ///
    /// The error is serde_json's own, and may quote the body. `?` converts it to an [`Error`].
    #[cfg(feature = "json")]
    pub fn json<T: serde::de::DeserializeOwned>(&self) -> Result<T, serde_json::Error> {
        serde_json::from_slice(crate::runtime::without_bom(&self.body))
    }

    /// The record of the request: its addresses, timings and byte counts.
    pub fn receipt(&self) -> &Receipt {
        &self.receipt
    }

    /// Turns a 4xx or 5xx into an error of the kind [`Status`](crate::ErrorKind::Status).
    ///
    /// The error keeps the status, the headers and the receipt, and has the whole body as its
    /// [`partial_body`](Error::partial_body). The receipt's outcome stays `ok`, because the
    /// observer has already been given that receipt.
    pub fn error_for_status(self) -> Result<Self, Error> {
        let status = self.head.status;
        if !status.is_client_error() && !status.is_server_error() {
            return Ok(self);
        }
        let progress = Progress {
            delivery: Delivery::Responded,
            upload_was_cut_short: (self.receipt.hops.last())
                .is_some_and(|hop| hop.upload_was_cut_short),
            head: Some((status, self.head.headers)),
            partial_body: self.body,
            ..Progress::default()
        };
        let cause = FailedStatus(status).into();
        Err(Error::new(cause, Phase::Body, progress, self.receipt))
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        format_response("Response", &self.head, f)
    }
}

/// Lets `?` pass on the error of [`Response::json`], as the kind [`Protocol`](crate::ErrorKind::Protocol).
///
/// The message has the line and column but no text from the body, and the receipt is empty.
#[cfg(feature = "json")]
impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        let cause = crate::message::BodyError::Json(error.line(), error.column());
        let progress = Progress {
            delivery: Delivery::Responded,
            ..Progress::default()
        };
        Self::without_receipt(cause.into(), Phase::Body, progress)
    }
}

pub(super) fn format_response(
    name: &str,
    head: &ResponseHead,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    f.debug_struct(name)
        .field("origin", head.target.origin())
        .field("status", &head.status)
        .finish_non_exhaustive()
}
