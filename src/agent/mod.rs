//! Clients that call a customer's AI agent under the contracts of COLVO and DeepBlocker.
//!
//! Both are built on the crate's public API alone, and neither loosens the client's policy.

mod call_result;
pub mod colvo;
pub mod deepblocker;
mod escapes;
mod mask;
mod secrets;
mod text;

/// Implements `Debug` with only the listed fields, so that no secret or conversation is logged.
macro_rules! impl_redacted_debug {
    ($type:ident { $($field:ident),* }) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($type))
                    $(.field(stringify!($field), &self.$field))*
                    .finish_non_exhaustive()
            }
        }
    };
}
use impl_redacted_debug;

/// An invalid key, URL, path, message or turn. It is rejected before any I/O, and the error message
/// gives the cause without quoting a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidInput(String);

impl InvalidInput {
    fn new(message: impl ToString) -> Self {
        Self(message.to_string())
    }
}

/// Whether the policy blocked the request, or its host does not exist. Customers must not be able
/// to distinguish these cases, or they could discover internal names.
fn is_blocked(error: &crate::Error) -> bool {
    match error.kind() {
        crate::ErrorKind::Dns => !error.is_transient(),
        kind => kind == crate::ErrorKind::Blocked,
    }
}
