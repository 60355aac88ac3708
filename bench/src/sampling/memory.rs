//! The client process's memory per connection, request or host.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{LoadGenerator, Sample};
use crate::clients::Sender;
use crate::exchange::{Exchange, ExchangeSpec, ResponseMode};
use crate::payload::KB;
use crate::server::{ControlCommand, ServerCounters, Session};
use crate::system;
use crate::workload::{CONCURRENCY, HOST_COUNT};

pub async fn measure_idle_connection(
    client: Arc<impl Sender>,
    session: &mut Session,
    spec: ExchangeSpec,
) -> Result<Sample> {
    let load = LoadGenerator::new(
        client.clone(),
        session.server_address,
        spec,
        HOST_COUNT,
        CONCURRENCY,
    )?;
    warm_caches(client, session).await?;

    let before = Baseline::capture(session).await?;
    load.send_to_each_host().await?;
    sleep(IDLE_SETTLE_DELAY).await;
    before.measure_growth(session, HOST_COUNT).await
}

pub async fn measure_in_flight_request(
    client: Arc<impl Sender>,
    session: &mut Session,
    spec: ExchangeSpec,
) -> Result<Sample> {
    let exchanges = Exchange::for_hosts(HOST_COUNT, session.server_address, spec)?;
    warm_caches(client.clone(), session).await?;

    let before = Baseline::capture(session).await?;
    let mut requests = JoinSet::new();
    for host in 0..HOST_COUNT {
        let (client, exchanges) = (client.clone(), exchanges.clone());
        requests.spawn(async move { client.send(&exchanges[host]).await });
        // Batches of `CONCURRENCY`, as in the other workloads, limit the concurrent handshakes.
        if requests.len() % CONCURRENCY == 0 || requests.len() == HOST_COUNT {
            let description = "every request to arrive";
            wait_until(session, description, |counters| {
                counters.held == requests.len()
            })
            .await?;
        }
    }
    let sample = before.measure_growth(session, HOST_COUNT).await?;

    session.send_command(ControlCommand::Release)?;
    while let Some(request) = requests.join_next().await {
        request??;
    }
    Ok(sample)
}

pub async fn measure_cached_host(
    client: Arc<impl Sender>,
    session: &mut Session,
    spec: ExchangeSpec,
) -> Result<Sample> {
    let load = LoadGenerator::new(
        client.clone(),
        session.server_address,
        spec,
        HOST_COUNT,
        CONCURRENCY,
    )?;
    // An unmeasured request to another host triggers lazy initialization.
    let first = Exchange::new(HOST_COUNT, session.server_address, spec)?;
    client.send(&first).await?;

    let before = Baseline::capture(session).await?;
    load.send_to_each_host().await?;
    before.measure_growth(session, 0).await
}

/// Fills the DNS and session caches and leaves no connection behind.
async fn warm_caches(client: Arc<impl Sender>, session: &Session) -> Result<()> {
    let spec = ExchangeSpec::SMALL.with_response_mode(ResponseMode::Close);
    let load = LoadGenerator::new(
        client,
        session.server_address,
        spec,
        HOST_COUNT,
        CONCURRENCY,
    )?;
    load.send_to_each_host().await?;
    Ok(())
}

struct Baseline {
    heap: f64,
    resident: f64,
}

impl Baseline {
    async fn capture(session: &mut Session) -> Result<Self> {
        wait_for_open_connections(session, 0).await?;
        session.send_command(ControlCommand::Reset)?;
        Ok(Self {
            heap: system::get_heap_bytes()?,
            resident: system::read_resident_bytes()?,
        })
    }

    /// Returns the growth per host in kilobytes, once the server has `open` connections.
    async fn measure_growth(self, session: &mut Session, open: usize) -> Result<Sample> {
        let counters = wait_for_open_connections(session, open).await?;
        let per_host = |bytes| bytes / (HOST_COUNT * KB) as f64;
        Ok(Sample {
            value: per_host(system::get_heap_bytes()? - self.heap),
            resident: Some(per_host(system::read_resident_bytes()? - self.resident)),
            counters,
            ..Sample::default()
        })
    }
}

async fn wait_for_open_connections(session: &mut Session, open: usize) -> Result<ServerCounters> {
    // Lets a client's background tasks finish and free what they hold.
    sleep(Duration::from_millis(50)).await;
    let description = format!("{open} open connections");
    wait_until(session, &description, |counters| counters.open == open).await
}

async fn wait_until(
    session: &mut Session,
    description: &str,
    predicate: impl Fn(&ServerCounters) -> bool,
) -> Result<ServerCounters> {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        let counters = session.send_command(ControlCommand::Report)?;
        if predicate(&counters) {
            return Ok(counters);
        }
        ensure!(
            Instant::now() < deadline,
            "timed out waiting for {description}: {} open connections, {} held requests",
            counters.open,
            counters.held
        );
        sleep(Duration::from_millis(2)).await;
    }
}

/// The delay until a pool starts monitoring its idle connections, which also allocates memory.
const IDLE_SETTLE_DELAY: Duration = Duration::from_millis(600);
