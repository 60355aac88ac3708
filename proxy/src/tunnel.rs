//! A CONNECT tunnel, from its check to its last line in the log.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::Arc;

use egress_guard::{Connection, Origin};
use serde::Serialize;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::access_log::AccessLogRecord;
use crate::authorization::AuthorizedRequest;
use crate::client_io::close_gracefully;
use crate::error_response::ErrorResponse;
use crate::handshake::{HandshakeError, check_handshake};
use crate::limiter::Permit;
use crate::relay::Relay;
use crate::rules::ActiveRules;
use crate::state::ProxyState;
use crate::tokens::Credentials;

pub(crate) struct Tunnel {
    state: Arc<ProxyState>,
    id: u64,
    tenant: Option<Arc<str>>,
    origin: Origin,
    revocation: RevocationWatcher,
    /// True if a host allowlist admitted the name.
    checks_handshake: bool,
    server: Connection,
    relay: Relay,
    opened_at: Instant,
    close_reason: CloseReason,
    /// The cause, if `close_reason` is `Blocked`.
    close_message: Option<String>,
    _permit: Arc<Permit>,
}

struct RevocationWatcher {
    reloads: watch::Receiver<ActiveRules>,
    credentials: Option<Credentials>,
    peer: Option<IpAddr>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CloseReason {
    /// Both sides finished.
    Closed,
    Broken,
    /// The TLS handshake failed the server name check.
    Blocked,
    Idle,
    LifetimeExceeded,
    Revoked,
    /// The proxy shut down while the tunnel was open.
    Stopped,
}

#[derive(Serialize)]
struct TunnelClosedLine<'a> {
    id: u64,
    tenant: Option<&'a str>,
    origin: &'a Origin,
    end: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<&'a str>,
    elapsed_ms: u128,
    bytes_sent: u64,
    bytes_received: u64,
}

impl Tunnel {
    pub(crate) async fn open(
        mut record: AccessLogRecord,
        authorize: impl FnOnce(&mut AccessLogRecord) -> Result<AuthorizedRequest, ErrorResponse>,
    ) -> Result<Box<Self>, ErrorResponse> {
        let state = record.state.clone();
        // Subscribe before any check, so that a reload during the checks is not missed.
        let reloads = state.rules.subscribe();
        let authorized =
            authorize(&mut record).map_err(|response| record.log_rejection(response))?;
        let connector = authorized.client.connector().without_tls();
        let connector = connector.timeout(state.config.limits.connect_timeout);
        let connected = connector
            .connect_with_receipt(&authorized.target.to_url())
            .await;
        let (server, receipt) = connected.map_err(|error| record.log_error(&error))?;
        record.log_response(200, receipt.outcome, &receipt.hops);
        let origin = authorized.target.origin().clone();
        let is_name = origin.host().parse::<IpAddr>().is_err();
        Ok(Box::new(Self {
            state,
            id: record.id,
            tenant: record.tenant.clone(),
            origin,
            revocation: RevocationWatcher {
                reloads,
                credentials: authorized.credentials,
                peer: receipt.hops.last().and_then(|hop| Some(hop.peer?.ip())),
            },
            checks_handshake: is_name && authorized.client.has_host_allowlist(),
            server,
            relay: Relay::default(),
            opened_at: Instant::now(),
            close_reason: CloseReason::Broken,
            close_message: None,
            _permit: authorized.permit,
        }))
    }

    /// Queues the bytes that the client sent right after the CONNECT request's headers.
    pub(crate) fn queue_early_data(&mut self, bytes: &[u8]) {
        self.relay.upload.queue_unsent(bytes);
    }

    pub(crate) async fn run(&mut self, mut client: TcpStream) {
        // If shutdown drops this task during `relay_until_end`, the log reports `stopped`.
        self.close_reason = CloseReason::Stopped;
        // Every reason but `Closed`, cancellation included, sends the client a TCP reset, so that
        // it cannot mistake a truncated stream for a complete one. `drop` does so for the server.
        client.set_zero_linger().ok();
        self.close_reason = self.relay_until_end(&mut client).await;
        if self.close_reason == CloseReason::Closed {
            SockRef::from(&client).set_linger(None).ok();
            if self.relay.upload.has_broken_pipe() {
                Box::pin(close_gracefully(client)).await;
            }
        }
    }

    /// Returns a reason if the tunnel ends during the handshake.
    async fn relay_handshake(&mut self, client: &mut TcpStream) -> Option<CloseReason> {
        let limits = &self.state.config.limits;
        let check = check_handshake(&self.origin, &mut self.relay, client, &mut self.server);
        let error = tokio::select! {
            biased;
            () = self.revocation.wait_for_revocation(&self.origin) => return Some(CloseReason::Revoked),
            () = sleep(limits.tunnel_timeout) => return Some(CloseReason::LifetimeExceeded),
            () = sleep(limits.idle_timeout) => return Some(CloseReason::Idle),
            result = check => result.err()?,
        };
        Some(match error {
            // A normal close, so that the client receives any TLS alert that the server sent.
            HandshakeError::Io(error) if error.kind() == ErrorKind::UnexpectedEof => {
                CloseReason::Closed
            }
            HandshakeError::Io(_) => CloseReason::Broken,
            error => {
                let message = self.close_message.insert(error.to_string());
                if let Some(on_blocked) = &self.state.on_handshake_blocked {
                    on_blocked(&self.origin, message);
                }
                CloseReason::Blocked
            }
        })
    }

    async fn relay_until_end(&mut self, client: &mut TcpStream) -> CloseReason {
        // Boxed, so that other tunnels do not carry this future.
        if self.checks_handshake
            && let Some(reason) = Box::pin(self.relay_handshake(client)).await
        {
            return reason;
        }
        let limits = &self.state.config.limits;
        let deadline = self.opened_at + limits.tunnel_timeout;
        let mut last_activity = Instant::now();
        loop {
            // Resetting the timer for every byte would be costly. If it fires although bytes were
            // relayed since it was set, the loop sets it again.
            let wake_at = deadline.min(last_activity + limits.idle_timeout);
            let relay = poll_fn(|cx| {
                let before = self.relay.total_bytes();
                let poll = self.relay.poll(cx, client, &mut self.server);
                if self.relay.total_bytes() != before {
                    last_activity = Instant::now();
                }
                poll
            });
            tokio::select! {
                biased;
                () = self.revocation.wait_for_revocation(&self.origin) => return CloseReason::Revoked,
                () = sleep_until(wake_at) => {
                    if wake_at == deadline {
                        return CloseReason::LifetimeExceeded;
                    } else if last_activity + limits.idle_timeout <= wake_at {
                        return CloseReason::Idle;
                    }
                }
                result = relay => return result.map_or(CloseReason::Broken, |()| CloseReason::Closed),
            }
        }
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        if self.close_reason != CloseReason::Closed {
            self.server.reset_on_drop().ok();
        }
        let line = TunnelClosedLine {
            id: self.id,
            tenant: self.tenant.as_deref(),
            origin: &self.origin,
            end: self.close_reason.name(),
            message: self.close_message.as_deref(),
            elapsed_ms: self.opened_at.elapsed().as_millis(),
            bytes_sent: self.relay.upload.byte_count,
            bytes_received: self.relay.download.byte_count,
        };
        self.state.metrics.record_tunnel_close(line.end);
        if let Some(log) = &self.state.log {
            log.write("tunnel_closed", line);
        }
    }
}

impl RevocationWatcher {
    /// Waits for a reload whose rules do not allow the tunnel to `origin`.
    async fn wait_for_revocation(&mut self, origin: &Origin) {
        // The sender is in `ProxyState`, which the tunnel keeps alive.
        while self.reloads.changed().await.is_ok() {
            let rules = self.reloads.borrow_and_update();
            if !rules.allows_tunnel(self.credentials.as_ref(), origin, self.peer) {
                return;
            }
        }
    }
}

impl CloseReason {
    fn name(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Broken => "broken",
            Self::Blocked => "blocked",
            Self::Idle => "idle",
            Self::LifetimeExceeded => "too_old",
            Self::Revoked => "revoked",
            Self::Stopped => "stopped",
        }
    }
}
