//! Whether an idle connection is safe to reuse, given what its server has done before.
//!
//! A request that is written just as the server closes the connection is lost, and cannot be
//! retried safely because it may have arrived. A lost request is evidence only about idle times and
//! request counts that have never worked at that origin, and a limit ends when a connection is seen
//! to outlive it. Nothing here does I/O or reads a clock.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

/// The idle timeouts, in seconds, of the common servers and load balancers.
const COMMON_TIMEOUTS: [u64; 11] = [1, 2, 3, 5, 10, 15, 20, 30, 60, 65, 75];
const MIN_MARGIN: Duration = Duration::from_millis(140);
const MAX_MARGIN: Duration = Duration::from_secs(1);
/// A server's configuration can change, so what has worked and what was lost expire at this age.
const EVIDENCE_TTL: Duration = Duration::from_secs(3600);
/// A server that drops connections silently seems to outlive every limit. So a repeated loss holds
/// its limit for this multiple of the time since the first.
const LOSS_BACKOFF_FACTOR: u32 = 16;
/// The servers of one origin may have different timeouts, so this many recent closes are kept.
const MAX_CLOSE_LIMITS: usize = 4;

/// The state of an idle connection at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct IdleState {
    pub(super) idle_time: Duration,
    pub(super) request_count: u32,
    pub(super) round_trip: Duration,
}

impl IdleState {
    /// How far apart in time a request and a close must be so that they do not cross in transit.
    fn get_margin(&self) -> Duration {
        (2 * self.round_trip).clamp(MIN_MARGIN, MAX_MARGIN)
    }

    /// The idle times at which reuse is unsafe, given that the server closed a connection in this
    /// state. For a close at 5 s on a fast network, that is 3.75 s to 5.14 s.
    pub(super) fn get_close_race_window(&self) -> Range<Duration> {
        let lead = self.get_margin().max(self.idle_time / 4);
        self.idle_time.saturating_sub(lead)..self.idle_time + self.get_margin()
    }
}

/// What is known about when one origin closes its connections.
#[derive(Clone, Debug)]
pub(super) struct KeepAliveEstimate {
    evidence_since: Instant,
    /// The longest idle time, and the highest request count, at which reuse has worked.
    proven_idle_time: Duration,
    proven_request_count: u32,
    /// The longest that the server is known to have left an idle connection open.
    max_open_time: Duration,
    first_loss_at: Option<Instant>,
    /// Oldest first.
    close_limits: Vec<ReuseLimit>,
    loss_limit: Option<ReuseLimit>,
    request_count_limit: Option<ReuseLimit>,
}

impl KeepAliveEstimate {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            evidence_since: now,
            proven_idle_time: Duration::ZERO,
            proven_request_count: 0,
            max_open_time: Duration::ZERO,
            first_loss_at: None,
            close_limits: Vec::new(),
            loss_limit: None,
            request_count_limit: None,
        }
    }

    pub(super) fn remove_expired_evidence(&mut self, now: Instant) {
        if now >= self.evidence_since + EVIDENCE_TTL {
            (self.proven_idle_time, self.proven_request_count) = (Duration::ZERO, 0);
            (self.evidence_since, self.first_loss_at, self.loss_limit) = (now, None, None);
            self.request_count_limit
                .iter_mut()
                .for_each(|limit| limit.held_until = now);
        }
    }

    /// Whether a connection that still looks open may carry a request.
    ///
    /// `peer_window` is from the last close at the same address, perhaps by another origin.
    pub(super) fn allows_reuse(
        &self,
        state: IdleState,
        has_announced_timeout: bool,
        peer_window: Option<&Range<Duration>>,
        now: Instant,
    ) -> bool {
        let mut limits =
            (self.close_limits.iter().chain(&self.loss_limit)).chain(&self.request_count_limit);
        if limits.any(|limit| limit.applies_to(state) && !limit.is_outlived(state, now)) {
            return false;
        }
        let (timeouts, margin) = (COMMON_TIMEOUTS.map(Duration::from_secs), state.get_margin());
        // However wide the margin, the first half of a timeout counts as safe.
        let timeouts = timeouts
            .into_iter()
            .take_while(|&it| it <= 2 * state.idle_time);
        let windows = timeouts.map(|timeout| timeout.saturating_sub(margin)..timeout + margin);
        let mut windows = windows.chain(peer_window.cloned());
        has_announced_timeout
            || !windows.any(|it| it.contains(&state.idle_time) && it.end > self.max_open_time)
    }

    /// Records that reusing a connection in `state` got a response.
    pub(super) fn record_response(&mut self, state: IdleState, now: Instant) {
        self.proven_idle_time = self.proven_idle_time.max(state.idle_time);
        self.proven_request_count = self.proven_request_count.max(state.request_count);
        (self.request_count_limit).take_if(|limit| limit.applies_to(state));
        self.record_open(state, now);
    }

    /// Records that a connection was still open in `state`.
    pub(super) fn record_open(&mut self, state: IdleState, now: Instant) {
        self.max_open_time = self.max_open_time.max(state.idle_time);
        let has_ended =
            |limit: &ReuseLimit| limit.applies_to(state) && limit.is_outlived(state, now);
        self.close_limits.retain(|limit| !has_ended(limit));
        self.loss_limit.take_if(|limit| has_ended(limit));
        self.request_count_limit.take_if(|limit| has_ended(limit));
    }

    /// Records that the server had closed an idle connection by `delay` after `state`. This may have
    /// been noticed late, so it is no evidence that the connection stayed open that long.
    pub(super) fn record_close(&mut self, state: IdleState, delay: Duration, now: Instant) {
        let idle_time = state.get_close_race_window().start;
        if idle_time.is_zero() {
            return self.limit_request_count(state, delay, now);
        }
        if self.close_limits.len() == MAX_CLOSE_LIMITS {
            self.close_limits.remove(0);
        }
        self.close_limits.push(ReuseLimit {
            idle_time,
            ..ReuseLimit::new(state, delay, now)
        });
    }

    /// Records that a request was sent in `state`, and the connection ended `delay` later with no
    /// response. The server may have dropped the connection long before, without closing it.
    ///
    /// Returns false if the loss is no evidence, because reuse in that state has worked.
    pub(super) fn record_loss(&mut self, state: IdleState, delay: Duration, now: Instant) -> bool {
        let safe_idle_time = self.proven_idle_time.max(MIN_MARGIN);
        let is_new_idle_time = state.idle_time > safe_idle_time;
        if !is_new_idle_time && state.request_count <= self.proven_request_count {
            return false;
        }
        let held_until = now + LOSS_BACKOFF_FACTOR * (now - *self.first_loss_at.get_or_insert(now));
        self.limit_request_count(state, delay, held_until);
        if is_new_idle_time {
            let idle_time = (state.get_close_race_window().start).clamp(MIN_MARGIN, safe_idle_time);
            let limit = ReuseLimit {
                idle_time,
                ..ReuseLimit::new(state, delay, held_until)
            };
            self.loss_limit = Some(limit.merge(self.loss_limit));
        }
        true
    }

    fn limit_request_count(&mut self, state: IdleState, delay: Duration, held_until: Instant) {
        if state.request_count > self.proven_request_count {
            // A close that follows a response arrives soon, however late the request was sent.
            let idle_time = state.idle_time.min(MAX_MARGIN);
            let limit = ReuseLimit {
                request_count: state.request_count,
                ..ReuseLimit::new(IdleState { idle_time, ..state }, delay, held_until)
            };
            self.request_count_limit = Some(limit.merge(self.request_count_limit));
        }
    }
}

/// Forbids reusing a connection that has reached both `request_count` and `idle_time`.
#[derive(Clone, Copy, Debug)]
struct ReuseLimit {
    request_count: u32,
    idle_time: Duration,
    /// A connection that stays open for this idle time shows that the close was not a rule.
    outlived_after: Duration,
    held_until: Instant,
}

impl ReuseLimit {
    fn new(state: IdleState, delay: Duration, held_until: Instant) -> Self {
        Self {
            request_count: 0,
            idle_time: Duration::ZERO,
            outlived_after: 2 * (state.get_close_race_window().end + delay),
            held_until,
        }
    }

    fn merge(self, earlier: Option<Self>) -> Self {
        earlier.map_or(self, |earlier| Self {
            request_count: self.request_count.min(earlier.request_count),
            idle_time: self.idle_time.min(earlier.idle_time),
            outlived_after: self.outlived_after.max(earlier.outlived_after),
            held_until: self.held_until.max(earlier.held_until),
        })
    }

    fn applies_to(&self, state: IdleState) -> bool {
        state.request_count >= self.request_count && state.idle_time >= self.idle_time
    }

    fn is_outlived(&self, state: IdleState, now: Instant) -> bool {
        state.idle_time >= self.outlived_after && now >= self.held_until
    }
}

#[cfg(test)]
mod tests;
