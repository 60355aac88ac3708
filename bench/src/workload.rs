//! The workloads, and egress-guard's target ratios.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::exchange::{ExchangeSpec, ResponseMode};
use crate::payload::KB;
use crate::server::{Chain, SessionConfig};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, ValueEnum)]
pub enum Workload {
    /// CPU for a model of a webhook sender's traffic, played in real time
    Replay,
    /// Requests that the same replay lost to closing connections
    ReplayLost,
    /// CPU for a 200 B POST to each of 2,000 hosts in turn, 64 at a time
    #[value(alias = "warm-hosts")]
    FanOut,
    /// The same, to 400 hosts with 6 s between a host's messages
    Paced,
    /// The same, always to a host never seen before, which has a P-384 chain
    FirstContact,
    /// CPU for a 200 B POST, one at a time
    #[value(name = "warm-1")]
    Warm1,
    /// The same, 64 at a time
    #[value(name = "warm-64")]
    Warm64,
    /// CPU for a 16 KB POST, 64 at a time
    #[value(name = "post-16k")]
    Post16k,
    /// CPU for a 256 KB reply, one at a time
    #[value(name = "reply-256k-1")]
    LargeReply1,
    /// The same, 64 at a time
    #[value(name = "reply-256k-64")]
    LargeReply64,
    /// CPU with a new connection each time, 2,000 hosts revisited, 64 at a time
    ReconnectP384,
    /// The same, with an RSA chain
    ReconnectRsa,
    /// CPU for 1,000 requests that start together, to a host never seen before
    Burst,
    /// CPU for a 200 B POST over HTTP/2, one at a time
    #[value(name = "h2-1")]
    Http2Warm1,
    /// The same, 64 at a time
    #[value(name = "h2-64")]
    Http2Warm64,
    /// CPU for a 256 KB reply over HTTP/2, one at a time
    #[value(name = "h2-reply-256k")]
    Http2LargeReply,
    /// CPU for the burst, over HTTP/2
    #[value(name = "h2-burst")]
    Http2Burst,
    /// Memory per idle connection, of 2,000, with warm caches
    Idle,
    /// The same, after a 256 KB reply
    IdleAfterLarge,
    /// Memory per request waiting for a slow reply, its connection included
    InFlight,
    /// Memory that the DNS and TLS caches keep per host
    PerHost,
    /// Memory per idle HTTP/2 connection, of 2,000, with warm caches
    #[value(name = "h2-idle")]
    Http2Idle,
}

impl Workload {
    pub fn metric(self) -> Metric {
        let cpu = |concurrency, host_count| Metric::Cpu {
            concurrency,
            host_count,
        };
        match self {
            Self::Warm1 | Self::LargeReply1 | Self::Http2Warm1 | Self::Http2LargeReply => cpu(1, 1),
            Self::Burst | Self::Http2Burst => Metric::Burst,
            Self::Warm64 | Self::Post16k | Self::LargeReply64 | Self::Http2Warm64 => {
                cpu(CONCURRENCY, 1)
            }
            Self::FanOut | Self::ReconnectP384 | Self::ReconnectRsa => cpu(CONCURRENCY, HOST_COUNT),
            Self::Paced => Metric::Paced,
            Self::FirstContact => Metric::FirstContact,
            Self::Replay | Self::ReplayLost => Metric::Replay,
            Self::Idle | Self::IdleAfterLarge | Self::Http2Idle => Metric::Idle,
            Self::InFlight => Metric::InFlight,
            Self::PerHost => Metric::Caches,
        }
    }

    pub fn unit(self) -> Unit {
        match self.metric() {
            _ if self == Self::ReplayLost => Unit::Requests,
            Metric::Idle | Metric::InFlight | Metric::Caches => Unit::Memory,
            _ => Unit::Cpu,
        }
    }

    /// Whether the client is busy throughout, so that it can be profiled or given two workers.
    pub fn is_cpu_bound(self) -> bool {
        matches!(self.metric(), Metric::Cpu { .. } | Metric::FirstContact)
    }

    /// Whether it is run once more for its latency. The replay measures that as it goes.
    pub fn has_latency_sample(self) -> bool {
        matches!(self, Self::FanOut | Self::Paced)
    }

    pub fn exchange_spec(self) -> ExchangeSpec {
        let small = ExchangeSpec::SMALL;
        match self {
            Self::Warm1 | Self::Warm64 | Self::Idle | Self::Burst => small,
            Self::Http2Warm1 | Self::Http2Warm64 | Self::Http2Idle | Self::Http2Burst => small,
            Self::Replay | Self::ReplayLost | Self::FanOut | Self::Paced => small,
            Self::Post16k => small.with_request_length(16 * KB),
            Self::LargeReply1
            | Self::LargeReply64
            | Self::IdleAfterLarge
            | Self::Http2LargeReply => small.with_response_length(256 * KB),
            Self::FirstContact | Self::ReconnectP384 | Self::ReconnectRsa | Self::PerHost => {
                small.with_response_mode(ResponseMode::Close)
            }
            Self::InFlight => small.with_response_mode(ResponseMode::Hold),
        }
    }

    pub fn session_config(self) -> SessionConfig {
        match self {
            Self::Replay | Self::ReplayLost => SessionConfig {
                chain: Chain::P384PerHost,
                round_trip: Some(ROUND_TRIP),
                uses_host_profiles: true,
                ..SessionConfig::DEFAULT
            },
            Self::FirstContact => SessionConfig {
                chain: Chain::P384PerHost,
                ..SessionConfig::DEFAULT
            },
            Self::ReconnectRsa => SessionConfig {
                chain: Chain::Rsa,
                ..SessionConfig::DEFAULT
            },
            // One new ticket replaces the one used, so a warm session cache stops growing and is
            // not attributed to the connections.
            Self::Idle | Self::IdleAfterLarge | Self::InFlight => SessionConfig {
                tickets: 1,
                ..SessionConfig::DEFAULT
            },
            Self::Http2Idle => SessionConfig {
                is_http2: true,
                ..Self::Idle.session_config()
            },
            Self::Http2Warm1 | Self::Http2Warm64 | Self::Http2LargeReply | Self::Http2Burst => {
                SessionConfig {
                    is_http2: true,
                    ..SessionConfig::DEFAULT
                }
            }
            _ => SessionConfig::DEFAULT,
        }
    }

    /// Returns the required and the goal value of reqwest's result divided by egress-guard's.
    pub fn targets(self) -> Option<(f64, f64)> {
        Some(match self {
            Self::Replay | Self::FanOut => (1.2, 1.6),
            Self::ReplayLost => (10.0, f64::INFINITY),
            Self::Paced => (0.9, 1.3),
            Self::FirstContact => (0.9, 1.35),
            Self::Warm1 | Self::LargeReply1 | Self::LargeReply64 => (1.0, 1.2),
            Self::Warm64 => (1.1, 1.4),
            Self::ReconnectP384 => (3.0, 3.6),
            Self::ReconnectRsa => (1.7, 2.0),
            Self::Idle => (2.5, 3.2),
            Self::IdleAfterLarge => (6.0, 20.0),
            Self::InFlight => (1.05, 1.3),
            Self::Http2Warm64 => (1.05, 1.5),
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    /// Microseconds per request, with `concurrency` requests in flight.
    Cpu {
        concurrency: usize,
        host_count: usize,
    },
    /// Microseconds per request, with a pause before each round of the hosts.
    Paced,
    /// Microseconds per request, each to a new host.
    FirstContact,
    /// Microseconds per request, when many start together for a new host.
    Burst,
    /// Microseconds per request, and requests lost, under the model's schedule.
    Replay,
    /// Kilobytes per pooled connection.
    Idle,
    /// Kilobytes per waiting request.
    InFlight,
    /// Kilobytes per host once visited.
    Caches,
}

/// The quantity that a workload reports.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Cpu,
    Memory,
    Requests,
}

pub const HOST_COUNT: usize = 2000;
pub const CONCURRENCY: usize = 64;
pub const BURST_SIZE: usize = 1000;
pub const PACED_HOST_COUNT: usize = 400;
pub const PACED_INTERVAL: Duration = Duration::from_secs(6);
/// The simulated round-trip time of every latency measurement.
pub const ROUND_TRIP: Duration = Duration::from_millis(40);
