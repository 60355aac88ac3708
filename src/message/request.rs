use std::future::poll_fn;

use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderValue, Method, Uri, Version};

use super::body::{Body, BodyKind};
use super::error::InvalidRequest;
use super::headers::Headers;
use super::hook::{BeforeSendHook, Outgoing, RedirectHook};
use super::upload::Upload;
use crate::url::{Origin, Target};

/// A request that is validated once, and from which an `http::Request` is built for each send.
pub(crate) struct Message {
    pub(crate) method: Method,
    pub(crate) target: Target,
    pub(crate) headers: Headers,
    pub(crate) body: Body,
    pub(crate) before_send_hook: Option<BeforeSendHook>,
    pub(crate) redirect_hook: Option<RedirectHook>,
    pub(crate) uses_default_headers: bool,
}

impl Message {
    pub(crate) fn new(method: Method, target: Target) -> Self {
        Self {
            method,
            target,
            headers: Headers::default(),
            body: Body::default(),
            before_send_hook: None,
            redirect_hook: None,
            uses_default_headers: true,
        }
    }

    /// Rejects a request that cannot be sent exactly as the caller built it.
    pub(crate) fn validate(
        &self,
        follows_redirects: bool,
        max_bytes: usize,
    ) -> Result<(), InvalidRequest> {
        if self.method == Method::CONNECT {
            return Err(InvalidRequest::Connect);
        }
        if self.body.is_stream() && self.before_send_hook.is_some() {
            return Err(InvalidRequest::StreamReplayed);
        }
        if self.redirect_hook.is_some() && !follows_redirects {
            return Err(InvalidRequest::RedirectHookUnused);
        }
        self.validate_host_and_length(&self.headers)?;
        match self.body.length() {
            None if self.is_get_or_head() => Err(InvalidRequest::StreamOnGet),
            Some(length) if length > max_bytes as u64 => Err(InvalidRequest::TooLarge(max_bytes)),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_get_or_head(&self) -> bool {
        matches!(self.method, Method::GET | Method::HEAD)
    }

    /// Adds the URL's credentials, then `defaults`, for headers that the caller did not set.
    /// A stream of unknown length takes the value of `Content-Length`, which its upload enforces.
    pub(crate) fn apply_defaults(&mut self, defaults: &Headers) {
        if let Some(credentials) = self.target.credentials() {
            self.headers.set_default(AUTHORIZATION, credentials.clone());
        }
        if self.uses_default_headers {
            self.headers.extend_with_defaults(defaults);
        }
        if let BodyKind::Stream { length, .. } = &mut self.body.0 {
            *length = length.or_else(|| parse_length(self.headers.get_all(CONTENT_LENGTH).next()?));
        }
    }

    /// Waits for a streamed body of declared length zero to end. The headers alone then make a
    /// complete request, so they must not be sent if the stream fails.
    pub(crate) async fn await_end_of_empty_stream(&mut self) -> Result<(), InvalidRequest> {
        let mut upload = Upload::new(&mut self.body, usize::MAX)?;
        poll_fn(|cx| upload.poll_data(cx)).await?;
        self.body = Body::default();
        Ok(())
    }

    /// Builds the request for one send, and runs the hook on it.
    pub(crate) fn build_request(
        &mut self,
        version: Version,
        max_bytes: usize,
    ) -> Result<http::Request<Upload>, InvalidRequest> {
        let hook_headers = self.run_before_send_hook()?;
        let caller_headers = hook_headers.as_ref().unwrap_or(&self.headers);
        // A hook may have set `Host` or `Content-Length` since the message was validated.
        self.validate_host_and_length(caller_headers)?;
        let mut headers = HeaderMap::with_capacity(caller_headers.iter().len() + 2);
        let (host, mut uri) = (self.target.origin().to_host_header(), self.target.to_uri());
        match version {
            Version::HTTP_2 => uri = add_authority(uri, &host),
            _ => drop(headers.insert(HOST, host)),
        }
        for (name, value) in caller_headers.iter() {
            match (name, version) {
                (&HOST | &CONTENT_LENGTH, _) => continue,
                (_, Version::HTTP_2) => headers.append(name, trim_value(value)),
                _ => headers.append(name, value.clone()),
            };
        }

        // Some servers respond with a 411 if such a request has no length, even with an empty body.
        let expects_body = matches!(self.method, Method::POST | Method::PUT | Method::PATCH)
            || caller_headers.contains(&CONTENT_LENGTH);
        if let Some(length) = self.body.length()
            && (length > 0 || expects_body)
        {
            headers.insert(CONTENT_LENGTH, length.into());
        }

        let mut request = http::Request::new(Upload::new(&mut self.body, max_bytes)?);
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = uri;
        *request.headers_mut() = headers;
        Ok(request)
    }

    /// Runs the hook, if there is one, on a copy of the headers, and returns the copy for one hop.
    fn run_before_send_hook(&self) -> Result<Option<Headers>, InvalidRequest> {
        let Some(hook) = &self.before_send_hook else {
            return Ok(None);
        };
        let mut outgoing = Outgoing {
            method: &self.method,
            target: &self.target,
            body: self.body.as_bytes().ok_or(InvalidRequest::StreamReplayed)?,
            headers: self.headers.clone(),
        };
        hook(&mut outgoing).map_err(InvalidRequest::Hook)?;
        Ok(Some(outgoing.headers))
    }

    /// SDKs and forwarding handlers set `Host` and `Content-Length`. The client writes both headers
    /// itself, so the values in `headers` only have to match the URL and the body.
    fn validate_host_and_length(&self, headers: &Headers) -> Result<(), InvalidRequest> {
        let origin = self.target.origin();
        let parse_host = |value: &HeaderValue| {
            Origin::parse(origin.is_https(), value.to_str().ok()?.trim_ascii()).ok()
        };
        if (headers.get_all(HOST)).any(|value| parse_host(value).as_ref() != Some(origin)) {
            return Err(InvalidRequest::HostMismatch);
        }
        let mut lengths = headers.get_all(CONTENT_LENGTH).map(parse_length);
        if lengths.any(|length| length.is_none() || length != self.body.length()) {
            return Err(InvalidRequest::BodyLength);
        }
        Ok(())
    }
}

fn parse_length(value: &HeaderValue) -> Option<u64> {
    let text = value.to_str().ok()?.trim_ascii();
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// HTTP/2 names the host in the URI, and has no `Host` header.
fn add_authority(path: Uri, host: &HeaderValue) -> Uri {
    let mut parts = path.into_parts();
    parts.scheme = Some(Scheme::HTTPS);
    parts.authority = Authority::try_from(host.as_bytes()).ok();
    Uri::from_parts(parts).expect("a parsed host and port are a valid authority")
}

/// An HTTP/1 server ignores spaces around a value, but an HTTP/2 server must reject them.
fn trim_value(value: &HeaderValue) -> HeaderValue {
    let text = value.as_bytes().trim_ascii();
    if text.len() == value.len() {
        return value.clone();
    }
    let mut trimmed = HeaderValue::from_bytes(text).expect("part of a valid value is valid");
    trimmed.set_sensitive(value.is_sensitive());
    trimmed
}
