//! An HTTP/1 connection between requests.

use std::sync::{Arc, Mutex};

use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use super::error::Http1Error;
use super::metered_io::{MeteredIo, RequestBody, TransferState};
use crate::connect::Transport;
use crate::message::incoming::MAX_RESPONSE_HEADERS;
use crate::report::Cause;

/// hyper's buffer limit, which leaves room for the largest response headers that are allowed.
const MAX_BUFFER_BYTES: usize = 128 * 1024;

pub(crate) struct Connection {
    pub(crate) transport: Transport,
    /// Kept only while the connection is in constant use, because hyper's buffers are large.
    pub(super) hyper: Option<Box<HyperConnection>>,
}

impl Connection {
    pub(crate) fn new(transport: Transport) -> Self {
        Self {
            transport,
            hyper: None,
        }
    }

    /// Creates hyper's state if the connection has none. This does no I/O.
    pub(crate) async fn prepare_for_request(
        self,
        config: &Config,
    ) -> Result<ReadyConnection, Cause> {
        let hyper = match self.hyper {
            Some(hyper) => hyper,
            // Boxed, so that every request's future need not be large enough for this one.
            None => Box::pin(HyperConnection::new(config)).await?,
        };
        Ok(ReadyConnection(self.transport, hyper))
    }

    pub(crate) fn release_buffers(&mut self) {
        self.hyper = None;
    }

    #[cfg(all(test, feature = "testing"))]
    pub(crate) fn has_buffers(&self) -> bool {
        self.hyper.is_some()
    }
}

pub(crate) struct ReadyConnection(pub(super) Transport, pub(super) Box<HyperConnection>);

/// hyper's parser state and buffers for one connection. They are never used for another.
pub(super) struct HyperConnection {
    pub(super) sender: http1::SendRequest<Box<RequestBody>>,
    /// `None` once hyper has finished with it.
    pub(super) connection: Option<http1::Connection<TokioIo<MeteredIo>, Box<RequestBody>>>,
    pub(super) state: Arc<Mutex<TransferState>>,
}

impl HyperConnection {
    async fn new(config: &Config) -> Result<Box<Self>, Http1Error> {
        let state = Arc::<Mutex<TransferState>>::default();
        let io = TokioIo::new(MeteredIo(state.clone()));
        let (sender, connection) = config.0.handshake(io).await?;
        Ok(Box::new(Self {
            sender,
            connection: Some(connection),
            state,
        }))
    }
}

/// One client's settings for hyper.
pub(crate) struct Config(http1::Builder);

impl Config {
    pub(crate) fn new(title_case_headers: bool) -> Self {
        let mut builder = http1::Builder::new();
        builder
            .max_headers(MAX_RESPONSE_HEADERS)
            .max_buf_size(MAX_BUFFER_BYTES)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .title_case_headers(title_case_headers);
        Self(builder)
    }
}
