//! The list of this machine's own addresses, in a new network namespace. Nothing is dialed.
//!
//! Run `cargo test --all-features --test system -- --ignored interfaces::` as root. It needs
//! `unshare` and `ip`.

#![cfg(target_os = "linux")]

use std::process::Command;
use std::{env, fs, thread};

use egress_guard::{Client, Refusal};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::support::*;

#[test]
#[ignore = "needs root, to make namespaces"]
fn clients_share_threads_and_block_added_address() {
    if !enter_namespace("clients_share_threads_and_block_added_address") {
        return;
    }
    let count_threads = || fs::read_dir("/proc/self/task").unwrap().count();
    let first = Client::new().unwrap();
    let thread_count = count_threads();
    let others: Vec<_> = (0..3).map(|_| Client::new().unwrap()).collect();
    assert_eq!(count_threads(), thread_count);
    assert!(!is_own_address(&others[0], "45.9.0.1"));

    drop(first);
    add_address("45.9.0.1");
    // The refresh interval is 1 s, and no runtime is polled meanwhile.
    thread::sleep(secs(2));
    assert!(is_own_address(&others[0], "45.9.0.1"));

    add_address("45.9.0.2");
    assert!(is_own_address(&Client::new().unwrap(), "45.9.0.2"));
}

#[test]
#[ignore = "needs root, to make namespaces"]
fn addresses_are_listed_without_netlink() {
    if !enter_namespace("addresses_are_listed_without_netlink") {
        return;
    }
    add_address("45.9.0.1/24");
    add_address("2a0e:1::1/64");
    forbid_netlink();
    assert!(if_addrs::get_if_addrs().is_err());

    let client = Client::new().unwrap();
    let hosts = ["45.9.0.1", "[2a0e:1::1]", "45.9.0.2", "[2a0e:1::2]"];
    let results = hosts.map(|host| is_own_address(&client, host));
    assert_eq!(results, [true, true, false, false]);
}

/// Runs `test` again in a new network namespace. Returns true in that second run.
fn enter_namespace(test: &str) -> bool {
    if env::var_os("INTERFACES_TEST_CHILD").is_some() {
        return true;
    }
    let output = Command::new("unshare")
        .args([
            "--net",
            "sh",
            "-c",
            r#"ip link set lo up && exec "$@""#,
            "sh",
        ])
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--exact", &format!("interfaces::{test}")])
        .env("INTERFACES_TEST_CHILD", "1")
        .output()
        .unwrap();
    let output = [output.stdout, output.stderr].concat();
    let output = String::from_utf8_lossy(&output);
    assert!(output.contains("ok. 1 passed"), "{output}");
    false
}

fn add_address(address: &str) {
    let arguments = ["addr", "add", address, "dev", "lo"];
    assert!(
        Command::new("ip")
            .args(arguments)
            .status()
            .unwrap()
            .success()
    );
}

fn is_own_address(client: &Client, host: &str) -> bool {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build().unwrap();
    match runtime.block_on(client.check(format!("https://{host}/"))) {
        Ok(_) => false,
        Err(error) => {
            assert_eq!(error.refusal(), Some(Refusal::OwnAddress));
            true
        }
    }
}

/// Installs the same filter as systemd's `RestrictAddressFamilies`, for the current thread.
fn forbid_netlink() {
    let is_netlink = SeccompCondition::new(
        0,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::Eq,
        libc::AF_NETLINK as u64,
    );
    let rule = SeccompRule::new(vec![is_netlink.unwrap()]).unwrap();
    let filter = SeccompFilter::new(
        [(libc::SYS_socket, vec![rule])].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EAFNOSUPPORT as u32),
        env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
