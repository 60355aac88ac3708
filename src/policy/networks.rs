use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU16;

use ipnet::{IpNet, Ipv4Net};

use crate::runtime::ConfigError;

/// Parses a network such as `10.1.0.0/16`. A bare address means just that address.
///
/// `10.1.2.3/16` is an error, since it could mean the network or the one address.
pub fn parse_network(text: &str) -> Result<IpNet, ConfigError> {
    let text = text.trim();
    let create_error = || {
        ConfigError::new(format!(
            "{text:?} is not an IP address or a network such as 10.1.0.0/16"
        ))
    };
    let Some((address, prefix)) = text.split_once('/') else {
        return Ok(text.parse::<IpAddr>().map_err(|_| create_error())?.into());
    };

    let address = address.trim_end().parse().map_err(|_| create_error())?;
    let prefix = prefix.trim_start().parse().map_err(|_| create_error())?;
    let network = IpNet::new(address, prefix).map_err(|_| create_error())?;
    if network != network.trunc() {
        return Err(ConfigError::new(format!(
            "{text:?} is ambiguous: write {} for the network or {address} for the one address",
            network.trunc()
        )));
    }
    Ok(network)
}

/// Splits the port, if any, from a host or network rule. Returns `None` if it is not 1 to 65535.
///
/// The last group of an IPv6 address is never a port: one must follow a `]` or a prefix length.
pub(super) fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.contains([']', '/']) => {
            Some((host, Some(port.parse::<NonZeroU16>().ok()?.get())))
        }
        _ => Some((text, None)),
    }
}

/// Networks, keyed by their port and first address. A port of `None` stands for every port. No two
/// networks with the same port overlap, so a lookup is one search for each of the two keys.
#[derive(Clone, Debug, Default)]
pub(super) struct NetworkSet(pub(super) BTreeMap<(Option<u16>, IpAddr), IpNet>);

impl NetworkSet {
    pub(super) fn insert(&mut self, network: IpNet, port: Option<u16>) {
        let network = to_ipv4_network(network).unwrap_or(network).trunc();
        let (first, last) = ((port, network.network()), (port, network.broadcast()));
        let existing = self.find_with_key(network.network(), port);
        if existing.is_some_and(|existing| existing.contains(&network)) {
            return;
        }
        while let Some((&subnet_start, _)) = self.0.range(first..=last).next() {
            self.0.remove(&subnet_start);
        }
        self.0.insert(first, network);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Finds a network that contains `address`, and applies to every port or to `port`.
    pub(super) fn find(&self, address: IpAddr, port: Option<u16>) -> Option<IpNet> {
        (self.find_with_key(address, None)).or_else(|| self.find_with_key(address, Some(port?)))
    }

    fn find_with_key(&self, address: IpAddr, port: Option<u16>) -> Option<IpNet> {
        let (key, network) = self.0.range(..=(port, address)).next_back()?;
        (key.0 == port && network.contains(&address)).then_some(*network)
    }
}

/// Converts an IPv4-mapped network to IPv4, so `::ffff:10.0.0.0/104` becomes `10.0.0.0/8`.
///
/// `::ffff:0:0/96` is left alone: denylists use it to block the mapped notation, not all of IPv4.
fn to_ipv4_network(network: IpNet) -> Option<IpNet> {
    let IpNet::V6(network) = network else {
        return None;
    };
    let prefix = network.prefix_len().checked_sub(96).filter(|&n| n > 0)?;
    let network = Ipv4Net::new(network.addr().to_ipv4_mapped()?, prefix).ok()?;
    Some(network.into())
}
