use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::channel;

use crate::process::{LOOPBACK_POLICY, ProxyProcess};
use crate::sockets::*;

#[test]
fn request_head_has_size_limit_and_timeout() {
    let proxy = ProxyProcess::start_with_loopback("--max-head-bytes 1000");
    let long = format!("x-long: {}\r\n", "a".repeat(1000));
    assert_eq!(proxy.connect(start_echo_server(), &long).status, 431);
    assert_eq!(proxy.wait_for_log_event("request")["status"], 431);

    let proxy = ProxyProcess::start_with_loopback("--max-head-bytes 100000");
    let long = format!("GET /{}", "a".repeat(70_000));
    assert_eq!(proxy.send_request(&long, "").status, 414);
    assert_eq!(proxy.wait_for_log_event("request")["status"], 414);

    let proxy = ProxyProcess::start_with_loopback("--head-timeout 100ms");
    for (address, start) in [
        (proxy.address, ""),
        (proxy.address, "CONN"),
        (proxy.admin, "GET"),
    ] {
        assert_eq!(connect_and_write(address, start).read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn oversized_upload_gets_413_and_is_not_sent() {
    let (proxy, (target, requests)) = (
        ProxyProcess::start_with_loopback("--max-request-bytes 1000"),
        start_mock_server(HELLO_RESPONSE),
    );
    let head = format!("PUT http://{target}/ HTTP/1.1\r\ncontent-length: 8000000\r\n\r\n");
    assert_eq!(
        send_raw_request(proxy.address, head + &"a".repeat(8_000_000)).status,
        413
    );
    assert!(requests.try_recv().is_err());
}

#[test]
fn oversized_response_gets_502_or_reset() {
    let proxy = ProxyProcess::start_with_loopback("--max-response-bytes 4");
    assert_eq!(
        proxy
            .send_request(
                &format!("GET http://{}/", start_mock_server(HELLO_RESPONSE).0),
                ""
            )
            .status,
        502
    );
    assert!(is_reset(&connect_and_write(
        proxy.address,
        format!("GET http://{}/ HTTP/1.0\r\n\r\n", start_large_body_server())
    )));
    assert_eq!(
        [(); 2].map(|()| proxy.wait_for_log_event("request")["outcome"].take()),
        ["too_large"; 2]
    );
}

#[test]
fn write_timeout_releases_permit() {
    let proxy = ProxyProcess::start_with_loopback("--idle-timeout 1s");
    let stalled = proxy.send_request(&format!("GET http://{}/", start_large_body_server()), "");
    assert_eq!(stalled.status, 200);
    assert_eq!(proxy.wait_for_log_event("request")["outcome"], "unfinished");
    wait_until(|| proxy.get_metric("open") == 0);
}

#[test]
fn request_timeout_releases_permit_and_sockets_of_unread_response() {
    let proxy = ProxyProcess::start_with_loopback("--request-timeout 2s");
    let (sender, write_results) = channel();
    let target = start_tcp_server(move |mut stream| {
        sender.send(write_large_body(&mut stream)).ok();
        Ok(())
    });
    let unread = proxy.send_request(&format!("GET http://{target}/"), "");
    assert_eq!(unread.status, 200);
    assert_eq!(proxy.wait_for_log_event("request")["outcome"], "timeout");
    wait_until(|| proxy.get_metric("open") == 0);
    assert!(write_results.recv_timeout(TEST_TIMEOUT).unwrap().is_err());
    assert!(is_reset(&unread.stream));
}

#[test]
fn connection_limit_returns_503_until_permit_is_released() {
    let (proxy, target) = (
        ProxyProcess::start_with_loopback("--max-connections 2"),
        start_echo_server(),
    );
    let [first, _second] = [(); 2].map(|()| proxy.open_tunnel(target, ""));
    assert_eq!(proxy.connect(target, "").status, 503);
    drop(first);
    wait_until(|| proxy.connect(target, "").status == 200);
}

#[test]
fn connection_limit_follows_descriptor_limit() {
    for flags in ["", "--max-connections 1000"] {
        let (proxy, target) = (start_with_128_descriptors(flags), start_echo_server());
        let responses = Vec::from_iter((0..25).map(|_| proxy.connect(target, "")));
        assert!(
            responses[..24]
                .iter()
                .all(|response| response.status == 200)
        );
        assert_eq!(responses[24].status, 503);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn proxy_recovers_from_descriptor_exhaustion() {
    let (proxy, target) = (
        start_with_128_descriptors("--head-timeout 1h"),
        start_echo_server(),
    );
    let tunnel = proxy.open_tunnel(target, "");
    let idle_streams = [(); 40].map(|()| proxy.send_request("GET /", ""));
    // The proxy still assumes 128 descriptors, as if other code in its process had opened the rest.
    let process_id = proxy.child.id().try_into().unwrap();
    rlimit::prlimit(process_id, rlimit::Resource::NOFILE, Some((40, 40)), None).unwrap();
    assert_eq!(proxy.send_request("GET /", "").status, 400);
    assert!(is_echoing(&tunnel));
    drop(idle_streams);
    wait_until(|| proxy.connect(target, "").status == 200);
}

fn start_with_128_descriptors(flags: &str) -> ProxyProcess {
    ProxyProcess::start_with_descriptor_limit(128, flags, &[("policy", LOOPBACK_POLICY)])
}

fn start_large_body_server() -> SocketAddr {
    start_tcp_server(|mut stream| write_large_body(&mut stream))
}

/// Responds with 256 MiB and no declared length, which is more than any socket buffer.
fn write_large_body(stream: &mut TcpStream) -> io::Result<()> {
    read_head(stream)?;
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    io::copy(&mut io::repeat(b'a').take(256 << 20), stream).map(drop)
}
