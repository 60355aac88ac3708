//! Secrets that the endpoint echoes.

use std::sync::mpsc;

use egress_guard::agent::colvo::{Agent, Outcome, Report, Warning};
use egress_guard::testing::Network;
use proptest::prelude::*;
use serde_json::json;

use super::{create_agent, create_turn, send_turn};
use crate::support::*;

async fn send_with_agent_key(key: &str, response: Vec<u8>) -> Report {
    let mut turn = create_turn();
    turn.colvo.agent_key = key.into();
    let agent = create_agent(&create_single_response_network(response)).max_response_bytes(8 << 20);
    agent.send(&turn).await.unwrap()
}

/// Encodes `character` in the escape format numbered `encoding`.
fn encode_character(character: char, encoding: usize) -> String {
    let (text, code) = (character.to_string(), u32::from(character));
    let escape_json = |text: &str| {
        let quoted = json!(text).to_string();
        quoted[1..quoted.len() - 1].replace('/', "\\/")
    };
    match encoding {
        0 => text,
        1 => escape_json(&text),
        2 => escape_json(&escape_json(&escape_json(&text))),
        3 => text.encode_utf16().map(|u| format!("\\u{u:04x}")).collect(),
        4 => text.bytes().map(|byte| format!("%{byte:02X}")).collect(),
        5 => format!("&#{code};"),
        _ => format!("&#x{code:x};"),
    }
}

#[tokio::test(start_paused = true)]
async fn escaped_and_truncated_secrets_are_masked() {
    for echo in [
        "Bearer tok/s3cret+=",
        "tok/s3cret+=",
        r"tok\/s3cret\u002B\u003d",
        r"tok\\\/s3cret+=",
        "tok%2Fs3cret%2b%3D",
        "tok&#x2F;s3cret&#43;=",
        "cak_s3cret",
    ] {
        let body = format!(r#"{{"reply":"a {echo} b","notes":"{echo}"}}"#);
        let report = send_turn(&create_fixed_response_network(encode_response(
            &[],
            body.as_bytes(),
        )))
        .await;
        assert_eq!(
            report.preview,
            r#"{"reply":"a [masked] b","notes":"[masked]"}"#
        );
        assert_eq!(report.reply.unwrap(), "a [masked] b");
        assert_eq!(report.notes.unwrap(), "[masked]");
    }

    let boundary_body = format!("{}cak_s3cret", "x".repeat(4088));
    let truncated_response = [CHUNKED_HEAD, &encode_chunk(b"key: cak_s3cr")].concat();
    for network in [
        create_fixed_response_network(encode_response(&[], boundary_body.as_bytes())),
        create_single_response_network(truncated_response),
    ] {
        assert!(send_turn(&network).await.preview.ends_with("[masked]"));
    }

    let network = create_fixed_response_network(encode_response(
        &[],
        b"dTpwYXNzd29yZA== (password) is a fine key, keyed in",
    ));
    let agent = Agent::new(
        &network.client().build().unwrap(),
        "https://u:password@a.example",
    );
    let report = agent.unwrap().auth("key").unwrap().probe().await;
    assert_eq!(
        report.preview,
        "[masked] ([masked]) is a fine [masked], keyed in"
    );
    assert_eq!(
        report.reply.unwrap(),
        "[masked] (password) is a fine key, keyed in"
    );
}

/// Asserts the preview of each `(key, body, expected)`, and reports all mismatches.
async fn assert_previews(cases: &[(&str, &str, &str)]) {
    let mut mismatches = Vec::new();
    for &(key, body, expected) in cases {
        let preview = send_with_agent_key(key, encode_response(&[], body.as_bytes()))
            .await
            .preview;
        mismatches.extend((preview != expected).then_some(preview));
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[tokio::test(start_paused = true)]
async fn secret_after_escape_prefix_is_masked() {
    assert_previews(&[
        ("cak_s3/ret", "100%cak_s3%2Fret end", "100[masked] end"),
        ("cak_%41/ret", "100%cak_%2541%2Fret", "100[masked]"),
        ("lt;s3/ret", "a&lt;s3&#47;ret end", "a[masked] end"),
        ("u0041s3/ret", r"C:\u0041s3\/ret end", "C:[masked] end"),
        ("20", "a %41 - b", "a %41 - b"),
    ])
    .await;
}

#[tokio::test(start_paused = true)]
async fn form_encoding_double_encoding_and_named_entities_are_masked() {
    assert_previews(&[
        ("cak_s3/ret", "(cak_s3%252Fret)", "([masked])"),
        ("cak_s3/rét", "(cak_s3%25252Fr%25C3%25A9t)", "([masked])"),
        ("cak_s3/ret%", "(cak_s3%2Fret%25ab)", "([masked]ab)"),
        ("open se+same", "(open+se%2Bsame)", "([masked])"),
        (
            "cak_s3/ret=",
            "(cak&lowbar;s3&sol;ret&equals;)",
            "([masked])",
        ),
        ("cak_s3+ret", "(cak_s3&#X2B;ret)", "([masked])"),
    ])
    .await;

    let truncated_response = [
        CHUNKED_HEAD,
        &encode_chunk(b"key: cak_s3%25F0%259F%2598%258"),
    ]
    .concat();
    let report = send_with_agent_key("cak_s3😀ret", truncated_response).await;
    assert_eq!(report.preview, "key: [masked]");
}

#[tokio::test(start_paused = true)]
async fn query_values_are_masked_in_preview_but_not_reply() {
    let run_probe = async |status, query: &str, body: &str| {
        let (network, body) = (Network::new(), body.to_owned());
        start_mock_server(&network, "a.example", move |_| {
            build_response(status, body.clone())
        });
        let client = network.client().build().unwrap();
        let agent = Agent::new(&client, format!("{URL}?{query}"));
        agent.unwrap().probe().await
    };
    for (query, body, preview) in [
        ("v=2&t=s3%2Fcret==", "?v=2&t=s3%2Fcret==", "?v=2&t=[masked]"),
        ("t=s3%2Fcret+1", "bad: s3/cret 1", "bad: [masked]"),
        ("t=s3%2Fcret+1", "/in?t=s3%252Fcret%2B1", "/in?t=[masked]"),
        ("czNjcmV0IQ==", "/in?czNjcmV0IQ==", "/in?[masked]"),
        ("s3cret-token", "/in?s3cret-token", "/in?[masked]"),
    ] {
        assert_eq!(run_probe(404, query, body).await.preview, preview);
    }

    let long_query: String = (0..99).map(|n| format!("a={n:020}&")).collect();
    let long_query = long_query + "t=s3cret-token";
    assert_eq!(
        run_probe(404, &long_query, &long_query).await.preview,
        "[masked]"
    );

    let report = run_probe(200, "lang=english-us", "I speak english-us").await;
    assert_eq!(report.reply.unwrap(), "I speak english-us");
    assert_eq!(report.preview, "I speak [masked]");
    assert_eq!(report.warnings, []);
}

/// Probes `url` with the header `auth`, against a server that responds with `status` and `body`.
async fn probe_with_auth(url: &str, auth: &str, status: u16, body: &str) -> Report {
    let (network, body) = (Network::new(), body.to_owned());
    start_mock_server(&network, "a.example", move |_| {
        build_response(status, body.clone())
    });
    let agent = Agent::new(&network.client().build().unwrap(), url).unwrap();
    agent.auth(auth).unwrap().probe().await
}

#[tokio::test(start_paused = true)]
async fn only_distinctive_secrets_alter_reply() {
    for (token, is_masked) in [
        ("1234", false),
        ("a1-b2_c", false),
        ("Password", false),
        ("123456789012345", false),
        ("a1-b2_c3", true),
        ("xKpqZrtw", true),
        ("1234567890123456", true),
        ("abcdefghijklmnop", true),
    ] {
        let text = format!("Order {token} was refunded.\n{token}");
        let masked_text = text.replace(token, "[masked]");
        let body = json!({"notes": text, "reply": text}).to_string();
        let report = probe_with_auth(URL, &format!("Bearer {token}"), 200, &body).await;
        assert_eq!(report.preview, body.replace(token, "[masked]"));
        assert_eq!(report.notes.unwrap(), masked_text);
        let expected = match is_masked {
            true => (masked_text, vec![Warning::SecretMasked]),
            false => (text, vec![]),
        };
        assert_eq!((report.reply.unwrap(), report.warnings), expected);
    }

    // The length is counted in characters. This key has 18 bytes.
    let key = "返金しました";
    let report = send_with_agent_key(key, encode_response(&[], key.as_bytes())).await;
    assert_eq!(report.reply.unwrap(), key);
}

#[tokio::test(start_paused = true)]
async fn short_secret_does_not_alter_greeting_message_or_suggested_path() {
    let report = probe_with_auth(URL, "Bearer 404", 404, "").await;
    assert!(report.message.unwrap().ends_with("404"));
    let report = probe_with_auth(URL, "Bearer 0", 200, r#"[{"output":"Hi"}]"#).await;
    assert_eq!(report.suggested_path.unwrap(), "[0].output");

    let traces = br#"[{"type":"text","payload":{"message":"Order 1234"}}]"#;
    let network = create_fixed_response_network(encode_response(&[], traces));
    let agent = Agent::voiceflow(&network.client().build().unwrap(), URL).unwrap();
    let report = agent.auth("1234").unwrap().probe().await;
    assert_eq!(report.greeting.unwrap(), "Order 1234");
}

#[tokio::test(start_paused = true)]
async fn path_tokens_are_masked_in_preview_and_location() {
    for (path, body, preview) in [
        (
            "webhook/7c9e-41d0",
            "POST 7c9e-41d0 is unknown",
            "POST [masked] is unknown",
        ),
        (
            "s3%2Fcret-1/messages?v=2",
            "s3/cret-1: no messages",
            "[masked]: no messages",
        ),
        (
            "v1/completions;key=s3cret-1",
            "v1/completions s3cret-1",
            "v1/completions [masked]",
        ),
    ] {
        let report = probe_with_auth(&format!("{URL}{path}"), "", 404, body).await;
        assert_eq!(report.preview, preview);
    }

    let url = format!("{URL}models/model-4.1");
    let report = probe_with_auth(&url, "", 200, "I am model-4.1").await;
    assert_eq!(report.reply.unwrap(), "I am model-4.1");

    let network = Network::new();
    start_mock_server(&network, "a.example", |_| {
        build_redirect(301, "/7c9e-41d0/")
    });
    let agent = Agent::new(
        &network.client().build().unwrap(),
        format!("{URL}7c9e-41d0"),
    );
    let report = agent.unwrap().probe().await;
    assert_eq!(report.location.unwrap(), "https://a.example/[masked]/");
}

#[tokio::test(start_paused = true)]
async fn auth_parameter_values_are_masked() {
    for (auth, value) in [
        (r#"Token token="s3cret-1""#, "s3cret-1"),
        ("Token id=7, token=s3cret-1", "s3cret-1"),
        ("Token token='s3cret-1'", "s3cret-1"),
        (r#"Bearer "s3cret-1""#, "s3cret-1"),
        (r#"key="s3, cret=1""#, "s3, cret=1"),
        (r#"Token a="\\",b="s3\", c\\ret""#, r#"s3", c\ret"#),
        (
            r#"OAuth realm="Example Shop", oauth_token="s3%2Fcret-1""#,
            "s3/cret-1",
        ),
    ] {
        let report = probe_with_auth(URL, auth, 200, &format!("Example Shop: {value}.")).await;
        assert_eq!(report.preview, "Example Shop: [masked].", "{auth}");
        assert_eq!(report.reply.unwrap(), "Example Shop: [masked].", "{auth}");
    }
    let report = probe_with_auth(URL, r#"Token token="1234""#, 401, "1234 expired").await;
    assert_eq!(report.preview, "[masked] expired");
}

#[tokio::test(start_paused = true)]
async fn masked_reply_has_warning() {
    let masked = &[Warning::SecretMasked][..];
    for (reply_text, reply, warnings) in [
        ("A test-123 refund", "A [masked] refund", masked),
        ("Token:\ntest-123", "Token:\n[masked]", masked),
        ("The latest tests", "The latest tests", &[]),
    ] {
        let traces = json!([{"type": "text", "payload": {"message": reply_text}}]);
        let network =
            create_fixed_response_network(encode_response(&[], traces.to_string().as_bytes()));
        let client = network.client().build().unwrap();
        for agent in [
            create_agent(&network).reply_path("0.payload.message"),
            Agent::voiceflow(&client, URL),
        ] {
            let report = agent
                .unwrap()
                .auth("Bearer test-123")
                .unwrap()
                .probe()
                .await;
            assert_eq!(
                (report.reply.as_deref(), &*report.warnings),
                (Some(reply), warnings)
            );
            assert!(report.preview.contains(&json!(reply).to_string()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn secret_is_masked_under_correct_and_incorrect_charset() {
    let text = "key: schlüssel_1";
    for (charset, body) in [
        ("latin1", &b"key: schl\xfcssel_1"[..]),
        ("latin1", text.as_bytes()),
        (
            "utf-16le",
            &Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
        ),
    ] {
        let content_type = format!("content-type: text/plain; charset={charset}");
        let report =
            send_with_agent_key("schlüssel_1", encode_response(&[&content_type], body)).await;
        assert_eq!(report.preview, "key: [masked]");
        assert_eq!(report.reply.unwrap(), "key: [masked]");
    }
}

/// A search that restarts at each byte would take 10^11 steps here, and never finish.
#[tokio::test(start_paused = true)]
async fn long_secret_with_many_partial_matches_is_masked() {
    let key = "a".repeat(300_000) + "b";
    let body = json!({"reply": "Hi", "notes": "a".repeat(400_000) + &key + "!"});
    let report = send_with_agent_key(&key, encode_response(&[], body.to_string().as_bytes())).await;
    assert!(report.notes.unwrap() == "a".repeat(400_000) + "[masked]!");
    assert_eq!(report.preview, r#"{"notes":"[masked]"#);

    let backslashes = encode_response(&[], "\\".repeat(600_000).as_bytes());
    assert_eq!(
        send_with_agent_key("k", backslashes).await.outcome,
        Outcome::ReplyTooLong
    );
}

#[test]
fn large_body_or_secret_is_parsed_on_blocking_thread() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true);
    let runtime = runtime.max_blocking_threads(1).build().unwrap();
    for (key, padding, is_offloaded) in [(9, 9, false), (9000, 9, true), (9, 9000, true)] {
        runtime.block_on(async {
            // While the only blocking thread is occupied, only inline parsing can finish.
            let (sender, receiver) = mpsc::channel::<()>();
            let blocking_task = tokio::task::spawn_blocking(move || receiver.recv());
            let response =
                encode_response(&[], format!("\"Hi\"{}", " ".repeat(padding)).as_bytes());
            let call =
                tokio::spawn(async move { send_with_agent_key(&"k".repeat(key), response).await });
            for _ in 0..1000 {
                tokio::task::yield_now().await;
            }
            assert_eq!(call.is_finished(), !is_offloaded);
            drop(sender);
            assert_eq!(call.await.unwrap().reply.unwrap(), "Hi");
            blocking_task.await.unwrap().unwrap_err();
        });
    }
}

proptest! {
    #![proptest_config(create_proptest_config(100, "proptest-regressions/colvo.txt"))]

    #[test]
    fn secret_containing_escapes_is_masked(
        key in r#"Q(%41|%|&amp;|&|\\|\\u0041|\\n|"|/|é|😀|4){6,9}Z"#,
        encoding in 0..7_usize,
    ) {
        let echo: String = key.chars().map(|character| encode_character(character, encoding)).collect();
        let body = format!("50% \\ & {echo} end");
        let report = block_on_paused(send_with_agent_key(&key, encode_response(&[], body.as_bytes())));
        prop_assert_eq!(report.preview, "50% \\ & [masked] end");
    }

    #[test]
    fn secret_in_mixed_escapes_is_masked_at_any_truncation(
        key in r#"QR[xy%&\\"/+=é😀]{6,12}Z"#,
        encodings in proptest::collection::vec(0..7_usize, 15),
        truncation in any::<prop::sample::Index>(),
    ) {
        let encoded_characters: Vec<_> = key.chars().zip(encodings).map(|(c, encoding)| encode_character(c, encoding)).collect();
        let body = format!("key: {}", encoded_characters.concat());
        let report = block_on_paused(send_with_agent_key(&key, encode_response(&[], body.as_bytes())));
        prop_assert_eq!(report.preview, "key: [masked]");

        let prefix_length = body.len() - truncation.index(encoded_characters[2..].concat().len());
        let truncated_response = [CHUNKED_HEAD, &encode_chunk(&body.as_bytes()[..prefix_length])].concat();
        prop_assert_eq!(block_on_paused(send_with_agent_key(&key, truncated_response)).preview, "key: [masked]");
    }
}

#[tokio::test(start_paused = true)]
async fn serialised_report_can_be_deserialised() {
    for status in [200, 500] {
        let report = probe_with_auth(URL, "Bearer key", status, "{{ $json.output }}").await;
        let json = serde_json::to_value(&report).unwrap();
        let copy: Report = serde_json::from_value(json.clone()).unwrap();
        assert_eq!((copy.outcome, copy.receipts.len()), (report.outcome, 0));
        assert_eq!(serde_json::to_value(&copy).unwrap(), json);
    }
}
