use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use egress_guard::ErrorKind;

use crate::support::{create_json_response, create_network, find_error_kind};

recipe!("retry");

#[tokio::test(start_paused = true)]
async fn timeout_and_503_are_retried_until_success() {
    let network = create_network();
    let request_count = AtomicUsize::new(0);
    network.host("a.example", move |_| {
        let index = request_count.fetch_add(1, Relaxed);
        async move {
            if index == 0 {
                tokio::time::sleep(Duration::from_secs(60)).await;
            }
            create_json_response(if index == 1 { 503 } else { 200 }, "".into())
        }
    });
    let http = build_retrying_client(network.client().build().unwrap()).unwrap();
    let response = http.post("https://a.example/").body("event").send().await;
    assert_eq!(response.unwrap().status(), 200);
    let bodies = network.requests().into_iter().map(|sent| sent.into_body());
    assert_eq!(Vec::from_iter(bodies), ["event"; 3]);
}

#[tokio::test(start_paused = true)]
async fn refused_connection_is_retried_up_to_limit() {
    let network = create_network();
    network.dns("a.example", ["45.1.2.3".parse().unwrap()]);
    let http = build_retrying_client(network.client().build().unwrap()).unwrap();
    let error = http.get("https://a.example/").send().await.unwrap_err();
    assert_eq!(network.dials().len(), 3);
    assert_eq!(find_error_kind(&error), Some(ErrorKind::Connect));
}

#[tokio::test(start_paused = true)]
async fn permanent_errors_are_not_retried() {
    let network = create_network();
    let http = build_retrying_client(network.client().build().unwrap()).unwrap();
    for (url, expected) in [
        ("https://private.example/", ErrorKind::Blocked),
        ("https://missing.example/", ErrorKind::Dns),
    ] {
        let error = http.get(url).send().await.unwrap_err();
        assert_eq!(find_error_kind(&error), Some(expected));
    }
    assert_eq!(network.lookups(), ["private.example", "missing.example"]);
}
