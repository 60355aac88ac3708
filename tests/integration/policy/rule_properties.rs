//! Properties of generated policy files that use every form of rule.

use std::net::IpAddr;

use egress_guard::{Origin, Policy, Target};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::support::{create_proptest_config, oracle, parse_ip};

const PORTS: [u16; 3] = [80, 443, 8443];
const HOSTS: [&str; 6] = [
    "a.com",
    "b.a.com",
    "ab.b.a.com",
    "[fd00::8]",
    "10.0.0.8",
    "metadata.goog",
];
const HOST_RULES: [&str; 10] = [
    "a.com",
    ".a.com",
    "*.com",
    "a*.*.a.com",
    "*b*.a.com",
    ".b*.a.com",
    "[fd00::8]",
    "10.0.0.8",
    ".goog",
    "169.254.169.254",
];
const NETWORKS: [&str; 9] = [
    "0.0.0.0/0",
    "[::/0]",
    "10.0.0.0/8",
    "10.0.0.8",
    "[fd00::8]",
    "45.9.0.0/16",
    "169.254.169.254",
    "[::ffff:10.0.0.0/104]",
    "[::ffff:0:0/96]",
];
const ADDRESSES: [&str; 7] = [
    "10.0.0.8",
    "10.0.0.9",
    "fd00::8",
    "45.9.0.1",
    "127.0.0.1",
    "::ffff:45.9.0.1",
    "2a00:64::a00:8",
];
const TENANTS: [Option<&str>; 3] = [None, Some("a"), Some("other")];

fn arbitrary_rule(choices: &'static [&'static str]) -> impl Strategy<Value = String> {
    (select(choices), prop::option::of(select(&PORTS[..]))).prop_map(|(rule, port)| match port {
        Some(port) => format!("{rule}:{port}"),
        None => rule.to_owned(),
    })
}

fn arbitrary_table() -> impl Strategy<Value = Value> {
    let hosts = |count| vec(arbitrary_rule(&HOST_RULES), count);
    let networks = |count| vec(arbitrary_rule(&NETWORKS), count);
    let ports = |count| vec(select(&PORTS[..]), count);
    let flag = || prop::option::of(Just(true));
    (
        (networks(0..4), networks(0..2), hosts(0..2), hosts(0..3)),
        btree_map(arbitrary_rule(&HOST_RULES), networks(0..3), 0..3),
        (
            prop::option::of(hosts(1..5)),
            prop::option::of(ports(1..4)),
            ports(0..2),
        ),
        (flag(), flag(), flag()),
    )
        .prop_map(|(rules, exceptions, lists, flags)| {
            json!({
                "allow": rules.0, "deny": rules.1, "deny_hosts": rules.2,
                "allow_http_for_hosts": rules.3, "allow_for_hosts": exceptions,
                "allow_hosts": lists.0, "allow_ports": lists.1, "deny_ports": lists.2,
                "allow_http": flags.0, "allow_loopback": flags.1, "skip_refused_addresses": flags.2,
            })
        })
}

fn arbitrary_file() -> impl Strategy<Value = Value> {
    let tables = (
        arbitrary_table(),
        arbitrary_table(),
        prop::option::of(arbitrary_table()),
    );
    (tables, vec(Just("2a00:64::/96"), 0..2)).prop_map(|((mut file, tenant, default), nat64)| {
        file["tenants"] = json!({ "a": tenant });
        file["default_tenant"] = json!(default);
        file["nat64_prefixes"] = json!(nat64);
        file
    })
}

fn parse_origin(url: &str) -> Origin {
    Target::parse(url).unwrap().origin().clone()
}

/// Every pair of a tenant and an origin.
fn list_requests() -> Vec<(Option<&'static str>, Origin)> {
    let authorities = HOSTS
        .iter()
        .flat_map(|host| PORTS.map(|port| format!("{host}:{port}")));
    let urls = authorities.flat_map(|it| [format!("http://{it}"), format!("https://{it}")]);
    Vec::from_iter(urls.flat_map(|url| TENANTS.map(|tenant| (tenant, parse_origin(&url)))))
}

fn list_address_forms(address: &str) -> Vec<IpAddr> {
    match parse_ip(address) {
        IpAddr::V4(address) => oracle::list_embedded_forms(address).to_vec(),
        address => vec![address],
    }
}

/// A backtracking matcher, as the reference for one label.
fn matches_label(pattern: &str, label: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == label,
        Some((prefix, rest)) => label
            .strip_prefix(prefix)
            .is_some_and(|tail| (0..=tail.len()).any(|skip| matches_label(rest, &tail[skip..]))),
    }
}

fn matches_rule(rule: &str, name: &str) -> bool {
    let (pattern, extra_labels) = match rule.split_once('.') {
        Some(("*", pattern)) => (pattern, 1..usize::MAX),
        Some(("", pattern)) => (pattern, 0..usize::MAX),
        _ => (rule, 0..1),
    };
    let extra_count = name
        .split('.')
        .count()
        .checked_sub(pattern.split('.').count());
    let mut pairs = pattern.rsplit('.').zip(name.rsplit('.'));
    extra_count.is_some_and(|count| extra_labels.contains(&count))
        && pairs.all(|(pattern, label)| matches_label(pattern, label))
}

proptest! {
    #![proptest_config(create_proptest_config(64, "proptest-regressions/rule_properties.txt"))]

    #[test]
    fn no_rule_form_opens_metadata_or_denied_address(
        mut file in arbitrary_file(),
        denied in select(&ADDRESSES[..5]),
        denied_port in prop::option::of(select(&PORTS[..])),
        metadata in select(&oracle::METADATA[..]),
    ) {
        let rule = denied_port.map_or(denied.to_owned(), |port| format!("[{denied}]:{port}"));
        file["deny"] = json!([rule]);
        let policy: Policy = serde_json::from_value(file).unwrap();
        for (tenant, origin) in list_requests() {
            let mut blocked = [metadata, "169.254.169.254"].map(list_address_forms).concat();
            if denied_port.is_none_or(|port| port == origin.port()) {
                blocked.extend(list_address_forms(denied));
            }
            for address in blocked {
                let verdict = policy.judge_for(tenant, &origin, address);
                prop_assert!(!verdict.is_allowed(), "{address} for {origin}");
            }
            let is_allowed = policy.judge_origin_for(tenant, &origin).is_ok();
            prop_assert!(!(is_allowed && origin.host() == "metadata.goog"));
        }
    }

    #[test]
    fn serialized_policy_gives_same_verdicts(file in arbitrary_file()) {
        let policy: Policy = serde_json::from_value(file.clone()).unwrap();
        let text = toml::to_string(&policy).unwrap();
        let reloaded: Policy = toml::from_str(&text).unwrap();
        let serialized = serde_json::to_value(&reloaded).unwrap();
        let reloaded: Policy = serde_json::from_value(serialized.clone()).unwrap();
        prop_assert_eq!(toml::to_string(&reloaded).unwrap(), text);
        let key = "skip_refused_addresses";
        prop_assert_eq!(&serialized[key], &file[key]);
        for (tenant, origin) in list_requests() {
            let judge_all = |policy: &Policy| (
                policy.judge_origin_for(tenant, &origin),
                ADDRESSES.map(|address| policy.judge_for(tenant, &origin, parse_ip(address))),
            );
            prop_assert_eq!(judge_all(&reloaded), judge_all(&policy));
        }
    }

    #[test]
    fn wildcard_rules_agree_with_reference_matcher(
        rules in vec(r"(\*\.|\.\*?[ab]\.|)((\*|\*?([ab]\*?){1,3})\.){1,2}com", 1..5),
        names in vec(r"([ab]{1,3}\.){1,4}com", 50),
    ) {
        let policy = Policy::default().deny_hosts(&rules).unwrap();
        for name in names {
            let is_denied = policy.judge_origin(&parse_origin(&format!("https://{name}"))).is_err();
            let expected = rules.iter().any(|rule| matches_rule(rule, &name));
            prop_assert_eq!(is_denied, expected, "{}", name);
        }
    }
}
