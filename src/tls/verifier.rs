//! One host's certificate verifier, which also limits how long that host's sessions can be resumed.
//!
//! A resumed handshake checks no certificate, and rustls resumes a session only with the verifier
//! that created it. So each host has its own verifier, which records when the certificates that it
//! accepted expire. Replacing it then invalidates every session that came from those certificates,
//! however often the server has renewed its tickets.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};

use super::trust_store::TrustStore;

#[derive(Debug)]
pub(super) struct HostVerifier {
    /// Weak, so that cached sessions do not keep the roots of a dropped `TlsConfig` in memory.
    trust_store: Weak<TrustStore>,
    algorithms: WebPkiSupportedAlgorithms,
    /// In seconds since the Unix epoch. It only decreases.
    expires_at: AtomicU64,
    verification_count: AtomicU64,
}

impl HostVerifier {
    pub(super) fn new(trust_store: &Arc<TrustStore>, now: UnixTime) -> Self {
        Self {
            trust_store: Arc::downgrade(trust_store),
            algorithms: trust_store.algorithms,
            expires_at: AtomicU64::new(now.as_secs() + MAX_RESUMPTION_SECONDS),
            verification_count: AtomicU64::new(0),
        }
    }

    pub(super) fn is_expired(&self, now: UnixTime) -> bool {
        now.as_secs() >= self.expires_at.load(SeqCst)
    }

    pub(super) fn verification_count(&self) -> u64 {
        self.verification_count.load(SeqCst)
    }
}

impl ServerCertVerifier for HostVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let trust_store = self.trust_store.upgrade();
        let trust_store =
            trust_store.ok_or_else(|| Error::General("the `TlsConfig` was dropped".into()))?;
        let expiry = trust_store.verify_chain(leaf, intermediates, name, now)?;
        self.expires_at.fetch_min(expiry.as_secs(), SeqCst);
        self.verification_count.fetch_add(1, SeqCst);
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Sessions are resumed for at most this long after the full handshake that they came from.
const MAX_RESUMPTION_SECONDS: u64 = 24 * 3600;
