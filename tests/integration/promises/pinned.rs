//! Promise 2: only addresses just checked are dialed, and the name goes into Host and TLS.

use std::future::ready;
use std::sync::atomic::{AtomicUsize, Ordering};

use egress_guard::{ErrorKind, Lookup};
use tokio::time::Instant;

use super::helpers::*;

#[tokio::test(start_paused = true)]
async fn checked_address_is_dialed() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let lookup_count = AtomicUsize::new(0);
    network.dns_with("a.example", move || {
        let first = lookup_count.fetch_add(1, Ordering::Relaxed) == 0;
        let address = parse_ip(if first { PUBLIC_IP } else { PRIVATE_IP });
        ready(Ok(Lookup::new([address], secs(0))))
    });
    let client = network.client().build().unwrap();
    client.get(URL).send().await.unwrap();
    assert_eq!(network.lookups().len(), 1);
    assert_eq!(network.dials(), [(parse_ip(PUBLIC_IP), 443).into()]);
}

#[tokio::test(start_paused = true)]
async fn pooled_connection_is_used_only_while_peer_is_in_dns_answer() {
    let network = create_fixed_response_network(OK_RESPONSE);
    network.serve(parse_ip(PUBLIC_IP_2), async |request| respond_ok(&request));
    let client = network.client().build().unwrap();
    for (answer, peer, reused) in [
        (vec![PUBLIC_IP], PUBLIC_IP, false),
        (vec![PUBLIC_IP_2, PUBLIC_IP], PUBLIC_IP, true),
        (vec![PUBLIC_IP_2], PUBLIC_IP_2, false),
    ] {
        network.dns("a.example", answer.into_iter().map(parse_ip));
        let response = client.get(URL).send().await.unwrap();
        let hop = &response.receipt().hops[0];
        assert_eq!(
            (hop.peer.unwrap().ip(), hop.reused),
            (parse_ip(peer), reused)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn origins_with_same_address_share_no_connection() {
    let network = create_network();
    // The last URL is plain HTTP, so this server must accept either version.
    network
        .0
        .serve(parse_ip(PUBLIC_IP), async |request| respond_ok(&request));
    network.dns("b.example", [parse_ip(PUBLIC_IP)]);
    let policy = egress_guard::Policy::default().allow_http();
    let client = network.client().policy(policy).build().unwrap();
    for url in [
        URL,
        "https://b.example/",
        "https://a.example:8443/",
        "http://a.example:443/",
    ] {
        let response = client.get(url).send().await.unwrap();
        assert!(!response.receipt().hops[0].reused, "{url}");
        assert!(response.version() == super::VERSION || url.starts_with("http:"));
    }
}

#[tokio::test]
async fn host_and_sni_carry_name_and_only_host_keeps_trailing_dot() {
    let loopback = LoopbackFixture::new().await;
    let server = serve_connections(loopback.create_server_config(), |connection| {
        let sni = connection.get_ref().1.server_name().unwrap().to_owned();
        serve_script(connection, move |mut stream| {
            let sni = sni.clone();
            async move {
                let echoed = format!("{sni}\n{}", read_request(&mut stream).await?);
                write_and_flush(&mut stream, &encode_response(&[], echoed.as_bytes())).await
            }
        })
    });
    let port = server.await.address.port();
    let client = loopback.client_builder().build().unwrap();
    let response = client.get(format!("https://A.test.:{port}")).send().await;
    let echoed = response.unwrap().text().into_owned();
    let expected = format!("a.test\nGET / HTTP/1.1\r\nhost: a.test.:{port}\r\n");
    assert!(echoed.starts_with(&expected), "{echoed}");
}

#[tokio::test]
async fn certificate_must_match_name_not_address() {
    let loopback = LoopbackFixture::new().await;
    let config = loopback
        .authority
        .issue_leaf(&["127.0.0.1"])
        .to_server_config();
    let server = start_ok_server(config).await;
    let client = loopback.client_builder().build().unwrap();
    assert_error_kind(client.get(server.url()).send().await, ErrorKind::Tls);
    let literal = client.get(format!("https://{}", server.address));
    assert_eq!(literal.send().await.unwrap().text(), "ok");
}

#[tokio::test(start_paused = true)]
async fn attempts_are_staggered_across_address_families() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let [down_6, other_6, closed] = ["2a00::1", "2a00::2", PUBLIC_IP_2].map(parse_ip);
    network.black_hole(down_6);
    network.black_hole(other_6);
    network.dns("a.example", [closed, parse_ip(PUBLIC_IP), down_6, other_6]);

    let start_time = Instant::now();
    let client = network.client().build().unwrap();
    client.get(URL).send().await.unwrap();
    let dialed: Vec<_> = network.dials().iter().map(|peer| peer.ip()).collect();
    assert_eq!(dialed, [down_6, closed, other_6, parse_ip(PUBLIC_IP)]);
    // A refusal starts the next attempt at once.
    assert_eq!(start_time.elapsed(), ms(500));
    assert_eq!(network.lookups().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn large_dns_answer_opens_bounded_socket_count() {
    let network = Network::new();
    network.dns("a.example", (0..=255).map(|last| [45, 9, 1, last].into()));
    let client = network.client().build().unwrap();
    let error = assert_error_kind(client.get(URL).send().await, ErrorKind::Connect);
    assert_eq!(error.receipt().hops[0].addresses.len(), 256);
    assert_eq!(network.dials().len(), 32);
}

#[tokio::test(start_paused = true)]
async fn ipv4_mapped_address_is_dialed_as_ipv4() {
    let network = create_fixed_response_network(OK_RESPONSE);
    network.dns("a.example", [parse_ip("::ffff:45.9.0.1")]);
    let client = network.client().build().unwrap();
    client.get(URL).send().await.unwrap();
    assert_eq!(network.dials(), [(parse_ip(PUBLIC_IP), 443).into()]);
}
