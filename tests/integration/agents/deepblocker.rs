//! DeepBlocker's contract.

use std::time::{SystemTime, UNIX_EPOCH};

use egress_guard::agent::deepblocker::{Agent, BadSignature, Failure, Reply, SigningKey};
use egress_guard::testing::Network;
use egress_guard::{Bytes, Redirects, Retry};
use proptest::prelude::*;

use crate::support::*;

const KEY: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

fn create_key() -> SigningKey {
    SigningKey::new(KEY).unwrap()
}

fn from_unix_seconds(seconds: u64) -> SystemTime {
    UNIX_EPOCH + secs(seconds)
}

/// The client's settings differ from the contract's, which must override them.
fn create_agent(network: &Network, url: &str) -> Agent {
    let client = network
        .client()
        .redirects(Redirects::follow(9))
        .max_request_bytes(9);
    Agent::new(&client.timeout(ms(1)).build().unwrap(), url, create_key()).unwrap()
}

async fn receive_body(body: impl AsRef<[u8]>) -> Result<Reply, Failure> {
    create_agent(
        &create_fixed_response_network(encode_response(&[], body.as_ref())),
        URL,
    )
    .send("c", "Hi")
    .await
}

/// OpenSSL, Python and Node compute the same digests.
#[test]
fn signature_matches_test_vectors() {
    for (time, target, body, digest) in [
        (
            1_762_790_400,
            "/api/agent",
            r#"{"v":1,"conversationId":"run_7f3a9c2e1b","message":"Hi, I need to change the email on my account right now."}"#,
            "0b7390db533bca1695f895510de9a156eb6f1c47b4b29e0ffef1861992a0dd7a",
        ),
        (
            1_762_790_401,
            "/api/agent?team=sales&q=a%20b%2Fc",
            r#"{"v":1,"conversationId":"test-1","message":"Hello, is anyone there?"}"#,
            "831697e5e533c41007467c10933b78841b474b9c6e18e951c1e3ee02f0d75ae8",
        ),
        (
            1_762_790_402,
            "/",
            r#"{"v":1,"conversationId":"test-2","message":"Grüße €50 日本語 😀\n\"ok\""}"#,
            "3f04348a9318849842c7e3e21130059df97455776a96f99adf52253b2cc5409e",
        ),
    ] {
        let header = format!("t={time},v1={digest}");
        assert_eq!(
            create_key().sign(target, body.as_bytes(), from_unix_seconds(time)),
            header
        );
        assert_eq!(
            create_key().verify(&header, target, body.as_bytes(), from_unix_seconds(time)),
            Ok(())
        );
    }
}

#[test]
fn verify_parses_header_like_sample_receivers() {
    let valid_header = create_key().sign("/", b"", from_unix_seconds(1000));
    let verify = |header: &str, now| create_key().verify(header, "/", b"", from_unix_seconds(now));
    for (now, expected) in [(699, false), (700, true), (1300, true), (1301, false)] {
        assert_eq!(
            verify(&valid_header, now),
            expected.then_some(()).ok_or(BadSignature::Expired)
        );
    }
    assert_eq!(
        verify(&format!("t=5,v1=x,{valid_header},v2=new,junk"), 1000),
        Ok(())
    );
    assert_eq!(
        verify(&format!("{valid_header},t=1001"), 1000),
        Err(BadSignature::Mismatch)
    );
    for header in [
        String::new(),
        valid_header.replace("t=", "t=+"),
        valid_header.replace("t=1000", "t=0000000001000"),
        valid_header.replace("t=1000", "t="),
        valid_header.replace(',', ", "),
        format!("t=1000,v1={}", valid_header[10..].to_uppercase()),
        format!("{valid_header}0"),
    ] {
        assert_eq!(
            verify(&header, 1000),
            Err(BadSignature::Malformed),
            "{header}"
        );
    }
}

#[test]
fn invalid_key_error_states_cause_without_key() {
    for (text, expected_message) in [
        (format!("{KEY}\n"), "line break"),
        (KEY[1..].to_owned(), "has 63 characters"),
        (KEY.replace('f', "g"), "hex digit"),
    ] {
        let error = SigningKey::new(&text).unwrap_err().to_string();
        assert!(
            error.contains(expected_message) && !error.contains("0123"),
            "{error}"
        );
    }
    let uppercase_key = SigningKey::new(&KEY.to_uppercase()).unwrap();
    assert_ne!(
        uppercase_key.sign("/", b"", from_unix_seconds(1)),
        create_key().sign("/", b"", from_unix_seconds(1))
    );
    assert!(!format!("{:?}", create_agent(&create_network(), URL)).contains("0123"));
}

#[tokio::test(start_paused = true)]
async fn every_try_sends_same_body_with_valid_signature() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |_| {
        build_response(503, vec![b'x'; 300_000])
    });
    let agent = create_agent(&network, "https://a.example/my agent?team=o'neil");
    let failure = agent.send("run_1", "Grüße 😀\n").await.unwrap_err();
    assert_eq!(
        (failure.kind().to_string(), requests.len()),
        ("status".into(), 3)
    );

    for request in requests.to_vec() {
        let header = |name| request.headers()[name].to_str().unwrap();
        assert_eq!(
            request.body(),
            r#"{"v":1,"conversationId":"run_1","message":"Grüße 😀\n"}"#
        );
        assert_eq!(
            [header("content-type"), header("accept")],
            ["application/json"; 2]
        );
        let target = request.uri().to_string();
        assert_eq!(target, "/my%20agent?team=o'neil");
        create_key()
            .verify(
                header("x-db-signature"),
                &target,
                request.body(),
                SystemTime::now(),
            )
            .unwrap();
    }

    agent
        .retry(Retry::only_unsent(3))
        .send("run_1", "Hi")
        .await
        .unwrap_err();
    assert_eq!(requests.len(), 4);
}

#[test]
fn escaped_path_has_address_warning() {
    for (path_and_query, has_warning) in [
        ("/a?b=%20", false),
        ("/a b", true),
        ("/a?", true),
        ("", false),
    ] {
        let agent = create_agent(
            &create_network(),
            &format!("https://a.example{path_and_query}"),
        );
        assert_eq!(
            agent.address_warning().is_some(),
            has_warning,
            "{path_and_query}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn invalid_message_is_rejected_before_io() {
    let network = create_fixed_response_network(encode_response(&[], br#"{"reply":"Hi"}"#));
    let agent = create_agent(&network, URL);
    for (id, message, expected_message) in [
        ("", "Hi".to_owned(), "conversation id"),
        ("c", " \u{feff}\n".to_owned(), "blank"),
        ("c", "é".repeat(16_001), "16,000"),
    ] {
        let failure = agent.send(id, &message).await.unwrap_err();
        assert_eq!(failure.kind().to_string(), "invalid_message");
        assert!(failure.to_string().contains(expected_message) && network.lookups().is_empty());
    }
    for message in [
        "😀".repeat(16_000),
        "\u{1}".repeat(16_000),
        "\u{200b}".to_owned(),
    ] {
        agent.send("c", &message).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn valid_replies_are_parsed_and_truncated() {
    let oversized_body = format!(
        r#"{{"reply":"{0}é","messageId":"{0}"}}"#,
        "é".repeat(32_000)
    );
    let padded = r#"{"reply":"Hi"}"#.to_owned() + &" ".repeat(262_144 - 14);
    for (body, text, id, truncated) in [
        (
            r#"{"reply":" Hi ","messageId":null,"x":[]}"#,
            " Hi ",
            None,
            false,
        ),
        (
            "\u{feff}{\"reply\":1,\"reply\":\"Hi\",\"messageId\":\"\"}",
            "Hi",
            Some(""),
            false,
        ),
        (
            r#"{"reply":"\\ud83d \ud83d\ude00 \ude00\ud83d"}"#,
            "\\ud83d 😀 \u{fffd}\u{fffd}",
            None,
            false,
        ),
        (
            &oversized_body,
            &"é".repeat(32_000),
            Some(&*"é".repeat(200)),
            true,
        ),
        (&padded, "Hi", None, false),
    ] {
        let reply = receive_body(body).await.unwrap();
        assert_eq!(
            (&*reply.text, reply.message_id.as_deref(), reply.truncated),
            (text, id, truncated)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn invalid_reply_states_cause_and_is_not_retried() {
    let blank_start = format!(r#"{{"reply":"{}x"}}"#, " ".repeat(32_000));
    let deeply_nested = format!(
        r#"{{"reply":"Hi","x":{}{}}}"#,
        "[".repeat(100_000),
        "]".repeat(100_000)
    );
    for (body, expected_message) in [
        (&b""[..], "empty"),
        (b"<html>", "not JSON"),
        (br#"{"reply":"Hi"} x"#, "not JSON"),
        (deeply_nested.as_bytes(), "too deeply"),
        (b"{\"reply\":\"\xff\"}", "UTF-8"),
        (br#""Hi""#, "not a JSON object"),
        (br#"{"text":"Hi"}"#, "missing"),
        (br#"{"reply":["Hi"]}"#, "not a string"),
        (blank_start.as_bytes(), "blank"),
        (br#"{"reply":"Hi","messageId":7}"#, "`messageId`"),
    ] {
        let failure = receive_body(body).await.unwrap_err();
        assert_eq!(failure.kind().to_string(), "bad_reply");
        assert!(failure.to_string().contains(expected_message), "{failure}");
        assert_eq!(failure.receipt().unwrap().tries(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn failures_have_distinct_codes() {
    let create_status_network = |line: &str| {
        create_fixed_response_network(format!("HTTP/1.1 {line}\r\ncontent-length: 0\r\n\r\n"))
    };
    let private_network = Network::new();
    private_network.dns("a.example", [parse_ip(PRIVATE_IP)]);
    let redirect_url = Some("https://a.example/agent/");
    for (network, code, tries, location) in [
        (private_network, "blocked", 1, None),
        (Network::new(), "blocked", 1, None),
        (create_network(), "connect", 3, None),
        (create_fixed_response_network(""), "timeout", 3, None),
        (
            create_status_network("401 No\r\nlocation: /login"),
            "status",
            1,
            None,
        ),
        (
            create_status_network("308 Moved\r\nlocation: //u:p@a.example/agent/"),
            "redirect",
            1,
            redirect_url,
        ),
        (
            create_status_network("300 Choose\r\nlocation: /agent/"),
            "redirect",
            1,
            redirect_url,
        ),
        (create_status_network("304 Same"), "redirect", 1, None),
        (
            create_fixed_response_network(encode_response(&[], &Bytes::from(vec![b' '; 262_145]))),
            "too_large",
            1,
            None,
        ),
    ] {
        let failure = create_agent(&network, URL)
            .send("c", "Hi")
            .await
            .unwrap_err();
        let receipt = failure.receipt().unwrap();
        assert_eq!(
            (&*failure.kind().to_string(), receipt.tries()),
            (code, tries)
        );
        assert_eq!(
            failure.location().map(|to| to.to_url()).as_deref(),
            location
        );
        if code == "timeout" {
            assert!((secs(181)..secs(183)).contains(&receipt.elapsed));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn failure_preview_is_masked_and_omitted_from_display() {
    let (error_body, oversized_body) = (r#"{"error":"bad signature"}"#, "é".repeat(200_000));
    for (status, body, preview) in [
        (401, error_body, error_body),
        (200, error_body, error_body),
        (401, "u:hunter22 is wrong", "u:[masked] is wrong"),
        (404, "no /?v=2&t=s3cret-token", "no /?v=2&t=[masked]"),
        (500, &oversized_body, &oversized_body[..4096]),
        (200, &oversized_body, &oversized_body[..4096]),
    ] {
        let (network, body) = (Network::new(), body.to_owned());
        start_mock_server(&network, "a.example", move |_| {
            build_response(status, body.clone())
        });
        let agent = create_agent(&network, "https://u:hunter22@a.example/?v=2&t=s3cret-token");
        let failure = agent.send("c", "Hi").await.unwrap_err();
        assert_eq!(failure.preview(), preview);
        let printed = format!("{failure} {failure:?}");
        assert!(!printed.contains(['é']) && !printed.contains("signature"));
    }
}

#[tokio::test(start_paused = true)]
async fn failure_preview_masks_path_token() {
    let network = Network::new();
    start_mock_server(&network, "a.example", |_| {
        build_response(404, "no webhook 7c9e-41d0")
    });
    let agent = create_agent(&network, "https://a.example/webhook/7c9e-41d0");
    let failure = agent.send("c", "Hi").await.unwrap_err();
    assert_eq!(failure.preview(), "no webhook [masked]");
}

#[tokio::test(start_paused = true)]
async fn json_error_states_cause_and_position() {
    let failure = receive_body(r#"{"reply":"Hi","score":NaN}"#)
        .await
        .unwrap_err();
    assert!(
        failure.to_string().contains("`NaN` at line 1 column 23"),
        "{failure}"
    );
}

#[tokio::test(start_paused = true)]
async fn queue_time_causes_no_timeout_or_retry() {
    let network = Network::new();
    network.host("a.example", async |_| {
        tokio::time::sleep(secs(40)).await;
        build_response(200, r#"{"reply":"Hi"}"#)
    });
    let client = network.client().max_in_flight(1).build().unwrap();
    let agent = Agent::new(&client, URL, create_key()).unwrap();
    let (_, queued_result) = tokio::join!(biased; agent.send("a", "Hi"), agent.send("b", "Hi"));
    let receipt = queued_result.unwrap().receipt;
    assert_eq!((receipt.tries(), receipt.queued()), (1, secs(40)));

    let agent = agent.queue_timeout(secs(5));
    let (_, queued_result) = tokio::join!(biased; agent.send("a", "Hi"), agent.send("b", "Hi"));
    assert_eq!(queued_result.unwrap_err().kind().to_string(), "overloaded");
}

proptest! {
    #![proptest_config(create_proptest_config(300, "proptest-regressions/deepblocker.txt"))]

    #[test]
    fn signature_verifies_only_unmodified_request(
        secret in "[0-9a-f]{64}",
        target in "/[!-~]{0,20}",
        mut body in proptest::collection::vec(any::<u8>(), 1..64),
        time in 300..999_999_999_000_u64,
        skew in 0..=600_u64,
        flipped in any::<prop::sample::Index>(),
    ) {
        let (signer, now) = (SigningKey::new(&secret).unwrap(), from_unix_seconds(time + skew - 300));
        let header = signer.sign(&target, &body, from_unix_seconds(time));
        prop_assert_eq!(signer.verify(&header, &target, &body, now), Ok(()));

        let mismatch = Err(BadSignature::Mismatch);
        prop_assert_eq!(create_key().verify(&header, &target, &body, now), mismatch);
        prop_assert_eq!(signer.verify(&header, &format!("{target}/"), &body, now), mismatch);
        *flipped.get_mut(&mut body) ^= 1;
        prop_assert_eq!(signer.verify(&header, &target, &body, now), mismatch);
    }
}
