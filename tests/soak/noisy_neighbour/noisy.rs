//! The noisy tenants, one for each abusive workload.

use std::sync::Arc;
use std::time::Duration;

use egress_guard::Client;
use egress_guard::agent::colvo::Agent;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::servers::{ECHOED_CHARACTER, MockServers};
use crate::recorder::EventRecorder;
use crate::support::ms;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoisyWorkload {
    Backlog,
    InflateAndStall,
    ManyAddresses,
    HangingServers,
    UnansweredDns,
    EmptyBlocks,
    BrotliBombs,
    Churn,
    Masking,
}

/// The events that must occur at least once, or the run has not covered its faults.
pub const EXPECTED_EVENTS: &[(NoisyWorkload, &str)] = &[
    (NoisyWorkload::Backlog, "overloaded in Queue"),
    (NoisyWorkload::Backlog, "timeout in Request"),
    (NoisyWorkload::InflateAndStall, "timeout in Body"),
    (NoisyWorkload::ManyAddresses, "timeout in Tls"),
    (NoisyWorkload::HangingServers, "timeout in Request"),
    (NoisyWorkload::UnansweredDns, "dns in Resolve"),
    (NoisyWorkload::EmptyBlocks, "timeout in Body"),
    (NoisyWorkload::BrotliBombs, "too_large in Body"),
    (NoisyWorkload::Churn, "ok"),
    (NoisyWorkload::Masking, "ok"),
];

impl NoisyWorkload {
    pub const ALL: [Self; 9] = [
        Self::Backlog,
        Self::InflateAndStall,
        Self::ManyAddresses,
        Self::HangingServers,
        Self::UnansweredDns,
        Self::EmptyBlocks,
        Self::BrotliBombs,
        Self::Churn,
        Self::Masking,
    ];

    /// Also the name of its tenant.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Backlog => "backlog",
            Self::InflateAndStall => "inflate and stall",
            Self::ManyAddresses => "many addresses",
            Self::HangingServers => "hanging servers",
            Self::UnansweredDns => "unanswered DNS",
            Self::EmptyBlocks => "empty blocks",
            Self::BrotliBombs => "brotli bombs",
            Self::Churn => "churn",
            Self::Masking => "masking",
        }
    }

    /// Spawns callers into `tasks`, which run until they are aborted.
    pub fn start(
        self,
        client: &Client,
        servers: &Arc<MockServers>,
        recorder: &Arc<EventRecorder>,
        tasks: &mut JoinSet<()>,
    ) {
        for _ in 0..self.caller_count() {
            let (client, servers) = (client.tenant(self.name()), servers.clone());
            let recorder = recorder.clone();
            tasks.spawn(async move {
                loop {
                    recorder.record_event(self.name(), self.send_request(&client, &servers).await);
                    sleep(REQUEST_INTERVAL).await;
                }
            });
        }
    }

    fn caller_count(self) -> usize {
        match self {
            // More than all the sockets.
            Self::Backlog => 1_300,
            Self::Churn | Self::Masking => 16,
            _ => 300,
        }
    }

    /// Returns the request's outcome, as an event name.
    async fn send_request(self, client: &Client, servers: &MockServers) -> String {
        let url = match self {
            Self::Backlog => servers.format_url("dead", "hang"),
            Self::InflateAndStall => {
                servers.format_url(&servers.register_resolvable_host(), "inflate")
            }
            Self::ManyAddresses => servers.register_many_address_url(),
            Self::HangingServers => servers.format_url(&servers.register_resolvable_host(), "hang"),
            Self::UnansweredDns => servers.format_url(&servers.register_unanswered_host(), "small"),
            Self::EmptyBlocks => servers.format_url("costly", "empty"),
            Self::BrotliBombs => servers.format_url("costly", "brotli"),
            Self::Churn => servers.format_url(&servers.register_resolvable_host(), "small"),
            Self::Masking => return send_agent_turn(client, servers).await,
        };
        match client.get(url).send().await {
            Ok(_) => "ok".into(),
            Err(error) => format!("{} in {:?}", error.kind().code(), error.phase()),
        }
    }
}

/// The response matches all but the last character of the auth header, at every position.
async fn send_agent_turn(client: &Client, servers: &MockServers) -> String {
    let auth = ECHOED_CHARACTER.repeat(8_000) + "!";
    let agent = Agent::new(client, servers.format_url("agent", "echo")).unwrap();
    let report = agent.auth(&auth).unwrap().probe().await;
    report.outcome.to_string()
}

/// Prevents a busy loop when requests are rejected immediately.
const REQUEST_INTERVAL: Duration = ms(100);
