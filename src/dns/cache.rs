//! Recent answers, which all of a client's tenants share.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hashlink::LruCache;
use tokio::time::Instant;

use super::lookup::{InvalidationFlag, Lookup};
use crate::runtime::add_duration;

/// A full cache evicts the least recently used name. So a tenant that floods it cannot evict a name
/// in steady use, and an eviction costs only one more lookup.
pub(super) struct Cache {
    entries: LruCache<Box<str>, CacheEntry>,
    max_ttl: Duration,
}

impl Cache {
    pub(super) fn new(max_ttl: Duration) -> Self {
        Self {
            entries: LruCache::new(MAX_NAMES),
            max_ttl,
        }
    }

    pub(super) fn get(&mut self, name: &str, now: Instant) -> Option<ResolvedAddresses> {
        let entry = self.entries.get(name)?;
        let is_fresh = now < entry.expires_at
            && !entry
                .invalidation
                .iter()
                .any(InvalidationFlag::is_invalidated);
        is_fresh.then(|| entry.resolved.clone())
    }

    /// Caches an answer, if it may be cached. Its TTL counts from `started_at`, when the lookup began.
    pub(super) fn insert(
        &mut self,
        name: &str,
        lookup: Lookup,
        started_at: Instant,
    ) -> ResolvedAddresses {
        let resolved = ResolvedAddresses {
            addresses: lookup.addresses.into(),
            is_partial: lookup.pending_query.is_some(),
        };
        let ttl = match resolved.addresses.len() {
            count if count > MAX_ADDRESSES => Duration::ZERO,
            count if count == 0 || resolved.is_partial => lookup.ttl.min(MAX_NEGATIVE_TTL),
            _ => lookup.ttl,
        };
        let ttl = ttl.min(self.max_ttl);

        if ttl.is_zero() {
            self.entries.remove(name);
        } else {
            let entry = CacheEntry {
                resolved: resolved.clone(),
                expires_at: add_duration(started_at, ttl),
                invalidation: lookup.invalidation,
            };
            self.entries.insert(name.into(), entry);
        }
        resolved
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }
}

/// A name's addresses, in a form that is cheap to share.
#[derive(Clone)]
pub(super) struct ResolvedAddresses {
    pub(super) addresses: Arc<[IpAddr]>,
    /// Whether the IPv4 or the IPv6 query is unanswered, so that the name may have more addresses.
    pub(super) is_partial: bool,
}

struct CacheEntry {
    resolved: ResolvedAddresses,
    expires_at: Instant,
    invalidation: Option<InvalidationFlag>,
}

const MAX_NAMES: usize = 65_536;
/// An answer with more addresses is used but not cached, which bounds the cache's memory.
const MAX_ADDRESSES: usize = 32;
/// The longest that "no such name", or an answer that lacks one address family, is cached.
const MAX_NEGATIVE_TTL: Duration = Duration::from_secs(5);
