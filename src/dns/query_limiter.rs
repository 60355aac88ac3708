//! Limits the queries of one record type that the nameserver holds for each tenant.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hashlink::LinkedHashMap;
use tokio::time::{Instant, timeout};

use crate::limits::{LimitRules, Limiter, Permit, Resource, Usage};
use crate::runtime::lock;

/// dnsmasq holds an unanswered query for 10 s, even if its sender has stopped waiting.
const UNANSWERED_QUERY_TTL: Duration = Duration::from_secs(11);
/// No timer releases the permits of unanswered queries, so each waiting lookup does so this often.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

type QueryPermit = Arc<Permit<()>>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct QueryKey {
    pub(super) tenant: Option<Arc<str>>,
    pub(super) name: Arc<str>,
}

pub(super) struct QueryLimiter {
    limiter: Limiter<()>,
    /// Each query's permit and when it expires, oldest first.
    unanswered: Mutex<LinkedHashMap<QueryKey, (QueryPermit, Instant)>>,
}

impl QueryLimiter {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            limiter: Limiter::new(LimitRules::new(Resource::Jobs, capacity)),
            unanswered: Mutex::default(),
        }
    }

    /// Waits for a permit. It outlasts its holder unless [`Self::remove_query`] is called.
    pub(super) async fn acquire_permit(&self, key: &QueryKey) -> QueryPermit {
        if let Some(permit) = self.try_acquire_permit(key) {
            return permit;
        }
        let mut permit = self.limiter.create_permit(key.tenant.as_ref(), ());
        let mut acquire = poll_fn(|cx| permit.poll_acquire(cx, Usage::from_units(1)));
        while timeout(EXPIRY_INTERVAL, &mut acquire).await.is_err() {
            self.remove_expired();
        }
        self.insert_query(key, Arc::new(permit))
    }

    pub(super) fn try_acquire_permit(&self, key: &QueryKey) -> Option<QueryPermit> {
        self.remove_expired();
        // A nameserver merges the queries for one name, so a repeated query needs no new permit.
        let repeated = lock(&self.unanswered).remove(key).map(|(permit, _)| permit);
        let permit = repeated.or_else(|| {
            let mut permit = self.limiter.create_permit(key.tenant.as_ref(), ());
            permit.try_grow_to(1).then(|| Arc::new(permit))
        })?;
        Some(self.insert_query(key, permit))
    }

    /// Makes a query's permit end as soon as it is dropped.
    pub(super) fn remove_query(&self, key: &QueryKey) {
        lock(&self.unanswered).remove(key);
    }

    fn insert_query(&self, key: &QueryKey, permit: QueryPermit) -> QueryPermit {
        let entry = (permit.clone(), Instant::now() + UNANSWERED_QUERY_TTL);
        lock(&self.unanswered).insert(key.clone(), entry);
        permit
    }

    fn remove_expired(&self) {
        let (mut unanswered, now) = (lock(&self.unanswered), Instant::now());
        while (unanswered.front()).is_some_and(|(_, (_, expires_at))| *expires_at <= now) {
            unanswered.pop_front();
        }
    }
}
