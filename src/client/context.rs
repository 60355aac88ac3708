//! The state of one request, over all its tries and hops.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use tokio::time::Instant;

use super::handle::ClientHandle;
use super::settings::Settings;
use crate::message::Message;
use crate::report::{Cause, Delivery, Error, Progress, Recorder, TransferStats};
use crate::runtime::Deadline;

/// Dropping it passes the receipt to the observer.
pub(super) struct RequestContext {
    pub(super) client: Arc<ClientHandle>,
    pub(super) settings: Settings,
    /// When the current try times out.
    pub(super) deadline: Deadline,
    pub(super) recorder: Recorder,
    /// A try has failed on a reused connection, so retries open a new one.
    pub(super) requires_new_connection: bool,
    hop_stats: TransferStats,
    /// The stats of the last earlier hop that sent anything.
    earlier_stats: TransferStats,
}

impl RequestContext {
    pub(super) fn new(client: Arc<ClientHandle>, method: Method, settings: Settings) -> Self {
        Self {
            recorder: client.create_recorder(Some(method)),
            client,
            settings,
            deadline: Deadline::at(Instant::now()),
            requires_new_connection: false,
            hop_stats: TransferStats::default(),
            earlier_stats: TransferStats::default(),
        }
    }

    pub(super) fn begin_hop(&mut self, try_number: u32, message: &Message) {
        (self.earlier_stats, self.hop_stats) = (self.get_last_sent(), TransferStats::default());
        (self.recorder).begin_hop(try_number, Some(&message.method), message.target.origin());
    }

    /// Records what the current hop has sent and received so far.
    pub(super) fn record_transfer(&mut self, stats: TransferStats) {
        self.hop_stats = stats;
        self.recorder.record_transfer(stats);
    }

    /// Ends the try with an error. `head` has the response's status and headers, if they arrived.
    pub(super) fn record_failure(
        &mut self,
        cause: Cause,
        head: Option<(StatusCode, HeaderMap)>,
        partial_body: Bytes,
    ) -> Error {
        let progress = self.get_progress(head, partial_body);
        self.recorder.record_failure(cause, progress)
    }

    pub(super) fn get_progress(
        &self,
        head: Option<(StatusCode, HeaderMap)>,
        partial_body: Bytes,
    ) -> Progress {
        let stats = self.get_last_sent();
        Progress {
            delivery: stats.delivery(),
            upload_was_cut_short: head.is_some() && stats.is_upload_truncated(),
            head,
            partial_body,
            queue_time: self.deadline.get_queue_time(),
        }
    }

    fn get_last_sent(&self) -> TransferStats {
        match self.hop_stats.delivery() {
            Delivery::NotSent => self.earlier_stats,
            _ => self.hop_stats,
        }
    }
}
