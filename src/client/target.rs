//! The public ways to make a [`Target`]. They fail with the same [`Error`] as a request does.

use std::borrow::Borrow;
use std::str::FromStr;

use http::Uri;

use crate::report::Error;
use crate::url::Target;

impl Target {
    /// Parses a URL of up to 32 KiB. Credentials in it become Basic authentication.
    pub fn parse(url: &str) -> Result<Self, Error> {
        Ok(Self::parse_url(url)?)
    }

    /// Like [`Self::parse`], and also reads `ws` as `http` and `wss` as `https`.
    pub fn parse_websocket(url: &str) -> Result<Self, Error> {
        Ok(Self::parse_websocket_url(url)?)
    }

    /// Resolves a link or a `Location` against this URL, as a browser does.
    ///
    /// Unlike [`Self::parse`], this removes `.` and `..` segments and reads a backslash as a slash.
    /// The result has no credentials, even if this URL or the link had some.
    pub fn join(&self, reference: impl AsRef<[u8]>) -> Result<Self, Error> {
        Ok(self.resolve(reference.as_ref())?)
    }

    /// Returns a URL with the same origin and credentials, and another path and query.
    pub fn with_path_and_query(&self, path_and_query: &str) -> Result<Self, Error> {
        Ok(self.replace_path_and_query(path_and_query)?)
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self, Error> {
        Self::parse(url)
    }
}

/// A URL as text (`&str`, `String`, `url::Url`), an [`http::Uri`], or a [`Target`].
///
/// `Form` is always inferred. It exists because Rust would not otherwise let the trait cover both
/// `Uri` and everything that is `AsRef<str>`.
pub trait IntoTarget<Form = ()> {
    /// Parses the URL, if it is not parsed yet.
    fn into_target(self) -> Result<Target, Error>;

    #[doc(hidden)]
    fn into_websocket_target(self) -> Result<Target, Error>
    where
        Self: Sized,
    {
        self.into_target()
    }
}

impl<T: AsRef<str>> IntoTarget for T {
    fn into_target(self) -> Result<Target, Error> {
        Target::parse(self.as_ref())
    }

    fn into_websocket_target(self) -> Result<Target, Error> {
        Target::parse_websocket(self.as_ref())
    }
}

impl IntoTarget for Target {
    fn into_target(self) -> Result<Target, Error> {
        Ok(self)
    }
}

impl IntoTarget for &Target {
    fn into_target(self) -> Result<Target, Error> {
        Ok(self.clone())
    }
}

impl<T: Borrow<Uri>> IntoTarget<Uri> for T {
    fn into_target(self) -> Result<Target, Error> {
        // `Uri` checks neither its port nor its brackets, so its parts cannot be trusted.
        Target::parse(&self.borrow().to_string())
    }

    fn into_websocket_target(self) -> Result<Target, Error> {
        Target::parse_websocket(&self.borrow().to_string())
    }
}
