//! Handles on one pool, and the limits on requests in flight.

use std::future::pending;

use egress_guard::testing::Network;
use egress_guard::{Client, Delivery, ErrorKind, Phase, Policy, Redirects, Retry};
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::support::*;

/// `a.example` responds after 1 s, and `hang.example` never responds.
fn create_slow_network() -> Network {
    let network = Network::new();
    network.host("a.example", async |request| {
        sleep(secs(1)).await;
        respond_ok(&request)
    });
    network.host("hang.example", |_| pending::<http::Response<&str>>());
    network
}

/// Starts requests that stay in flight or queued until the set is dropped.
async fn spawn_requests(client: &Client, urls: impl IntoIterator<Item = String>) -> JoinSet<()> {
    let mut requests = JoinSet::new();
    for url in urls {
        let request = client.get(url).send();
        requests.spawn(async { drop(request.await) });
    }
    sleep(ms(1)).await;
    requests
}

fn create_hanging_urls(count: usize) -> Vec<String> {
    vec!["https://hang.example/".to_owned(); count]
}

#[tokio::test(start_paused = true)]
async fn handles_share_pool_and_report_tenant() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .build()
        .unwrap();
    client.tenant("one").get(URL).send().await.unwrap();
    let response = client.tenant("two").get(URL).send().await.unwrap();
    assert!(response.receipt().hops[0].reused);
    assert_eq!(response.receipt().tenant.as_deref(), Some("two"));
}

#[tokio::test(start_paused = true)]
async fn nested_tenant_keeps_outer_tenants_limits() {
    let builder = create_slow_network().client().max_in_flight_per_tenant(1);
    let a = builder.build().unwrap().tenant("a");
    let start_time = Instant::now();
    for response in join_all(["b", "c", "d"].map(|name| a.tenant(name).get(URL).send())).await {
        assert_eq!(response.unwrap().receipt().tenant.as_deref(), Some("a"));
    }
    assert_eq!(start_time.elapsed(), secs(3));
}

#[tokio::test(start_paused = true)]
async fn requests_without_tenant_use_most_of_body_budget() {
    const MIB: usize = 1 << 20;
    // The body never ends, so each request holds its memory.
    let network =
        create_fixed_response_network([&b"HTTP/1.1 200 OK\r\n\r\n"[..], &[b'a'; MIB]].concat());
    let client = network.client().body_budget(32 * MIB).build().unwrap();
    let mut requests = Vec::new();
    for _ in 0..40 {
        requests.push(spawn_requests(&client, [URL.to_owned()]).await);
    }
    let reserved_bytes = client.stats().body_bytes;
    assert!(
        (27 * MIB..=30 * MIB).contains(&reserved_bytes),
        "{reserved_bytes}"
    );

    requests.push(spawn_requests(&client.tenant("small"), [URL.to_owned()]).await);
    assert!(client.stats_for("small").body_bytes > 0);
}

#[tokio::test(start_paused = true)]
async fn restrict_only_narrows_policy() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let nat64 = Policy::default().nat64_prefix("2a00:64::/96".parse().unwrap());
    let client = network.client().policy(nat64.unwrap()).build().unwrap();
    client.get(URL).send().await.unwrap();

    let allow_all = Policy::default().allow("0.0.0.0/0".parse().unwrap());
    let wider = client.restrict(allow_all.allow_http().allow_ports([25, 80, 443]));
    for url in [
        "https://10.0.0.1",
        "http://a.example",
        "https://a.example:25",
    ] {
        assert_error_kind(wider.get(url).send().await, ErrorKind::Blocked);
    }

    // The restriction also applies to pooled connections and to derived handles.
    let narrower = client.restrict(Policy::default().deny(parse_ip(PUBLIC_IP).into()));
    for handle in [
        narrower.clone(),
        narrower.tenant("x").restrict(Policy::default()),
    ] {
        assert_error_kind(handle.get(URL).send().await, ErrorKind::Blocked);
        assert_error_kind(
            handle.check("https://[2a00:64::45.9.0.1]").await,
            ErrorKind::Blocked,
        );
        assert_error_kind(handle.connector().connect(URL).await, ErrorKind::Blocked);
    }
    let listed = client.restrict(Policy::default().allow_hosts(["b.example"]).unwrap());
    assert_error_kind(listed.get(URL).send().await, ErrorKind::Blocked);
    client.get(URL).send().await.unwrap();
    assert_eq!(network.dials().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn lenient_policy_does_not_override_strict_policy() {
    let network = create_fixed_response_network(OK_RESPONSE);
    network.dns("a.example", [parse_ip(PUBLIC_IP), parse_ip(PRIVATE_IP)]);
    let create_lenient_policy = || Policy::default().skip_refused_addresses();
    for (client_policy, added_policy, is_allowed) in [
        (Policy::default(), create_lenient_policy(), false),
        (create_lenient_policy(), Policy::default(), false),
        (create_lenient_policy(), create_lenient_policy(), true),
    ] {
        let client = network.client().policy(client_policy).build().unwrap();
        assert_eq!(
            client.restrict(added_policy).check(URL).await.is_ok(),
            is_allowed
        );
    }
}

#[tokio::test(start_paused = true)]
async fn concurrency_limits_bound_parallel_requests() {
    let network = create_slow_network();
    for (builder, seconds) in [
        (network.client(), 1),
        (
            network
                .client()
                .max_in_flight(4)
                .max_in_flight_per_tenant(9),
            3,
        ),
        (network.client().max_in_flight(8), 3),
        (network.client().max_in_flight_per_tenant(3), 2),
        (network.client().max_in_flight_per_origin(2), 6),
    ] {
        let client = builder.build().unwrap();
        let start_time = Instant::now();
        let requests = (0..12).map(|n| client.tenant(["even", "odd"][n % 2]).get(URL).send());
        assert!(join_all(requests).await.iter().all(Result::is_ok));
        assert_eq!(start_time.elapsed(), secs(seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn queue_is_bounded_and_obeys_deadline() {
    let builder = create_slow_network()
        .client()
        .max_in_flight(1)
        .max_queued(2);
    let client = builder.build().unwrap();
    let _first = spawn_requests(&client, create_hanging_urls(2)).await;

    let error = assert_error_kind(
        client.get(URL).timeout(secs(5)).send().await,
        ErrorKind::Overloaded,
    );
    assert_eq!(
        (error.phase(), error.delivery()),
        (Phase::Queue, Delivery::NotSent)
    );
    assert_eq!(
        error.receipt().hops[0].timings.get(Phase::Queue),
        Some(secs(5))
    );

    let _third = spawn_requests(&client, create_hanging_urls(1)).await;
    assert_eq!((client.stats().in_flight, client.stats().queued), (1, 2));
    let error = assert_error_kind(client.get(URL).send().await, ErrorKind::Overloaded);
    assert_eq!(error.receipt().elapsed, secs(0));
}

#[tokio::test(start_paused = true)]
async fn hanging_requests_do_not_delay_other_tenant() {
    let network = create_slow_network();
    let unresolvable: Vec<_> = (0..1000).map(|n| format!("n{n}.example")).collect();
    unresolvable
        .iter()
        .for_each(|name| network.dns_with(name, pending));
    let lookups = unresolvable.iter().map(|name| format!("https://{name}"));
    let lookups: Vec<_> = lookups.collect();

    for (builder, urls, in_flight) in [
        (
            network.client().max_in_flight(100),
            create_hanging_urls(1000),
            25,
        ),
        (
            network.client().max_in_flight_per_tenant(10),
            create_hanging_urls(1000),
            10,
        ),
        (network.client(), lookups, 1000),
    ] {
        let client = builder.build().unwrap();
        let _noisy = spawn_requests(&client.tenant("noisy"), urls).await;
        assert_eq!(client.stats().in_flight, in_flight);
        let response = client.tenant("quiet").get(URL).send().await.unwrap();
        assert_eq!(response.receipt().elapsed, secs(1));
    }
    let started_lookups = network
        .lookups()
        .into_iter()
        .filter(|name| name.starts_with('n'));
    assert_eq!(
        started_lookups.count(),
        29,
        "lookups are limited even with no other limit"
    );
}

#[tokio::test(start_paused = true)]
async fn permit_is_not_held_during_backoff_or_across_hops() {
    let network = create_slow_network();
    start_mock_server(&network, "busy.example", |_| build_response(503, "busy"));
    start_mock_server(&network, "moved.example", |_| build_redirect(302, URL));
    let client = network.client().max_in_flight(1).build().unwrap();
    let retry = Retry::even_if_sent(2).backoff(secs(20), secs(20));
    let retrying = tokio::spawn(client.get("https://busy.example").retry(retry).stream());
    sleep(ms(1)).await;

    assert_eq!(client.stats().in_flight, 0);
    let request = client
        .get("https://moved.example")
        .redirects(Redirects::follow(1));
    assert_eq!(request.send().await.unwrap().receipt().elapsed, secs(1));
    assert_eq!(retrying.await.unwrap().unwrap().receipt().tries(), 2);
}

#[tokio::test(start_paused = true)]
async fn idle_tenants_and_hosts_hold_bounded_state() {
    let network = Network::new();
    let client = network
        .client()
        .max_in_flight(9)
        .max_in_flight_per_origin(9);
    let client = client.build().unwrap();
    for n in 0..66_000 {
        let name = format!("n{n}.example");
        network.dns_with(&name, async || {
            Ok(egress_guard::Lookup::new([parse_ip(PUBLIC_IP)], secs(30)))
        });
        let request = client.tenant(&name).get(format!("https://{name}"));
        assert_error_kind(request.send().await, ErrorKind::Connect);
    }
    let stats = client.stats();
    assert_eq!((stats.in_flight, stats.queued), (0, 0));
    assert_eq!(stats.cached_names, 65_536);
}

#[tokio::test(start_paused = true)]
async fn connection_is_retired_at_max_age() {
    let network = create_slow_network();
    let client = network
        .client()
        .max_connection_age(secs(3))
        .build()
        .unwrap();
    let mut reused = Vec::new();
    for _ in 0..5 {
        reused.push(client.get(URL).send().await.unwrap().receipt().hops[0].reused);
    }
    assert_eq!(reused, [false, true, true, false, true]);
}

#[test]
fn build_error_names_invalid_setting() {
    let builder = || Network::new().client();
    for (builder, name) in [
        (builder().timeout(secs(0)), "timeout"),
        (builder().read_timeout(secs(0)), "read_timeout"),
        (builder().retry(Retry::only_unsent(0)), "retry"),
        (builder().max_in_flight(0), "max_in_flight"),
        (
            builder().max_in_flight_per_tenant(0),
            "max_in_flight_per_tenant",
        ),
        (
            builder().max_in_flight_per_origin(0),
            "max_in_flight_per_origin",
        ),
        (builder().nameservers([]), "nameservers"),
        (builder().default_header("host", "x"), "default_header"),
        (builder().user_agent("a\nb"), "user-agent"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(&format!("`{name}`")), "{error}");
    }
    builder()
        .max_in_flight(usize::MAX)
        .max_queued(usize::MAX)
        .build()
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn queue_timeout_excludes_queue_time_from_timeout() {
    let builder = create_slow_network()
        .client()
        .max_in_flight(1)
        .timeout(ms(1500));
    let client = builder.queue_timeout(ms(2500)).build().unwrap();
    let mut results = join_all((0..4).map(|_| client.get(URL).send())).await;

    let error = assert_error_kind(results.pop().unwrap(), ErrorKind::Overloaded);
    assert_eq!(error.receipt().elapsed, ms(2500));
    let queue_times = results
        .into_iter()
        .map(|response| response.unwrap().receipt().queued());
    assert_eq!(Vec::from_iter(queue_times), [secs(0), secs(1), secs(2)]);

    let hanging = client.get("https://hang.example/").send();
    let (_, result) = tokio::join!(biased; client.get(URL).send(), hanging);
    let error = assert_error_kind(result, ErrorKind::Timeout);
    assert_eq!(error.receipt().elapsed, ms(2500));
    assert!(!error.to_string().contains("own limits"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn timeout_error_reports_queue_time_without_queue_timeout() {
    let builder = create_slow_network()
        .client()
        .max_in_flight(1)
        .timeout(ms(1500));
    let client = builder.build().unwrap();
    let (_, second) = tokio::join!(biased; client.get(URL).send(), client.get(URL).send());
    let message = assert_error_kind(second, ErrorKind::Timeout).to_string();
    assert!(
        message.ends_with("including 1000 ms spent waiting for the client's own limits"),
        "{message}"
    );
}

#[tokio::test(start_paused = true)]
async fn burst_of_names_waits_for_sockets_and_evicts_idle_connections() {
    let network = Network::new();
    let address = network.host("b.example", async |request| {
        sleep(ms(20)).await;
        respond_ok(&request)
    });
    let builder = network
        .client()
        .policy(Policy::default().allow_http())
        .max_descriptors(64)
        .pool_max_idle(64);
    let client = builder.build().unwrap();
    let requests = (0..1200).map(|n| {
        network.dns(&format!("n{n}.example"), [address]);
        let request = client.tenant("acme").get(format!("http://n{n}.example"));
        async {
            request.send().await.unwrap();
            client.stats()
        }
    });
    for stats in join_all(requests).await {
        assert!(stats.idle_connections <= 48, "{stats:?}");
    }
}
