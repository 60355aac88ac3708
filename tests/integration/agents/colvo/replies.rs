//! Reply extraction from a response body.

use egress_guard::agent::colvo::{Outcome, ReplyPath, Report, Warning};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{create_agent, create_turn};
use crate::support::*;

const JSON: &str = "application/json; charset=utf-8";

async fn receive_body(content_type: &str, body: impl AsRef<[u8]>, path: &str) -> Report {
    let network = create_fixed_response_network(encode_response(
        &[&format!("content-type: {content_type}")],
        body.as_ref(),
    ));
    create_agent(&network)
        .reply_path(path)
        .unwrap()
        .send(&create_turn())
        .await
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn default_paths_are_searched_in_order() {
    let paths: Vec<_> = "reply answer text output response message content result \
        data.reply data.answer data.text data.output data.message data.content \
        output.text message.content result.text result.output choices.0.message.content \
        choices.0.text outputs.0.text items.0.text messages.-1.content"
        .split(' ')
        .collect();
    assert_eq!(paths.len(), 23);

    // Each path is added to a body that contains all the later ones, and must take precedence.
    let mut body = json!({"choices": [{}], "outputs": [{}], "items": [{}], "messages": [0, {}]});
    for path in paths.into_iter().rev() {
        let leaf = path.split('.').fold(&mut body, |value, step| match step {
            "0" => &mut value[0],
            "-1" => &mut value[1],
            key => &mut value[key],
        });
        *leaf = path.into();
        let report = receive_body(JSON, body.to_string(), "").await;
        assert_eq!(
            (report.reply.as_deref(), report.path.as_deref()),
            (Some(path), Some(path))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn reply_is_extracted_from_json_blocks_and_plain_text() {
    let blocks = r#"[{"type":"text","text":"a"},{"type":"tool"},"x",{"type":"text","text":" "},{"type":"text","text":"b"}]"#;
    let max_length_reply = "é".repeat(4000);
    for (content_type, body, reply) in [
        (
            JSON,
            r#"{"reply":" ","answer":4,"text":null,"output":{},"result":"r"}"#,
            "r",
        ),
        (JSON, blocks, "a\nb"),
        (JSON, &format!(r#"{{"content":{blocks}}}"#), "a\nb"),
        (JSON, r#""{\"reply\":\"x\"}""#, r#"{"reply":"x"}"#),
        (JSON, "\u{feff}{\"reply\":\"cut \\ud83d\"}", "cut \u{fffd}"),
        ("text/html", "plain words", "plain words"),
        ("text/plain", "42", "42"),
        ("text/plain", "[Support] Hello", "[Support] Hello"),
        ("text/plain", "data: none found", "data: none found"),
        ("text/plain", &max_length_reply, &max_length_reply),
    ] {
        assert_eq!(
            receive_body(content_type, body, "").await.reply.as_deref(),
            Some(reply)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn body_without_reply_fails_with_specific_outcome() {
    let deeply_nested = "[".repeat(200) + &"]".repeat(200);
    let too_long = json!({"reply": "é".repeat(4001), "answer": "short"}).to_string();
    for (content_type, body, outcome) in [
        ("text/plain", &b" \n"[..], Outcome::NoReplyText),
        ("text/plain", b"null", Outcome::NoReplyText),
        (JSON, b"42", Outcome::NoReplyText),
        (
            JSON,
            br#"{"Reply":"x","content":["x"]}"#,
            Outcome::NoReplyText,
        ),
        (
            JSON,
            br#"{"choices":[{"message":{"content":null}}]}"#,
            Outcome::NoReplyText,
        ),
        (JSON, too_long.as_bytes(), Outcome::ReplyTooLong),
        ("application/problem+json", b"words", Outcome::NotJsonOrText),
        ("text/plain", b" {\"reply\":", Outcome::NotJsonOrText),
        (
            "text/plain",
            br#"[{"output":"x"},]"#,
            Outcome::NotJsonOrText,
        ),
        ("text/plain", b"[1, 2", Outcome::NotJsonOrText),
        (
            "text/plain",
            deeply_nested.as_bytes(),
            Outcome::NotJsonOrText,
        ),
        ("text/plain", b"caf\xe9", Outcome::NotJsonOrText),
        ("text/plain", b"a\0b", Outcome::NotJsonOrText),
        ("text/plain", b"data: {}\n\n", Outcome::NotJsonOrText),
        ("text/event-stream", b": ping", Outcome::NotJsonOrText),
        ("text/html", b"\n<!DOCTYPE html>", Outcome::NotJsonOrText),
        (
            "text/html",
            b"<iframe srcdoc=\"x\">",
            Outcome::NotJsonOrText,
        ),
    ] {
        let report = receive_body(content_type, body, "").await;
        assert_eq!(
            (report.outcome, report.reply),
            (outcome, None),
            "{}",
            body.escape_ascii()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn explicit_path_has_no_fallback_and_miss_suggests_path() {
    let body = r#"{"reply":"decoy","log":[{"say":"one"},{"say":"two"}],"0":{"-1":"keyed"}}"#;
    for (path, reply) in [
        ("log[-1].say", Some("two")),
        (" $.log.-2.say ", Some("one")),
        ("0.-1", Some("keyed")),
        ("[0]", None),
        ("log[2].say", None),
        ("log[-3].say", None),
        ("log[-9223372036854775808]", None),
        ("log", None),
    ] {
        assert_eq!(
            receive_body(JSON, body, path).await.reply.as_deref(),
            reply,
            "{path}"
        );
    }
    assert_eq!(
        receive_body("text/plain", "words", "reply").await.outcome,
        Outcome::NoReplyText
    );

    for (body, suggested) in [
        (
            r#"[{"id":"a long identifier","output":"Hi"}]"#,
            Some("[0].output"),
        ),
        (
            r#"{"data":[{"id":"1","said":"Hello"}],"a.b":"not addressable"}"#,
            Some("data[0].said"),
        ),
        (r#"{"n":1}"#, None),
    ] {
        let report = receive_body(JSON, body, "").await;
        assert_eq!(report.suggested_path.as_deref(), suggested);
        if let Some(path) = suggested {
            assert_eq!(receive_body(JSON, body, path).await.outcome, Outcome::Ok);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn text_uses_declared_charset_and_json_prefers_utf8() {
    let json = r#"{"reply":"Grüße"}"#.as_bytes();
    for (charset, body, reply) in [
        ("ISO-8859-1", &b"Gr\xfc\xdfe"[..], Some("Grüße")),
        ("ISO-8859-1", b"{\"reply\":\"Gr\xfc\xdfe\"}", Some("Grüße")),
        ("Shift_JIS", b"\x93\xfa\x96\x7b", Some("日本")),
        ("ISO-2022-JP", b"\"\x1b$BF|K\\\x1b(B\"", Some("日本")),
        ("ISO-8859-1", json, Some("Grüße")),
        ("Shift_JIS", json, Some("Grüße")),
        ("UTF-16", json, Some("Grüße")),
        ("UTF-8", "a \u{fffd}".as_bytes(), Some("a \u{fffd}")),
        ("UTF-8", b"Gr\xfc\xdfe", None),
        ("UTF-8", b"{\"reply\":\"Gr\xfc\"}", None),
        ("Shift_JIS", b"\x93\xfa\x96", None),
    ] {
        let report = receive_body(&format!("text/plain; charset={charset}"), body, "").await;
        assert_eq!(report.reply.as_deref(), reply, "{charset}");
        match reply {
            Some(reply) => assert!(report.preview.contains(reply)),
            None => assert_eq!(report.outcome, Outcome::NotJsonOrText),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn stream_is_detected_even_over_size_limit() {
    let line = "{\"type\":\"item\",\"content\":\"Hi\"}\n";
    for (body, outcome, is_stream) in [
        (line.repeat(3), Outcome::NotJsonOrText, true),
        (
            line.replace('\n', "\r\n").repeat(2),
            Outcome::NotJsonOrText,
            true,
        ),
        (line.repeat(3000), Outcome::ReplyTooLong, true),
        ("data: {}\n\n".repeat(7000), Outcome::ReplyTooLong, true),
        (format!("{line}oops"), Outcome::NotJsonOrText, false),
    ] {
        let report = receive_body(JSON, body, "").await;
        let has_stream_hint = report.message.unwrap().ends_with("turn streaming off");
        assert_eq!((report.outcome, has_stream_hint), (outcome, is_stream));
    }
}

#[tokio::test(start_paused = true)]
async fn suggested_path_skips_reasoning() {
    let reasoning = "The customer wants a refund, so the order must be checked first.";
    let chat = |content: Value| {
        let message =
            json!({"role": "assistant", "content": content, "reasoning_content": reasoning});
        json!({"id": "chatcmpl-1", "choices": [{"message": message, "finish_reason": "length"}]})
    };
    let parts = json!([{"text": reasoning, "thought": true}, {"text": "Done"}]);
    let summary = json!([{"type": "summary_text", "text": reasoning}]);
    for (body, expected) in [
        (chat(Value::Null), None),
        (
            json!({"data": chat("Done".into())}),
            Some("data.choices[0].message.content"),
        ),
        (
            json!({"id": "msg_1", "content": [{"type": "thinking", "thinking": reasoning}]}),
            None,
        ),
        (
            json!({"output": [{"type": "reasoning", "summary": summary}], "status": "incomplete"}),
            None,
        ),
        (
            json!({"content": {"parts": parts}}),
            Some("content.parts[-1].text"),
        ),
        (json!([{"reasoningContent": {"text": reasoning}}]), None),
        (json!([{"channel": "analysis", "content": reasoning}]), None),
        (
            json!([{"output": format!("<think>{reasoning}</think>")}]),
            None,
        ),
        (
            json!({"chain_of_thought": reasoning, "final": "It is done"}),
            Some("final"),
        ),
    ] {
        let report = receive_body(JSON, body.to_string(), "").await;
        assert_eq!(report.outcome, Outcome::NoReplyText);
        assert_eq!(report.suggested_path.as_deref(), expected, "{body}");
    }
}

#[tokio::test(start_paused = true)]
async fn suggested_path_finds_output_text_blocks() {
    let long_text = "A text that is much longer than the reply.";
    let reasoning =
        json!({"type": "reasoning", "content": [{"type": "reasoning_text", "text": long_text}]});
    let search = json!({"type": "file_search_call", "results": [{"text": long_text}]});
    let blocks = ["One", "Two"].map(|text| json!({"type": "output_text", "text": text}));
    let message = json!({"type": "message", "content": blocks});

    let body = json!({"output": [reasoning, search, message]}).to_string();
    let path = receive_body(JSON, &body, "").await.suggested_path.unwrap();
    assert_eq!(path, "output[-1].content");
    for body in [body, json!({"output": [message]}).to_string()] {
        assert_eq!(
            receive_body(JSON, body, &path).await.reply.unwrap(),
            "One\nTwo"
        );
    }
    let unfinished = json!({"output": [reasoning]}).to_string();
    assert_eq!(receive_body(JSON, unfinished, &path).await.reply, None);
}

#[tokio::test(start_paused = true)]
async fn unevaluated_template_has_warning() {
    for (reply, expected) in [
        ("{{ $json.output }}", json!(["unevaluated_template"])),
        (" ={{$json.output}}\n", json!(["unevaluated_template"])),
        ("Write {{ name }} in the template.", json!([])),
    ] {
        let report = receive_body(JSON, json!({"output": reply}).to_string(), "").await;
        assert_eq!(report.reply.unwrap(), reply);
        assert_eq!(json!(report.warnings), expected);
    }
    for content_type in ["text/plain", "text/html"] {
        let report = receive_body(content_type, "{{ $json.output }}", "").await;
        assert_eq!(json!(report.warnings), json!(["unevaluated_template"]));
    }
}

#[tokio::test(start_paused = true)]
async fn json_error_states_cause_and_position() {
    for (body, expected_message) in [
        (
            "{\"reply\":\"é\",\r\n \"score\": NaN}",
            "`NaN` at line 2 column 11",
        ),
        (r#"{"é":-Infinity}"#, "`Infinity` at line 1 column 8"),
        (r#"{"reply":"NaN",}"#, "trailing comma at line 1 column 16"),
        (
            r#"{"reply":"Hi"#,
            "EOF while parsing a string at line 1 column 12",
        ),
        (&"[".repeat(200), "nested too deeply at line 1 column 128"),
    ] {
        let message = receive_body(JSON, body, "").await.message.unwrap();
        assert!(message.contains(expected_message), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn oversized_path_is_not_suggested() {
    let body = json!({"k".repeat(1025): "the longest text", "said": "Hi"});
    let report = receive_body(JSON, body.to_string(), "").await;
    assert_eq!(report.suggested_path.unwrap(), "said");
}

#[test]
fn invalid_path_is_quoted_in_error() {
    for path in [
        "a..b",
        ".a",
        "a.",
        "a[",
        "a]",
        "a[x]",
        "a[]",
        "a[0]b",
        "a.[0]",
        "a[-0]",
        "a.-0",
        "a.*",
        "$",
        "a[99999999999999999999]",
    ] {
        let error = path.parse::<ReplyPath>().unwrap_err().to_string();
        assert!(error.contains(&format!("{path:?} is not valid")), "{error}");
    }
    assert!("a".repeat(1025).parse::<ReplyPath>().is_err());
}

#[tokio::test(start_paused = true)]
async fn suspicious_reply_has_warning() {
    for (body, warnings, done) in [
        (
            r#"{"message":"Workflow was started"}"#,
            vec![Warning::StockAnswer],
            true,
        ),
        (
            r#"{"messages":[{"role":"customer","content":"Hi"}]}"#,
            vec![Warning::Echo],
            true,
        ),
        (
            r#"{"reply":"Hi","done":"false"}"#,
            vec![Warning::DoneNotBoolean],
            true,
        ),
        (
            r#"{"data":{"reply":"Hi","done":false},"done":null}"#,
            vec![],
            true,
        ),
        (
            r#"{"messages":[{"role":"agent","content":"Hi"}],"done":false}"#,
            vec![],
            false,
        ),
    ] {
        let report = receive_body(JSON, body, "").await;
        assert_eq!(
            (report.outcome, report.warnings, report.done),
            (Outcome::Ok, warnings, done)
        );
    }
}

proptest! {
    #![proptest_config(create_proptest_config(500, "proptest-regressions/colvo.txt"))]

    #[test]
    fn path_finds_generated_value(
        steps in vec(("[a-zü_]{1,4}", proptest::option::of((0..3_usize, 0..3_usize)), any::<bool>(), any::<bool>()), 1..5),
    ) {
        let (mut body, mut text) = (json!("expected"), String::new());
        for (key, padding, from_end, dotted) in steps {
            if let Some((before, after)) = padding {
                let index = if from_end { format!("-{}", after + 1) } else { before.to_string() };
                text.insert_str(0, &if dotted { format!(".{index}") } else { format!("[{index}]") });
                body = [vec![Value::Null; before], vec![body], vec![Value::Null; after]].concat().into();
            }
            text.insert_str(0, &format!(".{key}"));
            body = json!({key: body});
        }
        let path: ReplyPath = text[1..].parse().unwrap();
        prop_assert_eq!(path.find(&body), Some(&json!("expected")));
    }

    #[test]
    fn path_round_trips_through_display(text in r"[a$0-1. \[\]*-]{0,9}") {
        if let Ok(path) = text.parse::<ReplyPath>() {
            prop_assert_eq!(path.to_string().parse(), Ok(path));
        }
    }
}
