//! The proxy workloads, and the measurement of the proxy's CPU time and memory.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::Row;
use super::origin::{self, BLOCK_SIZE, ECHO_PORT, MESSAGE_SIZE, SOURCE_PORT};
use super::programs::{PROXY_ADDRESS, ProxyProcess};
use crate::payload::{self, KB};
use crate::server::DOMAIN;

#[derive(Clone, Copy, Debug)]
pub enum ProxyWorkload {
    Tunnels,
    RoundTrips,
    Bulk,
    Idle,
    Forwarded,
    ManyTunnels,
}

impl ProxyWorkload {
    pub const ALL: [Self; 6] = [
        Self::Tunnels,
        Self::RoundTrips,
        Self::Bulk,
        Self::Idle,
        Self::Forwarded,
        Self::ManyTunnels,
    ];

    pub async fn measure(self, proxy: &ProxyProcess, duration: Duration) -> Result<Measurements> {
        let work = async {
            // Fills the proxy's DNS cache, and lets it finish starting.
            close_tunnels(open_tunnels(HOST_COUNT).await?).await?;
            match self {
                Self::Tunnels => measure_tunnels(proxy, duration).await,
                Self::RoundTrips => measure_round_trips(proxy, duration).await,
                Self::Bulk => measure_bulk(proxy, duration).await,
                Self::Idle => measure_idle(proxy).await,
                Self::Forwarded => measure_forwarded(proxy, duration).await,
                Self::ManyTunnels => measure_many_tunnels(proxy).await,
            }
        };
        let result = timeout(duration + STALL_TIMEOUT, work).await;
        result.context("the traffic stalled")?
    }
}

type Measurements = Vec<(Row, f64)>;

async fn measure_tunnels(proxy: &ProxyProcess, duration: Duration) -> Result<Measurements> {
    let step = async |(): &mut ()| Tunnel::open_and_verify().await?.close().await;
    let seconds = measure_cpu_per_step(proxy, duration, vec![(); CONCURRENCY], step).await?;
    Ok(vec![(Row::Tunnel, seconds * 1e6)])
}

async fn measure_round_trips(proxy: &ProxyProcess, duration: Duration) -> Result<Measurements> {
    let workers = open_tunnels(CONCURRENCY).await?;
    let seconds = measure_cpu_per_step(proxy, duration, workers, Tunnel::round_trip).await?;
    Ok(vec![(Row::RoundTrip, seconds * 1e6)])
}

async fn measure_bulk(proxy: &ProxyProcess, duration: Duration) -> Result<Measurements> {
    let workers = vec![(Tunnel::open(SOURCE_PORT).await?, vec![0; BLOCK_SIZE])];
    let step = async |(tunnel, block): &mut (Tunnel, Vec<u8>)| {
        tunnel.0.read_exact(block).await?;
        payload::verify(block, BLOCK_SIZE)
    };
    let seconds = measure_cpu_per_step(proxy, duration, workers, step).await?;
    Ok(vec![(Row::Bulk, seconds * 1e3 * GIB / BLOCK_SIZE as f64)])
}

async fn measure_idle(proxy: &ProxyProcess) -> Result<Measurements> {
    // The first tunnels reuse what the warm-up freed, which would hide their cost.
    let _first = open_tunnels(HOST_COUNT).await?;
    sleep(SETTLE_DELAY).await;
    let before = proxy.read_process_tree()?.read_resident_bytes()?;
    let tunnels = open_tunnels(IDLE_TUNNEL_COUNT).await?;
    sleep(SETTLE_DELAY).await;
    let growth = proxy.read_process_tree()?.read_resident_bytes()? - before;
    verify_tunnels(tunnels).await?;
    Ok(vec![(Row::Idle, growth / (IDLE_TUNNEL_COUNT * KB) as f64)])
}

async fn measure_forwarded(proxy: &ProxyProcess, duration: Duration) -> Result<Measurements> {
    let mut builder = reqwest::Client::builder();
    if !proxy.program.supports_keep_alive() {
        builder = builder.pool_max_idle_per_host(0);
    }
    let upstream_proxy = reqwest::Proxy::all(format!("http://{PROXY_ADDRESS}"))?;
    let client = builder.proxy(upstream_proxy).build()?;

    let step = async |(): &mut ()| {
        let number = next_message_index();
        let request = client.get(format!("http://{}/{number}", next_host()));
        let body = request.send().await?.error_for_status()?.bytes().await?;
        ensure!(
            body == origin::create_message(number),
            "the body is corrupt"
        );
        Ok(())
    };
    for _ in 0..HOST_COUNT {
        step(&mut ()).await?;
    }
    let seconds = measure_cpu_per_step(proxy, duration, vec![(); CONCURRENCY], step).await?;
    Ok(vec![(Row::Forwarded, seconds * 1e6)])
}

async fn measure_many_tunnels(proxy: &ProxyProcess) -> Result<Measurements> {
    let before = proxy.read_process_tree()?.cpu_seconds();
    let tunnels = verify_tunnels(open_tunnels(MANY_TUNNELS_COUNT).await?).await?;
    let resident = proxy.read_process_tree()?.read_resident_bytes()?;
    close_tunnels(tunnels).await?;
    // A proxy may log a tunnel after it has closed it.
    sleep(SETTLE_DELAY).await;
    let seconds = proxy.read_process_tree()?.cpu_seconds() - before;
    Ok(vec![
        (
            Row::ManyTunnelsCpu,
            seconds * 1e6 / MANY_TUNNELS_COUNT as f64,
        ),
        (Row::ManyTunnelsMemory, resident / (KB * KB) as f64),
    ])
}

/// Repeats `step` concurrently for all `workers`, and returns the proxy's CPU seconds for one step.
async fn measure_cpu_per_step<T>(
    proxy: &ProxyProcess,
    duration: Duration,
    mut workers: Vec<T>,
    step: impl AsyncFn(&mut T) -> Result<()>,
) -> Result<f64> {
    let before = proxy.read_process_tree()?.cpu_seconds();
    let end = Instant::now() + duration;
    let counters = try_join_all(workers.iter_mut().map(|worker| async {
        let mut count = 0.0;
        while Instant::now() < end {
            step(worker).await?;
            count += 1.0;
        }
        anyhow::Ok(count)
    }));
    let steps: f64 = counters.await?.into_iter().sum();
    Ok((proxy.read_process_tree()?.cpu_seconds() - before) / steps)
}

async fn open_tunnels(count: usize) -> Result<Vec<Tunnel>> {
    run_concurrently((0..count).map(|_| Tunnel::open_and_verify())).await
}

async fn verify_tunnels(mut tunnels: Vec<Tunnel>) -> Result<Vec<Tunnel>> {
    run_concurrently(tunnels.iter_mut().map(Tunnel::round_trip)).await?;
    Ok(tunnels)
}

async fn close_tunnels(tunnels: Vec<Tunnel>) -> Result<()> {
    run_concurrently(tunnels.into_iter().map(Tunnel::close)).await?;
    Ok(())
}

async fn run_concurrently<T>(
    jobs: impl Iterator<Item: Future<Output = Result<T>>>,
) -> Result<Vec<T>> {
    let results = stream::iter(jobs).buffer_unordered(CONCURRENCY);
    results.try_collect().await
}

struct Tunnel(BufReader<TcpStream>);

impl Tunnel {
    async fn open(port: u16) -> Result<Self> {
        let mut stream = BufReader::with_capacity(KB, TcpStream::connect(PROXY_ADDRESS).await?);
        stream.get_ref().set_nodelay(true)?;
        let target = format!("{}:{port}", next_host());
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n");
        stream.write_all(request.as_bytes()).await?;

        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let length = stream.read_line(&mut head).await?;
            ensure!(length > 0, "the proxy closed the connection after {head:?}");
        }
        let status = head.split(' ').nth(1);
        ensure!(status == Some("200"), "expected status 200, got {head:?}");
        Ok(Self(stream))
    }

    async fn open_and_verify() -> Result<Self> {
        let mut tunnel = Self::open(ECHO_PORT).await?;
        tunnel.round_trip().await?;
        Ok(tunnel)
    }

    async fn round_trip(&mut self) -> Result<()> {
        let (message, mut echo) = (
            origin::create_message(next_message_index()),
            [0; MESSAGE_SIZE],
        );
        self.0.write_all(&message).await?;
        self.0.read_exact(&mut echo).await?;
        ensure!(message == echo[..], "the echo is corrupt");
        Ok(())
    }

    /// Returns once the proxy has closed its side too.
    async fn close(mut self) -> Result<()> {
        self.0.shutdown().await?;
        ensure!(
            self.0.fill_buf().await?.is_empty(),
            "received unexpected bytes before EOF"
        );
        Ok(())
    }
}

fn next_host() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!(
        "h{}.{DOMAIN}",
        NEXT.fetch_add(1, Ordering::Relaxed) % HOST_COUNT
    )
}

fn next_message_index() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

const HOST_COUNT: usize = 200;
const CONCURRENCY: usize = 32;
const IDLE_TUNNEL_COUNT: usize = 2000;
const MANY_TUNNELS_COUNT: usize = 8000;
const GIB: f64 = (1 << 30) as f64;

const SETTLE_DELAY: Duration = Duration::from_millis(300);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
