//! An HTTP client for URLs that strangers typed: webhooks, customers' agents, link previews.
//!
//! [`Client`] resolves the name itself, blocks private, loopback, link-local and cloud metadata
//! addresses, connects only to an address that it has just checked, and holds each request to one
//! deadline and to size caps.
//!
//! ```no_run
//! # async fn example(url: &str) -> Result<(), Box<dyn std::error::Error>> {
//! let client = egress_guard::Client::new()?;
//! let reply = client.post(url).body("hello").send().await?;
//! println!("{} {}", reply.status(), reply.text());
//! # Ok(()) }
//! ```
//!
//! [`Policy`] says what may be called, [`ClientBuilder`] has the other settings, and [`Error`] and
//! [`Receipt`] say what happened. The [`manual`] has the threat model, recipes and reference
//! tables.
//!
//! | Feature | Adds |
//! |---|---|
//! | `aws-lc-rs` (default) | Cryptography for TLS from aws-lc-rs, with post-quantum key exchange |
//! | `ring` | Cryptography for TLS from ring. See [which to choose](manual::tls) |
//! | `serde` (default) | [`Policy`] from a configuration file, and serialisable receipts |
//! | `brotli`, `zstd` (default) | Decoding of those content codings. Without its feature, a coding is left undecoded |
//! | `socks` (default) | `socks5://` [upstream proxies](manual::upstream_proxies) |
//! | `http2` | `ClientBuilder::offer_http2`. See [HTTP/2](manual::http2) |
//! | `json` | JSON request and response bodies |
//! | `agent` | The module `agent`: the outbound side of DeepBlocker's and COLVO's contracts |
//! | `middleware` | The module `middleware`: a reqwest-middleware client that sends through [`Client`] |
//! | `testing` | The module `testing`: an in-memory network under the real policy |

#![warn(missing_docs, unreachable_pub)]

mod client;
mod connect;
mod dns;
mod guard;
mod limits;
mod message;
mod policy;
mod pool;
mod protocol;
mod report;
mod runtime;
mod tls;
mod url;

#[cfg(feature = "agent")]
pub mod agent;
#[cfg(any(doc, doctest))]
pub mod manual;
#[cfg(feature = "middleware")]
pub mod middleware;
#[cfg(feature = "testing")]
pub mod testing;

#[doc(no_inline)]
pub use {
    bytes::Bytes,
    http::{self, HeaderMap, Method, StatusCode},
    ipnet::IpNet,
};

pub use crate::client::{
    Attempt, Client, ClientBuilder, Connection, Connector, IntoTarget, RequestBuilder, Response,
    ResponseStream, Stats, TenantStats,
};
pub use crate::dns::{Lookup, Resolve, SystemResolver};
pub use crate::message::{
    Body, IntoPairs, Outgoing, Redirect, Redirects, Retry, decode_text, retry_after,
};
pub use crate::policy::{
    AddressRange, Class, LivePolicy, Policy, Refusal, Verdict, classify, parse_network,
};
pub use crate::report::{Delivery, Error, ErrorKind, Hop, Outcome, Phase, Receipt, Timings};
pub use crate::runtime::ConfigError;
pub use crate::tls::{TlsConfig, TlsConfigBuilder};
pub use crate::url::{Origin, Target};
