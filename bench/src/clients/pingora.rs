//! pingora-core's HTTP/1 connector. It is given the server address, and has no guard or DNS.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow, ensure};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderValue};
use http::{Method, Uri};
use pingora_core::connectors::ConnectorOptions;
use pingora_core::connectors::http::v1::Connector;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_http::RequestHeader;
use rustls::crypto::aws_lc_rs::default_provider;

use super::{MAX_BODY_BYTES, Sender, TIMEOUT};
use crate::exchange::Exchange;
use crate::payload::MEDIA_TYPE;
use crate::server::Endpoints;

pub struct Pingora {
    connector: Connector,
    server_address: SocketAddr,
}

impl Pingora {
    pub fn new(endpoints: &Endpoints, server_address: SocketAddr) -> Result<Self> {
        // It would otherwise use ring, and every other client here uses aws-lc-rs.
        let installed = default_provider().install_default();
        installed.map_err(|_| anyhow!("a crypto provider is already installed"))?;

        let mut options = ConnectorOptions::new(DEFAULT_POOL_SIZE);
        options.ca_file = Some(endpoints.roots.display().to_string());
        Ok(Self {
            connector: Connector::new(Some(options)),
            server_address,
        })
    }

    async fn post(&self, exchange: &Exchange) -> Result<()> {
        let uri: Uri = exchange.url.parse()?;
        let authority = uri.authority().context("the URL has no host")?;
        let mut head = RequestHeader::build_no_case(Method::POST, uri.path().as_bytes(), None)?;
        head.insert_header(HOST, authority.as_str())?;
        head.insert_header(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE))?;
        head.insert_header(CONTENT_LENGTH, exchange.body.len())?;

        let peer = HttpPeer::new(self.server_address, true, authority.host().to_owned());
        let (mut session, _) = self.connector.get_http_session(&peer).await?;
        session.write_request_header(Box::new(head)).await?;
        session.write_body(&exchange.body).await?;
        session.finish_body().await?;

        session.read_response().await?;
        let status = session.get_status().context("the response has no status")?;
        let content_length = session
            .get_header(CONTENT_LENGTH)
            .context("the response has no Content-Length")?;
        let content_length: usize = content_length.to_str()?.parse()?;
        ensure!(
            content_length <= MAX_BODY_BYTES,
            "the response body exceeds {MAX_BODY_BYTES} bytes"
        );
        let mut body = Vec::with_capacity(content_length);
        while let Some(chunk) = session.read_body_ref().await? {
            body.extend_from_slice(chunk);
        }
        (self.connector.release_http_session(session, &peer, None)).await;
        exchange.verify(status, &body)
    }
}

impl Sender for Pingora {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        tokio::time::timeout(TIMEOUT, self.post(exchange)).await?
    }
}

/// The connector's pool size when it is given no options.
const DEFAULT_POOL_SIZE: usize = 128;
