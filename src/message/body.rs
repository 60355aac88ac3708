use std::fmt;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use crate::runtime::BoxError;

/// Each read of a file is a trip to a blocking thread, so reads are large.
const READ_BYTES: usize = 256 * 1024;

/// A request body: bytes, from any of the usual types, a file, or a [stream](Self::stream).
#[derive(Default)]
pub struct Body(pub(super) BodyKind);

pub(super) enum BodyKind {
    Bytes(Bytes),
    Stream {
        /// `None` once an upload has taken it.
        stream: Option<UnsyncBoxBody<Bytes, BoxError>>,
        /// From the stream's size hint, or else from the caller's `Content-Length`.
        length: Option<u64>,
    },
}

impl Body {
    /// A body that is produced while it is sent. The request's size limit and deadline apply to it.
    ///
    /// It is sent with `Content-Length` if its size hint is exact or you set that header, and
    /// chunked otherwise. The last bytes are held back until the stream ends without an error, so a
    /// server never takes a failed stream for a complete body. Trailers cannot be sent, so a stream
    /// that yields any fails the request as [invalid](crate::ErrorKind::InvalidRequest).
    ///
    /// A stream cannot be signed or sent twice, so it cannot be used with
    /// [`before_send`](crate::RequestBuilder::before_send) or follow a 307 or 308. A client's
    /// [`Retry`](crate::Retry) applies only to a try that failed before it had a connection.
    pub fn stream<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        if body.is_end_stream() {
            return Self::default();
        }
        Self(BodyKind::Stream {
            length: body.size_hint().exact(),
            stream: Some(body.map_err(Into::into).boxed_unsync()),
        })
    }

    /// A [stream](Self::stream) of what `reader` yields. A `tokio::fs::File` also converts with
    /// `into`.
    ///
    /// Set `Content-Length` if you know it, because some servers reject a chunked upload.
    pub fn from_reader(reader: impl AsyncRead + Send + 'static) -> Self {
        let chunks = ReaderStream::with_capacity(reader, READ_BYTES);
        Self::stream(StreamBody::new(chunks.map_ok(Frame::data)))
    }

    pub(crate) fn as_bytes(&self) -> Option<&Bytes> {
        match &self.0 {
            BodyKind::Bytes(bytes) => Some(bytes),
            BodyKind::Stream { .. } => None,
        }
    }

    pub(crate) fn is_stream(&self) -> bool {
        self.as_bytes().is_none()
    }

    /// Whether this is a stream that an upload has taken, so that it cannot be sent again.
    pub(crate) fn is_taken(&self) -> bool {
        matches!(self.0, BodyKind::Stream { stream: None, .. })
    }

    pub(crate) fn length(&self) -> Option<u64> {
        match &self.0 {
            BodyKind::Bytes(bytes) => Some(bytes.len() as u64),
            BodyKind::Stream { length, .. } => *length,
        }
    }
}

impl Default for BodyKind {
    fn default() -> Self {
        Self::Bytes(Bytes::new())
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body")
            .field("length", &self.length())
            .finish_non_exhaustive()
    }
}

macro_rules! body_from_bytes {
    ($($type:ty),+) => {$(
        impl From<$type> for Body {
            fn from(bytes: $type) -> Self {
                Self(BodyKind::Bytes(bytes.into()))
            }
        }
    )+};
}
body_from_bytes!(Bytes, Vec<u8>, String, &'static [u8], &'static str);

impl From<Full<Bytes>> for Body {
    fn from(body: Full<Bytes>) -> Self {
        body.into_inner().unwrap_or_default().into()
    }
}

impl From<Empty<Bytes>> for Body {
    fn from(_: Empty<Bytes>) -> Self {
        Self::default()
    }
}

impl From<tokio::fs::File> for Body {
    fn from(file: tokio::fs::File) -> Self {
        Self::from_reader(file)
    }
}

impl From<()> for Body {
    fn from((): ()) -> Self {
        Self::default()
    }
}
