//! The effect of a server's certificate chain on resumption, and on failover to another address.

use std::net::IpAddr;
use std::sync::Arc;

use base64::Engine;
use egress_guard::{ErrorKind, TlsConfig};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{AlertDescription, HandshakeKind, ServerConfig, ServerConnection};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::support::loopback::{ALLOWED_IP, LoopbackFixture, Server};
use crate::support::pki::{CertificateAuthority, LeafCertificate, create_crypto_provider};
use crate::support::*;

/// A server's reply to the ClientHello.
#[derive(Clone)]
enum Reply {
    Alert(AlertDescription),
    Handshake(ServerConfig),
    /// A handshake whose last record has an invalid authentication tag.
    CorruptHandshake(ServerConfig),
}

async fn send_reply(mut socket: TcpStream, reply: Reply) -> Option<()> {
    let mut records = Vec::new();
    match &reply {
        Reply::Alert(alert) => records.extend([21, 3, 3, 0, 2, 2, u8::from(*alert)]),
        Reply::Handshake(config) | Reply::CorruptHandshake(config) => {
            let mut server = ServerConnection::new(Arc::new(config.clone())).unwrap();
            while !server.wants_write() {
                server
                    .read_tls(&mut &[socket.read_u8().await.ok()?][..])
                    .unwrap();
                server.process_new_packets().unwrap();
            }
            while server.wants_write() {
                server.write_tls(&mut records).unwrap();
            }
        }
    }
    if let Reply::CorruptHandshake(_) = reply {
        *records.last_mut().unwrap() ^= 1;
    }
    write_and_flush(&mut socket, &records).await?;
    read_until_closed(&mut socket).await;
    Some(())
}

/// Serves `chain` without the validation that rustls applies to a server's own certificate.
fn create_config_with_chain(
    leaf: &LeafCertificate,
    chain: Vec<CertificateDer<'static>>,
) -> ServerConfig {
    let key = PrivateKeyDer::from_pem_slice(leaf.key.as_bytes()).unwrap();
    let key = create_crypto_provider().key_provider.load_private_key(key);
    let certified_key = CertifiedKey::new(chain, key.unwrap());
    let mut config = leaf.to_server_config();
    config.cert_resolver = Arc::new(SingleCertAndKey::from(certified_key));
    config
}

fn set_past_expiry(params: &mut rcgen::CertificateParams) {
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
}

#[tokio::test]
async fn only_certificate_errors_prevent_failover() {
    use AlertDescription::{
        CertificateRequired, HandshakeFailure, InternalError, UnknownCA, UnrecognisedName,
    };

    let loopback = LoopbackFixture::new().await;
    let first_ip = IpAddr::from([127, 0, 0, 3]);
    loopback
        .dns
        .set_addresses("a.test", &[first_ip, ALLOWED_IP], 30);
    let expired = loopback
        .authority
        .issue_leaf_with(&["a.test"], set_past_expiry);
    let untrusted = CertificateAuthority::new("untrusted").issue_leaf(&["a.test"]);
    let critical = loopback.authority.issue_leaf_with(&["a.test"], |params| {
        let mut extension = rcgen::CustomExtension::from_oid_content(&[1, 2, 3, 4], vec![5, 0]);
        extension.set_criticality(true);
        params.custom_extensions.push(extension);
    });
    let empty_chain = create_config_with_chain(&untrusted, Vec::new());
    let critical = create_config_with_chain(&untrusted, critical.certificates());
    for (reply, expected_error) in [
        (
            Reply::Handshake(expired.to_server_config()),
            Some("has expired"),
        ),
        (
            Reply::Handshake(untrusted.to_server_config()),
            Some("unknown issuer"),
        ),
        (Reply::Handshake(critical), Some("critical extension")),
        (Reply::Handshake(empty_chain), Some("sent no certificate")),
        (
            Reply::Alert(CertificateRequired),
            Some("client certificate"),
        ),
        (Reply::Alert(UnknownCA), Some("client certificate")),
        (Reply::Alert(InternalError), None),
        (Reply::Alert(UnrecognisedName), None),
        (Reply::Alert(HandshakeFailure), None),
        (
            Reply::CorruptHandshake(loopback.create_server_config()),
            None,
        ),
    ] {
        let healthy = loopback.start_ok_server().await;
        let handler = move |socket| send_reply(socket, reply.clone());
        let first = Server::start_tcp((first_ip, healthy.address.port()), handler).await;
        let policy = LoopbackFixture::create_policy().allow(first_ip.into());
        let client = loopback.client_builder().policy(policy).build().unwrap();

        let result = client.post(healthy.url()).send().await;
        assert_eq!(first.accepted.len(), 1);
        if let Some(message) = expected_error {
            let error = assert_error_kind(result, ErrorKind::Tls);
            assert!(error.to_string().contains(message), "{error}");
        } else {
            assert_eq!(
                result.unwrap().receipt().hops[0].peer,
                Some(healthy.address)
            );
        }
    }
}

#[tokio::test]
async fn unused_chain_certificate_does_not_fail_handshake() {
    const EMPTY_SEQUENCE: &str = "-----BEGIN CERTIFICATE-----\nMAA=\n-----END CERTIFICATE-----\n";
    let loopback = LoopbackFixture::new().await;
    let intermediate = loopback.authority.issue_intermediate("intermediate");
    let expired = LeafCertificate::self_signed("old", &["old"], set_past_expiry);
    for (unused_certificate, second_handshake) in [
        (expired.chain.as_str(), HandshakeKind::Resumed),
        (EMPTY_SEQUENCE, HandshakeKind::Full),
    ] {
        let mut leaf = intermediate.issue_leaf(&["a.test"]);
        leaf.chain = leaf.chain + unused_certificate + &intermediate.to_pem();
        let server = Server::start_tls(leaf.to_server_config(), async |stream| {
            let body = format!("{:?}", stream.get_ref().1.handshake_kind().unwrap());
            serve_fixed_response(stream, encode_response(&[], body.as_bytes()).into()).await
        })
        .await;
        let client = loopback.client_builder().build().unwrap();
        for expected in [HandshakeKind::Full, second_handshake] {
            let request = client.get(server.url()).header("connection", "close");
            assert_eq!(
                request.send().await.unwrap().text(),
                format!("{expected:?}")
            );
        }
    }
}

#[tokio::test]
async fn trusted_certificate_is_root_unless_its_settings_exclude_servers() {
    const SERVER_AUTH: &[u8] = b"\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x01";
    const EMAIL: &[u8] = b"\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x04";
    const ANY_PURPOSE: &[u8] = b"\x06\x04\x55\x1d\x25\x00";
    let encode_field = |tag: u8, value: &[u8]| [&[tag, value.len() as u8], value].concat();
    let (trust, reject) = (|it| encode_field(0x30, it), |it| encode_field(0xa0, it));

    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_ok_server().await;
    let root = CertificateDer::from_pem_slice(loopback.authority.to_pem().as_bytes()).unwrap();
    for (settings, is_trusted) in [
        (trust(SERVER_AUTH), true),
        ([trust(ANY_PURPOSE), reject(EMAIL)].concat(), true),
        (encode_field(0x0c, b"alias"), true),
        (trust(EMAIL), false),
        (reject(ANY_PURPOSE), false),
        ([trust(SERVER_AUTH), reject(SERVER_AUTH)].concat(), false),
    ] {
        let section = [&*root, &encode_field(0x30, &settings)].concat();
        let pem = format!(
            "-----BEGIN TRUSTED CERTIFICATE-----\r\n{}\r\n-----END TRUSTED CERTIFICATE-----\r\n",
            base64::engine::general_purpose::STANDARD.encode(section)
        );
        match TlsConfig::builder().add_roots_pem(&pem).build() {
            Ok(_) => assert!(is_trusted),
            Err(error) => assert!(!is_trusted && error.to_string().contains("serverAuth")),
        }
        let bundle = pem + &CertificateAuthority::new("other").to_pem();
        let tls = TlsConfig::builder().add_roots_pem(bundle).build().unwrap();
        let client = loopback.client_builder().tls(tls).build().unwrap();
        let result = client.get(server.url()).send().await;
        assert_eq!(result.is_ok(), is_trusted, "{settings:x?}");
    }
}
