use ipnet::IpNet;

use super::hosts::{HostMap, HostRule};
use super::networks::{NetworkSet, split_port};
use crate::runtime::ConfigError;
use crate::url::Origin;

/// The hosts that bypass the upstream proxy, written as host rules or as in `NO_PROXY`.
#[derive(Clone, Default)]
pub(crate) struct HostList {
    names: HostMap<()>,
    networks: NetworkSet,
}

impl HostList {
    /// Adds each entry of a list that is separated by commas, semicolons or white space.
    pub(crate) fn add(&mut self, list: &str) -> Result<(), ConfigError> {
        list.split(|c: char| matches!(c, ',' | ';') || c.is_whitespace())
            .filter(|entry| !entry.is_empty())
            .try_for_each(|entry| self.add_entry(entry))
    }

    /// Matches the host as it is in the URL, unresolved, so a network never matches a name.
    pub(crate) fn contains(&self, origin: &Origin) -> bool {
        let port = Some(origin.port());
        match origin.address() {
            Some(address) => self.networks.find(address.to_canonical(), port).is_some(),
            None => self.names.any(origin, |()| true),
        }
    }

    fn add_entry(&mut self, entry: &str) -> Result<(), ConfigError> {
        if let Some((host, port)) = split_port(entry)
            && let Some(network) = parse_lenient_network(host)
        {
            self.networks.insert(network, port);
            return Ok(());
        }

        let star = if entry.starts_with('.') { "*" } else { "" };
        match HostRule::parse(&format!("{star}{entry}")) {
            Ok(rule) => match rule.address {
                Some(address) => self.networks.insert(address.into(), rule.port),
                None => self.names.add(rule, |()| ()),
            },
            Err(_) if entry == "*" => {
                let problem = "\"*\" would match every host: leave out the proxy instead";
                return Err(ConfigError::new(problem));
            }
            Err(_) => {
                return Err(ConfigError::new(format!(
                    "{entry:?} is not a host or a network: write api.example.com, *.example.com, \
                     localhost:8080 or 10.1.0.0/16, with no scheme or path"
                )));
            }
        }
        Ok(())
    }
}

/// Parses a network as `NO_PROXY` values write it: `10.1.2.3/8`, `169.254/16` or `172.31.*`.
fn parse_lenient_network(text: &str) -> Option<IpNet> {
    let text = text.replace(['[', ']'], "");
    let (address, prefix_len) = match (text.split_once('/'), text.trim_end_matches(".*")) {
        (Some((address, prefix_len)), _) => (address, prefix_len.parse().ok()?),
        (None, octets) if octets != text => (octets, 8 * octets.split('.').take(4).count() as u8),
        _ => return None,
    };
    let pad_with_zeros = |count| format!("{address}{}", ".0".repeat(count)).parse().ok();
    IpNet::new((0..4).find_map(pad_with_zeros)?, prefix_len).ok()
}
