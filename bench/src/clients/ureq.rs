//! ureq, a blocking client, with a thread for each in-flight request. It has no guard or DNS here.

use std::fs;
use std::net::SocketAddr;

use anyhow::Result;
use http::Uri;
use http::header::{CONTENT_TYPE, HeaderValue};
use ureq::config::Config;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, Error};

use super::{MAX_BODY_BYTES, Sender, TIMEOUT};
use crate::exchange::Exchange;
use crate::payload::MEDIA_TYPE;
use crate::server::Endpoints;
use crate::workload::CONCURRENCY;

pub fn build_agent(endpoints: &Endpoints, server_address: SocketAddr) -> Result<Agent> {
    let mut roots = Vec::new();
    for item in parse_pem(&fs::read(&endpoints.roots)?) {
        if let PemItem::Certificate(root) = item? {
            roots.push(root);
        }
    }

    let roots = RootCerts::new_with_certs(&roots);
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(roots).build())
        .proxy(None)
        .max_redirects(0)
        .timeout_global(Some(TIMEOUT))
        // The default of 3 idle connections per host is too few for 64 concurrent requests.
        .max_idle_connections(CONCURRENCY)
        .max_idle_connections_per_host(CONCURRENCY)
        .build();
    Ok(Agent::with_parts(
        config,
        DefaultConnector::new(),
        FixedResolver(server_address),
    ))
}

impl Sender for Agent {
    const IS_BLOCKING: bool = true;

    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let mut response = self
            .post(&exchange.url)
            .header(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE))
            .send(&exchange.body[..])?;
        let reader = response
            .body_mut()
            .with_config()
            .limit(MAX_BODY_BYTES as u64);
        let body = reader.read_to_vec()?;
        exchange.verify(response.status(), &body)
    }
}

/// Resolves every name to the server address.
#[derive(Debug)]
struct FixedResolver(SocketAddr);

impl Resolver for FixedResolver {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        let mut addresses = self.empty();
        addresses.push(self.0);
        Ok(addresses)
    }
}
