use std::fmt;

/// The kinds of [`Error`](crate::Error). Each displays and serialises as its stable
/// [`code`](Self::code).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The URL could not be parsed.
    InvalidUrl,
    /// A header, the body or a combination of options cannot be sent.
    InvalidRequest,
    /// The policy blocked the scheme, port, host or an address.
    Blocked,
    /// The name does not exist, or the lookup failed.
    Dns,
    /// No connection could be made.
    Connect,
    /// The TLS handshake failed.
    Tls,
    /// A timeout expired.
    Timeout,
    /// A redirect was not followed.
    Redirect,
    /// A size cap was exceeded.
    TooLarge,
    /// The response was malformed, or ended before it was complete.
    Protocol,
    /// One of this client's own limits was reached. It is never the endpoint's fault.
    Overloaded,
    /// A 4xx or 5xx. Only [`Response::error_for_status`](crate::Response::error_for_status) returns
    /// this kind.
    Status,
}

impl ErrorKind {
    /// The kind's name in snake case, such as `too_large`. Codes never change.
    ///
    /// Show `blocked` and `dns` to customers as the same code. Otherwise they can tell a name that
    /// resolves to a private address from one that does not exist.
    pub fn code(self) -> &'static str {
        match self {
            Self::InvalidUrl => "invalid_url",
            Self::InvalidRequest => "invalid_request",
            Self::Blocked => "blocked",
            Self::Dns => "dns",
            Self::Connect => "connect",
            Self::Tls => "tls",
            Self::Timeout => "timeout",
            Self::Redirect => "redirect",
            Self::TooLarge => "too_large",
            Self::Protocol => "protocol",
            Self::Overloaded => "overloaded",
            Self::Status => "status",
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.code())
    }
}

crate::runtime::serialize_as_text!(ErrorKind);

/// How far a request got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
pub enum Delivery {
    /// Sending it again cannot duplicate it. Either no byte of it left this machine, or an HTTP/2
    /// server reported that it had not processed it.
    NotSent,
    /// Some or all of it may have been sent, and no response arrived. The server may have acted on it.
    MaybeSent,
    /// The server responded with a status.
    Responded,
}
