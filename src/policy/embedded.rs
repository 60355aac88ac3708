//! IPv4 addresses inside IPv6 ones.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};

use crate::runtime::ConfigError;

/// Accepts a prefix of one of the lengths that RFC 6052 defines.
pub(super) fn validate_nat64_prefix(prefix: IpNet) -> Result<Ipv6Net, ConfigError> {
    match prefix {
        IpNet::V6(prefix) if [32, 40, 48, 56, 64, 96].contains(&prefix.prefix_len()) => Ok(prefix),
        _ => Err(ConfigError::new(format!(
            "{prefix} is not a NAT64 prefix: it must be an IPv6 /32, /40, /48, /56, /64 or /96"
        ))),
    }
}

/// The IPv4 destination of an IPv4-mapped or NAT64 address. It is judged instead of the address.
#[inline]
pub(super) fn extract_translated<'a>(
    address: Ipv6Addr,
    nat64: impl Iterator<Item = &'a Ipv6Net>,
) -> Option<Ipv4Addr> {
    let bits = address.to_bits();
    if let 0xffff | 0x0064_ff9b_0000_0000_0000_0000 = bits >> 32 {
        return Some(Ipv4Addr::from_bits(bits as u32));
    }

    let prefix = nat64
        .filter(|prefix| prefix.contains(&address))
        .map(Ipv6Net::prefix_len)
        .max()?;
    // RFC 6052 section 2.2: the IPv4 address follows the prefix, skipping octet 8.
    let octets = address.octets();
    let mut inner = (usize::from(prefix / 8)..16)
        .filter(|&index| index != 8)
        .map(|index| octets[index]);
    Some([inner.next()?, inner.next()?, inner.next()?, inner.next()?].into())
}

/// The IPv4 address that a tunnel may forward to. Both it and the IPv6 address must be allowed.
#[inline]
pub(super) fn extract_tunneled(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let bits = address.to_bits();
    let [first, second, third, last] = [96, 64, 32, 0].map(|shift| (bits >> shift) as u32);
    Some(Ipv4Addr::from_bits(match (first, second, third) {
        // 6to4, then Teredo.
        (0x2002_0000..=0x2002_ffff, ..) => (bits >> 80) as u32,
        (0x2001_0000, ..) => !last,
        // ISATAP, with any value of the universal and group bits.
        (.., 0x5efe | 0x0100_5efe | 0x0200_5efe | 0x0300_5efe) => last,
        // `::1` and its neighbours are not IPv4-compatible addresses.
        (0, 0, 0) if last <= 0xffff => return None,
        // IPv4-compatible, SIIT, and the usual layout of local-use NAT64.
        (0, 0, 0 | 0xffff_0000) | (0x0064_ff9b, 0x0001_0000..=0x0001_ffff, _) => last,
        _ => return None,
    }))
}
