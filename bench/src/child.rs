//! Runs a job in a new copy of this binary, so that no sample inherits another's heap.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::server::Endpoints;

/// Runs `job` in a child process under `subcommand`, and parses its JSON output.
pub fn spawn_job<T: DeserializeOwned>(
    subcommand: &str,
    job: &impl Serialize,
    endpoints: &Endpoints,
) -> Result<T> {
    let output = Command::new(env::current_exe()?)
        .args([subcommand, &serde_json::to_string(job)?])
        // ssrf-guard reads its root certificates only from this variable.
        .env("SSL_CERT_FILE", &endpoints.roots)
        .env_remove("SSL_CERT_DIR")
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(
        output.status.success(),
        "the child process failed: {}",
        output.status
    );
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The child's entry point: deserializes `job`, passes it to `run` and prints the result as JSON.
pub fn execute_job<J: DeserializeOwned, T: Serialize>(
    job: &str,
    run: fn(&J) -> Result<T>,
) -> Result<()> {
    let result = run(&serde_json::from_str(job)?)?;
    println!("{}", serde_json::to_string(&result)?);
    Ok(())
}
