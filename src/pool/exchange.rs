//! An exchange on a pooled connection. Its result is the only feedback that the pool gets.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::StatusCode;
use http::response::Parts;

use super::config::parse_keep_alive_timeout;
use super::connection::{PoolKey, PooledConnection};
use super::idle_connections::IdleConnection;
use super::idle_pool::{ConnectionHistory, IdlePool};
#[cfg(feature = "http2")]
use super::in_use::{ConnectionFilter, StreamPermit};
use crate::protocol::Exchange;
#[cfg(feature = "http2")]
use crate::protocol::http2::RefusalReason;
use crate::report::{Cause, ErrorKind};

/// A connection that is reused within this time keeps hyper's buffers for its next request.
const BUSY_IDLE_TIME: Duration = Duration::from_millis(10);

/// Which connections a request may use. It becomes stricter when one fails the request.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "http2"), allow(dead_code))]
pub(crate) struct ConnectOptions {
    pub(crate) requires_new_connection: bool,
    pub(super) requires_http1: bool,
    was_refused: bool,
    #[cfg(feature = "http2")]
    filter: Option<ConnectionFilter>,
}

#[cfg(feature = "http2")]
impl ConnectOptions {
    pub(super) fn get_filter(self) -> Option<ConnectionFilter> {
        let exclude_all = self
            .requires_new_connection
            .then(ConnectionFilter::exclude_all);
        self.filter.or(exclude_all)
    }
}

/// Where a connection in use came from, and where it returns to. It is always boxed, because each
/// async function that passes it on would keep a copy in the request's future.
pub(super) struct Checkout {
    pool: IdlePool,
    pub(super) key: PoolKey,
    tenant: Option<Arc<str>>,
    pub(super) history: ConnectionHistory,
    #[cfg(feature = "http2")]
    stream: Option<StreamPermit>,
}

impl Checkout {
    pub(super) fn new(pool: &IdlePool, key: PoolKey, tenant: Option<&Arc<str>>) -> Box<Self> {
        Box::new(Self {
            pool: pool.clone(),
            key,
            tenant: tenant.cloned(),
            history: ConnectionHistory::default(),
            #[cfg(feature = "http2")]
            stream: None,
        })
    }

    /// Makes this the checkout of an HTTP/2 stream, and returns the stream's connection.
    #[cfg(feature = "http2")]
    pub(super) fn set_stream(&mut self, stream: StreamPermit) -> PooledConnection {
        (self.key, self.history) = (stream.key.clone(), stream.history);
        PooledConnection::Http2(self.stream.insert(stream).connection.clone())
    }
}

/// Dropping it before it finishes closes its HTTP/1 connection, or resets its HTTP/2 stream.
pub(crate) struct PooledExchange {
    /// Declared first, so that a stream is reset before another request can take its permit.
    pub(crate) inner: Exchange,
    checkout: Box<Checkout>,
    keep_alive_timeout: Option<Duration>,
}

impl PooledExchange {
    pub(super) fn new(inner: Exchange, checkout: Box<Checkout>) -> Self {
        Self {
            inner,
            checkout,
            keep_alive_timeout: None,
        }
    }

    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Parts, Cause>> {
        let head = ready!(self.inner.poll_head(cx))?;
        self.keep_alive_timeout = parse_keep_alive_timeout(&head.headers);
        // Some servers send a 408 as they close an idle connection, and ignore a request that was
        // already in transit. That is a lost request.
        let (checkout, is_lost) = (
            &mut self.checkout,
            head.status == StatusCode::REQUEST_TIMEOUT,
        );
        if let Some(reuse) = checkout.history.reuse.take_if(|_| is_lost) {
            checkout.pool.record_loss(&checkout.key, reuse);
        }
        Poll::Ready(Ok(head))
    }

    /// Returns the connection to the pool, once the response body has ended.
    pub(crate) fn finish(self) {
        let (checkout, history) = (&self.checkout, self.checkout.history);
        if let Some(reuse) = history.reuse {
            checkout.pool.record_response(&checkout.key, reuse);
        }
        // An HTTP/2 connection returns to the pool when its last `StreamPermit` is dropped.
        let is_busy = (history.reuse).is_some_and(|it| it.state.idle_time < BUSY_IDLE_TIME);
        if let Some(connection) = self.inner.into_http1_connection(is_busy) {
            let (key, tenant) = (self.checkout.key, self.checkout.tenant);
            let request_count = history.request_count.saturating_add(1);
            let connection = PooledConnection::Http1(connection);
            let idle = IdleConnection::new(connection, key, tenant, request_count);
            self.checkout.pool.insert(idle, self.keep_alive_timeout);
        }
    }

    /// Ends a failed exchange. Returns true if reusing the connection may have caused the failure.
    pub(crate) fn abort(self, cause: &Cause) -> bool {
        let (checkout, is_broken) = (&self.checkout, cause.is_broken_connection());
        if checkout.history.request_count == 0 || !(is_broken || cause.kind() == ErrorKind::Timeout)
        {
            return false;
        }
        #[cfg(feature = "http2")]
        if let Exchange::Http2(exchange) = &self.inner {
            exchange.retire_if_silent();
        }
        if let Some(reuse) = checkout.history.reuse {
            let stats = self.inner.stats();
            if is_broken && stats.bytes_received == 0 && stats.status.is_none() {
                checkout.pool.record_loss(&checkout.key, reuse);
            }
            checkout.pool.close_idle_connections(&checkout.key, reuse);
        }
        true
    }

    /// After a failure with no response, returns true if the server cannot have processed the
    /// request and another connection may work. `options` then says which connections may.
    pub(crate) fn prepare_resend(&self, cause: &Cause, options: &mut ConnectOptions) -> bool {
        if self.inner.stats().may_have_been_sent {
            return false;
        }
        options.requires_new_connection = true;
        #[cfg(feature = "http2")]
        if let (Exchange::Http2(exchange), Some(stream)) = (&self.inner, &self.checkout.stream) {
            // After a second failure, only a connection of its own is certain to be new.
            options.filter = options.filter.is_none().then(|| stream.create_filter());
            match exchange.refusal_reason() {
                Some(RefusalReason::StreamRefused) => {
                    return !std::mem::replace(&mut options.was_refused, true);
                }
                Some(RefusalReason::Http1Required) => {
                    stream.require_http1();
                    options.requires_http1 = true;
                    return true;
                }
                None => {}
            }
        }
        self.checkout.history.request_count > 0 && cause.is_broken_connection()
    }
}
