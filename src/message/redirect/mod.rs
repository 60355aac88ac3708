//! Decides whether to follow a redirect, and builds the next request.

use http::header::{
    ACCEPT, ACCEPT_ENCODING, ACCEPT_LANGUAGE, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_RANGE,
    CONTENT_TYPE, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE,
    LOCATION, RANGE, USER_AGENT,
};
use http::{HeaderMap, HeaderName, Method, StatusCode};

use self::error::{RedirectError, RedirectErrorKind};
use super::{Body, Headers, InvalidRequest, Message, Redirect, ResponseHead};
use crate::report::Cause;
use crate::url::Target;

mod error;
mod location;

/// What to do with a 301, 302, 303, 307 or 308. The default is [`Redirects::refuse`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Redirects {
    mode: RedirectMode,
    body_across_origins: bool,
    https_to_http: bool,
}

impl Redirects {
    /// Makes a redirect fail the request with [`ErrorKind::Redirect`](crate::ErrorKind::Redirect).
    /// The error has the status and the location.
    pub fn refuse() -> Self {
        Self::default()
    }

    /// Returns the redirect like any other response.
    pub fn as_response() -> Self {
        Self {
            mode: RedirectMode::AsResponse,
            ..Self::refuse()
        }
    }

    /// Follows up to `limit` redirects. Each hop is checked against the whole policy, and all hops
    /// share one deadline.
    ///
    /// - 307 and 308 keep the method and body. 303 drops the body and becomes a GET, unless the
    ///   request was a HEAD.
    /// - 301 and 302 are followed only for GET and HEAD. If a POST turned into a GET, it would
    ///   report success although its body was never delivered.
    /// - The path and query of a `Location` are sent as a typed URL's are, after `.` and `..`
    ///   segments are resolved.
    /// - A redirect from https to http is an error, and credentials in a `Location` are ignored.
    /// - A redirect that would send the body to another origin is an error.
    /// - Once the origin changes, the [`before_send`](crate::RequestBuilder::before_send) hook no
    ///   longer runs, and only these headers are kept: `Accept`, `Accept-Encoding`,
    ///   `Accept-Language`, `Cache-Control`, `Content-Encoding`, `Content-Range`, `Content-Type`,
    ///   `Range`, `User-Agent` and any that you
    ///   [name](crate::ClientBuilder::keep_header_across_origins).
    /// - Preconditions, such as `If-Range` and `If-Match`, are kept too if the request has a
    ///   `Range`, if its method is not GET or HEAD, or from http to https on the same host.
    pub fn follow(limit: usize) -> Self {
        Self {
            mode: RedirectMode::Follow(limit),
            ..Self::refuse()
        }
    }

    /// Lets a followed redirect send the request body to another origin.
    ///
    /// A redirect to a login page then discloses the body to a third party.
    pub fn send_body_across_origins(mut self) -> Self {
        self.body_across_origins = true;
        self
    }

    /// Also follows a redirect from https to http, if the policy allows http.
    ///
    /// Anyone on the network can then read and change the rest of the exchange.
    pub fn allow_https_to_http(mut self) -> Self {
        self.https_to_http = true;
        self
    }

    pub(crate) fn are_followed(&self) -> bool {
        matches!(self.mode, RedirectMode::Follow(_))
    }

    /// Builds the next hop's request from the response to `sent`. Returns `None` if it is final.
    pub(crate) fn build_next_message(
        &self,
        sent: &Message,
        redirect_count: usize,
        response: &ResponseHead,
        extra_cross_origin_headers: &[HeaderName],
    ) -> Result<Option<Box<Message>>, Cause> {
        let (status, headers) = (response.status, &response.headers);
        if self.mode == RedirectMode::AsResponse
            || !matches!(status.as_u16(), 301..=303 | 307 | 308)
        {
            return Ok(None);
        }

        let location = parse_location(&sent.target, headers);
        let mut hook_headers = Headers::default();
        if let (Some(hook), Some(to)) = (&sent.redirect_hook, &location) {
            let mut redirect = Redirect {
                status,
                headers,
                from: &sent.target,
                to,
                next_headers: Headers::default(),
                is_stopped: false,
            };
            hook(&mut redirect).map_err(InvalidRequest::RedirectHook)?;
            if redirect.is_stopped {
                return Ok(None);
            }
            hook_headers = redirect.next_headers;
        }

        let next = self.apply_rules(
            sent,
            redirect_count,
            status,
            location.as_ref(),
            extra_cross_origin_headers,
        );
        let mut next = next.map_err(|reason| RedirectError {
            status,
            is_same_origin: location.as_ref().map(Target::origin) == Some(sent.target.origin()),
            location,
            reason,
        })?;
        for (name, value) in hook_headers.iter() {
            next.headers.set(name, value)?;
        }
        Ok(Some(Box::new(next)))
    }

    /// Applies the rules that [`Self::follow`] documents.
    fn apply_rules(
        &self,
        sent: &Message,
        redirect_count: usize,
        status: StatusCode,
        location: Option<&Target>,
        extra_cross_origin_headers: &[HeaderName],
    ) -> Result<Message, RedirectErrorKind> {
        let RedirectMode::Follow(limit) = self.mode else {
            return Err(RedirectErrorKind::Disabled);
        };
        if redirect_count >= limit {
            return Err(RedirectErrorKind::LimitExceeded(limit));
        }
        let target = location.ok_or(RedirectErrorKind::InvalidLocation)?;
        let (from, to) = (sent.target.origin(), target.origin());
        if from.is_https() && !to.is_https() && !self.https_to_http {
            return Err(RedirectErrorKind::Downgrade);
        }

        let mut next = Message {
            method: sent.method.clone(),
            target: target.clone(),
            headers: sent.headers.clone(),
            body: Body::default(),
            before_send_hook: sent.before_send_hook.clone(),
            redirect_hook: sent.redirect_hook.clone(),
            uses_default_headers: sent.uses_default_headers,
        };
        match status.as_u16() {
            301 | 302 if !sent.is_get_or_head() => return Err(RedirectErrorKind::MethodChange),
            303 => {
                if !sent.is_get_or_head() {
                    next.method = Method::GET;
                }
                next.headers
                    .retain(|name| !name.as_str().starts_with("content-"));
            }
            _ => {
                let bytes = sent.body.as_bytes().cloned();
                next.body = bytes.ok_or(RedirectErrorKind::StreamNotReplayable)?.into();
            }
        }

        if to != from {
            if next.body.length() != Some(0) && !self.body_across_origins {
                return Err(RedirectErrorKind::BodyAcrossOrigins);
            }
            let is_upgrade = !from.is_https() && to.is_https() && from.host() == to.host();
            // Without its preconditions, a range request or a write could apply to another version
            // of the resource. A plain GET only loses a cache validation.
            let keeps_preconditions =
                is_upgrade || !next.is_get_or_head() || next.headers.contains(&RANGE);
            next.headers.retain(|name| {
                CROSS_ORIGIN_HEADERS.contains(name)
                    || extra_cross_origin_headers.contains(name)
                    || (keeps_preconditions && PRECONDITION_HEADERS.contains(name))
            });
            next.before_send_hook = None;
        }
        Ok(next)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum RedirectMode {
    #[default]
    Refuse,
    AsResponse,
    Follow(usize),
}

/// The redirect's target, or `None` if `Location` is missing, invalid or has conflicting values.
fn parse_location(base: &Target, headers: &HeaderMap) -> Option<Target> {
    let mut values = headers.get_all(LOCATION).into_iter();
    let first = values.next()?;
    if values.any(|other| other != first) {
        return None;
    }
    base.resolve(first.as_bytes()).ok()
}

/// The headers that may go to another origin. It is an allowlist, since any other may be a secret.
static CROSS_ORIGIN_HEADERS: [HeaderName; 9] = [
    ACCEPT,
    ACCEPT_ENCODING,
    ACCEPT_LANGUAGE,
    CACHE_CONTROL,
    CONTENT_ENCODING,
    CONTENT_RANGE,
    CONTENT_TYPE,
    RANGE,
    USER_AGENT,
];

/// The conditional headers of RFC 9110, section 13.1.
static PRECONDITION_HEADERS: [HeaderName; 5] = [
    IF_MATCH,
    IF_MODIFIED_SINCE,
    IF_NONE_MATCH,
    IF_RANGE,
    IF_UNMODIFIED_SINCE,
];
