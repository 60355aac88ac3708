//! Other stacks on the connector, and the client under tower's layers.

use egress_guard::{Bytes, Error, ErrorKind, Phase};
use futures_util::{SinkExt, StreamExt};
use http::{Request, Version};
use http_body_util::{BodyExt, Empty, Full};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio_tungstenite::tungstenite::Message;
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tower::{ServiceBuilder, ServiceExt};

use crate::support::loopback::{BLOCKED_IP, LoopbackFixture, Server};
use crate::support::*;

fn create_h2_server_config(loopback: &LoopbackFixture) -> rustls::ServerConfig {
    let mut config = loopback.create_server_config();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    config
}

/// Returns the kind of the first [`Error`] in the source chain of `error`.
fn find_error_kind(error: &(dyn std::error::Error + 'static)) -> Option<ErrorKind> {
    let mut chain = std::iter::successors(Some(error), |error| error.source());
    chain.find_map(|error| error.downcast_ref().map(Error::kind))
}

#[tokio::test]
async fn connector_serves_hyper_util_over_http1_and_http2() {
    let loopback = LoopbackFixture::new().await;
    let server = Server::start_tls(create_h2_server_config(&loopback), async |stream| {
        let service =
            service_fn(async |_| Ok::<_, Error>(http::Response::new(Full::new(&b"ok"[..]))));
        let builder = auto::Builder::new(TokioExecutor::new());
        builder
            .serve_connection(TokioIo::new(stream), service)
            .await
            .ok()
    });
    let server = server.await;
    let blocked_listener = server.bind_blocked_listener();
    let client = loopback.client_builder().build().unwrap();

    for (connector, version) in [
        (client.connector(), Version::HTTP_11),
        (client.connector().offer_http2(), Version::HTTP_2),
    ] {
        let hyper =
            legacy::Client::builder(TokioExecutor::new()).build::<_, Empty<Bytes>>(connector);
        let response = hyper.get(server.url().parse().unwrap()).await.unwrap();
        assert_eq!(response.version(), version);
        assert_eq!(response.collect().await.unwrap().to_bytes(), "ok");

        let port = server.address.port();
        for (url, kind) in [
            (format!("https://{BLOCKED_IP}:{port}/"), ErrorKind::Blocked),
            (format!("https://0x7f.2:{port}/"), ErrorKind::Blocked),
            (format!("http://a.test:{port}/"), ErrorKind::Blocked),
        ] {
            let error = hyper.get(url.parse().unwrap()).await.unwrap_err();
            assert_eq!(find_error_kind(&error), Some(kind), "{url}");
        }
    }
    blocked_listener.assert_no_connection();

    let direct_response = client.get(server.url()).stream().await.unwrap();
    assert_eq!(
        http::Response::from(direct_response).version(),
        Version::HTTP_11
    );
}

#[tokio::test]
async fn connector_serves_tonic_grpc_call() {
    let loopback = LoopbackFixture::new().await;
    let server = Server::start_tls(create_h2_server_config(&loopback), async |stream| {
        let (_reporter, health) = tonic_health::server::health_reporter();
        let builder = http2::Builder::new(TokioExecutor::new());
        let serving =
            builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(health));
        serving.await.ok()
    });
    let server = server.await;
    let blocked_listener = server.bind_blocked_listener();
    let connector = loopback
        .client_builder()
        .build()
        .unwrap()
        .connector()
        .offer_http2();
    let endpoint = Endpoint::from_shared(server.url()).unwrap();

    let channel = endpoint
        .connect_with_connector(connector.clone())
        .await
        .unwrap();
    let health = HealthClient::new(channel)
        .check(HealthCheckRequest::default())
        .await;
    assert_eq!(
        health.unwrap().into_inner().status(),
        ServingStatus::Serving
    );

    loopback.dns.set_addresses("a.test", &[BLOCKED_IP], 0);
    let error = endpoint
        .connect_with_connector(connector)
        .await
        .unwrap_err();
    assert_eq!(find_error_kind(&error), Some(ErrorKind::Blocked));
    blocked_listener.assert_no_connection();
}

#[tokio::test]
async fn connector_serves_tungstenite_websocket() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_tls_server(async |stream| {
        let mut socket = tokio_tungstenite::accept_async(stream).await.ok()?;
        let message = socket.next().await?.ok()?;
        socket.send(message).await.ok()
    });
    let server = server.await;
    let blocked_listener = server.bind_blocked_listener();
    let connector = loopback.client_builder().build().unwrap().connector();
    let url = server.url().replace("https", "wss");

    let connection = connector.connect(&url).await.unwrap();
    let (mut socket, _) = tokio_tungstenite::client_async(&url, connection)
        .await
        .unwrap();
    socket.send(Message::text("hello")).await.unwrap();
    assert_eq!(
        socket.next().await.unwrap().unwrap(),
        Message::text("hello")
    );

    assert_error_kind(
        connector.connect(&url.replace("wss", "ws")).await,
        ErrorKind::Blocked,
    );
    loopback.dns.set_addresses("a.test", &[BLOCKED_IP], 0);
    assert_error_kind(connector.connect(&url).await, ErrorKind::Blocked);
    blocked_listener.assert_no_connection();
}

#[tokio::test(start_paused = true)]
async fn connector_has_timeout_and_can_skip_tls() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let default_roots_only = egress_guard::TlsConfig::builder().build().unwrap();
    let connector = network
        .client()
        .tls(default_roots_only)
        .build()
        .unwrap()
        .connector();
    for plain in [
        connector.clone().without_tls(),
        connector.clone().without_tls().offer_http2(),
        connector.clone().offer_http2().without_tls(),
    ] {
        // A handshake would fail, because the client does not trust the test root.
        let mut plain = plain.connect(URL).await.unwrap();
        write_and_flush(&mut plain, b"GET / HTTP/1.1\r\n\r\n")
            .await
            .unwrap();
        assert!(read_request(&mut plain).await.unwrap().ends_with("ok"));
    }

    // `Uri` would read this port as 443.
    let bad_port = connector
        .clone()
        .oneshot("https://a.example:99999".parse().unwrap());
    assert_error_kind(bad_port.await, ErrorKind::InvalidUrl);

    network.black_hole(parse_ip(PUBLIC_IP));
    let error = assert_error_kind(
        connector.timeout(secs(3)).connect(URL).await,
        ErrorKind::Timeout,
    );
    assert_eq!(
        (error.phase(), error.receipt().elapsed),
        (Phase::Connect, secs(3))
    );
}

#[tokio::test(start_paused = true)]
async fn client_works_under_tower_layers() {
    let network = create_fixed_response_network("");
    let requests = start_mock_server(&network, "b.example", |request| {
        build_response(202, request.body().clone())
    });
    let service = ServiceBuilder::new()
        .buffer(8)
        .concurrency_limit(2)
        .timeout(secs(5))
        .map_request(|mut request: Request<Full<Bytes>>| {
            request.headers_mut().insert("x-layer", 1.into());
            request
        })
        .service(network.client().build().unwrap());
    let call = |url| {
        service
            .clone()
            .oneshot(Request::post(url).body(Full::from("hi")).unwrap())
    };

    let response = call("https://b.example?x='1'").await.unwrap();
    assert_eq!(
        (
            response.status().as_u16(),
            &response.headers()["content-length"]
        ),
        (202, &2.into())
    );
    assert_eq!(response.collect().await.unwrap().to_bytes(), "hi");
    assert_eq!(requests.last().uri(), "/?x='1'");
    assert_eq!(requests.last().headers()["x-layer"], "1");

    assert_eq!(
        find_error_kind(&*call("https://10.0.0.1").await.unwrap_err()),
        Some(ErrorKind::Blocked)
    );
    assert_eq!(
        find_error_kind(&*call("/path").await.unwrap_err()),
        Some(ErrorKind::InvalidUrl)
    );
    assert!(
        call(URL)
            .await
            .unwrap_err()
            .is::<tower::timeout::error::Elapsed>()
    );
}
