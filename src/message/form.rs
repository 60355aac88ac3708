use serde::Serialize;
use url::form_urlencoded;

use crate::runtime::BoxError;

/// Names and values for a query or a form: a struct, a map or a sequence of pairs that serde can
/// serialise, or an iterator over pairs of strings.
///
/// A value of `None` is left out, and a nested value is an error. `Kind` is always inferred.
pub trait IntoPairs<Kind> {
    /// Returns the pairs in the `application/x-www-form-urlencoded` format.
    fn encode_pairs(self) -> Result<String, BoxError>;
}

impl<T: Serialize> IntoPairs<()> for T {
    fn encode_pairs(self) -> Result<String, BoxError> {
        Ok(serde_urlencoded::to_string(self)?)
    }
}

impl<I: Iterator<Item = (K, V)>, K: AsRef<str>, V: AsRef<str>> IntoPairs<(K, V)> for I {
    fn encode_pairs(self) -> Result<String, BoxError> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        Ok(form.extend_pairs(self).finish())
    }
}
