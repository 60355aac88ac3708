//! Address selection for names with some unhealthy addresses.

use std::net::IpAddr;
use std::time::Duration;

use egress_guard::{Client, ErrorKind};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::support::loopback::{ALLOWED_IP, LoopbackFixture, Server};
use crate::support::pki::CertificateAuthority;
use crate::support::*;

const CLOSE_RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

async fn measure_request_time(client: &Client) -> Duration {
    client.post(URL).send().await.unwrap().receipt().elapsed
}

#[tokio::test(start_paused = true)]
async fn unresponsive_address_is_deprioritized_for_one_minute() {
    let network = create_fixed_response_network(CLOSE_RESPONSE);
    network.dns("a.example", [parse_ip(PUBLIC_IP_2), parse_ip(PUBLIC_IP)]);
    network.black_hole(parse_ip(PUBLIC_IP_2));
    let client = network.client().build().unwrap();
    for _ in 0..2 {
        assert_eq!(measure_request_time(&client).await, ms(250));
        sleep(secs(59)).await;
        assert_eq!(measure_request_time(&client).await, ms(0));
        sleep(secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn timed_out_request_records_failed_addresses() {
    let (network, black_holes) = (
        create_fixed_response_network(CLOSE_RESPONSE),
        [parse_ip(PUBLIC_IP_2), parse_ip("45.9.0.3")],
    );
    network.dns(
        "a.example",
        black_holes.into_iter().chain([parse_ip(PUBLIC_IP)]),
    );
    black_holes
        .into_iter()
        .for_each(|address| network.black_hole(address));
    let client = network.client().timeout(ms(400)).build().unwrap();
    assert_error_kind(client.post(URL).send().await, ErrorKind::Timeout);
    assert_eq!(measure_request_time(&client).await, ms(250));
}

/// Gives `a.test` two addresses. `first` handles connections to the first, and the second is
/// healthy.
async fn start_two_servers<F: Future<Output: Sized> + Send + 'static>(
    loopback: &LoopbackFixture,
    first: impl Fn(TcpStream) -> F + Send + 'static,
) -> (Client, Server, Server) {
    let healthy = loopback
        .start_tls_server(|stream| serve_fixed_response(stream, CLOSE_RESPONSE.into()))
        .await;
    let other = IpAddr::from([127, 0, 0, 3]);
    let first = Server::start_tcp((other, healthy.address.port()), first).await;
    loopback
        .dns
        .set_addresses("a.test", &[other, ALLOWED_IP], 30);
    let client = loopback
        .client_builder()
        .policy(LoopbackFixture::create_policy().allow(other.into()));
    (client.build().unwrap(), first, healthy)
}

#[tokio::test]
async fn address_with_failed_or_stalled_tls_is_skipped() {
    const INTERNAL_ERROR: &[u8] = &[21, 3, 3, 0, 2, 2, 80];
    for raw_response in [
        None,
        Some(&b""[..]),
        Some(b"HTTP/1.1 400 Bad\r\n\r\n"),
        Some(INTERNAL_ERROR),
    ] {
        let loopback = LoopbackFixture::new().await;
        let (client, first, healthy) = start_two_servers(&loopback, move |mut socket| async move {
            write_and_flush(&mut socket, raw_response?).await?;
            read_until_closed(&mut socket).await;
            Some(())
        })
        .await;
        for _ in 0..3 {
            let response = client.post(healthy.url()).send().await.unwrap();
            assert_eq!(response.receipt().hops[0].peer, Some(healthy.address));
        }
        assert_eq!(first.accepted.len(), 1, "{raw_response:?}");
    }
}

#[tokio::test]
async fn certificate_error_does_not_try_next_address() {
    let untrusted_config = CertificateAuthority::new("stranger")
        .issue_leaf(&["a.test"])
        .to_server_config();
    let acceptor = tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(untrusted_config));
    let loopback = LoopbackFixture::new().await;
    let (client, _first, healthy) =
        start_two_servers(&loopback, move |socket| acceptor.accept(socket)).await;
    let error = assert_error_kind(client.post(healthy.url()).send().await, ErrorKind::Tls);
    assert!(error.to_string().contains("unknown issuer"), "{error}");
}
