//! A rule that parses must match a URL whose host is the same text, with each `*` filled in.

#![no_main]

use std::net::IpAddr;

use egress_guard::{IpNet, Policy, Refusal, Target, parse_network};

libfuzzer_sys::fuzz_target!(|rule: &str| {
    if let Ok(network) = parse_network(rule) {
        assert!(
            !Policy::default()
                .deny(network)
                .judge(network.addr())
                .is_allowed()
        );
    }

    let Ok(allow_policy) = Policy::default().allow_hosts([rule]) else {
        return;
    };
    // IDNA maps two other asterisks to `*`, and a URL with one of those does not parse.
    let host = rule.trim().trim_start_matches('.').replace('*', "sub");
    let Ok(target) = Target::parse(&format!("https://{host}/")) else {
        return;
    };
    let origin = target.origin();
    if Policy::default().judge_origin(origin).is_err() {
        return;
    }
    assert_ne!(
        allow_policy.judge_origin(origin),
        Err(Refusal::UnlistedHost)
    );

    // An exception allows its network only for its own host and tenant.
    let private_address = IpAddr::from([10, 0, 0, 1]);
    let exception = Policy::default().allow_for_hosts([rule], [IpNet::from(private_address)]);
    let tenant_policy = Policy::default().tenant("a", exception.unwrap()).unwrap();
    assert!(
        tenant_policy
            .judge_for(Some("a"), origin, private_address)
            .is_allowed()
    );
    assert!(
        !tenant_policy
            .judge_for(Some("b"), origin, private_address)
            .is_allowed()
    );
    let unlisted_target = Target::parse("https://a-host-that-no-rule-names/").unwrap();
    if origin.host() != unlisted_target.origin().host() {
        assert!(
            !tenant_policy
                .judge_for(Some("a"), unlisted_target.origin(), private_address)
                .is_allowed()
        );
    }

    let deny_policy = Policy::default().deny_hosts([rule]).unwrap();
    match origin.host().parse() {
        Ok(address) => assert!(!deny_policy.judge_for(None, origin, address).is_allowed()),
        Err(_) => assert_eq!(deny_policy.judge_origin(origin), Err(Refusal::DeniedHost)),
    }
});
