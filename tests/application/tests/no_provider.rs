//! egress-guard with neither `aws-lc-rs` nor `ring`.

#![cfg(not(feature = "ring"))]

use egress_guard::testing::Network;
use egress_guard::{Client, TlsConfig};

#[test]
fn client_requires_explicit_provider_and_error_names_options() {
    let message = Client::new().unwrap_err().to_string();
    for option in ["`aws-lc-rs`", "`ring`", "`crypto_provider`"] {
        assert!(message.contains(option), "{message}");
    }

    #[allow(
        deprecated,
        reason = "rustls warns that ring has no post-quantum key exchange"
    )]
    let tls = TlsConfig::builder().crypto_provider(rustls::crypto::ring::default_provider());
    Client::builder().tls(tls.build().unwrap()).build().unwrap();
}

#[test]
#[should_panic = "feature `aws-lc-rs` or `ring`"]
fn test_network_panic_names_provider_features() {
    Network::new();
}
