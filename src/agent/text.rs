//! Text and JSON parsing for both contracts. A character is a Unicode code point.

use serde_json::Value;

pub(super) const BOM: char = '\u{feff}';
/// Literals of Python and JavaScript that agents write into JSON.
const NON_JSON_LITERALS: [&str; 5] = ["NaN", "Infinity", "None", "True", "False"];

pub(super) fn is_blank(text: &str) -> bool {
    text.chars().all(|c| c.is_whitespace() || c == BOM)
}

/// Whether all of `text` is a `{{ }}` expression. n8n stores one with a leading `=`.
pub(super) fn is_template(text: &str) -> bool {
    let expression = text.trim().trim_start_matches('=');
    expression.starts_with("{{") && expression.ends_with("}}")
}

pub(super) fn truncate_characters(text: &str, count: usize) -> &str {
    text.char_indices()
        .nth(count)
        .map_or(text, |(end, _)| &text[..end])
}

/// Parses JSON, and reads an unpaired surrogate as U+FFFD. JavaScript produces one when it
/// truncates a string in the middle of an emoji.
pub(super) fn parse_json(text: &str) -> serde_json::Result<Value> {
    match serde_json::from_str(text) {
        Err(_) if text.contains("\\u") => serde_json::from_str(&replace_lone_surrogates(text)),
        parsed => parsed,
    }
}

/// Describes why `text` is not JSON, with the line and column. It quotes no text of the server's.
pub(super) fn describe_json_error(text: &str, error: &serde_json::Error) -> String {
    let (line, column) = (error.line(), error.column());
    let source_line = text.lines().nth(line.saturating_sub(1));
    let rest = source_line.and_then(|source| source.get(column.saturating_sub(1)..));
    let is_at_error = |literal: &&str| rest.is_some_and(|rest| rest.starts_with(literal));
    let position = format!("at line {line} column {column}");
    match NON_JSON_LITERALS.into_iter().find(is_at_error) {
        _ if is_nesting_error(error) => format!("the JSON is nested too deeply {position}"),
        Some(literal) => {
            format!("the body is not JSON: `{literal}` {position} is not a JSON value")
        }
        None => format!("the body is not JSON: {error}"),
    }
}

pub(super) fn is_nesting_error(error: &serde_json::Error) -> bool {
    error.to_string().starts_with("recursion limit")
}

fn replace_lone_surrogates(mut text: &str) -> String {
    let parse_code_unit =
        |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut output = String::with_capacity(text.len());
    while let Some(offset) = text.find('\\') {
        let (before, escape) = text.split_at(offset);
        let (replacement, length) = match (
            parse_code_unit(escape),
            escape.get(6..).and_then(parse_code_unit),
        ) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => (&escape[..12], 12),
            (Some(0xd800..=0xdfff), _) => ("\\ufffd", 6),
            _ if escape.starts_with("\\\\") => ("\\\\", 2),
            _ => ("\\", 1),
        };
        output.extend([before, replacement]);
        text = &escape[length..];
    }
    output + text
}
