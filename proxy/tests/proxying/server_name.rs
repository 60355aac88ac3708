//! The ClientHello check on tunnels that a host allowlist admitted.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

#[cfg(feature = "aws-lc-rs")]
use rustls::crypto::aws_lc_rs as provider;
#[cfg(not(feature = "aws-lc-rs"))]
use rustls::crypto::ring as provider;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use sha2::{Digest, Sha256};

use crate::process::{LOOPBACK_POLICY, ProxyProcess};
use crate::sockets::*;

const ALLOWLIST_POLICY: &str = "allow_loopback = true\nallow_hosts = ['localhost']";
const CHANGE_CIPHER_SPEC: &[u8] = &[20, 3, 3, 0, 1, 1];

#[test]
fn matching_client_hello_is_forwarded_in_any_fragmentation() {
    let proxy = ProxyProcess::start("", &[("policy", ALLOWLIST_POLICY)]);
    for name in ["localhost", "LocalHost", "localhost."] {
        for fragment_bytes in [1, 3, 100, 16_384] {
            let records = encode_records(&build_client_hello(name), fragment_bytes);
            let (early_data, rest) = records.split_at(fragment_bytes.min(records.len()) - 1);
            let (client, server) = open_tunnel(&proxy, early_data);
            (&client).write_all(rest).unwrap();
            assert_receives(&server, &records);
            assert_relayed(&server, &client, &build_server_hello([0; 32]));
            assert_relayed(&client, &server, b"\x16 is not inspected any more");
        }
    }
}

#[test]
fn client_hello_for_another_host_is_blocked_and_logged() {
    let proxy = ProxyProcess::start("", &[("policy", ALLOWLIST_POLICY)]);
    let [allowed, other, unnamed] =
        ["localhost", "other.example", "127.0.0.1"].map(build_client_hello);
    let warning_alert = vec![21, 3, 3, 0, 2, 1, 90];
    for (bytes, expected_message) in [
        (encode_records(&other, 16_384), "other.example"),
        (encode_records(&other, 1), "other.example"),
        (encode_records(&unnamed, 16_384), "no server name"),
        (
            [warning_alert, encode_records(&other, 99)].concat(),
            "valid",
        ),
        (encode_records(&[allowed, other].concat(), 16_384), "valid"),
        (vec![22, 3, 1, 0, 0], "valid"),
        (encode_records(&[1, 1, 0, 0], 4), "valid"),
    ] {
        let (client, server) = open_tunnel(&proxy, b"");
        (&client).write_all(&bytes).unwrap();
        assert_blocked(&proxy, &server, expected_message);
    }
}

#[test]
fn second_client_hello_after_retry_request_is_checked() {
    let proxy = ProxyProcess::start("", &[("policy", ALLOWLIST_POLICY)]);
    let retry_request = build_server_hello(Sha256::digest("HelloRetryRequest").into());
    let [allowed, other] =
        ["localhost", "other.example"].map(|name| encode_records(&build_client_hello(name), 50));
    for (second_hello, is_pipelined) in [(&allowed, false), (&other, false), (&other, true)] {
        let (client, server) = open_tunnel(&proxy, b"");
        let second_flight = [CHANGE_CIPHER_SPEC, second_hello].concat();
        let (before, after) = second_flight.split_at(second_flight.len() * is_pipelined as usize);
        (&client).write_all(&[&allowed, before].concat()).unwrap();
        assert_receives(&server, &allowed);
        (&server).write_all(&retry_request).unwrap();
        if !is_pipelined {
            assert_receives(&client, &retry_request);
            (&client).write_all(after).unwrap();
        }
        if *second_hello == allowed {
            assert_receives(&server, &second_flight);
        } else {
            assert_receives(&server, CHANGE_CIPHER_SPEC);
            assert_blocked(&proxy, &server, "other.example");
        }
    }
}

#[test]
fn other_protocols_pass_on_ports_other_than_443() {
    let proxy = ProxyProcess::start("", &[("policy", ALLOWLIST_POLICY)]);
    let (client, server) = open_tunnel(&proxy, b"");
    assert_relayed(&client, &server, b"the client sends first");
    let (client, server) = open_tunnel(&proxy, b"");
    assert_relayed(&server, &client, b"the server sends first");
    assert_relayed(&client, &server, b"\x16 is not TLS");
    let (client, server) = open_tunnel(&proxy, b"");
    client.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!((&server).read(&mut [0]).unwrap(), 0);
    assert_relayed(&server, &client, b"after a half-close");
}

#[test]
fn tunnel_without_allowlist_is_not_inspected() {
    let proxy = ProxyProcess::start("", &[("policy", LOOPBACK_POLICY)]);
    let (client, server) = open_tunnel(&proxy, b"");
    let records = encode_records(&build_client_hello("other.example"), 100);
    assert_relayed(&client, &server, &records);
}

#[test]
fn reload_revokes_tunnel_during_handshake() {
    let proxy = ProxyProcess::start("", &[("policy", ALLOWLIST_POLICY)]);
    let (client, _server) = open_tunnel(&proxy, &[22]);
    proxy.reload("policy", "version = 1");
    assert!(is_reset(&client));
    assert_eq!(proxy.wait_for_log_event("tunnel_closed")["end"], "revoked");
}

/// Returns the client's and the server's end of a tunnel to `localhost`.
fn open_tunnel(proxy: &ProxyProcess, early_data: &[u8]) -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let head = format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\n");
    let response = send_raw_request(proxy.address, [head.as_bytes(), early_data].concat());
    assert_eq!(response.status, 200);
    let (server, _) = listener.accept().unwrap();
    server.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    (response.stream, server)
}

/// Returns a ClientHello message without its record header. For an IP address it has no name.
#[allow(deprecated, reason = "ring has no post-quantum key exchange")]
fn build_client_hello(name: &str) -> Vec<u8> {
    let config = ClientConfig::builder_with_provider(provider::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    // rustls normalises names, so give it a placeholder of the same length and overwrite that.
    let placeholder = name.replace(|c| c == '.' || char::is_alphabetic(c), "x");
    let is_address = name.parse::<std::net::IpAddr>().is_ok();
    let server_name = if is_address { name } else { &placeholder };
    let connection =
        ClientConnection::new(Arc::new(config), server_name.to_owned().try_into().unwrap());
    let mut record = Vec::new();
    connection.unwrap().write_tls(&mut record).unwrap();
    let mut windows = record.windows(name.len());
    if let Some(index) = windows.position(|bytes| bytes == placeholder.as_bytes()) {
        record[index..][..name.len()].copy_from_slice(name.as_bytes());
    }
    record.split_off(5)
}

/// Returns a ServerHello that ends after `random`, fragmented into several records.
fn build_server_hello(random: [u8; 32]) -> Vec<u8> {
    encode_records(&[&[2, 0, 0, 34, 3, 3], &random[..]].concat(), 7)
}

fn encode_records(message: &[u8], fragment_bytes: usize) -> Vec<u8> {
    let encode_record = |fragment: &[u8]| {
        let length = (fragment.len() as u16).to_be_bytes();
        [&[22, 3, 1], &length[..], fragment].concat()
    };
    (message.chunks(fragment_bytes).flat_map(encode_record)).collect()
}

#[track_caller]
fn assert_receives(mut stream: &TcpStream, expected: &[u8]) {
    let mut received = vec![0; expected.len()];
    stream.read_exact(&mut received).unwrap();
    assert_eq!(received, expected);
}

#[track_caller]
fn assert_relayed(mut sender: &TcpStream, receiver: &TcpStream, bytes: &[u8]) {
    sender.write_all(bytes).unwrap();
    assert_receives(receiver, bytes);
}

#[track_caller]
fn assert_blocked(proxy: &ProxyProcess, mut server: &TcpStream, expected_message: &str) {
    assert_eq!(
        server.read(&mut [0]).unwrap_or(0),
        0,
        "a byte was forwarded"
    );
    let mut lines = std::iter::repeat_with(|| proxy.wait_for_log_event("tunnel_closed"));
    let line = lines.find(|line| line["end"] == "blocked").unwrap();
    let message = line["message"].as_str().unwrap();
    assert!(message.contains(expected_message), "{message}");
}
