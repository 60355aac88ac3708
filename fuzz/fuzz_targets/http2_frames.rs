//! Concurrent requests over HTTP/2, answered with arbitrary frames and delays.
//!
//! The first two bytes choose the write size and the kind of request. The rest is read as a list of
//! frames, most of them well formed, since h2 would end the connection at the first random bytes.

#![no_main]

use std::sync::Arc;
use std::time::Duration;

use egress_guard::testing::{Network, ServerStream};
use egress_guard::{Client, Error, Method};
use egress_guard_fuzz::{SERVER_ADDRESS, run_with_paused_time};
use libfuzzer_sys::arbitrary::{self, Unstructured};
use tokio::io::{AsyncWriteExt, copy, sink, split};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

const MAX_RESPONSE_BYTES: usize = 1000;
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_STEPS: usize = 64;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;

/// In HPACK: the statuses 200, 204, 404 and 103, a 200 with a length, a 200 in gzip, and a trailer.
const HEADER_BLOCKS: [&[u8]; 7] = [
    b"\x88",
    b"\x89",
    b"\x8d",
    b"\x08\x03103",
    b"\x88\x0f\x0d\x015",
    b"\x88\x0f\x0b\x04gzip",
    b"\x00\x01a\x01b",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let &[write_size, flags, ref rest @ ..] = input else {
        return;
    };
    let mut rest = Unstructured::new(rest);
    let steps = std::iter::from_fn(|| (!rest.is_empty()).then(|| generate_step(&mut rest).ok())?);
    let script = Arc::new(Script {
        steps: steps.take(MAX_STEPS).collect(),
        write_size: if write_size == 0 {
            usize::MAX
        } else {
            write_size.into()
        },
        should_read: flags & 1 == 0,
        should_close: flags & 2 != 0,
    });
    let network = Network::new();
    network.dns("a.example", [SERVER_ADDRESS.into()]);
    network.serve_raw_http2(SERVER_ADDRESS.into(), move |stream| {
        script.clone().serve_connection(stream)
    });
    let builder = network
        .client()
        .offer_http2()
        .max_response_bytes(MAX_RESPONSE_BYTES);
    let client = builder.timeout(TIMEOUT).build().unwrap();

    run_with_paused_time(async {
        // The second round meets whatever the first left in the pool.
        for _ in 0..2 {
            tokio::join!(
                check_request(&client, flags),
                check_request(&client, flags.rotate_left(2))
            );
            let stats = client.stats();
            assert_eq!((stats.in_flight, stats.body_bytes), (0, 0));
        }
        drop(client);
        // Every server has finished by then.
        sleep(4 * TIMEOUT).await;
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    });
    // Each of the four requests moves at most twice: from a dead connection, and after a refusal.
    assert!(network.dials().len() <= 12);
});

async fn check_request(client: &Client, flags: u8) {
    let started = Instant::now();
    match read_response(client, flags).await {
        Ok(length) => assert!(length <= MAX_RESPONSE_BYTES),
        Err(error) => {
            assert!(error.partial_body().len() <= MAX_RESPONSE_BYTES);
            assert!(!error.to_string().contains(char::is_control));
        }
    }
    assert!(started.elapsed() <= TIMEOUT);
}

async fn read_response(client: &Client, flags: u8) -> Result<usize, Error> {
    let (method, length) = match flags >> 6 {
        0 => (Method::GET, 0),
        1 => (Method::HEAD, 0),
        2 => (Method::POST, 10),
        // More than the first window allows.
        _ => (Method::PUT, 70_000),
    };
    let request = client.request(method, "https://a.example/");
    let request = request.body(vec![0; length]);
    if flags & 4 == 0 {
        return Ok(request.send().await?.bytes().len());
    }
    let (mut stream, mut length) = (request.stream().await?, 0);
    while let Some(chunk) = stream.chunk().await? {
        assert!(!chunk.is_empty());
        length += chunk.len();
    }
    Ok(length)
}

/// What the server does on each connection.
struct Script {
    steps: Vec<Step>,
    /// How many bytes it writes at a time.
    write_size: usize,
    should_read: bool,
    should_close: bool,
}

struct Step {
    delay: Duration,
    bytes: Vec<u8>,
}

impl Script {
    async fn serve_connection(self: Arc<Self>, stream: ServerStream) {
        let (mut input, mut output) = split(stream);
        let write = async {
            output
                .write_all(&encode_frame(SETTINGS, 0, 0, &[]))
                .await
                .ok()?;
            for step in &self.steps {
                sleep(step.delay).await;
                // A flood in small chunks would only cost time.
                for chunk in step
                    .bytes
                    .chunks(self.write_size.max(step.bytes.len() / 64))
                {
                    output.write_all(chunk).await.ok()?;
                    output.flush().await.ok()?;
                    sleep(Duration::from_millis(1)).await;
                }
            }
            if !self.should_close {
                sleep(3 * TIMEOUT).await;
            }
            Some(())
        };
        let mut discard = sink();
        tokio::select! {
            biased;
            _ = copy(&mut input, &mut discard), if self.should_read => {}
            _ = write => {}
            () = sleep(3 * TIMEOUT) => {}
        }
    }
}

fn generate_step(input: &mut Unstructured<'_>) -> arbitrary::Result<Step> {
    let delay = Duration::from_millis(*input.choose(&[1, 0, 0, 100, 16_000])?);
    let repeat_count = *input.choose(&[1, 1, 1, 1, 1, 2, 70, 2500])?;
    let stream = *input.choose(&[1, 3, 1, 3, 5, 7, 0, 2, u32::MAX >> 1])?;
    // END_STREAM or ACK, whichever the frame has.
    let end = u8::from(input.arbitrary::<bool>()?);
    let code = input.int_in_range(0..=14_u32)?.to_be_bytes();
    let number = input
        .choose(&[0, 1, 100, 16_384, 70_000, u32::MAX >> 1])?
        .to_be_bytes();
    let length = input.int_in_range(0..=40)?.min(input.len());
    let any = input.bytes(length)?;
    let block = *input.choose(&HEADER_BLOCKS)?;
    let bytes = match input.int_in_range(0..=13)? {
        0 | 1 => encode_frame(HEADERS, END_HEADERS | end, stream, block),
        2 => encode_frame(HEADERS, END_HEADERS | end, stream, &[block, any].concat()),
        3 => encode_frame(HEADERS, end, stream, block),
        4 => encode_frame(CONTINUATION, end * END_HEADERS, stream, any),
        5 => encode_frame(DATA, end, stream, any),
        6 => encode_frame(
            DATA,
            PADDED | end,
            stream,
            &[&[200], any, &[0; 200]].concat(),
        ),
        7 => encode_frame(RST_STREAM, 0, stream, &code),
        8 => encode_frame(SETTINGS, 0, 0, &[&code[2..], &number].concat()),
        9 => encode_frame(PING, end, 0, &[0; 8]),
        10 => encode_frame(GOAWAY, 0, 0, &[&stream.to_be_bytes(), &code, any].concat()),
        11 => encode_frame(WINDOW_UPDATE, 0, stream, &number),
        12 => encode_frame(input.arbitrary()?, input.arbitrary()?, stream, any),
        _ => any.to_vec(),
    };
    let bytes = bytes.repeat(repeat_count);
    Ok(Step { delay, bytes })
}

fn encode_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}
