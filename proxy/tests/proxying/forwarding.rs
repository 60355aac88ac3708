use std::io::{self, Read, Write};
use std::sync::mpsc::channel;

use crate::process::{LOOPBACK_POLICY, ProxyProcess, create_tenant_header, create_token_file};
use crate::sockets::*;

#[test]
fn request_is_forwarded_without_hop_by_hop_headers() {
    let proxy = ProxyProcess::start(
        "",
        &[
            ("policy", LOOPBACK_POLICY),
            ("tokens", &create_token_file(&["acme"])),
        ],
    );
    let (target, requests) = start_mock_server(HELLO_RESPONSE);
    let own = "host: other.example\r\nconnection: keep-alive, X-Hop\r\nx-hop: 1\r\nte: trailers\r\n\
               proxy-connection: keep-alive\r\nkeep-alive: 5\r\nupgrade: h2c\r\n";
    let rest = "x-b: 1\r\nx-b: 2\r\nx-a: \u{e9}\r\nauthorization: Bearer t\r\ncontent-length: 5\r\n\r\nevent";
    let line = format!("POST http://{target}/a%2Fb/../c?x=1 HTTP/1.1");
    let mut response = send_raw_request(
        proxy.address,
        format!("{line}\r\n{own}{}{rest}", create_tenant_header("acme")),
    );
    assert_eq!(response.read_text(), "hello");
    let expected = format!("POST /a%2Fb/../c?x=1 HTTP/1.1\r\nhost: {target}\r\n{rest}");
    assert_eq!(requests.recv().unwrap(), expected);

    // The token on the first request does not authenticate the next.
    write!(response.stream, "GET http://{target}/ HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(RawResponse::read(response.stream).status, 407);
}

#[test]
fn repeated_single_value_header_is_rejected() {
    let (proxy, (target, requests)) = (
        ProxyProcess::start_with_loopback(""),
        start_mock_server(HELLO_RESPONSE),
    );
    for name in ["authorization", "content-type", "user-agent"] {
        let headers = format!("{name}: a\r\n{name}: b\r\n");
        let mut response = proxy.send_request(&format!("GET http://{target}/"), &headers);
        assert_eq!(response.status, 400);
        assert!(response.read_text().contains(name));
    }
    assert!(requests.try_recv().is_err());
}

#[test]
fn request_with_trailer_header_is_rejected() {
    let (proxy, (target, requests)) = (
        ProxyProcess::start_with_loopback(""),
        start_mock_server(HELLO_RESPONSE),
    );
    let rest =
        "transfer-encoding: chunked\r\ntrailer: x-sum\r\n\r\n1\r\na\r\n0\r\nx-sum: 1\r\n\r\n";
    let request = format!("PUT http://{target}/ HTTP/1.1\r\n{rest}");
    let mut response = send_raw_request(proxy.address, request);
    assert_eq!(response.status, 400);
    assert!(response.read_text().contains("trailers"));
    assert!(requests.try_recv().is_err());
}

#[test]
fn response_trailers_are_dropped() {
    let head = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\ntrailer: x-sum\r\n\r\n";
    let (target, _) = start_mock_server(&format!("{head}1\r\na\r\n0\r\nx-sum: 1\r\n\r\n"));
    let proxy = ProxyProcess::start_with_loopback("");
    let headers = "te: trailers\r\nconnection: close\r\n";
    let response = proxy.send_request(&format!("GET http://{target}/"), headers);
    assert!(!response.head.contains("x-sum"));
    let body = io::read_to_string(response.stream).unwrap();
    assert_eq!(body, "1\r\na\r\n0\r\n\r\n");
}

#[test]
fn response_is_neither_decoded_nor_followed() {
    let proxy = ProxyProcess::start_with_loopback("");
    let kept = "HTTP/1.1 302 Found\r\nlocation: /next\r\ncontent-encoding: gzip\r\n\
                set-cookie: a=1\r\nset-cookie: b=2\r\nproxy-status: cdn\r\n";
    let dropped = "connection: x-hop\r\nx-hop: 1\r\nproxy-authenticate: Basic\r\n\
                   proxy-status: egress-guard; error=http_request_denied\r\n";
    let (target, _) = start_mock_server(&format!("{kept}{dropped}content-length: 3, 3\r\n\r\nraw"));
    let mut response = proxy.send_request(&format!("GET http://{target}/"), "");
    let added = "content-length: 3\r\nkeep-alive: timeout=3600\r\n";
    assert_eq!(response.head, format!("{kept}{added}\r\n"));
    assert_eq!(response.read_text(), "raw");
}

#[test]
fn content_length_is_dropped_for_chunked_and_kept_for_head() {
    let proxy = ProxyProcess::start_with_loopback("--max-response-bytes 10");
    let head = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\ntransfer-encoding: chunked\r\n\r\n";
    let (target, _) = start_mock_server(&format!("{head}5\r\nhello\r\n0\r\n\r\n"));
    let response = send_raw_request(
        proxy.address,
        format!("GET http://{target}/ HTTP/1.0\r\n\r\n"),
    );
    assert_eq!(io::read_to_string(response.stream).unwrap(), "hello");

    let (target, _) = start_mock_server("HTTP/1.1 200 OK\r\ncontent-length: 999\r\n\r\n");
    let response = proxy.send_request(&format!("HEAD http://{target}/"), "");
    assert!(response.status == 200 && response.head.contains("content-length: 999"));
}

#[test]
fn bodies_stream_in_both_directions() {
    let target = start_tcp_server(|mut stream| {
        read_head(&mut stream)?;
        stream.write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")?;
        io::copy(&mut &stream, &mut &stream).map(drop)
    });
    let proxy = ProxyProcess::start_with_loopback("");
    let mut response = proxy.send_request(
        &format!("POST http://{target}/"),
        "transfer-encoding: chunked\r\n",
    );
    for chunk in ["3\r\none\r\n", "3\r\ntwo\r\n", "0\r\n\r\n"] {
        let mut received = vec![0; chunk.len()];
        response.stream.write_all(chunk.as_bytes()).unwrap();
        response.stream.read_exact(&mut received).unwrap();
        assert_eq!(received, chunk.as_bytes());
    }
}

#[test]
fn pooled_connection_is_shared_and_rechecked() {
    let (proxy, (target, _)) = (
        ProxyProcess::start_with_loopback(""),
        start_mock_server(HELLO_RESPONSE),
    );
    let get = || {
        proxy
            .send_request(&format!("GET http://{target}/"), "")
            .status
    };
    let is_reused =
        || get() == 200 && proxy.wait_for_log_event("request")["hops"][0]["reused"] == true;
    assert!(!is_reused());
    wait_until(is_reused);
    proxy.reload("policy", "allow_http = true");
    assert_eq!(get(), 403);
}

#[test]
fn client_disconnect_closes_server_connection() {
    let (sender, events) = channel();
    let target = start_tcp_server(move |mut stream| {
        read_head(&mut stream)?;
        sender.send("requested").ok();
        io::read_to_string(stream).ok();
        sender.send("closed").map_err(io::Error::other)
    });
    let proxy = ProxyProcess::start_with_loopback("");
    let client = connect_and_write(
        proxy.address,
        format!("GET http://{target}/ HTTP/1.1\r\n\r\n"),
    );
    assert_eq!(events.recv_timeout(TEST_TIMEOUT), Ok("requested"));
    drop(client);
    assert_eq!(events.recv_timeout(TEST_TIMEOUT), Ok("closed"));
    assert_eq!(proxy.wait_for_log_event("request")["outcome"], "unfinished");
}

#[test]
fn error_responses_have_proxy_status_header() {
    let proxy = ProxyProcess::start_with_loopback("--request-timeout 1s");
    let silent = start_tcp_server(|stream| io::read_to_string(stream).map(drop));
    for (line, headers, status, error) in [
        (
            format!("GET http://{}/", start_mock_server("nonsense\r\n\r\n").0),
            "",
            502,
            "http_protocol_error",
        ),
        (
            format!("GET https://{}/", start_echo_server()),
            "",
            502,
            "tls_protocol_error",
        ),
        (
            format!("GET http://{silent}/"),
            "",
            504,
            "http_response_timeout",
        ),
        (
            format!("PUT http://{silent}/"),
            "transfer-encoding: gzip, chunked\r\n",
            400,
            "http_request_error",
        ),
        (
            format!("GET ftp://{silent}/"),
            "",
            400,
            "http_request_error",
        ),
        (
            format!("CONNECT user@{silent}"),
            "",
            400,
            "http_request_error",
        ),
        (
            format!("CONNECT {silent}"),
            "content-length: 5\r\n",
            400,
            "http_request_error",
        ),
        (
            "GET /".to_owned(),
            &format!("host: {silent}\r\n"),
            400,
            "http_request_error",
        ),
    ] {
        let response = proxy.send_request(&line, headers);
        assert_eq!(response.status, status, "{line}");
        let header = format!("proxy-status: egress-guard; error={error}\r\n");
        assert!(response.head.contains(&header), "{line}: {}", response.head);
    }
}

#[test]
fn response_at_size_limit_is_forwarded() {
    let (proxy, (target, _)) = (
        ProxyProcess::start_with_loopback("--max-response-bytes 5"),
        start_mock_server(HELLO_RESPONSE),
    );
    let mut response = proxy.send_request(&format!("GET http://{target}/"), "");
    assert_eq!(response.read_text(), "hello");
}
