use std::time::Duration;

use http::{HeaderMap, HeaderName};

/// By default, idle connections may use one in this many of the file descriptors.
const DESCRIPTOR_SHARE: usize = 4;
/// The most that the default limit can be. This many idle connections take about 180 MB.
const MAX_DEFAULT_IDLE: usize = 16_384;
const KEEP_ALIVE_MARGIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolConfig {
    pub(crate) idle_timeout: Duration,
    pub(crate) max_connection_age: Duration,
    pub(crate) max_idle_per_origin: usize,
    /// With `None`, the limit is derived from the number of file descriptors.
    pub(crate) max_idle: Option<usize>,
    pub(crate) title_case_headers: bool,
    #[cfg(feature = "http2")]
    pub(crate) offers_http2: bool,
}

impl PoolConfig {
    pub(super) fn get_max_idle(&self, descriptor_limit: usize) -> usize {
        (self.max_idle).unwrap_or(MAX_DEFAULT_IDLE.min(descriptor_limit / DESCRIPTOR_SHARE))
    }
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            idle_timeout: Duration::from_secs(90),
            max_connection_age: Duration::MAX,
            max_idle_per_origin: usize::MAX,
            max_idle: None,
            title_case_headers: false,
            #[cfg(feature = "http2")]
            offers_http2: false,
        }
    }
}

/// How long a response says that its connection may stay idle, less a margin.
///
/// After `Keep-Alive: timeout=5` that is 4 s, and after `timeout=1` it is half a second.
pub(super) fn parse_keep_alive_timeout(headers: &HeaderMap) -> Option<Duration> {
    static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
    let parameters = headers.get(&KEEP_ALIVE)?.to_str().ok()?.split(',');
    let (_, seconds) = parameters
        .filter_map(|parameter| parameter.split_once('='))
        .find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout = Duration::from_secs(seconds.trim().parse().ok()?);
    Some(timeout - KEEP_ALIVE_MARGIN.min(timeout / 2))
}
