//! Servers on loopback sockets, and clients that use only the test's nameserver.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use egress_guard::{Bytes, Client, ClientBuilder, Policy};
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::nameserver::Nameserver;
use super::pki::CertificateAuthority;
use super::{Log, OK_RESPONSE, serve_fixed_response};

/// The one address that [`LoopbackFixture::client_builder`] allows.
pub const ALLOWED_IP: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// A loopback address that the test policy blocks, as it would an internal one.
pub const BLOCKED_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));

/// A nameserver that resolves `a.test` to [`ALLOWED_IP`], and a certificate authority.
pub struct LoopbackFixture {
    pub dns: Nameserver,
    pub authority: CertificateAuthority,
}

impl LoopbackFixture {
    pub async fn new() -> Self {
        let dns = Nameserver::start().await;
        dns.set_addresses("a.test", &[ALLOWED_IP], 0);
        let authority = CertificateAuthority::new("test root");
        Self { dns, authority }
    }

    pub fn create_policy() -> Policy {
        Policy::default().allow(ALLOWED_IP.into())
    }

    pub fn client_builder(&self) -> ClientBuilder {
        Client::builder()
            .policy(Self::create_policy())
            .nameservers([self.dns.address])
            .tls(self.authority.tls_config_builder().build().unwrap())
    }

    pub fn create_server_config(&self) -> ServerConfig {
        self.authority.issue_leaf(&["a.test"]).to_server_config()
    }

    /// Serves TLS for `a.test`.
    pub async fn start_tls_server<F: Future<Output: Sized> + Send + 'static>(
        &self,
        handler: impl Fn(TlsStream<TcpStream>) -> F + Send + Sync + 'static,
    ) -> Server {
        Server::start_tls(self.create_server_config(), handler).await
    }

    pub async fn start_ok_server(&self) -> Server {
        self.start_tls_server(|stream| serve_fixed_response(stream, Bytes::from(OK_RESPONSE)))
            .await
    }
}

pub struct Server {
    pub address: SocketAddr,
    /// The source address of each connection.
    pub accepted: Log<SocketAddr>,
}

impl Server {
    pub async fn start_tcp<F: Future<Output: Sized> + Send + 'static>(
        address: impl Into<SocketAddr>,
        handler: impl Fn(TcpStream) -> F + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address.into()).await.unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            accepted: Log::new(),
        };
        let accepted = server.accepted.clone();
        tokio::spawn(async move {
            while let Ok((socket, source)) = listener.accept().await {
                socket.set_nodelay(true).ok();
                accepted.push(source);
                let connection_task = handler(socket);
                tokio::spawn(async move { drop(connection_task.await) });
            }
        });
        server
    }

    pub async fn start_tls<F: Future<Output: Sized> + Send + 'static>(
        config: ServerConfig,
        handler: impl Fn(TlsStream<TcpStream>) -> F + Send + Sync + 'static,
    ) -> Self {
        let (acceptor, handler) = (TlsAcceptor::from(Arc::new(config)), Arc::new(handler));
        Self::start_tcp((ALLOWED_IP, 0), move |socket| {
            let (handshake, handler) = (acceptor.accept(socket), handler.clone());
            async move {
                if let Ok(stream) = handshake.await {
                    handler(stream).await;
                }
            }
        })
        .await
    }

    pub fn url(&self) -> String {
        format!("https://a.test:{}/", self.address.port())
    }

    /// Listens on the same port of [`BLOCKED_IP`].
    pub fn bind_blocked_listener(&self) -> BlockedListener {
        let listener = std::net::TcpListener::bind((BLOCKED_IP, self.address.port())).unwrap();
        listener.set_nonblocking(true).unwrap();
        BlockedListener(listener)
    }
}

pub struct BlockedListener(std::net::TcpListener);

impl BlockedListener {
    #[track_caller]
    pub fn assert_no_connection(&self) {
        assert!(
            self.0.accept().is_err(),
            "the blocked address received a connection"
        );
    }
}
