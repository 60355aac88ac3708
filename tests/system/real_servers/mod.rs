//! The client against third-party servers: nginx, Node, dnsmasq, tinyproxy and microsocks.
//!
//! Install Debian's nginx-light, nodejs, dnsmasq-base, tinyproxy-bin and microsocks, then run
//! `cargo test --all-features --test system -- --ignored real_servers::`.

use std::collections::HashSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use egress_guard::{Bytes, Client, Delivery, ErrorKind, Policy};
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy;
use hyper_util::rt::TokioExecutor;
use tokio::time::{sleep, timeout};

use self::daemon::Daemon;
use self::fixture::NginxFixture;
use crate::support::loopback::{ALLOWED_IP, BLOCKED_IP};
use crate::support::pki::CertificateAuthority;
use crate::support::{assert_error_kind, ms, read_until_closed, secs, write_and_flush};

mod daemon;
mod fixture;
mod http2;
mod proxies;

const VERSIONS: [&str; 2] = ["TLSv1.2", "TLSv1.3"];

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn sni_and_host_are_sent_over_both_tls_versions() {
    for version in VERSIONS {
        let fixture = NginxFixture::new(&format!("ssl_protocols {version};"));
        let response = fixture
            .get(&fixture.client_builder().build().unwrap())
            .await;
        assert_eq!(response["x-tls"], version);
        assert_eq!(response["x-sni"], "a.test");
        let port = fixture.nginx.address.port();
        assert_eq!(response["x-host"], format!("a.test:{port}"));
    }
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn sessions_resume_by_ticket_and_id_but_not_across_tls_configs() {
    let stores = [
        "ssl_session_tickets on;",
        "ssl_session_tickets off; ssl_session_cache shared:sessions:1m;",
    ];
    for (version, store) in VERSIONS.into_iter().flat_map(|v| stores.map(|s| (v, s))) {
        let fixture = NginxFixture::new(&format!(
            "ssl_protocols {version}; keepalive_timeout 0; {store}"
        ));
        let client = fixture.client_builder().build().unwrap();
        let other_identity =
            client.with_tls(fixture.authority.tls_config_builder().build().unwrap());
        let mut resumed = Vec::new();
        for client in [&client, &client, &client, &client, &other_identity] {
            resumed.push(fixture.get(client).await["x-session"] == "r");
        }
        assert_eq!(
            resumed,
            [false, true, true, true, false],
            "{version} {store}"
        );
    }
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn cbc_only_server_gives_no_shared_cipher_error() {
    let fixture =
        NginxFixture::new("ssl_protocols TLSv1.2; ssl_ciphers ECDHE-ECDSA-AES128-SHA256;");
    let client = fixture.client_builder().build().unwrap();
    let error = assert_error_kind(
        client.get(fixture.nginx.url("/")).send().await,
        ErrorKind::Tls,
    );
    assert!(error.to_string().contains("no shared cipher"), "{error}");
    assert_eq!(error.delivery(), Delivery::NotSent);
    assert!(!error.is_transient());
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn client_certificate_is_sent_only_by_its_handle() {
    for version in VERSIONS {
        let fixture = NginxFixture::new(&format!(
            "ssl_protocols {version}; ssl_client_certificate authority.pem; ssl_verify_client on;"
        ));
        let anonymous = fixture.client_builder().build().unwrap();
        let certified_by = |authority: &CertificateAuthority| {
            let leaf = authority.issue_leaf(&["acme"]);
            let tls = fixture
                .authority
                .tls_config_builder()
                .client_certificate_pem(leaf.chain, leaf.key);
            anonymous.with_tls(tls.build().unwrap())
        };
        let response = fixture.get(&certified_by(&fixture.authority)).await;
        assert_eq!(response["x-client"], "CN=acme");

        // The certified connection is in the pool. nginx refuses in HTTP, after the handshake.
        for client in [
            &anonymous,
            &certified_by(&CertificateAuthority::new("another root")),
        ] {
            let response = client.get(fixture.nginx.url("/")).send().await.unwrap();
            assert_eq!(response.status(), 400, "{version}");
            assert!(response.text().contains("SSL certificate"), "{version}");
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn gzip_is_decoded_and_limited_after_decoding() {
    let fixture = NginxFixture::new("gzip on; gzip_types *;");
    let page: String = (0..50_000).map(|n| format!("this is line {n}\n")).collect();
    fs::write(fixture.nginx.directory.join("page"), &page).unwrap();
    let client = fixture.client_builder().build().unwrap();
    let get = |cap| {
        client
            .get(fixture.nginx.url("/page"))
            .max_response_bytes(cap)
    };

    let plain = get(page.len()).send().await.unwrap();
    let compressed = get(page.len()).accept_compression().send().await.unwrap();
    assert!(plain.text() == page && compressed.text() == page);
    let [plain, compressed] = [&plain, &compressed].map(|response| &response.receipt().hops[0]);
    assert!(compressed.bytes_received * 4 < plain.bytes_received);

    let over = get(page.len() - 1).accept_compression().send().await;
    let error = assert_error_kind(over, ErrorKind::TooLarge);
    assert!(error.partial_body().starts_with(b"this is line 0\n"));
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn per_connection_request_limit_loses_no_post() {
    let fixture = NginxFixture::new("keepalive_requests 3;");
    let client = fixture.client_builder().build().unwrap();
    let mut connections = Vec::new();
    for _ in 0..30 {
        let response = client
            .post(fixture.nginx.url("/"))
            .body("hello")
            .send()
            .await;
        connections.push(response.unwrap().headers()["x-connection"].clone());
    }
    let runs: Vec<_> = connections
        .chunk_by(|a, b| a == b)
        .map(<[_]>::len)
        .collect();
    assert_eq!(runs, [3; 10]);
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn keep_alive_header_expires_idle_connection() {
    // nginx and the client would each keep it for minutes, but nginx announces 2 s.
    let fixture = NginxFixture::new("keepalive_timeout 300s 2s;");
    let client = fixture
        .client_builder()
        .pool_idle_timeout(secs(300))
        .build()
        .unwrap();
    let start = Instant::now();
    let first = fixture.get(&client).await;
    assert_eq!(first["keep-alive"], "timeout=2");
    assert_eq!(client.stats().idle_connections, 1);

    while client.stats().idle_connections > 0 {
        assert!(start.elapsed() < secs(20), "the hint was ignored");
        sleep(ms(20)).await;
    }
    assert!(start.elapsed() >= secs(1));
    assert_ne!(
        fixture.get(&client).await["x-connection"],
        first["x-connection"]
    );
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn unannounced_idle_close_loses_no_post() {
    let fixture = NginxFixture::new("keepalive_timeout 100ms;");
    let client = fixture
        .client_builder()
        .pool_idle_timeout(secs(300))
        .build()
        .unwrap();
    fixture.get(&client).await;

    // Once nginx has closed a younger connection, it has closed the pooled one.
    let url = fixture.nginx.url("/");
    let mut younger = client.connector().connect(&url).await.unwrap();
    let request = b"GET / HTTP/1.1\r\nhost: a.test\r\n\r\n";
    write_and_flush(&mut younger, request).await.unwrap();
    timeout(secs(20), read_until_closed(&mut younger))
        .await
        .unwrap();

    assert_eq!(client.stats().idle_connections, 1);
    let response = client.post(url).body("hello").send().await.unwrap();
    assert_eq!(response.text(), "ok");
    assert!(!response.receipt().hops[0].reused);
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn early_413_is_response_with_and_without_lingering_close() {
    const UPLOAD: usize = 32 << 20;
    let upload = Bytes::from(vec![b'x'; UPLOAD]);
    for lingering in ["on", "off"] {
        let fixture = NginxFixture::new(&format!(
            "client_max_body_size 1k; lingering_close {lingering};"
        ));
        let client = fixture
            .client_builder()
            .max_request_bytes(UPLOAD)
            .build()
            .unwrap();
        for _ in 0..5 {
            let post = client.post(fixture.nginx.url("/")).body(upload.clone());
            assert_eq!(post.send().await.unwrap().status(), 413, "{lingering}");
            assert_eq!(client.stats().idle_connections, 0);
            fixture.get(&client).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn connector_negotiates_http2_when_offered() {
    let fixture = NginxFixture::new("");
    let connector = fixture.client_builder().build().unwrap().connector();
    let stack = |connector| {
        legacy::Client::builder(TokioExecutor::new()).build::<_, Empty<Bytes>>(connector)
    };
    let uri: http::Uri = fixture.nginx.url("/").parse().unwrap();
    let response = stack(connector.clone()).get(uri.clone()).await.unwrap();
    assert_eq!(response.version(), http::Version::HTTP_11);

    let http2 = stack(connector.offer_http2());
    let first = http2.get(uri.clone()).await.unwrap();
    for response in join_all((0..20).map(|_| http2.get(uri.clone()))).await {
        let (head, body) = response.unwrap().into_parts();
        assert_eq!(head.version, http::Version::HTTP_2);
        assert_eq!(
            head.headers["x-connection"],
            first.headers()["x-connection"]
        );
        assert_eq!(body.collect().await.unwrap().to_bytes(), "ok");
    }
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn cname_chain_is_checked_by_final_address_and_keeps_original_name() {
    let chain = |end| {
        format!(
            "cname=a.test,b.test\ncname=b.test,c.test\ncname=c.test,d.test\nhost-record=d.test,{end}"
        )
    };
    let mut fixture = NginxFixture::new("");
    fixture.dns = Daemon::start_dnsmasq(&chain(ALLOWED_IP));
    let response = fixture
        .get(&fixture.client_builder().build().unwrap())
        .await;
    assert_eq!(response["x-sni"], "a.test");
    fixture.dns.wait_for_log_line("a.test is <CNAME>");

    fixture.dns = Daemon::start_dnsmasq(&chain(BLOCKED_IP));
    let (client, blocked_listener) = (
        fixture.client_builder().build().unwrap(),
        fixture.bind_blocked_listener(),
    );
    let error = assert_error_kind(
        client.get(fixture.nginx.url("/")).send().await,
        ErrorKind::Blocked,
    );
    assert_eq!(error.receipt().hops[0].addresses[0].address, BLOCKED_IP);
    blocked_listener.assert_no_connection();

    let unknown = assert_error_kind(client.check("https://unknown.test/").await, ErrorKind::Dns);
    assert!(!unknown.is_transient());
}

#[tokio::test]
#[ignore = "needs dnsmasq"]
async fn truncated_udp_answer_is_fully_checked_over_tcp() {
    // At 16 bytes a record, these need TCP. They are only checked, and never dialled.
    let addresses = (1..=250).map(|last| IpAddr::from(Ipv4Addr::new(127, 0, 1, last)));
    let addresses: HashSet<_> = addresses.collect();
    let records = addresses
        .iter()
        .map(|ip| format!("host-record=long.test,{ip}\n"));
    let dns = Daemon::start_dnsmasq(&(records.collect::<String>() + "edns-packet-max=512"));
    let policy = Policy::default().allow("127.0.1.0/24".parse().unwrap());
    let client = Client::builder()
        .policy(policy.clone())
        .nameservers([dns.address]);
    let client = client.build().unwrap();

    let receipt = client.check("https://long.test/").await.unwrap();
    let verdicts = &receipt.hops[0].addresses;
    let found: HashSet<_> = verdicts.iter().map(|verdict| verdict.address).collect();
    assert_eq!(found, addresses);

    let narrower = client.restrict(policy.deny(verdicts[249].address.into()));
    assert_error_kind(
        narrower.check("https://long.test/").await,
        ErrorKind::Blocked,
    );
}
