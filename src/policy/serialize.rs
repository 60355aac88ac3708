//! Writes a policy in version 1 of the file format, with its rules sorted.

use std::collections::{BTreeMap, BTreeSet};

use serde::ser::{Error, SerializeMap};
use serde::{Serialize, Serializer};

use super::Policy;
use super::hosts::HostMap;
use super::networks::NetworkSet;

/// Fails if the format cannot express the policy, because omitting a rule would loosen it.
impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Table(self, Some(1)).serialize(serializer)
    }
}

/// A policy and its `version` key, which a tenant's table does not have.
struct Table<'a>(&'a Policy, Option<u32>);

impl Serialize for Table<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(policy, version) = *self;
        let (hosts, ports) = (policy.allowed_hosts.as_ref(), policy.allowed_ports.as_ref());
        if !policy.predicates.is_empty() {
            return Err(Error::custom("a `deny_if` predicate cannot be serialized"));
        } else if hosts.is_some_and(HostMap::is_empty) || ports.is_some_and(BTreeSet::is_empty) {
            let problem = "an empty `allow_hosts` or `allow_ports` cannot be serialized";
            return Err(Error::custom(problem));
        }
        let format_hosts = |hosts| index_by_rule(hosts).into_keys();
        let exceptions = index_by_rule(&policy.allowed_for_hosts).into_iter();
        let exceptions = exceptions.map(|(host, set)| (host, Vec::from_iter(format_networks(set))));
        let nat64 = policy.nat64.iter().map(|prefix| prefix.trunc().to_string());
        let tenants = policy.tenants.iter();
        let tenants = tenants.map(|(name, rules)| (name, Table(rules, None)));
        let default_tenant = policy.default_tenant.as_ref().map(|it| Table(it, None));

        let mut map = serializer.serialize_map(None)?;
        macro_rules! write_if_set {
            ($key:literal, $option:expr) => {
                $option.map_or(Ok(()), |value| map.serialize_entry($key, &value))?
            };
            ($key:literal, $collection:ident: $items:expr) => {
                write_if_set!(
                    $key,
                    Some($collection::from_iter($items)).filter(|it| !it.is_empty())
                )
            };
        }
        write_if_set!("version", version);
        write_if_set!("allow", Vec: format_networks(&policy.allowed));
        write_if_set!("deny", Vec: format_networks(&policy.denied));
        write_if_set!("allow_http", policy.allows_http.then_some(true));
        write_if_set!("allow_http_for_hosts", Vec: format_hosts(&policy.http_hosts));
        write_if_set!("allow_hosts", Vec: hosts.into_iter().flat_map(format_hosts));
        write_if_set!("deny_hosts", Vec: format_hosts(&policy.denied_hosts));
        write_if_set!("allow_ports", ports);
        write_if_set!("deny_ports", Vec: &policy.denied_ports);
        write_if_set!("nat64_prefixes", Vec: nat64);
        write_if_set!(
            "skip_refused_addresses",
            policy.skips_refused.then_some(true)
        );
        write_if_set!("allow_for_hosts", BTreeMap: exceptions);
        write_if_set!("tenants", BTreeMap: tenants);
        write_if_set!("default_tenant", default_tenant);
        map.end()
    }
}

fn index_by_rule<T>(hosts: &HostMap<T>) -> BTreeMap<String, &T> {
    let mut values = BTreeMap::new();
    for (pattern, ports) in &hosts.values {
        let star = if pattern.starts_with('.') { "*" } else { "" };
        for (&port, value) in ports {
            values.insert(append_port(format!("{star}{pattern}"), port), value);
        }
    }
    values
}

fn format_networks(networks: &NetworkSet) -> impl Iterator<Item = String> {
    (networks.0.iter()).map(|(&(port, _), network)| append_port(network.to_string(), port))
}

fn append_port(host: String, port: Option<u16>) -> String {
    match port {
        Some(port) if host.contains(':') => format!("[{host}]:{port}"),
        Some(port) => format!("{host}:{port}"),
        None => host,
    }
}
