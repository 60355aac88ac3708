//! The record of one tunnel or request, which becomes a log line and a count in the metrics.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use egress_guard::{Error, Hop, Origin, Outcome, Refusal};
use hyper::Method;
use serde::Serialize;

use crate::error_response::ErrorResponse;
use crate::limiter::TrafficKind;
use crate::state::ProxyState;

/// A record is logged exactly once. If it is dropped before that, it is logged as `unfinished`.
pub(crate) struct AccessLogRecord {
    pub(crate) state: Arc<ProxyState>,
    pub(crate) id: u64,
    pub(crate) kind: TrafficKind,
    pub(crate) client: SocketAddr,
    /// Set only after the token has been verified.
    pub(crate) tenant: Option<Arc<str>>,
    pub(crate) origin: Option<Origin>,
    method: Option<Method>,
    started: Instant,
    is_written: bool,
}

#[derive(Serialize)]
struct AccessLogLine<'a> {
    id: u64,
    client: SocketAddr,
    tenant: Option<&'a str>,
    method: Option<&'a str>,
    origin: Option<&'a Origin>,
    outcome: &'static str,
    status: Option<u16>,
    message: Option<&'a str>,
    would_refuse: Option<Refusal>,
    elapsed_ms: f64,
    hops: &'a [Hop],
}

impl AccessLogRecord {
    pub(crate) fn new(
        state: &Arc<ProxyState>,
        client: SocketAddr,
        method: Option<&Method>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            state: state.clone(),
            id: NEXT_ID.fetch_add(1, Relaxed),
            kind: match method {
                Some(&Method::CONNECT) => TrafficKind::Tunnel,
                _ => TrafficKind::Request,
            },
            client,
            tenant: None,
            origin: None,
            method: method.cloned(),
            started: Instant::now(),
            is_written: false,
        }
    }

    /// The destination was reached, and the client got `status`.
    pub(crate) fn log_response(&mut self, status: u16, outcome: Outcome, hops: &[Hop]) {
        let outcome = match outcome {
            Outcome::Ok => "ok",
            Outcome::Failed(kind) => kind.code(),
            Outcome::Unfinished => UNFINISHED,
        };
        self.write_once(outcome, Some(status), None, hops);
    }

    pub(crate) fn log_error(&mut self, error: &Error) -> ErrorResponse {
        self.log_error_response(ErrorResponse::from_error(error), &error.receipt().hops)
    }

    pub(crate) fn log_rejection(&mut self, response: ErrorResponse) -> ErrorResponse {
        self.log_error_response(response, &[])
    }

    pub(crate) fn log_error_response(
        &mut self,
        response: ErrorResponse,
        hops: &[Hop],
    ) -> ErrorResponse {
        self.write_once(
            response.outcome,
            Some(response.status),
            Some(&response.message),
            hops,
        );
        response
    }

    fn write_once(
        &mut self,
        outcome: &'static str,
        status: Option<u16>,
        message: Option<&str>,
        hops: &[Hop],
    ) {
        if std::mem::replace(&mut self.is_written, true) {
            return;
        }
        let tenant = self.tenant.as_deref();
        let would_refuse = hops
            .last()
            .filter(|hop| hop.refusal.is_none())
            .and_then(|hop| {
                let (rules, peer) = (self.state.rules.borrow(), hop.peer.map(|peer| peer.ip()));
                rules.find_report_only_refusal(tenant, &hop.origin, peer)
            });
        (self.state.metrics).record_decision(self.kind, outcome, would_refuse.is_some());

        let Some(log) = &self.state.log else { return };
        let method = self.method.as_ref().map(Method::as_str);
        let line = AccessLogLine {
            id: self.id,
            client: self.client,
            tenant,
            method: method.map(|method| method.get(..MAX_METHOD_BYTES).unwrap_or(method)),
            origin: self.origin.as_ref(),
            outcome,
            status,
            message,
            would_refuse,
            elapsed_ms: self.started.elapsed().as_micros() as f64 / 1000.0,
            hops,
        };
        log.write(self.kind.name(), line);
    }
}

impl Drop for AccessLogRecord {
    fn drop(&mut self) {
        self.write_once(UNFINISHED, None, None, &[]);
    }
}

const UNFINISHED: &str = "unfinished";
/// The logged method is truncated to this, or a client could fill the log with a very long one.
const MAX_METHOD_BYTES: usize = 32;
