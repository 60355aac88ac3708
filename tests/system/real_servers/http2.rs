//! HTTP/2 through `Client`, against nginx and Node's `http2` server.

use std::collections::HashMap;
use std::fs;

use egress_guard::{Bytes, Client, ClientBuilder, Delivery, Error, ErrorKind, Response};
use futures_util::{StreamExt, stream};
use http::Version;
use tokio::time::timeout;

use super::daemon::Daemon;
use crate::support::loopback::{ALLOWED_IP, LoopbackFixture};
use crate::support::pki::CertificateAuthority;
use crate::support::{assert_error_kind, read_until_closed, secs, write_and_flush};

/// The same paths as `node.js` has. `return` alone would answer a POST without reading its body,
/// so `mirror` reads it first.
const LOCATIONS: &str = r#"
    client_max_body_size 0;
    location /post/ { mirror /mirror; error_page 404 405 = @posted; log_not_found off; }
    location /mirror { return 204; }
    location @posted { access_log posts.log; return 200 ok; }
    location /files/ { dav_methods PUT; create_full_put_path on; gzip on; gzip_types *; }
    location /small { client_max_body_size 1k; }
    location /target { return 200 "$http_host $request_uri"; }
"#;
const CONCURRENCY: usize = 64;
/// Far more than any window or socket buffer holds.
const LARGE_BODY_SIZE: usize = 16 << 20;

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn concurrent_posts_share_one_connection() {
    for origin in Origin::start_both() {
        let responses = origin.post_all(500, async || {}).await;
        assert_eq!(origin.assert_each_arrived_once(&responses).len(), 1);
    }
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn nginx_request_limit_loses_no_post() {
    for (directive, limit, posts) in [
        ("keepalive_requests 1;", 1, 100),
        ("keepalive_requests 3;", 3, 150),
        ("keepalive_requests 100;", 100, 1_000),
        ("", 1_000, 2_500),
    ] {
        let origin = Origin::start_nginx(directive);
        let responses = origin.post_all(posts, async || {}).await;
        let connections = origin.assert_each_arrived_once(&responses);
        assert_eq!(connections.iter().max(), Some(&limit));
        // With a limit of 1, the GOAWAY comes before a second request can join the connection.
        assert!(limit == 1 || count_resent(&responses) > 0, "{directive}");
    }
}

#[tokio::test]
#[ignore = "needs node and dnsmasq"]
async fn node_session_close_loses_no_post() {
    for (after, posts) in [(3, 150), (100, 1_000)] {
        let origin = Origin::start_node(&format!(r#"{{"end": "close", "after": {after}}}"#));
        let responses = origin.post_all(posts, async || {}).await;
        assert!(origin.assert_each_arrived_once(&responses).len() > 1);
    }
}

/// After `goaway()`, Node still runs its handler for the streams that came in the same read,
/// although its GOAWAY says that it did not process them. No client can know that.
#[tokio::test]
#[ignore = "needs node and dnsmasq"]
async fn post_is_resent_after_node_goaway_only_if_reported_unprocessed() {
    let origin = Origin::start_node(r#"{"end": "goaway", "after": 20}"#);
    let responses = origin.post_all(300, async || {}).await;
    assert!(count_resent(&responses) > 0);
    for (response, arrivals) in responses.into_iter().zip(origin.count_arrivals(300)) {
        let refusal_count = response.unwrap().receipt().hops[0].times_not_processed as usize;
        assert!((1..=1 + refusal_count).contains(&arrivals));
    }
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn stream_limit_opens_more_connections() {
    for limit in [1, 4] {
        for origin in [
            Origin::start_nginx(&format!("http2_max_concurrent_streams {limit};")),
            Origin::start_node(&format!(
                r#"{{"settings": {{"maxConcurrentStreams": {limit}}}}}"#
            )),
        ] {
            let responses = origin.post_all(500, async || {}).await;
            let connections = origin.assert_each_arrived_once(&responses).len();
            assert!((2..500 / 2).contains(&connections), "{connections}");
            assert_eq!(count_resent(&responses), 0, "the limit was exceeded");
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx and dnsmasq"]
async fn reload_under_load_loses_no_post() {
    let origin = Origin::new(|authority| Daemon::start_nginx_with_workers(authority, LOCATIONS));
    let reload = async || {
        assert!(origin.server.signal_nginx("reload"));
        origin.server.wait_for_log_line("gracefully shutting down");
    };
    let responses = origin.post_all(800, reload).await;
    origin.server.wait_for_log_line("exited with code 0");
    assert!(origin.assert_each_arrived_once(&responses).len() > 1);
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn graceful_stop_leaves_each_post_answered_or_not_sent() {
    let nginx = Origin::new(|authority| Daemon::start_nginx_with_workers(authority, LOCATIONS));
    let quit = async || {
        assert!(nginx.server.signal_nginx("quit"));
        nginx.server.wait_for_log_line("gracefully shutting down");
    };
    let from_nginx = nginx.post_all(800, quit).await;
    nginx.server.wait_for_log_line("exited with code 0");

    let node = Origin::start_node("{}");
    let stop = async || {
        drop(
            node.get(&node.client_builder().build().unwrap(), "/stop")
                .await,
        )
    };
    let from_node = node.post_all(3_000, stop).await;

    for (origin, responses) in [(nginx, from_nginx), (node, from_node)] {
        assert!(responses[0].is_ok() && responses.last().unwrap().is_err());
        let arrivals = origin.count_arrivals(responses.len());
        for (response, arrivals) in responses.iter().zip(arrivals) {
            match response {
                Ok(response) => assert_eq!((response.status().as_u16(), arrivals), (200, 1)),
                Err(error) => {
                    assert_eq!(
                        (error.delivery(), arrivals),
                        (Delivery::NotSent, 0),
                        "{error:?}"
                    );
                }
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn idle_close_loses_no_post() {
    // Each wait blocks the runtime, so the client has not read the GOAWAY when it sends the POST.
    let nginx = Origin::start_nginx("keepalive_timeout 100ms;");
    let client = nginx.client_builder().build().unwrap();
    nginx.get(&client, "/").await;
    // Once nginx has closed a younger connection, it has closed the pooled one.
    let (connector, url) = (client.connector(), nginx.server.url("/"));
    let wait_for_idle_close = async {
        let mut younger = connector.connect(&url).await.unwrap();
        write_and_flush(&mut younger, b"GET / HTTP/1.1\r\nhost: a.test\r\n\r\n")
            .await
            .unwrap();
        timeout(secs(20), read_until_closed(&mut younger))
            .await
            .unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            tokio::runtime::Runtime::new()
                .unwrap()
                .block_on(wait_for_idle_close)
        });
    });
    assert_posts_on_a_new_connection(&nginx, &client).await;

    let node = Origin::start_node(r#"{"idle": 100}"#);
    let client = node.client_builder().build().unwrap();
    node.get(&client, "/").await;
    node.server.wait_for_log_line("closed session 1.");
    assert_posts_on_a_new_connection(&node, &client).await;
}

async fn assert_posts_on_a_new_connection(origin: &Origin, client: &Client) {
    let response = origin.post(client, 0).await;
    let hop = &response.as_ref().unwrap().receipt().hops[0];
    assert!(!hop.reused, "{hop:?}");
    origin.get(client, "/").await;
    origin.assert_each_arrived_once(&[response]);
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn large_uploads_and_downloads_are_intact() {
    let mut file = vec![0; LARGE_BODY_SIZE];
    fastrand::Rng::with_seed(1).fill(&mut file);
    let file = Bytes::from(file);
    for origin in Origin::start_both() {
        let client = origin.client_builder().build().unwrap();
        let put = client.put(origin.server.url("/files/a")).body(file.clone());
        let put = put.send().await.unwrap().error_for_status().unwrap();

        let get = || origin.get(&client, "/files/a");
        for response in <[_; 2]>::from(tokio::join!(get(), get())) {
            assert!(*response.bytes() == file);
            assert_eq!(get_connection_id(&response), get_connection_id(&put));
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn gzip_is_decoded_and_limited_and_connection_is_reused() {
    let page: String = (0..50_000).map(|n| format!("this is line {n}\n")).collect();
    for origin in Origin::start_both() {
        let (client, url) = (
            origin.client_builder().build().unwrap(),
            origin.server.url("/files/a"),
        );
        let put = client.put(&url).body(page.clone()).send().await.unwrap();
        let get = |cap| {
            client
                .get(&url)
                .accept_compression()
                .max_response_bytes(cap)
        };

        let error = assert_error_kind(get(page.len() / 10).send().await, ErrorKind::TooLarge);
        assert!(error.partial_body().starts_with(b"this is line 0\n"));
        let response = get(page.len()).send().await.unwrap();
        assert!(response.text() == page);
        assert!(response.receipt().hops[0].bytes_received * 4 < page.len() as u64);
        assert_eq!(response.version(), Version::HTTP_2);
        assert_eq!(get_connection_id(&response), get_connection_id(&put));
    }
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn early_413_is_response() {
    let upload = Bytes::from(vec![b'x'; LARGE_BODY_SIZE]);
    for origin in Origin::start_both() {
        let client = origin.client_builder().build().unwrap();
        for _ in 0..5 {
            let post = client
                .post(origin.server.url("/small"))
                .body(upload.clone());
            let response = post.send().await.unwrap();
            assert_eq!(
                (response.status().as_u16(), response.version()),
                (413, Version::HTTP_2)
            );
            assert!(response.text().to_lowercase().contains("too large"));
            assert!(response.receipt().hops[0].upload_was_cut_short);
            origin.get(&client, "/").await;
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn early_200_with_stopped_upload_is_error_with_response() {
    let upload = Bytes::from(vec![b'x'; LARGE_BODY_SIZE]);
    for origin in Origin::start_both() {
        let client = origin.client_builder().build().unwrap();
        for _ in 0..5 {
            let post = client.post(origin.server.url("/")).body(upload.clone());
            let error = assert_error_kind(post.send().await, ErrorKind::Protocol);
            assert!(error.upload_was_cut_short(), "{error:?}");
            assert_eq!(error.status().map(u16::from), Some(200));
            assert_eq!(error.partial_body(), "ok");
        }
    }
}

#[tokio::test]
#[ignore = "needs node and dnsmasq"]
async fn upload_completes_after_early_200_if_server_keeps_reading() {
    let origin = Origin::start_node("{}");
    let client = origin.client_builder().build().unwrap();
    let post = client
        .post(origin.server.url("/drain"))
        .body(vec![b'x'; LARGE_BODY_SIZE]);
    assert_eq!(post.send().await.unwrap().text(), "ok");
    origin
        .server
        .wait_for_log_line(&format!("drained {LARGE_BODY_SIZE}."));
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn small_unread_post_succeeds() {
    for origin in Origin::start_both() {
        let client = origin.client_builder().build().unwrap();
        let post = |_| {
            client
                .post(origin.server.url("/"))
                .body(vec![b'x'; 200])
                .send()
        };
        let responses = stream::iter(0..500).map(post).buffer_unordered(CONCURRENCY);
        for response in responses.collect::<Vec<_>>().await {
            assert_eq!(response.unwrap().text(), "ok");
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx, node and dnsmasq"]
async fn path_is_unmodified_and_authority_omits_credentials() {
    for origin in Origin::start_both() {
        let (client, port) = (
            origin.client_builder().build().unwrap(),
            origin.server.address.port(),
        );
        for path in ["/target/a%2Fb//c%7e;d?x=%2f&y=a+b&&z", "/target/?"] {
            let url = format!("https://user:secret@a.test:{port}{path}#fragment");
            let response = client.get(url).send().await.unwrap();
            assert_eq!(response.version(), Version::HTTP_2);
            assert_eq!(response.text(), format!("a.test:{port} {path}"));
        }
    }
}

#[tokio::test]
#[ignore = "needs node and dnsmasq"]
async fn server_without_http2_gets_http1() {
    let origin = Origin::start_node(r#"{"http1": true}"#);
    let responses = origin.post_all(200, async || {}).await;
    assert_eq!(origin.count_arrivals(200), [1; 200]);
    for response in responses {
        assert_eq!(response.unwrap().version(), Version::HTTP_11);
    }
}

/// Node still counts a dropped download against the connection's 10 MB of memory. Above that, it
/// resets every new stream with ENHANCE_YOUR_CALM.
#[tokio::test]
#[ignore = "needs node and dnsmasq"]
async fn node_connection_over_memory_limit_fails_only_one_post() {
    let origin = Origin::start_node("{}");
    let client = origin.client_builder().build().unwrap();
    for _ in 0..3 {
        let download = client.get(origin.server.url("/large")).stream().await;
        download.unwrap().chunk().await.unwrap();
    }
    let error = assert_error_kind(origin.post(&client, 0).await, ErrorKind::Protocol);
    assert!(error.to_string().contains("excessive load"), "{error}");
    for number in 1..200 {
        assert_eq!(origin.post(&client, number).await.unwrap().text(), "ok");
    }
}

/// A server for `a.test`, and dnsmasq resolving it.
struct Origin {
    authority: CertificateAuthority,
    server: Daemon,
    dns: Daemon,
}

impl Origin {
    fn new(start: impl FnOnce(&CertificateAuthority) -> Daemon) -> Self {
        let authority = CertificateAuthority::new("test root");
        Self {
            server: start(&authority),
            dns: Daemon::start_dnsmasq(&format!("host-record=a.test,{ALLOWED_IP},300")),
            authority,
        }
    }

    fn start_nginx(directives: &str) -> Self {
        Self::new(|authority| Daemon::start_nginx(authority, &format!("{LOCATIONS}{directives}")))
    }

    fn start_node(options: &str) -> Self {
        Self::new(|authority| Daemon::start_node(authority, options))
    }

    fn start_both() -> [Self; 2] {
        [Self::start_nginx(""), Self::start_node("{}")]
    }

    fn client_builder(&self) -> ClientBuilder {
        Client::builder()
            .offer_http2()
            .policy(LoopbackFixture::create_policy())
            .nameservers([self.dns.address])
            .tls(self.authority.tls_config_builder().build().unwrap())
            .max_request_bytes(LARGE_BODY_SIZE)
            .max_response_bytes(LARGE_BODY_SIZE)
    }

    async fn get(&self, client: &Client, path: &str) -> Response {
        let response = client.get(self.server.url(path)).send().await.unwrap();
        assert_eq!(
            (response.status().as_u16(), response.version()),
            (200, Version::HTTP_2)
        );
        response
    }

    async fn post(&self, client: &Client, number: usize) -> Result<Response, Error> {
        let url = self.server.url(&format!("/post/{number}"));
        client.post(url).body("hello").send().await
    }

    /// Sends numbered POSTs, many at a time, and runs `midpoint_hook` while half are still to be sent.
    async fn post_all(
        &self,
        count: usize,
        midpoint_hook: impl AsyncFn(),
    ) -> Vec<Result<Response, Error>> {
        let client = self.client_builder().build().unwrap();
        let post = async |number| {
            if number == count / 2 {
                midpoint_hook().await;
            }
            self.post(&client, number).await
        };
        let posts = stream::iter(0..count).map(post);
        let responses = posts.buffered(CONCURRENCY).collect().await;
        // nginx logs a request after its answer, and before it reads another.
        client.get(self.server.url("/")).send().await.ok();
        responses
    }

    /// Returns how many times each of the `count` POSTs appears in the server's log.
    fn count_arrivals(&self, count: usize) -> Vec<usize> {
        let log = fs::read_to_string(self.server.directory.join("posts.log")).unwrap();
        let mut arrivals = vec![0; count];
        for rest in log.split("POST /post/").skip(1) {
            arrivals[rest.split(' ').next().unwrap().parse::<usize>().unwrap()] += 1;
        }
        arrivals
    }

    /// Returns how many of the POSTs each connection carried.
    #[track_caller]
    fn assert_each_arrived_once(&self, responses: &[Result<Response, Error>]) -> Vec<usize> {
        let errors = Vec::from_iter(
            responses
                .iter()
                .filter_map(|response| response.as_ref().err()),
        );
        assert!(
            errors.is_empty(),
            "{} failed, as did {:?}",
            errors.len(),
            errors[0]
        );
        let mut connections = HashMap::new();
        for response in responses.iter().flatten() {
            assert_eq!(
                (&*response.text(), response.version()),
                ("ok", Version::HTTP_2)
            );
            *connections.entry(get_connection_id(response)).or_default() += 1;
        }
        assert_eq!(
            self.count_arrivals(responses.len()),
            vec![1; responses.len()]
        );
        connections.into_values().collect()
    }
}

fn get_connection_id(response: &Response) -> &str {
    response.headers()["x-connection"].to_str().unwrap()
}

/// Counts the requests that were refused unprocessed and then resent.
fn count_resent(responses: &[Result<Response, Error>]) -> usize {
    let hops = responses
        .iter()
        .flatten()
        .map(|response| &response.receipt().hops[0]);
    hops.filter(|hop| hop.times_not_processed > 0).count()
}
