//! Retries, and the `before_send` hook.

use std::future::pending;
use std::time::{Duration, SystemTime};

use egress_guard::testing::Network;
use egress_guard::{Delivery, Error, ErrorKind, Receipt, Redirects, Response, Retry};
use tokio::time::Instant;

use crate::support::*;

async fn post_with_retry(network: &Network, retry: Retry) -> Receipt {
    let client = network
        .client()
        .retry(retry)
        .max_response_bytes(10)
        .build()
        .unwrap();
    let result = client.post(URL).body("x").send().await;
    result
        .as_ref()
        .map_or_else(Error::receipt, Response::receipt)
        .clone()
}

fn create_status_network(status: u16, rest: &str) -> Network {
    create_single_response_network(format!("HTTP/1.1 {status} X\r\n{rest}"))
}

#[tokio::test(start_paused = true)]
async fn retry_rules_select_retryable_failures() {
    let (empty, truncated, oversized) = (
        "content-length: 0\r\n\r\n",
        "content-length: 5\r\n\r\n",
        "content-length: 99\r\n\r\n",
    );
    let failing_dns = Network::new();
    failing_dns.dns_with("a.example", async || Err(std::io::Error::other("down")));
    let private = Network::new();
    private.dns("a.example", [parse_ip(PRIVATE_IP)]);
    for (name, network, only_unsent_tries, even_if_sent_tries) in [
        ("refused connection", create_network(), 3, 3),
        ("failed lookup", failing_dns, 3, 3),
        ("no such name", Network::new(), 1, 1),
        ("blocked", private, 1, 1),
        ("reset", create_single_response_network(""), 1, 3),
        ("timeout", create_fixed_response_network(""), 1, 3),
        (
            "garbage",
            create_fixed_response_network("garbage\r\n\r\n"),
            1,
            1,
        ),
        ("200", create_status_network(200, empty), 1, 1),
        ("200 cut short", create_status_network(200, truncated), 1, 1),
        ("200 too large", create_status_network(200, oversized), 1, 1),
        ("302", create_status_network(302, empty), 1, 1),
        ("401 cut short", create_status_network(401, truncated), 1, 1),
        ("408", create_status_network(408, empty), 1, 3),
        ("429", create_status_network(429, empty), 1, 3),
        ("599", create_status_network(599, empty), 1, 3),
        ("500 too large", create_status_network(500, oversized), 1, 3),
    ] {
        assert_eq!(
            post_with_retry(&network, Retry::default()).await.tries(),
            1,
            "{name}"
        );
        assert_eq!(
            post_with_retry(&network, Retry::only_unsent(3))
                .await
                .tries(),
            only_unsent_tries,
            "{name}"
        );
        assert_eq!(
            post_with_retry(&network, Retry::even_if_sent(3))
                .await
                .tries(),
            even_if_sent_tries,
            "{name}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn custom_predicate_decides_retries() {
    let rule = || Retry::when(4, |last| last.is_ok_and(|status| status == 409));
    let conflict = create_status_network(409, "content-length: 0\r\n\r\n");
    assert_eq!(post_with_retry(&conflict, rule()).await.tries(), 4);
    assert_eq!(post_with_retry(&create_network(), rule()).await.tries(), 1);
    assert_eq!(format!("{:?}", rule()), "Retry { tries: 4, .. }");
}

#[tokio::test(start_paused = true)]
async fn delivered_post_is_not_retried_after_unsent_redirect_hop() {
    let network = Network::new();
    network.dns("down.example", [parse_ip(PUBLIC_IP)]);
    let requests = start_mock_server(&network, "a.example", |_| {
        build_redirect(303, "https://down.example/")
    });
    let client = network.client().redirects(Redirects::follow(1));
    let client = client.retry(Retry::only_unsent(3)).build().unwrap();
    let error = assert_error_kind(client.post(URL).send().await, ErrorKind::Connect);
    assert_eq!((error.delivery(), requests.len()), (Delivery::Responded, 1));
}

#[tokio::test(start_paused = true)]
async fn backoff_grows_fourfold_to_maximum_with_jitter() {
    let (network, times) = (Network::new(), Log::new());
    let log = times.clone();
    start_mock_server(&network, "a.example", move |_| {
        log.push(Instant::now());
        build_response(503, "")
    });
    let longer = Retry::even_if_sent(40).backoff(secs(1), secs(5));
    for (retry, expected_delays) in [
        (
            Retry::even_if_sent(6),
            [500, 2000, 8000, 30_000, 30_000].as_slice(),
        ),
        (longer, &[[1000, 4000].as_slice(), &[5000; 37]].concat()),
    ] {
        let before = times.len();
        post_with_retry(&network, retry).await;
        let times = times.to_vec().split_off(before);
        let delays: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(delays.len(), expected_delays.len());
        for (delay, &nominal) in delays.iter().zip(expected_delays) {
            assert!(
                (ms(nominal * 3 / 4)..=ms(nominal + 1)).contains(delay),
                "{delays:?}"
            );
        }
        assert!(
            delays
                .iter()
                .zip(expected_delays)
                .any(|(delay, &nominal)| *delay < ms(nominal - 1))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_obeyed_up_to_maximum() {
    let date = |time| httpdate::fmt_http_date(time);
    let create_immediate_retry = || Retry::even_if_sent(2).backoff(Duration::ZERO, Duration::ZERO);
    for (value, retry, wait) in [
        ("3".to_owned(), create_immediate_retry(), 3),
        ("86400".to_owned(), create_immediate_retry(), 10),
        (
            "86400".to_owned(),
            create_immediate_retry().max_retry_after(secs(60)),
            60,
        ),
        (
            date(SystemTime::now() + secs(3600)),
            create_immediate_retry(),
            10,
        ),
        (
            date(SystemTime::now() - secs(3600)),
            create_immediate_retry(),
            0,
        ),
        ("soon".to_owned(), create_immediate_retry(), 0),
    ] {
        let network = create_status_network(
            429,
            &format!("retry-after: {value}\r\ncontent-length: 0\r\n\r\n"),
        );
        let receipt = post_with_retry(&network, retry).await;
        assert_eq!(
            (receipt.tries(), receipt.elapsed),
            (2, secs(wait)),
            "{value}"
        );
    }
    let truncated_network =
        create_status_network(503, "retry-after: 3\r\ncontent-length: 5\r\n\r\n");
    assert_eq!(
        post_with_retry(&truncated_network, create_immediate_retry())
            .await
            .elapsed,
        secs(3)
    );
}

#[tokio::test(start_paused = true)]
async fn each_try_has_own_timeout_within_total_timeout() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), async |_stream| pending::<()>().await);
    let retry = || Retry::even_if_sent(3).backoff(Duration::ZERO, Duration::ZERO);
    for (total, tries, elapsed) in [(1000, 3, 90), (45, 2, 45), (30, 1, 30)] {
        let receipt = post_with_retry(&network, retry().total_timeout(secs(total))).await;
        assert_eq!((receipt.tries(), receipt.elapsed), (tries, secs(elapsed)));
        let listed = receipt.hops.iter().map(|hop| (hop.try_number, hop.error));
        assert!(listed.eq((1..=tries).map(|number| (number, Some(ErrorKind::Timeout)))));
    }

    let slow = Retry::only_unsent(3)
        .backoff(secs(60), secs(60))
        .total_timeout(secs(10));
    let receipt = post_with_retry(&crate::support::create_network(), slow).await;
    assert_eq!(
        (receipt.tries(), receipt.elapsed),
        (1, Duration::ZERO),
        "the backoff was awaited although it exceeds `total_timeout`"
    );
}

#[tokio::test(start_paused = true)]
async fn before_send_sees_each_request_as_sent() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |request| {
        match request.uri().path() {
            "/result" => build_response(503, ""),
            _ => build_redirect(303, "/result"),
        }
    });
    let client = network
        .client()
        .redirects(Redirects::follow(1))
        .retry(Retry::even_if_sent(2));
    let request = client
        .build()
        .unwrap()
        .post("https://a.example?q=a b")
        .body("hi");
    let request = request.header("x-sig", "stale").before_send(|out| {
        let names: Vec<_> = out.headers().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["x-sig", "user-agent", "accept", "accept-encoding"]);
        let (method, target) = (out.method(), out.target().path_and_query());
        out.set_header("x-sig", format!("{method} {target} {}", out.body().len()))
    });
    assert_eq!(request.send().await.unwrap().status(), 503);

    assert_eq!(requests.len(), 4);
    for request in requests.to_vec() {
        let expected = format!(
            "{} {} {}",
            request.method(),
            request.uri(),
            request.body().len()
        );
        assert!(request.headers().get_all("x-sig").iter().eq([&expected]));
    }
}

#[tokio::test(start_paused = true)]
async fn failing_before_send_sends_nothing() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network
        .client()
        .retry(Retry::even_if_sent(3))
        .build()
        .unwrap();
    let request = client
        .post(URL)
        .before_send(|out| out.set_header("host", "b.example"));
    let error = assert_error_kind(request.send().await, ErrorKind::InvalidRequest);
    assert_eq!((error.delivery(), requests.len()), (Delivery::NotSent, 0));
}

#[tokio::test(start_paused = true)]
async fn accepted_request_is_retried_only_for_get_or_until_read() {
    let create_stalling_network =
        || create_fixed_response_network(&OK_RESPONSE[..OK_RESPONSE.len() - 1]);
    let create_closing_network =
        || create_single_response_network(&OK_RESPONSE[..OK_RESPONSE.len() - 1]);
    for network in [create_stalling_network(), create_closing_network()] {
        let client = network.client().retry(Retry::even_if_sent(3));
        let client = client.build().unwrap();
        for (request, tries) in [
            (client.post(URL).body("x"), 1),
            (client.put(URL).body("x"), 1),
            (client.delete(URL), 1),
            (client.get(URL), 3),
            (
                client.post(URL).retry(Retry::even_if_sent(3).until_read()),
                3,
            ),
        ] {
            let error = request.send().await.unwrap_err();
            assert_eq!(error.receipt().tries(), tries, "{error}");
            assert_eq!(error.status().unwrap(), 200);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn error_does_not_say_not_sent_after_sent_try() {
    let network = create_fixed_response_network("");
    let client = network.client().max_in_flight(1).build().unwrap();
    let retried_request = client
        .post(URL)
        .timeout(secs(1))
        .retry(Retry::even_if_sent(2));
    // This request acquires the only permit when the first try releases it.
    let blocker = client.get(URL).timeout(secs(9)).send();
    let (result, _) = tokio::join!(biased; retried_request.send(), blocker);

    let error = assert_error_kind(result, ErrorKind::Overloaded);
    assert_eq!(error.delivery(), Delivery::MaybeSent);
    assert!(!error.to_string().contains("not sent"), "{error}");
}
