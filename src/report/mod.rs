//! Errors, receipts and spans, and the recorder that creates them.

pub(crate) use self::cause::{Cause, Fault};
pub use self::error::Error;
pub(crate) use self::error::Progress;
pub use self::kind::{Delivery, ErrorKind};
pub use self::receipt::{Hop, Outcome, Phase, Receipt, Timings};
pub(crate) use self::recorder::{Observer, Recorder, TransferStats};

mod cause;
mod error;
mod kind;
mod receipt;
mod recorder;
mod span;
