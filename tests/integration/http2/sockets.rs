//! Tests that need real sockets: stale readiness, broken pipes and TLS alerts.

use std::sync::Arc;

use egress_guard::{ErrorKind, Policy};
use futures_util::FutureExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::unconstrained;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::peer::*;
use super::*;

struct LoopbackFixture {
    listener: TcpListener,
    acceptor: TlsAcceptor,
    url: String,
}

impl LoopbackFixture {
    async fn new(requires_client_certificate: bool) -> (Self, Client) {
        let authority = pki::CertificateAuthority::new("root");
        let leaf = authority.issue_leaf(&["127.0.0.1"]);
        let mut config = leaf
            .to_server_config_with_client_auth(requires_client_certificate.then_some(&authority));
        config.alpn_protocols = vec![b"h2".to_vec()];
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        let acceptor = Arc::new(config).into();
        let builder = Client::builder()
            .offer_http2()
            .policy(Policy::default().allow_loopback());
        let client = builder
            .tls(authority.tls_config_builder().build().unwrap())
            .build()
            .unwrap();
        (
            Self {
                listener,
                acceptor,
                url,
            },
            client,
        )
    }

    async fn accept(&self) -> Peer<TlsStream<TcpStream>> {
        let (socket, _) = self.listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        let stream = self.acceptor.accept(socket).await.unwrap();
        Peer::handshake(stream, None).await.unwrap()
    }

    /// Returns a connection that has served one request and has no unread input.
    async fn open_idle_connection(&self, client: &Client) -> Peer<TlsStream<TcpStream>> {
        let request = spawn_request(client.get(&self.url));
        let mut peer = self.accept().await;
        peer.find_frame(HEADERS).await;
        peer.send(&[encode_empty_response(1), encode_ping()].concat())
            .await;
        peer.find_frame(PING).await;
        request.await.unwrap().unwrap();
        peer
    }

    /// Responds to each request on the next two connections, after its first DATA frame.
    async fn serve(self) {
        for _ in 0..2 {
            let mut peer = self.accept().await;
            tokio::spawn(async move {
                while let Some(data) = peer.find_frame(DATA).await {
                    peer.send(&encode_empty_response(data.stream)).await;
                }
            });
        }
    }
}

#[tokio::test]
async fn tls_alert_after_handshake_is_tls_error() {
    let (server, client) = LoopbackFixture::new(true).await;
    let request = spawn_request(client.get(&server.url));
    let (socket, _) = server.listener.accept().await.unwrap();
    // TLS 1.3 refuses a client with no certificate only after the client has finished.
    let _refused = server
        .acceptor
        .accept(socket)
        .into_fallible()
        .await
        .unwrap_err();
    assert!(!assert_error_kind(request.await.unwrap(), ErrorKind::Tls).is_transient());
}

// On other systems, loopback delivery is asynchronous, and a reset discards unread input.
#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore)]
async fn unobserved_close_does_not_fail_request() {
    let (server, client) = LoopbackFixture::new(false).await;
    let (old_peer, request) = (
        server.open_idle_connection(&client).await,
        client.post(&server.url),
    );
    tokio::spawn(server.serve());
    post_with_hook(request, || drop(old_peer)).await.unwrap();
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore)]
async fn broken_pipe_does_not_hide_goaway() {
    let (server, client) = LoopbackFixture::new(false).await;
    let (mut old_peer, url) = (
        server.open_idle_connection(&client).await,
        server.url.clone(),
    );
    let refused = spawn_request(client.post(&url).body("hi"));
    // Closing with this request unread resets the socket.
    old_peer.stream.get_ref().0.peek(&mut [0]).await.unwrap();
    tokio::spawn(server.serve());
    let close = move || {
        old_peer
            .send(&encode_goaway(1, NO_ERROR))
            .now_or_never()
            .unwrap()
    };
    post_with_hook(client.post(&url), close).await.unwrap();
    refused.await.unwrap().unwrap();
}

#[tokio::test]
async fn small_body_shares_tls_record_with_headers() {
    // The larger counts exhaust tokio's task budget, so the connection task needs several polls.
    for requests in [1, 30, 100, 250] {
        let (server, client) = LoopbackFixture::new(false).await;
        let mut peer = server.open_idle_connection(&client).await;
        let post = || client.post(&server.url).body(vec![0; 30]).send();
        let mut posts = Vec::from_iter((0..requests).map(|_| Box::pin(unconstrained(post()))));
        // Each request yields once, so two polls submit it to the connection.
        for post in &mut posts {
            assert!(post.now_or_never().or(post.now_or_never()).is_none());
        }
        let mut header = [0; 5];
        peer.stream.get_ref().0.peek(&mut header).await.unwrap();
        // TLS 1.3 adds 17 bytes to a record, and each frame has a header of 9.
        let mut remaining_bytes = usize::from(u16::from_be_bytes([header[3], header[4]])) - 17;
        let mut kinds = Vec::new();
        while remaining_bytes > 0 {
            let frame = peer.read_frame().await.unwrap();
            remaining_bytes -= 9 + frame.payload.len();
            kinds.push(frame.kind);
        }
        let count = |kind| kinds.iter().filter(|&&it| it == kind).count();
        assert!(count(HEADERS) > 0);
        assert_eq!(count(DATA), count(HEADERS), "of {requests}");
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore)]
async fn connection_with_unread_input_is_closed_without_reset() {
    let (server, client) = LoopbackFixture::new(false).await;
    let mut peer = server.open_idle_connection(&client).await;
    peer.send(&encode_ping()).now_or_never().unwrap();
    drop(client);
    let (mut socket, _) = peer.stream.into_inner();
    let ended = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    ended.expect("a reset would discard what the server has not read");
}
