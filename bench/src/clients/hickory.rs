//! The caching resolver that the peers are given.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;

/// Queries one nameserver for A and AAAA records, and never reads the system configuration.
#[derive(Clone)]
pub struct HickoryResolver {
    resolver: Arc<TokioResolver>,
}

impl HickoryResolver {
    pub fn new(nameserver: SocketAddr) -> Result<Self> {
        let mut server = NameServerConfig::udp(nameserver.ip());
        for connection in &mut server.connections {
            connection.port = nameserver.port();
        }

        let config = ResolverConfig::from_name_servers(vec![server]);
        let mut builder =
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        builder.options_mut().use_hosts_file = ResolveHosts::Never;
        Ok(Self {
            resolver: builder.build()?.into(),
        })
    }

    pub async fn lookup(&self, host: &str) -> Result<Vec<IpAddr>> {
        Ok(self.resolver.lookup_ip(host).await?.iter().collect())
    }
}
