//! One request and its response, as one stream of a shared connection.

use std::mem;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, TE};
use http::response::Parts;
use http::{HeaderMap, HeaderName, Method, Request, StatusCode, Version};
use tokio::task::coop;

use super::connection::Connection;
use super::error::Http2Error;
use super::stream::Stream;
use super::upload::UploadChunker;
use crate::message::incoming::{self, MAX_RESPONSE_HEADERS};
use crate::message::{InvalidRequest, Upload};
use crate::report::{Cause, TransferStats};
use crate::runtime::lock;
use crate::tls::TlsError;

/// HTTP/2 forbids these. `Transfer-Encoding` and `Upgrade` are rejected when a request is built.
static CONNECTION_HEADERS: [HeaderName; 3] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

/// The server has reported that it did not process a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RefusalReason {
    /// Another connection may accept the request.
    StreamRefused,
    /// The server requires HTTP/1.1.
    Http1Required,
}

/// Dropping it resets the stream, unless that has ended.
pub(crate) struct Exchange {
    stream: Arc<Mutex<Stream>>,
    upload: UploadChunker,
    connection: Arc<Connection>,
    /// The connection's counters before this request.
    initial_socket_bytes_sent: u64,
    initial_bytes_received: u64,
    may_have_been_sent: bool,
    refusal_reason: Option<RefusalReason>,
    status: Option<StatusCode>,
    /// Zero for a HEAD request, whatever the response declares.
    content_length: Option<u64>,
    body_bytes_received: u64,
    max_body_bytes: u64,
    /// The caller has seen, in a call to `poll_head` or `poll_data`, that the upload is complete.
    is_upload_complete: bool,
    is_body_complete: bool,
}

impl Exchange {
    /// Nothing is queued on the connection until the exchange is polled.
    pub(crate) fn new(
        connection: Arc<Connection>,
        request: Request<Upload>,
        max_response_bytes: usize,
    ) -> Self {
        let (mut head, upload) = request.into_parts();
        let mut options = head.headers.get_all(CONNECTION).iter();
        if options.any(|option| option.as_bytes().eq_ignore_ascii_case(b"close")) {
            connection.state.retire();
        }
        remove_connection_headers(&mut head.headers);

        let mut counters = connection.state.lock_counters();
        counters.needs_probe |= counters.limiter.open_stream() && counters.limiter.has_settings;
        let (initial_socket_bytes_sent, initial_bytes_received) =
            (counters.socket_bytes_sent, counters.bytes_received);
        drop(counters);
        let is_head_request = head.method == Method::HEAD;
        let stream = Stream::new(Request::from_parts(head, ()), !upload.has_ended());
        Self {
            stream: Arc::new(Mutex::new(stream)),
            upload: UploadChunker::new(upload),
            connection,
            initial_socket_bytes_sent,
            initial_bytes_received,
            may_have_been_sent: false,
            refusal_reason: None,
            status: None,
            content_length: is_head_request.then_some(0),
            body_bytes_received: 0,
            max_body_bytes: incoming::get_read_limit(max_response_bytes),
            is_upload_complete: false,
            is_body_complete: false,
        }
    }

    /// Sends the request and waits for the final headers, which may arrive before the upload ends.
    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Parts, Cause>> {
        if !self.may_have_been_sent {
            // Without task budget, a ready body would be pending and be sent after its headers.
            drop(ready!(coop::poll_proceed(cx)));
        }
        self.send_next_chunk(cx)?;
        let head = lock(&self.stream).poll_head(cx);
        if !mem::replace(&mut self.may_have_been_sent, true) {
            self.connection.queue_stream(&self.stream);
        }
        let head = ready!(head).map_err(|error| self.record_failure(error))?;

        self.status = Some(head.status);
        let declared_length = head.headers.get(CONTENT_LENGTH);
        let parse_length = || declared_length?.to_str().ok()?.parse().ok();
        self.content_length = self.content_length.or_else(parse_length);
        self.is_upload_complete = self.has_sent_all();
        let response_count = &mut self.connection.state.lock_counters().response_count;
        *response_count = response_count.saturating_add(1);
        Poll::Ready(match head.headers.len() > MAX_RESPONSE_HEADERS {
            true => Err(Http2Error::TooManyHeaders.into()),
            false => Ok(head),
        })
    }

    /// Returns the next bytes of the body. After a 2xx status, the body ends only once the upload
    /// is complete.
    pub(crate) fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Cause>> {
        let mut upload = Poll::Ready(true);
        if self.is_uploading() {
            self.send_next_chunk(cx)?;
            upload = self.poll_upload_end(cx);
            self.is_upload_complete = upload == Poll::Ready(true);
        }
        let data = ready!(lock(&self.stream).poll_data(cx)).transpose();
        if let Some(data) = data.map_err(|error| self.classify_error(error))? {
            self.body_bytes_received += data.len() as u64;
            if self.body_bytes_received > self.max_body_bytes {
                return Poll::Ready(Err(Http2Error::BodyTooLarge(self.max_body_bytes).into()));
            }
            (self.connection.state.lock_counters().limiter).record_body_read(data.len());
            return Poll::Ready(Ok(Some(data)));
        }
        if !ready!(upload) {
            return Poll::Ready(Err(Http2Error::UploadStopped.into()));
        }
        self.is_body_complete = true;
        Poll::Ready(Ok(None))
    }

    /// The number of body bytes that have not been read, if that is known.
    pub(crate) fn get_remaining(&self) -> Option<u64> {
        if self.status.is_none() || lock(&self.stream).is_end_stream() {
            return Some(0);
        }
        let content_length = self.content_length?;
        Some(content_length.saturating_sub(self.body_bytes_received))
    }

    /// Whether the server has responded with a 2xx status before the end of the upload.
    pub(crate) fn is_uploading(&self) -> bool {
        !self.is_upload_complete && self.status.is_some_and(|status| status.is_success())
    }

    pub(crate) fn stats(&self) -> TransferStats {
        TransferStats {
            version: Some(Version::HTTP_2),
            bytes_sent: self.upload.progress.written_bytes(),
            bytes_received: self.body_bytes_received,
            may_have_been_sent: self.may_have_been_sent,
            is_fully_sent: self.has_sent_all(),
            status: self.status,
        }
    }

    pub(crate) fn refusal_reason(&self) -> Option<RefusalReason> {
        self.refusal_reason
    }

    /// After a timeout, retires the connection if it has received nothing since this request began.
    pub(crate) fn retire_if_silent(&self) {
        if self.connection.state.lock_counters().bytes_received == self.initial_bytes_received {
            self.connection.state.retire();
        }
    }

    fn has_sent_all(&self) -> bool {
        self.upload.progress.is_complete.get() == Some(&true)
    }

    fn send_next_chunk(&mut self, cx: &mut Context<'_>) -> Result<(), InvalidRequest> {
        if let Some(chunk) = self.upload.next_chunk(cx, &self.connection.state)?
            && !lock(&self.stream).send_chunk(chunk)
        {
            self.upload.progress.finish(false);
        }
        Ok(())
    }

    /// Waits for the end of the upload, and returns whether it is complete.
    fn poll_upload_end(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let progress = &self.upload.progress;
        progress.waker.register(cx.waker());
        // Once the last chunk is queued, that chunk reports the result.
        if !self.upload.is_exhausted() && lock(&self.stream).poll_reset(cx).is_ready() {
            progress.finish(false);
        }
        (progress.is_complete.get().copied()).map_or(Poll::Pending, Poll::Ready)
    }

    /// Determines the delivery of a request that has failed without a response.
    fn record_failure(&mut self, error: Http2Error) -> Http2Error {
        let error = self.classify_error(error);
        self.refusal_reason = match error {
            Http2Error::NotProcessed(h2::Reason::HTTP_1_1_REQUIRED) => {
                Some(RefusalReason::Http1Required)
            }
            Http2Error::NotProcessed(_) => Some(RefusalReason::StreamRefused),
            _ => None,
        };
        let is_unprocessed = self.refusal_reason.is_some() || lock(&self.stream).is_rejected();
        if is_unprocessed {
            self.connection.state.retire();
        }
        let counters = self.connection.state.lock_counters();
        let is_unwritten = counters.is_write_closed
            && counters.socket_bytes_sent == self.initial_socket_bytes_sent;
        self.may_have_been_sent = !is_unprocessed && !is_unwritten;
        error
    }

    fn classify_error(&self, error: Http2Error) -> Http2Error {
        let counters = self.connection.state.lock_counters();
        match error {
            Http2Error::ConnectionClosed if counters.has_exceeded_limit => {
                Http2Error::TooManyFrames
            }
            Http2Error::ConnectionClosed => (counters.read_error.as_ref())
                .and_then(TlsError::from_io_error)
                .map_or(error, Http2Error::Tls),
            // A server that has sent response headers has processed the request.
            Http2Error::NotProcessed(reason) if self.status.is_some() => Http2Error::Reset(reason),
            error => error,
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.has_sent_all() {
            lock(&self.stream).cancel_upload();
        }
        let mut counters = self.connection.state.lock_counters();
        counters.limiter.close_stream(self.is_body_complete);
        // A server that has sent no SETTINGS frame may be unreachable.
        if !counters.limiter.has_settings {
            self.connection.state.retire();
        }
    }
}

fn remove_connection_headers(headers: &mut HeaderMap) {
    for name in &CONNECTION_HEADERS {
        headers.remove(name);
    }
    if headers.get_all(TE).iter().any(|value| value != "trailers") {
        headers.remove(TE);
    }
}
