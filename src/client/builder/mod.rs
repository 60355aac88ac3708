use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, AUTHORIZATION, COOKIE, HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::settings::{Settings, for_each_setting};
use crate::connect::UpstreamProxy;
use crate::dns::{DynResolve, Resolve};
use crate::limits::RequestCaps;
use crate::message::{ACCEPTED_CODINGS, Headers, InvalidRequest, Redirects, Retry};
use crate::policy::{HostList, LivePolicy, Policy};
use crate::pool::PoolConfig;
use crate::report::{Observer, Receipt};
use crate::runtime::ConfigError;
use crate::tls::TlsConfig;

mod build;

/// Builds a [`Client`](crate::Client). An invalid setting makes [`build`](Self::build) fail with an error that
/// names it.
///
/// ```no_run
/// use std::time::Duration;
/// use egress_guard::{Client, Policy, Redirects};
///
/// let client = Client::builder()
///     .policy(Policy::default().deny("45.9.0.0/16".parse()?))
///     .redirects(Redirects::follow(5))
///     .timeout(Duration::from_secs(60))
///     .max_response_bytes(256 * 1024)
///     .build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct ClientBuilder {
    policy: LivePolicy,
    settings: Settings,
    headers: Headers,
    cross_origin_headers: Vec<HeaderName>,
    tls: Option<TlsConfig>,
    resolver: Option<Box<dyn DynResolve>>,
    nameservers: Option<Vec<SocketAddr>>,
    dns_max_ttl: Option<Duration>,
    dns_capacity: Option<usize>,
    pool: PoolConfig,
    request_caps: RequestCaps,
    body_budget: Option<usize>,
    descriptors: Option<usize>,
    sources: Vec<IpAddr>,
    proxy: Option<UpstreamProxy>,
    proxy_bypass: HostList,
    trusts_proxy: bool,
    observer: Option<Observer>,
    config_error: Option<ConfigError>,
    #[cfg(feature = "testing")]
    pub(crate) network: Option<crate::testing::Network>,
}

macro_rules! define_builder_setters {
    ($($(#[$doc:meta])* $name:ident / $with:ident($arg:ident: $type:ty): $field:ty = $default:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $arg: $type) -> Self {
            self.settings.$name = $arg.into();
            self
        }
    )*};
}

impl ClientBuilder {
    /// Sets which destinations may be called. The default is [`Policy::default`].
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = LivePolicy::new(policy);
        self
    }

    /// Sets a policy that can be replaced while the client runs, in place of [`Self::policy`].
    pub fn live_policy(mut self, policy: &LivePolicy) -> Self {
        self.policy = policy.clone();
        self
    }

    for_each_setting!(define_builder_setters);

    /// Adds a header to every request that does not set it. It is sent to every URL that you
    /// request, so do not put a secret in it. A redirect to another origin drops it, unless it is
    /// one of those that [`Redirects::follow`] lists.
    pub fn default_header(
        mut self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Self {
        if let Err(reason) = self.headers.append_default(name, value) {
            self.config_error = Some(ConfigError::setting("default_header", reason));
        }
        self
    }

    /// Adds each of `headers`, like [`Self::default_header`].
    pub fn default_headers(self, headers: HeaderMap) -> Self {
        (headers.iter()).fold(self, |builder, (name, value)| {
            builder.default_header(name, value)
        })
    }

    /// Lets a request header, such as `Referer`, follow a redirect to another origin.
    ///
    /// Any server can then obtain its value, so `Authorization`, `Proxy-Authorization`, `Cookie`
    /// and `Host` are rejected. Use [`on_redirect`](crate::RequestBuilder::on_redirect) to send a
    /// credential to an origin that you trust.
    pub fn keep_header_across_origins(mut self, name: impl TryInto<HeaderName>) -> Self {
        let reason = match name.try_into() {
            Ok(name @ (AUTHORIZATION | PROXY_AUTHORIZATION | COOKIE | HOST)) => {
                format!("the header `{name}` is only for the origin that was requested")
            }
            Ok(name) => {
                self.cross_origin_headers.push(name);
                return self;
            }
            Err(_) => InvalidRequest::HeaderName.to_string(),
        };
        self.config_error = Some(ConfigError::setting("keep_header_across_origins", reason));
        self
    }

    /// Replaces the default `User-Agent`, which is `egress-guard/` and the version.
    pub fn user_agent(self, value: impl TryInto<HeaderValue>) -> Self {
        self.default_header(USER_AGENT, value)
    }

    /// Asks servers for gzip or deflate, and for brotli or zstd if their features are on.
    ///
    /// Responses in these codings are decoded, under the size caps, even if you do not call this.
    /// Any other coding is left undecoded, and its name stays in `Content-Encoding`.
    pub fn accept_compression(self) -> Self {
        self.default_header(ACCEPT_ENCODING, ACCEPTED_CODINGS)
    }

    /// Gives every response body as the server sent it, even if it is compressed.
    ///
    /// `Content-Encoding` and `Content-Length` stay, and the cap counts the undecoded bytes.
    pub fn without_decoding(mut self) -> Self {
        self.settings.should_decode = false;
        self
    }

    /// Writes header names as `Content-Type`, for servers that cannot read `content-type`. It has
    /// no effect on HTTP/2, where names are always in lower case.
    pub fn title_case_headers(mut self) -> Self {
        self.pool.title_case_headers = true;
        self
    }

    /// Offers HTTP/2 to https servers, and uses HTTP/1.1 with those that do not accept it. It is
    /// off by default. See [HTTP/2](crate::manual::http2).
    #[cfg(feature = "http2")]
    pub fn offer_http2(mut self) -> Self {
        self.pool.offers_http2 = true;
        self
    }

    /// Sets the roots and client certificate. The default trusts the bundled Mozilla roots.
    pub fn tls(mut self, tls: TlsConfig) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Asks these nameservers, in order, instead of the system's. The hosts file still applies.
    pub fn nameservers(mut self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        self.nameservers = Some(addresses.into_iter().collect());
        self
    }

    /// Resolves names with your own code, instead of any nameservers.
    pub fn resolver(mut self, resolver: impl Resolve) -> Self {
        self.resolver = Some(Box::new(resolver));
        self
    }

    /// Caps how long a DNS answer is cached, whatever its TTL. The default is 30 s. With zero, the
    /// name is looked up for every request. "No such name" is cached for 5 s at most.
    pub fn dns_max_ttl(mut self, max: Duration) -> Self {
        self.dns_max_ttl = Some(max);
        self
    }

    /// Sets how many unanswered queries your nameserver can hold at once. Tenants share that
    /// number. The default is 150, as in dnsmasq.
    pub fn dns_capacity(mut self, queries: usize) -> Self {
        self.dns_capacity = Some(queries);
        self
    }

    /// Sets the longest that a connection stays idle. The default is 90 s.
    ///
    /// Even within that time, a connection is not reused when its server may be about to close it,
    /// because a request sent at that moment would be lost. See [the pool](crate::manual::pool).
    pub fn pool_idle_timeout(mut self, timeout: Duration) -> Self {
        self.pool.idle_timeout = timeout;
        self
    }

    /// Caps the idle connections to one origin. There is no cap by default, and zero keeps none.
    /// Each tenant's HTTP/2 connections are counted separately.
    pub fn pool_max_idle_per_origin(mut self, max: usize) -> Self {
        self.pool.max_idle_per_origin = max;
        self
    }

    /// Caps the idle connections to all origins. The default is a quarter of the process's limit on
    /// file descriptors, and at most 16,384.
    pub fn pool_max_idle(mut self, max: usize) -> Self {
        self.pool.max_idle = Some(max);
        self
    }

    /// Stops reusing a connection this long after it was opened. There is no limit by default.
    pub fn max_connection_age(mut self, age: Duration) -> Self {
        self.pool.max_connection_age = age;
        self
    }

    /// Caps the requests in flight. Further requests wait, until their deadline. There
    /// is no cap by default.
    pub fn max_in_flight(mut self, max: usize) -> Self {
        self.request_caps.total = Some(max);
        self
    }

    /// Caps each [tenant](crate::Client::tenant)'s requests in flight. The default is a quarter of
    /// [`max_in_flight`](Self::max_in_flight), if that is set.
    pub fn max_in_flight_per_tenant(mut self, max: usize) -> Self {
        self.request_caps.per_tenant = Some(max);
        self
    }

    /// Caps the requests in flight to each origin, over all tenants. There is no cap by default.
    ///
    /// No tenant can take all of an origin's cap: a quarter of it, rounded down, is left for
    /// the others. With a cap of 8, one tenant can use 6.
    pub fn max_in_flight_per_origin(mut self, max: usize) -> Self {
        self.request_caps.per_key = Some(max);
        self
    }

    /// Caps the length of each tenant's queues. By default, only the deadline limits waiting.
    ///
    /// A tenant has one queue for each origin that is at its limit, and one for all the other
    /// concurrency limits. A request that finds its queue full fails at once as
    /// [overloaded](crate::ErrorKind::Overloaded).
    pub fn max_queued(mut self, max: usize) -> Self {
        self.request_caps.queued = Some(max);
        self
    }

    /// Caps the total memory of the responses that are being read. The default is 512 MiB.
    ///
    /// A response that is over its tenant's share is not read further until memory is free. The
    /// first 64 KiB of each body do not count. One response may exceed the budget, up to its size
    /// cap, so that it can finish.
    pub fn body_budget(mut self, bytes: usize) -> Self {
        self.body_budget = Some(bytes);
        self
    }

    /// Sets the number of file descriptors from which the client works out its limits. The default
    /// is the process's limit.
    ///
    /// The client's sockets take at most three quarters of it, and further requests wait. Set it if
    /// several busy clients share a process.
    pub fn max_descriptors(mut self, max: usize) -> Self {
        self.descriptors = Some(max);
        self
    }

    /// Connects from this source address. Call it once for IPv4 and once for IPv6. If you set only
    /// one, addresses of the other family are not dialed, so that no connection leaves from an
    /// address that you did not choose.
    pub fn local_address(mut self, address: IpAddr) -> Self {
        self.sources
            .retain(|source| source.is_ipv4() != address.is_ipv4());
        self.sources.push(address);
        self
    }

    /// Connects through an upstream proxy: `http://user:password@host:port` for HTTP CONNECT, or
    /// `socks5://user:password@host:port`. The credentials are optional.
    ///
    /// The client still resolves and checks names, and gives the proxy the checked address. The
    /// proxy itself may be on a private address; requests to that address are still blocked.
    /// Environment variables such as `HTTPS_PROXY` are never read. See [upstream
    /// proxies](crate::manual::upstream_proxies).
    pub fn proxy(mut self, url: impl AsRef<str>) -> Self {
        match UpstreamProxy::new(url.as_ref()) {
            Ok(proxy) => self.proxy = Some(proxy),
            Err(config_error) => self.config_error = Some(config_error),
        }
        self
    }

    /// Adds hosts to connect to directly, without the upstream proxy. The policy still applies.
    ///
    /// An entry is a [host rule](Policy::allow_hosts) or a network. `.example.com` means
    /// `*.example.com`. A network matches only URLs whose host is an IP address. One string may
    /// list several entries, separated by commas or spaces as in `NO_PROXY`.
    pub fn proxy_bypass(mut self, hosts: impl IntoIterator<Item: AsRef<str>>) -> Self {
        for list in hosts {
            if let Err(reason) = self.proxy_bypass.add(list.as_ref()) {
                self.config_error = Some(ConfigError::setting("proxy_bypass", reason));
            }
        }
        self
    }

    /// Gives the [upstream proxy](Self::proxy) each name unresolved, and trusts it to block the
    /// addresses that must not be reached. Use this only with a proxy that does so, such as
    /// Smokescreen.
    ///
    /// **The policy's address rules then do not apply to names.** The client still checks schemes,
    /// ports, host rules, metadata names, `localhost` and IP addresses in URLs. Building fails if
    /// there is no proxy. See [upstream proxies](crate::manual::upstream_proxies).
    pub fn trust_proxy_to_check_addresses(mut self) -> Self {
        self.trusts_proxy = true;
        self
    }

    /// Calls `observer` once with the receipt of every request, whether it was sent, blocked,
    /// failed or dropped, and of every connection that a [`Connector`](crate::Connector) attempts.
    ///
    /// It runs on the request's own task, so it should be quick.
    pub fn observer(mut self, observer: impl Fn(&Receipt) + Send + Sync + 'static) -> Self {
        self.observer = Some(Observer(Arc::new(observer)));
        self
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("settings", &self.settings)
            .field("pool", &self.pool)
            .field("request_caps", &self.request_caps)
            .finish_non_exhaustive()
    }
}
