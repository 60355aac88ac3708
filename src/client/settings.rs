//! The settings that a client gives all its requests, and that a handle or a request can override.

use std::time::Duration;

use super::attempt::AttemptHook;
use crate::message::{Redirects, Retry};
use crate::runtime::{ConfigError, Deadline, TimedStep};

/// The one list of those settings. It is passed to `$define`, which generates the struct, or the
/// setters of the builder, a handle or a request.
macro_rules! for_each_setting {
    ($define:ident) => {
        $define! {
            /// Sets the time limit for each try. It covers queueing, DNS, connecting, TLS,
            /// redirects and reading the whole body. The default is 30 s.
            timeout / with_timeout(timeout: Duration): Duration = Duration::from_secs(30);

            /// Sets the time limit for DNS, TCP and TLS together, for each connection. The default
            /// is 30 s.
            ///
            /// It matters when the [`timeout`](crate::ClientBuilder::timeout) is longer, as for a
            /// download. Waiting for the client's own limits does not count towards it.
            connect_timeout / with_connect_timeout(timeout: Duration): Duration = Duration::from_secs(30);

            /// Sets the time limit from the start of each try until the headers of its final
            /// response have arrived. It is off by default.
            ///
            /// It covers connecting, the upload and any redirects, but neither the response body
            /// nor waiting for the client's own limits.
            header_timeout / with_header_timeout(timeout: Duration): Option<Duration> = None;

            /// Gives each try a separate time limit for waiting for the client's own limits.
            ///
            /// The [`timeout`](crate::ClientBuilder::timeout) then does not run while a request
            /// waits, so the endpoint gets all of it. A request that waits longer than this fails
            /// as [overloaded](crate::ErrorKind::Overloaded). By default, waiting counts towards
            /// the timeout.
            queue_timeout / with_queue_timeout(timeout: Duration): Option<Duration> = None;

            /// Fails a connected request once no byte has been sent or received for this long, even
            /// if its timeout has not passed. It is off by default.
            ///
            /// This suits a stream of events, which needs a long
            /// [`timeout`](crate::ClientBuilder::timeout).
            read_timeout / with_read_timeout(timeout: Duration): Option<Duration> = None;

            /// Caps the response body, after decompression. The default is 8 MiB.
            max_response_bytes / with_max_response_bytes(max: usize): usize = 8 << 20;

            /// Caps the request body. The default is 8 MiB.
            max_request_bytes / with_max_request_bytes(max: usize): usize = 8 << 20;

            /// Sets how redirects are handled. By default a redirect is an error.
            redirects / with_redirects(redirects: Redirects): Redirects = Redirects::refuse();

            /// Sets when a request is retried. By default there are no retries.
            ///
            /// With a [streaming body](crate::Body::stream), setting more than one try on a
            /// single request is an error.
            retry / with_retry(retry: Retry): Retry = Retry::none();
        }
    };
}
pub(super) use for_each_setting;

macro_rules! define_settings {
    ($($(#[$doc:meta])* $name:ident / $with:ident($arg:ident: $type:ty): $field:ty = $default:expr;)*) => {
        #[derive(Clone, Debug)]
        pub(super) struct Settings {
            $(pub(super) $name: $field,)*
            pub(super) should_decode: bool,
            pub(super) after_try: Option<AttemptHook>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)* should_decode: true, after_try: None }
            }
        }
    };
}
for_each_setting!(define_settings);

impl Settings {
    /// Returns `connect_timeout`, unless `timeout` always expires first.
    pub(super) fn get_connect_timeout(&self) -> Option<Duration> {
        Some(self.connect_timeout).filter(|&timeout| timeout < self.timeout)
    }

    /// Returns the deadline for a check or a connection that is not part of a request.
    pub(super) fn create_connect_deadline(&self) -> Deadline {
        let mut deadline = Deadline::after(self.timeout);
        deadline.set_step_timeout(TimedStep::Connect, self.get_connect_timeout());
        deadline
    }

    /// Rejects values, such as a zero timeout, with which no request could be sent.
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let timeouts = [
            ("timeout", Some(self.timeout)),
            ("connect_timeout", Some(self.connect_timeout)),
            ("header_timeout", self.header_timeout),
            ("read_timeout", self.read_timeout),
        ];
        let zero_timeout = timeouts.iter().find(|it| it.1 == Some(Duration::ZERO));
        let (name, reason) = if let Some(&(name, _)) = zero_timeout {
            (name, "it must be greater than zero")
        } else if self.retry.tries() == 0 {
            ("retry", "`tries` must be at least 1, but is 0")
        } else if self.retry.total_timeout.is_zero() {
            ("retry", "`total_timeout` must be greater than zero")
        } else {
            return Ok(());
        };
        Err(ConfigError::setting(name, reason))
    }
}
