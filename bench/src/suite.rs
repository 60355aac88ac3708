//! Runs the selected workloads with the clients interleaved, and collects the samples.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::clients::ClientKind;
use crate::sampling::{Latency, Sample, SampleJob};
use crate::server::Endpoints;
use crate::system::RuntimeFlavor;
use crate::workload::{Metric, Unit, Workload};
use crate::{Options, child, get_value_name, model};

pub fn run(options: &Options, endpoints: &Endpoints) -> Result<Results> {
    if options.perf.is_some() {
        ensure!(
            options.client.len() == 1
                && matches!(options.workload[..], [workload] if workload.is_cpu_bound()),
            "--perf takes one client and one workload that keeps it busy"
        );
    }

    let mut results = Results::default();
    for workload in select_workloads(options) {
        let started = Instant::now();
        let mut clients = select_variants(&options.client);
        clients.retain(|client| client.can_run(workload));
        let take_sample = |client, flavor, measures_latency| {
            let job = SampleJob {
                workload,
                client,
                flavor,
                measures_latency,
                duration: get_sample_duration(options, workload),
                perf: options.perf.clone(),
                endpoints: endpoints.clone(),
            };
            child::spawn_job::<Sample>("trial", &job, endpoints).with_context(|| {
                format!("{} on {}", get_value_name(client), get_value_name(workload))
            })
        };

        for flavor in select_flavors(options, workload) {
            let run_count = |client| get_run_count(options, workload, flavor, client);
            for run in 0..run_count(ClientKind::EgressGuard) {
                for &client in clients.iter().filter(|&&client| run < run_count(client)) {
                    results.add(
                        workload,
                        flavor,
                        client,
                        take_sample(client, flavor, false)?,
                    );
                }
                // No client always runs first, or at the same point of a drift.
                let rotation = clients.len().min(1);
                clients.rotate_left(rotation);
            }
        }
        if workload.has_latency_sample() && options.perf.is_none() {
            for &client in clients.iter().filter(|client| client.has_targets()) {
                let sample = take_sample(client, RuntimeFlavor::CurrentThread, true)?;
                results.latency_samples.insert((workload, client), sample);
            }
        }
        eprintln!(
            "{} took {:.0?}",
            get_value_name(workload),
            started.elapsed()
        );
    }
    Ok(results)
}

#[derive(Default)]
pub struct Results {
    /// Each list is sorted by value.
    samples: BTreeMap<(Workload, RuntimeFlavor, ClientKind), Vec<Sample>>,
    /// The samples that were taken with a simulated round-trip time.
    latency_samples: BTreeMap<(Workload, ClientKind), Sample>,
}

impl Results {
    /// The samples that have a latency.
    pub fn latencies(&self) -> impl Iterator<Item = (Workload, ClientKind, &Sample, Latency)> {
        (self.latency_samples.iter()).filter_map(|(&(workload, client), sample)| {
            Some((workload, client, sample, sample.latency?))
        })
    }

    /// The middle sample; of an even number, the higher of the two.
    pub fn median(
        &self,
        workload: Workload,
        flavor: RuntimeFlavor,
        client: ClientKind,
    ) -> Option<&Sample> {
        let samples = self.samples(workload, flavor, client);
        samples.get(samples.len() / 2)
    }

    /// Returns the median of `peer` divided by egress-guard's, or infinity if egress-guard's is
    /// zero.
    pub fn compute_ratio(
        &self,
        workload: Workload,
        flavor: RuntimeFlavor,
        peer: ClientKind,
    ) -> Option<f64> {
        let egress_guard_sample = self.median(workload, flavor, ClientKind::EgressGuard)?;
        let peer_sample = self.median(workload, flavor, peer)?;
        Some(match egress_guard_sample.value == 0.0 {
            true => f64::INFINITY,
            false => peer_sample.value / egress_guard_sample.value,
        })
    }

    /// The samples of one table cell, in ascending order.
    pub fn samples(
        &self,
        workload: Workload,
        flavor: RuntimeFlavor,
        client: ClientKind,
    ) -> &[Sample] {
        self.samples
            .get(&(workload, flavor, client))
            .map_or(&[], Vec::as_slice)
    }

    pub fn workloads(&self, flavor: RuntimeFlavor) -> Vec<Workload> {
        let mut all = Workload::value_variants().to_vec();
        all.retain(|&workload| {
            self.samples
                .keys()
                .any(|key| (key.0, key.1) == (workload, flavor))
        });
        all
    }

    pub fn clients(&self) -> Vec<ClientKind> {
        let mut all = ClientKind::value_variants().to_vec();
        all.retain(|&client| self.samples.keys().any(|key| key.2 == client));
        all
    }

    fn add(
        &mut self,
        workload: Workload,
        flavor: RuntimeFlavor,
        client: ClientKind,
        sample: Sample,
    ) {
        if workload == Workload::Replay {
            let lost = Sample {
                value: sample.lost as f64,
                ..sample.clone()
            };
            self.add(Workload::ReplayLost, flavor, client, lost);
            self.latency_samples
                .insert((workload, client), sample.clone());
        }

        let samples = self.samples.entry((workload, flavor, client)).or_default();
        let rank = samples.partition_point(|other| other.value < sample.value);
        samples.insert(rank, sample);
    }
}

fn select_workloads(options: &Options) -> Vec<Workload> {
    if options.replay {
        return vec![Workload::Replay];
    }
    let mut workloads = select_variants(&options.workload);
    // One job produces both of the replay's rows.
    let is_replay = |workload: &Workload| workload.metric() == Metric::Replay;
    let includes_replay = options.all || options.workload.iter().any(is_replay);
    workloads.retain(|workload| !is_replay(workload));
    workloads.extend(includes_replay.then_some(Workload::Replay));
    workloads
}

fn select_variants<T: ValueEnum>(filter: &[T]) -> Vec<T> {
    match filter {
        [] => T::value_variants().to_vec(),
        selected => selected.to_vec(),
    }
}

fn select_flavors(options: &Options, workload: Workload) -> Vec<RuntimeFlavor> {
    match options.runtime {
        _ if !workload.is_cpu_bound() => vec![RuntimeFlavor::CurrentThread],
        Some(flavor) => vec![flavor],
        None if options.json || options.perf.is_some() => vec![RuntimeFlavor::CurrentThread],
        None => vec![RuntimeFlavor::CurrentThread, RuntimeFlavor::TwoWorkers],
    }
}

/// Memory hardly varies between runs, so it gets fewer, and so do the clients with no target.
fn get_run_count(
    options: &Options,
    workload: Workload,
    flavor: RuntimeFlavor,
    client: ClientKind,
) -> u16 {
    let (quick, full) = match (workload.metric(), flavor, client.has_targets()) {
        (Metric::Replay, ..) => (1, 1),
        (Metric::Paced, ..) => (1, 5),
        (_, _, true) if workload.unit() == Unit::Memory => (1, 3),
        (_, RuntimeFlavor::CurrentThread, true) => (3, 5),
        (_, RuntimeFlavor::TwoWorkers, true) => (1, 3),
        (_, RuntimeFlavor::CurrentThread, false) if workload.unit() == Unit::Cpu => (1, 3),
        (_, RuntimeFlavor::CurrentThread, false) => (1, 1),
        (_, RuntimeFlavor::TwoWorkers, false) if options.client.is_empty() => return 0,
        (_, RuntimeFlavor::TwoWorkers, false) => (1, 3),
    };
    match options.runs {
        _ if options.perf.is_some() => 1,
        Some(runs) => runs,
        None if options.quick => quick,
        None => full,
    }
}

fn get_sample_duration(options: &Options, workload: Workload) -> Duration {
    match options.seconds {
        Some(duration) => duration,
        None if workload == Workload::Replay => model::DURATION,
        None if options.perf.is_some() => Duration::from_secs(5),
        None if options.quick => Duration::from_millis(250),
        None => Duration::from_millis(500),
    }
}
