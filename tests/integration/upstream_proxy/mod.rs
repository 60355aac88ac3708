//! Fixed egress addresses: a source address, or the operator's proxy.

use std::net::SocketAddr;

use egress_guard::testing::Network;
use egress_guard::{Client, Delivery, ErrorKind, Phase, Policy};
use tokio::net::TcpStream;

use crate::support::loopback::{ALLOWED_IP, BLOCKED_IP, LoopbackFixture, Server};
use crate::support::*;

mod by_name;
mod bypass;
mod mock;
mod socks;

/// A proxy on an address that targets may not use. It relays to `server` and nowhere else.
async fn start_connect_proxy(server: SocketAddr) -> (Server, Log<String>) {
    let heads = Log::new();
    let log = heads.clone();
    let proxy = Server::start_tcp((BLOCKED_IP, 0), move |mut client| {
        let log = log.clone();
        async move {
            log.push(read_head(&mut client).await?);
            #[expect(clippy::disallowed_methods, reason = "a proxy connects")]
            let mut upstream = TcpStream::connect(server).await.ok()?;
            write_and_flush(&mut client, b"HTTP/1.0 200 Connection established\r\n\r\n").await?;
            tokio::io::copy_bidirectional(&mut client, &mut upstream)
                .await
                .ok()
        }
    });
    (proxy.await, heads)
}

#[tokio::test]
async fn proxy_receives_checked_address_and_tls_verifies_name() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_ok_server().await;
    let (proxy, heads) = start_connect_proxy(server.address).await;
    loopback.dns.set_addresses("proxy.test", &[BLOCKED_IP], 0);
    let proxy_url = format!("http://u:p%40ss@proxy.test:{}", proxy.address.port());
    let client = loopback.client_builder().proxy(&proxy_url).build().unwrap();

    for reused in [false, true] {
        let response = client.get(server.url()).send().await.unwrap();
        let hop = &response.receipt().hops[0];
        assert_eq!((hop.peer, hop.reused), (Some(server.address), reused));
    }
    let peer = server.address;
    let connect = format!(
        "CONNECT {peer} HTTP/1.1\r\nhost: {peer}\r\nproxy-authorization: Basic dTpwQHNz\r\n\r\n"
    );
    assert_eq!(heads.to_vec(), [connect]);
    assert_eq!(
        client
            .connector()
            .connect(&server.url())
            .await
            .unwrap()
            .peer(),
        peer
    );

    loopback.dns.set_addresses("b.test", &[ALLOWED_IP], 0);
    let wrong_name = server.url().replace("a.test", "b.test");
    assert_error_kind(client.get(wrong_name).send().await, ErrorKind::Tls);

    // The proxy's address stays blocked as a target, and a pooled tunnel is checked too.
    let accepted = proxy.accepted.len();
    assert_error_kind(
        client
            .get(format!("https://{}", proxy.address))
            .send()
            .await,
        ErrorKind::Blocked,
    );
    loopback.dns.set_addresses("a.test", &[BLOCKED_IP], 0);
    assert_error_kind(client.get(server.url()).send().await, ErrorKind::Blocked);
    assert_eq!(proxy.accepted.len(), accepted);
}

#[tokio::test(start_paused = true)]
async fn plain_http_is_tunneled_and_next_address_is_tried() {
    let network = create_network();
    network.dns("a.example", [parse_ip(PUBLIC_IP), parse_ip("2a00::1")]);
    network.serve_raw(parse_ip(PRIVATE_IP), async |mut stream| {
        if read_head(&mut stream)
            .await?
            .starts_with("CONNECT [2a00::1]:80 ")
        {
            return write_and_flush(&mut stream, b"HTTP/1.1 503 No Route\r\n\r\n").await;
        }
        write_and_flush(&mut stream, b"HTTP/1.1 200 OK\r\n\r\n").await?;
        serve_echo(stream).await
    });
    let builder = network.client().policy(Policy::default().allow_http());
    let client = builder.proxy("http://u:p@10.0.0.1:3128").build().unwrap();
    let response = client.get("http://a.example/x").send().await.unwrap();
    assert!(
        response
            .text()
            .starts_with("GET /x HTTP/1.1\r\nhost: a.example\r\n")
    );
    assert!(!response.text().contains("authorization"));
    assert_eq!(network.dials(), [(parse_ip(PRIVATE_IP), 3128).into(); 2]);
}

#[tokio::test(start_paused = true)]
async fn forbidden_connect_names_port_unless_it_is_443() {
    let network = mock::create_fixed_reply_proxy(b"HTTP/1.1 403 Forbidden\r\n\r\n");
    let builder = network.client().proxy(format!("http://{PRIVATE_IP}:3128"));
    let client = builder.build().unwrap();
    for (port, expected_ending) in [
        (443, "answered 403"),
        (
            8443,
            "port 8443; many proxies allow CONNECT only to port 443 (in Squid, see `SSL_ports`)",
        ),
    ] {
        let result = client.get(format!("https://a.example:{port}")).send().await;
        let error = assert_error_kind(result, ErrorKind::Connect);
        assert!(error.to_string().ends_with(expected_ending), "{error}");
        assert!(!error.is_transient());
    }
}

#[tokio::test(start_paused = true)]
async fn proxy_refusal_stall_or_invalid_response_gives_typed_error() {
    let create_proxy_network = |proxy_reply: String| {
        let network = create_fixed_response_network(proxy_reply);
        network.dns("proxy.internal", [parse_ip(PUBLIC_IP)]);
        network
    };
    let down = create_network();
    down.dns("proxy.internal", [parse_ip(PRIVATE_IP)]);
    let interim_flood = "HTTP/1.1 100 Continue\r\n\r\n".repeat(5000);
    for (network, kind, expected_message) in [
        (
            create_network(),
            ErrorKind::Connect,
            "proxy's own name did not resolve",
        ),
        (down, ErrorKind::Connect, "proxy is unreachable"),
        (
            create_proxy_network("HTTP/1.1 407 s3cret\r\n\r\n".into()),
            ErrorKind::Connect,
            "proxy answered 407",
        ),
        (
            create_proxy_network("s3cret\r\n\r\n".into()),
            ErrorKind::Connect,
            "no valid answer",
        ),
        (
            create_proxy_network("HTTP/1.1 200 OK\r\n\r\nextra".into()),
            ErrorKind::Connect,
            "no valid answer",
        ),
        (
            create_proxy_network(interim_flood),
            ErrorKind::Connect,
            "no valid answer",
        ),
        (
            create_proxy_network(String::new()),
            ErrorKind::Timeout,
            "while connecting",
        ),
    ] {
        let client = network
            .client()
            .proxy("http://u:s3cret@proxy.internal:3128");
        let error = assert_error_kind(
            client
                .build()
                .unwrap()
                .post("https://45.9.9.9")
                .send()
                .await,
            kind,
        );
        assert!(error.to_string().contains(expected_message), "{error}");
        assert_eq!(
            (error.phase(), error.delivery()),
            (Phase::Connect, Delivery::NotSent)
        );
        assert!(error.receipt().elapsed <= secs(30));
        let output = format!("{error} {error:?} {:?}", error.receipt());
        assert!(
            !output.contains("s3cret") && !output.contains("proxy.internal"),
            "{output}"
        );
    }
}

#[test]
fn invalid_proxy_url_error_omits_credentials() {
    for url in [
        "u:s3cret@proxy:1",
        "https://u:s3cret@proxy",
        "http://u:s3cret@proxy/x",
        "socks4://u:s3cret@proxy",
        "socks5://",
        "socks5://u:s3cret@proxy/x",
        "socks5://u:s3cret@proxy:99999",
        "socks5://s3cret@proxy",
        &format!("socks5://u:{}@proxy", "s3cret".repeat(43)),
    ] {
        let error = Network::new()
            .client()
            .proxy(url)
            .build()
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("`proxy`") && !error.contains("s3cret"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn connections_use_local_address_or_fail() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_ok_server().await;
    let source = parse_ip("127.0.0.7");
    let client = loopback
        .client_builder()
        .local_address(ALLOWED_IP)
        .local_address(source);
    client
        .build()
        .unwrap()
        .get(server.url())
        .send()
        .await
        .unwrap();
    assert_eq!(server.accepted.last().ip(), source);

    let v6_only = loopback
        .client_builder()
        .local_address(parse_ip("::"))
        .build()
        .unwrap();
    assert_error_kind(v6_only.get(server.url()).send().await, ErrorKind::Connect);
    assert_eq!(server.accepted.len(), 1);
}

#[test]
fn unbindable_local_address_is_named_in_error() {
    let builder = Client::builder().resolver(Network::new());
    let error = builder
        .local_address(parse_ip("192.0.2.1"))
        .build()
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("`local_address`: cannot bind 192.0.2.1")
    );
}
