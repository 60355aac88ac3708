//! The example programs, which `cargo test` builds. They connect only to loopback.

use std::convert::Infallible;
use std::io::Write;
use std::process::{Command, Stdio};

use egress_guard::Bytes;
use http_body_util::Full;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde_json::Value;

use crate::support::loopback::{ALLOWED_IP, LoopbackFixture, Server};
use crate::support::pki::{CertificateAuthority, LeafCertificate};
use crate::support::*;

fn create_example_command(name: &str) -> Command {
    let deps = std::env::current_exe().unwrap();
    let mut command = Command::new(deps.parent().unwrap().with_file_name("examples").join(name));
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// The exit status, and standard output followed by standard error.
fn run_command(command: &mut Command, input: &[u8]) -> (i32, String) {
    let mut child = command.spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
    std::thread::spawn(move || stdin.write_all(&input));
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

fn run_check_host_offline(arguments: &[&str], input: &[u8]) -> (i32, String) {
    run_command(
        create_example_command("check-host")
            .arg("--offline")
            .args(arguments),
        input,
    )
}

fn parse_outcomes(output: &str) -> String {
    let lines = output
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let outcomes: Vec<_> = lines
        .map(|line| line["outcome"].as_str().unwrap().to_owned())
        .collect();
    outcomes.join(" ")
}

fn write_temp_file(name: &str, contents: impl AsRef<[u8]>) -> String {
    let path = format!("{}/{name}", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&path, contents).unwrap();
    path
}

#[test]
fn tour_triggers_every_guard() {
    let (status, output) = run_command(&mut create_example_command("tour"), b"");
    assert!(
        status == 0 && output.contains("Every guard fired"),
        "{output}"
    );
}

#[test]
fn target_list_is_read_in_any_encoding_and_line_ending() {
    let list = "# targets\n8.8.8.8\n\n  10.0.0.1:8443  # the LAN\n2a00::1\nftp://x\nhttps://[::1]/#top\na.example";
    let utf16 = "\u{feff}"
        .encode_utf16()
        .chain(list.encode_utf16())
        .flat_map(u16::to_le_bytes);
    for encoded_list in [
        list.into(),
        list.replace('\n', "\r").into(),
        format!("\u{feff}{}", list.replace('\n', "\r\n")).into(),
        utf16.collect::<Vec<_>>(),
    ] {
        let (status, output) = run_check_host_offline(&["--json", "-"], &encoded_list);
        assert_eq!(
            (status, &*parse_outcomes(&output)),
            (2, "ok blocked ok invalid_url blocked dns")
        );
    }

    let bad = [
        &b"https://8.8.8.8/caf\xe9\n"[..],
        &vec![b'x'; 1 << 20],
        b"\n8.8.8.8",
    ]
    .concat();
    assert_eq!(
        parse_outcomes(&run_check_host_offline(&["--json", "-"], &bad).1),
        "invalid_url invalid_url ok"
    );
}

#[test]
fn exit_status_reflects_worst_outcome() {
    for (targets, status) in [
        ("8.8.8.8", 0),
        ("a.example 10.0.0.1 a.example", 1),
        ("https:// 10.0.0.1", 2),
        ("--no-such-flag", 2),
        ("8.8.8.8 a.example", 3),
    ] {
        assert_eq!(
            run_check_host_offline(&targets.split(' ').collect::<Vec<_>>(), b"").0,
            status,
            "{targets}"
        );
    }
}

#[test]
fn text_output_has_range_and_remedy_without_escape_codes() {
    let (_, output) = run_check_host_offline(&["192.168.1.9", "x\x1b[31m"], b"");
    assert!(
        output.contains("refused 192.168.1.9: private, 192.168.0.0/16 (private use, RFC 1918)")
    );
    assert!(
        output.contains("remedy: ") && !output.contains('\x1b'),
        "{output}"
    );
    assert!(
        run_check_host_offline(&["--list-ranges"], b"")
            .1
            .contains("168.63.129.16/32")
    );
}

#[test]
fn policy_file_is_applied_or_error_is_reported() {
    let good = write_temp_file("good.toml", "\u{feff}allow = [\"10.0.0.0/8\"]\r\n");
    assert_eq!(
        run_check_host_offline(&["--policy", &good, "10.0.0.1"], b"").0,
        0
    );
    let (status, output) = run_check_host_offline(
        &[
            "--policy",
            &write_temp_file("bad.toml", "alow = []"),
            "10.0.0.1",
        ],
        b"",
    );
    assert!(
        status == 2 && output.contains("bad.toml") && output.contains("`alow`"),
        "{output}"
    );
}

#[test]
fn tenant_flag_selects_tenant_table() {
    let policy = write_temp_file("tenants.toml", "[tenants.bank]\nallow = ['10.0.0.0/8']");
    for (tenant, status) in [("bank", 0), ("acme", 1)] {
        let arguments = ["--policy", &policy, "--tenant", tenant, "10.0.0.1"];
        assert_eq!(
            run_check_host_offline(&arguments, b"").0,
            status,
            "{tenant}"
        );
    }
}

#[test]
fn policy_file_is_validated_without_targets() {
    let validate = |text: &str| {
        let path = write_temp_file("validated.toml", format!("\u{feff}# rules\r\n\r\n{text}"));
        run_command(
            create_example_command("check-host").args(["--policy", &path]),
            b"",
        )
    };
    let (status, output) = validate("[tenants.bank]\r\nallow_http = true");
    assert!(status == 0 && output.contains("is a valid"), "{output}");
    let (status, output) = validate("[tenants.bank]\r\ndeny_hosts = ['a.com/1']");
    assert!(
        status == 2 && output.contains("line 4") && output.contains("not a host rule"),
        "{output}"
    );
    assert_eq!(run_check_host_offline(&[], b"").0, 2);
}

#[tokio::test(flavor = "multi_thread")]
#[allow(
    clippy::disallowed_methods,
    reason = "the test's proxy dials its own server"
)]
async fn check_host_accepts_roots_client_certificate_and_proxy() {
    let (loopback, clients) = (
        LoopbackFixture::new().await,
        CertificateAuthority::new("clients"),
    );
    let leaf = loopback.authority.issue_leaf(&["a.test"]);
    let config = leaf.to_server_config_with_client_auth(Some(&clients));
    let server = Server::start_tls(config, |stream| {
        serve_fixed_response(stream, OK_RESPONSE.into())
    })
    .await;
    let address = server.address;
    let proxy = Server::start_tcp((ALLOWED_IP, 0), move |mut socket| async move {
        read_head(&mut socket).await?;
        let mut upstream = tokio::net::TcpStream::connect(address).await.ok()?;
        write_and_flush(&mut socket, b"HTTP/1.1 200 OK\r\n\r\n").await?;
        let copied = tokio::io::copy_bidirectional(&mut socket, &mut upstream).await;
        copied.ok()
    })
    .await;

    let LeafCertificate { chain, key } = clients.issue_leaf(&["client.test"]);
    let both = write_temp_file("both.pem", format!("{chain}{key}"));
    let (chain, key) = (
        write_temp_file("chain.pem", chain),
        write_temp_file("key.pem", key),
    );
    let server_root = write_temp_file("needed-root.pem", loopback.authority.to_pem());
    let unused_root = write_temp_file("spare-root.pem", clients.to_pem());
    let dns = loopback.dns.address.to_string();
    let proxy_url = format!("http://{}", proxy.address);
    for (arguments, status, expected_output) in [
        (vec!["--cert", &chain, "--key", &key], 0, "answered 200"),
        (
            vec!["--cert", &both, "--proxy", &proxy_url],
            0,
            "answered 200",
        ),
        (vec![], 3, "tls"),
        (vec!["--cert", &chain], 2, "private key"),
        (vec!["--ca", &key], 2, "key.pem"),
        (vec!["--proxy", "socks5h://a.test"], 2, "`proxy`"),
    ] {
        let mut command = create_example_command("check-host");
        command.args([&server.url(), "--fetch", "--dns", &dns]);
        command.args([
            "--allow",
            "127.0.0.1",
            "--ca",
            &server_root,
            "--ca",
            &unused_root,
        ]);
        let (code, output) = run_command(command.args(arguments), b"");
        assert!(
            code == status && output.contains(expected_output),
            "{output}"
        );
    }
    assert_eq!(proxy.accepted.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn check_host_offers_http2_and_reports_version() {
    let loopback = LoopbackFixture::new().await;
    let mut config = loopback.create_server_config();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let both = Server::start_tls(config, |stream| async {
        let describe = service_fn(|request| async move {
            let description = format!("{} {:?}", request.method(), request.version());
            Ok::<_, Infallible>(http::Response::new(Full::<Bytes>::from(description)))
        });
        let server = auto::Builder::new(TokioExecutor::new());
        server
            .serve_connection(TokioIo::new(stream), describe)
            .await
    })
    .await;
    let http1_only = loopback.start_ok_server().await;
    let ca = write_temp_file("http2-root.pem", loopback.authority.to_pem());
    let dns = loopback.dns.address.to_string();
    let check = |server: &Server, flags: &str| {
        let mut command = create_example_command("check-host");
        command.args([&server.url(), "--ca", &ca, "--dns", &dns]);
        command.args(["--allow", "127.0.0.1"]);
        let (status, output) = run_command(command.args(flags.split(' ')), b"");
        assert_eq!(status, 0, "{flags}: {output}");
        output
    };

    for (server, flags, version, body) in [
        (&both, "--http2", "2", "GET HTTP/2.0"),
        (&both, "--http2 --fetch", "2", "GET HTTP/2.0"),
        (&both, "--http2 --data hello", "2", "POST HTTP/2.0"),
        (&both, "--fetch", "1.1", "GET HTTP/1.1"),
        (&http1_only, "--http2", "1.1", "ok"),
    ] {
        let text = check(server, flags);
        let expected_output = format!("answered 200 over HTTP/{version}:");
        assert!(text.contains(&expected_output), "{flags}: {text}");
        let json = check(server, &format!("{flags} --json"));
        let json: Value = serde_json::from_str(&json).unwrap();
        assert_eq!([&json["http_version"], &json["preview"]], [version, body]);
    }

    assert!(!check(&both, "--json").contains("http_version"));
    for flags in [["--http2", "127.0.0.1"], ["--data=hello", "127.0.0.1"]] {
        let (status, output) = run_check_host_offline(&flags, b"");
        assert!(status == 2 && output.contains("--http2"), "{output}");
    }
}

#[test]
fn closed_stdout_does_not_panic() {
    let mut child = create_example_command("check-host")
        .args(["--offline", "--json", "-"])
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    child
        .stdin
        .take()
        .unwrap()
        .write_all(&b"8.8.8.8\n".repeat(1000))
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn each_example_reaches_loopback_server() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback
        .start_tls_server(|stream| {
            serve_fixed_response(stream, encode_response(&[], br#"{"reply":"Hi"}"#).into())
        })
        .await;
    let (ca, dns) = (
        write_temp_file("ca.pem", loopback.authority.to_pem()),
        loopback.dns.address.to_string(),
    );
    let turn = serde_json::to_string_pretty(&egress_guard::agent::colvo::Turn::sample()).unwrap();
    let commented = write_temp_file("turn.json", turn.replacen(",\n", ", // a comment\r\n", 1));
    let misspelt = write_temp_file("misspelt.json", turn.replace("mandate_id", "mandate"));

    for (name, arguments, status, expected_output) in [
        ("check-host", vec!["--fetch"], 0, "answered 200"),
        (
            "check-host",
            vec!["--fetch", "--max-body", "3"],
            3,
            "too_large",
        ),
        (
            "check-host",
            vec!["--fetch", "-H", "s3cret"],
            2,
            "-H takes a header",
        ),
        (
            "check-host",
            vec!["--deny", "127.0.0.0/8"],
            1,
            "denied network",
        ),
        (
            "caller",
            vec!["--conversation", "c", "--message", "Hello"],
            0,
            "reply: Hi",
        ),
        (
            "caller",
            vec!["--conversation", "c", "--message", " "],
            2,
            "invalid_message",
        ),
        ("runner", vec!["--turn", &commented], 0, "reply: Hi"),
        (
            "runner",
            vec!["--turn", &misspelt],
            2,
            "missing field `mandate_id`",
        ),
        (
            "runner",
            vec!["--reply-path", "answer"],
            1,
            "suggested_path: reply",
        ),
    ] {
        let mut command = create_example_command(name);
        command.args([
            &server.url(),
            "--ca",
            &ca,
            "--dns",
            &dns,
            "--allow",
            "127.0.0.1",
        ]);
        let (code, output) = run_command(
            command.args(arguments).env("SIGNING_KEY", "ab".repeat(32)),
            b"",
        );
        assert!(
            code == status && output.contains(expected_output),
            "{name}: {output}"
        );
    }
}
