//! Which requests share a connection, and how long it lasts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use egress_guard::{ErrorKind, LivePolicy, Policy, TlsConfig};
use futures_util::FutureExt;
use http::Version;
use tokio::time::Instant;

use super::peer::*;
use super::*;

#[tokio::test(start_paused = true)]
async fn http2_requires_opt_in_tls_and_server_support() {
    let version = async |client: Client, url| client.get(url).send().await.unwrap().version();
    let dual_version_network = create_slow_network();
    assert_eq!(
        version(create_http2_client(&dual_version_network), URL).await,
        Version::HTTP_2
    );
    assert_eq!(
        version(dual_version_network.client().build().unwrap(), URL).await,
        Version::HTTP_11
    );
    assert_eq!(
        version(
            create_http2_client(&create_fixed_response_network(OK_RESPONSE)),
            URL
        )
        .await,
        Version::HTTP_11
    );
    let plain = dual_version_network
        .client()
        .offer_http2()
        .policy(Policy::default().allow_http());
    assert_eq!(
        version(plain.build().unwrap(), "http://a.example").await,
        Version::HTTP_11
    );
}

#[tokio::test(start_paused = true)]
async fn each_stream_uses_freshly_checked_address() {
    let (network, live) = (create_slow_network(), LivePolicy::default());
    let client = network
        .client()
        .offer_http2()
        .live_policy(&live)
        .build()
        .unwrap();
    let busy = spawn_request(client.get(URL));
    wait_until_tasks_idle().await;

    network.dns("a.example", [parse_ip(PRIVATE_IP)]);
    assert_error_kind(client.get(URL).send().await, ErrorKind::Blocked);
    network.dns("a.example", [parse_ip(PUBLIC_IP)]);
    live.replace(Policy::default().deny("45.9.0.1/32".parse().unwrap()));
    assert_error_kind(client.get(URL).send().await, ErrorKind::Blocked);
    assert_eq!(network.requests().len(), 1);

    network.dns("a.example", [parse_ip(PUBLIC_IP_2)]);
    let moved = client.get(URL).send().await.unwrap();
    assert_eq!(
        moved.receipt().hops[0].peer.unwrap().ip(),
        parse_ip(PUBLIC_IP_2)
    );
    assert_eq!(network.dials().len(), 2);
    busy.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn connections_are_separate_per_name_port_tenant_and_tls_config() {
    let network = create_slow_network();
    network.dns("b.example", [parse_ip(PUBLIC_IP)]);
    let client = create_http2_client(&network);
    let tls = TlsConfig::builder().add_roots_pem(network.root_pem());
    let other_tls = client.with_tls(tls.build().unwrap());
    let callers = [
        (client.clone(), URL),
        (client.clone(), "https://b.example/"),
        (client.clone(), "https://a.example:8443/"),
        (client.tenant("one"), URL),
        (client.tenant("two"), URL),
        (other_tls, URL),
    ];
    let mut requests = Vec::new();
    for (client, url) in &callers {
        requests.push(spawn_request(client.get(*url)));
        wait_until_tasks_idle().await;
    }
    join_all(requests).await;
    assert_eq!(network.dials().len(), callers.len());
    // Now all of those connections are idle.
    let callers_again = callers.iter().map(|(client, url)| client.get(*url).send());
    let (new_tenant_result, _) = tokio::join!(
        client.tenant("three").get(URL).send(),
        join_all(callers_again)
    );
    assert!(!new_tenant_result.unwrap().receipt().hops[0].reused);
    assert_eq!(network.dials().len(), callers.len() + 1);
}

#[test]
fn connections_are_separate_per_runtime() {
    let network = create_slow_network();
    let client = create_http2_client(&network);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let stopped = builder.enable_time().start_paused(true).build().unwrap();
    stopped.block_on(async {
        spawn_request(client.get(URL));
        wait_until_tasks_idle().await;
    });
    block_on_paused(send_concurrently(&client, 2));
    assert_eq!(network.dials().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn burst_waits_for_one_handshake() {
    let (network, start_time) = (create_slow_network(), Instant::now());
    send_concurrently(&create_http2_client(&network), 100).await;
    assert_eq!((network.dials().len(), start_time.elapsed()), (1, secs(1)));
}

/// Spawns a request whose connection attempt hangs. Later attempts succeed.
async fn spawn_stalled_leader(
    network: &Network,
    client: &Client,
) -> JoinHandle<Result<Response, Error>> {
    network.black_hole(parse_ip(PUBLIC_IP));
    let leader = spawn_request(client.get(URL));
    wait_until_tasks_idle().await;
    network.serve(parse_ip(PUBLIC_IP), async |_| build_response(200, "ok"));
    leader
}

#[tokio::test(start_paused = true)]
async fn burst_elects_new_leader_when_leader_is_dropped() {
    let network = create_network();
    let client = create_http2_client(&network);
    let leader = spawn_stalled_leader(&network, &client).await;
    let start_time = Instant::now();
    tokio::join!(send_concurrently(&client, 20), async {
        sleep(ms(100)).await;
        leader.abort();
    });
    assert_eq!((network.dials().len(), start_time.elapsed()), (2, ms(100)));
}

#[tokio::test(start_paused = true)]
async fn unpolled_leader_delays_waiters_by_two_seconds() {
    let network = create_slow_network();
    let client = create_http2_client(&network);
    let mut leader = Box::pin(client.get(URL).send());
    for _ in 0..10 {
        if network.dials().is_empty() {
            assert!(leader.as_mut().now_or_never().is_none());
            tokio::task::yield_now().await;
        }
    }
    let start_time = Instant::now();
    send_concurrently(&client, 20).await;
    assert_eq!((network.dials().len(), start_time.elapsed()), (2, secs(3)));
}

#[tokio::test(start_paused = true)]
async fn burst_shares_last_awaited_handshake() {
    let network = create_network();
    network.black_hole(parse_ip(PUBLIC_IP));
    let client = create_http2_client(&network);
    let requests: Vec<_> = (0..20).map(|_| spawn_request(client.get(URL))).collect();
    sleep(secs(3)).await;
    network.serve(parse_ip(PUBLIC_IP), async |_| build_response(200, "ok"));
    let results = join_all(requests).await.into_iter();
    assert_eq!(results.filter(|it| matches!(it, Ok(Ok(_)))).count(), 18);
    assert_eq!(network.dials().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn failed_handshakes_give_each_request_its_own_error() {
    let (network, start_time) = (create_network(), Instant::now());
    let client = create_http2_client(&network);
    for result in join_all((0..20).map(|_| client.get(URL).send())).await {
        assert_error_kind(result, ErrorKind::Connect);
    }
    assert_eq!(start_time.elapsed(), secs(0));

    network.black_hole(parse_ip(PUBLIC_IP));
    let _requests: Vec<_> = (0..20).map(|_| spawn_request(client.get(URL))).collect();
    sleep(ms(6100)).await;
    assert_eq!(network.dials().len(), 40);
}

#[tokio::test(start_paused = true)]
async fn requests_to_http1_origin_do_not_wait_for_leader() {
    let network = create_slow_body_network(b"", OK_RESPONSE, secs(1), 1);
    let client = network
        .client()
        .offer_http2()
        .pool_max_idle_per_origin(0)
        .build()
        .unwrap();
    let start_time = Instant::now();
    send_concurrently(&client, 10).await;
    assert_eq!((network.dials().len(), start_time.elapsed()), (10, secs(1)));

    let _leader = spawn_stalled_leader(&network, &client).await;
    let start_time = Instant::now();
    send_concurrently(&client, 10).await;
    assert_eq!(start_time.elapsed(), secs(0));
}

#[tokio::test(start_paused = true)]
async fn connection_without_server_settings_closes_with_first_request() {
    for times_out in [true, false] {
        let (mut server, client) = Server::new();
        let first = spawn_request(client.get(URL).timeout(secs(1)));
        let _unresponsive_stream = server.accept_stream().await;
        wait_until_tasks_idle().await;
        match times_out {
            true => drop(assert_error_kind(first.await.unwrap(), ErrorKind::Timeout)),
            false => first.abort(),
        }
        wait_until_tasks_idle().await;
        assert_eq!(client.stats().idle_connections, 0);

        // A later request neither uses that connection nor waits for its handshake.
        let start_time = Instant::now();
        server.open_idle_connection(&client, None).await;
        assert_eq!((server.count_dials(), start_time.elapsed()), (2, secs(0)));
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_client_ends_all_tasks_and_sockets() {
    let (mut server, client) = Server::new();
    let mut idle = server
        .open_idle_connection(&client.tenant("idle"), None)
        .await;
    // This server neither sends its SETTINGS nor reads.
    let request = spawn_request(client.post(URL).body(vec![0; 1 << 20]));
    let mut unread_stream = server.accept_stream().await;
    wait_until_tasks_idle().await;
    request.abort();
    drop(client);
    assert!(idle.wait_for_close(1).await);
    sleep(secs(1)).await;
    assert_eq!(count_alive_tasks(), 0);
    read_until_closed(&mut unread_stream).await;
}

#[tokio::test(start_paused = true)]
async fn idle_connection_is_counted_and_times_out() {
    let (mut server, _) = Server::new();
    let builder = server.network.client().offer_http2();
    let client = builder.pool_idle_timeout(secs(40)).build().unwrap();
    let mut peer = server.open_idle_connection(&client, None).await;
    assert_eq!(client.stats().idle_connections, 1);
    let request = spawn_request(client.get(URL));
    let stream = peer.read_request_stream_id().await;
    assert_eq!(client.stats().idle_connections, 0);
    peer.send(&encode_empty_response(stream)).await;
    request.await.unwrap().unwrap();

    assert!(!peer.wait_for_close(39).await);
    assert!(peer.wait_for_close(10).await);
    assert_eq!(
        (client.stats().idle_connections, count_alive_tasks()),
        (0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn idle_connection_leaves_pool_when_server_closes() {
    let (mut server, client) = Server::new();
    drop(server.open_idle_connection(&client, None).await);
    sleep(secs(2)).await;
    assert_eq!(client.stats().idle_connections, 0);
    let mut peer = server.open_idle_connection(&client, None).await;
    peer.send(&encode_goaway(1, NO_ERROR)).await;
    sleep(secs(2)).await;
    assert_eq!(
        (client.stats().idle_connections, count_alive_tasks()),
        (0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn continuously_active_connection_reaches_max_age() {
    let network = create_slow_network();
    let client = network
        .client()
        .offer_http2()
        .max_connection_age(secs(5))
        .build()
        .unwrap();
    for _ in 0..12 {
        spawn_request(client.get(URL));
        sleep(ms(600)).await;
    }
    sleep(secs(1)).await;
    assert_eq!(
        (network.dials().len(), client.stats().idle_connections),
        (2, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn pool_limits_count_http2_connections() {
    let (network, _) = create_stream_limited_network(Some(1));
    let builder = network.client().offer_http2().pool_max_idle_per_origin(2);
    let client = builder.pool_max_idle(5).build().unwrap();
    for (tenant, idle) in [("a", 2), ("b", 4), ("c", 5)] {
        send_concurrently(&client.tenant(tenant), 4).await;
        assert_eq!(client.stats().idle_connections, idle);
    }
    assert!(client.stats_for("a").idle_connections <= 2);
}

/// Returns a server that advertises the stream `limit` and responds after 1 s, and its request
/// counter.
fn create_stream_limited_network(limit: Option<u32>) -> (Network, Arc<AtomicUsize>) {
    let (network, count) = (create_network(), Arc::new(AtomicUsize::new(0)));
    let request_count = count.clone();
    network.serve_raw_http2(parse_ip(PUBLIC_IP), move |stream| {
        let request_count = request_count.clone();
        async move {
            let mut peer = Peer::handshake(stream, limit).await?;
            let mut open = vec![peer.find_frame(HEADERS).await?.stream];
            while let Ok(request) = tokio::time::timeout(secs(1), peer.find_frame(HEADERS)).await {
                open.push(request?.stream);
            }
            request_count.fetch_add(open.len(), Relaxed);
            for stream in open {
                peer.send(&encode_empty_response(stream)).await;
            }
            Some(peer.wait_for_close(100).await)
        }
    });
    (network, count)
}

#[tokio::test(start_paused = true)]
async fn requests_over_stream_limit_open_new_connections() {
    let cases = [
        (Some(1), 10, 10),
        (Some(4), 40, 10),
        (Some(1000), 300, 2),
        (None, 600, 3),
    ];
    for (limit, requests, connections) in cases {
        let ((network, request_count), start_time) =
            (create_stream_limited_network(limit), Instant::now());
        send_concurrently(&create_http2_client(&network), requests).await;
        let result = (
            network.dials().len(),
            request_count.load(Relaxed),
            start_time.elapsed(),
        );
        assert_eq!(result, (connections, requests, secs(1)), "{limit:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn zero_stream_limit_gives_each_request_its_own_connection() {
    let (mut server, client) = Server::new();
    let mut waiting = Vec::new();
    for _ in 0..3 {
        waiting.push((spawn_request(client.get(URL)), server.accept(Some(0)).await));
    }
    for (request, mut peer) in waiting {
        peer.send(&encode_settings(Some(1))).await;
        peer.respond_to_next_request().await;
        request.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn response_on_reused_connection_is_not_delayed() {
    let (network, start_time) = (create_slow_network(), Instant::now());
    let client = create_http2_client(&network);
    for _ in 0..3 {
        send_concurrently(&client, 1).await;
    }
    assert_eq!((network.dials().len(), start_time.elapsed()), (1, secs(3)));
}

#[tokio::test(start_paused = true)]
async fn lowered_stream_limit_is_obeyed() {
    for limit in [0, 1] {
        let (mut server, client) = Server::new();
        let mut first = server.open_idle_connection(&client, Some(10)).await;
        let busy = spawn_request(client.get(URL));
        let stream = first.read_request_stream_id().await;
        first.send(&encode_settings(Some(limit))).await;
        wait_until_tasks_idle().await;
        server.open_idle_connection(&client, None).await;
        first.send(&encode_empty_response(stream)).await;
        busy.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn connection_carries_one_request_until_settings_arrive() {
    let (mut server, client) = Server::new();
    let requests = [(); 2].map(|()| spawn_request(client.get(URL)));
    let slow = server.accept_stream().await;
    wait_until_tasks_idle().await;
    let mut first = Peer::handshake(slow, Some(1)).await.unwrap();
    let mut second = server.accept(Some(1)).await;
    tokio::join!(
        first.respond_to_next_request(),
        second.respond_to_next_request()
    );
    assert!(
        join_all(requests)
            .await
            .iter()
            .all(|it| matches!(it, Ok(Ok(_))))
    );
}

#[tokio::test(start_paused = true)]
async fn finished_request_frees_only_its_connection() {
    let (mut server, client) = Server::new();
    let busy = spawn_request(client.get(URL));
    let mut first = server.accept(Some(1)).await;
    let mut second = server.open_idle_connection(&client, Some(1)).await;
    first.respond_to_next_request().await;
    busy.await.unwrap().unwrap();

    // The connection that became idle last is taken first.
    let _busy = spawn_request(client.get(URL));
    first.read_request_stream_id().await;
    for _ in 0..2 {
        tokio::join!(
            send_concurrently(&client, 1),
            second.respond_to_next_request()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn burst_waits_for_one_handshake_beside_retired_connection() {
    let network = create_slow_network();
    let client = create_http2_client(&network);
    let _closing = spawn_request(client.get(URL).header("connection", "close"));
    wait_until_tasks_idle().await;
    send_concurrently(&client, 10).await;
    assert_eq!(network.dials().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn burst_waits_for_one_handshake_after_origin_enables_http2() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let builder = network.client().offer_http2().pool_max_idle_per_origin(0);
    let client = builder.build().unwrap();
    send_concurrently(&client, 1).await;
    network.serve(parse_ip(PUBLIC_IP), async |_| {
        sleep(secs(1)).await;
        build_response(200, "ok")
    });
    send_concurrently(&client, 1).await;
    send_concurrently(&client, 10).await;
    assert_eq!(network.dials().len(), 3);
}
