//! The crypto provider that this crate's features select. rustls's process-wide default is ignored.

use rustls::crypto::CryptoProvider;

use crate::runtime::ConfigError;

/// aws-lc-rs has priority over ring, so that no algorithm is lost if a dependency enables `ring`.
#[cfg(feature = "aws-lc-rs")]
pub(crate) fn create_default_provider() -> Result<CryptoProvider, ConfigError> {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.kx_groups.push(&super::p521::P521);
    Ok(provider)
}

#[cfg(all(feature = "ring", not(feature = "aws-lc-rs")))]
#[allow(
    deprecated,
    reason = "rustls warns that ring has no post-quantum key exchange"
)]
pub(crate) fn create_default_provider() -> Result<CryptoProvider, ConfigError> {
    Ok(rustls::crypto::ring::default_provider())
}

#[cfg(not(any(feature = "aws-lc-rs", feature = "ring")))]
pub(crate) fn create_default_provider() -> Result<CryptoProvider, ConfigError> {
    Err(ConfigError::new(
        "TLS has no crypto provider: turn on egress-guard's feature `aws-lc-rs` or `ring`, or give \
         `ClientBuilder::tls` a `TlsConfig` that was built with `crypto_provider`",
    ))
}
