//! Which cryptography a client uses, as a server on loopback sees it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use egress_guard::{ErrorKind, TlsConfigBuilder};
use rustls::crypto::CryptoProvider;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{CipherSuite, NamedGroup};
use rustls_pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id,
};

use crate::support::loopback::{LoopbackFixture, Server};
use crate::support::pki::create_crypto_provider;
use crate::support::*;

#[tokio::test]
async fn features_select_key_exchange_and_prefer_aws_lc() {
    let (groups, _) = capture_client_hello(|tls| tls).await;
    let has_aws_lc = cfg!(feature = "aws-lc-rs");
    assert_eq!(groups[0] == NamedGroup::X25519MLKEM768, has_aws_lc);
    assert_eq!(groups.contains(&NamedGroup::secp521r1), has_aws_lc);
    assert!(groups.contains(&NamedGroup::X25519));
    assert!(CryptoProvider::get_default().is_none());
}

#[tokio::test]
async fn custom_provider_is_used_unchanged() {
    let (group, suite) = (NamedGroup::secp256r1, CipherSuite::TLS13_AES_128_GCM_SHA256);
    let mut custom_provider = create_crypto_provider();
    custom_provider
        .kx_groups
        .retain(|item| item.name() == group);
    custom_provider
        .cipher_suites
        .retain(|item| item.suite() == suite);
    let (groups, mut suites) =
        capture_client_hello(|tls| tls.crypto_provider(custom_provider)).await;
    suites.retain(|suite| *suite != CipherSuite::TLS_EMPTY_RENEGOTIATION_INFO_SCSV);
    assert_eq!((groups, suites), (vec![group], vec![suite]));
    assert!(CryptoProvider::get_default().is_none());
}

#[test]
fn provider_without_key_exchange_fails_build() {
    let mut custom_provider = create_crypto_provider();
    custom_provider.kx_groups.clear();
    let tls = egress_guard::TlsConfig::builder().crypto_provider(custom_provider);
    let error = tls.build().unwrap_err().to_string();
    assert!(error.starts_with("`crypto_provider`"), "{error}");
}

#[tokio::test]
async fn custom_provider_bypasses_signature_cache() {
    let loopback = LoopbackFixture::new().await;
    let intermediate = loopback.authority.issue_intermediate("intermediate");
    let mut leaf = intermediate.issue_leaf(&["a.test"]);
    leaf.chain += &intermediate.to_pem();
    let server = Server::start_tls(leaf.to_server_config(), |stream| {
        serve_fixed_response(stream, OK_RESPONSE.into())
    })
    .await;
    let client = loopback.client_builder().build().unwrap();
    client.get(server.url()).send().await.unwrap();

    let mut custom_provider = create_crypto_provider();
    custom_provider.signature_verification_algorithms.all = &[&CountingAlgorithm];
    let tls = loopback
        .authority
        .tls_config_builder()
        .crypto_provider(custom_provider);
    let handle = client.with_tls(tls.build().unwrap());
    handle.get(server.url()).send().await.unwrap();
    assert_eq!(
        VERIFICATION_COUNT.load(Relaxed),
        2,
        "the leaf and the intermediate"
    );
}

/// The key exchange groups and cipher suites in the client's hello.
async fn capture_client_hello(
    configure: impl FnOnce(TlsConfigBuilder) -> TlsConfigBuilder,
) -> OfferedAlgorithms {
    let (loopback, offers) = (LoopbackFixture::new().await, Log::new());
    let mut config = loopback
        .authority
        .issue_leaf(&["a.test"])
        .to_server_config();
    config.cert_resolver = Arc::new(RecordingResolver(offers.clone()));
    let server = Server::start_tls(config, |stream| {
        serve_fixed_response(stream, OK_RESPONSE.into())
    })
    .await;
    let tls = configure(loopback.authority.tls_config_builder())
        .build()
        .unwrap();
    let client = loopback.client_builder().tls(tls).build().unwrap();
    assert_error_kind(client.get(server.url()).send().await, ErrorKind::Tls);
    offers.last()
}

type OfferedAlgorithms = (Vec<NamedGroup>, Vec<CipherSuite>);

/// Records each ClientHello, and returns no certificate.
struct RecordingResolver(Log<OfferedAlgorithms>);

impl ResolvesServerCert for RecordingResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let groups = hello.named_groups()?.to_vec();
        self.0.push((groups, hello.cipher_suites().to_vec()));
        None
    }
}

impl std::fmt::Debug for RecordingResolver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RecordingResolver")
    }
}

/// The ECDSA on P-384 that the test certificates use. It increments [`VERIFICATION_COUNT`].
#[derive(Debug)]
struct CountingAlgorithm;

impl SignatureVerificationAlgorithm for CountingAlgorithm {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        VERIFICATION_COUNT.fetch_add(1, Relaxed);
        P384.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        P384.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        P384.signature_alg_id()
    }
}

static VERIFICATION_COUNT: AtomicUsize = AtomicUsize::new(0);
static P384: LazyLock<&dyn SignatureVerificationAlgorithm> = LazyLock::new(|| {
    let mut algorithms = create_crypto_provider()
        .signature_verification_algorithms
        .all
        .iter();
    let expected = (alg_id::ECDSA_P384, alg_id::ECDSA_SHA384);
    *algorithms
        .find(|algorithm| (algorithm.public_key_alg_id(), algorithm.signature_alg_id()) == expected)
        .unwrap()
});
