//! The idle connections, indexed by key and by age, and the choice of which to evict.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::task::Wake;

use hashlink::DefaultHashBuilder;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::connection::{PoolKey, PooledConnection};
use super::keep_alive::IdleState;

/// When the pool is full, one eviction in this many takes the tenant's oldest connection.
const OLDEST_EVICTION_PERIOD: usize = 16;

pub(super) struct IdleConnection {
    pub(super) connection: PooledConnection,
    pub(super) key: PoolKey,
    /// The tenant of its last request.
    tenant: Option<Arc<str>>,
    pub(super) request_count: u32,
    pub(super) idle_since: Instant,
    pub(super) expires_at: Instant,
    /// The server sent its timeout in `Keep-Alive`, and `expires_at` allows for it.
    pub(super) has_announced_timeout: bool,
    /// Set once the idle task watches the connection.
    pub(super) readiness: Option<Arc<ReadinessWaker>>,
}

/// Records when input first arrives on an idle connection, and notifies the idle task.
pub(super) struct ReadinessWaker(pub(super) OnceLock<Instant>, pub(super) Arc<Notify>);

impl Wake for ReadinessWaker {
    fn wake(self: Arc<Self>) {
        self.0.get_or_init(Instant::now);
        self.1.notify_one();
    }
}

impl IdleConnection {
    pub(super) fn new(
        connection: PooledConnection,
        key: PoolKey,
        tenant: Option<Arc<str>>,
        request_count: u32,
    ) -> Self {
        let now = Instant::now();
        Self {
            connection,
            key,
            tenant,
            request_count,
            idle_since: now,
            expires_at: now,
            has_announced_timeout: false,
            readiness: None,
        }
    }

    pub(super) fn get_state_at(&self, now: Instant) -> IdleState {
        IdleState {
            idle_time: now - self.idle_since,
            request_count: self.request_count,
            round_trip: self.connection.meta().round_trip,
        }
    }
}

/// Each connection gets a new, higher id whenever it is inserted.
#[derive(Default)]
pub(super) struct IdleConnections {
    pub(super) by_id: BTreeMap<u64, IdleConnection>,
    /// Oldest first. No list is empty.
    by_key: HashMap<PoolKey, Vec<u64>, DefaultHashBuilder>,
    /// No count is zero.
    pub(super) tenant_counts: HashMap<Option<Arc<str>>, usize, DefaultHashBuilder>,
    next_id: u64,
    eviction_count: usize,
}

impl IdleConnections {
    /// Adds a connection. If that exceeds `max_per_key` or `max`, evicts one and returns it.
    pub(super) fn insert(
        &mut self,
        idle: IdleConnection,
        max_per_key: usize,
        max: usize,
    ) -> Option<IdleConnection> {
        let (id, tenant) = (self.next_id, idle.tenant.clone());
        self.next_id += 1;
        *self.tenant_counts.entry(tenant.clone()).or_default() += 1;
        let same_key = self.by_key.entry(idle.key.clone()).or_default();
        same_key.push(id);
        self.by_id.insert(id, idle);

        let evicted = match same_key.len() > max_per_key {
            true => same_key[0],
            false if self.by_id.len() > max => self.select_eviction_candidate(&tenant)?,
            false => return None,
        };
        self.remove(evicted)
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<IdleConnection> {
        let idle = self.by_id.remove(&id)?;
        match self.tenant_counts.get_mut(&idle.tenant)? {
            1 => _ = self.tenant_counts.remove(&idle.tenant),
            count => *count -= 1,
        }
        let same_key = self.by_key.get_mut(&idle.key)?;
        same_key.remove(same_key.binary_search(&id).ok()?);
        if same_key.is_empty() {
            self.by_key.remove(&idle.key);
        }
        Some(idle)
    }

    pub(super) fn remove_all(&mut self, ids: Vec<u64>) -> Vec<IdleConnection> {
        ids.into_iter().filter_map(|id| self.remove(id)).collect()
    }

    /// Removes the oldest connections until at most `max_count` are left.
    pub(super) fn truncate(&mut self, max_count: usize) -> Vec<IdleConnection> {
        let excess = self.by_id.len().saturating_sub(max_count);
        self.remove_all(self.by_id.keys().take(excess).copied().collect())
    }

    /// The connections for one key, newest first.
    pub(super) fn iter_by_key(
        &self,
        key: &PoolKey,
    ) -> impl Iterator<Item = (u64, &IdleConnection)> {
        let ids = self.by_key.get(key).into_iter().flatten().rev();
        ids.map(|id| (*id, &self.by_id[id]))
    }

    /// Selects a connection of the tenant that has the most, so that one tenant cannot evict the
    /// others' connections.
    ///
    /// If the oldest were always evicted, a sender that cycles through more hosts than fit would
    /// never reuse any. So this usually selects the newest one that has not been reused.
    fn select_eviction_candidate(&mut self, new_tenant: &Option<Arc<str>>) -> Option<u64> {
        let counts = self.tenant_counts.iter();
        let (tenant, _) = counts.max_by_key(|&(tenant, count)| (count, tenant == new_tenant))?;
        let mut candidates = self.by_id.iter().filter(|(_, idle)| idle.tenant == *tenant);
        self.eviction_count += 1;
        let never_reused = match self.eviction_count.is_multiple_of(OLDEST_EVICTION_PERIOD) {
            true => None,
            false => candidates.clone().rfind(|(_, it)| it.request_count == 1),
        };
        Some(*never_reused.or_else(|| candidates.next())?.0)
    }
}
