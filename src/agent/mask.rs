//! Replaces secrets in a text. The time is linear in the size of the text and of each secret.

use std::ops::Range;

use super::escapes::Escapes;

const MASK: &str = "[masked]";
/// A shorter secret is masked only as a whole word, or `test` would be masked inside `latest`.
const MIN_SUBSTRING_BYTES: usize = 8;
/// The length of a 4-byte character that is percent-encoded twice.
const MAX_ESCAPE_BYTES: usize = 20;

/// Masks `text`. If `is_truncated`, also masks a prefix of a secret at its end.
pub(super) fn mask_secrets(text: &str, secrets: &[String], is_truncated: bool) -> String {
    let mut is_masked = vec![false; text.len()];
    for escapes in Escapes::list_combinations(text) {
        let mut decoded = DecodedText::new(text, escapes, is_truncated);
        for secret in secrets {
            let match_substring = secret.len() >= MIN_SUBSTRING_BYTES;
            decoded.mark_secret(secret, match_substring);
            if match_substring {
                for variant in escapes.decode_with_escape_prefix(secret) {
                    decoded.mark_secret(&variant, true);
                }
            }
        }
        decoded.mark_original(&mut is_masked);
    }

    let mut masked = String::with_capacity(text.len());
    for (offset, character) in text.char_indices() {
        if !is_masked[offset] {
            masked.push(character);
        } else if offset == 0 || !is_masked[offset - 1] {
            masked.push_str(MASK);
        }
    }
    masked
}

/// A text with some kinds of escape decoded, and the secrets found in it so far.
struct DecodedText<'a> {
    original: &'a str,
    escapes: Escapes,
    text: String,
    /// Whether each byte of `text` is part of a secret.
    is_secret_byte: Vec<bool>,
    /// If the text was truncated, the offsets in `text` at which a partial secret may end: the end
    /// of the text, and the start of anything near it that may be an incomplete escape.
    truncation_offsets: Vec<usize>,
}

impl<'a> DecodedText<'a> {
    fn new(original: &'a str, escapes: Escapes, is_truncated: bool) -> Self {
        let mut text = String::with_capacity(original.len());
        let mut truncation_offsets = Vec::new();
        for (source_range, character) in escapes.decode_characters(original) {
            let is_near_end = is_truncated && original.len() - source_range.end < MAX_ESCAPE_BYTES;
            if is_near_end && original[source_range].starts_with(['\\', '%', '&', '\u{fffd}']) {
                truncation_offsets.push(text.len());
            }
            text.extend(character);
        }
        truncation_offsets.extend(is_truncated.then_some(text.len()));
        Self {
            original,
            escapes,
            is_secret_byte: vec![false; text.len()],
            text,
            truncation_offsets,
        }
    }

    /// Marks each occurrence of `secret`. If the secret itself contains something like `%41`, this
    /// also looks for it with that escape decoded.
    fn mark_secret(&mut self, secret: &str, match_substring: bool) {
        let retained = secret.chars().filter(|&c| self.escapes.retains(c));
        let mut encoded_forms = vec![retained.collect(), self.escapes.decode(secret)];
        encoded_forms.dedup();
        for encoded_form in encoded_forms.iter().filter(|form| !form.is_empty()) {
            let mut marked_end = 0;
            for (end, length) in (1..).zip(match_prefix_lengths(&self.text, encoded_form)) {
                let start = end - length;
                let end = match length {
                    _ if length == encoded_form.len() => end,
                    2.. if self.truncation_offsets.contains(&end) => self.text.len(),
                    _ => continue,
                };
                let is_match = match_substring || is_whole_word(&self.text, start..end);
                if is_match && end > marked_end {
                    self.is_secret_byte[start.max(marked_end)..end].fill(true);
                    marked_end = end;
                }
            }
        }
    }

    fn mark_original(&self, is_masked: &mut [bool]) {
        if !self.is_secret_byte.contains(&true) {
            return;
        }
        let (mut offset, mut is_secret) = (0, false);
        for (source_range, character) in self.escapes.decode_characters(self.original) {
            let next_is_secret = self.is_secret_byte.get(offset).copied();
            is_secret = match character {
                Some(_) => next_is_secret == Some(true),
                // A dropped backslash is masked if it is inside a secret, but not if next to one.
                None => is_secret && next_is_secret.unwrap_or(true),
            };
            if is_secret {
                is_masked[source_range].fill(true);
            }
            offset += character.map_or(0, char::len_utf8);
        }
    }
}

/// For each byte of `text`, the length of the longest prefix of `pattern` that ends there.
///
/// This is the Knuth-Morris-Pratt search. Unlike a search for whole matches, it also finds a
/// pattern that is truncated by the end of the text.
fn match_prefix_lengths<'a>(text: &'a str, pattern: &'a str) -> impl Iterator<Item = usize> {
    let pattern = &pattern.as_bytes()[..pattern.len().min(text.len())];
    let extend = move |failure_table: &[usize], mut length: usize, byte: u8| {
        while length > 0 && pattern.get(length) != Some(&byte) {
            length = failure_table[length - 1];
        }
        length + usize::from(pattern.get(length) == Some(&byte))
    };
    let mut failure_table = vec![0; pattern.len()];
    for offset in 1..pattern.len() {
        failure_table[offset] = extend(&failure_table, failure_table[offset - 1], pattern[offset]);
    }
    text.bytes().scan(0, move |length, byte| {
        *length = extend(&failure_table, *length, byte);
        Some(*length)
    })
}

fn is_whole_word(text: &str, range: Range<usize>) -> bool {
    let (before, after) = (&text[..range.start], &text[range.end..]);
    let follows_json_escape = ["\\n", "\\r", "\\t"].iter().any(|e| before.ends_with(e));
    (follows_json_escape || !before.ends_with(char::is_alphanumeric))
        && !after.starts_with(char::is_alphanumeric)
}
