//! Namespaces in which the benchmark has loopback alone, the usual ports and its own resolv.conf.

use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Replaces this process with the same command line in new namespaces.
///
/// The new process is the first of its PID namespace, so no proxy can outlive it.
pub fn reexec_in_namespaces() -> Result<()> {
    let error = Command::new("unshare")
        .args(["--map-root-user", "--net", "--mount"])
        .args(["--pid", "--kill-child", "--mount-proc"])
        .arg(env::current_exe()?)
        .arg("--isolated")
        .args(env::args_os().skip(1))
        .exec();
    Err(error).context("cannot run unshare, which is part of util-linux")
}

pub fn configure_namespaces() -> Result<()> {
    let routes = fs::read_to_string("/proc/net/route")?;
    ensure!(
        process::id() == 1 && routes.lines().count() <= 1,
        "--isolated is only for the benchmark's own namespaces"
    );

    run_command("ip", &["link", "set", "lo", "up"])?;
    // With sockets in TIME_WAIT, the search for a free port would be most of a tunnel's cost.
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")?;

    run_command("mount", &["-t", "tmpfs", "tmpfs", TEMP_DIRECTORY])?;
    let resolv_conf = format!("{TEMP_DIRECTORY}/resolv.conf");
    fs::write(&resolv_conf, "nameserver 127.0.0.1\n")?;
    run_command("mount", &["--bind", &resolv_conf, "/etc/resolv.conf"])
}

fn run_command(program: &str, arguments: &[&str]) -> Result<()> {
    let status = Command::new(program).args(arguments).status();
    let status = status.with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} {arguments:?} failed");
    Ok(())
}

/// A private tmpfs directory. It excludes disk I/O from the cost of logging, and isolates Squid's
/// shared memory, which has this fixed path, from that of any other Squid.
pub const TEMP_DIRECTORY: &str = "/dev/shm";
