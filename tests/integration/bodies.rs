//! Streams of events, forms and previews.

use egress_guard::testing::Network;
use egress_guard::{Client, Delivery, Error, ErrorKind, HeaderMap, Outcome, Phase, Redirects};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn read_timeout_ends_stalled_stream() {
    let network =
        create_slow_body_network(CHUNKED_HEAD, &encode_chunk(b"data: tick\n\n"), secs(9), 20);
    let request = network
        .client()
        .build()
        .unwrap()
        .get(URL)
        .timeout(secs(3600));
    let mut events = request.read_timeout(secs(10)).stream().await.unwrap();
    events.chunk().await.unwrap();
    // The reader's own pauses do not count.
    sleep(secs(60)).await;
    let mut received = 12;
    while received < 20 * 12 {
        received += events.chunk().await.unwrap().unwrap().len();
    }
    let last_read_time = Instant::now();
    assert_error_kind(events.chunk().await, ErrorKind::Timeout);
    assert_eq!(last_read_time.elapsed(), secs(10));
}

#[tokio::test(start_paused = true)]
async fn read_timeout_covers_response_head() {
    for (network, elapsed) in [
        (create_fixed_response_network(""), 10),
        (
            create_slow_body_network(b"HTTP/1.1 200 ", b"O", secs(6), 2),
            22,
        ),
    ] {
        let client = network.client().read_timeout(secs(10)).build().unwrap();
        let error = assert_error_kind(client.get(URL).send().await, ErrorKind::Timeout);
        assert_eq!(
            (error.phase(), error.receipt().elapsed),
            (Phase::Request, secs(elapsed))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn query_pairs_are_appended_to_existing_query() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    for (original, pairs, expected_target) in [
        ("/p#x", &[("a b", "ü&#=")][..], "/p?a+b=%C3%BC%26%23%3D"),
        ("/p?", &[("a", "1"), ("a", "2")], "/p?a=1&a=2"),
        ("/p?x='%2f", &[("a", "1")], "/p?x='%2f&a=1"),
        ("/p?x&", &[("a", "1")], "/p?x&a=1"),
        ("/p", &[], "/p"),
    ] {
        let request = client.get(format!("https://a.example{original}"));
        request.query(pairs.iter().copied()).send().await.unwrap();
        assert_eq!(requests.last().uri(), expected_target);
    }
    let oversized = client.get(URL).query([("a", "x".repeat(40_000))]);
    assert_error_kind(oversized.send().await, ErrorKind::InvalidUrl);
}

#[tokio::test(start_paused = true)]
async fn body_and_auth_setters_set_headers() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |_| {
        build_response(200, "\u{feff}{\"n\": 1}")
    });
    let client = network.client().build().unwrap();
    let post = || client.post("https://in:url@a.example");
    for (request, header, value, body) in [
        (
            post().form([("a", "b c")]),
            "content-type",
            "application/x-www-form-urlencoded",
            "a=b+c",
        ),
        (
            post().json(&json!(["ü"])),
            "content-type",
            "application/json",
            r#"["ü"]"#,
        ),
        (
            post().header("content-type", "a/b").json(&1),
            "content-type",
            "a/b",
            "1",
        ),
        (
            post().json(&1).header("content-type", "a/b"),
            "content-type",
            "a/b",
            "1",
        ),
        (post().bearer_auth("t"), "authorization", "Bearer t", ""),
        (
            post().basic_auth("u", Some("p")),
            "authorization",
            "Basic dTpw",
            "",
        ),
        (
            post().body(create_streaming_body(["a", "", "b"])),
            "transfer-encoding",
            "chunked",
            "ab",
        ),
    ] {
        let response = request.send().await.unwrap();
        assert_eq!(response.json::<Value>().unwrap()["n"], 1);
        assert!(
            requests.last().headers().get_all(header).iter().eq([value]),
            "{value}"
        );
        assert_eq!(requests.last().body(), body);
    }
    let unserialisable = std::collections::BTreeMap::from([((1, 2), 3)]);
    assert_error_kind(
        post().json(&unserialisable).send().await,
        ErrorKind::InvalidRequest,
    );
}

#[tokio::test(start_paused = true)]
async fn first_bytes_reads_only_prefix_of_any_body() {
    let oversized_head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", 1_u64 << 40);
    let bomb = encode_response(
        &["content-encoding: gzip"],
        &encode_gzip(&vec![b'x'; 16 << 20]),
    );
    for (network, length) in [
        (
            create_slow_body_network(oversized_head.as_bytes(), &[b'x'; 3000], ms(1), 100_000),
            4096,
        ),
        (create_fixed_response_network(bomb), 4096),
        (
            create_fixed_response_network(encode_response(&[], b"xx")),
            2,
        ),
    ] {
        let client = network.client().max_response_bytes(4096).build().unwrap();
        let mut page = client.get(URL).stream().await.unwrap();
        assert_eq!(page.first_bytes(4096).await.unwrap(), vec![b'x'; length]);
        assert!(page.receipt().hops[0].bytes_received < 20_000);
        assert_eq!(
            (page.receipt().outcome, client.stats().in_flight),
            (Outcome::Ok, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn stalled_first_bytes_keeps_partial_body() {
    let client = create_fixed_response_network([CHUNKED_HEAD, &encode_chunk(b"<title>")].concat())
        .client()
        .build()
        .unwrap();
    let mut page = client.get(URL).stream().await.unwrap();
    let error = assert_error_kind(page.first_bytes(4096).await, ErrorKind::Timeout);
    assert_eq!(error.partial_body(), "<title>");
}

#[tokio::test(start_paused = true)]
async fn query_and_form_accept_serialisable_values() {
    #[derive(serde::Serialize)]
    struct Search {
        text: &'static str,
        limit: Option<u32>,
    }
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    let search = &Search {
        text: "a&b",
        limit: None,
    };
    let pairs = &[("page", 2)];
    client
        .post(URL)
        .query(pairs)
        .form(search)
        .send()
        .await
        .unwrap();
    assert_eq!(requests.last().uri(), "/?page=2");
    assert_eq!(requests.last().body(), "text=a%26b");

    let nested = &json!({"a": {"b": 1}});
    for request in [
        client.post(URL).query(nested),
        client.post(URL).form(nested),
    ] {
        assert_error_kind(request.send().await, ErrorKind::InvalidRequest);
    }
}

#[tokio::test(start_paused = true)]
async fn json_error_converts_without_body_text() {
    async fn fetch_number(client: &Client) -> Result<u32, Error> {
        Ok(client.get(URL).send().await?.json()?)
    }
    let network = create_fixed_response_network(encode_response(&[], b"\n\"secret\""));
    let result = fetch_number(&network.client().build().unwrap()).await;
    let error = assert_error_kind(result, ErrorKind::Protocol);
    assert_eq!(
        (error.delivery(), error.is_transient()),
        (Delivery::Responded, false)
    );
    let text = format!("{error:?}");
    assert!(
        text.contains("line 2, column 8") && !text.contains("secret"),
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn only_named_default_headers_cross_origins() {
    let network = Network::new();
    let first = start_mock_server(&network, "a.example", |_| {
        build_redirect(302, "//b.example")
    });
    let second = start_mock_server(&network, "b.example", respond_ok);
    let headers = [("referer", "r"), ("x-key", "k")];
    let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    let builder = network
        .client()
        .default_headers(HeaderMap::from_iter(headers));
    let client = builder
        .keep_header_across_origins("Referer")
        .build()
        .unwrap();
    client
        .get(URL)
        .redirects(Redirects::follow(1))
        .send()
        .await
        .unwrap();
    assert_eq!(first.last().headers()["x-key"], "k");
    assert_eq!(second.last().headers()["referer"], "r");
    assert!(!second.last().headers().contains_key("x-key"));

    for name in [
        "Authorization",
        "proxy-authorization",
        "cookie",
        "host",
        "a b",
    ] {
        assert!(
            network
                .client()
                .keep_header_across_origins(name)
                .build()
                .is_err()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn websocket_url_is_checked_but_not_requested() {
    let network = create_network();
    network.dns("private.example", [parse_ip(PRIVATE_IP)]);
    let client = network.client().build().unwrap();
    let receipt = client.check("\u{feff} WSS://a.example/s").await.unwrap();
    assert_eq!(receipt.hops[0].origin.port(), 443);
    client
        .check(http::Uri::from_static("wss://a.example/"))
        .await
        .unwrap();
    for url in ["ws://a.example/", "wss://private.example/"] {
        assert_error_kind(client.check(url).await, ErrorKind::Blocked);
    }
    assert_error_kind(
        client.get("wss://a.example/").send().await,
        ErrorKind::InvalidUrl,
    );
}
