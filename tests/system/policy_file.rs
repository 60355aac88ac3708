//! How the examples read their policy file.

use std::process::{Command, Stdio};

#[test]
fn check_host_rejects_empty_policy_file() {
    let path = format!("{}/empty-policy.toml", env!("CARGO_TARGET_TMPDIR"));
    for (text, is_empty) in [("", true), ("\u{feff} \r\n", true), ("# No rules.", false)] {
        std::fs::write(&path, text).unwrap();
        let mut command = create_example_command("check-host");
        let output = command.args(["--policy", &path]).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(stderr.contains("policy file is empty"), is_empty);
        assert_eq!(output.status.code(), Some(if is_empty { 2 } else { 0 }));
    }
}

#[test]
#[cfg(unix)]
fn examples_reject_empty_policy_from_pipe() {
    // The default policy blocks this URL's scheme and port, and it is on loopback in any case.
    let url = "http://127.0.0.1:1/";
    for (name, arguments) in [
        ("check-host", vec![]),
        ("caller", vec![url, "--conversation=c", "--message=m"]),
        ("runner", vec![url]),
    ] {
        let mut command = create_example_command(name);
        command.args(arguments).args(["--policy", "/dev/stdin"]);
        command.env("SIGNING_KEY", "k".repeat(32));
        let output = command.stdin(Stdio::piped()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("policy file is empty"), "{name}: {text}");
        assert_eq!(output.status.code(), Some(2), "{name}");
    }
}

fn create_example_command(name: &str) -> Command {
    let test_binary = std::env::current_exe().unwrap();
    let directory = test_binary.parent().unwrap().with_file_name("examples");
    Command::new(directory.join(name))
}
