//! Blocks traffic to the proxy's own listeners, whatever the policy allows.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use egress_guard::{IpNet, Policy};

use crate::sync::lock;

pub(crate) struct Listeners {
    addresses: Vec<SocketAddr>,
    /// This machine's addresses, and when they were listed.
    interface_cache: Mutex<Option<(Instant, Vec<IpNet>)>>,
}

impl Listeners {
    pub(crate) fn new(addresses: impl Iterator<Item = SocketAddr>) -> Self {
        Self {
            addresses: addresses.collect(),
            interface_cache: Mutex::default(),
        }
    }

    /// Deny rules for every address that leads to a listener on `port`, if there is one.
    pub(crate) fn build_deny_policy(&self, port: u16) -> Option<Policy> {
        let mut denied = Vec::new();
        for listener in self.addresses.iter().filter(|own| own.port() == port) {
            // Connecting to the unspecified address reaches loopback.
            denied.extend(parse_networks(["0.0.0.0/32", "::/128"]));
            match listener.ip().to_canonical() {
                address if address.is_unspecified() => {
                    denied.extend(self.get_interface_addresses())
                }
                address => denied.push(address.into()),
            }
        }
        (!denied.is_empty()).then(|| denied.into_iter().fold(Policy::default(), Policy::deny))
    }

    fn get_interface_addresses(&self) -> Vec<IpNet> {
        let cached = &mut *lock(&self.interface_cache);
        cached.take_if(|(cached_at, _)| cached_at.elapsed() > REFRESH_INTERVAL);
        cached
            .get_or_insert_with(|| (Instant::now(), list_interface_addresses()))
            .1
            .clone()
    }
}

fn list_interface_addresses() -> Vec<IpNet> {
    let Ok(interfaces) = if_addrs::get_if_addrs() else {
        // The local addresses are unknown, so block this port on every address.
        return parse_networks(["0.0.0.0/0", "::/0"]).into();
    };
    let own = interfaces.iter().map(if_addrs::Interface::ip);
    let loopback = parse_networks(["127.0.0.0/8", "::1/128"]);
    own.map(|address: IpAddr| address.into())
        .chain(loopback)
        .collect()
}

fn parse_networks(texts: [&'static str; 2]) -> [IpNet; 2] {
    texts.map(|text| text.parse().expect("a constant"))
}

/// How long the list of this machine's addresses is cached.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcard_listener_blocks_its_port_on_all_interfaces() {
        for listener in ["0.0.0.0:4750", "[::]:4750"] {
            let listeners = Listeners::new([listener.parse().unwrap()].into_iter());
            assert!(listeners.build_deny_policy(443).is_none());

            let policy = listeners.build_deny_policy(4750).unwrap().allow_loopback();
            let interfaces = if_addrs::get_if_addrs().unwrap();
            let own = interfaces.iter().map(if_addrs::Interface::ip);
            for address in own.chain([[127, 9, 9, 9].into(), [0, 0, 0, 0].into()]) {
                let refusal = policy.judge(address).refusal;
                assert!(matches!(
                    refusal,
                    Some(egress_guard::Refusal::DeniedNetwork(_))
                ));
            }
            assert!(policy.judge([45, 1, 2, 3].into()).is_allowed());
        }
    }

    #[test]
    fn listener_blocks_its_port_only_on_bound_address() {
        let listeners = Listeners::new(["127.0.0.1:4750".parse().unwrap()].into_iter());
        let policy = listeners.build_deny_policy(4750).unwrap().allow_loopback();
        let allowed = [1, 2].map(|last| policy.judge([127, 0, 0, last].into()).is_allowed());
        assert_eq!(allowed, [false, true]);
    }

    #[test]
    fn interface_cache_refreshes_only_after_interval() {
        let (listeners, now) = (Listeners::new([].into_iter()), Instant::now());
        // A time in the future stays fresh however slowly the test runs.
        for (cached, is_fresh) in [
            (now + 60 * REFRESH_INTERVAL, true),
            (now - 2 * REFRESH_INTERVAL, false),
        ] {
            *lock(&listeners.interface_cache) = Some((cached, Vec::new()));
            assert_eq!(listeners.get_interface_addresses().is_empty(), is_fresh);
        }
    }
}
