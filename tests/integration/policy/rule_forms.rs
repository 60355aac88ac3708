//! Leading dots, wildcards, ports, plain http for named hosts, and the application's predicate.

use std::net::IpAddr;

use egress_guard::{ErrorKind, Origin, Policy, Redirects, Refusal, Retry, Target};

use crate::support::*;

fn parse_policy(file: &str) -> Policy {
    toml::from_str(file).unwrap()
}

fn parse_origin(target: &str) -> Origin {
    let scheme = if target.contains("//") {
        ""
    } else {
        "https://"
    };
    let target = Target::parse(&format!("{scheme}{target}")).unwrap();
    target.origin().clone()
}

/// A name is judged as if it resolved to [`PUBLIC_IP`].
#[track_caller]
fn assert_targets(policy: &Policy, tenant: Option<&str>, allowed: &str, blocked: &str) {
    for (targets, expected) in [(allowed, true), (blocked, false)] {
        for target in targets.split_whitespace() {
            let origin = parse_origin(target);
            let address = origin.host().parse().unwrap_or(parse_ip(PUBLIC_IP));
            let is_allowed = policy.judge_origin_for(tenant, &origin).is_ok()
                && policy.judge_for(tenant, &origin, address).is_allowed();
            assert_eq!(is_allowed, expected, "{target} under {policy:?}");
        }
    }
}

#[test]
fn host_rule_matches_same_hosts_in_allowlist_and_denylist() {
    for (rule, matching, others) in [
        (
            ".A.com.",
            "a.com x.a.com x.y.a.com.",
            "xa.com a.com.b.com com",
        ),
        (
            ".bücher.example",
            "bücher.example a.bücher.example",
            "bucher.example",
        ),
        (
            "q.*.a.com",
            "q.eu-1.a.com",
            "q.a.com q.x.y.a.com x.q.y.a.com xq.y.a.com",
        ),
        (
            "api*.a.com",
            "api.a.com API-2.a.com",
            "xapi.a.com api.x.a.com x.api.a.com",
        ),
        (
            "*-db.a.com",
            "x-db.a.com x-db-db.a.com",
            "db.a.com y.x-db.a.com",
        ),
        (
            "*log*.a.com",
            "log.a.com xloglogx.a.com",
            "lo.g.a.com log.x.a.com x.log.a.com",
        ),
        ("*.*.a.com", "x.y.a.com w.x.y.a.com", "x.a.com a.com"),
        (".s3*.a.com", "s3.a.com b.c.s3-eu.a.com", "bs3.a.com a.com"),
        ("db*.internal", "db1.internal", "web.internal"),
        ("a*.bücher.example", "ab.bücher.example", "b.bücher.example"),
        ("a.com:8443", "a.com:8443 a.com.:8443", "a.com x.a.com:8443"),
        (" .a.com:443 ", "a.com x.a.com", "a.com:8443 x.a.com:8443"),
        ("a*.b.com:81", "ab.b.com:81", "ab.b.com"),
        ("45.9.9.9:8443", "45.9.9.9:8443", "45.9.9.9"),
        ("[2a00::1]:8443", "[2a00:0::1]:8443", "[2a00::1]"),
        ("2a00::1:8443", "[2a00::1:8443]", "[2a00::1]:8443"),
    ] {
        let allowlist = parse_policy(&format!("allow_hosts = [{rule:?}]"));
        assert_targets(&allowlist, None, matching, others);
        let denylist = parse_policy(&format!("deny_hosts = [{rule:?}]"));
        assert_targets(&denylist, None, others, matching);
    }
}

#[test]
fn malformed_host_rule_is_rejected_by_name() {
    let rules = ". *. ..a.com .*.a.com **.a.com a**.b.com a.* a.c* 10.0.0.* *.10.0.0.1 .10.0.0.1 \
                 bü*.a.com xn--*.a.com a?.b.com a.com: a.com:0 a.com:65536 a.com:* a.com:80:81 \
                 :443 *:443 a.com:443/ 0x7f.1 \u{ff0a}.a.com";
    for rule in rules.split(' ') {
        let error = Policy::default().deny_hosts([rule]).expect_err(rule);
        assert!(error.to_string().contains(&format!("{rule:?}")), "{error}");
    }
}

#[test]
fn wildcard_in_registrable_domain_can_only_deny() {
    for rule in ["*shop.com", "login.*.com", ".shop*.com:443"] {
        for file in [
            format!("allow_hosts = [{rule:?}]"),
            format!("allow_http_for_hosts = [{rule:?}]"),
            format!("allow_for_hosts = {{ {rule:?} = ['10.0.0.1'] }}"),
        ] {
            let error = toml::from_str::<Policy>(&file).unwrap_err().to_string();
            assert!(error.contains("anyone can register"), "{error}");
        }
    }
    let policy = parse_policy("deny_hosts = ['*shop.com']");
    assert_targets(&policy, None, "shops.com", "myshop.com");
}

#[test]
fn network_rule_with_port_applies_to_that_port_only() {
    let policy = parse_policy(
        "allow = ['10.0.0.8:9443', '[fd00::8]:9443', '10.1.0.0/16:443', 'fd01::/16:443', \
                  '10.2.0.0/16', '0.0.0.0:81', '10.3.0.1:22']
         deny = ['10.2.0.1:8443', '[2a00::/16]:444', '127.0.0.1:81']
         allow_for_hosts = { '10.4.0.1' = ['10.4.0.0/24:444'], '10.4.0.2:445' = ['10.4.0.2'] }",
    );
    assert_targets(
        &policy,
        None,
        "10.0.0.8:9443 [::ffff:10.0.0.8]:9443 [fd00::8]:9443 10.1.2.3 [fd01::1] 10.2.0.1 \
         [2a00::1] 10.4.0.1:444 10.4.0.2:445",
        "10.0.0.8 10.0.0.8:9444 10.0.0.9:9443 [fd00::8] 10.1.2.3:9443 10.2.0.1:8443 0.0.0.0:81 \
         [64:ff9b::a02:1]:8443 [2a00::1]:444 10.3.0.1:22 10.4.0.1 10.4.0.2:444",
    );
    assert!(!policy.judge(parse_ip("10.0.0.8")).is_allowed());

    let built = Policy::default()
        .allow_on_port("10.0.0.0/8".parse().unwrap(), 443)
        .deny_on_port("45.9.0.0/16".parse().unwrap(), 444);
    assert_targets(&built, None, "10.0.0.1 a.com", "10.0.0.1:444 a.com:444");
    for rule in [
        "10.0.0.8:0",
        "10.0.0.8:",
        "10.0.0.8:https",
        "[fd00::8]:65536",
    ] {
        let error = toml::from_str::<Policy>(&format!("deny = [{rule:?}]")).unwrap_err();
        assert!(error.to_string().contains("1 to 65535"), "{error}");
    }
}

#[test]
fn plain_http_is_allowed_for_listed_hosts_only() {
    let policy = parse_policy(
        "allow_http_for_hosts = ['.a.com', 'b.com:8000', '10.0.0.1']
         tenants.bank.allow_http_for_hosts = ['c.com']",
    );
    let allowed = "http://a.com http://x.a.com:8000 http://b.com:8000 https://d.com";
    let blocked = "http://b.com http://d.com http://10.0.0.1 http://a.com:25";
    assert_targets(&policy, None, allowed, &format!("{blocked} http://c.com"));
    assert_targets(
        &policy,
        Some("bank"),
        &format!("{allowed} http://c.com"),
        blocked,
    );
}

/// A matcher that backtracks would not finish on `backtracking_rule`.
#[test]
fn each_form_matches_among_10000_rules() {
    let unlisted = parse_origin(&format!("{}.{}.a.com", "s".repeat(63), "s".repeat(63)));
    let backtracking_rule = format!("x{}*.*.a.com", "*s".repeat(25));
    for (form, listed) in [
        ("sN.*.a.com", "s9999.b.a.com"),
        ("*sN*.*.a.com", "bs9999b.b.a.com"),
        ("*.s*N.a.com", "b.sb9999.a.com"),
        (".sN.a.com", "s9999.a.com"),
        ("*.a.com:1N", "b.a.com:19999"),
    ] {
        let rules = (0..10_000).map(|index: u32| form.replace('N', &index.to_string()));
        let policy = Policy::default().deny_hosts(rules.chain([backtracking_rule.clone()]));
        let policy = policy.unwrap();
        assert_eq!(policy.judge_origin(&unlisted), Ok(()), "{form}");
        assert!(
            policy.judge_origin(&parse_origin(listed)).is_err(),
            "{form}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn predicate_blocks_redirect_by_name_or_address() {
    let policy = Policy::default().allow_http().deny_if(|origin, address| {
        origin.host().starts_with("ads") || address == Some(parse_ip(PUBLIC_IP_2))
    });
    for location in [
        "http://ads.unresolvable.example/",
        "http://b.example/",
        "http://[64:ff9b::2d09:2]/",
    ] {
        let response = encode_response(&[&format!("location: {location}")], b"");
        let response = String::from_utf8(response).unwrap().replace("200", "302");
        let network = create_fixed_response_network(response);
        network.dns("b.example", [parse_ip(PUBLIC_IP), parse_ip(PUBLIC_IP_2)]);
        let builder = network
            .client()
            .policy(policy.clone())
            .retry(Retry::default());
        let client = builder.redirects(Redirects::follow(1)).build().unwrap();
        let result = client.get("http://a.example/").send().await;
        let error = assert_error_kind(result, ErrorKind::Blocked);
        assert_eq!(error.refusal(), Some(Refusal::Predicate), "{location}");
        assert!(!error.is_transient());
        assert_eq!(network.dials().len(), 1);
    }
}

#[test]
fn predicate_applies_in_tenant_tables_and_handles_and_allows_nothing() {
    let denied_ip = parse_ip(PUBLIC_IP);
    let rules =
        Policy::default().deny_if(move |_, address: Option<IpAddr>| address == Some(denied_ip));
    assert_targets(&rules, None, PUBLIC_IP_2, &format!("a.com {PRIVATE_IP}"));

    let policy = Policy::default().tenant("a", rules.clone()).unwrap();
    assert_targets(&policy, Some("a"), "", "a.com");
    assert_targets(&policy, Some("b"), "a.com", "");
    assert!(policy.check_tenant_coverage([Some("b")]).is_err());

    let client = create_network().client().build().unwrap();
    for handle in [client.narrow(rules.clone()), client.restrict(rules)] {
        let result = handle.recheck(&parse_origin("a.com"), Some(denied_ip));
        assert_eq!(result, Err(Refusal::Predicate));
    }
}

#[test]
fn serialization_fails_if_file_cannot_express_policy() {
    for (policy, cause) in [
        (Policy::default().deny_if(|_, _| true), "`deny_if`"),
        (Policy::default().allow_hosts([""; 0]).unwrap(), "empty"),
        (Policy::default().allow_ports([]), "empty"),
    ] {
        for policy in [
            Policy::default().tenant("a", policy.clone()).unwrap(),
            policy,
        ] {
            let error = serde_json::to_string(&policy).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

#[test]
fn serialized_policy_has_version_and_only_keys_that_are_set() {
    let policy = parse_policy("allow_hosts = ['B.com:444', '.a.com']\n[default_tenant]");
    assert_eq!(
        serde_json::to_string(&policy).unwrap(),
        r#"{"version":1,"allow_hosts":["*.a.com","a.com","b.com:444"],"default_tenant":{}}"#
    );
}
