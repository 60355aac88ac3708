//! The flags and the text handling that the command-line examples share.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use egress_guard::{Client, ClientBuilder, ErrorKind, IpNet, Policy, TlsConfig, parse_network};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Value, json};

/// Far larger than any real policy file or request body.
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Common {
    /// Print one JSON object per line
    #[arg(long)]
    pub json: bool,
    /// Start from the policy in this TOML file
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Allow a network that is not public (repeatable)
    #[arg(long, value_name = "CIDR", value_parser = parse_network, value_delimiter = ',')]
    allow: Vec<IpNet>,
    /// Deny a network, even if another rule allows it (repeatable)
    #[arg(long, value_name = "CIDR", value_parser = parse_network, value_delimiter = ',')]
    deny: Vec<IpNet>,
    /// Allow http:// as well as https://
    #[arg(long)]
    allow_http: bool,
    /// Also trust the certificates in this PEM file (repeatable)
    #[arg(long, value_name = "FILE")]
    ca: Vec<PathBuf>,
    /// Present the client certificate chain in this PEM file
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// The client certificate's private key, as PEM [default: the --cert file]
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Connect through this proxy, as http://[user:password@]host:port or socks5://...
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    /// Connect directly to these hosts or networks, as a comma-separated list (repeatable)
    #[arg(long, value_name = "HOSTS")]
    proxy_bypass: Vec<String>,
    /// Send host names to the proxy unresolved, so that only it checks their addresses
    #[arg(long, requires = "proxy")]
    trust_proxy_to_check_addresses: bool,
    /// Query this nameserver, as IP or IP:PORT, instead of the system's (repeatable)
    #[arg(long, value_name = "ADDR", value_parser = parse_nameserver)]
    dns: Vec<SocketAddr>,
}

impl Common {
    pub fn client(&self) -> Result<ClientBuilder, String> {
        let mut builder = Client::builder()
            .policy(self.build_policy()?)
            .tls(self.build_tls_config()?);
        if let Some(url) = &self.proxy {
            builder = builder.proxy(url).proxy_bypass(&self.proxy_bypass);
        }
        if self.trust_proxy_to_check_addresses {
            builder = builder.trust_proxy_to_check_addresses();
        }
        if !self.dns.is_empty() {
            builder = builder.nameservers(self.dns.clone());
        }
        Ok(builder)
    }

    /// Prints an object as one line of JSON, or as text with one line for each field that is set.
    #[allow(dead_code, reason = "check-host has output of its own")]
    pub fn print_object(&self, object: &Value) {
        let mut fields: Vec<_> = object.as_object().into_iter().flatten().collect();
        fields.sort_by_key(|(name, _)| (*name != "outcome", *name != "message", *name != "reply"));
        let lines = fields.into_iter().filter_map(|(name, value)| match value {
            Value::Null => None,
            Value::Array(items) if items.is_empty() => None,
            Value::String(text) if text.is_empty() => None,
            Value::String(text) => Some(format!("{name}: {}\n", text.replace('\n', "\n  "))),
            _ => Some(format!("{name}: {value}\n")),
        });
        let text = match self.json {
            true => format!("{object}\n"),
            false => to_printable_text(&lines.collect::<String>()),
        };
        // Unlike `print!`, this does not panic if stdout is a closed pipe.
        io::stdout().write_all(text.as_bytes()).ok();
    }

    fn build_tls_config(&self) -> Result<TlsConfig, String> {
        let mut tls = TlsConfig::builder();
        for path in &self.ca {
            let pem = read_file(path)?;
            // Parse each file separately first, so that an error can name the file.
            let file_config = TlsConfig::builder().add_roots_pem(&pem).build();
            file_config.map_err(|error| format_file_error(path, error))?;
            tls = tls.add_roots_pem(pem);
        }
        let Some(cert) = &self.cert else {
            return tls.build().map_err(|error| error.to_string());
        };
        let key = self.key.as_ref().unwrap_or(cert);
        let tls = tls.client_certificate_pem(read_file(cert)?, read_file(key)?);
        tls.build().map_err(|error| {
            format_file_error(cert, format!("with the key in {}: {error}", key.display()))
        })
    }

    fn build_policy(&self) -> Result<Policy, String> {
        let mut policy = match &self.policy {
            Some(path) => load_policy(path)?,
            None => Policy::default(),
        };
        policy = self.allow.iter().copied().fold(policy, Policy::allow);
        policy = self.deny.iter().copied().fold(policy, Policy::deny);
        Ok(match self.allow_http {
            true => policy.allow_http(),
            false => policy,
        })
    }
}

/// An empty file is an error, because a failed write or a failed command in a pipe produces one.
fn load_policy(path: &Path) -> Result<Policy, String> {
    let text = read_file(path)?;
    if text.trim().is_empty() {
        let problem = "the policy file is empty: for the default policy, write `version = 1`";
        return Err(format_file_error(path, problem));
    }
    toml::from_str(&text).map_err(|error| format_file_error(path, error))
}

/// The line to print when a flag, file or variable could not be used, and nothing was sent.
#[allow(dead_code, reason = "check-host has output of its own")]
pub fn describe_invalid_input(error: &(dyn Error + 'static)) -> Value {
    let kind = error.downcast_ref().map(egress_guard::Error::kind);
    json!({"outcome": kind.unwrap_or(ErrorKind::InvalidRequest), "message": error.to_string()})
}

/// Decodes `bytes` as UTF-8, or as the encoding that a byte order mark specifies.
pub fn decode(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true)
        .build(bytes)
}

pub fn read_file(path: &Path) -> Result<String, String> {
    let file = File::open(path).map_err(|error| format_file_error(path, error))?;
    let text = io::read_to_string(decode(file).take(MAX_FILE_BYTES + 1));
    match text.map_err(|error| format_file_error(path, error))? {
        text if text.len() as u64 > MAX_FILE_BYTES => {
            Err(format_file_error(path, "larger than 16 MiB"))
        }
        text => Ok(text),
    }
}

pub fn format_file_error(path: &Path, error: impl std::fmt::Display) -> String {
    to_printable_text(&format!("{}: {error}", path.display()))
}

/// Escapes terminal control characters, apart from line breaks.
pub fn to_printable_text(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        let is_bidi_control =
            matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match (character.is_control() && character != '\n') || is_bidi_control {
            true => escaped.extend(character.escape_default()),
            false => escaped.push(character),
        }
    }
    escaped
}

fn parse_nameserver(text: &str) -> Result<SocketAddr, &'static str> {
    let with_default_port = |_| text.parse().map(|address: IpAddr| (address, 53).into());
    text.parse()
        .or_else(with_default_port)
        .map_err(|_| "expected an IP address, with a port if it is not 53")
}
