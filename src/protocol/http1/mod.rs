//! One request and its response on one connection, through hyper.

pub(crate) use self::connection::{Config, Connection};
pub(crate) use self::exchange::Exchange;

mod connection;
mod error;
mod exchange;
mod metered_io;
