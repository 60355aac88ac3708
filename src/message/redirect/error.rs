use http::StatusCode;

use crate::report::{ErrorKind, Fault};
use crate::url::Target;

/// The error for a redirect that was not followed.
#[derive(Debug, thiserror::Error)]
#[error("the server redirected ({}){}, {reason}", status.as_u16(), self.describe_destination())]
pub(super) struct RedirectError {
    pub(super) status: StatusCode,
    pub(super) location: Option<Target>,
    pub(super) is_same_origin: bool,
    pub(super) reason: RedirectErrorKind,
}

impl RedirectError {
    fn describe_destination(&self) -> String {
        match &self.location {
            None => String::new(),
            Some(_) if self.is_same_origin => " to another path".to_owned(),
            Some(target) => format!(" to {}", target.origin()),
        }
    }
}

impl Fault for RedirectError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Redirect
    }

    fn location(&self) -> Option<&Target> {
        self.location.as_ref()
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error, PartialEq, Eq)]
pub(super) enum RedirectErrorKind {
    #[error("and redirects are not followed; use the final URL")]
    Disabled,
    #[error("but sent no valid http or https `Location`")]
    InvalidLocation,
    #[error("which exceeds the limit of {0} redirects")]
    LimitExceeded(usize),
    #[error("and a redirect from https to http is not allowed")]
    Downgrade,
    #[error("which would turn the request into a GET; use the final URL")]
    MethodChange,
    #[error("and the body may not be sent to another origin; use the final URL")]
    BodyAcrossOrigins,
    #[error("and a streaming body cannot be sent twice")]
    StreamNotReplayable,
}
