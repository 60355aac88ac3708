//! Lookups in progress, each shared by one tenant's requests for one name on one runtime.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};

use tokio::runtime::{self, Handle};
use tokio::sync::watch;

use super::cache::ResolvedAddresses;
use super::query_limiter::QueryKey;
use crate::runtime::{OwnedTask, lock};

#[derive(Clone, Default)]
pub(super) struct PendingLookups(Arc<Mutex<HashMap<LookupKey, Weak<PendingLookup>>>>);

#[derive(Clone, PartialEq, Eq, Hash)]
struct LookupKey {
    /// A task and its sockets work only while their own runtime is running.
    runtime: runtime::Id,
    query: QueryKey,
    requires_aaaa: bool,
}

impl PendingLookups {
    /// Joins the matching lookup if it has no result yet, or else starts `run_lookup` as a new one.
    pub(super) fn join_or_start<F: Future<Output = ()> + Send + 'static>(
        &self,
        query: QueryKey,
        requires_aaaa: bool,
        run_lookup: impl FnOnce(watch::Sender<LookupState>) -> F,
    ) -> LookupWaiter {
        let key = LookupKey {
            runtime: Handle::current().id(),
            query,
            requires_aaaa,
        };
        // Dropping a lookup takes the lock, so this variable must be dropped after the lock guard.
        let existing;
        let mut lookups = lock(&self.0);
        existing = lookups.get(&key).and_then(Weak::upgrade);
        if let Some(lookup) = existing.as_ref().filter(|lookup| lookup.is_joinable()) {
            return LookupWaiter(lookup.clone());
        }

        let (sender, state) = watch::channel(LookupState::New);
        let lookup = Arc::new(PendingLookup {
            lookups: self.clone(),
            key: key.clone(),
            state,
            _task: OwnedTask::spawn(run_lookup(sender)),
        });
        lookups.insert(key, Arc::downgrade(&lookup));
        LookupWaiter(lookup)
    }
}

/// One request's interest in a lookup. The lookup ends when its last waiter is dropped.
pub(super) struct LookupWaiter(Arc<PendingLookup>);

impl LookupWaiter {
    /// Returns the first state for which `condition` holds, or `None` if the lookup ends first.
    pub(super) async fn wait_until(
        &self,
        condition: impl FnMut(&LookupState) -> bool,
    ) -> Option<LookupState> {
        Some(self.0.state.clone().wait_for(condition).await.ok()?.clone())
    }

    /// Returns all the addresses once one is not in `known`, or `None` if the lookup adds none.
    pub(super) async fn wait_for_new_addresses(self, known: &[IpAddr]) -> Option<Arc<[IpAddr]>> {
        let known: HashSet<_> = known.iter().collect();
        let get_if_new = |state: &LookupState| match state {
            LookupState::Resolved(resolved, _) => Some(resolved.addresses.clone())
                .filter(|all| all.iter().any(|ip| !known.contains(ip))),
            _ => None,
        };
        get_if_new(&self.wait_until(|state| get_if_new(state).is_some()).await?)
    }
}

#[derive(Clone)]
pub(super) enum LookupState {
    /// Its task has not run yet.
    New,
    Queued,
    Started,
    /// The addresses so far, which may lack one family, and whether the AAAA query was deferred.
    Resolved(ResolvedAddresses, bool),
    Failed(Arc<io::Error>),
}

impl LookupState {
    pub(super) fn has_result(&self) -> bool {
        matches!(self, Self::Resolved(..) | Self::Failed(_))
    }
}

struct PendingLookup {
    lookups: PendingLookups,
    key: LookupKey,
    state: watch::Receiver<LookupState>,
    _task: OwnedTask,
}

impl PendingLookup {
    /// A request may not join once there is a result, because only the cache knows its expiry.
    fn is_joinable(&self) -> bool {
        self.state.has_changed().is_ok() && !self.state.borrow().has_result()
    }
}

impl Drop for PendingLookup {
    fn drop(&mut self) {
        let mut lookups = lock(&self.lookups.0);
        // A newer lookup may have the same key.
        if (lookups.get(&self.key)).is_some_and(|lookup| lookup.strong_count() == 0) {
            lookups.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn lookup_is_shared_until_its_result_and_removed_on_drop() {
        let lookups = PendingLookups::default();
        let join = |message: &'static str| {
            let key = QueryKey {
                tenant: None,
                name: "a".into(),
            };
            lookups.join_or_start(key, false, move |state| async move {
                state.send_replace(LookupState::Failed(Arc::new(io::Error::other(message))));
                pending().await
            })
        };
        let get_message =
            async |waiter: &LookupWaiter| match waiter.wait_until(LookupState::has_result).await {
                Some(LookupState::Failed(error)) => error.to_string(),
                _ => panic!("the lookup did not fail"),
            };

        let (first, second) = (join("first"), join("second"));
        assert_eq!(get_message(&second).await, "first");
        let late = join("late");
        assert_eq!(get_message(&late).await, "late");

        drop((first, second));
        assert_eq!(lock(&lookups.0).len(), 1);
        drop(late);
        assert_eq!(lock(&lookups.0).len(), 0);
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    }
}
