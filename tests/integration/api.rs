//! URL types, response accessors, and per-request and per-handle settings.

use egress_guard::agent::colvo::{Agent, Outcome};
use egress_guard::testing::Network;
use egress_guard::{Client, Delivery, ErrorKind, IntoTarget, RequestBuilder, Retry, Target};
use http::{Uri, Version};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn all_url_types_convert_to_target() {
    fn get_from_string(client: &Client, url: impl AsRef<str>) -> RequestBuilder {
        client.get(url)
    }
    fn get_from_target(client: &Client, url: impl IntoTarget) -> RequestBuilder {
        client.get(url)
    }

    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    let text = String::from("https://a.example?x=1");
    let (uri, target) = (text.parse::<Uri>().unwrap(), Target::parse(&text).unwrap());
    client.check(&uri).await.unwrap();
    assert_eq!(uri.clone().into_target().unwrap(), target);
    for request in [
        client.get(text.as_str()),
        client.get(&text),
        client.get(text.clone()),
        client.get(url::Url::parse(&text).unwrap()),
        client.get(&target),
        client.get(target),
        client.get(&uri),
        client.get(uri),
        get_from_string(&client, &text),
        get_from_target(&client, &text),
    ] {
        let response = request.send().await.unwrap();
        assert_eq!(response.target().path_and_query(), "/?x=1");
        assert_eq!(requests.last().uri(), "/?x=1");
    }
}

#[tokio::test(start_paused = true)]
async fn uri_is_parsed_as_strictly_as_string() {
    let network = Network::new();
    let client = network.client().build().unwrap();
    for (uri, kind) in [
        ("https://a.example:99999/", ErrorKind::InvalidUrl),
        ("https://[a.example]/", ErrorKind::InvalidUrl),
        ("a.example:443", ErrorKind::InvalidUrl),
        ("/path", ErrorKind::InvalidUrl),
        ("https://0x7f.1/", ErrorKind::Blocked),
    ] {
        assert_error_kind(client.get(Uri::from_static(uri)).send().await, kind);
    }
    assert!(network.lookups().is_empty() && network.dials().is_empty());
}

#[tokio::test(start_paused = true)]
async fn response_exposes_version_and_body() {
    let network = create_single_response_network("HTTP/1.0 200 OK\r\ncontent-length: 2\r\n\r\nok");
    let client = network.client().build().unwrap();
    let response = client.get(URL).send().await.unwrap();
    assert_eq!(response.version(), Version::HTTP_10);
    assert_eq!(response.into_bytes(), "ok");
    let stream = client.get(URL).stream().await.unwrap();
    assert_eq!(stream.version(), Version::HTTP_10);
}

#[tokio::test(start_paused = true)]
async fn error_for_status_keeps_response() {
    let fetch = async |status: u16| {
        let head = format!("HTTP/1.1 {status} s3cret\r\nx-why: no\r\ncontent-length: 6\r\n\r\n");
        let client = create_fixed_response_network(head + "s3cret")
            .client()
            .build()
            .unwrap();
        client.get(URL).send().await.unwrap().error_for_status()
    };
    for status in [200, 300, 399] {
        assert_eq!(fetch(status).await.unwrap().text(), "s3cret");
    }
    for (status, is_transient) in [(400, false), (404, false), (429, true), (599, true)] {
        let error = assert_error_kind(fetch(status).await, ErrorKind::Status);
        let message = format!("https://a.example: the server answered {status}");
        assert_eq!(error.to_string(), message);
        assert_eq!(error.is_transient(), is_transient);
        assert_eq!(error.status().unwrap(), status);
        assert_eq!(error.headers().unwrap()["x-why"], "no");
        assert_eq!(error.partial_body(), "s3cret");
        assert_eq!(error.delivery(), Delivery::Responded);
        assert_eq!(error.receipt().hops[0].status, error.status());
    }
}

#[tokio::test(start_paused = true)]
async fn requests_and_handles_validate_settings_like_builder() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let client = network.client().build().unwrap();
    macro_rules! assert_rejected {
        ($setter:ident, $for_handle:ident, $value:expr) => {
            let build_error = network.client().$setter($value).build().unwrap_err();
            let handle = client.$for_handle($value);
            for request in [client.get(URL).$setter($value), handle.get(URL)] {
                let error = assert_error_kind(request.send().await, ErrorKind::InvalidRequest);
                assert_eq!(error.to_string(), build_error.to_string());
            }
        };
    }
    assert_rejected!(timeout, with_timeout, secs(0));
    assert_rejected!(read_timeout, with_read_timeout, secs(0));
    assert_rejected!(retry, with_retry, Retry::only_unsent(0));
    assert_rejected!(retry, with_retry, Retry::none().total_timeout(secs(0)));
    assert!(network.lookups().is_empty());

    let overridden = client.with_timeout(secs(0)).get(URL).timeout(secs(1));
    overridden.queue_timeout(secs(0)).send().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn colvo_turn_with_zero_timeout_times_out() {
    let network = create_fixed_response_network(OK_RESPONSE);
    let agent = Agent::new(&network.client().build().unwrap(), URL).unwrap();
    let report = agent.turn_timeout(secs(0)).probe().await;
    assert_eq!(report.outcome, Outcome::Timeout);
    assert!(network.lookups().is_empty());
}

/// A compile-time check: a private field can remove these auto traits.
#[test]
fn public_types_are_send_and_sync() {
    use egress_guard::{
        Client, Connection, Connector, Error, Policy, Receipt, Response, TlsConfig,
    };
    fn assert_send_sync<T: Send + Sync + Unpin + 'static>() {}
    assert_send_sync::<(Client, Connector, Connection, Policy, TlsConfig)>();
    assert_send_sync::<(Response, Receipt, Error)>();
}

/// Every request in flight holds one of these futures, usually inside its task.
#[test]
fn request_future_is_small() {
    let client = egress_guard::testing::Network::new()
        .client()
        .build()
        .unwrap();
    let size = size_of_val(&client.get("https://a.example/").send());
    assert!(size <= 2500, "{size} bytes");
}
