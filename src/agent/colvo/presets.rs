//! The URLs, variables and account facts that the Flowise and Voiceflow presets send.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::turn::Turn;
use crate::Target;
use crate::agent::InvalidInput;

const MAX_VOICEFLOW_ID_CHARACTERS: usize = 128;
const SEGMENT_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
/// The fields of `context` that count as account facts, beside ids and amounts.
const ACCOUNT_FACT_FIELDS: [&str; 6] = [
    "id",
    "plan",
    "status",
    "currency",
    "current_period_end",
    "cancel_at_period_end",
];

/// The customer's id, then a line of ids, amounts and states for each record in `context`.
pub(super) fn format_account_facts(turn: &Turn) -> String {
    let mut lines = vec![
        "Account facts:".to_owned(),
        format!("- customer: id={}", turn.customer.id),
    ];
    for (list_name, records) in turn.context.as_object().into_iter().flatten() {
        for record in records.as_array().into_iter().flatten() {
            let mut fields: Vec<_> = record.as_object().into_iter().flatten().collect();
            fields.sort_by_key(|(name, _)| (*name != "id", *name));
            let facts: Vec<_> = fields.into_iter().filter_map(format_fact).collect();
            if !facts.is_empty() {
                lines.push(format!("- {list_name}: {}", facts.join(", ")));
            }
        }
    }
    lines.join("\n")
}

fn format_fact((name, value): (&String, &Value)) -> Option<String> {
    let is_fact = ACCOUNT_FACT_FIELDS.contains(&name.as_str())
        || name.ends_with("_id")
        || name.ends_with("_minor");
    match value {
        Value::String(text) if is_fact => Some(format!("{name}={}", text.escape_debug())),
        Value::Number(_) | Value::Bool(_) if is_fact => Some(format!("{name}={value}")),
        _ => None,
    }
}

pub(super) fn build_variables(turn: &Turn) -> Value {
    json!({
        "colvo_operations_url": turn.colvo.operations_url,
        "colvo_agent_key": turn.colvo.agent_key,
        "colvo_mandate_id": turn.colvo.mandate_id,
        "colvo_source_request_id": turn.colvo.source_request_id,
    })
}

/// Returns Voiceflow's `variables` and `interact` endpoints for the turn's attempt.
pub(super) fn build_voiceflow_urls(
    base: &Target,
    turn: &Turn,
) -> Result<[Target; 2], InvalidInput> {
    if turn.attempt_id.chars().count() > MAX_VOICEFLOW_ID_CHARACTERS {
        return Err(InvalidInput::new(
            "the turn's `attempt_id` is longer than the 128 characters that Voiceflow accepts",
        ));
    }
    let id = encode_segment("the turn's `attempt_id`", &turn.attempt_id)?;
    let build_url = |endpoint| append_path(base, &format!("state/user/{id}/{endpoint}"));
    Ok([build_url("variables")?, build_url("interact")?])
}

pub(super) fn encode_segment(description: &str, text: &str) -> Result<String, InvalidInput> {
    match text {
        "" | "." | ".." => Err(InvalidInput::new(format!(
            "{description} cannot be {text:?}"
        ))),
        _ => Ok(utf8_percent_encode(text, SEGMENT_ENCODE_SET).to_string()),
    }
}

/// Appends `path` to the base URL's path, and keeps the base URL's query.
pub(super) fn append_path(base: &Target, path: &str) -> Result<Target, InvalidInput> {
    let path_and_query = base.path_and_query();
    let path_length = path_and_query.find('?').unwrap_or(path_and_query.len());
    let (prefix, query) = path_and_query.split_at(path_length);
    let joined = format!("{}/{path}{query}", prefix.trim_end_matches('/'));
    base.with_path_and_query(&joined).map_err(InvalidInput::new)
}
