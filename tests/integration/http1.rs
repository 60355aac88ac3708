//! The promises that depend on the HTTP/1.1 wire format. The others are in `promises/`.

use std::io;

use egress_guard::testing::Network;
use egress_guard::{Body, Bytes, Client, Delivery, Error, ErrorKind, Policy, Response};
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::{Instant, sleep};

use crate::support::*;

const BODY_LIMIT: usize = 50_000;
const HEAD_LIMIT: usize = 64 * 1024;
const SMUGGLED_RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nevil";

async fn send_get(network: Network) -> Result<Response, Error> {
    let client = network
        .client()
        .max_response_bytes(BODY_LIMIT)
        .build()
        .unwrap();
    client.get(URL).send().await
}

#[tokio::test(start_paused = true)]
async fn unbounded_chunk_size_hits_read_limit() {
    let network = create_slow_body_network(CHUNKED_HEAD, &[b'0'; 4096], ms(0), 1000);
    let error = assert_error_kind(send_get(network).await, ErrorKind::TooLarge);
    assert_eq!(
        error.receipt().hops[0].bytes_received,
        (8 * BODY_LIMIT + HEAD_LIMIT) as u64
    );
}

#[tokio::test(start_paused = true)]
async fn unbounded_trailers_and_chunk_extensions_are_rejected() {
    for (start, chunk) in [("0\r\n", "x: y\r\n"), ("1;", "extension")] {
        let prefix = [CHUNKED_HEAD, start.as_bytes()].concat();
        let network = create_slow_body_network(&prefix, chunk.repeat(4096).as_bytes(), ms(0), 1000);
        let error = assert_error_kind(send_get(network).await, ErrorKind::Protocol);
        assert!(error.receipt().hops[0].bytes_received < HEAD_LIMIT as u64);
    }
}

#[tokio::test(start_paused = true)]
async fn invalid_response_fails_and_client_stays_usable() {
    let encode_with_coding = |coding: &str| {
        format!("HTTP/1.1 200 OK\r\ntransfer-encoding: {coding}\r\n\r\n1\r\nx\r\n0\r\n\r\n")
    };
    for (raw_response, expected_message) in [
        (b"SSH-2.0-OpenSSH\r\n".to_vec(), "not valid HTTP"),
        ([CHUNKED_HEAD, b"zz\r\n"].concat(), "not valid HTTP"),
        (
            encode_response(&["content-length: 3"], b"ok"),
            "not valid HTTP",
        ),
        (
            b"HTTP/1.1 101 Switching\r\n\r\n".to_vec(),
            "switched protocols",
        ),
        (
            encode_with_coding("gzip, chunked").into(),
            "transfer coding",
        ),
        (
            encode_with_coding("chunked, identity").into(),
            "transfer coding",
        ),
        (encode_with_coding("gzip").into(), "transfer coding"),
    ] {
        let network = create_single_response_network(raw_response.clone());
        let client = network.client().build().unwrap();
        let error = assert_error_kind(client.get(URL).send().await, ErrorKind::Protocol);
        assert!(
            error.to_string().contains(expected_message),
            "{error} for {}",
            raw_response.escape_ascii()
        );

        network.serve(parse_ip(PUBLIC_IP), async |request| respond_ok(&request));
        assert_eq!(client.get(URL).send().await.unwrap().text(), "ok");
    }
}

#[tokio::test(start_paused = true)]
async fn connection_with_trailing_bytes_or_close_is_not_pooled() {
    let smuggled = [
        OK_RESPONSE,
        b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nevil",
    ]
    .concat();
    let http_1_0_response = b"HTTP/1.0 200 OK\r\ncontent-length: 2\r\n\r\nok".to_vec();
    for raw_response in [
        smuggled,
        encode_response(&["connection: close"], b"ok"),
        http_1_0_response,
    ] {
        let network = create_fixed_response_network(raw_response);
        let client = network.client().build().unwrap();
        for _ in 0..2 {
            assert_eq!(client.get(URL).send().await.unwrap().text(), "ok");
        }
        assert_eq!(network.dials().len(), 2);
    }
}

/// Returns a client with one active connection, whose hyper state is kept between requests.
///
/// The server sends `raw_response` as soon as it has the head of a PUT, and otherwise echoes the path.
async fn create_client_with_active_connection(raw_response: Vec<u8>) -> (Network, Client) {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let raw_response = raw_response.clone();
        async move {
            while let Some(head) = read_head(&mut stream).await {
                let path = head.split(' ').nth(1)?;
                match head.starts_with("PUT") {
                    true => write_and_flush(&mut stream, &raw_response).await?,
                    false => {
                        write_and_flush(&mut stream, &encode_response(&[], path.as_bytes())).await?
                    }
                }
            }
            Some(())
        }
    });
    let client = network.client().build().unwrap();
    assert_responses_match_requests(&client).await;
    assert_eq!(network.dials().len(), 1);
    (network, client)
}

async fn assert_responses_match_requests(client: &Client) {
    for n in 0..5 {
        let response = client.get(format!("{URL}{n}")).send().await.unwrap();
        assert_eq!(response.text(), format!("/{n}"));
    }
}

#[tokio::test(start_paused = true)]
async fn smuggled_response_does_not_reach_later_request() {
    for valid_response in [
        OK_RESPONSE.to_vec(),
        [CHUNKED_HEAD, &encode_chunk(b"ok"), &encode_chunk(b"")].concat(),
        encode_response(&[], b""),
        b"HTTP/1.1 204 No Content\r\n\r\n".to_vec(),
    ] {
        // A partial response would be parsed together with the next response.
        for extra in [SMUGGLED_RESPONSE, b"HTTP/1.1 500 Evil\r\nx: ", b"H"] {
            let (network, client) =
                create_client_with_active_connection([&valid_response, extra].concat()).await;
            let response = client.put(URL).send().await.unwrap();
            assert!(response.receipt().hops[0].reused && response.status().is_success());
            assert_responses_match_requests(&client).await;
            assert_eq!(network.dials().len(), 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn reused_connection_is_dropped_after_connection_close_header() {
    for (request_header, response_header) in [("keep-alive", "close"), ("close", "keep-alive")] {
        let (network, client) = create_client_with_active_connection(encode_response(
            &[&format!("connection: {response_header}")],
            b"ok",
        ))
        .await;
        let request = client.put(URL).header("connection", request_header);
        assert!(request.send().await.unwrap().receipt().hops[0].reused);
        assert_responses_match_requests(&client).await;
        assert_eq!(network.dials().len(), 2, "request header: {request_header}");
    }
}

#[tokio::test(start_paused = true)]
async fn failed_upload_does_not_affect_later_request() {
    // The upload fails at once or later, and before or after the server has accepted it.
    for raw_response in [&b""[..], OK_RESPONSE] {
        for pause in [None, Some(ms(1))] {
            let (network, client) =
                create_client_with_active_connection(raw_response.to_vec()).await;
            let start = stream::iter([Ok(Frame::data(Bytes::from("start")))]);
            let failure = stream::once(async move {
                if let Some(pause) = pause {
                    sleep(pause).await;
                }
                Err(io::Error::other("bad checksum"))
            });
            let body = Body::stream(StreamBody::new(start.chain(failure)));
            let result = client.put(URL).body(body).send().await;
            assert!(
                assert_error_kind(result, ErrorKind::InvalidRequest)
                    .receipt()
                    .hops[0]
                    .reused
            );
            assert_responses_match_requests(&client).await;
            assert_eq!(network.dials().len(), 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn failed_second_write_reports_maybe_sent() {
    let (network, (stream_sender, mut stream_receiver)) =
        (create_network(), tokio::sync::mpsc::channel(1));
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let stream_sender = stream_sender.clone();
        async move {
            read_head(&mut stream).await?;
            stream_sender.send(stream).await.ok()
        }
    });
    // The body stream closes the server's end, so it closes between hyper's read and its write.
    let frame = stream::once(async move {
        drop(stream_receiver.recv().await);
        Ok::<_, io::Error>(Frame::data(Bytes::from("more")))
    });
    let request = network.client().build().unwrap().post(URL);
    let result = request
        .body(Body::stream(StreamBody::new(frame)))
        .send()
        .await;
    assert_eq!(
        assert_error_kind(result, ErrorKind::Protocol).delivery(),
        Delivery::MaybeSent
    );
}

#[tokio::test]
async fn request_is_not_resent_after_reset_of_new_connection() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let policy = Policy::default().allow_loopback().allow_http();
    let client = Client::builder().policy(policy).build().unwrap();
    let resets = Log::new();
    let log = resets.clone();
    let request = client.post(url).timeout(secs(5)).before_send(move |_| {
        let socket = socket2::Socket::from(listener.accept().unwrap().0);
        log.push(socket.set_linger(Some(secs(0))).is_ok());
        Ok(())
    });
    let error = assert_error_kind(request.send().await, ErrorKind::Protocol);
    assert_eq!(resets.to_vec(), [true]);
    assert_eq!(error.receipt().hops[0].times_not_processed, 0);
}

#[tokio::test(start_paused = true)]
async fn early_2xx_stream_returns_after_upload_and_before_body() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), async |mut stream| {
        read_head(&mut stream).await?;
        write_and_flush(&mut stream, CHUNKED_HEAD).await?;
        read_until_closed(&mut stream).await;
        Some(())
    });
    let client = network.client().build().unwrap();
    let (upload, start_time) = (client.post(URL).body(vec![0; 4 << 20]), Instant::now());
    let stream = upload.stream().await.unwrap();
    let hop = &stream.receipt().hops[0];
    assert!(hop.bytes_sent > 4 << 20 && !hop.upload_was_cut_short);
    assert_eq!(start_time.elapsed(), ms(0));
}

/// hyper would otherwise send the next request as HTTP/1.0, which cannot carry a chunked body.
#[tokio::test(start_paused = true)]
async fn streamed_upload_is_complete_after_http10_keep_alive_response() {
    const RESPONSE: &[u8] =
        b"HTTP/1.0 200 OK\r\nconnection: keep-alive\r\ncontent-length: 0\r\n\r\n";
    let (network, requests) = (create_network(), Log::new());
    let log = requests.clone();
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let log = log.clone();
        async move {
            while let Some(mut request) = read_head(&mut stream).await {
                if request.contains("chunked") {
                    request += &read_head(&mut stream).await?;
                }
                log.push(request);
                write_and_flush(&mut stream, RESPONSE).await?;
            }
            Some(())
        }
    });
    let client = network.client().build().unwrap();
    for _ in 0..4 {
        let upload = client.post(URL).body(create_streaming_body(["event"]));
        upload.send().await.unwrap();
        let request = requests.last();
        assert!(request.starts_with("POST / HTTP/1.1\r\n"), "{request}");
        assert!(request.ends_with("5\r\nevent\r\n0\r\n\r\n"), "{request}");
    }
    assert_eq!(network.dials().len(), 1);
}
