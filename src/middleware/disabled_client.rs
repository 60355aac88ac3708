//! reqwest-middleware requires an inner reqwest client. This builds one that cannot connect.

use std::any::Any;
use std::future::ready;
use std::sync::Arc;

use reqwest::ClientBuilder;
use rustls::crypto::CryptoProvider;
use rustls::{CipherSuite, ClientConfig, RootCertStore};
use tower::layer::layer_fn;
use tower::service_fn;

use crate::ConfigError;

/// Builds a client whose connector is replaced by one that always fails.
///
/// reqwest does DNS lookups, direct connections and proxying in the connector, so all three fail.
pub(super) fn build_disabled_client() -> Result<reqwest::Client, ConfigError> {
    let failing_connector =
        layer_fn(|_connector| service_fn(|_| ready(Err(BYPASS_MESSAGE.into()))));
    let builder = reqwest::Client::builder()
        .no_proxy()
        .connector_layer(failing_connector);
    // If reqwest sets up rustls itself and finds no crypto provider, it panics. Passing `()` as the
    // TLS configuration makes it return an error instead.
    let builder = match build_placeholder_tls_config() {
        Some(config) => builder.tls_backend_preconfigured(config),
        None => builder.tls_backend_preconfigured(()),
    };
    builder.tls_backend_native().build().map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        ConfigError::new(format!("{BUILD_FAILURE_MESSAGE} ({cause})"))
    })
}

fn build_placeholder_tls_config() -> Option<ClientConfig> {
    let mut provider = find_crypto_provider()?;
    // reqwest's experimental HTTP/3 bypasses the connector. Remove the cipher suite that QUIC
    // needs, so that HTTP/3 cannot start.
    let quic_suite = CipherSuite::TLS13_AES_128_GCM_SHA256;
    (provider.cipher_suites).retain(|suite| suite.suite() != quic_suite);
    let builder = ClientConfig::builder_with_provider(Arc::new(provider));
    let builder = builder.with_safe_default_protocol_versions().ok()?;
    let builder = builder.with_root_certificates(RootCertStore::empty());
    Some(builder.with_no_client_auth())
}

/// The inner client never makes a TLS connection, so any provider is sufficient.
fn find_crypto_provider() -> Option<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    let providers = [
        #[cfg(feature = "aws-lc-rs")]
        Some(rustls::crypto::aws_lc_rs::default_provider()),
        #[cfg(feature = "ring")]
        Some(rustls::crypto::ring::default_provider()),
        CryptoProvider::get_default().map(|installed| CryptoProvider::clone(installed)),
    ];
    providers.into_iter().flatten().next()
}

/// No-op fallbacks for methods that reqwest has only if the application turns on a TLS feature.
///
/// If reqwest has the method, Rust prefers that inherent method to this trait's.
#[allow(dead_code, reason = "it depends on reqwest's features")]
trait TlsBackendFallback: Sized {
    fn tls_backend_preconfigured(self, _: impl Any) -> Self {
        self
    }

    fn tls_backend_native(self) -> Self {
        self
    }
}

impl TlsBackendFallback for ClientBuilder {}

const BYPASS_MESSAGE: &str =
    "this reqwest client cannot connect: send through egress-guard's middleware";
const BUILD_FAILURE_MESSAGE: &str = "the middleware's reqwest client could not be built; if reqwest uses \
    rustls, turn on egress-guard's feature `aws-lc-rs` or `ring`, or install a default provider";
