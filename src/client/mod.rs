//! The client, its requests and responses, and the loop that sends them.

pub use self::api::Client;
pub use self::attempt::Attempt;
pub use self::builder::ClientBuilder;
pub use self::connector::{Connection, Connector};
pub use self::request::RequestBuilder;
pub use self::response::Response;
pub use self::stats::{Stats, TenantStats};
pub use self::stream::ResponseStream;
pub use self::target::IntoTarget;

mod api;
mod attempt;
mod body;
mod builder;
mod connector;
mod context;
mod handle;
mod request;
mod response;
mod send;
mod service;
mod settings;
mod stats;
mod stream;
mod target;
#[cfg(all(test, feature = "testing"))]
mod tests;
mod transfer;
