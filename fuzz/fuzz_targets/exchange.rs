//! Requests with an arbitrary HTTP/1 response. The first two input bytes select the chunk size and
//! the request options.

#![no_main]

use std::time::Duration;

use egress_guard::{Class, Client, Error, Method, Redirects, classify};
use egress_guard_fuzz::{
    URL, create_client_builder, create_response_network, run_with_paused_time,
};

const MAX_RESPONSE_BYTES: usize = 1000;
const TIMEOUT: Duration = Duration::from_secs(30);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [chunk_size_byte, flags, response @ ..] = input else {
        return;
    };
    let chunk_size = if *chunk_size_byte == 0 {
        usize::MAX
    } else {
        usize::from(*chunk_size_byte)
    };
    let network = create_response_network(response, chunk_size, flags & 1 != 0);
    let method =
        [Method::GET, Method::HEAD, Method::POST, Method::PUT][usize::from(flags >> 6)].clone();
    let builder =
        create_client_builder(&network).redirects(Redirects::follow(usize::from(flags & 2)));
    let builder = match flags & 8 {
        0 => builder,
        _ => builder.without_decoding(),
    };
    let client = builder
        .max_response_bytes(MAX_RESPONSE_BYTES)
        .timeout(TIMEOUT)
        .build()
        .unwrap();

    run_with_paused_time(async {
        // The second request may reuse the connection that the first returned to the pool.
        for _ in 0..2 {
            let started = tokio::time::Instant::now();
            match read_response(&client, method.clone(), flags & 4 != 0).await {
                Ok(length) => assert!(length <= MAX_RESPONSE_BYTES),
                Err(error) => {
                    assert!(error.partial_body().len() <= MAX_RESPONSE_BYTES);
                    assert!(!error.to_string().contains(char::is_control));
                }
            }
            assert!(started.elapsed() <= TIMEOUT);
            assert_eq!(client.stats().in_flight, 0);
        }
    });
    assert!(
        network
            .dials()
            .iter()
            .all(|peer| classify(peer.ip()).class() == Class::Public)
    );
});

async fn read_response(client: &Client, method: Method, is_streamed: bool) -> Result<usize, Error> {
    let request = client.request(method, URL);
    if !is_streamed {
        let response = request.send().await?;
        // No charset decodes one byte to more than one character.
        assert!(response.text().chars().count() <= response.bytes().len());
        return Ok(response.bytes().len());
    }
    let (mut stream, mut length) = (request.stream().await?, 0);
    while let Some(chunk) = stream.chunk().await? {
        assert!(!chunk.is_empty());
        length += chunk.len();
    }
    Ok(length)
}
