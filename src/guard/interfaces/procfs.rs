//! Reads the machine's addresses from Linux's `/proc`, for sandboxes that forbid netlink sockets.

use std::net::{IpAddr, Ipv6Addr};
use std::{fs, io};

pub(super) fn list_addresses() -> io::Result<Vec<IpAddr>> {
    let ipv4 = fs::read_to_string("/proc/thread-self/net/fib_trie")?;
    let ipv6 = match fs::read_to_string("/proc/thread-self/net/if_inet6") {
        // IPv6 is disabled in the kernel.
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        result => result?,
    };
    Ok(parse_ipv4(&ipv4).chain(parse_ipv6(&ipv6)).collect())
}

/// Each `|-- address` line is followed by a line for each route to that address.
fn parse_ipv4(fib_trie: &str) -> impl Iterator<Item = IpAddr> {
    fib_trie.split("|-- ").filter_map(|leaf| {
        let (address, routes) = leaf.split_once('\n')?;
        let is_local = routes.contains("/32 host LOCAL");
        address.parse().ok().filter(|_| is_local)
    })
}

/// Each line starts with an address as 32 hex digits.
fn parse_ipv6(if_inet6: &str) -> impl Iterator<Item = IpAddr> {
    if_inet6.lines().filter_map(|line| {
        let bits = u128::from_str_radix(line.get(..32)?, 16).ok()?;
        Some(Ipv6Addr::from_bits(bits).into())
    })
}
