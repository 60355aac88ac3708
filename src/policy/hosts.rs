use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use url::Host;

use super::networks::split_port;
use super::wildcards::WildcardTrie;
use crate::runtime::ConfigError;
use crate::url::{Origin, is_host_name};

/// Maps host rules to values.
#[derive(Clone, Debug, Default)]
pub(super) struct HostMap<T> {
    /// Keyed by [`HostRule::patterns`], and then by the rule's port.
    pub(super) values: HashMap<String, BTreeMap<Option<u16>, T>>,
    wildcards: WildcardTrie,
}

impl<T: Default> HostMap<T> {
    /// Calls `update` on the rule's values, first inserting default ones if the rule is new.
    pub(super) fn add(&mut self, rule: HostRule, update: impl Fn(&mut T)) {
        for pattern in rule.patterns {
            if pattern.contains('*') {
                self.wildcards.insert(&pattern);
            }
            let ports = self.values.entry(pattern).or_default();
            update(ports.entry(rule.port).or_default());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub(super) fn list_ports(&self) -> impl Iterator<Item = u16> {
        let ports = self.values.values().flat_map(BTreeMap::keys);
        ports.flatten().copied()
    }

    /// Whether some rule matches the origin's host and port, and its value passes `predicate`.
    pub(super) fn any(&self, origin: &Origin, predicate: impl Fn(&T) -> bool) -> bool {
        let passes = |pattern: &str| {
            self.values.get(pattern).is_some_and(|ports| {
                let values = [ports.get(&None), ports.get(&Some(origin.port()))];
                values.into_iter().flatten().any(&predicate)
            })
        };
        let host = origin.host();
        let mut suffixes = host.match_indices('.').map(|(dot, _)| &host[dot..]);
        // No name pattern ends with a number or contains a colon, so none matches an address.
        !self.is_empty()
            && (passes(host) || suffixes.any(passes) || self.wildcards.any(host, passes))
    }
}

pub(super) struct HostRule {
    /// Hosts in [`Origin::host`]'s form. `*` matches within a label, and a leading dot matches one
    /// or more labels.
    patterns: Vec<String>,
    /// Set if the host is an IP address.
    pub(super) address: Option<IpAddr>,
    /// `None` matches every port.
    pub(super) port: Option<u16>,
}

impl HostRule {
    pub(super) fn parse(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim();
        Self::parse_trimmed(text).ok_or_else(|| {
            ConfigError::new(format!(
                "{text:?} is not a host rule: write api.example.com, .example.com, *.example.com, \
                 api*.example.com or api.example.com:8443, with no scheme or path"
            ))
        })
    }

    /// Parses a rule that allows something, and so must not match a domain that anyone can buy.
    pub(super) fn parse_allowed(text: &str) -> Result<Self, ConfigError> {
        let rule = Self::parse(text)?;
        match Vec::from_iter(rule.patterns[0].rsplit('.'))[..] {
            [top, domain, ..] if domain.contains('*') && !PRIVATE_TLDS.contains(&top) => {
                Err(ConfigError::new(format!(
                    "{text:?} matches domains that anyone can register: put the * below your \
                     domain, as in api*.example.com, or write .example.com for all of it"
                )))
            }
            _ => Ok(rule),
        }
    }

    fn parse_trimmed(text: &str) -> Option<Self> {
        let (host, port) = split_port(text)?;
        let (prefixes, name): (&[&str], _) = match host.split_once('.') {
            Some(("*", name)) => (&["."], name),
            Some(("", name)) if !name.starts_with("*.") => (&["", "."], name),
            _ => (&[""], host),
        };
        let parsed = match name.parse() {
            Ok(IpAddr::V4(address)) => Host::Ipv4(address),
            Ok(IpAddr::V6(address)) => Host::Ipv6(address),
            // This also reads `0x7f.1` as an address, which a rule must not be written as.
            Err(_) => Host::parse(name)
                .ok()
                .filter(|it| !matches!(it, Host::Ipv4(_)))?,
        };
        let address = match &parsed {
            Host::Domain(pattern) if is_name_pattern(pattern) => None,
            Host::Ipv4(address) if name == host => Some(IpAddr::V4(*address)),
            Host::Ipv6(address) if name == host => Some(IpAddr::V6(*address)),
            _ => return None,
        };
        let pattern = parsed.to_string();
        let pattern = pattern.trim_matches(['[', ']', '.']);
        let patterns = Vec::from_iter(prefixes.iter().map(|prefix| [prefix, pattern].concat()));
        // IDNA maps a full-width asterisk or dot to ASCII, after the prefix has been read.
        (!patterns[0].starts_with("*.")).then_some(Self {
            patterns,
            address,
            port,
        })
    }
}

/// Whether `pattern` is a name, with no `*` in its last label or in a punycode label.
fn is_name_pattern(pattern: &str) -> bool {
    let mut labels = pattern.trim_end_matches('.').rsplit('.');
    is_host_name(&pattern.replace('*', "a"))
        && labels.next().is_some_and(|last| !last.contains('*'))
        && labels.all(|label| !(label.starts_with("xn--") && label.contains('*')))
        && !pattern.contains("**")
}

/// Top-level domains that are in private use, and in which nobody can register a name.
const PRIVATE_TLDS: &[&str] = &[
    "corp",
    "example",
    "home",
    "internal",
    "local",
    "localhost",
    "test",
];
