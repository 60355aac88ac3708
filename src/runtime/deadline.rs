use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use tokio::runtime::{self, Handle};
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

/// The time by which some work must end. Every wait of a try goes through the same one.
///
/// Unlike tokio's `timeout`, it reads the clock before each poll, so that nothing is sent late.
pub(crate) struct Deadline {
    expires_at: Instant,
    error: TimedOut,
    /// When each [`TimedStep`] that is running must end. Waiting for a permit does not count.
    step_expiries: [Option<Instant>; 2],
    timer: Option<Timer>,
    resource: Option<Weak<dyn Expire>>,
    queue_time: QueueTime,
    /// During a wait for a permit, when the wait began and the value of `expires_at` before it.
    queue_wait: Option<(Instant, Instant)>,
}

/// A part of a try that has a timeout of its own.
#[derive(Clone, Copy)]
pub(crate) enum TimedStep {
    Connect,
    Headers,
}

/// A resource that is released when its deadline expires, even if its owner is not being polled.
pub(crate) trait Expire: Send + Sync {
    fn expire(&self);
}

#[derive(Clone, Copy)]
enum QueueTime {
    /// Waiting for a permit counts towards the deadline. This is the time waited so far.
    Included(Duration),
    /// Waiting extends the deadline, by at most `remaining`, and never past `latest`.
    Separate {
        remaining: Duration,
        latest: Instant,
    },
}

impl Deadline {
    pub(crate) fn at(expires_at: Instant) -> Self {
        Self {
            expires_at,
            error: TimedOut::Try,
            step_expiries: [None; 2],
            timer: None,
            resource: None,
            queue_time: QueueTime::Included(Duration::ZERO),
            queue_wait: None,
        }
    }

    pub(crate) fn after(timeout: Duration) -> Self {
        Self::at(add_duration(Instant::now(), timeout))
    }

    /// Returns a deadline that is `timeout` from now, or at the same time as this one if sooner.
    pub(crate) fn shorten_to(&self, timeout: Duration) -> Self {
        Self::at((self.get_expiry().0).min(add_duration(Instant::now(), timeout)))
    }

    pub(crate) fn with_error(self, error: TimedOut) -> Self {
        Self { error, ..self }
    }

    /// Makes this deadline expire after `timeout` too. `None` ends the step.
    pub(crate) fn set_step_timeout(&mut self, step: TimedStep, timeout: Option<Duration>) {
        let expiry = timeout.map(|timeout| add_duration(Instant::now(), timeout));
        if mem::replace(&mut self.step_expiries[step as usize], expiry) != expiry {
            self.timer = None;
        }
    }

    /// Gives waits for permits their own `timeout`, which cannot move the deadline past `latest`.
    pub(crate) fn set_queue_timeout(&mut self, timeout: Duration, latest: Instant) {
        let remaining = timeout;
        self.queue_time = QueueTime::Separate { remaining, latest };
    }

    /// Replaces the resource that expires with this deadline. It takes effect at the next poll.
    pub(crate) fn set_resource(&mut self, resource: Weak<dyn Expire>) {
        (self.resource, self.timer) = (Some(resource), None);
    }

    /// Returns how much of the time before the deadline was spent waiting for permits.
    pub(crate) fn get_queue_time(&self) -> Duration {
        match self.queue_time {
            QueueTime::Included(waited) => waited,
            QueueTime::Separate { .. } => Duration::ZERO,
        }
    }

    pub(crate) async fn run<F: Future>(&mut self, future: F) -> Result<F::Output, TimedOut> {
        let mut future = pin!(future);
        poll_fn(|cx| self.poll(cx, |cx| future.as_mut().poll(cx))).await
    }

    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll_inner: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, TimedOut>> {
        let (expires_at, error) = self.get_expiry();
        if Instant::now() < expires_at {
            if let Poll::Ready(output) = poll_inner(cx) {
                return Poll::Ready(Ok(output));
            }
            ready!(self.poll_timer(cx.waker()));
        }
        Poll::Ready(Err(error))
    }

    /// Like [`Self::poll`], for a permit from one of the client's own limits.
    pub(crate) fn poll_queue<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut poll_permit: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, QueueTimeout>> {
        let (started_at, expires_at) = match self.queue_wait {
            Some(wait) => wait,
            // If a permit is available at once, an expired deadline is not a queue timeout.
            None => match poll_permit(cx) {
                Poll::Ready(permit) => return Poll::Ready(Ok(permit)),
                Poll::Pending => self.begin_queue_wait(),
            },
        };
        let permit = ready!(self.poll(cx, poll_permit));
        let waited = started_at.elapsed();
        self.queue_wait = None;
        for expiry in self.step_expiries.iter_mut().flatten() {
            *expiry += waited;
        }
        match &mut self.queue_time {
            QueueTime::Included(total) => *total += waited,
            QueueTime::Separate { remaining, latest } => {
                *remaining = remaining.saturating_sub(waited);
                self.expires_at = (expires_at + waited).min(*latest);
            }
        }
        Poll::Ready(permit.map_err(|_| QueueTimeout(waited)))
    }

    pub(crate) async fn wait_in_queue<F: Future>(
        &mut self,
        permit: F,
    ) -> Result<F::Output, QueueTimeout> {
        let mut permit = pin!(unconstrained(permit));
        poll_fn(|cx| self.poll_queue(cx, |cx| permit.as_mut().poll(cx))).await
    }

    /// Starts the timer, so that the resource expires even if this is never polled again.
    pub(crate) fn start_timer(&mut self) {
        self.remove_stale_timer();
        if self.timer.is_none() && Handle::try_current().is_ok() {
            _ = self.poll_timer(Waker::noop());
        }
    }

    /// Returns the earliest time that applies now, and the error that names its setting.
    fn get_expiry(&self) -> (Instant, TimedOut) {
        let steps = (self.step_expiries.into_iter()).zip([TimedOut::Connect, TimedOut::Headers]);
        let steps = steps.filter_map(|(expiry, error)| Some((expiry?, error)));
        let running_steps = steps.filter(|_| self.queue_wait.is_none());
        running_steps.fold((self.expires_at, self.error), |earliest, step| {
            if step.0 < earliest.0 { step } else { earliest }
        })
    }

    /// The expiry may have changed, or the task may have moved from a runtime that will stop.
    fn remove_stale_timer(&mut self) {
        let expires_at = self.get_expiry().0;
        self.timer.take_if(|timer| {
            timer.waker.expires_at != expires_at
                || Handle::try_current().is_ok_and(|runtime| runtime.id() != timer.runtime)
        });
    }

    fn begin_queue_wait(&mut self) -> (Instant, Instant) {
        let wait = *self.queue_wait.insert((Instant::now(), self.expires_at));
        if let QueueTime::Separate { remaining, latest } = self.queue_time {
            self.expires_at = add_duration(wait.0, remaining).min(latest);
        }
        wait
    }

    fn poll_timer(&mut self, task: &Waker) -> Poll<()> {
        self.remove_stale_timer();
        let expires_at = self.get_expiry().0;
        let timer = self.timer.get_or_insert_with(|| Timer {
            runtime: Handle::current().id(),
            sleep: Box::pin(sleep_until(expires_at)),
            waker: Arc::new(ExpiryWaker {
                expires_at,
                resource: self.resource.clone(),
                task: AtomicWaker::new(),
            }),
        });
        timer.waker.task.register(task);
        let waker = Waker::from(timer.waker.clone());
        // A task that has no tokio budget left must still register the timer.
        pin!(unconstrained(&mut timer.sleep)).poll(&mut Context::from_waker(&waker))
    }
}

struct Timer {
    runtime: runtime::Id,
    sleep: Pin<Box<Sleep>>,
    waker: Arc<ExpiryWaker>,
}

/// The timer's waker. It releases the resource, and then wakes the task.
struct ExpiryWaker {
    expires_at: Instant,
    resource: Option<Weak<dyn Expire>>,
    task: AtomicWaker,
}

impl Wake for ExpiryWaker {
    fn wake(self: Arc<Self>) {
        // A waker may also be woken early, for example when its runtime shuts down.
        if let Some(resource) = self.resource.as_ref().and_then(Weak::upgrade)
            && Instant::now() >= self.expires_at
        {
            resource.expire();
        }
        self.task.wake();
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum TimedOut {
    #[error("timed out (`timeout`)")]
    Try,
    #[error("timed out (`total_timeout`)")]
    AllTries,
    #[error("timed out (`connect_timeout`)")]
    Connect,
    #[error("timed out (`header_timeout`)")]
    Headers,
    #[error("timed out (`read_timeout`)")]
    Read,
}

#[derive(Debug, thiserror::Error)]
#[error("timed out after {} ms waiting for one of the client's own limits", .0.as_millis())]
pub(crate) struct QueueTimeout(Duration);

/// Returns `start + duration`, with `duration` capped at a century so that it cannot overflow.
pub(crate) fn add_duration(start: Instant, duration: Duration) -> Instant {
    start + duration.min(Duration::from_secs(100 * 365 * 86_400))
}
