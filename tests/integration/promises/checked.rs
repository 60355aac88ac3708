//! Promise 1: every request, try and redirect hop passes the whole policy.

use std::future::ready;

use egress_guard::{Delivery, ErrorKind, Lookup, Outcome, Policy, Redirects, Refusal, Retry};

use super::helpers::*;

#[tokio::test]
async fn pooled_connection_does_not_skip_check() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_ok_server().await;
    let blocked_listener = server.bind_blocked_listener();
    let client = loopback.client_builder().build().unwrap();

    client.get(server.url()).send().await.unwrap();
    let reused_response = client.get(server.url()).send().await.unwrap();
    assert!(reused_response.receipt().hops[0].reused);

    loopback.dns.set_addresses("a.test", &[BLOCKED_IP], 0);
    let error = assert_error_kind(client.get(server.url()).send().await, ErrorKind::Blocked);
    assert_eq!(error.delivery(), Delivery::NotSent);
    assert_eq!(server.accepted.len(), 1);
    blocked_listener.assert_no_connection();
}

#[tokio::test(start_paused = true)]
async fn ip_literals_in_any_notation_are_checked_without_dns() {
    let network = Network::new();
    let client = network.client().build().unwrap();
    let hosts = "10.0.0.1 1 0 127.1 0x7f.1 0177.0.0.1 2130706433 １２７.０.０.１ %31%30.0.0.1 \
                 10.0.0.1. [fd00::1] [::1] [::] [::ffff:10.0.0.1] [64:ff9b::a00:1] 45.0.0.1";
    for host in hosts.split_whitespace() {
        let result = client.get(format!("https://{host}/")).send().await;
        assert_error_kind(result, ErrorKind::Blocked);
    }
    assert_eq!((network.dials(), network.lookups()), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn scheme_port_and_host_are_refused_before_dns() {
    let network = create_network();
    let client = network.client().build().unwrap();
    for (url, refusal) in [
        ("http://a.example/", Refusal::PlainHttp),
        ("https://a.example:25/", Refusal::Port(25)),
        ("https://45.0.0.1/", Refusal::OwnAddress),
        ("https://Metadata.Google.Internal./", Refusal::MetadataHost),
    ] {
        let error = assert_error_kind(client.get(url).send().await, ErrorKind::Blocked);
        assert_eq!(error.refusal(), Some(refusal));
        assert_eq!(error.receipt().hops[0].refusal, Some(refusal));
    }
    assert!(network.lookups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn one_refused_address_blocks_name() {
    for refused_address in [
        "fe80::1",
        "100.64.0.1",
        "::ffff:10.0.0.1",
        "::ffff:45.0.0.1",
    ] {
        let network = create_fixed_response_network(OK_RESPONSE);
        // Every address in the answer is checked, regardless of the count.
        let answers =
            std::iter::repeat_n(parse_ip(PUBLIC_IP), 100).chain([parse_ip(refused_address)]);
        network.dns("a.example", answers);
        let client = network.client().build().unwrap();
        assert_error_kind(client.get(URL).send().await, ErrorKind::Blocked);
        assert!(network.dials().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn skip_refused_addresses_dials_allowed_and_reports_refused() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let policy = Policy::default().skip_refused_addresses();
    let client = network.client().policy(policy).build().unwrap();

    network.dns("a.example", [parse_ip("fe80::1"), parse_ip(PUBLIC_IP)]);
    let response = client.get(URL).send().await.unwrap();
    let verdicts = &response.receipt().hops[0].addresses;
    assert!(!verdicts[0].is_allowed() && verdicts[1].is_allowed());

    network.dns("a.example", [parse_ip("fe80::1")]);
    assert_error_kind(client.get(URL).send().await, ErrorKind::Blocked);
    assert_eq!(network.dials(), [(parse_ip(PUBLIC_IP), 443).into()]);
}

#[tokio::test(start_paused = true)]
async fn failed_lookup_fails_closed() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let client = network.client().build().unwrap();
    client.get(URL).send().await.unwrap();

    network.dns_with("a.example", || ready(Err(std::io::Error::other("down"))));
    assert!(assert_error_kind(client.get(URL).send().await, ErrorKind::Dns).is_transient());
    network.dns("a.example", []);
    assert!(!assert_error_kind(client.get(URL).send().await, ErrorKind::Dns).is_transient());
}

#[tokio::test(start_paused = true)]
async fn each_redirect_hop_is_checked() {
    for location in [
        "https://10.0.0.1/",
        "https://inside.example/",
        "//a.example:25/",
        "https://metadata.goog/",
    ] {
        let network = Network::new();
        network.dns("inside.example", [parse_ip(PRIVATE_IP)]);
        start_mock_server(&network, "a.example", move |_| {
            build_redirect(302, location)
        });
        let client = network.client().build().unwrap();
        let result = client.get(URL).redirects(Redirects::follow(5)).send().await;
        assert_eq!(
            assert_error_kind(result, ErrorKind::Blocked)
                .receipt()
                .hops
                .len(),
            2
        );
        assert_eq!(network.dials().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn each_try_is_checked() {
    let network = Network::new();
    let dns = network.clone();
    let requests = start_mock_server(&network, "a.example", move |_| {
        dns.dns("a.example", [parse_ip(PRIVATE_IP)]);
        build_response(503, "")
    });
    let client = network.client().retry(Retry::even_if_sent(3));
    let result = client.build().unwrap().post(URL).send().await;
    let error = assert_error_kind(result, ErrorKind::Blocked);
    assert_eq!((requests.len(), error.receipt().tries()), (1, 2));
    assert_eq!(error.delivery(), Delivery::Responded);
}

#[tokio::test(start_paused = true)]
async fn dns_answer_is_cached_for_ttl_up_to_max_ttl() {
    for (addresses, ttl, max_ttl, cache_duration) in [
        (1, secs(10), None, secs(10)),
        (32, secs(3600), None, secs(30)),
        (1, secs(3600), Some(secs(2)), secs(2)),
        (0, secs(3600), None, secs(5)),
    ] {
        let network = Network::new();
        let answer = Lookup::new(vec![parse_ip(PUBLIC_IP); addresses], ttl);
        network.dns_with("a.example", move || ready(Ok(answer.clone())));
        let builder = max_ttl
            .into_iter()
            .fold(network.client(), |b, max| b.dns_max_ttl(max));
        let client = builder.build().unwrap();

        for (wait, lookups) in [(secs(0), 1), (cache_duration - ms(1), 1), (ms(1), 2)] {
            tokio::time::advance(wait).await;
            assert_eq!(client.check(URL).await.is_ok(), addresses > 0);
            assert_eq!(network.lookups().len(), lookups);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn check_evaluates_policy_without_dialing() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let client = network.client().build().unwrap();
    let receipt = client.check(URL).await.unwrap();
    assert_eq!(receipt.outcome, Outcome::Ok);
    assert_eq!(receipt.hops[0].addresses[0].address, parse_ip(PUBLIC_IP));

    let error = assert_error_kind(
        client.check("https://192.168.1.9").await,
        ErrorKind::Blocked,
    );
    assert!(error.refusal().unwrap().remedy().contains("`allow`"));
    assert_error_kind(client.check("a.example").await, ErrorKind::InvalidUrl);
    assert!(network.dials().is_empty());
}
