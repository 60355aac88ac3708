//! Sends a real HTTPS request, then shows each guard rejecting a request. It needs no network.
//!
//! ```text
//! cargo run --example tour
//! ```

use std::process::ExitCode;
use std::time::Duration;

use egress_guard::{Client, Error, ErrorKind, Policy, Response, TlsConfig};

mod servers;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let (port, certificate) = servers::start_agent().await?;
    let blocked_listener = servers::bind_blocked_listener(port)?;
    let blocked_address = blocked_listener.local_addr()?;

    // The agent's one address represents the internet. The rest of loopback stays blocked.
    let client = Client::builder()
        .policy(Policy::default().allow(servers::AGENT_ADDRESS.into()))
        .tls(TlsConfig::builder().add_roots_pem(certificate).build()?)
        .resolver(servers::MockResolver {
            blocked_address: blocked_address.ip(),
            rebinding_lookup_count: 0.into(),
        })
        .build()?;
    let post_to_agent = |path: &str| client.post(format!("https://agent.test:{port}{path}"));
    let post_to_rebinding_host = || client.post(format!("https://rebinding.test:{port}/"));

    let steps = [
        (
            "An ordinary request",
            post_to_agent("/").body("Hello"),
            None,
        ),
        (
            "A blocked address",
            client.post(format!("https://{blocked_address}/")),
            Some(ErrorKind::Blocked),
        ),
        (
            "A name that resolves to the agent",
            post_to_rebinding_host(),
            None,
        ),
        (
            "The same name, now resolving to a blocked address, with its connection still open",
            post_to_rebinding_host(),
            Some(ErrorKind::Blocked),
        ),
        (
            "A redirect",
            post_to_agent("/redirect"),
            Some(ErrorKind::Redirect),
        ),
        (
            "A slow body, with a timeout of 500 ms",
            post_to_agent("/slow").timeout(Duration::from_millis(500)),
            Some(ErrorKind::Timeout),
        ),
        (
            "A body of 1 MiB, with a limit of 64 KiB",
            post_to_agent("/large").max_response_bytes(64 * 1024),
            Some(ErrorKind::TooLarge),
        ),
    ];

    let mut failure_count = 0;
    for (title, request, expected) in steps {
        let result = request.send().await;
        println!("{title}\n{}", describe_result(&result));
        if result.err().map(|error| error.kind()) != expected {
            println!(
                "  UNEXPECTED: this should be {}",
                expected.map_or("ok", ErrorKind::code)
            );
            failure_count += 1;
        }
        println!();
    }

    if blocked_listener.accept().is_ok() {
        println!("UNEXPECTED: something connected to {blocked_address}.");
    } else if failure_count == 0 {
        println!("Every guard fired, and nothing connected to {blocked_address}.");
        return Ok(ExitCode::SUCCESS);
    }
    Ok(ExitCode::FAILURE)
}

fn describe_result(result: &Result<Response, Error>) -> String {
    match result {
        Ok(response) => format!("  {}: {}", response.status(), response.text()),
        Err(error) => {
            let rule = error
                .refusal()
                .map(|rule| format!("\n  for the operator: {rule}"));
            format!("  {}: {error}{}", error.kind(), rule.unwrap_or_default())
        }
    }
}
