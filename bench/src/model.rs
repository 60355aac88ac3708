//! The replay's model of a webhook sender's traffic: the request schedule, and each host's server
//! settings. It is seeded, so it is identical for every client.

use std::iter;
use std::time::Duration;

use fastrand::Rng;

use crate::payload::hash_index;

/// One request of the replay.
#[derive(Debug, PartialEq)]
pub struct ScheduledRequest {
    /// The offset from the start of the replay.
    pub start_offset: Duration,
    pub host: usize,
}

/// Returns requests with Poisson arrival times, to hosts with a Zipf distribution.
pub fn generate_schedule(duration: Duration) -> Vec<ScheduledRequest> {
    let mut total = 0.0;
    let cumulative = Vec::from_iter((1..=HOST_COUNT).map(|rank| {
        total += 1.0 / rank as f64;
        total
    }));

    let (mut rng, mut start_offset) = (Rng::with_seed(SEED), Duration::ZERO);
    let requests = iter::repeat_with(|| {
        start_offset += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / REQUESTS_PER_SECOND);
        let point = rng.f64() * total;
        let host = cumulative.partition_point(|&sum| sum < point);
        ScheduledRequest { start_offset, host }
    });
    let count = (duration.as_secs_f64() * REQUESTS_PER_SECOND).ceil();
    requests.take(count as usize).collect()
}

/// The server settings of one host.
pub struct HostProfile {
    /// The server closes a connection that has been idle for this long, with no `Keep-Alive` hint.
    pub idle_timeout: Duration,
    pub supports_resumption: bool,
}

impl HostProfile {
    pub fn for_host(host: usize) -> Self {
        let mut rng = Rng::with_seed(SEED ^ hash_index(host));
        Self {
            idle_timeout: Duration::from_secs(IDLE_TIMEOUTS[rng.usize(..IDLE_TIMEOUTS.len())]),
            supports_resumption: rng.u8(..5) != 0,
        }
    }
}

pub const HOST_COUNT: usize = 5000;
/// The duration of 36,000 requests at `REQUESTS_PER_SECOND`.
pub const DURATION: Duration = Duration::from_secs(180);

const REQUESTS_PER_SECOND: f64 = 200.0;
const SEED: u64 = 1;
/// In seconds, each for 5% of the hosts. The shares are assumed, not surveyed. 8 s is not among
/// egress-guard's built-in idle timeouts, so the pool has to estimate it.
const IDLE_TIMEOUTS: [u64; 20] = [
    2, 5, 5, 5, 5, 8, 10, 15, 30, 60, 60, 60, 60, 65, 75, 75, 75, 400, 400, 400,
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schedule_is_deterministic_and_zipf_distributed() {
        let requests = generate_schedule(DURATION);
        assert_eq!(requests, generate_schedule(DURATION));
        assert_eq!(requests.len(), 36_000);
        assert!((175..185).contains(&requests[35_999].start_offset.as_secs()));
        assert!(requests.iter().all(|request| request.host < HOST_COUNT));

        // The first of 5,000 ranks has 11% of the weight, and the tenth a tenth of that.
        let count_requests_to = |host| {
            requests
                .iter()
                .filter(|request| request.host == host)
                .count()
        };
        assert!((3700..4200).contains(&count_requests_to(0)));
        assert!((320..470).contains(&count_requests_to(9)));
    }

    #[test]
    fn eighty_percent_of_hosts_support_resumption() {
        let resuming =
            (0..HOST_COUNT).filter(|&host| HostProfile::for_host(host).supports_resumption);
        assert!((3900..4100).contains(&resuming.count()));
    }
}
