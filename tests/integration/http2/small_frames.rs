//! Memory and CPU time when a server sends a body as many small DATA frames.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use tokio::task::yield_now;

use super::peer::*;
use super::*;

#[tokio::test(start_paused = true)]
async fn unread_small_frames_are_coalesced_in_order() {
    for case @ (stream_count, frame_length, frame_count) in [
        (1, 1, 140_000),
        (100, 3, 200),
        (8, 300, 800),
        (16, 4000, 60),
    ] {
        let (mut server, client) = Server::new();
        let mut peer = server.open_idle_connection(&client, None).await;
        // These requests are not polled again until the last frame has arrived.
        let mut requests = Vec::new();
        for _ in 0..stream_count {
            let mut request = Box::pin(client.get(URL).stream());
            let stream = tokio::select! {
                _ = &mut request => unreachable!("the server has not responded"),
                stream = peer.read_request_stream_id() => stream,
            };
            peer.send(&encode_response_head(stream)).await;
            requests.push((stream, request));
        }
        let create_payload = |stream, index| vec![(stream as usize + index) as u8; frame_length];
        let mut frames = Vec::new();
        for index in 0..frame_count {
            for &(stream, _) in &requests {
                let flags = if index + 1 == frame_count {
                    END_STREAM
                } else {
                    0
                };
                frames.extend(encode_frame(
                    DATA,
                    flags,
                    stream,
                    &create_payload(stream, index),
                ));
            }
        }
        peer.send(&frames).await;
        tokio::join!(
            send_concurrently(&client, 1),
            peer.respond_to_next_request()
        );

        let mut chunk_count = 0;
        for (stream, request) in requests {
            let (mut response, mut body) = (request.await.unwrap(), Vec::new());
            while let Some(chunk) = response.chunk().await.unwrap() {
                body.extend_from_slice(&chunk);
                chunk_count += 1;
            }
            let expected = (0..frame_count).flat_map(|index| create_payload(stream, index));
            assert!(body.into_iter().eq(expected), "{case:?}");
        }
        // Each frame that h2 still held is a chunk of its own.
        assert!(chunk_count <= stream_count + 128, "{chunk_count}, {case:?}");
    }
}

/// Returns how often another task runs while each connection receives 50,000 unread frames.
async fn count_polls_during_small_frames(connection_count: usize) -> usize {
    let (mut server, client) = Server::new();
    let mut connections = Vec::new();
    for _ in 0..connection_count {
        let request = tokio::spawn(client.get(URL).stream());
        let mut peer = server.accept(Some(1)).await;
        peer.read_request_stream_id().await;
        peer.send(&encode_response_head(1)).await;
        connections.push((peer, request.await.unwrap().unwrap()));
    }
    let poll_count = Arc::new(AtomicUsize::new(0));
    let counter = poll_count.clone();
    let other_task = tokio::spawn(async move {
        while counter.fetch_add(1, Relaxed) < 1_000_000 {
            yield_now().await;
        }
    });
    let frames = encode_frame(DATA, 0, 1, b"x").repeat(50_000);
    let sends = connections.iter_mut().map(|(peer, _)| async {
        peer.send(&[&frames[..], &encode_ping()].concat()).await;
        peer.find_frame(PING).map(Option::unwrap).await
    });
    join_all(sends).await;
    other_task.abort();
    poll_count.load(Relaxed)
}

#[tokio::test]
async fn connections_with_small_frames_share_one_cpu_turn() {
    let single = count_polls_during_small_frames(1).await;
    let many = count_polls_during_small_frames(16).await;
    assert!(single >= 25, "the connection yielded {single} times");
    // If each connection ran in every scheduler round, the two counts would be about equal.
    assert!(many >= 4 * single, "{many} polls against {single}");
}
