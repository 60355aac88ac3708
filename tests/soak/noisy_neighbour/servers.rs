//! The servers and names of healthy and noisy tenants.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use egress_guard::ClientBuilder;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::support::loopback::{ALLOWED_IP, LoopbackFixture, Server};
use crate::support::nameserver::Answer;
use crate::support::{
    OK_RESPONSE, encode_gzip, encode_response, read_request, read_until_closed, write_and_flush,
};

pub const LARGE_RESPONSE_BYTES: usize = 256 << 10;
pub const ECHOED_CHARACTER: &str = "a";

pub struct MockServers {
    loopback: LoopbackFixture,
    port: u16,
    /// The port of the [`list_unresponsive_addresses`].
    unresponsive_port: u16,
    _black_holes: Vec<TcpListener>,
    connections: Arc<AtomicUsize>,
    hosts: AtomicUsize,
}

impl MockServers {
    pub async fn start() -> Self {
        let (loopback, connections) = (LoopbackFixture::new().await, Arc::default());
        for host in ["good", "dead", "costly", "agent"] {
            let name = format!("{host}.{DOMAIN}");
            loopback.dns.set_addresses(&name, &[ALLOWED_IP], TTL);
        }

        let config = loopback
            .authority
            .issue_leaf(&[&format!("*.{DOMAIN}")])
            .to_server_config();
        let (tls, responses) = (
            TlsAcceptor::from(Arc::new(config)),
            Arc::new(CannedResponses::new()),
        );
        let handler = move |socket| serve_http1(socket, tls.clone(), responses.clone());
        let port = spawn_counting_server((ALLOWED_IP, 0).into(), &connections, handler).await;

        let (mut unresponsive_port, mut black_holes) = (0, Vec::new());
        for (index, ip) in list_unresponsive_addresses().enumerate() {
            let address = SocketAddr::new(ip, unresponsive_port);
            if index % 2 == 0 {
                let stall = |mut socket| async move { read_until_closed(&mut socket).await };
                unresponsive_port = spawn_counting_server(address, &connections, stall).await;
            } else {
                black_holes.push(bind_black_hole(address));
            }
        }
        Self {
            loopback,
            port,
            unresponsive_port,
            _black_holes: black_holes,
            connections,
            hosts: 0.into(),
        }
    }

    pub fn client(&self) -> ClientBuilder {
        let policy = list_unresponsive_addresses()
            .fold(LoopbackFixture::create_policy(), |policy, ip| {
                policy.allow(ip.into())
            });
        self.loopback.client_builder().policy(policy)
    }

    pub fn format_url(&self, host: &str, path: &str) -> String {
        format!("https://{host}.{DOMAIN}:{}/{path}", self.port)
    }

    pub fn register_many_address_url(&self) -> String {
        let host = self.register_host(Answer::Addresses(
            list_unresponsive_addresses().collect(),
            TTL,
        ));
        format!("https://{host}.{DOMAIN}:{}/", self.unresponsive_port)
    }

    pub fn register_resolvable_host(&self) -> String {
        self.register_host(Answer::Addresses(vec![ALLOWED_IP], TTL))
    }

    pub fn register_unanswered_host(&self) -> String {
        self.register_host(Answer::NoResponse)
    }

    /// How many descriptors the servers hold for connections that they have accepted.
    pub fn open_connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    fn register_host(&self, answer: Answer) -> String {
        let host = format!("h{}", self.hosts.fetch_add(1, Relaxed));
        (self.loopback.dns).set_answer_for_both_families(&format!("{host}.{DOMAIN}"), answer);
        host
    }
}

/// Returns the port.
async fn spawn_counting_server<F: Future<Output: Send> + Send + 'static>(
    address: SocketAddr,
    connections: &Arc<AtomicUsize>,
    handler: impl Fn(TcpStream) -> F + Send + 'static,
) -> u16 {
    let connections = connections.clone();
    let counted = move |socket| {
        connections.fetch_add(1, Relaxed);
        let (connection, connections) = (handler(socket), connections.clone());
        async move {
            connection.await;
            connections.fetch_sub(1, Relaxed);
        }
    };
    Server::start_tcp(address, counted).await.address.port()
}

/// Nothing is accepted, so once two connections are waiting the kernel drops every further SYN.
fn bind_black_hole(address: SocketAddr) -> TcpListener {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(address).unwrap();
    socket.listen(1).unwrap()
}

/// Half of them never answer the TLS handshake, and half are black holes.
fn list_unresponsive_addresses() -> impl Iterator<Item = IpAddr> {
    (1..=32).map(|n| IpAddr::from([127, 0, 1, n]))
}

async fn serve_http1(
    socket: TcpStream,
    tls: TlsAcceptor,
    responses: Arc<CannedResponses>,
) -> Option<()> {
    let mut stream = BufReader::new(tls.accept(socket).await.ok()?);
    loop {
        let request = read_request(&mut stream).await?;
        let response = match request.split(' ').nth(1)? {
            "/small" => OK_RESPONSE,
            "/large" => &responses.large,
            "/hang" => b"",
            "/inflate" => &responses.inflating,
            "/empty" => &responses.empty_blocks,
            "/brotli" => &responses.brotli_bomb,
            "/echo" => &responses.echo,
            path => panic!("unknown path {path}"),
        };
        write_and_flush(&mut stream, response).await?;
    }
}

struct CannedResponses {
    large: Vec<u8>,
    /// Just under the default size limit once decompressed. Like `empty_blocks`, it never ends.
    inflating: Vec<u8>,
    empty_blocks: Vec<u8>,
    brotli_bomb: Vec<u8>,
    echo: Vec<u8>,
}

impl CannedResponses {
    fn new() -> Self {
        let unterminated = |coding: &str, body: &[u8]| {
            let head = format!("HTTP/1.1 200 OK\r\ncontent-encoding: {coding}\r\n\r\n");
            [head.as_bytes(), body].concat()
        };
        let notes = ECHOED_CHARACTER.repeat(65_000);
        let echo = format!(r#"{{"reply":"hi","notes":"{notes}"}}"#);
        Self {
            large: encode_response(
                &["content-encoding: gzip"],
                &encode_gzip(&vec![b'x'; LARGE_RESPONSE_BYTES]),
            ),
            inflating: unterminated("gzip", &encode_gzip(&vec![0; (1 << 20) - 1]).repeat(8)),
            empty_blocks: unterminated("deflate", &EMPTY_DEFLATE_BLOCKS.repeat(3 << 20)),
            brotli_bomb: encode_response(&["content-encoding: br"], BROTLI_BOMB),
            echo: encode_response(&["content-type: application/json"], echo.as_bytes()),
        }
    }
}

const DOMAIN: &str = "noise.test";
const TTL: u32 = 30;
/// Four blocks of ten bits, each with fixed codes and nothing but its end.
const EMPTY_DEFLATE_BLOCKS: &[u8] = b"\x02\x08\x20\x80\x00";
/// 16 MiB of zeros, with a window of that size.
const BROTLI_BOMB: &[u8] = b"\xcf\xff\xff\x7f\x00\x24\x00\xe2\xb1\x40\x72\xef\xff\x07";
