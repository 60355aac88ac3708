use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::agent::{InvalidInput, impl_redacted_debug};

const KEY_CHARACTERS: usize = 64;
const WINDOW_SECONDS: u64 = 300;

/// An agent's signing key, for both the sender and the receiver.
///
/// ```
/// use std::time::SystemTime;
/// use egress_guard::agent::deepblocker::SigningKey;
///
/// let key = SigningKey::new(&"0123456789abcdef".repeat(4))?;
/// let now = SystemTime::now();
/// let header = key.sign("/agent?team=sales", b"{}", now);
/// assert!(key.verify(&header, "/agent?team=sales", b"{}", now).is_ok());
/// assert!(key.verify(&header, "/agent", b"{}", now).is_err());
/// # Ok::<(), egress_guard::agent::InvalidInput>(())
/// ```
#[derive(Clone)]
pub struct SigningKey(Arc<Hmac<Sha256>>);

impl SigningKey {
    /// Takes the 64 hex characters that DeepBlocker's console shows. They are used as the HMAC key
    /// as they are, without hex decoding.
    pub fn new(key: &str) -> Result<Self, InvalidInput> {
        let reason = if key.trim() != key {
            "starts or ends with white space or a line break".to_owned()
        } else if !key.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            "contains a character that is not a hex digit".to_owned()
        } else if key.len() != KEY_CHARACTERS {
            format!("has {} characters, not {KEY_CHARACTERS}", key.len())
        } else {
            let key = Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length");
            return Ok(Self(key.into()));
        };
        Err(InvalidInput::new(format!("the signing key {reason}")))
    }

    /// The `x-db-signature` value for a POST of `body` to `path_and_query` at the time `now`.
    pub fn sign(&self, path_and_query: &str, body: &[u8], now: SystemTime) -> String {
        let time = to_unix_seconds(now).to_string();
        let digest = self.compute_mac(&time, path_and_query, body).finalize();
        format!("t={time},v1={}", hex::encode(digest.into_bytes()))
    }

    /// Checks an `x-db-signature` value in constant time. Pass `""` for a missing header.
    ///
    /// `path_and_query` and `body` must be the bytes as they arrived, before any decoding. The
    /// signature's time may be up to 300 seconds either side of `now`.
    pub fn verify(
        &self,
        header: &str,
        path_and_query: &str,
        body: &[u8],
        now: SystemTime,
    ) -> Result<(), BadSignature> {
        let find_last_field = |name| header.rsplit(',').find_map(|part| part.strip_prefix(name));
        let time = find_last_field("t=").filter(|time| {
            (1..=12).contains(&time.len()) && time.bytes().all(|byte| byte.is_ascii_digit())
        });
        let digest = find_last_field("v1=").filter(|hex| {
            hex.len() == 64 && hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
        });
        let (time, digest) = time.zip(digest).ok_or(BadSignature::Malformed)?;

        let seconds: u64 = time.parse().map_err(|_| BadSignature::Malformed)?;
        if seconds.abs_diff(to_unix_seconds(now)) > WINDOW_SECONDS {
            return Err(BadSignature::Expired);
        }
        let digest = hex::decode(digest).map_err(|_| BadSignature::Malformed)?;
        let expected = self.compute_mac(time, path_and_query, body);
        expected
            .verify_slice(&digest)
            .map_err(|_| BadSignature::Mismatch)
    }

    fn compute_mac(&self, time: &str, path_and_query: &str, body: &[u8]) -> Hmac<Sha256> {
        Hmac::clone(&self.0)
            .chain_update(format!("{time}.POST {path_and_query}\n"))
            .chain_update(body)
    }
}

impl_redacted_debug!(SigningKey {});

/// Why [`SigningKey::verify`] rejected a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BadSignature {
    /// The header is missing, or is not `t=<seconds>,v1=<64 lower-case hex digits>`.
    #[error("the signature header is missing or malformed")]
    Malformed,
    /// The time is more than 300 seconds from now.
    #[error("the signature's time is more than {WINDOW_SECONDS} seconds from now")]
    Expired,
    /// The key, the path and query, or the body differs from what was signed.
    #[error("the signature does not match")]
    Mismatch,
}

fn to_unix_seconds(time: SystemTime) -> u64 {
    let elapsed = time.duration_since(UNIX_EPOCH);
    elapsed.unwrap_or_default().as_secs()
}
