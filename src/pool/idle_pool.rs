//! The idle connections. One is reused only if its peer is in the request's route, and its server
//! is not likely to be about to close it.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;

use super::config::PoolConfig;
use super::connection::{PoolKey, PooledConnection};
use super::idle_connections::IdleConnection;
use super::idle_state::IdlePoolState;
use super::idle_task::IdleTask;
use super::keep_alive::IdleState;
use crate::connect::ConnectionMeta;
use crate::guard::{Peer, Route};
use crate::report::Cause;
use crate::runtime::{add_duration, lock};

/// If a connection ends later than this after a request was sent, it was not an idle timeout.
const MAX_CLOSE_RACE_TIME: Duration = Duration::from_secs(2);
/// How many idle connections are closed at a time when the process has no free file descriptors.
const EVICTION_BATCH_SIZE: usize = 16;

/// The pools of all the process's clients, which share its file descriptors.
static ALL_POOLS: Mutex<Vec<Weak<Mutex<IdlePoolState>>>> = Mutex::new(Vec::new());

/// If `cause` is a lack of file descriptors, closes a few idle connections of the process's largest
/// pool. Returns true if it did, so that the failed step is worth repeating.
pub(crate) async fn reclaim_descriptors(cause: &Cause) -> bool {
    let has_closed_any = cause.is_out_of_descriptors() && {
        let pools = Vec::from_iter(lock(&ALL_POOLS).iter().filter_map(Weak::upgrade));
        let largest = pools
            .iter()
            .max_by_key(|pool| lock(pool).connections.by_id.len());
        let closed = largest.map(|pool| {
            let connections = &mut lock(pool).connections;
            connections.truncate(connections.by_id.len().saturating_sub(EVICTION_BATCH_SIZE))
        });
        closed.is_some_and(|closed| !closed.is_empty())
    };
    if has_closed_any {
        // An HTTP/2 connection's socket is closed by its own task.
        tokio::task::yield_now().await;
    }
    has_closed_any
}

/// A connection's use before the current request.
#[derive(Clone, Copy, Default)]
pub(super) struct ConnectionHistory {
    pub(super) request_count: u32,
    /// Set if the connection was idle.
    pub(super) reuse: Option<Reuse>,
}

#[derive(Clone, Copy)]
pub(super) struct Reuse {
    pub(super) state: IdleState,
    peer: Peer,
    checked_out_at: Instant,
}

#[derive(Clone)]
pub(crate) struct IdlePool {
    config: PoolConfig,
    max_idle: usize,
    state: Arc<Mutex<IdlePoolState>>,
}

impl IdlePool {
    pub(super) fn new(config: PoolConfig, descriptor_limit: usize) -> Self {
        let state = Arc::default();
        let mut pools = lock(&ALL_POOLS);
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&state));
        Self {
            config,
            max_idle: config.get_max_idle(descriptor_limit),
            state,
        }
    }

    /// Removes the newest live connection that is safe to reuse, and whose peer is in `route`.
    pub(super) fn checkout_connection(
        &self,
        route: &Route,
        key: &PoolKey,
    ) -> Option<(PooledConnection, ConnectionHistory)> {
        let now = Instant::now();
        loop {
            let mut state = lock(&self.state);
            let (id, _) = state.connections.iter_by_key(key).find(|(_, idle)| {
                route.contains_peer(idle.connection.meta().peer)
                    && now < idle.expires_at
                    && state.evidence.allows_reuse(idle, now)
            })?;
            let mut idle = state.connections.remove(id)?;
            drop(state);
            if idle.connection.probe_liveness() {
                let reuse = Some(Reuse {
                    state: idle.get_state_at(now),
                    peer: idle.connection.meta().peer,
                    checked_out_at: now,
                });
                let request_count = idle.request_count;
                return Some((
                    idle.connection,
                    ConnectionHistory {
                        request_count,
                        reuse,
                    },
                ));
            }
            lock(&self.state).evidence.record_close(&idle, None, now);
        }
    }

    /// Adds a connection whose response has ended. `keep_alive_timeout` is the server's own limit.
    pub(super) fn insert(&self, mut idle: IdleConnection, keep_alive_timeout: Option<Duration>) {
        let (config, runtime) = (&self.config, idle.key.runtime);
        let timeout = keep_alive_timeout.unwrap_or(Duration::MAX);
        let connection_expiry = self.get_connection_expiry(idle.connection.meta());
        idle.expires_at = add_duration(idle.idle_since, timeout.min(config.idle_timeout));
        idle.expires_at = idle.expires_at.min(connection_expiry);
        idle.has_announced_timeout = keep_alive_timeout.is_some();
        // A streamed response may have been read on a different runtime from the connection's.
        let is_own_runtime = Handle::try_current().is_ok_and(|current| current.id() == runtime);
        if idle.expires_at <= idle.idle_since || !is_own_runtime {
            return;
        }

        let mut state = lock(&self.state);
        let evicted = (state.connections).insert(idle, config.max_idle_per_origin, self.max_idle);
        let new_notifier = match state.watched_runtimes.entry(runtime) {
            Entry::Occupied(notifier) => {
                notifier.get().notify_one();
                None
            }
            Entry::Vacant(entry) => Some(entry.insert(Arc::default()).clone()),
        };
        // Closing a socket is slow, so release the lock first.
        drop((state, evicted));
        if let Some(notifier) = new_notifier {
            IdleTask::spawn(Arc::downgrade(&self.state), runtime, notifier);
        }
    }

    /// Returns when a connection reaches `max_connection_age`.
    pub(super) fn get_connection_expiry(&self, meta: &ConnectionMeta) -> Instant {
        add_duration(meta.opened_at, self.config.max_connection_age)
    }

    /// Records that a reused connection got a response.
    pub(super) fn record_response(&self, key: &PoolKey, reuse: Reuse) {
        let (evidence, now) = (&mut lock(&self.state).evidence, reuse.checked_out_at);
        (evidence.get_estimate(&key.origin, now)).record_response(reuse.state, now);
    }

    /// Records that the server closed a reused connection instead of responding.
    pub(super) fn record_loss(&self, key: &PoolKey, reuse: Reuse) {
        let (evidence, now) = (&mut lock(&self.state).evidence, Instant::now());
        let delay = now - reuse.checked_out_at;
        if delay <= MAX_CLOSE_RACE_TIME
            && (evidence.get_estimate(&key.origin, now)).record_loss(reuse.state, delay, now)
        {
            evidence.record_peer_close_window(reuse.peer, reuse.state);
        }
    }

    /// After a reused connection fails, closes those with the same key that were idle at the same
    /// time. The cause, such as a restart or a NAT timeout, has probably broken them too.
    pub(super) fn close_idle_connections(&self, key: &PoolKey, reuse: Reuse) {
        let mut state = lock(&self.state);
        let connections = state.connections.iter_by_key(key);
        let ids = connections.filter(|(_, idle)| idle.idle_since <= reuse.checked_out_at);
        let ids = ids.map(|(id, _)| id).collect();
        let closed = state.connections.remove_all(ids);
        drop((state, closed));
    }

    /// Closes the oldest connections until at most `max_count` are left.
    pub(super) fn truncate(&self, max_count: usize) {
        let mut state = lock(&self.state);
        let closed = state.connections.truncate(max_count);
        drop((state, closed));
    }

    #[cfg(all(test, feature = "testing"))]
    pub(crate) fn has_http1_buffers(&self) -> bool {
        let state = lock(&self.state);
        let mut connections = state.connections.by_id.values().map(|it| &it.connection);
        connections.any(|it| matches!(it, PooledConnection::Http1(it) if it.has_buffers()))
    }

    /// Counts the idle connections that `tenant` used last, or all of them for `None`.
    pub(crate) fn count_connections(&self, tenant: Option<&Arc<str>>) -> usize {
        let connections = &lock(&self.state).connections;
        match tenant {
            Some(_) => *(connections.tenant_counts.get(&tenant.cloned())).unwrap_or(&0),
            None => connections.by_id.len(),
        }
    }
}
