//! One request and its response, in whichever version of HTTP its connection speaks.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::response::Parts;

use super::http1;
#[cfg(feature = "http2")]
use super::http2;
use crate::report::{Cause, TransferStats};

pub(crate) enum Exchange {
    Http1(http1::Exchange),
    #[cfg(feature = "http2")]
    Http2(Box<http2::Exchange>),
}

macro_rules! dispatch {
    ($exchange:expr, $inner:ident => $call:expr) => {
        match $exchange {
            Exchange::Http1($inner) => $call,
            #[cfg(feature = "http2")]
            Exchange::Http2($inner) => $call,
        }
    };
}

impl Exchange {
    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Parts, Cause>> {
        dispatch!(self, exchange => exchange.poll_head(cx))
    }

    pub(crate) fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Cause>> {
        dispatch!(self, exchange => exchange.poll_data(cx))
    }

    pub(crate) fn get_remaining(&self) -> Option<u64> {
        dispatch!(self, exchange => exchange.get_remaining())
    }

    pub(crate) fn is_uploading(&self) -> bool {
        dispatch!(self, exchange => exchange.is_uploading())
    }

    pub(crate) fn stats(&self) -> TransferStats {
        dispatch!(self, exchange => exchange.stats())
    }

    /// Returns true if an HTTP/2 server has said that it did not process the request.
    pub(crate) fn was_refused(&self) -> bool {
        match self {
            Self::Http1(_) => false,
            #[cfg(feature = "http2")]
            Self::Http2(exchange) => exchange.refusal_reason().is_some(),
        }
    }

    /// Returns an HTTP/1 connection if it can be reused.
    pub(crate) fn into_http1_connection(self, keep_buffers: bool) -> Option<http1::Connection> {
        match self {
            Self::Http1(exchange) => exchange.into_connection(keep_buffers),
            #[cfg(feature = "http2")]
            Self::Http2(_) => None,
        }
    }
}
