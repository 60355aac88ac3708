//! Verifies a server's certificate chain against the configured roots.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};

use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error, RootCertStore};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};
use x509_cert::der::Decode;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc5280::ID_KP_SERVER_AUTH;
use x509_cert::ext::pkix::{
    BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName,
};
use x509_cert::time::Time;
use x509_cert::{Certificate, TbsCertificate, Version};

use super::signature_cache::verify_with_cache;

/// An id that is unique in the process to one built `TlsConfig` and its clones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TlsConfigId(u64);

/// The roots of one [`TlsConfig`](super::TlsConfig).
#[derive(Debug)]
pub(super) struct TrustStore {
    pub(super) identity: TlsConfigId,
    /// The roots that may issue certificates.
    pub(super) anchors: RootCertStore,
    /// The added and system roots that a server may present as its own certificate.
    pinned_certificates: HashSet<CertificateDer<'static>>,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
    uses_signature_cache: bool,
}

impl TrustStore {
    pub(super) fn new(algorithms: WebPkiSupportedAlgorithms, uses_signature_cache: bool) -> Self {
        static NEXT_IDENTITY: AtomicU64 = AtomicU64::new(0);
        Self {
            identity: TlsConfigId(NEXT_IDENTITY.fetch_add(1, Ordering::Relaxed)),
            anchors: RootCertStore::empty(),
            pinned_certificates: HashSet::new(),
            algorithms,
            uses_signature_cache,
        }
    }

    /// Trusts `der` as a server's own certificate, and also as an issuer if it is a CA certificate.
    pub(super) fn add_root(&mut self, der: CertificateDer<'static>) -> Result<(), Error> {
        let certificate = Certificate::from_der(&der).map_err(|_| CertificateError::BadEncoding)?;
        let fields = certificate.tbs_certificate();
        let is_ca = is_ca_certificate(fields);
        if is_ca {
            self.anchors.add(der.clone())?;
        }
        // Only path validation applies a CA's name constraints, so such a CA must not bypass it.
        if !(is_ca && has_extension::<NameConstraints>(fields)) {
            self.pinned_certificates.insert(der);
        }
        Ok(())
    }

    /// Verifies a server's certificates, and returns a lower bound on the chain's expiry time.
    ///
    /// That the server holds the certificate's key is checked later in the handshake.
    pub(super) fn verify_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<UnixTime, Error> {
        let certificate = Certificate::from_der(leaf).ok();
        let fields = certificate.as_ref().map(Certificate::tbs_certificate);
        if fields.is_some_and(|fields| fields.version() != Version::V3) {
            // Versions before 3 cannot have a subjectAltName, so report that as the cause.
            return Err(create_missing_name_error(name));
        }
        let parsed = ParsedCertificate::try_from(leaf)?;

        if let Some(fields) = fields
            && self.pinned_certificates.contains(leaf)
        {
            return verify_pinned_certificate(fields, &parsed, name, now);
        }

        let cacheable = if self.uses_signature_cache {
            intermediates
        } else {
            &[]
        };
        verify_with_cache(self.algorithms.all, cacheable, |algorithms| {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.anchors,
                intermediates,
                now,
                algorithms,
            )
        })?;
        verify_server_name(&parsed, name)?;

        // Ignore an intermediate that has already expired: it was not part of the accepted chain.
        let expiries = intermediates.iter().filter_map(|der| {
            let Ok(issuer) = Certificate::from_der(der) else {
                return Some(UNKNOWN_EXPIRY);
            };
            Some(get_expiry(issuer.tbs_certificate())).filter(|expiry| *expiry >= now)
        });
        Ok(expiries.fold(fields.map_or(UNKNOWN_EXPIRY, get_expiry), Ord::min))
    }
}

/// Whether the certificate's key may sign certificates. rustls does not check this for a root.
///
/// Without basicConstraints, it needs keyCertSign, or must be a self-issued version 1 certificate,
/// which cannot have extensions. An extension that cannot be parsed grants nothing.
fn is_ca_certificate(fields: &TbsCertificate) -> bool {
    let constraints = fields.get_extension::<BasicConstraints>();
    match (constraints, fields.get_extension::<KeyUsage>()) {
        (Err(_), _) | (_, Err(_)) => false,
        (_, Ok(Some((_, usage)))) if !usage.key_cert_sign() => false,
        (Ok(Some((_, constraints))), _) => constraints.ca,
        (Ok(None), Ok(Some(_))) => true,
        (Ok(None), Ok(None)) => {
            fields.version() == Version::V1 && fields.issuer() == fields.subject()
        }
    }
}

/// Verifies a server certificate that is identical to an added root, and so needs no issuer.
fn verify_pinned_certificate(
    fields: &TbsCertificate,
    parsed: &ParsedCertificate<'_>,
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<UnixTime, Error> {
    if now < to_unix_time(fields.validity().not_before) {
        return Err(CertificateError::NotValidYet.into());
    }
    if now > get_expiry(fields) {
        return Err(CertificateError::Expired.into());
    }
    match fields.get_extension::<ExtendedKeyUsage>() {
        Ok(None) => {}
        Ok(Some((_, purposes))) if purposes.0.contains(&ID_KP_SERVER_AUTH) => {}
        _ => return Err(CertificateError::InvalidPurpose.into()),
    }
    if has_extension::<SubjectAltName>(fields) {
        verify_server_name(parsed, name)?;
    } else if !matches_common_name(fields, name) {
        return Err(create_missing_name_error(name));
    }
    Ok(get_expiry(fields))
}

/// Matches the common name, the only field in which `openssl req -x509 -subj /CN=host` puts the host.
fn matches_common_name(fields: &TbsCertificate, name: &ServerName<'_>) -> bool {
    let Ok(Some(common_name)) = fields.subject().common_name() else {
        return false;
    };
    common_name.value().eq_ignore_ascii_case(&name.to_str())
}

fn create_missing_name_error(name: &ServerName<'_>) -> Error {
    Error::InvalidCertificate(CertificateError::NotValidForNameContext {
        expected: name.to_owned(),
        presented: Vec::new(),
    })
}

fn has_extension<Extension: AssociatedOid>(fields: &TbsCertificate) -> bool {
    let mut extensions = fields.extensions().into_iter().flatten();
    extensions.any(|extension| extension.extn_id == Extension::OID)
}

fn get_expiry(fields: &TbsCertificate) -> UnixTime {
    to_unix_time(fields.validity().not_after)
}

fn to_unix_time(time: Time) -> UnixTime {
    UnixTime::since_unix_epoch(time.to_unix_duration())
}

/// The expiry of a certificate whose dates cannot be read. Its only effect is to stop resumption.
const UNKNOWN_EXPIRY: UnixTime = UnixTime::since_unix_epoch(std::time::Duration::ZERO);
