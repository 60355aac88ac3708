//! The server process: TLS, DNS and a proxy, all on loopback.

use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::{env, fs, process, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::net::{TcpListener, TcpSocket, UdpSocket};

use crate::system;

mod certificates;
mod codings;
mod dns;
mod https;
mod latency;
mod proxy;
mod session;

pub use certificates::Chain;
pub use session::{ControlCommand, ServerCounters, Session, SessionConfig};

/// A running server process, which ends with this value or with its parent.
pub struct Server {
    pub endpoints: Endpoints,
    child: Child,
    _roots: NamedTempFile,
}

impl Server {
    pub fn start() -> Result<Self> {
        let roots = NamedTempFile::new()?;
        let mut child = Command::new(env::current_exe()?)
            .arg("serve")
            .arg(roots.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;

        let mut line = String::new();
        BufReader::new(
            child
                .stdout
                .take()
                .context("the server's stdout is not piped")?,
        )
        .read_line(&mut line)?;
        Ok(Self {
            endpoints: serde_json::from_str(&line).context("the server did not start")?,
            child,
            _roots: roots,
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes the child's standard input, which is its signal to exit.
        let _ = self.child.wait();
    }
}

/// The addresses and root certificates of the servers.
#[derive(Clone, Deserialize, Serialize)]
pub struct Endpoints {
    pub dns: SocketAddr,
    /// A PEM file with the roots of both chains.
    pub roots: PathBuf,
    control: SocketAddr,
}

/// The server process's `main`.
pub fn serve(roots: PathBuf) -> Result<()> {
    system::pin_server()?;
    thread::spawn(|| {
        // The pipe closes however the parent ends.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0);
    });

    let identities = Arc::new(certificates::ServerIdentities::generate()?);
    fs::write(&roots, identities.roots_pem())?;

    system::RuntimeFlavor::CurrentThread
        .build_runtime()?
        .block_on(async {
            let control = bind_listener()?;
            let socket = UdpSocket::bind(ANY_LOOPBACK_PORT).await?;
            let endpoints = Endpoints {
                dns: socket.local_addr()?,
                roots,
                control: control.local_addr()?,
            };
            tokio::spawn(dns::serve(socket));
            println!("{}", serde_json::to_string(&endpoints)?);

            loop {
                let (stream, _) = control.accept().await?;
                tokio::spawn(session::serve(stream, identities.clone()));
            }
        })
}

fn bind_listener() -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(ANY_LOOPBACK_PORT)?;
    // A burst of connections must not overflow the queue and wait for a retransmit.
    socket.listen(4096)
}

/// Every name directly under this domain resolves to the server and matches its certificates.
pub const DOMAIN: &str = "bench.test";

const ANY_LOOPBACK_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
