//! Requests as data, response decoding, redirects and retries. Nothing here does I/O.

pub use self::body::Body;
pub(crate) use self::buffer::BodyBuffer;
pub(crate) use self::decode::{ACCEPTED_CODINGS, BodyDecoder};
pub(crate) use self::error::{BodyError, FailedStatus, InvalidRequest};
pub use self::form::IntoPairs;
pub(crate) use self::headers::{Headers, list_items};
pub use self::hook::{Outgoing, Redirect};
pub(crate) use self::incoming::ResponseHead;
pub use self::redirect::Redirects;
pub(crate) use self::request::Message;
pub use self::retry::{Retry, retry_after};
pub use self::text::decode_text;
pub(crate) use self::text::decode_text_prefix;
pub(crate) use self::upload::Upload;

mod body;
mod buffer;
mod decode;
mod error;
mod form;
mod headers;
mod hook;
pub(crate) mod incoming;
mod redirect;
mod request;
mod retry;
mod text;
mod upload;
