use serde_json::Value;

use crate::Receipt;
use crate::agent::{impl_redacted_debug, text};

const MAX_REPLY_CHARACTERS: usize = 32_000;
const MAX_ID_CHARACTERS: usize = 200;

/// The agent's reply.
#[derive(Clone)]
#[non_exhaustive]
pub struct Reply {
    /// The first 32,000 characters of `reply`, untrimmed and never blank.
    pub text: String,
    /// Whether `reply` was longer than that.
    pub truncated: bool,
    /// The first 200 characters of `messageId`.
    pub message_id: Option<String>,
    /// What happened on each try.
    pub receipt: Receipt,
}

impl Reply {
    /// Parses the body as JSON, whatever its content type. The error names the violated rule.
    pub(super) fn parse(body: &[u8], receipt: &Receipt) -> Result<Self, String> {
        let body = str::from_utf8(body).map_err(|_| "the body is not UTF-8")?;
        let body = body.strip_prefix(text::BOM).unwrap_or(body);
        if text::is_blank(body) {
            return Err("the body is empty".into());
        }
        let json =
            text::parse_json(body).map_err(|error| text::describe_json_error(body, &error))?;
        let fields = json.as_object().ok_or("the body is not a JSON object")?;

        let full_text = fields.get("reply").ok_or("`reply` is missing")?;
        let full_text = full_text.as_str().ok_or("`reply` is not a string")?;
        let reply_text = text::truncate_characters(full_text, MAX_REPLY_CHARACTERS);
        if text::is_blank(reply_text) {
            return Err("`reply` is blank".into());
        }
        let message_id = match fields.get("messageId") {
            None | Some(Value::Null) => None,
            Some(Value::String(id)) => Some(text::truncate_characters(id, MAX_ID_CHARACTERS)),
            Some(_) => return Err("`messageId` is neither a string nor null".into()),
        };
        Ok(Self {
            text: reply_text.to_owned(),
            truncated: reply_text.len() < full_text.len(),
            message_id: message_id.map(str::to_owned),
            receipt: receipt.clone(),
        })
    }
}

impl_redacted_debug!(Reply { truncated });
