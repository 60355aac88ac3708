//! The client process's CPU time per request.

use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::sleep;

use super::{LoadGenerator, Sample, SampleJob};
use crate::clients::Sender;
use crate::exchange::{Exchange, ResponseMode};
use crate::server::{ControlCommand, Session};
use crate::system::get_cpu_time;
use crate::workload::{BURST_SIZE, CONCURRENCY, PACED_HOST_COUNT, PACED_INTERVAL};

/// Sends requests back to back, with no delay between them.
pub async fn measure_unpaced(
    load: &LoadGenerator<impl Sender>,
    session: &mut Session,
    job: &SampleJob,
) -> Result<Sample> {
    if job.workload.exchange_spec().response_mode == ResponseMode::KeepAlive {
        // Handshakes make the first round so slow that a pool may not reuse all of its connections.
        load.send_to_each_host().await?;
    }
    warm_up(load).await?;
    measure_cpu(session, job, load.run_for(job.duration)).await
}

/// Sends one request to each host per `PACED_INTERVAL`. CPU time between rounds is included.
pub async fn measure_paced(
    client: Arc<impl Sender>,
    session: &mut Session,
    job: &SampleJob,
) -> Result<Sample> {
    let spec = job.workload.exchange_spec();
    let load = LoadGenerator::new(
        client,
        session.server_address,
        spec,
        PACED_HOST_COUNT,
        CONCURRENCY,
    )?;
    warm_up(&load).await?;

    let rounds = job.duration.div_duration_f64(PACED_INTERVAL).ceil() as usize;
    let work = async {
        let mut requests = 0;
        for _ in 0..rounds {
            sleep(PACED_INTERVAL).await;
            requests += load.send_to_each_host().await?;
        }
        Ok(requests)
    };
    measure_cpu(session, job, work).await
}

/// One request to each of many hosts, none of which the client has seen before.
pub async fn measure_first_contact(
    client: Arc<impl Sender>,
    session: &mut Session,
    job: &SampleJob,
) -> Result<Sample> {
    let host_count = (job.duration.as_secs_f64() * FIRST_CONTACTS_PER_SECOND).ceil() as usize;
    let spec = job.workload.exchange_spec();
    let load = LoadGenerator::new(
        client,
        session.server_address,
        spec,
        CONCURRENCY + host_count,
        CONCURRENCY,
    )?;
    // Unmeasured requests to other hosts trigger lazy initialization.
    load.send_to_next_hosts(CONCURRENCY).await?;

    let sample = measure_cpu(session, job, load.send_to_next_hosts(host_count)).await?;
    ensure!(
        sample.counters.connections == host_count as u64 && sample.counters.resumed == 0,
        "not every request made a full handshake"
    );
    Ok(sample)
}

/// Many requests at once, to one host that the client has not seen before.
pub async fn measure_burst(
    client: Arc<impl Sender>,
    session: &mut Session,
    job: &SampleJob,
) -> Result<Sample> {
    let spec = job.workload.exchange_spec();
    // An unmeasured request to another host triggers lazy initialization.
    client
        .send(&Exchange::new(1, session.server_address, spec)?)
        .await?;
    let load = LoadGenerator::new(client, session.server_address, spec, 1, BURST_SIZE)?;
    measure_cpu(session, job, load.send_to_each_host()).await
}

/// Fills the caches and the pool, and lets the heap reach its working size.
pub async fn warm_up(load: &LoadGenerator<impl Sender>) -> Result<()> {
    load.send_to_each_host().await?;
    load.run_for(WARM_UP_DURATION).await?;
    Ok(())
}

/// Measures the client's CPU time and the server's counters between `start` and `stop`.
pub struct CpuMeter<'a> {
    session: &'a mut Session,
    start: Duration,
}

impl<'a> CpuMeter<'a> {
    pub fn start(session: &'a mut Session) -> Result<Self> {
        session.send_command(ControlCommand::Reset)?;
        let start = get_cpu_time();
        Ok(Self { session, start })
    }

    /// Fails unless the server's request count equals `requests - lost`.
    pub fn stop(self, requests: u64, lost: u64) -> Result<Sample> {
        let cpu_time = get_cpu_time() - self.start;
        let counters = self.session.send_command(ControlCommand::Report)?;
        ensure!(requests > 0, "the sample is too short for one request");
        ensure!(
            counters.requests + lost == requests,
            "the client made {requests} requests and lost {lost}, and the server saw {}",
            counters.requests
        );
        Ok(Sample {
            value: cpu_time.as_secs_f64() * 1e6 / requests as f64,
            lost,
            counters,
            ..Sample::default()
        })
    }
}

/// `work` returns the number of requests that it made.
async fn measure_cpu(
    session: &mut Session,
    job: &SampleJob,
    work: impl Future<Output = Result<u64>>,
) -> Result<Sample> {
    let perf = job.perf.as_deref();
    let profiler = perf
        .map(|file| start_profiler(file, job.duration))
        .transpose()?;
    let meter = CpuMeter::start(session)?;
    let sample = meter.stop(work.await?, 0)?;
    if let Some(mut profiler) = profiler {
        ensure!(profiler.wait()?.success(), "perf failed");
    }
    Ok(sample)
}

/// Attaches to this process, which leaves the warm-up's handshakes out of the profile.
fn start_profiler(file: &Path, duration: Duration) -> Result<Child> {
    Command::new("perf")
        .args(["record", "-g", "-p", &process::id().to_string(), "-o"])
        .arg(file)
        .args(["--", "sleep", &duration.as_secs_f64().to_string()])
        .stdout(Stdio::null())
        .spawn()
        .context("cannot start perf")
}

const WARM_UP_DURATION: Duration = Duration::from_millis(80);
/// Roughly one core's handshake rate, so that this sample lasts about as long as the others.
const FIRST_CONTACTS_PER_SECOND: f64 = 2000.0;
