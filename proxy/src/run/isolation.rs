//! The user namespace's id maps, and the routes out that a network namespace does not close.

use std::collections::BTreeMap;
use std::error::Error;
use std::os::fd::RawFd;
use std::{fs, io};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage, getsockname};
use nix::unistd::{close, getegid, geteuid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Maps ids to themselves in the user namespace of `pid`: all of them if this process is
/// privileged, and otherwise its own.
pub(super) fn write_id_maps(pid: u32) -> io::Result<()> {
    for (name, own_id) in [
        ("uid_map", geteuid().as_raw()),
        ("gid_map", getegid().as_raw()),
    ] {
        let mut full_map = String::new();
        for line in fs::read_to_string(format!("/proc/self/{name}"))?.lines() {
            if let [first, _, count] = line.split_whitespace().collect::<Vec<_>>()[..] {
                full_map += &format!("{first} {first} {count}\n");
            }
        }
        let path = format!("/proc/{pid}/{name}");
        if fs::write(&path, full_map).is_err() {
            fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
            fs::write(&path, format!("{own_id} {own_id} 1"))?;
        }
    }
    Ok(())
}

/// Adds to `error` the settings that commonly forbid user namespaces.
pub(super) fn describe_namespace_error(error: impl std::fmt::Display) -> String {
    format!(
        "cannot create the namespaces, so the command was not started: {error}\n\
         `run` needs unprivileged user namespaces:\n  \
         Ubuntu 24.04 and later: give this program an AppArmor profile with `userns,`, or set \
         kernel.apparmor_restrict_unprivileged_userns=0\n  \
         Docker: add --security-opt seccomp=unconfined --security-opt apparmor=unconfined\n  \
         Elsewhere: set user.max_user_namespaces above 0, and kernel.unprivileged_userns_clone=1"
    )
}

/// Whether `descriptor` is a socket of any family but Unix. A socket stays in the namespace where
/// it was created, and even a connected one can be reconnected to another address.
pub(super) fn is_network_socket(descriptor: RawFd) -> bool {
    match getsockname::<SockaddrStorage>(descriptor) {
        Ok(address) => address.family() != Some(AddressFamily::Unix),
        Err(error) => !matches!(error, Errno::ENOTSOCK | Errno::EBADF),
    }
}

/// Must be called before this process opens a network socket of its own.
pub(super) fn close_inherited_sockets() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let descriptor = entry?.file_name().to_string_lossy().parse::<RawFd>();
        if let Some(descriptor) = descriptor.ok().filter(|&it| is_network_socket(it)) {
            close(descriptor)?;
        }
    }
    Ok(())
}

/// Denies vsock, which reaches the hypervisor from any namespace; io_uring, which creates sockets
/// without `socket`; and the ioctls that inject input into the terminal of an unconfined shell.
#[allow(clippy::unnecessary_cast, reason = "the types differ between targets")]
pub(super) fn install_seccomp_filter() -> Result<(), Box<dyn Error>> {
    let match_argument = |index, value| {
        let condition =
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
        SeccompRule::new(vec![condition?])
    };
    let socket_rules = vec![match_argument(0, libc::AF_VSOCK as u64)?];
    let ioctl_rules = vec![
        match_argument(1, libc::TIOCSTI as u64)?,
        match_argument(1, libc::TIOCLINUX as u64)?,
    ];
    let mut rules = BTreeMap::new();
    for (number, x32_number, conditions) in [
        (libc::SYS_socket, 41, socket_rules),
        (libc::SYS_ioctl, 514, ioctl_rules),
        (libc::SYS_io_uring_setup, 425, Vec::new()),
    ] {
        // The x32 ABI passes the filter's check for x86-64, with numbers of its own.
        rules.insert(0x4000_0000 | x32_number, conditions.clone());
        rules.insert(number as i64, conditions);
    }
    let deny = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, deny, architecture)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
