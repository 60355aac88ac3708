//! Sends one turn to an agent as COLVO does, or probes it with a sample customer.
//!
//! ```text
//! AGENT_AUTH='Bearer ...' cargo run --example runner -- https://agent.example.com/hook
//! ```

use std::env::{self, VarError};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use egress_guard::Target;
use egress_guard::agent::colvo::{Agent, Outcome, Report, Turn};
use serde_json::json;

mod common;

/// Sends one turn to an agent. The auth header, if any, is read from AGENT_AUTH.
#[derive(Parser)]
#[command(after_help = "Exit status: 0 for a reply, 1 for a failure, 2 for invalid input.")]
struct Options {
    /// The agent's endpoint, or a preset's base URL
    url: String,
    /// COLVO's request body, as JSON [default: a sample customer]
    #[arg(long, value_name = "FILE")]
    turn: Option<PathBuf>,
    /// Where the reply is, such as choices[0].message.content [default: detect it]
    #[arg(long, value_name = "PATH", allow_hyphen_values = true)]
    reply_path: Option<String>,
    /// Call this chatflow through Flowise's API
    #[arg(long, value_name = "CHATFLOW", conflicts_with = "voiceflow")]
    flowise: Option<String>,
    /// Call Voiceflow's API
    #[arg(long)]
    voiceflow: bool,
    /// The Voiceflow project's id, which its variables call requires
    #[arg(long, value_name = "ID", requires = "voiceflow")]
    project_id: Option<String>,
    /// The Voiceflow environment or version, such as main (production in older projects)
    #[arg(long, value_name = "ALIAS", requires = "voiceflow")]
    version_id: Option<String>,
    /// Do not append account facts to a preset's messages
    #[arg(long)]
    no_account_facts: bool,
    #[command(flatten)]
    common: common::Common,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    let (exit_status, line) = match send_turn(&options).await {
        Ok(report) => (u8::from(report.outcome != Outcome::Ok), json!(report)),
        Err(error) => (2, common::describe_invalid_input(&*error)),
    };
    options.common.print_object(&line);
    exit_status.into()
}

async fn send_turn(options: &Options) -> Result<Report, Box<dyn Error>> {
    let client = options.common.client()?.build()?;
    let url = Target::parse(&options.url)?;
    let mut agent = match &options.flowise {
        Some(chatflow) => Agent::flowise(&client, url, chatflow)?,
        None if options.voiceflow => Agent::voiceflow(&client, url)?,
        None => Agent::new(&client, url)?,
    };
    agent = match env::var("AGENT_AUTH") {
        Ok(auth) => agent.auth(&auth)?,
        Err(VarError::NotPresent) => agent,
        Err(VarError::NotUnicode(_)) => return Err("AGENT_AUTH is not UTF-8".into()),
    };
    if let Some(path) = &options.reply_path {
        agent = agent.reply_path(path)?;
    }
    if let Some(id) = &options.project_id {
        agent = agent.project_id(id)?;
    }
    if let Some(id) = &options.version_id {
        agent = agent.version_id(id)?;
    }
    if options.no_account_facts {
        agent = agent.without_account_facts();
    }

    Ok(match &options.turn {
        Some(file) => agent.send(&read_turn(file)?).await?,
        None => agent.probe().await,
    })
}

/// Allows `//` comments, which the body has in COLVO's own documentation.
fn read_turn(file: &Path) -> Result<Turn, String> {
    let text = common::read_file(file)?;
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(common::format_file_error(
            file,
            "it is not UTF-8; save it as UTF-8",
        ));
    }
    serde_json_lenient::from_str(&text).map_err(|error| common::format_file_error(file, error))
}
