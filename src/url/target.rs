use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::HeaderValue;
use http::uri::PathAndQuery;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{InvalidUrl, MAX_URL_BYTES, Origin};

/// Each scheme, and whether it uses TLS. Only the first two can be requested.
const SCHEMES: [(&str, bool); 4] = [
    ("https://", true),
    ("http://", false),
    ("wss://", true),
    ("ws://", false),
];

/// The bytes that a request line must percent-encode. Non-ASCII bytes are always encoded too.
const REQUEST_TARGET_ENCODE_SET: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// A parsed `http` or `https` URL. The same value is checked, dialled, signed and sent.
///
/// The host is parsed as browsers parse it. The path and query stay as typed, except that an empty
/// path becomes `/`, the fragment is removed, and space, `"`, `<`, `>`, the backtick and non-ASCII
/// bytes are percent-encoded. A path may be a secret, so `Debug` shows only the origin, and there
/// is no `Display`. Call [`to_url`](Self::to_url) to print it.
///
/// ```
/// use egress_guard::Target;
///
/// let target = Target::parse(" HTTPS://Bücher.example/a/../my file?q='x'#top ")?;
/// assert_eq!(target.origin().host(), "xn--bcher-kva.example");
/// assert_eq!(target.path_and_query(), "/a/../my%20file?q='x'");
/// # Ok::<(), egress_guard::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Target {
    origin: Origin,
    path_and_query: PathAndQuery,
    credentials: Option<HeaderValue>,
}

impl Target {
    /// The scheme, host and port.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The request target, exactly as it is sent. This is the string to sign.
    pub fn path_and_query(&self) -> &str {
        self.path_and_query.as_str()
    }

    /// The URL without its credentials. The path and query may still hold secrets.
    pub fn to_url(&self) -> String {
        format!("{}{}", self.origin, self.path_and_query())
    }

    /// The URL's `user:password@`, if it has one, as a Basic `Authorization` value.
    pub fn credentials(&self) -> Option<&HeaderValue> {
        self.credentials.as_ref()
    }

    pub(crate) fn replace_path_and_query(&self, path_and_query: &str) -> Result<Self, InvalidUrl> {
        Ok(Self {
            path_and_query: encode_request_target(validate_url_text(path_and_query)?)?,
            ..self.clone()
        })
    }

    pub(crate) fn parse_url(text: &str) -> Result<Self, InvalidUrl> {
        Self::parse_with_schemes(text, &SCHEMES[..2])
    }

    pub(crate) fn parse_websocket_url(text: &str) -> Result<Self, InvalidUrl> {
        Self::parse_with_schemes(text, &SCHEMES)
    }

    fn parse_with_schemes(text: &str, schemes: &[(&str, bool)]) -> Result<Self, InvalidUrl> {
        // Pasted text often has zero-width characters or a byte order mark at its ends.
        let text = text.trim_matches(|c: char| {
            c.is_whitespace() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}')
        });
        let text = validate_url_text(text)?;
        let (https, rest) = (schemes.iter())
            .find_map(|&(scheme, https)| Some((https, strip_scheme(text, scheme)?)))
            .ok_or(InvalidUrl::Scheme)?;

        // The `url` crate rewrites paths, so we split the text here and give it only the host.
        let end = rest
            .bytes()
            .position(|byte| matches!(byte, b'/' | b'?' | b'#'));
        let (authority, path_and_query) = rest.split_at(end.unwrap_or(rest.len()));
        let (userinfo, host_and_port) = authority.rsplit_once('@').unwrap_or(("", authority));
        Ok(Self {
            origin: Origin::parse(https, host_and_port)?,
            path_and_query: encode_request_target(path_and_query)?,
            credentials: encode_credentials(userinfo),
        })
    }

    pub(crate) fn to_uri(&self) -> http::Uri {
        self.path_and_query.clone().into()
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("origin", &self.origin)
            .finish_non_exhaustive()
    }
}

/// Rejects text over `MAX_URL_BYTES`, and characters on which URL parsers disagree.
fn validate_url_text(text: &str) -> Result<&str, InvalidUrl> {
    if text.len() > MAX_URL_BYTES {
        return Err(InvalidUrl::TooLong);
    }
    // This fold has no early exit, so the compiler can test many bytes at once.
    let is_printable_ascii = text.bytes().fold(true, |is_printable, byte| {
        is_printable & matches!(byte, b' '..=b'~')
    });
    if !is_printable_ascii && text.chars().any(char::is_control) {
        return Err(InvalidUrl::ControlCharacter);
    }
    match text.find('\\') {
        Some(index) if !text[..index].contains(['?', '#']) => Err(InvalidUrl::Backslash),
        _ => Ok(text),
    }
}

fn strip_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(scheme.len())?;
    start.eq_ignore_ascii_case(scheme).then_some(rest)
}

fn encode_request_target(text: &str) -> Result<PathAndQuery, InvalidUrl> {
    let text = text.split_once('#').map_or(text, |(before, _)| before);
    let mut encoded = String::with_capacity(text.len());
    if !text.starts_with('/') {
        encoded.push('/');
    }
    encoded.extend(utf8_percent_encode(text, REQUEST_TARGET_ENCODE_SET));
    // Every byte is now valid, so this can fail only on length.
    PathAndQuery::from_maybe_shared(Bytes::from(encoded)).map_err(|_| InvalidUrl::TooLong)
}

fn encode_credentials(userinfo: &str) -> Option<HeaderValue> {
    let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
    let decode = || Vec::from_iter(percent_decode_str(&format!("{user}:{password}")));
    (!user.is_empty() || !password.is_empty()).then(|| encode_basic_auth(&decode()))
}

pub(crate) fn encode_basic_auth(user_and_password: &[u8]) -> HeaderValue {
    let text = format!("Basic {}", STANDARD.encode(user_and_password));
    let mut value = HeaderValue::try_from(text).expect("base64 is a valid header value");
    value.set_sensitive(true);
    value
}
