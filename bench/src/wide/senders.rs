//! The library's other entry points, each as a [`Sender`].

use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use egress_guard::agent::colvo::{self, Turn};
use egress_guard::agent::deepblocker::{self, SigningKey};
use egress_guard::{Body, Client, Connector};
use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_service::Service;

use crate::clients::Sender;
use crate::exchange::Exchange;
use crate::payload::{self, ChunkedBody, KB, Verifier};

pub struct CheckSender(pub Client);

impl Sender for CheckSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        self.0.check(exchange.url.as_str()).await?;
        Ok(())
    }
}

pub struct ConnectorSender(pub Connector);

impl Sender for ConnectorSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let (mut connector, uri) = (self.0.clone(), exchange.url.parse::<Uri>()?);
        poll_fn(|cx| connector.poll_ready(cx)).await?;
        let mut stream = TokioIo::new(connector.call(uri).await?);

        // Reading also processes the session tickets for the next connection.
        stream.write_all(&exchange.raw_request).await?;
        stream.flush().await?;
        let mut reply = Vec::with_capacity(1024);
        stream.read_to_end(&mut reply).await?;

        ensure!(reply.starts_with(b"HTTP/1.1 200 "), "the status is not 200");
        let head = reply.len().checked_sub(exchange.spec.response_length);
        payload::verify(
            &reply[head.context("the response is truncated")?..],
            exchange.spec.response_length,
        )
    }
}

pub struct TowerSender(pub Client);

impl Sender for TowerSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let request = Request::post(&exchange.url).body(Full::new(exchange.body.clone()))?;
        let mut service = self.0.clone();
        poll_fn(|cx| Service::<Request<Full<Bytes>>>::poll_ready(&mut service, cx)).await?;
        let mut response = service.call(request).await?;
        ensure!(response.status() == StatusCode::OK, "the status is not 200");

        let mut verifier = Verifier::new(exchange.spec.response_length);
        while let Some(frame) = response.frame().await {
            if let Some(data) = frame?.data_ref() {
                verifier.feed(data)?;
            }
        }
        verifier.finish()
    }
}

pub struct DownloadSender(pub Client);

impl Sender for DownloadSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let request = self.0.post(exchange.url.as_str());
        let mut response = request.body(exchange.body.clone()).stream().await?;
        ensure!(response.status() == StatusCode::OK, "the status is not 200");

        let mut verifier = Verifier::new(exchange.spec.response_length);
        while let Some(chunk) = response.chunk().await? {
            verifier.feed(&chunk)?;
        }
        verifier.finish()
    }
}

/// Streams the request's body.
pub enum UploadSender {
    Sized(Client),
    Chunked(Client),
}

impl Sender for UploadSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let bytes = exchange.body.clone();
        let (client, body) = match self {
            Self::Sized(client) => (client, Body::stream(Full::new(bytes))),
            Self::Chunked(client) => (client, Body::stream(ChunkedBody::new(bytes))),
        };
        let response = client.post(exchange.url.as_str()).body(body).send().await?;
        exchange.verify(response.status(), response.bytes())
    }
}

/// Looks up the next tenant for each request, as a service would.
pub struct TenantSender {
    client: Client,
    ids: Vec<String>,
    next_index: AtomicUsize,
}

impl TenantSender {
    pub fn new(client: Client, count: usize) -> Self {
        Self {
            client,
            ids: (0..count).map(|id| format!("tenant-{id}")).collect(),
            next_index: AtomicUsize::new(0),
        }
    }
}

impl Sender for TenantSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let id = &self.ids[self.next_index.fetch_add(1, Ordering::Relaxed) % self.ids.len()];
        Sender::send(&self.client.tenant(id.as_str()), exchange).await
    }
}

/// A signed message, with a new `Agent` for each request, as in a stateless service.
pub struct DeepBlockerSender(pub Client, pub SigningKey);

impl Sender for DeepBlockerSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let agent = deepblocker::Agent::new(&self.0, &exchange.url, self.1.clone())?;
        let reply = agent.send("run_1", str::from_utf8(&exchange.body)?).await?;
        payload::verify(reply.text.as_bytes(), exchange.spec.response_length)
    }
}

/// A turn and its report, with the reply detected and secrets masked.
pub struct ColvoSender(pub Client, pub Turn);

impl ColvoSender {
    async fn send_turn(&self, exchange: &Exchange) -> Result<colvo::Report> {
        let agent = colvo::Agent::new(&self.0, &exchange.url)?.auth(CREDENTIALS)?;
        Ok(agent.max_response_bytes(KB * KB).send(&self.1).await?)
    }
}

impl Sender for ColvoSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let reply = self.send_turn(exchange).await?.reply.context("no reply")?;
        payload::verify(reply.as_bytes(), exchange.spec.response_length)
    }
}

/// A turn to an agent that quotes its credentials in its notes.
pub struct MaskingSender(pub ColvoSender);

impl Sender for MaskingSender {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let notes = self
            .0
            .send_turn(exchange)
            .await?
            .notes
            .context("no notes")?;
        ensure!(
            notes.len() > exchange.spec.response_length / 2,
            "the notes are truncated"
        );
        ensure!(
            notes.ends_with("[masked]\n") && !notes.contains(CREDENTIALS),
            "a secret was not masked"
        );
        Ok(())
    }
}

const CREDENTIALS: &str = "Bearer tok_0123456789";
