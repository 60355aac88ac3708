//! The subcommand `run`, and the helper process that it spawns.

use std::error::Error;
use std::ffi::OsString;
use std::process::ExitCode;

use crate::flags::RunFlags;

/// The exit status if `run` itself fails, as for `env` and `timeout`.
pub const RUN_FAILURE: u8 = 125;

#[cfg(target_os = "linux")]
pub fn run_command(flags: &RunFlags) -> Result<ExitCode, Box<dyn Error>> {
    use egress_guard_proxy::run::{ConfinedProcess, RunSettings};

    let (rules, tenant) = (flags.traffic.load_rules()?, flags.tenant.as_deref());
    (rules.policy.check_tenant_coverage([tenant]))
        .map_err(|error| format!("{error}: give --tenant with the name of a table"))?;
    let log = flags.log.as_ref().map(|path| {
        let file = std::fs::File::options()
            .append(true)
            .create(true)
            .open(path);
        file.map_err(|error| format!("{}: {error}", path.display()))
    });
    let log = log.transpose()?;
    let process = ConfinedProcess::spawn(&rules, tenant, |ports| {
        let mut helper = std::process::Command::new("/proc/self/exe");
        let ports = ports.iter().map(|port| format!("--port={port}"));
        helper
            .arg("run-helper")
            .args(ports)
            .arg("--")
            .args(&flags.command);
        helper
    })?;
    // After the spawn, so that the command inherits the original limit.
    crate::flags::raise_descriptor_limit();
    process.serve(RunSettings {
        config: flags.traffic.build_config(),
        client: flags.traffic.build_client()?,
        rules,
        tenant: flags.tenant.clone(),
        log,
        is_quiet: flags.quiet,
    })
}

/// Returns only on failure, with the exit status and the message.
#[cfg(target_os = "linux")]
pub fn execute_command(ports: &[u16], command: &[OsString]) -> (u8, String) {
    let program = &command[0];
    match egress_guard_proxy::run::execute_confined(ports, program, &command[1..]) {
        Ok(error) => {
            let is_missing = error.kind() == std::io::ErrorKind::NotFound;
            let status = if is_missing { 127 } else { 126 };
            (status, format!("cannot execute {program:?}: {error}"))
        }
        Err(error) => (RUN_FAILURE, error.to_string()),
    }
}

#[cfg(not(target_os = "linux"))]
pub fn run_command(_: &RunFlags) -> Result<ExitCode, Box<dyn Error>> {
    Err(UNSUPPORTED_MESSAGE.into())
}

#[cfg(not(target_os = "linux"))]
pub fn execute_command(_: &[u16], _: &[OsString]) -> (u8, String) {
    (RUN_FAILURE, UNSUPPORTED_MESSAGE.to_owned())
}

#[cfg(not(target_os = "linux"))]
const UNSUPPORTED_MESSAGE: &str =
    "`run` needs Linux namespaces, so the command was not started: use a Linux virtual machine";
