use std::collections::HashMap;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};

use crate::runtime::BoxError;
use crate::tls::create_default_provider;

type CertificateAndKey = (CertificateDer<'static>, PrivateKeyDer<'static>);
/// A closure, because rcgen's key type exists only if `aws-lc-rs` or `ring` is on.
type Issuer = Box<dyn Fn(&str) -> Result<CertificateAndKey, BoxError> + Send>;

/// A temporary certificate authority that issues a certificate for any requested name.
pub(super) struct Authority {
    pub(super) root_pem: String,
    issuer: Issuer,
    server_configs: HashMap<(String, bool), Arc<ServerConfig>>,
}

impl Authority {
    #[cfg(any(feature = "aws-lc-rs", feature = "ring"))]
    pub(super) fn new() -> Result<Self, BoxError> {
        use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

        let mut root = CertificateParams::default();
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        root.distinguished_name
            .push(DnType::CommonName, "egress-guard test network");
        let root = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
        Ok(Self {
            root_pem: root.pem(),
            issuer: Box::new(move |name| {
                let key = KeyPair::generate()?;
                let leaf = CertificateParams::new([name.to_owned()])?.signed_by(&key, &root)?;
                Ok((leaf.into(), key.into()))
            }),
            server_configs: HashMap::new(),
        })
    }

    #[cfg(not(any(feature = "aws-lc-rs", feature = "ring")))]
    pub(super) fn new() -> Result<Self, BoxError> {
        Err("turn on egress-guard's feature `aws-lc-rs` or `ring`".into())
    }

    pub(super) fn get_server_config(
        &mut self,
        name: &str,
        supports_http2: bool,
    ) -> Result<Arc<ServerConfig>, BoxError> {
        let cache_key = (name.to_owned(), supports_http2);
        if let Some(config) = self.server_configs.get(&cache_key) {
            return Ok(config.clone());
        }
        let (leaf, key) = (self.issuer)(name)?;
        let mut config = ServerConfig::builder_with_provider(create_default_provider()?.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![leaf], key)?;
        if supports_http2 {
            config.alpn_protocols = vec![b"h2".to_vec()];
        }
        let config = Arc::new(config);
        self.server_configs.insert(cache_key, config.clone());
        Ok(config)
    }
}
