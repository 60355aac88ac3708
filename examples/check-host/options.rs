//! The command line.

use std::time::Duration;

use clap::{ArgGroup, Parser};
use egress_guard::Method;

use crate::common;

/// Says whether URLs, hosts or addresses may be called, and why not.
///
/// It resolves and judges, and connects only under --fetch or --http2. With --policy and no
/// target, it validates the policy file.
#[derive(Parser)]
#[command(
    name = "check-host",
    version,
    group = ArgGroup::new("sending").args(["fetch", "http2"]).multiple(true),
    after_help = "Exit status: 2 for bad usage, a bad policy file or a malformed target, else 1 if \
                  something is blocked, else 3 for any other failure, else 0."
)]
pub struct Options {
    /// A URL, host[:port] or IP address; - reads one a line from standard input
    #[arg(value_name = "TARGET", required_unless_present_any = ["list_ranges", "policy"])]
    pub targets: Vec<String>,
    /// Judge as this tenant, under its [tenants.NAME] table in the policy, or else [default_tenant]
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// Use no DNS: a name that no rule refuses gets the outcome `dns`
    #[arg(long, conflicts_with_all = ["fetch", "http2", "dns"])]
    pub offline: bool,
    /// The timeout for each target, such as 600ms or 5s
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// Print the built-in address table
    #[arg(long, conflicts_with = "targets")]
    pub list_ranges: bool,
    #[command(flatten)]
    pub common: common::Common,

    /// Send a request to each target
    #[arg(long, help_heading = "Fetching")]
    pub fetch: bool,
    /// Offer HTTP/2, and show which version the server chooses (implies --fetch)
    #[arg(long, help_heading = "Fetching")]
    pub http2: bool,
    /// The method [default: GET, or POST with --data]
    #[arg(short = 'X', long, requires = "sending", help_heading = "Fetching", value_parser = parse_method)]
    pub method: Option<Method>,
    /// A header, as 'name: value' (repeatable)
    #[arg(short = 'H', long, requires = "sending", help_heading = "Fetching")]
    pub header: Vec<String>,
    /// The request body
    #[arg(
        long,
        value_name = "TEXT",
        requires = "sending",
        help_heading = "Fetching",
        allow_hyphen_values = true
    )]
    pub data: Option<String>,
    /// Follow up to N redirects
    #[arg(
        long,
        value_name = "N",
        requires = "sending",
        help_heading = "Fetching"
    )]
    pub follow: Option<usize>,
    /// Cap the response body [default: 8388608]
    #[arg(
        long,
        value_name = "BYTES",
        requires = "sending",
        help_heading = "Fetching"
    )]
    pub max_body: Option<usize>,
}

fn parse_method(text: &str) -> Result<Method, String> {
    text.to_ascii_uppercase()
        .parse()
        .map_err(|_| "not an HTTP method".to_owned())
}
