//! The limiter and its permits.

use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::rules::{LimitRules, Usage};
use super::scheduler::{FlowId, QueueFull, Scheduler};
use crate::runtime::lock;

/// Shares one resource among tenants. `K` is the [`Resource`](super::Resource)'s key.
#[derive(Clone)]
pub(crate) struct Limiter<K>(Arc<Mutex<Scheduler<K>>>);

impl<K: Clone + Eq + Hash> Limiter<K> {
    pub(crate) fn new(rules: LimitRules) -> Self {
        Self(Arc::new(Mutex::new(Scheduler::new(rules))))
    }

    /// Returns a permit that holds nothing yet.
    pub(crate) fn create_permit(&self, tenant: Option<&Arc<str>>, key: K) -> Permit<K> {
        let tenant = tenant.cloned();
        Permit {
            limiter: self.clone(),
            flow: FlowId { tenant, key },
            usage: Usage::default(),
            waiter: None,
        }
    }

    /// Returns the usage and the number of waiters: of one tenant, or else of all.
    pub(crate) fn get_stats(&self, tenant: Option<&Arc<str>>) -> (Usage, usize) {
        let scheduler = lock(&self.0);
        match tenant.map(|tenant| scheduler.tenants.get(&Some(tenant.clone()))) {
            None => (scheduler.total, scheduler.waiter_count),
            Some(tenant) => tenant
                .map(|it| (it.usage, it.waiter_count))
                .unwrap_or_default(),
        }
    }

    pub(crate) fn get_free_units(&self) -> usize {
        let scheduler = lock(&self.0);
        (scheduler.rules.capacity).saturating_sub(scheduler.total.units)
    }
}

/// What one user holds of a resource, or is waiting for. Dropping it releases both.
pub(crate) struct Permit<K: Clone + Eq + Hash> {
    limiter: Limiter<K>,
    flow: FlowId<K>,
    usage: Usage,
    /// The id and the usage of the waiter that [`Self::poll_acquire`] has queued.
    waiter: Option<(u64, Usage)>,
}

impl<K: Clone + Eq + Hash> Permit<K> {
    /// Adds `usage` once the rules admit it. While it is pending, only the first `usage` counts.
    pub(crate) fn poll_acquire(
        &mut self,
        cx: &mut Context<'_>,
        usage: Usage,
    ) -> Poll<Result<(), QueueFull>> {
        let mut scheduler = lock(&self.limiter.0);
        if self.waiter.is_none() {
            self.waiter = (scheduler.acquire(&self.flow, usage)?).map(|id| (id, usage));
        }
        if let Some(waker) =
            (self.waiter).and_then(|(id, _)| scheduler.get_waker_mut(&self.flow, id))
        {
            *waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        self.usage = self.usage + self.waiter.take().map_or(usage, |(_, usage)| usage);
        Poll::Ready(Ok(()))
    }

    /// Raises the units to `units` for optional work. Returns false if that is over the share.
    pub(crate) fn try_grow_to(&mut self, units: usize) -> bool {
        if units > self.usage.units {
            let mut scheduler = lock(&self.limiter.0);
            if !scheduler.is_within_share(&self.flow) {
                return false;
            }
            scheduler.add_usage(&self.flow, Usage::from_units(units - self.usage.units));
            self.usage.units = units;
        }
        true
    }

    /// Records that `units` are really held, whatever the rules say.
    pub(crate) fn set_units(&mut self, units: usize) {
        let difference = Usage::from_units(units.abs_diff(self.usage.units));
        if units > self.usage.units {
            lock(&self.limiter.0).add_usage(&self.flow, difference);
        } else if units < self.usage.units {
            lock(&self.limiter.0).release(&self.flow, difference, None);
        }
        self.usage.units = units;
    }

    pub(crate) fn units(&self) -> usize {
        self.usage.units
    }
}

impl<K: Clone + Eq + Hash> Drop for Permit<K> {
    fn drop(&mut self) {
        if self.usage != Usage::default() || self.waiter.is_some() {
            lock(&self.limiter.0).release(&self.flow, self.usage, self.waiter);
        }
    }
}
