//! A response's head, and the limits on responses that both versions of HTTP share.

use http::{HeaderMap, StatusCode, Version};

use crate::url::Target;

/// The size limit for a response's headers and all its interim (1xx) responses together.
pub(crate) const MAX_HEAD_BYTES: u64 = 64 * 1024;
/// How many bytes may be read, framing included, for each byte of `max_response_bytes`. A body sent in
/// one-byte chunks needs 6.
const FRAMING_FACTOR: u64 = 8;
/// hyper's own limit is 100, which a site that sets many cookies can exceed.
pub(crate) const MAX_RESPONSE_HEADERS: usize = 512;

/// Returns how many bytes may be read for one response. A limit on the decoded body is not enough,
/// since framing or compressed data can continue indefinitely without producing a byte.
pub(crate) fn get_read_limit(max_response_bytes: usize) -> u64 {
    (FRAMING_FACTOR.saturating_mul(max_response_bytes as u64)).saturating_add(MAX_HEAD_BYTES)
}

/// A response's status, version and headers, and the URL that it came from.
pub(crate) struct ResponseHead {
    pub(crate) status: StatusCode,
    pub(crate) version: Version,
    pub(crate) headers: HeaderMap,
    pub(crate) target: Target,
}
