//! `Client` and its handles, which share its pool, caches and limits.

use std::fmt;
use std::future::pending;
use std::net::IpAddr;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use tokio::task::JoinError;

use super::connector::Connector;
use super::handle::ClientHandle;
use super::request::RequestBuilder;
use super::settings::for_each_setting;
use super::target::IntoTarget;
use crate::limits::JobKind;
use crate::message::{Redirects, Retry};
use crate::policy::{Policy, Refusal};
use crate::report::{Error, Progress, Receipt, Recorder};
use crate::tls::TlsConfig;
use crate::url::Origin;

/// An HTTP client for URLs that strangers typed.
///
/// Make one and clone it: clones and [tenant](Self::tenant) handles share its connection pool,
/// caches and limits. It can be built outside a tokio runtime, and used from any number of
/// runtimes. It is also a tower `Service`.
///
/// ```no_run
/// # async fn example(url: &str) -> Result<(), Box<dyn std::error::Error>> {
/// let client = egress_guard::Client::new()?;
/// let response = client.post(url).body("hello").send().await?;
/// println!("{} {}", response.status(), response.text());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client(pub(super) Arc<ClientHandle>);

macro_rules! define_handle_setters {
    ($($(#[$doc:meta])* $name:ident / $with:ident($arg:ident: $type:ty): $field:ty = $default:expr;)*) => {$(
        #[doc = concat!("A handle with its own [`", stringify!($name), "`](crate::ClientBuilder::", stringify!($name), ").")]
        ///
        /// With a value that the builder would reject, every request on the handle fails as
        /// [invalid](crate::ErrorKind::InvalidRequest).
        #[must_use]
        pub fn $with(&self, $arg: $type) -> Self {
            self.derive_handle(|handle| handle.settings.$name = $arg.into())
        }
    )*};
}

impl Client {
    /// Starts a GET request.
    pub fn get<F>(&self, url: impl IntoTarget<F>) -> RequestBuilder {
        self.request(Method::GET, url)
    }

    /// Starts a HEAD request.
    pub fn head<F>(&self, url: impl IntoTarget<F>) -> RequestBuilder {
        self.request(Method::HEAD, url)
    }

    /// Starts a POST request.
    pub fn post<F>(&self, url: impl IntoTarget<F>) -> RequestBuilder {
        self.request(Method::POST, url)
    }

    /// Starts a PUT request.
    pub fn put<F>(&self, url: impl IntoTarget<F>) -> RequestBuilder {
        self.request(Method::PUT, url)
    }

    /// Starts a PATCH request.
    pub fn patch<F>(&self, url: impl IntoTarget<F>) -> RequestBuilder {
        self.request(Method::PATCH, url)
    }

    /// Starts a DELETE request.
    pub fn delete<F>(&self, url: impl IntoTarget<F>) -> RequestBuilder {
        self.request(Method::DELETE, url)
    }

    /// Starts a request with any method but CONNECT. A bad URL fails when the request is sent.
    pub fn request<F>(&self, method: Method, url: impl IntoTarget<F>) -> RequestBuilder {
        RequestBuilder::new(self.0.clone(), method, url.into_target())
    }

    /// Resolves a URL's host and checks it against the policy, without connecting. Use it to warn a
    /// customer when they save a URL that would be blocked. A `ws` or `wss` URL is checked
    /// as its `http` or `https` equivalent, although only a [`Connector`] can connect to it.
    ///
    /// A name's addresses can change at any time, so every request is still checked when it is
    /// sent. A name that is [left to the upstream
    /// proxy](crate::ClientBuilder::trust_proxy_to_check_addresses) is not resolved, so success then means
    /// only that its scheme, port and host passed.
    pub async fn check<F>(&self, url: impl IntoTarget<F>) -> Result<Receipt, Error> {
        let target = url.into_websocket_target()?;
        let mut recorder = Recorder::new(self.0.tenant.clone(), None, None);
        let deadline = &mut self.0.settings.create_connect_deadline();
        recorder.begin_hop(1, None, target.origin());
        let mut context = self.0.create_dial_context(deadline, &mut recorder);
        let route = context.check_origin(target.origin()).await;
        route.map_err(|cause| recorder.record_failure(cause, Progress::default()))?;
        recorder.record_success();
        Ok(recorder.take_receipt())
    }

    /// Checks an open connection to `origin` against this handle's current policy. It does no I/O.
    ///
    /// A connection from a [`Connector`] outlives the check that opened it. Call this after
    /// [`LivePolicy::replace`](crate::LivePolicy::replace) to find the ones to close. `peer` is the
    /// address in the connection's receipt, which is `None` if the upstream proxy chose it.
    pub fn recheck(&self, origin: &Origin, peer: Option<IpAddr>) -> Result<(), Refusal> {
        self.0.guard.recheck(origin, peer)
    }

    /// Whether a [host allowlist](Policy::allow_hosts) currently applies to this handle, from any
    /// of its policies or tenants.
    ///
    /// ```
    /// use egress_guard::{Client, Policy};
    ///
    /// let rules = Policy::default().allow_hosts(["api.example.com"])?;
    /// let policy = Policy::default().tenant("bank", rules.clone())?;
    /// let client = Client::builder().policy(policy).build()?;
    /// assert!(!client.has_host_allowlist() && !client.tenant("acme").has_host_allowlist());
    /// assert!(client.tenant("bank").has_host_allowlist());
    /// assert!(client.narrow(rules).has_host_allowlist());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn has_host_allowlist(&self) -> bool {
        self.0.guard.has_host_allowlist()
    }

    /// A connector for hyper-util, tonic or a WebSocket library, under this handle's policy.
    pub fn connector(&self) -> Connector {
        Connector::new(self.0.clone())
    }

    /// Runs CPU-heavy work, such as parsing a downloaded page, on one of tokio's blocking threads.
    ///
    /// Only a few of each tenant's CPU-heavy jobs run at once, so a tenant whose responses are slow
    /// to process cannot starve the others. Once `work` has started, it runs to its end even if the
    /// future is dropped. If it panics, the panic resumes in the caller.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let task = self
            .0
            .cpu_limiter
            .spawn_blocking(JobKind::Application, work);
        match task.await.flatten().map_err(JoinError::try_into_panic) {
            Ok(output) => output,
            Err(Ok(panic)) => resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this future too.
            Err(Err(_)) => pending().await,
        }
    }

    /// A handle whose requests count against this tenant's limits and carry its name in receipts.
    ///
    /// The policy's [rules for the tenant](Policy::tenant) apply to it. If this handle already has
    /// a tenant, it keeps that one for limits and receipts, and requests must pass the rules of
    /// both. So code that holds a tenant's handle cannot act as another tenant.
    ///
    /// Handles are cheap enough to make for each request, and an idle tenant holds no state.
    #[must_use]
    pub fn tenant(&self, name: impl AsRef<str>) -> Self {
        let name = Arc::<str>::from(name.as_ref());
        self.derive_handle(|handle| {
            handle.guard.add_tenant(name.clone());
            if handle.tenant.is_none() {
                handle.cpu_limiter.tenant = Some(name.clone());
                handle.tenant = Some(name);
            }
        })
    }

    /// A handle whose requests must pass `policy` as well as every policy that this handle has.
    ///
    /// A destination that any of them blocks is blocked. So to keep a setting such as
    /// [`Policy::allow_http`], repeat it in `policy`, or use [`Self::narrow`] instead.
    #[must_use]
    pub fn restrict(&self, policy: Policy) -> Self {
        self.derive_handle(|handle| handle.guard.restrict(policy))
    }

    /// A handle that must also pass the deny rules and the host and port allowlists of `rules`.
    ///
    /// Unlike [`Self::restrict`], it keeps settings such as [`Policy::allow_http`] without your
    /// repeating them. Everything else in `rules` is ignored, so it cannot allow anything new.
    #[must_use]
    pub fn narrow(&self, rules: Policy) -> Self {
        self.derive_handle(|handle| handle.guard.narrow(rules))
    }

    /// A handle that uses the roots and client certificate of `tls` instead of this handle's.
    #[must_use]
    pub fn with_tls(&self, tls: TlsConfig) -> Self {
        self.derive_handle(|handle| handle.tls = tls)
    }

    for_each_setting!(define_handle_setters);

    fn derive_handle(&self, update: impl FnOnce(&mut ClientHandle)) -> Self {
        let mut handle = ClientHandle::clone(&self.0);
        update(&mut handle);
        Self(Arc::new(handle))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("tenant", &self.0.tenant)
            .finish_non_exhaustive()
    }
}
