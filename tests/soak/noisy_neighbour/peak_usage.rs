//! The client's peak resource usage, checked against its documented limits.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use egress_guard::Client;
use tokio::time::sleep;

use super::DESCRIPTOR_LIMIT;
use super::noisy::NoisyWorkload;
use super::servers::MockServers;
use crate::process::count_open_descriptors;
use crate::support::ms;

pub struct PeakUsage {
    client: Client,
    servers: Arc<MockServers>,
    baseline_descriptors: usize,
    sockets: usize,
    in_flight: usize,
    idle: usize,
    body_bytes: usize,
}

impl PeakUsage {
    pub fn new(client: &Client, servers: &Arc<MockServers>) -> Self {
        Self {
            client: client.clone(),
            servers: servers.clone(),
            baseline_descriptors: count_open_descriptors(),
            sockets: 0,
            in_flight: 0,
            idle: 0,
            body_bytes: 0,
        }
    }

    pub async fn sample_for(&mut self, duration: Duration) {
        let start = Instant::now();
        while start.elapsed() < duration {
            sleep(ms(50)).await;
            self.sample_and_check();
        }
    }

    fn sample_and_check(&mut self) {
        let stats = self.client.stats();
        self.sockets = self.sockets.max(self.count_sockets());
        self.in_flight = self.in_flight.max(stats.in_flight);
        self.idle = self.idle.max(stats.idle_connections);
        self.body_bytes = self.body_bytes.max(stats.body_bytes);

        assert!(
            self.sockets <= MAX_SOCKETS,
            "sockets exceed `MAX_SOCKETS`. {self}"
        );
        assert!(
            self.in_flight <= SOCKET_CAPACITY,
            "in-flight requests exceed `SOCKET_CAPACITY`. {self}"
        );
        assert!(
            self.idle <= DESCRIPTOR_LIMIT / 4,
            "idle connections exceed a quarter of `DESCRIPTOR_LIMIT`. {self}"
        );
        assert!(
            self.body_bytes <= BODY_BUDGET,
            "body bytes exceed `BODY_BUDGET`. {self}"
        );
        for name in NoisyWorkload::ALL.map(NoisyWorkload::name) {
            let tenant_stats = self.client.stats_for(name);
            assert!(
                tenant_stats.in_flight <= SOCKET_CAPACITY / 2
                    && tenant_stats.body_bytes <= BODY_BUDGET / 2,
                "\"{name}\" has over half of what tenants share: {tenant_stats:?}"
            );
        }
    }

    /// Counts descriptors in /proc, independently of the client's own counters.
    fn count_sockets(&self) -> usize {
        let accepted_before = self.servers.open_connections();
        let all = count_open_descriptors();
        let accepted = self.servers.open_connections().max(accepted_before);
        all.saturating_sub(self.baseline_descriptors + accepted)
    }
}

impl fmt::Display for PeakUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "peaks: {} sockets of {MAX_SOCKETS}, {} in flight, {} idle, {} MiB of bodies",
            self.sockets,
            self.in_flight,
            self.idle,
            self.body_bytes >> 20
        )
    }
}

const BODY_BUDGET: usize = 512 << 20;
const SOCKET_CAPACITY: usize = DESCRIPTOR_LIMIT / 4 * 3;
/// Idle connections are closed when a connection is opened, so lookups can briefly add to them: one
/// socket for each A query and each AAAA query.
const MAX_SOCKETS: usize = SOCKET_CAPACITY + 150;
