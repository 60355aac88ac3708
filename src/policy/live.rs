use std::mem;
use std::sync::{Arc, PoisonError, RwLock};

use super::Policy;

/// A policy that can be replaced while clients are using it.
///
/// Give it to [`ClientBuilder::live_policy`](crate::ClientBuilder::live_policy), and keep it where
/// only the operator's code can reach it: a [`Client`](crate::Client) never gives it back. Clones
/// refer to the same policy. [The policy page](crate::manual::policy) has an example.
#[derive(Clone, Debug, Default)]
pub struct LivePolicy(Arc<RwLock<Arc<Policy>>>);

impl LivePolicy {
    /// Starts with `policy`.
    pub fn new(policy: Policy) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(policy))))
    }

    /// Replaces the policy, whether the new one allows more or less than the old.
    ///
    /// Every handle uses it from its next request, redirect or retry, on reused connections too. So
    /// does a request that is still waiting in a queue or for DNS. A request that has already
    /// passed its check is not interrupted, and neither is a connection that a
    /// [`Connector`](crate::Connector) has handed out. The pool and the caches are kept.
    pub fn replace(&self, policy: Policy) {
        let mut current = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let old = mem::replace(&mut *current, Arc::new(policy));
        // Freeing a large policy takes a while, so release the lock first.
        drop((current, old));
    }

    pub(crate) fn current(&self) -> Arc<Policy> {
        let current = self.0.read().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(&current)
    }
}
