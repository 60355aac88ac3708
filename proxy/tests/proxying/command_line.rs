use std::process::Command;

use egress_guard_proxy::LocalProxy;

use crate::process::{
    LOOPBACK_POLICY, PROXY_BINARY, ProxyProcess, TempDirectory, create_auth_header,
    create_token_file,
};
use crate::sockets::{is_echoing, start_echo_server};

#[test]
fn generated_token_is_accepted() {
    let (_, line, stderr) = run_proxy(&["token", "acme"]);
    let token = stderr.split_whitespace().last().unwrap();
    assert!(!line.contains(token) && run_proxy(&["token", "acme"]).1 != line);
    let proxy = ProxyProcess::start("", &[("policy", LOOPBACK_POLICY), ("tokens", &line)]);
    assert!(is_echoing(&proxy.open_tunnel(
        start_echo_server(),
        &create_auth_header(&format!("acme:{token}"))
    )));
    assert_eq!(run_proxy(&["token", "a:b"]).0, 2);
}

#[test]
fn invalid_configuration_exits_2_with_cause() {
    let files = TempDirectory::new();
    let valid_tokens = create_token_file(&["acme"]);
    let pasted = files.write("pasted", format!("{valid_tokens}\nbank:egp_secret"));
    let bare = files.write("bare", "egp_secret");
    let empty = "acme:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    let policy = files.write("policy", "allow_http = true\ndeny = [\"nonsense\"]");
    for (flag, value, cause) in [
        ("--tokens", &*pasted, "pasted: line 3: after the colon"),
        ("--tokens", &bare, "bare: line 1: write a tenant"),
        ("--tokens", &files.write("empty", empty), "an empty token"),
        ("--tokens", "missing.txt", "missing.txt: "),
        ("--policy", &policy, "line 2"),
        (
            "--policy",
            &files.write("zero", ""),
            "zero: the policy file is empty",
        ),
        (
            "--report-only",
            &files.write("blank", "\u{feff} \r\n"),
            "is empty",
        ),
        ("--report-only", &policy, "line 2"),
        ("--ca", &policy, "policy: "),
        ("--listen", "0.0.0.0:4750", "--tokens"),
        ("--listen", "4750", "127.0.0.1:4750"),
        ("--idle-timeout", "30", "with its unit"),
        ("--max-connections", "0", "above zero"),
        ("--proxy", "http://localhost:4750", "own address"),
        ("--proxy", "socks5h://127.0.0.1:1080", "socks5://"),
        ("--proxy", "ftp://user:secret@proxy.example", "proxy"),
    ] {
        let (code, _, stderr) = run_proxy(&["--check", flag, value]);
        assert!(
            code == 2 && stderr.contains(cause) && !stderr.contains("secret"),
            "{flag}: {stderr}"
        );
    }
    for (flag, value) in [
        ("--tokens", &*files.write("good", valid_tokens)),
        ("--allow-clients", "10.0.0.0/8"),
    ] {
        assert_eq!(
            run_proxy(&["--check", "--listen", "0.0.0.0:4750", flag, value]).0,
            0
        );
    }
}

#[test]
fn files_load_with_bom_crlf_and_utf16() {
    let files = TempDirectory::new();
    for (flag, text, summary) in [
        (
            "--tokens",
            create_token_file(&["acme", "bank"]),
            "ok: tokens for 2 tenants\n",
        ),
        (
            "--policy",
            LOOPBACK_POLICY.to_owned(),
            "ok: no token needed\n",
        ),
    ] {
        let text = format!("\u{feff}# A comment\n\n{text}").replace('\n', " \r\n");
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [text.into_bytes(), utf16] {
            assert_eq!(
                run_proxy(&["--check", flag, &files.write("file", bytes)]).1,
                summary
            );
        }
    }
}

#[test]
fn client_outside_restricting_tenant_tables_is_exit_2() {
    let files = TempDirectory::new();
    let token_file = files.write("tokens", create_token_file(&["agent", "Agent"]));
    let check_policy = |policy: &str, flags: &[&str]| {
        let policy = files.write("policy", policy);
        let (code, _, stderr) = run_proxy(&[&["--check", "--policy", &policy], flags].concat());
        (code, stderr)
    };
    let policy = "[tenants.agent]\nallow_hosts = ['a.example']\n";
    let with_default = &format!("{policy}[default_tenant]");

    let (code, stderr) = check_policy(policy, &["--tokens", &token_file]);
    assert!(code == 2 && stderr.contains(r#""Agent""#), "{stderr}");
    assert_eq!(check_policy(with_default, &["--tokens", &token_file]).0, 0);
    for policy in [policy, with_default] {
        let (code, stderr) = check_policy(policy, &[]);
        assert!(code == 2 && stderr.contains("--tokens"), "{stderr}");
    }
}

#[tokio::test]
async fn help_and_guide_list_all_client_settings() {
    let proxy = LocalProxy::start(&egress_guard::Client::new().unwrap()).unwrap();
    let variables = proxy.env().map(|(name, value)| {
        let value = value.replace(proxy.url(), "$proxy");
        format!(" {name}={value}")
    });
    let (_, address) = proxy.url().split_once('@').unwrap();
    let arguments = proxy.chromium_args();
    let arguments = arguments.map(|text| text.replace(&format!("http://{address}"), "$proxy"));
    let settings = Vec::from_iter(variables.chain(arguments));
    assert!(settings.contains(&" NODE_USE_ENV_PROXY=1".to_owned()));
    assert_eq!(settings.len(), 14);
    for text in [
        &run_proxy(&["--help"]).1,
        include_str!("../../../docs/proxy.md"),
    ] {
        for setting in &settings {
            assert!(text.contains(setting), "{setting} is missing");
        }
    }
}

fn run_proxy(arguments: &[&str]) -> (i32, String, String) {
    let output = Command::new(PROXY_BINARY).args(arguments).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}
