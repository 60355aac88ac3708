//! Drives the scheduler with seeded random traffic, and asserts the rules after every step.
//!
//! The model keeps only a list of claims, and computes every count from that list.

use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};

use super::rules::{LimitRules, REQUEST, RequestCaps, Resource, Usage};
use super::scheduler::{FlowId, Scheduler};

const MAX_CHUNK: usize = 8;

struct Claim {
    flow: FlowId<u64>,
    held: Usage,
    waiter: Option<(u64, Usage)>,
    /// The step at which it finishes or, if it is still waiting, is cancelled.
    expires_at: u64,
}

/// Reports a waiter's id when it is granted, so that the model sees the order of grants.
struct GrantWaker(u64, mpsc::Sender<u64>);

impl Wake for GrantWaker {
    fn wake(self: Arc<Self>) {
        self.1.send(self.0).unwrap();
    }
}

struct Model {
    rules: LimitRules,
    scheduler: Scheduler<u64>,
    /// Oldest first.
    claims: Vec<Claim>,
    grants: (mpsc::Sender<u64>, mpsc::Receiver<u64>),
    grant_count: usize,
}

impl Model {
    fn sum_usage(&self, filter: impl Fn(&FlowId<u64>) -> bool) -> Usage {
        let claims = self.claims.iter().filter(|claim| filter(&claim.flow));
        claims.fold(Usage::default(), |sum, claim| sum + claim.held)
    }

    /// Returns the flow's load if the rules admit it now.
    fn get_admitted_load(&self, flow: &FlowId<u64>) -> Option<usize> {
        let LimitRules {
            resource,
            capacity,
            caps,
        } = self.rules;
        let (total, own) = (self.sum_usage(|_| true), self.sum_usage(|it| it == flow));
        let tenant = self.sum_usage(|it| it.tenant == flow.tenant);
        let oldest = self.claims.iter().find(|it| it.flow.tenant == flow.tenant);
        let load = match resource {
            Resource::Sockets => tenant.units + own.units,
            Resource::Memory if oldest.is_none_or(|it| it.flow == *flow) => 0,
            Resource::Jobs if own.units == 0 => return Some(0),
            _ => tenant.units,
        };

        let key = self.sum_usage(|it| it.key == flow.key);
        let mut counts = vec![(total.requests, caps.total), (key.requests, caps.per_key)];
        if flow.tenant.is_some() {
            let tenant_cap = caps.per_tenant.or(caps.total.map(|it| it.div_ceil(4)));
            counts.push((tenant.requests, tenant_cap));
            counts.push((own.requests, caps.per_key.map(|it| (3 * it).div_ceil(4))));
        }
        let is_below_caps = (counts.iter()).all(|&(count, cap)| count < cap.unwrap_or(usize::MAX));
        let free = capacity.saturating_sub(total.units);
        let weight = if flow.tenant.is_some() { 1 } else { 64 };
        (is_below_caps && load * capacity < weight * free * free).then_some(load)
    }

    fn get_least_waiting_load(&self) -> Option<usize> {
        let waiting = self.claims.iter().filter(|claim| claim.waiter.is_some());
        waiting
            .filter_map(|claim| self.get_admitted_load(&claim.flow))
            .min()
    }

    fn is_overdrawn_by(&self, claim: &Claim) -> bool {
        let total = self.sum_usage(|_| true).units;
        self.rules.resource == Resource::Memory
            && (total - claim.held.units + 1..=total).contains(&self.rules.capacity)
    }

    fn acquire(&mut self, index: usize, usage: Usage) {
        let claim = &self.claims[index];
        let is_expected =
            self.get_admitted_load(&claim.flow).is_some() || self.is_overdrawn_by(claim);
        let claim = &mut self.claims[index];
        let waiter_id = self.scheduler.acquire(&claim.flow, usage).unwrap();
        assert_eq!(waiter_id.is_none(), is_expected, "{:?}", claim.flow);
        let Some(id) = waiter_id else {
            return claim.held = claim.held + usage;
        };
        claim.waiter = Some((id, usage));
        let waker = Waker::from(Arc::new(GrantWaker(id, self.grants.0.clone())));
        *self.scheduler.get_waker_mut(&claim.flow, id).unwrap() = Some(waker);
    }

    fn release(&mut self, index: usize) {
        let claim = self.claims.remove(index);
        self.scheduler
            .release(&claim.flow, claim.held, claim.waiter);
        while let Ok(id) = self.grants.1.try_recv() {
            let is_granted = |claim: &Claim| claim.waiter.is_some_and(|waiter| waiter.0 == id);
            let index = self.claims.iter().position(is_granted).unwrap();
            let load = self.get_admitted_load(&self.claims[index].flow);
            assert!(load.is_some(), "a waiter was granted over a limit");
            // A key at its cap is served in the order of its own flows' usage.
            if self.rules.caps.per_key.is_none() {
                assert_eq!(load, self.get_least_waiting_load(), "not the least load");
            }
            let claim = &mut self.claims[index];
            claim.held = claim.held + claim.waiter.take().unwrap().1;
            self.grant_count += 1;
        }
    }

    fn assert_invariants(&self) {
        let (total, scheduler) = (self.sum_usage(|_| true), &self.scheduler);
        let waiting = || self.claims.iter().filter(|claim| claim.waiter.is_some());
        assert_eq!(
            (scheduler.total, scheduler.waiter_count),
            (total, waiting().count())
        );
        for (name, tenant) in &scheduler.tenants {
            assert_eq!(tenant.usage, self.sum_usage(|it| it.tenant == *name));
        }
        assert_eq!(
            self.get_least_waiting_load(),
            None,
            "an admitted waiter was left"
        );

        let LimitRules {
            resource,
            capacity,
            caps,
        } = self.rules;
        let has_caps = caps.total.or(caps.per_key).is_some();
        for claim in waiting().filter(|_| !has_caps) {
            let holds_nothing = self.sum_usage(|it| it.tenant == claim.flow.tenant).units == 0;
            assert!(!holds_nothing || (total.units >= capacity && resource != Resource::Jobs));
        }
        // Something is always running, so no set of waiters can deadlock.
        assert!(self.claims.is_empty() || waiting().count() < self.claims.len());
        let largest_claim = self.claims.iter().map(|claim| claim.held.units).max();
        match resource {
            Resource::Sockets => assert!(total.units <= capacity),
            Resource::Memory => assert!(total.units <= capacity + largest_claim.unwrap_or(0)),
            Resource::Jobs => {}
        }
    }
}

/// Returns how many waiters were granted.
fn run_simulation(seed: u64, resource: Resource) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut rules = LimitRules::new(resource, random.usize(1..60));
    if resource == Resource::Sockets && random.bool() {
        let mut choose_cap = || random.bool().then(|| random.usize(1..12));
        let (total, per_tenant, per_key) = (choose_cap().or(Some(99)), choose_cap(), choose_cap());
        rules.caps = RequestCaps {
            total,
            per_tenant,
            per_key,
            queued: None,
        };
    }
    let mut model = Model {
        rules,
        scheduler: Scheduler::new(rules),
        claims: Vec::new(),
        grants: mpsc::channel(),
        grant_count: 0,
    };
    let (tenant_count, key_count) = (random.u64(1..20), random.u64(1..5));

    for step in 0..400 {
        while let Some(index) = model.claims.iter().position(|it| it.expires_at <= step) {
            model.release(index);
            model.assert_invariants();
        }
        let growing = (resource == Resource::Memory).then(|| random.usize(..=model.claims.len()));
        let index =
            growing.filter(|&it| model.claims.get(it).is_some_and(|it| it.waiter.is_none()));
        if index.is_none() && step < 300 {
            let tenant = random.u64(..=tenant_count).checked_sub(1);
            let key = growing.map_or(random.u64(..key_count), |_| step);
            model.claims.push(Claim {
                flow: FlowId {
                    tenant: tenant.map(|it| it.to_string().into()),
                    key,
                },
                held: Usage::default(),
                waiter: None,
                expires_at: step + random.u64(1..80),
            });
        } else if index.is_none() {
            continue;
        }
        let usage = match resource {
            Resource::Sockets => REQUEST,
            Resource::Memory | Resource::Jobs => Usage::from_units(random.usize(1..=MAX_CHUNK)),
        };
        model.acquire(index.unwrap_or(model.claims.len() - 1), usage);
        model.assert_invariants();
    }
    assert!(model.scheduler.is_empty());
    model.grant_count
}

#[test]
fn rules_hold_after_every_step() {
    for resource in [Resource::Sockets, Resource::Memory, Resource::Jobs] {
        let grant_count: usize = (0..40).map(|seed| run_simulation(seed, resource)).sum();
        assert!(
            grant_count > 1000,
            "{resource:?}: {grant_count} waiters were granted"
        );
    }
}

/// These are the figures in the threat model's table.
#[test]
fn healthy_tenant_gets_documented_share_beside_misbehaving_ones() {
    for (resource, capacity, expected) in [
        (Resource::Sockets, 768, [206, 125, 17, 0]),
        (Resource::Sockets, 49_152, [13_171, 7978, 1071, 10]),
        (Resource::Jobs, 75, [29, 14, 1, 1]),
    ] {
        let mut scheduler = Scheduler::new(LimitRules::new(resource, capacity));
        let shares = Vec::from_iter((0..=100).map(|tenant: u8| {
            let tenant = Some(tenant.to_string().into());
            let flow = FlowId { tenant, key: 0 };
            let is_granted = |_: &_| scheduler.acquire(&flow, REQUEST).unwrap().is_none();
            (0..capacity).take_while(is_granted).count()
        }));
        assert_eq!([0, 1, 8, 100].map(|index| shares[index]), expected);
    }
}
