//! The task that watches one runtime's idle connections. It ends when there are none left.
//!
//! It closes those that expire, and records when a server closes one. It does not read sockets on
//! a timer: the runtime wakes a `ReadinessWaker` on input, so idling costs no system calls.
//!
//! A runtime that is not being run sees a close late. So the time of a close shows only that the
//! server had closed by then. What shows that it had not is an earlier sweep without input.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::idle_connections::{IdleConnection, ReadinessWaker};
use super::idle_state::{IdlePoolState, SWEEP_INTERVAL};
use crate::runtime::lock;

pub(super) struct IdleTask {
    state: Weak<Mutex<IdlePoolState>>,
    runtime: runtime::Id,
    /// Notified when a connection is added or has input.
    notifier: Arc<Notify>,
}

impl IdleTask {
    pub(super) fn spawn(
        state: Weak<Mutex<IdlePoolState>>,
        runtime: runtime::Id,
        notifier: Arc<Notify>,
    ) {
        tokio::spawn(
            Self {
                state,
                runtime,
                notifier,
            }
            .run(),
        );
    }

    async fn run(mut self) {
        let (mut interval, mut all_open_at) = (SWEEP_INTERVAL, Instant::now());
        loop {
            let sweep_at = Instant::now() + interval;
            // Only a long sleep ends early, so that socket events cannot raise the sweep rate.
            let was_notified = match interval > SWEEP_INTERVAL {
                true => timeout_at(sweep_at, self.notifier.notified()).await.is_ok(),
                false => sleep_until(sweep_at).map(|()| false).await,
            };
            let Some(state) = self.state.upgrade() else {
                return;
            };
            let mut state = lock(&state);
            let (closed, max_interval) = self.sweep(&mut state, all_open_at);
            if max_interval.is_none() {
                state.watched_runtimes.remove(&self.runtime);
                self.state = Weak::new();
            }
            // Closing a socket is slow, so release the lock first.
            drop((state, closed));
            (interval, all_open_at) = match max_interval {
                None => return,
                Some(_) if was_notified => (SWEEP_INTERVAL, all_open_at),
                Some(max_interval) => (max_interval.max(SWEEP_INTERVAL), sweep_at),
            };
        }
    }

    /// Removes closed and expired connections. Unless this runtime has none left, it also returns the
    /// time to the next sweep, which doubles while none is added so that the process is seldom woken.
    fn sweep(
        &self,
        state: &mut IdlePoolState,
        all_open_at: Instant,
    ) -> (Vec<IdleConnection>, Option<Duration>) {
        let (now, mut ids, mut max_interval) = (Instant::now(), Vec::new(), None);
        for (&id, idle) in &mut state.connections.by_id {
            let (is_owned, evidence) = (idle.key.runtime == self.runtime, &mut state.evidence);
            let readable_at = idle.readiness.as_ref().map(|waker| waker.0.get().copied());
            // A connection that is new, or has had input, needs a new waker.
            let is_closed = is_owned && readable_at != Some(None) && {
                let waker = Arc::new(ReadinessWaker(OnceLock::new(), self.notifier.clone()));
                idle.readiness = Some(waker.clone());
                !idle.connection.register_waker(&waker.into())
            };
            // Every runtime's connections expire here, since their own may not be running.
            if !is_closed && now < idle.expires_at {
                if is_owned {
                    let interval = (now - idle.idle_since).min(idle.expires_at - now);
                    max_interval = Some(interval.min(max_interval.unwrap_or(interval)));
                }
                continue;
            }
            if is_owned && readable_at.is_some() {
                evidence.record_open(idle, all_open_at);
            }
            if is_closed {
                evidence.record_close(idle, readable_at.flatten(), now);
            }
            ids.push(id);
        }
        (state.connections.remove_all(ids), max_interval)
    }
}

impl Drop for IdleTask {
    /// Closes the idle connections of a runtime that has shut down, since they cannot be used.
    fn drop(&mut self) {
        if let Some(state) = self.state.upgrade() {
            let mut state = lock(&state);
            state.watched_runtimes.remove(&self.runtime);
            let connections = state.connections.by_id.iter();
            let owned = connections.filter(|(_, idle)| idle.key.runtime == self.runtime);
            let ids = owned.map(|(id, _)| *id).collect();
            let closed = state.connections.remove_all(ids);
            drop((state, closed));
        }
    }
}
