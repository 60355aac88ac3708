//! The state that a connection's task shares with its requests.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use futures_util::task::AtomicWaker;
use tokio::time::Instant;

use super::MAX_STREAMS;
use super::frame_limiter::FrameRateLimiter;
use crate::runtime::lock;

const UNKNOWN_STREAM_LIMIT: usize = usize::MAX;

pub(super) struct ConnectionState {
    stream_limit: AtomicUsize,
    is_retired: AtomicBool,
    pub(super) retire_waker: AtomicWaker,
    counters: Mutex<ConnectionCounters>,
}

pub(super) struct ConnectionCounters {
    pub(super) limiter: FrameRateLimiter,
    /// The bytes that the operating system has accepted, TLS included.
    pub(super) socket_bytes_sent: u64,
    /// The HTTP/2 bytes that have been read.
    pub(super) bytes_received: u64,
    pub(super) last_read: Instant,
    pub(super) response_count: u32,
    /// The connection has been idle, so the socket must be read before the next write.
    pub(super) needs_probe: bool,
    pub(super) has_exceeded_limit: bool,
    /// h2 passes on only the text of this error, which may be a TLS alert.
    pub(super) read_error: Option<io::Error>,
    /// Nothing more will be written, so `socket_bytes_sent` is final.
    pub(super) is_write_closed: bool,
    /// The uploads whose last byte h2 has written since the last flush.
    unflushed_uploads: Vec<Arc<UploadProgress>>,
}

impl ConnectionState {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            stream_limit: AtomicUsize::new(UNKNOWN_STREAM_LIMIT),
            is_retired: AtomicBool::new(false),
            retire_waker: AtomicWaker::new(),
            counters: Mutex::new(ConnectionCounters {
                limiter: FrameRateLimiter::new(now),
                socket_bytes_sent: 0,
                bytes_received: 0,
                last_read: now,
                response_count: 0,
                needs_probe: false,
                has_exceeded_limit: false,
                read_error: None,
                is_write_closed: false,
                unflushed_uploads: Vec::new(),
            }),
        }
    }

    /// h2 takes this lock under its own, through `UploadChunk`, so its holder must not call h2.
    pub(super) fn lock_counters(&self) -> MutexGuard<'_, ConnectionCounters> {
        lock(&self.counters)
    }

    pub(super) fn stream_limit(&self) -> Option<usize> {
        match self.stream_limit.load(Relaxed) {
            _ if self.is_retired.load(Relaxed) => Some(0),
            UNKNOWN_STREAM_LIMIT => None,
            limit => Some(limit),
        }
    }

    pub(super) fn set_stream_limit(&self, limit: usize) {
        self.stream_limit.store(limit.min(MAX_STREAMS), Relaxed);
    }

    /// Accepts no more requests. The connection closes after the current ones have finished.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
        self.retire_waker.wake();
    }

    pub(super) fn finish_on_flush(&self, upload: Arc<UploadProgress>) {
        let mut counters = self.lock_counters();
        match counters.is_write_closed {
            true => upload.finish(false),
            false => counters.unflushed_uploads.push(upload),
        }
    }

    pub(super) fn record_flush(&self) {
        for upload in self.lock_counters().unflushed_uploads.drain(..) {
            upload.finish(true);
        }
    }

    pub(super) fn record_write_closed(&self) {
        self.retire();
        let mut counters = self.lock_counters();
        counters.is_write_closed = true;
        for upload in counters.unflushed_uploads.drain(..) {
            upload.finish(false);
        }
    }
}

#[derive(Default)]
pub(super) struct UploadProgress {
    written_bytes: AtomicU64,
    /// Set when the upload ends: true if the operating system has accepted its last byte.
    pub(super) is_complete: OnceLock<bool>,
    /// Woken when either of the other fields changes.
    pub(super) waker: AtomicWaker,
}

impl UploadProgress {
    pub(super) fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Relaxed)
    }

    pub(super) fn record_write(&self, byte_count: usize) {
        self.written_bytes.fetch_add(byte_count as u64, Relaxed);
        self.waker.wake();
    }

    pub(super) fn finish(&self, is_complete: bool) {
        self.is_complete.set(is_complete).ok();
        self.waker.wake();
    }
}
