//! One request and its response, in either version of HTTP.

pub(crate) use self::exchange::Exchange;

mod exchange;
pub(crate) mod http1;
#[cfg(feature = "http2")]
pub(crate) mod http2;
