//! The list of nameservers and the query options. Only their source depends on the platform.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Config {
    pub(super) servers: Vec<SocketAddr>,
    /// The timeout of one query to one server.
    pub(super) timeout: Duration,
    /// The number of passes through `servers`.
    pub(super) attempts: u32,
    pub(super) use_tcp: bool,
    pub(super) use_edns: bool,
    pub(super) no_aaaa: bool,
}

impl Config {
    /// Applies glibc's defaults, including 127.0.0.1 if `servers` is empty.
    pub(super) fn new(mut servers: Vec<SocketAddr>) -> Self {
        if servers.is_empty() {
            servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        Self {
            servers,
            timeout: Duration::from_secs(5),
            attempts: 2,
            use_tcp: false,
            use_edns: false,
            no_aaaa: false,
        }
    }

    /// Returns `None` if the system's configuration cannot be read.
    #[cfg(any(windows, target_vendor = "apple"))]
    pub(super) fn read_system() -> Option<Self> {
        let (config, _) = hickory_resolver::system_conf::read_system_conf().ok()?;
        let servers = config.name_servers().iter().map(|server| {
            let port = server.connections.first().map(|connection| connection.port);
            SocketAddr::new(server.ip, port.unwrap_or(DNS_PORT))
        });
        Some(Self::new(servers.collect()))
    }
}

#[cfg(not(any(windows, target_vendor = "apple")))]
impl Config {
    /// Returns `None` if the system's configuration cannot be read.
    pub(super) fn read_system() -> Option<Self> {
        read_file("/etc/resolv.conf").map(|text| Self::parse_resolv_conf(&text))
    }

    /// Skips invalid lines, and applies glibc's limits to the options.
    fn parse_resolv_conf(text: &[u8]) -> Self {
        let (mut file, _) =
            resolv_conf::Config::parse_with_errors(crate::runtime::without_bom(text));
        file.glibc_normalize();
        let servers = file.nameservers.iter().map(|server| match server {
            resolv_conf::ScopedIp::V6(ip, Some(zone)) => {
                let scope_id = Self::find_interface_index(zone).unwrap_or(0);
                std::net::SocketAddrV6::new(*ip, DNS_PORT, 0, scope_id).into()
            }
            _ => SocketAddr::new(server.into(), DNS_PORT),
        });
        Self {
            timeout: Duration::from_secs(file.timeout.clamp(1, 30).into()),
            attempts: file.attempts.clamp(1, 5),
            use_tcp: file.use_vc,
            use_edns: file.edns0,
            no_aaaa: file.no_aaaa,
            ..Self::new(servers.collect())
        }
    }

    /// Converts an IPv6 zone (the `eth0` or `7` after `%`) to an interface index.
    fn find_interface_index(zone: &str) -> Option<u32> {
        zone.parse().ok().or_else(|| {
            let mut interfaces = if_addrs::get_if_addrs().ok()?.into_iter();
            interfaces.find(|interface| interface.name == zone)?.index
        })
    }
}

/// Reads a missing file as empty. Returns `None` after any other error, such as `EMFILE`.
pub(super) fn read_file(path: impl AsRef<Path>) -> Option<Vec<u8>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Some(Vec::new()),
        result => result.ok(),
    }
}

const DNS_PORT: u16 = 53;

#[cfg(all(test, not(any(windows, target_vendor = "apple"))))]
mod tests {
    use super::*;

    #[test]
    fn resolv_conf_skips_invalid_lines_and_clamps_options() {
        let text = b"\xef\xbb\xbfnameserver 192.0.2.1\r\n# caf\xe9\r\nnameserver what\r\n\
            \tnameserver  fe80::1%7 ; router\r\noptions new timeout:99 attempts:0 use-vc\r\n";
        let servers = ["192.0.2.1:53", "[fe80::1%7]:53"].map(|text| text.parse().unwrap());
        let expected = Config {
            timeout: Duration::from_secs(30),
            attempts: 1,
            use_tcp: true,
            ..Config::new(servers.into())
        };
        assert_eq!(Config::parse_resolv_conf(text), expected);
    }
}
