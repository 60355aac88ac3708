//! Which destinations may be called. Nothing here does I/O.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

pub(crate) use self::host_list::HostList;
use self::hosts::{HostMap, HostRule};
pub use self::live::LivePolicy;
use self::networks::NetworkSet;
pub use self::networks::parse_network;
pub(crate) use self::restrictions::Restrictions;
pub use self::scope::classify;
pub use self::table::{AddressRange, Class};
pub use self::verdict::{Refusal, Verdict};
use crate::runtime::ConfigError;
use crate::url::Origin;

mod describe;
mod embedded;
#[cfg(feature = "serde")]
mod file;
mod host_list;
mod hosts;
mod live;
mod networks;
mod restrictions;
mod scope;
#[cfg(feature = "serde")]
mod serialize;
mod table;
mod verdict;
mod wildcards;

/// Which schemes, ports, hosts and addresses may be called.
///
/// The default allows https to public addresses, on any port except the Fetch standard's "bad
/// ports", such as 22 and 25. The first of these that matches an address decides it: deny rules,
/// cloud metadata (always blocked), allow rules, and the address's [`Class`]. With the `serde`
/// feature a policy can be loaded and saved; see [the policy page](crate::manual::policy).
///
/// ```
/// use egress_guard::Policy;
///
/// let policy = Policy::default()
///     .allow("10.20.0.0/16".parse()?)
///     .deny("10.20.9.0/24".parse()?)
///     .deny_hosts(["*.corp.example"])?;
/// assert!(policy.judge("10.20.1.1".parse()?).is_allowed());
/// assert!(!policy.judge("10.20.9.1".parse()?).is_allowed());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Policy {
    allows_http: bool,
    http_hosts: HostMap<()>,
    allowed_ports: Option<BTreeSet<u16>>,
    denied_ports: BTreeSet<u16>,
    allowed_hosts: Option<HostMap<()>>,
    denied_hosts: HostMap<()>,
    allowed: NetworkSet,
    allowed_for_hosts: HostMap<NetworkSet>,
    denied: NetworkSet,
    predicates: Vec<Predicate>,
    nat64: Vec<Ipv6Net>,
    skips_refused: bool,
    tenants: HashMap<String, Policy>,
    default_tenant: Option<Box<Policy>>,
}

type PredicateFn = dyn Fn(&Origin, Option<IpAddr>) -> bool + Send + Sync;

/// An argument of [`Policy::deny_if`]. The wrapper keeps `Policy` usable in `catch_unwind`.
#[derive(Clone)]
struct Predicate(Arc<AssertUnwindSafe<Box<PredicateFn>>>);

impl fmt::Debug for Predicate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Predicate")
    }
}

impl Policy {
    /// Allows `http://` as well as `https://`.
    pub fn allow_http(mut self) -> Self {
        self.allows_http = true;
        self
    }

    /// Allows `http://` for these hosts only, which are written as for [`Self::allow_hosts`].
    ///
    /// This opens no network, so an internal host also needs [`Self::allow_for_hosts`].
    pub fn allow_http_for_hosts(
        mut self,
        hosts: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        for host in hosts {
            self.http_hosts
                .add(HostRule::parse_allowed(host.as_ref())?, |()| ());
        }
        Ok(self)
    }

    /// Allows 127.0.0.0/8 and ::1, for local development.
    pub fn allow_loopback(self) -> Self {
        self.allow(Ipv4Net::new_assert(Ipv4Addr::LOCALHOST, 8).into())
            .allow(IpAddr::from(Ipv6Addr::LOCALHOST).into())
    }

    /// Allows a network that is not public. Denied networks and cloud metadata stay blocked.
    pub fn allow(mut self, network: IpNet) -> Self {
        self.allowed.insert(network, None);
        self
    }

    /// Like [`Self::allow`], for one port only. The port must also pass the port rules.
    pub fn allow_on_port(mut self, network: IpNet, port: u16) -> Self {
        self.allowed.insert(network, Some(port));
        self
    }

    /// Allows networks that are not public, but only for requests to one of `hosts`.
    ///
    /// Hosts are written as for [`Self::allow_hosts`]. Each hop of a redirect is judged by its own
    /// host. Denied networks and cloud metadata stay blocked. Whoever controls a listed name's DNS
    /// can reach all of `networks`, so list only names that you trust.
    pub fn allow_for_hosts(
        mut self,
        hosts: impl IntoIterator<Item: AsRef<str>>,
        networks: impl IntoIterator<Item = IpNet>,
    ) -> Result<Self, ConfigError> {
        let networks: Vec<_> = networks.into_iter().collect();
        for host in hosts {
            let rule = HostRule::parse_allowed(host.as_ref())?;
            self.allowed_for_hosts.add(rule, |allowed| {
                networks
                    .iter()
                    .for_each(|&network| allowed.insert(network, None));
            });
        }
        Ok(self)
    }

    /// Blocks a network, even if an allow rule covers it.
    ///
    /// Blocking 127.0.0.1 also blocks 0.0.0.0, and blocking `::1` blocks `::`, which lead there.
    pub fn deny(mut self, network: IpNet) -> Self {
        self.denied.insert(network, None);
        self
    }

    /// Like [`Self::deny`], for one port only.
    pub fn deny_on_port(mut self, network: IpNet, port: u16) -> Self {
        self.denied.insert(network, Some(port));
        self
    }

    /// Blocks a destination if `predicate` returns true. Returning false allows nothing.
    ///
    /// On every hop, it is called with `None` before the name is resolved, and then with each
    /// address, including an IPv4 address inside an IPv6 one. It may be called more than once with
    /// the same arguments, and must not block. See [the policy page](crate::manual::policy).
    pub fn deny_if(
        mut self,
        predicate: impl Fn(&Origin, Option<IpAddr>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.predicates
            .push(Predicate(Arc::new(AssertUnwindSafe(Box::new(predicate)))));
        self
    }

    /// Adds to the host allowlist, which blocks all other hosts. An empty list blocks every host.
    ///
    /// A rule is a name, an IP address, `*.example.com` for every name below `example.com`, or
    /// `.example.com` for that name too. Any other `*` matches within one label, and `:8443` limits
    /// a rule to that port. Case and a final dot are ignored. The allowlist opens no network: a
    /// listed host is still blocked if its address is.
    pub fn allow_hosts(
        mut self,
        rules: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let allowed = self.allowed_hosts.get_or_insert_default();
        for rule in rules {
            allowed.add(HostRule::parse_allowed(rule.as_ref())?, |()| ());
        }
        Ok(self)
    }

    /// Adds to the host denylist. Rules are written as for [`Self::allow_hosts`].
    ///
    /// Anyone can point another name at the same server, so protect servers with [`Self::deny`].
    pub fn deny_hosts(
        mut self,
        rules: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        for rule in rules {
            let rule = HostRule::parse(rule.as_ref())?;
            match rule.address {
                Some(address) => self.denied.insert(address.into(), rule.port),
                None => self.denied_hosts.add(rule, |()| ()),
            }
        }
        Ok(self)
    }

    /// Adds to the port allowlist, which blocks all other ports and replaces the "bad ports" rule.
    pub fn allow_ports(mut self, ports: impl IntoIterator<Item = u16>) -> Self {
        self.allowed_ports.get_or_insert_default().extend(ports);
        self
    }

    /// Blocks these ports, even if they are on the port allowlist.
    pub fn deny_ports(mut self, ports: impl IntoIterator<Item = u16>) -> Self {
        self.denied_ports.extend(ports);
        self
    }

    /// Declares your network's NAT64 prefix. Its addresses are judged by the IPv4 address inside.
    ///
    /// The well-known prefix 64:ff9b::/96 is always treated this way.
    pub fn nat64_prefix(mut self, prefix: IpNet) -> Result<Self, ConfigError> {
        self.nat64.push(embedded::validate_nat64_prefix(prefix)?);
        Ok(self)
    }

    /// When a name has both allowed and blocked addresses, dials the allowed ones.
    ///
    /// By default, one blocked address blocks the whole name.
    pub fn skip_refused_addresses(mut self) -> Self {
        self.skips_refused = true;
        self
    }

    /// Adds rules for the [handles](crate::Client::tenant) whose tenant is exactly `name`.
    ///
    /// The tenant may reach what either `rules` or this policy allows. It must also pass the deny
    /// rules and the host and port allowlists of both, so a tenant's port allowlist cannot open a
    /// port. This policy's deny rules and the block on cloud metadata always win.
    ///
    /// This fails if the tenant already has rules, or if `rules` has tenants or NAT64 prefixes.
    ///
    /// ```
    /// use egress_guard::{Policy, Target};
    ///
    /// let lan = Policy::default().allow("10.30.0.0/16".parse()?);
    /// let policy = Policy::default().tenant("bank", lan)?;
    ///
    /// let (url, address) = (Target::parse("https://core.bank.example")?, "10.30.0.7".parse()?);
    /// assert!(policy.judge_for(Some("bank"), url.origin(), address).is_allowed());
    /// assert!(!policy.judge_for(Some("acme"), url.origin(), address).is_allowed());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn tenant(mut self, name: impl AsRef<str>, rules: Self) -> Result<Self, ConfigError> {
        let (name, rules) = (name.as_ref(), rules.into_tenant_rules()?);
        match self.tenants.insert(name.to_owned(), rules) {
            None => Ok(self),
            Some(_) => Err(ConfigError::new(format!("tenant {name:?} is given twice"))),
        }
    }

    /// Like [`Self::tenant`], for each tenant that has no rules of its own. A caller with no tenant
    /// gets only the top-level rules.
    pub fn default_tenant(mut self, rules: Self) -> Result<Self, ConfigError> {
        let rules = Box::new(rules.into_tenant_rules()?);
        match self.default_tenant.replace(rules) {
            None => Ok(self),
            Some(_) => Err(ConfigError::new("the default tenant is given twice")),
        }
    }

    /// Checks that none of `tenants` escapes the deny rules and allowlists of the tenant tables by
    /// matching no table, as a misspelt name would. `None` stands for a caller with no tenant.
    pub fn check_tenant_coverage<'a>(
        &self,
        tenants: impl IntoIterator<Item = Option<&'a str>>,
    ) -> Result<(), ConfigError> {
        let mut tables = self.tenants.values().chain(self.default_tenant.as_deref());
        let has_no_table = |&tenant: &_| self.find_tenant_rules(tenant).is_none();
        let problem = match tenants.into_iter().filter(has_no_table).min() {
            Some(_) if !tables.any(Self::has_restrictions) => return Ok(()),
            Some(Some(name)) => format!("tenant {name:?} has no table and no [default_tenant]"),
            Some(None) => "no table applies to a client without a tenant".to_owned(),
            None => return Ok(()),
        };
        let message = format!("a tenant's table has deny rules or an allowlist, but {problem}");
        Err(ConfigError::new(message))
    }

    /// Returns every port that an allow rule names, at the top level or in the rules of `tenant`.
    /// Another rule may still block it.
    ///
    /// ```
    /// use egress_guard::Policy;
    ///
    /// let rules = Policy::default().allow_hosts(["git.example.com:8443"])?;
    /// let policy = Policy::default().allow_ports([443]).tenant("bank", rules)?;
    /// assert_eq!(policy.list_named_ports(Some("bank")), [443, 8443].into());
    /// assert_eq!(policy.list_named_ports(None), [443].into());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn list_named_ports(&self, tenant: Option<&str>) -> BTreeSet<u16> {
        let mut ports = BTreeSet::new();
        for rules in [self].into_iter().chain(self.find_tenant_rules(tenant)) {
            ports.extend(rules.allowed_ports.iter().flatten());
            ports.extend(rules.allowed_hosts.iter().flat_map(HostMap::list_ports));
            ports.extend(rules.http_hosts.list_ports());
            ports.extend(rules.allowed_for_hosts.list_ports());
            let by_host = rules.allowed_for_hosts.values.values();
            for networks in by_host
                .flat_map(|by_port| by_port.values())
                .chain([&rules.allowed])
            {
                ports.extend(networks.0.keys().filter_map(|&(port, _)| port));
            }
        }
        ports
    }

    fn find_tenant_rules(&self, tenant: Option<&str>) -> Option<&Self> {
        self.tenants.get(tenant?).or(self.default_tenant.as_deref())
    }

    fn has_restrictions(&self) -> bool {
        self.allowed_hosts.is_some()
            || self.allowed_ports.is_some()
            || !(self.denied.is_empty() && self.denied_hosts.is_empty())
            || !(self.denied_ports.is_empty() && self.predicates.is_empty())
    }

    /// Checks that this policy has only the settings that a tenant's rules may have.
    fn into_tenant_rules(self) -> Result<Self, ConfigError> {
        if !self.tenants.is_empty() || self.default_tenant.is_some() {
            let problem = "a tenant cannot have tenants: give each its own table";
            Err(ConfigError::setting("tenants", problem))
        } else if !self.nat64.is_empty() {
            // A tenant's prefix could make a blocked address look like a public one.
            let problem = "they describe the network, so they go at the top level, not in a tenant";
            Err(ConfigError::setting("nat64_prefixes", problem))
        } else {
            Ok(self)
        }
    }
}
