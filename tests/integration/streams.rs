//! `ResponseStream` and its conversions, and readers as request bodies.

use std::io;

use egress_guard::testing::Network;
use egress_guard::{Body, Error, ErrorKind, Outcome, ResponseStream};
use futures_util::TryStreamExt;
use tokio::io::AsyncReadExt;

use crate::support::*;

async fn open_stream(response: impl Into<Vec<u8>>) -> ResponseStream {
    let client = create_fixed_response_network(response).client();
    let client = client.max_response_bytes(100).build().unwrap();
    client.get(URL).stream().await.unwrap()
}

/// The same body with a length, in chunks and compressed.
fn encode_in_each_framing(body: &[u8]) -> [Vec<u8>; 3] {
    [
        encode_response(&[], body),
        [CHUNKED_HEAD, &encode_chunk(body), b"0\r\n\r\n"].concat(),
        encode_response(&["content-encoding: gzip"], &encode_gzip(body)),
    ]
}

#[tokio::test(start_paused = true)]
async fn conversions_yield_whole_body() {
    let lengths = [Some(5), None, None];
    for (response, length) in encode_in_each_framing(b"hello").into_iter().zip(lengths) {
        let stream = open_stream(&*response).await.error_for_status().unwrap();
        assert_eq!(stream.content_length(), length);
        let collected = stream.into_response().await.unwrap();
        assert_eq!(
            (&*collected.text(), collected.receipt().outcome),
            ("hello", Outcome::Ok)
        );

        let chunks = open_stream(&*response).await.bytes_stream();
        assert_eq!(
            chunks.try_collect::<Vec<_>>().await.unwrap().concat(),
            b"hello"
        );

        let (mut reader, mut text) = (open_stream(response).await.into_async_read(), String::new());
        reader.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "hello");
    }
}

#[tokio::test(start_paused = true)]
async fn conversions_keep_cap_and_deadline() {
    for response in encode_in_each_framing(&[b'x'; 101]) {
        assert_error_kind(
            open_stream(response).await.into_response().await,
            ErrorKind::TooLarge,
        );
    }
    let mut reader = open_stream(CHUNKED_HEAD).await.into_async_read();
    let error = reader.read_u8().await.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    assert_eq!(
        error.downcast::<Error>().unwrap().kind(),
        ErrorKind::Timeout
    );
}

#[tokio::test(start_paused = true)]
async fn error_for_status_releases_connection() {
    let network = create_fixed_response_network("HTTP/1.1 503 No\r\ncontent-length: 9\r\n\r\n");
    let client = network.client().build().unwrap();
    let stream = client.get(URL).stream().await.unwrap();
    let error = assert_error_kind(stream.error_for_status(), ErrorKind::Status);
    assert_eq!(
        (error.status().unwrap().as_u16(), error.is_transient()),
        (503, true)
    );
    assert_eq!(
        (error.receipt().outcome, client.stats().in_flight),
        (Outcome::Ok, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn first_text_reports_truncation_and_ends_on_whole_character() {
    for response in encode_in_each_framing("a€".as_bytes()) {
        for (count, text, is_truncated) in [
            (0, "", true),
            (3, "a", true),
            (4, "a€", false),
            (5, "a€", false),
        ] {
            let mut stream = open_stream(&*response).await;
            assert_eq!(stream.first_text(count).await.unwrap(), text);
            assert_eq!(stream.was_truncated(), is_truncated, "count {count}");
        }
    }
    let shift_jis = ["content-type: text/plain; charset=shift_jis"];
    let mut stream = open_stream(encode_response(&shift_jis, b"\x82\xa0\x82\xa2")).await;
    assert_eq!(stream.first_text(3).await.unwrap(), "あ");
    let mut stream = open_stream(encode_response(&[], b"a\xe2")).await;
    assert_eq!(stream.first_text(9).await.unwrap(), "a\u{fffd}");
}

#[tokio::test(start_paused = true)]
async fn prefix_of_stalled_body_is_truncated() {
    let mut stream = open_stream([CHUNKED_HEAD, &encode_chunk(b"ab")].concat()).await;
    assert_eq!(stream.first_bytes(2).await.unwrap(), "ab");
    assert!(stream.was_truncated() && stream.receipt().elapsed < secs(1));
}

#[tokio::test]
async fn file_and_reader_are_uploaded() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.lock");
    let file = tokio::fs::File::open(path).await.unwrap();
    client.put(URL).body(file).send().await.unwrap();
    assert_eq!(requests.last().body(), &std::fs::read(path).unwrap());

    let create_body = || Body::from_reader(tokio::io::repeat(7).take(1_000_000));
    let request = client.put(URL).header("content-length", 1_000_000);
    request.body(create_body()).send().await.unwrap();
    assert!(requests.last().body().iter().eq(&[7; 1_000_000]));
    let request = client.put(URL).max_request_bytes(999_999);
    assert_error_kind(
        request.body(create_body()).send().await,
        ErrorKind::TooLarge,
    );
}
