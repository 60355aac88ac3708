use std::io;

use rustls::{AlertDescription as Alert, CertificateError as Certificate, Error};

/// A TLS failure. Its message tells the server's owner what to fix.
#[derive(Debug, thiserror::Error)]
#[error("TLS failed: {}", describe_error(.0))]
pub(crate) struct TlsError(#[source] Error);

impl TlsError {
    /// Extracts the rustls error from an I/O error, if it contains one.
    pub(crate) fn from_io_error(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().cloned().map(Self)
    }

    /// Whether we rejected the server's certificate, or the server rejected ours or its absence.
    pub(crate) fn is_certificate_error(&self) -> bool {
        match self.0 {
            Error::InvalidCertificate(_) | Error::NoCertificatesPresented => true,
            Error::AlertReceived(alert) => CLIENT_CERTIFICATE_ALERTS.contains(&alert),
            _ => false,
        }
    }
}

fn describe_error(error: &Error) -> &'static str {
    match error {
        Error::InvalidCertificate(error) => describe_certificate_error(error),
        Error::NoCertificatesPresented => "the server sent no certificate",
        Error::AlertReceived(alert) if CLIENT_CERTIFICATE_ALERTS.contains(alert) => {
            "the server requires a client certificate, and received none that it accepts"
        }
        Error::AlertReceived(Alert::InternalError) => {
            "the server reported an internal error, which most often means that it has no \
             certificate for this host name; see the server's log"
        }
        Error::AlertReceived(Alert::UnrecognisedName) => {
            "the server has no certificate for this host name"
        }
        Error::AlertReceived(Alert::NoApplicationProtocol) => {
            "the server does not support the HTTP version that was offered"
        }
        Error::AlertReceived(Alert::HandshakeFailure) => {
            "the server refused the handshake: no shared cipher (it needs TLS 1.3, or TLS 1.2 \
             with ECDHE and AES-GCM or ChaCha20), or it requires a client certificate"
        }
        Error::AlertReceived(Alert::ProtocolVersion | Alert::InsufficientSecurity)
        | Error::PeerIncompatible(_) => {
            "no shared cipher or version: the server needs TLS 1.3, or TLS 1.2 with ECDHE and \
             AES-GCM or ChaCha20"
        }
        Error::InvalidMessage(_) => "the server does not speak TLS on this port",
        _ => "the server aborted the connection or violated the protocol",
    }
}

fn describe_certificate_error(error: &Certificate) -> &'static str {
    match error {
        Certificate::Expired | Certificate::ExpiredContext { .. } => {
            "the server's certificate has expired; renew it"
        }
        Certificate::NotValidYet | Certificate::NotValidYetContext { .. } => {
            "the server's certificate is not valid yet"
        }
        Certificate::NotValidForNameContext { presented, .. } if presented.is_empty() => {
            "the server's certificate has no subjectAltName; issue it again with this host's name \
             there"
        }
        Certificate::InvalidPurpose | Certificate::InvalidPurposeContext { .. } => {
            "the server's certificate is not for servers; issue it again with the extended key \
             usage serverAuth"
        }
        Certificate::NotValidForName | Certificate::NotValidForNameContext { .. } => {
            "the server's certificate is for another name"
        }
        Certificate::Other(other)
            if other.0.downcast_ref() == Some(&webpki::Error::UnsupportedCriticalExtension) =>
        {
            "a certificate in the server's chain has a critical extension that this client does \
             not support; issue it again with that extension not marked critical"
        }
        Certificate::UnknownIssuer => {
            "the server's certificate has an unknown issuer, or an intermediate certificate is \
             missing; serve the full chain from a trusted authority"
        }
        _ => {
            "the server's certificate is not valid, or is self-signed; serve the full chain from \
             a trusted authority, or have exactly this certificate added as a root"
        }
    }
}

/// The alerts that a server sends when a client certificate is missing or unacceptable.
const CLIENT_CERTIFICATE_ALERTS: [Alert; 8] = [
    Alert::AccessDenied,
    Alert::BadCertificate,
    Alert::CertificateExpired,
    Alert::CertificateRequired,
    Alert::CertificateRevoked,
    Alert::CertificateUnknown,
    Alert::UnknownCA,
    Alert::UnsupportedCertificate,
];
