//! egress-guard through its public API.

use std::fs;

use anyhow::Result;
use egress_guard::{Client, ClientBuilder, Policy, TlsConfig};
use http::header::{CONTENT_TYPE, HeaderValue};

use super::Sender;
use crate::exchange::Exchange;
use crate::payload::MEDIA_TYPE;
use crate::server::Endpoints;

/// Returns a default builder that allows loopback, with the benchmark's roots and nameserver.
pub fn create_builder(endpoints: &Endpoints) -> Result<ClientBuilder> {
    let roots = fs::read(&endpoints.roots)?;
    Ok(Client::builder()
        .policy(Policy::default().allow_loopback())
        .tls(TlsConfig::builder().add_roots_pem(&roots).build()?)
        .nameservers([endpoints.dns]))
}

impl Sender for Client {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let response = self
            .post(exchange.url.as_str())
            .header(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE))
            .body(exchange.body.clone())
            .send()
            .await?;
        exchange.verify(response.status(), response.bytes())
    }
}
