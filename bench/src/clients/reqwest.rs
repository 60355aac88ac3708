//! reqwest with a URL check, an address check in its resolver, a timeout and a body size limit.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use http::header::{CONTENT_TYPE, HeaderValue};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, Client, ClientBuilder, Url, redirect, retry};

use super::hickory::HickoryResolver;
use super::{MAX_BODY_BYTES, Sender, TIMEOUT, build_tls_config_with_resumption};
use crate::exchange::Exchange;
use crate::payload::MEDIA_TYPE;
use crate::server::Endpoints;

/// The guards, and otherwise reqwest's defaults.
pub struct DefaultReqwest(Client);

impl DefaultReqwest {
    pub fn new(endpoints: &Endpoints) -> Result<Self> {
        let roots = Certificate::from_pem_bundle(&fs::read(&endpoints.roots)?)?;
        let builder = create_guarded_builder(endpoints)?
            .tls_certs_only(roots)
            .timeout(TIMEOUT);
        Ok(Self(builder.build()?))
    }
}

impl Sender for DefaultReqwest {
    fn send(&self, exchange: &Exchange) -> impl Future<Output = Result<()>> + Send {
        post(&self.0, exchange)
    }
}

/// The guards, and every setting that lowers reqwest's cost.
pub struct TunedReqwest(Client);

impl TunedReqwest {
    pub fn new(endpoints: &Endpoints) -> Result<Self> {
        let builder = create_guarded_builder(endpoints)?
            .tls_backend_preconfigured(build_tls_config_with_resumption(&endpoints.roots)?)
            .http1_only()
            // Each of these is a system call per connection.
            .tcp_keepalive(None)
            .tcp_keepalive_interval(None)
            .tcp_keepalive_retries(None)
            .tcp_user_timeout(None);
        Ok(Self(builder.build()?))
    }
}

impl Sender for TunedReqwest {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        // Unlike reqwest's own timeout, this one allocates nothing.
        tokio::time::timeout(TIMEOUT, post(&self.0, exchange)).await?
    }
}

fn create_guarded_builder(endpoints: &Endpoints) -> Result<ClientBuilder> {
    Ok(Client::builder()
        .dns_resolver(GuardingResolver(HickoryResolver::new(endpoints.dns)?))
        .no_proxy()
        .redirect(redirect::Policy::none())
        .referer(false)
        .retry(retry::never()))
}

async fn post(client: &Client, exchange: &Exchange) -> Result<()> {
    let mut response = client
        .post(parse_and_check_url(&exchange.url)?)
        .header(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE))
        .body(exchange.body.clone())
        .send()
        .await?;

    let content_length = response.content_length().unwrap_or(0);
    ensure!(
        content_length <= MAX_BODY_BYTES as u64,
        "the response body exceeds {MAX_BODY_BYTES} bytes"
    );
    let mut body = Vec::with_capacity(content_length as usize);
    while let Some(chunk) = response.chunk().await? {
        ensure!(
            body.len() + chunk.len() <= MAX_BODY_BYTES,
            "the response body exceeds {MAX_BODY_BYTES} bytes"
        );
        body.extend_from_slice(&chunk);
    }
    exchange.verify(response.status(), &body)
}

/// Parses and checks `url`. reqwest does not pass an IP literal to the resolver, so it is checked
/// here.
fn parse_and_check_url(url: &str) -> Result<Url> {
    let url = Url::parse(url)?;
    ensure!(url.scheme() == "https", "the URL scheme is not https");
    if url.domain().is_none() {
        let literal = url.host_str().context("the URL has no host")?;
        let address = literal.trim_matches(['[', ']']).parse()?;
        ensure!(is_allowed(address), "the address is not public or loopback");
    }
    Ok(url)
}

struct GuardingResolver(HickoryResolver);

impl Resolve for GuardingResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let resolver = self.0.clone();
        Box::pin(async move {
            let addresses = resolver.lookup(name.as_str()).await?;
            if !addresses.iter().copied().all(is_allowed) {
                return Err("the address is not public or loopback".into());
            }
            Ok(Box::new(addresses.into_iter().map(|ip| SocketAddr::new(ip, 0))) as Addrs)
        })
    }
}

fn is_allowed(address: IpAddr) -> bool {
    ssrf_guard::is_public(address) || address.is_loopback()
}
