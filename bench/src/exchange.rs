//! One POST request and its expected response.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use clap::ValueEnum;
use http::StatusCode;
use rustls::pki_types::ServerName;

use crate::payload::{self, MEDIA_TYPE};
use crate::server::DOMAIN;

/// Everything a client needs to send one request, built before measuring starts.
pub struct Exchange {
    pub url: String,
    pub body: Bytes,
    pub spec: ExchangeSpec,
    /// The zero-based index of the host.
    pub host: usize,
    pub server_name: ServerName<'static>,
    /// The whole request, for the client that has no HTTP library.
    pub raw_request: Vec<u8>,
}

impl Exchange {
    /// Returns one exchange with `spec` for each of `host_count` host names.
    pub fn for_hosts(
        host_count: usize,
        server_address: SocketAddr,
        spec: ExchangeSpec,
    ) -> Result<Arc<[Self]>> {
        (0..host_count)
            .map(|host| Self::new(host, server_address, spec))
            .collect()
    }

    pub fn new(host: usize, server_address: SocketAddr, spec: ExchangeSpec) -> Result<Self> {
        let name = format!("host-{host}.{DOMAIN}");
        let (port, path) = (server_address.port(), spec.to_path());
        let body = payload::get_prefix(spec.request_length);
        let head = format!(
            "POST {path} HTTP/1.1\r\nhost: {name}:{port}\r\n\
             content-type: {MEDIA_TYPE}\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        Ok(Self {
            url: format!("https://{name}:{port}{path}"),
            raw_request: [head.as_bytes(), &body].concat(),
            body,
            spec,
            host,
            server_name: name.try_into()?,
        })
    }

    pub fn verify(&self, status: StatusCode, body: &[u8]) -> Result<()> {
        ensure!(
            status == StatusCode::OK,
            "expected status 200, got {status}"
        );
        payload::verify(body, self.spec.response_length)
    }
}

/// Returns the index in a name of the form `host-INDEX.DOMAIN`.
pub fn parse_host_index(name: &str) -> Option<usize> {
    name.strip_prefix("host-")?.split_once('.')?.0.parse().ok()
}

/// The body lengths and the response mode. The request path encodes them for the server.
#[derive(Clone, Copy)]
pub struct ExchangeSpec {
    pub response_mode: ResponseMode,
    /// Bytes in the request body.
    pub request_length: usize,
    /// Bytes in the response body, after decoding.
    pub response_length: usize,
}

impl ExchangeSpec {
    /// A webhook and its acknowledgement.
    pub const SMALL: Self = Self {
        response_mode: ResponseMode::KeepAlive,
        request_length: 200,
        response_length: 200,
    };

    pub fn from_path(path: &str) -> Result<Self> {
        let mut segments = path.split('/').skip(1);
        let mut next = || {
            segments
                .next()
                .context("the path has fewer than 3 segments")
        };
        let Ok(response_mode) = ResponseMode::from_str(next()?, false) else {
            bail!("the path {path:?} has an unknown response mode");
        };
        Ok(Self {
            response_mode,
            request_length: next()?.parse()?,
            response_length: next()?.parse()?,
        })
    }

    pub const fn with_response_mode(self, response_mode: ResponseMode) -> Self {
        Self {
            response_mode,
            ..self
        }
    }

    pub const fn with_request_length(self, request_length: usize) -> Self {
        Self {
            request_length,
            ..self
        }
    }

    pub const fn with_response_length(self, response_length: usize) -> Self {
        Self {
            response_length,
            ..self
        }
    }

    fn to_path(self) -> String {
        let response_mode = crate::get_value_name(self.response_mode);
        format!(
            "/{response_mode}/{}/{}",
            self.request_length, self.response_length
        )
    }
}

/// How the server responds.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ResponseMode {
    KeepAlive,
    Close,
    /// Delay the response until the client sends `ControlCommand::Release`.
    Hold,
    Chunked,
    Gzip,
    Deflate,
    Brotli,
    Zstd,
    /// Encode with gzip, and then with brotli.
    Stacked,
    /// Accept a JSON request, and return JSON with a `reply` of `response_length` characters.
    Agent,
    /// Return JSON with `notes` of `response_length` bytes that repeat the `Authorization` header.
    Leak,
}
