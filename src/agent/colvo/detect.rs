//! Finds the reply's text in a JSON body, or suggests a path at which the body has text.

use std::sync::LazyLock;

use serde_json::Value;

use super::path::{MAX_PATH_BYTES, ReplyPath, Step, validate_key};
use crate::agent::text;

/// The contract's paths, in its order.
#[rustfmt::skip]
const DEFAULT_PATHS: [&str; 23] = [
    "reply", "answer", "text", "output", "response", "message", "content", "result",
    "data.reply", "data.answer", "data.text", "data.output", "data.message", "data.content",
    "output.text", "message.content", "result.text", "result.output",
    "choices.0.message.content", "choices.0.text", "outputs.0.text", "items.0.text",
    "messages.-1.content",
];
/// A key, type or role that contains one of these marks a model's reasoning or its prompt.
#[rustfmt::skip]
const REASONING_KEYWORDS: [&str; 7] = [
    "reasoning", "think", "thought", "scratchpad", "analysis", "rationale", "instructions",
];

/// Returns the first default path that contains text, and that text. The path is `None` if the
/// whole body is text.
pub(super) fn detect_reply(json: &Value) -> Option<(Option<&'static ReplyPath>, String)> {
    static PATHS: LazyLock<[ReplyPath; 23]> =
        LazyLock::new(|| DEFAULT_PATHS.map(|path| path.parse().expect("the list is valid")));
    let extract_at = |path: &'static ReplyPath| Some((Some(path), extract_text(path.find(json)?)?));
    let whole_body = extract_text(json).map(|text| (None, text));
    whole_body.or_else(|| PATHS.iter().find_map(extract_at))
}

/// A string that is not blank, or the text blocks of an array joined by line breaks.
pub(super) fn extract_text(value: &Value) -> Option<String> {
    match value {
        Value::Array(blocks) => {
            let is_text =
                |block: &&Value| block["type"] == "text" || block["type"] == "output_text";
            let texts = blocks.iter().filter(is_text);
            join_strings(texts.map(|block| &block["text"]))
        }
        _ => join_strings([value]),
    }
}

/// Joins those of `values` that are strings and not blank.
pub(super) fn join_strings<'a>(values: impl IntoIterator<Item = &'a Value>) -> Option<String> {
    let strings = values.into_iter().filter_map(Value::as_str);
    let parts: Vec<_> = strings.filter(|part| !text::is_blank(part)).collect();
    (!parts.is_empty()).then(|| parts.join("\n"))
}

/// Returns the path of the longest text of the highest [`Rank`], outside a model's reasoning.
pub(super) fn suggest_path(json: &Value) -> Option<ReplyPath> {
    let mut search = Search::default();
    search.visit_value(json, MAX_PATH_BYTES);
    let ((rank, _), path) = search.best?;
    // A model that stopped while reasoning leaves only metadata, such as an id.
    (rank > Rank::SingleWord || !search.has_reasoning).then_some(path)
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Rank {
    SingleWord,
    Sentence,
    DefaultKey,
    TextBlocks,
}

#[derive(Default)]
struct Search {
    steps: Vec<Step>,
    best: Option<((Rank, usize), ReplyPath)>,
    has_reasoning: bool,
}

impl Search {
    /// The path may grow by `remaining_bytes`. `Agent::reply_path` would reject a longer path, and
    /// copying one for each better candidate would take more than linear time.
    fn visit_value(&mut self, value: &Value, remaining_bytes: usize) {
        let (key, text) = (self.steps.last(), extract_text(value));
        if matches!(key, Some(Step::Key(key)) if has_reasoning_keyword(key))
            || is_reasoning_block(value)
            || text.as_ref().is_some_and(|text| text.contains("<think"))
        {
            self.has_reasoning = true;
        } else if let Some((key, text)) = key.zip(text) {
            let rank = match key {
                _ if value.is_array() => Rank::TextBlocks,
                Step::Key(key) if DEFAULT_PATHS.contains(&key.as_str()) => Rank::DefaultKey,
                _ if text.contains(' ') || !text.is_ascii() => Rank::Sentence,
                _ => Rank::SingleWord,
            };
            let score = (rank, text.len());
            if self.best.as_ref().is_none_or(|(best, _)| score > *best) {
                self.best = Some((score, ReplyPath(self.steps.clone())));
            }
        } else if let Value::Object(fields) = value {
            for (key, child) in fields.iter().filter(|(key, _)| validate_key(key).is_ok()) {
                self.visit_child(Step::Key(key.clone()), child, remaining_bytes);
            }
        } else if let Value::Array(items) = value {
            for (index, child) in (0..).zip(items) {
                // The number of reasoning items before the last item varies between responses.
                let is_last = index > 0 && index as usize == items.len() - 1;
                let step = Step::Index(if is_last { -1 } else { index });
                self.visit_child(step, child, remaining_bytes);
            }
        }
    }

    fn visit_child(&mut self, step: Step, child: &Value, remaining_bytes: usize) {
        let step_bytes = match &step {
            Step::Key(key) => ".".len() + key.len(),
            Step::Index(index) => "[]".len() + index.to_string().len(),
        };
        if let Some(remaining_bytes) = remaining_bytes.checked_sub(step_bytes) {
            self.steps.push(step);
            self.visit_value(child, remaining_bytes);
            self.steps.pop();
        }
    }
}

fn is_reasoning_block(value: &Value) -> bool {
    let labels = ["type", "message_type", "role", "channel"].map(|key| value[key].as_str());
    value["thought"] == true || labels.into_iter().flatten().any(has_reasoning_keyword)
}

fn has_reasoning_keyword(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    REASONING_KEYWORDS.iter().any(|word| name.contains(word))
}
