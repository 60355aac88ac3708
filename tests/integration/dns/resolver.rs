//! The built-in resolver, against a real nameserver on loopback.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use egress_guard::{Client, ErrorKind, Lookup, Policy, Resolve, SystemResolver};
use hickory_proto::op::{Message, MessageType, ResponseCode};
use hickory_proto::rr::RecordType::{A, AAAA};
use hickory_proto::rr::rdata::{CNAME, NS, SOA};
use hickory_proto::rr::{Name, RData, Record};
use tokio::runtime::{Builder, Handle};

use crate::support::loopback::{ALLOWED_IP, BLOCKED_IP, LoopbackFixture};
use crate::support::nameserver::{Answer, Nameserver};
use crate::support::*;

const TEST_URL: &str = "https://a.test/";

#[tokio::test]
async fn name_is_queried_as_absolute_ascii_for_both_families() {
    let loopback = LoopbackFixture::new().await;
    let client = loopback.client_builder().build().unwrap();
    for (host, name) in [
        ("my_app.example.com", "my_app.example.com"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("intranet", "intranet"),
    ] {
        loopback.dns.set_addresses(name, &[ALLOWED_IP], 0);
        let query_count = loopback.dns.queries.len();
        client.check(format!("https://{host}/")).await.unwrap();
        let mut queries = loopback.dns.queries.to_vec().split_off(query_count);
        queries.sort();
        queries.dedup();
        assert_eq!(
            queries,
            [(format!("{name}."), A), (format!("{name}."), AAAA)]
        );
    }
}

#[tokio::test]
async fn both_families_are_checked() {
    let loopback = LoopbackFixture::new().await;
    loopback
        .dns
        .set_addresses("a.test", &[ALLOWED_IP, parse_ip("::1")], 0);
    let client = loopback.client_builder().build().unwrap();
    assert_error_kind(client.check(TEST_URL).await, ErrorKind::Blocked);

    loopback.dns.set_addresses("a.test", &[parse_ip("::1")], 0);
    let client = loopback
        .client_builder()
        .policy(Policy::default().allow_loopback());
    let receipt = client.build().unwrap().check(TEST_URL).await.unwrap();
    assert_eq!(receipt.hops[0].addresses[0].address, parse_ip("::1"));
}

#[tokio::test]
async fn failed_aaaa_query_does_not_fail_lookup() {
    for fault in [Answer::ServerFailure, Answer::NoResponse, Answer::Malformed] {
        let loopback = LoopbackFixture::new().await;
        loopback.dns.set_answer("a.test", AAAA, fault);
        // Less than the nameserver timeout of 5 s.
        let client = loopback.client_builder().timeout(secs(4)).build().unwrap();
        client.check(TEST_URL).await.unwrap();
    }
}

#[tokio::test]
async fn server_failure_is_transient_and_unknown_name_is_not() {
    let loopback = LoopbackFixture::new().await;
    let client = loopback.client_builder().build().unwrap();
    loopback.dns.set_answer("a.test", A, Answer::ServerFailure);
    assert!(assert_error_kind(client.check(TEST_URL).await, ErrorKind::Dns).is_transient());

    loopback.dns.set_addresses("a.test", &[], 0);
    for url in [TEST_URL, "https://absent.test/"] {
        assert!(!assert_error_kind(client.check(url).await, ErrorKind::Dns).is_transient());
    }
}

#[tokio::test]
async fn record_ttl_limits_caching() {
    for (ttl, max_ttl, is_queried_again) in [(0, 30, true), (300, 30, false), (300, 0, true)] {
        let loopback = LoopbackFixture::new().await;
        loopback.dns.set_addresses("a.test", &[ALLOWED_IP], ttl);
        let client = loopback
            .client_builder()
            .dns_max_ttl(secs(max_ttl))
            .build()
            .unwrap();
        client.check(TEST_URL).await.unwrap();
        loopback.dns.set_addresses("a.test", &[BLOCKED_IP], ttl);
        assert_eq!(client.check(TEST_URL).await.is_err(), is_queried_again);
    }
}

#[tokio::test]
async fn localhost_is_blocked_by_address() {
    let loopback = LoopbackFixture::new().await;
    let client = loopback
        .client_builder()
        .policy(Policy::default())
        .build()
        .unwrap();
    for url in ["https://localhost/", "https://app.localhost./"] {
        assert_error_kind(client.check(url).await, ErrorKind::Blocked);
    }
}

fn answer_with(address: IpAddr) -> Answer {
    Answer::Addresses(vec![address], 300)
}

/// Returns a resolver whose nameservers send these answers for `a.test`.
async fn start_resolver<const N: usize>(answers: [Answer; N]) -> (SystemResolver, Vec<Nameserver>) {
    let mut servers = Vec::new();
    for answer in answers {
        let server = Nameserver::start().await;
        server.set_answer_for_both_families("a.test", answer);
        servers.push(server);
    }
    let resolver = SystemResolver::with_nameservers(servers.iter().map(|server| server.address));
    (resolver.unwrap(), servers)
}

async fn resolve_addresses<const N: usize>(answers: [Answer; N]) -> Vec<IpAddr> {
    let lookup = start_resolver(answers).await.0.resolve("a.test").await;
    lookup.unwrap().addresses().to_vec()
}

#[tokio::test]
async fn error_response_fails_over_to_next_server() {
    for failure in [
        Answer::Code(ResponseCode::Refused),
        Answer::Code(ResponseCode::NotImp),
        Answer::ServerFailure,
        Answer::Modified(clear_ra_flag, Answer::Records(Vec::new()).into()),
    ] {
        assert_eq!(
            resolve_addresses([failure, answer_with(ALLOWED_IP)]).await,
            [ALLOWED_IP]
        );
    }
}

fn clear_ra_flag(response: &mut Message) {
    response.metadata.recursion_available = false;
}

fn add_ns_record(response: &mut Message) {
    let data = RData::NS(NS(Name::from_ascii("ns.test.").unwrap()));
    response.add_authority(Record::from_rdata(Name::root(), 300, data));
}

fn add_soa_record<const TTL: u32, const MINIMUM: u32>(response: &mut Message) {
    let soa = SOA::new(Name::root(), Name::root(), 0, 0, 0, 0, MINIMUM);
    response.add_authority(Record::from_rdata(Name::root(), TTL, RData::SOA(soa)));
}

/// Resolves a name whose only nameserver sends an empty NOERROR response after `modifications`.
async fn resolve_empty_response(modifications: &[fn(&mut Message)]) -> io::Result<Lookup> {
    let mut answer = Answer::Records(Vec::new());
    for &modify in modifications {
        answer = Answer::Modified(modify, answer.into());
    }
    start_resolver([answer]).await.0.resolve("a.test").await
}

#[tokio::test]
async fn referral_from_last_server_is_error() {
    let referrals: [&[fn(&mut Message)]; 3] = [
        &[clear_ra_flag, add_ns_record],
        &[clear_ra_flag],
        &[add_ns_record],
    ];
    for modifications in referrals {
        let error = resolve_empty_response(modifications).await.unwrap_err();
        assert_eq!(error.to_string(), "a nameserver sent a referral");
    }
}

#[tokio::test]
async fn empty_response_with_aa_flag_or_soa_record_is_not_referral() {
    let set_aa_flag = |response: &mut Message| response.metadata.authoritative = true;
    for modify in [set_aa_flag, add_soa_record::<3, 3>] {
        let lookup = resolve_empty_response(&[clear_ra_flag, add_ns_record, modify]).await;
        assert!(lookup.unwrap().addresses().is_empty());
    }
}

#[tokio::test]
async fn negative_ttl_is_lesser_of_soa_ttl_and_minimum() {
    for modify in [add_soa_record::<3, 60>, add_soa_record::<60, 3>] {
        let lookup = resolve_empty_response(&[modify]).await.unwrap();
        assert_eq!(lookup.ttl(), secs(3));
    }
    assert_eq!(resolve_empty_response(&[]).await.unwrap().ttl(), secs(0));
}

#[tokio::test]
#[cfg(target_os = "linux")]
#[expect(clippy::disallowed_methods, reason = "the mock nameserver")]
async fn closed_port_fails_over_before_first_retransmission() {
    let (_, servers) = start_resolver([answer_with(ALLOWED_IP)]).await;
    // A connected socket reserves its port, which appears closed to every other sender.
    let socket = tokio::net::UdpSocket::bind((ALLOWED_IP, 0)).await.unwrap();
    socket.connect(servers[0].address).await.unwrap();
    let closed = socket.local_addr().unwrap();
    let resolver = SystemResolver::with_nameservers([closed, servers[0].address]).unwrap();
    // The fastest of several lookups, because any one of them can be delayed by load.
    let mut fastest = secs(60);
    for _ in 0..5 {
        let started_at = tokio::time::Instant::now();
        let lookup = resolver.resolve("a.test").await.unwrap();
        assert_eq!(lookup.addresses(), [ALLOWED_IP]);
        fastest = fastest.min(started_at.elapsed());
    }
    assert!(fastest < ms(250), "{fastest:?}");
}

#[tokio::test]
async fn retransmissions_reuse_socket_and_accept_late_response() {
    let delayed = Answer::Delayed(ms(1000), answer_with(ALLOWED_IP).into());
    let (resolver, servers) = start_resolver([delayed]).await;
    let lookup = resolver.resolve("a.test").await.unwrap();
    assert_eq!(lookup.addresses(), [ALLOWED_IP]);
    let sources = servers[0].sources.to_vec();
    assert!(sources.len() > 2, "no query was retransmitted");
    assert_eq!(HashSet::<_>::from_iter(sources).len(), 2);
}

#[tokio::test]
async fn tcp_response_to_different_question_is_error() {
    let rename = |response: &mut Message| response.queries[0].name = Name::root();
    let answer = Answer::Modified(rename, answer_with(ALLOWED_IP).into());
    let (resolver, _servers) = start_resolver([Answer::TruncateOverUdp(answer.into())]).await;
    let error = resolver.resolve("a.test").await.unwrap_err();
    assert!(error.to_string().contains("different question"), "{error}");
}

#[tokio::test]
async fn first_responding_server_has_priority() {
    let nxdomain = || Answer::Code(ResponseCode::NXDomain);
    let delayed = |delay| Answer::Delayed(ms(delay), answer_with(ALLOWED_IP).into());
    let results = tokio::join!(
        resolve_addresses([delayed(400), answer_with(BLOCKED_IP)]),
        resolve_addresses([delayed(400), nxdomain()]),
        // Later than the 2 s after which the second server is queried.
        resolve_addresses([delayed(2300), nxdomain()]),
    );
    assert_eq!(<[_; 3]>::from(results), [[ALLOWED_IP]; 3]);
    assert!(
        resolve_addresses([nxdomain(), answer_with(ALLOWED_IP)])
            .await
            .is_empty()
    );
}

#[tokio::test]
async fn unresponsive_server_gets_short_timeout_until_it_recovers() {
    let (resolver, servers) = start_resolver([Answer::NoResponse, answer_with(ALLOWED_IP)]).await;
    let resolve = async || resolver.resolve("a.test").await.unwrap();
    assert_eq!(resolve().await.addresses(), [ALLOWED_IP]);
    let first_count = servers[0].queries.len();
    assert_eq!(resolve().await.addresses(), [ALLOWED_IP]);
    assert!(
        servers[0].queries.len() - first_count < first_count,
        "the second lookup did not use a shorter timeout"
    );

    servers[0].set_addresses("a.test", &[BLOCKED_IP], 300);
    assert_eq!(resolve().await.addresses(), [BLOCKED_IP]);
}

#[tokio::test]
async fn lost_query_is_retransmitted() {
    let (resolver, servers) = start_resolver([answer_with(parse_ip("::1"))]).await;
    servers[0].set_answer(
        "a.test",
        A,
        Answer::DropFirstQuery(answer_with(ALLOWED_IP).into()),
    );
    let lookup = resolver.resolve("a.test").await.unwrap();
    assert_eq!(lookup.addresses(), [ALLOWED_IP, parse_ip("::1")]);
    assert_eq!(lookup.ttl(), secs(300));
}

#[tokio::test]
async fn truncated_response_falls_back_to_tcp() {
    let addresses: Vec<IpAddr> = (1..=100).map(|last| [127, 0, 1, last].into()).collect();
    assert_eq!(
        resolve_addresses([Answer::Addresses(addresses.clone(), 0)]).await,
        addresses
    );

    let answer = Answer::TruncateOverUdp(answer_with(ALLOWED_IP).into());
    assert_eq!(resolve_addresses([answer]).await, [ALLOWED_IP]);
}

#[tokio::test]
async fn records_outside_cname_chain_are_ignored() {
    let name = |text| Name::from_ascii(text).unwrap();
    let cname_record = |from, to| Record::from_rdata(name(from), 7, RData::CNAME(CNAME(name(to))));
    let address_record = |owner, ip: IpAddr| Record::from_rdata(name(owner), 300, ip.into());
    let (resolver, _servers) = start_resolver([Answer::Records(vec![
        address_record("ns.test.", BLOCKED_IP),
        Record::from_rdata(name("x.test."), 1, RData::CNAME(CNAME(name("ns.test.")))),
        cname_record("b.test.", "c.test."),
        cname_record("A.Test.", "b.test."),
        address_record("c.test.", ALLOWED_IP),
    ])])
    .await;
    let lookup = resolver.resolve("a.test").await.unwrap();
    assert_eq!(
        (lookup.addresses(), lookup.ttl()),
        (&[ALLOWED_IP][..], secs(7))
    );

    let cname_loop = vec![
        cname_record("a.test.", "b.test."),
        cname_record("b.test.", "a.test."),
    ];
    assert!(
        resolve_addresses([Answer::Records(cname_loop)])
            .await
            .is_empty()
    );
}

#[tokio::test]
async fn mismatched_udp_response_is_ignored() {
    let forgeries: [fn(&mut Message); 5] = [
        |response| response.metadata.id ^= 1,
        |response| response.metadata.message_type = MessageType::Query,
        |response| response.queries[0].name = Name::from_ascii("b.test.").unwrap(),
        |response| response.queries[0].query_type = hickory_proto::rr::RecordType::MX,
        |response| response.queries.clear(),
    ];
    for forge in forgeries {
        let forged = Answer::Modified(forge, answer_with(BLOCKED_IP).into());
        let responses = Answer::Sequence(vec![forged, Answer::Malformed, answer_with(ALLOWED_IP)]);
        assert_eq!(resolve_addresses([responses]).await, [ALLOWED_IP]);
    }
}

#[tokio::test]
async fn query_has_random_port_and_id_and_ignores_other_sources() {
    let (resolver, servers) = start_resolver([answer_with(ALLOWED_IP)]).await;
    for _ in 0..20 {
        resolver.resolve("a.test").await.unwrap();
    }
    let (ports, ids): (HashSet<_>, HashSet<_>) = servers[0].sources.to_vec().into_iter().unzip();
    assert!(ports.len() > 30 && ids.len() > 30);

    // A spoofed response with the correct port and ID arrives first, from another socket.
    let server = tokio::net::UdpSocket::bind((ALLOWED_IP, 0)).await.unwrap();
    let spoofer = tokio::net::UdpSocket::bind((ALLOWED_IP, 0)).await.unwrap();
    let resolver = SystemResolver::with_nameservers([server.local_addr().unwrap()]).unwrap();
    tokio::spawn(async move {
        let mut buffer = [0; 512];
        while let Ok((length, peer)) = server.recv_from(&mut buffer).await {
            for (socket, ip) in [(&spoofer, BLOCKED_IP), (&server, ALLOWED_IP)] {
                let mut response = Message::from_vec(&buffer[..length])
                    .unwrap()
                    .into_response();
                let name = response.queries[0].name.clone();
                response.add_answer(Record::from_rdata(name, 0, ip.into()));
                socket.send_to(&response.to_vec().unwrap(), peer).await.ok();
            }
        }
    });
    let lookup = resolver.resolve("a.test").await.unwrap();
    assert_eq!(lookup.addresses(), [ALLOWED_IP]);
}

#[tokio::test]
async fn wrapper_overrides_name_and_forwards_partial_answer() {
    struct Wrapper(SystemResolver, Log<Lookup>);

    impl Resolve for Wrapper {
        async fn resolve(&self, name: &str) -> io::Result<Lookup> {
            if name == "fixed.test" {
                return Ok(Lookup::new([ALLOWED_IP], secs(0)));
            }
            let lookup = self.0.resolve(name).await?;
            self.1.push(lookup.clone());
            Ok(lookup)
        }
    }

    let (resolver, servers) = start_resolver([answer_with(ALLOWED_IP)]).await;
    servers[0].set_answer("a.test", AAAA, Answer::NoResponse);
    let forwarded = Log::new();
    let client = Client::builder().policy(LoopbackFixture::create_policy());
    let client = client.resolver(Wrapper(resolver, forwarded.clone()));
    let client = client.build().unwrap();
    for url in ["https://fixed.test/", TEST_URL, TEST_URL] {
        client.check(url).await.unwrap();
    }
    assert_eq!(forwarded.len(), 1, "the partial answer was not reused");
    assert_eq!(
        forwarded.last().ttl(),
        secs(0),
        "a partial answer has a nonzero TTL"
    );
}

#[test]
fn client_resolves_on_any_runtime_and_leaks_no_task() {
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    let background = tokio::runtime::Runtime::new().unwrap();
    let loopback = background.block_on(LoopbackFixture::new());
    let client = loopback.client_builder().timeout(secs(10)).build().unwrap();
    let tenant = client.tenant("one");

    // A lookup of the same name is left unfinished on a runtime that is no longer polled.
    let (idle, mut pending) = (runtime(), Box::pin(tenant.check(TEST_URL)));
    loopback
        .dns
        .set_answer_for_both_families("a.test", Answer::NoResponse);
    idle.block_on(async { tokio::time::timeout(ms(1), &mut pending).await.unwrap_err() });

    loopback.dns.set_addresses("a.test", &[ALLOWED_IP], 0);
    for _ in 0..3 {
        runtime().block_on(async {
            tenant.check(TEST_URL).await.unwrap();
            tokio::task::yield_now().await;
            assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
        });
    }
}

/// The nameserver is real, and the addresses that it gives are dialled on the in-memory network.
#[tokio::test]
async fn request_with_partial_answer_falls_back_to_late_family() {
    let policy = Policy::default().skip_refused_addresses();
    for (v6, is_black_hole, v4, expected) in [
        ("2a0e:1::1", false, PUBLIC_IP, Ok(())),
        ("2a0e:1::1", true, PUBLIC_IP, Ok(())),
        ("fe80::1", false, PUBLIC_IP, Ok(())),
        ("2a0e:1::1", false, PRIVATE_IP, Err(ErrorKind::Connect)),
    ] {
        let (resolver, servers) = start_resolver([answer_with(parse_ip(v4))]).await;
        let delayed = Answer::Delayed(ms(600), Box::new(answer_with(parse_ip(v4))));
        servers[0].set_answer("a.test", A, delayed);
        servers[0].set_answer("a.test", AAAA, answer_with(parse_ip(v6)));
        let network = create_fixed_response_network(OK_RESPONSE);
        if is_black_hole {
            network.black_hole(parse_ip(v6));
        }

        let client = network.client().policy(policy.clone()).resolver(resolver);
        let response = client.build().unwrap().post(TEST_URL).send().await;
        assert_eq!(response.map(drop).map_err(|error| error.kind()), expected);
        assert!(
            !network
                .dials()
                .contains(&(parse_ip(PRIVATE_IP), 443).into())
        );
    }
}

#[tokio::test]
async fn aaaa_query_is_deferred_while_tenants_earlier_ones_are_unanswered() {
    let loopback = LoopbackFixture::new().await;
    let server = loopback.start_ok_server().await;
    let ipv4 = Answer::Addresses(vec![ALLOWED_IP], 30);
    let tenant = loopback
        .client_builder()
        .timeout(secs(8))
        .build()
        .unwrap()
        .tenant("one");
    let checks = (0..100).map(|n| {
        let name = format!("n{n}.test");
        loopback.dns.set_answer(&name, A, ipv4.clone());
        loopback.dns.set_answer(&name, AAAA, Answer::NoResponse);
        tenant.check(format!("https://{name}/"))
    });
    assert!(
        futures_util::future::join_all(checks)
            .await
            .iter()
            .all(Result::is_ok)
    );
    let list_aaaa_names = || {
        let queries = loopback.dns.queries.to_vec().into_iter();
        HashSet::<String>::from_iter(queries.filter(|it| it.1 == AAAA).map(|it| it.0))
    };
    assert_eq!(list_aaaa_names().len(), 29);

    // It is sent once the A query finds no address, or its addresses cannot be reached.
    loopback
        .dns
        .set_addresses("ipv6.test", &[parse_ip("::1")], 30);
    assert_error_kind(tenant.check("https://ipv6.test/").await, ErrorKind::Blocked);
    loopback.dns.set_addresses("a.test", &[ALLOWED_IP], 0);
    tenant.get(server.url()).send().await.unwrap();
    assert!(!list_aaaa_names().contains("a.test."));
    let not_listening = tokio::net::TcpSocket::new_v4().unwrap();
    not_listening.bind((ALLOWED_IP, 0).into()).unwrap();
    let url = format!(
        "https://a.test:{}/",
        not_listening.local_addr().unwrap().port()
    );
    assert_error_kind(tenant.get(url).send().await, ErrorKind::Connect);
    assert!(list_aaaa_names().contains("a.test."));
}
