//! Tests of the cache and of answers that lack one address family, which the public API hides.

use std::future::pending;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::cache::Cache;
use super::caching_resolver::Resolution;
use super::lookup::PendingQuery;
use super::*;
use crate::limits::{LimitRules, Limiter, Resource};
use crate::report::Recorder;
use crate::runtime::Deadline;
use crate::url::Origin;

const V4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const V6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);
const SECOND: Duration = Duration::from_secs(1);

/// Returns IPv6 at once. A second later it returns `all_addresses`, if there is one.
struct PartialResolver {
    all_addresses: Option<&'static [IpAddr]>,
    lookup_count: Arc<AtomicUsize>,
}

impl Resolve for PartialResolver {
    async fn resolve(&self, _: &str) -> io::Result<Lookup> {
        self.lookup_count.fetch_add(1, Ordering::Relaxed);
        let all_addresses = self.all_addresses;
        let pending_query = Some(PendingQuery::new(async move {
            sleep(SECOND).await;
            match all_addresses {
                Some(all_addresses) => Ok(Lookup::new(all_addresses.to_vec(), DEFAULT_MAX_TTL)),
                None => pending().await,
            }
        }));
        let partial = Lookup::new([V6], DEFAULT_MAX_TTL);
        Ok(Lookup {
            pending_query,
            ..partial
        })
    }
}

fn create_partial_resolver(
    all_addresses: Option<&'static [IpAddr]>,
) -> (Arc<CachingResolver>, impl Fn() -> usize) {
    let count = Arc::new(AtomicUsize::new(0));
    let lookup_count = count.clone();
    let resolver = Box::new(PartialResolver {
        all_addresses,
        lookup_count,
    });
    let sockets = Limiter::new(LimitRules::new(Resource::Sockets, 100));
    let dns = CachingResolver::new(resolver, DEFAULT_MAX_TTL, DEFAULT_DNS_CAPACITY, sockets);
    (Arc::new(dns), move || count.load(Ordering::Relaxed))
}

async fn resolve_name(dns: &Arc<CachingResolver>) -> Resolution {
    let origin = Origin::parse(true, "a.example").unwrap();
    let mut recorder = Recorder::new(None, None, None);
    recorder.begin_hop(1, None, &origin);
    let (tenant, mut deadline) = ("one".into(), Deadline::after(SECOND));
    if let Some(resolution) = dns.get_cached(&origin, Some(&tenant)) {
        return resolution;
    }
    let resolution = dns.look_up(&origin, Some(&tenant), &mut deadline, &mut recorder);
    resolution.await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn pending_family_returns_and_caches_all_addresses() {
    let (dns, lookup_count) = create_partial_resolver(Some(&[V4, V6]));
    let partial = resolve_name(&dns).await;
    assert_eq!(*partial.addresses, [V6]);
    assert_eq!(*partial.pending_family.unwrap().await.unwrap(), [V4, V6]);

    sleep(20 * SECOND).await;
    let all_addresses = resolve_name(&dns).await;
    assert_eq!(
        (&*all_addresses.addresses, lookup_count()),
        (&[V4, V6][..], 1)
    );
    assert!(all_addresses.pending_family.is_none());
}

#[tokio::test(start_paused = true)]
async fn pending_family_without_new_addresses_returns_none() {
    let (dns, _) = create_partial_resolver(Some(&[V6]));
    assert_eq!(resolve_name(&dns).await.pending_family.unwrap().await, None);
}

#[tokio::test(start_paused = true)]
async fn cached_partial_answer_is_looked_up_again_only_on_demand() {
    let (dns, lookup_count) = create_partial_resolver(Some(&[V4, V6]));
    drop(resolve_name(&dns).await);
    sleep(2 * SECOND).await;
    let cached = resolve_name(&dns).await;
    assert_eq!((&*cached.addresses, lookup_count()), (&[V6][..], 1));
    assert_eq!(*cached.pending_family.unwrap().await.unwrap(), [V4, V6]);
    assert_eq!(lookup_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn unanswered_family_costs_one_lookup_in_five_seconds() {
    let (dns, lookup_count) = create_partial_resolver(None);
    for _ in 0..20 {
        assert!(resolve_name(&dns).await.pending_family.is_some());
        sleep(SECOND).await;
    }
    assert_eq!(lookup_count(), 4);

    let pending_family = resolve_name(&dns).await.pending_family.unwrap();
    timeout(SECOND, pending_family).await.unwrap_err();
    assert_eq!(Arc::strong_count(&dns), 1, "the lookup outlived its waiter");
}

#[test]
fn cache_does_not_evict_recently_used_name() {
    let (mut cache, now) = (Cache::new(DEFAULT_MAX_TTL), Instant::now());
    let lookup = Lookup::new([V4], DEFAULT_MAX_TTL);
    cache.insert("used", lookup.clone(), now);
    for n in 0..100_000 {
        cache.insert(&n.to_string(), lookup.clone(), now);
        assert!(n % 30_000 > 0 || cache.get("used", now).is_some());
    }
    assert!(cache.get("0", now).is_none());
}

#[test]
fn answer_is_cached_for_ttl_unless_over_32_addresses() {
    for (count, is_cached) in [(32, true), (33, false)] {
        let (mut cache, now) = (Cache::new(DEFAULT_MAX_TTL), Instant::now());
        let resolved = cache.insert("a", Lookup::new(vec![V4; count], SECOND), now);
        assert_eq!(resolved.addresses.len(), count);
        assert_eq!(cache.get("a", now).is_some(), is_cached);
        assert!(cache.get("a", now + SECOND).is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn cached_names_are_counted() {
    let (dns, _) = create_partial_resolver(None);
    assert_eq!(dns.count_cached_names(), 0);
    resolve_name(&dns).await;
    assert_eq!(dns.count_cached_names(), 1);
}
