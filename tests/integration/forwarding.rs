//! Requests built by other code, with their own `Host` and `Content-Length` or a streaming body.

use egress_guard::testing::Network;
use egress_guard::{Body, Delivery, ErrorKind, Redirects, Retry};
use http::Request;
use tower::ServiceExt;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn service_sends_matching_host_and_length_once() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    for (url, host, sent) in [
        (URL, "a.example", "a.example"),
        (URL, "A.Example:443", "a.example"),
        ("https://a.example:443/", "a.example", "a.example"),
        (
            "https://a.example:8443/",
            "a.example:8443",
            "a.example:8443",
        ),
    ] {
        for body in [Body::from("hello"), create_streaming_body(["he", "llo"])] {
            let request = Request::post(url).header("host", host);
            let request = request.header("content-length", 5).body(body).unwrap();
            client.clone().oneshot(request).await.unwrap();
            let received = requests.last();
            let get_values = |name| Vec::from_iter(received.headers().get_all(name));
            assert_eq!(get_values("host"), [sent]);
            assert_eq!(get_values("content-length"), ["5"]);
            assert!(get_values("transfer-encoding").is_empty());
            assert_eq!(received.body(), "hello");
        }
    }

    let request = client.delete(URL).header("content-length", 0);
    request.send().await.unwrap();
    assert_eq!(requests.last().headers()["content-length"], "0");
}

#[tokio::test(start_paused = true)]
async fn mismatched_host_or_length_is_rejected_before_lookup() {
    let network = Network::new();
    let client = network.client().build().unwrap();
    let hosts = ["b.example", "a.example:80", "u@a.example", "a.example/", ""];
    let lengths = ["4", "6", "+5", "-5", "5, 5", "five", ""];
    for (name, valid_value, invalid_values) in [
        ("host", "a.example", &hosts[..]),
        ("content-length", "5", &lengths[..]),
    ] {
        for &invalid_value in invalid_values {
            for values in [
                &[invalid_value][..],
                &[invalid_value, valid_value],
                &[valid_value, invalid_value],
            ] {
                let post = client.post(URL).body("hello");
                let post = (values.iter()).fold(post, |post, &value| post.header(name, value));
                assert_error_kind(post.send().await, ErrorKind::InvalidRequest);
            }
        }
        let builder = network.client().default_header(name, valid_value);
        builder.build().unwrap_err();
    }
    assert!(network.lookups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn streaming_body_must_match_content_length_header() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().max_request_bytes(9).build().unwrap();
    let post = |length| {
        let post = client.post(URL).header("content-length", length);
        post.body(create_streaming_body(["he", "llo"])).send()
    };
    for length in [0, 2, 4, 6] {
        assert_error_kind(post(length).await, ErrorKind::InvalidRequest);
    }
    let error = assert_error_kind(post(10).await, ErrorKind::TooLarge);
    assert_eq!((error.delivery(), requests.len()), (Delivery::NotSent, 0));
}

#[tokio::test(start_paused = true)]
async fn each_redirect_hop_has_own_host_and_length() {
    for (status, length) in [(307, Some("5")), (303, None)] {
        let network = Network::new();
        start_mock_server(&network, "a.example", move |received| {
            match received.uri().path() {
                "/" => build_redirect(307, "/next"),
                _ => build_redirect(status, "https://b.example/"),
            }
        });
        let requests = start_mock_server(&network, "b.example", respond_ok);
        let redirects = Redirects::follow(2).send_body_across_origins();
        let client = network.client().redirects(redirects).build().unwrap();
        let post = client.post(URL).header("host", "a.example").body("hello");
        post.header("content-length", 5).send().await.unwrap();

        let received = requests.last();
        assert_eq!(received.headers()["host"], "b.example");
        let sent = received.headers().get("content-length");
        assert_eq!(sent.map(|value| value.to_str().unwrap()), length);
    }
}

#[tokio::test(start_paused = true)]
async fn hooks_may_set_only_matching_host_and_length() {
    let network = Network::new();
    start_mock_server(&network, "a.example", |_| {
        build_redirect(302, "//b.example")
    });
    let requests = start_mock_server(&network, "b.example", respond_ok);
    let client = network.client().redirects(Redirects::follow(1));
    let client = client.build().unwrap();
    for (name, value, is_valid) in [
        ("host", "b.example", true),
        ("host", "a.example", false),
        ("content-length", "0", true),
        ("content-length", "1", false),
    ] {
        let signed = client.get("https://b.example");
        let signed = signed.before_send(move |out| out.set_header(name, value));
        let redirected = (client.get(URL)).on_redirect(move |next| next.set_header(name, value));
        for request in [signed, redirected] {
            let before = requests.len();
            let refusal = request.send().await.err().map(|error| error.kind());
            assert_eq!(refusal, (!is_valid).then_some(ErrorKind::InvalidRequest));
            assert_eq!(requests.len() - before, usize::from(is_valid));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn streaming_body_is_retried_only_if_unread() {
    for retry in [Retry::even_if_sent(3), Retry::when(3, |_| true)] {
        let network = create_network();
        let configured_client = network.client().retry(retry.clone()).build().unwrap();
        let handle = network.client().build().unwrap().with_retry(retry);
        for client in [configured_client, handle] {
            // The first try's connection is refused.
            network.dns("a.example", [parse_ip(PUBLIC_IP)]);
            let sending = client
                .post(URL)
                .body(create_streaming_body(["he", "llo"]))
                .send();
            let (response, requests) = tokio::join!(sending, async {
                tokio::time::sleep(ms(100)).await;
                start_mock_server(&network, "a.example", |_| build_response(503, ""))
            });
            let response = response.unwrap();
            assert_eq!(response.status(), 503);
            assert_eq!(response.receipt().hops.len(), 2);
            assert_eq!(
                (requests.len(), requests.last().into_body()),
                (1, "hello".into())
            );
        }
    }
}
