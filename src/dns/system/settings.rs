//! The system's hosts file and nameservers, reloaded when they change.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{env, io};

use hickory_resolver::Hosts;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::Name;
use hickory_resolver::proto::rr::RecordType::{A, AAAA};

use super::config::{Config, read_file};
use super::nameservers::Nameservers;
use crate::dns::lookup::InvalidationFlag;
use crate::runtime::PeriodicSnapshot;

pub(super) struct Settings {
    hosts_text: Vec<u8>,
    hosts: HashMap<Name, Vec<IpAddr>>,
    pub(super) nameservers: Arc<Nameservers>,
    pub(super) invalidation: InvalidationFlag,
}

impl Settings {
    pub(super) fn get_shared_snapshot() -> io::Result<Arc<PeriodicSnapshot<Arc<Self>>>> {
        static SHARED: Mutex<Weak<PeriodicSnapshot<Arc<Settings>>>> = Mutex::new(Weak::new());
        PeriodicSnapshot::get_or_start(&SHARED, REFRESH_INTERVAL, Self::load)
    }

    /// Returns the complete answer, for both address families, if `name` is in the hosts file or if
    /// RFC 6761 or RFC 7686 says not to send it to nameservers.
    pub(super) fn find_static_addresses(&self, name: &Name) -> Option<Vec<IpAddr>> {
        let addresses = self.hosts.get(name).cloned();
        addresses.or_else(|| match name.iter().next_back()? {
            b"localhost" => Some(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]),
            b"invalid" | b"onion" => Some(Vec::new()),
            _ => None,
        })
    }

    /// A source that cannot be read keeps its `previous` contents.
    fn load(previous: Option<Arc<Self>>) -> io::Result<Arc<Self>> {
        let (hosts_text, config) = (read_file(get_hosts_path()), Config::read_system());
        let Some(previous) = previous else {
            let config = config.unwrap_or_else(|| Config::new(Vec::new()));
            return Self::new(hosts_text.unwrap_or_default(), config);
        };
        let hosts_text = hosts_text.unwrap_or_else(|| previous.hosts_text.clone());
        let config = config.unwrap_or_else(|| previous.nameservers.config.clone());
        if hosts_text == previous.hosts_text && config == previous.nameservers.config {
            return Ok(previous);
        }
        Self::new(hosts_text, config).inspect(|_| previous.invalidation.invalidate())
    }

    fn new(hosts_text: Vec<u8>, config: Config) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            // hickory stops at the first line that is not UTF-8, even if that is a comment.
            hosts: parse_hosts(&String::from_utf8_lossy(&hosts_text))?,
            hosts_text,
            nameservers: Nameservers::new(config),
            invalidation: InvalidationFlag::default(),
        }))
    }
}

/// Returns each name's distinct addresses, IPv4 first. `Hosts` needs about 2 KB for a name, and a
/// blocklist has 100,000 of them, so it parses one line at a time and only the addresses are kept.
fn parse_hosts(text: &str) -> io::Result<HashMap<Name, Vec<IpAddr>>> {
    let mut addresses_by_name: HashMap<Name, Vec<IpAddr>> = HashMap::new();
    for line in text.to_lowercase().lines() {
        let mut hosts = Hosts::default();
        hosts.read_hosts_conf(line.as_bytes())?;
        // `Hosts` cannot list its names, so each word after the address is looked up.
        let words = line.trim().split(|c: char| c.is_whitespace() || c == '#');
        for name in words.skip(1).flat_map(Name::from_str_relaxed) {
            let queries = [A, AAAA].map(|record_type| Query::query(name.clone(), record_type));
            let lookup = queries.iter().find_map(|it| hosts.lookup_static_host(it));
            if let Some(record) = lookup.as_ref().and_then(|lookup| lookup.answers().first()) {
                let addresses = addresses_by_name.entry(record.name.clone()).or_default();
                addresses.extend(record.data.ip_addr());
            }
        }
    }
    for addresses in addresses_by_name.values_mut() {
        let mut seen = HashSet::new();
        addresses.retain(|address| seen.insert(*address));
        addresses.sort_by_key(IpAddr::is_ipv6);
    }
    Ok(addresses_by_name)
}

fn get_hosts_path() -> PathBuf {
    match env::var_os("SystemRoot").filter(|_| cfg!(windows)) {
        Some(root) => PathBuf::from(root).join(r"System32\drivers\etc\hosts"),
        None => "/etc/hosts".into(),
    }
}

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_file_skips_invalid_lines_and_duplicates() {
        let text = b"\xef\xbb\xbf192.0.2.1\tMy_App.example  alias # caf\xe9 hidden\r\n\
            invalid alias\r\n\r\n  2001:db8::1 alias.\r\n192.0.2.1 alias";
        let settings = Settings::new(text.into(), Config::new(Vec::new())).unwrap();
        let find = |name| settings.find_static_addresses(&Name::from_ascii(name).unwrap());
        let [v4, v6]: [IpAddr; 2] = ["192.0.2.1", "2001:db8::1"].map(|ip| ip.parse().unwrap());
        assert_eq!(find("my_app.example."), Some(vec![v4]));
        assert_eq!(find("alias."), Some(vec![v4, v6]));
        assert_eq!(find("hidden."), None);
    }
}
