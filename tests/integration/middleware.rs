//! The reqwest-middleware client keeps the promises, and its inner reqwest client cannot connect.

#![cfg(feature = "middleware")]

use std::error::Error;
use std::future::pending;
use std::net::TcpListener;
use std::process::Command;

use egress_guard::middleware::{self, find_error};
use egress_guard::testing::Network;
use egress_guard::{Bytes, ClientBuilder, Delivery, ErrorKind, Redirects, Retry, Target};
use http::{Extensions, Version};
use http_body_util::{BodyExt, Full};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, Middleware, Next};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use crate::support::{
    CHUNKED_HEAD, PRIVATE_IP, PUBLIC_IP, URL, build_redirect, build_response, create_network,
    parse_ip, respond_ok, secs, start_mock_server,
};

const SECRET_URL: &str = "https://a.example/s3cret?key=s3cret";

fn build_middleware_client(builder: ClientBuilder) -> ClientWithMiddleware {
    middleware::client(builder.build().unwrap()).unwrap()
}

fn get_error_kind(error: &(dyn Error + 'static)) -> ErrorKind {
    find_error(error)
        .expect("the source chain has an `egress_guard::Error`")
        .kind()
}

/// A network whose server sends `response_prefix` and then keeps the connection idle.
fn create_stalled_network(response_prefix: Vec<u8>) -> Network {
    let (network, response_prefix) = (create_network(), Bytes::from(response_prefix));
    network.serve_raw(parse_ip(PUBLIC_IP), move |mut stream| {
        let response_prefix = response_prefix.clone();
        async move {
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            stream.write_all(&response_prefix).await.unwrap();
            pending::<()>().await;
        }
    });
    network
}

#[tokio::test(start_paused = true)]
async fn request_and_response_are_preserved_across_redirect() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |request| {
        match request.uri().path() {
            "/old" => build_redirect(307, "/new?page=2"),
            _ => build_response(201, request.body().clone()),
        }
    });
    let http = build_middleware_client(network.client().redirects(Redirects::follow(1)));
    let request = http.patch("https://kim:pw@a.example/old").body("hello");
    let request = request.header("x-tag", "1").header("x-tag", "2");
    let response = request.send().await.unwrap();

    assert_eq!(response.status(), 201);
    assert_eq!(response.url().as_str(), "https://a.example/new?page=2");
    assert_eq!(response.headers()["content-length"], "5");
    assert_eq!(response.text().await.unwrap(), "hello");
    let sent = requests.last();
    assert_eq!(sent.method(), "PATCH");
    assert_eq!(sent.headers()["authorization"], "Basic a2ltOnB3");
    assert_eq!(Vec::from_iter(sent.headers().get_all("x-tag")), ["1", "2"]);
}

#[tokio::test(start_paused = true)]
async fn response_has_server_http_version() {
    let network = create_stalled_network(b"HTTP/1.0 204 No Content\r\n\r\n".into());
    let response = build_middleware_client(network.client())
        .get(URL)
        .send()
        .await
        .unwrap();
    assert_eq!(response.version(), Version::HTTP_10);
}

#[tokio::test(start_paused = true)]
async fn streaming_body_is_sent_once_within_size_limit() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", |_| build_response(503, ""));
    let client = network.client().retry(Retry::even_if_sent(2));
    let http = build_middleware_client(client.max_request_bytes(5));
    // Mapping a body's frames hides its length.
    let stream = |text| reqwest::Body::wrap(Full::new(Bytes::from(text)).map_frame(|frame| frame));

    http.post(URL).body(stream("hello")).send().await.unwrap();
    assert_eq!(requests.last().headers()["transfer-encoding"], "chunked");
    let declared = http.post(URL).header("content-length", 5);
    declared.body(stream("hello")).send().await.unwrap();
    assert_eq!(requests.last().headers()["content-length"], "5");
    assert_eq!(requests.last().body(), "hello");

    let too_long = http.post(URL).body(stream("hello!")).send().await;
    assert!(find_error(&too_long.unwrap_err()).is_some());
    assert_eq!(requests.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn response_stream_obeys_client_or_request_timeout() {
    let http = build_middleware_client(
        create_stalled_network([CHUNKED_HEAD, b"2\r\nhi\r\n"].concat()).client(),
    );
    for (request, expected_seconds) in [(http.get(URL), 30), (http.get(URL).timeout(secs(3)), 3)] {
        let started = Instant::now();
        let mut response = request.send().await.unwrap();
        assert_eq!(response.chunk().await.unwrap().unwrap(), "hi");
        let error = response.chunk().await.unwrap_err();
        assert_eq!(get_error_kind(&error), ErrorKind::Timeout);
        assert_eq!(started.elapsed().as_secs(), expected_seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn size_limit_error_omits_path_after_without_url() {
    let network = create_stalled_network([CHUNKED_HEAD, b"5\r\nhello\r\n0\r\n\r\n"].concat());
    let http = build_middleware_client(network.client().max_response_bytes(4));
    let response = http.get(SECRET_URL).send().await.unwrap();
    let error = response.text().await.unwrap_err();
    assert_eq!(get_error_kind(&error), ErrorKind::TooLarge);
    // A 200 keeps its full URL, which reqwest adds to the error.
    assert!(error.to_string().contains("s3cret"));
    assert!(!format!("{:?}", error.without_url()).contains("s3cret"));
}

#[tokio::test(start_paused = true)]
async fn error_status_hides_path_and_query_from_reqwest() {
    for status in [400, 404, 500] {
        let truncated = format!("HTTP/1.1 {status} X\r\ncontent-length: 9\r\n\r\nx");
        let http = build_middleware_client(create_stalled_network(truncated.into()).client());
        let response = http.get(SECRET_URL).send().await.unwrap();
        assert_eq!(response.url().as_str(), URL);
        let target = response.extensions().get::<Target>().unwrap();
        assert_eq!(target.to_url(), SECRET_URL);

        let debug_text = format!("{response:?}");
        let status_error = response.error_for_status_ref().unwrap_err();
        let body_error = response.text().await.unwrap_err();
        let text =
            format!("{debug_text} {status_error} {status_error:?} {body_error} {body_error:?}");
        assert!(!text.contains("s3cret"), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn find_error_unwraps_transparent_wrapper() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct TransparentError(reqwest_middleware::Error);

    let request = build_middleware_client(Network::new().client()).get(URL);
    let error = TransparentError(request.send().await.unwrap_err());
    assert_eq!(get_error_kind(&error), ErrorKind::Dns);
    assert_eq!(error.to_string(), find_error(&error).unwrap().to_string());
}

#[tokio::test(start_paused = true)]
async fn blocked_error_is_found_and_omits_path() {
    #[derive(Debug, thiserror::Error)]
    #[error("the SDK failed")]
    struct SdkError(#[source] reqwest_middleware::Error);

    let network = Network::new();
    network.dns("a.example", [parse_ip(PRIVATE_IP)]);
    let http = build_middleware_client(network.client());
    for url in [SECRET_URL, "https://169.254.169.254/s3cret"] {
        let error = http.get(url).send().await.unwrap_err();
        assert!(!format!("{error} {error:#} {error:?}").contains("s3cret"));
        assert_eq!(find_error(&error).unwrap().delivery(), Delivery::NotSent);
        assert_eq!(get_error_kind(&SdkError(error)), ErrorKind::Blocked);
    }
    assert_eq!(network.dials(), []);
    assert!(find_error(&http.get("no URL").send().await.unwrap_err()).is_none());
}

#[tokio::test(start_paused = true)]
async fn url_changed_by_other_middleware_is_checked() {
    struct RewriteHost;

    #[async_trait::async_trait]
    impl Middleware for RewriteHost {
        async fn handle(
            &self,
            mut request: Request,
            extensions: &mut Extensions,
            next: Next<'_>,
        ) -> reqwest_middleware::Result<Response> {
            request
                .url_mut()
                .set_ip_host(parse_ip("127.0.0.1"))
                .unwrap();
            next.run(request, extensions).await
        }
    }

    let client = create_network().client().build().unwrap();
    let http = middleware::client_with(client, |stack| stack.with(RewriteHost)).unwrap();
    let error = http.get(URL).send().await.unwrap_err();
    assert_eq!(get_error_kind(&error), ErrorKind::Blocked);
}

#[tokio::test(start_paused = true)]
async fn reqwest_normalizes_url_before_middleware() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let request =
        build_middleware_client(network.client()).get("https://a.example\\x/../a\n/{b}?it's");
    request.send().await.unwrap();
    assert_eq!(requests.last().uri(), "/a/%7Bb%7D?it%27s");
}

/// The next test runs this one again, with proxy variables set.
#[tokio::test]
async fn inner_client_cannot_connect() {
    let blocked_listener = bind_blocked_listener();
    let port = blocked_listener.local_addr().unwrap().port();
    let inner: reqwest::Client = build_middleware_client(Network::new().client())
        .as_ref()
        .clone();
    let unguarded = ClientWithMiddleware::from(inner.clone());

    for origin in ["http://127.0.0.1", "https://127.0.0.1", "http://localhost"] {
        let url = format!("{origin}:{port}/");
        let direct = inner.get(&url).timeout(secs(2)).send().await;
        let rewrapped = unguarded.get(&url).timeout(secs(2)).send().await;
        assert!(blocked_listener.accept().is_err(), "{origin} was reached");
        assert!(format!("{direct:?}").contains("send through egress-guard"));
        assert!(rewrapped.unwrap_err().is_connect());
    }
}

#[test]
fn inner_client_cannot_connect_to_proxy() {
    let blocked_listener = bind_blocked_listener();
    let proxy = format!("http://{}", blocked_listener.local_addr().unwrap());
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "middleware::inner_client_cannot_connect"])
        .envs(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, &proxy)))
        .env_remove("NO_PROXY")
        .env_remove("no_proxy")
        .output()
        .unwrap();
    assert!(blocked_listener.accept().is_err(), "the proxy was reached");
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("1 passed"), "{report}");
}

fn bind_blocked_listener() -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}
