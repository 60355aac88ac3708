//! `egress-guard-proxy run`, which confines a command so that the proxy is its only route out.
//!
//! The parent stays in the machine's namespaces. It starts a helper process, which creates new
//! namespaces, binds sockets in them, passes those to the parent, and then executes the command.

pub use self::helper::execute_confined;
pub use self::parent::{ConfinedProcess, RunSettings};

mod channel;
mod dns;
mod gateway;
mod helper;
mod isolation;
mod network;
mod parent;
mod report;
mod resolver_files;
mod signals;
