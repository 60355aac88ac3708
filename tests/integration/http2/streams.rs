//! Unread, dropped and truncated streams, and unresponsive connections.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use egress_guard::{Body, Bytes, Delivery, ErrorKind};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, timeout};

use super::peer::*;
use super::*;

/// The server's flow-control window before its first WINDOW_UPDATE.
const INITIAL_SERVER_WINDOW: usize = 65_535;

/// Returns a body that yields `count` chunks of `length` bytes, and then stays pending.
fn create_unfinished_body(count: usize, length: usize) -> Body {
    let create_chunk =
        move |_| Ok::<_, Infallible>(http_body::Frame::data(Bytes::from(vec![0; length])));
    let chunks = stream::iter(0..count)
        .map(create_chunk)
        .chain(stream::pending());
    Body::stream(http_body_util::StreamBody::new(chunks))
}

#[tokio::test(start_paused = true)]
async fn unread_streams_do_not_stall_other_streams() {
    let (mut server, client) = Server::new();
    let mut peer = server.open_idle_connection(&client, None).await;
    let mut unread = Vec::new();
    for _ in 0..255 {
        let request = tokio::spawn(client.get(URL).stream());
        let stream = peer.read_request_stream_id().await;
        peer.send(&encode_response_head(stream)).await;
        peer.fill_window(stream).await;
        unread.push(request.await.unwrap().unwrap());
    }
    let request = spawn_request(client.get(URL));
    let stream = peer.read_request_stream_id().await;
    peer.send(&encode_response_head(stream)).await;
    for _ in 0..8 {
        peer.fill_window(stream).await;
    }
    peer.send(&encode_end_stream(stream)).await;
    assert_eq!(
        request.await.unwrap().unwrap().bytes().len(),
        8 * STREAM_WINDOW
    );
}

#[tokio::test(start_paused = true)]
async fn dropped_response_resets_stream_and_releases_window() {
    let (mut server, client) = Server::new();
    let mut peer = server.open_idle_connection(&client, Some(1)).await;
    // More than the whole connection's window.
    for _ in 0..270 {
        let request = tokio::spawn(client.get(URL).stream());
        let stream = peer.read_request_stream_id().await;
        peer.send(&encode_response_head(stream)).await;
        peer.fill_window(stream).await;
        drop(request.await.unwrap().unwrap());
        let reset = peer.expect_frame(RST_STREAM).await;
        assert_eq!((reset.stream, reset.parse_u32_payload()), (stream, CANCEL));
    }
    assert_eq!(server.count_dials(), 1);
}

#[tokio::test(start_paused = true)]
async fn request_dropped_before_response_resets_stream() {
    let bodies = [
        Body::from(""),
        Body::from(vec![0; 1 << 20]),
        create_unfinished_body(1, 10),
        create_unfinished_body(100, 10_000),
    ];
    for body in bodies {
        let (mut server, client) = Server::new();
        let mut peer = server.open_idle_connection(&client, Some(1)).await;
        let request = spawn_request(client.post(URL).body(body));
        let stream = peer.read_request_stream_id().await;
        assert!(!peer.wait_for_close(1).await);
        request.abort();
        let reset = peer.expect_frame(RST_STREAM).await;
        assert_eq!((reset.stream, reset.parse_u32_payload()), (stream, CANCEL));
        let next = spawn_request(client.get(URL));
        peer.respond_to_next_request().await;
        next.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn upload_dropped_after_response_head_resets_stream_and_keeps_connection() {
    let responses = [encode_response_head(3), encode_empty_response(3)];
    for (response, has_seen_response) in responses.iter().flat_map(|r| [(r, true), (r, false)]) {
        for body in [
            Body::from(vec![0; INITIAL_SERVER_WINDOW + 1]),
            Body::from(vec![0; 1 << 20]),
            create_unfinished_body(1, 10),
            create_unfinished_body(100, 10_000),
        ] {
            let (mut server, client) = Server::new();
            let mut peer = server.open_idle_connection(&client, Some(1)).await;
            let mut request = Box::pin(client.post(URL).body(body).send());
            let (_, stream) =
                tokio::join!(timeout(ms(5), &mut request), peer.read_request_stream_id());
            peer.send(response).await;
            wait_until_tasks_idle().await;
            if has_seen_response {
                assert!(request.as_mut().now_or_never().is_none());
            }
            drop(request);
            let reset = peer.expect_frame(RST_STREAM).await;
            assert_eq!((reset.stream, reset.parse_u32_payload()), (stream, CANCEL));
            tokio::join!(
                send_concurrently(&client, 1),
                peer.respond_to_next_request()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn upload_without_length_is_complete_only_if_it_ends_before_reset() {
    for is_reset in [false, true] {
        let end = stream::once(sleep(secs(1))).filter_map(async |()| None);
        let data = Ok::<_, Infallible>(http_body::Frame::data(Bytes::from("hi")));
        let body = http_body_util::StreamBody::new(stream::iter([data]).chain(end));
        let (mut server, client) = Server::new();
        let request = tokio::spawn(client.post(URL).body(Body::stream(body)).stream());
        let mut peer = server.accept(None).await;
        peer.read_request_stream_id().await;
        peer.send(&encode_response_head(1)).await;
        let mut response = request.await.unwrap().unwrap();
        peer.send(&encode_end_stream(1)).await;
        if is_reset {
            peer.send(&encode_reset(1, NO_ERROR)).await;
        }
        sleep(secs(2)).await;
        match response.chunk().await {
            Ok(chunk) => assert!(chunk.is_none() && !is_reset),
            Err(error) => assert!(error.upload_was_cut_short() && is_reset),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn truncated_body_is_error() {
    let (abc, length) = (
        encode_frame(DATA, 0, 3, b"abc"),
        encode_field("content-length", "5"),
    );
    let trailers = encode_frame(
        HEADERS,
        END_HEADERS | END_STREAM,
        3,
        &encode_field("a", "b"),
    );
    let frame_sequences = [
        [
            encode_response_head(3),
            abc.clone(),
            encode_reset(3, NO_ERROR),
        ],
        [
            encode_response_head(3),
            abc.clone(),
            encode_reset(3, REFUSED_STREAM),
        ],
        [
            encode_response_head(3),
            abc.clone(),
            encode_goaway(1, NO_ERROR),
        ],
        [
            encode_response_head(3),
            abc.clone(),
            encode_goaway(3, NO_ERROR),
        ],
        [encode_response_head(3), abc.clone(), vec![]],
        [
            encode_response_head_with(3, &length),
            abc.clone(),
            encode_end_stream(3),
        ],
        [encode_response_head_with(3, &length), abc.clone(), trailers],
        [
            encode_response_head_with(3, &length),
            abc.repeat(2),
            encode_end_stream(3),
        ],
    ];
    for frames in frame_sequences {
        let (mut server, client) = Server::new();
        let mut peer = server.open_idle_connection(&client, None).await;
        let request = spawn_request(client.get(URL));
        peer.read_request_stream_id().await;
        peer.send(&frames.concat()).await;
        wait_until_tasks_idle().await;
        drop(peer);
        let error = assert_error_kind(request.await.unwrap(), ErrorKind::Protocol);
        assert_eq!(
            (error.delivery(), server.count_dials()),
            (Delivery::Responded, 1),
            "{frames:?}"
        );
        assert!(!error.to_string().contains("did not process"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn early_success_with_stopped_upload_is_error_with_status() {
    for body in [
        Body::from(vec![0; INITIAL_SERVER_WINDOW + 1]),
        Body::from(vec![0; 1 << 20]),
        create_unfinished_body(1, 10),
        create_unfinished_body(100, 10_000),
    ] {
        let (mut server, client) = Server::new();
        let request = spawn_request(client.post(URL).body(body));
        let mut peer = server.accept(None).await;
        peer.respond_to_next_request().await;
        peer.send(&encode_reset(1, NO_ERROR)).await;
        let error = assert_error_kind(request.await.unwrap(), ErrorKind::Protocol);
        assert!(error.upload_was_cut_short());
        assert_eq!(error.status().unwrap(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn ping_timeout_detects_unresponsive_connection() {
    let (mut server, client) = Server::new();
    let _idle = server.open_idle_connection(&client, None).await;
    sleep(secs(24)).await;
    assert_eq!(client.stats().idle_connections, 1);
    sleep(secs(2)).await;
    assert_eq!(
        (client.stats().idle_connections, count_alive_tasks()),
        (0, 0)
    );

    let _busy = server.open_idle_connection(&client, None).await;
    let start_time = Instant::now();
    let error = assert_error_kind(client.get(URL).send().await, ErrorKind::Protocol);
    assert_eq!(
        (error.delivery(), start_time.elapsed().as_secs()),
        (Delivery::MaybeSent, 25)
    );
}

#[tokio::test(start_paused = true)]
async fn timeout_retires_connection_only_if_no_frame_arrived() {
    let (mut server, client) = Server::new();
    let mut peer = server.open_idle_connection(&client, None).await;
    let _busy = spawn_request(client.get(URL));
    peer.read_request_stream_id().await;
    let request = spawn_request(client.get(URL).timeout(secs(1)));
    peer.read_request_stream_id().await;
    peer.send(&encode_ping()).await;
    assert_error_kind(request.await.unwrap(), ErrorKind::Timeout);

    assert_error_kind(
        client.get(URL).timeout(secs(1)).send().await,
        ErrorKind::Timeout,
    );
    assert_eq!(server.count_dials(), 1);
    server.open_idle_connection(&client, None).await;
}

#[tokio::test(start_paused = true)]
async fn dropping_unblocked_upload_after_response_keeps_connection() {
    let (mut server, client) = Server::new();
    let mut peer = server.open_idle_connection(&client, None).await;
    let request = spawn_request(client.post(URL).body(create_unfinished_body(1, 10)));
    let stream = peer.read_request_stream_id().await;
    peer.send(&encode_response_head(stream)).await;
    wait_until_tasks_idle().await;
    request.abort();
    peer.expect_frame(RST_STREAM).await;
    tokio::join!(
        send_concurrently(&client, 1),
        peer.respond_to_next_request()
    );
}

#[tokio::test(start_paused = true)]
async fn upload_completed_after_early_error_status_is_not_truncated() {
    const STATUS_500: u8 = 0x8e;
    let (mut server, client) = Server::new();
    let request = spawn_request(client.post(URL).body(vec![0; INITIAL_SERVER_WINDOW + 1]));
    let mut peer = server.accept(None).await;
    peer.read_request_stream_id().await;
    peer.send(&encode_frame(HEADERS, END_HEADERS, 1, &[STATUS_500]))
        .await;
    wait_until_tasks_idle().await;
    peer.send(&[encode_window_update(0, 1), encode_window_update(1, 1)].concat())
        .await;
    while peer.expect_frame(DATA).await.flags != END_STREAM {}
    wait_until_tasks_idle().await;
    peer.send(&encode_end_stream(1)).await;
    let response = request.await.unwrap().unwrap();
    assert!(!response.receipt().hops[0].upload_was_cut_short);
}

/// The server does not read, and the lengths straddle what the socket can hold.
#[tokio::test(start_paused = true)]
async fn early_success_requires_last_byte_written_to_socket() {
    let mut success_count = 0;
    for length in (1..=20).map(|n| n * 8000) {
        let (mut server, client) = Server::new();
        let request = spawn_request(client.post(URL).body(vec![0; length]).timeout(secs(1)));
        let mut peer = server.accept(None).await;
        wait_until_tasks_idle().await;
        peer.send(
            &[
                encode_window_update(0, length),
                encode_window_update(1, length),
            ]
            .concat(),
        )
        .await;
        wait_until_tasks_idle().await;
        peer.send(&encode_empty_response(1)).await;
        if request.await.unwrap().is_ok() {
            // This discards whatever the client has not written.
            drop(client);
            wait_until_tasks_idle().await;
            let mut received_bytes = 0;
            while let Some(frame) = peer.read_frame().await {
                received_bytes += if frame.kind == DATA {
                    frame.payload.len()
                } else {
                    0
                };
            }
            assert_eq!(received_bytes, length);
            success_count += 1;
        }
    }
    assert!((1..20).contains(&success_count), "{success_count}");
}

#[tokio::test(start_paused = true)]
async fn upload_failure_after_last_response_chunk_is_error() {
    // The upload's poll results, in reverse order. When none is left, it stays pending.
    let script = Arc::new(Mutex::new(Vec::new()));
    let steps = script.clone();
    let upload = stream::poll_fn(move |_| steps.lock().unwrap().pop().unwrap_or(Poll::Pending));
    let upload = Body::stream(http_body_util::StreamBody::new(upload));
    let (mut server, client) = Server::new();
    let request = tokio::spawn(client.post(URL).body(upload).stream());
    let mut peer = server.accept(None).await;
    let stream = peer.read_request_stream_id().await;
    peer.send(&encode_response_head(stream)).await;
    let mut response = request.await.unwrap().unwrap();
    peer.send_data(stream, END_STREAM, b"ok").await;
    wait_until_tasks_idle().await;

    let failure = Err::<http_body::Frame<Bytes>, _>("the disk failed");
    *script.lock().unwrap() = vec![Poll::Ready(None), Poll::Ready(Some(failure)), Poll::Pending];
    assert_eq!(response.chunk().await.unwrap().unwrap(), "ok");
    assert!(
        assert_error_kind(response.chunk().await, ErrorKind::InvalidRequest).upload_was_cut_short()
    );
}
