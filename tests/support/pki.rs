//! Certificates for real TLS.

use std::sync::Arc;

use egress_guard::{TlsConfig, TlsConfigBuilder};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
#[cfg(feature = "aws-lc-rs")]
pub use rustls::crypto::aws_lc_rs as backend;
#[cfg(not(feature = "aws-lc-rs"))]
pub use rustls::crypto::ring as backend;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

/// A certificate chain and its key, as PEM.
#[derive(Clone)]
pub struct LeafCertificate {
    pub chain: String,
    pub key: String,
}

impl CertificateAuthority {
    pub fn new(name: &str) -> Self {
        Self(CertifiedIssuer::self_signed(create_ca_params(name), generate_key()).unwrap())
    }

    pub fn issue_intermediate(&self, name: &str) -> Self {
        Self(CertifiedIssuer::signed_by(create_ca_params(name), generate_key(), &self.0).unwrap())
    }

    pub fn to_pem(&self) -> String {
        self.0.pem()
    }

    pub fn tls_config_builder(&self) -> TlsConfigBuilder {
        TlsConfig::builder().add_roots_pem(self.to_pem())
    }

    pub fn issue_leaf(&self, names: &[&str]) -> LeafCertificate {
        self.issue_leaf_with(names, |_| {})
    }

    pub fn issue_leaf_with(
        &self,
        names: &[&str],
        customize: impl FnOnce(&mut CertificateParams),
    ) -> LeafCertificate {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let mut params = CertificateParams::new(names.clone()).unwrap();
        params
            .distinguished_name
            .push(DnType::CommonName, &names[0]);
        customize(&mut params);
        let key = generate_key();
        LeafCertificate {
            chain: params.signed_by(&key, &self.0).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }
}

impl LeafCertificate {
    /// Returns a self-signed certificate with the CA flag, as `openssl req -x509` creates.
    pub fn self_signed(
        common_name: &str,
        names: &[&str],
        customize: impl FnOnce(&mut CertificateParams),
    ) -> Self {
        let mut params = create_ca_params(common_name);
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        params.subject_alt_names = CertificateParams::new(names).unwrap().subject_alt_names;
        customize(&mut params);
        let key = generate_key();
        Self {
            chain: params.self_signed(&key).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }

    pub fn certificates(&self) -> Vec<CertificateDer<'static>> {
        let chain = CertificateDer::pem_slice_iter(self.chain.as_bytes());
        chain.map(Result::unwrap).collect()
    }

    pub fn to_server_config(&self) -> ServerConfig {
        self.to_server_config_with_client_auth(None)
    }

    /// If `clients` is set, the server requires a client certificate issued by it.
    pub fn to_server_config_with_client_auth(
        &self,
        clients: Option<&CertificateAuthority>,
    ) -> ServerConfig {
        let provider = Arc::new(create_crypto_provider());
        let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
            let mut roots = RootCertStore::empty();
            roots.add(authority.0.der().clone()).unwrap();
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            verifier.build().unwrap()
        });
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(self.certificates(), key)
            .unwrap()
    }
}

#[allow(
    deprecated,
    reason = "rustls warns that ring has no post-quantum key exchange"
)]
pub fn create_crypto_provider() -> CryptoProvider {
    backend::default_provider()
}

fn create_ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn generate_key() -> KeyPair {
    KeyPair::generate().unwrap()
}
