use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode, Version};

use super::{Delivery, ErrorKind};
use crate::policy::{Refusal, Verdict};
use crate::url::Origin;

/// What happened to one request, whether it succeeded or not.
///
/// It holds no path, query, header or body, so it is safe to log. It does hold resolved addresses
/// and rules, so it is for operators and not for whoever typed the URL. Serialised, its times are
/// in milliseconds.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Receipt {
    /// The tenant whose handle made the request.
    pub tenant: Option<Arc<str>>,
    /// The caller's own [id](crate::RequestBuilder::id) for the request.
    pub id: Option<Arc<str>>,
    /// The method that the caller asked for. It is `None` for
    /// [`Client::check`](crate::Client::check) and for a [`Connector`](crate::Connector)'s
    /// connections.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize::method"))]
    pub method: Option<Method>,
    /// How it ended.
    pub outcome: Outcome,
    /// The time from start to end, including the delays between retries.
    #[cfg_attr(
        feature = "serde",
        serde(rename = "elapsed_ms", serialize_with = "serialize::millis")
    )]
    pub elapsed: Duration,
    /// One entry for each try and each followed redirect, in order.
    pub hops: Vec<Hop>,
}

impl Receipt {
    pub(super) fn new(tenant: Option<Arc<str>>, method: Option<Method>) -> Self {
        Self {
            tenant,
            id: None,
            method,
            outcome: Outcome::Unfinished,
            elapsed: Duration::ZERO,
            hops: Vec::new(),
        }
    }

    /// How many tries were started.
    pub fn tries(&self) -> u32 {
        self.hops.last().map_or(0, |hop| hop.try_number)
    }

    /// The time spent waiting for the client's own limits, over all tries and hops.
    pub fn queued(&self) -> Duration {
        let queue_times = self.hops.iter().map(|hop| hop.timings.get(Phase::Queue));
        queue_times.flatten().sum()
    }

    /// The status of the last hop, if it got a response.
    pub fn status(&self) -> Option<StatusCode> {
        self.hops.last()?.status
    }

    /// The delivery of the last hop that sent anything.
    pub fn delivery(&self) -> Delivery {
        let mut deliveries = self.hops.iter().rev().map(|hop| hop.delivery);
        deliveries
            .find(|&delivery| delivery != Delivery::NotSent)
            .unwrap_or(Delivery::NotSent)
    }
}

/// How a request ended. It displays and serialises as `ok`, `unfinished` or the error's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// A response arrived, with any status.
    Ok,
    /// It ended in an error.
    Failed(ErrorKind),
    /// The caller dropped it, or is still reading its stream.
    Unfinished,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Failed(kind) => kind.code(),
            Self::Unfinished => "unfinished",
        })
    }
}

crate::runtime::serialize_as_text!(Outcome);

/// The record of one hop: a policy check, then one request and its response.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Hop {
    /// The try that this hop belongs to, from 1.
    pub try_number: u32,
    /// The scheme, host and port that the hop was for.
    pub origin: Origin,
    /// Every address that the host had, with its verdict.
    pub addresses: Vec<Verdict>,
    /// The rule that blocked the hop.
    pub refusal: Option<Refusal>,
    /// The address that was connected to, directly or through the upstream proxy.
    pub peer: Option<SocketAddr>,
    /// Whether the name was [left to the upstream
    /// proxy](crate::ClientBuilder::trust_proxy_to_check_addresses) to resolve and check. If so,
    /// `addresses` is empty and `peer` is `None`.
    pub proxy_chooses_address: bool,
    /// Why the upstream proxy did not connect to a name that was left to it, such as the status of
    /// its response. The error's message omits this, as it would reveal which internal names
    /// exist.
    pub proxy_error: Option<String>,
    /// Whether the connection had already carried another request.
    pub reused: bool,
    /// The version of HTTP, once the request had a connection. It serialises as `"1.1"` or `"2"`.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize::version"))]
    pub version: Option<Version>,
    /// How many times an HTTP/2 server reported that it had not processed this hop's request. The
    /// other fields describe the last connection that the request was sent on.
    pub times_not_processed: u32,
    /// How far this hop's message got.
    pub delivery: Delivery,
    /// Whether the server responded early, and the rest of the request was not sent.
    pub upload_was_cut_short: bool,
    /// The status of the response.
    #[cfg_attr(feature = "serde", serde(serialize_with = "serialize::status"))]
    pub status: Option<StatusCode>,
    /// How this hop failed.
    pub error: Option<ErrorKind>,
    /// The time in each phase.
    #[cfg_attr(feature = "serde", serde(rename = "timings_ms"))]
    pub timings: Timings,
    /// Bytes written. Over HTTP/1 that includes headers and framing. Over HTTP/2 it is the body
    /// alone.
    pub bytes_sent: u64,
    /// Bytes read before decompression, counted as for `bytes_sent`.
    pub bytes_received: u64,
}

impl Hop {
    pub(super) fn new(try_number: u32, origin: Origin) -> Self {
        Self {
            try_number,
            origin,
            addresses: Vec::new(),
            refusal: None,
            peer: None,
            proxy_chooses_address: false,
            proxy_error: None,
            reused: false,
            version: None,
            times_not_processed: 0,
            delivery: Delivery::NotSent,
            upload_was_cut_short: false,
            status: None,
            error: None,
            timings: Timings::default(),
            bytes_sent: 0,
            bytes_received: 0,
        }
    }
}

/// The version as OpenTelemetry writes it.
pub(super) fn format_version(version: Version) -> &'static str {
    match version {
        Version::HTTP_10 => "1.0",
        Version::HTTP_2 => "2",
        _ => "1.1",
    }
}

/// The steps of a request, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// Validating the URL, headers and body.
    Prepare,
    /// Waiting for this client's own limits.
    Queue,
    /// Resolving the name and applying the policy.
    Resolve,
    /// Connecting, through the upstream proxy if there is one.
    Connect,
    /// The TLS handshake.
    Tls,
    /// Sending the request and waiting for the response headers.
    Request,
    /// Reading the body of the response.
    Body,
}

impl Phase {
    const ALL: [Self; 7] = [
        Self::Prepare,
        Self::Queue,
        Self::Resolve,
        Self::Connect,
        Self::Tls,
        Self::Request,
        Self::Body,
    ];

    pub(super) fn describe_activity(self) -> &'static str {
        match self {
            Self::Prepare => "preparing the request",
            Self::Queue => "waiting in the queue",
            Self::Resolve => "looking up the host",
            Self::Connect => "connecting",
            Self::Tls => "setting up TLS",
            Self::Request => "waiting for the response",
            Self::Body => "reading the response body",
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Prepare => "prepare",
            Self::Queue => "queue",
            Self::Resolve => "resolve",
            Self::Connect => "connect",
            Self::Tls => "tls",
            Self::Request => "request",
            Self::Body => "body",
        })
    }
}

crate::runtime::serialize_as_text!(Phase);

/// The time that one hop spent in each [`Phase`].
#[derive(Clone, Default)]
pub struct Timings([Option<Duration>; Phase::ALL.len()]);

impl Timings {
    /// The time spent in `phase`, if the hop entered it.
    pub fn get(&self, phase: Phase) -> Option<Duration> {
        self.0[phase as usize]
    }

    /// The phases that the hop entered, in order, with the time spent in each.
    pub fn iter(&self) -> impl Iterator<Item = (Phase, Duration)> {
        let phases = Phase::ALL.into_iter();
        phases.filter_map(|phase| Some((phase, self.get(phase)?)))
    }

    pub(super) fn add(&mut self, phase: Phase, time: Duration) {
        *self.0[phase as usize].get_or_insert_default() += time;
    }
}

impl fmt::Debug for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(feature = "serde")]
mod serialize {
    use serde::{Serialize, Serializer};

    use super::{Duration, Method, StatusCode, Timings, Version, format_version};

    impl Serialize for Timings {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_map(self.iter().map(|(phase, time)| (phase, as_millis(time))))
        }
    }

    pub(super) fn millis<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        as_millis(*time).serialize(serializer)
    }

    pub(super) fn method<S: Serializer>(
        method: &Option<Method>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        method.as_ref().map(Method::as_str).serialize(serializer)
    }

    pub(super) fn version<S: Serializer>(
        version: &Option<Version>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        version.map(format_version).serialize(serializer)
    }

    pub(super) fn status<S: Serializer>(
        status: &Option<StatusCode>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        status.map(u16::from).serialize(serializer)
    }

    fn as_millis(time: Duration) -> f64 {
        time.as_micros() as f64 / 1000.0
    }
}
