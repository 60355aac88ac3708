//! HTTP/2 on h2's client.
//!
//! One task runs each [`Connection`], and each request on it is an
//! [`Exchange`]. The two meet in a [`Stream`](stream::Stream), which holds h2's handles.

pub(crate) use self::connection::Connection;
pub(crate) use self::exchange::{Exchange, RefusalReason};

mod connection;
mod error;
mod exchange;
mod frame_limiter;
mod io;
mod state;
mod stream;
mod upload;

/// The maximum number of concurrent requests on a connection, whatever its server allows.
const MAX_STREAMS: usize = 256;
/// The flow-control window of a stream: the body bytes that a server may send ahead of the caller.
const STREAM_WINDOW: u32 = 256 * 1024;
