use std::io::Write;
use std::net::TcpListener;

use crate::process::{LOOPBACK_POLICY, ProxyProcess, create_tenant_header, create_token_file};
use crate::sockets::*;

#[test]
fn log_line_has_receipt_fields_and_no_secret() {
    let proxy = ProxyProcess::start(
        "",
        &[
            ("policy", LOOPBACK_POLICY),
            ("tokens", &create_token_file(&["acme"])),
        ],
    );
    let (target, _) = start_mock_server(HELLO_RESPONSE);
    let headers = format!("{}x-key: secret\r\n", create_tenant_header("acme"));
    proxy
        .send_request(
            &format!("GET http://user:secret@{target}/secret?secret"),
            &headers,
        )
        .read_text();
    let line = proxy.wait_for_log_event("request");
    assert!(line["tenant"] == "acme" && line["outcome"] == "ok" && line["status"] == 200);
    assert_eq!(line["hops"][0]["peer"], target.to_string());
    assert!(
        !["secret", "acme-token"]
            .iter()
            .any(|word| line.to_string().contains(word))
    );
    assert_eq!(
        proxy.get_metric(r#"decisions_total{kind="request",outcome="ok"}"#),
        1
    );
    assert_eq!(
        send_raw_request(proxy.admin, "GET /healthz HTTP/1.1\r\n\r\n").read_text(),
        "ok\n"
    );
}

#[test]
fn method_is_truncated_in_log_and_absent_from_metrics() {
    let proxy = ProxyProcess::start_with_loopback("");
    proxy.send_request(&format!("{} /\"}}", "WORD".repeat(5000)), "");
    assert_eq!(
        proxy.wait_for_log_event("request")["method"],
        "WORD".repeat(8)
    );
    assert!(
        !send_raw_request(proxy.admin, "GET /metrics HTTP/1.1\r\n\r\n")
            .read_text()
            .contains("WORD")
    );
}

#[test]
fn report_only_policy_is_logged_and_not_enforced() {
    let (listed, unlisted) = (start_echo_server(), start_echo_server());
    let report_only_policy = format!("{LOOPBACK_POLICY}allow_ports = [{}]", listed.port());
    let proxy = ProxyProcess::start(
        "",
        &[
            ("policy", LOOPBACK_POLICY),
            ("report-only", &report_only_policy),
        ],
    );
    assert!(
        is_echoing(&proxy.open_tunnel(listed, "")) && is_echoing(&proxy.open_tunnel(unlisted, ""))
    );
    assert!(proxy.wait_for_log_event("tunnel")["would_refuse"].is_null());
    let reason = format!("port {} is not allowed", unlisted.port());
    assert_eq!(proxy.wait_for_log_event("tunnel")["would_refuse"], reason);
    assert_eq!(proxy.get_metric("would_refuse_total"), 1);

    proxy.reload("policy", "version = 1");
    assert_eq!(proxy.connect(listed, "").status, 403);
}

#[test]
fn blocked_log_output_drops_and_counts_lines() {
    const SENT: u64 = 24_000;
    let proxy = ProxyProcess::start_with_loopback("");
    let stream = connect_and_write(proxy.address, "");
    let mut responses = std::io::BufReader::new(&stream);
    for _ in 0..SENT / 100 {
        (&stream)
            .write_all("GET / HTTP/1.1\r\n\r\n".repeat(100).as_bytes())
            .unwrap();
        for _ in 0..100 {
            let head = read_head(&mut responses).unwrap();
            read_body(&mut responses, &head).unwrap();
        }
    }
    let lost = proxy.get_metric("log_lines_lost_total");
    assert!(lost > 0);

    let lines = std::iter::from_fn(|| proxy.log.recv_timeout(TEST_TIMEOUT).ok());
    let kept = lines
        .take((SENT - lost) as usize)
        .filter(|line| line.contains("invalid_url"));
    assert_eq!(kept.count() as u64, SENT - lost);
    assert_eq!(proxy.wait_for_log_event("log_lost")["lines"], lost);
}

#[test]
fn blocked_log_output_does_not_delay_exit() {
    let mut proxy = ProxyProcess::start_with_loopback("");
    (0..1000).for_each(|_| drop(proxy.send_request("GET /", "")));
    proxy.send_signal("TERM");
    assert_eq!(proxy.wait_for_exit(), Some(0));
}

#[test]
fn would_refuse_omits_refusals_of_enforced_policy() {
    let proxy = ProxyProcess::start(
        "",
        &[
            ("policy", LOOPBACK_POLICY),
            ("report-only", LOOPBACK_POLICY),
        ],
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server_address = listener.local_addr().unwrap();
    let client = connect_and_write(
        proxy.address,
        format!("GET http://{server_address}/ HTTP/1.1\r\n\r\n"),
    );
    let (mut server, _) = listener.accept().unwrap();
    read_head(&mut server).unwrap();

    proxy.reload("policy", "version = 1");
    server
        .write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
        .unwrap();
    assert_eq!(RawResponse::read(client).status, 204);
    assert!(proxy.wait_for_log_event("request")["would_refuse"].is_null());
}
