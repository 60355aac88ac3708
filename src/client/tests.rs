//! Tests of behaviour that the public API does not expose.

use std::time::Duration;

use bytes::Bytes;
use http::Response;
use tokio::time::sleep;

use crate::testing::Network;

#[tokio::test(start_paused = true)]
async fn idle_connection_keeps_buffers_only_between_small_frequent_requests() {
    for case @ (ms_before, sent, received, ms_after, expected) in [
        (0, 0, 0, 0, true),
        (20, 0, 0, 0, false),
        (0, 40_000, 0, 0, false),
        (0, 0, 40_000, 0, false),
        (0, 0, 0, 300, false),
    ] {
        let network = Network::new();
        network.host("a.example", move |_| async move {
            Response::new(Bytes::from(vec![0; received]))
        });
        let client = network.client().build().unwrap();
        for pause in [ms_before, ms_after] {
            let request = client.post("https://a.example/").body(vec![0; sent]);
            request.send().await.unwrap();
            sleep(Duration::from_millis(pause)).await;
        }
        assert_eq!(client.stats().idle_connections, 1);
        assert_eq!(
            client.0.shared.pool.idle.has_http1_buffers(),
            expected,
            "{case:?}"
        );
    }
}
