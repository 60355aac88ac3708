//! The request that follows a redirect.

use egress_guard::testing::Network;
use egress_guard::{Bytes, Client, ErrorKind, Method, Policy, Redirects, RequestBuilder};
use http::Request;

use crate::support::*;

/// `a.example/` redirects to `location`, and `b.example/back` to `a.example/end`. Other paths
/// return 200.
fn create_redirect_fixture(status: u16, location: &'static str) -> (Client, Log<Request<Bytes>>) {
    let (network, log) = (Network::new(), Log::new());
    for name in ["a.example", "b.example"] {
        let log = log.clone();
        start_mock_server(&network, name, move |request| {
            log.push(request.clone());
            match request.uri().path() {
                "/" => build_redirect(status, location),
                "/back" => build_redirect(307, "https://a.example/end"),
                _ => respond_ok(request),
            }
        });
    }
    let builder = network.client().policy(Policy::default().allow_http());
    (
        builder.redirects(Redirects::follow(5)).build().unwrap(),
        log,
    )
}

async fn assert_redirect_error(request: RequestBuilder, expected_message: &str) {
    let error = assert_error_kind(request.send().await, ErrorKind::Redirect);
    assert!(error.to_string().contains(expected_message), "{error}");
}

#[tokio::test(start_paused = true)]
async fn default_redirect_error_has_status_and_location() {
    for status in [301, 302, 303, 307, 308] {
        let network = Network::new();
        start_mock_server(&network, "a.example", move |_| {
            build_redirect(status, "https://www.a.example/x").map(|_| "moved".into())
        });
        let client = network.client().build().unwrap();
        let error = assert_error_kind(client.get(URL).send().await, ErrorKind::Redirect);
        assert_eq!(error.status().unwrap(), status);
        assert_eq!(
            error.location().unwrap().to_url(),
            "https://www.a.example/x"
        );
        assert_eq!(error.partial_body(), "moved");
        assert_eq!(network.lookups(), ["a.example"]);

        let response = client
            .get(URL)
            .redirects(Redirects::as_response())
            .send()
            .await;
        assert_eq!(response.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn other_3xx_statuses_are_responses() {
    for status in [300, 304, 305, 306, 309] {
        let (client, _) = create_redirect_fixture(status, "/next");
        assert_eq!(client.get(URL).send().await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn method_changes_only_on_303() {
    for (status, sent, expected) in [
        (301, Method::GET, Some((Method::GET, "body"))),
        (302, Method::HEAD, Some((Method::HEAD, "body"))),
        (301, Method::POST, None),
        (302, Method::DELETE, None),
        (303, Method::POST, Some((Method::GET, ""))),
        (303, Method::HEAD, Some((Method::HEAD, ""))),
        (307, Method::POST, Some((Method::POST, "body"))),
        (308, Method::PUT, Some((Method::PUT, "body"))),
    ] {
        let (client, log) = create_redirect_fixture(status, "/next");
        let request = client
            .request(sent, URL)
            .header("content-type", "text/plain");
        let request = request.header("x-key", "k").body("body");
        let Some((method, body)) = expected else {
            assert_redirect_error(request, "into a GET").await;
            continue;
        };
        let response = request.send().await.unwrap();
        assert_eq!(response.target().path_and_query(), "/next");
        assert!(response.receipt().hops[1].reused);
        let last = log.last();
        assert_eq!(
            (last.method(), &last.body()[..]),
            (&method, body.as_bytes())
        );
        assert_eq!(
            last.headers().contains_key("content-type"),
            !body.is_empty()
        );
        assert_eq!(last.headers()["x-key"], "k");
    }
}

#[tokio::test(start_paused = true)]
async fn origin_change_permanently_drops_credentials_and_signatures() {
    for (location, is_kept) in [
        ("/next", true),
        ("https://x:y@A.example.:443/next", true),
        ("https://x:y@b.example/next", false),
        ("https://a.example:8443/next", false),
        ("https://b.example/back", false),
    ] {
        let (client, log) = create_redirect_fixture(302, location);
        let request = client.get("https://u:p@a.example/").header("api-key", "k");
        let request = request.header("accept", "text/html");
        let request =
            request.before_send(|out| out.set_header("x-sig", out.target().path_and_query()));
        request.send().await.unwrap();

        let last = log.last();
        let header = |name| {
            last.headers()
                .get(name)
                .map(|value| value.to_str().unwrap())
        };
        assert_eq!(
            header("authorization"),
            is_kept.then_some("Basic dTpw"),
            "{location}"
        );
        assert_eq!(header("api-key"), is_kept.then_some("k"));
        assert_eq!(header("x-sig"), is_kept.then_some("/next"));
        assert_eq!(
            (header("accept"), header("referer")),
            (Some("text/html"), None)
        );
        assert!(header("user-agent").is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn cross_origin_body_requires_option() {
    let (client, log) = create_redirect_fixture(307, "https://b.example/login");
    assert_redirect_error(client.post(URL).body("data"), "another origin").await;
    assert_eq!(log.len(), 1);

    client.post(URL).send().await.unwrap();
    let allowed = Redirects::follow(1).send_body_across_origins();
    client
        .post(URL)
        .body("data")
        .redirects(allowed)
        .send()
        .await
        .unwrap();
    assert_eq!(log.last().body(), "data");
}

#[tokio::test(start_paused = true)]
async fn range_and_write_keep_preconditions_across_origins() {
    let preconditions = [
        "if-range",
        "if-match",
        "if-none-match",
        "if-modified-since",
        "if-unmodified-since",
    ];
    for (method, name, value, keeps_preconditions) in [
        (Method::GET, "range", "bytes=4-", true),
        (Method::PUT, "content-range", "bytes 4-7/8", true),
        (Method::DELETE, "accept", "text/plain", true),
        (Method::GET, "accept", "text/plain", false),
    ] {
        // The redirect chain changes origin twice.
        let (client, log) = create_redirect_fixture(307, "https://b.example/back");
        let mut request = client.request(method, URL).header(name, value);
        for precondition in preconditions {
            request = request.header(precondition, "v1");
        }
        request.bearer_auth("secret").send().await.unwrap();

        assert_eq!(log.len(), 3);
        for received in &log.to_vec()[1..] {
            let headers = received.headers();
            assert_eq!(headers[name], value);
            assert!(!headers.contains_key("authorization"));
            for precondition in preconditions {
                assert_eq!(
                    headers.contains_key(precondition),
                    keeps_preconditions,
                    "{name} {precondition}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn streaming_body_is_not_replayed() {
    let (client, _) = create_redirect_fixture(307, "/next");
    assert_redirect_error(
        client.post(URL).body(create_streaming_body(["x"])),
        "streaming body",
    )
    .await;
    let (client, _) = create_redirect_fixture(303, "/next");
    client
        .post(URL)
        .body(create_streaming_body(["x"]))
        .send()
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn downgrade_fails_by_default() {
    let (client, _) = create_redirect_fixture(302, "http://a.example/next");
    assert_redirect_error(
        client.get(URL),
        "to http://a.example, and a redirect from https to http",
    )
    .await;
    client.get("http://a.example/").send().await.unwrap();
    let (client, _) = create_redirect_fixture(302, "https://a.example/next");
    client.get("http://a.example/").send().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn redirect_limit_is_exact() {
    let (client, log) = create_redirect_fixture(302, "/");
    assert_redirect_error(
        client.get(URL),
        "to another path, which exceeds the limit of 5",
    )
    .await;
    assert_eq!(log.len(), 6);
}

#[tokio::test(start_paused = true)]
async fn location_must_be_single_http_url() {
    for (lines, is_followed) in [
        ("", false),
        ("location: ftp://b.example/\r\n", false),
        (
            "location: //b.example/a\r\nlocation: //b.example/b\r\n",
            false,
        ),
        (
            "location: //b.example/a\r\nlocation: //b.example/a\r\n",
            true,
        ),
    ] {
        let network = create_fixed_response_network(format!(
            "HTTP/1.1 302 Found\r\n{lines}content-length: 0\r\n\r\n"
        ));
        start_mock_server(&network, "b.example", respond_ok);
        let request = network
            .client()
            .build()
            .unwrap()
            .get(URL)
            .redirects(Redirects::follow(1));
        match is_followed {
            true => assert_eq!(request.send().await.unwrap().text(), "ok"),
            false => assert_redirect_error(request, "no valid").await,
        }
    }
}
