use egress_guard::{Client, ClientBuilder, HeaderMap};

use super::daemon::Daemon;
use crate::support::Log;
use crate::support::loopback::{ALLOWED_IP, BLOCKED_IP, BlockedListener, LoopbackFixture, Server};
use crate::support::pki::CertificateAuthority;

/// nginx serving `a.test`, and dnsmasq resolving it.
pub struct NginxFixture {
    pub authority: CertificateAuthority,
    pub nginx: Daemon,
    pub dns: Daemon,
}

impl NginxFixture {
    pub fn new(directives: &str) -> Self {
        let authority = CertificateAuthority::new("test root");
        let records =
            format!("host-record=a.test,{ALLOWED_IP}\nhost-record=internal.test,{BLOCKED_IP}");
        Self {
            nginx: Daemon::start_nginx(&authority, directives),
            dns: Daemon::start_dnsmasq(&records),
            authority,
        }
    }

    pub fn client_builder(&self) -> ClientBuilder {
        Client::builder()
            .policy(LoopbackFixture::create_policy())
            .nameservers([self.dns.address])
            .tls(self.authority.tls_config_builder().build().unwrap())
    }

    /// Fetches `/`, and returns the response headers, which describe the connection.
    pub async fn get(&self, client: &Client) -> HeaderMap {
        let response = client.get(self.nginx.url("/")).send().await.unwrap();
        assert_eq!((response.status().as_u16(), &*response.text()), (200, "ok"));
        response.headers().clone()
    }

    pub fn bind_blocked_listener(&self) -> BlockedListener {
        let (address, accepted) = (self.nginx.address, Log::new());
        Server { address, accepted }.bind_blocked_listener()
    }
}
