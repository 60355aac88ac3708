//! The connection pool, for both versions of HTTP.
//!
//! [`Pool::checkout_or_connect`] exchanges a [`Route`](crate::guard::Route) for a checked
//! connection. Sending a request on that gives a [`PooledExchange`], which returns the connection
//! to the pool when it finishes.

pub(crate) use self::checkout::Pool;
pub(crate) use self::config::PoolConfig;
pub(crate) use self::exchange::{ConnectOptions, PooledExchange};
pub(crate) use self::idle_pool::reclaim_descriptors;

mod checked;
mod checkout;
mod config;
mod connection;
mod exchange;
mod idle_connections;
mod idle_pool;
mod idle_state;
mod idle_task;
#[cfg(feature = "http2")]
mod in_use;
mod keep_alive;
