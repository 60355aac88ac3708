//! The memory that a response's decoder reserves, and the work that it does in one poll.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::mpsc;

use egress_guard::{Client, ErrorKind};
use futures_util::FutureExt;
use tokio::task::{spawn_blocking, yield_now};

use crate::support::*;

/// `Stats::body_bytes` omits this much of each decoder's memory.
const UNCOUNTED_BYTES: usize = 384 << 10;
const MAX_BODY_BYTES: usize = 64 << 20;
/// 16 MiB of zeros, with a window of that size.
const BROTLI_BOMB: &[u8] = b"\xcf\xff\xff\x7f\x00\x24\x00\xe2\xb1\x40\x72\xef\xff\x07";

#[tokio::test]
async fn memory_is_proportional_to_output_not_declared_window() {
    for (block_count, expected_mebibytes) in [(1, 0), (32, 4), (128, 8)] {
        // An 8 MiB window, and blocks that each repeat one byte 128 Ki times.
        let mut frame = b"\x28\xb5\x2f\xfd\0\x68".to_vec();
        frame.extend(b"\x02\0\x10x".repeat(block_count));
        let peak_bytes = measure_peak_memory("zstd", &frame, MAX_BODY_BYTES).await;
        assert_eq!(peak_bytes >> 20, expected_mebibytes);
    }

    // A 16 MiB window, and five uncompressed bytes.
    let peak_bytes = measure_peak_memory("br", b"\x0f\x02\x80hello", MAX_BODY_BYTES).await;
    assert_eq!(peak_bytes, UNCOUNTED_BYTES);
    assert!(measure_peak_memory("br", BROTLI_BOMB, MAX_BODY_BYTES).await > 16 << 20);
}

#[tokio::test]
async fn small_size_limit_narrows_brotli_window() {
    assert!(measure_peak_memory("br", BROTLI_BOMB, 64 << 10).await < 1 << 20);
}

#[test]
fn brotli_is_decoded_on_blocking_thread() {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(1).build();
    runtime.unwrap().block_on(async {
        let client = create_client("br", BROTLI_BOMB, MAX_BODY_BYTES);
        let mut stream = client.get(URL).stream().await.unwrap();
        // Occupies the only blocking thread until `sender` is dropped.
        let (sender, receiver) = mpsc::channel::<()>();
        spawn_blocking(move || receiver.recv());
        let mut chunk = pin!(stream.chunk());
        for _ in 0..100 {
            assert!(chunk.as_mut().now_or_never().is_none());
            yield_now().await;
        }
        drop(sender);
        assert!(chunk.await.unwrap().is_some());
    });
}

#[tokio::test]
async fn input_without_output_is_read_in_steps() {
    for (coding, prefix, filler) in [
        ("deflate", &b""[..], &b"\0\0\0\xff\xff"[..]),
        ("deflate", b"\x03\0", b"\0\0\0\0\0\0\0\0"),
        ("zstd", b"\x28\xb5\x2f\xfd\0\0", b"\0\0\0"),
        ("zstd", b"", b"\x50\x2a\x4d\x18\0\0\0\0"),
    ] {
        // The outer gzip makes the response so small that no poll has to wait for the network.
        let body = encode_gzip(&[prefix, &filler.repeat(1 << 20)].concat());
        let client = create_client(&format!("{coding}, gzip"), &body, MAX_BODY_BYTES);
        let mut stream = client.get(URL).stream().await.unwrap();
        let (mut chunk, mut poll_count) = (pin!(stream.chunk()), 0);
        let result = poll_fn(|cx| {
            poll_count += 1;
            chunk.as_mut().poll(cx)
        })
        .await;
        // A step that returned `Pending` without waking the task would end in a timeout.
        assert!(!result.is_err_and(|error| error.kind() == ErrorKind::Timeout));
        assert!(poll_count > 10, "{coding}: {poll_count} polls");
    }
}

#[tokio::test(start_paused = true)]
async fn declared_length_counts_against_size_limit_only_without_decoding() {
    let client = create_client("gzip", &encode_gzip(b"hello"), 5);
    assert_eq!(client.get(URL).send().await.unwrap().text(), "hello");

    // No body arrives, so only the declared length can exceed the limit.
    let head = "HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: 6\r\n\r\n";
    let client = create_fixed_response_network(head).client();
    let request = client.build().unwrap().get(URL).max_response_bytes(5);
    assert_error_kind(request.without_decoding().send().await, ErrorKind::TooLarge);
}

/// Reads until the body ends or fails, and returns the decoder's largest memory use between chunks.
async fn measure_peak_memory(coding: &str, body: &[u8], max_bytes: usize) -> usize {
    let client = create_client(coding, body, max_bytes);
    let (mut stream, mut peak_bytes) = (client.get(URL).stream().await.unwrap(), None);
    while let Ok(Some(_)) = stream.chunk().await {
        peak_bytes = peak_bytes.max(Some(client.stats().body_bytes));
    }
    UNCOUNTED_BYTES + peak_bytes.expect("the body has at least one chunk")
}

fn create_client(coding: &str, body: &[u8], max_bytes: usize) -> Client {
    let response = encode_response(&[&format!("content-encoding: {coding}")], body);
    let builder = create_fixed_response_network(response).client();
    builder.max_response_bytes(max_bytes).build().unwrap()
}
