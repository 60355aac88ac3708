//! Tests the decision to reuse a connection against simulated servers.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const NEVER: u64 = u64::MAX / 4;
const ZERO: Duration = Duration::ZERO;

/// Times are in milliseconds.
#[derive(Clone, Copy, Debug)]
struct MockServer {
    /// It reads no request on a connection that has been idle for this long.
    timeout: u64,
    /// It reads no request on a connection that has already carried this many.
    max_requests: u32,
    /// How much later its close arrives, if the client sends nothing.
    close_delay: u64,
}

impl MockServer {
    fn new(timeout: u64, close_delay: u64) -> Self {
        Self {
            timeout,
            max_requests: u32::MAX,
            close_delay,
        }
    }
}

/// Sends a request after each pause, on one connection at a time. Returns how many were lost, and
/// how many reused a connection.
fn run_scenario(
    server: MockServer,
    estimate: &mut KeepAliveEstimate,
    pauses: &[u64],
) -> (usize, usize) {
    let (mut lost, mut reused, mut now, mut request_count) = (0, 0, Instant::now(), 1);
    for &pause in pauses {
        now += Duration::from_millis(pause);
        let state = |millis| create_state(millis, request_count);
        let stops_reading_at = if request_count >= server.max_requests {
            0
        } else {
            server.timeout
        };
        let closes_at = stops_reading_at + server.close_delay;
        let mut next_request_count = 1;
        if pause >= closes_at {
            estimate.record_open(state(closes_at / 2), now);
            estimate.record_close(state(closes_at), ZERO, now);
        } else if !estimate.allows_reuse(state(pause), false, None, now) {
        } else if pause >= stops_reading_at {
            let delay = if server.close_delay == NEVER {
                10
            } else {
                closes_at - pause
            };
            estimate.record_loss(state(pause), Duration::from_millis(delay), now);
            lost += 1;
        } else {
            estimate.record_response(state(pause), now);
            (reused, next_request_count) = (reused + 1, request_count + 1);
        }
        request_count = next_request_count;
    }
    (lost, reused)
}

fn scale_pauses(timeout: u64, thousandths: Vec<u64>) -> Vec<u64> {
    Vec::from_iter(thousandths.into_iter().map(|it| it * timeout / 1000))
}

fn create_state(idle_millis: u64, request_count: u32) -> IdleState {
    IdleState {
        idle_time: Duration::from_millis(idle_millis),
        request_count,
        round_trip: Duration::from_millis(10),
    }
}

fn create_estimate() -> KeepAliveEstimate {
    KeepAliveEstimate::new(Instant::now())
}

fn is_allowed(estimate: &KeepAliveEstimate, idle_millis: u64, request_count: u32) -> bool {
    estimate.allows_reuse(
        create_state(idle_millis, request_count),
        false,
        None,
        Instant::now(),
    )
}

#[test]
fn distant_server_is_reused_for_half_of_shortest_common_timeout() {
    let allowed = [400, 600].map(|millis| {
        let state = IdleState {
            round_trip: MAX_MARGIN,
            ..create_state(millis, 1)
        };
        create_estimate().allows_reuse(state, false, None, Instant::now())
    });
    assert_eq!(allowed, [true, false]);
}

#[test]
fn close_limits_nearby_idle_times_until_outlived() {
    let (mut estimate, now) = (create_estimate(), Instant::now());
    estimate.record_close(create_state(8000, 1), ZERO, now);
    estimate.record_close(create_state(600, 1), ZERO, now);
    let get_allowed =
        |estimate: &_| [500, 4000, 7000, 12_000, 18_000].map(|it| is_allowed(estimate, it, 1));
    assert_eq!(get_allowed(&estimate), [false, true, false, false, true]);
    estimate.record_open(create_state(4000, 1), now);
    assert_eq!(get_allowed(&estimate), [true, true, false, false, true]);
}

#[test]
fn loss_is_evidence_only_about_states_that_have_never_worked() {
    for (idle_millis, request_count, expected) in [
        (8000, 2, [true, true]),
        (8000, 3, [false, true]),
        (12_000, 2, [true, false]),
    ] {
        let (mut estimate, now) = (create_estimate(), Instant::now());
        estimate.record_response(create_state(9000, 2), now);
        estimate.record_loss(create_state(idle_millis, request_count), ZERO, now);
        let allowed = [
            is_allowed(&estimate, 0, 3),
            is_allowed(&estimate, idle_millis, 1),
        ];
        assert_eq!(allowed, expected, "{idle_millis} {request_count}");
    }
}

#[test]
fn longer_timeout_replaces_shorter_one_after_repeated_closes() {
    let (mut estimate, now) = (create_estimate(), Instant::now());
    estimate.record_close(create_state(4000, 1), ZERO, now);
    for _ in 0..MAX_CLOSE_LIMITS {
        assert!(!is_allowed(&estimate, 4000, 1));
        estimate.record_close(create_state(7000, 1), ZERO, now);
    }
    assert!(is_allowed(&estimate, 4000, 1));
}

#[test]
fn repeated_loss_holds_its_limit_until_backoff_or_evidence_expires() {
    let (mut estimate, start) = (create_estimate(), Instant::now());
    let (state, minute) = (create_state(40_000, 1), Duration::from_secs(60));
    let mut is_allowed_after = |loss_minutes: Option<u32>, minutes: u32| {
        let now = start + minutes * minute;
        loss_minutes.map(|it| estimate.record_loss(state, ZERO, start + it * minute));
        estimate.remove_expired_evidence(now);
        estimate.record_open(create_state(90_000, 1), now);
        estimate.allows_reuse(state, false, None, now)
    };
    assert!(is_allowed_after(Some(0), 1));
    assert!(!is_allowed_after(Some(2), 33) && is_allowed_after(None, 34));
    assert!(!is_allowed_after(Some(35), 59) && is_allowed_after(None, 61));
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(0x5eed), failure_persistence: None, ..Config::default() })]

    #[test]
    fn common_timeout_loses_no_request(
        seconds in proptest::sample::select(&COMMON_TIMEOUTS[..]),
        close_delay in 0..140_u64,
        pauses in vec(0..1500_u64, 60),
    ) {
        let (server, pauses) = (MockServer::new(seconds * 1000, close_delay), scale_pauses(seconds * 1000, pauses));
        let (lost, reused) = run_scenario(server, &mut create_estimate(), &pauses);
        prop_assert!(lost == 0 && reused >= 15, "{lost} lost, {reused} reused");
    }

    #[test]
    fn any_timeout_loses_at_most_one_request(
        timeout in 140..60_000_u64,
        close_delay in 0..2000_u64,
        pauses in vec(0..1500_u64, 60),
    ) {
        let server = MockServer::new(timeout, close_delay);
        let (lost, _) = run_scenario(server, &mut create_estimate(), &scale_pauses(timeout, pauses));
        prop_assert!(lost <= 1, "{lost} lost");
    }

    #[test]
    fn close_after_some_response_loses_at_most_one_request(
        max_requests in 1..10_u32,
        close_delay in 0..500_u64,
        pauses in vec(prop_oneof![0..5_u64, 0..3000_u64], 100),
    ) {
        let server = MockServer { timeout: NEVER, max_requests, close_delay };
        let (lost, _) = run_scenario(server, &mut create_estimate(), &pauses);
        prop_assert!(lost <= 1, "{lost} lost");
    }

    #[test]
    fn silent_drop_loses_at_most_four_requests(
        timeout in 140..60_000_u64,
        max_requests in prop_oneof![1..10_u32, Just(u32::MAX)],
        pauses in vec(0..3000_u64, 100),
    ) {
        let server = MockServer { timeout, max_requests, close_delay: NEVER };
        let (lost, _) = run_scenario(server, &mut create_estimate(), &scale_pauses(timeout, pauses));
        prop_assert!(lost <= 4, "{lost} lost");
    }

    #[test]
    fn limit_from_restart_ends_when_outlived(idle_millis in 0..3000_u64, was_in_flight: bool) {
        let (server, mut estimate) = (MockServer::new(NEVER, 0), create_estimate());
        run_scenario(server, &mut estimate, &[8000, 0, 0]);
        let state = create_state(idle_millis, 2);
        match was_in_flight {
            true => _ = estimate.record_loss(state, ZERO, Instant::now()),
            false => estimate.record_close(state, ZERO, Instant::now()),
        }
        run_scenario(server, &mut estimate, &[0, 8000, 0, 8000]);
        prop_assert_eq!(run_scenario(server, &mut estimate, &[0, idle_millis, 0, idle_millis]).1, 4);
    }
}
