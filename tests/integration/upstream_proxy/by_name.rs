//! A proxy that is trusted to resolve names and check their addresses.

use std::collections::HashSet;
use std::error::Error;

use egress_guard::{Client, ErrorKind, LivePolicy, Redirects, Refusal};

use super::mock::{MockProxy, SCHEMES, create_fixed_reply_proxy, create_http_policy};
use crate::support::*;

fn build_with_trusted_proxy(builder: egress_guard::ClientBuilder) -> Client {
    let builder = builder.redirects(Redirects::follow(1));
    builder.trust_proxy_to_check_addresses().build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn name_is_sent_without_lookup_and_reported() {
    for scheme in ["http", "socks5", "socks5h"] {
        let proxy = MockProxy::new();
        let client = build_with_trusted_proxy(proxy.client_builder(scheme));
        let url = "http://Bücher.example.:8080";

        let checked = client.check(url).await.unwrap();
        assert!(checked.hops[0].proxy_chooses_address && proxy.network.dials().is_empty());
        for reused in [false, true] {
            let response = client.get(url).send().await.unwrap();
            let hop = &response.receipt().hops[0];
            assert!(hop.proxy_chooses_address && hop.addresses.is_empty());
            assert_eq!((hop.peer, hop.reused), (None, reused));
        }
        let connection = client.connector().connect(url).await.unwrap();
        assert!(connection.proxy_chose_address());
        assert_eq!(connection.peer(), (parse_ip(PRIVATE_IP), 3128).into());

        assert_eq!(proxy.targets.to_vec(), ["xn--bcher-kva.example:8080"; 2]);
        assert!(proxy.network.lookups().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn checks_without_lookup_apply_to_every_hop() {
    let hosts = "a.example:25 denied.example metadata.google.internal. 10.0.0.1 0xa.1 167772161 \
                 012.0.0.1 10.0.0.1. %31%30.0.0.1 0 [::1] [::ffff:10.0.0.1] [64:ff9b::a00:1] \
                 169.254.169.254 45.0.0.1 localhost LOCALHOST. x.localhost ip6-localhost \
                 localhost.localdomain";
    for scheme in SCHEMES {
        let proxy = MockProxy::new();
        let policy = create_http_policy().deny_hosts(["denied.example"]).unwrap();
        let client = build_with_trusted_proxy(proxy.client_builder(scheme).policy(policy));
        for url in hosts.split(' ').map(|host| format!("http://{host}/")) {
            assert_error_kind(client.check(&url).await, ErrorKind::Blocked);
            assert_error_kind(client.get(&url).send().await, ErrorKind::Blocked);
            let redirected = client.get(format!("http://a.example/?{url}"));
            assert_error_kind(redirected.send().await, ErrorKind::Blocked);
        }
        assert_eq!(
            HashSet::from_iter(proxy.targets.to_vec()),
            HashSet::from(["a.example:80".to_owned()])
        );
        assert!(proxy.network.lookups().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn allowed_literals_and_localhost_are_sent_as_addresses() {
    for scheme in SCHEMES {
        let proxy = MockProxy::new();
        let policy = create_http_policy().allow(parse_ip("127.0.0.1").into());
        let client = build_with_trusted_proxy(
            proxy
                .client_builder(scheme)
                .policy(policy.skip_refused_addresses()),
        );
        for url in ["http://0x2d.9.1", "http://localhost"] {
            let response = client.get(url).send().await.unwrap();
            assert!(!response.receipt().hops[0].proxy_chooses_address);
        }
        assert_eq!(proxy.targets.to_vec(), ["45.9.0.1:80", "127.0.0.1:80"]);
    }
}

#[tokio::test(start_paused = true)]
async fn pooled_tunnel_is_checked_per_tenant_with_current_policy() {
    let proxy = MockProxy::new();
    let closed = create_http_policy().deny_hosts(["a.example"]).unwrap();
    let policy = LivePolicy::new(create_http_policy().tenant("bank", closed.clone()).unwrap());
    let client = build_with_trusted_proxy(proxy.client_builder("http").live_policy(&policy));
    let get = async |client: &Client| client.get("http://a.example").send().await;

    get(&client).await.unwrap();
    assert_error_kind(get(&client.tenant("bank")).await, ErrorKind::Blocked);
    assert_error_kind(get(&client.restrict(closed)).await, ErrorKind::Blocked);
    assert!(get(&client).await.unwrap().receipt().hops[0].reused);
    policy.replace(Default::default());
    let error = assert_error_kind(get(&client).await, ErrorKind::Blocked);
    assert_eq!(error.refusal(), Some(Refusal::PlainHttp));
}

#[tokio::test(start_paused = true)]
async fn proxy_refusal_is_final_and_has_uniform_message() {
    let cases: [(_, &[u8], _, _); 5] = [
        ("http", b"HTTP/1.1 403 s3cret\r\n\r\n", "403", false),
        ("http", b"HTTP/1.1 407 s3cret\r\n\r\n", "407", false),
        ("http", b"HTTP/1.1 502 s3cret\r\n\r\n", "502", true),
        ("socks5", b"\x05\0\x05\x02\0\x01", "not allow", false),
        ("socks5", b"\x05\0\x05\x04\0\x01", "not reach", true),
    ];
    let mut messages = HashSet::new();
    for (scheme, proxy_reply, expected_message, is_transient) in cases {
        let network = create_fixed_reply_proxy(proxy_reply);
        // Nothing listens at the second address, and that failure must not hide the answer.
        network.dns(
            "proxy.internal",
            [parse_ip(PRIVATE_IP), parse_ip("10.0.0.2")],
        );
        let builder = network.client().proxy(format!("{scheme}://proxy.internal"));
        let client = build_with_trusted_proxy(builder);
        let error = assert_error_kind(
            client.get("https://a.example").send().await,
            ErrorKind::Connect,
        );
        assert_eq!(error.is_transient(), is_transient, "{error:?}");
        assert_eq!(network.dials().len(), 1);
        let reason = error.receipt().hops[0].proxy_error.as_ref().unwrap();
        assert!(reason.contains(expected_message), "{reason}");
        assert!(error.source().is_none() && !format!("{error:?} {reason}").contains("s3cret"));
        messages.insert(error.to_string());
    }
    assert_eq!(messages.len(), 1, "{messages:?}");
}

#[tokio::test(start_paused = true)]
async fn target_is_not_dialed_when_proxy_lookup_fails() {
    let network = create_network();
    let client = build_with_trusted_proxy(network.client().proxy("http://proxy.internal"));
    let error = assert_error_kind(
        client.get("https://a.example").send().await,
        ErrorKind::Connect,
    );
    assert!(
        error.to_string().contains("own name did not resolve"),
        "{error}"
    );
    assert!(network.dials().is_empty());
}

#[test]
fn trust_mode_requires_proxy_and_is_never_implied() {
    let without_proxy = create_network().client().trust_proxy_to_check_addresses();
    for builder in [without_proxy, MockProxy::new().client_builder("socks5h")] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains("`trust_proxy_to_check_addresses`") && error.contains("`proxy`"));
    }
}
