//! The events that servers and callers observed, in memory that does not grow during the run.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::time::Duration;

use tokio::time::Instant;

use crate::caller::DEADLINE_TOLERANCE;
use crate::plan::RequestPlan;

pub struct EventRecorder {
    pub max_overrun_micros: AtomicU64,
    pub corrupt_request_count: AtomicU64,
    /// How long the client may take to notice that an HTTP/2 connection has ended.
    pub close_detection_delay: Duration,
    /// For each request, a set of [`RequestFlag`]s.
    flags: Vec<AtomicU16>,
    /// For each host, the connection faults that no failure has been attributed to yet.
    connection_faults: Mutex<HashMap<String, usize>>,
    /// For each host, the number of active outages, and when the last one ended.
    outages: Mutex<HashMap<(String, CloseKind), (usize, Instant)>>,
    last_restarts: Mutex<HashMap<SocketAddr, Instant>>,
    /// Event counts, keyed by topic and event.
    event_counts: Mutex<BTreeMap<(&'static str, Cow<'static, str>), usize>>,
}

#[derive(Clone, Copy)]
pub enum RequestFlag {
    Arrived,
    ArrivedTwice,
    RespondedEarly,
    UploadComplete,
    /// The client ended the connection while the server was still reading the upload.
    UploadTruncated,
    ReportedUnsent,
    ReportedSuccess,
    Refused,
    RefusedTwice,
    /// The server aborted the HTTP/2 connection on which the request had arrived.
    ConnectionLost,
    /// The request arrived on an HTTP/2 connection of another tenant or host.
    OnWrongConnection,
}

/// How a server ended an HTTP/2 connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CloseKind {
    Graceful,
    Abrupt,
}

/// Until this is dropped, the client may send requests on an HTTP/2 connection that the server no
/// longer reads.
pub struct OutageGuard<'a> {
    recorder: &'a EventRecorder,
    key: (String, CloseKind),
}

impl Drop for OutageGuard<'_> {
    fn drop(&mut self) {
        let mut outages = self.recorder.outages.lock().unwrap();
        let (active_count, ended_at) = outages.get_mut(&self.key).unwrap();
        (*active_count, *ended_at) = (*active_count - 1, Instant::now());
    }
}

impl EventRecorder {
    pub fn new(request_count: usize) -> Self {
        Self {
            max_overrun_micros: 0.into(),
            corrupt_request_count: 0.into(),
            close_detection_delay: DEADLINE_TOLERANCE,
            flags: (0..request_count).map(|_| 0.into()).collect(),
            connection_faults: Mutex::default(),
            outages: Mutex::default(),
            last_restarts: Mutex::default(),
            event_counts: Mutex::default(),
        }
    }

    pub fn request_count(&self) -> usize {
        self.flags.len()
    }

    /// Sets `flag` on request `id`, and returns whether it was already set.
    pub fn set_flag(&self, id: usize, flag: RequestFlag) -> bool {
        let bit = 1 << flag as u8;
        self.flags[id].fetch_or(bit, Relaxed) & bit != 0
    }

    pub fn has_flag(&self, id: usize, flag: RequestFlag) -> bool {
        self.flags[id].load(Relaxed) & (1 << flag as u8) != 0
    }

    pub fn record_arrival(&self, id: usize) {
        if self.set_flag(id, RequestFlag::Arrived) {
            self.set_flag(id, RequestFlag::ArrivedTwice);
        }
    }

    pub fn record_connection_fault(&self, host: String) {
        *self
            .connection_faults
            .lock()
            .unwrap()
            .entry(host)
            .or_default() += 1;
    }

    /// Consumes one of the connection faults of `host`, since each can fail only one request.
    pub fn consume_connection_fault(&self, host: &str) -> bool {
        let mut connection_faults = self.connection_faults.lock().unwrap();
        let remaining = connection_faults
            .get_mut(host)
            .filter(|remaining| **remaining > 0);
        remaining.map(|remaining| *remaining -= 1).is_some()
    }

    pub fn begin_outage(&self, host: &str, close_kind: CloseKind) -> OutageGuard<'_> {
        let (key, mut outages) = ((host.to_owned(), close_kind), self.outages.lock().unwrap());
        outages.entry(key.clone()).or_insert((0, Instant::now())).0 += 1;
        OutageGuard {
            recorder: self,
            key,
        }
    }

    pub fn had_outage_since(&self, start: Instant, host: &str, close_kind: CloseKind) -> bool {
        let outages = self.outages.lock().unwrap();
        let outage = outages.get(&(host.to_owned(), close_kind));
        outage.is_some_and(|&(active_count, ended_at)| {
            active_count > 0 || start <= ended_at + self.close_detection_delay
        })
    }

    pub fn record_restart(&self, server: SocketAddr) {
        self.record_event("server", "restart");
        self.last_restarts
            .lock()
            .unwrap()
            .insert(server, Instant::now());
    }

    pub fn get_last_restart(&self, server: SocketAddr) -> Option<Instant> {
        self.last_restarts.lock().unwrap().get(&server).copied()
    }

    pub fn record_event(&self, topic: &'static str, event: impl Into<Cow<'static, str>>) {
        *self
            .event_counts
            .lock()
            .unwrap()
            .entry((topic, event.into()))
            .or_default() += 1;
    }

    pub fn get_event_count(&self, topic: &'static str, event: &'static str) -> usize {
        let event_counts = self.event_counts.lock().unwrap();
        event_counts
            .get(&(topic, event.into()))
            .copied()
            .unwrap_or(0)
    }

    pub fn print_event_counts(&self) {
        let event_counts = Vec::from_iter(self.event_counts.lock().unwrap().clone());
        for topic in event_counts.chunk_by(|(a, _), (b, _)| a.0 == b.0) {
            let events = topic.iter().map(|((_, event), n)| format!("{event} {n}"));
            let ((name, _), _) = topic[0];
            println!("{name}: {}", Vec::from_iter(events).join(", "));
        }
    }

    /// Asserts that each of the `expected` events occurred at least once.
    pub fn assert_events_occurred(&self, expected: &[(&'static str, &[&'static str])]) {
        for (topic, events) in expected {
            for event in *events {
                let count = self.get_event_count(topic, event);
                assert!(count > 0, "expected event did not occur: {topic}: {event}");
            }
        }
    }

    /// Call this after the servers have finished reading.
    pub fn assert_flags_are_consistent(&self) {
        for id in 0..self.request_count() {
            let has_flag = |flag| self.has_flag(id, flag);
            assert!(
                !has_flag(RequestFlag::ArrivedTwice),
                "request {id} arrived twice"
            );
            assert!(
                !has_flag(RequestFlag::OnWrongConnection),
                "request {id} shared a connection with another tenant or name"
            );
            assert!(
                !(has_flag(RequestFlag::ReportedUnsent) && has_flag(RequestFlag::Arrived)),
                "request {id} was reported as not sent, and arrived"
            );
            assert!(
                !(has_flag(RequestFlag::ReportedSuccess) && has_flag(RequestFlag::UploadTruncated)),
                "request {id} was reported as a success, and its upload was truncated"
            );
            assert!(
                !(has_flag(RequestFlag::UploadComplete) && RequestPlan::for_id(id).upload_fails()),
                "the upload of request {id} failed, and arrived complete"
            );
        }
        assert_eq!(
            self.corrupt_request_count.load(Relaxed),
            0,
            "servers received corrupt requests"
        );
    }
}
