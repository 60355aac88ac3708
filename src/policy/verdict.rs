use std::net::IpAddr;

use ipnet::IpNet;

use super::AddressRange;

/// A [`Policy`](crate::Policy)'s decision on one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Verdict {
    /// The address as it was written or resolved.
    pub address: IpAddr,
    /// The built-in range that holds the address, or the IPv4 address inside it.
    pub range: &'static AddressRange,
    /// Why the address is blocked, or `None` if it is allowed.
    pub refusal: Option<Refusal>,
}

impl Verdict {
    /// Whether the address may be called.
    pub fn is_allowed(&self) -> bool {
        self.refusal.is_none()
    }
}

/// The rule that blocked a destination.
///
/// This is for operators. It describes your network, so do not show it to whoever typed the URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The URL is `http://`, and the policy allows only https.
    #[error("plain http is off")]
    PlainHttp,
    /// The port is one of Fetch's "bad ports", is on the denylist, or is not on the allowlist.
    #[error("port {0} is not allowed")]
    Port(u16),
    /// The host is on the denylist.
    #[error("a deny rule names the host")]
    DeniedHost,
    /// The policy has a host allowlist, and this host is not on it.
    #[error("the host is not among the allowed hosts")]
    UnlistedHost,
    /// The host is the name of a cloud metadata service.
    #[error("the host is a cloud metadata service")]
    MetadataHost,
    /// The address is in this denied network.
    #[error("the address is in the denied network {0}")]
    DeniedNetwork(IpNet),
    /// The address is in a built-in range that is not public.
    #[error("the address is in {0}")]
    Range(&'static AddressRange),
    /// The address belongs to one of this machine's interfaces.
    #[error("the address is this machine's own")]
    OwnAddress,
    /// A predicate given to [`Policy::deny_if`](crate::Policy::deny_if) returned true.
    #[error("the application's predicate denies the destination")]
    Predicate,
}
