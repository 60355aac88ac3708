//! Updates a request's receipt and spans, and passes the final receipt to the observer.
//!
//! The recorder only records. No decision about a request depends on its state.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use http::{Method, StatusCode, Version};
use tokio::time::Instant;
use tracing::Span;

use super::{Cause, Delivery, Error, Hop, Outcome, Phase, Progress, Receipt, span};
use crate::url::Origin;

pub(crate) struct Recorder {
    receipt: Receipt,
    observer: Option<Observer>,
    started_at: Instant,
    phase: Phase,
    phase_started_at: Instant,
    /// Set from the start of a hop to its end.
    span: Option<Span>,
}

impl Recorder {
    pub(crate) fn new(
        tenant: Option<Arc<str>>,
        method: Option<Method>,
        observer: Option<Observer>,
    ) -> Self {
        let now = Instant::now();
        Self {
            receipt: Receipt::new(tenant, method),
            observer,
            started_at: now,
            phase: Phase::Prepare,
            phase_started_at: now,
            span: None,
        }
    }

    pub(crate) fn set_request_id(&mut self, id: Option<Arc<str>>) {
        self.receipt.id = id;
    }

    pub(crate) fn begin_hop(&mut self, try_number: u32, method: Option<&Method>, origin: &Origin) {
        self.span = Some(span::open_span(&self.receipt, method, origin));
        if self.receipt.hops.is_empty() {
            self.receipt.hops = Vec::with_capacity(1);
        } else {
            self.phase_started_at = Instant::now();
        }
        self.receipt.hops.push(Hop::new(try_number, origin.clone()));
        self.phase = Phase::Prepare;
    }

    pub(crate) fn enter_phase(&mut self, phase: Phase) {
        let now = Instant::now();
        let elapsed = now - mem::replace(&mut self.phase_started_at, now);
        let previous = mem::replace(&mut self.phase, phase);
        self.last_hop_mut().timings.add(previous, elapsed);
    }

    pub(crate) fn record_connection(&mut self, peer: Option<SocketAddr>, reused: bool) {
        let hop = self.last_hop_mut();
        (hop.peer, hop.reused) = (peer, reused);
    }

    pub(crate) fn record_transfer(&mut self, stats: TransferStats) {
        let hop = self.last_hop_mut();
        (hop.bytes_sent, hop.bytes_received) = (stats.bytes_sent, stats.bytes_received);
        (hop.status, hop.delivery) = (stats.status, stats.delivery());
        hop.version = stats.version;
        hop.upload_was_cut_short = stats.is_upload_truncated();
    }

    /// Closes a hop that another will follow.
    pub(crate) fn end_hop(&mut self) {
        self.close_hop(None);
        self.receipt.outcome = Outcome::Unfinished;
    }

    pub(crate) fn record_success(&mut self) {
        self.close_hop(None);
        self.receipt.outcome = Outcome::Ok;
    }

    /// Records a failure, which another try may still follow.
    pub(crate) fn record_failure(&mut self, cause: Cause, progress: Progress) -> Error {
        self.close_hop(Some(&cause));
        self.receipt.outcome = Outcome::Failed(cause.kind());
        self.create_error(cause, progress)
    }

    /// Returns an error with a copy of the current receipt.
    pub(crate) fn create_error(&self, cause: Cause, progress: Progress) -> Error {
        Error::new(cause, self.phase, progress, self.receipt.clone())
    }

    /// Calls the observer, if it has not been called yet.
    pub(crate) fn notify_observer(&mut self) {
        if let Some(Observer(observe)) = self.observer.take() {
            observe(&self.receipt);
        }
    }

    /// The current receipt, for the public accessors.
    pub(crate) fn receipt(&self) -> &Receipt {
        &self.receipt
    }

    pub(crate) fn take_receipt(&mut self) -> Receipt {
        self.notify_observer();
        mem::replace(&mut self.receipt, Receipt::new(None, None))
    }

    fn close_hop(&mut self, failure: Option<&Cause>) {
        let Some(span) = self.span.take() else {
            self.receipt.elapsed = self.started_at.elapsed();
            return;
        };
        self.enter_phase(self.phase);
        self.receipt.elapsed = self.phase_started_at - self.started_at;
        let hop = self.last_hop_mut();
        hop.error = failure.map(|cause| cause.kind());
        hop.refusal = failure.and_then(|cause| cause.refusal());
        span::close_span(span, hop);
    }

    pub(crate) fn last_hop_mut(&mut self) -> &mut Hop {
        let hop = self.receipt.hops.last_mut();
        hop.expect("`begin_hop` has been called")
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if self.receipt.outcome == Outcome::Unfinished && !self.receipt.hops.is_empty() {
            self.close_hop(None);
        }
        self.notify_observer();
    }
}

#[derive(Clone)]
pub(crate) struct Observer(pub(crate) Arc<dyn Fn(&Receipt) + Send + Sync>);

/// The byte counts and the delivery state of one hop.
#[derive(Clone, Copy, Default)]
pub(crate) struct TransferStats {
    pub(crate) version: Option<Version>,
    /// HTTP/1 bytes with headers and framing, or HTTP/2 bytes of the body alone.
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    /// Part of the request may have reached the server, which has not reported it as unprocessed.
    pub(crate) may_have_been_sent: bool,
    /// The operating system has accepted the last byte of the request.
    pub(crate) is_fully_sent: bool,
    pub(crate) status: Option<StatusCode>,
}

impl TransferStats {
    pub(crate) fn delivery(&self) -> Delivery {
        match (self.status, self.may_have_been_sent) {
            (Some(_), _) => Delivery::Responded,
            (None, true) => Delivery::MaybeSent,
            (None, false) => Delivery::NotSent,
        }
    }

    pub(crate) fn is_upload_truncated(&self) -> bool {
        self.status.is_some() && !self.is_fully_sent
    }
}
