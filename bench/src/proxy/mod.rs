//! egress-guard-proxy beside Squid and tinyproxy, with a new proxy process for every sample.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::load::ProxyWorkload;
use self::programs::{Program, ProxyProcess};
use crate::Options;
use crate::report::{self, Table, format_number};
use crate::server::Server;
use crate::system::{self, RuntimeFlavor};

mod load;
mod namespace;
mod origin;
mod processes;
mod programs;

pub fn run(options: &Options, binary: &Path) -> Result<()> {
    ensure!(
        binary.is_file(),
        "{} is missing: build it with `cargo build --release -p egress-guard-proxy`",
        binary.display()
    );
    if !options.isolated {
        return namespace::reexec_in_namespaces();
    }
    namespace::configure_namespaces()?;

    let runs = options.runs.unwrap_or(if options.quick { 1 } else { 5 });
    let default_duration = Duration::from_millis(if options.quick { 500 } else { 1000 });
    let duration = options.seconds.unwrap_or(default_duration);
    let samples = collect_samples(&binary.canonicalize()?, runs, duration)?;
    match options.json {
        true => print!("{}", samples.format_json_lines()),
        false => print!(
            "### Proxies, median of {runs}\n\n{}",
            samples.render_table()
        ),
    }
    Ok(())
}

fn collect_samples(binary: &Path, runs: u16, duration: Duration) -> Result<Samples> {
    let core = system::select_client_cores(RuntimeFlavor::CurrentThread)?[0];
    let server = Server::start()?;
    system::pin_server()?;
    let runtime = RuntimeFlavor::CurrentThread.build_runtime()?;
    runtime.block_on(origin::start(server.endpoints.dns))?;

    let mut samples = Samples::default();
    for run in 1..=runs {
        for workload in ProxyWorkload::ALL {
            for program in Program::ALL {
                let proxy = ProxyProcess::start(program, binary, core)?;
                let measurements = runtime
                    .block_on(workload.measure(&proxy, duration))
                    .and_then(|measurements| proxy.check_log().map(|()| measurements))
                    .with_context(|| format!("{} under {workload:?}", program.name()))?;
                for (row, value) in measurements {
                    samples.0.entry((row, program)).or_default().push(value);
                }
            }
        }
        eprintln!("run {run} of {runs} is done");
    }
    Ok(samples)
}

#[derive(Default)]
struct Samples(BTreeMap<(Row, Program), Vec<f64>>);

impl Samples {
    fn median(&self, row: Row, program: Program) -> f64 {
        let mut values = self.0[&(row, program)].clone();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    }

    fn format_json_lines(&self) -> String {
        let line = |&(row, program): &(Row, Program)| {
            report::format_json_line(row.name(), program.name(), self.median(row, program))
        };
        self.0.keys().map(line).collect()
    }

    fn render_table(&self) -> Table {
        let header = ["workload", "unit"].into_iter();
        let header = header.chain(Program::ALL.map(Program::name));
        let mut table = Table::new(header.chain(["squid / ours", "must reach", "goal"]));

        for &(row, _) in self.0.keys().filter(|key| key.1 == Program::EgressGuard) {
            let mut cells = vec![row.name().to_owned(), row.unit().to_owned()];
            cells.extend(Program::ALL.map(|program| format_number(self.median(row, program))));
            let ratio = self.median(row, Program::Squid) / self.median(row, Program::EgressGuard);
            cells.push(format_number(ratio));
            let targets = row.targets().map(|targets| targets.map(format_number));
            cells.extend(targets.unwrap_or_default());
            table.push(cells);
        }
        table
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Row {
    Tunnel,
    RoundTrip,
    Bulk,
    Idle,
    Forwarded,
    ManyTunnelsCpu,
    ManyTunnelsMemory,
}

impl Row {
    fn name(self) -> &'static str {
        match self {
            Self::Tunnel => "tunnel",
            Self::RoundTrip => "round-trip",
            Self::Bulk => "bulk",
            Self::Idle => "idle-tunnel",
            Self::Forwarded => "forwarded",
            Self::ManyTunnelsCpu => "8000-tunnels-cpu",
            Self::ManyTunnelsMemory => "8000-tunnels-memory",
        }
    }

    fn unit(self) -> &'static str {
        match self {
            Self::Tunnel | Self::RoundTrip | Self::Forwarded | Self::ManyTunnelsCpu => "µs each",
            Self::Bulk => "ms a GiB",
            Self::Idle => "KB each",
            Self::ManyTunnelsMemory => "MB in all",
        }
    }

    /// Returns the required and the goal value of Squid's result divided by egress-guard-proxy's.
    fn targets(self) -> Option<[f64; 2]> {
        match self {
            Self::Tunnel => Some([1.5, 2.0]),
            Self::RoundTrip => Some([1.1, 1.3]),
            Self::Bulk => Some([1.15, 2.5]),
            Self::Idle => Some([6.0, 12.0]),
            Self::Forwarded | Self::ManyTunnelsCpu | Self::ManyTunnelsMemory => None,
        }
    }
}

/// Where a release build of the checkout puts the proxy.
pub const DEFAULT_BINARY: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../target/release/egress-guard-proxy"
);
