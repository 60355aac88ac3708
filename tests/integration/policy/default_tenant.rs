//! `[default_tenant]`, and the check that every tenant matches a table.

use egress_guard::{Policy, Refusal, Target};

use crate::support::*;

const RESTRICTIONS: [&str; 7] = [
    "allow_hosts = ['a.example']",
    "allow_ports = [443]",
    "deny = ['45.9.0.0/16']",
    "deny_hosts = ['a.example']",
    "deny_hosts = ['*.example']",
    "deny_hosts = ['45.9.0.1']",
    "deny_ports = [8443]",
];

#[test]
fn default_tenant_applies_only_to_tenants_without_table() {
    let file = "[default_tenant]
        allow_hosts = ['b.example']
        allow = ['10.0.0.0/8', '169.254.0.0/16']
        [tenants.bank]";
    let rules =
        parse_policy("allow_hosts = ['b.example']\nallow = ['10.0.0.0/8', '169.254.0.0/16']");
    let built = Policy::default().default_tenant(rules).unwrap();
    let built = built.tenant("bank", Policy::default()).unwrap();
    let target = Target::parse("https://a.example").unwrap();

    for policy in [parse_policy(file), built] {
        for (tenant, uses_default) in [
            (Some("acme"), true),
            (Some("Bank"), true),
            (Some("bank"), false),
            (None, false),
        ] {
            let refusal = policy.judge_origin_for(tenant, target.origin()).err();
            assert_eq!(refusal, uses_default.then_some(Refusal::UnlistedHost));
            let is_allowed = |address| {
                policy
                    .judge_for(tenant, target.origin(), parse_ip(address))
                    .is_allowed()
            };
            assert_eq!(is_allowed(PRIVATE_IP), uses_default, "{tenant:?}");
            assert!(!is_allowed("169.254.169.254"));
        }
    }
}

#[test]
fn default_tenant_applies_in_narrowed_and_restricted_handles() {
    let rules = parse_policy("[default_tenant]\ndeny_hosts = ['a.example']\n[tenants.bank]");
    let client = create_network().client().build().unwrap();
    let target = Target::parse("https://a.example").unwrap();
    for handle in [client.narrow(rules.clone()), client.restrict(rules)] {
        let handles = [
            handle.tenant("bank"),
            handle.tenant("acme"),
            handle.tenant("bank").tenant("acme"),
        ];
        let results = handles.map(|handle| handle.recheck(target.origin(), None).is_ok());
        assert_eq!(results, [true, false, false]);
    }
}

#[test]
fn invalid_default_tenant_is_rejected() {
    for (file, cause) in [
        ("[default_tenant]\nalow = []", "unknown field `alow`"),
        ("[default_tenant]\nversion = 1", "`version`"),
        (
            "[default_tenant]\nnat64_prefixes = ['fd00::/96']",
            "top level",
        ),
        ("[default_tenant.tenants.a]", "cannot have tenants"),
        ("[tenants.a.default_tenant]", "cannot have tenants"),
        (
            "allow_http = true\n[default_tenant]\nallow_http = false",
            "default_tenant: `allow_http = false`",
        ),
    ] {
        let error = toml::from_str::<Policy>(file).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let policy = parse_policy("[default_tenant]");
    assert!(policy.default_tenant(Policy::default()).is_err());
}

#[test]
fn coverage_check_rejects_tenant_outside_restricting_tables() {
    for restriction in RESTRICTIONS {
        let file = format!("[tenants.bank]\n[tenants.agent]\n{restriction}\n");
        let policy = parse_policy(&file);
        policy
            .check_tenant_coverage([Some("agent"), Some("bank")])
            .unwrap();
        let result = policy.check_tenant_coverage([Some("agent"), Some("Agent")]);
        assert!(result.unwrap_err().to_string().contains(r#""Agent""#));

        let with_default = parse_policy(&format!("{file}[default_tenant]"));
        let only_default = parse_policy(&format!("[default_tenant]\n{restriction}"));
        for policy in [&with_default, &only_default] {
            policy.check_tenant_coverage([Some("Agent")]).unwrap();
        }
        for policy in [policy, with_default, only_default] {
            assert!(
                policy.check_tenant_coverage([None]).is_err(),
                "{restriction}"
            );
        }
    }
}

#[test]
fn coverage_check_ignores_top_level_restrictions_and_allow_rules() {
    for restriction in RESTRICTIONS {
        let file =
            format!("{restriction}\n[tenants.bank]\nallow = ['10.0.0.0/8']\nallow_http = true");
        parse_policy(&file)
            .check_tenant_coverage([None, Some("acme")])
            .unwrap();
    }
}

fn parse_policy(file: &str) -> Policy {
    toml::from_str(file).unwrap()
}
