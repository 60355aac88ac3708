use std::borrow::Borrow;
use std::io;
use std::ops::Deref;

use super::ErrorKind;
use crate::policy::Refusal;
use crate::runtime::{BoxError, QueueTimeout, TimedOut};
use crate::url::{InvalidUrl, Target};

/// An error that can end a request. Each layer, such as DNS or TLS, has its own type.
///
/// Its message is shown to the URL's owner. It may name the origin of the URL or of a redirect's
/// `Location`. It never contains a resolved address, a rule, a path or text from the server.
pub(crate) trait Fault: std::error::Error + Send + Sync + 'static {
    fn kind(&self) -> ErrorKind;

    fn is_transient(&self) -> bool {
        matches!(self.kind(), ErrorKind::Timeout | ErrorKind::Overloaded)
    }

    /// Whether the connection ended in the middle of an exchange.
    fn is_broken_connection(&self) -> bool {
        self.kind() == ErrorKind::Protocol && self.is_transient()
    }

    fn refusal(&self) -> Option<Refusal> {
        None
    }

    fn location(&self) -> Option<&Target> {
        None
    }
}

/// The [`Fault`] of any layer.
#[derive(Debug)]
pub(crate) struct Cause(Box<dyn Fault>);

impl Cause {
    /// Wraps an I/O error with `wrap`, unless it means that no file descriptor is available.
    pub(crate) fn from_io<E: Borrow<io::Error>, F: Fault>(
        error: E,
        wrap: impl FnOnce(E) -> F,
    ) -> Self {
        const ENFILE: i32 = 23;
        const EMFILE: i32 = 24;
        match error.borrow().raw_os_error() {
            Some(ENFILE | EMFILE) if cfg!(unix) => OutOfDescriptors.into(),
            _ => wrap(error).into(),
        }
    }

    pub(crate) fn is_out_of_descriptors(&self) -> bool {
        (&*self.0 as &dyn std::error::Error).is::<OutOfDescriptors>()
    }

    pub(crate) fn into_source(self) -> BoxError {
        self.0
    }
}

impl<F: Fault> From<F> for Cause {
    fn from(fault: F) -> Self {
        Self(Box::new(fault))
    }
}

impl Deref for Cause {
    type Target = dyn Fault;

    fn deref(&self) -> &dyn Fault {
        &*self.0
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the client's process has no free file descriptors")]
struct OutOfDescriptors;

impl Fault for OutOfDescriptors {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Overloaded
    }
}

impl Fault for QueueTimeout {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Overloaded
    }
}

impl Fault for TimedOut {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Timeout
    }
}

impl Fault for InvalidUrl {
    fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidUrl
    }
}
