use std::fmt;

use crate::dns::UNKNOWN_OR_BLOCKED;
use crate::policy::Refusal;
use crate::report::{ErrorKind, Fault};

/// Why an origin has no [`Route`](super::Route).
#[derive(Debug, thiserror::Error)]
pub(crate) enum RouteError {
    Blocked(Refusal),
    /// The policy skips blocked addresses, but all of the name's addresses are blocked.
    AllSkipped(Refusal),
    NoSuchName,
}

impl fmt::Display for RouteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Blocked(Refusal::PlainHttp) => "plain http may not be used; give an https URL",
            Self::Blocked(Refusal::Port(_)) => "that port may not be called",
            _ => UNKNOWN_OR_BLOCKED,
        })
    }
}

impl Fault for RouteError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Blocked(_) | Self::AllSkipped(_) => ErrorKind::Blocked,
            Self::NoSuchName => ErrorKind::Dns,
        }
    }

    fn refusal(&self) -> Option<Refusal> {
        match self {
            Self::Blocked(refusal) | Self::AllSkipped(refusal) => Some(*refusal),
            Self::NoSuchName => None,
        }
    }
}
