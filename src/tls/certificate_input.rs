//! The caller's certificates, as PEM or DER. Parse errors are kept for `build` to report.

use std::fmt;

use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use x509_cert::der::asn1::{AnyRef, ObjectIdentifier};
use x509_cert::der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_KP_SERVER_AUTH};
use x509_cert::der::{self, Decode, Tag, Tagged};

use crate::runtime::{ConfigError, without_bom};

pub(super) struct CertificateInput {
    /// The name of the builder method that received the certificates, for error messages.
    setting: &'static str,
    parsed: Result<Vec<CertificateDer<'static>>, &'static str>,
}

impl CertificateInput {
    pub(super) fn from_pem(setting: &'static str, pem: &[u8]) -> Self {
        let result: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(without_bom(pem)).collect();
        // The parser's error is dropped because it can quote its input, which may be a private key.
        let parsed = match result {
            Ok(certificates) if certificates.is_empty() => Err("found no PEM certificate"),
            Ok(certificates) => Ok(certificates),
            Err(_) => Err("the PEM text is malformed"),
        };
        Self { setting, parsed }
    }

    /// Like [`Self::from_pem`], and also reads OpenSSL's `TRUSTED CERTIFICATE` sections. It omits
    /// those whose trust settings exclude server authentication.
    pub(super) fn from_roots_pem(setting: &'static str, pem: &[u8]) -> Self {
        let pem = String::from_utf8_lossy(pem).replace(" TRUSTED CERTIFICATE-", " CERTIFICATE-");
        let parsed = Self::from_pem(setting, pem.as_bytes())
            .parsed
            .and_then(|sections| {
                let roots = sections
                    .iter()
                    .filter_map(|it| extract_trusted_root(it).transpose());
                match roots.collect::<Result<Vec<_>, _>>() {
                    Ok(roots) if roots.is_empty() => {
                        Err("the trust settings of every certificate exclude serverAuth")
                    }
                    roots => roots.map_err(|_| "a certificate or its trust settings are malformed"),
                }
            });
        Self { setting, parsed }
    }

    pub(super) fn from_der(
        setting: &'static str,
        ders: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Self {
        let certificates = ders.into_iter().map(|der| der.as_ref().to_vec().into());
        let parsed = Ok(certificates.collect());
        Self { setting, parsed }
    }

    pub(super) fn to_certificates(&self) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
        self.parsed.clone().map_err(|reason| self.to_error(reason))
    }

    pub(super) fn to_error(&self, reason: impl fmt::Display) -> ConfigError {
        ConfigError::setting(self.setting, reason)
    }
}

/// Returns the certificate in `section`, unless the trust settings after it exclude servers.
fn extract_trusted_root(section: &[u8]) -> der::Result<Option<CertificateDer<'static>>> {
    let (_, settings) = AnyRef::from_der_partial(section)?;
    let fields = match settings {
        [] => Vec::new(),
        _ => Vec::<AnyRef<'_>>::from_der(settings)?,
    };
    for field in fields {
        // OpenSSL's `X509_CERT_AUX`: a sequence lists the trusted purposes, and `[0]` the rejected.
        let is_trust_list = match field.tag() {
            Tag::Sequence => true,
            Tag::ContextSpecific { number, .. } if number.value() == 0 => false,
            _ => continue,
        };
        let purposes: Vec<ObjectIdentifier> =
            AnyRef::new(Tag::Sequence, field.value())?.decode_as()?;
        let lists_servers =
            purposes.contains(&ID_KP_SERVER_AUTH) || purposes.contains(&ANY_EXTENDED_KEY_USAGE);
        if lists_servers != is_trust_list {
            return Ok(None);
        }
    }
    Ok(Some(
        section[..section.len() - settings.len()].to_vec().into(),
    ))
}
