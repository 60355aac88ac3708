//! Compares the system resolver with `getent ahosts`, in new network and mount namespaces.
//!
//! Run `cargo test --all-features --test system -- --ignored dns_glibc::` as root. It needs glibc,
//! `unshare` and `ip`.

#![cfg(target_os = "linux")]

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddrV6};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use egress_guard::{Client, Policy, Resolve, SystemResolver};
use hickory_proto::op::ResponseCode::{NXDomain, NotImp, Refused};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{Name, RData, Record};

use crate::support::nameserver::Answer::{self, Code, Delayed, NoResponse, Records, ServerFailure};
use crate::support::nameserver::Nameserver;
use crate::support::*;

const TWO_SERVERS: &str = "nameserver 127.0.0.1\nnameserver 127.0.0.2\noptions timeout:1\n";
const IP_1: &str = "127.0.1.1";
const IP_2: &str = "127.0.1.2";

/// A description, resolv.conf, the hosts file, both nameservers' answers, and the expected result.
type TestCase = (
    &'static str,
    Option<&'static str>,
    &'static str,
    [Answer; 2],
    &'static [&'static str],
);

#[rustfmt::skip]
fn create_test_cases() -> Vec<TestCase> {
    let name = |text| Name::from_ascii(text).unwrap();
    let record = |owner, address| Record::from_rdata(name(owner), 0, parse_ip(address).into());
    let alias = Record::from_rdata(name("a.test."), 0, RData::CNAME(CNAME(name("b.test."))));
    let referral = Answer::Modified(|response| response.metadata.recursion_available = false, Records(Vec::new()).into());
    let (one, two, both) = (|| answer_with(&[IP_1]), || answer_with(&[IP_2]), Some(TWO_SERVERS));
    vec![
        ("both families", both, "", [answer_with(&[IP_1, "::1"]), two()], &[IP_1, "::1"]),
        ("IPv6 alone", both, "", [answer_with(&["::1"]), two()], &["::1"]),
        ("REFUSED", both, "", [Code(Refused), two()], &[IP_2]),
        ("NOTIMP", both, "", [Code(NotImp), two()], &[IP_2]),
        ("SERVFAIL", both, "", [ServerFailure, two()], &[IP_2]),
        ("a referral", both, "", [referral, two()], &[IP_2]),
        ("no response", both, "", [NoResponse, two()], &[IP_2]),
        ("all fail", both, "", [ServerFailure, Code(Refused)], &[]),
        ("NXDOMAIN from the first", both, "", [Code(NXDomain), two()], &[]),
        ("the first is slow", both, "", [Delayed(ms(200), one().into()), Code(NXDomain)], &[IP_1]),
        ("an alias", both, "", [Records(vec![alias, record("b.test.", IP_1)]), two()], &[IP_1]),
        ("glue", both, "", [Records(vec![record("a.test.", IP_1), record("ns.test.", IP_2)]), two()], &[IP_1]),
        ("hosts, IPv4", both, "127.0.1.2 x A.test # y\n", [answer_with(&[IP_1, "::1"]), one()], &[IP_2]),
        ("hosts, IPv6", both, "::1 a.test\n", [one(), one()], &["::1"]),
        ("hosts, two lines", both, "127.0.1.2 a.test\n::1 a.test\n", [one(), one()], &[IP_2, "::1"]),
        ("hosts, a comment", both, "#127.0.1.2 a.test\n", [one(), one()], &[IP_1]),
        ("no resolv.conf", None, "", [one(), two()], &[IP_1]),
        ("empty resolv.conf", Some(""), "", [one(), two()], &[IP_1]),
        ("a closed port", Some("nameserver 127.0.0.3\nnameserver 127.0.0.2\n"), "", [one(), two()], &[IP_2]),
        ("the unspecified address", Some("nameserver 0.0.0.0\n"), "", [one(), two()], &[IP_1]),
        ("a bad line", Some("nameserver x\nnameserver 127.0.0.2 # y\n"), "", [one(), two()], &[IP_2]),
        ("a zone", Some("nameserver fe80::53%lo\n"), "", [one(), two()], &[IP_2]),
        ("use-vc", Some("options use-vc\n"), "", [Answer::TcpOnly(one().into()), two()], &[IP_1]),
        ("no EDNS", Some(""), "", [Answer::RejectEdns(one().into()), two()], &[IP_1]),
        ("edns0", Some("options edns0\n"), "", [one(), two()], &[IP_1]),
        ("no-aaaa", Some("options no-aaaa\n"), "", [answer_with(&[IP_1, "::1"]), two()], &[IP_1]),
    ]
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, to make namespaces"]
async fn answers_match_getent() {
    let Some(fixture) = NamespaceFixture::enter("answers_match_getent").await else {
        return;
    };
    for (description, conf, hosts, answers, expected) in create_test_cases() {
        fixture.configure(conf, hosts, answers);
        let expected: BTreeSet<_> = expected.iter().map(|text| parse_ip(text)).collect();
        assert_eq!(run_getent(), expected, "glibc, with {description}");
        assert_eq!(
            resolve_addresses().await,
            expected,
            "SystemResolver, with {description}"
        );
    }

    // glibc does not retry without EDNS.
    let old_server = Answer::RejectEdns(answer_with(&[IP_1]).into());
    fixture.configure(Some("options edns0\n"), "", [old_server, NoResponse]);
    assert_eq!(resolve_addresses().await, [parse_ip(IP_1)].into());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, to make namespaces"]
async fn file_change_invalidates_cached_name() {
    let Some(fixture) = NamespaceFixture::enter("file_change_invalidates_cached_name").await else {
        return;
    };
    let answers = || [answer_with(&[IP_1]), answer_with(&[IP_2])];
    fixture.configure(Some(TWO_SERVERS), "", answers());
    let client = Client::builder().policy(Policy::default().allow_loopback());
    let client = client.dns_max_ttl(secs(300)).build().unwrap();
    let resolve_first =
        async || client.check("https://a.test").await.unwrap().hops[0].addresses[0].address;
    assert_eq!(resolve_first().await, parse_ip(IP_1));

    for (conf, hosts, expected) in [
        ("nameserver 127.0.0.2\n", "", IP_2),
        (TWO_SERVERS, "127.0.1.3 a.test\n", "127.0.1.3"),
        (TWO_SERVERS, "", IP_1),
    ] {
        fixture.configure(Some(conf), hosts, answers());
        // The documented delay applies to an idle client, so there is no event to wait for.
        tokio::time::sleep(secs(5)).await;
        assert_eq!(resolve_first().await, parse_ip(expected));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, to make namespaces"]
async fn large_hosts_file_uses_bounded_memory() {
    let Some(fixture) = NamespaceFixture::enter("large_hosts_file_uses_bounded_memory").await
    else {
        return;
    };
    let lines = (0..100_000).map(|index| format!("0.0.0.0 ads-{index}.example.com\n"));
    let hosts = String::from_iter(lines) + "127.0.1.2 a.test#comment\n";
    fixture.configure(Some(TWO_SERVERS), &hosts, [NoResponse, NoResponse]);
    assert_eq!(resolve_addresses().await, [parse_ip(IP_2)].into());

    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status.split_whitespace().skip_while(|it| *it != "VmHWM:");
    let peak_kilobytes: u32 = words.nth(1).unwrap().parse().unwrap();
    assert!(peak_kilobytes < 80_000, "peak RSS is {peak_kilobytes} kB");
}

fn answer_with(addresses: &[&str]) -> Answer {
    Answer::Addresses(addresses.iter().map(|text| parse_ip(text)).collect(), 300)
}

async fn resolve_addresses() -> BTreeSet<IpAddr> {
    let lookup = SystemResolver::new().unwrap().resolve("a.test").await;
    let lookup = lookup.unwrap_or_default();
    lookup.addresses().iter().copied().collect()
}

fn run_getent() -> BTreeSet<IpAddr> {
    let output = Command::new("getent").args(["ahosts", "a.test"]).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let first_words = text.lines().filter_map(|line| line.split(' ').next());
    first_words.map(parse_ip).collect()
}

/// A directory that is mounted as `/etc`, and nameservers on 127.0.0.1, 127.0.0.2 and fe80::53.
struct NamespaceFixture {
    etc: PathBuf,
    servers: [Nameserver; 3],
}

impl NamespaceFixture {
    /// Runs `test` again in new namespaces and returns `None`. That second run gets the fixture.
    async fn enter(test: &str) -> Option<Self> {
        if let Some(etc) = env::var_os("DNS_TEST_ETC") {
            let link_local = SocketAddrV6::new("fe80::53".parse().unwrap(), 53, 0, 1);
            let start = async |address| Nameserver::bind(address).await.unwrap();
            let servers = [
                start(([127, 0, 0, 1], 53).into()).await,
                start(([127, 0, 0, 2], 53).into()).await,
                start(link_local.into()).await,
            ];
            let etc = etc.into();
            return Some(Self { etc, servers });
        }

        let etc = env::temp_dir().join(format!("{test}-{}", std::process::id()));
        fs::create_dir(&etc).unwrap();
        fs::write(etc.join("nsswitch.conf"), "hosts: files dns\n").unwrap();
        fs::write(etc.join("host.conf"), "multi on\n").unwrap();
        // getent leaves out a family in which the machine has no address but loopback.
        let script = r#"ip link set lo up && ip addr add 192.0.2.1/32 dev lo &&
            ip addr add fe80::53/64 dev lo nodad && mount --bind "$DNS_TEST_ETC" /etc && exec "$@""#;
        let output = Command::new("unshare")
            .args(["--net", "--mount", "sh", "-c", script, "sh"])
            .arg(env::current_exe().unwrap())
            .args(["--ignored", "--exact", &format!("dns_glibc::{test}")])
            .env("DNS_TEST_ETC", &etc)
            .output();
        fs::remove_dir_all(&etc).unwrap();
        let output = output.unwrap();
        let output_text =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output_text.contains("ok. 1 passed"), "{output_text}");
        None
    }

    /// The link-local nameserver answers as the second one does.
    fn configure(&self, conf: Option<&str>, hosts: &str, [first, second]: [Answer; 2]) {
        let path = self.etc.join("resolv.conf");
        match conf {
            Some(text) => fs::write(path, text).unwrap(),
            None => fs::remove_file(path).unwrap(),
        }
        fs::write(self.etc.join("hosts"), hosts).unwrap();
        for (server, answer) in self.servers.iter().zip([first, second.clone(), second]) {
            server.set_answer_for_both_families("a.test", answer);
        }
    }
}
