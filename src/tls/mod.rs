//! TLS settings: the roots that the client trusts, and the certificate that it presents.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, RootCertStore};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{PrivateKeyDer, ServerName, UnixTime};
use webpki_roots::TLS_SERVER_ROOTS;

use self::certificate_input::CertificateInput;
pub(crate) use self::error::TlsError;
pub(crate) use self::provider::create_default_provider;
pub(crate) use self::session_cache::SessionCache;
use self::session_cache::SessionStore;
pub(crate) use self::trust_store::TlsConfigId;
use self::trust_store::TrustStore;
use crate::runtime::{ConfigError, without_bom};

mod certificate_input;
mod error;
#[cfg(feature = "aws-lc-rs")]
mod p521;
mod provider;
mod segmented_lru;
mod session_cache;
mod signature_cache;
#[cfg(test)]
mod tests;
mod trust_store;
mod verifier;

/// Socket bytes allowed for each byte of HTTP. A TLS record of one byte takes up to 30.
pub(crate) const RECORD_FACTOR: u64 = 32;
pub(crate) const ALPN_HTTP1: &[&[u8]] = &[b"http/1.1"];
pub(crate) const ALPN_HTTP2: &[&[u8]] = &[b"h2", b"http/1.1"];

/// A TLS identity: the roots to trust, and an optional client certificate.
///
/// Clones of one `TlsConfig` share connections and TLS sessions. Two that were built separately
/// never do, so build each once and keep it. Certificate checks cannot be turned off.
///
/// ```no_run
/// use egress_guard::{Client, TlsConfig};
///
/// let tls = TlsConfig::builder()
///     .add_roots_pem(std::fs::read("customer-ca.pem")?)
///     .client_certificate_pem(std::fs::read("chain.pem")?, std::fs::read("key.pem")?)
///     .build()?;
/// let customer = Client::new()?.tenant("acme").with_tls(tls);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct TlsConfig {
    trust_store: Arc<TrustStore>,
    /// A template with no roots and no resumption. `build_connection_config` adds both to a copy.
    config: Arc<ClientConfig>,
}

impl TlsConfig {
    /// Starts from the bundled Mozilla roots and no client certificate.
    pub fn builder() -> TlsConfigBuilder {
        TlsConfigBuilder {
            bundled_roots: true,
            system_roots: false,
            added_roots: Vec::new(),
            client_certificate: None,
            provider: None,
        }
    }

    pub(crate) fn identity(&self) -> TlsConfigId {
        self.trust_store.identity
    }

    /// The rustls settings for one connection. `received_bytes` is its socket's read counter.
    pub(crate) fn build_connection_config(
        &self,
        name: ServerName<'static>,
        protocols: &[&[u8]],
        cache: Arc<SessionCache>,
        received_bytes: Arc<AtomicUsize>,
    ) -> Arc<ClientConfig> {
        let now = self.config.time_provider.current_time();
        let now = now.unwrap_or_else(UnixTime::now);
        let store = SessionStore::new(cache, &self.trust_store, name, received_bytes, now);
        let mut config = ClientConfig::clone(&self.config);
        let verifier = store.verifier.clone();
        config.dangerous().set_certificate_verifier(verifier);
        config.resumption = Resumption::store(Arc::new(store));
        config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
        Arc::new(config)
    }
}

impl fmt::Debug for TlsConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsConfig").finish_non_exhaustive()
    }
}

/// Builds a [`TlsConfig`].
#[must_use]
pub struct TlsConfigBuilder {
    bundled_roots: bool,
    system_roots: bool,
    added_roots: Vec<CertificateInput>,
    client_certificate: Option<(
        CertificateInput,
        Result<PrivateKeyDer<'static>, &'static str>,
    )>,
    provider: Option<Arc<CryptoProvider>>,
}

impl TlsConfigBuilder {
    /// Also trusts every certificate in a PEM file's contents.
    ///
    /// A server may also present one of these certificates as its own, which is how to reach a
    /// server whose certificate is self-signed. Its name and dates are still checked. Only a CA
    /// certificate is also trusted as the issuer of other certificates.
    pub fn add_roots_pem(mut self, pem: impl AsRef<[u8]>) -> Self {
        let input = CertificateInput::from_roots_pem("add_roots_pem", pem.as_ref());
        self.added_roots.push(input);
        self
    }

    /// Also trusts one certificate in DER form, as [`Self::add_roots_pem`] would.
    pub fn add_root_der(mut self, der: impl AsRef<[u8]>) -> Self {
        let input = CertificateInput::from_der("add_root_der", [der]);
        self.added_roots.push(input);
        self
    }

    /// Also trusts the operating system's roots, which are read when the configuration is built.
    ///
    /// If `SSL_CERT_FILE` or `SSL_CERT_DIR` is set, the certificates there are used instead.
    pub fn add_system_roots(mut self) -> Self {
        self.system_roots = true;
        self
    }

    /// Trusts only the roots that were added.
    pub fn without_bundled_roots(mut self) -> Self {
        self.bundled_roots = false;
        self
    }

    /// Presents a certificate chain, leaf first, to any server that asks for one.
    pub fn client_certificate_pem(
        mut self,
        chain: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Self {
        let chain = CertificateInput::from_pem("client_certificate_pem", chain.as_ref());
        let key = PrivateKeyDer::from_pem_slice(without_bom(key.as_ref()));
        let key = key.map_err(|_| "found no unencrypted PEM private key");
        self.client_certificate = Some((chain, key));
        self
    }

    /// Like [`Self::client_certificate_pem`], in DER form. The key may be PKCS #8, PKCS #1 or SEC1.
    pub fn client_certificate_der(
        mut self,
        chain: impl IntoIterator<Item = impl AsRef<[u8]>>,
        key: impl AsRef<[u8]>,
    ) -> Self {
        let chain = CertificateInput::from_der("client_certificate_der", chain);
        let key = PrivateKeyDer::try_from(key.as_ref().to_vec());
        let key = key.map_err(|_| "found no unencrypted DER private key");
        self.client_certificate = Some((chain, key));
        self
    }

    /// Uses this rustls provider, unchanged, instead of the one that the Cargo features select.
    ///
    /// See [the manual](crate::manual::tls) for FIPS, or to leave out the post-quantum key share.
    pub fn crypto_provider(mut self, provider: impl Into<Arc<CryptoProvider>>) -> Self {
        self.provider = Some(provider.into());
        self
    }

    /// Parses the certificates and the key.
    pub fn build(self) -> Result<TlsConfig, ConfigError> {
        let provider = match &self.provider {
            Some(custom_provider) => custom_provider.clone(),
            None => create_default_provider()?.into(),
        };
        let trust_store = Arc::new(self.build_trust_store(&provider)?);
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| ConfigError::setting("crypto_provider", error))?
            .with_root_certificates(RootCertStore::empty());
        let mut config = match self.client_certificate {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                let key = key.map_err(|reason| chain.to_error(reason))?;
                let result = builder.with_client_auth_cert(chain.to_certificates()?, key);
                result.map_err(|error| chain.to_error(error))?
            }
        };
        // Frees rustls's own session cache. `build_connection_config` supplies the client's.
        config.resumption = Resumption::disabled();
        Ok(TlsConfig {
            trust_store,
            config: Arc::new(config),
        })
    }

    fn build_trust_store(&self, provider: &CryptoProvider) -> Result<TrustStore, ConfigError> {
        // A custom provider may be stricter than the default one, which fills the signature cache.
        let uses_signature_cache = self.provider.is_none();
        let algorithms = provider.signature_verification_algorithms;
        let mut store = TrustStore::new(algorithms, uses_signature_cache);
        if self.system_roots {
            // Unreadable files and certificates are skipped, provided that one root is usable.
            let loaded = rustls_native_certs::load_native_certs();
            let results = loaded.certs.into_iter().map(|der| store.add_root(der));
            if results.flatten().count() == 0 {
                let cause = loaded.errors.first().map(|error| format!(": {error}"));
                let reason = format!("found no root certificate{}", cause.unwrap_or_default());
                return Err(ConfigError::setting("add_system_roots", reason));
            }
        }
        for input in &self.added_roots {
            for der in input.to_certificates()? {
                store.add_root(der).map_err(|error| input.to_error(error))?;
            }
        }
        if self.bundled_roots {
            store.anchors.extend(TLS_SERVER_ROOTS.iter().cloned());
        } else if !self.system_roots && self.added_roots.is_empty() {
            let reason = "no other roots were added";
            return Err(ConfigError::setting("without_bundled_roots", reason));
        }
        Ok(store)
    }
}

impl fmt::Debug for TlsConfigBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsConfigBuilder").finish_non_exhaustive()
    }
}
