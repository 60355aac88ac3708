//! A client's bytes, sent over loopback to a proxy that dials on the in-memory network.

#![no_main]

use egress_guard::Policy;
use egress_guard_fuzz::{SERVER_ADDRESS, create_response_network};
use egress_guard_proxy::{Config, Rules, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const TOKENS: &str = "a:3e23e8160039594a33894f6564e1b1348bbd7a0088d42c4acb73eeaed59c009d";
const AUTH_HEADER: &str = "proxy-authorization: Basic YTpi\r\n";
const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((template, bytes)) = input.split_first() else {
        return;
    };
    // Most templates put the input in one part of a valid request, so that it gets past the others.
    let (before, after) = match template % 6 {
        0 => (String::new(), String::new()),
        1 => ("CONNECT ".into(), format!(" HTTP/1.1\r\n{AUTH_HEADER}\r\n")),
        2 => (
            "GET http://".into(),
            format!(" HTTP/1.1\r\n{AUTH_HEADER}\r\n"),
        ),
        3 => (
            format!("POST http://a.example/ HTTP/1.1\r\n{AUTH_HEADER}"),
            "\r\n\r\n".into(),
        ),
        4 => (
            "GET http://a.example/ HTTP/1.1\r\nproxy-authorization: ".into(),
            "\r\n\r\n".into(),
        ),
        _ => (
            format!("CONNECT a.example:80 HTTP/1.1\r\n{AUTH_HEADER}\r\n"),
            String::new(),
        ),
    };
    let request = [before.as_bytes(), bytes, after.as_bytes()].concat();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(send_and_check_request(&request));
});

async fn send_and_check_request(request: &[u8]) {
    let network = create_response_network(RESPONSE, RESPONSE.len(), true);
    network.dns("inside.example", [[10, 0, 0, 1].into()]);
    let (mut config, mut rules) = (Config::default(), Rules::default());
    config.listen.set_port(0);
    config.limits.head_timeout = std::time::Duration::from_millis(20);
    config.limits.idle_timeout = config.limits.head_timeout;
    (rules.policy, rules.tokens) = (Policy::default().allow_http(), TOKENS.parse().ok());
    let client = network.client().timeout(config.limits.head_timeout);
    let server = Server::start(config, client, rules, std::io::sink()).unwrap();

    #[expect(clippy::disallowed_methods, reason = "this is the proxy's client")]
    let mut stream = TcpStream::connect(server.address()).await.unwrap();
    // A reset avoids TIME_WAIT, which would exhaust the ephemeral ports.
    stream.set_zero_linger().unwrap();
    stream.write_all(request).await.ok();
    let mut response = Vec::new();
    stream.read_buf(&mut response).await.ok();

    assert!(response.is_empty() || response.starts_with(b"HTTP/1."));
    let has_token = request.windows(4).any(|part| part == b"YTpi");
    for dialed in network.dials() {
        assert!(has_token && Policy::default().judge(dialed.ip()).is_allowed());
    }
    if response.ends_with(b"\r\n\r\nok") {
        assert_eq!(
            network.dials()[0].ip(),
            std::net::IpAddr::from(SERVER_ADDRESS)
        );
    }
}
