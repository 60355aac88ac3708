//! Promise 3: one deadline, from the queue to the last byte.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use egress_guard::{Delivery, ErrorKind, Phase, Redirects, Retry};
use tokio::task::coop;
use tokio::time::{Instant, advance, sleep, timeout};

use super::helpers::*;

async fn assert_times_out(network: &Network, body: Vec<u8>, phase: Phase, delivery: Delivery) {
    let client = network.client().redirects(Redirects::follow(9));
    let request = client.build().unwrap().post(URL).body(body);
    let start_time = Instant::now();
    let error = assert_error_kind(request.send().await, ErrorKind::Timeout);
    assert_eq!(start_time.elapsed(), secs(30));
    assert_eq!(error.receipt().elapsed, secs(30));
    assert_eq!((error.phase(), error.delivery()), (phase, delivery));
}

#[tokio::test(start_paused = true)]
async fn unresponsive_nameserver_times_out() {
    let network = Network::new();
    network.dns_with("a.example", pending);
    assert_times_out(&network, vec![], Phase::Resolve, Delivery::NotSent).await;
}

#[tokio::test(start_paused = true)]
async fn unresponsive_host_times_out() {
    let network = create_network();
    network.black_hole(parse_ip(PUBLIC_IP));
    assert_times_out(&network, vec![], Phase::Connect, Delivery::NotSent).await;
}

#[tokio::test]
async fn stalled_tls_handshake_times_out() {
    let loopback = LoopbackFixture::new().await;
    let server = Server::start_tcp((ALLOWED_IP, 0), async |mut socket| {
        read_until_closed(&mut socket).await
    })
    .await;
    let client = loopback.client_builder().timeout(ms(500)).build().unwrap();
    let result = client
        .get(format!("https://{}", server.address))
        .send()
        .await;
    assert_eq!(
        assert_error_kind(result, ErrorKind::Timeout).phase(),
        Phase::Tls
    );
}

#[tokio::test(start_paused = true)]
async fn stalled_upload_times_out() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), async |_stream| pending::<()>().await);
    assert_times_out(
        &network,
        vec![0; 1 << 20],
        Phase::Request,
        Delivery::MaybeSent,
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn slow_response_head_times_out() {
    let network = create_slow_body_network(b"HTTP/1.1 200 OK\r\nx-slow: ", b"x", secs(2), 100);
    assert_times_out(&network, vec![], Phase::Request, Delivery::MaybeSent).await;
}

#[tokio::test(start_paused = true)]
async fn slow_response_body_times_out() {
    let network = create_slow_body_network(CHUNKED_HEAD, &encode_chunk(b"x"), secs(2), 100);
    assert_times_out(&network, vec![], Phase::Body, Delivery::Responded).await;
}

#[tokio::test(start_paused = true)]
async fn redirects_share_deadline() {
    let network = Network::new();
    network.host("a.example", async |_| {
        sleep(secs(7)).await;
        build_redirect(307, "/again")
    });
    assert_times_out(&network, vec![], Phase::Request, Delivery::MaybeSent).await;
}

#[tokio::test(start_paused = true)]
async fn stream_fails_at_deadline() {
    let network = create_slow_body_network(CHUNKED_HEAD, &encode_chunk(b"x"), secs(4), 100);
    let request = network.client().build().unwrap().get(URL).timeout(secs(10));
    let start_time = Instant::now();
    let mut stream = request.stream().await.unwrap();
    for _ in 0..2 {
        assert_eq!(stream.chunk().await.unwrap().unwrap(), "x");
    }
    assert_error_kind(stream.chunk().await, ErrorKind::Timeout);
    assert_eq!(start_time.elapsed(), secs(10));
}

#[tokio::test(start_paused = true)]
async fn expired_stream_fails_despite_buffered_bytes() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .build()
        .unwrap();
    let mut stream = client.get(URL).stream().await.unwrap();
    advance(secs(30)).await;
    assert_error_kind(stream.chunk().await, ErrorKind::Timeout);
    assert!(
        stream.chunk().await.is_err(),
        "a failure became a clean end"
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_after_deadline() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    client.get(URL).send().await.unwrap();

    // The lookup completes exactly at the deadline, and a pooled connection is available.
    let address = network.dials()[0].ip();
    network.dns_with("a.example", move || async move {
        tokio::time::sleep(ms(10)).await;
        Ok(egress_guard::Lookup::new([address], Duration::ZERO))
    });
    let result = client.post(URL).timeout(ms(10)).send().await;
    assert_eq!(
        assert_error_kind(result, ErrorKind::Timeout).delivery(),
        Delivery::NotSent
    );
    assert_eq!(requests.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn maximum_durations_do_not_overflow() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .timeout(Duration::MAX);
    let client = client
        .read_timeout(Duration::MAX)
        .dns_max_ttl(Duration::MAX);
    let client = client.pool_idle_timeout(Duration::MAX).build().unwrap();
    assert_eq!(client.get(URL).send().await.unwrap().text(), "ok");
}

#[tokio::test]
async fn always_ready_infinite_body_times_out() {
    let polled = Arc::new(AtomicUsize::new(0));
    let count = polled.clone();
    let create_empty_frame = move || {
        count.fetch_add(1, Relaxed);
        Ok::<_, std::io::Error>(http_body::Frame::data(egress_guard::Bytes::new()))
    };
    let frames =
        futures_util::stream::iter(std::iter::repeat_with(create_empty_frame).take(1 << 24));
    let body = egress_guard::Body::stream(http_body_util::StreamBody::new(frames));
    let network = Network::new();
    start_mock_server(&network, "a.example", respond_ok);
    let request = network.client().build().unwrap().post(URL).body(body);
    assert_error_kind(request.timeout(ms(100)).send().await, ErrorKind::Timeout);
    assert!(polled.load(Relaxed) < 1 << 24, "the body ran to its end");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_after_hook_exceeds_deadline() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().timeout(secs(1)).build().unwrap();
    let request = client.post(URL).before_send(|_| {
        // The first poll of `advance` moves the paused clock.
        futures_util::FutureExt::now_or_never(tokio::time::advance(secs(2)));
        Ok(())
    });
    let error = assert_error_kind(request.send().await, ErrorKind::Timeout);
    tokio::time::sleep(secs(1)).await;
    assert_eq!((error.delivery(), requests.len()), (Delivery::NotSent, 0));
}

/// Requests that are joined on one task share tokio's budget, so the last may never get any.
#[tokio::test(start_paused = true)]
async fn total_timeout_holds_during_backoff_with_exhausted_task_budget() {
    let retry = Retry::only_unsent(3).backoff(secs(1), secs(1));
    let client = create_network()
        .client()
        .retry(retry.total_timeout(secs(5)));
    let client = client.build().unwrap();
    let mut request = pin!(client.get(URL).send());
    assert!(timeout(ms(1), &mut request).await.is_err());

    sleep(secs(6)).await;
    let polled = poll_fn(|cx| {
        while let Poll::Ready(unit) = coop::poll_proceed(cx) {
            unit.made_progress();
        }
        Poll::Ready(request.as_mut().poll(cx))
    });
    assert!(matches!(polled.await, Poll::Ready(Err(_))));
}
