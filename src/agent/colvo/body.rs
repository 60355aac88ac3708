//! Classifies a body as JSON, plain text or neither.

use http::header::CONTENT_TYPE;
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

use crate::agent::call_result::CallResult;
use crate::agent::text;

const HTML_PREFIXES: [&str; 3] = ["<!doctype", "<html", "<iframe"];

/// Parses the body as JSON. Plain text becomes a string, and a blank body becomes null. The error
/// describes any other kind of body.
pub(super) fn parse_body(result: &CallResult) -> Result<Value, String> {
    let body = &*result.decode_body();
    if result.has_decoding_errors(body) {
        return Err("the body is not valid in its declared charset (UTF-8 by default)".into());
    }
    if text::is_blank(body) {
        return Ok(Value::Null);
    }

    let media_type = get_media_type(result);
    let has_json_type = media_type == "application/json" || media_type.ends_with("+json");
    let error = match text::parse_json(body) {
        Ok(Value::Number(_) | Value::Bool(_)) if !has_json_type => return Ok(body.into()),
        Ok(json) => return Ok(json),
        Err(error) => error,
    };

    let start = body.trim_start();
    let has_prefix = |prefix: &str| {
        start
            .get(..prefix.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    let is_invalid_object = has_prefix("{") && !text::is_template(body);
    if body.contains('\0') {
        Err("the body is binary".into())
    } else if let Some(hint) = detect_stream(result, body) {
        Err(hint.into())
    } else if HTML_PREFIXES.into_iter().any(has_prefix) {
        Err("the body is an HTML page".into())
    } else if has_json_type || is_invalid_object || is_invalid_array(start, &error) {
        Err(text::describe_json_error(body, &error))
    } else {
        // Do not require `text/plain`, because n8n labels plain text as `text/html`.
        Ok(body.into())
    }
}

/// Returns a hint for the customer if `body` is a stream, or a prefix of one.
pub(super) fn detect_stream(result: &CallResult, body: &str) -> Option<&'static str> {
    let start = body.trim_start();
    let field = start.split_once(':').map_or("", |(field, _)| field);
    let has_events = (field.eq_ignore_ascii_case("data") || field.eq_ignore_ascii_case("event"))
        && (body.contains("\n\n") || body.contains("\r\n\r\n"));
    if has_events || get_media_type(result) == "text/event-stream" {
        return Some("the body is an event stream; turn streaming off");
    }

    // n8n streams one JSON object per line, and labels it `application/json`.
    let mut values = Deserializer::from_str(start).into_iter::<IgnoredAny>();
    let has_lines = start.starts_with('{')
        && matches!(values.next(), Some(Ok(_)))
        && start[values.byte_offset()..].trim_start().starts_with('{');
    has_lines.then_some("the body is a stream of JSON objects; turn streaming off")
}

/// Distinguishes invalid JSON, such as `[{"a": "b` or `[[[[…`, from text such as `[Support] Hi`.
fn is_invalid_array(start: &str, error: &serde_json::Error) -> bool {
    start.strip_prefix('[').is_some_and(|inside| {
        error.is_eof()
            || inside.trim_start().starts_with(['{', '"'])
            || text::is_nesting_error(error)
    })
}

fn get_media_type(result: &CallResult) -> String {
    let headers = result.headers();
    let value = headers.get(CONTENT_TYPE).and_then(|v| v.to_str().ok());
    let media_type = value.and_then(|value| value.split(';').next());
    media_type.unwrap_or("").trim().to_ascii_lowercase()
}
