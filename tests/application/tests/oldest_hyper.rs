//! HTTP/1 behaviour that newer versions of hyper provide, and that must not depend on the version.

#![cfg(feature = "ring")]

use std::convert::Infallible;
use std::task::Poll;
use std::time::Duration;

use egress_guard::http::Response;
use egress_guard::testing::Network;
use egress_guard::{Body, Bytes, Client};
use http_body_util::StreamBody;
use hyper::body::Frame;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

const URL: &str = "https://api.example/";

/// The server answers every request with `headers` and a chunked body, and never closes.
fn start_raw_server(headers: &'static str) -> (Network, Client) {
    let network = Network::new();
    let address = "93.184.215.14".parse().unwrap();
    network.dns("api.example", [address]);
    network.serve_raw(address, move |stream| async move {
        let response = format!(
            "HTTP/1.1 200 OK\r\n{headers}transfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
        );
        let mut lines = BufReader::new(stream).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            if line.is_empty() {
                let stream = lines.get_mut();
                stream.write_all(response.as_bytes()).await.unwrap();
                stream.flush().await.unwrap();
            }
        }
    });
    let client = network.client().build().unwrap();
    (network, client)
}

#[tokio::test(start_paused = true)]
async fn close_option_prevents_connection_reuse() {
    for (request_option, response_headers, expected_dial_count) in [
        ("keep-alive", "", 1),
        ("close", "", 2),
        (
            "keep-alive",
            "connection: close\r\nconnection: keep-alive\r\n",
            2,
        ),
    ] {
        let (network, client) = start_raw_server(response_headers);
        for _ in 0..2 {
            let request = client.get(URL).header("connection", request_option);
            request.send().await.unwrap();
        }
        let dial_count = network.dials().len();
        assert_eq!(
            dial_count, expected_dial_count,
            "{request_option}, {response_headers:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn chunked_response_has_no_content_length() {
    let (_network, client) = start_raw_server("content-length: 1\r\n");
    let response = client.get(URL).send().await.unwrap();
    assert_eq!(response.headers().get("content-length"), None);
    assert_eq!(&response.bytes()[..], b"ok");
}

#[tokio::test(start_paused = true)]
async fn upload_that_ends_between_two_polls_is_flushed() {
    let network = Network::new();
    network.host("api.example", async |request| {
        Response::new(request.into_body())
    });
    let client = network.client().build().unwrap();
    // A new connection has other wakes, which would hide a missing flush.
    client.get(URL).send().await.unwrap();
    tokio::time::sleep(Duration::from_millis(1)).await;
    // A body that another thread completes can be ready at its next poll, before any wake.
    let frame = Ok::<_, Infallible>(Frame::data(Bytes::from("ok")));
    let mut polls = [Poll::Ready(Some(frame)), Poll::Pending].into_iter();
    let frames = futures_util::stream::poll_fn(move |_| polls.next().unwrap_or(Poll::Ready(None)));
    let request = client.post(URL).body(Body::stream(StreamBody::new(frames)));
    assert_eq!(&request.send().await.unwrap().bytes()[..], b"ok");
}
