//! The limiter's counters and queues. Nothing here waits or reads a clock.
//!
//! A flow is one tenant's use of one key. Waiters queue in their flow, flows are ranked within their
//! tenant, and tenants are ranked by load, so each step takes O(log n). After every step, no waiter
//! that the rules would admit is left.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::Arc;
use std::task::Waker;

use hashlink::linked_hash_map::Entry;
use hashlink::{DefaultHashBuilder, LinkedHashMap};

use super::rules::{LimitRules, Resource, Usage, is_below};
use crate::report::{ErrorKind, Fault};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FlowId<K> {
    pub(super) tenant: Option<Arc<str>>,
    pub(super) key: K,
}

pub(super) struct Scheduler<K> {
    pub(super) rules: LimitRules,
    pub(super) total: Usage,
    pub(super) waiter_count: usize,
    /// Only the tenants that hold something or are waiting.
    pub(super) tenants: HashMap<Option<Arc<str>>, TenantUsage<K>, DefaultHashBuilder>,
    ready_tenants: BTreeMap<Rank, Option<Arc<str>>>,
    /// Used only if there is a cap for each key.
    keys: HashMap<K, KeyUsage, DefaultHashBuilder>,
    /// Advances with each update. It numbers waiters and flows, and breaks ties between ranks.
    sequence: u64,
}

/// The lowest is served first. Of equal loads, that is the one that has gone longest unserved.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    load: usize,
    sequence: u64,
}

pub(super) struct TenantUsage<K> {
    pub(super) usage: Usage,
    pub(super) waiter_count: usize,
    /// The waiters that were queued by a limit other than their key's cap.
    general_waiter_count: usize,
    /// Oldest first.
    flows: LinkedHashMap<K, Flow>,
    ready_flows: BTreeMap<Rank, K>,
    rank: Rank,
}

#[derive(Default)]
struct Flow {
    usage: Usage,
    waiters: BTreeMap<u64, Waiter>,
    general_waiter_count: usize,
    created_sequence: u64,
    rank: Rank,
}

struct Waiter {
    usage: Usage,
    is_behind_key_cap: bool,
    waker: Option<Waker>,
}

#[derive(Default)]
struct KeyUsage {
    request_count: usize,
    /// The tenants whose flows are set aside until this key is below its cap.
    parked_flows: BTreeMap<Rank, Option<Arc<str>>>,
}

impl<K: Clone + Eq + Hash> Scheduler<K> {
    pub(super) fn new(rules: LimitRules) -> Self {
        Self {
            rules,
            total: Usage::default(),
            waiter_count: 0,
            tenants: HashMap::default(),
            ready_tenants: BTreeMap::new(),
            keys: HashMap::default(),
            sequence: 0,
        }
    }

    /// Grants `usage` and returns `None`, or else queues a waiter and returns its id.
    pub(super) fn acquire(
        &mut self,
        id: &FlowId<K>,
        usage: Usage,
    ) -> Result<Option<u64>, QueueFull> {
        let (rules, has_tenant) = (self.rules, id.tenant.is_some());
        let (tenant_usage, flow_usage, load) = self.get_usage(id);
        let is_behind_key_cap =
            self.is_key_full(&id.key) || !rules.is_below_tenant_key_cap(has_tenant, flow_usage);
        if !is_behind_key_cap
            && rules.is_below_tenant_cap(has_tenant, tenant_usage)
            && (rules.is_admitted(load, has_tenant, self.total)
                || rules.is_overdrawn_by(flow_usage, self.total))
        {
            self.add_usage(id, usage);
            return Ok(None);
        }

        // A backlog for a key at its cap has its own queue, so the tenant can still queue for others.
        let queue_length =
            self.tenants
                .get(&id.tenant)
                .map_or(0, |tenant| match is_behind_key_cap {
                    true => tenant
                        .flows
                        .get(&id.key)
                        .map_or(0, |flow| flow.waiters.len()),
                    false => tenant.general_waiter_count,
                });
        if !is_below(queue_length, rules.caps.queued) {
            return Err(QueueFull(queue_length));
        }
        let waiter_id = self.sequence;
        let waiter = Waiter {
            usage,
            is_behind_key_cap,
            waker: None,
        };
        self.update_flow(id, |flow| {
            flow.general_waiter_count += usize::from(!is_behind_key_cap);
            flow.waiters.insert(waiter_id, waiter)
        });
        Ok(Some(waiter_id))
    }

    /// Whether the flow may take more units for optional work, which never exceeds the capacity.
    pub(super) fn is_within_share(&self, id: &FlowId<K>) -> bool {
        let (_, _, load) = self.get_usage(id);
        (self.rules).is_within_share(load, id.tenant.is_some(), self.total)
    }

    /// Counts `usage` as held, whatever the rules say.
    pub(super) fn add_usage(&mut self, id: &FlowId<K>, usage: Usage) {
        self.update_flow(id, |flow| flow.usage = flow.usage + usage);
    }

    /// Releases `usage`. `waiter` is cancelled if it is still queued, and else released as well.
    pub(super) fn release(&mut self, id: &FlowId<K>, usage: Usage, waiter: Option<(u64, Usage)>) {
        self.update_flow(id, |flow| {
            let granted = waiter.filter(|(waiter_id, _)| flow.remove_waiter(*waiter_id).is_none());
            flow.usage = flow.usage - usage - granted.unwrap_or_default().1;
        });
        self.grant_waiters();
        while !self.is_key_full(&id.key)
            && let Some((_, tenant)) =
                (self.keys.get(&id.key)).and_then(|key| key.parked_flows.first_key_value())
        {
            let (tenant, key) = (tenant.clone(), id.key.clone());
            self.update_flow(&FlowId { tenant, key }, |_| ());
            self.grant_waiters();
        }
    }

    /// Returns where to store the waker of a waiter, or `None` if it has been granted.
    pub(super) fn get_waker_mut(
        &mut self,
        id: &FlowId<K>,
        waiter_id: u64,
    ) -> Option<&mut Option<Waker>> {
        let flow = self.tenants.get_mut(&id.tenant)?.flows.get_mut(&id.key)?;
        Some(&mut flow.waiters.get_mut(&waiter_id)?.waker)
    }

    fn grant_waiters(&mut self) {
        while let Some(id) = self.select_flow() {
            // If the key has reached its cap since the flow was ranked, this only parks the flow.
            let is_key_full = self.is_key_full(&id.key);
            let waker = self.update_flow(&id, |flow| {
                let waiter_id = *flow.waiters.keys().next().filter(|_| !is_key_full)?;
                let waiter = flow.remove_waiter(waiter_id)?;
                flow.usage = flow.usage + waiter.usage;
                waiter.waker
            });
            waker.into_iter().for_each(Waker::wake);
        }
    }

    /// If the tenant with the least load is not admitted, only traffic with no tenant can be.
    fn select_flow(&self) -> Option<FlowId<K>> {
        let (_, least_loaded) = self.ready_tenants.first_key_value()?;
        [least_loaded, &None].into_iter().find_map(|name| {
            let tenant = self.tenants.get(name)?;
            let (_, key) = tenant.ready_flows.first_key_value()?;
            let is_admitted =
                (self.rules).is_admitted(tenant.rank.load, name.is_some(), self.total);
            is_admitted.then(|| FlowId {
                tenant: name.clone(),
                key: key.clone(),
            })
        })
    }

    /// Returns the usage of the flow's tenant, its own usage, and its load.
    fn get_usage(&self, id: &FlowId<K>) -> (Usage, Usage, usize) {
        let tenant = self.tenants.get(&id.tenant);
        tenant.map_or_else(Default::default, |tenant| {
            tenant.get_usage(&id.key, &self.rules)
        })
    }

    fn is_key_full(&self, key: &K) -> bool {
        (self.keys.get(key))
            .is_some_and(|key| !is_below(key.request_count, self.rules.caps.per_key))
    }

    /// Changes a flow, and brings every total and ranking up to date with it.
    fn update_flow<T>(&mut self, id: &FlowId<K>, update: impl FnOnce(&mut Flow) -> T) -> T {
        self.sequence += 1;
        let (rules, sequence, has_tenant) = (&self.rules, self.sequence, id.tenant.is_some());
        let tenant = self.tenants.entry(id.tenant.clone()).or_default();
        // `or_insert_with` would move an existing flow to the back.
        let flow = match tenant.flows.entry(id.key.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Flow {
                created_sequence: sequence,
                ..Flow::default()
            }),
        };
        let mut key = (rules.caps.per_key).map(|_| self.keys.entry(id.key.clone()).or_default());
        self.ready_tenants.remove(&tenant.rank);
        tenant.ready_flows.remove(&flow.rank);

        let (old_usage, old_waiter_count) = (flow.usage, flow.waiters.len());
        tenant.general_waiter_count -= flow.general_waiter_count;
        let output = update(flow);
        let was_served = flow.usage.units > old_usage.units;
        if was_served || tenant.waiter_count == 0 {
            tenant.rank.sequence = sequence;
        }
        self.total = self.total - old_usage + flow.usage;
        tenant.usage = tenant.usage - old_usage + flow.usage;
        self.waiter_count = self.waiter_count - old_waiter_count + flow.waiters.len();
        tenant.waiter_count = tenant.waiter_count - old_waiter_count + flow.waiters.len();
        tenant.general_waiter_count += flow.general_waiter_count;
        if let Some(key) = &mut key {
            key.request_count = key.request_count - old_usage.requests + flow.usage.requests;
            key.parked_flows.remove(&flow.rank);
        }

        if was_served || old_waiter_count == 0 {
            flow.rank.sequence = sequence;
        }
        flow.rank.load = match rules.resource {
            Resource::Memory => flow.created_sequence as usize,
            Resource::Sockets | Resource::Jobs => flow.usage.units,
        };
        if !flow.waiters.is_empty() && rules.is_below_tenant_key_cap(has_tenant, flow.usage) {
            match (key.as_mut()).filter(|key| !is_below(key.request_count, rules.caps.per_key)) {
                Some(full_key) => drop(full_key.parked_flows.insert(flow.rank, id.tenant.clone())),
                None => drop(tenant.ready_flows.insert(flow.rank, id.key.clone())),
            }
        }
        if key.is_some_and(|key| key.request_count == 0 && key.parked_flows.is_empty()) {
            self.keys.remove(&id.key);
        }
        if flow.waiters.is_empty() && flow.usage == Usage::default() {
            tenant.flows.remove(&id.key);
        }

        if tenant.flows.is_empty() {
            self.tenants.remove(&id.tenant);
        } else if let Some((_, next_key)) = tenant.ready_flows.first_key_value()
            && rules.is_below_tenant_cap(has_tenant, tenant.usage)
        {
            (_, _, tenant.rank.load) = tenant.get_usage(next_key, rules);
            self.ready_tenants.insert(tenant.rank, id.tenant.clone());
        }
        output
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.tenants.is_empty() && self.ready_tenants.is_empty() && self.keys.is_empty()
    }
}

impl<K: Eq + Hash> TenantUsage<K> {
    fn get_usage(&self, key: &K, rules: &LimitRules) -> (Usage, Usage, usize) {
        let flow_usage = self
            .flows
            .get(key)
            .map(|flow| flow.usage)
            .unwrap_or_default();
        let is_oldest = self.flows.front().is_some_and(|(oldest, _)| oldest == key);
        (
            self.usage,
            flow_usage,
            rules.get_load(self.usage, flow_usage, is_oldest),
        )
    }
}

impl<K> Default for TenantUsage<K> {
    fn default() -> Self {
        Self {
            usage: Usage::default(),
            waiter_count: 0,
            general_waiter_count: 0,
            flows: LinkedHashMap::new(),
            ready_flows: BTreeMap::new(),
            rank: Rank::default(),
        }
    }
}

impl Flow {
    fn remove_waiter(&mut self, waiter_id: u64) -> Option<Waiter> {
        let waiter = self.waiters.remove(&waiter_id)?;
        self.general_waiter_count -= usize::from(!waiter.is_behind_key_cap);
        Some(waiter)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0} requests are already waiting for the client's own limits (`max_queued`)")]
pub(crate) struct QueueFull(usize);

impl Fault for QueueFull {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Overloaded
    }
}
