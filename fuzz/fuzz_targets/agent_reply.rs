//! An arbitrary response body, parsed by the COLVO and DeepBlocker clients.

#![no_main]

use egress_guard::agent::colvo::{self, Outcome};
use egress_guard::agent::deepblocker::{self, SigningKey};
use egress_guard_fuzz::{
    URL, create_client_builder, create_response_network, run_with_paused_time,
};

const SECRET: &str = "s3/cr\"et+";

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    // A body of odd length is declared one byte longer, which exercises truncated bodies.
    let content_length = body.len() + body.len() % 2;
    let head =
        format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {content_length}\r\n\r\n");
    let network = create_response_network(&[head.as_bytes(), body].concat(), usize::MAX, true);
    let client = create_client_builder(&network).build().unwrap();

    run_with_paused_time(async {
        let agent = colvo::Agent::new(&client, URL).unwrap();
        for agent in [agent, colvo::Agent::voiceflow(&client, URL).unwrap()] {
            let report = agent
                .auth(&format!("Bearer {SECRET}"))
                .unwrap()
                .probe()
                .await;
            assert_eq!(report.reply.is_some(), report.outcome == Outcome::Ok);
            assert!(report.reply.is_some() || !report.done);
            assert!(report.preview.len() <= 4096);
            let output_fields = [
                report.reply,
                report.notes,
                report.greeting,
                report.suggested_path,
            ];
            let mut output_fields = output_fields.into_iter().flatten().chain([report.preview]);
            assert!(!output_fields.any(|text| text.contains(SECRET)));
        }

        let key = SigningKey::new(&"5a".repeat(32)).unwrap();
        let agent = deepblocker::Agent::new(&client, URL, key).unwrap();
        match agent.retry(Default::default()).send("c", "Hi").await {
            Ok(reply) => assert!(!reply.text.trim().is_empty()),
            Err(failure) => assert!(failure.preview().len() <= 4096),
        }
    });
});
