//! When a request is sent again, and when it must not be.

use egress_guard::{Delivery, ErrorKind, Retry};
use futures_util::FutureExt;
use http::Version;

use super::peer::*;
use super::*;

fn encode_refusals() -> [Vec<u8>; 4] {
    [
        encode_reset(1, REFUSED_STREAM),
        encode_goaway(0, NO_ERROR),
        encode_goaway(0, INTERNAL_ERROR),
        encode_goaway(0, 0xbad),
    ]
}

#[track_caller]
fn assert_does_not_quote_server(error: &Error) {
    let first: &dyn std::error::Error = error;
    for error in std::iter::successors(Some(first), |error| error.source()) {
        assert!(!format!("{error} {error:?}").contains(DEBUG_TEXT));
    }
}

#[tokio::test(start_paused = true)]
async fn refused_request_is_rechecked_resigned_and_resent() {
    for refusal in encode_refusals() {
        let ((mut server, client), signed) = (Server::new(), Log::new());
        let log = signed.clone();
        let request = spawn_request(client.post(URL).body("hi").before_send(move |_| {
            log.push(());
            Ok(())
        }));
        let mut first = server.accept(None).await;
        first.read_request_stream_id().await;
        first.send(&refusal).await;
        let mut second = server.accept(None).await;
        assert_eq!(second.expect_frame(DATA).await.payload, b"hi");
        second.send(&encode_empty_response(1)).await;
        let response = request.await.unwrap().unwrap();
        assert_eq!(response.receipt().hops[0].times_not_processed, 1);
        assert_eq!((signed.len(), server.network.lookups().len()), (2, 2));
        assert!(first.wait_for_close(1).await);
    }
}

#[tokio::test(start_paused = true)]
async fn refused_request_is_not_resent_to_blocked_address() {
    let (mut server, client) = Server::new();
    let request = spawn_request(client.get(URL));
    let mut peer = server.accept(None).await;
    peer.read_request_stream_id().await;
    server.network.dns("a.example", [parse_ip(PRIVATE_IP)]);
    peer.send(&encode_reset(1, REFUSED_STREAM)).await;
    let error = assert_error_kind(request.await.unwrap(), ErrorKind::Blocked);
    assert_eq!(
        (error.delivery(), server.count_dials()),
        (Delivery::NotSent, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn failed_resend_does_not_report_previous_connection() {
    let (mut server, client) = Server::new();
    let mut peer = server.open_idle_connection(&client, None).await;
    let request = spawn_request(client.get(URL));
    let stream = peer.read_request_stream_id().await;
    server.network.dns("a.example", [parse_ip(PUBLIC_IP_2)]);
    peer.send(&encode_reset(stream, REFUSED_STREAM)).await;
    let error = assert_error_kind(request.await.unwrap(), ErrorKind::Connect);
    let hop = &error.receipt().hops[0];
    assert_eq!((hop.peer, hop.reused), (None, false));
}

#[tokio::test(start_paused = true)]
async fn second_refusal_or_refused_streaming_body_reports_not_sent() {
    for refusal in encode_refusals() {
        for (body, refusal_count) in [("hi".into(), 2), (create_streaming_body(["hi"]), 1)] {
            let (mut server, client) = Server::new();
            let request = spawn_request(client.post(URL).body(body));
            for _ in 0..refusal_count {
                let mut peer = server.accept(None).await;
                peer.read_request_stream_id().await;
                peer.send(&refusal).await;
            }
            let error = assert_error_kind(request.await.unwrap(), ErrorKind::Protocol);
            assert_eq!(
                (error.delivery(), server.count_dials()),
                (Delivery::NotSent, refusal_count)
            );
            assert_eq!(
                error.receipt().hops[0].times_not_processed as usize,
                refusal_count
            );
            assert_does_not_quote_server(&error);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn possibly_processed_request_is_never_resent() {
    let too_large = encode_field("a", &"b".repeat(100)).repeat(500);
    let final_frame_cases = [
        vec![],
        encode_reset(3, NO_ERROR),
        encode_reset(3, CANCEL),
        encode_reset(3, INTERNAL_ERROR),
        encode_reset(3, 0xbad),
        encode_goaway(3, NO_ERROR),
        encode_goaway(3, ENHANCE_YOUR_CALM),
        encode_goaway(3, REFUSED_STREAM),
        encode_goaway(3, HTTP_1_1_REQUIRED),
        [
            encode_goaway(u32::MAX >> 1, NO_ERROR),
            encode_goaway(3, INTERNAL_ERROR),
        ]
        .concat(),
        [encode_goaway(3, NO_ERROR), encode_goaway(5, NO_ERROR)].concat(),
        [
            encode_goaway(3, INTERNAL_ERROR),
            encode_frame(PING, 0, 0, b"short"),
        ]
        .concat(),
        encode_response_head_with(3, &too_large),
    ];
    for (index, final_frames) in final_frame_cases.iter().enumerate() {
        let (mut server, client) = Server::new();
        let mut peer = server.open_idle_connection(&client, None).await;
        let request = spawn_request(client.post(URL).body("hi"));
        peer.read_request_stream_id().await;
        peer.send(final_frames).await;
        drop(peer);
        let error = request.await.unwrap().unwrap_err();
        assert_eq!(
            (error.delivery(), server.count_dials()),
            (Delivery::MaybeSent, 1),
            "{index}"
        );
        assert_eq!(error.receipt().hops[0].times_not_processed, 0);
        assert_does_not_quote_server(&error);
    }
}

#[tokio::test(start_paused = true)]
async fn goaway_completes_earlier_streams_and_resends_later_streams() {
    let (mut server, client) = Server::new();
    let mut old_peer = server.open_idle_connection(&client, None).await;
    let earlier = spawn_request(client.get(URL));
    let last = old_peer.read_request_stream_id().await;
    let later = spawn_request(client.get(URL));
    old_peer.read_request_stream_id().await;
    old_peer.send(&encode_goaway(last, NO_ERROR)).await;
    let mut new_peer = server.accept(None).await;
    new_peer.respond_to_next_request().await;
    later.await.unwrap().unwrap();
    old_peer.send(&encode_empty_response(last)).await;
    assert_eq!(
        earlier.await.unwrap().unwrap().receipt().hops[0].times_not_processed,
        0
    );
    assert!(old_peer.wait_for_close(1).await);
}

#[tokio::test(start_paused = true)]
async fn request_is_resent_if_connection_closed_before_write() {
    for limit in [None, Some(1)] {
        for final_frames in [
            vec![],
            encode_goaway(1, NO_ERROR),
            encode_goaway(1, INTERNAL_ERROR),
        ] {
            let (mut server, client) = Server::new();
            let mut old_peer = server.open_idle_connection(&client, limit).await;
            server
                .network
                .serve(parse_ip(PUBLIC_IP), async |_| build_response(200, "ok"));
            let close = move || old_peer.send(&final_frames).now_or_never().unwrap();
            post_with_hook(client.post(URL), close).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn goaway_on_nearly_full_connection_loses_no_request() {
    for limit in [2, 3, 4, 5] {
        let (mut server, client) = Server::new();
        let mut old_peer = server.open_idle_connection(&client, Some(limit)).await;
        server
            .network
            .serve(parse_ip(PUBLIC_IP), async |_| build_response(200, "ok"));
        let _busy = [(); 2].map(|()| spawn_request(client.get(URL)));
        assert!(!old_peer.wait_for_close(1).await);
        let send_goaway = move || {
            old_peer
                .send(&encode_goaway(5, NO_ERROR))
                .now_or_never()
                .unwrap();
            tokio::spawn(async move { old_peer.wait_for_close(10).await });
        };
        post_with_hook(client.post(URL), send_goaway).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn per_connection_request_limit_loses_no_request() {
    for (max_requests, limit) in [
        (1, None),
        (7, Some(4)),
        (10, Some(1)),
        (50, Some(16)),
        (100, Some(128)),
    ] {
        let (network, processed) = (create_network(), Log::new());
        let log = processed.clone();
        network.serve_raw_http2(parse_ip(PUBLIC_IP), move |stream| {
            let log = log.clone();
            async move {
                let mut peer = Peer::handshake(stream, limit).await?;
                for count in 1..=max_requests {
                    let stream = peer.find_frame(DATA).await?.stream;
                    log.push(());
                    if count == max_requests {
                        peer.try_send(&encode_goaway(stream, NO_ERROR)).await?;
                    }
                    peer.try_send(&encode_empty_response(stream)).await?;
                }
                Some(())
            }
        });
        let (client, rounds) = (create_http2_client(&network), max_requests.min(20));
        let caller = |_| {
            let client = client.clone();
            tokio::spawn(async move {
                for _ in 0..rounds {
                    let result = client.post(URL).body("hi").send().await;
                    result.unwrap_or_else(|error| panic!("{max_requests} allowed: {error:?}"));
                }
            })
        };
        join_all((0..64).map(caller))
            .await
            .into_iter()
            .for_each(Result::unwrap);
        assert_eq!(processed.len(), 64 * rounds);
    }
}

#[tokio::test(start_paused = true)]
async fn http_1_1_required_falls_back_for_one_hour() {
    for refusal in [
        encode_reset(1, HTTP_1_1_REQUIRED),
        encode_goaway(0, HTTP_1_1_REQUIRED),
    ] {
        let (mut server, client) = Server::new();
        let mut request = spawn_request(client.post(URL).body("hi"));
        let mut peer = server.accept(None).await;
        peer.read_request_stream_id().await;
        peer.send(&refusal).await;
        for offers_http2 in [false, false, true] {
            let mut stream = server.accept_stream().await;
            assert_eq!(stream.is_http2(), offers_http2);
            if !offers_http2 {
                assert!(read_request(&mut stream).await.unwrap().ends_with("hi"));
                write_and_flush(&mut stream, OK_RESPONSE).await;
                assert_eq!(request.await.unwrap().unwrap().version(), Version::HTTP_11);
                sleep(secs(1801)).await;
                request = spawn_request(client.post(URL).body("hi"));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn active_connection_gets_no_request_after_goaway() {
    let (mut server, client) = Server::new();
    let _busy = spawn_request(client.get(URL));
    let mut old_peer = server.accept(None).await;
    let last = old_peer.read_request_stream_id().await;
    old_peer.send(&encode_goaway(last, NO_ERROR)).await;
    wait_until_tasks_idle().await;
    server
        .network
        .serve(parse_ip(PUBLIC_IP), async |_| build_response(200, "ok"));
    // A streaming body cannot be resent, so this succeeds only on a new connection.
    client
        .post(URL)
        .body(create_streaming_body(["hi"]))
        .send()
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn reset_is_retried_only_with_even_if_sent() {
    for (retry, succeeds) in [
        (Retry::only_unsent(2), false),
        (Retry::even_if_sent(2), true),
    ] {
        let (mut server, client) = Server::new();
        let request = spawn_request(client.post(URL).retry(retry.backoff(ms(1), ms(1))));
        let mut peer = server.accept(None).await;
        peer.read_request_stream_id().await;
        peer.send(&encode_reset(1, INTERNAL_ERROR)).await;
        tokio::spawn(async move {
            let stream = peer.find_frame(HEADERS).await?.stream;
            peer.try_send(&encode_empty_response(stream)).await
        });
        assert_eq!(request.await.unwrap().is_ok(), succeeds);
    }
}

#[tokio::test(start_paused = true)]
async fn refused_requests_share_connections_up_to_half_of_served_count() {
    let (mut server, client) = Server::new();
    let mut old_peer = server.open_idle_connection(&client, None).await;
    for _ in 0..3 {
        tokio::join!(
            send_concurrently(&client, 1),
            old_peer.respond_to_next_request()
        );
    }
    server.network.serve(parse_ip(PUBLIC_IP), async |_| {
        sleep(secs(1)).await;
        build_response(200, "ok")
    });
    tokio::join!(send_concurrently(&client, 6), async {
        wait_until_tasks_idle().await;
        old_peer.send(&encode_goaway(7, NO_ERROR)).await;
    });
    assert_eq!(server.count_dials(), 1 + 3);
}

#[tokio::test(start_paused = true)]
async fn enhance_your_calm_retires_connection() {
    for is_request_dropped in [false, true] {
        let (mut server, client) = Server::new();
        let mut old = server.open_idle_connection(&client, None).await;
        let earlier = spawn_request(client.get(URL));
        let earlier_stream = old.read_request_stream_id().await;
        let request = spawn_request(client.post(URL).body("hi"));
        let stream = old.read_request_stream_id().await;
        if is_request_dropped {
            request.abort();
            wait_until_tasks_idle().await;
        }
        old.send(&encode_reset(stream, ENHANCE_YOUR_CALM)).await;
        wait_until_tasks_idle().await;
        if !is_request_dropped {
            let error = assert_error_kind(request.await.unwrap(), ErrorKind::Protocol);
            assert_eq!(error.delivery(), Delivery::MaybeSent);
        }

        server.open_idle_connection(&client, None).await;
        old.send(&encode_empty_response(earlier_stream)).await;
        earlier.await.unwrap().unwrap();
        assert!(old.wait_for_close(1).await);
    }
}
