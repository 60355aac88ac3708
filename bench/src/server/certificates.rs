//! Certificate chains with the algorithms and sizes of a public authority's.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CrlDistributionPoint, CustomExtension,
    DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
    PKCS_ECDSA_P384_SHA384, PKCS_RSA_SHA256, RsaKeySize,
};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::{Ticketer, default_provider};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde::{Deserialize, Serialize};

use super::DOMAIN;

/// The chain that a server presents: a leaf and one intermediate.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Chain {
    /// A P-256 leaf under a P-384 intermediate and root.
    P384,
    /// The same intermediate, but each host has a leaf and a key of its own.
    P384PerHost,
    /// An RSA-2048 leaf and intermediate under an RSA-4096 root.
    Rsa,
}

pub struct ServerIdentities {
    p384: ServerConfig,
    p384_per_host: ServerConfig,
    rsa: ServerConfig,
    roots_pem: String,
}

impl ServerIdentities {
    pub fn generate() -> Result<Self> {
        let p384_key = || KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384);
        let rsa_key = |size| KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, size);
        let p384 = CertificateAuthority::new("ECDSA", p384_key()?, p384_key()?)?;
        let rsa = CertificateAuthority::new(
            "RSA",
            rsa_key(RsaKeySize::_4096)?,
            rsa_key(RsaKeySize::_2048)?,
        )?;

        let wildcard = format!("*.{DOMAIN}");
        let p384_leaf = p384.issue(&wildcard, KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)?;
        let rsa_leaf = rsa.issue(&wildcard, rsa_key(RsaKeySize::_2048)?)?;
        Ok(Self {
            roots_pem: format!("{}{}", p384.root_pem, rsa.root_pem),
            p384: build_server_config(SingleCertAndKey::from(p384_leaf))?,
            rsa: build_server_config(SingleCertAndKey::from(rsa_leaf))?,
            p384_per_host: build_server_config(PerHostCertResolver {
                authority: p384,
                issued: Mutex::default(),
            })?,
        })
    }

    pub fn config(&self, chain: Chain) -> ServerConfig {
        match chain {
            Chain::P384 => self.p384.clone(),
            Chain::P384PerHost => self.p384_per_host.clone(),
            Chain::Rsa => self.rsa.clone(),
        }
    }

    pub fn roots_pem(&self) -> &str {
        &self.roots_pem
    }
}

struct CertificateAuthority {
    root_pem: String,
    intermediate: CertifiedIssuer<'static, KeyPair>,
}

impl CertificateAuthority {
    fn new(family: &str, root: KeyPair, intermediate: KeyPair) -> Result<Self> {
        let root = CertifiedIssuer::self_signed(create_ca_params(&format!("{family} Root")), root)?;
        let params = create_ca_params(&format!("{family} Intermediate"));
        Ok(Self {
            root_pem: root.pem(),
            intermediate: CertifiedIssuer::signed_by(params, intermediate, &root)?,
        })
    }

    fn issue(&self, name: &str, key: KeyPair) -> Result<CertifiedKey> {
        let mut params = create_common_params(DOMAIN);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(name.try_into()?)];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Clients keep the chain per connection and per ticket, so its size counts.
        params.custom_extensions = vec![CustomExtension::from_oid_content(
            TRANSPARENCY_OID,
            [&[0x04, 0x81, 0xf4][..], &[0; 0xf4]].concat(),
        )];
        let leaf = params.signed_by(&key, &self.intermediate)?;

        let chain = vec![leaf.der().clone(), self.intermediate.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        Ok(CertifiedKey::from_der(chain, key, &default_provider())?)
    }
}

/// Issues each host's leaf certificate on first use, and caches it.
struct PerHostCertResolver {
    authority: CertificateAuthority,
    issued: Mutex<HashMap<String, Arc<CertifiedKey>>>,
}

impl ResolvesServerCert for PerHostCertResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name()?;
        let mut issued = self.issued.lock().expect("issuing does not panic");
        if !issued.contains_key(name) {
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).ok()?;
            issued.insert(
                name.to_owned(),
                self.authority.issue(name, key).ok()?.into(),
            );
        }
        issued.get(name).cloned()
    }
}

impl fmt::Debug for PerHostCertResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnLeaves").finish_non_exhaustive()
    }
}

fn build_server_config(resolver: impl ResolvesServerCert + 'static) -> Result<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(resolver));
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    // Stateless tickets, so that only the client's cache decides what resumes.
    config.ticketer = Ticketer::new()?;
    Ok(config)
}

fn create_ca_params(name: &str) -> CertificateParams {
    let mut params = create_common_params(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn create_common_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    let subject = &mut params.distinguished_name;
    subject.push(DnType::OrganizationName, "Benchmark Trust Services");
    subject.push(DnType::CommonName, name);
    params.use_authority_key_identifier_extension = true;
    params.crl_distribution_points = vec![CrlDistributionPoint {
        uris: vec![format!("http://crl.{DOMAIN}/1.crl")],
    }];
    params
}

/// The extension for signed certificate timestamps, here zeros of the usual length.
const TRANSPARENCY_OID: &[u64] = &[1, 3, 6, 1, 4, 1, 11129, 2, 4, 2];
