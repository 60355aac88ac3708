//! Healthy tenants beside noisy ones of every kind, on one client with the default limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;

use self::healthy::HealthyCallers;
use self::noisy::{EXPECTED_EVENTS, NoisyWorkload};
use self::peak_usage::PeakUsage;
use self::servers::MockServers;
use crate::process::{ResourceUsage, run_in_child_process};
use crate::recorder::EventRecorder;
use crate::runtimes::ServerThread;
use crate::support::{ms, secs};

mod healthy;
mod noisy;
mod peak_usage;
mod servers;

/// The usual `RLIMIT_NOFILE`. This process needs more, since it holds the servers' sockets too.
const DESCRIPTOR_LIMIT: usize = 1_024;
const BASELINE_DURATION: Duration = secs(5);
/// Longer than the default timeout, so that noisy requests also time out and restart.
const NOISY_DURATION: Duration = secs(35);
/// The maximum wait for all [`EXPECTED_EVENTS`], on a slow machine.
const RUN_TIMEOUT: Duration = secs(120);

#[test]
#[ignore = "takes a minute, and much memory"]
fn healthy_tenants_are_isolated_from_noisy_tenants() {
    let test_name = "noisy_neighbour::healthy_tenants_are_isolated_from_noisy_tenants";
    run_in_child_process(test_name, async {
        crate::raise_descriptor_limit();
        let (servers, server_thread) = ServerThread::start(MockServers::start()).await;
        let servers = Arc::new(servers);
        let client = servers
            .client()
            .max_descriptors(DESCRIPTOR_LIMIT)
            .build()
            .unwrap();
        let (baseline, recorder) = (ResourceUsage::capture(), Arc::new(EventRecorder::new(0)));
        let mut peaks = PeakUsage::new(&client, &servers);

        let callers = HealthyCallers::start(&client, &servers);
        peaks.sample_for(BASELINE_DURATION).await;
        let baseline_latencies = callers.stop().await;

        let (callers, mut noisy_tasks) = (HealthyCallers::start(&client, &servers), JoinSet::new());
        for workload in NoisyWorkload::ALL {
            workload.start(&client, &servers, &recorder, &mut noisy_tasks);
            // Earlier tenants get the largest shares, which is the worst case for the others.
            peaks.sample_for(ms(200)).await;
        }
        let start = Instant::now();
        peaks.sample_for(NOISY_DURATION).await;
        let find_missing_event = || {
            EXPECTED_EVENTS
                .iter()
                .find(|(workload, event)| recorder.get_event_count(workload.name(), event) == 0)
        };
        while find_missing_event().is_some() && start.elapsed() < RUN_TIMEOUT {
            peaks.sample_for(secs(1)).await;
        }
        let noisy_latencies = callers.stop().await;
        if let Some(ended) = noisy_tasks.try_join_next() {
            panic!("a noisy caller stopped: {ended:?}");
        }
        noisy_tasks.shutdown().await;

        println!("\nhealthy tenants alone: {baseline_latencies}");
        println!("with noisy tenants: {noisy_latencies}\n{peaks}");
        recorder.print_event_counts();
        assert_eq!(
            find_missing_event(),
            None,
            "an expected event did not occur"
        );
        // Let any leaked task run, so that the assertions detect it.
        sleep(ms(100)).await;
        crate::assert_client_usage_is_zero(&client);
        drop((client, peaks));
        baseline.wait_until_restored().await;
        server_thread.stop().await;
    });
}
