use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use crate::agent::InvalidInput;

pub(super) const MAX_PATH_BYTES: usize = 1024;

/// Where the reply is in a JSON body, such as `choices[0].message.content` or `messages[-1].text`.
///
/// A number after a dot indexes an array or names an object's key, and one in brackets indexes
/// only an array. `-1` is the last element. A leading `$.` is ignored.
///
/// ```
/// use egress_guard::agent::colvo::ReplyPath;
///
/// let path: ReplyPath = "log[-1].say".parse()?;
/// let body = serde_json::json!({"log": [{"say": "one"}, {"say": "two"}]});
/// assert_eq!(path.find(&body).unwrap(), "two");
/// # Ok::<(), egress_guard::agent::InvalidInput>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplyPath(pub(super) Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Key(String),
    Index(i64),
}

impl ReplyPath {
    /// The value at this path, if there is one.
    pub fn find<'a>(&self, json: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(json, |value, step| {
            let index = match (step, value) {
                (Step::Key(key), Value::Object(fields)) => return fields.get(key),
                (Step::Key(key), _) => parse_index(key)?.ok()?,
                (Step::Index(index), _) => *index,
            };
            let items = value.as_array()?;
            let offset = usize::try_from(index.unsigned_abs()).ok()?;
            match index < 0 {
                true => items.get(items.len().checked_sub(offset)?),
                false => items.get(offset),
            }
        })
    }
}

impl FromStr for ReplyPath {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        if text.len() > MAX_PATH_BYTES {
            return Err(InvalidInput::new(
                "the reply path is longer than 1,024 bytes",
            ));
        }
        let text = text.trim();
        parse_steps(text).map(Self).map_err(|reason| {
            InvalidInput::new(format!("the reply path {text:?} is not valid: {reason}"))
        })
    }
}

impl fmt::Display for ReplyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, step) in self.0.iter().enumerate() {
            match (step, position) {
                // A key that is itself `$` needs an explicit root prefix.
                (Step::Key(key), 0) if key == "$" => write!(f, "$.$"),
                (Step::Key(key), 0) => write!(f, "{key}"),
                (Step::Key(key), _) => write!(f, ".{key}"),
                (Step::Index(index), _) => write!(f, "[{index}]"),
            }?;
        }
        Ok(())
    }
}

fn parse_steps(text: &str) -> Result<Vec<Step>, &'static str> {
    let mut steps = Vec::new();
    for (position, segment) in text.split('.').enumerate() {
        let (key, mut brackets) = segment.split_at(segment.find('[').unwrap_or(segment.len()));
        let is_root = position == 0 && (key == "$" || (key.is_empty() && !brackets.is_empty()));
        if !is_root {
            steps.push(Step::Key(validate_key(key.trim())?.to_owned()));
        }
        while !brackets.is_empty() {
            let inside = brackets.strip_prefix('[').ok_or("a dot must follow `]`")?;
            let (index, rest) = inside.split_once(']').ok_or("a `[` is not closed")?;
            let index =
                parse_index(index.trim()).ok_or("brackets must contain an integer, such as [0]")?;
            steps.push(Step::Index(index?));
            brackets = rest;
        }
    }
    match steps.is_empty() {
        true => Err("it has no key or index"),
        false => Ok(steps),
    }
}

/// Returns `key` if it can be written in a reply path.
pub(super) fn validate_key(key: &str) -> Result<&str, &'static str> {
    match key {
        "" => Err("a key is empty"),
        "*" => Err("wildcards are not supported"),
        _ if key.contains(['.', '[', ']']) => Err("a `]` has no `[`"),
        _ if key.trim() != key || key.contains(char::is_control) => Err("a key is not printable"),
        _ => parse_index(key).transpose().map(|_| key),
    }
}

/// Returns `None` if `text` is not an integer.
fn parse_index(text: &str) -> Option<Result<i64, &'static str>> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some(match text.parse() {
        Ok(0) if digits != text => Err("-0 is not an index; the last element is -1"),
        Ok(index) => Ok(index),
        Err(_) => Err("an index is too large"),
    })
}
