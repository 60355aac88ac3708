use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::response::Parts;
use http::{HeaderMap, Request, Response, StatusCode, Version};
use http_body::Body as _;
use hyper::body::Incoming;
use tokio::task::unconstrained;

use super::connection::{Connection, HyperConnection, ReadyConnection};
use super::error::Http1Error;
use super::metered_io::{RequestBody, TransferState};
use crate::connect::Transport;
use crate::message::incoming::{self, MAX_HEAD_BYTES};
use crate::message::{Upload, list_items};
use crate::report::{Cause, TransferStats};
use crate::runtime::lock;

/// A larger message may have grown hyper's buffers, which an idle connection must not keep.
const MAX_BYTES_TO_KEEP_HYPER_STATE: u64 = 32 * 1024;

/// One request and its response on one HTTP/1 connection.
///
/// It polls hyper's connection itself and spawns nothing, so dropping it closes the socket.
pub(crate) struct Exchange {
    hyper: Box<HyperConnection>,
    response: BoxFuture<'static, hyper::Result<Response<Incoming>>>,
    /// Set from the arrival of the response headers to the end of the body.
    body: Option<Incoming>,
    body_read_limit: u64,
    has_unknown_coding: bool,
    has_early_response: bool,
    has_connection_auth: bool,
    has_close_option: bool,
}

impl Exchange {
    /// Queues `request`. Nothing is written until the exchange is polled.
    pub(crate) fn new(
        connection: ReadyConnection,
        request: Request<Upload>,
        max_response_bytes: usize,
    ) -> Self {
        let ReadyConnection(mut transport, mut hyper) = connection;
        let has_connection_auth = authenticates_connection(request.headers());
        let has_close_option = contains_close_option(request.headers());
        let state = hyper.state.clone();
        transport.set_mid_request(true);
        *lock(&state) = TransferState::new(transport, MAX_HEAD_BYTES, request.body());
        // Boxed, because hyper reserves space for dozens of requests on each connection.
        let request = request.map(|upload| {
            Box::new(RequestBody {
                upload,
                state,
                was_pending: false,
            })
        });
        Self {
            response: Box::pin(hyper.sender.send_request(request)),
            hyper,
            body: None,
            body_read_limit: incoming::get_read_limit(max_response_bytes),
            has_unknown_coding: false,
            has_early_response: false,
            has_connection_auth,
            has_close_option,
        }
    }

    /// Sends the request and waits for the headers of the final (not 1xx) response. They may arrive
    /// before the whole request has been sent.
    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Parts, Cause>> {
        self.poll_connection(cx);
        // `unconstrained` lifts tokio's task budget, so `Pending` means no headers have arrived.
        let Poll::Ready(response) = pin!(unconstrained(&mut self.response)).poll(cx) else {
            self.check_read_limit(Http1Error::HeadTooLarge)?;
            return Poll::Pending;
        };
        let (mut head, body) = response
            .map_err(|error| self.classify_error(error))?
            .into_parts();
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            return Poll::Ready(Err(Http1Error::Upgrade.into()));
        }

        let state = &mut *lock(&self.hyper.state);
        (state.stats.status, state.stats.version) = (Some(head.status), Some(head.version));
        state.read_limit = self.body_read_limit;
        state.has_reached_read_limit = false;
        self.has_early_response = !state.stats.is_fully_sent;
        state.is_write_stopped |= self.has_early_response && !head.status.is_success();
        self.has_unknown_coding = has_unknown_transfer_coding(&head.headers);
        self.has_close_option |= contains_close_option(&head.headers);
        // `Transfer-Encoding` overrides `Content-Length`, which hyper 1.11.0 leaves in the headers.
        if head.headers.contains_key(TRANSFER_ENCODING) {
            head.headers.remove(CONTENT_LENGTH);
        }
        self.body = Some(body);
        Poll::Ready(Ok(head))
    }

    /// Returns the next chunk of the body, without framing. After an early 2xx, the end of the body is
    /// reported only once the whole request has been sent.
    pub(crate) fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Cause>> {
        if let Some(data) = ready!(self.poll_body(cx))? {
            return Poll::Ready(match self.has_unknown_coding {
                true => Err(Http1Error::TransferCoding.into()),
                false => Ok(Some(data)),
            });
        }
        self.body = None;
        ready!(self.poll_upload(cx))?;
        // Only hyper knows whether the connection can be reused. That needs no more I/O, so reads are
        // stopped: this may run with no task budget, which a flood of TLS records could exploit.
        if !self.has_early_response && !self.hyper.sender.is_ready() {
            lock(&self.hyper.state).stop_reading();
            self.poll_connection(cx);
            ready!(self.hyper.sender.poll_ready(cx)).ok();
        }
        Poll::Ready(Ok(None))
    }

    /// The number of body bytes that have not been read, if the server has declared it.
    pub(crate) fn get_remaining(&self) -> Option<u64> {
        let body = self.body.as_ref().filter(|body| !body.is_end_stream());
        body.map_or(Some(0), |body| body.size_hint().exact())
    }

    /// Whether the server has responded with a 2xx while the request is still being sent.
    pub(crate) fn is_uploading(&self) -> bool {
        self.has_early_response && {
            let stats = self.stats();
            !stats.is_fully_sent && stats.status.is_some_and(|status| status.is_success())
        }
    }

    pub(crate) fn stats(&self) -> TransferStats {
        lock(&self.hyper.state).stats
    }

    /// Takes the connection back once the body has ended, if it can carry another request.
    ///
    /// With `keep_hyper_state`, it keeps its [`HyperConnection`] for the next request if it can.
    pub(crate) fn into_connection(mut self, keep_hyper_state: bool) -> Option<Connection> {
        let (stats, transport) = (self.stats(), self.take_transport()?);
        // After an early response, the server may read the rest of the upload as a new request.
        if !self.hyper.sender.is_ready() || self.has_early_response || self.has_close_option {
            return None;
        }
        // The next request may be another tenant's, and must not inherit this one's identity.
        if self.has_connection_auth && stats.status != Some(StatusCode::UNAUTHORIZED) {
            return None;
        }
        // Two references are `hyper` and its `MeteredIo`. A third would be this request's body.
        let keep_hyper_state = keep_hyper_state
            && Arc::strong_count(&self.hyper.state) == 2
            && stats.bytes_sent.max(stats.bytes_received) <= MAX_BYTES_TO_KEEP_HYPER_STATE
            // After an HTTP/1.0 response, hyper would send the next request as HTTP/1.0 too, and
            // omit a body of unknown length.
            && stats.version == Some(Version::HTTP_11);
        if !keep_hyper_state {
            let unparsed_bytes = self.hyper.connection.take()?.into_parts().read_buf;
            if !unparsed_bytes.is_empty() {
                return None;
            }
        }
        Some(Connection {
            transport,
            hyper: keep_hyper_state.then_some(self.hyper),
        })
    }

    fn poll_connection(&mut self, cx: &mut Context<'_>) {
        // Whatever error ends the connection also reaches the response or its body.
        if let Some(connection) = &mut self.hyper.connection
            && Pin::new(connection).poll(cx).is_ready()
        {
            self.hyper.connection = None;
            self.take_transport();
        }
    }

    fn take_transport(&mut self) -> Option<Transport> {
        let state = &mut *lock(&self.hyper.state);
        let mut transport = state.transport.take()?;
        if state.stats.is_fully_sent {
            transport.set_mid_request(false);
        }
        if self.has_early_response {
            // Read pending input first. Closing a socket that has unread bytes resets the
            // connection, which discards the request bytes that have not been delivered yet.
            transport.probe_liveness();
        }
        Some(transport)
    }

    fn poll_body(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Cause>> {
        let mut frame = poll_incoming(self.body.as_mut(), cx);
        if frame.is_pending() {
            self.poll_connection(cx);
            frame = poll_incoming(self.body.as_mut(), cx);
        }
        if frame.is_pending() {
            self.check_read_limit(Http1Error::ReadLimitExceeded(self.body_read_limit))?;
        }
        frame.map_err(|error| self.classify_error(error))
    }

    fn poll_upload(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Cause>> {
        if self.is_uploading() {
            self.poll_connection(cx);
        }
        if !self.is_uploading() {
            return Poll::Ready(Ok(()));
        }
        let state = &mut *lock(&self.hyper.state);
        if let Some(error) = state.body_error.take() {
            Poll::Ready(Err(error.into()))
        } else if state.is_write_stopped || self.hyper.connection.is_none() {
            Poll::Ready(Err(Http1Error::UploadIncomplete.into()))
        } else {
            Poll::Pending
        }
    }

    fn check_read_limit(&self, error: Http1Error) -> Result<(), Http1Error> {
        match lock(&self.hyper.state).has_reached_read_limit {
            true => Err(error),
            false => Ok(()),
        }
    }

    fn classify_error(&self, error: hyper::Error) -> Cause {
        let body_error = lock(&self.hyper.state).body_error.take();
        body_error.map_or_else(|| Http1Error::from(error).into(), Cause::from)
    }
}

/// Returns the next chunk of `body`, or `None` at its end. Trailers count as the end.
fn poll_incoming(
    body: Option<&mut Incoming>,
    cx: &mut Context<'_>,
) -> Poll<hyper::Result<Option<Bytes>>> {
    let Some(body) = body.filter(|body| !body.is_end_stream()) else {
        return Poll::Ready(Ok(None));
    };
    let frame = ready!(Pin::new(body).poll_frame(cx)).transpose()?;
    Poll::Ready(Ok(frame.and_then(|frame| frame.into_data().ok())))
}

/// hyper decodes only `chunked`, once, and only if it is listed last. The bytes of any other
/// transfer coding would be mistaken for the body.
fn has_unknown_transfer_coding(headers: &HeaderMap) -> bool {
    let are_all = |name: &[u8]| {
        list_items(headers, TRANSFER_ENCODING).all(|coding| coding.eq_ignore_ascii_case(name))
    };
    !are_all(b"chunked") && !are_all(b"identity")
}

/// hyper 1.11.0 ignores `Connection: close` in a request, and before a later `keep-alive` line.
fn contains_close_option(headers: &HeaderMap) -> bool {
    list_items(headers, CONNECTION).any(|option| option.eq_ignore_ascii_case(b"close"))
}

/// NTLM and Negotiate authenticate the connection, and not just the request that carries them.
fn authenticates_connection(headers: &HeaderMap) -> bool {
    headers.get(AUTHORIZATION).is_some_and(|value| {
        let mut tokens = value.as_bytes().trim_ascii().split(u8::is_ascii_whitespace);
        tokens.next().is_some_and(|scheme| {
            scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate")
        })
    })
}
