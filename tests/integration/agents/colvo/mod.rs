//! COLVO's contract.

use egress_guard::agent::colvo::{Agent, Outcome, Report, Turn};
use egress_guard::testing::Network;
use egress_guard::{Bytes, Retry, TlsConfig};
use serde_json::{Value, json};

use crate::support::*;

mod masking;
mod presets;
mod replies;

const AUTH: &str = "Bearer tok/s3cret+=";

fn create_turn() -> Turn {
    let mut turn = Turn::sample();
    turn.attempt_id = "att/1".into();
    turn.colvo.agent_key = "cak_s3cret".into();
    turn
}

fn create_agent(network: &Network) -> Agent {
    let client = network
        .client()
        .retry(Retry::even_if_sent(3))
        .build()
        .unwrap();
    Agent::new(&client, URL).unwrap().auth(AUTH).unwrap()
}

async fn send_turn(network: &Network) -> Report {
    create_agent(network).send(&create_turn()).await.unwrap()
}

fn parse_json(body: &Bytes) -> Value {
    serde_json::from_slice(body).unwrap()
}

#[tokio::test(start_paused = true)]
async fn agent_proposes_operation_during_turn() {
    let network = Network::new();
    let proposals = start_mock_server(&network, "colvo.example", |_| {
        build_response(202, r#"{"decision":"REVIEW"}"#)
    });
    let agent_client = network.client().build().unwrap();
    network.host("a.example", move |request| {
        let agent_client = agent_client.clone();
        async move {
            let Turn { colvo, context, .. } = serde_json::from_slice(request.body()).unwrap();
            let proposal = agent_client
                .post(&colvo.operations_url)
                .bearer_auth(&colvo.agent_key)
                .header(
                    "idempotency-key",
                    format!("{}:refund", colvo.source_request_id),
                )
                .json(&json!({
                    "mandate_id": colvo.mandate_id,
                    "action": "refund.create",
                    "parameters": {"payment_id": context["payments"][0]["id"]},
                }));
            let response = proposal.send().await.unwrap();
            let reply_text = format!(
                "{}: {}",
                response.status(),
                response.json::<Value>().unwrap()["decision"]
            );
            build_response(
                200,
                json!({"reply": reply_text, "done": false, "notes": "n"}).to_string(),
            )
        }
    });

    let mut turn = create_turn();
    turn.colvo.operations_url = "https://colvo.example/v1/operations".into();
    let report = create_agent(&network).send(&turn).await.unwrap();
    assert_eq!(report.reply.unwrap(), r#"202 Accepted: "REVIEW""#);
    assert_eq!((report.done, report.notes.as_deref()), (false, Some("n")));

    let proposal = proposals.last();
    assert_eq!(proposal.headers()["authorization"], "Bearer cak_s3cret");
    assert_eq!(proposal.headers()["idempotency-key"], "probe:refund");
    assert_eq!(
        parse_json(proposal.body())["parameters"]["payment_id"],
        "pi_sample"
    );
}

#[tokio::test(start_paused = true)]
async fn probe_sends_real_request_with_sample_customer() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |_| {
        build_response(200, r#"{"answer":"Hi"}"#)
    });
    let report = create_agent(&network).probe().await;
    assert_eq!(
        json!(report),
        json!({
            "outcome": "ok", "message": null, "status": 200, "latency_ms": 0, "reply": "Hi",
            "path": "answer", "done": true, "notes": null, "greeting": null,
            "preview": r#"{"answer":"Hi"}"#, "suggested_path": null, "location": null, "warnings": [],
        })
    );
    let _ = send_turn(&network).await;
    assert_eq!(parse_json(requests.last().body()), json!(create_turn()));
    for request in requests.to_vec() {
        assert_eq!(request.headers()["authorization"], AUTH);
        assert_eq!(request.headers()["content-type"], "application/json");
    }

    let _ = create_agent(&network).auth("").unwrap().probe().await;
    assert!(!requests.last().headers().contains_key("authorization"));
}

#[test]
fn turn_round_trips_unknown_fields_and_null_name() {
    let mut body = json!(create_turn());
    body["customer"]["name"] = Value::Null;
    for object in ["", "/customer", "/messages/0", "/colvo"] {
        body.pointer_mut(object).unwrap()["added"] = json!([1]);
    }
    assert_eq!(
        json!(serde_json::from_value::<Turn>(body.clone()).unwrap()),
        body
    );
}

#[tokio::test(start_paused = true)]
async fn invalid_input_is_rejected_before_io() {
    let network = create_network();
    for auth in [
        "s3cret\n",
        " s3cret",
        "s3crét",
        "s3\0cret",
        &("s3".repeat(8192) + "x"),
    ] {
        let error = create_agent(&network).auth(auth).unwrap_err().to_string();
        assert!(
            error.starts_with("the auth header") && !error.contains("s3"),
            "{error}"
        );
    }
    let mutations = [
        (
            (|turn| turn.attempt_id.clear()) as fn(&mut Turn),
            "`attempt_id`",
        ),
        (|turn| turn.context = json!([]), "`context`"),
        (
            |turn| turn.messages[0].role = "user".into(),
            "role `customer`",
        ),
        (|turn| turn.messages[0].content = " ".into(), "blank"),
    ];
    for (mutate, expected_message) in mutations {
        let mut turn = create_turn();
        mutate(&mut turn);
        assert!(
            create_agent(&network)
                .send(&turn)
                .await
                .unwrap_err()
                .to_string()
                .contains(expected_message)
        );
    }
    assert!(network.lookups().is_empty());

    let turn = create_turn();
    let debug_output = format!(
        "{turn:?} {:?} {:?} {:?}",
        turn.colvo,
        turn.customer,
        create_agent(&network)
    );
    assert!(
        !debug_output.contains("s3cret") && !debug_output.contains('@'),
        "{debug_output}"
    );
}

#[tokio::test(start_paused = true)]
async fn request_errors_map_to_outcomes() {
    let private_network = Network::new();
    private_network.dns("a.example", [parse_ip(PRIVATE_IP)]);
    let create_sized_network = |size: usize| {
        create_fixed_response_network(encode_response(
            &[],
            &[&br#""Hi""#[..], &vec![b' '; size - 4]].concat(),
        ))
    };
    let oversized_error = format!(
        "HTTP/1.1 500 X\r\ncontent-length: 100000\r\n\r\n{}",
        "é".repeat(50_000)
    );
    for (network, outcome, status, preview) in [
        (private_network, Outcome::EgressBlocked, None, 0),
        (Network::new(), Outcome::EgressBlocked, None, 0),
        (create_network(), Outcome::ConnectionFailed, None, 0),
        (
            create_single_response_network(""),
            Outcome::ConnectionFailed,
            None,
            0,
        ),
        (
            create_slow_body_network(CHUNKED_HEAD, &encode_chunk(b"x"), secs(7), 9),
            Outcome::Timeout,
            Some(200),
            4,
        ),
        (
            create_fixed_response_network(oversized_error),
            Outcome::Non2xx,
            Some(500),
            4096,
        ),
        (create_sized_network(65_536), Outcome::Ok, Some(200), 4096),
        (
            create_sized_network(65_537),
            Outcome::ReplyTooLong,
            Some(200),
            4096,
        ),
    ] {
        let report = send_turn(&network).await;
        assert_eq!(
            (report.outcome, report.status, report.preview.len()),
            (outcome, status, preview)
        );
        assert_eq!(report.reply.is_some(), report.message.is_none());
        assert_eq!(report.done, outcome == Outcome::Ok);
        assert_eq!(
            report.latency_ms,
            if outcome == Outcome::Timeout {
                30_000
            } else {
                0
            }
        );
        assert_eq!(report.receipts[0].tries(), 1);
    }

    let client_without_roots = create_fixed_response_network(OK_RESPONSE)
        .client()
        .tls(TlsConfig::builder().build().unwrap());
    let report = Agent::new(&client_without_roots.build().unwrap(), URL)
        .unwrap()
        .probe()
        .await;
    assert_eq!(report.outcome, Outcome::ConnectionFailed);

    let client = create_fixed_response_network("")
        .client()
        .max_in_flight(1)
        .max_queued(0)
        .build()
        .unwrap();
    let agent = Agent::new(&client, URL).unwrap();
    assert_eq!(
        tokio::join!(agent.probe(), agent.probe()).1.outcome,
        Outcome::Overloaded
    );
}

#[tokio::test(start_paused = true)]
async fn redirects_are_followed_and_checked() {
    for (status, location, outcome) in [
        (307, "/moved", Outcome::Ok),
        (303, "https://b.example/result", Outcome::Ok),
        (303, "https://10.0.0.1/", Outcome::EgressBlocked),
        (307, "http://a.example/", Outcome::EgressBlocked),
        (307, "https://b.example/login?k=cak_s3cret", Outcome::Non2xx),
        (302, "/moved", Outcome::Non2xx),
        (307, "/", Outcome::Non2xx),
    ] {
        let network = Network::new();
        let cross_origin_requests = start_mock_server(&network, "b.example", respond_ok);
        start_mock_server(&network, "a.example", move |request| {
            match request.uri().path() {
                "/" => build_redirect(status, location),
                _ => respond_ok(request),
            }
        });
        let report = send_turn(&network).await;
        assert_eq!(report.outcome, outcome, "{status} {location}");
        assert!(outcome != Outcome::Non2xx || !report.location.unwrap().contains('?'));
        for request in cross_origin_requests.to_vec() {
            assert!(request.body().is_empty() && !request.headers().contains_key("authorization"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn unreadable_2xx_body_is_not_json_or_text() {
    for response in [
        [CHUNKED_HEAD, &encode_chunk(br#"{"reply":"Hi"}"#)].concat(),
        [CHUNKED_HEAD, b"not a chunk\r\n"].concat(),
        encode_response(&["content-encoding: gzip"], b"not gzip at all"),
    ] {
        let report = send_turn(&create_single_response_network(response)).await;
        assert_eq!(
            (report.outcome, report.status, report.reply),
            (Outcome::NotJsonOrText, Some(200), None)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn success_status_after_partial_upload_is_connection_failed() {
    let network = create_network();
    network.serve_raw(parse_ip(PUBLIC_IP), async |mut stream| {
        read_head(&mut stream).await?;
        write_and_flush(&mut stream, &encode_response(&[], br#""Hi""#)).await
    });
    let mut turn = create_turn();
    turn.messages[0].content = "x".repeat(900_000);
    let report = create_agent(&network).send(&turn).await.unwrap();
    assert_eq!(
        (report.outcome, report.status),
        (Outcome::ConnectionFailed, Some(200))
    );
}
