//! The clients under comparison, and the settings that they share.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};

use crate::exchange::Exchange;
use crate::payload::KB;
use crate::workload::{Metric, Workload};

pub mod egress_guard;
pub mod floor;
mod hickory;
#[cfg(feature = "pingora")]
pub mod pingora;
pub mod reqwest;
pub mod ssrf_guard;
pub mod ureq;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, ValueEnum)]
pub enum ClientKind {
    /// The public API with default settings
    EgressGuard,
    /// With a guarding resolver, URL check, timeout and capped read
    Reqwest,
    /// The same, with a large session cache and fewer socket options
    ReqwestTuned,
    /// A guard over reqwest that checks every request and keeps no connection
    SsrfGuard,
    /// pingora-core's connector, with no DNS or guard; needs `--features pingora`
    Pingora,
    /// A blocking client, with no DNS or guard
    Ureq,
    /// Prebuilt bytes over tokio-rustls: no HTTP library, DNS or guard
    Floor,
}

impl ClientKind {
    /// Whether this is one of the two clients whose ratio is compared with the targets.
    pub fn has_targets(self) -> bool {
        matches!(self, Self::EgressGuard | Self::Reqwest)
    }

    pub fn can_run(self, workload: Workload) -> bool {
        match (self, workload.metric()) {
            _ if self.has_targets() => true,
            _ if workload.session_config().is_http2 => false,
            (_, Metric::Burst) => false,
            // These run in real time, so each further client would add their full duration.
            (_, Metric::Paced | Metric::Replay) => false,
            // It has no idle connections to measure.
            (Self::SsrfGuard, Metric::Idle) => false,
            (Self::Pingora, _) if !cfg!(feature = "pingora") => false,
            (Self::Pingora | Self::Ureq, metric) => {
                matches!(metric, Metric::Cpu { host_count: 1, .. })
            }
            _ => true,
        }
    }
}

/// A client under measurement. Static dispatch keeps each future at its own size.
pub trait Sender: Send + Sync + 'static {
    /// Whether `send` blocks, so that each in-flight request needs a thread.
    const IS_BLOCKING: bool = false;

    /// Sends the request, reads the whole response and verifies it.
    fn send(&self, exchange: &Exchange) -> impl Future<Output = Result<()>> + Send;
}

/// TLS with a session cache that holds every host.
fn build_tls_config_with_resumption(roots: &Path) -> Result<ClientConfig> {
    let mut store = RootCertStore::empty();
    for root in CertificateDer::pem_file_iter(roots)? {
        store.add(root?)?;
    }

    let mut config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(store)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    // rustls divides this by its eight tickets a name.
    config.resumption = Resumption::in_memory_sessions(4096 * 8);
    Ok(config)
}

// egress-guard's defaults, which the peers are given.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BODY_BYTES: usize = 8 * KB * KB;
