//! Request bodies that fail, and servers that answer before they have read one.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use egress_guard::{Body, Bytes, Delivery, ErrorKind};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use http_body::{Frame, SizeHint};
use http_body_util::StreamBody;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::helpers::*;

const LARGE_BODY_SIZE: usize = 1 << 20;

struct ChunkBody(Option<u64>, BoxStream<'static, io::Result<Bytes>>);

impl http_body::Body for ChunkBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.1.poll_next_unpin(cx).map_ok(Frame::data)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.map(SizeHint::with_exact).unwrap_or_default()
    }
}

fn create_body(
    declared: Option<usize>,
    chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Body {
    Body::stream(ChunkBody(
        declared.map(|length| length as u64),
        chunks.boxed(),
    ))
}

fn create_ready_chunks(count: usize, size: usize) -> impl Stream<Item = io::Result<Bytes>> {
    stream::repeat_with(move || Ok(vec![b'x'; size].into())).take(count)
}

/// Returns a 1 MiB body of each kind.
fn create_large_bodies() -> [Body; 3] {
    let chunks = || create_ready_chunks(64, LARGE_BODY_SIZE / 64);
    [
        vec![b'x'; LARGE_BODY_SIZE].into(),
        create_body(Some(LARGE_BODY_SIZE), chunks()),
        create_body(None, chunks()),
    ]
}

/// Sends `raw_response` after the request head. After 1 s it reads the body, and reports the count
/// of `x` bytes.
fn create_early_response_network(
    raw_response: Vec<u8>,
) -> (Network, mpsc::UnboundedReceiver<usize>) {
    let (network, (count_sender, count_receiver)) = (create_network(), mpsc::unbounded_channel());
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let (raw_response, count_sender) = (raw_response.clone(), count_sender.clone());
        async move {
            read_head(&mut stream).await?;
            write_and_flush(&mut stream, &raw_response).await?;
            sleep(secs(1)).await;
            let mut rest = Vec::new();
            stream.read_to_end(&mut rest).await.ok();
            count_sender
                .send(rest.iter().filter(|&&byte| byte == b'x').count())
                .ok()
        }
    });
    (network, count_receiver)
}

#[tokio::test(start_paused = true)]
async fn early_success_does_not_truncate_upload() {
    for raw_response in [
        OK_RESPONSE.to_vec(),
        b"HTTP/1.1 204 No Content\r\n\r\n".to_vec(),
        encode_response(&["connection: close"], b"ok"),
        [CHUNKED_HEAD, &encode_chunk(b"ok"), &encode_chunk(b"")].concat(),
    ] {
        let (network, mut count_receiver) = create_early_response_network(raw_response);
        let client = network.client().build().unwrap();
        for body in create_large_bodies() {
            let response = client.post(URL).body(body).send().await.unwrap();
            assert!(!response.receipt().hops[0].upload_was_cut_short);
            // Over HTTP/1.1, the server could parse unread body bytes as the next request.
            assert_eq!(client.stats().idle_connections, select_by_version(0, 1));
            assert_eq!(count_receiver.recv().await, Some(LARGE_BODY_SIZE));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn upload_completes_when_caller_reads_only_status() {
    let (network, mut count_receiver) = create_early_response_network(OK_RESPONSE.to_vec());
    let client = network.client().build().unwrap();
    for body in create_large_bodies() {
        let status = client.post(URL).body(body).stream().await.unwrap().status();
        assert_eq!(
            (status.as_u16(), count_receiver.recv().await),
            (200, Some(LARGE_BODY_SIZE))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn streaming_upload_can_wait_for_streaming_response() {
    let (network, mut count_receiver) = create_early_response_network(
        [CHUNKED_HEAD, &encode_chunk(b"go"), &encode_chunk(b"")].concat(),
    );
    let (trigger, trigger_receiver) = tokio::sync::oneshot::channel();
    let chunks = stream::once(trigger_receiver).flat_map(|_| create_ready_chunks(3, 1));
    let request = network.client().build().unwrap().post(URL);
    let mut response = request
        .body(create_body(None, chunks))
        .stream()
        .await
        .unwrap();

    assert_eq!(response.chunk().await.unwrap().unwrap(), "go");
    trigger.send(()).unwrap();
    assert_eq!(response.chunk().await.unwrap(), None);
    assert_eq!(count_receiver.recv().await, Some(3));
}

#[tokio::test(start_paused = true)]
async fn incomplete_upload_after_success_is_error_with_status() {
    for (closes, kind) in [(true, ErrorKind::Protocol), (false, ErrorKind::Timeout)] {
        let network = create_network();
        network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| async move {
            read_head(&mut stream).await?;
            write_and_flush(&mut stream, OK_RESPONSE).await?;
            sleep(secs(if closes { 1 } else { 100 })).await;
            Some(())
        });
        let client = network.client().build().unwrap();
        for body in create_large_bodies() {
            let error = assert_error_kind(client.post(URL).body(body).send().await, kind);
            assert_eq!(error.status().unwrap(), 200);
            assert!(error.upload_was_cut_short() && error.delivery() == Delivery::Responded);
            assert!(
                error.to_string().contains("only part of the request"),
                "{error}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn early_rejection_stops_upload_before_response_body_ends() {
    let head = b"HTTP/1.1 413 Too Large\r\ncontent-length: 2\r\n\r\n";
    let (network, mut count_receiver) = create_early_response_network(head.to_vec());
    let client = network.client().build().unwrap();
    for body in create_large_bodies() {
        let error = assert_error_kind(client.post(URL).body(body).send().await, ErrorKind::Timeout);
        assert_eq!(error.status().unwrap(), 413);
        assert!(count_receiver.recv().await.unwrap() < LARGE_BODY_SIZE / 4);
    }
}

#[tokio::test]
async fn early_rejection_takes_precedence_over_broken_pipe() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_tls_server(async |mut stream| {
        read_head(&mut stream).await?;
        write_and_flush(
            &mut stream,
            b"HTTP/1.1 413 Too Large\r\ncontent-length: 2\r\n\r\nno",
        )
        .await
    });
    let server = server.await;
    let client = loopback.client_builder().build().unwrap();
    let body = Bytes::from(vec![0; 8 << 20]);
    for _ in 0..10 {
        let response = client
            .post(server.url())
            .body(body.clone())
            .send()
            .await
            .unwrap();
        assert_eq!((response.status().as_u16(), &*response.text()), (413, "no"));
    }
}

#[tokio::test(start_paused = true)]
async fn early_rejection_is_read_after_failed_write() {
    let (network, (stream_sender, mut stream_receiver)) =
        (create_network(), tokio::sync::mpsc::channel(1));
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let stream_sender = stream_sender.clone();
        async move {
            read_head(&mut stream).await?;
            stream_sender.send(stream).await.ok()
        }
    });
    // The body stream makes the server respond and close, between hyper's read and its write.
    let frame = futures_util::stream::once(async move {
        let mut stream = stream_receiver.recv().await.unwrap();
        write_and_flush(
            &mut stream,
            b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n",
        )
        .await;
        Ok::<_, std::io::Error>(Frame::data(Bytes::from("more")))
    });
    let request = network.client().build().unwrap().post(URL);
    let response = request
        .body(Body::stream(StreamBody::new(frame)))
        .send()
        .await;
    assert_eq!(response.unwrap().status(), 413);
}

#[tokio::test(start_paused = true)]
async fn streaming_body_must_match_declared_length() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    let post = |declared| {
        let chunks = stream::iter(["ab", "c", ""]).map(|text| Ok(text.into()));
        client
            .post(URL)
            .body(create_body(Some(declared), chunks))
            .send()
    };
    for wrong_length in [0, 1, 2, 4] {
        assert_error_kind(post(wrong_length).await, ErrorKind::InvalidRequest);
    }
    post(3).await.unwrap();
    assert_eq!(requests.len(), 1);
    assert_eq!(requests.last().headers()["content-length"], "3");
}

#[tokio::test(start_paused = true)]
async fn body_failing_after_last_byte_is_error_and_never_completes() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    for (length, is_declared) in [(0, true), (3, true), (3, false)] {
        for pause in [None, Some(secs(1))] {
            let failure = stream::once(async move {
                if let Some(pause) = pause {
                    sleep(pause).await;
                }
                Err(io::Error::other("bad checksum"))
            });
            let body = create_body(
                is_declared.then_some(length),
                create_ready_chunks(length, 1).chain(failure),
            );
            assert_error_kind(
                client.post(URL).body(body).send().await,
                ErrorKind::InvalidRequest,
            );
        }
    }
    sleep(secs(1)).await;
    assert_eq!(requests.len(), 0);
}

/// The counts straddle tokio's task budget, so the failure meets every state of it.
#[tokio::test(start_paused = true)]
async fn upload_failure_at_any_frame_affects_only_its_request() {
    let network = Network::new();
    start_mock_server(&network, "a.example", respond_ok);
    network.host("slow.example", async |request| {
        sleep(secs(1)).await;
        respond_ok(&request)
    });
    let client = network.client().build().unwrap();
    for frames in 0..300 {
        let waiting = tokio::spawn(client.tenant("b").get("https://slow.example/").send());
        sleep(ms(100)).await;
        let complete_upload = client
            .post(URL)
            .body(create_body(None, create_ready_chunks(frames, 1)))
            .send();
        tokio::spawn(complete_upload).await.unwrap().unwrap();

        let failure = stream::iter([Err(io::Error::other("a's secret"))]);
        let failing = client.tenant("a").post(URL);
        let failing = failing.body(create_body(
            None,
            create_ready_chunks(frames, 1).chain(failure),
        ));
        let error = tokio::spawn(failing.send()).await.unwrap().unwrap_err();
        assert_eq!(
            std::error::Error::source(&error).unwrap().to_string(),
            "a's secret"
        );
        assert_eq!(waiting.await.unwrap().unwrap().text(), "ok");
    }
}

#[tokio::test(start_paused = true)]
async fn stream_is_returned_after_upload_before_response_body() {
    let (network, _count_receiver) =
        create_early_response_network(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n".to_vec());
    let request = network.client().build().unwrap().post(URL);
    let mut response = request
        .body(vec![0; LARGE_BODY_SIZE])
        .stream()
        .await
        .unwrap();
    let error = assert_error_kind(response.chunk().await, ErrorKind::Timeout);
    assert!(!error.upload_was_cut_short());
}

#[tokio::test(start_paused = true)]
async fn progressing_upload_does_not_trigger_read_timeout() {
    let network = Network::new();
    start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().read_timeout(secs(3)).build().unwrap();
    let chunks = create_ready_chunks(5, 1).then(async |chunk| {
        sleep(secs(2)).await;
        chunk
    });
    client
        .post(URL)
        .body(create_body(None, chunks))
        .send()
        .await
        .unwrap();
}
