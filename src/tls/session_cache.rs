//! A cache of TLS sessions for thousands of hosts, with a limit on its memory.
//!
//! A session holds a ticket and a certificate chain. The server chooses their sizes, and rustls
//! does not report them. So a session's size is counted as the bytes that its connection had
//! received when the session arrived, which is an upper bound.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustls::NamedGroup;
use rustls::client::{ClientSessionStore, Tls12ClientSessionValue, Tls13ClientSessionValue};
use rustls_pki_types::{ServerName, UnixTime};

use super::segmented_lru::{Entry, SegmentedLru};
use super::trust_store::{TlsConfigId, TrustStore};
use super::verifier::HostVerifier;
use crate::runtime::lock;

/// The TLS sessions of one client. A host's entry is promoted once it has resumed a session.
pub(crate) struct SessionCache(Mutex<SegmentedLru<SessionKey, Box<HostSessions>>>);

impl SessionCache {
    pub(crate) fn new() -> Self {
        Self::with_max_bytes(MAX_CACHE_BYTES)
    }

    pub(super) fn with_max_bytes(max_bytes: usize) -> Self {
        Self(Mutex::new(SegmentedLru::new(max_bytes)))
    }

    pub(crate) fn size_bytes(&self) -> usize {
        lock(&self.0).size_bytes()
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct SessionKey(TlsConfigId, ServerName<'static>);

struct HostSessions {
    verifier: Arc<HostVerifier>,
    kx_hint: Option<NamedGroup>,
    tls12: Option<SizedSession<Tls12ClientSessionValue>>,
    /// Newest first.
    tls13: [Option<SizedSession<Tls13ClientSessionValue>>; TICKETS_PER_HOST],
}

impl HostSessions {
    fn size_bytes(&self) -> usize {
        let tls12 = self.tls12.iter().map(|session| session.size_bytes);
        let tls13 = self.tls13.iter().flatten().map(|ticket| ticket.size_bytes);
        HOST_OVERHEAD_BYTES + tls12.chain(tls13).sum::<usize>()
    }
}

struct SizedSession<T> {
    session: T,
    size_bytes: usize,
    /// An upper bound on the certificate chain's size. A resumed connection inherits the chain
    /// without receiving it again, so this is added to the size of its sessions.
    chain_bytes: usize,
}

/// One connection's view of the cache: a single host under a single identity.
pub(super) struct SessionStore {
    cache: Arc<SessionCache>,
    key: SessionKey,
    pub(super) verifier: Arc<HostVerifier>,
    /// Keeps the verifier's roots alive for as long as the connection.
    _trust_store: Arc<TrustStore>,
    opened_at: UnixTime,
    initial_verification_count: u64,
    received_bytes: Arc<AtomicUsize>,
    inherited_bytes: AtomicUsize,
}

impl SessionStore {
    /// Finds or creates the host's entry. If its verifier has expired, the verifier is replaced and
    /// the sessions are dropped.
    pub(super) fn new(
        cache: Arc<SessionCache>,
        trust_store: &Arc<TrustStore>,
        name: ServerName<'static>,
        received_bytes: Arc<AtomicUsize>,
        now: UnixTime,
    ) -> Self {
        let key = SessionKey(trust_store.identity, name);
        let mut hosts = lock(&cache.0);
        let mut entry = match hosts.remove(&key).map(|(_, entry)| entry) {
            Some(entry) if !entry.value.verifier.is_expired(now) => entry,
            expired => Entry {
                value: Box::new(HostSessions {
                    verifier: Arc::new(HostVerifier::new(trust_store, now)),
                    kx_hint: expired.as_ref().and_then(|entry| entry.value.kx_hint),
                    tls12: None,
                    tls13: Default::default(),
                }),
                size_bytes: HOST_OVERHEAD_BYTES,
                is_promoted: expired.is_some_and(|entry| entry.is_promoted),
                last_used: now,
            },
        };
        entry.last_used = now;
        let verifier = entry.value.verifier.clone();
        hosts.insert(key.clone(), entry, now);
        drop(hosts);
        Self {
            cache,
            key,
            initial_verification_count: verifier.verification_count(),
            verifier,
            _trust_store: trust_store.clone(),
            opened_at: now,
            received_bytes,
            inherited_bytes: AtomicUsize::new(0),
        }
    }

    /// Updates the host's entry, unless that was evicted or got a new verifier after this
    /// connection opened.
    fn update_entry<T>(
        &self,
        update: impl FnOnce(&mut Entry<Box<HostSessions>>) -> T,
    ) -> Option<T> {
        let mut hosts = lock(&self.cache.0);
        let (key, mut entry) = hosts.remove(&self.key)?;
        let output = Arc::ptr_eq(&entry.value.verifier, &self.verifier).then(|| update(&mut entry));
        // Counting the peak size reserves capacity for the replacement of a used ticket.
        entry.size_bytes = entry.size_bytes.max(entry.value.size_bytes());
        hosts.insert(key, entry, self.opened_at);
        output
    }

    fn store_session(&self, store: impl FnOnce(&mut HostSessions)) {
        // If no certificate was verified since this connection opened, its handshake was resumed.
        let is_resumed = self.verifier.verification_count() == self.initial_verification_count;
        self.update_entry(|entry| {
            entry.is_promoted |= is_resumed;
            store(&mut entry.value);
        });
    }

    /// Returns `None` if the session exceeds `MAX_SESSION_BYTES`.
    fn measure_session<T>(&self, session: T) -> Option<SizedSession<T>> {
        let received_bytes = self.received_bytes.load(Relaxed);
        let inherited_bytes = self.inherited_bytes.load(Relaxed);
        let size_bytes = received_bytes.saturating_add(inherited_bytes);
        (size_bytes <= MAX_SESSION_BYTES).then_some(SizedSession {
            session,
            size_bytes,
            chain_bytes: received_bytes.max(inherited_bytes),
        })
    }
}

impl ClientSessionStore for SessionStore {
    fn set_kx_hint(&self, _: ServerName<'static>, group: NamedGroup) {
        self.update_entry(|entry| entry.value.kx_hint = Some(group));
    }

    fn kx_hint(&self, _: &ServerName<'_>) -> Option<NamedGroup> {
        self.update_entry(|entry| entry.value.kx_hint)?
    }

    fn set_tls12_session(&self, _: ServerName<'static>, session: Tls12ClientSessionValue) {
        self.store_session(|host| host.tls12 = self.measure_session(session));
    }

    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        self.update_entry(|entry| {
            let cached = entry.value.tls12.as_ref()?;
            self.inherited_bytes.store(cached.chain_bytes, Relaxed);
            Some(cached.session.clone())
        })?
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {
        self.update_entry(|entry| entry.value.tls12 = None);
    }

    fn insert_tls13_ticket(&self, _: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        if let Some(ticket) = self.measure_session(ticket) {
            self.store_session(|host| {
                host.tls13.rotate_right(1);
                host.tls13[0] = Some(ticket);
            });
        }
    }

    fn take_tls13_ticket(&self, _: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        let ticket =
            self.update_entry(|entry| entry.value.tls13.iter_mut().find_map(Option::take))??;
        self.inherited_bytes.store(ticket.chain_bytes, Relaxed);
        Some(ticket.session)
    }
}

impl fmt::Debug for SessionStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionStore").finish_non_exhaustive()
    }
}

const MAX_CACHE_BYTES: usize = 64 << 20;
/// The size counted for each host's key, verifier and the fixed parts of its sessions.
const HOST_OVERHEAD_BYTES: usize = 1024;
/// A larger session is not cached, so that one host cannot evict many others.
const MAX_SESSION_BYTES: usize = 64 << 10;
const TICKETS_PER_HOST: usize = 2;
