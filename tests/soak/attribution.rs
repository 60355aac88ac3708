//! Attributes each failed request to a planned fault.

use std::iter::successors;

use egress_guard::{Delivery, Error, ErrorKind, Hop, Phase};
use http::{StatusCode, Version};
use tokio::time::Instant;

use crate::caller::DEADLINE_TOLERANCE;
use crate::plan::{Fault, RequestPlan, TIMEOUT, UNSTABLE_HOST_COUNT, Upload, format_host_name};
use crate::recorder::{CloseKind, EventRecorder, RequestFlag};

/// Asserts that no other request's tag is in `error`, or in the `received` part of the response.
pub fn assert_no_foreign_tag(plan: &RequestPlan, error: &Error, received: &[u8]) {
    let own_tag = plan.tag();
    for (location, text) in [
        ("error", format_error_chain(error).into()),
        (
            "partial body",
            String::from_utf8_lossy(error.partial_body()),
        ),
        ("response", String::from_utf8_lossy(received)),
    ] {
        for tag in find_tags(&text) {
            assert!(
                tag == own_tag,
                "the {location} of {own_tag} contains {tag}: {}",
                format_error_chain(error)
            );
        }
    }
}

/// Asserts that an injected fault or a configured limit accounts for `error`.
pub fn assert_cause_is_planned(
    plan: &RequestPlan,
    error: &Error,
    start: Instant,
    recorder: &EventRecorder,
) {
    let Some(cause) = find_cause(plan, error, start, recorder) else {
        panic!(
            "{} failed for no planned reason: {}\narrived: {}\n{plan:?}\n{:?}",
            plan.tag(),
            format_error_chain(error),
            recorder.has_flag(plan.id, RequestFlag::Arrived),
            error.receipt()
        );
    };
    recorder.record_event("failure cause", cause);
    if error.kind() == ErrorKind::InvalidRequest {
        check_failed_upload(plan, error, recorder);
    }
}

fn find_cause(
    plan: &RequestPlan,
    error: &Error,
    start: Instant,
    recorder: &EventRecorder,
) -> Option<&'static str> {
    use ErrorKind::{Blocked, Connect, Dns, InvalidRequest, Overloaded, Protocol, Timeout, Tls};

    let hop = error.receipt().hops.last()?;
    let has_arrived = recorder.has_flag(plan.id, RequestFlag::Arrived);
    let restart = hop.peer.and_then(|peer| recorder.get_last_restart(peer));
    let time_in_phase = hop.timings.get(error.phase()).unwrap_or_default();
    let response_exceeds_deadline = match plan.fault {
        Some(Fault::Delay(delay)) => delay >= TIMEOUT,
        fault => matches!(fault, Some(Fault::SlowBody)),
    };

    Some(match (error.kind(), error.phase()) {
        (InvalidRequest, _)
            if plan.upload_fails() && format_error_chain(error).contains(&plan.tag()) =>
        {
            "upload error"
        }
        (Overloaded, Phase::Queue) => "concurrency limit",
        (Blocked, _) if matches!(plan.fault, Some(Fault::RedirectToBlocked)) => "response fault",
        (Timeout, _) if has_arrived && response_exceeds_deadline => "response fault",
        (Blocked | Dns | Timeout, Phase::Resolve) if plan.host_index < UNSTABLE_HOST_COUNT => {
            "DNS change"
        }
        // The request may have left the queue, or begun a retry, just before its deadline.
        (Timeout, _) if time_in_phase < TIMEOUT.mul_f64(0.9) => "deadline used by earlier phases",
        (
            Connect | Tls | Protocol | Timeout,
            Phase::Connect | Phase::Tls | Phase::Request | Phase::Body,
        ) => {
            let is_http2 = hop.version == Some(Version::HTTP_2);
            if is_http2 && let Some(cause) = find_http2_cause(plan, error, hop, start, recorder) {
                cause
            } else if !hop.reused && !has_arrived {
                // A server that aborts a handshake cannot identify the request.
                "new connection"
            } else if restart.is_some_and(|restart| start < restart + DEADLINE_TOLERANCE) {
                "server restart"
            } else if !is_http2
                && recorder.consume_connection_fault(&format_host_name(plan.host_index))
            {
                "connection fault"
            } else {
                return None;
            }
        }
        _ => return None,
    })
}

fn find_http2_cause(
    plan: &RequestPlan,
    error: &Error,
    hop: &Hop,
    start: Instant,
    recorder: &EventRecorder,
) -> Option<&'static str> {
    let has_flag = |flag| recorder.has_flag(plan.id, flag);
    let had_outage = |close_kind| {
        recorder.had_outage_since(start, &format_host_name(plan.host_index), close_kind)
    };
    let is_protocol = error.kind() == ErrorKind::Protocol;
    if has_flag(RequestFlag::Arrived) {
        return match plan.fault {
            Some(Fault::ResetBeforeResponse(_) | Fault::ResetInBody(_)) if is_protocol => {
                Some("stream reset")
            }
            _ => has_flag(RequestFlag::ConnectionLost).then_some("connection fault after arrival"),
        };
    }

    // An unprocessed request is resent once, unless its body is a stream.
    let could_not_resend = plan.frames().is_some() || hop.times_not_processed == 2;
    let was_rejected = is_protocol && hop.delivery == Delivery::NotSent && could_not_resend;
    if was_rejected && (has_flag(RequestFlag::Refused) || had_outage(CloseKind::Graceful)) {
        return Some("stream refused");
    }
    // The server cannot identify the streams that were in transit.
    had_outage(CloseKind::Abrupt).then_some("connection fault before arrival")
}

fn check_failed_upload(plan: &RequestPlan, error: &Error, recorder: &EventRecorder) {
    let (topic, frames) = match plan.upload {
        Some(Upload::Declared(frames)) => ("declared upload failed", frames),
        Some(Upload::Chunked(frames)) => ("chunked upload failed", frames),
        _ => unreachable!("only a stream can fail"),
    };
    let location = match frames.fail_at {
        Some(0) => "before first frame",
        Some(position) if position == frames.count => "after last frame",
        _ => "mid-body",
    };
    recorder.record_event(topic, location);

    // The upload stream waited for the response before it failed.
    if plan.has_early_response() && frames.pause_at.is_some() {
        let (tag, status) = (plan.tag(), error.status());
        assert_eq!(
            status,
            Some(StatusCode::OK),
            "{tag} lost the status of its early response"
        );
        recorder.record_event("early response", "status kept");
    }
}

/// The messages of the error and all its sources.
fn format_error_chain(error: &Error) -> String {
    let errors = successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    });
    Vec::from_iter(errors.map(ToString::to_string)).join(": ")
}

/// Returns each complete [`RequestPlan::tag`] in `text`.
fn find_tags(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices("<t").filter_map(|(start, _)| {
        let length = text[start..].find('>')?;
        Some(&text[start..=start + length])
    })
}
