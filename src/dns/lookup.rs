//! The `Resolve` trait and its result, `Lookup`.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, io};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

/// A DNS resolver that a client can use instead of the system's nameservers.
///
/// The policy, the cache and the deadline apply to its answers as they do to the system's. To
/// override only a few names, wrap a [`SystemResolver`](super::SystemResolver).
///
/// ```
/// use std::{io, time::Duration};
/// use egress_guard::{Client, Lookup, Resolve};
///
/// struct Fixed;
///
/// impl Resolve for Fixed {
///     async fn resolve(&self, name: &str) -> io::Result<Lookup> {
///         let address = (name == "api.example.com").then_some([93, 184, 215, 14].into());
///         Ok(Lookup::new(address, Duration::from_secs(30)))
///     }
/// }
///
/// let client = Client::builder().resolver(Fixed).build()?;
/// # Ok::<(), egress_guard::ConfigError>(())
/// ```
pub trait Resolve: Send + Sync + 'static {
    /// Finds every address of an absolute name, given in lower-case ASCII with no final dot.
    ///
    /// For a name that does not exist, return a [`Lookup`] with no addresses. Return an error only
    /// if a retry could help. Give it the kind [`io::ErrorKind::TimedOut`] if a nameserver may
    /// still be working on the query, so that the lookup keeps counting against its tenant's limit.
    ///
    /// The future is polled on a task of its own, and dropped once no request waits for it.
    fn resolve(&self, name: &str) -> impl Future<Output = io::Result<Lookup>> + Send;
}

/// A resolver's answer.
///
/// An answer from the [`SystemResolver`](super::SystemResolver) has hidden state: it expires when
/// the hosts file or the nameservers change, and it may still be waiting for its IPv4 or IPv6
/// addresses. If you wrap that resolver, return its `Lookup` unchanged to keep this state.
#[derive(Clone, Debug, Default)]
pub struct Lookup {
    pub(super) addresses: Vec<IpAddr>,
    pub(super) ttl: Duration,
    /// Set if one address family is missing from `addresses`.
    pub(super) pending_query: Option<PendingQuery>,
    pub(super) invalidation: Option<InvalidationFlag>,
}

impl Lookup {
    /// An answer that may be reused for `ttl`.
    pub fn new(addresses: impl IntoIterator<Item = IpAddr>, ttl: Duration) -> Self {
        Self {
            addresses: addresses.into_iter().collect(),
            ttl,
            pending_query: None,
            invalidation: None,
        }
    }

    /// The addresses that were found. There are none if the name does not exist.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// How long the addresses may be cached as the name's complete answer. This is zero if the IPv4
    /// or the IPv6 query has failed, or has not been answered yet.
    pub fn ttl(&self) -> Duration {
        match self.pending_query {
            Some(_) => Duration::ZERO,
            None => self.ttl,
        }
    }
}

impl PartialEq for Lookup {
    fn eq(&self, other: &Self) -> bool {
        (self.addresses(), self.ttl()) == (other.addresses(), other.ttl())
    }
}

impl Eq for Lookup {}

/// The A or AAAA query that a partial answer lacks. On success it returns the complete answer.
#[derive(Clone)]
pub(super) struct PendingQuery(
    pub(super) Shared<BoxFuture<'static, Result<Lookup, io::ErrorKind>>>,
);

impl PendingQuery {
    pub(super) fn new(query: impl Future<Output = io::Result<Lookup>> + Send + 'static) -> Self {
        let query = query.map(|result| result.map_err(|error| error.kind()));
        Self(query.boxed().shared())
    }
}

impl fmt::Debug for PendingQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PendingQuery")
    }
}

/// A flag that is set when the system's DNS settings change, which expires the cached answers.
#[derive(Clone, Debug, Default)]
pub(super) struct InvalidationFlag(Arc<AtomicBool>);

impl InvalidationFlag {
    pub(super) fn invalidate(&self) {
        self.0.store(true, Ordering::Release);
    }

    pub(super) fn is_invalidated(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

tokio::task_local! {
    /// Tells the `SystemResolver` to send the AAAA query only if the A query finds no address. It is
    /// task-local so that it also passes through an application's resolver that wraps that one.
    pub(super) static DEFERS_AAAA: bool;
}

/// [`Resolve`] as a trait object.
pub(crate) trait DynResolve: Send + Sync {
    fn resolve_boxed<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Lookup>>;
}

impl<R: Resolve> DynResolve for R {
    fn resolve_boxed<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Lookup>> {
        Box::pin(self.resolve(name))
    }
}
