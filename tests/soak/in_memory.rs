//! The soak's HTTP/2 requests and faults, over the in-memory network and under paused time.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use egress_guard::testing::{Network, ServerStream};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::fault_stream::{FaultInjectingStream, FaultTrigger};
use crate::plan::{
    ConnectionFault, HOST_COUNT, RequestPlan, TIMEOUT, create_seeded_rng, format_host_name,
    is_http2_host,
};
use crate::process::lock_process;
use crate::recorder::EventRecorder;
use crate::support::{block_on_paused, ms, read_until_closed};
use crate::{assert_client_usage_is_zero, caller, http2};

/// About half of these plans are for HTTP/2 hosts. The others are skipped.
const PLAN_COUNT: usize = 4_000;
const CALLER_COUNT: usize = 64;
const PORT: u16 = 443;
/// A little more than the preface, the settings and a small request take.
const OPENING_BYTES: usize = 400;

#[test]
fn guarantees_hold_under_in_memory_http2_faults() {
    let _process_lock = lock_process();
    block_on_paused(async {
        let mut recorder = EventRecorder::new(PLAN_COUNT);
        // Paused time does not advance until the client has read all available data.
        recorder.close_detection_delay = Duration::ZERO;
        let recorder = Arc::new(recorder);
        let network = create_network(&recorder);
        let client = network.client().offer_http2().timeout(TIMEOUT);
        let client = client.observer(caller::record_receipt).build().unwrap();

        let (mut callers, next_id) = (JoinSet::new(), Arc::new(AtomicUsize::new(0)));
        for _ in 0..CALLER_COUNT {
            let (client, recorder, next_id) = (client.clone(), recorder.clone(), next_id.clone());
            callers.spawn(async move {
                while let id @ ..PLAN_COUNT = next_id.fetch_add(1, Relaxed) {
                    let plan = RequestPlan::for_id(id);
                    if is_http2_host(plan.host_index) {
                        caller::send_and_verify(&client, &plan, PORT, &recorder).await;
                        // Advance the clock, or one fault would account for every failure at that
                        // instant.
                        sleep(ms(1)).await;
                    }
                }
            });
        }
        callers.join_all().await;
        recorder.print_event_counts();

        assert_client_usage_is_zero(&client);
        drop(client);
        // Long enough for the servers to see EOF, and shorter than the keep-alive ping timeout.
        sleep(ms(1_000)).await;
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
        recorder.assert_flags_are_consistent();
        recorder.assert_events_occurred(http2::EXPECTED_EVENTS);
        let (ok, sent) = (
            recorder.get_event_count("outcome", "ok"),
            recorder.get_event_count("version", "HTTP/2"),
        );
        assert!(ok > sent / 10 * 8, "at most 80% of the requests succeeded");
    });
}

/// Each host has its own address, which identifies the host to its server.
fn create_network(recorder: &Arc<EventRecorder>) -> Network {
    let (network, connections) = (Network::new(), Arc::new(AtomicUsize::new(0)));
    for host_index in (0..HOST_COUNT).filter(|&host_index| is_http2_host(host_index)) {
        let address = Ipv4Addr::new(
            45,
            9,
            (host_index / 250) as u8,
            (host_index % 250 + 1) as u8,
        )
        .into();
        let (recorder, connections) = (recorder.clone(), connections.clone());
        network.dns(&format_host_name(host_index), [address]);
        network.serve_raw_http2(address, move |stream| {
            serve_connection(
                stream,
                host_index,
                connections.fetch_add(1, Relaxed),
                recorder.clone(),
            )
        });
    }
    network
}

async fn serve_connection(
    socket: ServerStream,
    host_index: usize,
    connection_index: usize,
    recorder: Arc<EventRecorder>,
) {
    let (mut rng, trigger) = (
        create_seeded_rng("connection", connection_index),
        FaultTrigger::default(),
    );
    if rng.u8(..25) == 0 {
        trigger.arm(
            ConnectionFault::generate(&mut rng),
            rng.usize(..OPENING_BYTES),
        );
    }
    let server =
        http2::Http2Connection::new(&recorder, &format_host_name(host_index), PORT, &trigger);
    let mut faulty_stream = FaultInjectingStream { socket, trigger };
    let _outage = server.serve(&mut faulty_stream, rng.u64(..)).await;
    if let Some(fault_kind) = faulty_stream.trigger.fired_fault() {
        recorder.record_event(http2::FAULT_TOPIC, fault_kind.name());
        if matches!(fault_kind, ConnectionFault::Stall) {
            read_until_closed(&mut faulty_stream.socket).await;
        }
    }
}
