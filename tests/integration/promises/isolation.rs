//! Promise 9: whatever one tenant's servers do, another's healthy requests succeed.

use std::future::{pending, poll_fn};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use egress_guard::{Client, Error, ErrorKind, Response};
use tokio::sync::oneshot;
use tokio::task::{JoinSet, yield_now};
use tokio::time::sleep;

use super::helpers::*;

const HANGING_URL: &str = "https://dead.example/";
const HEALTHY_URL: &str = "https://good.example/";
const KIB: usize = 1024;
const MIB: usize = KIB * KIB;

/// `good.example` responds immediately, with the byte count in its path. `dead.example` never
/// responds.
fn add_test_hosts(network: Network) -> Network {
    start_mock_server(&network, "good.example", |request| {
        build_response(
            200,
            vec![b'x'; request.uri().path()[1..].parse().unwrap_or(0)],
        )
    });
    network.host("dead.example", |_| pending());
    network
}

/// Spawns `count` requests, which are cancelled when the set is dropped.
async fn spawn_requests(
    client: &Client,
    url: &str,
    count: usize,
) -> JoinSet<Result<Response, Error>> {
    let requests = JoinSet::from_iter((0..count).map(|_| client.get(url).send()));
    sleep(ms(1)).await;
    requests
}

async fn assert_served_without_delay(client: &Client, bytes: usize) {
    let response = client
        .get(format!("{HEALTHY_URL}{bytes}"))
        .send()
        .await
        .unwrap();
    assert_eq!(
        (response.bytes().len(), response.receipt().elapsed),
        (bytes, ms(0))
    );
}

#[tokio::test(start_paused = true)]
async fn eight_hanging_tenants_leave_sockets_for_ninth() {
    let network = add_test_hosts(Network::new());
    let client = network.client().max_descriptors(256).build().unwrap();
    let mut noisy_requests = Vec::new();
    for tenant in 0..8 {
        noisy_requests
            .push(spawn_requests(&client.tenant(tenant.to_string()), HANGING_URL, 300).await);
    }
    assert!(network.dials().len() < 160, "{}", network.dials().len());
    assert_served_without_delay(&client.tenant("good"), 10).await;
    assert_served_without_delay(&client, 10).await;

    let first = client.stats_for("0");
    assert!(
        first.in_flight > 32 && first.in_flight + first.queued == 300,
        "{first:?}"
    );
    drop(noisy_requests);
    sleep(ms(1)).await;
    let stats = client.stats();
    assert_eq!((stats.in_flight, stats.queued), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn hanging_endpoint_cannot_take_all_tenant_sockets() {
    let client = add_test_hosts(Network::new()).client().max_descriptors(256);
    let tenant = client.build().unwrap().tenant("acme");
    let _backlog = spawn_requests(&tenant, HANGING_URL, 2000).await;
    assert_served_without_delay(&tenant, 10).await;
}

#[tokio::test(start_paused = true)]
async fn hanging_endpoint_leaves_sockets_when_tenant_share_shrinks() {
    let client = add_test_hosts(Network::new()).client().max_descriptors(256);
    let client = client.build().unwrap();
    let _backlog = spawn_requests(&client.tenant("acme"), HANGING_URL, 300).await;
    let _noisy_requests = spawn_requests(&client.tenant("noisy"), HANGING_URL, 300).await;
    assert_served_without_delay(&client.tenant("acme"), 10).await;
}

#[tokio::test(start_paused = true)]
async fn hanging_endpoint_with_two_addresses_leaves_tenant_sockets() {
    let network = add_test_hosts(Network::new());
    let black_holes = [parse_ip("45.9.1.1"), parse_ip("45.9.1.2")];
    black_holes
        .iter()
        .for_each(|&address| network.black_hole(address));
    network.dns("holes.example", black_holes);
    let client = network.client().max_descriptors(256).build().unwrap();
    let _backlog = spawn_requests(&client.tenant("acme"), "https://holes.example/", 300).await;
    sleep(secs(1)).await;
    assert_served_without_delay(&client.tenant("acme"), 10).await;
}

#[tokio::test(start_paused = true)]
async fn parallel_connection_attempts_count_as_tenant_sockets() {
    let network = add_test_hosts(Network::new());
    let black_holes = Vec::from_iter((1..=32).map(|n| IpAddr::from([45, 9, 1, n])));
    black_holes
        .iter()
        .for_each(|&address| network.black_hole(address));
    network.dns("holes.example", black_holes);
    let client = network.client().max_descriptors(64).build().unwrap();
    let noisy = client.tenant("noisy");
    let racing = spawn_requests(&noisy, "https://holes.example/", 1).await;
    sleep(secs(9)).await;
    assert_eq!(network.dials().len(), 32);

    // The one request holds the tenant's whole share, and no more than that.
    let _waiting = spawn_requests(&noisy, "https://holes.example/", 1).await;
    assert_eq!(client.stats_for("noisy").queued, 1);
    assert_served_without_delay(&client.tenant("good"), 10).await;
    drop(racing);
    sleep(ms(1)).await;
    assert_eq!(client.stats_for("noisy").queued, 0);
}

#[tokio::test(start_paused = true)]
async fn backlog_for_full_origin_holds_no_tenant_permits() {
    let builder = add_test_hosts(Network::new())
        .client()
        .max_queued(1024)
        .max_in_flight_per_tenant(4);
    let client = builder.max_in_flight_per_origin(8).build().unwrap();
    let (others, acme) = (
        spawn_requests(&client, HANGING_URL, 8).await,
        client.tenant("acme"),
    );
    let _backlog = spawn_requests(&acme, HANGING_URL, 2000).await;
    assert_eq!(
        (
            client.stats_for("acme").in_flight,
            client.stats_for("acme").queued
        ),
        (0, 1024)
    );
    assert_served_without_delay(&acme, 10).await;

    drop(others);
    sleep(ms(1)).await;
    assert_eq!(client.stats_for("acme").in_flight, 4);
}

#[tokio::test(start_paused = true)]
async fn tenant_at_limit_holds_no_origin_permits() {
    let builder = add_test_hosts(Network::new())
        .client()
        .max_in_flight_per_tenant(2);
    let client = builder.max_in_flight_per_origin(2).build().unwrap();
    let _full = spawn_requests(&client.tenant("noisy"), HANGING_URL, 2).await;
    let _waiting = spawn_requests(&client.tenant("noisy"), HEALTHY_URL, 50).await;
    assert_served_without_delay(&client.tenant("good"), 10).await;
}

#[tokio::test(start_paused = true)]
async fn one_tenant_cannot_fill_origin() {
    let builder = add_test_hosts(Network::new())
        .client()
        .max_in_flight_per_origin(8);
    let client = builder.build().unwrap();
    let _first = spawn_requests(&client.tenant("first"), HANGING_URL, 50).await;
    let _second = spawn_requests(&client.tenant("second"), HANGING_URL, 50).await;
    assert_eq!(
        ["first", "second"].map(|name| client.stats_for(name).in_flight),
        [6, 2]
    );
}

#[tokio::test(start_paused = true)]
async fn released_permit_rotates_among_tenants_and_origins() {
    let client = add_test_hosts(Network::new()).client().max_in_flight(1);
    let client = client
        .timeout(secs(1))
        .queue_timeout(secs(100))
        .build()
        .unwrap();
    let _backlog = spawn_requests(&client.tenant("noisy"), HANGING_URL, 50).await;
    let measure_queue_time = async |tenant| {
        let response = client.tenant(tenant).get(HEALTHY_URL).send().await;
        response.unwrap().receipt().queued()
    };
    let (other, same) = tokio::join!(measure_queue_time("good"), measure_queue_time("noisy"));
    assert!(other < secs(2) && same < secs(2), "{other:?} {same:?}");
}

/// `a.example` sends just under a megabyte of a compressed body, and stalls.
fn create_stalled_gzip_network() -> Network {
    let head = b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n";
    add_test_hosts(create_fixed_response_network(
        [&head[..], &encode_gzip(&vec![b'a'; MIB - 1])].concat(),
    ))
}

#[tokio::test(start_paused = true)]
async fn response_over_memory_share_waits_and_delays_only_its_own_tenant() {
    let client = create_stalled_gzip_network().client().body_budget(8 * MIB);
    let client = client.build().unwrap();
    let noisy = client.tenant("noisy");
    let mut noisy_requests = spawn_requests(&noisy, URL, 20).await;
    let reserved_bytes = client.stats_for("noisy").body_bytes;
    assert!(
        (2 * MIB..=4 * MIB).contains(&reserved_bytes),
        "{reserved_bytes}"
    );
    assert_served_without_delay(&noisy, 64 * KIB).await;
    assert_served_without_delay(&client.tenant("good"), 4 * MIB).await;

    let request_large = || noisy.get(format!("{HEALTHY_URL}{}", 4 * MIB));
    let result = request_large().timeout(secs(1)).send().await;
    assert!(assert_error_kind(result, ErrorKind::Overloaded).is_transient());
    // The wait counts as queue time, and ends when the stalled responses are dropped.
    let waiting = request_large().timeout(secs(1)).queue_timeout(secs(9));
    let waiting = tokio::spawn(waiting.send());
    sleep(secs(5)).await;
    noisy_requests.shutdown().await;
    assert_eq!(waiting.await.unwrap().unwrap().bytes().len(), 4 * MIB);
    assert_eq!(client.stats().body_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn responses_far_over_memory_budget_all_finish() {
    for tenant_count in [1, 3, 40] {
        let client = add_test_hosts(Network::new()).client().body_budget(MIB);
        let (client, url) = (client.build().unwrap(), format!("{HEALTHY_URL}{}", MIB / 2));
        let requests = (0..40).map(|n| {
            client
                .tenant((n % tenant_count).to_string())
                .get(&url)
                .send()
        });
        for result in JoinSet::from_iter(requests).join_all().await {
            assert_eq!(result.unwrap().bytes().len(), MIB / 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn declared_length_reserves_no_memory() {
    let head = "HTTP/1.1 200 OK\r\ncontent-length: 8388608\r\n\r\nx";
    let client = create_fixed_response_network(head)
        .client()
        .build()
        .unwrap();
    let _requests = spawn_requests(&client.tenant("noisy"), URL, 10).await;
    assert_eq!(
        (client.stats().in_flight, client.stats().body_bytes),
        (10, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn requests_without_tenant_leave_sockets_and_count_each_socket_once() {
    let client = add_test_hosts(Network::new()).client().max_descriptors(128);
    let client = client.build().unwrap();
    let _backlog = spawn_requests(&client, HANGING_URL, 200).await;
    assert_eq!(client.stats().in_flight, select_by_version(81, 200));
    assert_served_without_delay(&client.tenant("good"), 10).await;
    assert_served_without_delay(&client, 10).await;
}

#[tokio::test(start_paused = true)]
async fn one_request_may_exceed_body_budget_but_many_tenants_may_not() {
    let client = create_stalled_gzip_network()
        .client()
        .body_budget(2 * MIB)
        .build()
        .unwrap();
    assert_served_without_delay(&client, 8 * MIB).await;

    let mut noisy_requests = Vec::new();
    for tenant in 0..10 {
        noisy_requests.push(spawn_requests(&client.tenant(tenant.to_string()), URL, 1).await);
    }
    assert!(client.stats().body_bytes <= 3 * MIB, "{:?}", client.stats());
    assert_served_without_delay(&client.tenant("good"), 64 * KIB).await;
}

/// Counts polls rather than time: each scheduler round may poll only a few CPU-heavy responses.
#[tokio::test]
async fn cpu_heavy_responses_of_one_tenant_are_serialized() {
    const RESPONSE_COUNT: usize = 40;
    let head = b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n";
    let network = create_fixed_response_network(
        [&head[..], &encode_gzip(&vec![b'a'; MIB]).repeat(400)].concat(),
    );
    let noisy = network.client().max_response_bytes(1024 * MIB);
    let noisy = noisy.timeout(secs(600)).build().unwrap().tenant("noisy");
    let polls = Arc::new(AtomicUsize::new(0));
    let mut noisy_requests = JoinSet::new();
    for _ in 0..RESPONSE_COUNT {
        let (mut response, polls) = (noisy.get(URL).stream().await.unwrap(), polls.clone());
        noisy_requests.spawn(async move {
            let mut reading = pin!(async { while response.chunk().await.unwrap().is_some() {} });
            poll_fn(|cx| {
                polls.fetch_add(1, Relaxed);
                reading.as_mut().poll(cx)
            })
            .await;
        });
    }

    let count_polls = async |rounds| {
        for _ in 0..rounds {
            yield_now().await;
        }
        polls.swap(0, Relaxed)
    };
    count_polls(20).await;
    let polled = count_polls(100).await;
    assert!((20..100 * RESPONSE_COUNT / 8).contains(&polled), "{polled}");
}

#[tokio::test(start_paused = true)]
async fn tenant_with_one_socket_retries_slow_address_after_refusal() {
    let (network, addresses) = (Network::new(), [parse_ip(PUBLIC_IP), parse_ip(PUBLIC_IP_2)]);
    network.dns("a.example", addresses);
    network.black_hole(addresses[0]);
    let client = network.client().max_descriptors(4).build().unwrap();
    let (result, ()) = tokio::join!(client.tenant("acme").get(URL).send(), async {
        sleep(ms(100)).await;
        network.serve(addresses[0], async |request| respond_ok(&request));
    });
    assert_eq!(
        (result.unwrap().status().as_u16(), network.dials().len()),
        (200, 3)
    );
}

#[tokio::test]
async fn blocking_work_is_serialized_per_tenant() {
    let client = Network::new().client().build().unwrap();
    let (start_order, (release, released)) = (Log::new(), std::sync::mpsc::channel::<()>());
    let (noisy, healthy) = (client.tenant("noisy"), client.tenant("good"));
    let [first, second, other] = [(); 3].map(|()| start_order.clone());
    tokio::join!(
        biased;
        noisy.run_blocking(move || {
            released.recv().unwrap();
            first.push("first");
        }),
        noisy.run_blocking(move || second.push("second")),
        async {
            for _ in 0..20 {
                healthy.run_blocking(|| ()).await;
            }
            other.push("other");
            release.send(()).unwrap();
        },
    );
    assert_eq!(start_order.to_vec(), ["other", "first", "second"]);
}

#[tokio::test]
async fn blocking_job_does_not_delay_its_tenants_responses() {
    let brotli = encode_response(&["content-encoding: br"], b"\x0b\x02\x80hello\x03");
    let client = add_test_hosts(create_fixed_response_network(brotli)).client();
    let tenant = client.build().unwrap().tenant("a");
    let (start_sender, has_started) = oneshot::channel();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let (job, same_tenant) = (
        move || (start_sender.send(()), released.recv()),
        tenant.clone(),
    );
    tokio::spawn(async move { same_tenant.run_blocking(job).await });
    has_started.await.unwrap();

    let long = tenant.get(format!("{HEALTHY_URL}{}", 8 * MIB)).send();
    assert_eq!(long.await.unwrap().bytes().len(), 8 * MIB);
    assert_eq!(tenant.get(URL).send().await.unwrap().text(), "hello");
    drop(release);
}
