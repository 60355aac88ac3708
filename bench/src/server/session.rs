//! One sample's mock server, and both ends of its control connection.
//!
//! Each sample gets a new port, so the counters and closing sockets of an earlier sample do not
//! affect it.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use super::certificates::{Chain, ServerIdentities};
use super::https::MockServer;
use super::{Endpoints, bind_listener, dns, proxy};

/// The client's end. The mock server stops listening when this is dropped.
pub struct Session {
    pub server_address: SocketAddr,
    pub proxy: SocketAddr,
    control: BufReader<TcpStream>,
}

impl Session {
    pub fn open(endpoints: &Endpoints, session_config: SessionConfig) -> Result<Self> {
        let mut control = BufReader::new(TcpStream::connect(endpoints.control)?);
        let (server_address, proxy) = send_and_receive(&mut control, &session_config)?;
        Ok(Self {
            server_address,
            proxy,
            control,
        })
    }

    /// Executes `command`, and returns the counters as they were just before it.
    pub fn send_command(&mut self, command: ControlCommand) -> Result<ServerCounters> {
        send_and_receive(&mut self.control, &command)
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct SessionConfig {
    pub chain: Chain,
    /// Session tickets sent after each handshake.
    pub tickets: usize,
    /// The delay added to each round trip, those of the handshakes included.
    pub round_trip: Option<Duration>,
    /// Whether each host's idle timeout and TLS resumption follow [`crate::model::HostProfile`].
    /// Otherwise all hosts resume, and none closes an idle connection.
    pub uses_host_profiles: bool,
    /// Whether the server offers only HTTP/2. Otherwise it offers only HTTP/1.1.
    pub is_http2: bool,
}

impl SessionConfig {
    /// Two tickets are what rustls and OpenSSL send by default.
    pub const DEFAULT: Self = Self {
        chain: Chain::P384,
        tickets: 2,
        round_trip: None,
        uses_host_profiles: false,
        is_http2: false,
    };
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum ControlCommand {
    Report,
    /// Reset the totals to zero, except `open` and `held`.
    Reset,
    /// Respond to the held requests.
    Release,
}

/// The server's request, connection and DNS counters.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct ServerCounters {
    pub requests: u64,
    pub connections: u64,
    pub resumed: u64,
    pub dns_queries: u64,
    /// The key-exchange groups of all handshakes, those before a reset included.
    pub groups: BTreeSet<String>,
    /// Connections open now.
    pub open: usize,
    /// Requests waiting for [`ControlCommand::Release`] now.
    pub held: usize,
}

/// The server's end.
pub async fn serve(
    mut stream: tokio::net::TcpStream,
    identities: Arc<ServerIdentities>,
) -> Result<()> {
    let (reader, mut writer) = stream.split();
    let mut lines = tokio::io::BufReader::new(reader).lines();
    let session_config: SessionConfig = serde_json::from_str(
        &lines
            .next_line()
            .await?
            .context("the client sent no `SessionConfig`")?,
    )?;

    let server = Arc::new(MockServer::new(
        identities.config(session_config.chain),
        session_config,
    ));
    let (server_listener, proxy_listener) = (bind_listener()?, bind_listener()?);
    let addresses = (server_listener.local_addr()?, proxy_listener.local_addr()?);

    let mut listeners = JoinSet::new();
    listeners.spawn(server.clone().serve(server_listener));
    listeners.spawn(proxy::serve(proxy_listener, addresses.0));
    writer.write_all(&encode_json_line(&addresses)?).await?;

    while let Some(line) = lines.next_line().await? {
        server.lock_counters().dns_queries += dns::take_query_count();
        let counters = server.lock_counters().clone();
        match serde_json::from_str(&line)? {
            ControlCommand::Report => {}
            ControlCommand::Reset => server.reset(),
            ControlCommand::Release => server.release(),
        }
        writer.write_all(&encode_json_line(&counters)?).await?;
    }
    Ok(())
}

fn send_and_receive<T: DeserializeOwned>(
    control: &mut BufReader<TcpStream>,
    message: &impl Serialize,
) -> Result<T> {
    control.get_mut().write_all(&encode_json_line(message)?)?;
    let mut response_line = String::new();
    control.read_line(&mut response_line)?;
    serde_json::from_str(&response_line).context("the server closed the control connection")
}

fn encode_json_line(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
