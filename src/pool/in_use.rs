//! The HTTP/2 connections that are in use or being opened, and the origins that lack HTTP/2.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use hashlink::{DefaultHashBuilder, LruCache};
use tokio::sync::watch;
use tokio::time::Instant;

use super::connection::{PoolKey, PooledConnection};
use super::idle_connections::IdleConnection;
use super::idle_pool::{ConnectionHistory, IdlePool};
use crate::connect::{DialContext, Transport};
use crate::guard::Route;
use crate::limits::Permit;
use crate::protocol::http2::Connection;
use crate::report::{Cause, Phase};
use crate::runtime::{Deadline, lock};
use crate::tls::ALPN_HTTP2;
use crate::url::Origin;

/// How long requests wait for another's handshake. Its caller may have stopped polling it.
const HANDSHAKE_WAIT_TIMEOUT: Duration = Duration::from_secs(2);
/// After waiting for this many other requests' handshakes, a request opens its own connection.
const MAX_HANDSHAKE_WAITS: usize = 3;
const MAX_HTTP1_ORIGINS: usize = 32_768;
/// How long an origin that has sent HTTP_1_1_REQUIRED is not offered HTTP/2.
const HTTP1_REQUIRED_TTL: Duration = Duration::from_secs(3600);

pub(super) struct InUsePool(Arc<Mutex<InUseState>>);

struct InUseState {
    idle: IdlePool,
    /// No group is empty.
    groups: HashMap<PoolKey, ConnectionGroup, DefaultHashBuilder>,
    /// The origins that last chose HTTP/1.1, each with the time until which it requires that.
    http1_origins: LruCache<Origin, Instant>,
}

#[derive(Default)]
struct ConnectionGroup {
    connections: Vec<InUseConnection>,
    handshakes: Vec<PendingHandshake>,
}

struct InUseConnection {
    connection: Arc<Connection>,
    /// The socket is counted once, and not for each request on it.
    _socket_permit: Permit<Origin>,
    open_streams: usize,
    history: ConnectionHistory,
}

/// A request's attempt to open a connection, which other requests may wait for.
#[derive(Clone)]
struct PendingHandshake {
    /// Its sender is dropped when the handshake ends, in any way.
    finished: watch::Receiver<()>,
    expires_at: Instant,
    /// The requests that expect to use the connection, including the one that opens it.
    request_count: usize,
}

/// The result of one attempt to check out a stream.
enum StreamCheckout {
    Ready(StreamPermit),
    /// Wait for another request's handshake, and then check out again.
    Wait(PendingHandshake),
    /// Dial, and offer HTTP/2. Other requests wait for as long as the guard is held.
    Dial(Option<HandshakeGuard>),
    /// The origin has asked not to be offered HTTP/2.
    DialHttp1,
}

/// The connections that a request may use after it has failed on one.
#[derive(Clone, Copy)]
pub(super) struct ConnectionFilter {
    opened_since: Instant,
    max_request_count: u32,
}

impl ConnectionFilter {
    pub(super) fn exclude_all() -> Self {
        Self {
            opened_since: Instant::now(),
            max_request_count: 0,
        }
    }
}

impl InUsePool {
    pub(super) fn new(idle: IdlePool) -> Self {
        Self(Arc::new(Mutex::new(InUseState {
            idle,
            groups: HashMap::default(),
            http1_origins: LruCache::new(MAX_HTTP1_ORIGINS),
        })))
    }

    /// Reserves a stream on a connection whose peer is in `route`. If the request has to dial
    /// instead, this sets its ALPN protocols, and returns any guard that others wait for.
    pub(super) async fn checkout_stream(
        &self,
        route: &Route,
        filter: Option<ConnectionFilter>,
        context: &mut DialContext<'_>,
    ) -> Result<Result<StreamPermit, Option<HandshakeGuard>>, Cause> {
        let mut wait_count = 0;
        loop {
            let may_wait = wait_count < MAX_HANDSHAKE_WAITS;
            let mut handshake = match self.try_checkout(route, filter, may_wait, context) {
                StreamCheckout::Ready(stream) => return Ok(Ok(stream)),
                StreamCheckout::Wait(handshake) => handshake,
                StreamCheckout::Dial(guard) => {
                    context.options.alpn = Some(ALPN_HTTP2);
                    return Ok(Err(guard));
                }
                StreamCheckout::DialHttp1 => return Ok(Err(None)),
            };
            context.recorder.enter_phase(Phase::Connect);
            let mut wait_deadline = Deadline::at(handshake.expires_at);
            let wait = Box::pin(wait_deadline.run(handshake.finished.changed()));
            context.deadline.run(wait).await?.ok();
            wait_count += 1;
        }
    }

    fn try_checkout(
        &self,
        route: &Route,
        filter: Option<ConnectionFilter>,
        may_wait: bool,
        context: &DialContext<'_>,
    ) -> StreamCheckout {
        let key = create_http2_key(route.origin(), context);
        let (state, now) = (&mut *lock(&self.0), Instant::now());
        let group = state.groups.get_mut(&key);
        for in_use in group.into_iter().flat_map(|group| &mut group.connections) {
            let meta = in_use.connection.meta();
            if in_use.has_capacity(filter)
                && now < state.idle.get_connection_expiry(meta)
                && route.contains_peer(meta.peer)
            {
                return StreamCheckout::Ready(self.open_stream(in_use, key, now));
            }
        }
        if filter.is_none()
            && let Some((PooledConnection::Http2(connection), history)) =
                state.idle.checkout_connection(route, &key)
        {
            return StreamCheckout::Ready(self.insert(state, connection, history, context));
        }

        match state.http1_origins.get(route.origin()) {
            Some(&required_until) if now < required_until => StreamCheckout::DialHttp1,
            None if may_wait => self.join_or_start_handshake(state, key, filter),
            // If each request needs its own connection, waiting would only delay it.
            _ => StreamCheckout::Dial(None),
        }
    }

    /// Records that a server chose HTTP/1.1 in the TLS handshake.
    pub(super) fn record_http1_origin(&self, origin: &Origin) {
        let origins = &mut lock(&self.0).http1_origins;
        if !origins.contains_key(origin) {
            origins.insert(origin.clone(), Instant::now());
        }
    }

    /// Starts HTTP/2 on a new connection, and makes it available to other requests.
    pub(super) async fn open_connection(
        &self,
        transport: Transport,
        handshake: Option<HandshakeGuard>,
        context: &mut DialContext<'_>,
    ) -> Result<StreamPermit, Cause> {
        let (connection, driver) = context.deadline.run(Connection::open(transport)).await??;
        let (mut state, origin) = (lock(&self.0), &connection.meta().origin);
        if (state.http1_origins.peek(origin)).is_some_and(|&until| until <= Instant::now()) {
            state.http1_origins.remove(origin);
        }
        let stream = self.insert(&mut state, connection, Default::default(), context);
        drop(state);
        driver.spawn(handshake);
        Ok(stream)
    }

    fn join_or_start_handshake(
        &self,
        state: &mut InUseState,
        key: PoolKey,
        filter: Option<ConnectionFilter>,
    ) -> StreamCheckout {
        let (group, now) = (state.groups.entry(key.clone()).or_default(), Instant::now());
        // Until a connection shows how many streams the server allows, one handshake is for all.
        let limits = (group.connections.iter()).filter_map(|it| it.connection.stream_limit());
        let limit = limits
            .filter(|&limit| limit > 0)
            .max()
            .unwrap_or(usize::MAX);
        let limit = filter.map_or(limit, |it| limit.min(it.max_request_count as usize));
        let mut handshakes = group.handshakes.iter_mut();
        if let Some(handshake) =
            handshakes.find(|it| it.request_count < limit && now < it.expires_at)
        {
            handshake.request_count += 1;
            return StreamCheckout::Wait(handshake.clone());
        }

        let (sender, finished) = watch::channel(());
        group.handshakes.push(PendingHandshake {
            finished,
            expires_at: now + HANDSHAKE_WAIT_TIMEOUT,
            request_count: 1,
        });
        let state = Arc::downgrade(&self.0);
        StreamCheckout::Dial(Some(HandshakeGuard { state, key, sender }))
    }

    /// Lists a connection as in use, and opens its first stream.
    fn insert(
        &self,
        state: &mut InUseState,
        connection: Arc<Connection>,
        history: ConnectionHistory,
        context: &DialContext<'_>,
    ) -> StreamPermit {
        let key = create_http2_key(&connection.meta().origin, context);
        let limiter = &context.dialer.socket_limiter;
        let mut socket_permit = limiter.create_permit(context.options.tenant, key.origin.clone());
        socket_permit.set_units(1);
        let mut in_use = InUseConnection {
            connection,
            _socket_permit: socket_permit,
            open_streams: 0,
            history,
        };
        let stream = self.open_stream(&mut in_use, key.clone(), Instant::now());
        let group = state.groups.entry(key).or_default();
        group.connections.push(in_use);
        stream
    }

    fn open_stream(
        &self,
        in_use: &mut InUseConnection,
        key: PoolKey,
        now: Instant,
    ) -> StreamPermit {
        let history = mem::take(&mut in_use.history);
        in_use.history.request_count = history.request_count.saturating_add(1);
        in_use.open_streams += 1;
        StreamPermit {
            state: self.0.clone(),
            key,
            connection: in_use.connection.clone(),
            history,
            acquired_at: now,
        }
    }
}

fn create_http2_key(origin: &Origin, context: &DialContext<'_>) -> PoolKey {
    let mut key = PoolKey::new(origin, &context.options);
    key.http2_tenant = Some(context.options.tenant.cloned());
    key
}

impl InUseState {
    /// Changes a group, and removes it if that leaves it empty.
    fn update_group<T>(
        &mut self,
        key: &PoolKey,
        update: impl FnOnce(&mut ConnectionGroup) -> T,
    ) -> Option<T> {
        let group = self.groups.get_mut(key)?;
        let output = update(group);
        if group.connections.is_empty() && group.handshakes.is_empty() {
            self.groups.remove(key);
        }
        Some(output)
    }
}

impl InUseConnection {
    fn has_capacity(&self, filter: Option<ConnectionFilter>) -> bool {
        // Before the server has sent its limit, only the request that dialed is sent.
        self.open_streams < self.connection.stream_limit().unwrap_or(1)
            && filter.is_none_or(|filter| {
                self.connection.meta().opened_at >= filter.opened_since
                    && self.history.request_count < filter.max_request_count
            })
    }
}

/// Dropping it ends a [`PendingHandshake`], so that the requests that wait for it continue.
pub(super) struct HandshakeGuard {
    /// Weak, because a connection's task holds this guard, and must end with the client.
    state: Weak<Mutex<InUseState>>,
    key: PoolKey,
    sender: watch::Sender<()>,
}

impl Drop for HandshakeGuard {
    fn drop(&mut self) {
        if let Some(state) = self.state.upgrade() {
            let finished = self.sender.subscribe();
            lock(&state).update_group(&self.key, |group| {
                (group.handshakes).retain(|it| !it.finished.same_channel(&finished));
            });
        }
    }
}

/// One of a connection's streams. Dropping the last moves the connection to the idle pool.
pub(super) struct StreamPermit {
    state: Arc<Mutex<InUseState>>,
    pub(super) key: PoolKey,
    pub(super) connection: Arc<Connection>,
    pub(super) history: ConnectionHistory,
    acquired_at: Instant,
}

impl StreamPermit {
    /// Returns the connections that the request may use now that this one has failed it.
    ///
    /// Servers limit the requests on a connection, and a request is sent again only once. So it
    /// stays well within the count that this server is known to accept.
    pub(super) fn create_filter(&self) -> ConnectionFilter {
        ConnectionFilter {
            opened_since: self.acquired_at,
            max_request_count: self.connection.response_count() / 2,
        }
    }

    pub(super) fn require_http1(&self) {
        let required_until = Instant::now() + HTTP1_REQUIRED_TTL;
        (lock(&self.state).http1_origins).insert(self.key.origin.clone(), required_until);
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        // Held until the idle pool has the connection, so that a request always finds it.
        let mut state = lock(&self.state);
        let unused = state.update_group(&self.key, |group| {
            let connections = &mut group.connections;
            let index = (connections.iter())
                .position(|it| Arc::ptr_eq(&it.connection, &self.connection))?;
            connections[index].open_streams -= 1;
            (connections[index].open_streams == 0).then(|| connections.remove(index))
        });
        if let Some(unused) = unused.flatten()
            && unused.connection.stream_limit() != Some(0)
        {
            let (key, tenant) = (self.key.clone(), self.key.http2_tenant.clone().flatten());
            let connection = PooledConnection::Http2(unused.connection);
            let idle = IdleConnection::new(connection, key, tenant, unused.history.request_count);
            state.idle.insert(idle, None);
        }
    }
}
