//! Sends one planned request, and verifies its result and receipt.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use egress_guard::{Client, Delivery, Error, Outcome, Phase, Receipt, Redirects, Retry};
use http::Version;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout};

use crate::plan::{RequestPlan, TOTAL_TIMEOUT, format_host_name, is_http2_host};
use crate::polling::{cancel_after_steps, consume_task_budget};
use crate::recorder::{EventRecorder, RequestFlag};
use crate::support::loopback::BLOCKED_IP;
use crate::support::{ms, secs};
use crate::{attribution, upload};

/// How long after its deadline a request may end. Nearly all of it allows for a loaded machine.
pub const DEADLINE_TOLERANCE: Duration = secs(if cfg!(debug_assertions) { 5 } else { 1 });

tokio::task_local! {
    /// The observer runs on the request's task, so a task-local associates the receipt with it.
    static RECEIPTS: RefCell<Vec<Receipt>>;
}

pub fn record_receipt(receipt: &Receipt) {
    RECEIPTS.with(|receipts| receipts.borrow_mut().push(receipt.clone()));
}

pub async fn send_and_verify(
    client: &Client,
    plan: &RequestPlan,
    port: u16,
    recorder: &Arc<EventRecorder>,
) {
    let (id, start) = (plan.id, Instant::now());
    let mut body = Vec::new();
    let request = async {
        let request = send_request(client, plan, port, recorder, &mut body);
        let request = cancel_after_steps(
            plan.cancel_after,
            consume_task_budget(plan, recorder, request),
        );
        let result = timeout(plan.total_timeout() + DEADLINE_TOLERANCE, request).await;
        (result, RECEIPTS.with(RefCell::take))
    };
    let (result, receipts) = RECEIPTS.scope(RefCell::default(), request).await;

    let overrun = start.elapsed().saturating_sub(plan.total_timeout());
    let result = result.ok().filter(|_| overrun <= DEADLINE_TOLERANCE);
    let result = result.unwrap_or_else(|| {
        panic!("request {id} exceeded its deadline by {overrun:?}\n{plan:?}\n{receipts:?}")
    });
    recorder
        .max_overrun_micros
        .fetch_max(overrun.as_micros() as u64, Relaxed);

    let [receipt] = &receipts[..] else {
        panic!("request {id} had {} receipts", receipts.len());
    };
    assert_eq!(receipt.tenant.as_deref(), Some(&*plan.tenant_name()));
    let delivery = receipt.delivery();
    match result {
        Some(Ok(())) => {
            assert!(
                !plan.upload_fails(),
                "the upload of request {id} failed, and counted as a success"
            );
            assert!(
                body == plan.body(),
                "request {id} got {} bytes that differ from its expected body\n{plan:?}",
                body.len()
            );
            assert_eq!(
                (receipt.outcome, delivery),
                (Outcome::Ok, Delivery::Responded)
            );
            recorder.set_flag(id, RequestFlag::ReportedSuccess);
            if plan.has_early_response() && plan.frames().is_some() {
                recorder.record_event("early response", "upload finished");
            }
            recorder.record_event("outcome", "ok");
            recorder.record_event(
                "read",
                if plan.is_streamed {
                    "streamed"
                } else {
                    "buffered"
                },
            );
        }
        Some(Err(error)) => {
            attribution::assert_no_foreign_tag(plan, &error, &body);
            attribution::assert_cause_is_planned(plan, &error, start, recorder);
            assert_eq!(receipt.outcome, Outcome::Failed(error.kind()));
            assert_eq!(delivery, error.delivery());
            recorder.record_event("outcome", error.kind().code());
            recorder.record_event("failed in", get_phase_name(error.phase()));
        }
        None => {
            let phases = receipt.hops.last().unwrap().timings.iter();
            recorder.record_event("outcome", "dropped");
            recorder.record_event("dropped in", get_phase_name(phases.last().unwrap().0));
        }
    }
    if delivery == Delivery::NotSent {
        recorder.set_flag(id, RequestFlag::ReportedUnsent);
        recorder.record_event("delivery", "not sent");
    }
    if receipt.tries() > 1 {
        recorder.record_event("delivery", "retried");
    }
    assert_peer_was_resolved(receipt, recorder);
    check_version(plan, receipt, recorder);
}

fn check_version(plan: &RequestPlan, receipt: &Receipt, recorder: &EventRecorder) {
    let Some(version) = receipt.hops.iter().find_map(|hop| hop.version) else {
        return;
    };
    let (expected, name) = match is_http2_host(plan.host_index) {
        true => (Version::HTTP_2, "HTTP/2"),
        false => (Version::HTTP_11, "HTTP/1.1"),
    };
    assert_eq!(version, expected, "{plan:?}");
    recorder.record_event("version", name);
    if receipt.outcome == Outcome::Ok && receipt.hops.iter().any(|hop| hop.times_not_processed > 0)
    {
        recorder.record_event("delivery", "resent");
    }
}

/// Asserts that each peer is in its hop's DNS answer. Unlike a listener on the blocked address,
/// this detects reuse of a pooled connection after the DNS record has changed.
fn assert_peer_was_resolved(receipt: &Receipt, recorder: &EventRecorder) {
    for hop in &receipt.hops {
        let was_resolved = |address| hop.addresses.iter().any(|v| v.address == address);
        if let Some(peer) = hop.peer {
            assert!(
                was_resolved(peer.ip()) && !was_resolved(BLOCKED_IP),
                "the peer is not in the DNS answer, or the answer has a blocked address: {hop:?}"
            );
            recorder.record_event("connection", if hop.reused { "reused" } else { "new" });
        } else if was_resolved(BLOCKED_IP) && hop.origin.host().ends_with(".test") {
            recorder.record_event("dns", "blocked address resolved");
        }
    }
}

/// Appends the response body to `body` incrementally, so that a failure leaves the partial body.
async fn send_request(
    client: &Client,
    plan: &RequestPlan,
    port: u16,
    recorder: &Arc<EventRecorder>,
    body: &mut Vec<u8>,
) -> Result<(), Error> {
    let client = client.tenant(plan.tenant_name());
    let url = format!(
        "https://{}:{port}/{}",
        format_host_name(plan.host_index),
        plan.id
    );
    let mut request = match plan.upload {
        Some(_) => client.post(url).body(upload::create_body(plan, recorder)),
        None => client.get(url).redirects(Redirects::follow(1)),
    };
    if plan.retries {
        let retry = Retry::only_unsent(3).backoff(ms(5), ms(20));
        request = request.retry(retry.total_timeout(TOTAL_TIMEOUT));
    }
    if !plan.is_streamed {
        body.extend_from_slice(request.send().await?.bytes());
        return Ok(());
    }

    let mut stream = request.stream().await?;
    // A small body arrives with the head. Yield, to create a cancellation point between them.
    if plan.cancel_after.is_some() {
        yield_now().await;
    }
    while let Some(chunk) = stream.chunk().await? {
        body.extend(chunk);
    }
    Ok(())
}

fn get_phase_name(phase: Phase) -> &'static str {
    match phase {
        Phase::Queue => "queue",
        Phase::Resolve => "resolve",
        Phase::Connect => "connect",
        Phase::Tls => "tls",
        Phase::Request => "request",
        Phase::Body => "body",
        _ => "prepare",
    }
}
