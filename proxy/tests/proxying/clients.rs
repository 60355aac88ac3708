//! Third-party clients. Each must reach a server through the proxy, and must report a 403 from it.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::channel;

use egress_guard::{Client, Outcome, Policy};
use egress_guard_proxy::LocalProxy;
#[cfg(feature = "aws-lc-rs")]
use rustls::crypto::aws_lc_rs as provider;
#[cfg(not(feature = "aws-lc-rs"))]
use rustls::crypto::ring as provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::process::{ProxyProcess, TempDirectory, create_token_file};
use crate::sockets::*;

/// A list of branches in the format of git's plain HTTP transport.
const REFS_BODY: &str = "0123456789012345678901234567890123456789\trefs/heads/hello\n";

#[test]
fn curl_uses_proxy() {
    assert_client_uses_proxy("curl", &["-qsSf", "--max-time", "30"]);
}

#[test]
fn git_uses_proxy() {
    assert_client_uses_proxy("git", &["ls-remote"]);
}

#[test]
fn python_uses_proxy() {
    let script =
        "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], timeout=30).read())";
    assert_client_uses_proxy("python3", &["-c", script]);
}

#[test]
#[ignore = "needs Node"]
fn node_uses_proxy() {
    assert_client_uses_proxy("node", &["-e", include_str!("fetch.js")]);
}

#[test]
fn https_url_is_forwarded_over_tls() {
    let (server_address, root) = start_tls_server();
    let proxy = ProxyProcess::start("", &[("policy", "allow_loopback = true"), ("ca", &root)]);
    assert_eq!(
        proxy
            .send_request(&format!("GET https://{server_address}/"), "")
            .read_text(),
        REFS_BODY
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn local_proxy_applies_handle_to_reqwest_and_subprocess() {
    let ((secure, root), (plain, _)) = (start_tls_server(), start_mock_server(HELLO_RESPONSE));
    let rules = Policy::default().allow_http().allow_loopback();
    let (sender, receipts) = channel();
    let client = Client::builder()
        .policy(Policy::default().tenant("bank", rules).unwrap())
        .observer(move |receipt| drop(sender.send(receipt.clone())))
        .build()
        .unwrap();
    let [bank, acme] =
        ["bank", "acme"].map(|name| LocalProxy::start(&client.tenant(name)).unwrap());
    let get = |proxy: &str, url: String| {
        let root = reqwest::Certificate::from_pem(root.as_bytes()).unwrap();
        let sdk = reqwest::Client::builder().proxy(reqwest::Proxy::all(proxy).unwrap());
        sdk.tls_certs_only([root]).build().unwrap().get(url).send()
    };

    for (url, text) in [
        (format!("https://{secure}/"), REFS_BODY),
        (format!("http://{plain}/"), "hello"),
    ] {
        assert_eq!(
            get(bank.url(), url).await.unwrap().text().await.unwrap(),
            text
        );
        let receipt = receipts.recv_timeout(TEST_TIMEOUT).unwrap();
        assert_eq!(
            (receipt.tenant.as_deref(), receipt.outcome),
            (Some("bank"), Outcome::Ok)
        );
    }
    assert!(get(acme.url(), format!("https://{secure}/")).await.is_err());
    let ((token, _), (_, address)) = (
        acme.url().split_once('@').unwrap(),
        bank.url().split_once('@').unwrap(),
    );
    let cross_proxy_result = get(&format!("{token}@{address}"), format!("http://{plain}/")).await;
    assert_eq!(cross_proxy_result.unwrap().status(), 407);
    assert!(!format!("{acme:?}").contains("egp_"));

    for (proxy, text) in [
        (&bank, "hello"),
        (&acme, "egress-guard: plain http may not be used\n"),
    ] {
        let mut curl = Command::new("curl");
        curl.env("no_proxy", "*")
            .envs(proxy.env())
            .args(["-qs", &format!("http://{plain}/")]);
        assert_eq!(curl.output().unwrap().stdout, text.as_bytes());
    }
    let address: SocketAddr = address.parse().unwrap();
    let mut open = send_raw_request(address, "GET / HTTP/1.1\r\n\r\n");
    drop(bank);
    assert!(
        open.read_text().contains("token") && io::read_to_string(open.stream).unwrap().is_empty()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn local_proxy_env_covers_redirect_to_ftp() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let location = format!("location: ftp://{}/", listener.local_addr().unwrap());
    let (target, _requests) = start_mock_server(&format!(
        "HTTP/1.1 302 Found\r\n{location}\r\ncontent-length: 0\r\n\r\n"
    ));
    let policy = Policy::default().allow_http().allow_loopback();
    let proxy = LocalProxy::start(&Client::builder().policy(policy).build().unwrap()).unwrap();

    let script = "import sys, urllib.request as u; u.urlopen(sys.argv[1], timeout=5)";
    let mut python = Command::new("python3");
    python
        .envs(proxy.env())
        .args(["-c", script, &format!("http://{target}/")]);
    let stderr = String::from_utf8(python.output().unwrap().stderr).unwrap();
    assert!(
        listener.accept().is_err() && stderr.contains("HTTP Error 400"),
        "{stderr}"
    );
}

fn assert_client_uses_proxy(program: &str, arguments: &[&str]) {
    let policy = "[tenants.bank]\nallow_loopback = true\nallow_http = true";
    let proxy = ProxyProcess::start(
        "",
        &[
            ("policy", policy),
            ("tokens", &create_token_file(&["bank", "acme"])),
        ],
    );
    let ((secure, root), files) = (start_tls_server(), TempDirectory::new());
    let root = files.write("root.pem", root);
    for url in [
        format!("https://{secure}/app.git"),
        format!(
            "http://{}/app.git",
            start_mock_server(&build_refs_response()).0
        ),
    ] {
        for (tenant, is_allowed) in [("bank", true), ("acme", false)] {
            let proxy_url = format!("http://{tenant}:{tenant}-token@{}", proxy.address);
            let roots = [
                "CURL_CA_BUNDLE",
                "GIT_SSL_CAINFO",
                "SSL_CERT_FILE",
                "NODE_EXTRA_CA_CERTS",
            ];
            let output = Command::new(program)
                .args(arguments)
                .arg(&url)
                .envs([
                    ("http_proxy", &*proxy_url),
                    ("https_proxy", &proxy_url),
                    ("no_proxy", ""),
                    ("NO_PROXY", ""),
                ])
                .envs([
                    ("GIT_CONFIG_GLOBAL", "/dev/null"),
                    ("GIT_CONFIG_NOSYSTEM", "1"),
                ])
                .envs(roots.map(|name| (name, &root)))
                .output()
                .unwrap_or_else(|error| panic!("this test needs {program}: {error}"));
            let [stdout, stderr] =
                [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
            let expected = if is_allowed {
                stdout.contains("refs/heads/hello")
            } else {
                stderr.contains("403")
            };
            assert!(
                expected && output.status.success() == is_allowed,
                "{tenant}, {url}: {stderr}"
            );
        }
    }
}

/// Serves [`REFS_BODY`] over TLS, and returns its address and its root certificate.
#[allow(deprecated, reason = "ring has no post-quantum key exchange")]
fn start_tls_server() -> (SocketAddr, String) {
    let mut root = rcgen::CertificateParams::default();
    root.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    root.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
    root.distinguished_name
        .push(rcgen::DnType::CommonName, "test root");
    let root =
        rcgen::CertifiedIssuer::self_signed(root, rcgen::KeyPair::generate().unwrap()).unwrap();
    let mut leaf = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    leaf.use_authority_key_identifier_extension = true;
    let key = rcgen::KeyPair::generate().unwrap();
    let chain = vec![leaf.signed_by(&key, &root).unwrap().into()];

    // reqwest uses the process's provider.
    provider::default_provider().install_default().ok();
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(provider::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let config = Arc::new(config.with_single_cert(chain, key).unwrap());
    let address = start_tcp_server(move |stream| {
        let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
        loop {
            read_head(&mut stream)?;
            stream.write_all(build_refs_response().as_bytes())?;
        }
    });
    (address, root.pem())
}

fn build_refs_response() -> String {
    format!(
        "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{REFS_BODY}",
        REFS_BODY.len()
    )
}
