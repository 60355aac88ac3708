//! `connect_timeout` and `header_timeout`, and which setting a timeout error names.

use std::future::pending;
use std::time::Duration;

use egress_guard::testing::Network;
use egress_guard::{Error, ErrorKind, Lookup, Phase, Redirects, Retry};
use tokio::time::sleep;

use crate::support::*;

const HOUR: Duration = secs(3600);

#[track_caller]
fn assert_timeout<T: std::fmt::Debug>(
    result: Result<T, Error>,
    setting: &str,
    elapsed: Duration,
) -> Error {
    let error = assert_error_kind(result, ErrorKind::Timeout);
    assert!(
        error.to_string().contains(&format!("(`{setting}`)")),
        "{error}"
    );
    assert_eq!(error.receipt().elapsed, elapsed, "{error}");
    error
}

/// Networks on which connecting to `a.example` stalls in each phase.
fn create_stalled_networks() -> [(Network, Phase); 3] {
    let (dns, tcp) = (Network::new(), create_network());
    dns.dns_with("a.example", pending);
    tcp.black_hole(parse_ip(PUBLIC_IP));
    let slow_dns_and_tcp = Network::new();
    slow_dns_and_tcp.black_hole(parse_ip(PUBLIC_IP));
    slow_dns_and_tcp.dns_with("a.example", async || {
        sleep(secs(1)).await;
        Ok(Lookup::new([parse_ip(PUBLIC_IP)], secs(30)))
    });
    [
        (dns, Phase::Resolve),
        (tcp, Phase::Connect),
        (slow_dns_and_tcp, Phase::Connect),
    ]
}

#[tokio::test(start_paused = true)]
async fn connect_timeout_covers_dns_and_tcp_together() {
    for (network, phase) in create_stalled_networks() {
        let client = network.client().timeout(HOUR).connect_timeout(secs(4));
        let result = client.build().unwrap().get(URL).stream().await;
        assert_eq!(
            assert_timeout(result, "connect_timeout", secs(4)).phase(),
            phase
        );
    }
}

#[tokio::test(start_paused = true)]
async fn connect_timeout_has_default_and_overrides() {
    let network = create_network();
    network.black_hole(parse_ip(PUBLIC_IP));
    let client = network.client().timeout(HOUR).build().unwrap();
    let handle = client.with_connect_timeout(secs(50));
    assert_timeout(client.get(URL).send().await, "connect_timeout", secs(30));
    assert_timeout(handle.get(URL).send().await, "connect_timeout", secs(50));
    let request = handle.get(URL).connect_timeout(secs(2));
    assert_timeout(request.send().await, "connect_timeout", secs(2));
    assert_timeout(
        client.get(URL).timeout(secs(9)).send().await,
        "timeout",
        secs(9),
    );
    assert_timeout(
        handle.connector().connect(URL).await,
        "connect_timeout",
        secs(50),
    );
    let connector = handle.connector().timeout(secs(70));
    assert_timeout(connector.connect(URL).await, "timeout", secs(70));
}

#[tokio::test(start_paused = true)]
async fn step_timeouts_do_not_apply_to_body() {
    let network = create_slow_body_network(CHUNKED_HEAD, &encode_chunk(b"x"), secs(40), 3);
    let client = network.client().timeout(secs(200)).header_timeout(secs(5));
    let mut stream = client.build().unwrap().get(URL).stream().await.unwrap();
    // The connection must outlast both timeouts while nothing polls it.
    sleep(secs(130)).await;
    let error = assert_timeout(stream.first_bytes(4).await, "timeout", secs(200));
    assert_eq!(error.partial_body(), "xxx");
}

#[tokio::test(start_paused = true)]
async fn header_timeout_covers_all_redirects_of_each_try() {
    let network = Network::new();
    network.host("a.example", async |_| {
        sleep(secs(2)).await;
        build_redirect(307, "/again")
    });
    let client = network
        .client()
        .redirects(Redirects::follow(9))
        .build()
        .unwrap();
    let result = client.with_header_timeout(secs(5)).get(URL).send().await;
    assert_eq!(
        assert_timeout(result, "header_timeout", secs(5))
            .receipt()
            .hops
            .len(),
        3
    );

    let request = client
        .get(URL)
        .header_timeout(secs(5))
        .retry(Retry::even_if_sent(2));
    let error = assert_error_kind(request.send().await, ErrorKind::Timeout);
    assert_eq!(error.receipt().hops.len(), 6);
}

#[tokio::test(start_paused = true)]
async fn header_timeout_does_not_run_in_queue() {
    let network = Network::new();
    network.host("a.example", async |request| {
        sleep(secs(4)).await;
        respond_ok(&request)
    });
    let client = network.client().max_in_flight(1).header_timeout(secs(5));
    let client = client.build().unwrap();
    let requests = (0..3).map(|_| client.get(URL).send());
    let responses = futures_util::future::try_join_all(requests).await.unwrap();
    assert_eq!(responses[2].receipt().elapsed, secs(12));
}

#[tokio::test(start_paused = true)]
async fn error_names_read_timeout_and_total_timeout() {
    let client = create_fixed_response_network("").client().build().unwrap();
    assert_timeout(
        client.get(URL).read_timeout(secs(3)).send().await,
        "read_timeout",
        secs(3),
    );
    let retry = Retry::even_if_sent(2).total_timeout(secs(7));
    assert_timeout(
        client.get(URL).retry(retry).send().await,
        "total_timeout",
        secs(7),
    );
}

#[test]
fn zero_timeouts_are_rejected() {
    let create_builder = || Network::new().client();
    for (builder, name) in [
        (
            create_builder().connect_timeout(Duration::ZERO),
            "connect_timeout",
        ),
        (
            create_builder().header_timeout(Duration::ZERO),
            "header_timeout",
        ),
    ] {
        assert!(builder.build().unwrap_err().to_string().contains(name));
    }
}
