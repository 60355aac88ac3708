//! A segmented LRU cache with a limit in bytes, in which new entries cannot evict protected ones.

use std::hash::Hash;

use hashlink::LruCache;
use rustls_pki_types::UnixTime;

/// The protected segment may fill three quarters of `max_bytes`. Eviction removes the least
/// recently used entry of the probationary segment, which has the remaining capacity.
pub(super) struct SegmentedLru<K, V> {
    protected: Segment<K, V>,
    probationary: Segment<K, V>,
    max_bytes: usize,
}

pub(super) struct Entry<V> {
    pub(super) value: V,
    pub(super) size_bytes: usize,
    /// Whether the entry goes into the protected segment when that has capacity.
    pub(super) is_promoted: bool,
    pub(super) last_used: UnixTime,
}

impl<K: Hash + Eq, V> SegmentedLru<K, V> {
    pub(super) fn new(max_bytes: usize) -> Self {
        let create_segment = || Segment {
            entries: LruCache::new_unbounded(),
            size_bytes: 0,
        };
        Self {
            protected: create_segment(),
            probationary: create_segment(),
            max_bytes,
        }
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.protected.size_bytes + self.probationary.size_bytes
    }

    pub(super) fn remove(&mut self, key: &K) -> Option<(K, Entry<V>)> {
        self.protected
            .remove(key)
            .or_else(|| self.probationary.remove(key))
    }

    /// Inserts an entry for `key`, which must not be in the cache.
    pub(super) fn insert(&mut self, key: K, entry: Entry<V>, now: UnixTime) {
        let is_idle =
            |entry: &Entry<V>| entry.last_used.as_secs() + MAX_IDLE_SECONDS < now.as_secs();
        while let Some((key, idle_entry)) = self.protected.remove_lru_if(is_idle) {
            self.probationary.insert(key, idle_entry);
        }
        let has_capacity = self.protected.size_bytes + entry.size_bytes <= self.max_bytes / 4 * 3;
        if entry.is_promoted && has_capacity {
            self.protected.insert(key, entry);
        } else {
            self.probationary.insert(key, entry);
        }
        while self.size_bytes() > self.max_bytes
            && self.probationary.remove_lru_if(|_| true).is_some()
        {}
    }
}

struct Segment<K, V> {
    entries: LruCache<K, Entry<V>>,
    size_bytes: usize,
}

impl<K: Hash + Eq, V> Segment<K, V> {
    fn insert(&mut self, key: K, entry: Entry<V>) {
        self.size_bytes += entry.size_bytes;
        self.entries.insert(key, entry);
    }

    fn remove(&mut self, key: &K) -> Option<(K, Entry<V>)> {
        let (key, entry) = self.entries.remove_entry(key)?;
        self.size_bytes -= entry.size_bytes;
        Some((key, entry))
    }

    fn remove_lru_if(&mut self, predicate: impl Fn(&Entry<V>) -> bool) -> Option<(K, Entry<V>)> {
        self.entries
            .iter()
            .next()
            .filter(|(_, entry)| predicate(entry))?;
        let (key, entry) = self.entries.remove_lru()?;
        self.size_bytes -= entry.size_bytes;
        Some((key, entry))
    }
}

/// A protected entry that is unused for longer is demoted to the probationary segment.
const MAX_IDLE_SECONDS: u64 = 3600;
