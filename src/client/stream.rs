use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io, mem};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, StatusCode, Version};
use http_body::{Frame, SizeHint};
use http_body_util::BodyDataStream;
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;

use super::body::ResponseBody;
use super::context::RequestContext;
use super::response::{Response, format_response};
use crate::message::{
    BodyError, FailedStatus, ResponseHead, decode_text, decode_text_prefix, list_items,
};
use crate::report::{Cause, Error, ErrorKind, Receipt};
use crate::url::Target;

/// A response whose body is read in chunks, under the request's deadline and cap.
///
/// It is also an [`http_body::Body`]. Exceeding the cap or the deadline is an error, so a truncated
/// body never looks complete. It counts as a request in flight, and holds its connection, until the
/// body ends, the deadline expires or it is dropped.
pub struct ResponseStream {
    head: ResponseHead,
    body: ResponseBody,
    context: Box<RequestContext>,
    state: StreamState,
    was_truncated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StreamState {
    Reading,
    Ended,
    Failed,
}

impl ResponseStream {
    pub(super) fn new(
        head: ResponseHead,
        body: ResponseBody,
        context: Box<RequestContext>,
    ) -> Self {
        let mut stream = Self {
            head,
            body,
            context,
            state: StreamState::Reading,
            was_truncated: false,
        };
        stream.update_state();
        stream
    }

    /// The status.
    pub fn status(&self) -> StatusCode {
        self.head.status
    }

    /// The HTTP version of the response.
    pub fn version(&self) -> Version {
        self.head.version
    }

    /// The headers. If the body is decompressed, `Content-Length` is removed, and so are the known
    /// codings in `Content-Encoding`. An unknown coding's name stays in that header.
    pub fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }

    /// The URL that the response came from, after any redirects.
    pub fn target(&self) -> &Target {
        &self.head.target
    }

    /// The length of the whole body, if the server declared it and the body is not decompressed.
    ///
    /// The server can declare any number, so compare it with a limit before you allocate for it.
    pub fn content_length(&self) -> Option<u64> {
        let value = list_items(&self.head.headers, CONTENT_LENGTH).next()?;
        str::from_utf8(value).ok()?.parse().ok()
    }

    /// Turns a 4xx or 5xx into an error, like [`Response::error_for_status`], and discards its
    /// body. To keep that body, call [`Self::into_response`] first.
    pub fn error_for_status(mut self) -> Result<Self, Error> {
        let status = self.head.status;
        if !status.is_client_error() && !status.is_server_error() {
            return Ok(self);
        }
        self.ensure_not_failed()?;
        self.take_buffer_and_close();
        Err(self.create_error(FailedStatus(status).into()))
    }

    /// Reads the rest of the body, as [`send`](crate::RequestBuilder::send) would have.
    pub async fn into_response(mut self) -> Result<Response, Error> {
        self.ensure_not_failed()?;
        let result = self.body.collect(&mut self.context).await;
        result.map_err(|cause| self.record_failure(cause))?;
        let body = self.take_buffer_and_close();
        Ok(Response::new(
            self.head,
            body,
            self.context.recorder.take_receipt(),
        ))
    }

    /// Converts the rest of the body to a `Stream` of what [`Self::chunk`] returns.
    pub fn bytes_stream(self) -> impl Stream<Item = Result<Bytes, Error>> + Send + Unpin {
        BodyDataStream::new(self)
    }

    /// Converts the rest of the body to a reader, for `tokio::io::copy` or `lines`. Each of its I/O
    /// errors wraps an [`Error`], which `io::Error::downcast` returns.
    pub fn into_async_read(self) -> impl AsyncBufRead + Send + Unpin {
        StreamReader::new(self.bytes_stream().map_err(|error| match error.kind() {
            ErrorKind::Timeout => io::Error::new(io::ErrorKind::TimedOut, error),
            _ => io::Error::other(error),
        }))
    }

    /// Returns the next decoded bytes, or `None` at the end of the body. It is cancel safe:
    /// dropping the future loses no data.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }

    /// Returns the next `count` bytes of the body, or fewer if it ends first, and discards the
    /// rest.
    ///
    /// The body may be of any size, but `count` must be within the cap. If reading fails, the
    /// error's [`partial_body`](Error::partial_body) has the bytes read so far. Either way, nothing
    /// more can be read afterwards. Stopping before the end of the body closes an HTTP/1
    /// connection, or resets an HTTP/2 stream.
    pub async fn first_bytes(&mut self, count: usize) -> Result<Bytes, Error> {
        self.ensure_not_failed()?;
        let result = self.body.fill_buffer(count, &mut self.context).await;
        result.map_err(|cause| self.record_failure(cause))?;
        if self.body.buffer.len() == count && self.body.get_remaining().is_none() {
            // Only another read can tell whether the body ends here.
            (self.body)
                .read_briefly(count.saturating_add(1), &mut self.context)
                .await;
        }
        self.was_truncated |= self.body.buffer.len() > count || !self.body.has_ended();
        let mut prefix = self.take_buffer_and_close();
        prefix.truncate(count);
        Ok(prefix)
    }

    /// Like [`Self::first_bytes`], decoded as [`Response::text`] does. A character that `count`
    /// would cut in half is left out.
    pub async fn first_text(&mut self, count: usize) -> Result<String, Error> {
        let prefix = self.first_bytes(count).await?;
        Ok(match self.was_truncated {
            true => decode_text_prefix(&self.head.headers, &prefix),
            false => decode_text(&self.head.headers, &prefix).into_owned(),
        })
    }

    /// Whether [`Self::first_bytes`] or [`Self::first_text`] stopped before the end of the body.
    pub fn was_truncated(&self) -> bool {
        self.was_truncated
    }

    /// The record of the request so far.
    pub fn receipt(&self) -> &Receipt {
        self.context.recorder.receipt()
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        self.ensure_not_failed()?;
        let chunk = ready!(self.body.poll_chunk(cx, &mut self.context));
        let chunk = chunk.map_err(|cause| self.record_failure(cause))?;
        self.update_state();
        Poll::Ready(Ok(chunk))
    }

    fn take_buffer_and_close(&mut self) -> Bytes {
        self.body.close();
        let bytes = self.body.buffer.take_bytes();
        self.update_state();
        bytes
    }

    /// Runs whenever control returns to the caller, who may never poll again.
    fn update_state(&mut self) {
        if !self.body.is_consumed() {
            self.context.deadline.start_timer();
        } else if mem::replace(&mut self.state, StreamState::Ended) == StreamState::Reading {
            self.context.recorder.record_success();
            self.context.recorder.notify_observer();
        }
    }

    fn record_failure(&mut self, cause: Cause) -> Error {
        self.state = StreamState::Failed;
        self.body.abort(&cause, &mut self.context);
        let head = Some((self.head.status, self.head.headers.clone()));
        let error = self
            .context
            .record_failure(cause, head, self.body.buffer.take_bytes());
        self.context.recorder.notify_observer();
        error
    }

    fn ensure_not_failed(&self) -> Result<(), Error> {
        match self.state {
            StreamState::Failed => Err(self.create_error(BodyError::AlreadyFailed.into())),
            _ => Ok(()),
        }
    }

    /// Returns an error that leaves the receipt unchanged.
    fn create_error(&self, cause: Cause) -> Error {
        let head = Some((self.head.status, self.head.headers.clone()));
        let progress = self.context.get_progress(head, Bytes::new());
        self.context.recorder.create_error(cause, progress)
    }
}

impl http_body::Body for ResponseStream {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.poll_chunk(cx)
            .map(|chunk| Some(chunk.transpose()?.map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.state == StreamState::Ended
    }

    /// Gives no size until the body has ended. Callers allocate memory from this hint, so it must
    /// not repeat a `Content-Length` that the server could have made up.
    fn size_hint(&self) -> SizeHint {
        match self.is_end_stream() {
            true => SizeHint::with_exact(0),
            false => SizeHint::default(),
        }
    }
}

/// The header values are marked sensitive, since `http::Response` shows them in `Debug`.
impl From<ResponseStream> for http::Response<ResponseStream> {
    fn from(stream: ResponseStream) -> Self {
        let (mut head, ()) = http::Response::new(()).into_parts();
        (head.status, head.version) = (stream.head.status, stream.head.version);
        head.headers = stream.head.headers.clone();
        for value in head.headers.values_mut() {
            value.set_sensitive(true);
        }
        Self::from_parts(head, stream)
    }
}

impl fmt::Debug for ResponseStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        format_response("ResponseStream", &self.head, f)
    }
}
