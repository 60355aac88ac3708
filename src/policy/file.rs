//! The policy file format. A file that loads today must load in every later release.
//!
//! Each value is validated as it is deserialized, so that an error in TOML can name the line.

use std::fmt;

use ipnet::IpNet;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::hosts::HostRule;
use super::networks::split_port;
use super::{Policy, embedded, parse_network};
use crate::runtime::ConfigError;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of policy settings")]
struct PolicyFile {
    #[serde(deserialize_with = "deserialize_version")]
    version: Option<u32>,
    allow_http: Option<bool>,
    allow_http_for_hosts: Vec<Host>,
    allow_loopback: Option<bool>,
    allow: Vec<Network>,
    deny: Vec<Network>,
    allow_for_hosts: Entries<Host, HostNetworks>,
    #[serde(deserialize_with = "deserialize_hosts")]
    allow_hosts: Option<Vec<Host>>,
    deny_hosts: Vec<DeniedHost>,
    #[serde(deserialize_with = "deserialize_ports")]
    allow_ports: Option<Vec<u16>>,
    deny_ports: Vec<u16>,
    nat64_prefixes: Vec<Nat64Prefix>,
    skip_refused_addresses: Option<bool>,
    tenants: Entries<String, TenantTable>,
    default_tenant: Option<TenantTable>,
}

/// The key and the value of each boolean setting.
type BoolSettings = [(&'static str, Option<bool>); 3];

impl PolicyFile {
    fn get_bool_settings(&self) -> BoolSettings {
        [
            ("allow_http", self.allow_http),
            ("allow_loopback", self.allow_loopback),
            ("skip_refused_addresses", self.skip_refused_addresses),
        ]
    }
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        Self::try_from(PolicyFile::deserialize(source)?).map_err(D::Error::custom)
    }
}

impl TryFrom<PolicyFile> for Policy {
    type Error = ConfigError;

    fn try_from(file: PolicyFile) -> Result<Self, ConfigError> {
        let booleans = file.get_bool_settings();
        let mut policy = Self::default().deny_ports(file.deny_ports);
        if file.allow_http == Some(true) {
            policy = policy.allow_http();
        }
        if file.skip_refused_addresses == Some(true) {
            policy = policy.skip_refused_addresses();
        }
        if file.allow_loopback == Some(true) {
            policy = policy.allow_loopback();
        }
        if let Some(ports) = file.allow_ports {
            policy = policy.allow_ports(ports);
        }
        if let Some(hosts) = file.allow_hosts {
            policy = policy.allow_hosts(hosts.into_iter().map(|host| host.0))?;
        }
        policy = policy.deny_hosts(file.deny_hosts.into_iter().map(|host| host.0))?;
        policy = policy.allow_http_for_hosts(file.allow_http_for_hosts.iter().map(|it| &it.0))?;
        for Network((network, port)) in file.allow {
            policy.allowed.insert(network, port);
        }
        for Network((network, port)) in file.deny {
            policy.denied.insert(network, port);
        }
        for Nat64Prefix(prefix) in file.nat64_prefixes {
            policy = policy.nat64_prefix(prefix)?;
        }
        for (Host(host), HostNetworks(networks)) in file.allow_for_hosts.0 {
            policy
                .allowed_for_hosts
                .add(HostRule::parse_allowed(&host)?, |allowed| {
                    networks
                        .iter()
                        .for_each(|&(network, port)| allowed.insert(network, port));
                });
        }
        for (name, table) in file.tenants.0 {
            let rules = table.into_rules(&format!("tenant {name:?}"), booleans)?;
            policy = policy.tenant(name, rules)?;
        }
        if let Some(table) = file.default_tenant {
            policy = policy.default_tenant(table.into_rules("default_tenant", booleans)?)?;
        }
        Ok(policy)
    }
}

/// A `[tenants.NAME]` or `[default_tenant]` table.
#[derive(Deserialize)]
#[serde(try_from = "PolicyFile")]
struct TenantTable {
    rules: Policy,
    booleans: BoolSettings,
}

impl TenantTable {
    /// Fails if the table sets a key to false that `top_level` sets to true. It has no effect.
    fn into_rules(self, table_name: &str, top_level: BoolSettings) -> Result<Policy, ConfigError> {
        for ((key, top_value), (_, value)) in top_level.into_iter().zip(self.booleans) {
            if (top_value, value) == (Some(true), Some(false)) {
                return Err(ConfigError::new(format!(
                    "{table_name}: `{key} = false` cannot undo the top level's `true`: \
                     set it only for the tenants that need it"
                )));
            }
        }
        Ok(self.rules)
    }
}

impl TryFrom<PolicyFile> for TenantTable {
    type Error = ConfigError;

    fn try_from(file: PolicyFile) -> Result<Self, ConfigError> {
        if file.version.is_some() {
            let problem = "it is for the whole file, so it goes above the first tenant's table";
            return Err(ConfigError::setting("version", problem));
        }
        let booleans = file.get_bool_settings();
        let rules = Policy::try_from(file)?.into_tenant_rules()?;
        Ok(Self { rules, booleans })
    }
}

fn deserialize_version<'de, D: Deserializer<'de>>(source: D) -> Result<Option<u32>, D::Error> {
    match Option::deserialize(source)? {
        Some(version) if version != 1 => Err(D::Error::custom(format!(
            "the policy has format version {version}; this release reads version 1"
        ))),
        version => Ok(version),
    }
}

/// Declares a type that is deserialized from a string, and fails if `$parse` rejects the string.
macro_rules! define_string_type {
    ($name:ident($inner:ty), $parse:expr) => {
        struct $name($inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
                source.deserialize_string(ParsingVisitor($parse)).map(Self)
            }
        }
    };
}

define_string_type!(Network((IpNet, Option<u16>)), parse_network_rule);
define_string_type!(Nat64Prefix(IpNet), |text| {
    embedded::validate_nat64_prefix(parse_network(text)?).map(IpNet::V6)
});
define_string_type!(Host(String), |text| {
    HostRule::parse_allowed(text).map(|_| text.to_owned())
});
define_string_type!(DeniedHost(String), |text| {
    HostRule::parse(text).map(|_| text.to_owned())
});

/// Parses a network with an optional port, such as `10.1.0.0/16:443` or `[fd00::8]:443`.
fn parse_network_rule(text: &str) -> Result<(IpNet, Option<u16>), ConfigError> {
    let (network, port) = split_port(text.trim()).ok_or_else(|| {
        ConfigError::new(format!(
            "{text:?} is not an IP address or a network with a port from 1 to 65535, such as \
             10.1.0.8:443 or [fd00::8]:443"
        ))
    })?;
    Ok((
        parse_network(&network.replacen('[', "", 1).replacen(']', "", 1))?,
        port,
    ))
}

struct ParsingVisitor<T>(fn(&str) -> Result<T, ConfigError>);

impl<T> Visitor<'_> for ParsingVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }
}

struct HostNetworks(Vec<(IpNet, Option<u16>)>);

impl<'de> Deserialize<'de> for HostNetworks {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        // TOML reads an unquoted dotted name as nested tables, and its own error would not help.
        let texts = Vec::<String>::deserialize(source).map_err(|_| {
            D::Error::custom(r#"write "host.example" = ["10.1.0.0/16"], with the host in quotes"#)
        })?;
        let networks = texts.iter().map(|text| parse_network_rule(text));
        let networks = networks.collect::<Result<_, _>>();
        networks.map(Self).map_err(D::Error::custom)
    }
}

fn deserialize_hosts<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Vec<Host>>, D::Error> {
    reject_empty("allow_hosts", Option::deserialize(source)?)
}

fn deserialize_ports<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Vec<u16>>, D::Error> {
    reject_empty("allow_ports", Option::deserialize(source)?)
}

fn reject_empty<T, E: Error>(key: &str, list: Option<Vec<T>>) -> Result<Option<Vec<T>>, E> {
    match list {
        Some(list) if list.is_empty() => Err(E::custom(format!(
            "`{key}` is empty, which could mean all or none: list some, or remove the key"
        ))),
        list => Ok(list),
    }
}

/// A map that keeps repeated keys. JSON allows them, and a `HashMap` would lose the earlier rules.
struct Entries<K, V>(Vec<(K, V)>);

impl<K, V> Default for Entries<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for Entries<K, V> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_map(Self::default())
    }
}

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Visitor<'de> for Entries<K, V> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table whose keys are names")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
