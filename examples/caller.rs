//! Sends one signed message to a web agent, as DeepBlocker does.
//!
//! ```text
//! SIGNING_KEY=... cargo run --example caller -- https://chat.example.com/agent \
//!     --conversation test-1 --message 'Hello, is anyone there?'
//! ```

use std::env;
use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use egress_guard::agent::deepblocker::{Agent, FailureKind, SigningKey};
use egress_guard::{Receipt, Target};
use serde_json::json;

mod common;

/// Sends one signed message to a web agent. The key is read from SIGNING_KEY.
#[derive(Parser)]
#[command(after_help = "Exit status: 0 for a reply, 1 for a failure, 2 for invalid input.")]
struct Options {
    /// The agent's URL
    url: String,
    /// The same for every message of a conversation
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    conversation: String,
    /// The message to send
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    message: String,
    #[command(flatten)]
    common: common::Common,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    let (exit_status, line) = send_message(&options).await.unwrap_or_else(|error| {
        let mut line = common::describe_invalid_input(&*error);
        line["tries"] = 0.into();
        (2, line)
    });
    options.common.print_object(&line);
    exit_status.into()
}

async fn send_message(options: &Options) -> Result<(u8, serde_json::Value), Box<dyn Error>> {
    let key = env::var("SIGNING_KEY").map_err(|_| "set SIGNING_KEY to the agent's signing key")?;
    let client = options.common.client()?.build()?;
    let url = Target::parse(&options.url)?;
    let agent = Agent::new(&client, url, SigningKey::new(&key)?)?;

    let failure = match agent.send(&options.conversation, &options.message).await {
        Err(failure) => failure,
        Ok(reply) => {
            let line = json!({
                "outcome": "ok",
                "reply": reply.text,
                "message_id": reply.message_id,
                "truncated": reply.truncated,
                "tries": reply.receipt.tries(),
            });
            return Ok((0, line));
        }
    };
    let line = json!({
        "outcome": failure.kind().to_string(),
        "message": failure.to_string(),
        "status": failure.status().map(u16::from),
        "preview": failure.preview(),
        "location": failure.location().map(Target::to_url),
        "warning": agent.address_warning(),
        "reply": null,
        "message_id": null,
        "tries": failure.receipt().map_or(0, Receipt::tries),
    });
    let is_invalid_input = failure.kind() == FailureKind::InvalidMessage;
    Ok((if is_invalid_input { 2 } else { 1 }, line))
}
