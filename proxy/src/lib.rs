//! An HTTP forward proxy that applies [`egress_guard`]'s checks to programs in any language.
//!
//! [`LocalProxy`] sends traffic from a loopback port through one [`Client`](egress_guard::Client),
//! for an SDK or a subprocess that accepts only a proxy URL. [`Server`] serves many tenants, and is
//! what the program `egress-guard-proxy` runs.

#![warn(missing_docs, unreachable_pub)]

pub use crate::config::{Config, Limits, SetupError};
pub use crate::local::LocalProxy;
pub use crate::rules::Rules;
pub use crate::server::Server;
pub use crate::tokens::{Token, Tokens, TokensError};

mod accept;
mod access_log;
mod activity;
mod admin;
mod authorization;
mod client_io;
mod config;
mod connection;
mod error_response;
mod eviction;
mod forward;
mod handshake;
mod limiter;
mod listeners;
mod local;
mod log;
mod metrics;
mod relay;
mod rules;
// Only for this package's program, and not a stable API.
#[cfg(all(feature = "cli", target_os = "linux"))]
#[doc(hidden)]
pub mod run;
mod server;
mod state;
mod sync;
mod tokens;
mod tunnel;

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
mod guide {}
