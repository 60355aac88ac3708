//! Flowise and Voiceflow, over several turns.

use egress_guard::agent::colvo::{Agent, Message, Outcome, Report, Turn};
use egress_guard::testing::Network;
use serde_json::json;

use super::{create_turn, parse_json};
use crate::support::*;

fn create_second_turn() -> Turn {
    let mut turn = create_turn();
    let agent_message = Message {
        role: "agent".into(),
        ..Message::customer("Soon.")
    };
    turn.messages
        .extend([agent_message, Message::customer("Cancel it.")]);
    turn
}

#[tokio::test(start_paused = true)]
async fn flowise_reuses_session_and_appends_account_facts() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |_| {
        build_response(200, r#"{"reply":"decoy","text":"Done"}"#)
    });
    let client = network.client().build().unwrap();
    let agent = Agent::flowise(&client, "https://a.example/fw/?k=1", "my/flow").unwrap();

    assert_eq!(
        agent.send(&create_turn()).await.unwrap().reply.unwrap(),
        "Done"
    );
    assert_eq!(requests.last().uri(), "/fw/api/v1/prediction/my%2Fflow?k=1");
    assert_eq!(
        parse_json(requests.last().body()),
        json!({
            "question": "Hello, when does my plan renew?\n\nAccount facts:\n- customer: id=cus_sample\n\
                - payments: id=pi_sample, amount_minor=1900, currency=eur, subscription_id=sub_sample\n\
                - subscriptions: id=sub_sample, cancel_at_period_end=false, \
                current_period_end=2030-01-31T00:00:00Z, pending_invoice_minor=0, plan=basic, status=active",
            "overrideConfig": {"sessionId": "att/1", "vars": {
                "colvo_operations_url": "https://colvo.invalid/v1/operations",
                "colvo_agent_key": "cak_s3cret",
                "colvo_mandate_id": "mandate_sample",
                "colvo_source_request_id": "probe",
            }},
        })
    );

    let mut turn_with_email = create_second_turn();
    turn_with_email.context =
        json!({"payments": [{"id": "pi_1", "receipt_email": "kim@example.com"}]});
    for (agent, question) in [
        (
            agent.clone(),
            "Cancel it.\n\nAccount facts:\n- customer: id=cus_sample\n- payments: id=pi_1",
        ),
        (agent.clone().without_account_facts(), "Cancel it."),
        (
            agent.account_facts(|turn| turn.customer.id.clone()),
            "Cancel it.\n\ncus_sample",
        ),
    ] {
        let _ = agent.send(&turn_with_email).await.unwrap();
        let body = parse_json(requests.last().body());
        assert_eq!(body["question"], question);
        assert_eq!(body["overrideConfig"]["sessionId"], "att/1");
    }

    for id in ["", ".", ".."] {
        assert!(
            Agent::flowise(&client, URL, id)
                .unwrap_err()
                .to_string()
                .contains("chatflow id")
        );
    }
}

fn create_voiceflow_agent(network: &Network) -> Agent {
    let agent = Agent::voiceflow(&network.client().build().unwrap(), "https://a.example").unwrap();
    let agent = agent
        .auth("VF.DM.s3cret")
        .unwrap()
        .version_id("main")
        .unwrap();
    agent.project_id("p1").unwrap().without_account_facts()
}

#[tokio::test(start_paused = true)]
async fn voiceflow_sets_variables_every_turn_and_launches_once() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |request| {
        let build_trace = |kind, message| json!({"type": kind, "payload": {"type": "message", "message": message}});
        let audio = json!({"type": "speak", "payload": {"type": "audio", "message": "<audio>"}});
        let response = match parse_json(request.body())["action"]["payload"].as_str() {
            _ if request.method() == "PATCH" => json!("state ".repeat(50_000)),
            None => json!([build_trace("text", "Welcome")]),
            Some("Cancel it.") => json!({"traces": [audio, build_trace("speak", "Spoken")]}),
            Some(_) => {
                json!([build_trace("text", "One"), build_trace("speak", "Aloud"), build_trace("text", "Two"), {"type": "end"}])
            }
        };
        build_response(200, response.to_string())
    });

    let first = create_voiceflow_agent(&network)
        .send(&create_turn())
        .await
        .unwrap();
    assert_eq!(
        (first.greeting.as_deref(), first.reply.as_deref()),
        (Some("Welcome"), Some("One\nTwo"))
    );
    let second = create_voiceflow_agent(&network)
        .send(&create_second_turn())
        .await
        .unwrap();
    assert_eq!(
        (second.greeting, second.reply.as_deref()),
        (None, Some("Spoken"))
    );

    let steps = requests.to_vec().into_iter().map(|request| {
        let header = |name| request.headers()[name].to_str().unwrap();
        assert_eq!(
            ["authorization", "versionid", "projectid"].map(header),
            ["VF.DM.s3cret", "main", "p1"]
        );
        format!(
            "{} {} {}",
            request.method(),
            request.uri(),
            parse_json(request.body())["action"]["type"]
        )
    });
    let (patch, post) = (
        "PATCH /state/user/att%2F1/variables null",
        "POST /state/user/att%2F1/interact",
    );
    let (launch, text) = (format!(r#"{post} "launch""#), format!(r#"{post} "text""#));
    assert_eq!(
        steps.collect::<Vec<_>>(),
        [patch, &launch, &text, patch, &text]
    );

    let variables = parse_json(requests.to_vec()[0].body());
    assert_eq!(variables["colvo_agent_key"], "cak_s3cret");
    assert_eq!(
        variables["colvo_context"],
        create_turn().context.to_string()
    );
    assert_eq!(
        variables["colvo_customer"],
        json!(create_turn().customer).to_string()
    );
}

/// Creates a turn from `(role, content)` pairs.
fn create_conversation(messages: &[(&str, &str)]) -> Turn {
    let create_message = |&(role, content): &(&str, &str)| Message {
        role: role.into(),
        ..Message::customer(content)
    };
    Turn {
        messages: messages.iter().map(create_message).collect(),
        ..create_turn()
    }
}

/// Sends `messages` to an assistant that echoes each text action, and returns the actions' payloads.
/// The assistant has no text for `mute`, and ends the conversation after `bye`.
async fn send_to_echo_assistant(messages: &[(&str, &str)]) -> (Report, Vec<String>) {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |request| {
        let body = parse_json(request.body());
        let text = body["action"]["payload"].as_str().unwrap_or("Welcome");
        let trace = json!({"type": "text", "payload": {"message": text}});
        let traces = match text {
            "mute" => json!([]),
            "bye" => json!([trace, {"type": "end"}]),
            _ => json!([trace]),
        };
        build_response(200, traces.to_string())
    });
    let report = create_voiceflow_agent(&network)
        .send(&create_conversation(messages))
        .await;
    let actions = requests.to_vec().into_iter().filter_map(|request| {
        let action = &parse_json(request.body())["action"];
        Some(
            action["payload"]
                .as_str()
                .or(action["type"].as_str())?
                .to_owned(),
        )
    });
    (report.unwrap(), actions.collect())
}

#[tokio::test(start_paused = true)]
async fn voiceflow_sends_one_action_per_new_message() {
    let [a, b, c, blank, mute] = ["a", "b", "c", " ", "mute"].map(|text| ("customer", text));
    let agent = ("agent", "Hello");
    for (messages, expected_actions, expected_reply) in [
        (&[a, b][..], &["launch", "a", "b"][..], "a\nb"),
        (&[agent, a, blank, b], &["launch", "a", "b"], "a\nb"),
        (&[a, agent, b, c], &["b", "c"], "b\nc"),
        (&[a, b, agent, c], &["c"], "c"),
        (&[mute, a, mute], &["launch", "mute", "a", "mute"], "a"),
    ] {
        let (report, actions) = send_to_echo_assistant(messages).await;
        assert_eq!(actions, expected_actions);
        assert_eq!(report.reply.unwrap(), expected_reply);
    }
}

#[tokio::test(start_paused = true)]
async fn voiceflow_reply_limit_applies_to_joined_text() {
    let text = "x".repeat(2000);
    let (report, actions) = send_to_echo_assistant(&[("customer", &*text); 3]).await;
    assert_eq!(
        (report.outcome, report.reply),
        (Outcome::ReplyTooLong, None)
    );
    assert_eq!(actions.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn voiceflow_done_follows_end_trace() {
    let [hello, bye] = ["hello", "bye"].map(|text| ("customer", text));
    for (messages, expected_done, expected_warnings) in [
        (&[hello][..], false, json!([])),
        (&[hello, bye], true, json!([])),
        (&[bye, hello], false, json!(["ended_early"])),
        (&[bye, bye, bye], true, json!(["ended_early"])),
    ] {
        let (report, _) = send_to_echo_assistant(messages).await;
        assert_eq!((report.outcome, report.done), (Outcome::Ok, expected_done));
        assert_eq!(json!(report.warnings), expected_warnings);
    }
}

#[tokio::test(start_paused = true)]
async fn flowise_question_contains_every_new_message() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |_| {
        build_response(200, r#"{"text":"Done"}"#)
    });
    let agent = Agent::flowise(&network.client().build().unwrap(), URL, "flow").unwrap();
    let [a, b, c] = ["a", "b", "c"].map(|text| ("customer", text));
    let turn = create_conversation(&[a, ("agent", "Hello"), b, c]);
    let _ = agent
        .account_facts(|_| "facts".into())
        .send(&turn)
        .await
        .unwrap();
    assert_eq!(
        parse_json(requests.last().body())["question"],
        "b\n\nc\n\nfacts"
    );
}

#[tokio::test(start_paused = true)]
async fn voiceflow_failure_names_step_and_omits_variables_from_preview() {
    for (failing_marker, step, preview) in [
        ("colvo_context", "setting the variables: ", ""),
        ("launch", "launching: ", "no"),
        ("payload", "sending the message: ", "no"),
    ] {
        let network = Network::new();
        start_mock_server(
            &network,
            "a.example",
            move |request| match String::from_utf8_lossy(request.body()).contains(failing_marker) {
                true => build_response(401, "no"),
                false => build_response(200, "[]"),
            },
        );
        let report = create_voiceflow_agent(&network).probe().await;
        assert_eq!(
            (report.outcome, &*report.preview),
            (Outcome::Non2xx, preview)
        );
        assert!(report.message.unwrap().starts_with(step));
    }
    let empty_report =
        create_voiceflow_agent(&create_fixed_response_network(encode_response(&[], b"[]")))
            .probe()
            .await;
    assert_eq!(empty_report.outcome, Outcome::NoReplyText);
}

#[tokio::test(start_paused = true)]
async fn voiceflow_variables_error_reports_missing_project_id() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |_| build_response(400, ""));
    for (id, is_missing) in [("p1", false), ("", true)] {
        let report = create_voiceflow_agent(&network)
            .project_id(id)
            .unwrap()
            .probe()
            .await;
        assert_eq!(report.message.unwrap().contains("project id"), is_missing);
        assert_eq!(
            requests.last().headers().contains_key("projectid"),
            !is_missing
        );
    }
}

#[tokio::test(start_paused = true)]
async fn voiceflow_timeout_applies_per_call_and_turn_timeout_per_turn() {
    let network = Network::new();
    network.host("a.example", async |_| {
        tokio::time::sleep(secs(20)).await;
        build_response(200, r#"[{"type":"text","payload":{"message":"Hi"}}]"#)
    });
    let report = create_voiceflow_agent(&network).probe().await;
    assert_eq!((report.outcome, report.latency_ms), (Outcome::Ok, 60_000));
    let report = create_voiceflow_agent(&network)
        .turn_timeout(secs(45))
        .probe()
        .await;
    assert_eq!(
        (report.outcome, report.latency_ms),
        (Outcome::Timeout, 45_000)
    );
}

#[tokio::test(start_paused = true)]
async fn queue_time_is_excluded_from_latency_and_timeouts() {
    let network = Network::new();
    network.host("a.example", async |_| {
        tokio::time::sleep(secs(20)).await;
        build_response(200, r#"[{"type":"text","payload":{"message":"Hi"}}]"#)
    });
    let client = network.client().max_in_flight(1).build().unwrap();
    let agent = Agent::voiceflow(&client, URL).unwrap();
    let agent = agent.turn_timeout(secs(61));
    for report in <[_; 2]>::from(tokio::join!(agent.probe(), agent.probe())) {
        assert_eq!((report.outcome, report.latency_ms), (Outcome::Ok, 60_000));
        assert_eq!(report.receipts[2].queued(), secs(20));
    }

    let agent = agent.queue_timeout(secs(5));
    let (_, queued_report) = tokio::join!(biased; agent.probe(), agent.probe());
    assert_eq!(
        (queued_report.outcome, queued_report.latency_ms),
        (Outcome::Overloaded, 0)
    );
}
