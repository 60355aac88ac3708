//! The `tracing` span of one hop.

use http::Method;
use tracing::Span;
use tracing::field::{Empty, display};

use super::receipt::format_version;
use super::{Hop, Receipt};
use crate::url::Origin;

/// Uses OpenTelemetry's names for an HTTP client span, but omits `url.full`, which may be a secret.
///
/// Numbers are `i64`, since tracing-opentelemetry exports an unsigned one as text.
pub(super) fn open_span(receipt: &Receipt, method: Option<&Method>, origin: &Origin) -> Span {
    let resend_count = receipt.hops.len() as i64;
    tracing::info_span!(
        target: "egress_guard",
        "http.client",
        otel.name = method.map(get_span_name),
        otel.kind = "client",
        otel.status_code = Empty,
        http.request.method = method.map(Method::as_str),
        http.request.resend_count = (resend_count > 0).then_some(resend_count),
        http.response.status_code = Empty,
        url.scheme = origin.scheme(),
        server.address = origin.host(),
        server.port = i64::from(origin.port()),
        network.peer.address = Empty,
        network.peer.port = Empty,
        network.protocol.version = Empty,
        "error.type" = Empty,
        tenant = receipt.tenant.as_deref(),
        request_id = receipt.id.as_deref(),
    )
}

pub(super) fn close_span(span: Span, hop: &Hop) {
    if span.is_disabled() {
        return;
    }
    if let Some(peer) = hop.peer {
        span.record("network.peer.address", display(peer.ip()));
        span.record("network.peer.port", i64::from(peer.port()));
    }
    span.record("network.protocol.version", hop.version.map(format_version));
    let code = hop.status.map(|status| i64::from(status.as_u16()));
    span.record("http.response.status_code", code);

    let failed_status = hop.status.as_ref().filter(|status| status.as_u16() >= 400);
    let error = hop.error.map(|kind| kind.code());
    if let Some(error) = error.or(failed_status.map(|status| status.as_str())) {
        span.record("error.type", error);
        span.record("otel.status_code", "ERROR");
    }
}

/// OpenTelemetry requires low-cardinality span names, so all nonstandard methods share one.
fn get_span_name(method: &Method) -> &str {
    match method.as_str() {
        known @ ("GET" | "HEAD" | "POST" | "PUT" | "PATCH" | "DELETE" | "OPTIONS" | "TRACE") => {
            known
        }
        _ => "HTTP",
    }
}
