//! Shared test helpers. Addresses that are not loopback go only to the in-memory network.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::future::{Ready, ready};
use std::io::Write;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use egress_guard::testing::Network;
use egress_guard::{Bytes, Error, ErrorKind};
use flate2::Compression;
use flate2::write::GzEncoder;
use http::{Request, Response};
use proptest::test_runner::{Config, FileFailurePersistence, RngSeed};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub mod loopback;
pub mod nameserver;
pub mod oracle;
pub mod pki;
pub mod process;

pub const URL: &str = "https://a.example/";
pub const PUBLIC_IP: &str = "45.9.0.1";
pub const PUBLIC_IP_2: &str = "45.9.0.2";
pub const PRIVATE_IP: &str = "10.0.0.1";
pub const OK_RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
pub const CHUNKED_HEAD: &[u8] = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";

pub fn parse_ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Unwraps the error, and checks its kind.
#[track_caller]
pub fn assert_error_kind<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind) -> Error {
    let error = result.expect_err("expected an error");
    assert_eq!(error.kind(), kind, "{error:?}");
    error
}

/// A shared list that servers append to and tests read.
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    pub fn to_vec(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    #[track_caller]
    pub fn last(&self) -> T {
        self.to_vec().pop().expect("the log is empty")
    }
}

impl Log<Request<Bytes>> {
    /// A handler that responds with `handler`, and adds each request to this log.
    pub fn create_recording_handler<A: Fn(&Request<Bytes>) -> Response<Bytes>>(
        &self,
        handler: A,
    ) -> impl Fn(Request<Bytes>) -> Ready<Response<Bytes>> + use<A> {
        let requests = self.clone();
        move |request| {
            let response = handler(&request);
            requests.push(request);
            ready(response)
        }
    }
}

/// Collects a tracing subscriber's output.
impl Write for Log<String> {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Serves `name` with `handler`, and logs the requests.
pub fn start_mock_server(
    network: &Network,
    name: &str,
    handler: impl Fn(&Request<Bytes>) -> Response<Bytes> + Send + Sync + 'static,
) -> Log<Request<Bytes>> {
    let log = Log::new();
    network.host(name, log.create_recording_handler(handler));
    log
}

pub fn build_response(status: u16, body: impl Into<Bytes>) -> Response<Bytes> {
    let response = Response::builder().status(status);
    response.body(body.into()).unwrap()
}

pub fn respond_ok<T>(_: &T) -> Response<Bytes> {
    build_response(200, "ok")
}

pub fn build_redirect(status: u16, location: impl AsRef<[u8]>) -> Response<Bytes> {
    let response = Response::builder().status(status);
    let response = response.header("location", location.as_ref());
    response.body(Bytes::new()).unwrap()
}

/// A network on which `a.example` is at [`PUBLIC_IP`], with no server yet.
pub fn create_network() -> Network {
    let network = Network::new();
    network.dns("a.example", [parse_ip(PUBLIC_IP)]);
    network
}

/// `a.example` answers every request with these bytes, and keeps the connection open.
pub fn create_fixed_response_network(bytes: impl Into<Vec<u8>>) -> Network {
    let (network, bytes) = (create_network(), Bytes::from(bytes.into()));
    network.serve_raw(parse_ip(PUBLIC_IP), move |stream| {
        serve_fixed_response(stream, bytes.clone())
    });
    network
}

/// `a.example` answers one request with these bytes, then drops the connection.
pub fn create_single_response_network(bytes: impl Into<Vec<u8>>) -> Network {
    let (network, bytes) = (create_network(), Bytes::from(bytes.into()));
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let bytes = bytes.clone();
        async move {
            read_request(&mut stream).await?;
            write_and_flush(&mut stream, &bytes).await
        }
    });
    network
}

/// `a.example` sends `prefix`, then `chunk` after every `interval`, up to `count` times.
pub fn create_slow_body_network(
    prefix: &[u8],
    chunk: &[u8],
    interval: Duration,
    count: usize,
) -> Network {
    let (network, script) = (
        create_network(),
        SlowBodyScript::new(prefix, chunk, interval, count),
    );
    network.serve_raw(parse_ip(PUBLIC_IP), move |stream| {
        script.clone().serve(stream)
    });
    network
}

/// The script that [`create_slow_body_network`] serves.
pub struct SlowBodyScript {
    prefix: Vec<u8>,
    chunk: Vec<u8>,
    interval: Duration,
    count: usize,
}

impl SlowBodyScript {
    pub fn new(prefix: &[u8], chunk: &[u8], interval: Duration, count: usize) -> Arc<Self> {
        let (prefix, chunk) = (prefix.to_vec(), chunk.to_vec());
        Arc::new(Self {
            prefix,
            chunk,
            interval,
            count,
        })
    }

    pub async fn serve(
        self: Arc<Self>,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Option<()> {
        read_request(&mut stream).await?;
        write_and_flush(&mut stream, &self.prefix).await?;
        for _ in 0..self.count {
            tokio::time::sleep(self.interval).await;
            write_and_flush(&mut stream, &self.chunk).await?;
        }
        read_until_closed(&mut stream).await;
        Some(())
    }
}

pub async fn serve_fixed_response(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    response: Bytes,
) -> Option<()> {
    loop {
        read_request(&mut stream).await?;
        write_and_flush(&mut stream, &response).await?;
    }
}

/// Answers one request with its own bytes.
pub async fn serve_echo(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<()> {
    let request = read_request(&mut stream).await?;
    write_and_flush(&mut stream, &encode_response(&[], request.as_bytes())).await
}

pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> Option<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.ok()?);
    }
    String::from_utf8(head).ok()
}

/// Reads a request's head, and its body if it has a `content-length`.
pub async fn read_request(stream: &mut (impl AsyncRead + Unpin)) -> Option<String> {
    let head = read_head(stream).await?;
    let lower = head.to_lowercase();
    let length = lower
        .lines()
        .find_map(|l| l.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body).await.ok()?;
    Some(head + &String::from_utf8_lossy(&body))
}

pub async fn write_and_flush(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Option<()> {
    stream.write_all(bytes).await.ok()?;
    stream.flush().await.ok()
}

pub async fn read_until_closed(stream: &mut (impl AsyncRead + Unpin)) {
    tokio::io::copy(stream, &mut tokio::io::sink()).await.ok();
}

/// Encodes a 200 response with the `headers` lines, a `content-length` and `body`.
pub fn encode_response(headers: &[&str], body: &[u8]) -> Vec<u8> {
    let lines: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
    let length = body.len();
    let head = format!("HTTP/1.1 200 OK\r\n{lines}content-length: {length}\r\n\r\n");
    [head.as_bytes(), body].concat()
}

pub fn encode_chunk(data: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()
}

pub fn encode_gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// A request body of unknown length.
pub fn create_streaming_body(chunks: impl IntoIterator<Item = &'static str>) -> egress_guard::Body {
    let frame = |chunk| Ok::<_, std::io::Error>(http_body::Frame::data(Bytes::from(chunk)));
    let frames: Vec<_> = chunks.into_iter().map(frame).collect();
    let frames = futures_util::stream::iter(frames);
    egress_guard::Body::stream(http_body_util::StreamBody::new(frames))
}

/// Runs `test` under paused time, for tests that cannot be `async` themselves.
pub fn block_on_paused<T>(test: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build();
    runtime.unwrap().block_on(test)
}

/// Returns a seeded configuration that saves failing cases in `file`.
pub fn create_proptest_config(cases: u32, file: &'static str) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: Some(Box::new(FileFailurePersistence::Direct(file))),
        ..Config::default()
    }
}
