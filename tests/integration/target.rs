//! URL parsing.

use std::collections::HashSet;
use std::hash::BuildHasher;

use egress_guard::{ErrorKind, Target};

use crate::support::loopback::{ALLOWED_IP, LoopbackFixture, Server};
use crate::support::*;

#[test]
fn parse_encodes_only_forbidden_bytes() {
    for (input, expected) in [
        ("https://a.example", "https://a.example/"),
        (
            "\u{feff} HTTPS://A.Example:443/ \r\n\u{200b}",
            "https://a.example/",
        ),
        ("http://a.example:/x", "http://a.example/x"),
        ("https://a.example.:80?x=1", "https://a.example.:80/?x=1"),
        ("https://a.example#\\/x", "https://a.example/"),
        (
            "https://a.example/a/%2e/../b=c,d?",
            "https://a.example/a/%2e/../b=c,d?",
        ),
        (
            "https://a.example//@b.example/%zz",
            "https://a.example//@b.example/%zz",
        ),
        (
            "https://a.example/ü \"<>`?ü '\\",
            "https://a.example/%C3%BC%20%22%3C%3E%60?%C3%BC%20'\\",
        ),
        ("https://bücher.example/", "https://xn--bcher-kva.example/"),
        ("https://u:p@w@my_app.example/", "https://my_app.example/"),
        ("https://[::ffff:8.8.8.8]", "https://[::ffff:808:808]/"),
        ("http://-A-.b-.example", "http://-a-.b-.example/"),
        ("https://0x7f.1/", "https://127.0.0.1/"),
        ("https://[2A00:0::1]:8443", "https://[2a00::1]:8443/"),
    ] {
        assert_eq!(Target::parse(input).unwrap().to_url(), expected);
    }
}

#[test]
fn malformed_url_error_names_cause() {
    let build_url = |rest: &str| format!("https://a.example/{rest}");
    for (input, cause) in [
        ("", "must start with"),
        ("a.example/x", "must start with"),
        ("ftp://a.example", "must start with"),
        ("https:/a.example", "must start with"),
        ("httpsü//", "must start with"),
        ("https://", "no host"),
        ("https:///a.example", "no host"),
        ("https://u:p@/x", "no host"),
        ("https://a.example:99999", "port"),
        ("https://a.example:x", "port"),
        ("https://a.example:+1", "port"),
        ("https://a\"b.example", "host"),
        ("https://a.example /x", "host"),
        ("https://a..example", "host"),
        ("http://a-..example", "not a valid name"),
        ("http://*.a-.example", "not a valid name"),
        (
            &format!("http://{}-.example", "a".repeat(63)),
            "not a valid name",
        ),
        ("https://-a.example", "starts or ends with a hyphen"),
        ("https://www.a-.example", "starts or ends with a hyphen"),
        ("https://[::1", "host"),
        ("https://[fe80::1%25eth0]", "host"),
        ("https://1.2.3.4.5", "host"),
        ("https://a.exa\tmple", "control character"),
        (&build_url("x\r\nhost: b"), "control character"),
        ("https://a.example\\@b.example", "backslash"),
        (&build_url("a\\b?c"), "backslash"),
        (&build_url(&"x".repeat(100_000)), "longer than 32768"),
        (&build_url(&"ü".repeat(16_000)), "longer than 32768"),
    ] {
        let error = assert_error_kind(input.parse::<Target>(), ErrorKind::InvalidUrl);
        assert!(error.to_string().contains(cause), "{input:.40}: {error}");
    }
}

#[tokio::test]
async fn label_with_trailing_hyphen_works_over_http() {
    let loopback = LoopbackFixture::new().await;
    loopback.dns.set_addresses("shop-.test", &[ALLOWED_IP], 0);
    let server = Server::start_tcp((ALLOWED_IP, 0), |socket| {
        serve_fixed_response(socket, OK_RESPONSE.into())
    })
    .await;
    let client = loopback
        .client_builder()
        .policy(LoopbackFixture::create_policy().allow_http());
    let url = format!("http://shop-.test:{}/", server.address.port());
    client.build().unwrap().get(url).send().await.unwrap();
    assert_eq!(server.accepted.len(), 1);
}

#[test]
fn url_length_limit_is_32_kib() {
    let build_url = |length| format!("{:x<length$}", "https://a.example/");
    assert!(Target::parse(&build_url(32 * 1024)).is_ok());
    assert!(Target::parse(&build_url(32 * 1024 + 1)).is_err());
}

#[test]
fn credentials_are_decoded_into_basic_authentication() {
    for (userinfo, expected) in [
        ("u:p%40ss@", Some("Basic dTpwQHNz")),
        ("token@", Some("Basic dG9rZW46")),
        (":p@", Some("Basic OnA=")),
        ("@", None),
    ] {
        let target = Target::parse(&format!("https://{userinfo}a.example")).unwrap();
        assert_eq!(
            target.credentials().map(|value| value.to_str().unwrap()),
            expected
        );
    }
}

#[test]
fn origin_equality_uses_scheme_host_and_port() {
    let origin = |url| Target::parse(url).unwrap().origin().clone();
    let dotted = origin("http://A.example.:81/x");
    assert_eq!(
        (dotted.scheme(), dotted.host(), dotted.port()),
        ("http", "a.example", 81)
    );
    assert_eq!(format!("{dotted:?}"), "http://a.example.:81");
    assert_eq!(origin("https://[::1]").host(), "::1");

    let same = ["https://a.example", "https://u@A.example.:443/x"];
    let others = [
        "http://a.example:443",
        "https://a.example:444",
        "https://b.example",
    ];
    let all: HashSet<_> = same.into_iter().chain(others).map(origin).collect();
    assert_eq!(all.len(), 4);
    let hashes: HashSet<_> = all.iter().map(|item| all.hasher().hash_one(item)).collect();
    assert_eq!(hashes.len(), 4);
    assert!(others.into_iter().all(|url| origin(url) != origin(same[0])));
}

#[test]
fn join_drops_credentials() {
    let base = Target::parse("https://u:p@a.example/dir/page?q").unwrap();
    assert_eq!(
        format!("{base:?}"),
        "Target { origin: https://a.example, .. }"
    );
    for (reference, expected) in [
        (&b"next"[..], "https://a.example/dir/next"),
        (b"?p=2", "https://a.example/dir/page?p=2"),
        ("/menü".as_bytes(), "https://a.example/men%C3%BC"),
        (b"/men\xfc", "https://a.example/men%FC"),
        (
            "//x:y@bücher.example".as_bytes(),
            "https://xn--bcher-kva.example/",
        ),
        (b"\\\\b.example\\x", "https://b.example/x"),
    ] {
        let joined = base.join(reference).unwrap();
        assert_eq!(
            (joined.to_url().as_str(), joined.credentials()),
            (expected, None)
        );
    }
    for reference in ["file:///etc/passwd", "javascript:1", "https://"] {
        assert_error_kind(base.join(reference), ErrorKind::InvalidUrl);
    }

    let moved = base.with_path_and_query("@b.example/ü").unwrap();
    assert_eq!(moved.to_url(), "https://a.example/@b.example/%C3%BC");
    assert_eq!(moved.credentials(), base.credentials());
    assert_error_kind(base.with_path_and_query("/a\r\n"), ErrorKind::InvalidUrl);
}
