//! Frame floods close the connection, and legitimate traffic does not.

use std::convert::Infallible;

use egress_guard::{Body, Bytes, ErrorKind};
use tokio::time::timeout;

use super::peer::*;
use super::*;

/// 64 KiB for the connection and for one request, at 64 bytes a frame.
const FRAME_LIMIT: usize = 2048;

fn encode_control_frames() -> [Vec<u8>; 6] {
    let (priority, unknown) = (
        encode_frame(2, 0, 1, &[0; 5]),
        encode_frame(0xf0, 0, 0, &[]),
    );
    [
        encode_ping(),
        encode_frame(PING, ACK, 0, &[1; 8]),
        encode_settings(None),
        encode_window_update(0, 1),
        priority,
        unknown,
    ]
}

/// Returns how many times `frame_bytes` is sent before the client closes. The client's frames are read.
async fn send_until_closed(peer: &mut Peer, frame_bytes: &[u8]) -> usize {
    for count in (0..5 * FRAME_LIMIT).step_by(16) {
        peer.try_send(&frame_bytes.repeat(16)).await;
        if timeout(ms(1), async { while peer.read_frame().await.is_some() {} })
            .await
            .is_ok()
        {
            return count;
        }
    }
    panic!(
        "the connection is still open after a flood of {:?}",
        &frame_bytes[..9]
    );
}

#[tokio::test(start_paused = true)]
async fn control_frame_flood_closes_active_connection() {
    let interim = encode_frame(HEADERS, END_HEADERS, 1, &encode_field(":status", "103"));
    for frame_bytes in encode_control_frames().into_iter().chain([interim]) {
        let (mut server, client) = Server::new();
        let request = spawn_request(client.get(URL));
        let mut peer = server.accept(None).await;
        peer.read_request_stream_id().await;
        assert!(
            (FRAME_LIMIT - 32..=FRAME_LIMIT)
                .contains(&send_until_closed(&mut peer, &frame_bytes).await)
        );
        assert_error_kind(request.await.unwrap(), ErrorKind::TooLarge);
    }
}

#[tokio::test(start_paused = true)]
async fn continuation_or_empty_data_flood_closes_connection() {
    let unfinished = encode_frame(HEADERS, 0, 1, &[STATUS_200]);
    for (first, kind) in [(unfinished, CONTINUATION), (encode_response_head(1), DATA)] {
        let (mut server, client) = Server::new();
        let request = spawn_request(client.get(URL));
        let mut peer = server.accept(None).await;
        peer.read_request_stream_id().await;
        peer.send(&first).await;
        assert!(send_until_closed(&mut peer, &encode_frame(kind, 0, 1, &[])).await <= FRAME_LIMIT);
        assert_error_kind(request.await.unwrap(), ErrorKind::Protocol);
    }
}

#[tokio::test(start_paused = true)]
async fn flood_closes_idle_connection_regardless_of_past_traffic() {
    for frame_bytes in encode_control_frames() {
        let (mut server, client) = Server::new();
        let mut peer = server.open_idle_connection(&client, None).await;
        peer.send(&encode_window_update(0, 1 << 30)).await;
        let uploads = if frame_bytes[3] == WINDOW_UPDATE {
            0
        } else {
            20
        };
        for _ in 0..uploads {
            let request = spawn_request(client.post(URL).body(vec![0; 60_000]));
            let stream = peer.read_request_stream_id().await;
            while peer.expect_frame(DATA).await.flags != END_STREAM {}
            peer.send(&encode_empty_response(stream)).await;
            request.await.unwrap().unwrap();
        }
        assert!(send_until_closed(&mut peer, &frame_bytes).await <= FRAME_LIMIT + 32);
        sleep(secs(2)).await;
        assert_eq!(client.stats().idle_connections, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn flood_closes_connection_when_server_does_not_read() {
    for frame_bytes in encode_control_frames() {
        for upload in [0, 1 << 20] {
            let (mut server, client) = Server::new();
            let request = spawn_request(client.post(URL).body(vec![0; upload]));
            let mut peer = server.accept(None).await;
            // The upload fills the socket, so the client cannot even acknowledge a frame.
            peer.send(
                &[
                    encode_window_update(0, 1 << 20),
                    encode_window_update(1, 1 << 20),
                ]
                .concat(),
            )
            .await;
            wait_until_tasks_idle().await;
            let sent = timeout(secs(26), peer.try_send(&frame_bytes.repeat(50_000))).await;
            assert_eq!(sent, Ok(None));
            request.await.unwrap().unwrap_err();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn data_for_reset_stream_is_bounded() {
    let (mut server, client) = Server::new();
    let request = spawn_request(client.get(URL));
    let mut peer = server.accept(None).await;
    peer.read_request_stream_id().await;
    request.abort();
    peer.expect_frame(RST_STREAM).await;
    let kibibytes = send_until_closed(&mut peer, &encode_frame(DATA, 0, 1, &[0; 1024])).await;
    assert!((256..=256 + 128).contains(&kibibytes), "{kibibytes}");
}

#[tokio::test(start_paused = true)]
async fn tiny_and_padded_frames_can_be_read_slowly() {
    let padded = [&[255][..], b"word", &[0; 255]].concat();
    for (flags, payload) in [(0, &b"word"[..]), (PADDED, &padded)] {
        let (mut server, client) = Server::new();
        let request = tokio::spawn(client.get(URL).stream());
        let mut peer = server.accept(None).await;
        peer.read_request_stream_id().await;
        peer.send(&encode_response_head(1)).await;
        let mut response = request.await.unwrap().unwrap();
        for _ in 0..20_000 {
            peer.send_data(1, flags, payload).await;
        }
        peer.send(&encode_end_stream(1)).await;
        let mut length = 0;
        while let Some(chunk) = response.chunk().await.unwrap() {
            length += chunk.len();
        }
        assert_eq!(length, 80_000);
    }
}

#[tokio::test(start_paused = true)]
async fn small_window_updates_do_not_exceed_frame_limit() {
    let line = |_| Ok::<_, Infallible>(http_body::Frame::data(Bytes::from("a line\n")));
    let lines = futures_util::stream::iter((0..10_000).map(line));
    let lines = Body::stream(http_body_util::StreamBody::new(lines));
    for body in [Body::from(vec![0; 4 << 20]), lines] {
        let (mut server, client) = Server::new();
        let request = spawn_request(client.post(URL).body(body));
        let mut peer = server.accept(None).await;
        let mut has_ended = false;
        while !has_ended {
            // Simulates high latency: a whole window is in flight before any of it is acknowledged.
            let mut updates = Vec::new();
            while let Ok(data) = timeout(ms(10), peer.find_frame(DATA)).await {
                let data = data.expect("the client has closed");
                has_ended |= data.flags == END_STREAM;
                for step in data.payload.chunks(1024) {
                    updates.extend([0, 1].map(|stream| encode_window_update(stream, step.len())));
                }
            }
            peer.send(&updates.concat()).await;
        }
        peer.send(&encode_empty_response(1)).await;
        request.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_streams_with_responses_in_flight_keeps_connection() {
    let (mut server, client) = Server::new();
    let mut peer = server.open_idle_connection(&client, None).await;
    let (requests, mut streams): (Vec<_>, _) = (
        (0..200).map(|_| spawn_request(client.get(URL))).collect(),
        Vec::new(),
    );
    for _ in &requests {
        streams.push(peer.read_request_stream_id().await);
    }
    requests.iter().for_each(JoinHandle::abort);
    wait_until_tasks_idle().await;
    let request = spawn_request(client.get(URL));
    for stream in streams {
        peer.send(&encode_response_head_with(
            stream,
            &encode_field("a", &"b".repeat(100)).repeat(20),
        ))
        .await;
        peer.send(&encode_frame(DATA, 0, stream, &[0; MAX_FRAME_SIZE]).repeat(4))
            .await;
    }
    peer.respond_to_next_request().await;
    request.await.unwrap().unwrap();
    assert_eq!(server.count_dials(), 1);
}

#[tokio::test(start_paused = true)]
async fn ping_every_second_keeps_connection() {
    let (mut server, client) = Server::new();
    let request = spawn_request(client.get(URL).timeout(secs(4000)));
    let mut peer = server.accept(None).await;
    for _ in 0..3600 {
        peer.send(&encode_ping()).await;
        assert!(!peer.wait_for_close(1).await);
    }
    peer.send(&encode_empty_response(1)).await;
    request.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn repeated_large_headers_keep_connection() {
    let (mut server, client) = Server::new();
    let mut peer = server.open_idle_connection(&client, None).await;
    let fields = encode_field("a", &"b".repeat(120));
    for count in 0..2000 {
        let request = spawn_request(client.get(URL));
        let stream = peer.read_request_stream_id().await;
        let fields = fields.repeat(if count % 100 < 5 { 400 } else { 16 });
        peer.send(
            &[
                encode_response_head_with(stream, &fields),
                encode_end_stream(stream),
            ]
            .concat(),
        )
        .await;
        request.await.unwrap().unwrap();
    }
}
