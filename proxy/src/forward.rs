//! Forwards a request with an absolute URL through the `Client`, and streams the response back.

use std::collections::HashSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use egress_guard::{Body, Error, ErrorKind, Outcome, Redirects, ResponseStream, Retry};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{
    AUTHORIZATION, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderMap, HeaderName, TE,
    TRAILER, TRANSFER_ENCODING, UPGRADE, USER_AGENT,
};
use hyper::{Request, Response};
use tokio::time::Instant;

use crate::access_log::AccessLogRecord;
use crate::activity::ConnectionActivity;
use crate::authorization::authorize_request;
use crate::error_response::{ErrorResponse, PROXY_NAME, PROXY_STATUS};
use crate::limiter::Permit;

pub(crate) async fn forward_request(
    request: Request<Incoming>,
    mut record: AccessLogRecord,
    activity: &ConnectionActivity,
) -> Result<Response<ForwardedBody>, ErrorResponse> {
    let authorized = authorize_request(&request, &mut record, activity)
        .map_err(|response| record.log_rejection(response))?;
    let (head, body) = request.into_parts();
    check_forwardable(&head.headers).map_err(|response| record.log_rejection(response))?;

    let mut request = authorized
        .client
        .request(head.method, authorized.target)
        .without_default_headers()
        .headers(filter_end_to_end_headers(&head.headers))
        .body(Body::stream(body))
        .without_decoding()
        .connect_timeout(record.state.config.limits.connect_timeout)
        .redirects(Redirects::as_response())
        .retry(Retry::none());
    let max_bytes = record.state.config.limits.max_response_bytes;
    if let Some(max_bytes) = max_bytes {
        request = request.max_response_bytes(max_bytes);
    }
    let timeout = record.state.config.limits.request_timeout;
    if let Some(timeout) = timeout {
        request = request.timeout(timeout);
    }
    let started_at = Instant::now();
    let stream = request
        .stream()
        .await
        .map_err(|error| record.log_error(&error))?;

    let length = stream.content_length();
    let has_body = !hyper::body::Body::is_end_stream(&stream);
    if let Some(max_bytes) =
        max_bytes.filter(|&max_bytes| has_body && length > Some(max_bytes as u64))
    {
        return Err(record.log_error_response(
            ErrorResponse::response_too_large(max_bytes),
            &stream.receipt().hops,
        ));
    }
    // The stream reports its deadline only when it is polled, and hyper does not poll it while the
    // client is not reading.
    let deadline = timeout.map(|timeout| started_at + stream.receipt().queued() + timeout);
    activity.set_deadline(deadline);
    let (status, headers) = (stream.status(), filter_end_to_end_headers(stream.headers()));
    let mut response = Response::new(ForwardedBody {
        stream,
        record,
        deadline,
        _permit: authorized.permit,
    });
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}

/// A response body on its way to the client. It is logged when it ends or is dropped.
pub(crate) struct ForwardedBody {
    stream: ResponseStream,
    record: AccessLogRecord,
    deadline: Option<Instant>,
    _permit: Arc<Permit>,
}

impl hyper::body::Body for ForwardedBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        Pin::new(&mut self.stream).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }
}

impl Drop for ForwardedBody {
    fn drop(&mut self) {
        let receipt = self.stream.receipt();
        let has_expired = self
            .deadline
            .is_some_and(|deadline| deadline <= Instant::now());
        let outcome = match receipt.outcome {
            Outcome::Unfinished if has_expired => Outcome::Failed(ErrorKind::Timeout),
            outcome => outcome,
        };
        (self.record).log_response(self.stream.status().as_u16(), outcome, &receipt.hops);
    }
}

/// Refuses a request that would not reach the server as it was sent.
fn check_forwardable(headers: &HeaderMap) -> Result<(), ErrorResponse> {
    if split_header_values(headers, TRANSFER_ENCODING)
        .any(|name| !name.eq_ignore_ascii_case(b"chunked"))
    {
        return Err(ErrorResponse::invalid_request(
            "the only transfer coding allowed is chunked",
        ));
    }
    if headers.contains_key(TRAILER) {
        return Err(ErrorResponse::invalid_request(
            "trailers cannot be forwarded, so use CONNECT to send them",
        ));
    }
    // The `Client` sends only one value of each of these.
    for name in [AUTHORIZATION, CONTENT_TYPE, USER_AGENT] {
        if headers.get_all(&name).iter().count() > 1 {
            return Err(ErrorResponse::invalid_request(&format!(
                "the {name} header is repeated"
            )));
        }
    }
    Ok(())
}

/// The headers to pass on, in their original order: all but hop-by-hop and proxy headers.
fn filter_end_to_end_headers(headers: &HeaderMap) -> HeaderMap {
    let connection_options = split_header_values(headers, CONNECTION)
        .filter_map(|name| HeaderName::from_bytes(name).ok());
    let connection_options = HashSet::<HeaderName>::from_iter(connection_options);
    let forwarded = headers.iter().filter(|&(name, value)| match name {
        &CONNECTION | &TE | &TRAILER | &TRANSFER_ENCODING | &UPGRADE => false,
        // These two are set again, from the URL and from the body's actual length.
        &HOST | &CONTENT_LENGTH => false,
        _ if connection_options.contains(name) || HOP_BY_HOP.contains(&name.as_str()) => false,
        // A server must not be able to make its response look like one of the proxy's errors.
        _ if name == PROXY_STATUS => {
            !String::from_utf8_lossy(value.as_bytes()).contains(PROXY_NAME)
        }
        _ => true,
    });
    let length = get_content_length(headers).map(|length| (CONTENT_LENGTH, length.into()));
    HeaderMap::from_iter(
        forwarded
            .map(|(name, value)| (name.clone(), value.clone()))
            .chain(length),
    )
}

/// The `Content-Length`, unless `Transfer-Encoding` overrides it. If it is repeated, the first.
fn get_content_length(headers: &HeaderMap) -> Option<u64> {
    let length = split_header_values(headers, CONTENT_LENGTH).next();
    let length = length.filter(|_| !headers.contains_key(TRANSFER_ENCODING))?;
    str::from_utf8(length).ok()?.parse().ok()
}

/// The items of a comma-separated header, over all its lines.
fn split_header_values(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

const HOP_BY_HOP: [&str; 5] = [
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-authorization",
    "proxy-connection",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proxy_name_is_filtered_only_from_proxy_status() {
        let headers = [PROXY_STATUS, USER_AGENT].map(|name| (name, PROXY_NAME.parse().unwrap()));
        let forwarded = filter_end_to_end_headers(&HeaderMap::from_iter(headers));
        assert!(forwarded.keys().eq([&USER_AGENT]));
    }
}
