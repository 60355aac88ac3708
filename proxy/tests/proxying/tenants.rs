use std::io;

use crate::process::{
    LOOPBACK_POLICY, ProxyProcess, create_auth_header, create_tenant_header, create_token_file,
};
use crate::sockets::*;

#[test]
fn token_selects_tenant_rules() {
    let policy = "[tenants.bank]\nallow_loopback = true";
    let proxy = ProxyProcess::start(
        "",
        &[
            ("policy", policy),
            ("tokens", &create_token_file(&["bank", "acme"])),
        ],
    );
    let target = start_echo_server();
    for header in [
        String::new(),
        create_auth_header("bank:acme-token"),
        create_auth_header("bank:"),
        create_auth_header("bank-token"),
        create_auth_header("nobody:bank-token"),
        create_tenant_header("bank").replace("Basic", "Bearer"),
        create_tenant_header("bank").replace("proxy-", ""),
    ] {
        let response = proxy.connect(target, &header);
        assert!(response.status == 407 && response.head.contains("proxy-authenticate: Basic"));
        assert!(proxy.wait_for_log_event("tunnel")["tenant"].is_null());
    }
    assert_eq!(
        proxy.connect(target, &create_tenant_header("acme")).status,
        403
    );
    assert!(is_echoing(
        &proxy.open_tunnel(target, &create_tenant_header("bank"))
    ));
}

#[test]
fn version_1_token_file_loads_and_removed_token_resets_tunnels() {
    let file = include_str!("tokens-v1.txt");
    let (proxy, target) = (
        ProxyProcess::start("", &[("policy", LOOPBACK_POLICY), ("tokens", file)]),
        start_echo_server(),
    );
    let credential_pairs = ["acme:old:token", "acme:acme-token", "Big Bank:bank-token"];
    let [old, new, other] =
        credential_pairs.map(|pair| proxy.open_tunnel(target, &create_auth_header(pair)));

    proxy.reload("tokens", &file.replacen("\nacme", "\n# acme", 1));
    assert!(is_reset(&old) && is_echoing(&new) && is_echoing(&other));
    assert_eq!(
        proxy
            .connect(target, &create_auth_header(credential_pairs[0]))
            .status,
        407
    );
    proxy.reload("tokens", "");
    assert!(is_reset(&new) && is_reset(&other));
    assert_eq!(proxy.connect(target, "").status, 407);
}

#[test]
fn one_tenant_cannot_take_all_permits() {
    let (proxy, target) = (
        start_with_two_tenants("--max-connections 8"),
        start_echo_server(),
    );
    let responses_for_acme = [(); 5].map(|()| proxy.connect(target, &create_tenant_header("acme")));
    assert_eq!(
        responses_for_acme
            .each_ref()
            .map(|response| response.status),
        [200, 200, 200, 200, 503]
    );
    assert!(is_echoing(
        &proxy.open_tunnel(target, &create_tenant_header("bank"))
    ));
}

#[test]
fn tunnels_and_requests_have_separate_tenant_limits() {
    let proxy = start_with_two_tenants("--max-tunnels-per-tenant 1 --max-requests-per-tenant 2");
    let target = start_tcp_server(|mut stream| {
        read_head(&mut stream)?;
        io::Write::write_all(&mut stream, b"HTTP/1.1 200 OK\r\n\r\n")?;
        io::read_to_string(stream).map(drop)
    });
    let (connect, get) = (format!("CONNECT {target}"), format!("GET http://{target}/"));
    let fill = |tenant| {
        [&connect, &connect, &get, &get, &get]
            .map(|line| proxy.send_request(line, &create_tenant_header(tenant)))
    };
    for responses in &[fill("acme"), fill("bank")] {
        assert_eq!(
            responses.each_ref().map(|response| response.status),
            [200, 503, 200, 200, 503]
        );
    }
    wait_until(|| proxy.get_metric("open") == 0);
    assert_eq!(
        fill("acme").map(|response| response.status),
        [200, 503, 200, 200, 503]
    );
}

#[test]
fn allow_clients_rejects_other_networks() {
    for (networks, status) in [("192.0.2.0/24", 403), ("192.0.2.0/24,127.0.0.1", 200)] {
        let proxy = ProxyProcess::start_with_loopback(&format!("--allow-clients {networks}"));
        assert_eq!(proxy.connect(start_echo_server(), "").status, status);
    }
}

#[test]
fn default_tenant_applies_to_tenants_without_table() {
    let policy =
        format!("{LOOPBACK_POLICY}[default_tenant]\nallow_hosts = ['a.example']\n[tenants.bank]");
    let tokens = create_token_file(&["bank", "acme"]);
    let proxy = ProxyProcess::start("", &[("policy", &policy), ("tokens", &tokens)]);
    let statuses = ["bank", "acme"].map(|tenant| {
        proxy
            .connect(start_echo_server(), &create_tenant_header(tenant))
            .status
    });
    assert_eq!(statuses, [200, 403]);
}

#[test]
fn reload_is_rejected_if_it_would_bypass_allowlist() {
    let create_policy =
        |tenant| format!("{LOOPBACK_POLICY}[tenants.{tenant}]\nallow_hosts = ['a.example']");
    let (policy, token_file) = (create_policy("agent"), create_token_file(&["agent"]));
    for (file, text, cause) in [
        (
            "tokens",
            create_token_file(&["agent", "Agent"]),
            r#""Agent""#,
        ),
        ("policy", create_policy("Agent"), r#""agent""#),
        ("policy", String::new(), "is empty"),
    ] {
        let proxy = ProxyProcess::start("", &[("policy", &policy), ("tokens", &token_file)]);
        let message = proxy.reload(file, &text);
        assert!(
            message.contains("not reloaded") && message.contains(cause),
            "{message}"
        );
        let statuses = ["agent", "Agent"].map(|name| {
            proxy
                .connect(start_echo_server(), &create_tenant_header(name))
                .status
        });
        assert_eq!(statuses, [403, 407]);
    }
}

fn start_with_two_tenants(flags: &str) -> ProxyProcess {
    ProxyProcess::start(
        flags,
        &[
            ("policy", LOOPBACK_POLICY),
            ("tokens", &create_token_file(&["acme", "bank"])),
        ],
    )
}
