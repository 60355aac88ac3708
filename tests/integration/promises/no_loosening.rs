//! Promise 8: no feature or environment variable loosens anything that the program did not ask for.
//!
//! Tests are built with all features enabled, so every other test covers the features.

use egress_guard::{Client, ErrorKind, TlsConfig};

use super::helpers::*;

#[tokio::test]
async fn default_client_refuses_loopback() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_ok_server().await;
    let client = apply_version(Client::builder())
        .nameservers([loopback.dns.address])
        .build()
        .unwrap();
    assert_error_kind(client.get(server.url()).send().await, ErrorKind::Blocked);
    assert_eq!(server.accepted.len(), 0);
}

#[tokio::test]
async fn global_crypto_provider_is_not_needed_or_installed() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_ok_server().await;
    let client = loopback.client_builder().build().unwrap();
    client.get(server.url()).send().await.unwrap();
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

/// Reruns itself in a child process, because a test cannot safely change its own environment.
#[tokio::test]
async fn only_add_system_roots_reads_environment() {
    if let Ok(url) = std::env::var("TEST_SERVER_URL") {
        let loopback = LoopbackFixture::new().await;
        let client = apply_version(Client::builder())
            .policy(loopback::LoopbackFixture::create_policy())
            .nameservers([loopback.dns.address])
            .build()
            .unwrap();
        for handle in [
            client.clone(),
            client.with_tls(loopback.authority.tls_config_builder().build().unwrap()),
        ] {
            let error = assert_error_kind(handle.get(&url).send().await, ErrorKind::Tls);
            assert!(error.to_string().contains("unknown issuer"), "{error}");
        }
        let system = TlsConfig::builder().add_system_roots().build().unwrap();
        client.with_tls(system).get(url).send().await.unwrap();
        return;
    }

    let authority = pki::CertificateAuthority::new("environment root");
    let config = authority.issue_leaf(&["a.test"]).to_server_config();
    let server = start_ok_server(config).await;
    let blocked_listener = server.bind_blocked_listener();
    let directory = env!("CARGO_TARGET_TMPDIR");
    let roots = format!(
        "{directory}/environment-root-{}.pem",
        select_by_version(1, 2)
    );
    std::fs::write(&roots, authority.to_pem()).unwrap();

    let proxy = format!("http://{BLOCKED_IP}:{}", server.address.port());
    let url = server.url();
    let mut variables = vec![("TEST_SERVER_URL", &*url), ("SSL_CERT_FILE", &roots)];
    variables.extend(
        ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"].map(|name| (name, &*proxy)),
    );
    process::rerun_test_in_child_process(&variables).await;
    assert_eq!(server.accepted.len(), 3);
    blocked_listener.assert_no_connection();
}
