//! Shares CPU time among tenants.
//!
//! tokio is fair to tasks, so a tenant with 200 costly jobs would get 200 times the time of a
//! tenant with one. Here a job needs a permit for each time slice, or for each blocking call.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::runtime::{self, Handle};
use tokio::task::{JoinError, spawn_blocking, yield_now};

use super::limiter::{Limiter, Permit};
use super::rules::{LimitRules, Resource, Usage};
use crate::runtime::AbortOnDrop;

/// Enough to read an ordinary response of a few hundred kilobytes without a permit.
const TIME_SLICE: Duration = Duration::from_micros(250);
/// The units that stand for all of a runtime's worker threads.
const CAPACITY: usize = 1 << 16;

/// Each kind has its own limiter, so that a long job never delays short ones.
#[derive(Clone, Copy)]
pub(crate) enum JobKind {
    TimeSlice,
    Decoding,
    Application,
}

/// One tenant's view of the limiters. Their key is the runtime, since one that is not being run
/// never releases its permits.
#[derive(Clone)]
pub(crate) struct CpuLimiter {
    limiters: Arc<[Limiter<runtime::Id>; 3]>,
    pub(crate) tenant: Option<Arc<str>>,
}

impl CpuLimiter {
    pub(crate) fn new() -> Self {
        let limiters = [(); 3].map(|()| Limiter::new(LimitRules::new(Resource::Jobs, CAPACITY)));
        Self {
            limiters: Arc::new(limiters),
            tenant: None,
        }
    }

    /// Runs `job` on a blocking thread. The wait for its permit is a task of its own, so that a
    /// caller that stops polling does not delay the tenant's other jobs.
    pub(crate) fn spawn_blocking<T: Send + 'static>(
        &self,
        kind: JobKind,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> AbortOnDrop<Result<T, JoinError>> {
        let permit = self.acquire_permit(kind);
        AbortOnDrop::spawn(async move {
            let permit = permit.await;
            // The permit lasts as long as the job runs, even if its caller has been dropped.
            spawn_blocking(move || (job(), drop(permit)).0).await
        })
    }

    fn acquire_permit(&self, kind: JobKind) -> impl Future<Output = Permit<runtime::Id>> + use<> {
        let runtime = Handle::current();
        let usage = Usage::from_units(CAPACITY.div_ceil(runtime.metrics().num_workers()));
        let mut permit =
            self.limiters[kind as usize].create_permit(self.tenant.as_ref(), runtime.id());
        async move {
            poll_fn(|cx| permit.poll_acquire(cx, usage)).await.ok();
            permit
        }
    }
}

/// The time that one job has used since its last permit.
#[derive(Default)]
pub(crate) struct TimeSlice {
    used: Duration,
    wait: Option<AbortOnDrop<()>>,
}

impl TimeSlice {
    /// Runs `step` once the job has time left. A permit lasts for one round of tokio's scheduler.
    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        limiter: &CpuLimiter,
        step: impl FnOnce(&mut Context<'_>) -> T,
    ) -> Poll<T> {
        if self.used >= TIME_SLICE {
            let wait = self.wait.get_or_insert_with(|| {
                let permit = limiter.acquire_permit(JobKind::TimeSlice);
                AbortOnDrop::spawn(async move {
                    let _permit = permit.await;
                    yield_now().await;
                })
            });
            ready!(Pin::new(wait).poll(cx)).ok();
            *self = Self::default();
        }
        let started_at = Instant::now();
        let output = step(cx);
        self.used += started_at.elapsed();
        Poll::Ready(output)
    }
}
