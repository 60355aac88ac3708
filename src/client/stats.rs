use std::sync::Arc;

use super::api::Client;

impl Client {
    /// A snapshot of the requests, connections and memory in use, over all of the client's handles.
    pub fn stats(&self) -> Stats {
        let (usage, dialer) = (self.get_usage(None), &self.0.shared.dialer);
        Stats {
            in_flight: usage.in_flight,
            queued: usage.queued,
            body_bytes: usage.body_bytes,
            idle_connections: usage.idle_connections,
            cached_names: dialer.resolver.count_cached_names(),
            tls_session_bytes: dialer.sessions.size_bytes(),
        }
    }

    /// A snapshot of the requests, connections and memory that one tenant is using.
    pub fn stats_for(&self, tenant: impl AsRef<str>) -> TenantStats {
        self.get_usage(Some(&tenant.as_ref().into()))
    }

    fn get_usage(&self, tenant: Option<&Arc<str>>) -> TenantStats {
        let shared = &self.0.shared;
        let (sockets, queued) = shared.dialer.socket_limiter.get_stats(tenant);
        TenantStats {
            in_flight: sockets.requests,
            queued,
            body_bytes: shared.memory_limiter.get_stats(tenant).0.units,
            idle_connections: shared.pool.idle.count_connections(tenant),
        }
    }
}

/// A snapshot of a [`Client`], for gauge metrics. For counters, use an
/// [observer](crate::ClientBuilder::observer).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// Requests in flight, including streamed responses that are still being read. A request that
    /// is queued or waiting to retry is not counted.
    pub in_flight: usize,
    /// Requests that are waiting for a socket or a concurrency limit.
    pub queued: usize,
    /// Bytes of the [body budget](crate::ClientBuilder::body_budget) that responses are using.
    pub body_bytes: usize,
    /// Idle connections in the pool.
    pub idle_connections: usize,
    /// Names in the DNS cache, expired or not: at most 65,536.
    pub cached_names: usize,
    /// An upper bound on the memory in the TLS session cache: at most 64 MiB.
    pub tls_session_bytes: usize,
}

/// One tenant's part of the [`Stats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TenantStats {
    /// The tenant's requests in flight, counted as for [`Stats::in_flight`].
    pub in_flight: usize,
    /// The tenant's requests that are waiting for a socket or a concurrency limit.
    pub queued: usize,
    /// Bytes of the [body budget](crate::ClientBuilder::body_budget) that its responses are using.
    pub body_bytes: usize,
    /// Idle connections in the pool that this tenant was the last to use.
    pub idle_connections: usize,
}
