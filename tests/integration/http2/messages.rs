//! Request encoding, header limits and receipts.

use egress_guard::Target;
use http::{Method, Version};
use tracing_subscriber::fmt::format::FmtSpan;

use super::peer::*;
use super::*;
use crate::support::process::{is_child_process, rerun_test_in_child_process};

#[tokio::test(start_paused = true)]
async fn path_matches_http1() {
    let network = create_slow_network();
    let clients = [
        create_http2_client(&network),
        network.client().build().unwrap(),
    ];
    let paths = [
        "",
        "?",
        "?a=b",
        "/a?",
        "//a//b",
        "/a/../b/./c",
        "/%2e%2E/%2f%zz",
        "/a b/é?c d=é#e",
        "/{a}|^[b]`\"?{c}|^'\\`",
        "/*",
    ];
    for path in paths {
        let url = format!("https://a.example{path}");
        for client in &clients {
            client.get(&url).send().await.unwrap();
            let sent = network.requests().pop().unwrap();
            let signed = Target::parse(&url).unwrap();
            assert_eq!(
                sent.uri().path_and_query().unwrap().as_str(),
                signed.path_and_query()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn authority_omits_credentials_and_replaces_host_header() {
    let network = create_slow_network();
    network.serve(parse_ip("2a00:1::1"), async |_| build_response(200, "ok"));
    let clients = [
        create_http2_client(&network),
        network.client().build().unwrap(),
    ];
    for (host, authority) in [
        ("A.example:443", "a.example"),
        ("a.example:8443", "a.example:8443"),
        ("a.example.", "a.example."),
        ("user:secret@a.example", "a.example"),
        ("45.9.0.1", "45.9.0.1"),
        ("[2a00:1:0::1]:8443", "[2a00:1::1]:8443"),
    ] {
        for client in &clients {
            client.get(format!("https://{host}/")).send().await.unwrap();
        }
        let [.., http2, http1] = &network.requests()[..] else {
            unreachable!()
        };
        assert_eq!(http2.uri().authority().unwrap().as_str(), authority);
        assert_eq!(http1.headers()["host"], authority);
        assert_eq!(http2.uri().scheme_str(), Some("https"));
        assert!(!http2.headers().contains_key("host"));
    }
}

#[tokio::test(start_paused = true)]
async fn connection_specific_headers_are_not_sent() {
    let network = create_slow_network();
    let client = create_http2_client(&network);
    let forbidden = [
        ("connection", "keep-alive"),
        ("keep-alive", "5"),
        ("proxy-connection", "a"),
        ("te", "gzip"),
    ];
    for (name, value) in forbidden {
        client
            .get(URL)
            .header(name, value)
            .header("X-A", " b\t")
            .send()
            .await
            .unwrap();
        let sent = network.requests().pop().unwrap();
        assert!(!sent.headers().contains_key(name));
        assert_eq!(sent.headers()["x-a"], "b");
    }
    assert_eq!(network.dials().len(), 1);
    client
        .get(URL)
        .header("connection", "Close")
        .send()
        .await
        .unwrap();
    assert_eq!(client.stats().idle_connections, 0);
}

#[tokio::test(start_paused = true)]
async fn oversized_headers_fail_only_their_request() {
    let (mut server, client) = Server::new();
    let mut peer = server.open_idle_connection(&client, None).await;
    for (value, count, is_within_limit) in [
        (1, 513, false),
        (120, 430, false),
        (1, 512, true),
        (120, 420, true),
    ] {
        let request = spawn_request(client.get(URL));
        let stream = peer.read_request_stream_id().await;
        let fields = encode_field("a", &"b".repeat(value)).repeat(count);
        peer.send(
            &[
                encode_response_head_with(stream, &fields),
                encode_end_stream(stream),
            ]
            .concat(),
        )
        .await;
        assert_eq!(request.await.unwrap().is_ok(), is_within_limit);
    }
}

#[tokio::test(start_paused = true)]
async fn receipts_and_spans_report_version() {
    // tracing caches each callsite's interest for the whole process.
    if !is_child_process() {
        return rerun_test_in_child_process(&[]).await;
    }
    let lines = Log::new();
    let log = lines.clone();
    let subscriber = tracing_subscriber::fmt().with_span_events(FmtSpan::CLOSE);
    let subscriber = subscriber.with_writer(move || log.clone());
    subscriber.init();

    let response = create_http2_client(&create_slow_network())
        .post(URL)
        .body("hello")
        .send()
        .await
        .unwrap();
    let hop = &response.receipt().hops[0];
    assert_eq!(
        (hop.version, hop.bytes_sent, hop.bytes_received),
        (Some(Version::HTTP_2), 5, 2)
    );
    let text = lines.to_vec().concat();
    assert!(text.contains("network.protocol.version=\"2\""), "{text}");
}

#[tokio::test(start_paused = true)]
async fn content_length_matches_http1() {
    let network = create_slow_network();
    for client in [
        create_http2_client(&network),
        network.client().build().unwrap(),
    ] {
        for (method, body, expected) in [
            (Method::GET, "", None),
            (Method::OPTIONS, "", None),
            (Method::POST, "", Some("0")),
            (Method::POST, "hello", Some("5")),
            (Method::DELETE, "hello", Some("5")),
        ] {
            client.request(method, URL).body(body).send().await.unwrap();
            let request = network.requests().pop().unwrap();
            let length = request.headers().get("content-length");
            assert_eq!(length.map(|value| value.to_str().unwrap()), expected);
        }
    }
}
