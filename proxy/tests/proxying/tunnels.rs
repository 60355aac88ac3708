use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::channel;
use std::time::Duration;

use socket2::SockRef;

use crate::process::{LOOPBACK_POLICY, ProxyProcess};
use crate::sockets::*;

#[test]
fn tunnel_relays_and_counts_bytes() {
    let (proxy, bytes) = (
        ProxyProcess::start_with_loopback(""),
        generate_bytes(1, 24 << 20),
    );
    let received = send_and_read_to_end(&proxy.open_tunnel(start_echo_server(), ""), &bytes);
    assert!(received == [&bytes[..], b"bye"].concat());
    let (opened, closed) = (
        proxy.wait_for_log_event("tunnel"),
        proxy.wait_for_log_event("tunnel_closed"),
    );
    assert_eq!(
        (&closed["id"], &closed["end"]),
        (&opened["id"], &"closed".into())
    );
    assert_eq!(closed["bytes_sent"], bytes.len());
    assert_eq!(closed["bytes_received"], received.len());
}

#[test]
fn early_data_and_half_close_after_connect_are_relayed() {
    let (proxy, target) = (ProxyProcess::start_with_loopback(""), start_echo_server());
    for early in ["", "early", &"long".repeat(10_000)] {
        // Stopped, so that all of it has arrived before the proxy reads any.
        proxy.send_signal("STOP");
        let stream = connect_and_write(
            proxy.address,
            format!("CONNECT {target} HTTP/1.1\r\n\r\n{early}"),
        );
        stream.shutdown(Shutdown::Write).unwrap();
        proxy.send_signal("CONT");
        let response = RawResponse::read(stream);
        assert_eq!(response.status, 200);
        assert_eq!(
            io::read_to_string(response.stream).unwrap(),
            format!("{early}bye")
        );
    }
}

#[test]
fn server_half_close_keeps_upload_open() {
    let (sender, received_text) = channel();
    let target = start_tcp_server(move |mut stream| {
        stream.write_all(b"hello")?;
        stream.shutdown(Shutdown::Write)?;
        sender
            .send(io::read_to_string(stream)?)
            .map_err(io::Error::other)
    });
    let proxy = ProxyProcess::start_with_loopback("");
    let mut tunnel = proxy.open_tunnel(target, "");
    assert_eq!(io::read_to_string(&tunnel).unwrap(), "hello");
    tunnel.write_all(b"still here").unwrap();
    drop(tunnel);
    assert_eq!(
        received_text.recv_timeout(TEST_TIMEOUT).unwrap(),
        "still here"
    );
}

#[test]
fn client_reset_reaches_server() {
    let proxy = ProxyProcess::start_with_loopback("");
    let (client, server) = open_tunnel_pair(&proxy);
    SockRef::from(&client)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
    drop(client);
    assert!(is_reset(&server));
    assert_eq!(proxy.wait_for_log_event("tunnel_closed")["end"], "broken");
}

#[test]
fn server_reset_reaches_client() {
    let proxy = ProxyProcess::start_with_loopback("");
    let (client, server) = open_tunnel_pair(&proxy);
    SockRef::from(&server)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
    drop(server);
    assert!(is_reset(&client));
}

#[test]
fn interrupted_tunnel_resets_both_peers() {
    for (flags, signal) in [
        ("--idle-timeout 1s", None),
        ("--tunnel-timeout 1s", None),
        ("", Some("HUP")),
        ("--shutdown-timeout 50ms", Some("TERM")),
    ] {
        let proxy = ProxyProcess::start_with_loopback(flags);
        let (client, server) = open_tunnel_pair(&proxy);
        if let Some(signal) = signal {
            proxy.files.write("policy", "allow_loopback = false");
            proxy.send_signal(signal);
        }
        assert!(is_reset(&client) && is_reset(&server), "{flags} {signal:?}");
    }
}

#[test]
fn data_after_rejected_connect_is_discarded() {
    let (proxy, (target, requests)) = (
        ProxyProcess::start_with_loopback(""),
        start_mock_server(HELLO_RESPONSE),
    );
    let both = format!("CONNECT nonsense HTTP/1.1\r\n\r\nGET http://{target}/ HTTP/1.1\r\n\r\n");
    let mut response = send_raw_request(proxy.address, both);
    assert!(response.read_text().contains("a host and a port"));
    assert_eq!(response.stream.read(&mut [0]).unwrap(), 0);
    assert!(requests.try_recv().is_err());
}

#[test]
fn idle_timeout_and_tunnel_timeout_reset_tunnel() {
    let proxy = ProxyProcess::start_with_loopback("--idle-timeout 100ms");
    assert!(is_reset(&proxy.open_tunnel(start_echo_server(), "")));
    assert_eq!(proxy.wait_for_log_event("tunnel_closed")["end"], "idle");

    let proxy = ProxyProcess::start_with_loopback("--idle-timeout 1s --tunnel-timeout 1500ms");
    let busy = proxy.open_tunnel(start_echo_server(), "");
    wait_until(|| !is_echoing(&busy));
    assert_eq!(proxy.wait_for_log_event("tunnel_closed")["end"], "too_old");
}

#[test]
fn reload_resets_only_blocked_tunnels() {
    let (proxy, targets) = (
        ProxyProcess::start_with_loopback(""),
        [start_echo_server(), start_echo_server()],
    );
    let [refused, kept] = targets.map(|target| proxy.open_tunnel(target, ""));
    proxy.reload(
        "policy",
        &format!("{LOOPBACK_POLICY}deny_ports = [{}]", targets[0].port()),
    );
    assert!(is_reset(&refused) && is_echoing(&kept));
    assert_eq!(proxy.wait_for_log_event("tunnel_closed")["end"], "revoked");
    assert_eq!(proxy.connect(targets[0], "").status, 403);

    assert!(proxy.reload("policy", "deny = [").contains("not reloaded"));
    assert!(is_echoing(&kept) && proxy.connect(targets[0], "").status == 403);
    proxy.reload("policy", "version = 1");
    assert!(is_reset(&kept));
}

#[test]
fn sigterm_stops_accepting_and_drains_tunnels() {
    let mut proxy = ProxyProcess::start_with_loopback("--shutdown-timeout 1h --head-timeout 1h");
    let (tunnel, idle) = (
        proxy.open_tunnel(start_echo_server(), ""),
        proxy.send_request("GET /", ""),
    );
    proxy.send_signal("TERM");
    wait_until(|| TcpStream::connect(proxy.address).is_err());
    assert_eq!(
        send_raw_request(proxy.admin, "GET /healthz HTTP/1.1\r\n\r\n").status,
        503
    );
    io::read_to_string(idle.stream).unwrap();
    assert_eq!(send_and_read_to_end(&tunnel, b"last "), b"last bye");
    assert_eq!(proxy.wait_for_exit(), Some(0));
    assert_eq!(proxy.wait_for_log_event("tunnel_closed")["end"], "closed");
}

#[test]
fn shutdown_timeout_stops_open_tunnels() {
    let mut proxy = ProxyProcess::start_with_loopback("--shutdown-timeout 50ms");
    let tunnel = proxy.open_tunnel(start_echo_server(), "");
    assert!(is_echoing(&tunnel));
    proxy.send_signal("TERM");
    assert_eq!(proxy.wait_for_exit(), Some(0));
    assert_eq!(proxy.wait_for_log_event("tunnel_closed")["end"], "stopped");
}

#[test]
fn tunnel_uses_upstream_http_proxy() {
    let (outer, target) = (ProxyProcess::start_with_loopback(""), start_echo_server());
    let inner = ProxyProcess::start_with_loopback(&format!("--proxy http://{}", outer.address));
    assert!(is_echoing(&inner.open_tunnel(target, "")));
    assert_eq!(
        outer.wait_for_log_event("tunnel")["hops"][0]["peer"],
        target.to_string()
    );
}

#[test]
fn tunnel_uses_or_bypasses_socks5_proxy() {
    let socks = start_tcp_server(|mut stream| {
        stream.read_exact(&mut [0; 3])?;
        stream.write_all(&[5, 0])?;
        stream.read_exact(&mut [0; 10])?;
        stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        stream.write_all(b"socks")
    });
    let target = start_tcp_server(|mut stream| stream.write_all(b"direct"));
    for (flag, expected) in [
        ("", "socks"),
        ("--proxy-bypass a.example,127.0.0.1", "direct"),
    ] {
        let proxy = ProxyProcess::start_with_loopback(&format!("--proxy socks5://{socks} {flag}"));
        assert_eq!(
            io::read_to_string(proxy.open_tunnel(target, "")).unwrap(),
            expected
        );
    }
}

#[test]
fn trusted_upstream_proxy_receives_host_name() {
    let (upstream, requests) = start_mock_server("HTTP/1.1 200 OK\r\n\r\n");
    let nameserver = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let flags = format!(
        "--proxy http://{upstream} --dns {}",
        nameserver.local_addr().unwrap()
    );
    let proxy =
        ProxyProcess::start_with_loopback(&format!("{flags} --trust-proxy-to-check-addresses"));
    let tunnel = proxy.send_request("CONNECT a.example:443", "");
    assert_eq!(tunnel.status, 200);
    assert!(
        requests
            .recv()
            .unwrap()
            .starts_with("CONNECT a.example:443 ")
    );
    proxy.reload("policy", r#"deny_hosts = ["a.example"]"#);
    assert!(is_reset(&tunnel.stream));
}

#[test]
#[cfg(target_os = "linux")]
fn tunnel_binds_local_address() {
    let target = start_tcp_server(|mut stream| write!(stream, "{}", stream.peer_addr()?.ip()));
    let proxy = ProxyProcess::start_with_loopback("--local-address 127.0.0.7");
    assert_eq!(
        io::read_to_string(proxy.open_tunnel(target, "")).unwrap(),
        "127.0.0.7"
    );
}

/// Returns the client's and the server's socket of a tunnel that has relayed one byte.
fn open_tunnel_pair(proxy: &ProxyProcess) -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = proxy.open_tunnel(listener.local_addr().unwrap(), "");
    let (mut server, _) = listener.accept().unwrap();
    server.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    client.write_all(b"a").unwrap();
    server.read_exact(&mut [0]).unwrap();
    (client, server)
}
