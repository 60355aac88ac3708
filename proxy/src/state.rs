//! The state that all tasks of one proxy share.

use std::sync::Arc;
use std::time::Duration;

use egress_guard::{Client, Origin};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::config::Config;
use crate::limiter::ConcurrencyLimiter;
use crate::listeners::Listeners;
use crate::log::Log;
use crate::metrics::Metrics;
use crate::rules::{ActiveRules, Rules};

type BlockCallback = Box<dyn Fn(&Origin, &str) + Send + Sync>;

pub(crate) struct ProxyState {
    /// Holds the addresses that were actually bound, so port 0 has been replaced.
    pub(crate) config: Config,
    pub(crate) client: Client,
    /// True for a `LocalProxy`, which uses `client` as it is and ignores the token's tenant.
    pub(crate) is_local_proxy: bool,
    /// The tenant of clients that need no token.
    pub(crate) tenant_without_token: Option<Arc<str>>,
    /// Called with the cause when a tunnel fails the server name check.
    pub(crate) on_handshake_blocked: Option<BlockCallback>,
    pub(crate) rules: watch::Sender<ActiveRules>,
    /// `None` until shutdown begins, and then the time that open connections have to finish.
    pub(crate) grace_period: watch::Sender<Option<Duration>>,
    pub(crate) listeners: Listeners,
    pub(crate) limiter: ConcurrencyLimiter,
    pub(crate) metrics: Metrics,
    pub(crate) log: Option<Log>,
}

impl ProxyState {
    /// `client` must already follow the policy of `rules`.
    pub(crate) fn new(mut config: Config, client: Client, rules: Rules, log: Option<Log>) -> Self {
        config.limits.clamp();
        Self {
            rules: watch::Sender::new(ActiveRules::new(rules, &client)),
            client,
            is_local_proxy: false,
            tenant_without_token: None,
            on_handshake_blocked: None,
            grace_period: watch::Sender::new(None),
            listeners: Listeners::new([config.listen].into_iter().chain(config.admin)),
            limiter: ConcurrencyLimiter::default(),
            metrics: Metrics::default(),
            log,
            config,
        }
    }

    /// Waits up to a second for the log to be written.
    pub(crate) async fn close_log(&self) {
        if let Some(log) = &self.log {
            timeout(Duration::from_secs(1), log.close()).await.ok();
        }
    }

    /// Waits until shutdown begins, and returns the time that open connections have to finish.
    pub(crate) async fn wait_for_shutdown(&self) -> Duration {
        let mut changes = self.grace_period.subscribe();
        let grace_period = changes.wait_for(Option::is_some).await;
        grace_period
            .ok()
            .and_then(|grace_period| *grace_period)
            .unwrap_or_default()
    }
}
