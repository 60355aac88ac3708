//! The result of one HTTP call, whether or not it succeeded.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::secrets::Secrets;
use crate::{Bytes, Client, Error, HeaderMap, Receipt, Response, Target, decode_text};

/// If the body and the secrets total more than this, they are processed on a blocking thread.
const MAX_INLINE_BYTES: usize = 8192;

pub(super) struct CallResult(pub(super) Result<Response, Error>);

impl CallResult {
    /// Calls `parse` with the secrets to mask, which come from `url` and `credentials`. The body is
    /// untrusted, so a large one is parsed on a blocking thread, under the tenant's CPU limit.
    pub(super) async fn parse<T: Send + 'static>(
        self,
        client: &Client,
        url: &Target,
        credentials: &[&[u8]],
        parse: impl FnOnce(&Self, &Secrets) -> T + Send + 'static,
    ) -> T {
        let userinfo = url.credentials().map(http::HeaderValue::as_bytes);
        let credentials: Vec<_> = (credentials.iter().copied().chain(userinfo))
            .map(|bytes| String::from_utf8_lossy(bytes).into_owned())
            .collect();
        let path_and_query = url.path_and_query().to_owned();
        let location = self.0.as_ref().err().and_then(Error::location);
        let input_bytes = self.body().len()
            + path_and_query.len()
            + location.map_or(0, |target| target.path_and_query().len())
            + credentials.iter().map(String::len).sum::<usize>();
        let task = move || {
            let secrets = Secrets::new(&credentials, &path_and_query, &self.headers());
            parse(&self, &secrets)
        };
        if input_bytes <= MAX_INLINE_BYTES {
            return task();
        }
        client.run_blocking(task).await
    }

    pub(super) fn receipt(&self) -> &Receipt {
        let result = self.0.as_ref();
        result.map_or_else(Error::receipt, Response::receipt)
    }

    pub(super) fn headers(&self) -> Cow<'_, HeaderMap> {
        let result = self.0.as_ref();
        let headers = result.map_or_else(Error::headers, |response| Some(response.headers()));
        headers.map(Cow::Borrowed).unwrap_or_default()
    }

    fn body(&self) -> &Bytes {
        let result = self.0.as_ref();
        result.map_or_else(Error::partial_body, Response::bytes)
    }

    /// Decodes the body from its declared charset. JSON that is valid UTF-8 is always decoded as
    /// UTF-8, since JSON is UTF-8 by definition and some servers label everything ISO-8859-1.
    pub(super) fn decode_body(&self) -> Cow<'_, str> {
        let body = self.body();
        let is_utf8 = match str::from_utf8(body) {
            Ok(_) => true,
            Err(error) => self.0.is_err() && error.error_len().is_none(),
        };
        // A truncated body may be a prefix of valid JSON.
        let is_json =
            || serde_json::from_slice(body).map_or_else(|e| e.is_eof(), |IgnoredAny| true);
        match is_utf8 && is_json() {
            true => String::from_utf8_lossy(body),
            false => decode_text(&self.headers(), body),
        }
    }

    /// Whether [`Self::decode_body`] replaced invalid bytes with U+FFFD to produce `text`.
    pub(super) fn has_decoding_errors(&self, text: &str) -> bool {
        // A valid UTF-8 body may itself contain U+FFFD.
        text.contains(char::REPLACEMENT_CHARACTER) && !self.body().ends_with(text.as_bytes())
    }

    /// Returns the start of the decoded body, with `secrets` masked.
    pub(super) fn create_preview(&self, secrets: &Secrets) -> String {
        secrets.create_preview(&self.decode_body(), self.0.is_err())
    }
}
