//! The client's spans, as an OpenTelemetry exporter gets them.

use egress_guard::http::Response;
use egress_guard::testing::Network;
use egress_guard::{Method, Redirects};
use opentelemetry::Value;
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tracing_subscriber::layer::SubscriberExt;

#[tokio::test]
async fn spans_have_method_names_and_integer_attributes() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone());
    let provider = provider.build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));

    let network = Network::new();
    network.host("a.example", async |request| {
        let status = if request.uri() == "/" { 303 } else { 404 };
        let response = Response::builder().status(status);
        response.header("location", "/gone").body("").unwrap()
    });
    let client = network.client().redirects(Redirects::follow(1));
    let client = client.build().unwrap();
    client.post("https://a.example/").send().await.unwrap();
    let custom_method = Method::from_bytes(b"PURGE").unwrap();
    let request = client.request(custom_method, "https://a.example/gone");
    request.send().await.unwrap();

    let spans = exporter.get_finished_spans().unwrap();
    let names: Vec<_> = spans.iter().map(|span| &*span.name).collect();
    assert_eq!(names, ["POST", "GET", "HTTP"]);
    assert!(spans.iter().all(|span| span.span_kind == SpanKind::Client));
    assert_eq!(spans[0].status, Status::Unset);
    assert!(matches!(spans[1].status, Status::Error { .. }));
    for (name, value) in [
        ("server.port", Value::I64(443)),
        ("network.peer.port", Value::I64(443)),
        ("http.response.status_code", Value::I64(404)),
        ("http.request.resend_count", Value::I64(1)),
        ("network.peer.address", "45.1.0.1".into()),
        ("error.type", "404".into()),
    ] {
        assert_eq!(get_attribute(&spans[1], name), Some(&value), "{name}");
    }
}

fn get_attribute<'a>(span: &'a SpanData, name: &str) -> Option<&'a Value> {
    let mut attributes = span.attributes.iter();
    Some(&attributes.find(|pair| pair.key.as_str() == name)?.value)
}
