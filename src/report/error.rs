use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use super::{Cause, Delivery, ErrorKind, Outcome, Phase, Receipt};
use crate::policy::Refusal;
use crate::url::{InvalidUrl, Target};

/// Why a request failed. A 4xx or 5xx response is not an error, unless you call
/// [`error_for_status`](crate::Response::error_for_status).
///
/// `Display` is safe to show to whoever typed the URL. It names no resolved address or rule, and a
/// name that resolves to a private address gets the same message as one that does not exist.
/// [`kind`](Self::kind), `Debug` and the other accessors do distinguish those, so show them only to
/// operators.
pub struct Error(Box<ErrorDetails>);

struct ErrorDetails {
    cause: Cause,
    phase: Phase,
    progress: Progress,
    receipt: Receipt,
}

impl Error {
    pub(crate) fn new(cause: Cause, phase: Phase, progress: Progress, receipt: Receipt) -> Self {
        Self(Box::new(ErrorDetails {
            cause,
            phase,
            progress,
            receipt,
        }))
    }

    /// For a failure before a request has started, or after it has ended.
    pub(crate) fn without_receipt(cause: Cause, phase: Phase, progress: Progress) -> Self {
        let receipt = Receipt {
            outcome: Outcome::Failed(cause.kind()),
            ..Receipt::new(None, None)
        };
        Self::new(cause, phase, progress, receipt)
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.cause.kind()
    }

    /// The step that failed.
    pub fn phase(&self) -> Phase {
        self.0.phase
    }

    /// How far the request got, on the last try or hop that sent anything.
    pub fn delivery(&self) -> Delivery {
        self.0.progress.delivery
    }

    /// Whether the server responded early, and the rest of the request was never sent.
    ///
    /// If so, a 2xx in [`Self::status`] does not mean that the body arrived.
    pub fn upload_was_cut_short(&self) -> bool {
        self.0.progress.upload_was_cut_short
    }

    /// Whether a retry could succeed. Check [`Self::delivery`] first, since the server may already
    /// have acted on the request.
    ///
    /// True for timeouts, failed lookups and connections, interrupted responses and overload. False
    /// for a name that does not exist, a blocked request or a bad certificate.
    pub fn is_transient(&self) -> bool {
        self.0.cause.is_transient()
    }

    /// The status of the response that failed, if its headers arrived.
    pub fn status(&self) -> Option<StatusCode> {
        self.0.progress.head.as_ref().map(|(status, _)| *status)
    }

    /// The headers of the response that failed, if they arrived.
    pub fn headers(&self) -> Option<&HeaderMap> {
        self.0.progress.head.as_ref().map(|(_, headers)| headers)
    }

    /// The start of the body of the response that failed, as far as it was read.
    ///
    /// Bytes that a stream has already returned are not kept.
    pub fn partial_body(&self) -> &Bytes {
        &self.0.progress.partial_body
    }

    /// Where a redirect that was not followed pointed.
    pub fn location(&self) -> Option<&Target> {
        self.0.cause.location()
    }

    /// The rule that blocked the request. The [`Refusal`] also says what an operator can do about
    /// it.
    pub fn refusal(&self) -> Option<Refusal> {
        self.0.cause.refusal()
    }

    /// What happened up to the failure.
    pub fn receipt(&self) -> &Receipt {
        &self.0.receipt
    }

    pub(crate) fn into_cause(self) -> Cause {
        self.0.cause
    }
}

impl From<InvalidUrl> for Error {
    fn from(invalid: InvalidUrl) -> Self {
        Self::without_receipt(invalid.into(), Phase::Prepare, Progress::default())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(hop) = self.0.receipt.hops.last() {
            write!(f, "{}: ", hop.origin)?;
        }
        let cause = &*self.0.cause;
        match (self.kind(), self.status()) {
            (_, Some(status)) if status.is_success() && self.upload_was_cut_short() => write!(
                f,
                "the server answered {}, but only part of the request was sent: {cause}",
                status.as_u16()
            ),
            (ErrorKind::Timeout, _) => {
                write!(f, "{cause} while {}", self.phase().describe_activity())?;
                match self.0.progress.queue_time.as_millis() {
                    0 => Ok(()),
                    millis => write!(
                        f,
                        ", including {millis} ms spent waiting for the client's own limits"
                    ),
                }
            }
            (ErrorKind::Overloaded, _) if self.delivery() == Delivery::NotSent => {
                write!(f, "not sent: {cause}")
            }
            _ => write!(f, "{cause}"),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind())
            .field("message", &self.to_string())
            .field("phase", &self.phase())
            .field("delivery", &self.delivery())
            .field("status", &self.status())
            .field("refusal", &self.refusal())
            .finish_non_exhaustive()
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.source()
    }
}

/// The state of a request at the time of its failure.
pub(crate) struct Progress {
    pub(crate) delivery: Delivery,
    pub(crate) upload_was_cut_short: bool,
    pub(crate) head: Option<(StatusCode, HeaderMap)>,
    pub(crate) partial_body: Bytes,
    /// How much of the timeout was spent waiting in the client's own queues.
    pub(crate) queue_time: Duration,
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            delivery: Delivery::NotSent,
            upload_was_cut_short: false,
            head: None,
            partial_body: Bytes::new(),
            queue_time: Duration::ZERO,
        }
    }
}
