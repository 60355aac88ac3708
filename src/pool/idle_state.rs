//! The state that the idle pool and its tasks share.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use hashlink::{DefaultHashBuilder, LruCache};
use tokio::runtime;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::idle_connections::{IdleConnection, IdleConnections};
use super::keep_alive::{IdleState, KeepAliveEstimate};
use crate::guard::Peer;
use crate::url::Origin;

/// How often an idle task runs at most. It starts to watch a connection in the first sweep after
/// that became idle, so a connection that is reused sooner costs it nothing.
pub(super) const SWEEP_INTERVAL: Duration = Duration::from_millis(250);
/// How many origins' estimates, and how many addresses' close windows, are cached.
const MAX_ESTIMATES: usize = 32_768;

#[derive(Default)]
pub(super) struct IdlePoolState {
    pub(super) connections: IdleConnections,
    pub(super) evidence: KeepAliveEvidence,
    /// The runtimes that have an idle task, each with its notifier.
    pub(super) watched_runtimes: HashMap<runtime::Id, Arc<Notify>, DefaultHashBuilder>,
}

pub(super) struct KeepAliveEvidence {
    estimates: LruCache<Origin, KeepAliveEstimate>,
    /// For each address, the idle times that its last close showed to be unsafe. Origins on one
    /// address often share a server, so this protects those whose own timeout is not known yet.
    peer_close_windows: LruCache<SocketAddr, Range<Duration>>,
}

impl Default for KeepAliveEvidence {
    fn default() -> Self {
        Self {
            estimates: LruCache::new(MAX_ESTIMATES),
            peer_close_windows: LruCache::new(MAX_ESTIMATES),
        }
    }
}

impl KeepAliveEvidence {
    pub(super) fn allows_reuse(&self, idle: &IdleConnection, now: Instant) -> bool {
        let unknown = KeepAliveEstimate::new(now);
        let estimate = self.estimates.peek(&idle.key.origin).unwrap_or(&unknown);
        let peer = idle.connection.meta().peer.as_checked();
        let peer_window = peer.and_then(|peer| self.peer_close_windows.peek(&peer));
        let state = idle.get_state_at(now);
        estimate.allows_reuse(state, idle.has_announced_timeout, peer_window, now)
    }

    /// Records that an idle connection was still open at `open_at`.
    pub(super) fn record_open(&mut self, idle: &IdleConnection, open_at: Instant) {
        let estimate = self.get_estimate(&idle.key.origin, open_at);
        estimate.record_open(idle.get_state_at(open_at), open_at);
    }

    /// Records that the server closed an idle connection, by `closed_at` if that is known.
    pub(super) fn record_close(
        &mut self,
        idle: &IdleConnection,
        closed_at: Option<Instant>,
        now: Instant,
    ) {
        // Without that time, the close is evidence only if the connection was not idle for long.
        let state = idle.get_state_at(closed_at.unwrap_or(idle.idle_since));
        let delay = closed_at.map_or(now - idle.idle_since, |_| Duration::ZERO);
        if delay < 2 * SWEEP_INTERVAL {
            let estimate = self.get_estimate(&idle.key.origin, now);
            estimate.record_close(state, delay, now);
            self.record_peer_close_window(idle.connection.meta().peer, state);
        }
    }

    /// Marks this idle time as unsafe for other origins at the same address. Very early closes are
    /// ignored, or one origin could stop all reuse at an address that it shares.
    pub(super) fn record_peer_close_window(&mut self, peer: Peer, state: IdleState) {
        let window = state.get_close_race_window();
        if let Some(peer) = peer.as_checked()
            && state.idle_time >= SWEEP_INTERVAL
            && !window.start.is_zero()
        {
            self.peer_close_windows.insert(peer, window);
        }
    }

    pub(super) fn get_estimate(&mut self, origin: &Origin, now: Instant) -> &mut KeepAliveEstimate {
        // Unlike `insert`, `entry` may leave the cache one over its capacity until the next call.
        let entry = self.estimates.entry(origin.clone());
        let estimate = entry.or_insert_with(|| KeepAliveEstimate::new(now));
        estimate.remove_expired_evidence(now);
        estimate
    }
}
