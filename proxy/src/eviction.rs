//! Selects the connections to close when a listener has too many. Only a connection that holds no
//! permit is a candidate, whatever it sends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::sync::lock;

/// The eviction candidates of one listener.
#[derive(Default)]
pub(crate) struct EvictionQueue {
    /// Indexed by [`Group`].
    groups: Mutex<[Candidates; 2]>,
}

/// Ordered by when each connection became a candidate, and then by its ID.
type Candidates = BTreeMap<(Instant, u64), Arc<Notify>>;

#[derive(Clone, Copy)]
enum Group {
    /// The connection has held a permit, and is between requests.
    Idle,
    /// The connection has never held a permit.
    Unauthenticated,
}

impl EvictionQueue {
    pub(crate) fn count_candidates(&self) -> usize {
        lock(&self.groups).iter().map(BTreeMap::len).sum()
    }

    /// Notifies the oldest candidate of the larger group, so that neither group can displace the
    /// other. Its task closes it, unless it is younger than `MIN_CANDIDATE_AGE`.
    ///
    /// `overload_duration` is how long the listener has been overloaded. A burst of clients may all
    /// connect before any of them sends, so at first only an older candidate is notified.
    pub(crate) fn request_eviction(&self, overload_duration: Duration) {
        let groups = lock(&self.groups);
        let larger = groups.iter().max_by_key(|group| group.len());
        if let Some(((since, _), notifier)) = larger.and_then(BTreeMap::first_key_value)
            && since.elapsed().max(overload_duration) >= BURST_DURATION
        {
            notifier.notify_one();
        }
    }
}

/// One connection's entry in an [`EvictionQueue`]. It is removed on drop.
pub(crate) struct EvictionEntry {
    queue: Arc<EvictionQueue>,
    id: u64,
    notifier: Arc<Notify>,
    /// The connection's group and when it joined that group, or `None` while it holds a permit.
    position: Mutex<Option<(Group, Instant)>>,
}

impl EvictionEntry {
    /// `id` must be unique within `queue`.
    pub(crate) fn new(queue: Arc<EvictionQueue>, id: u64) -> Self {
        let entry = Self {
            queue,
            id,
            notifier: Arc::default(),
            position: Mutex::default(),
        };
        entry.set_group(Some(Group::Unauthenticated));
        entry
    }

    pub(crate) fn mark_active(&self) {
        self.set_group(None);
    }

    pub(crate) fn mark_idle(&self) {
        self.set_group(Some(Group::Idle));
    }

    /// Returns when the connection must be closed. Call it on the task that serves the connection,
    /// so that no request can begin between the check and the close.
    pub(crate) async fn wait_for_eviction(&self) {
        loop {
            self.notifier.notified().await;
            if lock(&self.position).is_some_and(|(_, since)| since.elapsed() >= MIN_CANDIDATE_AGE) {
                return;
            }
        }
    }

    fn set_group(&self, group: Option<Group>) {
        let (mut position, mut groups) = (lock(&self.position), lock(&self.queue.groups));
        if let Some((group, since)) = *position {
            groups[group as usize].remove(&(since, self.id));
        }
        *position = group.map(|group| (group, Instant::now()));
        if let Some((group, since)) = *position {
            groups[group as usize].insert((since, self.id), self.notifier.clone());
        }
    }
}

impl Drop for EvictionEntry {
    fn drop(&mut self) {
        self.set_group(None);
    }
}

/// The time that a new client has to send its request, however many others connect after it.
const MIN_CANDIDATE_AGE: Duration = Duration::from_millis(100);
/// That time at the start of an overload. It would drain a long listen backlog too slowly.
const BURST_DURATION: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use tokio::time::{advance, timeout};

    use super::*;

    async fn is_evicted(entry: &EvictionEntry) -> bool {
        entry.queue.request_eviction(BURST_DURATION);
        let eviction = timeout(Duration::ZERO, entry.wait_for_eviction());
        eviction.await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn candidate_is_evicted_only_after_min_age() {
        let entry = EvictionEntry::new(Arc::default(), 0);
        assert!(!is_evicted(&entry).await);
        advance(MIN_CANDIDATE_AGE).await;
        assert!(is_evicted(&entry).await);
    }

    #[tokio::test(start_paused = true)]
    async fn request_that_begins_after_notification_cancels_eviction() {
        let entry = EvictionEntry::new(Arc::default(), 0);
        advance(MIN_CANDIDATE_AGE).await;
        entry.queue.request_eviction(BURST_DURATION);
        entry.mark_active();
        assert!(!is_evicted(&entry).await);
    }

    #[tokio::test(start_paused = true)]
    async fn new_overload_evicts_only_after_burst_duration() {
        let entry = EvictionEntry::new(Arc::default(), 0);
        for is_expected in [false, true] {
            advance(BURST_DURATION / 2).await;
            entry.queue.request_eviction(Duration::ZERO);
            let eviction = timeout(Duration::ZERO, entry.wait_for_eviction());
            assert_eq!(eviction.await.is_ok(), is_expected);
        }
    }

    #[test]
    fn entry_is_removed_on_drop() {
        let queue = Arc::<EvictionQueue>::default();
        let entries = [0, 1, 2].map(|id| EvictionEntry::new(queue.clone(), id));
        entries[0].mark_active();
        entries[1].mark_idle();
        assert_eq!(queue.count_candidates(), 2);
        drop(entries);
        assert_eq!(queue.count_candidates(), 0);
    }
}
