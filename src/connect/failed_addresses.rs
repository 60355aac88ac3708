//! The order in which a name's addresses are dialed.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use hashlink::LruCache;
use tokio::time::Instant;

use crate::runtime::lock;
use crate::url::Origin;

/// How long an address that failed or was slow is dialed last.
const FAILURE_TTL: Duration = Duration::from_secs(60);
const MAX_ORIGINS: usize = 4096;
/// Bounds the time and the sockets that one long DNS answer can take.
const MAX_ATTEMPTS: usize = 32;

/// The addresses that have recently failed or been slow. They are kept per origin, because an
/// address that has no certificate for one name may work for others.
pub(crate) struct FailedAddressCache(Mutex<LruCache<Origin, Vec<(SocketAddr, Instant)>>>);

impl FailedAddressCache {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(LruCache::new(MAX_ORIGINS)))
    }

    /// Alternates IPv6 and IPv4, then moves recent failures to the end, the most recent last.
    pub(super) fn sort(&self, origin: &Origin, addresses: &[SocketAddr]) -> Vec<SocketAddr> {
        let mut order = interleave_families(addresses);
        if let Some(failures) = lock(&self.0).get_mut(origin) {
            failures.retain(|&(_, failed_at)| failed_at.elapsed() < FAILURE_TTL);
            order.sort_by_cached_key(|peer| failures.iter().position(|(failed, _)| failed == peer));
        }
        order.truncate(MAX_ATTEMPTS);
        order
    }

    pub(super) fn insert(&self, origin: &Origin, peer: SocketAddr) {
        let mut origins = lock(&self.0);
        let mut failures = origins.remove(origin).unwrap_or_default();
        failures.retain(|&(failed, _)| failed != peer);
        if failures.len() == MAX_ATTEMPTS {
            failures.remove(0);
        }
        failures.push((peer, Instant::now()));
        origins.insert(origin.clone(), failures);
    }

    pub(super) fn remove(&self, origin: &Origin, peer: SocketAddr) {
        if let Some(failures) = lock(&self.0).peek_mut(origin) {
            failures.retain(|&(failed, _)| failed != peer);
        }
    }
}

/// Alternates the families, IPv6 first.
fn interleave_families(addresses: &[SocketAddr]) -> Vec<SocketAddr> {
    let mut v6 = addresses.iter().filter(|address| address.is_ipv6());
    let mut v4 = addresses.iter().filter(|address| address.is_ipv4());
    let pairs = addresses.iter().flat_map(|_| [v6.next(), v4.next()]);
    pairs.flatten().copied().collect()
}
