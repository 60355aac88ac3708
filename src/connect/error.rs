use std::io;

use http::StatusCode;

use crate::report::{Cause, ErrorKind, Fault};
use crate::runtime::BoxError;
use crate::tls::TlsError;

/// Why a checked address could not be reached.
#[derive(Debug, thiserror::Error)]
pub(super) enum DialError {
    #[error("could not connect: {}", .0.kind())]
    Connect(#[source] io::Error),
    #[error("could not connect: the egress proxy is unreachable")]
    ProxyUnreachable(#[source] BoxError),
    #[error("could not connect: the egress proxy's own name did not resolve")]
    ProxyUnresolved(#[source] BoxError),
    #[error("could not connect: the egress proxy answered {}", .0.as_u16())]
    ProxyRefused(StatusCode),
    #[error(
        "could not connect: the egress proxy answered 403 to CONNECT for port {0}; many proxies \
         allow CONNECT only to port 443 (in Squid, see `SSL_ports`)"
    )]
    ProxyRefusedPort(u16),
    #[cfg(feature = "socks")]
    #[error("could not connect: the egress proxy wants other credentials")]
    SocksCredentials,
    #[cfg(feature = "socks")]
    #[error("could not connect: the egress proxy does not allow the connection")]
    SocksRefused(#[source] tokio_socks::Error),
    #[cfg(feature = "socks")]
    #[error("could not connect: the egress proxy could not reach the host")]
    SocksFailed(#[source] tokio_socks::Error),
    /// Blocked and unknown names get the same message, so nobody can probe internal names. The
    /// inner error is not a `source`, which error reporters print. It goes only to the receipt.
    #[error("could not connect: the egress proxy refused the host or could not reach it")]
    ProxyByName(Box<Self>),
    #[error("could not connect: the egress proxy gave no valid answer")]
    InvalidProxyResponse,
    #[error("TLS failed: the connection was closed during the handshake")]
    TlsClosed(#[source] io::Error),
    #[error(transparent)]
    Tls(TlsError),
}

impl DialError {
    pub(super) fn from_handshake(error: io::Error) -> Self {
        TlsError::from_io_error(&error).map_or(Self::TlsClosed(error), Self::Tls)
    }

    #[cfg(feature = "socks")]
    pub(super) fn from_socks(error: tokio_socks::Error) -> Self {
        use tokio_socks::Error::*;
        match error {
            NoAcceptableAuthMethods | AuthorizationRequired | PasswordAuthFailure(_) => {
                Self::SocksCredentials
            }
            ConnectionNotAllowedByRuleset | CommandNotSupported | AddressTypeNotSupported => {
                Self::SocksRefused(error)
            }
            GeneralSocksServerFailure
            | NetworkUnreachable
            | HostUnreachable
            | ConnectionRefused
            | TtlExpired => Self::SocksFailed(error),
            _ => Self::InvalidProxyResponse,
        }
    }

    /// Whether to stop dialling. Moving on to another address would hide a certificate problem, or
    /// the upstream proxy's response about a name.
    pub(super) fn is_final(&self) -> bool {
        match self {
            Self::Tls(fault) => fault.is_certificate_error(),
            Self::ProxyByName(_) => true,
            _ => false,
        }
    }

    /// Reports the upstream proxy as unreachable, unless one of our own limits was the cause.
    pub(super) fn wrap_proxy_error(cause: Cause) -> Cause {
        match cause.kind() {
            ErrorKind::Overloaded => cause,
            ErrorKind::Dns => Self::ProxyUnresolved(cause.into_source()).into(),
            _ => Self::ProxyUnreachable(cause.into_source()).into(),
        }
    }
}

impl Fault for DialError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::TlsClosed(_) | Self::Tls(_) => ErrorKind::Tls,
            _ => ErrorKind::Connect,
        }
    }

    fn is_transient(&self) -> bool {
        match self {
            Self::ProxyRefused(status) => status.is_server_error(),
            Self::ProxyRefusedPort(_) => false,
            Self::ProxyByName(error) => error.is_transient(),
            #[cfg(feature = "socks")]
            Self::SocksCredentials | Self::SocksRefused(_) => false,
            Self::Tls(_) => false,
            _ => true,
        }
    }
}
