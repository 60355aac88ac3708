//! The policy check. Dialing or reusing a connection takes a [`Route`], and only the [`Guard`] can
//! make one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

pub(crate) use self::error::RouteError;
pub(crate) use self::interfaces::Interfaces;
use crate::dns::{CachingResolver, PendingFamily};
use crate::policy::{HostList, LivePolicy, Policy, Refusal, Restrictions};
use crate::report::{Cause, Phase, Recorder};
use crate::runtime::Deadline;
use crate::url::Origin;

mod error;
mod interfaces;

/// Proof that an origin and these addresses for it have just passed the whole policy.
///
/// It cannot be copied, and getting a connection consumes it, so each hop needs a new check.
pub(crate) struct Route {
    origin: Origin,
    /// `None` if the operator trusts the upstream proxy to resolve the name and check it.
    addresses: Option<Vec<SocketAddr>>,
    /// Set if DNS has given only IPv4 or only IPv6 so far. Its addresses are not checked yet.
    pending_family: Option<PendingFamily>,
}

impl Route {
    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    pub(crate) fn addresses(&self) -> Option<&[SocketAddr]> {
        self.addresses.as_deref()
    }

    pub(crate) fn take_pending_family(&mut self) -> Option<PendingFamily> {
        self.pending_family.take()
    }

    /// Whether this route permits a connection that leads to `peer`. The caller compares origins.
    pub(crate) fn contains_peer(&self, peer: Peer) -> bool {
        match (&self.addresses, peer) {
            (Some(addresses), Peer::Checked(address)) => addresses.contains(&address),
            (None, Peer::ChosenBy(_)) => true,
            (Some(_), Peer::ChosenBy(_)) | (None, Peer::Checked(_)) => false,
        }
    }
}

/// Where a connection leads.
#[derive(Clone, Copy)]
pub(crate) enum Peer {
    /// An address from a route, reached directly or through the upstream proxy.
    Checked(SocketAddr),
    /// An unknown address, which the upstream proxy at this address chose for the origin's name.
    ChosenBy(SocketAddr),
}

impl Peer {
    pub(crate) fn as_checked(self) -> Option<SocketAddr> {
        match self {
            Self::Checked(address) => Some(address),
            Self::ChosenBy(_) => None,
        }
    }
}

/// Who resolves a name and checks its addresses.
#[derive(Clone)]
pub(crate) enum AddressChecker {
    Client,
    Proxy { except: Arc<HostList> },
}

/// Checks destinations against a client's policy and the restrictions that its handle has added.
#[derive(Clone)]
pub(crate) struct Guard {
    policy: LivePolicy,
    restrictions: Restrictions,
    resolver: Arc<CachingResolver>,
    interfaces: Arc<Interfaces>,
    checker: AddressChecker,
}

impl Guard {
    pub(crate) fn new(
        policy: LivePolicy,
        resolver: Arc<CachingResolver>,
        interfaces: Interfaces,
        checker: AddressChecker,
    ) -> Self {
        Self {
            policy,
            restrictions: Restrictions::default(),
            resolver,
            interfaces: Arc::new(interfaces),
            checker,
        }
    }

    pub(crate) fn add_tenant(&mut self, name: Arc<str>) {
        self.restrictions.add_tenant(name);
    }

    pub(crate) fn restrict(&mut self, policy: Policy) {
        self.restrictions.restrict(policy);
    }

    pub(crate) fn narrow(&mut self, rules: Policy) {
        self.restrictions.narrow(rules);
    }

    /// Resolves `origin`, evaluates the policy, and records the verdicts.
    pub(crate) async fn check_origin(
        &self,
        origin: &Origin,
        tenant: Option<&Arc<str>>,
        deadline: &mut Deadline,
        recorder: &mut Recorder,
    ) -> Result<Route, Cause> {
        recorder.enter_phase(Phase::Resolve);
        if let AddressChecker::Proxy { except } = &self.checker
            && origin.address().is_none()
            && !except.contains(origin)
        {
            return Ok(self.delegate_to_proxy(origin, recorder)?);
        }
        let resolution = match self.resolver.get_cached(origin, tenant) {
            Some(resolution) => resolution,
            None => {
                // A name that is blocked whatever its addresses are is not looked up.
                self.check_origin_rules(&self.policy.current(), origin)?;
                // Boxed, so that a request that needs no lookup does not carry this future.
                Box::pin(self.resolver.look_up(origin, tenant, deadline, recorder)).await?
            }
        };
        match (
            self.check_addresses(origin, &resolution.addresses, recorder),
            resolution.pending_family,
        ) {
            (Err(skipped @ RouteError::AllSkipped(_)), Some(pending_family)) => {
                let all_addresses = deadline.run(pending_family).await?.ok_or(skipped)?;
                Ok(self.check_addresses(origin, &all_addresses, recorder)?)
            }
            (route, pending_family) => Ok(Route {
                pending_family,
                ..route?
            }),
        }
    }

    /// Applies the current policy to `origin` and its addresses.
    pub(crate) fn check_addresses(
        &self,
        origin: &Origin,
        resolved_addresses: &[IpAddr],
        recorder: &mut Recorder,
    ) -> Result<Route, RouteError> {
        let policy = &self.policy.current();
        self.check_origin_rules(policy, origin)?;

        let own_addresses = self.interfaces.addresses();
        let mut verdicts = Vec::with_capacity(resolved_addresses.len());
        let mut addresses = Vec::with_capacity(resolved_addresses.len());
        let mut blocks_host = None;
        for &address in resolved_addresses {
            let judged = self
                .restrictions
                .judge(policy, &own_addresses, origin, address);
            if judged.verdict.is_allowed() {
                addresses.push(SocketAddr::new(address.to_canonical(), origin.port()));
            }
            blocks_host = blocks_host.or(judged.blocks_host);
            verdicts.push(judged.verdict);
        }

        let first_refusal = verdicts.iter().find_map(|verdict| verdict.refusal);
        recorder.last_hop_mut().addresses = verdicts;
        match blocks_host {
            Some(refusal) => Err(RouteError::Blocked(refusal)),
            None if addresses.is_empty() => {
                Err(first_refusal.map_or(RouteError::NoSuchName, RouteError::AllSkipped))
            }
            None => Ok(Route {
                origin: origin.clone(),
                addresses: Some(addresses),
                pending_family: None,
            }),
        }
    }

    /// Checks an open connection against the current policy. It returns no route.
    pub(crate) fn recheck(&self, origin: &Origin, peer: Option<IpAddr>) -> Result<(), Refusal> {
        let (policy, own_addresses) = (&self.policy.current(), self.interfaces.addresses());
        self.restrictions.judge_origin(policy, origin)?;
        let judged = peer.map(|peer| {
            self.restrictions
                .judge(policy, &own_addresses, origin, peer)
        });
        judged.and_then(|it| it.verdict.refusal).map_or(Ok(()), Err)
    }

    pub(crate) fn has_host_allowlist(&self) -> bool {
        self.restrictions.has_host_allowlist(&self.policy.current())
    }

    /// Checks a name that the upstream proxy will resolve, and whose addresses it will check.
    fn delegate_to_proxy(
        &self,
        origin: &Origin,
        recorder: &mut Recorder,
    ) -> Result<Route, RouteError> {
        if is_loopback_name(origin.host()) {
            let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
            return self.check_addresses(origin, &loopback, recorder);
        }
        self.check_origin_rules(&self.policy.current(), origin)?;
        recorder.last_hop_mut().proxy_chooses_address = true;
        Ok(Route {
            origin: origin.clone(),
            addresses: None,
            pending_family: None,
        })
    }

    fn check_origin_rules(&self, policy: &Policy, origin: &Origin) -> Result<(), RouteError> {
        (self.restrictions.judge_origin(policy, origin)).map_err(RouteError::Blocked)
    }
}

fn is_loopback_name(name: &str) -> bool {
    name.ends_with(".localhost") || LOOPBACK_NAMES.contains(&name)
}

/// `localhost`, and its aliases in the hosts files that Linux distributions ship.
const LOOPBACK_NAMES: &[&str] = &[
    "localhost",
    "localhost.localdomain",
    "localhost4",
    "localhost4.localdomain4",
    "localhost6",
    "localhost6.localdomain6",
    "ip6-localhost",
    "ip6-loopback",
    "ipv6-localhost",
    "ipv6-loopback",
];

#[cfg(test)]
mod tests;
