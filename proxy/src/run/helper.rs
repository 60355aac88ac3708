//! The helper process, which confines itself and then becomes the command.

use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

use super::channel::Channel;
use super::isolation::{close_inherited_sockets, describe_namespace_error, install_seccomp_filter};
use super::network::{PROXY_ADDRESS, create_network};
use super::resolver_files::replace_resolver_files;
use crate::local::list_proxy_variables;

/// Confines this process and executes `program`. Standard input must be the parent's channel.
///
/// It returns `Ok` with the error if `exec` fails, and `Err` if confinement fails.
pub fn execute_confined(
    ports: &[u16],
    program: &OsStr,
    arguments: &[OsString],
) -> Result<io::Error, Box<dyn Error>> {
    close_inherited_sockets()?;
    let channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    enter_namespaces(&channel, ports).map_err(describe_namespace_error)?;
    install_seccomp_filter()
        .map_err(|error| format!("cannot install a seccomp filter: {error}"))?;
    // If the parent has already exited, the next read fails.
    set_pdeathsig(Signal::SIGKILL)?;
    let stdin: OwnedFd = channel.receive_descriptor()?;
    let proxy_url = format!("http://{PROXY_ADDRESS}");
    Ok(Command::new(program)
        .args(arguments)
        .stdin(stdin)
        .envs(list_proxy_variables(&proxy_url, LOOPBACK_HOSTS))
        // It may hold the upstream proxy's password.
        .env_remove("EGRESS_GUARD_UPSTREAM")
        .exec())
}

fn enter_namespaces(channel: &Channel, ports: &[u16]) -> Result<(), Box<dyn Error>> {
    unshare(CloneFlags::CLONE_NEWUSER)?;
    channel.send_message(&[])?;
    channel.receive_message()?;
    replace_resolver_files()?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    for socket in runtime
        .enable_io()
        .build()?
        .block_on(create_network(ports))?
    {
        channel.send_descriptor(socket)?;
    }
    Ok(())
}

/// The value of `no_proxy`, so that the command's processes reach each other directly.
const LOOPBACK_HOSTS: &str = "localhost,.localhost,127.0.0.1,127.0.0.0/8,0.0.0.0,::1";
