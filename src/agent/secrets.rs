//! Selects the parts of a request that are masked if the endpoint echoes them.

use std::cmp::Reverse;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::escapes::Escapes;
use super::mask::mask_secrets;
use crate::{HeaderMap, decode_text};

const PREVIEW_BYTES: usize = 4096;
/// How much of a body is masked for a preview. Masking can shorten the text.
const MAX_SEARCH_BYTES: usize = 65_536;
/// A shorter query value is not treated as a token.
const MIN_QUERY_VALUE_BYTES: usize = 8;
/// The limit for each of the path, the query and a header, since each value costs one search.
const MAX_VALUE_COUNT: usize = 8;

pub(super) struct Secrets {
    all: Vec<String>,
    /// The distinctive credentials. A value from the URL is never one, because it may be the name
    /// of a model or a language, which a reply can mention.
    distinctive: Vec<String>,
}

impl Secrets {
    /// `headers` are the response's, and give its charset.
    pub(super) fn new(credentials: &[String], path_and_query: &str, headers: &HeaderMap) -> Self {
        let mut all: Vec<_> = credentials
            .iter()
            .flat_map(|c| split_credential(c))
            .collect();
        let distinctive = all.iter().filter(|c| is_distinctive(c)).cloned().collect();

        let (path, query) = path_and_query
            .split_once('?')
            .unwrap_or((path_and_query, ""));
        let segments = path.split(['/', ';']).map(get_parameter_value);
        let tokens = segments.filter(|segment| is_distinctive(segment));
        all.extend(decode_longest_values(tokens, path));
        let values = query.split('&').map(get_parameter_value);
        let tokens = values.filter(|value| value.len() >= MIN_QUERY_VALUE_BYTES);
        all.extend(decode_longest_values(tokens, query));
        Self {
            all: add_encoded_forms(all, headers),
            distinctive: add_encoded_forms(distinctive, headers),
        }
    }

    pub(super) fn mask_all(&self, text: &str) -> String {
        mask_secrets(text, &self.all, false)
    }

    /// Masks text that a coincidental match must not alter, such as the reply.
    pub(super) fn mask_distinctive(&self, text: &str) -> String {
        mask_secrets(text, &self.distinctive, false)
    }

    /// Masks `body` and then truncates it. The opposite order could leave a prefix of a secret.
    pub(super) fn create_preview(&self, body: &str, is_truncated: bool) -> String {
        let prefix = truncate_bytes(body, MAX_SEARCH_BYTES);
        let masked = mask_secrets(prefix, &self.all, is_truncated || prefix.len() < body.len());
        truncate_bytes(&masked, PREVIEW_BYTES).to_owned()
    }
}

/// Whether `secret` is unlikely to occur in ordinary text, unlike `a1`, `password` or `20261031`.
fn is_distinctive(secret: &str) -> bool {
    let is_word = (secret.chars().skip(1)).all(|c| c.is_alphabetic() && !c.is_uppercase());
    let is_number = secret.chars().all(char::is_numeric);
    secret.chars().count() >= if is_word || is_number { 16 } else { 8 }
}

/// Returns `credential`, the token after its scheme, its Basic password and its parameters' values.
fn split_credential(credential: &str) -> Vec<String> {
    let (scheme, token) = credential.split_once(' ').unwrap_or_default();
    let mut parts = vec![credential.to_owned(), token.trim().to_owned()];
    if scheme.eq_ignore_ascii_case("basic") {
        parts.extend(decode_basic_password(token.trim()));
    }

    let (mut is_quoted, mut is_escaped) = (false, false);
    let parameters = credential.split(|character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        !is_quoted && matches!(character, ' ' | ',' | ';')
    });
    let values: Vec<_> = parameters
        .filter(|text| text.contains(['=', '"']))
        .filter(|text| !text.starts_with("realm=") && !text.starts_with("username="))
        .map(get_parameter_value)
        .map(|value| value.replace(r#"\""#, "\"").replace(r"\\", r"\"))
        .collect();
    let values = values.iter().map(|value| value.trim_matches(['"', '\'']));
    parts.extend(decode_longest_values(values, credential));
    parts
}

/// Returns the password in Basic credentials, or the user name if the password is empty.
fn decode_basic_password(token: &str) -> Option<String> {
    let decoded = String::from_utf8(STANDARD.decode(token).ok()?).ok()?;
    let (user, password) = decoded.split_once(':')?;
    Some(if password.is_empty() { user } else { password }.to_owned())
}

fn get_parameter_value(parameter: &str) -> &str {
    match parameter.split_once('=') {
        // A token may have no name, and then any `=` is its base64 padding.
        Some((_, value)) if !value.trim_matches(['=', '"']).is_empty() => value,
        _ => parameter,
    }
}

/// Percent-decodes `values`. If there are too many, uses the longest ones and their `source`.
fn decode_longest_values<'a>(
    values: impl Iterator<Item = &'a str>,
    source: &'a str,
) -> Vec<String> {
    let mut values: Vec<_> = values.collect();
    if values.len() > MAX_VALUE_COUNT {
        values.select_nth_unstable_by_key(MAX_VALUE_COUNT, |value| Reverse(value.len()));
        values.truncate(MAX_VALUE_COUNT);
        values.push(source);
    }
    // Servers differ on whether `+` is a space.
    let decode = |value: &str| [value, &value.replace('+', " ")].map(|v| Escapes::URL.decode(v));
    values.into_iter().flat_map(decode).collect()
}

/// Adds each secret as an HTML form encodes it, with `+` for a space, and as it decodes under the
/// response's charset. If that charset is wrong, the secret could be recovered from the result.
fn add_encoded_forms(secrets: Vec<String>, headers: &HeaderMap) -> Vec<String> {
    let mut forms: Vec<_> = (secrets.into_iter())
        .flat_map(|secret| [secret.replace(' ', "+"), secret])
        .flat_map(|form| [decode_text(headers, form.as_bytes()).into_owned(), form])
        .filter(|form| !form.is_empty())
        .collect();
    forms.sort_unstable();
    forms.dedup();
    forms
}

fn truncate_bytes(text: &str, count: usize) -> &str {
    let end = (0..=count.min(text.len())).rfind(|&offset| text.is_char_boundary(offset));
    &text[..end.unwrap_or(0)]
}
