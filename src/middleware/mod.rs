//! A reqwest-middleware client that sends through a [`Client`].
//!
//! Code and SDKs that are written for a [`ClientWithMiddleware`] get the client's policy,
//! deadline, size caps and concurrency limits. The reqwest client inside cannot open a connection,
//! so a request that bypasses the middleware fails.
//!
//! reqwest prints `Response::url` in its errors, so for a status of 400 or above that URL has only
//! the origin. Every response has its full URL in its extensions, as a [`Target`](crate::Target).
//!
//! ```
//! use egress_guard::{ErrorKind, middleware};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let client = egress_guard::testing::Network::new().client().build()?;
//! let http = middleware::client(client)?;
//!
//! let error = http.get("https://169.254.169.254/").send().await.unwrap_err();
//! assert_eq!(middleware::find_error(&error).unwrap().kind(), ErrorKind::Blocked);
//! # Ok(()) }
//! ```
//!
//! It works with reqwest 0.13 and reqwest-middleware 0.5. [Other
//! stacks](crate::manual::other_stacks) lists the promises that reqwest's own types weaken.

use std::error::Error as StdError;
use std::iter::successors;

use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};

use self::disabled_client::build_disabled_client;
use self::send::GuardMiddleware;
use crate::{Client, ConfigError, Error};

mod disabled_client;
mod send;

/// Makes a reqwest-middleware client that sends every request through `client`.
///
/// Middleware that is added to the result never runs. Use [`client_with`] to add some.
pub fn client(client: Client) -> Result<ClientWithMiddleware, ConfigError> {
    client_with(client, |stack| stack)
}

/// Like [`client`], with your own middleware, which runs before each request is checked and sent.
///
/// ```
/// # fn example(client: egress_guard::Client, logging: impl reqwest_middleware::Middleware) {
/// let http = egress_guard::middleware::client_with(client, |stack| stack.with(logging));
/// # }
/// ```
pub fn client_with(
    client: Client,
    add_middleware: impl FnOnce(ClientBuilder) -> ClientBuilder,
) -> Result<ClientWithMiddleware, ConfigError> {
    let stack = add_middleware(ClientBuilder::new(build_disabled_client()?));
    Ok(stack.with(GuardMiddleware(client)).build())
}

/// Finds this crate's [`Error`] in an error from sending a request, or from reading its response.
///
/// It follows [`source`](StdError::source), so it also looks inside an SDK's error.
pub fn find_error<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Error> {
    successors(Some(error), |&error| error.source()).find_map(|error| match error.downcast_ref() {
        // This variant's `source` skips the error that it holds.
        Some(reqwest_middleware::Error::Middleware(inner)) => find_error(inner.as_ref()),
        _ => error.downcast_ref(),
    })
}
