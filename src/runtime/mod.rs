//! Deadlines, task utilities and error types that are independent of HTTP.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use self::deadline::{
    Deadline, Expire, QueueTimeout, TimedOut, TimedStep, add_duration,
};
pub(crate) use self::descriptors::get_descriptor_limit;
pub(crate) use self::io::{forward_writes, poll_once, yield_task};
pub(crate) use self::snapshot::PeriodicSnapshot;
pub(crate) use self::task::{AbortOnDrop, OwnedTask};

mod deadline;
mod descriptors;
mod io;
mod snapshot;
mod task;

/// A setting that cannot be used. The message names it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn setting(name: &str, problem: impl fmt::Display) -> Self {
        Self(format!("`{name}`: {problem}"))
    }
}

/// An error from the caller's own code: a streaming body or a hook.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Locks a mutex and ignores poisoning. That is safe because no critical section leaves its state
/// half updated.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Serialises types as the text that they display.
macro_rules! serialize_as_text {
    ($($type:ty),+) => {$(
        #[cfg(feature = "serde")]
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )+};
}
pub(crate) use serialize_as_text;
