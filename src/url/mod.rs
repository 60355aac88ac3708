//! URLs, parsed once. Nothing here does I/O.

use rustls_pki_types::DnsName;
use thiserror::Error;

pub use self::origin::Origin;
pub use self::target::Target;
pub(crate) use self::target::encode_basic_auth;

mod origin;
mod target;

const MAX_URL_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub(crate) enum InvalidUrl {
    #[error("invalid URL: it must start with https:// or http://")]
    Scheme,
    #[error("invalid URL: it has no host")]
    NoHost,
    #[error("invalid URL: the host is not a valid name or IP address")]
    Host,
    #[error(
        "invalid URL: a part of the host's name starts or ends with a hyphen, which https does \
         not allow; use another name"
    )]
    HyphenOverTls,
    #[error("invalid URL: the port is not a number from 0 to 65535")]
    Port,
    #[error("invalid URL: it contains a control character, such as a tab or a line break")]
    ControlCharacter,
    #[error("invalid URL: it contains a backslash; write / or %5C")]
    Backslash,
    #[error("invalid URL: it is longer than {MAX_URL_BYTES} bytes")]
    TooLong,
}

/// Whether the ASCII `name` can be looked up in DNS.
///
/// This accepts every name that TLS does, and also labels that start or end with a hyphen.
pub(crate) fn is_host_name(name: &str) -> bool {
    DnsName::try_from(name.replace('-', "_")).is_ok()
}
