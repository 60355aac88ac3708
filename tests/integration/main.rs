//! Tests over the in-memory network and loopback sockets, with one module for each subject.
//!
//! They share one process, so none may install a global subscriber or a default crypto provider, or
//! change an environment variable or a resource limit. Use `support::process` for a test that must.

mod agents;
mod api;
mod bodies;
mod codings;
mod compatibility;
mod decoder_limits;
mod delivery_log;
mod dialing;
mod dns;
mod forwarding;
mod http1;
mod http2;
mod layers;
mod middleware;
mod observability;
mod policy;
mod pool;
mod promises;
mod redirects;
mod retries;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod target;
mod tenants;
mod timeouts;
mod tls;
mod upload_trailers;
mod upstream_proxy;
