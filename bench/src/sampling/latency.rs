//! Request latency, with a simulated round-trip time.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::cpu::CpuMeter;
use super::{LoadGenerator, Sample};
use crate::clients::Sender;
use crate::exchange::{Exchange, ExchangeSpec};
use crate::server::Session;
use crate::workload::CONCURRENCY;

/// Sends two warm-up requests to each host, sleeps for `interval`, and times a third.
pub async fn measure_round(
    client: impl Sender,
    session: &mut Session,
    host_count: usize,
    interval: Duration,
) -> Result<Sample> {
    let recorder = Arc::new(LatencyRecorder::new(client));
    let load = LoadGenerator::new(
        recorder.clone(),
        session.server_address,
        ExchangeSpec::SMALL,
        host_count,
        CONCURRENCY,
    )?;
    load.send_to_each_host().await?;
    load.send_to_each_host().await?;
    recorder.clear_durations();

    let meter = CpuMeter::start(session)?;
    sleep(interval).await;
    let sample = meter.stop(load.send_to_each_host().await?, 0)?;
    Ok(Sample {
        latency: Some(recorder.compute_latency()?),
        ..sample
    })
}

/// In milliseconds, over the requests that succeeded.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Latency {
    pub median: f64,
    pub p99: f64,
}

/// A client wrapper that records the duration of each successful request.
pub struct LatencyRecorder<S> {
    client: S,
    durations: Mutex<Vec<Duration>>,
}

impl<S> LatencyRecorder<S> {
    pub fn new(client: S) -> Self {
        Self {
            client,
            durations: Mutex::default(),
        }
    }

    pub fn clear_durations(&self) {
        self.lock_durations().clear();
    }

    pub fn compute_latency(&self) -> Result<Latency> {
        let mut durations = self.lock_durations();
        ensure!(!durations.is_empty(), "no request succeeded");
        durations.sort_unstable();
        let percentile =
            |percent: usize| durations[durations.len() * percent / 100].as_secs_f64() * 1e3;
        Ok(Latency {
            median: percentile(50),
            p99: percentile(99),
        })
    }

    fn lock_durations(&self) -> MutexGuard<'_, Vec<Duration>> {
        self.durations.lock().expect("timing does not panic")
    }
}

impl<S: Sender> Sender for LatencyRecorder<S> {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let start = Instant::now();
        self.client.send(exchange).await?;
        self.lock_durations().push(start.elapsed());
        Ok(())
    }
}
