//! The admission rule of each resource, as pure functions.

use std::ops::{Add, Sub};

/// Traffic with no tenant is admitted as if it held this many times less, so it can use about 85%.
const NO_TENANT_WEIGHT: u128 = 64;

/// What is held of a resource. Within a tenant, it is also counted for each key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// Requests in flight, to which the [`RequestCaps`] apply.
    pub(crate) requests: usize,
    /// Sockets, queries, bytes or CPU shares.
    pub(crate) units: usize,
}

/// A request in flight, and its socket.
pub(crate) const REQUEST: Usage = Usage {
    requests: 1,
    units: 1,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    /// The key is the origin. A request's own origin counts twice in its load, so that one
    /// unresponsive origin cannot take its tenant's whole share.
    Sockets,
    /// The key is the response. Each tenant's oldest has no load, so that it can finish.
    Memory,
    /// DNS queries and CPU time. A key that holds nothing never waits, even beyond the capacity.
    Jobs,
}

/// The caps that the operator has set on requests in flight.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RequestCaps {
    pub(crate) total: Option<usize>,
    pub(crate) per_tenant: Option<usize>,
    pub(crate) per_key: Option<usize>,
    pub(crate) queued: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LimitRules {
    pub(crate) resource: Resource,
    pub(crate) capacity: usize,
    pub(crate) caps: RequestCaps,
}

impl LimitRules {
    pub(crate) fn new(resource: Resource, capacity: usize) -> Self {
        Self {
            resource,
            capacity,
            caps: RequestCaps::default(),
        }
    }

    /// Returns the load by which a tenant's next acquisition for one key is ranked.
    pub(super) fn get_load(&self, tenant: Usage, key: Usage, is_oldest_key: bool) -> usize {
        match self.resource {
            Resource::Sockets => tenant.units + key.units,
            Resource::Memory if is_oldest_key => 0,
            Resource::Jobs if key.units == 0 => 0,
            Resource::Memory | Resource::Jobs => tenant.units,
        }
    }

    /// The formula. If it holds for some load, it also holds for every smaller one.
    pub(super) fn is_within_share(&self, load: usize, has_tenant: bool, total: Usage) -> bool {
        let free = self.capacity.saturating_sub(total.units) as u128;
        let weight = if has_tenant { 1 } else { NO_TENANT_WEIGHT };
        (load as u128 * self.capacity as u128) < (free * free).saturating_mul(weight)
    }

    pub(super) fn is_admitted(&self, load: usize, has_tenant: bool, total: Usage) -> bool {
        is_below(total.requests, self.caps.total)
            && (self.is_within_share(load, has_tenant, total)
                || (load == 0 && self.resource == Resource::Jobs))
    }

    /// Whether this key took memory past its capacity. It is not made to wait, because every
    /// response could then be waiting for another to finish.
    pub(super) fn is_overdrawn_by(&self, key: Usage, total: Usage) -> bool {
        self.resource == Resource::Memory
            && total.units >= self.capacity
            && total.units - key.units < self.capacity
    }

    /// By default, one tenant may have a quarter of the total cap.
    pub(super) fn is_below_tenant_cap(&self, has_tenant: bool, tenant: Usage) -> bool {
        let cap = (self.caps.per_tenant).or(self.caps.total.map(|total| total.div_ceil(4)));
        !has_tenant || is_below(tenant.requests, cap)
    }

    /// One tenant must leave a quarter of a key's cap to the others.
    pub(super) fn is_below_tenant_key_cap(&self, has_tenant: bool, key: Usage) -> bool {
        !has_tenant || is_below(key.requests, self.caps.per_key.map(|cap| cap - cap / 4))
    }
}

pub(super) fn is_below(count: usize, cap: Option<usize>) -> bool {
    cap.is_none_or(|cap| count < cap)
}

impl Usage {
    pub(crate) const fn from_units(units: usize) -> Self {
        Self { requests: 0, units }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            units: self.units + other.units,
        }
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            requests: self.requests - other.requests,
            units: self.units - other.units,
        }
    }
}
