//! Trailers in a streaming request body.

use std::future::ready;

use egress_guard::testing::Network;
use egress_guard::{Body, Bytes, ErrorKind, HeaderMap};
use http_body_util::{BodyExt, Full};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn non_empty_trailers_fail_upload_before_last_chunk() {
    let network = Network::new();
    let requests = start_mock_server(&network, "a.example", respond_ok);
    let client = network.client().build().unwrap();
    let send_with_trailers = |trailers| {
        let body = Full::new(Bytes::from("data")).with_trailers(ready(Some(Ok(trailers))));
        client.post(URL).body(Body::stream(body)).send()
    };
    let checksum = ("x-checksum".parse().unwrap(), 1.into());
    let result = send_with_trailers(HeaderMap::from_iter([checksum])).await;
    let error = assert_error_kind(result, ErrorKind::InvalidRequest);
    assert!(error.to_string().contains("has trailers"), "{error}");

    send_with_trailers(HeaderMap::new()).await.unwrap();
    assert_eq!(requests.len(), 1);
    assert_eq!(requests.last().body(), "data");
}
