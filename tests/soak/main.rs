//! A million requests over real loopback sockets and TLS, in both HTTP versions, with seeded
//! faults.
//!
//! `cargo test --release --all-features --test soak -- --ignored --nocapture`
//!
//! The seed determines each request and its fault, but not the interleaving. `SOAK_REQUESTS`
//! overrides the request count. Below about 150,000, the caches are still filling when memory is
//! first compared, and the rarest faults may not occur.

#![cfg(target_os = "linux")]

use std::env;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use egress_guard::Client;

use self::fixture::{MAX_IDLE_CONNECTIONS, SoakFixture};
use self::plan::{HOST_COUNT, TENANT_COUNT};
use self::process::{ResourceUsage, run_exclusively};
use self::support::loopback::BlockedListener;

mod attribution;
mod caller;
mod descriptors;
mod fault_stream;
mod fixture;
mod http2;
mod in_memory;
mod noisy_neighbour;
mod plan;
mod polling;
mod process;
mod recorder;
mod runtimes;
mod server;
#[path = "../support/mod.rs"]
mod support;
mod upload;

const DEFAULT_REQUEST_COUNT: usize = 1_000_000;
/// Both ends of every pooled connection are in this process.
const DESCRIPTOR_LIMIT: u64 = 8_192;
/// By this sample the pool and the caches are full.
const FIRST_WARM_SAMPLE: usize = 2;
/// A leak of the smallest allocation, 32 bytes, in each of 700,000 requests would exceed this.
const MAX_GROWTH_MIB: f64 = 16.0;

/// The events that must occur at least once, or the run has not covered its faults.
const EXPECTED_EVENTS: &[(&str, &[&str])] = &[
    ("fault in handshake", &["reset", "close", "stall"]),
    ("fault in request", &["reset", "close", "stall"]),
    ("fault in response", &["reset", "close", "stall"]),
    (
        "response",
        &[
            "delayed",
            "slow body",
            "extra response",
            "redirect to blocked address",
            "early",
        ],
    ),
    ("server", &["restart"]),
    ("dns", &["blocked address resolved"]),
    (
        "dropped in",
        &["queue", "resolve", "connect", "tls", "request", "body"],
    ),
    (
        "failed in",
        &["queue", "resolve", "connect", "tls", "request", "body"],
    ),
    (
        "outcome",
        &[
            "blocked",
            "dns",
            "connect",
            "tls",
            "timeout",
            "protocol",
            "overloaded",
        ],
    ),
    ("delivery", &["not sent", "retried"]),
    ("connection", &["new", "reused"]),
    ("read", &["buffered", "streamed"]),
    ("upload arrived", &["bytes", "declared", "chunked"]),
    (
        "declared upload failed",
        &["before first frame", "mid-body", "after last frame"],
    ),
    (
        "chunked upload failed",
        &["before first frame", "mid-body", "after last frame"],
    ),
    ("early response", &["upload finished", "status kept"]),
    ("task budget", &["exhausted"]),
    (
        "runtime",
        &[
            "main",
            "main and joined",
            "second",
            "often idle",
            "short-lived",
        ],
    ),
];

#[test]
#[ignore = "takes minutes, in release mode"]
fn guarantees_hold_under_injected_faults() {
    let request_count =
        env::var("SOAK_REQUESTS").map_or(DEFAULT_REQUEST_COUNT, |count| count.parse().unwrap());
    run_exclusively(async {
        raise_descriptor_limit();
        let fixture = Arc::new(SoakFixture::new(request_count).await);
        let (baseline, start) = (ResourceUsage::capture(), Instant::now());
        runtimes::run_all_callers(&fixture).await;

        let fixture = Arc::into_inner(fixture).unwrap();
        let recorder = &fixture.recorder;
        let overrun = Duration::from_micros(recorder.max_overrun_micros.load(Relaxed));
        let memory = fixture.memory_samples.to_vec();
        let peak = memory[FIRST_WARM_SAMPLE..]
            .iter()
            .copied()
            .fold(0.0, f64::max);
        let growth = peak - memory[FIRST_WARM_SAMPLE];
        println!(
            "\n{request_count} requests, {HOST_COUNT} names, {TENANT_COUNT} tenants, {:.0?}",
            start.elapsed()
        );
        recorder.print_event_counts();
        println!(
            "maximum overrun: {overrun:.1?} of {:?} allowed",
            caller::DEADLINE_TOLERANCE
        );
        println!("resident MiB by tenths: {memory:.1?}, growth once warm {growth:.1}");

        assert_resources_are_released(fixture.client, baseline).await;
        fixture
            .blocked_listeners
            .iter()
            .for_each(BlockedListener::assert_no_connection);
        recorder.assert_flags_are_consistent();
        assert!(growth < MAX_GROWTH_MIB, "memory grew by {growth:.1} MiB");
        assert!(
            recorder.get_event_count("outcome", "ok") > request_count / 10 * 8,
            "at most 80% of the requests succeeded"
        );
        for version in ["HTTP/1.1", "HTTP/2"] {
            let count = recorder.get_event_count("version", version);
            assert!(count > request_count / 3, "only {count} used {version}");
        }
        recorder.assert_events_occurred(EXPECTED_EVENTS);
        recorder.assert_events_occurred(http2::EXPECTED_EVENTS);
    });
}

fn raise_descriptor_limit() {
    let allowed = rlimit::increase_nofile_limit(DESCRIPTOR_LIMIT).unwrap();
    assert!(
        allowed >= DESCRIPTOR_LIMIT,
        "the test needs {DESCRIPTOR_LIMIT} file descriptors"
    );
}

fn assert_client_usage_is_zero(client: &Client) {
    let stats = client.stats();
    assert_eq!(
        [stats.in_flight, stats.queued, stats.body_bytes],
        [0; 3],
        "{stats:?}"
    );
}

async fn assert_resources_are_released(client: Client, baseline: ResourceUsage) {
    assert_client_usage_is_zero(&client);
    let stats = client.stats();
    assert!(
        stats.idle_connections <= MAX_IDLE_CONNECTIONS && stats.cached_names <= HOST_COUNT,
        "{stats:?}"
    );

    // Idle connections expire, and a client with an empty pool has no background task.
    baseline.wait_until_restored().await;
    assert_eq!(client.stats().idle_connections, 0);
    drop(client);
    baseline.wait_until_restored().await;
    println!("before and after: {baseline:?}");
}
