//! h2's handles for one request, shared by its exchange and the connection's task.

use std::mem;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use http::Request;
use http::response::Parts;

use super::error::Http2Error;
use super::upload::UploadChunk;

/// When this is dropped, h2 resets an unfinished stream and releases its flow-control capacity.
#[derive(Default)]
pub(super) struct Stream {
    /// Set until the stream is opened or rejected.
    request: Option<Request<()>>,
    has_request_body: bool,
    first_chunk: Option<UploadChunk>,
    /// Set once the stream is open.
    handles: Option<(ResponseFuture, SendStream<UploadChunk>)>,
    head: Option<Parts>,
    body: Option<RecvStream>,
    /// Unread bytes that were taken from `body`. They still count against the stream's window.
    buffer: Vec<u8>,
    /// The exchange's waker, with which the connection's task polls the handles.
    waker: Option<Waker>,
}

impl Stream {
    pub(super) fn new(request: Request<()>, has_request_body: bool) -> Self {
        Self {
            request: Some(request),
            has_request_body,
            ..Self::default()
        }
    }

    /// Queues the HEADERS frame and the first DATA frame, which h2 then writes together.
    pub(super) fn open(&mut self, mut sender: SendRequest<UploadChunk>) {
        let send = |request| sender.send_request(request, !self.has_request_body).ok();
        self.handles = self.request.take().and_then(send);
        if self.handles.is_none() {
            return self.reject();
        }
        if let Some(chunk) = self.first_chunk.take() {
            self.send_chunk(chunk);
        }
        // Registers the exchange's waker.
        self.coalesce_frames();
    }

    /// Fails the request if it has not been given to h2.
    pub(super) fn reject(&mut self) {
        self.request = None;
        self.waker.iter().for_each(Waker::wake_by_ref);
    }

    pub(super) fn is_rejected(&self) -> bool {
        self.request.is_none() && self.handles.is_none()
    }

    /// Returns false if the stream has been reset.
    pub(super) fn send_chunk(&mut self, chunk: UploadChunk) -> bool {
        let is_last = chunk.is_last;
        match &mut self.handles {
            Some((_, sender)) => sender.send_data(chunk, is_last).is_ok(),
            None => self.first_chunk.replace(chunk).is_none(),
        }
    }

    /// Ready once the stream has been reset or its connection has ended.
    pub(super) fn poll_reset(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.handles {
            Some((_, sender)) => sender.poll_reset(cx).map(drop),
            None => Poll::Pending,
        }
    }

    /// Resets a stream whose response has begun. Once both ends of a stream have been queued, h2
    /// does not reset it on drop, even if request data is still waiting for the server's window.
    pub(super) fn cancel_upload(&mut self) {
        self.coalesce_frames();
        if let (Some((_, sender)), Some(_)) = (&mut self.handles, &self.body) {
            sender.send_reset(Reason::CANCEL);
        }
    }

    /// Moves what h2 has queued into `head` and `buffer`. A queued frame takes about 250 bytes
    /// however short it is, and keeps a whole read buffer allocated.
    pub(super) fn coalesce_frames(&mut self) {
        let Some(waker) = self.waker.take() else {
            return;
        };
        // h2 repeats an error, or the end of the body, when the exchange polls.
        let cx = &mut Context::from_waker(&waker);
        if let (Poll::Ready(Ok(())), Some(body)) = (self.poll_response(cx), &mut self.body) {
            while let Poll::Ready(Some(Ok(data))) = body.poll_data(cx) {
                self.buffer.extend_from_slice(&data);
            }
        }
        self.waker = Some(waker);
    }

    pub(super) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Parts, Http2Error>> {
        self.waker = Some(cx.waker().clone());
        ready!(self.poll_response(cx))?;
        Poll::Ready(Ok(self.head.take().expect("the head is taken only once")))
    }

    /// Returns the next bytes of the response body, and releases their part of the window.
    pub(super) fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Http2Error>>> {
        let (Some(body), Some(waker)) = (&mut self.body, &mut self.waker) else {
            return Poll::Ready(None);
        };
        waker.clone_from(cx.waker());
        let data = match self.buffer.is_empty() {
            true => ready!(body.poll_data(cx)?),
            false => Some(mem::take(&mut self.buffer).into()),
        };
        if let Some(data) = &data {
            body.flow_control().release_capacity(data.len())?;
        }
        Poll::Ready(data.map(Ok))
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.buffer.is_empty() && self.body.as_ref().is_none_or(RecvStream::is_end_stream)
    }

    /// Waits until the response has arrived, which sets `head` and `body`.
    fn poll_response(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Http2Error>> {
        match &mut self.handles {
            _ if self.body.is_some() => {}
            Some((response, _)) => {
                let (head, body) = ready!(response.poll_unpin(cx))?.into_parts();
                (self.head, self.body) = (Some(head), Some(body));
            }
            None if self.request.is_some() => return Poll::Pending,
            None => return Poll::Ready(Err(Http2Error::ConnectionClosed)),
        }
        Poll::Ready(Ok(()))
    }
}
