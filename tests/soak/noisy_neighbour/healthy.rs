//! Callers whose requests must all succeed, without waiting for a concurrency permit.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use egress_guard::Client;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::servers::{LARGE_RESPONSE_BYTES, MockServers};
use crate::support::ms;

pub const TENANTS: [&str; 4] = ["healthy 1", "healthy 2", "healthy 3", "healthy 4"];

pub struct HealthyCallers {
    tasks: JoinSet<Vec<Duration>>,
    should_stop: Arc<AtomicBool>,
}

impl HealthyCallers {
    pub fn start(client: &Client, servers: &Arc<MockServers>) -> Self {
        let should_stop = Arc::<AtomicBool>::default();
        let tasks = TENANTS
            .repeat(CALLERS_PER_TENANT)
            .into_iter()
            .map(|tenant| {
                let (client, servers) = (client.tenant(tenant), servers.clone());
                let should_stop = should_stop.clone();
                async move {
                    let mut latencies = Vec::new();
                    while !should_stop.load(Relaxed) {
                        latencies
                            .push(send_request(&client, &servers, tenant, latencies.len()).await);
                        sleep(REQUEST_INTERVAL).await;
                    }
                    latencies
                }
            });
        Self {
            tasks: tasks.collect(),
            should_stop,
        }
    }

    pub async fn stop(self) -> Latencies {
        self.should_stop.store(true, Relaxed);
        let mut all = self.tasks.join_all().await.concat();
        all.sort();
        Latencies(all)
    }
}

/// Most requests are small and reuse a connection. Of every 20, one is to a new host and one has a
/// large gzip response.
async fn send_request(
    client: &Client,
    servers: &MockServers,
    tenant: &str,
    request_index: usize,
) -> Duration {
    let (url, length) = match request_index % 20 {
        5 => (
            servers.format_url(&servers.register_resolvable_host(), "small"),
            2,
        ),
        15 => (servers.format_url("good", "large"), LARGE_RESPONSE_BYTES),
        _ => (servers.format_url("good", "small"), 2),
    };
    let start = Instant::now();
    // With a zero `queue_timeout`, a request that must wait for a permit fails as overloaded.
    let request = client.post(url).queue_timeout(Duration::ZERO);
    let response = request.body("event").send().await;
    let latency = start.elapsed();

    let response =
        response.unwrap_or_else(|error| panic!("a request of \"{tenant}\" failed: {error:?}"));
    assert_eq!(response.bytes().len(), length);
    latency
}

/// In ascending order.
pub struct Latencies(Vec<Duration>);

impl fmt::Display for Latencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.0.len();
        let [median, p99] = [50, 99].map(|percent| self.0[count * percent / 100]);
        write!(
            f,
            "{count} requests, median {median:.2?}, 99th percentile {p99:.2?}"
        )
    }
}

const CALLERS_PER_TENANT: usize = 2;
const REQUEST_INTERVAL: Duration = ms(10);
