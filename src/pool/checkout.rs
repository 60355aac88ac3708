//! Finds an open connection for a route, or opens a new one.

use super::checked::CheckedConnection;
use super::config::PoolConfig;
use super::connection::{PoolKey, PooledConnection};
use super::exchange::{Checkout, ConnectOptions};
use super::idle_pool::IdlePool;
#[cfg(feature = "http2")]
use super::in_use::InUsePool;
use crate::connect::DialContext;
use crate::guard::Route;
use crate::protocol::http1;
use crate::report::Cause;

pub(crate) struct Pool {
    pub(crate) idle: IdlePool,
    /// Set if the client offers HTTP/2.
    #[cfg(feature = "http2")]
    in_use: Option<InUsePool>,
    http1_config: http1::Config,
}

impl Pool {
    pub(crate) fn new(config: PoolConfig, descriptor_limit: usize) -> Self {
        let idle = IdlePool::new(config, descriptor_limit);
        Self {
            #[cfg(feature = "http2")]
            in_use: config.offers_http2.then(|| InUsePool::new(idle.clone())),
            idle,
            http1_config: http1::Config::new(config.title_case_headers),
        }
    }

    /// Returns a pooled connection whose peer is in `route`, or opens a new one.
    pub(crate) async fn checkout_or_connect(
        &self,
        route: Route,
        options: ConnectOptions,
        context: &mut DialContext<'_>,
    ) -> Result<CheckedConnection<'_>, Cause> {
        let key = PoolKey::new(route.origin(), &context.options);
        let mut checkout = Checkout::new(&self.idle, key, context.options.tenant);
        let config = &self.http1_config;
        let check = |route, connection, checkout| {
            Ok(CheckedConnection::new(route, connection, checkout, config))
        };

        #[cfg(feature = "http2")]
        let in_use =
            (self.in_use.as_ref()).filter(|_| route.origin().is_https() && !options.requires_http1);
        #[cfg(feature = "http2")]
        let mut handshake = None;
        #[cfg(feature = "http2")]
        if let Some(in_use) = in_use {
            match in_use
                .checkout_stream(&route, options.get_filter(), context)
                .await?
            {
                Ok(stream) => return check(route, checkout.set_stream(stream), checkout),
                Err(own_handshake) => handshake = own_handshake,
            }
        }
        if !options.requires_new_connection
            && let Some((connection, history)) =
                self.idle.checkout_connection(&route, &checkout.key)
        {
            checkout.history = history;
            return check(route, connection, checkout);
        }

        // The limiter counts idle connections as free, so they make way for a new one.
        let free_sockets = context.dialer.socket_limiter.get_free_units();
        self.idle.truncate(free_sockets);
        let (route, transport) = context.connect(route).await?;
        #[cfg(feature = "http2")]
        if let Some(in_use) = in_use {
            if transport.is_http2() {
                let stream =
                    Box::pin(in_use.open_connection(transport, handshake, context)).await?;
                return check(route, checkout.set_stream(stream), checkout);
            }
            in_use.record_http1_origin(route.origin());
        }
        let connection = PooledConnection::Http1(http1::Connection::new(transport));
        check(route, connection, checkout)
    }
}
