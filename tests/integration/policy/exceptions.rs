//! Exceptions for a tenant or a host, handles that only narrow, and replacing the policy.

use std::sync::Arc;

use egress_guard::testing::Network;
use egress_guard::{
    Client, ErrorKind, IpNet, LivePolicy, Lookup, Policy, Redirects, Refusal, Target, classify,
};
use tokio::sync::Notify;

use crate::support::*;

fn parse_policy(file: &str) -> Policy {
    toml::from_str(file).unwrap()
}

fn build_client(network: &Network, file: &str) -> Client {
    network.client().policy(parse_policy(file)).build().unwrap()
}

/// Each URL, or bare host, must pass or be blocked. Nothing is dialled.
async fn assert_checks(client: &Client, allowed: &str, blocked: &str) {
    for (targets, expected) in [(allowed, None), (blocked, Some(ErrorKind::Blocked))] {
        for target in targets.split_whitespace() {
            let scheme = if target.contains("//") {
                ""
            } else {
                "https://"
            };
            let outcome = client.check(format!("{scheme}{target}")).await;
            let kind = outcome.err().map(|error| error.kind());
            assert_eq!(kind, expected, "{target} for {client:?}");
        }
    }
}

/// `a.example` is public, `lan.example` is private, and `mixed.example` is both.
fn create_network_with_names() -> Network {
    let network = create_network();
    network.dns("lan.example", [parse_ip(PRIVATE_IP)]);
    network.dns("mixed.example", [parse_ip(PUBLIC_IP), parse_ip(PRIVATE_IP)]);
    network
}

#[tokio::test]
async fn tenant_allow_rules_do_not_override_top_level_deny() {
    let file = "allow = ['10.1.0.0/16']
        deny = ['10.2.9.0/24']
        deny_hosts = ['lan.example']
        [tenants.bank]
        allow = ['10.0.0.0/8', '169.254.0.0/16']
        allow_http = true
        allow_loopback = true";
    let client = build_client(&create_network_with_names(), file);
    let allowed = "10.2.0.1 127.0.0.1 http://a.example 169.254.1.1";
    let always_blocked = "10.2.9.1 lan.example 169.254.169.254 192.168.0.1";
    assert_checks(&client.tenant("bank"), allowed, always_blocked).await;
    for other in [client.tenant("acme"), client.tenant("Bank"), client] {
        assert_checks(&other, "10.1.0.1 a.example", allowed).await;
    }
}

#[tokio::test]
async fn tenant_restrictions_add_to_top_level() {
    let file = "allow = ['10.0.0.0/8']
        allow_hosts = ['*.example']
        [tenants.listed]
        allow_hosts = ['a.example', 'a.test']
        allow_ports = [25, 443]
        [tenants.denied]
        deny = ['10.0.0.1']
        deny_hosts = ['b.example']
        deny_ports = [8443]";
    let client = build_client(&create_network_with_names(), file);
    let unlisted = "lan.example a.test a.example:25 a.example:8443";
    assert_checks(&client.tenant("listed"), "a.example", unlisted).await;
    let denied = "lan.example b.example a.example:8443";
    assert_checks(&client.tenant("denied"), "a.example", denied).await;
    assert_checks(&client, "lan.example a.example:8443", "a.test").await;
}

#[tokio::test]
async fn skip_refused_addresses_applies_per_tenant() {
    let network = create_network_with_names();
    let client = build_client(&network, "[tenants.a]\nskip_refused_addresses = true");
    assert_checks(&client.tenant("a"), "mixed.example", "lan.example").await;
    assert_checks(&client.tenant("b").tenant("a"), "", "mixed.example").await;
    assert_checks(&client.tenant("a").tenant("b"), "", "mixed.example").await;

    let result = client.tenant("a").get("https://mixed.example").send().await;
    assert_error_kind(result, ErrorKind::Connect);
    assert_eq!(network.dials(), [(parse_ip(PUBLIC_IP), 443).into()]);
}

#[tokio::test]
async fn host_exception_covers_only_listed_hosts_and_networks() {
    let network = create_network_with_names();
    for name in ["corp.example", "x.corp.example", "y.corp.example"] {
        network.dns(name, [parse_ip("10.5.0.1")]);
    }
    network.dns("z.corp.example", [parse_ip(PRIVATE_IP)]);
    let file = "[allow_for_hosts]
        '*.Corp.example.' = ['10.5.0.0/16']
        'y.corp.example' = ['10.6.0.0/16']
        [tenants.a.allow_for_hosts]
        'lan.example' = ['10.0.0.1']";
    let client = build_client(&network, file);
    let others = "corp.example z.corp.example 10.5.0.1 lan.example";
    assert_checks(&client, "x.corp.example Y.corp.example.", others).await;
    let allowed = "lan.example x.corp.example";
    assert_checks(&client.tenant("a"), allowed, "mixed.example").await;
}

#[tokio::test]
async fn redirect_does_not_inherit_host_exception() {
    let network = create_network_with_names();
    network.dns("other.example", [parse_ip(PRIVATE_IP)]);
    network.serve(parse_ip(PRIVATE_IP), |_| async {
        build_redirect(307, "https://other.example/")
    });
    let client = build_client(&network, "allow_for_hosts.'lan.example' = ['10.0.0.0/8']");
    let request = client.get("https://lan.example");
    let result = request.redirects(Redirects::follow(3)).send().await;
    assert_error_kind(result, ErrorKind::Blocked);
    assert_eq!(network.requests().len(), 1);
}

#[tokio::test]
async fn pooled_connection_does_not_bypass_other_tenant_rules() {
    let network = create_network_with_names();
    network.serve(parse_ip(PRIVATE_IP), |_| async {
        build_response(200, "ok")
    });
    let client = build_client(&network, "[tenants.bank]\nallow = ['10.0.0.0/8']");
    let get = |tenant| client.tenant(tenant).get("https://lan.example").send();
    get("bank").await.unwrap();
    assert_eq!(client.stats().idle_connections, 1);
    assert_error_kind(get("acme").await, ErrorKind::Blocked);
    assert_eq!(network.requests().len(), 1);
}

#[tokio::test]
async fn nested_tenant_handle_applies_both_tables() {
    let file = "[tenants.a]
        allow = ['10.1.0.0/16', '10.3.0.0/16']
        deny_hosts = ['a.example']
        [tenants.b]
        allow = ['10.2.0.0/16', '10.3.0.0/16']
        allow_http = true
        deny_ports = [8443]";
    let client = build_client(&create_network_with_names(), file);
    let both = client.tenant("a").tenant("b");
    let blocked = "10.1.0.1 10.2.0.1 a.example http://10.3.0.1 10.3.0.1:8443";
    assert_checks(&both, "10.3.0.1", blocked).await;
    assert_checks(&both.tenant("a").tenant("b"), "10.3.0.1", blocked).await;
    assert_checks(&client.tenant("no table").tenant("b"), "", "10.2.0.1").await;
    let receipt = both.check("https://10.3.0.1").await.unwrap();
    assert_eq!(receipt.tenant.as_deref(), Some("a"));
}

#[tokio::test]
async fn handle_policy_cannot_allow_more() {
    let client = build_client(
        &create_network_with_names(),
        "nat64_prefixes = ['2a00:64::/32']",
    )
    .tenant("a");
    let permissive = parse_policy(
        "allow = ['10.0.0.0/8']
        allow_http = true
        allow_ports = [25, 80, 443]
        allow_for_hosts = { 'lan.example' = ['10.0.0.0/8'] }
        nat64_prefixes = ['fd00::/96', '2a00:64:a00:1::/96']
        skip_refused_addresses = true
        [tenants.a]
        allow = ['10.0.0.0/8']",
    );
    let blocked = "lan.example mixed.example http://a.example a.example:25 [fd00::808:808] \
                   [2a00:64:a00:1::808:808]";
    assert_checks(&client.restrict(permissive.clone()), "a.example", blocked).await;
    assert_checks(&client.narrow(permissive), "a.example", blocked).await;
}

#[tokio::test]
async fn restrict_blocks_interface_address_unless_allowed() {
    let own = Network::CLIENT_ADDRESS.to_string();
    let file = format!("allow = ['{own}']");
    let client = build_client(&create_network_with_names(), &file);
    assert_checks(&client.restrict(parse_policy(&file)), &own, "").await;
    assert_checks(&client.restrict(Policy::default()), PUBLIC_IP, &own).await;
}

#[test]
fn recheck_applies_current_policy_tenant_rules_and_interface_addresses() {
    let (own, lan) = (Network::CLIENT_ADDRESS, [10, 0, 0, 1].into());
    let file = format!("allow = ['{own}']\n[tenants.a]\nallow = ['{lan}']");
    let live = LivePolicy::new(parse_policy(&file));
    let client = Network::new().client().live_policy(&live).build().unwrap();
    let (tenant, target) = (client.tenant("a"), Target::parse(URL).unwrap());
    let refusal = |client: &Client, peer| client.recheck(target.origin(), peer).err();

    let peers = [None, Some(own), Some(lan)];
    let private = Some(Refusal::Range(classify(lan)));
    assert_eq!(peers.map(|peer| refusal(&tenant, peer)), [None; 3]);
    assert_eq!(
        peers.map(|peer| refusal(&client, peer)),
        [None, None, private]
    );
    live.replace(Policy::default());
    let expected = [None, Some(Refusal::OwnAddress), private];
    assert_eq!(peers.map(|peer| refusal(&tenant, peer)), expected);
    live.replace(parse_policy("deny_hosts = ['a.example']"));
    let expected = [Some(Refusal::DeniedHost); 3];
    assert_eq!(peers.map(|peer| refusal(&tenant, peer)), expected);
}

#[tokio::test]
async fn narrow_inherits_allow_rules_and_restrict_does_not() {
    let file = "allow_http = true
        allow_ports = [25, 80, 443, 8443]
        nat64_prefixes = ['2a00:64::/96']
        skip_refused_addresses = true
        [tenants.a]
        allow = ['10.0.0.0/8']";
    let client = build_client(&create_network_with_names(), file).tenant("a");
    let rules = parse_policy("deny = ['45.9.0.1']\n[tenants.a]\ndeny_ports = [8443]");
    let kept = "lan.example http://8.8.8.8 8.8.8.8:25 mixed.example";
    let denied = "a.example [2a00:64::45.9.0.1] 8.8.8.8:8443";
    assert_checks(&client.narrow(rules.clone()), kept, denied).await;
    let restricted = client.restrict(rules);
    assert_checks(&restricted, "8.8.8.8", &format!("{kept} {denied}")).await;

    let listed = client.narrow(parse_policy(
        "allow_hosts = ['lan.example']\nallow_ports = [443]",
    ));
    let listed = listed.narrow(Policy::default());
    assert_checks(&listed, "lan.example", "a.example lan.example:8443").await;
}

#[tokio::test]
async fn replaced_policy_applies_to_existing_handles_and_pooled_connections() {
    let (network, live) = (create_network_with_names(), LivePolicy::default());
    network.serve(parse_ip(PRIVATE_IP), |_| async {
        build_response(200, "ok")
    });
    let client = network.client().live_policy(&live).build().unwrap();
    let bank = client
        .tenant("bank")
        .narrow(parse_policy("deny_ports = [8443]"));
    let get = || bank.get("https://lan.example").send();

    for _ in 0..2 {
        assert_error_kind(get().await, ErrorKind::Blocked);
        live.replace(parse_policy("[tenants.bank]\nallow = ['10.0.0.0/8']"));
        get().await.unwrap();
        assert_checks(&bank, "", "lan.example:8443").await;
        live.replace(Policy::default());
    }
    assert_eq!((network.dials().len(), network.requests().len()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn policy_replaced_during_lookup_applies_to_request() {
    let open = "allow = ['10.0.0.0/8']";
    let host_denied = "allow = ['10.0.0.0/8']\ndeny_hosts = ['a.example']";
    for (before, after, expected) in [
        (open, "", Some(ErrorKind::Blocked)),
        (open, host_denied, Some(ErrorKind::Blocked)),
        ("", open, None),
    ] {
        let (network, live) = (Network::new(), LivePolicy::new(parse_policy(before)));
        network.serve(parse_ip(PRIVATE_IP), |_| async {
            build_response(200, "ok")
        });
        let (lookup_started, lookup_released) = (Arc::new(Notify::new()), Arc::new(Notify::new()));
        let signals = (lookup_started.clone(), lookup_released.clone());
        network.dns_with("a.example", move || {
            let (lookup_started, lookup_released) = signals.clone();
            async move {
                lookup_started.notify_one();
                lookup_released.notified().await;
                Ok(Lookup::new([parse_ip(PRIVATE_IP)], secs(0)))
            }
        });
        let client = network.client().live_policy(&live).build().unwrap();
        let (result, ()) = tokio::join!(client.get(URL).send(), async {
            lookup_started.notified().await;
            live.replace(parse_policy(after));
            lookup_released.notify_one();
        });
        assert_eq!(result.err().map(|error| error.kind()), expected, "{after}");
    }
}

#[tokio::test(start_paused = true)]
async fn denied_host_is_blocked_with_and_without_cached_addresses() {
    let network = create_network_with_names();
    let client = build_client(&network, "");
    let denying = client.narrow(parse_policy("deny_hosts = ['a.example']"));
    assert_checks(&denying, "", "a.example").await;
    assert!(network.lookups().is_empty());
    assert_checks(&client, "a.example", "").await;
    assert_checks(&denying, "", "a.example").await;
}

#[tokio::test]
async fn restricted_handle_uses_replaced_nat64_prefix() {
    let live = LivePolicy::default();
    let client = create_network()
        .client()
        .live_policy(&live)
        .build()
        .unwrap();
    let handle = client.restrict(parse_policy("deny = ['8.8.8.8']"));
    assert_checks(&handle, "[2a00:64::808:808]", "").await;
    live.replace(parse_policy("nat64_prefixes = ['2a00:64::/96']"));
    assert_checks(&handle, "[2a00:64::808:404]", "[2a00:64::808:808]").await;
}

#[test]
fn exceptions_stay_separate_among_10000_tenants_and_hosts() {
    let address = |number: u32| std::net::IpAddr::from((0x0a00_0000 + number).to_be_bytes());
    let mut policy = Policy::default();
    for number in 0..10_000 {
        let (host, network) = (format!("*.h{number}.example"), IpNet::from(address(number)));
        policy = policy.allow_for_hosts([host], [network]).unwrap();
        let table = Policy::default().allow(network);
        policy = policy.tenant(format!("t{number}"), table).unwrap();
    }
    for number in 0..10_000 {
        let tenant = format!("t{}", number + 1);
        let url = Target::parse(&format!("https://x.h{number}.example")).unwrap();
        let judge =
            |offset: u32| policy.judge_for(Some(&tenant), url.origin(), address(number + offset));
        let allowed = [0, 1, 2].map(|offset| judge(offset).is_allowed());
        assert_eq!(allowed, [true, number < 9_999, false]);
    }
}

#[test]
fn parse_error_names_line_and_cause() {
    for (text, line, cause) in [
        ("[tenants.a]\nalow = []", 3, "unknown field `alow`"),
        ("[tenants.a]\nversion = 1", 2, "`version`"),
        (
            "[tenants.a]\nnat64_prefixes = ['fd00::/96']",
            2,
            "top level",
        ),
        (
            "[tenants.a]\n[tenants.a.tenants.b]",
            2,
            "cannot have tenants",
        ),
        ("[tenants.a]\nallow_ports = []", 3, "`allow_ports` is empty"),
        ("[tenants.a]\nallow_hosts = []", 3, "`allow_hosts` is empty"),
        (
            "deny_hosts = [\n'a.com',\n'a.com/',\n]",
            4,
            "not a host rule",
        ),
        ("deny = [\n'10.0.0.1',\n'10.0.0.1/8',\n]", 4, "ambiguous"),
        ("nat64_prefixes = ['fd00::/95']", 2, "not a NAT64 prefix"),
        ("version = 2", 2, "version 2"),
        (
            "[allow_for_hosts]\n'*' = ['10.0.0.1']",
            3,
            "not a host rule",
        ),
        (
            "[allow_for_hosts]\n'a.com' = ['lan']",
            3,
            "not an IP address",
        ),
        ("[allow_for_hosts]\na.com = ['10.0.0.1']", 3, "in quotes"),
        ("deny = [1]", 2, "expected a string"),
        ("tenants = 1", 2, "expected a table whose keys are names"),
    ] {
        let error = toml::from_str::<Policy>(&format!("# rules\n{text}")).unwrap_err();
        let (error, line) = (error.to_string(), format!("line {line},"));
        assert!(error.contains(&line) && error.contains(cause), "{error}");
    }
}

#[test]
fn ineffective_rules_are_rejected() {
    for key in ["allow_http", "allow_loopback", "skip_refused_addresses"] {
        let load = |top| toml::from_str::<Policy>(&format!("{key}={top}\ntenants.a.{key}=false"));
        assert!(load(false).is_ok());
        let error = load(true).unwrap_err().to_string();
        assert!(
            error.contains(&format!("\"a\": `{key} = false`")),
            "{error}"
        );
    }

    let twice = r#"{"tenants": {"a": {"deny": ["8.8.8.8"]}, "a": {}}}"#;
    let error = serde_json::from_str::<Policy>(twice).unwrap_err();
    assert!(error.to_string().contains("given twice"), "{error}");
    for table in ["nat64_prefixes = ['fd00::/96']", "[tenants.b]"] {
        assert!(Policy::default().tenant("a", parse_policy(table)).is_err());
    }
}

#[test]
fn remedy_suggests_host_and_tenant_exceptions() {
    let remedy = Refusal::Range(classify(parse_ip(PRIVATE_IP))).remedy();
    assert!(remedy.contains("`allow_for_hosts`") && remedy.contains("`[tenants.NAME]`"));
}

/// The file that 0.1.0's policy page shows. Its text and these verdicts must never change.
#[tokio::test]
async fn documented_0_1_0_file_keeps_its_verdicts() {
    let file = r#"
version = 1                          # optional
allow = ["10.20.0.0/16"]             # opens networks that are not public
deny = ["10.20.9.0/24", "45.9.0.7"]  # wins over everything
allow_http = false
allow_loopback = false               # opens 127.0.0.0/8 and ::1
allow_hosts = ["*.example.com"]      # if set, the only hosts; each still needs an allowed address
deny_hosts = ["admin.example.com"]
allow_ports = [443, 8443]            # if set, the only ports; otherwise any but the Fetch standard's bad ports
deny_ports = [9200]
nat64_prefixes = ["2a00:64::/96"]
skip_refused_addresses = false       # if true, a name's allowed addresses are dialled despite its refused ones
"#;
    let denied = |network: &str| Some(Refusal::DeniedNetwork(network.parse().unwrap()));
    let range = |address| Some(Refusal::Range(classify(parse_ip(address))));
    let (network, url) = (Network::new(), "https://a.example.com");
    let client = build_client(&network, file);
    for (url, addresses, refusal) in [
        (url, "45.9.0.1 10.20.1.1 2a00:64::a14:101", None),
        ("https://a.example.com:8443", PUBLIC_IP, None),
        (url, "10.20.9.1", denied("10.20.9.0/24")),
        (url, "2a00:64::45.9.0.7", denied("45.9.0.7/32")),
        (url, "45.9.0.1 10.21.0.1", range("10.21.0.1")),
        (url, "127.0.0.1", range("127.0.0.1")),
        (url, "2a00:64::a9fe:a9fe", range("169.254.169.254")),
        (
            "http://a.example.com:443",
            PUBLIC_IP,
            Some(Refusal::PlainHttp),
        ),
        (
            "https://a.example.com:444",
            PUBLIC_IP,
            Some(Refusal::Port(444)),
        ),
        (
            "https://admin.example.com",
            PUBLIC_IP,
            Some(Refusal::DeniedHost),
        ),
        (
            "https://example.com",
            PUBLIC_IP,
            Some(Refusal::UnlistedHost),
        ),
    ] {
        network.dns("a.example.com", addresses.split(' ').map(parse_ip));
        for handle in [&client, &client.tenant("acme")] {
            let outcome = handle.check(url).await.map(drop);
            let expected = refusal.map_or(Ok(()), |refusal| Err(Some(refusal)));
            assert_eq!(outcome.map_err(|error| error.refusal()), expected, "{url}");
        }
    }
}
