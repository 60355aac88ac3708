//! egress-guard without the features `brotli`, `zstd` and `socks`.

#![cfg(feature = "ring")]

use egress_guard::Client;
use egress_guard::http::Response;
use egress_guard::testing::Network;

const URL: &str = "https://api.example/";
/// The text `ok` as a stored deflate block.
const DEFLATE_BODY: &[u8] = b"\x01\x02\x00\xfd\xffok";

async fn fetch_encoded_body(content_encoding: &'static str) -> egress_guard::Response {
    let network = Network::new();
    network.host("api.example", move |_| async move {
        let response = Response::builder().header("content-encoding", content_encoding);
        response.body(DEFLATE_BODY).unwrap()
    });
    let client = network.client().build().unwrap();
    client.get(URL).send().await.unwrap()
}

#[tokio::test]
async fn disabled_coding_is_left_undecoded() {
    for coding in ["br", "zstd"] {
        let response = fetch_encoded_body(coding).await;
        assert_eq!(response.headers()["content-encoding"], coding);
        assert_eq!(response.headers()["content-length"], "7");
        assert_eq!(&response.bytes()[..], DEFLATE_BODY);
    }
}

#[tokio::test]
async fn enabled_coding_is_decoded_over_disabled_coding() {
    let response = fetch_encoded_body("br, deflate").await;
    assert_eq!(response.headers()["content-encoding"], "br");
    assert_eq!(&response.bytes()[..], b"ok");
}

#[tokio::test]
async fn accept_compression_omits_disabled_codings() {
    let network = Network::new();
    network.host("api.example", async |_| Response::new(""));
    let client = network.client().accept_compression().build().unwrap();
    client.get(URL).send().await.unwrap();
    let requests = network.requests();
    assert_eq!(requests[0].headers()["accept-encoding"], "gzip, deflate");
}

#[test]
fn socks_url_fails_build_and_error_names_feature() {
    for url in ["socks5://proxy.example", "SOCKS5H://proxy.example:1080"] {
        let error = Client::builder().proxy(url).build().unwrap_err();
        assert!(error.to_string().contains("feature `socks`"), "{error}");
    }
    let network = Network::new();
    let builder = network.client().proxy("http://proxy.example:3128");
    builder.build().unwrap();
}
