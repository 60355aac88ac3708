use std::time::Duration;

use egress_guard::ErrorKind;
use {reqwest_middleware04 as reqwest_middleware, reqwest012 as reqwest};

use crate::support::{
    BlockedListener, assert_private_host_blocked, create_network, find_error_kind,
};

recipe!("old_reqwest");

fn get_error_kind(result: Result<Response>) -> Option<ErrorKind> {
    match result.unwrap_err() {
        Error::Middleware(error) => find_error_kind(error.as_ref()),
        Error::Reqwest(_) => None,
    }
}

#[tokio::test(start_paused = true)]
async fn requests_use_guarded_client() {
    let network = create_network();
    network.host("a.example", async |request| {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let response = http::Response::builder().status(201);
        let response = response.header("x-echo", &request.headers()["x-key"]);
        response.body(request.into_body()).unwrap()
    });
    let http = build_guarded_client(network.client().build().unwrap()).unwrap();
    let put = || http.put("https://a.example/p?q").header("x-key", "k");

    for body in ["hi".into(), reqwest::Body::wrap(String::from("hi"))] {
        let reply = put().body(body).send().await.unwrap();
        assert_eq!(reply.status(), 201);
        assert_eq!(reply.url().as_str(), "https://a.example/p?q");
        assert_eq!(reply.headers()["x-echo"], "k");
        assert_eq!(reply.text().await.unwrap(), "hi");
    }
    let timed_out = put().timeout(Duration::from_secs(1)).send().await;
    assert_eq!(get_error_kind(timed_out), Some(ErrorKind::Timeout));
    let blocked = http.get("https://private.example/").send().await;
    assert_eq!(get_error_kind(blocked), Some(ErrorKind::Blocked));
    assert_private_host_blocked(&network);
}

#[tokio::test]
async fn status_error_omits_path_and_query() {
    let network = create_network();
    network.host("a.example", async |_| {
        crate::support::create_json_response(500, "".into())
    });
    let http = build_guarded_client(network.client().build().unwrap()).unwrap();
    let response = http.get("https://a.example/s3cret?s3cret").send().await;
    let error = response.unwrap().error_for_status().unwrap_err();
    assert_eq!(error.url().unwrap().as_str(), "https://a.example/");
}

#[tokio::test]
async fn inner_client_cannot_connect() {
    let listener = BlockedListener::new();
    let request = build_disabled_client().unwrap().get(listener.url("http"));
    let result = request.timeout(Duration::from_secs(5)).send().await;
    listener.assert_no_connection();
    assert!(result.unwrap_err().is_connect());
}
