//! Promise 7: dropping a request frees its socket, its permit and its lookup.

use std::future::pending;
use std::sync::Arc;

use egress_guard::Lookup;
use tokio::io::AsyncReadExt;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::helpers::*;

/// Over HTTP/2 it is the stream that closes, and the connection is kept.
#[test]
fn dropped_request_closes_socket_when_server_stops_reading() {
    // The servers use a separate runtime, so that only the client's tasks are counted.
    let server_runtime = Runtime::new().unwrap();
    let loopback = server_runtime.block_on(LoopbackFixture::new());
    let (stream_sender, mut connections) = mpsc::unbounded_channel();
    let server = server_runtime.block_on(loopback.start_tls_server(move |mut stream| {
        let stream_sender = stream_sender.clone();
        async move {
            match read_head(&mut stream).await?.starts_with("GET") {
                true => write_and_flush(&mut stream, OK_RESPONSE).await,
                false => stream_sender.send(stream).ok(),
            }
        }
    }));
    let client = loopback.client_builder().max_in_flight(1).build().unwrap();

    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        // An HTTP/2 connection is pooled only after the server's SETTINGS frame has arrived.
        if select_by_version(false, true) {
            client.get(server.url()).send().await.unwrap();
        }
        let request = client.post(server.url()).body(vec![0; 8 << 20]);
        let mut stream = tokio::select! {
            result = request.send() => panic!("{result:?}"),
            stream = connections.recv() => stream.unwrap(),
        };
        // An idle HTTP/2 connection has its own task, and the pool has one to watch it.
        assert_eq!(runtime.metrics().num_alive_tasks(), select_by_version(0, 2));
        let stats = client.stats();
        assert_eq!(
            (stats.in_flight, stats.idle_connections),
            (0, select_by_version(0, 1))
        );
        let mut received_bytes = Vec::new();
        timeout(secs(10), stream.read_to_end(&mut received_bytes))
            .await
            .unwrap()
            .ok();
        assert!(
            received_bytes.len() < 8 << 20,
            "the upload continued after the request was dropped"
        );
    });
}

#[tokio::test(start_paused = true)]
async fn dropped_stream_closes_connection_and_releases_permit() {
    let network = create_network();
    let (close_sender, mut close_receiver) = mpsc::unbounded_channel();
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let close_sender = close_sender.clone();
        async move {
            read_request(&mut stream).await?;
            write_and_flush(&mut stream, CHUNKED_HEAD).await?;
            read_until_closed(&mut stream).await;
            close_sender.send(()).ok()
        }
    });
    let client = network.client().max_in_flight(1).build().unwrap();
    for _ in 0..3 {
        let stream = client.get(URL).stream().await.unwrap();
        assert_eq!(client.stats().in_flight, 1);
        drop(stream);
        timeout(ms(1), close_receiver.recv()).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn dropped_request_cancels_lookup() {
    let network = Network::new();
    let token = Arc::new(());
    let weak = Arc::downgrade(&token);
    network.dns_with("a.example", move || {
        let held = weak.upgrade();
        async move {
            let _held = held;
            pending().await
        }
    });
    let client = network.client().build().unwrap();
    let mut request = Box::pin(client.get(URL).send());
    timeout(secs(1), &mut request).await.unwrap_err();
    assert_eq!(Arc::strong_count(&token), 2);
    drop(request);
    assert_eq!(Arc::strong_count(&token), 1);
}

#[tokio::test(start_paused = true)]
async fn shared_lookup_survives_dropped_initiator() {
    let network = create_fixed_response_network(OK_RESPONSE);
    network.dns_with("a.example", async || {
        sleep(secs(2)).await;
        Ok(Lookup::new([parse_ip(PUBLIC_IP)], secs(0)))
    });
    let client = network.client().build().unwrap();
    let (dropped, second, third) = tokio::join!(
        timeout(secs(1), client.get(URL).send()),
        client.get(URL).send(),
        client.get(URL).send(),
    );
    assert!(dropped.is_err() && second.is_ok() && third.is_ok());
    assert_eq!(network.lookups().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn dropping_client_closes_pool_and_ends_idle_task() {
    let client = create_fixed_response_network(OK_RESPONSE)
        .client()
        .build()
        .unwrap();
    client.get(URL).send().await.unwrap();
    drop(client);
    sleep(ms(300)).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn expired_deadline_releases_permit_and_connection_without_poll() {
    for is_stream in [true, false] {
        let (network, closed) = (create_network(), Log::new());
        let log = closed.clone();
        network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
            let log = log.clone();
            async move {
                read_head(&mut stream).await?;
                write_and_flush(
                    &mut stream,
                    b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nx",
                )
                .await?;
                read_until_closed(&mut stream).await;
                log.push(());
                Some(())
            }
        });
        let client = network.client().timeout(secs(2)).build().unwrap();
        let mut request = Box::pin(async {
            if !is_stream {
                return client.get(URL).send().await.map(drop);
            }
            let mut stream = client.get(URL).stream().await?;
            sleep(secs(4)).await;
            stream.chunk().await.map(drop)
        });
        timeout(secs(1), &mut request).await.unwrap_err();
        assert_eq!((client.stats().in_flight, closed.len()), (1, 0));
        sleep(secs(2)).await;
        assert_eq!((client.stats().in_flight, closed.len()), (0, 1));
        let error = assert_error_kind(request.await, egress_guard::ErrorKind::Timeout);
        assert_eq!(error.delivery(), egress_guard::Delivery::Responded);
    }
}
