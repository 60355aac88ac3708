//! Properties of classification, parsing and dialling.

use std::future::ready;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Mutex;

use egress_guard::testing::Network;
use egress_guard::{
    AddressRange, Class, IpNet, Lookup, Origin, Policy, Redirects, Retry, Target, classify,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{
    block_on_paused, build_redirect, create_proptest_config, oracle, parse_ip, secs,
};

const SEEDS: &str = "proptest-regressions/properties.txt";

/// Both ends of every range, their neighbours, and the IPv4 ones in each embedded form.
fn list_range_boundaries() -> Vec<IpAddr> {
    let with_adjacent =
        |first: u128, last: u128| [first.wrapping_sub(1), first, last, last.wrapping_add(1)];
    let boundaries = |range: &AddressRange| match range.network() {
        IpNet::V4(net) => with_adjacent(
            net.network().to_bits().into(),
            net.broadcast().to_bits().into(),
        )
        .into_iter()
        .flat_map(|bits| oracle::list_embedded_forms((bits as u32).into()))
        .collect(),
        IpNet::V6(net) => with_adjacent(net.network().into(), net.broadcast().into())
            .map(|bits| Ipv6Addr::from(bits).into())
            .to_vec(),
    };
    AddressRange::all().flat_map(boundaries).collect()
}

fn arbitrary_ipv4() -> impl Strategy<Value = Ipv4Addr> {
    let boundaries: Vec<_> = list_range_boundaries()
        .into_iter()
        .filter_map(|boundary| boundary.to_string().parse().ok())
        .collect();
    prop_oneof![any::<u32>().prop_map(Ipv4Addr::from), select(boundaries)]
}

fn arbitrary_address() -> impl Strategy<Value = IpAddr> {
    let v6 = |bits: u128| IpAddr::from(Ipv6Addr::from(bits));
    prop_oneof![
        select(list_range_boundaries()),
        (arbitrary_ipv4(), 0..4_usize).prop_map(|(v4, form)| oracle::list_embedded_forms(v4)[form]),
        any::<u128>().prop_map(v6),
        (any::<u128>(), 16..32_u32)
            .prop_map(move |(bits, zeros)| v6(0x2001 << 112 | bits >> zeros)),
    ]
}

fn arbitrary_networks() -> impl Strategy<Value = Vec<IpNet>> {
    let network = (arbitrary_address(), 0..=128_u8).prop_map(|(address, prefix)| {
        IpNet::new(address, prefix)
            .or(IpNet::new(address, prefix / 4))
            .unwrap()
    });
    vec(network, 0..8)
}

fn create_allow_policy(networks: &[IpNet]) -> Policy {
    networks
        .iter()
        .copied()
        .fold(Policy::default(), Policy::allow)
}

/// Opens `arbitrary_networks` for the host of [`crate::support::URL`].
fn add_host_exception(policy: Policy, networks: &[IpNet]) -> Policy {
    let hosts = ["a.example", "*.a.example"];
    policy.allow_for_hosts(hosts, networks.to_vec()).unwrap()
}

/// Opens `arbitrary_networks` in every way short of the top level's `allow`, for the tenant `a`.
fn add_all_exceptions(policy: Policy, networks: &[IpNet]) -> Policy {
    let table = add_host_exception(create_allow_policy(networks), networks).allow_loopback();
    add_host_exception(policy, networks)
        .tenant("a", table)
        .unwrap()
}

fn list_address_forms(address: IpAddr) -> Vec<IpAddr> {
    match address {
        IpAddr::V4(address) => oracle::list_embedded_forms(address).to_vec(),
        address => vec![address],
    }
}

fn parse_origin(url: &str) -> Origin {
    Target::parse(url).unwrap().origin().clone()
}

fn format_url(address: IpAddr) -> String {
    format!("https://{}/", std::net::SocketAddr::new(address, 443))
}

#[track_caller]
fn assert_matches_oracle(address: IpAddr) {
    let expected = oracle::is_public(address);
    assert_eq!(
        classify(address).class() == Class::Public,
        expected,
        "{address}"
    );
    assert_eq!(
        Policy::default().judge(address).is_allowed(),
        expected,
        "{address}"
    );
}

#[test]
fn range_boundaries_match_oracle() {
    list_range_boundaries()
        .into_iter()
        .for_each(assert_matches_oracle);
}

/// The boundaries come from the table, so they could not show a missing row. This can.
#[test]
fn every_slash_16_matches_oracle() {
    for top in 0..=u16::MAX {
        let [high, low] = top.to_be_bytes();
        assert_matches_oracle([high, low, 1, 1].into());
        assert_matches_oracle([192, high, low, 1].into());
        assert_matches_oracle([top, 0, 0, 0, 0, 0, 0, 9].into());
        assert_matches_oracle([0x2001, top, 0, 0, 0, 0, 0, 9].into());
    }
}

#[test]
#[ignore = "takes minutes even in release mode"]
fn every_ipv4_address_and_embedded_form_matches_oracle() {
    let policy = Policy::default();
    for bits in 0..=u32::MAX {
        let expected = oracle::is_public_v4(bits.to_be_bytes());
        for form in oracle::list_embedded_forms(bits.into()) {
            assert_eq!(classify(form).class() == Class::Public, expected, "{form}");
            assert_eq!(policy.judge(form).is_allowed(), expected, "{form}");
        }
    }
}

proptest! {
    #![proptest_config(create_proptest_config(1000, SEEDS))]

    #[test]
    fn random_address_matches_oracle(address in arbitrary_address()) {
        assert_matches_oracle(address);
    }

    #[test]
    fn embedded_forms_get_same_verdict(address in arbitrary_ipv4(), allow in arbitrary_networks(), deny in arbitrary_networks()) {
        let v4_only = |network: &IpNet| matches!(network, IpNet::V4(_));
        let policy = deny.into_iter().filter(v4_only).fold(create_allow_policy(&allow), Policy::deny);
        let verdicts = oracle::list_embedded_forms(address).map(|form| policy.judge(form).refusal);
        prop_assert!(verdicts.iter().all(|verdict| *verdict == verdicts[0]), "{verdicts:?}");
    }

    #[test]
    fn ipv4_notations_parse_to_same_address(address in arbitrary_ipv4()) {
        let (bits, [a, b, c, d]) = (address.to_bits(), address.octets());
        for host in [
            format!("{bits}"),
            format!("{bits:#x}"),
            format!("0{bits:o}"),
            format!("0{a:o}.{b:#X}.{c}.{d}."),
            format!("{a}.{}", bits & 0xff_ffff),
            format!("{a}%2e{b}。{}", bits & 0xffff),
        ] {
            let target = Target::parse(&format!("https://{host}/")).unwrap();
            prop_assert_eq!(target.origin().host(), address.to_string());
        }
    }

    #[test]
    fn deny_rule_never_allows_more(address in arbitrary_address(), allow in arbitrary_networks(), deny in arbitrary_networks()) {
        let mut policy = create_allow_policy(&allow);
        for network in deny {
            let was_allowed = policy.judge(address).is_allowed();
            policy = policy.deny(network);
            let may_be_allowed = was_allowed && !network.contains(&address);
            prop_assert!(may_be_allowed || !policy.judge(address).is_allowed());
        }
    }

    #[test]
    fn nested_rules_match_linear_scan(rules in vec((any::<u8>(), 24..=32_u8), 0..12)) {
        let host = |last| IpAddr::from([45, 9, 0, last]);
        let rules = rules.into_iter().map(|(last, prefix)| IpNet::new(host(last), prefix).unwrap());
        let rules: Vec<_> = rules.collect();
        let policy = rules.iter().copied().fold(Policy::default(), Policy::deny);
        for address in (0..=255).map(host) {
            let denied = rules.iter().any(|rule| rule.contains(&address));
            prop_assert_eq!(policy.judge(address).is_allowed(), !denied);
        }
    }

    #[test]
    fn allow_rule_never_allows_metadata(metadata in select(&oracle::METADATA[..]), allow in arbitrary_networks()) {
        let policy = create_allow_policy(&allow).allow(parse_ip(metadata).into());
        for form in list_address_forms(parse_ip(metadata)) {
            prop_assert!(!policy.clone().allow(form.into()).judge(form).is_allowed());
        }
    }

    #[test]
    fn exception_never_allows_metadata(metadata in select(&oracle::METADATA[..]), mut allow in arbitrary_networks()) {
        let forms = list_address_forms(parse_ip(metadata));
        allow.extend(forms.iter().copied().map(IpNet::from));
        let policy = add_all_exceptions(Policy::default(), &allow);
        for form in forms {
            prop_assert!(!policy.judge_for(Some("a"), &parse_origin(crate::support::URL), form).is_allowed());
        }
    }

    #[test]
    fn exception_never_allows_denied_address(address in arbitrary_address(), mut allow in arbitrary_networks(), prefix_reduction in 0..24_u8) {
        let prefix = IpNet::from(address).prefix_len() - prefix_reduction;
        let policy = Policy::default().deny(IpNet::new(address, prefix).unwrap());
        allow.extend(list_address_forms(address).into_iter().map(IpNet::from));
        let policy = add_all_exceptions(policy, &allow);
        for form in list_address_forms(address) {
            prop_assert!(!policy.judge_for(Some("a"), &parse_origin(crate::support::URL), form).is_allowed());
        }
    }

    #[test]
    fn exception_does_not_affect_other_tenants_or_hosts(
        address in arbitrary_address(),
        (allow, deny, mut excepted) in (arbitrary_networks(), arbitrary_networks(), arbitrary_networks()),
        is_denied_for_the_tenant: bool,
        tenant in select(&[None, Some(""), Some("A"), Some("a "), Some("b")][..]),
        host in select(&["b.example", "aa.example", "a.example.com", "example"][..]),
        port in select(&[25, 443, 8443][..]),
        scheme in select(&["http", "https"][..]),
    ) {
        excepted.push(address.into());
        let before = deny.into_iter().fold(create_allow_policy(&allow), Policy::deny);
        let mut table = create_allow_policy(&excepted).allow_http().allow_ports([25]);
        if is_denied_for_the_tenant {
            table = table.deny(address.into()).deny_hosts([host]).unwrap();
        }
        let after = add_host_exception(before.clone(), &excepted).tenant("a", table).unwrap();

        prop_assert_eq!(after.judge(address), before.judge(address));
        for url in [format!("{scheme}://{host}:{port}"), format_url(address)] {
            let other = parse_origin(&url);
            prop_assert_eq!(after.judge_for(tenant, &other, address), before.judge(address));
            prop_assert_eq!(after.judge_origin_for(tenant, &other), before.judge_origin(&other));
        }
    }

    #[test]
    fn exception_equals_allow_rule_within_its_scope(address in arbitrary_address(), mut allow in arbitrary_networks(), is_listed: bool) {
        allow.extend(is_listed.then_some(IpNet::from(address)));
        let (expected, host) = (create_allow_policy(&allow).judge(address), parse_origin(crate::support::URL));
        let by_tenant = Policy::default().tenant("a", create_allow_policy(&allow)).unwrap();
        prop_assert_eq!(by_tenant.judge_for(Some("a"), &host, address), expected);
        prop_assert_eq!(add_host_exception(Policy::default(), &allow).judge_for(None, &host, address), expected);
    }

    #[test]
    fn target_and_url_agree_on_host_and_port(
        text in r"(?i:https?)://([ab:]{0,3}@){0,2}([a-c0-9ü]{1,3}|[.@:/\\?#\[\] _-]|%[24][0ef]|0x|::|。){1,5}(:0?[48]?[04]3?)?"
    ) {
        if let Ok(target) = Target::parse(&text) {
            let (url, origin) = (url::Url::parse(&text).unwrap(), target.origin());
            let host = url.host_str().unwrap().trim_matches(['[', ']']).trim_end_matches('.');
            prop_assert_eq!((origin.host(), Some(origin.port())), (host, url.port_or_known_default()));
            prop_assert_eq!(Target::parse(&target.to_url()).unwrap().to_url(), target.to_url());
        }
    }
}

proptest! {
    #![proptest_config(create_proptest_config(150, SEEDS))]

    #[test]
    fn blocked_address_is_never_dialed(
        answers in vec(vec(arbitrary_address(), 0..3), 1..8),
        locations in vec(proptest::option::of(arbitrary_address()), 1..8),
        skips: bool,
    ) {
        let network = Network::new();
        // Every address has a server, which sends the client on to a literal or back to the name.
        let all_addresses: Vec<_> = answers.iter().flatten().chain(locations.iter().flatten()).copied().collect();
        let locations = std::sync::Arc::new(Mutex::new(locations.into_iter().cycle()));
        for address in all_addresses {
            let locations = locations.clone();
            network.serve(address.to_canonical(), move |_| {
                let next = locations.lock().unwrap().next().flatten();
                ready(build_redirect(307, next.map_or(crate::support::URL.to_owned(), format_url)))
            });
        }
        let answers = Mutex::new(answers.into_iter().cycle());
        network.dns_with("a.example", move || {
            ready(Ok(Lookup::new(answers.lock().unwrap().next().unwrap(), secs(0))))
        });

        let policy = if skips { Policy::default().skip_refused_addresses() } else { Policy::default() };
        let client = network.client().policy(policy).redirects(Redirects::follow(4));
        let client = client.retry(Retry::when(6, |_| true)).build().unwrap();
        block_on_paused(client.get(crate::support::URL).send()).unwrap_err();
        for peer in network.dials() {
            prop_assert!(oracle::is_public(peer.ip()), "{peer} was dialled");
        }
    }
}
