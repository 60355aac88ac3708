//! Staggered connection attempts over a list of addresses, as in Happy Eyeballs (RFC 8305).

use std::net::SocketAddr;
use std::time::Duration;
use std::{mem, vec};

use futures_util::future::{BoxFuture, select_all};
use tokio::time::{Instant, timeout_at};

/// How long an attempt runs alone before the next one starts.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Concurrent connection attempts. Each runs in steps (TCP, then TLS), and a step gives a `T`.
pub(super) struct HappyEyeballs<'a, T> {
    untried: vec::IntoIter<SocketAddr>,
    /// Attempts that did not fail, but were cancelled to stay within the limit on sockets.
    cancelled: Vec<SocketAddr>,
    /// Oldest first.
    running: Vec<(SocketAddr, BoxFuture<'a, T>)>,
    last_start: Instant,
    /// `None` if the next attempt is due at once.
    next_start: Option<Instant>,
}

impl<'a, T> HappyEyeballs<'a, T> {
    pub(super) fn new(addresses: Vec<SocketAddr>) -> Self {
        Self {
            untried: addresses.into_iter(),
            cancelled: Vec::new(),
            running: Vec::new(),
            last_start: Instant::now(),
            next_start: None,
        }
    }

    /// Waits for any attempt to finish a step, and starts new attempts when they are due. Returns
    /// `None` when no attempt is left.
    ///
    /// Before an attempt starts beside others, `reserve_sockets` is called with the total number of
    /// sockets. If it returns false, the oldest attempt is cancelled, and restarted only if all the others fail.
    pub(super) async fn next_step(
        &mut self,
        mut start_attempt: impl FnMut(SocketAddr) -> BoxFuture<'a, T>,
        mut reserve_sockets: impl FnMut(usize) -> bool,
    ) -> Option<(SocketAddr, T)> {
        loop {
            if self.running.is_empty() && self.untried.len() == 0 {
                self.untried = mem::take(&mut self.cancelled).into_iter();
            }
            if self.next_start.is_none()
                && let Some(peer) = self.untried.next()
            {
                if !self.running.is_empty() && !reserve_sockets(self.running.len() + 1) {
                    self.cancelled.push(self.running.remove(0).0);
                }
                self.running.push((peer, start_attempt(peer)));
                self.last_start = Instant::now();
                self.next_start = Some(self.last_start + CONNECTION_ATTEMPT_DELAY);
            }
            if self.running.is_empty() {
                return None;
            }

            let any_step = select_all(self.running.iter_mut().map(|(_, step)| step));
            let finished = match self.next_start.take() {
                Some(due) if self.untried.len() > 0 => timeout_at(due, any_step).await.ok(),
                _ => Some(any_step.await),
            };
            if let Some((output, index, _)) = finished {
                return Some((self.running.remove(index).0, output));
            }
        }
    }

    /// Continues an attempt with its next step, and delays the start of the next attempt.
    pub(super) fn continue_attempt(&mut self, peer: SocketAddr, step: BoxFuture<'a, T>) {
        self.running.push((peer, step));
        // A handshake takes up to two round trips, and connecting has just shown how long one is.
        let now = Instant::now();
        self.next_start = Some(now + CONNECTION_ATTEMPT_DELAY + 2 * (now - self.last_start));
    }
}
