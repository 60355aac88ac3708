//! Directs the command's name lookups to the parent, with mounts that only the command sees.

use std::fs::{self, Permissions};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};

use super::network::NAMESERVERS;

pub(super) fn replace_resolver_files() -> io::Result<()> {
    // In a new user namespace, mounts cannot propagate back to the machine.
    unshare(CloneFlags::CLONE_NEWNS)?;
    let hosts = fs::read("/etc/hosts").unwrap_or_default();
    let mut hosts = filter_loopback_entries(&String::from_utf8_lossy(&hosts));
    hosts += &format!("127.0.0.1 {}\n", nix::unistd::gethostname()?.display());
    // No search domains: the parent answers every name, so the first suffix would always match.
    let resolv_conf = format!("search .\nnameserver {}\n", NAMESERVERS[0]);

    // The files live on a tmpfs that briefly covers /proc, so nothing is left on disk.
    let tmpfs = Some("tmpfs");
    mount(tmpfs, "/proc", tmpfs, MsFlags::empty(), None::<&str>)?;
    for (name, text) in [("hosts", hosts), ("resolv.conf", resolv_conf)] {
        let source = format!("/proc/{name}");
        fs::write(&source, text)?;
        fs::set_permissions(&source, Permissions::from_mode(0o644))?;
        bind_if_present(&source, &format!("/etc/{name}"))?;
    }
    umount2("/proc", MntFlags::MNT_DETACH)?;
    (RESOLVER_SOCKETS.iter()).try_for_each(|socket| bind_if_present("/dev/null", socket))
}

/// Removes the other entries, so that the parent resolves those names and applies host rules.
fn filter_loopback_entries(hosts: &str) -> String {
    let is_loopback = |line: &&str| {
        let address = line.split_whitespace().next().unwrap_or_default();
        address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let lines = hosts.lines().filter(is_loopback);
    lines.flat_map(|line| [line, "\n"]).collect()
}

fn bind_if_present(source: &str, target: &str) -> io::Result<()> {
    if Path::new(target).exists() {
        let none = None::<&str>;
        mount(Some(source), target, none, MsFlags::MS_BIND, none)?;
    }
    Ok(())
}

/// libc sends lookups to these daemons, which would query DNS from outside the namespace.
const RESOLVER_SOCKETS: [&str; 3] = [
    "/var/run/nscd/socket",
    "/run/systemd/resolve/io.systemd.Resolve",
    "/run/avahi-daemon/socket",
];
