//! What a tenant gets while other clients hold connections and permits.

use std::io::{Read, Write};
use std::iter::repeat_with;
use std::net::TcpStream;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use crate::process::{LOOPBACK_POLICY, ProxyProcess, create_tenant_header, create_token_file};
use crate::sockets::*;

const TENANTS: [&str; 9] = ["a", "b", "c", "d", "e", "f", "g", "h", "i"];
const UNAUTHENTICATED_REQUEST: &str = "GET http://127.0.0.1/ HTTP/1.1\r\n\r\n";

#[test]
fn eight_busy_tenants_leave_permits_for_ninth() {
    let (proxy, target) = (start_proxy("--max-connections 38"), start_echo_server());
    let tunnels = TENANTS.map(|tenant| {
        let responses = repeat_with(|| proxy.connect(target, &create_tenant_header(tenant)));
        let responses = responses.take(38);
        Vec::from_iter(responses.take_while(|response| response.status == 200))
    });
    let counts = tunnels.each_ref().map(Vec::len);
    assert_eq!(counts, [15, 7, 4, 3, 2, 1, 1, 1, 1]);
}

#[test]
fn connections_without_complete_head_are_evicted() {
    for (flags, bytes) in [("", ""), ("", "CONN"), ("--max-connections 1000", "GET /")] {
        let proxy = start_proxy(flags);
        let mut streams = open_connections(&proxy, bytes);
        assert_tunnels_open(&proxy);
        assert_eq!(streams[0].read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn busy_unauthenticated_connections_are_evicted() {
    let proxy = start_proxy("");
    let streams = open_connections(&proxy, UNAUTHENTICATED_REQUEST);
    let (_stop_sender, stop) = channel::<()>();
    thread::spawn(move || {
        while stop.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
            for mut stream in &streams {
                stream.write_all(UNAUTHENTICATED_REQUEST.as_bytes()).ok();
            }
        }
    });
    assert_tunnels_open(&proxy);
}

#[test]
fn idle_connections_of_tenant_are_evicted() {
    let (proxy, (target, _requests)) = (start_proxy(""), start_mock_server(HELLO_RESPONSE));
    let (line, header) = (format!("GET http://{target}/"), create_tenant_header("b"));
    let mut responses = Vec::from_iter((0..70).map(|_| {
        let mut response = proxy.send_request(&line, &header);
        assert_eq!(response.read_text(), "hello");
        response
    }));
    assert_tunnels_open(&proxy);
    assert_eq!(responses[0].stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn unauthenticated_connections_do_not_evict_connections_of_tenant() {
    let (proxy, (target, _requests)) = (start_proxy(""), start_mock_server(HELLO_RESPONSE));
    let header = create_tenant_header("b");
    let tunnel = proxy.open_tunnel(start_echo_server(), &header);
    let request = format!("GET http://{target}/ HTTP/1.1\r\n{header}\r\n");
    let mut idle = send_raw_request(proxy.address, &request);
    assert_eq!(idle.read_text(), "hello");
    let slow_target = start_tcp_server(|mut stream| {
        read_head(&mut stream)?;
        stream.read_exact(&mut [0])?;
        stream.write_all(HELLO_RESPONSE.as_bytes())
    });
    let head = format!("PUT http://{slow_target}/ HTTP/1.1\r\n{header}content-length: 1\r\n\r\n");
    let mut upload = connect_and_write(proxy.address, head);
    wait_until(|| proxy.get_metric("open") == 2);

    let _streams = open_connections(&proxy, "");
    assert_tunnels_open(&proxy);
    assert!(is_echoing(&tunnel));
    for (stream, bytes) in [(&mut upload, "x"), (&mut idle.stream, &request)] {
        stream.write_all(bytes.as_bytes()).unwrap();
        assert_eq!(RawResponse::read(stream.try_clone().unwrap()).status, 200);
    }
}

#[test]
fn idle_connections_do_not_block_health_check() {
    let proxy = start_proxy("");
    let _streams = Vec::from_iter((0..30).map(|_| connect_and_write(proxy.admin, "GET")));
    let response = send_raw_request(proxy.admin, "GET /healthz HTTP/1.1\r\n\r\n");
    assert_eq!(response.status, 200);
}

/// No timeout closes a connection during a test, so only eviction can.
fn start_proxy(flags: &str) -> ProxyProcess {
    let tokens = create_token_file(&TENANTS);
    let files = [("policy", LOOPBACK_POLICY), ("tokens", &tokens)];
    ProxyProcess::start_with_descriptor_limit(160, &format!("--head-timeout 1h {flags}"), &files)
}

/// Opens more connections than the proxy has descriptors.
fn open_connections(proxy: &ProxyProcess, bytes: &str) -> Vec<TcpStream> {
    Vec::from_iter((0..170).map(|_| connect_and_write(proxy.address, bytes)))
}

#[track_caller]
fn assert_tunnels_open(proxy: &ProxyProcess) {
    let (target, header) = (start_echo_server(), create_tenant_header("a"));
    let tunnels = [(); 6].map(|()| proxy.open_tunnel(target, &header));
    assert!(tunnels.iter().all(is_echoing));
}
