use std::fmt;
use std::net::Ipv4Addr;

use egress_guard::Client;

use crate::config::{Config, SetupError};
use crate::rules::Rules;
use crate::server::Server;
use crate::tokens::Token;

/// A proxy on a loopback port that sends everything through one [`Client`] handle.
///
/// The handle's policy, tenant and observer apply to all traffic. Its deadline and size caps apply
/// only to forwarded requests. A tunnel is checked only when it opens, so replacing the handle's
/// policy does not close it. Dropping the proxy closes its port and every connection.
///
/// ```no_run
/// # async fn example(client: egress_guard::Client) -> Result<(), Box<dyn std::error::Error>> {
/// let proxy = egress_guard_proxy::LocalProxy::start(&client.tenant("acme"))?;
///
/// // For an SDK that takes only a `reqwest::Client`:
/// let guarded = reqwest::Client::builder().proxy(reqwest::Proxy::all(proxy.url())?).build()?;
///
/// // For a subprocess:
/// let mut git = std::process::Command::new("git");
/// git.envs(proxy.env()).args(["ls-remote", "https://git.example.com/app.git"]);
/// # Ok(()) }
/// ```
pub struct LocalProxy {
    server: Server,
    url: String,
}

impl LocalProxy {
    /// Starts serving on the current tokio runtime, and panics if there is none.
    pub fn start(client: &Client) -> Result<Self, SetupError> {
        let token = Token::new()?;
        let tokens = token.line(USER).and_then(|line| line.parse());
        let rules = Rules {
            tokens: Some(tokens.expect("the user is a valid name")),
            ..Rules::default()
        };
        let config = Config {
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            ..Config::default()
        };
        let server = Server::start_with_client(config, client.clone(), None, rules, None)?;
        let url = format!("http://{USER}:{}@{}", token.secret(), server.address());
        Ok(Self { server, url })
    }

    /// The proxy's URL. It holds a token that works for this proxy alone, so keep it out of logs.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The environment variables that send a subprocess through the proxy.
    ///
    /// They also empty `NO_PROXY`, since a host that is listed there would skip the check.
    pub fn env(&self) -> impl Iterator<Item = (&'static str, &str)> {
        list_proxy_variables(self.url(), "")
    }

    /// The command-line arguments that send Chromium through the proxy. Without them it connects
    /// directly to loopback and link-local addresses, and sends WebRTC traffic over UDP.
    ///
    /// Chromium takes no credentials on its command line. Give the user name and the password in
    /// [`Self::url`] to the library that drives it.
    pub fn chromium_args(&self) -> impl Iterator<Item = String> {
        [
            format!("--proxy-server=http://{}", self.server.address()),
            "--proxy-bypass-list=<-loopback>".to_owned(),
            "--webrtc-ip-handling-policy=disable_non_proxied_udp".to_owned(),
        ]
        .into_iter()
    }
}

impl fmt::Debug for LocalProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalProxy")
            .field("address", &self.server.address())
            .finish_non_exhaustive()
    }
}

pub(crate) fn list_proxy_variables<'a>(
    url: &'a str,
    no_proxy: &'a str,
) -> impl Iterator<Item = (&'static str, &'a str)> {
    [
        ("http_proxy", url),
        ("HTTP_PROXY", url),
        ("https_proxy", url),
        ("HTTPS_PROXY", url),
        ("ftp_proxy", url),
        ("FTP_PROXY", url),
        ("all_proxy", url),
        ("ALL_PROXY", url),
        ("no_proxy", no_proxy),
        ("NO_PROXY", no_proxy),
        ("NODE_USE_ENV_PROXY", "1"),
    ]
    .into_iter()
}

const USER: &str = "local";
