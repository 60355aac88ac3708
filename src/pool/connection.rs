//! A connection of either version of HTTP, and the key under which the pool stores it.

use std::sync::Arc;
use std::task::Waker;

use tokio::runtime::{self, Handle};

use crate::connect::{ConnectionMeta, DialOptions};
use crate::protocol::http1;
#[cfg(feature = "http2")]
use crate::protocol::http2;
use crate::tls::TlsConfigId;
use crate::url::Origin;

/// What a request and a connection must have in common, besides the peer's address.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct PoolKey {
    pub(super) origin: Origin,
    pub(super) tls_identity: TlsConfigId,
    /// A tokio socket makes progress only while the runtime that opened it is running.
    pub(super) runtime: runtime::Id,
    /// Set for HTTP/2, where concurrent requests affect each other and so must be one tenant's.
    pub(super) http2_tenant: Option<Option<Arc<str>>>,
}

impl PoolKey {
    /// Returns the key of an HTTP/1 connection on the current runtime.
    pub(super) fn new(origin: &Origin, options: &DialOptions<'_>) -> Self {
        Self {
            origin: origin.clone(),
            tls_identity: options.tls.identity(),
            runtime: Handle::current().id(),
            http2_tenant: None,
        }
    }
}

pub(super) enum PooledConnection {
    Http1(http1::Connection),
    #[cfg(feature = "http2")]
    Http2(Arc<http2::Connection>),
}

impl PooledConnection {
    pub(super) fn meta(&self) -> &Arc<ConnectionMeta> {
        match self {
            Self::Http1(connection) => connection.transport.meta(),
            #[cfg(feature = "http2")]
            Self::Http2(connection) => connection.meta(),
        }
    }

    /// Returns false if this idle connection can no longer carry a request.
    pub(super) fn probe_liveness(&mut self) -> bool {
        match self {
            Self::Http1(connection) => connection.transport.probe_liveness(),
            #[cfg(feature = "http2")]
            Self::Http2(connection) => connection.stream_limit() != Some(0),
        }
    }

    /// Arranges for `waker` to be woken when this idle connection may have closed. Returns false if
    /// it already has.
    pub(super) fn register_waker(&mut self, waker: &Waker) -> bool {
        match self {
            Self::Http1(connection) => {
                connection.release_buffers();
                connection.transport.register_waker(waker)
            }
            #[cfg(feature = "http2")]
            Self::Http2(connection) => {
                connection.register_waker(waker);
                self.probe_liveness()
            }
        }
    }
}
