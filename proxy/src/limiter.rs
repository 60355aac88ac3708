//! The concurrency limits, overall and per tenant. A request over a limit fails and is not queued.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::config::Limits;
use crate::error_response::ErrorResponse;
use crate::sync::lock;

#[derive(Clone, Copy)]
pub(crate) enum TrafficKind {
    Tunnel,
    Request,
}

impl TrafficKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tunnel => "tunnel",
            Self::Request => "request",
        }
    }
}

#[derive(Default)]
pub(crate) struct ConcurrencyLimiter(Arc<Mutex<InUse>>);

/// The permits in use, indexed by [`TrafficKind`]. A tenant with none has no entry in the map.
#[derive(Default)]
struct InUse {
    overall: [usize; 2],
    by_tenant: HashMap<Arc<str>, [usize; 2]>,
}

impl ConcurrencyLimiter {
    pub(crate) fn acquire_permit(
        &self,
        limits: &Limits,
        tenant: Option<&Arc<str>>,
        kind: TrafficKind,
    ) -> Result<Permit, ErrorResponse> {
        let in_use = &mut *lock(&self.0);
        let capacity = limits.max_connections;
        let free = capacity - in_use.overall.iter().sum::<usize>();
        if free == 0 {
            let message = "the proxy has reached its limit on open connections";
            return Err(ErrorResponse::overloaded(message));
        }
        // Without tokens there are no tenants, so no permit is reserved for one.
        if let Some(tenant) = tenant {
            let mut usage = in_use.by_tenant.get(tenant).copied().unwrap_or_default();
            let limit = match kind {
                TrafficKind::Tunnel => limits.max_tunnels_per_tenant,
                TrafficKind::Request => limits.max_requests_per_tenant,
            };
            let is_within_share =
                ((usage[0] + usage[1]) as u128 * capacity as u128) < (free as u128).pow(2);
            if !limit.map_or(is_within_share, |limit| usage[kind as usize] < limit) {
                let message = format!("the tenant has too many {}s open", kind.name());
                return Err(ErrorResponse::overloaded(&message));
            }
            usage[kind as usize] += 1;
            in_use.by_tenant.insert(tenant.clone(), usage);
        }
        in_use.overall[kind as usize] += 1;
        Ok(Permit {
            in_use: self.0.clone(),
            tenant: tenant.cloned(),
            kind,
        })
    }

    pub(crate) fn count_open(&self, kind: TrafficKind) -> usize {
        lock(&self.0).overall[kind as usize]
    }
}

/// The permit that one tunnel or request holds. It is released on drop.
pub(crate) struct Permit {
    in_use: Arc<Mutex<InUse>>,
    tenant: Option<Arc<str>>,
    kind: TrafficKind,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let in_use = &mut *lock(&self.in_use);
        in_use.overall[self.kind as usize] -= 1;
        if let Some(tenant) = &self.tenant
            && let Some(own) = in_use.by_tenant.get_mut(tenant)
        {
            own[self.kind as usize] -= 1;
            if *own == [0, 0] {
                in_use.by_tenant.remove(tenant);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenant_without_permits_is_admitted_while_any_is_free() {
        let limiter = ConcurrencyLimiter::default();
        let limits = Limits {
            max_connections: 50,
            ..Limits::default()
        };
        let permits = (0..60).filter_map(|index: u8| {
            let tenant = index.to_string().into();
            limiter
                .acquire_permit(&limits, Some(&tenant), TrafficKind::Request)
                .ok()
        });
        assert_eq!(Vec::from_iter(permits).len(), 50);
    }

    #[test]
    fn dropping_one_permit_keeps_other_permits_counted() {
        let limiter = ConcurrencyLimiter::default();
        let limits = Limits {
            max_connections: 100,
            max_tunnels_per_tenant: Some(2),
            ..Limits::default()
        };
        let take = || {
            limiter
                .acquire_permit(&limits, Some(&"acme".into()), TrafficKind::Tunnel)
                .ok()
        };
        let (first, second) = (take(), take());
        drop(first);
        let more = [take(), take()];
        assert_eq!(more.each_ref().map(Option::is_some), [true, false]);
        assert_eq!(
            [TrafficKind::Tunnel, TrafficKind::Request].map(|kind| limiter.count_open(kind)),
            [2, 0]
        );
        drop((second, more));
        assert!(lock(&limiter.0).by_tenant.is_empty());
    }
}
