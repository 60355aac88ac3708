use http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, TRANSFER_ENCODING, UPGRADE,
    USER_AGENT,
};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::error::InvalidRequest;

/// Far above what servers accept, and far below where `HeaderMap` panics.
const MAX_REQUEST_HEADERS: usize = 1000;

/// The caller's headers. A `Host` or `Content-Length` here is only checked: the client writes both.
#[derive(Clone, Default)]
pub(crate) struct Headers(Vec<(HeaderName, HeaderValue)>);

impl Headers {
    /// Adds a default header. It is for all requests, so it cannot be `Host` or `Content-Length`.
    pub(crate) fn append_default(
        &mut self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Result<(), InvalidRequest> {
        match Self::parse(name, value)? {
            (name @ (HOST | CONTENT_LENGTH), _) => Err(InvalidRequest::ReservedHeader(name)),
            (name, value) => self.append(name, value),
        }
    }

    /// Adds a header to one request. `Authorization`, `Content-Type` and `User-Agent` cannot be
    /// repeated, so they replace an earlier value.
    pub(crate) fn append(
        &mut self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Result<(), InvalidRequest> {
        let (name, value) = Self::parse(name, value)?;
        if matches!(name, AUTHORIZATION | CONTENT_TYPE | USER_AGENT) {
            self.retain(|key| *key != name);
        }
        self.push(name, value)
    }

    /// Replaces every value of the header `name`.
    pub(super) fn set(
        &mut self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Result<(), InvalidRequest> {
        let (name, value) = Self::parse(name, value)?;
        self.retain(|key| *key != name);
        self.push(name, value)
    }

    /// Adds each of `defaults` whose name is not set.
    pub(super) fn extend_with_defaults(&mut self, defaults: &Self) {
        let explicit_count = self.0.len();
        for (name, value) in &defaults.0 {
            if self.0[..explicit_count].iter().all(|(key, _)| key != name) {
                self.0.push((name.clone(), value.clone()));
            }
        }
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = (&HeaderName, &HeaderValue)> {
        self.0.iter().map(|(name, value)| (name, value))
    }

    pub(super) fn get_all(&self, name: HeaderName) -> impl Iterator<Item = &HeaderValue> {
        (self.iter()).filter_map(move |(key, value)| (*key == name).then_some(value))
    }

    pub(super) fn contains(&self, name: &HeaderName) -> bool {
        self.0.iter().any(|(key, _)| key == name)
    }

    pub(crate) fn set_default(&mut self, name: HeaderName, value: HeaderValue) {
        if !self.contains(&name) {
            self.0.push((name, value));
        }
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&HeaderName) -> bool) {
        self.0.retain(|(name, _)| keep(name));
    }

    fn push(&mut self, name: HeaderName, value: HeaderValue) -> Result<(), InvalidRequest> {
        if self.0.len() >= MAX_REQUEST_HEADERS {
            return Err(InvalidRequest::TooManyHeaders(MAX_REQUEST_HEADERS));
        }
        self.0.push((name, value));
        Ok(())
    }

    fn parse(
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Result<(HeaderName, HeaderValue), InvalidRequest> {
        let name = name.try_into().map_err(|_| InvalidRequest::HeaderName)?;
        let Ok(value) = value.try_into() else {
            return Err(InvalidRequest::HeaderValue(name));
        };
        let is_token = |token: &[u8]| value.as_bytes().eq_ignore_ascii_case(token);
        match name {
            // Any other `Connection` value asks a proxy to strip the header that it names.
            CONNECTION if is_token(b"close") || is_token(b"keep-alive") => Ok((name, value)),
            TRANSFER_ENCODING | UPGRADE | CONNECTION => Err(InvalidRequest::ReservedHeader(name)),
            _ => Ok((name, value)),
        }
    }
}

/// The items of a comma-separated header, over all its lines.
pub(crate) fn list_items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|token| !token.is_empty())
}
