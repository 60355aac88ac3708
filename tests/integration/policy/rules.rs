//! The address table, the rules, and the policy file.

use egress_guard::{AddressRange, Class, Policy, Refusal, Target, classify, parse_network};

use crate::support::*;

fn parse_ip_net(text: &str) -> egress_guard::IpNet {
    text.parse().unwrap()
}

#[track_caller]
fn assert_addresses(policy: &Policy, allowed: &str, refused: &str) {
    for (addresses, expected) in [(allowed, true), (refused, false)] {
        for address in addresses.split_whitespace() {
            assert_eq!(
                policy.judge(parse_ip(address)).is_allowed(),
                expected,
                "{address}"
            );
        }
    }
}

fn judge_url(policy: &Policy, url: &str) -> Result<(), Refusal> {
    policy.judge_origin(Target::parse(url).unwrap().origin())
}

fn parse_policy(file: &str) -> Result<Policy, String> {
    toml::from_str(file).map_err(|error| error.to_string())
}

#[test]
fn commonly_misclassified_addresses_get_correct_verdict() {
    assert_addresses(
        &Policy::default(),
        "100.128.0.1 192.0.78.1 172.32.0.1 168.63.129.17 64:ff9b::808:808 ::ffff:8.8.8.8 2410::1",
        "239.1.2.3 febf::1 168.63.129.16 0.0.0.1 100.64.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 \
         64:ff9b:1::1 2002:a00:1:: 2002:808:808:: 5f00::1 198.18.0.1 ::8.8.8.8 2a00::5efe:a00:1",
    );
}

#[test]
fn loopback_deny_rule_covers_unspecified_address() {
    let open = || {
        Policy::default()
            .allow(parse_ip_net("0.0.0.0/0"))
            .allow(parse_ip_net("::/0"))
    };
    let (v4, v6) = ("0.0.0.0 ::ffff:0.0.0.0", "::");
    assert_addresses(&open().deny(parse_ip_net("127.0.0.0/8")), v6, v4);
    assert_addresses(&open().deny(parse_ip_net("::1/128")), v4, v6);
    assert_addresses(&open().deny_hosts(["127.0.0.1"]).unwrap(), "0.0.0.1", v4);
}

#[test]
fn cloud_internal_ranges_are_blocked() {
    for (inside, adjacent) in [
        (
            "34.118.224.0 34.118.239.255 ::ffff:34.118.224.0 ::ffff:34.118.239.255",
            "34.118.223.255 34.118.240.0",
        ),
        (
            "2600:2d00:0:4:: 2600:2d00:0:4:ffff:ffff:ffff:ffff",
            "2600:2d00:0:3:ffff:ffff:ffff:ffff 2600:2d00:0:5::",
        ),
        (
            "129.224.0.0 129.224.127.255 ::ffff:129.224.0.0 ::ffff:129.224.127.255",
            "129.223.255.255 129.224.128.0",
        ),
        (
            "183.60.82.98 183.60.83.19 ::ffff:183.60.82.98 ::ffff:183.60.83.19",
            "183.60.82.97 183.60.82.99 183.60.83.18 183.60.83.20",
        ),
    ] {
        assert_addresses(&Policy::default(), adjacent, inside);
        for address in inside.split_whitespace() {
            let class = classify(parse_ip(address)).class();
            assert_eq!(class, Class::CloudInternal, "{address}");
        }
    }
}

#[test]
fn classify_returns_most_specific_range() {
    for (address, expected) in [
        ("8.8.8.8", "public 0.0.0.0/0 (all other IPv4, RFC 791)"),
        (
            "169.254.1.1",
            "link_local 169.254.0.0/16 (link-local, RFC 3927)",
        ),
        (
            "64:ff9b::a83f:8110",
            "metadata 168.63.129.16/32 (WireServer, Azure)",
        ),
        (
            "2002:a83f:8110::",
            "metadata 168.63.129.16/32 (WireServer, Azure)",
        ),
        ("2002:a00:1::", "transition 2002::/16 (6to4, RFC 3056)"),
        (
            "2a00::5efe:808:808",
            "public 2000::/3 (global unicast, RFC 4291)",
        ),
        (
            "2a00::5efe:a00:1",
            "private 10.0.0.0/8 (private use, RFC 1918)",
        ),
        ("::1", "loopback ::1/128 (loopback, RFC 4291)"),
    ] {
        assert_eq!(format!("{:?}", classify(parse_ip(address))), expected);
    }
}

#[test]
fn table_has_no_shadowed_row() {
    let rows: Vec<_> = AddressRange::all().collect();
    assert_eq!(rows.len(), 82);
    for (index, row) in rows.iter().enumerate() {
        assert_eq!(row.network(), row.network().trunc());
        assert!(
            row.to_string()
                .ends_with(&format!("({}, {})", row.name(), row.source()))
        );
        let hides = |earlier: &&AddressRange| earlier.network().contains(&row.network());
        assert!(!rows[..index].iter().any(hides), "{row}");
    }
}

#[test]
fn precedence_is_deny_metadata_allow_class() {
    let policy = Policy::default()
        .allow(parse_ip_net("0.0.0.0/0"))
        .deny(parse_ip_net("169.254.170.0/24"));
    let refusal = |address| policy.judge(parse_ip(address)).refusal;
    assert_eq!(
        refusal("169.254.170.2"),
        Some(Refusal::DeniedNetwork(parse_ip_net("169.254.170.0/24")))
    );
    assert_eq!(
        refusal("169.254.169.254"),
        Some(Refusal::Range(classify(parse_ip("169.254.169.254"))))
    );
    assert_eq!(refusal("169.254.1.1"), None);
    assert_eq!(
        policy.judge(parse_ip("169.254.1.1")).range.class(),
        Class::LinkLocal
    );
    assert_eq!(
        policy.judge(parse_ip("2a00::5efe:a9fe:a9fe")).range.class(),
        Class::Metadata
    );
}

#[test]
fn tunnel_address_reports_strictest_refusal() {
    let policy = Policy::default().deny(parse_ip_net("8.8.8.8/32"));
    let range = |address| Refusal::Range(classify(parse_ip(address)));
    for (address, refusal) in [
        (
            "2002:808:808::",
            Refusal::DeniedNetwork(parse_ip_net("8.8.8.8/32")),
        ),
        ("2002:a9fe:a9fe::", range("169.254.169.254")),
        ("2002:a00:1::", range("2002:101:101::")),
    ] {
        assert_eq!(policy.judge(parse_ip(address)).refusal, Some(refusal));
    }
}

#[test]
fn allow_rule_covers_only_its_network() {
    let policy = Policy::default().allow(parse_ip_net("198.18.0.0/15"));
    assert_addresses(
        &policy,
        "198.19.0.1 ::ffff:198.18.0.1",
        "10.0.0.1 127.0.0.1",
    );
    let policy = Policy::default().allow_loopback();
    assert_addresses(
        &policy,
        "127.0.0.1 127.255.0.1 ::1",
        "0.0.0.0 :: 10.0.0.1 ::127.0.0.1",
    );
}

#[test]
fn ipv6_allow_rule_excludes_embedded_ipv4() {
    assert_addresses(
        &Policy::default()
            .allow(parse_ip_net("::/0"))
            .allow(parse_ip_net("::ffff:0:0/96")),
        "fd00::1 ::2 2002:808:808:: 2001::f7f7:f7f7 64:ff9b:1::808:808",
        "10.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::f5ff:fffe ::10.0.0.1 \
         ::ffff:0:10.0.0.1 64:ff9b:1::a00:1 fd00::5efe:a00:1 fd00::300:5efe:a00:1",
    );
}

#[test]
fn deny_rule_covers_embedded_forms() {
    for rule in ["8.8.8.0/24", "::ffff:8.8.8.0/120"] {
        let refused = "8.8.8.8 ::ffff:8.8.8.8 64:ff9b::808:808 2a00::5efe:808:808";
        assert_addresses(
            &Policy::default().deny(parse_ip_net(rule)),
            "8.8.9.8",
            refused,
        );
    }
    let wrappers = Policy::default()
        .deny(parse_ip_net("::ffff:0:0/96"))
        .deny(parse_ip_net("64:ff9b::/96"));
    assert_addresses(&wrappers, "8.8.8.8", "::ffff:8.8.8.8 64:ff9b::808:808");
}

#[test]
fn nat64_prefix_is_decoded_at_every_length() {
    // 10.2.3.4 in each layout of RFC 6052.
    for (prefix, address) in [
        ("2a00:1::/32", "2a00:1:a02:304::"),
        ("2a00:1:100::/40", "2a00:1:10a:203:4::"),
        ("2a00:1:122::/48", "2a00:1:122:a02:3:400::"),
        ("2a00:1:122:300::/56", "2a00:1:122:30a:2:304::"),
        ("2a00:1:122:344::/64", "2a00:1:122:344:a:203:400:0"),
        ("2a00:1:122:344::/96", "2a00:1:122:344::a02:304"),
    ] {
        assert_addresses(&Policy::default(), address, "");
        let policy = Policy::default()
            .nat64_prefix(parse_ip_net("2a00:1::/32"))
            .unwrap();
        let policy = policy.nat64_prefix(parse_ip_net(prefix)).unwrap();
        assert_addresses(&policy, "2a00:2::a02:304", address);
        assert_addresses(&policy.allow(parse_ip_net("10.2.3.4/32")), address, "");
    }

    let over_metadata = Policy::default()
        .nat64_prefix(parse_ip_net("fd00:ec2::/96"))
        .unwrap();
    assert_addresses(
        &over_metadata.allow(parse_ip_net("0.0.0.0/0")),
        "fd00:ec2::1",
        "fd00:ec2::254",
    );
    for prefix in ["2a00::/95", "10.0.0.0/32"] {
        let error = Policy::default()
            .nat64_prefix(parse_ip_net(prefix))
            .unwrap_err();
        assert!(error.to_string().contains(prefix));
    }
}

#[test]
fn host_rules_ignore_case_and_trailing_dot_and_only_restrict() {
    let policy = Policy::default()
        .allow_hosts([" *.Bücher.Example. "])
        .unwrap();
    let others = [
        "API.example.com",
        "8.8.8.8",
        "[2a00::1]",
        "::ffff:1.1.1.1",
        "metadata.goog",
    ];
    let policy = policy.allow_hosts(others).unwrap();
    let policy = policy.deny_hosts(["bad.bücher.example"]).unwrap();
    for (host, expected) in [
        ("api.example.com.", Ok(())),
        ("a.b.xn--bcher-kva.example", Ok(())),
        ("0x8.8.8.8", Ok(())),
        ("[2a00:0::1]", Ok(())),
        ("[::ffff:1.1.1.1]", Ok(())),
        ("bücher.example", Err(Refusal::UnlistedHost)),
        ("xapi.example.com", Err(Refusal::UnlistedHost)),
        ("x.api.example.com", Err(Refusal::UnlistedHost)),
        ("8.8.4.4", Err(Refusal::UnlistedHost)),
        ("BAD.bücher.example.", Err(Refusal::DeniedHost)),
        ("metadata.goog", Err(Refusal::MetadataHost)),
    ] {
        assert_eq!(
            judge_url(&policy, &format!("https://{host}")),
            expected,
            "{host}"
        );
    }

    let empty_allowlist = Policy::default().allow_hosts([""; 0]).unwrap();
    assert_eq!(judge_url(&empty_allowlist, URL), Err(Refusal::UnlistedHost));
    let subdomains = Policy::default().deny_hosts(["*.corp.example"]).unwrap();
    assert!(judge_url(&subdomains, "https://a.corp.example").is_err());
    assert!(judge_url(&subdomains, "https://notcorp.example").is_ok());
    assert_addresses(
        &Policy::default().deny_hosts(["8.8.8.8"]).unwrap(),
        "",
        "8.8.8.8",
    );
    for rule in ["", "*", "https://a.com", "*.[::1]"] {
        let error = Policy::default().deny_hosts([rule]).unwrap_err();
        assert!(error.to_string().contains(&format!("{rule:?}")));
    }
}

#[test]
fn allow_ports_replaces_bad_ports_and_deny_ports_overrides_it() {
    let open = |policy: &Policy| -> Vec<u16> {
        let ports = [0, 22, 25, 443, 8443, 10080, 65535].into_iter();
        ports
            .filter(|port| judge_url(policy, &format!("https://a.example:{port}")).is_ok())
            .collect()
    };
    assert_eq!(open(&Policy::default()), [443, 8443, 65535]);
    assert_eq!(open(&Policy::default().deny_ports([8443])), [443, 65535]);
    let listed = Policy::default().allow_ports([25, 443]).allow_ports([8443]);
    assert_eq!(open(&listed.deny_ports([443])), [25, 8443]);
}

#[test]
fn each_refusal_has_specific_remedy() {
    let range = |address| Refusal::Range(classify(parse_ip(address)));
    for (refusal, remedy) in [
        (Refusal::PlainHttp, "`allow_http`"),
        (Refusal::Port(25), "`allow_ports`"),
        (Refusal::DeniedHost, "deny rule"),
        (Refusal::Predicate, "`deny_if`"),
        (Refusal::UnlistedHost, "`allow_hosts`"),
        (Refusal::MetadataHost, "none"),
        (range("169.254.169.254"), "none"),
        (range("127.0.0.1"), "`allow_loopback`"),
        (range("10.0.0.1"), "`allow`"),
    ] {
        assert!(refusal.remedy().contains(remedy), "{refusal}");
    }
}

#[test]
fn parse_network_accepts_common_notations() {
    for (text, network) in [
        (" 10.0.0.0 / 8 ", "10.0.0.0/8"),
        ("10.1.2.3", "10.1.2.3/32"),
        ("FD00::/8", "fd00::/8"),
    ] {
        assert_eq!(parse_network(text).unwrap(), parse_ip_net(network));
    }
    for text in [
        "10.0.0/8",
        "010.0.0.0/8",
        "10.0.0.0/33",
        "10.1.2.3/8",
        "example.com",
        "",
    ] {
        let error = parse_network(text).unwrap_err();
        assert!(error.to_string().contains(&format!("{text:?}")));
    }
}

/// Version 1 of the format. Later releases must go on reading this text, to the same effect.
#[test]
fn version_1_file_applies_every_setting() {
    let policy = parse_policy(
        r#"version = 1
        allow_http = true
        allow_loopback = true
        allow = ["10.1.0.0/16"]
        deny = ["10.1.9.9"]
        allow_hosts = ["*.example"]
        deny_hosts = ["bad.example"]
        allow_ports = [80, 81]
        deny_ports = [81]
        nat64_prefixes = ["2a00:64::/96"]
        skip_refused_addresses = true"#,
    );
    let policy = policy.unwrap();
    assert_addresses(&policy, "::1 10.1.0.1", "10.1.9.9 2a00:64::a00:1");
    assert_eq!(judge_url(&policy, "http://a.example"), Ok(()));
    assert_eq!(
        judge_url(&policy, "http://a.com"),
        Err(Refusal::UnlistedHost)
    );
    assert_eq!(
        judge_url(&policy, "http://bad.example"),
        Err(Refusal::DeniedHost)
    );
    assert_eq!(
        judge_url(&policy, "http://a.example:81"),
        Err(Refusal::Port(81))
    );
    assert_eq!(
        judge_url(&policy, "https://a.example"),
        Err(Refusal::Port(443))
    );

    let network = create_network();
    network.dns("a.example", [parse_ip(PUBLIC_IP), parse_ip(PRIVATE_IP)]);
    let client = network.client().policy(policy).build().unwrap();
    block_on_paused(client.check("http://a.example")).unwrap();
}

#[test]
fn empty_document_is_default_policy_and_errors_name_cause() {
    assert_eq!(
        format!("{:?}", parse_policy("").unwrap()),
        format!("{:?}", Policy::default())
    );
    for (file, cause) in [
        ("alow = []", "unknown field `alow`"),
        (r#"deny = ["10.0.0.0/88"]"#, r#""10.0.0.0/88" is not"#),
        (
            r#"deny_hosts = ["https://a.com"]"#,
            r#""https://a.com" is not"#,
        ),
        ("allow_hosts = []", "`allow_hosts` is empty"),
        ("allow_ports = []", "`allow_ports` is empty"),
        ("version = 2", "version 2"),
    ] {
        let error = parse_policy(file).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
