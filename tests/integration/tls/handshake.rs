//! TLS identities, sessions and errors, against rustls on loopback.

use std::sync::Arc;

use egress_guard::{Client, ErrorKind, TlsConfig};
use rustls::server::ProducesTickets;
use rustls::{HandshakeKind, ServerConfig};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::AsyncWriteExt;

use crate::support::loopback::{ALLOWED_IP, LoopbackFixture, Server};
use crate::support::pki::{CertificateAuthority, LeafCertificate};
use crate::support::*;

/// Responds with whether the session was resumed, and the client's certificate in hex.
async fn start_session_echo_server(config: ServerConfig) -> Server {
    Server::start_tls(config, async |stream| {
        let session = stream.get_ref().1;
        let chain = session
            .peer_certificates()
            .map(|chain| hex::encode(&chain[0]));
        let resumed = session.handshake_kind() == Some(HandshakeKind::Resumed);
        let body = format!("{resumed} {}", chain.unwrap_or_default());
        serve_fixed_response(stream, encode_response(&[], body.as_bytes()).into()).await
    })
    .await
}

async fn get_session_info(client: &Client, server: &Server, connection: &str) -> (bool, String) {
    let response = client
        .get(server.url())
        .header("connection", connection)
        .send()
        .await
        .unwrap();
    let text = response.text();
    let (resumed, certificate) = text.split_once(' ').unwrap();
    (resumed == "true", certificate.to_owned())
}

#[tokio::test]
async fn connections_and_sessions_are_isolated_by_identity() {
    let loopback = LoopbackFixture::new().await;
    let clients = CertificateAuthority::new("clients");
    let leaf = loopback.authority.issue_leaf(&["a.test"]);
    let server =
        start_session_echo_server(leaf.to_server_config_with_client_auth(Some(&clients))).await;
    let client = loopback.client_builder().build().unwrap();
    let identities = ["one", "two"].map(|name| {
        let leaf = clients.issue_leaf(&[name]);
        let tls = loopback
            .authority
            .tls_config_builder()
            .client_certificate_pem(&leaf.chain, &leaf.key);
        (tls.build().unwrap(), hex::encode(&leaf.certificates()[0]))
    });

    for (connection, resumed) in [("keep-alive", false), ("close", false), ("close", true)] {
        for (tls, certificate) in &identities {
            let handle = client.with_tls(tls.clone());
            assert_eq!(
                get_session_info(&handle, &server, connection).await,
                (resumed, certificate.clone())
            );
        }
        let error = assert_error_kind(client.get(server.url()).send().await, ErrorKind::Tls);
        assert!(
            error.to_string().contains("requires a client certificate"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn private_roots_apply_to_one_handle() {
    let loopback = LoopbackFixture::new().await;
    let private = CertificateAuthority::new("private root");
    let server =
        start_session_echo_server(private.issue_leaf(&["a.test"]).to_server_config()).await;
    let client = loopback.client_builder().build().unwrap();
    // As Windows saves it, and with another root in the same file.
    let file = format!(
        "\u{feff}{}# ours\n{}",
        CertificateAuthority::new("other").to_pem(),
        private.to_pem()
    );
    let tls = TlsConfig::builder()
        .without_bundled_roots()
        .add_roots_pem(file.replace('\n', "\r\n"));

    get_session_info(
        &client.with_tls(tls.build().unwrap()),
        &server,
        "keep-alive",
    )
    .await;
    assert_error_kind(client.get(server.url()).send().await, ErrorKind::Tls);
}

#[tokio::test]
async fn handshake_error_names_cause() {
    let loopback = LoopbackFixture::new().await;
    let root = &loopback.authority;
    let intermediate = root.issue_intermediate("intermediate");
    let year = |year| rcgen::date_time_ymd(year, 1, 1);
    let client = loopback.client_builder().build().unwrap();
    for (leaf, expected_message) in [
        (
            root.issue_leaf_with(&["a.test"], |leaf| leaf.not_after = year(2020)),
            "has expired",
        ),
        (
            root.issue_leaf_with(&["a.test"], |leaf| leaf.not_before = year(3000)),
            "not valid yet",
        ),
        (root.issue_leaf(&["b.test"]), "for another name"),
        (
            root.issue_leaf_with(&["a.test"], |leaf| leaf.subject_alt_names.clear()),
            "has no subjectAltName",
        ),
        (
            LeafCertificate::self_signed("a.test", &["a.test"], |_| {}),
            "have exactly this certificate added as a root",
        ),
        (
            CertificateAuthority::new("untrusted").issue_leaf(&["a.test"]),
            "unknown issuer",
        ),
        (
            intermediate.issue_leaf(&["a.test"]),
            "intermediate certificate is missing",
        ),
    ] {
        let server = start_session_echo_server(leaf.to_server_config()).await;
        let error = assert_error_kind(client.get(server.url()).send().await, ErrorKind::Tls);
        assert!(
            error.to_string().contains(expected_message) && !error.is_transient(),
            "{error}"
        );
    }

    let LeafCertificate { chain, key } = intermediate.issue_leaf(&["a.test"]);
    let chain = chain + &intermediate.to_pem();
    get_session_info(
        &client,
        &start_session_echo_server(LeafCertificate { chain, key }.to_server_config()).await,
        "close",
    )
    .await;

    for (server_bytes, expected_message, transient) in [
        (
            &b"\x15\x03\x03\0\x02\x02\x28"[..],
            "no shared cipher",
            false,
        ),
        (
            b"\x15\x03\x01\0\x02\x02\x46",
            "no shared cipher or version",
            false,
        ),
        (
            b"HTTP/1.1 400 Bad Request\r\n\r\n",
            "does not speak TLS",
            false,
        ),
        (
            b"\x15\x03\x03\0\x02\x02\x50",
            "no certificate for this host name",
            false,
        ),
        (b"", "closed during the handshake", true),
    ] {
        let server = Server::start_tcp((ALLOWED_IP, 0), move |mut socket| async move {
            write_and_flush(&mut socket, server_bytes).await?;
            socket.shutdown().await.ok()?;
            read_until_closed(&mut socket).await;
            Some(())
        });
        let error = assert_error_kind(client.get(server.await.url()).send().await, ErrorKind::Tls);
        assert!(error.to_string().contains(expected_message), "{error}");
        assert_eq!(error.is_transient(), transient);
    }
}

#[test]
fn invalid_pem_error_names_setting_and_omits_input() {
    let authority = CertificateAuthority::new("root");
    let (leaf, other) = (
        authority.issue_leaf(&["one"]),
        authority.issue_leaf(&["two"]),
    );
    let builder = TlsConfig::builder;
    let truncated_key = &leaf.key[..leaf.key.len() - 30];
    for (builder, expected_message) in [
        (
            builder().add_roots_pem(&leaf.key),
            "`add_roots_pem`: found no PEM certificate",
        ),
        (
            builder().add_roots_pem(truncated_key),
            "`add_roots_pem`: the PEM text is malformed",
        ),
        (builder().without_bundled_roots(), "`without_bundled_roots`"),
        (
            builder().client_certificate_pem(&leaf.chain, truncated_key),
            "no unencrypted PEM private key",
        ),
        (
            builder().client_certificate_pem(&leaf.chain, &other.key),
            "`client_certificate_pem`",
        ),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(
            error.contains(expected_message) && !error.contains(&leaf.key[30..60]),
            "{error}"
        );
    }
}

/// Issues tickets of a given size, and accepts none.
#[derive(Debug)]
struct FixedSizeTicketer(usize);

impl ProducesTickets for FixedSizeTicketer {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        3600
    }

    fn encrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        Some(vec![1; self.0])
    }

    fn decrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

#[tokio::test]
async fn session_cache_size_is_bounded() {
    const TICKET_BYTES: usize = 55_000;
    let loopback = LoopbackFixture::new().await;
    let mut config = loopback.create_server_config();
    (config.ticketer, config.send_tls13_tickets) = (Arc::new(FixedSizeTicketer(TICKET_BYTES)), 1);
    let server = start_session_echo_server(config).await;
    loopback.dns.set_addresses("a.test", &[ALLOWED_IP], 30);
    let client = loopback.client_builder().build().unwrap();

    // Each identity has sessions of its own, as each host has.
    for host_count in 1..=1300 {
        let tls = loopback
            .authority
            .tls_config_builder()
            .without_bundled_roots()
            .build()
            .unwrap();
        get_session_info(&client.with_tls(tls), &server, "close").await;
        let cache_bytes = client.stats().tls_session_bytes;
        assert!(
            ((host_count * TICKET_BYTES).min(63 << 20)..=64 << 20).contains(&cache_bytes),
            "{cache_bytes}"
        );
    }
}

#[tokio::test]
async fn excessive_session_tickets_fail_request() {
    let loopback = LoopbackFixture::new().await;
    let client = loopback.client_builder().build().unwrap();
    for (tickets, is_accepted) in [(400, true), (8000, false)] {
        let mut config = loopback.create_server_config();
        (config.ticketer, config.send_tls13_tickets) = (Arc::new(FixedSizeTicketer(4000)), tickets);
        // One ticket to a record, as a server would send them one after another.
        config.max_fragment_size = Some(4000 + 54);
        let result = client
            .get(start_session_echo_server(config).await.url())
            .send()
            .await;
        assert_eq!(
            result.err().map(|error| error.kind()),
            (!is_accepted).then_some(ErrorKind::TooLarge)
        );
    }
}

#[tokio::test]
async fn corrupt_record_fails_before_connection_closes() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_tls_server(async |mut stream| {
        read_request(&mut stream).await?;
        let socket = stream.get_mut().0;
        write_and_flush(
            socket,
            &[b"\x17\x03\x03\0\x20".as_slice(), &[0; 32]].concat(),
        )
        .await?;
        read_until_closed(socket).await;
        Some(())
    });
    let request = loopback
        .client_builder()
        .build()
        .unwrap()
        .get(server.await.url());
    assert_error_kind(request.timeout(secs(10)).send().await, ErrorKind::Tls);
}

#[tokio::test]
async fn der_roots_and_client_certificates_are_accepted() {
    let loopback = LoopbackFixture::new().await;
    let clients = CertificateAuthority::new("clients");
    let leaf = loopback.authority.issue_leaf(&["a.test"]);
    let server =
        start_session_echo_server(leaf.to_server_config_with_client_auth(Some(&clients))).await;
    let root = CertificateDer::from_pem_slice(loopback.authority.to_pem().as_bytes()).unwrap();
    let client_leaf = clients.issue_leaf(&["one"]);
    let chain = client_leaf.certificates();
    let key = PrivateKeyDer::from_pem_slice(client_leaf.key.as_bytes()).unwrap();
    let (key, builder) = (key.secret_der(), TlsConfig::builder);

    let tls = builder().without_bundled_roots().add_root_der(&root);
    let tls = tls.client_certificate_der(&chain, key).build().unwrap();
    let client = loopback.client_builder().tls(tls).build().unwrap();
    assert_eq!(
        get_session_info(&client, &server, "close").await.1,
        hex::encode(&chain[0])
    );

    for (invalid_builder, setting) in [
        (builder().add_root_der(&client_leaf.chain), "`add_root_der`"),
        (
            builder().client_certificate_der(&chain, &client_leaf.key),
            "`client_certificate_der`",
        ),
        (
            builder().client_certificate_der(&chain[..0], key),
            "`client_certificate_der`",
        ),
        (
            builder().client_certificate_der([&root], key),
            "`client_certificate_der`",
        ),
    ] {
        let error = invalid_builder.build().unwrap_err().to_string();
        assert!(error.starts_with(setting), "{error}");
    }
}
