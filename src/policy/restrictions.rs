use std::iter;
use std::net::IpAddr;
use std::sync::Arc;

use super::scope::Scope;
use super::{Policy, Refusal, Verdict};
use crate::url::Origin;

/// What a client's handle adds to the client's policy.
///
/// The first tenant selects that tenant's rules, which may allow more than the top level does. Each
/// later tenant or policy is one more check to pass, and no check is ever removed.
#[derive(Clone, Default)]
pub(crate) struct Restrictions {
    tenants: Vec<Arc<str>>,
    restricted_by: Vec<Arc<Policy>>,
    narrowed_by: Vec<Arc<Policy>>,
}

impl Restrictions {
    pub(crate) fn add_tenant(&mut self, name: Arc<str>) {
        if !self.tenants.contains(&name) {
            self.tenants.push(name);
        }
    }

    pub(crate) fn restrict(&mut self, policy: Policy) {
        self.restricted_by.push(Arc::new(policy));
    }

    pub(crate) fn narrow(&mut self, policy: Policy) {
        self.narrowed_by.push(Arc::new(policy));
    }

    pub(crate) fn judge_origin(&self, policy: &Policy, origin: &Origin) -> Result<(), Refusal> {
        (self.scopes(policy, &[])).try_for_each(|scope| scope.judge_origin(origin))
    }

    pub(crate) fn has_host_allowlist(&self, policy: &Policy) -> bool {
        (self.scopes(policy, &[])).any(|scope| scope.has_host_allowlist())
    }

    /// Judges one address of `origin`'s host. `own_addresses` is this machine's addresses, sorted.
    pub(crate) fn judge(
        &self,
        policy: &Policy,
        own_addresses: &[IpAddr],
        origin: &Origin,
        address: IpAddr,
    ) -> Judgement {
        let (mut verdict, mut blocks_host) = (None::<Verdict>, None);
        self.scopes(policy, own_addresses).for_each(|scope| {
            let next = scope.judge(Some(origin), address);
            if verdict.is_none_or(|earlier| earlier.is_allowed()) {
                verdict = Some(next);
            }
            if !scope.skips_refused_addresses() {
                blocks_host = blocks_host.or(next.refusal);
            }
        });
        Judgement {
            verdict: verdict.expect("the client's policy is always among the scopes"),
            blocks_host,
        }
    }

    /// One scope for each pair of a policy and a tenant. A destination must pass them all.
    fn scopes<'a>(
        &'a self,
        policy: &'a Policy,
        own_addresses: &'a [IpAddr],
    ) -> impl Iterator<Item = Scope<'a>> {
        let tenants = self.tenants.iter().map(|tenant| Some(&**tenant));
        let no_tenant = self.tenants.is_empty().then_some(None);
        tenants.chain(no_tenant).flat_map(move |tenant| {
            let base = Scope {
                narrowed_by: &self.narrowed_by,
                own_addresses,
                ..Scope::new(policy, tenant)
            };
            // NAT64 prefixes describe the network, so the client's apply to every policy.
            iter::once(base).chain(self.restricted_by.iter().map(move |added| Scope {
                nat64: &policy.nat64,
                own_addresses,
                ..Scope::new(added, tenant)
            }))
        })
    }
}

/// What all of a handle's policies together say about one address.
pub(crate) struct Judgement {
    /// The first verdict that blocks the address, if any does.
    pub(crate) verdict: Verdict,
    /// Set if a policy without `skip_refused_addresses` blocks the address, and so the whole host.
    pub(crate) blocks_host: Option<Refusal>,
}
