//! Resolves names to addresses. Nothing here applies the policy.
//!
//! A request takes its addresses from the `cache`, or else joins the `pending` lookup that all of a
//! tenant's requests for that name share. The lookup waits for the `query_limiter`, and then calls
//! the resolver, by default the one in `system`.

pub(crate) use self::caching_resolver::{
    CachingResolver, DEFAULT_DNS_CAPACITY, DEFAULT_MAX_TTL, PendingFamily, UNKNOWN_OR_BLOCKED,
};
pub(crate) use self::lookup::DynResolve;
pub use self::lookup::{Lookup, Resolve};
pub use self::system::SystemResolver;

mod cache;
mod caching_resolver;
mod lookup;
mod pending;
mod query_limiter;
mod system;
#[cfg(test)]
mod tests;
