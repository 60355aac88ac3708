//! ssrf-guard, on the same caching resolver as reqwest.
//!
//! It has no setting for roots, and finds the benchmark's through `SSL_CERT_FILE`.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;

use anyhow::Result;
use http::Method;
use http::header::{CONTENT_TYPE, HeaderValue};
use ssrf_guard::{Fetcher, Policy, Request, Resolve};

use super::hickory::HickoryResolver;
use super::{MAX_BODY_BYTES, Sender, TIMEOUT};
use crate::exchange::Exchange;
use crate::payload::MEDIA_TYPE;
use crate::server::Endpoints;

pub fn build_fetcher(endpoints: &Endpoints) -> Result<Fetcher> {
    let policy = Policy::builder()
        .allow("127.0.0.0/8".parse()?)
        .max_redirects(0)
        .timeout(TIMEOUT)
        .max_body(MAX_BODY_BYTES)
        .build();
    Ok(Fetcher::new(policy).with_resolver(HickoryResolver::new(endpoints.dns)?))
}

impl Sender for Fetcher {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let request = Request::new(Method::POST, exchange.url.parse()?)
            .header(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE))
            .body(&exchange.body[..]);
        let response = Fetcher::send(self, request).await?;
        exchange.verify(response.status(), &response.bytes().await?)
    }
}

impl Resolve for HickoryResolver {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> Pin<Box<dyn Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'a>> {
        Box::pin(async move {
            let addresses = self.lookup(host).await.map_err(io::Error::other)?;
            Ok(addresses.into_iter().map(|ip| (ip, port).into()).collect())
        })
    }
}
