//! The arguments of the caller's `before_send` and `on_redirect` hooks.

use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use super::headers::Headers;
use crate::runtime::BoxError;
use crate::url::Target;

pub(crate) type BeforeSendHook = Arc<dyn Fn(&mut Outgoing) -> Result<(), BoxError> + Send + Sync>;
pub(crate) type RedirectHook = Arc<dyn Fn(&mut Redirect) -> Result<(), BoxError> + Send + Sync>;

/// A request that is about to be written, as a
/// [`before_send`](crate::RequestBuilder::before_send) hook sees it.
pub struct Outgoing<'a> {
    pub(super) method: &'a Method,
    pub(super) target: &'a Target,
    pub(super) body: &'a [u8],
    pub(super) headers: Headers,
}

impl<'a> Outgoing<'a> {
    /// The method, which a 303 redirect may have changed.
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The URL. Its [`path_and_query`](Target::path_and_query) is the request target on the wire.
    pub fn target(&self) -> &'a Target {
        self.target
    }

    /// The body, exactly as it is sent.
    pub fn body(&self) -> &'a [u8] {
        self.body
    }

    /// The headers so far. They include `Host` and `Content-Length` only if you set them, since the
    /// client adds its own after the hook has run.
    pub fn headers(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        self.headers.iter()
    }

    /// Sets a header for this hop only, replacing any that has the same name.
    pub fn set_header(
        &mut self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Result<(), BoxError> {
        Ok(self.headers.set(name, value)?)
    }
}

impl fmt::Debug for Outgoing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outgoing")
            .field("method", self.method)
            .field("origin", self.target.origin())
            .finish_non_exhaustive()
    }
}

/// A redirect that has not been followed yet, as an
/// [`on_redirect`](crate::RequestBuilder::on_redirect) callback sees it.
pub struct Redirect<'a> {
    pub(super) status: StatusCode,
    pub(super) headers: &'a HeaderMap,
    pub(super) from: &'a Target,
    pub(super) to: &'a Target,
    pub(super) next_headers: Headers,
    pub(super) is_stopped: bool,
}

impl<'a> Redirect<'a> {
    /// The status of the redirect.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The headers of the redirect response.
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// The URL that responded with the redirect.
    pub fn from(&self) -> &'a Target {
        self.from
    }

    /// The URL to redirect to. The server chose it, so check it before you send a secret there.
    pub fn to(&self) -> &'a Target {
        self.to
    }

    /// Ends the request here. The redirect is returned like any other response.
    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// Sets a header for the next hop, replacing any that has the same name.
    ///
    /// It is sent even if that hop goes to another origin. On later hops it is treated like the
    /// request's own headers: see [`Redirects::follow`](crate::Redirects::follow) for which are
    /// kept.
    pub fn set_header(
        &mut self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Result<(), BoxError> {
        Ok(self.next_headers.set(name, value)?)
    }
}

impl fmt::Debug for Redirect<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redirect")
            .field("status", &self.status)
            .field("from", self.from.origin())
            .field("to", self.to.origin())
            .finish_non_exhaustive()
    }
}
