use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use crate::message::ResponseHead;
use crate::report::{Error, Receipt};

/// How much of a response body `Attempt::body_start` gives. It is enough for a delivery log.
const BODY_START_BYTES: usize = 16 * 1024;

#[derive(Clone)]
pub(super) struct AttemptHook(pub(super) Arc<dyn Fn(&Attempt<'_>) + Send + Sync>);

impl fmt::Debug for AttemptHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AttemptHook").finish_non_exhaustive()
    }
}

/// How one try ended, as an [`after_try`](crate::RequestBuilder::after_try) callback sees it.
///
/// The headers and the body are untrusted input: escape them before you show or log them.
pub struct Attempt<'a> {
    pub(super) number: u32,
    pub(super) result: Result<&'a ResponseHead, &'a Error>,
    pub(super) body: &'a [u8],
    pub(super) receipt: &'a Receipt,
    pub(super) is_last: bool,
}

impl<'a> Attempt<'a> {
    /// The number of this try. The first is 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether this is the last try, whose outcome the request returns.
    pub fn is_last(&self) -> bool {
        self.is_last
    }

    /// The status, if a response came.
    pub fn status(&self) -> Option<StatusCode> {
        (self.result).map_or_else(Error::status, |head| Some(head.status))
    }

    /// The headers, if a response came.
    pub fn headers(&self) -> Option<&'a HeaderMap> {
        (self.result).map_or_else(Error::headers, |head| Some(&head.headers))
    }

    /// The first 16 KiB of the decoded response body, or less. With
    /// [`stream`](crate::RequestBuilder::stream), the last try's body is left for you to read.
    pub fn body_start(&self) -> &'a [u8] {
        &self.body[..self.body.len().min(BODY_START_BYTES)]
    }

    /// The request's receipt so far, which has its id and tenant, and the timings of each hop.
    pub fn receipt(&self) -> &'a Receipt {
        self.receipt
    }

    /// Why the try failed, if it did. A 4xx or 5xx is not an error.
    pub fn error(&self) -> Option<&'a Error> {
        self.result.err()
    }
}

impl fmt::Debug for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt")
            .field("number", &self.number)
            .field("status", &self.status())
            .field("error", &self.error())
            .finish_non_exhaustive()
    }
}
