//! Decides whether and when to retry.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};

use crate::report::{Delivery, Error};

/// When to retry a request, and how many times. The default is [`Retry::none`].
///
/// `tries` includes the first, so 3 tries means up to 2 retries. Each try gets the whole
/// [`timeout`](crate::ClientBuilder::timeout), starts from the original URL, and is checked and
/// signed predicate. The request returns the last try's result, whether an error or a response.
///
/// ```
/// use std::time::Duration;
/// use egress_guard::Retry;
///
/// let retry = Retry::even_if_sent(3).total_timeout(Duration::from_secs(90));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Retry {
    tries: u32,
    rule: RetryRule,
    requires_response_body: bool,
    first_backoff: Duration,
    max_backoff: Duration,
    max_retry_after: Duration,
    stops_beyond_max: bool,
    pub(crate) total_timeout: Duration,
    /// True if this is the client's setting, and was not set on the request.
    pub(crate) is_inherited: bool,
}

impl Retry {
    /// Never retries.
    pub fn none() -> Self {
        Self::only_unsent(1)
    }

    /// Makes up to `tries` tries. It retries only a [transient](Error::is_transient) failure in
    /// which nothing was sent, so the server still gets the request at most once.
    pub fn only_unsent(tries: u32) -> Self {
        Self {
            tries,
            rule: RetryRule::OnlyUnsent,
            requires_response_body: false,
            first_backoff: Duration::from_millis(500),
            max_backoff: Duration::from_secs(30),
            max_retry_after: Duration::from_secs(10),
            stops_beyond_max: false,
            total_timeout: Duration::MAX,
            is_inherited: false,
        }
    }

    /// Makes up to `tries` tries. It retries any [transient](Error::is_transient) failure, and any
    /// 408, 429 or 5xx, even one whose body could not be read. The server may get the request more
    /// than once.
    ///
    /// A 2xx means that the server accepted the request, so it is not retried even if reading the
    /// response body fails. The exceptions are GET, HEAD and [`Self::until_read`].
    pub fn even_if_sent(tries: u32) -> Self {
        Self {
            rule: RetryRule::EvenIfSent,
            ..Self::only_unsent(tries)
        }
    }

    /// Makes up to `tries` tries. It retries if `predicate` returns true for the last status or error.
    pub fn when(
        tries: u32,
        predicate: impl Fn(Result<StatusCode, &Error>) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self {
            rule: RetryRule::Custom(Arc::new(predicate)),
            ..Self::only_unsent(tries)
        }
    }

    /// Makes [`Self::even_if_sent`] also retry when the body of a 2xx times out or is truncated.
    ///
    /// Use it when you need the response, and a duplicate request does no harm.
    pub fn until_read(mut self) -> Self {
        self.requires_response_body = true;
        self
    }

    /// Waits `first` after the first try, and four times longer after each later one, up to `max`.
    ///
    /// Each wait is shortened at random by up to a quarter. The defaults are 500 ms and 30 s.
    pub fn backoff(mut self, first: Duration, max: Duration) -> Self {
        (self.first_backoff, self.max_backoff) = (first, max);
        self
    }

    /// Waits at most `max` for a `Retry-After`, and then retries even if the server asked for
    /// longer. The default is 10 s. This replaces [`Self::give_up_beyond`].
    pub fn max_retry_after(mut self, max: Duration) -> Self {
        (self.max_retry_after, self.stops_beyond_max) = (max, false);
        self
    }

    /// Obeys a `Retry-After` of up to `max`, and stops retrying if the server asks for longer.
    ///
    /// The request then returns that try's result, and [`retry_after`] gives the wait that the
    /// server asked for. This replaces [`Self::max_retry_after`].
    pub fn give_up_beyond(mut self, max: Duration) -> Self {
        (self.max_retry_after, self.stops_beyond_max) = (max, true);
        self
    }

    /// Limits the time for all tries and the waits between them. There is no limit by default.
    pub fn total_timeout(mut self, total: Duration) -> Self {
        self.total_timeout = total;
        self
    }

    pub(crate) fn tries(&self) -> u32 {
        self.tries
    }

    /// Whether to retry after the try `try_number`. The caller checks that there is time.
    pub(crate) fn should_retry(
        &self,
        try_number: u32,
        is_get_or_head: bool,
        last_result: Result<StatusCode, &Error>,
    ) -> bool {
        try_number < self.tries
            && match (&self.rule, last_result) {
                (RetryRule::Custom(predicate), _) => predicate(last_result),
                (RetryRule::OnlyUnsent, Ok(_)) => false,
                (RetryRule::OnlyUnsent, Err(error)) => {
                    error.is_transient() && error.delivery() == Delivery::NotSent
                }
                (RetryRule::EvenIfSent, Ok(status)) => is_retryable_status(status),
                (RetryRule::EvenIfSent, Err(error)) => match error.status() {
                    Some(status) if !status.is_success() => is_retryable_status(status),
                    Some(_) if !is_get_or_head && !self.requires_response_body => false,
                    _ => error.is_transient(),
                },
            }
    }

    /// How long to wait after the try `try_number`, given a `jitter` from 0 to 1. `None` means that
    /// the request should not be retried.
    pub(crate) fn get_backoff(
        &self,
        try_number: u32,
        headers: Option<&HeaderMap>,
        jitter: f64,
    ) -> Option<Duration> {
        let backoff = self
            .first_backoff
            .saturating_mul(4_u32.saturating_pow(try_number - 1))
            .min(self.max_backoff);
        let retry_after = headers.and_then(retry_after).unwrap_or_default();
        if self.stops_beyond_max && retry_after > self.max_retry_after {
            return None;
        }
        Some((backoff - (backoff / 4).mul_f64(jitter)).max(retry_after.min(self.max_retry_after)))
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self::none()
    }
}

impl fmt::Debug for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry")
            .field("tries", &self.tries)
            .finish_non_exhaustive()
    }
}

#[derive(Clone)]
enum RetryRule {
    OnlyUnsent,
    EvenIfSent,
    #[expect(clippy::type_complexity, reason = "the variant is its name")]
    Custom(Arc<dyn Fn(Result<StatusCode, &Error>) -> bool + Send + Sync>),
}

/// How long from now a response's `Retry-After` header asks to wait, in seconds or until a date.
///
/// Returns `None` if the header is missing, cannot be parsed, or has a date in the past.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(text).ok()?;
    date.duration_since(SystemTime::now()).ok()
}

/// Whether a retry may get a different status.
pub(super) fn is_retryable_status(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500..=599)
}
