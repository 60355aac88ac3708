//! The token file, and the credentials that are checked against it.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

/// A parsed token file, in format version 1. Each line has a tenant, a colon, and the SHA-256 of
/// one of that tenant's tokens in hex. `#` starts a comment.
///
/// ```
/// use egress_guard_proxy::{Token, Tokens};
///
/// let tokens: Tokens = Token::new()?.line("acme")?.parse()?;
/// assert_eq!(tokens.tenants().collect::<Vec<_>>(), ["acme"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Tokens(HashMap<Arc<str>, Vec<[u8; 32]>>);

impl Tokens {
    /// The tenants that have a token, in no particular order.
    pub fn tenants(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(|tenant| &**tenant)
    }

    pub(crate) fn verify(&self, credentials: &Credentials) -> bool {
        // Compare against a dummy hash for an unknown tenant, so timing does not reveal who exists.
        let hashes = self
            .0
            .get(&credentials.tenant)
            .map_or(&[[0; 32]][..], |hashes| hashes);
        let found = hashes.iter().fold(Choice::from(0), |found, hash| {
            found | hash.ct_eq(&credentials.hash)
        });
        found.into()
    }
}

impl FromStr for Tokens {
    type Err = TokensError;

    fn from_str(text: &str) -> Result<Self, TokensError> {
        let mut tokens = Self::default();
        let lines = text.lines().flat_map(|line| line.split('\r'));
        for (index, line) in lines.enumerate() {
            // Joining two files can leave a byte order mark at the start of any line.
            let line = line.trim_start_matches('\u{feff}');
            let line = line.split_once('#').map_or(line, |(before, _)| before);
            if line.trim().is_empty() {
                continue;
            }
            // Errors never quote the line, since someone may have pasted a real token into it.
            let create_line_error = |problem| TokensError(format!("line {}: {problem}", index + 1));
            let (tenant, hash) = parse_line(line).map_err(create_line_error)?;
            tokens.0.entry(tenant.into()).or_default().push(hash);
        }
        Ok(tokens)
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.tenants()).finish()
    }
}

/// A secret of 256 random bits, which needs no escaping in a URL. `Debug` hides it.
pub struct Token(String);

impl Token {
    /// Makes a token from the operating system's random bytes.
    pub fn new() -> io::Result<Self> {
        let mut random = [0; 32];
        getrandom::fill(&mut random)?;
        // With the prefix, a token pasted into the token file by mistake cannot parse as a hash.
        Ok(Self(format!("egp_{}", hex::encode(random))))
    }

    /// What the client sends as its password.
    pub fn secret(&self) -> &str {
        &self.0
    }

    /// The line of a token file that gives this token to `tenant`.
    pub fn line(&self, tenant: &str) -> Result<String, TokensError> {
        validate_tenant_name(tenant).map_err(|problem| TokensError(problem.to_owned()))?;
        Ok(format!("{tenant}:{}", hex::encode(Sha256::digest(&self.0))))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

/// An invalid line in a token file, or an invalid tenant name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TokensError(String);

/// The tenant that a client claims to be, and the hash of the token that it gave.
pub(crate) struct Credentials {
    pub(crate) tenant: Arc<str>,
    hash: [u8; 32],
}

impl Credentials {
    /// Reads the value of `Proxy-Authorization`.
    pub(crate) fn parse(header: &str) -> Option<Self> {
        let (scheme, encoded) = header.split_once(' ')?;
        let encoded = scheme.eq_ignore_ascii_case("basic").then_some(encoded)?;
        let pair = STANDARD_PAD_INDIFFERENT.decode(encoded.trim()).ok()?;
        let (tenant, token) = pair.split_at(pair.iter().position(|&byte| byte == b':')?);
        Some(Self {
            tenant: str::from_utf8(tenant).ok()?.into(),
            hash: Sha256::digest(&token[1..]).into(),
        })
    }
}

fn parse_line(line: &str) -> Result<(&str, [u8; 32]), &'static str> {
    let parts = line.split_once(':');
    let (tenant, digits) = parts.ok_or("write a tenant, a colon and the token's SHA-256")?;
    validate_tenant_name(tenant.trim())?;
    let mut hash = [0; 32];
    hex::decode_to_slice(digits.trim(), &mut hash)
        .map_err(|_| "after the colon, write the token's SHA-256 as 64 hex digits")?;
    if hash[..] == Sha256::digest("")[..] {
        return Err("this is the SHA-256 of an empty token");
    }
    Ok((tenant.trim(), hash))
}

fn validate_tenant_name(name: &str) -> Result<(), &'static str> {
    let is_reserved = |c: char| c.is_control() || matches!(c, ':' | '#' | '"' | '\u{feff}');
    if name.is_empty() || name.len() > 255 {
        Err("a tenant's name must have 1 to 255 bytes")
    } else if name.contains(is_reserved) || name.trim() != name {
        Err(
            "a tenant's name cannot contain `:`, `#`, `\"` or a control character, or start or end with a space",
        )
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duplicate_token_is_accepted() {
        let token = Token::new().unwrap();
        let line = token.line("acme").unwrap();
        let tokens: Tokens = format!("{line}\n{line}").parse().unwrap();
        let pair = STANDARD_PAD_INDIFFERENT.encode(format!("acme:{}", token.secret()));
        assert!(tokens.verify(&Credentials::parse(&format!("Basic {pair}")).unwrap()));
    }

    #[test]
    fn tenant_name_has_1_to_255_bytes() {
        let is_valid = |length| validate_tenant_name(&"a".repeat(length)).is_ok();
        assert_eq!([0, 1, 255, 256].map(is_valid), [false, true, true, false]);
    }
}
