//! A connection's handle, and the single task that drives it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select;
use h2::client::{self, Builder, SendRequest};
use h2::{Ping, PingPong};
use tokio::sync::mpsc;
use tokio::time::{sleep_until, timeout};

use super::error::Http2Error;
use super::io::MeteredIo;
use super::state::ConnectionState;
use super::stream::Stream;
use super::upload::UploadChunk;
use super::{MAX_STREAMS, STREAM_WINDOW};
use crate::connect::{ConnectionMeta, Transport};
use crate::limits::{CpuLimiter, TimeSlice};
use crate::message::incoming::MAX_HEAD_BYTES;
use crate::report::Cause;
use crate::runtime::lock;

/// A PING is sent after this long without input.
const PING_INTERVAL: Duration = Duration::from_secs(15);
/// With `PING_INTERVAL`, this detects a dead connection within the default timeout of 30 s.
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// All connections that receive runs of small frames share the CPU time of a single tenant.
static SMALL_FRAME_CPU_LIMITER: LazyLock<CpuLimiter> = LazyLock::new(CpuLimiter::new);

/// Dropping it ends the task, which closes the socket.
pub(crate) struct Connection {
    meta: Arc<ConnectionMeta>,
    pub(super) state: Arc<ConnectionState>,
    stream_sender: mpsc::UnboundedSender<Weak<Mutex<Stream>>>,
}

impl Connection {
    /// Writes the connection preface to `transport`. Nothing more happens until the driver is spawned.
    pub(crate) async fn open(mut transport: Transport) -> Result<(Arc<Self>, Driver), Cause> {
        transport.set_mid_request(true);
        let meta = transport.meta().clone();
        let state = Arc::new(ConnectionState::new());
        let (request_sender, connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(1)
            .initial_window_size(STREAM_WINDOW)
            // Exceeds the sum of all stream windows, so unread responses cannot stall the others.
            .initial_connection_window_size(STREAM_WINDOW * (MAX_STREAMS as u32 + 1))
            // h2 rejects a header list of exactly this size.
            .max_header_list_size(MAX_HEAD_BYTES as u32 + 1)
            .handshake(MeteredIo::new(transport, state.clone()))
            .await
            .map_err(Http2Error::from)?;

        let (stream_sender, queued_streams) = mpsc::unbounded_channel();
        let driver = Driver {
            connection,
            request_sender,
            queued_streams,
            open_streams: Vec::new(),
            time_slice: None,
            state: state.clone(),
        };
        let connection = Self {
            meta,
            state,
            stream_sender,
        };
        Ok((Arc::new(connection), driver))
    }

    /// Queues `stream` for the driver. If the request opened it, a driver on another thread could
    /// write the HEADERS frame before the first DATA frame was queued, and a server that responds
    /// without reading could then stop the upload of even a small body.
    pub(super) fn queue_stream(&self, stream: &Arc<Mutex<Stream>>) {
        self.stream_sender.send(Arc::downgrade(stream)).ok();
        // Checked after `send`, which can succeed while the driver is being dropped.
        if self.stream_sender.is_closed() {
            lock(stream).reject();
        }
    }

    pub(crate) fn meta(&self) -> &Arc<ConnectionMeta> {
        &self.meta
    }

    /// How many requests have had a response.
    pub(crate) fn response_count(&self) -> u32 {
        self.state.lock_counters().response_count
    }

    /// How many requests it can carry at once: `None` until the server has sent its SETTINGS, and
    /// zero once it takes no more.
    pub(crate) fn stream_limit(&self) -> Option<usize> {
        self.state.stream_limit()
    }

    /// Arranges for `waker` to be woken when the connection stops taking requests.
    pub(crate) fn register_waker(&self, waker: &Waker) {
        self.state.retire_waker.register(waker);
    }
}

pub(crate) struct Driver {
    connection: client::Connection<MeteredIo, UploadChunk>,
    request_sender: SendRequest<UploadChunk>,
    queued_streams: mpsc::UnboundedReceiver<Weak<Mutex<Stream>>>,
    open_streams: Vec<Weak<Mutex<Stream>>>,
    /// Set from a full batch of small frames until the next request.
    time_slice: Option<TimeSlice>,
    state: Arc<ConnectionState>,
}

impl Driver {
    /// Runs the connection. `handshake` is dropped as soon as the stream limit is known.
    pub(crate) fn spawn(mut self, handshake: impl Send + 'static) {
        let ping_pong = self.connection.ping_pong().expect("it is taken only once");
        let keep_alive = run_keep_alive(ping_pong, self.state.clone());
        let mut handshake = Some(handshake);
        let connection = poll_fn(move |cx| {
            let result = self.poll(cx);
            handshake.take_if(|_| self.state.stream_limit().is_some());
            result
        });
        tokio::spawn(async { _ = select(pin!(connection), pin!(keep_alive)).await });
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(stream) = self.queued_streams.poll_recv(cx) {
            match stream {
                Some(stream) => self.open_stream(stream),
                None => return Poll::Ready(()),
            }
        }
        let mut poll_connection = |cx: &mut Context<'_>| self.connection.poll_unpin(cx);
        let result = match &mut self.time_slice {
            Some(slice) => ready!(slice.poll(cx, &SMALL_FRAME_CPU_LIMITER, poll_connection)),
            None => poll_connection(cx),
        };

        let mut counters = self.state.lock_counters();
        let has_settings = counters.limiter.has_settings;
        let is_batch_full = counters.limiter.take_full_batch();
        drop(counters);
        if has_settings {
            (self.state).set_stream_limit(self.request_sender.current_max_send_streams());
        }
        if is_batch_full {
            // `MeteredIo` has stopped reading, and has registered no waker.
            cx.waker().wake_by_ref();
            self.time_slice.get_or_insert_default();
            for stream in self.open_streams.iter().filter_map(Weak::upgrade) {
                lock(&stream).coalesce_frames();
            }
        }
        // h2 reports a connection error to each stream.
        result.map(drop)
    }

    fn open_stream(&mut self, handle: Weak<Mutex<Stream>>) {
        let Some(stream) = handle.upgrade() else {
            return;
        };
        // A clone is always ready. If the server has just lowered its limit, h2 queues the stream.
        lock(&stream).open(self.request_sender.clone());
        if self.open_streams.len() == self.open_streams.capacity() {
            self.open_streams.retain(|stream| stream.strong_count() > 0);
            self.open_streams.reserve(self.open_streams.len());
        }
        self.open_streams.push(handle);
        self.time_slice = None;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.queued_streams.close();
        while let Ok(stream) = self.queued_streams.try_recv() {
            stream.upgrade().inspect(|stream| lock(stream).reject());
        }
    }
}

/// Pings the server whenever it has sent nothing for `PING_INTERVAL`. Returns if a PING fails.
async fn run_keep_alive(mut ping_pong: PingPong, state: Arc<ConnectionState>) -> Option<()> {
    loop {
        let last_read = state.lock_counters().last_read;
        sleep_until(last_read + PING_INTERVAL).await;
        if state.lock_counters().last_read == last_read {
            let pong = timeout(PING_TIMEOUT, ping_pong.ping(Ping::opaque())).await;
            pong.ok()?.ok()?;
        }
    }
}
