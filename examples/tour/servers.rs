//! The tour's own HTTPS agent, blocked listener and resolver, all on loopback.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use egress_guard::http::{Request, Response};
use egress_guard::{Bytes, Lookup, Resolve};
use futures_util::stream;
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
#[cfg(feature = "aws-lc-rs")]
use rustls::crypto::aws_lc_rs as backend;
#[cfg(not(feature = "aws-lc-rs"))]
use rustls::crypto::ring as backend;
use rustls_pki_types::PrivateKeyDer;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub const AGENT_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Starts the agent, and returns its port and certificate.
pub async fn start_agent() -> Result<(u16, String), Box<dyn Error>> {
    let names = ["agent.test".to_owned(), "rebinding.test".to_owned()];
    let certified_key = rcgen::generate_simple_self_signed(names)?;
    let key = PrivateKeyDer::Pkcs8(certified_key.signing_key.serialize_der().into());
    #[allow(
        deprecated,
        reason = "rustls warns that ring has no post-quantum key exchange"
    )]
    let provider = backend::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certified_key.cert.der().clone()], key)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));

    let listener = TcpListener::bind((AGENT_ADDRESS, 0)).await?;
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            tokio::spawn(async move {
                let stream = TokioIo::new(handshake.await.ok()?);
                let connection =
                    http1::Builder::new().serve_connection(stream, service_fn(handle_request));
                connection.await.ok()
            });
        }
    });
    Ok((port, certified_key.cert.pem()))
}

async fn handle_request(
    request: Request<Incoming>,
) -> egress_guard::http::Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
    let create_body = |bytes: Vec<u8>| Full::from(bytes).boxed_unsync();
    let response = Response::builder();
    match request.uri().path() {
        "/redirect" => response
            .status(307)
            .header("location", "/")
            .body(create_body(Vec::new())),
        "/large" => response.body(create_body(vec![b'x'; 1 << 20])),
        "/slow" => {
            let frames = stream::unfold(0, async |frame_count| {
                tokio::time::sleep(Duration::from_millis(100)).await;
                (frame_count < 50).then(|| (Ok(Frame::data(Bytes::from("."))), frame_count + 1))
            });
            response.body(StreamBody::new(frames).boxed_unsync())
        }
        _ => response.body(create_body(br#"{"reply":"Hello from the agent."}"#.into())),
    }
}

/// Binds a listener on another loopback address. It represents an internal service.
pub fn bind_blocked_listener(port: u16) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind((Ipv4Addr::new(127, 0, 0, 2), port))
        .or_else(|_| std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, port)))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// `agent.test` resolves to the agent. `rebinding.test` does so once, and then to
/// `blocked_address`.
pub struct MockResolver {
    pub blocked_address: IpAddr,
    pub rebinding_lookup_count: AtomicUsize,
}

impl Resolve for MockResolver {
    async fn resolve(&self, name: &str) -> io::Result<Lookup> {
        let is_rebound = name == "rebinding.test"
            && self.rebinding_lookup_count.fetch_add(1, Ordering::Relaxed) > 0;
        let address = if is_rebound {
            self.blocked_address
        } else {
            AGENT_ADDRESS
        };
        Ok(Lookup::new([address], Duration::ZERO))
    }
}
