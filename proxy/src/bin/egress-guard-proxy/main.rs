//! The program: reads its flags and files, runs the proxy, and handles signals.

use std::env;
use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use egress_guard_proxy::{Rules, Server, SetupError, Token};
use tokio::runtime::Runtime;

use crate::flags::{Command, Flags, raise_descriptor_limit};
use crate::run::RUN_FAILURE;
use crate::signals::{Signal, Signals};

mod files;
mod flags;
mod run;
mod signals;

fn main() -> ExitCode {
    let flags = match Flags::try_parse() {
        Ok(flags) => flags,
        // Status 2 could be mistaken for the command's own.
        Err(error) if error.use_stderr() && env::args_os().nth(1) == Some("run".into()) => {
            error.print().ok();
            return ExitCode::from(RUN_FAILURE);
        }
        Err(error) => error.exit(),
    };
    let report_run_failure = |error| {
        print_status(error);
        ExitCode::from(RUN_FAILURE)
    };
    let result = match &flags.command {
        Some(Command::Token { tenant }) => generate_token(tenant),
        Some(Command::Run(flags)) => {
            return run::run_command(flags).unwrap_or_else(report_run_failure);
        }
        Some(Command::RunHelper { port, command }) => {
            let (status, message) = run::execute_command(port, command);
            print_status(message);
            return ExitCode::from(status);
        }
        None => run_proxy(flags),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    print_status(&error);
    match error.downcast_ref() {
        Some(SetupError::Listen(..) | SetupError::System(_)) => ExitCode::FAILURE,
        _ => ExitCode::from(2),
    }
}

fn generate_token(tenant: &str) -> Result<(), Box<dyn Error>> {
    let token = Token::new().map_err(SetupError::System)?;
    writeln!(io::stdout(), "{}", token.line(tenant)?).map_err(SetupError::System)?;
    print_status(format_args!(
        "the token for {tenant}, which is stored nowhere: {}",
        token.secret()
    ));
    Ok(())
}

fn run_proxy(flags: Flags) -> Result<(), Box<dyn Error>> {
    raise_descriptor_limit();
    let (config, client, rules) = (
        flags.build_config(),
        flags.build_client()?,
        flags.load_rules()?,
    );
    config.check(&rules).map_err(|error| match error {
        SetupError::OpenToAll(_) => {
            format!(
                "{error}: give --tokens FILE, or name the clients' networks with --allow-clients"
            )
        }
        _ if rules.tokens.is_none() => format!("{error}: give --tokens FILE"),
        _ => error.to_string(),
    })?;
    if flags.check {
        client.build()?;
        writeln!(io::stdout(), "ok: {}", describe_rules(&rules)).ok();
        return Ok(());
    }

    let runtime = Runtime::new().map_err(SetupError::System)?;
    let result = runtime.block_on(async {
        let signals = Signals::new()?;
        let summary = describe_rules(&rules);
        let server = Server::start(config, client, rules, io::stdout())?;
        print_status(format_args!(
            "listening on {}, with {summary}",
            server.address()
        ));
        if let Some(address) = server.admin_address() {
            print_status(format_args!("admin pages on {address}"));
        }
        handle_signals(server, Arc::new(flags), signals).await;
        Ok::<_, SetupError>(())
    });
    // A thread that is stuck on a file or a pipe must not keep the process alive.
    runtime.shutdown_background();
    Ok(result?)
}

async fn handle_signals(server: Server, flags: Arc<Flags>, mut signals: Signals) {
    while signals.next().await == Signal::Reload {
        let flags = flags.clone();
        let reload = async {
            let rules = tokio::task::spawn_blocking(move || flags.load_rules()).await?;
            let summary = rules.as_ref().map(describe_rules).unwrap_or_default();
            server.reload(rules?)?;
            Ok::<_, Box<dyn Error>>(summary)
        };
        let message = tokio::select! {
            () = signals.wait_for_stop() => break,
            reloaded = reload => match reloaded {
                Ok(summary) => format!("reloaded, with {summary}"),
                Err(error) => format!("not reloaded, so the old rules stay: {error}"),
            },
        };
        tokio::task::spawn_blocking(|| print_status(message));
    }
    // A second signal ends the wait.
    tokio::select! {
        () = server.shutdown(flags.shutdown_timeout) => {}
        () = signals.wait_for_stop() => {}
    }
}

fn describe_rules(rules: &Rules) -> String {
    match rules.tokens.as_ref().map(|tokens| tokens.tenants().count()) {
        None => "no token needed".to_owned(),
        Some(1) => "tokens for 1 tenant".to_owned(),
        Some(tenants) => format!("tokens for {tenants} tenants"),
    }
}

/// Unlike `eprintln`, this does not panic if standard error is a closed pipe.
fn print_status(message: impl std::fmt::Display) {
    let line = format!("egress-guard-proxy: {message}\n");
    io::stderr().write_all(line.as_bytes()).ok();
}
