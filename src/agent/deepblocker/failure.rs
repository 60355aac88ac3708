use std::fmt;

use crate::agent::{impl_redacted_debug, is_blocked};
use crate::{Error, ErrorKind, Receipt, StatusCode, Target};

/// Why a message got no usable reply. `Display` is safe to show the customer.
#[derive(thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    kind: FailureKind,
    message: String,
    preview: String,
    location: Option<Box<Target>>,
    receipt: Option<Box<Receipt>>,
}

impl Failure {
    /// The kind of failure, which displays as a stable code such as `bad_reply`.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    /// The HTTP status of the last try, if it got a response.
    pub fn status(&self) -> Option<StatusCode> {
        self.receipt()?.status()
    }

    /// The first 4,096 bytes of the last try's body as text, such as `{"error":"bad signature"}`.
    ///
    /// It is empty if no body arrived, and the URL's credentials and tokens are masked.
    /// The agent controls the text, so escape it before you show it. `Display` and `Debug` leave it
    /// out.
    pub fn preview(&self) -> &str {
        &self.preview
    }

    /// The URL that a redirect pointed to, without credentials. Suggest it to the customer.
    pub fn location(&self) -> Option<&Target> {
        self.location.as_deref()
    }

    /// What happened on each try, for operators. An invalid message has none.
    pub fn receipt(&self) -> Option<&Receipt> {
        self.receipt.as_deref()
    }

    pub(super) fn new(kind: FailureKind, message: impl ToString) -> Self {
        Self {
            kind,
            message: message.to_string(),
            preview: String::new(),
            location: None,
            receipt: None,
        }
    }

    pub(super) fn from_error(error: &Error) -> Self {
        match error.status() {
            // A failed status is reported even if the body was also too large or truncated.
            Some(status) if !status.is_success() => {
                Self::from_status(status, error.location().cloned())
            }
            _ if is_blocked(error) => Self::new(FailureKind::Request(ErrorKind::Blocked), error),
            _ => Self::new(FailureKind::Request(error.kind()), error),
        }
    }

    pub(super) fn from_status(status: StatusCode, location: Option<Target>) -> Self {
        let message = format!("the agent responded with status {}", status.as_u16());
        if !status.is_redirection() {
            return Self::new(FailureKind::Status, message);
        }
        let message = message + ", and redirects are never followed; use the final URL";
        Self {
            location: location.map(Box::new),
            ..Self::new(FailureKind::Request(ErrorKind::Redirect), message)
        }
    }

    pub(super) fn with_call_details(mut self, preview: String, receipt: &Receipt) -> Self {
        (self.preview, self.receipt) = (preview, Some(Box::new(receipt.clone())));
        self
    }
}

impl_redacted_debug!(Failure {
    kind,
    message,
    location,
    receipt
});

/// The kinds of [`Failure`]. Each displays as a stable code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureKind {
    /// `invalid_message`: the message or conversation id is invalid, and nothing was sent.
    InvalidMessage,
    /// `status`: the agent responded with a 4xx or 5xx.
    Status,
    /// `bad_reply`: the status was 2xx, but the body does not follow the contract.
    BadReply,
    /// The request failed, and the code is that of the [`ErrorKind`]. Every 3xx counts as
    /// `redirect`. A name that does not exist counts as `blocked`, so that customers cannot
    /// discover internal names.
    Request(ErrorKind),
}

impl fmt::Display for FailureKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InvalidMessage => "invalid_message",
            Self::Status => "status",
            Self::BadReply => "bad_reply",
            Self::Request(kind) => kind.code(),
        })
    }
}
