//! Promise 6: errors are safe to show the customer, and nothing prints a secret.

use std::error::Error as _;

use egress_guard::{Body, Client, Error, ErrorKind, Policy, RequestBuilder, Target};
use tower::ServiceExt;

use super::helpers::*;

const SECRET_URL: &str = "https://s3cret:s3cret@a.example/s3cret?s3cret";

fn build_request_with_secrets(client: &Client) -> RequestBuilder {
    client
        .post(SECRET_URL)
        .header("x-key", "s3cret")
        .body("s3cret")
}

/// The message and those of its sources, as error reporters print them.
fn format_error_chain(error: &Error) -> String {
    let sources = std::iter::successors(error.source(), |error| (*error).source());
    sources.fold(error.to_string(), |text, source| {
        format!("{text}: {source}")
    })
}

#[track_caller]
fn assert_no_secret(text: &str) {
    // The second is "s3cret" as a list of bytes, the third in Basic credentials.
    for secret in ["s3cret", "115, 51, 99", "czNjcmV0"] {
        assert!(!text.contains(secret), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn errors_omit_secrets_and_messages_omit_addresses() {
    let head = |status| format!("HTTP/1.1 {status} s3cret\r\nx-s3cret: s3cret\r\n");
    let location = "location: https://s3cret@b.example/s3cret\r\n";
    let private = Network::new();
    private.dns("a.example", [parse_ip(PRIVATE_IP)]);
    for (network, kind) in [
        (private, ErrorKind::Blocked),
        (Network::new(), ErrorKind::Dns),
        (create_network(), ErrorKind::Connect),
        (
            create_fixed_response_network(head(200) + "\r\ns3cret"),
            ErrorKind::Timeout,
        ),
        (
            create_fixed_response_network(head(302) + location + "\r\ns3cret"),
            ErrorKind::Redirect,
        ),
        (
            create_fixed_response_network(encode_response(&[], &b"s3cret".repeat(99))),
            ErrorKind::TooLarge,
        ),
        (
            create_fixed_response_network("s3cret\r\n\r\n"),
            ErrorKind::Protocol,
        ),
        (
            create_fixed_response_network(encode_response(&["content-encoding: gzip"], b"s3cret")),
            ErrorKind::Protocol,
        ),
    ] {
        let client = network.client().max_response_bytes(100).build().unwrap();
        let error = assert_error_kind(build_request_with_secrets(&client).send().await, kind);
        let (receipt, location) = (error.receipt(), error.location());
        let json = serde_json::to_string(receipt).unwrap();
        assert_no_secret(&format!(
            "{} {error:?} {receipt:?} {json} {location:?}",
            format_error_chain(&error)
        ));

        let message = format_error_chain(&error);
        assert!(message.starts_with("https://a.example: "), "{message}");
        for internal_detail in [PUBLIC_IP, PRIVATE_IP, "10.0.0.0/8", "RFC"] {
            assert!(!message.contains(internal_detail), "{message}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn invalid_input_is_not_quoted() {
    let client = create_network().client().build().unwrap();
    for request in [
        client.get("https://u:s3cret@a.example:x/s3cret"),
        client.get("s3cret"),
        client.get(URL).header("x-key", "s3cret\n"),
        client.get(URL).header("s3cret: ", "x"),
    ] {
        let debug_output = format!("{request:?}");
        let error = request.send().await.unwrap_err();
        assert_no_secret(&format!(
            "{debug_output} {} {error:?}",
            format_error_chain(&error)
        ));
    }
}

#[tokio::test(start_paused = true)]
async fn private_denied_and_unknown_names_have_same_message() {
    let (mut messages, mut phases) = (Vec::new(), Vec::new());
    for (addresses, policy) in [
        (vec![], Policy::default()),
        (vec![parse_ip(PRIVATE_IP)], Policy::default()),
        (vec![parse_ip("169.254.169.254")], Policy::default()),
        (vec![Network::CLIENT_ADDRESS], Policy::default()),
        (
            vec![parse_ip(PUBLIC_IP)],
            Policy::default().deny(parse_ip(PUBLIC_IP).into()),
        ),
        (
            vec![parse_ip(PUBLIC_IP)],
            Policy::default().deny_hosts(["a.example"]).unwrap(),
        ),
    ] {
        let network = Network::new();
        network.dns("a.example", addresses);
        let error = network
            .client()
            .policy(policy)
            .build()
            .unwrap()
            .check(URL)
            .await
            .unwrap_err();
        messages.push(format_error_chain(&error));
        phases.push(error.phase());
    }
    messages.dedup();
    phases.dedup();
    assert_eq!((messages.len(), phases.len()), (1, 1), "{messages:?}");
}

#[tokio::test(start_paused = true)]
async fn debug_output_omits_secrets() {
    let network =
        create_fixed_response_network(encode_response(&["set-cookie: s3cret"], b"s3cret"));
    let builder = || network.client().default_header("x-key", "s3cret");
    let client = builder().build().unwrap();
    let hooked = build_request_with_secrets(&client).before_send(|outgoing| {
        assert_no_secret(&format!("{outgoing:?}"));
        Ok(())
    });
    let request = http::Request::get(SECRET_URL).body(()).unwrap();
    let values: [&dyn std::fmt::Debug; 8] = [
        &builder().proxy("http://u:s3cret@proxy.example"),
        &client,
        &Target::parse(SECRET_URL).unwrap(),
        &Body::from("s3cret"),
        &build_request_with_secrets(&client),
        &hooked.send().await.unwrap(),
        &build_request_with_secrets(&client).stream().await.unwrap(),
        &client.clone().oneshot(request).await.unwrap(),
    ];
    assert_no_secret(&format!("{values:?}"));
}
