//! `support`, with clients and servers that speak [`VERSION`].
//!
//! Servers reject any other version, so a client that fell back would fail the tests. Scripts
//! always read and write HTTP/1.1. For HTTP/2, the gateway translates.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use egress_guard::testing::{self, ServerStream};
use egress_guard::{Bytes, ClientBuilder};
use http::{Request, Response, Version};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::VERSION;
use crate::promises::gateway;
pub use crate::support::loopback::{ALLOWED_IP, BLOCKED_IP, Server};
pub use crate::support::*;

/// Returns the argument for [`VERSION`].
pub fn select_by_version<T>(http1: T, http2: T) -> T {
    if is_http2() { http2 } else { http1 }
}

fn is_http2() -> bool {
    VERSION == Version::HTTP_2
}

pub fn apply_version(builder: ClientBuilder) -> ClientBuilder {
    match is_http2() {
        true => builder.offer_http2(),
        false => builder,
    }
}

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// Runs `script` on an HTTP/1.1 connection, or on each stream of an HTTP/2 connection.
pub async fn serve_script<F: Future<Output: Sized> + Send + 'static>(
    connection: impl Duplex + 'static,
    script: impl Fn(Box<dyn Duplex>) -> F,
) {
    match is_http2() {
        true => gateway::serve(connection, move |pipe| script(Box::new(pipe))).await,
        false => drop(script(Box::new(connection)).await),
    }
}

/// Responds to every request with a 200. It borrows `connection`, so a test can cancel it and use
/// the connection.
pub async fn serve_ok_responses(connection: &mut impl Duplex) {
    match is_http2() {
        true => {
            gateway::serve(connection, |pipe| {
                serve_fixed_response(pipe, OK_RESPONSE.into())
            })
            .await
        }
        false => drop(serve_fixed_response(connection, OK_RESPONSE.into()).await),
    }
}

#[derive(Clone)]
pub struct Network(pub testing::Network);

impl Network {
    pub const CLIENT_ADDRESS: IpAddr = testing::Network::CLIENT_ADDRESS;

    pub fn new() -> Self {
        Self(testing::Network::new())
    }

    pub fn client(&self) -> ClientBuilder {
        apply_version(self.0.client())
    }

    pub fn host<F: Future<Output = Response<Bytes>> + Send + 'static>(
        &self,
        name: &str,
        handler: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) {
        self.0.host(name, wrap_with_version_check(handler));
    }

    pub fn serve<F: Future<Output = Response<Bytes>> + Send + 'static>(
        &self,
        address: IpAddr,
        handler: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) {
        self.0.serve(address, wrap_with_version_check(handler));
    }

    pub fn serve_raw<F: Future<Output: Sized> + Send + 'static>(
        &self,
        address: IpAddr,
        script: impl Fn(Box<dyn Duplex>) -> F + Send + Sync + 'static,
    ) {
        let script = Arc::new(script);
        self.serve_connections(address, move |connection| {
            let script = script.clone();
            serve_script(connection, move |stream| script(stream))
        });
    }

    /// Passes the raw connection to `handler`, with no gateway.
    pub fn serve_connections<F: Future<Output: Sized> + Send + 'static>(
        &self,
        address: IpAddr,
        handler: impl Fn(ServerStream) -> F + Send + Sync + 'static,
    ) {
        self.0.serve_raw_http2(address, move |connection| {
            assert_eq!(connection.is_http2(), is_http2());
            handler(connection)
        });
    }
}

impl Deref for Network {
    type Target = testing::Network;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

fn wrap_with_version_check<F>(
    handler: impl Fn(Request<Bytes>) -> F,
) -> impl Fn(Request<Bytes>) -> F {
    move |request| {
        assert_eq!(request.version(), VERSION);
        handler(request)
    }
}

pub struct LoopbackFixture(loopback::LoopbackFixture);

impl LoopbackFixture {
    pub async fn new() -> Self {
        Self(loopback::LoopbackFixture::new().await)
    }

    pub fn client_builder(&self) -> ClientBuilder {
        apply_version(self.0.client_builder())
    }

    pub async fn start_tls_server<F: Future<Output: Sized> + Send + 'static>(
        &self,
        script: impl Fn(Box<dyn Duplex>) -> F + Send + Sync + 'static,
    ) -> Server {
        let script = Arc::new(script);
        serve_connections(self.create_server_config(), move |connection| {
            let script = script.clone();
            serve_script(connection, move |stream| script(stream))
        })
        .await
    }

    pub async fn start_ok_server(&self) -> Server {
        start_ok_server(self.create_server_config()).await
    }
}

impl Deref for LoopbackFixture {
    type Target = loopback::LoopbackFixture;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// Serves TLS on loopback, and passes the raw connection to `handler`, with no gateway.
pub async fn serve_connections<F: Future<Output: Sized> + Send + 'static>(
    mut config: ServerConfig,
    handler: impl Fn(TlsStream<TcpStream>) -> F + Send + Sync + 'static,
) -> Server {
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Server::start_tls(config, move |connection| {
        let protocol = connection.get_ref().1.alpn_protocol();
        assert_eq!(protocol == Some(b"h2"), is_http2());
        handler(connection)
    })
    .await
}

pub async fn start_ok_server(config: ServerConfig) -> Server {
    serve_connections(config, async |mut connection| {
        serve_ok_responses(&mut connection).await
    })
    .await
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

/// A network on which `a.example` is at [`PUBLIC_IP`], with no server yet.
pub fn create_network() -> Network {
    Network(crate::support::create_network())
}

/// `a.example` answers every request with these bytes.
pub fn create_fixed_response_network(bytes: impl Into<Vec<u8>>) -> Network {
    let (network, bytes) = (create_network(), Bytes::from(bytes.into()));
    network.serve_raw(parse_ip(PUBLIC_IP), move |stream| {
        serve_fixed_response(stream, bytes.clone())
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

#[tokio::test]
async fn all_test_servers_negotiate_expected_version() {
    let (network, loopback) = (
        create_fixed_response_network(OK_RESPONSE),
        LoopbackFixture::new().await,
    );
    start_mock_server(&network, "b.example", respond_ok);
    let server = loopback.start_ok_server().await;
    for (client, url) in [
        (network.client(), URL),
        (network.client(), "https://b.example/"),
        (loopback.client_builder(), &server.url()),
    ] {
        let response = client.build().unwrap().get(url).send().await.unwrap();
        assert_eq!((response.version(), &*response.text()), (VERSION, "ok"));
    }
}
