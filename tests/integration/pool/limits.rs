//! Idle timeouts and capacity limits of the pool.

use egress_guard::testing::Network;
use egress_guard::{Client, ClientBuilder};
use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::time::sleep;

use crate::support::*;

async fn send_and_check_reuse(client: &Client, url: &str) -> bool {
    client.get(url).send().await.unwrap().receipt().hops[0].reused
}

/// Reading takes real time, so some responses end exactly when their CPU time slice does.
#[tokio::test(start_paused = true)]
async fn stream_ends_at_last_declared_byte() {
    for length in (1..=60).map(|n| n * 20_000) {
        let network = create_fixed_response_network(encode_response(&[], &vec![b'x'; length]));
        let client = network.client().build().unwrap();
        let (mut stream, mut remaining_bytes) = (client.get(URL).stream().await.unwrap(), length);
        while remaining_bytes > 0 {
            remaining_bytes -= stream.chunk().await.unwrap().unwrap().len();
        }
        let stats = client.stats();
        assert_eq!(
            (stats.in_flight, stats.idle_connections),
            (0, 1),
            "{length}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn idle_timeout_follows_setting_and_keep_alive_header() {
    for (keep_alive_header, setting, idle_timeout) in [
        ("x: y", None, secs(90)),
        ("keep-alive: timeout=soon", None, secs(90)),
        ("keep-alive: max=9, Timeout=3", None, secs(2)),
        ("keep-alive: timeout=1", None, ms(500)),
        ("keep-alive: timeout=20", None, secs(19)),
        ("keep-alive: timeout=18446744073709551615", None, secs(90)),
        ("keep-alive: timeout=20", Some(secs(7)), secs(7)),
        ("x: y", Some(secs(300)), secs(300)),
    ] {
        let builder =
            create_fixed_response_network(encode_response(&[keep_alive_header], b"ok")).client();
        let client = setting
            .into_iter()
            .fold(builder, ClientBuilder::pool_idle_timeout);
        let client = client.build().unwrap();
        assert!(!send_and_check_reuse(&client, URL).await);
        sleep(idle_timeout - ms(1)).await;
        assert!(
            send_and_check_reuse(&client, URL).await,
            "{keep_alive_header}"
        );
        sleep(idle_timeout).await;
        assert!(
            !send_and_check_reuse(&client, URL).await,
            "{keep_alive_header}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn expired_connections_close_without_traffic() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .build()
        .unwrap();
    for _ in 0..2 {
        client.get(URL).send().await.unwrap();
        assert_eq!(client.stats().idle_connections, 1);
        sleep(ms(90_300)).await;
        assert_eq!(client.stats().idle_connections, 0);
        // The server's task has seen the close, and the pool's idle task has exited.
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn pool_is_bounded_per_origin_and_overall() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let builder = network
        .client()
        .pool_max_idle_per_origin(2)
        .pool_max_idle(3);
    let client = builder.build().unwrap();
    join_all((0..5).map(|_| send_and_check_reuse(&client, URL))).await;
    assert_eq!(client.stats().idle_connections, 2);

    for port in 0..4 {
        send_and_check_reuse(&client, &build_url_with_port(port)).await;
        assert_eq!(client.stats().idle_connections, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn bursts_reuse_connections_up_to_quarter_of_descriptors() {
    for (descriptors, dial_count) in [(800, 200), (400, 400)] {
        let network = Network::new();
        network.host("a.example", async |request| {
            sleep(ms(100)).await;
            respond_ok(&request)
        });
        let client = network
            .client()
            .max_descriptors(descriptors)
            .build()
            .unwrap();
        for _ in 0..3 {
            join_all((0..200).map(|_| send_and_check_reuse(&client, URL))).await;
        }
        assert_eq!(network.dials().len(), dial_count);
    }
}

fn build_url_with_port(port: usize) -> String {
    format!("https://a.example:{}/", 20_000 + port)
}

#[tokio::test(start_paused = true)]
async fn hit_rate_is_proportional_to_pool_capacity() {
    for (capacity, expected) in [(25, 20..=25), (50, 43..=50)] {
        let client = create_fixed_response_network(OK_RESPONSE)
            .client()
            .pool_max_idle(capacity)
            .build()
            .unwrap();
        for round in 0..4 {
            let mut hit_count = 0;
            for host in 0..100 {
                hit_count +=
                    usize::from(send_and_check_reuse(&client, &build_url_with_port(host)).await);
            }
            assert!(
                round == 0 || expected.contains(&hit_count),
                "{hit_count} with capacity {capacity}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn frequent_host_is_admitted_to_full_pool() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let client = network.client().pool_max_idle(10).build().unwrap();
    for host in (0..10).chain([10; 100]) {
        send_and_check_reuse(&client, &build_url_with_port(host)).await;
    }
    assert!(
        network.dials().len() <= 10 + 16,
        "{}",
        network.dials().len()
    );
}

#[tokio::test(start_paused = true)]
async fn tenant_cannot_evict_or_exclude_other_tenants_connections() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .pool_max_idle(10)
        .build()
        .unwrap();
    let (noisy, healthy) = (client.tenant("noisy"), client.tenant("good"));
    for round in 0..3 {
        for host in 0..50 {
            send_and_check_reuse(&noisy, &build_url_with_port(100 + round * 50 + host / 2)).await;
        }
        for host in 0..4 {
            assert_eq!(
                send_and_check_reuse(&healthy, &build_url_with_port(host)).await,
                round > 0
            );
        }
    }
    assert_eq!(client.stats_for("good").idle_connections, 4);
}

#[tokio::test(start_paused = true)]
async fn complete_response_leaves_connection_reusable() {
    let with_trailers = [CHUNKED_HEAD, &encode_chunk(b"ok"), b"0\r\nx-sum: 1\r\n\r\n"].concat();
    let compressed = encode_response(&["content-encoding: gzip"], &encode_gzip(b"ok"));
    let large = encode_response(&[], &vec![0; 1 << 20]);
    for raw_response in [
        b"HTTP/1.1 204 No Content\r\n\r\n".to_vec(),
        with_trailers,
        compressed,
        large,
    ] {
        let client = create_fixed_response_network(raw_response)
            .client()
            .build()
            .unwrap();
        assert!(
            !send_and_check_reuse(&client, URL).await && send_and_check_reuse(&client, URL).await
        );
    }

    let network = Network::new();
    start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    client.head(URL).send().await.unwrap();
    client
        .post(URL)
        .body(create_streaming_body(["a", "b"]))
        .send()
        .await
        .unwrap();
    client
        .post(URL)
        .body(vec![0; 1 << 20])
        .send()
        .await
        .unwrap();
    client
        .get(URL)
        .stream()
        .await
        .unwrap()
        .chunk()
        .await
        .unwrap();
    assert!(send_and_check_reuse(&client, URL).await);
    assert_eq!(network.dials().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn connection_close_header_closes_only_its_connection() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), async |mut stream| {
        while read_request(&mut stream).await.is_some() {
            sleep(secs(1)).await;
            write_and_flush(&mut stream, OK_RESPONSE).await;
        }
    });
    let (client, other) = (network.client().build().unwrap(), "https://a.example:8443/");
    let closing = tokio::spawn(client.get(URL).header("connection", "close").send());
    sleep(ms(500)).await;
    client.get(other).send().await.unwrap();
    closing.await.unwrap().unwrap();
    assert!(
        send_and_check_reuse(&client, other).await && !send_and_check_reuse(&client, URL).await
    );
}

#[tokio::test(start_paused = true)]
async fn close_notify_is_sent_only_on_healthy_connection() {
    let close = encode_response(&["connection: close"], b"ok");
    for (raw_response, is_clean) in [
        (OK_RESPONSE, true),
        (&close[..], true),
        (&OK_RESPONSE[..OK_RESPONSE.len() - 1], false),
    ] {
        let (network, raw_response) = (create_network(), raw_response.to_vec());
        let (result_sender, mut result_receiver) = tokio::sync::mpsc::unbounded_channel();
        network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
            let (raw_response, result_sender) = (raw_response.clone(), result_sender.clone());
            async move {
                read_request(&mut stream).await?;
                write_and_flush(&mut stream, &raw_response).await?;
                let end = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
                result_sender.send(end.is_ok()).ok()
            }
        });
        let client = network.client().build().unwrap();
        assert_eq!(client.get(URL).send().await.is_ok(), is_clean);
        assert_eq!(result_receiver.recv().await, Some(is_clean));
    }
}

#[tokio::test(start_paused = true)]
async fn ntlm_or_negotiate_authenticated_connection_is_not_reused() {
    for (credentials, status, is_reused) in [
        ("NTLM dG9rZW4=", 200, false),
        ("negotiate dG9rZW4=", 403, false),
        // The handshake needs two requests on one connection, and is incomplete after the first.
        ("NTLM dG9rZW4=", 401, true),
        ("Bearer ntlm", 200, true),
    ] {
        let network = Network::new();
        start_mock_server(&network, "a.example", move |_| build_response(status, ""));
        let client = network.client().build().unwrap();
        let login = client
            .tenant("a")
            .get(URL)
            .header("authorization", credentials);
        login.send().await.unwrap();
        let next = client.tenant("b").get(URL).send().await.unwrap();
        assert_eq!(next.receipt().hops[0].reused, is_reused, "{credentials}");
    }
}

#[tokio::test(start_paused = true)]
async fn zero_keep_alive_timeout_prevents_pooling() {
    let network = create_fixed_response_network(encode_response(&["keep-alive: timeout=0"], b"ok"));
    let client = network.client().build().unwrap();
    client.get(URL).send().await.unwrap();
    assert_eq!(client.stats().idle_connections, 0);
}

#[test]
fn idle_pool_rarely_wakes_runtime() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let park_count = runtime.block_on(async {
        let client = create_fixed_response_network(OK_RESPONSE)
            .client()
            .build()
            .unwrap();
        client.get(URL).send().await.unwrap();
        let before = runtime.metrics().worker_park_count(0);
        sleep(secs(80)).await;
        assert_eq!(client.stats().idle_connections, 1);
        runtime.metrics().worker_park_count(0) - before
    });
    assert!((1..40).contains(&park_count), "{park_count}");
}
