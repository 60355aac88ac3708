//! The hooks, ids and handles that a platform uses to log each delivery.

use std::time::Duration;

use egress_guard::testing::Network;
use egress_guard::{ErrorKind, Redirects, Retry, retry_after};
use http_body_util::BodyExt;
use tower::ServiceExt;

use crate::support::*;

fn create_rate_limited_network(seconds: u64) -> Network {
    let head = format!("HTTP/1.1 429 Busy\r\nretry-after: {seconds}\r\ncontent-length: 4\r\n\r\n");
    create_fixed_response_network(head + "wait")
}

#[tokio::test(start_paused = true)]
async fn after_try_receives_status_headers_and_body_start() {
    for is_streamed in [false, true] {
        let (log, client) = (
            Log::new(),
            create_rate_limited_network(2).client().build().unwrap(),
        );
        let hook_log = log.clone();
        let request = client
            .post(URL)
            .retry(Retry::even_if_sent(2))
            .after_try(move |attempt| {
                let (status, body) = (
                    attempt.status().unwrap().as_u16(),
                    attempt.body_start().escape_ascii(),
                );
                let wait = retry_after(attempt.headers().unwrap()).unwrap();
                hook_log.push(format!(
                    "{} {status} {wait:?} {body} {}",
                    attempt.number(),
                    attempt.is_last()
                ));
            });
        let (receipt, last) = match is_streamed {
            false => (
                request.send().await.unwrap().receipt().clone(),
                "2 429 2s wait true",
            ),
            true => (
                request.stream().await.unwrap().receipt().clone(),
                "2 429 2s  true",
            ),
        };
        assert_eq!(log.to_vec(), ["1 429 2s wait false", last]);
        assert!(!format!("{receipt:?}").contains("wait"));
    }
}

#[tokio::test(start_paused = true)]
async fn after_try_receives_partial_response_of_failed_try() {
    let network = create_single_response_network(
        "HTTP/1.1 200 OK\r\nx-a: 1\r\ncontent-length: 9\r\n\r\nhalf",
    );
    let (log, client) = (Log::new(), network.client().build().unwrap());
    let hook_log = log.clone();
    let request = client.post(URL).after_try(move |attempt| {
        hook_log.push((
            attempt.error().map(|error| error.kind()),
            attempt.body_start().to_vec(),
        ));
    });
    let error = assert_error_kind(request.send().await, ErrorKind::Protocol);
    assert_eq!(
        log.to_vec(),
        [(Some(ErrorKind::Protocol), b"half".to_vec())]
    );
    assert_eq!(error.headers().unwrap()["x-a"], "1");
    assert!(!format!("{error:?}").contains("x-a"));
}

#[tokio::test(start_paused = true)]
async fn give_up_beyond_stops_on_long_retry_after() {
    for (retry_after_seconds, tries, elapsed) in [(60, 2, secs(60)), (61, 1, Duration::ZERO)] {
        let retry = Retry::even_if_sent(2).give_up_beyond(secs(60));
        let client = create_rate_limited_network(retry_after_seconds)
            .client()
            .retry(retry)
            .build()
            .unwrap();
        let response = client.post(URL).send().await.unwrap();
        assert_eq!(
            (response.receipt().tries(), response.receipt().elapsed),
            (tries, elapsed)
        );
        assert_eq!(
            retry_after(response.headers()),
            Some(secs(retry_after_seconds))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn request_id_is_in_receipt_and_not_sent() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), serve_echo);
    let client = network.client().build().unwrap();
    let response = client.get(URL).id("event-7").send().await.unwrap();
    assert_eq!(response.receipt().id.as_deref(), Some("event-7"));
    assert!(!response.text().contains("event-7"));
    let error = client
        .get("nonsense")
        .id("event-8")
        .send()
        .await
        .unwrap_err();
    assert_eq!(error.receipt().id.as_deref(), Some("event-8"));
}

#[tokio::test(start_paused = true)]
async fn handle_settings_apply_to_service_calls() {
    let end = encode_chunk(b"");
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let end = end.clone();
        async move {
            read_request(&mut stream).await?;
            write_and_flush(&mut stream, CHUNKED_HEAD).await?;
            for _ in 0..59 {
                tokio::time::sleep(secs(60)).await;
                write_and_flush(&mut stream, &encode_chunk(b"x")).await?;
            }
            write_and_flush(&mut stream, &end).await
        }
    });
    let client = network.client().max_response_bytes(10).build().unwrap();
    let long_timeout_handle = client.with_timeout(secs(3600));
    let read = async |client: egress_guard::Client| {
        let request = http::Request::get(URL).body(()).unwrap();
        client.oneshot(request).await?.collect().await
    };
    let large_limit_handle = long_timeout_handle
        .with_max_response_bytes(100)
        .tenant("sdk");
    assert_eq!(
        read(large_limit_handle.clone())
            .await
            .unwrap()
            .to_bytes()
            .len(),
        59
    );
    assert_error_kind(
        read(large_limit_handle.with_read_timeout(secs(59))).await,
        ErrorKind::Timeout,
    );
    assert_error_kind(read(long_timeout_handle).await, ErrorKind::TooLarge);
    assert_error_kind(read(client).await, ErrorKind::Timeout);
}

#[tokio::test(start_paused = true)]
async fn handle_overrides_redirects_retry_and_request_limit() {
    let network = create_rate_limited_network(1);
    start_mock_server(&network, "moved.example", |_| build_redirect(302, URL));
    let (client, redirecting_url) = (network.client().build().unwrap(), "https://moved.example/");
    let handle = client
        .with_redirects(Redirects::follow(1))
        .with_retry(Retry::even_if_sent(2));
    assert_eq!(
        handle
            .get(redirecting_url)
            .send()
            .await
            .unwrap()
            .receipt()
            .hops
            .len(),
        4
    );
    assert_error_kind(
        client.get(redirecting_url).send().await,
        ErrorKind::Redirect,
    );
    let small = client.with_max_request_bytes(1);
    assert_error_kind(small.post(URL).body("xx").send().await, ErrorKind::TooLarge);
}

#[tokio::test(start_paused = true)]
async fn after_try_reports_id_and_tenant_for_unsent_requests() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .max_request_bytes(1)
        .build()
        .unwrap();
    for (url, body, expected) in [
        (URL, "", None),
        (URL, "too long", Some(ErrorKind::TooLarge)),
        ("not a URL", "", Some(ErrorKind::InvalidUrl)),
    ] {
        let log = Log::new();
        let hook_log = log.clone();
        let request = client.tenant("acme").post(url).id("event-1").body(body);
        let request = request.after_try(move |attempt| {
            let (receipt, kind) = (attempt.receipt(), attempt.error().map(|error| error.kind()));
            hook_log.push((
                receipt.tenant.clone(),
                receipt.id.clone(),
                kind,
                attempt.is_last(),
            ));
        });
        assert_eq!(request.send().await.is_ok(), expected.is_none());
        assert_eq!(
            log.to_vec(),
            [(Some("acme".into()), Some("event-1".into()), expected, true)]
        );
    }
}
