//! Promise 4: all remote input is bounded, and exceeding a limit is an error.

use egress_guard::{Delivery, Error, ErrorKind, Redirects, Response};
use http_body_util::BodyExt;
use tokio::time::Instant;

use super::helpers::*;

const BODY_LIMIT: usize = 50_000;
const HEAD_LIMIT: usize = 64 * 1024;

async fn send_get(network: Network) -> Result<Response, Error> {
    let client = network
        .client()
        .max_response_bytes(BODY_LIMIT)
        .build()
        .unwrap();
    client.get(URL).send().await
}

fn encode_in_each_framing(body: &[u8]) -> [Vec<u8>; 4] {
    let bytewise: Vec<_> = body.chunks(1).flat_map(encode_chunk).collect();
    [
        encode_response(&[], body),
        [CHUNKED_HEAD, &encode_chunk(body), &encode_chunk(b"")].concat(),
        [CHUNKED_HEAD, &bytewise, &encode_chunk(b"")].concat(),
        encode_response(&["content-encoding: gzip"], &encode_gzip(body)),
    ]
}

#[tokio::test(start_paused = true)]
async fn body_at_limit_passes_and_one_more_byte_fails() {
    // Random bytes, so that the compressed form is larger than `BODY_LIMIT`.
    let mut random = fastrand::Rng::with_seed(1);
    let body: Vec<_> = (0..=BODY_LIMIT).map(|_| random.u8(..)).collect();
    for raw_response in encode_in_each_framing(&body[..BODY_LIMIT]) {
        assert!(
            send_get(create_fixed_response_network(raw_response))
                .await
                .unwrap()
                .bytes()
                == &body[..BODY_LIMIT]
        );
    }
    for raw_response in encode_in_each_framing(&body) {
        let error = assert_error_kind(
            send_get(create_fixed_response_network(raw_response)).await,
            ErrorKind::TooLarge,
        );
        assert_eq!(error.status().unwrap(), 200);
        assert!(!error.upload_was_cut_short());
        assert!(error.partial_body().len() >= 16 * 1024);
        assert!(body[..BODY_LIMIT].starts_with(error.partial_body()));
    }
}

#[tokio::test(start_paused = true)]
async fn stream_yields_limit_then_error() {
    for raw_response in encode_in_each_framing(&[b'x'; 101]) {
        let client = create_fixed_response_network(raw_response)
            .client()
            .build()
            .unwrap();
        let request = || client.get(URL).max_response_bytes(100).stream();
        let mut stream = request().await.unwrap();
        let mut received = 0;
        while received < 100 {
            received += stream.chunk().await.unwrap().unwrap().len();
        }
        assert_eq!(received, 100);
        assert_error_kind(stream.chunk().await, ErrorKind::TooLarge);
        assert_error_kind(
            request().await.unwrap().collect().await,
            ErrorKind::TooLarge,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn body_limits_default_to_8_mib() {
    for (size, is_within_limit) in [(8 << 20, true), ((8 << 20) + 1, false)] {
        let client = create_fixed_response_network(encode_response(&[], &vec![0; size]))
            .client()
            .build()
            .unwrap();
        assert_eq!(client.get(URL).send().await.is_ok(), is_within_limit);
        let client = create_fixed_response_network(OK_RESPONSE)
            .client()
            .build()
            .unwrap();
        assert_eq!(
            client.post(URL).body(vec![0; size]).send().await.is_ok(),
            is_within_limit
        );
    }
}

#[tokio::test(start_paused = true)]
async fn request_body_over_limit_fails() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().max_request_bytes(4).build().unwrap();

    let error = assert_error_kind(
        client.post(URL).body("12345").send().await,
        ErrorKind::TooLarge,
    );
    assert_eq!(error.delivery(), Delivery::NotSent);
    assert!(network.dials().is_empty());
    let request = client.post(URL).body(create_streaming_body(["123", "45"]));
    assert_error_kind(request.send().await, ErrorKind::TooLarge);
    client
        .post(URL)
        .body(create_streaming_body(["12", "34"]))
        .send()
        .await
        .unwrap();
    assert_eq!(
        (requests.len(), requests.last().into_body()),
        (1, "1234".into())
    );
}

#[tokio::test(start_paused = true)]
async fn oversized_content_length_fails_early_with_partial_body() {
    let head = format!(
        "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\nstart",
        1_u64 << 50
    );
    let start_time = Instant::now();
    let error = assert_error_kind(
        send_get(create_fixed_response_network(head)).await,
        ErrorKind::TooLarge,
    );
    assert_eq!(error.partial_body(), "start");
    assert_eq!(start_time.elapsed(), ms(250));
}

#[tokio::test(start_paused = true)]
async fn partial_body_stops_at_16_kib() {
    let head = b"HTTP/1.1 200 OK\r\ncontent-length: 999999\r\n\r\n";
    let result = send_get(create_slow_body_network(head, &[b'x'; 1024], ms(1), 100)).await;
    assert_eq!(
        assert_error_kind(result, ErrorKind::TooLarge)
            .partial_body()
            .len(),
        16 * 1024
    );
}

#[tokio::test(start_paused = true)]
async fn head_limit_is_64_kib_including_interim_responses() {
    let hint = "HTTP/1.1 103 Early Hints\r\n\r\n".repeat(10);
    // HTTP/2 counts the final head alone, as its names and values and 32 bytes for each field.
    let unpadded = select_by_version(
        hint.len() + encode_response(&["x: "], b"ok").len() - 2,
        [":status200", "x", "content-length2"].concat().len() + 3 * 32,
    );
    for (size, is_within_limit) in [(HEAD_LIMIT, true), (HEAD_LIMIT + 1, false)] {
        let padding = format!("x: {}", "x".repeat(size - unpadded));
        let raw_response = [hint.as_bytes(), &encode_response(&[&padding], b"ok")].concat();
        match send_get(create_fixed_response_network(raw_response)).await {
            Ok(response) => assert!(is_within_limit && response.text() == "ok"),
            Err(error) => assert!(
                !is_within_limit && error.to_string().contains("headers are too large"),
                "{size}: {error}"
            ),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn header_count_limit_is_512() {
    send_get(create_fixed_response_network(encode_response(
        &["set-cookie: a=b"; 511],
        b"",
    )))
    .await
    .unwrap();
    let too_many = encode_response(&["set-cookie: a=b"; 512], b"");
    assert_error_kind(
        send_get(create_fixed_response_network(too_many)).await,
        ErrorKind::TooLarge,
    );
}

#[tokio::test(start_paused = true)]
async fn floods_without_body_bytes_hit_read_limit() {
    let gzip_head = b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n";
    let endless_name = [gzip_head.as_slice(), b"\x1f\x8b\x08\x08\0\0\0\0\0\0"].concat();
    // Over HTTP/2, a receipt counts the body alone, and in whole frames.
    let tolerance = select_by_version(0, 16 * 1024);
    let (interim, body) = (
        select_by_version(HEAD_LIMIT, 0),
        8 * BODY_LIMIT + HEAD_LIMIT,
    );
    for (prefix, chunk, limit) in [
        (&b""[..], &b"HTTP/1.1 100 Continue\r\n\r\n"[..], interim),
        (&endless_name, b"n", body),
        (gzip_head, &encode_gzip(b""), body),
    ] {
        let network = create_slow_body_network(prefix, &chunk.repeat(4096), ms(0), 1000);
        let error = assert_error_kind(send_get(network).await, ErrorKind::TooLarge);
        let received = error.receipt().hops[0].bytes_received as usize;
        assert!(
            (limit..=limit + tolerance).contains(&received),
            "{received}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn redirect_body_read_is_bounded() {
    let head = b"HTTP/1.1 302 Found\r\nlocation: https://b.example/\r\n\r\n";
    let network = create_slow_body_network(head, &[b'x'; 1024], ms(0), 100_000);
    start_mock_server(&network, "b.example", respond_ok);
    let request = network.client().build().unwrap().get(URL);
    let response = request
        .redirects(Redirects::follow(1))
        .send()
        .await
        .unwrap();
    assert_eq!(response.text(), "ok");
    assert!(response.receipt().hops[0].bytes_received < 32 * 1024);
}

#[tokio::test(start_paused = true)]
async fn truncated_response_fails_and_client_stays_usable() {
    for raw_response in [
        b"".to_vec(),
        b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf".to_vec(),
        [CHUNKED_HEAD, &encode_chunk(b"half")].concat(),
    ] {
        let network = create_network();
        network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
            let raw_response = raw_response.clone();
            async move {
                let is_get = read_request(&mut stream).await?.starts_with("GET");
                write_and_flush(
                    &mut stream,
                    if is_get { &raw_response } else { OK_RESPONSE },
                )
                .await
            }
        });
        let client = network.client().build().unwrap();
        let error = assert_error_kind(client.get(URL).send().await, ErrorKind::Protocol);
        let expected_message = select_by_version("ended before", "reset the stream");
        assert!(error.to_string().contains(expected_message), "{error}");
        assert_eq!(client.post(URL).send().await.unwrap().text(), "ok");
    }
}
