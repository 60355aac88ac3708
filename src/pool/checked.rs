//! The right to send one request on a connection. Only a [`Route`] can be exchanged for it.

use std::net::SocketAddr;

use http::Version;

use super::connection::PooledConnection;
use super::exchange::{Checkout, PooledExchange};
use crate::guard::Route;
use crate::message::Message;
#[cfg(feature = "http2")]
use crate::protocol::http2;
use crate::protocol::{Exchange, http1};
use crate::report::Cause;

/// A connection whose peer has just passed the policy.
pub(crate) struct CheckedConnection<'a> {
    connection: PooledConnection,
    checkout: Box<Checkout>,
    http1_config: &'a http1::Config,
}

impl<'a> CheckedConnection<'a> {
    /// Panics if the peer is not in `route`, so that no bug in the pool can bypass the check.
    pub(super) fn new(
        route: Route,
        connection: PooledConnection,
        checkout: Box<Checkout>,
        http1_config: &'a http1::Config,
    ) -> Self {
        let meta = connection.meta();
        assert!(meta.origin == *route.origin() && route.contains_peer(meta.peer));
        Self {
            connection,
            checkout,
            http1_config,
        }
    }

    /// The checked address, or `None` if the upstream proxy chose the address.
    pub(crate) fn peer(&self) -> Option<SocketAddr> {
        self.connection.meta().peer.as_checked()
    }

    pub(crate) fn is_reused(&self) -> bool {
        self.checkout.history.request_count > 0
    }

    /// Queues `message`, which must be for the origin that was checked. Nothing is written until
    /// the exchange is polled.
    pub(crate) async fn send_request(
        self,
        message: &mut Message,
        max_request_bytes: usize,
        max_response_bytes: usize,
    ) -> Result<PooledExchange, Cause> {
        assert!(self.connection.meta().origin == *message.target.origin());
        let exchange = match self.connection {
            PooledConnection::Http1(connection) => {
                let connection = connection.prepare_for_request(self.http1_config).await?;
                let request = message.build_request(Version::HTTP_11, max_request_bytes)?;
                Exchange::Http1(http1::Exchange::new(
                    connection,
                    request,
                    max_response_bytes,
                ))
            }
            #[cfg(feature = "http2")]
            PooledConnection::Http2(connection) => {
                let request = message.build_request(Version::HTTP_2, max_request_bytes)?;
                let exchange = http2::Exchange::new(connection, request, max_response_bytes);
                Exchange::Http2(Box::new(exchange))
            }
        };
        Ok(PooledExchange::new(exchange, self.checkout))
    }
}
