//! Runs the [`model`]'s schedule in real time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::cpu::CpuMeter;
use super::latency::LatencyRecorder;
use super::{LoadGenerator, Sample};
use crate::clients::Sender;
use crate::exchange::{Exchange, ExchangeSpec};
use crate::model;
use crate::server::Session;
use crate::workload::{CONCURRENCY, ROUND_TRIP};

pub async fn run_replay(
    client: impl Sender,
    session: &mut Session,
    duration: Duration,
) -> Result<Sample> {
    let (recorder, server_address) = (
        Arc::new(LatencyRecorder::new(client)),
        session.server_address,
    );
    let exchanges = Exchange::for_hosts(model::HOST_COUNT, server_address, ExchangeSpec::SMALL)?;
    let schedule = model::generate_schedule(duration);
    let load = LoadGenerator::new(
        recorder.clone(),
        server_address,
        ExchangeSpec::SMALL,
        model::HOST_COUNT,
        CONCURRENCY,
    )?;
    load.send_to_each_host().await?;
    recorder.clear_durations();

    let (meter, start) = (CpuMeter::start(session)?, Instant::now());
    let (mut requests, mut lost) = (JoinSet::new(), 0);
    // Each request starts on time, whether or not the earlier ones have been answered.
    for &model::ScheduledRequest { start_offset, host } in &schedule {
        sleep_until(start + start_offset).await;
        let (recorder, exchanges) = (recorder.clone(), exchanges.clone());
        requests.spawn(async move { recorder.send(&exchanges[host]).await });
        while let Some(result) = requests.try_join_next() {
            record_failure(result?, &mut lost);
        }
    }
    while let Some(result) = requests.join_next().await {
        record_failure(result?, &mut lost);
    }

    let sample = meter.stop(schedule.len() as u64, lost)?;
    let latency = recorder.compute_latency()?;
    // Most requests need one round trip, and none needs more than three.
    if latency.median > 3e3 * ROUND_TRIP.as_secs_f64() {
        eprintln!("warning: the machine did not keep up with the schedule, so this replay is void");
    }
    Ok(Sample {
        latency: Some(latency),
        ..sample
    })
}

fn record_failure(result: Result<()>, lost: &mut u64) {
    if let Err(error) = result {
        *lost += 1;
        eprintln!("lost a request: {error:#}");
    }
}
