//! Servers that close idle connections, and connections that become unresponsive.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use egress_guard::testing::Network;
use egress_guard::{Client, Delivery, Retry};
use futures_util::future::join_all;
use tokio::sync::Barrier;
use tokio::time::{advance, sleep, timeout};

use crate::support::*;

/// `a.example` stops reading a connection that is idle for `idle`. After `close_delay` it sends
/// `final_bytes` and closes.
fn create_idle_timeout_network(
    idle: Duration,
    close_delay: Duration,
    final_bytes: &'static [u8],
) -> Network {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| async move {
        read_request(&mut stream).await?;
        write_and_flush(&mut stream, OK_RESPONSE).await?;
        while !idle.is_zero()
            && let Ok(request) = timeout(idle, read_request(&mut stream)).await
        {
            request?;
            write_and_flush(&mut stream, OK_RESPONSE).await?;
        }
        sleep(close_delay).await;
        write_and_flush(&mut stream, final_bytes).await
    });
    network
}

/// Sends a POST after each of `delays`. Returns the counts of lost requests and of reused
/// connections.
async fn send_after_delays(
    client: &Client,
    url: &str,
    delays: impl IntoIterator<Item = Duration>,
) -> (usize, usize) {
    let (mut lost_count, mut reused) = (0, 0);
    for pause in delays {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        match client.post(url).body("x").send().await {
            Ok(response) if response.status() == 200 => {
                reused += usize::from(response.receipt().hops[0].reused)
            }
            Ok(_) => lost_count += 1,
            Err(error) => {
                assert_eq!(
                    (error.delivery(), error.receipt().hops.len()),
                    (Delivery::MaybeSent, 1)
                );
                lost_count += 1;
            }
        }
    }
    (lost_count, reused)
}

#[tokio::test(start_paused = true)]
async fn reuse_avoids_common_idle_timeouts() {
    for seconds in [1, 2, 3, 5, 10, 15, 20, 30, 60, 65, 75] {
        let (idle, network) = (
            secs(seconds),
            create_idle_timeout_network(secs(seconds), ms(40), b""),
        );
        let client = network.client().build().unwrap();
        let delays = [
            ms(0),
            idle - ms(300),
            idle + ms(20),
            idle + ms(20),
            idle / 2 + ms(200),
        ];
        assert_eq!(
            send_after_delays(&client, URL, delays).await,
            (0, 2),
            "{seconds}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn observed_close_sets_estimate_for_origin_and_same_address() {
    let network = create_idle_timeout_network(secs(7), ms(40), b"");
    network.dns("b.example", [parse_ip(PUBLIC_IP)]);
    let client = network.client().build().unwrap();
    let delays = [ms(0), secs(8), ms(7020), secs(3)];
    // 3 s is a common idle timeout, but this server's is now known to be longer.
    assert_eq!(send_after_delays(&client, URL, delays).await, (0, 1));
    let same_address_url = "https://b.example/";
    assert_eq!(
        send_after_delays(&client, same_address_url, [ms(0), ms(7020), secs(4)]).await,
        (0, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn unknown_idle_timeout_loses_at_most_one_request() {
    const TIMEOUT_RESPONSE: &[u8] = b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n";
    for final_bytes in [b"", TIMEOUT_RESPONSE] {
        for (idle, pause) in [(ms(0), ms(0)), (ms(0), ms(20)), (secs(7), ms(7020))] {
            let client = create_idle_timeout_network(idle, ms(40), final_bytes)
                .client()
                .build()
                .unwrap();
            assert_eq!(
                send_after_delays(&client, URL, [pause; 30]).await.0,
                1,
                "{idle:?} {pause:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn server_closed_connection_is_evicted_without_traffic() {
    let client = create_idle_timeout_network(secs(7), ms(0), b"")
        .client()
        .build()
        .unwrap();
    send_after_delays(&client, URL, [ms(0)]).await;
    sleep(secs(6)).await;
    assert_eq!(client.stats().idle_connections, 1);
    sleep(ms(1500)).await;
    assert_eq!(client.stats().idle_connections, 0);
}

#[tokio::test(start_paused = true)]
async fn timeout_on_reused_connection_closes_other_idle_connections() {
    for retry in [Retry::none(), Retry::even_if_sent(2)] {
        let (network, generation) = (create_network(), Arc::new(AtomicUsize::new(0)));
        let current_generation = generation.clone();
        network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
            let (initial_generation, current_generation) =
                (current_generation.load(Relaxed), current_generation.clone());
            async move {
                while read_request(&mut stream).await.is_some()
                    && current_generation.load(Relaxed) == initial_generation
                {
                    write_and_flush(&mut stream, OK_RESPONSE).await;
                }
                pending::<()>().await;
            }
        });
        let client = network.client().retry(retry).build().unwrap();
        join_all((0..8).map(|_| client.get(URL).send())).await;
        generation.fetch_add(1, Relaxed);

        client.get(URL).send().await.ok();
        client.get(URL).retry(Retry::none()).send().await.unwrap();
        assert_eq!(network.dials().len(), 9);
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_failed_reuse_opens_new_connection() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), async |mut stream| {
        while let Some(request) = read_request(&mut stream).await {
            if !request.contains("/hang") {
                write_and_flush(&mut stream, OK_RESPONSE).await;
            }
        }
    });
    let client = network.client().timeout(secs(6)).build().unwrap();
    client.get(URL).send().await.unwrap();
    let hanging = client
        .get("https://a.example/hang")
        .retry(Retry::even_if_sent(2));
    // The other request's connection is newer than the failed one, so it is not evicted.
    let other = async {
        sleep(secs(2)).await;
        client.get(URL).send().await.unwrap();
    };
    let (result, ()) = tokio::join!(hanging.send(), other);
    let reused = Vec::from_iter(
        result
            .unwrap_err()
            .receipt()
            .hops
            .iter()
            .map(|hop| hop.reused),
    );
    assert_eq!(
        (reused, client.stats().idle_connections),
        (vec![true, false], 1)
    );
}

#[tokio::test(start_paused = true)]
async fn failure_kind_on_reused_connection_decides_eviction_and_reuse() {
    for (final_bytes, closes, expected_idle_count, is_reuse_still_tried) in [
        (&b""[..], true, 0, false),
        (b"HTTP/1.1 2", true, 0, true),
        (b"", false, 0, true),
        (b"not HTTP\r\n", false, 2, true),
    ] {
        let network = create_network();
        network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| async move {
            while read_request(&mut stream).await?.starts_with("POST") {
                sleep(ms(1)).await;
                write_and_flush(&mut stream, OK_RESPONSE).await?;
            }
            write_and_flush(&mut stream, final_bytes).await?;
            if !closes {
                read_until_closed(&mut stream).await;
            }
            Some(())
        });
        let client = network.client().timeout(secs(1)).build().unwrap();
        join_all((0..3).map(|_| client.post(URL).send())).await;
        let error = client.get(URL).send().await.unwrap_err();
        assert_eq!(
            client.stats().idle_connections,
            expected_idle_count,
            "{error}"
        );
        let (_, reused) = send_after_delays(&client, URL, [ms(0); 2]).await;
        assert_eq!(reused > 0, is_reuse_still_tried, "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn common_timeout_is_ignored_after_longer_idle_reuse() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .build()
        .unwrap();
    assert_eq!(
        send_after_delays(&client, URL, [ms(0), secs(4), secs(3)]).await,
        (0, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn common_timeout_is_ignored_after_connection_outlives_it() {
    let client = create_idle_timeout_network(secs(7), ms(40), b"")
        .client()
        .build()
        .unwrap();
    assert_eq!(
        send_after_delays(&client, URL, [ms(0), secs(8), secs(3)]).await,
        (0, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn periodic_sender_at_common_timeout_reuses_connections() {
    for (period, timeout) in [(5, 7), (10, 15), (30, 60), (60, 400)] {
        let client = create_idle_timeout_network(secs(timeout), ms(40), b"")
            .client()
            .build()
            .unwrap();
        assert_eq!(
            send_after_delays(&client, URL, [secs(period); 3]).await.0,
            0
        );
        let later = send_after_delays(&client, URL, [secs(period); 5]).await;
        assert_eq!(later, (0, 5), "{period} {timeout}");
    }
}

#[tokio::test(start_paused = true)]
async fn late_observed_close_does_not_extend_estimate() {
    let client = create_idle_timeout_network(secs(5), ms(0), b"")
        .client()
        .build()
        .unwrap();
    send_after_delays(&client, URL, [ms(0)]).await;
    sleep(secs(1)).await;
    advance(secs(40)).await;
    assert_eq!(
        send_after_delays(&client, URL, [secs(1), ms(4950)]).await,
        (0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn new_idle_connection_is_monitored_immediately() {
    let network = create_idle_timeout_network(secs(1), ms(0), b"");
    network.host("b.example", |_| async { http::Response::new("") });
    let client = network.client().build().unwrap();
    send_after_delays(&client, "https://b.example/", [ms(0)]).await;
    send_after_delays(&client, URL, [secs(40)]).await;
    sleep(ms(1500)).await;
    assert_eq!(client.stats().idle_connections, 1);
}

#[tokio::test(start_paused = true)]
async fn close_right_after_response_updates_estimate_without_loss() {
    let client = create_idle_timeout_network(ms(0), ms(40), b"")
        .client()
        .build()
        .unwrap();
    assert_eq!(
        send_after_delays(&client, URL, [ms(0), ms(100), ms(0)]).await,
        (0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn close_during_runtime_stall_does_not_update_estimate() {
    let client = create_idle_timeout_network(ms(100), ms(0), b"")
        .client()
        .build()
        .unwrap();
    send_after_delays(&client, URL, [ms(0)]).await;
    sleep(ms(1)).await;
    advance(secs(4)).await;
    assert_eq!(
        send_after_delays(&client, URL, [ms(1), ms(0)]).await,
        (0, 1)
    );
}

#[tokio::test]
async fn idle_connection_survives_key_update_but_not_unsolicited_bytes() {
    let loopback = loopback::LoopbackFixture::new().await;
    for (unsolicited_bytes, idle) in [(&b""[..], 1), (b"stray", 0)] {
        let barrier = Arc::new(Barrier::new(2));
        let server_barrier = barrier.clone();
        let server = loopback.start_tls_server(move |mut stream| {
            let barrier = server_barrier.clone();
            async move {
                read_request(&mut stream).await?;
                write_and_flush(&mut stream, OK_RESPONSE).await?;
                barrier.wait().await;
                stream.get_mut().1.refresh_traffic_keys().unwrap();
                write_and_flush(&mut stream, unsolicited_bytes).await;
                barrier.wait().await;
                read_until_closed(&mut stream).await;
                Some(())
            }
        });
        let client = loopback.client_builder().build().unwrap();
        client.get(server.await.url()).send().await.unwrap();
        barrier.wait().await;
        barrier.wait().await;
        tokio::time::pause();
        sleep(secs(2)).await;
        tokio::time::resume();
        assert_eq!(client.stats().idle_connections, idle);
    }
}

/// `a.example` closes the connection instead of responding to `/close`, and sends a 408 to `/408`.
fn create_faulty_path_network() -> Network {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), async |mut stream| {
        loop {
            let response = match read_request(&mut stream).await?.split(' ').nth(1)? {
                "/close" => return Some(()),
                "/408" => b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n",
                _ => OK_RESPONSE,
            };
            write_and_flush(&mut stream, response).await?;
        }
    });
    network
}

#[tokio::test(start_paused = true)]
async fn reuse_resumes_once_a_connection_outlives_the_limit_from_a_loss() {
    for path in ["close", "408"] {
        let network = create_faulty_path_network();
        let client = network.client().build().unwrap();
        client.post(URL).send().await.unwrap();
        client.post(format!("{URL}{path}")).send().await.ok();
        let (lost, reused) = send_after_delays(&client, URL, [ms(10); 500]).await;
        assert!(
            lost == 0 && reused > 460,
            "{path}: {lost} lost, {reused} reused"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn occasional_losses_cost_about_one_connection_each() {
    let network = create_faulty_path_network();
    let client = network.client().build().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        send_after_delays(&client, URL, vec![ms(10); random.usize(1..80)]).await;
        client.post(format!("{URL}close")).send().await.unwrap_err();
    }
    assert!(network.dials().len() <= 60, "{}", network.dials().len());
}
