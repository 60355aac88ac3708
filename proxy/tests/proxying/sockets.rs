//! Plain sockets: a client that sends exactly what it is given, and small servers.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

/// How long a test waits for something that must happen.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct RawResponse {
    pub status: u16,
    pub head: String,
    pub stream: TcpStream,
}

impl RawResponse {
    pub fn read(mut stream: TcpStream) -> Self {
        let head = read_head(&mut stream).unwrap();
        let status = head[9..12].parse().unwrap();
        Self {
            status,
            head,
            stream,
        }
    }

    pub fn read_text(&mut self) -> String {
        String::from_utf8(read_body(&mut self.stream, &self.head).unwrap()).unwrap()
    }
}

pub fn connect_and_write(address: SocketAddr, bytes: impl AsRef<[u8]>) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.write_all(bytes.as_ref()).unwrap();
    stream
}

pub fn send_raw_request(address: SocketAddr, bytes: impl AsRef<[u8]>) -> RawResponse {
    RawResponse::read(connect_and_write(address, bytes))
}

pub fn read_head(stream: &mut impl Read) -> io::Result<String> {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}

/// As many bytes as `head` declares.
pub fn read_body(stream: &mut impl Read, head: &str) -> io::Result<Vec<u8>> {
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body)?;
    Ok(body)
}

pub fn start_tcp_server(
    handler: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, handler) = (listener.local_addr().unwrap(), Arc::new(handler));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handler = handler.clone();
            stream.set_nodelay(true).ok();
            thread::spawn(move || handler(stream));
        }
    });
    address
}

/// Echoes its input, and writes `bye` after end of file.
pub fn start_echo_server() -> SocketAddr {
    start_tcp_server(|stream| {
        io::copy(&mut &stream, &mut &stream)?;
        (&stream).write_all(b"bye")
    })
}

/// Sends `response` for every request, and passes each raw request to the returned channel.
pub fn start_mock_server(response: &str) -> (SocketAddr, Receiver<String>) {
    let ((sender, requests), response) = (channel(), response.to_owned());
    let address = start_tcp_server(move |mut stream| {
        loop {
            let head = read_head(&mut stream)?;
            let body = read_body(&mut stream, &head)?;
            sender.send(head + &String::from_utf8_lossy(&body)).ok();
            stream.write_all(response.as_bytes())?;
        }
    });
    (address, requests)
}

pub fn is_echoing(mut stream: &TcpStream) -> bool {
    let mut received = [0; 4];
    stream.write_all(b"ping").is_ok()
        && stream.read_exact(&mut received).is_ok()
        && received == *b"ping"
}

/// Sends `bytes` and the end of input, and returns all bytes received.
pub fn send_and_read_to_end(mut stream: &TcpStream, bytes: &[u8]) -> Vec<u8> {
    let mut received = Vec::new();
    thread::scope(|scope| {
        scope.spawn(move || {
            stream
                .write_all(bytes)
                .and_then(|()| stream.shutdown(Shutdown::Write))
        });
        stream.read_to_end(&mut received).unwrap();
    });
    received
}

pub fn is_reset(mut stream: &TcpStream) -> bool {
    let ended = io::copy(&mut stream, &mut io::sink());
    ended.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset)
}

/// Waits for a change in another process that has no event to wait on.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < TEST_TIMEOUT,
            "the condition was not met within TEST_TIMEOUT"
        );
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn generate_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub const HELLO_RESPONSE: &str = "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello";
