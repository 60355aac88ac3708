//! Promise 5: a request is sent unmodified and at most once, and every error reports its delivery
//! state.

use std::future::pending;
use std::sync::Arc;

use egress_guard::{Delivery, ErrorKind, Method, Retry};
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::helpers::*;

#[tokio::test(start_paused = true)]
async fn wire_bytes_match_request() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), serve_echo);
    let client = network.client().user_agent("test").build().unwrap();
    let url = "https://a.example/a/../%2e/{b}^|?q='x'&r=a%2fb\\#top";
    let request = client.put(url).header("x-a", "1").header("X-A", "2");
    assert_eq!(
        request.body("body").send().await.unwrap().text(),
        "PUT /a/../%2e/{b}^|?q='x'&r=a%2fb\\ HTTP/1.1\r\nhost: a.example\r\nx-a: 1\r\nx-a: 2\r\n\
         user-agent: test\r\naccept: */*\r\naccept-encoding: identity\r\ncontent-length: 4\r\n\r\nbody"
    );
    let empty = client.post(URL).send().await.unwrap();
    assert!(empty.text().contains("content-length: 0\r\n"));
    let get = client.get(URL).send().await.unwrap();
    assert!(!get.text().contains("content-length"));
}

#[tokio::test(start_paused = true)]
async fn invalid_request_is_rejected_before_io() {
    let network = create_network();
    let client = network.client().build().unwrap();
    let post = || client.post(URL);
    let too_many_headers =
        (0..40_000).fold(post(), |request, n| request.header(format!("x-{n}"), "1"));
    for (request, expected_message) in [
        (
            post().header("x-a", "1\r\nx-b: 2"),
            "`x-a` contains a line break",
        ),
        (post().header("x a", "1"), "header name"),
        (post().header("Host", "b.example"), "`host` must match"),
        (post().header("content-length", "1"), "`content-length`"),
        (
            post().header("transfer-encoding", "chunked"),
            "`transfer-encoding`",
        ),
        (post().header("upgrade", "h2c"), "`upgrade`"),
        (
            post().header("connection", "content-length"),
            "`connection`",
        ),
        (too_many_headers, "headers"),
        (client.request(Method::CONNECT, URL), "CONNECT"),
        (
            client.get(URL).body(create_streaming_body(["x"])),
            "unknown length",
        ),
        (
            post()
                .body(create_streaming_body(["x"]))
                .retry(Retry::only_unsent(2)),
            "sent twice",
        ),
        (
            post()
                .body(create_streaming_body(["x"]))
                .before_send(|_| Ok(())),
            "signed",
        ),
    ] {
        let error = assert_error_kind(request.send().await, ErrorKind::InvalidRequest);
        assert!(error.to_string().contains(expected_message), "{error}");
        assert_eq!(error.delivery(), Delivery::NotSent);
        assert!(network.lookups().is_empty(), "{error}");
    }
}

#[tokio::test]
async fn possibly_delivered_post_is_not_resent() {
    let loopback = LoopbackFixture::new().await;
    let requests = Log::new();
    let log = requests.clone();
    let server = loopback.start_tls_server(move |mut stream| {
        let log = log.clone();
        async move {
            loop {
                log.push(read_request(&mut stream).await?);
                if log.len() > 1 {
                    return Some(());
                }
                write_and_flush(&mut stream, OK_RESPONSE).await?;
            }
        }
    });
    let server = server.await;
    let client = loopback
        .client_builder()
        .retry(Retry::only_unsent(3))
        .build()
        .unwrap();
    client.post(server.url()).body("1").send().await.unwrap();

    let result = client.post(server.url()).body("2").send().await;
    assert_eq!(
        assert_error_kind(result, ErrorKind::Protocol).delivery(),
        Delivery::MaybeSent
    );
    assert_eq!((requests.len(), server.accepted.len()), (2, 1));
}

/// The server acts on another thread while the client's runtime is blocked, so tokio's readiness
/// for the pooled socket is stale and only a real read can tell.
#[test]
fn pooled_connection_closed_or_written_by_server_is_not_used() {
    let timed_out = &b"HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\n\r\n"[..];
    let go_away_after_stream_1 = &[0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0][..];
    for unsolicited_bytes in [
        &b""[..],
        select_by_version(timed_out, go_away_after_stream_1),
    ] {
        let server_runtime = tokio::runtime::Runtime::new().unwrap();
        let (trigger, (done, done_receiver)) =
            (Arc::new(Notify::new()), std::sync::mpsc::channel());
        let loopback = server_runtime.block_on(LoopbackFixture::new());
        let signal = trigger.clone();
        let server = server_runtime.block_on(serve_connections(
            loopback.create_server_config(),
            move |mut stream| {
                let (signal, done) = (signal.clone(), done.clone());
                async move {
                    tokio::select! {
                        () = serve_ok_responses(&mut stream) => return None,
                        () = signal.notified() => {}
                    }
                    match unsolicited_bytes {
                        [] => stream.get_mut().0.shutdown().await.ok()?,
                        _ => write_and_flush(&mut stream, unsolicited_bytes).await?,
                    }
                    done.send(()).ok()?;
                    pending::<Option<()>>().await
                }
            },
        ));

        let client = loopback.client_builder().build().unwrap();
        let url = server.url();
        loopback.dns.set_addresses("a.test", &[ALLOWED_IP], 30);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.unwrap().block_on(async {
            client.post(&url).body("1").send().await.unwrap();
            assert_eq!(client.stats().idle_connections, 1);
            trigger.notify_one();
            done_receiver.recv().unwrap();
            let response = client.post(&url).body("2").send().await.unwrap();
            assert_eq!(response.text(), "ok");
            assert!(!response.receipt().hops[0].reused);
        });
    }
}

#[tokio::test(start_paused = true)]
async fn unwritten_request_is_resent_without_counting_as_try() {
    let network = create_network();
    let connections = Arc::new(std::sync::Mutex::new(Vec::new()));
    let server_connections = connections.clone();
    network.serve_connections(parse_ip(PUBLIC_IP), move |mut stream| {
        let server_connections = server_connections.clone();
        async move {
            timeout(ms(1), serve_ok_responses(&mut stream)).await.ok();
            server_connections.lock().unwrap().push(stream);
        }
    });
    let client = network.client().build().unwrap();
    client.post(URL).send().await.unwrap();
    sleep(ms(2)).await;

    // The hook runs after the pool's liveness read, and before the first write.
    let request = client.post(URL).body("2").before_send(move |_| {
        connections.lock().unwrap().clear();
        Ok(())
    });
    let response = request.send().await.unwrap();
    assert_eq!((response.receipt().tries(), network.dials().len()), (1, 2));
}
