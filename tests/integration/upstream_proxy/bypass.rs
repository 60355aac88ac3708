use egress_guard::{ErrorKind, Redirects};

use super::mock::MockProxy;
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn only_bypass_hosts_are_dialed_directly() {
    let list = " A.example., .b.example *.c.example,,45.9.0.0/24,\r\n[2a00::1],2a00::2,\
                d.example:7007;.e.example:80,45.8.9.*,45.7.*.*,45.6.2.3/16,45.5/16,45.4.0.1:81,\
                [2a00::3]:81,*-db.example";
    for (host, is_direct) in [
        ("a.example", true),
        ("a.example.", true),
        ("x.b.example", true),
        ("x.y.c.example", true),
        ("45.9.0.7", true),
        ("[::ffff:45.9.0.7]", true),
        ("[2a00::1]", true),
        ("[2a00::2]", true),
        ("d.example:7007", true),
        ("x.e.example", true),
        ("45.8.9.200", true),
        ("45.7.1.1", true),
        ("45.6.200.1", true),
        ("45.5.200.1", true),
        ("45.4.0.1:81", true),
        ("[2a00::3]:81", true),
        ("main-db.example", true),
        ("d.example", false),
        ("x.e.example:81", false),
        ("45.8.10.1", false),
        ("45.4.0.1", false),
        ("[2a00::3]", false),
        ("x.a.example", false),
        ("b.example", false),
        ("xb.example", false),
        ("45.9.1.7", false),
    ] {
        let proxy = MockProxy::new();
        let name = host.split(':').next().unwrap().trim_end_matches('.');
        proxy.network.dns(name, [parse_ip(PUBLIC_IP)]);
        let client = proxy
            .client_builder("http")
            .proxy_bypass([list])
            .build()
            .unwrap();
        client.get(format!("http://{host}")).send().await.ok();
        let [dialed] = proxy.network.dials()[..] else {
            panic!("{host} was not dialed once");
        };
        assert_eq!(dialed.ip() != parse_ip(PRIVATE_IP), is_direct, "{host}");
    }
}

#[tokio::test(start_paused = true)]
async fn bypass_host_is_checked_and_pinned_with_trusted_proxy() {
    let proxy = MockProxy::new();
    proxy.network.serve_raw(parse_ip(PUBLIC_IP), serve_echo);
    let builder = proxy.client_builder("http").proxy_bypass(["a.example"]);
    let builder = builder.redirects(Redirects::follow(1));
    let client = builder.trust_proxy_to_check_addresses().build().unwrap();
    let url = "http://b.example/?http://a.example/";

    let response = client.get(url).send().await.unwrap();
    let hops = response.receipt().hops.iter();
    let hops = Vec::from_iter(hops.map(|hop| (hop.proxy_chooses_address, hop.peer)));
    assert_eq!(
        hops,
        [
            (true, None),
            (false, Some((parse_ip(PUBLIC_IP), 80).into()))
        ]
    );

    proxy.network.dns("a.example", [parse_ip(PRIVATE_IP)]);
    assert_error_kind(client.get(url).send().await, ErrorKind::Blocked);
    assert_eq!(proxy.targets.to_vec(), ["b.example:80"]);
}

#[test]
fn invalid_bypass_entry_error_suggests_fix() {
    for (entry, fix) in [
        ("*", "leave out the proxy"),
        ("a.example,b.example:http", "localhost:8080"),
        ("http://a.example/", "no scheme or path"),
        ("10.*.0.1", "10.1.0.0/16"),
        ("10.1.2.3/33", "10.1.0.0/16"),
    ] {
        let builder = MockProxy::new()
            .client_builder("http")
            .proxy_bypass([entry]);
        let error = builder.build().unwrap_err().to_string();
        assert!(
            error.starts_with("`proxy_bypass`") && error.contains(fix),
            "{error}"
        );
    }
}
