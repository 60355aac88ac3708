//! An in-memory server that responds with the fuzzer's input.

use std::sync::Arc;
use std::time::Duration;

use egress_guard::testing::Network;
use egress_guard::{ClientBuilder, Policy};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Plain HTTP, since the input does not affect the TLS handshake, which would only cost time.
pub const URL: &str = "http://a.example/";
pub const SERVER_ADDRESS: [u8; 4] = [45, 9, 0, 1];

/// Returns a network in which `a.example` responds to the first request of each connection with
/// `response`, `chunk_size` bytes at a time.
pub fn create_response_network(response: &[u8], chunk_size: usize, should_close: bool) -> Network {
    let (network, response) = (Network::new(), Arc::<[u8]>::from(response));
    network.dns("a.example", [SERVER_ADDRESS.into()]);
    network.serve_raw(SERVER_ADDRESS.into(), move |mut stream| {
        let response = response.clone();
        async move {
            let mut head = Vec::new();
            while !head.windows(4).any(|end| end == b"\r\n\r\n") {
                stream.read_buf(&mut head).await.ok().filter(|&n| n > 0)?;
            }
            for chunk in response.chunks(chunk_size) {
                stream.write_all(chunk).await.ok()?;
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            if !should_close {
                stream.read_to_end(&mut head).await.ok()?;
            }
            Some(())
        }
    });
    network
}

pub fn create_client_builder(network: &Network) -> ClientBuilder {
    network.client().policy(Policy::default().allow_http())
}

pub fn run_with_paused_time<T>(future: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build();
    runtime.unwrap().block_on(future)
}

/// Asserts that `target` is valid in a request line, and is unchanged by serializing and reparsing.
pub fn assert_valid_target(target: &egress_guard::Target) {
    let request_target = target.path_and_query();
    assert!(
        request_target.starts_with('/')
            && request_target
                .bytes()
                .all(|b| b.is_ascii_graphic() && b != b'#')
    );
    if let Ok(reparsed) = egress_guard::Target::parse(&target.to_url()) {
        assert_eq!(
            (reparsed.origin(), reparsed.path_and_query()),
            (target.origin(), request_target)
        );
    } else {
        assert!(target.to_url().len() > 32 * 1024, "{}", target.to_url());
    }
}
