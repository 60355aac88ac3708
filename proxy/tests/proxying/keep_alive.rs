//! Client connections between two requests.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::process::ProxyProcess;
use crate::sockets::*;

#[test]
fn keep_alive_header_announces_idle_timeout() {
    let (target, _requests) =
        start_mock_server("HTTP/1.1 204 No Content\r\nkeep-alive: timeout=5\r\n\r\n");
    for (flags, seconds) in [("", 3600), ("--idle-timeout 2m", 120)] {
        let proxy = ProxyProcess::start_with_loopback(flags);
        for line in [&format!("GET http://{target}/"), "GET /invalid"] {
            let head = proxy.send_request(line, "").head;
            let values = head
                .lines()
                .filter_map(|line| line.strip_prefix("keep-alive: "));
            assert_eq!(Vec::from_iter(values), [format!("timeout={seconds}")]);
        }
    }
}

#[test]
fn idle_connection_outlasts_head_timeout() {
    let (proxy, (target, _requests)) = (
        ProxyProcess::start_with_loopback("--head-timeout 200ms"),
        start_mock_server(HELLO_RESPONSE),
    );
    let request = format!("POST http://{target}/ HTTP/1.1\r\ncontent-length: 2\r\n\r\nhi");
    let mut stream = connect_and_write(proxy.address, "");
    for suffix in ["", "\r\n", ""] {
        stream
            .write_all(format!("{request}{suffix}").as_bytes())
            .unwrap();
        assert_eq!(
            RawResponse::read(stream.try_clone().unwrap()).read_text(),
            "hello"
        );
        for _ in 0..3 {
            wait_for_head_timeout(&proxy);
        }
    }
    write!(stream, "CONNECT {} HTTP/1.1\r\n\r\n", start_echo_server()).unwrap();
    assert!(is_echoing(&RawResponse::read(stream).stream));
}

#[test]
fn request_head_may_span_head_timeout_after_previous_response() {
    let (proxy, (target, _requests)) = (
        ProxyProcess::start_with_loopback("--head-timeout 1s"),
        start_mock_server(HELLO_RESPONSE),
    );
    let request = format!("GET http://{target}/ HTTP/1.1\r\n\r\n");
    let (start, rest) = request.split_at(10);
    let mut response = send_raw_request(proxy.address, format!("{request}{start}"));
    assert_eq!(response.read_text(), "hello");
    wait_for_head_timeout(&proxy);
    response.stream.write_all(rest.as_bytes()).unwrap();
    assert_eq!(RawResponse::read(response.stream).read_text(), "hello");
}

#[test]
fn incomplete_second_request_head_times_out() {
    let proxy = ProxyProcess::start_with_loopback("--head-timeout 200ms");
    let mut stream = open_idle_connection(&proxy);
    stream.write_all(b"GET ").unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn idle_connection_closes_after_announced_timeout() {
    let proxy = ProxyProcess::start_with_loopback("--head-timeout 200ms --idle-timeout 1s");
    let start = Instant::now();
    assert_eq!(open_idle_connection(&proxy).read(&mut [0]).unwrap(), 0);
    assert!(start.elapsed() > Duration::from_secs(1));
}

#[test]
fn idle_connections_are_evicted_for_new_clients() {
    let proxy = ProxyProcess::start_with_loopback("--max-connections 2 --head-timeout 200ms");
    let mut streams = Vec::from_iter((0..40).map(|_| open_idle_connection(&proxy)));
    assert!(is_echoing(&proxy.open_tunnel(start_echo_server(), "")));
    assert_eq!(streams[0].read(&mut [0]).unwrap(), 0);

    wait_for_head_timeout(&proxy);
    let mut newest = streams.pop().unwrap();
    newest.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(RawResponse::read(newest).status, 400);
}

#[test]
fn idle_connection_does_not_delay_shutdown() {
    let mut proxy = ProxyProcess::start_with_loopback("--head-timeout 200ms --shutdown-timeout 1h");
    let _stream = open_idle_connection(&proxy);
    wait_for_head_timeout(&proxy);
    proxy.send_signal("TERM");
    assert_eq!(proxy.wait_for_exit(), Some(0));
}

#[test]
#[cfg(target_os = "linux")]
fn client_socket_has_tcp_keepalive() {
    let proxy = ProxyProcess::start_with_loopback("");
    let tunnel = proxy.open_tunnel(start_echo_server(), "");
    let ports =
        [proxy.address, tunnel.local_addr().unwrap()].map(|end| format!(":{:04X}", end.port()));
    wait_until(|| {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        sockets.lines().any(|line| {
            // The sixth field is the socket's pending timer, and 02 is the keepalive timer.
            let fields = Vec::from_iter(line.split_whitespace());
            fields[1].ends_with(&ports[0])
                && fields[2].ends_with(&ports[1])
                && fields[5].starts_with("02:")
        })
    });
}

fn open_idle_connection(proxy: &ProxyProcess) -> TcpStream {
    let mut response = proxy.send_request("GET /", "");
    response.read_text();
    response.stream
}

/// Returns once the proxy has closed a new connection that sent no request.
fn wait_for_head_timeout(proxy: &ProxyProcess) {
    assert_eq!(
        connect_and_write(proxy.address, "").read(&mut [0]).unwrap(),
        0
    );
}
