//! The state behind a [`Client`](crate::Client).

use std::sync::Arc;

use http::{HeaderName, Method};

use super::settings::Settings;
use crate::connect::{DialContext, DialOptions, Dialer};
use crate::guard::Guard;
use crate::limits::{CpuLimiter, Limiter};
use crate::message::Headers;
use crate::pool::Pool;
use crate::report::{Observer, Recorder};
use crate::runtime::Deadline;
use crate::tls::{ALPN_HTTP1, TlsConfig};

/// What may differ between the handles of one client.
#[derive(Clone)]
pub(super) struct ClientHandle {
    pub(super) shared: Arc<SharedResources>,
    pub(super) tenant: Option<Arc<str>>,
    pub(super) guard: Guard,
    pub(super) tls: TlsConfig,
    pub(super) settings: Settings,
    pub(super) cpu_limiter: CpuLimiter,
}

/// What all the handles of one client have in common.
pub(super) struct SharedResources {
    pub(super) default_headers: Headers,
    pub(super) cross_origin_headers: Vec<HeaderName>,
    pub(super) dialer: Dialer,
    pub(super) pool: Pool,
    pub(super) memory_limiter: Limiter<u64>,
    pub(super) observer: Option<Observer>,
}

impl ClientHandle {
    pub(super) fn create_recorder(&self, method: Option<Method>) -> Recorder {
        Recorder::new(self.tenant.clone(), method, self.shared.observer.clone())
    }

    pub(super) fn create_dial_context<'a>(
        &'a self,
        deadline: &'a mut Deadline,
        recorder: &'a mut Recorder,
    ) -> DialContext<'a> {
        DialContext {
            dialer: &self.shared.dialer,
            guard: &self.guard,
            options: DialOptions {
                tenant: self.tenant.as_ref(),
                tls: &self.tls,
                alpn: Some(ALPN_HTTP1),
            },
            deadline,
            recorder,
        }
    }
}
