use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::net::IpAddr;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use hashlink::DefaultHashBuilder;
use http::HeaderValue;
use rustls_pki_types::{DnsName, ServerName};
use url::Host;

use super::{InvalidUrl, is_host_name};

/// The scheme, host and port of a URL: the part that is safe to log.
#[derive(Clone)]
pub struct Origin(Arc<OriginParts>);

struct OriginParts {
    https: bool,
    /// The host as it appears in a URL, with any final dot or brackets.
    serialized_host: String,
    /// The range of `serialized_host` without them.
    host_range: Range<usize>,
    address: Option<IpAddr>,
    port: u16,
    /// The precomputed hash of the scheme, host and port, which are the key of several maps.
    hash: u64,
}

impl Origin {
    /// Parses `host[:port]` as the URL standard does.
    pub(crate) fn parse(https: bool, text: &str) -> Result<Self, InvalidUrl> {
        let (host, port_text) = match text.bytes().rposition(|byte| matches!(byte, b':' | b']')) {
            Some(colon) if text.as_bytes()[colon] == b':' => (&text[..colon], &text[colon + 1..]),
            _ => (text, ""),
        };
        if host.is_empty() {
            return Err(InvalidUrl::NoHost);
        }

        let (serialized_host, address) = match Host::parse(host).map_err(|_| InvalidUrl::Host)? {
            Host::Domain(name) if DnsName::try_from(name.as_str()).is_ok() => (name, None),
            Host::Domain(name) if !is_host_name(&name) => return Err(InvalidUrl::Host),
            Host::Domain(_) if https => return Err(InvalidUrl::HyphenOverTls),
            Host::Domain(name) => (name, None),
            Host::Ipv4(address) => (address.to_string(), Some(address.into())),
            host @ Host::Ipv6(address) => (host.to_string(), Some(address.into())),
        };
        let host_range = match address {
            Some(IpAddr::V6(_)) => 1..serialized_host.len() - 1,
            _ => 0..serialized_host.trim_end_matches('.').len(),
        };

        let port = match port_text.parse() {
            Ok(port) if !port_text.starts_with('+') => port,
            _ if port_text.is_empty() => get_default_port(https),
            _ => return Err(InvalidUrl::Port),
        };
        static HASHER: LazyLock<DefaultHashBuilder> = LazyLock::new(DefaultHashBuilder::default);
        Ok(Self(Arc::new(OriginParts {
            hash: HASHER.hash_one((https, port, &serialized_host[host_range.clone()])),
            https,
            serialized_host,
            host_range,
            address,
            port,
        })))
    }

    /// `"https"` or `"http"`.
    pub fn scheme(&self) -> &'static str {
        if self.0.https { "https" } else { "http" }
    }

    /// The name in lower-case ASCII with no final dot, or the address with no brackets.
    pub fn host(&self) -> &str {
        &self.0.serialized_host[self.0.host_range.clone()]
    }

    /// The port, which may be the scheme's default.
    pub fn port(&self) -> u16 {
        self.0.port
    }

    pub(crate) fn is_https(&self) -> bool {
        self.0.https
    }

    /// The host as an IP address, or `None` if it is a name.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        self.0.address
    }

    pub(crate) fn to_host_header(&self) -> HeaderValue {
        let value = match self.explicit_port() {
            Some(port) => [
                &self.0.serialized_host,
                ":",
                itoa::Buffer::new().format(port),
            ]
            .concat(),
            None => self.0.serialized_host.clone(),
        };
        HeaderValue::try_from(value).expect("a parsed host is printable ASCII")
    }

    pub(crate) fn to_server_name(&self) -> Result<ServerName<'static>, InvalidUrl> {
        ServerName::try_from(self.host().to_owned()).map_err(|_| InvalidUrl::Host)
    }

    /// The port, unless it is the scheme's default, which URLs and `Host` leave out.
    fn explicit_port(&self) -> Option<u16> {
        Some(self.0.port).filter(|&port| port != get_default_port(self.0.https))
    }

    fn as_key(&self) -> (bool, u16, &str) {
        (self.0.https, self.0.port, self.host())
    }
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.as_key() == other.as_key()
    }
}

impl Eq for Origin {}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme(), self.0.serialized_host)?;
        self.explicit_port()
            .map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

crate::runtime::serialize_as_text!(Origin);

fn get_default_port(https: bool) -> u16 {
    if https { 443 } else { 80 }
}
