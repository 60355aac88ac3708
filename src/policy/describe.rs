//! The text and serialized forms of ranges, and the remedies for refusals. No verdict uses them.

use std::fmt;

use super::{AddressRange, Class, Refusal};

impl Refusal {
    /// What the operator can change, if the destination ought to be reachable.
    pub fn remedy(&self) -> &'static str {
        const NO_REMEDY: &str = "none: no rule opens cloud metadata";
        match self {
            Self::PlainHttp => {
                "use https, list the host under `allow_http_for_hosts`, or set `allow_http`"
            }
            Self::Port(_) => {
                "list the port under the top level's `allow_ports`, and any that the tenant has, \
                 and not under `deny_ports`"
            }
            Self::DeniedHost | Self::DeniedNetwork(_) => "remove or narrow the deny rule",
            Self::Predicate => "change the predicate that the application passes to `deny_if`",
            Self::UnlistedHost => {
                "list the host, with this port or none, under each `allow_hosts` that applies"
            }
            Self::MetadataHost => NO_REMEDY,
            Self::Range(range) if range.class() == Class::Metadata => NO_REMEDY,
            Self::Range(range) if range.class() == Class::Loopback => {
                "for local development, set `allow_loopback` in the policy"
            }
            Self::Range(_) | Self::OwnAddress => {
                "open the narrowest network that holds it, for this host with `allow_for_hosts` \
                 or for one tenant with `allow` under `[tenants.NAME]`"
            }
        }
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.network(), self.name(), self.source())
    }
}

impl fmt::Debug for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {self}", self.class())
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Public => "public",
            Self::Private => "private",
            Self::Loopback => "loopback",
            Self::LinkLocal => "link_local",
            Self::Metadata => "metadata",
            Self::CloudInternal => "cloud_internal",
            Self::Multicast => "multicast",
            Self::Documentation => "documentation",
            Self::Transition => "transition",
            Self::Reserved => "reserved",
        })
    }
}

crate::runtime::serialize_as_text!(Class, Refusal);

#[cfg(feature = "serde")]
impl serde::Serialize for AddressRange {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (network, class) = (self.network().to_string(), self.class().to_string());
        let (name, source) = (("name", self.name()), ("source", self.source()));
        serializer.collect_map([("network", &*network), ("class", &*class), name, source])
    }
}
