//! Measures egress-guard against its peers, with servers of its own on loopback.
//!
//! The binary runs as three kinds of process: the [`suite`] that the user starts, the [`server`],
//! and a new [`sampling`] process for every sample.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum};

use crate::clients::ClientKind;
use crate::sampling::SampleJob;
use crate::server::Server;
use crate::system::RuntimeFlavor;
use crate::wide::OperationJob;
use crate::workload::Workload;

mod child;
mod clients;
mod exchange;
mod model;
mod payload;
mod proxy;
mod report;
mod sampling;
mod server;
mod suite;
mod system;
mod wide;
mod workload;

fn main() -> Result<()> {
    let options = Options::parse();
    system::raise_file_limit()?;

    match (&options.internal_command, &options.wide) {
        (Some(InternalCommand::Serve { roots }), _) => server::serve(roots.clone()),
        (Some(InternalCommand::Sample { job }), _) => child::execute_job(job, SampleJob::run),
        (Some(InternalCommand::Operation { job }), _) => child::execute_job(job, OperationJob::run),
        (None, Some(filter)) => wide::run(&options, filter, &Server::start()?.endpoints),
        (None, None) => match &options.proxy {
            Some(binary) => proxy::run(&options, binary),
            None => compare_clients(&options),
        },
    }
}

fn compare_clients(options: &Options) -> Result<()> {
    let results = suite::run(options, &Server::start()?.endpoints)?;
    match options.json {
        true => print!("{}", report::format_json_lines(&results)),
        false => print!("{}", report::render_tables(&results)?),
    }

    if let Some(file) = &options.chart {
        fs::write(file, report::render_chart(&results)?).context("cannot write the chart")?;
    }
    Ok(())
}

/// Measures egress-guard against its peers, on loopback. Lower is better.
#[derive(Parser)]
#[command(disable_help_subcommand = true)]
struct Options {
    /// Take fewer and shorter samples
    #[arg(long)]
    quick: bool,

    /// Print the current-thread figures, one JSON object a line
    #[arg(long)]
    json: bool,

    /// Also write an SVG chart of each client relative to stock reqwest
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,

    /// Play a model of a webhook sender's traffic in real time instead, for 3 minutes a client
    #[arg(long, conflicts_with_all = ["workload", "runtime", "perf"])]
    replay: bool,

    /// Run the replay as well as the usual workloads
    #[arg(long, conflicts_with_all = ["workload", "replay"])]
    all: bool,

    /// Time the rest of egress-guard's API instead: all rows, or those whose name contains TEXT
    #[arg(long, value_name = "TEXT", num_args = 0..=1, default_missing_value = "")]
    #[arg(conflicts_with_all = ["chart", "workload", "client", "runtime", "perf", "replay", "all"])]
    wide: Option<String>,

    /// Measure egress-guard-proxy beside Squid and tinyproxy instead [default: the release build]
    #[arg(long, value_name = "PATH", num_args = 0..=1)]
    #[arg(default_missing_value = proxy::DEFAULT_BINARY, conflicts_with = "wide")]
    #[arg(conflicts_with_all = ["chart", "workload", "client", "runtime", "perf", "replay", "all"])]
    proxy: Option<PathBuf>,

    /// Set by `--proxy` when it starts this binary again in namespaces of its own
    #[arg(long, hide = true, requires = "proxy")]
    isolated: bool,

    /// Run only these workloads
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,

    /// Run only these clients
    #[arg(long, value_delimiter = ',')]
    client: Vec<ClientKind>,

    /// Run only on this runtime
    #[arg(long, conflicts_with = "json")]
    runtime: Option<RuntimeFlavor>,

    /// Samples per figure
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    runs: Option<u16>,

    /// Length of a CPU sample, or of each client's replay
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,

    /// Profile one client on one CPU workload with `perf record`, after its warm-up
    #[arg(long, value_name = "FILE", requires_all = ["workload", "client"])]
    perf: Option<PathBuf>,

    #[command(subcommand)]
    internal_command: Option<InternalCommand>,
}

/// The hidden subcommands with which the suite starts its child processes.
#[derive(Subcommand)]
enum InternalCommand {
    #[command(hide = true)]
    Serve { roots: PathBuf },
    #[command(name = "trial", hide = true)]
    Sample { job: String },
    #[command(name = "probe", hide = true)]
    Operation { job: String },
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// Returns the name of `value` on the command line and in the reports.
fn get_value_name(value: impl ValueEnum) -> String {
    let name = value.to_possible_value().expect("no variant is skipped");
    name.get_name().to_owned()
}
