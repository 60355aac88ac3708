//! Failover between nameservers, in the configured order.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hickory_resolver::proto::op::{Query, ResponseCode};
use hickory_resolver::proto::rr::RecordType;
use tokio::time::{Instant, timeout};

use super::config::Config;
use super::records::Records;
use super::transport::send_query;
use crate::runtime::lock;

pub(super) struct Nameservers {
    pub(super) config: Config,
    /// One entry for each of `config.servers`.
    health: Vec<Mutex<ServerHealth>>,
}

impl Nameservers {
    pub(super) fn new(config: Config) -> Arc<Self> {
        let health = config.servers.iter().map(|_| Mutex::default()).collect();
        Arc::new(Self { config, health })
    }

    /// Queries one server at a time, so `query` holds one socket however many servers there are.
    pub(super) async fn resolve_query(self: Arc<Self>, query: Query) -> io::Result<Records> {
        let mut error = io::Error::other("no nameserver responded");
        let (mut attempt_count, mut fast_failover) = (0, true);
        while attempt_count < self.config.attempts {
            match self.query_each_server(&query, fast_failover).await {
                Some(Ok(records)) => return Ok(records),
                Some(Err(new_error)) => {
                    error = select_error(error, new_error);
                    attempt_count += 1;
                }
                None => {}
            }
            fast_failover = false;
        }
        Err(error)
    }

    /// Queries each server once. With `fast_failover`, all but the last get a shortened timeout, so
    /// that an unresponsive server does not use up the request's deadline.
    ///
    /// Returns `None` if no address was found and a server whose timeout was shortened may have one.
    async fn query_each_server(
        &self,
        query: &Query,
        fast_failover: bool,
    ) -> Option<io::Result<Records>> {
        let started_at = Instant::now();
        let mut error = io::Error::other("no nameserver responded");
        let (mut unresponsive, mut is_inconclusive) = (Vec::new(), false);
        for (index, health) in self.health.iter().enumerate() {
            let server_timeout = match fast_failover && index + 1 < self.health.len() {
                true if lock(health).is_down(started_at) => FAILOVER_TIMEOUT_WHILE_DOWN,
                true => FAILOVER_TIMEOUT.min(self.config.timeout),
                false => self.config.timeout,
            };

            let response = send_query(self.config.servers[index], query, &self.config);
            let Ok(response) = timeout(server_timeout, response).await else {
                unresponsive.push(health);
                is_inconclusive |= server_timeout < self.config.timeout;
                let message = format!("a nameserver did not respond within {server_timeout:?}");
                error = io::Error::new(io::ErrorKind::TimedOut, message);
                continue;
            };
            let response = response.inspect(|_| lock(health).record_response(Instant::now()));
            // An empty AAAA answer is normal, unless the name does not exist.
            let expects_address = query.query_type == RecordType::A
                || matches!(&response, Ok(it) if it.response_code == ResponseCode::NXDomain);
            match response.and_then(|response| Records::from_response(&response, query)) {
                Ok(records)
                    if is_inconclusive && expects_address && records.addresses.is_empty() =>
                {
                    return None;
                }
                Ok(records) => {
                    for health in unresponsive {
                        lock(health).record_timeout(started_at, Instant::now());
                    }
                    return Some(Ok(records));
                }
                Err(new_error) => error = select_error(error, new_error),
            }
        }
        (!is_inconclusive).then_some(Err(error))
    }
}

/// A server is marked down only if a later server answers a query on which it timed out, so a name
/// that no server answers cannot mark it down.
#[derive(Default)]
struct ServerHealth {
    last_response_at: Option<Instant>,
    down_until: Option<Instant>,
}

impl ServerHealth {
    fn record_response(&mut self, now: Instant) {
        (self.last_response_at, self.down_until) = (Some(now), None);
    }

    /// Marks the server down, unless it has responded to any query since `sent_at`.
    fn record_timeout(&mut self, sent_at: Instant, now: Instant) {
        if !self.is_down(now) && self.last_response_at.is_none_or(|time| time < sent_at) {
            self.down_until = Some(now + DOWN_DURATION);
        }
    }

    fn is_down(&self, now: Instant) -> bool {
        self.down_until.is_some_and(|until| now < until)
    }
}

/// Selects the error to report. A timeout has priority, because a server may still hold the query.
pub(super) fn select_error(earlier: io::Error, later: io::Error) -> io::Error {
    match earlier.kind() {
        io::ErrorKind::TimedOut => earlier,
        _ => later,
    }
}

const FAILOVER_TIMEOUT: Duration = Duration::from_secs(2);
const FAILOVER_TIMEOUT_WHILE_DOWN: Duration = Duration::from_millis(250);
const DOWN_DURATION: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn down_state_expires_and_is_cleared_by_response() {
        let sent_at = Instant::now();
        let now = sent_at + FAILOVER_TIMEOUT;
        let mut health = ServerHealth::default();
        health.record_timeout(sent_at, now);
        health.record_timeout(sent_at, now + DOWN_DURATION / 2);
        assert!(health.is_down(now));
        assert!(!health.is_down(now + DOWN_DURATION));

        health.record_response(now);
        health.record_timeout(sent_at, now);
        assert!(!health.is_down(now));
    }
}
