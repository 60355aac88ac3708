//! The proxy's own error responses. Each is safe to show to whoever typed the URL.

use egress_guard::{Error, ErrorKind, Refusal};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderName, PROXY_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use hyper::{Response, StatusCode};

pub(crate) const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
/// The proxy's name in `Proxy-Status`.
pub(crate) const PROXY_NAME: &str = "egress-guard";

pub(crate) struct ErrorResponse {
    pub(crate) status: u16,
    /// One of RFC 9209's error types.
    error: &'static str,
    /// For the log and the metrics only, because it tells a blocked name from an unknown one.
    pub(crate) outcome: &'static str,
    pub(crate) message: String,
}

impl ErrorResponse {
    pub(crate) fn from_error(error: &Error) -> Self {
        let (status, code) = match error.kind() {
            ErrorKind::Dns if error.is_transient() => (502, "dns_error"),
            ErrorKind::Blocked | ErrorKind::Dns => (403, REQUEST_DENIED),
            ErrorKind::InvalidUrl | ErrorKind::InvalidRequest => (400, REQUEST_ERROR),
            ErrorKind::Connect => (502, "destination_unavailable"),
            ErrorKind::Tls => (502, "tls_protocol_error"),
            ErrorKind::Timeout if error.phase() < egress_guard::Phase::Request => {
                (504, "connection_timeout")
            }
            ErrorKind::Timeout => (504, "http_response_timeout"),
            ErrorKind::Overloaded => (503, CONNECTION_LIMIT_REACHED),
            ErrorKind::TooLarge if is_request_too_large(error) => (413, REQUEST_ERROR),
            _ => (502, "http_protocol_error"),
        };
        let message = match (status, error.refusal()) {
            (403, Some(Refusal::PlainHttp)) => "plain http may not be used".to_owned(),
            (403, Some(Refusal::Port(_))) => "that port may not be called".to_owned(),
            (403, _) => "the host is unknown, or is not one that may be called".to_owned(),
            _ => error.to_string(),
        };
        Self::new(status, code, error.kind().code(), message)
    }

    pub(crate) fn invalid_request(message: &str) -> Self {
        Self::new(
            400,
            REQUEST_ERROR,
            ErrorKind::InvalidRequest.code(),
            message,
        )
    }

    pub(crate) fn invalid_url(message: &str) -> Self {
        Self::new(400, REQUEST_ERROR, ErrorKind::InvalidUrl.code(), message)
    }

    /// For the log only. hyper has already responded to the request that it could not parse.
    pub(crate) fn from_parse_error(error: &hyper::Error) -> Self {
        let message = error.to_string();
        let status = match error.is_parse_too_large() {
            // Only hyper's message distinguishes a long URI from large headers.
            true if message.contains("URI") => 414,
            true => 431,
            false => 400,
        };
        Self {
            status,
            ..Self::invalid_request(&message)
        }
    }

    pub(crate) fn unauthenticated() -> Self {
        let message = "the proxy needs a tenant and its token, as Basic credentials";
        Self::new(407, REQUEST_DENIED, "unauthenticated", message)
    }

    pub(crate) fn client_not_allowed() -> Self {
        let message = "the proxy does not serve clients at this address";
        Self::new(403, REQUEST_DENIED, "unauthenticated", message)
    }

    pub(crate) fn overloaded(message: &str) -> Self {
        Self::new(
            503,
            CONNECTION_LIMIT_REACHED,
            ErrorKind::Overloaded.code(),
            message,
        )
    }

    pub(crate) fn response_too_large(max_bytes: usize) -> Self {
        let message = format!("the response body is larger than {max_bytes} bytes");
        Self::new(
            502,
            "http_response_body_size",
            ErrorKind::TooLarge.code(),
            message,
        )
    }

    pub(crate) fn into_response(self) -> Response<Full<Bytes>> {
        let mut response = Response::builder()
            .status(self.status)
            .header(PROXY_STATUS, format!("{PROXY_NAME}; error={}", self.error))
            .header(CONTENT_TYPE, "text/plain; charset=utf-8")
            .header(X_CONTENT_TYPE_OPTIONS, "nosniff");
        if self.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            response = response.header(PROXY_AUTHENTICATE, format!("Basic realm=\"{PROXY_NAME}\""));
        }
        let response = response.body(format!("{PROXY_NAME}: {}\n", self.message).into());
        response.expect("the status and the headers are constants")
    }

    fn new(
        status: u16,
        error: &'static str,
        outcome: &'static str,
        message: impl Into<String>,
    ) -> Self {
        Self {
            status,
            error,
            outcome,
            message: message.into(),
        }
    }
}

/// If a size cap was exceeded before any response byte arrived, it must be the request's cap.
fn is_request_too_large(error: &Error) -> bool {
    let hops = &error.receipt().hops;
    hops.iter().all(|hop| hop.bytes_received == 0)
}

const REQUEST_DENIED: &str = "http_request_denied";
const REQUEST_ERROR: &str = "http_request_error";
const CONNECTION_LIMIT_REACHED: &str = "connection_limit_reached";
