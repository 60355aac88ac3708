use std::net::SocketAddr;

use bytes::Bytes;
use futures_util::future::try_join;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, StatusCode};
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
#[cfg(feature = "socks")]
use {percent_encoding::percent_decode_str, tokio_socks::tcp::Socks5Stream, url::Url};

use super::error::DialError;
use super::socket::Socket;
use crate::runtime::{BoxError, ConfigError};
use crate::url::{Origin, Target};

/// The upstream proxy, and how to ask it for a tunnel.
pub(crate) struct UpstreamProxy {
    origin: Origin,
    protocol: ProxyProtocol,
    /// Its URL says `socks5h`, which asks for names to be resolved by the proxy.
    expects_names: bool,
}

impl UpstreamProxy {
    pub(crate) fn new(url: &str) -> Result<Self, ConfigError> {
        let scheme = url.trim_start().split_once("://").unwrap_or_default().0;
        let proxy = match &*scheme.to_ascii_lowercase() {
            "http" => Self::parse_http(url),
            #[cfg(feature = "socks")]
            "socks5" | "socks5h" => Self::parse_socks(url),
            #[cfg(not(feature = "socks"))]
            "socks5" | "socks5h" => Err("SOCKS5 requires egress-guard's feature `socks`".into()),
            _ => Err("it must start with http:// or socks5://".into()),
        };
        proxy.map_err(|reason| {
            let reason = format!("not a URL such as http://proxy.example:3128: {reason}");
            ConfigError::setting("proxy", reason)
        })
    }

    pub(crate) fn expects_names(&self) -> bool {
        self.expects_names
    }

    pub(super) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Asks the proxy on `socket` for a tunnel to `address`.
    pub(super) async fn tunnel_to_address(
        &self,
        socket: Socket,
        address: SocketAddr,
    ) -> Result<Socket, DialError> {
        self.open_tunnel(socket, &address.to_string()).await
    }

    /// Asks the proxy on `socket` to resolve the name of `origin` itself, and for a tunnel to it.
    pub(super) async fn tunnel_to_name(
        &self,
        socket: Socket,
        origin: &Origin,
    ) -> Result<Socket, DialError> {
        let name = format!("{}:{}", origin.host(), origin.port());
        let tunnel = self.open_tunnel(socket, &name).await;
        tunnel.map_err(|error| DialError::ProxyByName(Box::new(error)))
    }

    async fn open_tunnel(&self, socket: Socket, target: &str) -> Result<Socket, DialError> {
        match &self.protocol {
            ProxyProtocol::Http(credentials) => {
                send_http_connect(socket, target, credentials.as_ref()).await
            }
            #[cfg(feature = "socks")]
            ProxyProtocol::Socks(credentials) => {
                let tunnel = match credentials {
                    None => Socks5Stream::connect_with_socket(socket, target).await,
                    Some((user, password)) => {
                        Socks5Stream::connect_with_password_and_socket(
                            socket, target, user, password,
                        )
                        .await
                    }
                };
                Ok(tunnel.map_err(DialError::from_socks)?.into_inner())
            }
        }
    }

    fn parse_http(url: &str) -> Result<Self, BoxError> {
        let url = Target::parse_url(url)?;
        if url.path_and_query() != "/" {
            return Err(HAS_PATH.into());
        }
        Ok(Self {
            origin: url.origin().clone(),
            protocol: ProxyProtocol::Http(url.credentials().cloned()),
            expects_names: false,
        })
    }

    #[cfg(feature = "socks")]
    fn parse_socks(url: &str) -> Result<Self, BoxError> {
        let url = Url::parse(url)?;
        if !matches!(url.path(), "" | "/") || url.query().is_some() {
            return Err(HAS_PATH.into());
        }
        let credentials = match (url.username(), url.password().unwrap_or_default()) {
            ("", "") => None,
            (user, password) => Some((
                decode_socks_credential(user)?,
                decode_socks_credential(password)?,
            )),
        };
        let host = url.host_str().unwrap_or_default();
        let port = url.port().unwrap_or(DEFAULT_SOCKS_PORT);
        Ok(Self {
            origin: Origin::parse(false, &format!("{host}:{port}"))?,
            protocol: ProxyProtocol::Socks(credentials),
            expects_names: url.scheme() == "socks5h",
        })
    }
}

enum ProxyProtocol {
    /// With the value of `Proxy-Authorization`.
    Http(Option<HeaderValue>),
    /// With the user and the password.
    #[cfg(feature = "socks")]
    Socks(Option<(String, String)>),
}

async fn send_http_connect(
    socket: Socket,
    authority: &str,
    credentials: Option<&HeaderValue>,
) -> Result<Socket, DialError> {
    let mut request = http::Request::connect(authority).header(HOST, authority);
    if let Some(credentials) = credentials {
        request = request.header(PROXY_AUTHORIZATION, credentials);
    }
    let request = request.body(Empty::<Bytes>::new());
    let request = request.expect("a parsed host and a port are a valid authority");
    let unusual_port = request.uri().port_u16().filter(|&port| port != 443);

    let (reader, writer) = tokio::io::split(socket);
    let socket = tokio::io::join(reader.take(MAX_RESPONSE_BYTES), writer);
    let to_invalid_response = |_| DialError::InvalidProxyResponse;
    let (mut sender, connection) = http1::handshake(TokioIo::new(socket))
        .await
        .map_err(to_invalid_response)?;
    let accepted = async {
        let response = sender
            .send_request(request)
            .await
            .map_err(to_invalid_response)?;
        match (response.status(), unusual_port) {
            (status, _) if status.is_success() => Ok(()),
            (StatusCode::FORBIDDEN, Some(port)) => Err(DialError::ProxyRefusedPort(port)),
            (status, _) => Err(DialError::ProxyRefused(status)),
        }
    };
    // An error here can be ignored: `accepted` reports it too, or the proxy's earlier refusal.
    let parts = async { Ok(connection.without_shutdown().await.ok()) };
    match try_join(accepted, parts).await? {
        ((), Some(parts)) if parts.read_buf.is_empty() => {
            let (reader, writer) = parts.io.into_inner().into_inner();
            Ok(reader.into_inner().unsplit(writer))
        }
        _ => Err(DialError::InvalidProxyResponse),
    }
}

/// Decodes a user or a password, whose length RFC 1929 limits.
#[cfg(feature = "socks")]
fn decode_socks_credential(encoded: &str) -> Result<String, &'static str> {
    match percent_decode_str(encoded).decode_utf8() {
        Ok(text) if (1..=255).contains(&text.len()) => Ok(text.into_owned()),
        _ => Err("a SOCKS5 user and password must each be 1 to 255 bytes of UTF-8"),
    }
}

const MAX_RESPONSE_BYTES: u64 = 64 * 1024;
#[cfg(feature = "socks")]
const DEFAULT_SOCKS_PORT: u16 = 1080;
const HAS_PATH: &str = "it must have no path or query";
