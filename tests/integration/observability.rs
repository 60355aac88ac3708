//! Receipts, the observer and spans.

use egress_guard::testing::Network;
use egress_guard::{
    Client, Delivery, ErrorKind, Lookup, Outcome, Policy, Receipt, Redirects, Retry,
};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::process::{is_child_process, rerun_test_in_child_process};
use crate::support::*;

fn create_observed_client(network: &Network) -> (Client, Log<Receipt>) {
    let receipts = Log::new();
    let log = receipts.clone();
    let builder = network
        .client()
        .observer(move |receipt| log.push(receipt.clone()));
    (builder.build().unwrap(), receipts)
}

#[tokio::test(start_paused = true)]
async fn each_request_is_observed_exactly_once() {
    let network = create_slow_body_network(CHUNKED_HEAD, &encode_chunk(b"x"), secs(1), 100);
    start_mock_server(&network, "ok.example", respond_ok);
    let (client, receipts) = create_observed_client(&network);
    let mut count = 0;
    let mut assert_last_receipt = |result, delivery| {
        count += 1;
        assert_eq!(receipts.len(), count);
        assert_eq!(
            (receipts.last().outcome, receipts.last().delivery()),
            (result, delivery)
        );
    };

    client.get("https://ok.example").send().await.unwrap();
    assert_last_receipt(Outcome::Ok, Delivery::Responded);
    let mut stream = client.get("https://ok.example").stream().await.unwrap();
    stream.chunk().await.unwrap();
    assert_last_receipt(Outcome::Ok, Delivery::Responded);
    drop(stream);

    for (url, kind) in [
        ("https://10.0.0.1", ErrorKind::Blocked),
        ("no", ErrorKind::InvalidUrl),
    ] {
        assert_error_kind(client.get(url).send().await, kind);
        assert_last_receipt(Outcome::Failed(kind), Delivery::NotSent);
        assert_error_kind(client.connector().connect(url).await, kind);
        assert_last_receipt(Outcome::Failed(kind), Delivery::NotSent);
    }

    let mut stream = client.get(URL).timeout(ms(500)).stream().await.unwrap();
    assert_error_kind(stream.chunk().await, ErrorKind::Timeout);
    assert_last_receipt(Outcome::Failed(ErrorKind::Timeout), Delivery::Responded);
    drop(stream);

    timeout(secs(2), client.get(URL).send()).await.unwrap_err();
    assert_last_receipt(Outcome::Unfinished, Delivery::Responded);
    assert_eq!(receipts.last().elapsed, secs(2));
    drop(client.get(URL).stream().await.unwrap());
    assert_last_receipt(Outcome::Unfinished, Delivery::Responded);

    let refused = || {
        client
            .get("https://45.9.9.9")
            .retry(Retry::only_unsent(3))
            .send()
    };
    assert_error_kind(refused().await, ErrorKind::Connect);
    assert_last_receipt(Outcome::Failed(ErrorKind::Connect), Delivery::NotSent);
    timeout(ms(100), refused()).await.unwrap_err();
    assert_last_receipt(Outcome::Unfinished, Delivery::NotSent);

    client.check(URL).await.unwrap();
    assert_eq!(receipts.len(), count, "a check is not a request");
}

#[tokio::test(start_paused = true)]
async fn request_dropped_after_write_reports_maybe_sent() {
    let (client, receipts) = create_observed_client(&create_fixed_response_network(""));
    timeout(secs(1), client.post(URL).send()).await.unwrap_err();
    assert_eq!(receipts.last().delivery(), Delivery::MaybeSent);
}

#[tokio::test(start_paused = true)]
async fn receipt_serializes_all_fields() {
    let network = create_slow_body_network(b"", OK_RESPONSE, secs(2), 1);
    network.dns_with("a.example", async || {
        sleep(ms(30)).await;
        Ok(Lookup::new([parse_ip(PUBLIC_IP)], secs(0)))
    });
    let client = network.client().user_agent("x").build().unwrap();
    let response = client.tenant("acme").get(URL).send().await.unwrap();
    assert_eq!(
        json!(response.receipt()),
        json!({
            "tenant": "acme", "id": null, "method": "GET", "outcome": "ok", "elapsed_ms": 2030.0,
            "hops": [{
                "try_number": 1, "origin": "https://a.example",
                "addresses": [{
                    "address": PUBLIC_IP, "refusal": null,
                    "range": {"network": "0.0.0.0/0", "class": "public", "name": "all other IPv4", "source": "RFC 791"},
                }],
                "refusal": null, "peer": "45.9.0.1:443", "reused": false,
                "version": "1.1", "times_not_processed": 0,
                "proxy_chooses_address": false, "proxy_error": null,
                "delivery": "responded", "upload_was_cut_short": false, "status": 200, "error": null,
                "timings_ms": {
                    "prepare": 0.0, "queue": 0.0, "resolve": 30.0, "connect": 0.0, "tls": 0.0,
                    "request": 2000.0, "body": 0.0,
                },
                "bytes_sent": "GET / HTTP/1.1\r\nhost: a.example\r\nuser-agent: x\r\naccept: */*\r\naccept-encoding: identity\r\n\r\n".len(),
                "bytes_received": OK_RESPONSE.len(),
            }],
        })
    );
}

#[tokio::test(start_paused = true)]
async fn receipt_can_be_evaluated_against_stricter_policy() {
    let (client, receipts) = create_observed_client(&create_fixed_response_network(OK_RESPONSE));
    client.get(URL).send().await.unwrap();
    let hop = &receipts.last().hops[0];
    let stricter = Policy::default()
        .allow_ports([8443])
        .deny(parse_ip(PUBLIC_IP).into());
    assert!(stricter.judge_origin(&hop.origin).is_err());
    assert!(!stricter.judge(hop.addresses[0].address).is_allowed());
}

#[tokio::test(start_paused = true)]
async fn hop_spans_have_opentelemetry_fields_and_no_secret() {
    if !is_child_process() {
        return rerun_test_in_child_process(&[]).await;
    }
    let lines = Log::new();
    let log = lines.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_span_events(FmtSpan::CLOSE)
        .with_writer(move || log.clone());
    // tracing caches each callsite's interest for the whole process, hence the child process.
    subscriber.init();

    let network = Network::new();
    start_mock_server(&network, "span.example", |request| {
        match request.uri().path() {
            "/gone" => build_response(404, "s3cret"),
            _ => build_redirect(303, "/gone?s3cret"),
        }
    });
    let client = network
        .client()
        .redirects(Redirects::follow(1))
        .build()
        .unwrap();
    let client = client.tenant("traced");
    let request = client.post("https://u:s3cret@span.example/s3cret");
    request
        .header("x-key", "s3cret")
        .body("s3cret")
        .send()
        .await
        .unwrap();
    assert_error_kind(
        client.get("http://span.example").send().await,
        ErrorKind::Blocked,
    );

    assert!(!lines.to_vec().concat().contains("s3cret"));
    let spans: Vec<_> = lines
        .to_vec()
        .into_iter()
        .filter(|line| line.contains("traced"))
        .collect();
    let expected = [
        r#"otel.kind="client" http.request.method="POST" url.scheme="https" server.address="span.example"
           server.port=443 network.peer.address=45.1.0.1 network.peer.port=443 http.response.status_code=303"#,
        r#"http.request.method="GET" http.request.resend_count=1 error.type="404" otel.status_code="ERROR""#,
        r#"server.port=80 error.type="blocked" otel.status_code="ERROR""#,
    ];
    assert_eq!(spans.len(), expected.len());
    for (span, fields) in spans.iter().zip(expected) {
        for field in fields.split_whitespace() {
            assert!(span.contains(field), "{field} is not in {span}");
        }
    }
    assert!(!spans[0].contains("error") && !spans[0].contains("resend_count"));
}
