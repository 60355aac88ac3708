//! The redirect hook and options.

use egress_guard::testing::Network;
use egress_guard::{Client, ErrorKind, Policy, Redirects};

use crate::support::*;

const OTHER_URL: &str = "https://b.example/";

fn build_following_client(network: &Network) -> Client {
    let builder = network.client().policy(Policy::default().allow_http());
    builder.redirects(Redirects::follow(5)).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn hook_receives_redirect_and_can_stop() {
    let network = Network::new();
    start_mock_server(&network, "a.example", |_| {
        build_redirect(302, "//b.example/x?y")
    });
    let (requests, log) = (
        start_mock_server(&network, "b.example", respond_ok),
        Log::new(),
    );
    let hook_log = log.clone();
    // Without the callback, a 302 to a POST is an error.
    let request = build_following_client(&network)
        .post(URL)
        .on_redirect(move |redirect| {
            let (from, to) = (redirect.from().to_url(), redirect.to().to_url());
            hook_log.push(format!(
                "{from} {} {to} {:?}",
                redirect.status(),
                redirect.headers()["location"]
            ));
            redirect.stop();
            Ok(())
        });
    assert_eq!(request.send().await.unwrap().status(), 302);
    let expected = r#"https://a.example/ 302 Found https://b.example/x?y "//b.example/x?y""#;
    assert_eq!(
        (log.to_vec(), requests.len()),
        (vec![expected.to_owned()], 0)
    );
}

#[tokio::test(start_paused = true)]
async fn hook_header_is_dropped_at_next_origin() {
    let network = Network::new();
    start_mock_server(&network, "a.example", |_| build_redirect(302, OTHER_URL));
    let b = start_mock_server(&network, "b.example", |_| {
        build_redirect(302, "https://c.example/")
    });
    let c = start_mock_server(&network, "c.example", respond_ok);
    let request = build_following_client(&network)
        .get(URL)
        .header("x-a", "for a");
    let request = request.on_redirect(|redirect| match redirect.to().origin().host() {
        "b.example" => redirect.set_header("x-b", "for b"),
        _ => Ok(()),
    });
    request.send().await.unwrap();
    assert_eq!(b.last().headers()["x-b"], "for b");
    assert!(!b.last().headers().contains_key("x-a") && !c.last().headers().contains_key("x-b"));
}

#[tokio::test(start_paused = true)]
async fn hook_cannot_bypass_policy_or_limits() {
    let network = Network::new();
    start_mock_server(&network, "a.example", |_| {
        build_redirect(302, format!("https://{PRIVATE_IP}/"))
    });
    start_mock_server(&network, "b.example", |_| build_redirect(302, OTHER_URL));
    let client = build_following_client(&network);
    assert_error_kind(
        client.get(URL).on_redirect(|_| Ok(())).send().await,
        ErrorKind::Blocked,
    );
    assert_error_kind(
        client.get(OTHER_URL).on_redirect(|_| Ok(())).send().await,
        ErrorKind::Redirect,
    );
    let host_override = client
        .get(OTHER_URL)
        .on_redirect(|next| next.set_header("host", "c.example"));
    assert_error_kind(host_override.send().await, ErrorKind::InvalidRequest);
    let unused = client
        .get(OTHER_URL)
        .redirects(Redirects::refuse())
        .on_redirect(|_| Ok(()));
    assert_error_kind(unused.send().await, ErrorKind::InvalidRequest);
}

#[tokio::test(start_paused = true)]
async fn downgrade_requires_option_and_policy() {
    let network = Network::new();
    start_mock_server(&network, "a.example", |_| {
        build_redirect(302, "http://b.example/")
    });
    start_mock_server(&network, "b.example", respond_ok);
    let (permissive, strict) = (
        build_following_client(&network),
        network.client().build().unwrap(),
    );
    let with_downgrade = Redirects::follow(1).allow_https_to_http();
    assert_error_kind(permissive.get(URL).send().await, ErrorKind::Redirect);
    assert_error_kind(
        strict.get(URL).redirects(with_downgrade).send().await,
        ErrorKind::Blocked,
    );
    permissive
        .get(URL)
        .redirects(with_downgrade)
        .send()
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn plain_get_keeps_preconditions_only_on_https_upgrade() {
    for (from, to, is_kept) in [
        ("http://a.example/old", URL, true),
        ("http://a.example/old", OTHER_URL, false),
        ("https://a.example:8443/old", URL, false),
    ] {
        let network = Network::new();
        let handler = move |request: &http::Request<_>| match request.uri().path() {
            "/old" => build_redirect(301, to),
            _ => build_response(200, format!("{:?}", request.headers())),
        };
        start_mock_server(&network, "a.example", handler);
        start_mock_server(&network, "b.example", handler);
        let request = build_following_client(&network)
            .get(from)
            .header("if-none-match", "v1");
        let response = request.bearer_auth("secret").send().await.unwrap();
        assert_eq!(
            response.text().contains("if-none-match"),
            is_kept,
            "{from} {to}"
        );
        assert!(!response.text().contains("authorization"));
    }
}

#[tokio::test(start_paused = true)]
async fn redirect_error_names_only_cross_origin_destination() {
    for (location, expected_message) in [
        ("/next", "to another path,"),
        (OTHER_URL, "to https://b.example"),
    ] {
        let network = Network::new();
        start_mock_server(&network, "a.example", move |_| {
            build_redirect(302, location)
        });
        let request = build_following_client(&network)
            .get(URL)
            .redirects(Redirects::refuse());
        let error = assert_error_kind(request.send().await, ErrorKind::Redirect);
        assert!(error.to_string().contains(expected_message), "{error}");
    }
}
