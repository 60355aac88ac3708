//! The order of precedence among rules. Every verdict is made here.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, LazyLock};

use ipnet::{IpNet, Ipv6Net};

use super::networks::NetworkSet;
use super::table::find_range;
use super::{AddressRange, Class, Policy, Refusal, Verdict, embedded, table};
use crate::url::Origin;

impl Policy {
    /// Judges a scheme, port and host name for a caller with no tenant. The host's addresses are
    /// judged separately.
    pub fn judge_origin(&self, origin: &Origin) -> Result<(), Refusal> {
        self.judge_origin_for(None, origin)
    }

    /// Judges a scheme, port and host name, with the rules of `tenant` if it has any.
    pub fn judge_origin_for(&self, tenant: Option<&str>, origin: &Origin) -> Result<(), Refusal> {
        Scope::new(self, tenant).judge_origin(origin)
    }

    /// Judges an address, ignoring tenants' rules and every rule that depends on the host or the
    /// port, such as [`Self::allow_for_hosts`] and [`Self::deny_if`].
    ///
    /// A [`Client`](crate::Client) also blocks this machine's own addresses by default.
    pub fn judge(&self, address: IpAddr) -> Verdict {
        Scope::new(self, None).judge(None, address)
    }

    /// Judges an address of `origin`'s host, with the rules of `tenant` if it has any.
    ///
    /// The origin itself must also pass [`Self::judge_origin_for`].
    pub fn judge_for(&self, tenant: Option<&str>, origin: &Origin, address: IpAddr) -> Verdict {
        Scope::new(self, tenant).judge(Some(origin), address)
    }
}

/// Finds the range in the built-in address table that an address belongs to.
///
/// An IPv4-mapped or NAT64 address gets the range of the IPv4 address inside it. No allow or deny
/// rule is applied: use [`Policy::judge`](crate::Policy::judge) for that.
///
/// ```
/// use egress_guard::{Class, classify};
///
/// let range = classify("::ffff:10.1.2.3".parse()?);
/// assert_eq!(range.class(), Class::Private);
/// assert_eq!(range.network().to_string(), "10.0.0.0/8");
/// assert_eq!(range.source(), "RFC 1918");
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
pub fn classify(address: IpAddr) -> &'static AddressRange {
    static NO_RULES: LazyLock<Policy> = LazyLock::new(Policy::default);
    NO_RULES.judge(address).range
}

/// A policy as it applies to one tenant, or to a caller that has none.
pub(super) struct Scope<'a> {
    pub(super) policy: &'a Policy,
    pub(super) tenant: Option<&'a str>,
    /// The policy's rules for `tenant`, if it has any.
    pub(super) tenant_rules: Option<&'a Policy>,
    /// Policies from `Client::narrow`. Only their deny rules and host and port allowlists count.
    pub(super) narrowed_by: &'a [Arc<Policy>],
    /// NAT64 prefixes that apply in addition to the policy's own.
    pub(super) nat64: &'a [Ipv6Net],
    /// This machine's addresses, sorted.
    pub(super) own_addresses: &'a [IpAddr],
}

impl<'a> Scope<'a> {
    pub(super) fn new(policy: &'a Policy, tenant: Option<&'a str>) -> Self {
        Self {
            policy,
            tenant,
            tenant_rules: policy.find_tenant_rules(tenant),
            narrowed_by: &[],
            nat64: &[],
            own_addresses: &[],
        }
    }

    pub(super) fn judge_origin(&self, origin: &Origin) -> Result<(), Refusal> {
        let port = origin.port();
        // Only the top level's port allowlist replaces the bad ports. Others can only block more.
        let is_bad_port =
            self.policy.allowed_ports.is_none() && table::BAD_PORTS.binary_search(&port).is_ok();

        if !origin.is_https() && !self.any_allows(|rules| allows_http(rules, origin)) {
            Err(Refusal::PlainHttp)
        } else if is_bad_port || self.any_blocks(|rules| blocks_port(rules, port)) {
            Err(Refusal::Port(port))
        } else if self.any_blocks(|rules| rules.denied_hosts.any(origin, |()| true)) {
            Err(Refusal::DeniedHost)
        } else if table::METADATA_NAMES.contains(&origin.host()) {
            Err(Refusal::MetadataHost)
        } else if self.any_blocks(|rules| is_unlisted_host(rules, origin)) {
            Err(Refusal::UnlistedHost)
        } else if self.any_blocks(|rules| matches_predicate(rules, origin, None)) {
            Err(Refusal::Predicate)
        } else {
            Ok(())
        }
    }

    /// Judges an address and any IPv4 address inside it. `allow_for_hosts` needs the `origin`.
    pub(super) fn judge(&self, origin: Option<&Origin>, address: IpAddr) -> Verdict {
        let (translated, tunneled) = match address {
            IpAddr::V4(_) => (None, None),
            IpAddr::V6(v6) => (
                embedded::extract_translated(v6, self.policy.nat64.iter().chain(self.nat64)),
                embedded::extract_tunneled(v6),
            ),
        };
        let destination = translated.map_or(address, IpAddr::V4);
        let mut range = find_range(destination);
        let mut refusal = self.find_refusal(origin, destination, Some(range));
        if translated.is_some() {
            // The IPv6 form's class is ignored, but it can still be denied, metadata or local.
            let metadata = Some(find_range(address)).filter(|row| row.class() == Class::Metadata);
            refusal = select_stricter(refusal, self.find_refusal(origin, address, metadata));
        } else if let Some(tunneled) = tunneled.map(IpAddr::V4) {
            let inner_refusal = self.find_refusal(origin, tunneled, Some(find_range(tunneled)));
            refusal = select_stricter(refusal, inner_refusal);
        }
        if let Some(Refusal::Range(refused)) = refusal {
            range = refused;
        }
        Verdict {
            address,
            range,
            refusal,
        }
    }

    pub(super) fn has_host_allowlist(&self) -> bool {
        self.any_blocks(|rules| rules.allowed_hosts.is_some())
    }

    pub(super) fn skips_refused_addresses(&self) -> bool {
        self.any_allows(|rules| rules.skips_refused)
    }

    /// Checks one address in this order: deny rules, metadata, predicates, allow rules, its class.
    fn find_refusal(
        &self,
        origin: Option<&Origin>,
        address: IpAddr,
        range: Option<&'static AddressRange>,
    ) -> Option<Refusal> {
        let port = origin.map(Origin::port);
        if let Some(network) = self.find_block(|rules| find_denied_network(rules, address, port)) {
            return Some(Refusal::DeniedNetwork(network));
        }
        let is_denied = |it| self.any_blocks(|rules| matches_predicate(rules, it, Some(address)));
        let default_refusal = match range.map(|range| (range, range.class())) {
            Some((range, Class::Metadata)) => return Some(Refusal::Range(range)),
            _ if origin.is_some_and(is_denied) => return Some(Refusal::Predicate),
            Some((range, class)) if class != Class::Public => Refusal::Range(range),
            _ if self.own_addresses.binary_search(&address).is_ok() => Refusal::OwnAddress,
            _ => return None,
        };
        let is_allowed = self.any_allows(|rules| allows_address(rules, origin, address));
        (!is_allowed).then_some(default_refusal)
    }

    /// Tests the rules that can allow a destination: the top level's and the tenant's.
    fn any_allows(&self, allows: impl Fn(&Policy) -> bool) -> bool {
        allows(self.policy) || self.tenant_rules.is_some_and(allows)
    }

    fn any_blocks(&self, blocks: impl Fn(&Policy) -> bool) -> bool {
        let block = self.find_block(|rules| blocks(rules).then_some(()));
        block.is_some()
    }

    /// Searches the rules that can block a destination: the top level's and the tenant's, in the
    /// policy and then in each of `narrowed_by`.
    fn find_block<T>(&self, find: impl Fn(&Policy) -> Option<T>) -> Option<T> {
        let mut found = find(self.policy).or_else(|| find(self.tenant_rules?));
        for added in self.narrowed_by {
            found = found.or_else(|| find(added));
            found = found.or_else(|| find(added.find_tenant_rules(self.tenant)?));
        }
        found
    }
}

fn allows_http(rules: &Policy, origin: &Origin) -> bool {
    rules.allows_http || rules.http_hosts.any(origin, |()| true)
}

fn matches_predicate(rules: &Policy, origin: &Origin, address: Option<IpAddr>) -> bool {
    rules
        .predicates
        .iter()
        .any(|predicate| (predicate.0.0)(origin, address))
}

fn blocks_port(rules: &Policy, port: u16) -> bool {
    let allowlist = rules.allowed_ports.as_ref();
    rules.denied_ports.contains(&port) || allowlist.is_some_and(|ports| !ports.contains(&port))
}

fn is_unlisted_host(rules: &Policy, origin: &Origin) -> bool {
    let allowlist = rules.allowed_hosts.as_ref();
    allowlist.is_some_and(|hosts| !hosts.any(origin, |()| true))
}

/// The deny rule that covers `address`. A connection to 0.0.0.0 or `::` goes to loopback, so a rule
/// that covers loopback covers those too.
fn find_denied_network(rules: &Policy, address: IpAddr, port: Option<u16>) -> Option<IpNet> {
    rules.denied.find(address, port).or_else(|| match address {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => rules.denied.find(Ipv4Addr::LOCALHOST.into(), port),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => rules.denied.find(Ipv6Addr::LOCALHOST.into(), port),
        _ => None,
    })
}

fn allows_address(rules: &Policy, origin: Option<&Origin>, address: IpAddr) -> bool {
    let covers = |networks: &NetworkSet| networks.find(address, origin.map(Origin::port)).is_some();
    covers(&rules.allowed)
        || origin.is_some_and(|origin| rules.allowed_for_hosts.any(origin, covers))
}

/// Of an address's two refusals, prefers the one that no allow rule can override.
fn select_stricter(first: Option<Refusal>, second: Option<Refusal>) -> Option<Refusal> {
    match second {
        Some(Refusal::DeniedNetwork(_) | Refusal::Predicate) => second,
        Some(Refusal::Range(range)) if range.class() == Class::Metadata => second,
        _ => first.or(second),
    }
}
