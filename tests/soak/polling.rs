//! Adversarial polling: cancellation, an exhausted task budget, and spurious polls.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use tokio::task::coop;

use crate::plan::{RequestPlan, create_seeded_rng};
use crate::recorder::EventRecorder;

/// Drops `request` after `steps` steps. Returning `Pending` and being woken are one step each, so
/// it may be dropped while it waits, or with a permit, DNS answer or response ready but not
/// consumed.
pub async fn cancel_after_steps<T>(
    steps: Option<usize>,
    request: impl Future<Output = T>,
) -> Option<T> {
    let (mut request, mut step_count) = (pin!(request), 0);
    let mut is_last_step = move || {
        step_count += 1;
        steps == Some(step_count - 1)
    };
    let mut was_polled = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut was_polled, true) && is_last_step() {
            return Poll::Ready(None);
        }
        match request.as_mut().poll(cx) {
            Poll::Pending if is_last_step() => Poll::Ready(None),
            poll => poll.map(Some),
        }
    })
    .await
}

/// Consumes part of the task's cooperative budget before each poll, as a busy caller would.
///
/// Once the budget is exhausted, tokio's sockets, channels and timers return `Pending` even when
/// ready.
pub async fn consume_task_budget<T>(
    plan: &RequestPlan,
    recorder: &EventRecorder,
    request: impl Future<Output = T>,
) -> T {
    if !plan.consumes_task_budget {
        return request.await;
    }
    let (mut request, mut rng) = (pin!(request), create_seeded_rng("budget", plan.id));
    let mut units_per_poll = (0..BUDGET_CONSUMING_POLLS).map(|_| match rng.u8(..4) {
        0 => rng.usize(..TASK_BUDGET),
        _ => TASK_BUDGET - rng.usize(..8),
    });
    poll_fn(|cx| {
        let units = units_per_poll.next().unwrap_or(0);
        for _ in (0..units).take_while(|_| coop::has_budget_remaining()) {
            if let Poll::Ready(unit) = coop::poll_proceed(cx) {
                unit.made_progress();
            }
        }
        let poll = request.as_mut().poll(cx);
        if !coop::has_budget_remaining() {
            recorder.record_event("task budget", "exhausted");
        }
        poll
    })
    .await
}

/// Joins callers on one task, and polls them all whenever one is woken.
///
/// The order rotates. In a fixed order, the first callers could exhaust the task's budget in every
/// poll, and the last would starve and time out.
pub async fn join_round_robin(callers: impl Iterator<Item = impl Future<Output = ()>>) {
    let mut callers = VecDeque::from_iter(callers.map(Box::pin));
    poll_fn(|cx| {
        callers.retain_mut(|caller| caller.as_mut().poll(cx).is_pending());
        if callers.is_empty() {
            return Poll::Ready(());
        }
        callers.rotate_left(1);
        Poll::Pending
    })
    .await
}

/// tokio's cooperative budget for one poll of a task.
const TASK_BUDGET: usize = 128;
/// Consuming the budget in every poll would starve the requests joined after this one.
const BUDGET_CONSUMING_POLLS: usize = 32;
