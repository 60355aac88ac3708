//! The command line, and its conversion to settings.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use egress_guard::{Client, ClientBuilder, IpNet, Target, parse_network};
use egress_guard_proxy::{Config, Rules};

use crate::files;

/// An HTTP proxy that blocks private, loopback, link-local and cloud metadata addresses.
///
/// It logs one JSON object per line to standard output. SIGHUP reloads the policies and tokens.
/// SIGTERM lets open tunnels and requests finish, and then exits.
#[derive(clap::Parser)]
#[command(version, args_conflicts_with_subcommands = true, after_help = CLIENT_SETUP)]
pub struct Flags {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Listen on this address. Any address but loopback needs --tokens or --allow-clients
    #[arg(long, value_name = "ADDR", default_value_t = Config::default().listen, value_parser = parse_address)]
    listen: SocketAddr,
    /// Serve /healthz and /metrics on this address
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    admin: Option<SocketAddr>,
    /// Require one of the tokens in this file
    #[arg(long, value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Serve only clients in this network (repeatable)
    #[arg(long, value_name = "CIDR", value_parser = parse_network, value_delimiter = ',')]
    allow_clients: Vec<IpNet>,
    /// Check the flags and files, and exit
    #[arg(long)]
    pub check: bool,

    /// How long open tunnels and requests may continue after SIGTERM
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, default_value = "25s", help_heading = "Limits")]
    pub shutdown_timeout: Duration,
    #[command(flatten)]
    traffic: TrafficFlags,
}

// The flags that `run` shares with the server. A doc comment here would replace their help text.
#[derive(clap::Args)]
pub struct TrafficFlags {
    /// Enforce the policy in this TOML file [default: https to public addresses]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Log what the policy in this file would block, without enforcing it
    #[arg(long, value_name = "FILE")]
    report_only: Option<PathBuf>,

    /// Also trust the certificates in this PEM file, for forwarded https:// URLs (repeatable)
    #[arg(long, value_name = "FILE", help_heading = "Outbound connections")]
    ca: Vec<PathBuf>,
    /// Query this nameserver, as IP or IP:PORT, instead of the system's (repeatable)
    #[arg(long, value_name = "ADDR", value_parser = parse_nameserver, help_heading = "Outbound connections")]
    dns: Vec<SocketAddr>,
    /// Connect from this source address (once for IPv4 and once for IPv6)
    #[arg(long, value_name = "IP", help_heading = "Outbound connections")]
    local_address: Vec<IpAddr>,
    /// Connect through this upstream proxy, as http://user:password@host:port or socks5://...
    #[arg(long, value_name = "URL", help_heading = "Outbound connections")]
    #[arg(env = "EGRESS_GUARD_UPSTREAM", hide_env_values = true)]
    proxy: Option<String>,
    /// Skip the upstream proxy for these hosts, separated by commas (repeatable)
    #[arg(
        long,
        value_name = "HOSTS",
        requires = "proxy",
        help_heading = "Outbound connections"
    )]
    proxy_bypass: Vec<String>,
    /// Send names to the upstream proxy unresolved, so that only it checks their addresses
    #[arg(long, requires = "proxy", help_heading = "Outbound connections")]
    trust_proxy_to_check_addresses: bool,

    /// Maximum open tunnels and forwarded requests, up to what the file descriptor limit allows
    /// [default: based on that limit]
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = "Limits")]
    max_connections: Option<usize>,
    /// Maximum open tunnels for one tenant [default: a share of --max-connections]
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = "Limits")]
    max_tunnels_per_tenant: Option<usize>,
    /// Maximum open forwarded requests for one tenant [default: the same share as for tunnels]
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = "Limits")]
    max_requests_per_tenant: Option<usize>,
    /// Maximum size of a request line and its headers [default: 65536]
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = "Limits")]
    max_head_bytes: Option<usize>,
    /// Maximum size of a forwarded request's body
    #[arg(long, value_name = "N", default_value_t = 1 << 30, help_heading = "Limits")]
    max_request_bytes: usize,
    /// Maximum size of a forwarded response's body
    #[arg(long, value_name = "N", default_value_t = 1 << 30, help_heading = "Limits")]
    max_response_bytes: usize,
    /// Time for a client to send its request line and headers [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, help_heading = "Limits")]
    head_timeout: Option<Duration>,
    /// Time to resolve the name and connect, for a tunnel, and for a forwarded request to wait for
    /// a socket or a DNS lookup [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, help_heading = "Limits")]
    connect_timeout: Option<Duration>,
    /// How long a tunnel, a request or a keep-alive connection may be idle [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, help_heading = "Limits")]
    idle_timeout: Option<Duration>,
    /// How long a tunnel may stay open [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, help_heading = "Limits")]
    tunnel_timeout: Option<Duration>,
    /// Total time for a forwarded request, up to the last byte of the response
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, default_value = "10m", help_heading = "Limits")]
    request_timeout: Duration,
}

#[derive(clap::Args)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct RunFlags {
    /// Apply this tenant's table in the policy
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// Append the JSON log to this file
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// Do not report blocked destinations on standard error
    #[arg(long)]
    pub quiet: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub traffic: TrafficFlags,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token. Prints the token file's line to standard output, and the token to standard
    /// error
    Token {
        /// The tenant that gets the token
        tenant: String,
    },
    /// Run a command so that it can reach only what the policy allows (Linux only)
    ///
    /// The exit status is the command's, or 125 if `run` itself fails, 126 if the command cannot be
    /// executed, and 127 if it is not found.
    Run(Box<RunFlags>),
    /// The process that `run` spawns to create the namespaces
    #[command(hide = true)]
    RunHelper {
        #[arg(long)]
        port: Vec<u16>,
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
}

impl Flags {
    pub fn build_config(&self) -> Config {
        let mut config = self.traffic.build_config();
        (config.listen, config.admin) = (self.listen, self.admin);
        config.client_networks = self.allow_clients.clone();
        config
    }

    pub fn build_client(&self) -> Result<ClientBuilder, String> {
        if (self.traffic.proxy.as_ref()).is_some_and(|url| self.is_own_listener(url)) {
            return Err("--proxy names this proxy's own address".to_owned());
        }
        self.traffic.build_client()
    }

    /// Reads the policy files and the token file, at startup and on each reload.
    pub fn load_rules(&self) -> Result<Rules, String> {
        let mut rules = self.traffic.load_rules()?;
        rules.tokens = self.tokens.as_deref().map(files::load_tokens).transpose()?;
        Ok(rules)
    }

    /// Whether `url` is one of this proxy's own listeners, as far as is known without DNS.
    fn is_own_listener(&self, url: &str) -> bool {
        let Ok(target) = Target::parse(url) else {
            return false;
        };
        let address = match target.origin().host() {
            "localhost" => Ok(IpAddr::from([127, 0, 0, 1])),
            host => host.parse(),
        };
        let reaches = |listener: SocketAddr, ip: IpAddr| {
            listener.port() == target.origin().port()
                && (listener.ip() == ip || listener.ip().is_unspecified() && ip.is_loopback())
        };
        let mut listeners = self.admin.into_iter().chain([self.listen]);
        address.is_ok_and(|ip| listeners.any(|listener| reaches(listener, ip)))
    }
}

impl TrafficFlags {
    pub fn build_config(&self) -> Config {
        let mut config = Config::default();
        let limits = &mut config.limits;
        limits.max_connections = self.max_connections.unwrap_or(limits.max_connections);
        limits.max_tunnels_per_tenant = self.max_tunnels_per_tenant;
        limits.max_requests_per_tenant = self.max_requests_per_tenant;
        limits.max_head_bytes = self.max_head_bytes.unwrap_or(limits.max_head_bytes);
        limits.max_response_bytes = Some(self.max_response_bytes);
        limits.head_timeout = self.head_timeout.unwrap_or(limits.head_timeout);
        limits.connect_timeout = self.connect_timeout.unwrap_or(limits.connect_timeout);
        limits.idle_timeout = self.idle_timeout.unwrap_or(limits.idle_timeout);
        limits.tunnel_timeout = self.tunnel_timeout.unwrap_or(limits.tunnel_timeout);
        limits.request_timeout = Some(self.request_timeout);
        config
    }

    pub fn build_client(&self) -> Result<ClientBuilder, String> {
        let limits = self.build_config().limits;
        let max_connections =
            (limits.max_connections).min(Config::default().limits.max_connections);
        let mut client = Client::builder()
            .tls(files::load_tls_config(&self.ca)?)
            .queue_timeout(limits.connect_timeout)
            .read_timeout(limits.idle_timeout)
            .max_request_bytes(self.max_request_bytes)
            // Idle connections are not closed when `accept` runs out of descriptors, so the pool
            // may use only those that `max_connections` leaves spare.
            .pool_max_idle(max_connections.div_ceil(7));
        if !self.dns.is_empty() {
            client = client.nameservers(self.dns.clone());
        }
        for &address in &self.local_address {
            client = client.local_address(address);
        }
        if let Some(url) = &self.proxy {
            client = client.proxy(url).proxy_bypass(&self.proxy_bypass);
        }
        if self.trust_proxy_to_check_addresses {
            client = client.trust_proxy_to_check_addresses();
        }
        Ok(client)
    }

    pub fn load_rules(&self) -> Result<Rules, String> {
        let policy = |path: &Option<PathBuf>| path.as_deref().map(files::load_policy).transpose();
        let mut rules = Rules::default();
        rules.policy = policy(&self.policy)?.unwrap_or_default();
        rules.report_only = policy(&self.report_only)?;
        Ok(rules)
    }
}

/// Call this before `build_config`, because the default for `--max-connections` depends on it.
pub fn raise_descriptor_limit() {
    rlimit::increase_nofile_limit(1 << 20).ok();
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    (text.parse())
        .map_err(|_| "write an IP address and a port, such as 127.0.0.1:4750 or [::1]:4750")
}

fn parse_nameserver(text: &str) -> Result<SocketAddr, &'static str> {
    let on_port_53 = |_| text.parse().map(|address: IpAddr| (address, 53).into());
    (text.parse().or_else(on_port_53)).map_err(|_| "write an IP address, with a port if not 53")
}

fn parse_count(text: &str) -> Result<usize, &'static str> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or("write a whole number above zero")
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text)
        .ok()
        .filter(|time| !time.is_zero());
    time.ok_or("write a time above zero with its unit, such as 500ms, 30s or 2h")
}

const CLIENT_SETUP: &str = "\
Set all of these variables for a client, or some of its requests will bypass the proxy:

  proxy=http://127.0.0.1:4750
  export http_proxy=$proxy https_proxy=$proxy ftp_proxy=$proxy all_proxy=$proxy no_proxy=
  export HTTP_PROXY=$proxy HTTPS_PROXY=$proxy FTP_PROXY=$proxy ALL_PROXY=$proxy NO_PROXY=
  export NODE_USE_ENV_PROXY=1

Start Chromium with these arguments:

  --proxy-server=$proxy '--proxy-bypass-list=<-loopback>'
  --webrtc-ip-handling-policy=disable_non_proxied_udp";
