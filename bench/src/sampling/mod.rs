//! One client on one workload, in a process of its own.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::clients::floor::FloorClient;
use crate::clients::{self, ClientKind, Sender, reqwest};
use crate::server::{Endpoints, ServerCounters, Session, SessionConfig};
use crate::system::{self, RuntimeFlavor};
use crate::workload::{Metric, PACED_HOST_COUNT, PACED_INTERVAL, ROUND_TRIP, Workload};

pub mod cpu;
mod latency;
mod load;
mod memory;
mod replay;

pub use latency::Latency;
pub use load::LoadGenerator;

#[derive(Deserialize, Serialize)]
pub struct SampleJob {
    pub workload: Workload,
    pub client: ClientKind,
    pub flavor: RuntimeFlavor,
    /// Whether to measure latency, with a simulated round-trip time, instead of CPU time.
    pub measures_latency: bool,
    /// How long a CPU workload is measured.
    pub duration: Duration,
    /// Where `perf` writes its profile of the measured part.
    pub perf: Option<PathBuf>,
    pub endpoints: Endpoints,
}

impl SampleJob {
    /// The client process's `main`.
    pub fn run(&self) -> Result<Sample> {
        system::pin_client(self.flavor)?;
        let endpoints = &self.endpoints;
        let session_config = match self.measures_latency {
            true => SessionConfig {
                round_trip: Some(ROUND_TRIP),
                ..self.workload.session_config()
            },
            false => self.workload.session_config(),
        };
        let session = Session::open(endpoints, session_config)?;

        self.flavor.build_runtime()?.block_on(async {
            match self.client {
                ClientKind::EgressGuard => {
                    let builder = clients::egress_guard::create_builder(endpoints)?;
                    let client = match session_config.is_http2 {
                        true => builder.offer_http2().build()?,
                        false => builder.build()?,
                    };
                    self.measure(client, session).await
                }
                ClientKind::Reqwest => {
                    self.measure(reqwest::DefaultReqwest::new(endpoints)?, session)
                        .await
                }
                ClientKind::ReqwestTuned => {
                    self.measure(reqwest::TunedReqwest::new(endpoints)?, session)
                        .await
                }
                ClientKind::SsrfGuard => {
                    let fetcher = clients::ssrf_guard::build_fetcher(endpoints)?;
                    self.measure(fetcher, session).await
                }
                #[cfg(feature = "pingora")]
                ClientKind::Pingora => {
                    let pingora =
                        clients::pingora::Pingora::new(endpoints, session.server_address)?;
                    self.measure(pingora, session).await
                }
                #[cfg(not(feature = "pingora"))]
                ClientKind::Pingora => anyhow::bail!("this build has no pingora"),
                ClientKind::Ureq => {
                    let agent = clients::ureq::build_agent(endpoints, session.server_address)?;
                    self.measure(agent, session).await
                }
                ClientKind::Floor => {
                    let floor = FloorClient::new(endpoints, session.server_address)?;
                    self.measure(floor, session).await
                }
            }
        })
    }

    async fn measure(&self, client: impl Sender, mut session: Session) -> Result<Sample> {
        let (session, spec) = (&mut session, self.workload.exchange_spec());
        match self.workload.metric() {
            Metric::Cpu { host_count, .. } if self.measures_latency => {
                latency::measure_round(client, session, host_count, Duration::ZERO).await
            }
            Metric::Paced if self.measures_latency => {
                latency::measure_round(client, session, PACED_HOST_COUNT, PACED_INTERVAL).await
            }
            Metric::Cpu {
                concurrency,
                host_count,
            } => {
                let load = LoadGenerator::new(
                    Arc::new(client),
                    session.server_address,
                    spec,
                    host_count,
                    concurrency,
                )?;
                cpu::measure_unpaced(&load, session, self).await
            }
            Metric::Paced => cpu::measure_paced(Arc::new(client), session, self).await,
            Metric::FirstContact => {
                cpu::measure_first_contact(Arc::new(client), session, self).await
            }
            Metric::Burst => cpu::measure_burst(Arc::new(client), session, self).await,
            Metric::Replay => replay::run_replay(client, session, self.duration).await,
            Metric::Idle => memory::measure_idle_connection(Arc::new(client), session, spec).await,
            Metric::InFlight => {
                memory::measure_in_flight_request(Arc::new(client), session, spec).await
            }
            Metric::Caches => memory::measure_cached_host(Arc::new(client), session, spec).await,
        }
    }
}

/// The result of one [`SampleJob`].
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Sample {
    /// Microseconds of CPU, kilobytes of heap, or lost requests.
    pub value: f64,
    /// For memory, the same growth in resident kilobytes.
    pub resident: Option<f64>,
    /// Requests that failed. Only the replay continues after a failure.
    pub lost: u64,
    pub latency: Option<Latency>,
    /// The server's counters for the measured interval.
    pub counters: ServerCounters,
}
