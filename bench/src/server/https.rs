//! The mock HTTPS server. It verifies each request body, sends the response that the path
//! specifies, and updates the counters.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_ENCODING, CONTENT_TYPE};
use http::{Request, Response};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::server::Acceptor;
use rustls::{HandshakeKind, ServerConfig, ServerConnection};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};
use tokio_rustls::LazyConfigAcceptor;

use super::{ServerCounters, SessionConfig, codings, latency};
use crate::exchange::{self, ResponseMode};
use crate::model::HostProfile;
use crate::payload::{self, ChunkedBody, Verifier};

pub struct MockServer {
    session_config: SessionConfig,
    resumption_config: Arc<ServerConfig>,
    no_ticket_config: Arc<ServerConfig>,
    counters: Mutex<ServerCounters>,
    released: watch::Sender<bool>,
    compressed: Mutex<HashMap<(&'static str, usize), Bytes>>,
}

impl MockServer {
    pub fn new(config: ServerConfig, session_config: SessionConfig) -> Self {
        let with_tickets = |tickets| {
            let mut config = config.clone();
            config.send_tls13_tickets = tickets;
            if session_config.is_http2 {
                config.alpn_protocols = vec![b"h2".to_vec()];
            }
            Arc::new(config)
        };
        Self {
            session_config,
            resumption_config: with_tickets(session_config.tickets),
            no_ticket_config: with_tickets(0),
            counters: Mutex::default(),
            released: watch::Sender::new(false),
            compressed: Mutex::default(),
        }
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Result<()> {
        loop {
            let (stream, _) = listener.accept().await?;
            tokio::spawn(self.clone().accept(stream));
        }
    }

    pub fn lock_counters(&self) -> MutexGuard<'_, ServerCounters> {
        self.counters.lock().expect("counting does not panic")
    }

    pub fn reset(&self) {
        let mut counters = self.lock_counters();
        counters.requests = 0;
        counters.connections = 0;
        counters.resumed = 0;
        counters.dns_queries = 0;
    }

    pub fn release(&self) {
        self.released.send_replace(true);
    }

    async fn accept(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        match self.session_config.round_trip {
            Some(round_trip) => {
                self.serve_connection(latency::add_latency(stream, round_trip).await)
                    .await
            }
            None => self.serve_connection(stream).await,
        }
    }

    async fn serve_connection(
        self: &Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<()> {
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let host = handshake
            .client_hello()
            .server_name()
            .and_then(exchange::parse_host_index);
        let profile = host
            .filter(|_| self.session_config.uses_host_profiles)
            .map(HostProfile::for_host);
        let config = match &profile {
            Some(profile) if !profile.supports_resumption => &self.no_ticket_config,
            _ => &self.resumption_config,
        };
        let stream = handshake.into_stream(config.clone()).await?;
        self.count_handshake(stream.get_ref().1);

        let idle_timeout = profile.map(|profile| profile.idle_timeout);
        let result = match self.session_config.is_http2 {
            true => self.serve_http2(stream).await,
            false => self.serve_http1(stream, idle_timeout).await,
        };
        self.lock_counters().open -= 1;
        Ok(result?)
    }

    async fn serve_http1(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        idle_timeout: Option<Duration>,
    ) -> hyper::Result<()> {
        let last_request = Mutex::new(Instant::now());
        let last_request = || {
            last_request
                .lock()
                .expect("reading the clock does not panic")
        };
        let service = service_fn(|request| {
            *last_request() = Instant::now();
            self.handle_request(request)
        });
        let mut connection =
            pin!(http1::Builder::new().serve_connection(TokioIo::new(stream), service));

        if let Some(idle_timeout) = idle_timeout {
            let deadline = || *last_request() + idle_timeout;
            while Instant::now() < deadline() {
                if let Ok(result) = timeout_at(deadline(), connection.as_mut()).await {
                    return result;
                }
            }
            connection.as_mut().graceful_shutdown();
        }
        connection.await
    }

    async fn serve_http2(
        self: &Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> hyper::Result<()> {
        let shutdown_signal = Arc::new(Notify::new());
        let service = service_fn(|request| {
            let (server, shutdown_signal) = (self.clone(), shutdown_signal.clone());
            async move {
                let mut response = server.handle_request(request).await?;
                if response.headers_mut().remove(CONNECTION).is_some() {
                    shutdown_signal.notify_one();
                }
                anyhow::Ok(response)
            }
        });
        let builder = http2::Builder::new(TokioExecutor::new());
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        if let future::Either::Left((result, _)) =
            future::select(connection.as_mut(), pin!(shutdown_signal.notified())).await
        {
            return result;
        }
        connection.as_mut().graceful_shutdown();
        connection.await
    }

    fn count_handshake(&self, connection: &ServerConnection) {
        let mut counters = self.lock_counters();
        counters.open += 1;
        counters.connections += 1;
        counters.resumed += u64::from(connection.handshake_kind() == Some(HandshakeKind::Resumed));
        if let Some(group) = connection.negotiated_key_exchange_group() {
            counters.groups.insert(format!("{:?}", group.name()));
        }
    }

    /// An error closes the connection, which fails the client's sample.
    async fn handle_request(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Either<Full<Bytes>, ChunkedBody>>> {
        let spec = exchange::ExchangeSpec::from_path(request.uri().path())?;
        ensure!(
            request.method() == http::Method::POST,
            "expected POST, got {}",
            request.method()
        );
        let (request, body) = request.into_parts();
        verify_request_body(body, spec).await?;
        self.lock_counters().requests += 1;

        let head = Response::builder().header(CONTENT_TYPE, payload::MEDIA_TYPE);
        let full_body = |bytes| Either::Left(Full::new(bytes));
        let bytes = payload::get_prefix(spec.response_length);
        let encoded = |head: http::response::Builder, codings| {
            let body = full_body(self.get_encoded_body(codings, &bytes)?);
            anyhow::Ok(head.header(CONTENT_ENCODING, codings).body(body))
        };
        Ok(match spec.response_mode {
            ResponseMode::KeepAlive => head.body(full_body(bytes)),
            ResponseMode::Close => head.header(CONNECTION, "close").body(full_body(bytes)),
            ResponseMode::Hold => {
                self.wait_for_release().await?;
                head.body(full_body(bytes))
            }
            ResponseMode::Chunked => head.body(Either::Right(ChunkedBody::new(bytes))),
            ResponseMode::Agent => {
                let response = json!({"reply": str::from_utf8(&bytes)?});
                head.body(full_body(response.to_string().into()))
            }
            ResponseMode::Leak => {
                let secret = request
                    .headers
                    .get(AUTHORIZATION)
                    .context("the request has no Authorization header")?;
                let line = format!(
                    "{} sent with {}\n",
                    str::from_utf8(&payload::get_prefix(160))?,
                    secret.to_str()?
                );
                let notes = line.repeat(spec.response_length.div_ceil(line.len()));
                head.body(full_body(
                    json!({"reply": "Done.", "notes": notes}).to_string().into(),
                ))
            }
            ResponseMode::Gzip => encoded(head, "gzip")?,
            ResponseMode::Deflate => encoded(head, "deflate")?,
            ResponseMode::Brotli => encoded(head, "br")?,
            ResponseMode::Zstd => encoded(head, "zstd")?,
            ResponseMode::Stacked => encoded(head, "gzip, br")?,
        }?)
    }

    async fn wait_for_release(&self) -> Result<()> {
        self.lock_counters().held += 1;
        self.released.subscribe().wait_for(|&done| done).await?;
        self.lock_counters().held -= 1;
        Ok(())
    }

    fn get_encoded_body(&self, codings: &'static str, payload: &[u8]) -> Result<Bytes> {
        let mut compressed = self.compressed.lock().expect("compressing does not panic");
        if let Some(bytes) = compressed.get(&(codings, payload.len())) {
            return Ok(bytes.clone());
        }

        let bytes = Bytes::from(codings::encode(codings, payload)?);
        compressed.insert((codings, payload.len()), bytes.clone());
        Ok(bytes)
    }
}

async fn verify_request_body(mut body: Incoming, spec: exchange::ExchangeSpec) -> Result<()> {
    if matches!(spec.response_mode, ResponseMode::Agent | ResponseMode::Leak) {
        let json: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        let message = json.get("message").or(json.pointer("/messages/0/content"));
        let message = message.and_then(Value::as_str).unwrap_or_default();
        return payload::verify(message.as_bytes(), spec.request_length);
    }

    let mut verifier = Verifier::new(spec.request_length);
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame?.data_ref() {
            verifier.feed(data)?;
        }
    }
    verifier.finish()
}
