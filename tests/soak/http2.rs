//! The server side of an HTTP/2 connection, which echoes bodies and injects the planned faults.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;

use egress_guard::Bytes;
use fastrand::Rng;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::server::{Builder, SendResponse};
use h2::{Ping, PingPong, Reason, RecvStream};
use http::{Request, Response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::caller::DEADLINE_TOLERANCE;
use crate::fault_stream::FaultTrigger;
use crate::plan::{Fault, RequestPlan, Upload, format_host_name};
use crate::recorder::{CloseKind, EventRecorder, OutageGuard, RequestFlag};
use crate::support::loopback::BLOCKED_IP;
use crate::support::{ms, read_until_closed};
use crate::upload;

pub const FAULT_TOPIC: &str = "fault in HTTP/2";

/// The HTTP/2 events that must occur at least once, or the run has not covered its faults.
pub const EXPECTED_EVENTS: &[(&str, &[&str])] = &[
    (FAULT_TOPIC, &["reset", "close", "stall"]),
    (
        "HTTP/2 connection",
        &["shared", "full", "goaway", "goaway with an error"],
    ),
    (
        "HTTP/2 stream",
        &[
            "refused",
            "refused twice",
            "reset before response",
            "reset in body",
        ],
    ),
    (
        "HTTP/2 response",
        &["delayed", "redirect to blocked address", "early"],
    ),
    ("delivery", &["resent"]),
    (
        "failure cause",
        &[
            "stream refused",
            "stream reset",
            "connection fault after arrival",
        ],
    ),
];

pub struct Http2Connection<'a> {
    recorder: &'a EventRecorder,
    host: String,
    port: u16,
    trigger: FaultTrigger,
    pings: Mutex<Option<PingPong>>,
}

impl<'a> Http2Connection<'a> {
    /// `trigger` controls the `FaultInjectingStream` that underlies the connection.
    pub fn new(recorder: &'a EventRecorder, host: &str, port: u16, trigger: &FaultTrigger) -> Self {
        Self {
            recorder,
            host: host.to_owned(),
            port,
            trigger: trigger.clone(),
            pings: Mutex::default(),
        }
    }

    /// Serves one connection. After a fault, keep the returned guard until the socket is closed.
    pub async fn serve(
        self,
        mut io: impl AsyncRead + AsyncWrite + Unpin,
        seed: u64,
    ) -> Option<OutageGuard<'a>> {
        let mut arrived_ids = Vec::new();
        let _outages = self.accept_streams(&mut io, seed, &mut arrived_ids).await;
        if self.trigger.fired_fault().is_none() {
            // Closing with unread data would send RST, which could discard the last responses.
            read_until_closed(&mut io).await;
        }
        self.trigger
            .fired_fault()
            .map(|_| self.record_abrupt_close(&arrived_ids))
    }

    async fn accept_streams(
        &self,
        io: impl AsyncRead + AsyncWrite + Unpin,
        seed: u64,
        arrived_ids: &mut Vec<usize>,
    ) -> Option<Vec<OutageGuard<'a>>> {
        let limit = Rng::with_seed(seed).choice([1, 2, 100, 100]).unwrap();
        let handshake = Builder::new()
            .max_concurrent_streams(limit)
            // Callers send tiny frames and cancel requests, which would exceed h2's default limits.
            .data_frame_budget(1 << 30)
            .max_pending_accept_reset_streams(1 << 30)
            .handshake(io);
        let mut connection = handshake.await.ok()?;
        *self.pings.lock().await = connection.ping_pong();

        let (mut streams, mut outages, mut connection_tenant) =
            (FuturesUnordered::new(), Vec::new(), None);
        let client_has_closed = loop {
            let (request, mut respond) = tokio::select! {
                biased;
                accepted = connection.accept() => match accepted {
                    Some(Ok(stream)) => stream,
                    Some(Err(error)) if error.is_library() => {
                        panic!("a client of {} violated HTTP/2: {error:?}", self.host)
                    }
                    end => break end.is_none() && outages.is_empty(),
                },
                Some(_) = streams.next() => continue,
            };
            let Some(plan) = self.identify_request(&request) else {
                self.recorder.corrupt_request_count.fetch_add(1, Relaxed);
                continue;
            };
            if plan.tenant != *connection_tenant.get_or_insert(plan.tenant)
                || format_host_name(plan.host_index) != self.host
            {
                self.recorder
                    .set_flag(plan.id, RequestFlag::OnWrongConnection);
            }
            if self.should_refuse(&plan) {
                respond.send_reset(Reason::REFUSED_STREAM);
                continue;
            }
            self.recorder.record_arrival(plan.id);
            arrived_ids.push(plan.id);

            let record_event = |event| self.recorder.record_event("HTTP/2 connection", event);
            if !streams.is_empty() {
                record_event("shared");
            }
            if streams.len() + 1 == limit as usize {
                record_event("full");
            }
            match plan.fault {
                Some(Fault::Connection(fault_kind, bytes)) => self.trigger.arm(fault_kind, bytes),
                Some(Fault::GoAway) => {
                    record_event("goaway");
                    outages.push(self.recorder.begin_outage(&self.host, CloseKind::Graceful));
                    connection.graceful_shutdown();
                }
                Some(Fault::GoAwayWithError) => {
                    record_event("goaway with an error");
                    outages.push(self.record_abrupt_close(arrived_ids));
                    connection.abrupt_shutdown(Reason::INTERNAL_ERROR);
                }
                _ => {}
            }
            streams.push(self.handle_stream(plan, request.into_body(), respond));
        };

        drop(connection);
        if client_has_closed {
            // Each stream still has to verify the part of its upload that it received.
            while streams.next().await.is_some() {}
        }
        Some(outages)
    }

    /// Flags every request of a connection that the server aborts as `ConnectionLost`. The response
    /// may still be in transit even if it has been sent.
    fn record_abrupt_close(&self, arrived_ids: &[usize]) -> OutageGuard<'a> {
        for &id in arrived_ids {
            self.recorder.set_flag(id, RequestFlag::ConnectionLost);
        }
        self.recorder.begin_outage(&self.host, CloseKind::Abrupt)
    }

    fn identify_request(&self, request: &Request<RecvStream>) -> Option<RequestPlan> {
        let (method, uri) = (request.method().as_str(), request.uri());
        let plan =
            RequestPlan::identify_request(method, uri.path(), self.recorder.request_count())?;
        (uri.host()? == format_host_name(plan.host_index)).then_some(plan)
    }

    fn should_refuse(&self, plan: &RequestPlan) -> bool {
        let Some(Fault::Refuse(times)) = plan.fault else {
            return false;
        };
        let refusals = [
            (RequestFlag::Refused, "refused"),
            (RequestFlag::RefusedTwice, "refused twice"),
        ];
        for (flag, event) in refusals.into_iter().take(times) {
            if !self.recorder.set_flag(plan.id, flag) {
                self.recorder.record_event("HTTP/2 stream", event);
                return true;
            }
        }
        false
    }

    async fn handle_stream(
        &self,
        plan: RequestPlan,
        mut upload: RecvStream,
        mut respond: SendResponse<Bytes>,
    ) -> Option<()> {
        if !plan.has_early_response() {
            self.receive_upload(&plan, &mut upload).await?;
            return self.send_planned_response(&plan, &mut respond).await;
        }
        self.send_planned_response(&plan, &mut respond).await;
        self.wait_until_client_has_read().await;
        self.recorder.set_flag(plan.id, RequestFlag::RespondedEarly);
        self.receive_upload(&plan, &mut upload).await
    }

    async fn receive_upload(&self, plan: &RequestPlan, upload: &mut RecvStream) -> Option<()> {
        let mut received = Vec::new();
        let has_ended = loop {
            match upload.data().await {
                Some(Ok(data)) => {
                    upload.flow_control().release_capacity(data.len()).ok();
                    received.extend(data);
                }
                end => break end.is_none(),
            }
        };
        // A server may act on a body of a declared length without waiting for the stream's end.
        let is_declared = !matches!(plan.upload, Some(Upload::Chunked(_)));
        let is_complete = has_ended || (is_declared && received.len() == plan.body().len());
        if !is_complete && !self.recorder.has_flag(plan.id, RequestFlag::ConnectionLost) {
            self.recorder
                .set_flag(plan.id, RequestFlag::UploadTruncated);
        }
        upload::verify_received(plan, &received, is_complete, self.recorder);
        has_ended.then_some(())
    }

    async fn send_planned_response(
        &self,
        plan: &RequestPlan,
        respond: &mut SendResponse<Bytes>,
    ) -> Option<()> {
        let record_event = |event| self.recorder.record_event("HTTP/2 response", event);
        let (mut head, mut body) = (Response::builder(), Bytes::from(plan.body()));
        match plan.fault {
            Some(Fault::ResetBeforeResponse(reason)) => {
                self.recorder
                    .record_event("HTTP/2 stream", "reset before response");
                respond.send_reset(reason);
                return None;
            }
            Some(Fault::Delay(delay)) => {
                record_event("delayed");
                timeout(delay, poll_fn(|cx| respond.poll_reset(cx)))
                    .await
                    .err()?;
            }
            Some(Fault::RedirectToBlocked) => {
                record_event("redirect to blocked address");
                let location = format!("https://{BLOCKED_IP}:{}/", self.port);
                (head, body) = (head.status(307).header("location", location), Bytes::new());
            }
            Some(Fault::EarlyResponse) => record_event("early"),
            _ => {}
        }
        if !plan.is_chunked && !matches!(plan.fault, Some(Fault::SlowBody)) {
            head = head.header("content-length", body.len());
        }

        let mut stream = respond.send_response(head.body(()).unwrap(), false).ok()?;
        match plan.fault {
            Some(Fault::ResetInBody(reason)) => {
                stream
                    .send_data(body.split_to(body.len() / 2), false)
                    .ok()?;
                // h2 discards the frames that it has not written when a stream is reset.
                self.wait_until_client_has_read().await?;
                self.recorder.record_event("HTTP/2 stream", "reset in body");
                stream.send_reset(reason);
                None
            }
            Some(Fault::SlowBody) => {
                record_event("slow body");
                for _ in 0..(plan.total_timeout() + DEADLINE_TOLERANCE).as_millis() / 50 {
                    sleep(ms(50)).await;
                    stream.send_data(plan.tag().into(), false).ok()?;
                }
                None
            }
            _ => stream.send_data(body, true).ok(),
        }
    }

    /// Two pings are needed, because h2 writes the first ahead of the queued frames.
    async fn wait_until_client_has_read(&self) -> Option<()> {
        let mut pings = self.pings.lock().await;
        for _ in 0..2 {
            pings.as_mut()?.ping(Ping::opaque()).await.ok()?;
        }
        Some(())
    }
}
