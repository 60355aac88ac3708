//! The rest of egress-guard's API, each part on a small, a typical and a tenfold input.
//!
//! To add a row, write a function from an [`OperationJob`] to nanoseconds and list it in [`ROWS`].

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use self::online::measure_download;
use crate::clients::ClientKind;
use crate::exchange::ResponseMode;
use crate::payload::KB;
use crate::report::{self, Table, format_number};
use crate::server::Endpoints;
use crate::system::{self, RuntimeFlavor};
use crate::{Options, child, get_value_name};

mod offline;
mod online;
mod senders;

pub fn run(options: &Options, filter: &str, endpoints: &Endpoints) -> Result<()> {
    let mut rows = Vec::from_iter(ROWS.iter().filter(|row| row.name.contains(filter)));
    ensure!(!rows.is_empty(), "no row's name contains {filter:?}");
    if cfg!(feature = "pingora") {
        eprintln!("leaving out {ZLIB_ROWS:?}: pingora has replaced the library's zlib");
        rows.retain(|row| !ZLIB_ROWS.contains(&row.name));
    }
    let runs = options.runs.unwrap_or(if options.quick { 1 } else { 3 });
    let duration = options.seconds.unwrap_or(Duration::from_millis(250));

    let mut table = Table::new(["operation", "input", "small", "usual", "ten times"]);
    for row in rows {
        let medians = row.measure_medians(runs, duration, endpoints)?;
        if options.json {
            for (size, nanoseconds) in row.sizes.iter().zip(medians) {
                let (workload, client) = (format!("{}/{size}", row.name), ClientKind::EgressGuard);
                print!(
                    "{}",
                    report::format_json_line(&workload, &get_value_name(client), nanoseconds)
                );
            }
        }

        let [small, typical, large] = row.sizes;
        let input = format!("{small} / {typical} / {large} {}", row.unit);
        let cells = [row.name.to_owned(), input].into_iter();
        table.push(cells.chain(medians.map(format_duration)).collect());
        eprintln!("{} is done", row.name);
    }

    if !options.json {
        print!("### CPU time per operation, median of {runs}\n\n{table}");
    }
    Ok(())
}

/// One row at one size, in a process of its own.
#[derive(Deserialize, Serialize)]
pub struct OperationJob {
    row: String,
    size: usize,
    duration: Duration,
    endpoints: Endpoints,
}

impl OperationJob {
    /// The child process's `main`. Returns nanoseconds per operation.
    pub fn run(&self) -> Result<f64> {
        system::pin_client(RuntimeFlavor::CurrentThread)?;
        let row = ROWS.iter().find(|row| row.name == self.row);
        (row.context("unknown row name")?.measure)(self)
    }
}

struct Row {
    name: &'static str,
    sizes: [usize; 3],
    /// What the sizes count.
    unit: &'static str,
    measure: fn(&OperationJob) -> Result<f64>,
}

impl Row {
    const fn new(
        name: &'static str,
        (sizes, unit): ([usize; 3], &'static str),
        measure: fn(&OperationJob) -> Result<f64>,
    ) -> Self {
        Self {
            name,
            sizes,
            unit,
            measure,
        }
    }

    fn measure_medians(
        &self,
        runs: u16,
        duration: Duration,
        endpoints: &Endpoints,
    ) -> Result<[f64; 3]> {
        let mut samples = [const { Vec::<f64>::new() }; 3];
        for _ in 0..runs {
            for (samples, size) in samples.iter_mut().zip(self.sizes) {
                let job = OperationJob {
                    row: self.name.to_owned(),
                    size,
                    duration,
                    endpoints: endpoints.clone(),
                };
                let sample = child::spawn_job("probe", &job, endpoints);
                samples.push(sample.with_context(|| format!("{} at {size}", self.name))?);
            }
        }

        Ok(samples.map(|mut samples| {
            samples.sort_by(f64::total_cmp);
            samples[samples.len() / 2]
        }))
    }
}

fn format_duration(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e3 => format!("{} ns", format_number(nanoseconds)),
        1e3..1e6 => format!("{} µs", format_number(nanoseconds / 1e3)),
        _ => format!("{} ms", format_number(nanoseconds / 1e6)),
    }
}

const ROWS: &[Row] = &[
    Row::new("classify-v4", ADDRESS_SIZES, offline::measure_classify_v4),
    Row::new("classify-v6", ADDRESS_SIZES, offline::measure_classify_v6),
    Row::new("network-rules", RULE_SIZES, offline::measure_network_rules),
    Row::new("host-rules", RULE_SIZES, |job| {
        offline::measure_host_rules(job, offline::generate_host_rule)
    }),
    Row::new("host-wildcards", RULE_SIZES, |job| {
        offline::measure_host_rules(job, offline::generate_wildcard_rule)
    }),
    Row::new(
        "host-exceptions",
        RULE_SIZES,
        offline::measure_host_exceptions,
    ),
    Row::new(
        "tenant-exceptions",
        ([10, 1000, 10_000], "tenants"),
        offline::measure_tenant_exceptions,
    ),
    Row::new("text-utf-8", BODY_SIZES, |job| {
        offline::measure_text(job, "utf-8")
    }),
    Row::new("text-windows-1252", BODY_SIZES, |job| {
        offline::measure_text(job, "windows-1252")
    }),
    Row::new("text-shift-jis", BODY_SIZES, |job| {
        offline::measure_text(job, "shift_jis")
    }),
    Row::new("text-utf-16", BODY_SIZES, |job| {
        offline::measure_text(job, "utf-16le")
    }),
    Row::new("parse", ([40, 200, 2000], "bytes"), offline::measure_parse),
    Row::new("check", ([1, 2000, 20_000], "hosts"), online::measure_check),
    Row::new("connector", HOST_SIZES, online::measure_connector),
    Row::new("send", BODY_SIZES, online::measure_send),
    Row::new("service", BODY_SIZES, online::measure_service),
    Row::new("download", BODY_SIZES, |job| {
        measure_download(job, ResponseMode::KeepAlive)
    }),
    Row::new("download-chunked", BODY_SIZES, |job| {
        measure_download(job, ResponseMode::Chunked)
    }),
    Row::new("download-gzip", BODY_SIZES, |job| {
        measure_download(job, ResponseMode::Gzip)
    }),
    Row::new("download-deflate", BODY_SIZES, |job| {
        measure_download(job, ResponseMode::Deflate)
    }),
    Row::new("download-brotli", BODY_SIZES, |job| {
        measure_download(job, ResponseMode::Brotli)
    }),
    Row::new("download-zstd", BODY_SIZES, |job| {
        measure_download(job, ResponseMode::Zstd)
    }),
    Row::new("download-stacked", BODY_SIZES, |job| {
        measure_download(job, ResponseMode::Stacked)
    }),
    Row::new("upload", BODY_SIZES, online::measure_upload),
    Row::new("upload-chunked", BODY_SIZES, online::measure_upload_chunked),
    Row::new("proxy", BODY_SIZES, online::measure_proxy),
    Row::new(
        "proxy-reconnect",
        HOST_SIZES,
        online::measure_proxy_reconnect,
    ),
    Row::new("concurrent", CONCURRENCY_SIZES, online::measure_concurrent),
    Row::new("observer", CONCURRENCY_SIZES, online::measure_observer),
    Row::new(
        "tenants",
        ([1, 200, 2000], "tenants"),
        online::measure_tenants,
    ),
    Row::new(
        "body-budget",
        ([1, 64, 640], "tenants at a time"),
        online::measure_body_budget,
    ),
    Row::new("queue", QUEUE_SIZES, online::measure_queue),
    Row::new("queue-origin", QUEUE_SIZES, online::measure_origin_queue),
    Row::new("queue-tenants", QUEUE_SIZES, online::measure_tenant_queue),
    Row::new(
        "deepblocker",
        ([160, 1600, 16_000], "characters"),
        online::measure_deepblocker,
    ),
    Row::new(
        "colvo",
        ([40, 400, 4000], "characters"),
        online::measure_colvo,
    ),
    Row::new(
        "colvo-masking",
        ([200, 20_000, 200_000], "bytes"),
        online::measure_colvo_masking,
    ),
];

/// The rows whose cost depends on which zlib flate2 was built with.
const ZLIB_ROWS: [&str; 3] = ["download-gzip", "download-deflate", "download-stacked"];

const ADDRESS_SIZES: ([usize; 3], &str) = ([10, 10_000, 100_000], "addresses");
const RULE_SIZES: ([usize; 3], &str) = ([10, 1000, 10_000], "rules");
const HOST_SIZES: ([usize; 3], &str) = ([1, 200, 2000], "hosts");
const BODY_SIZES: ([usize; 3], &str) = ([200, 256 * KB, 2560 * KB], "bytes");
const QUEUE_SIZES: ([usize; 3], &str) = ([32, 640, 6400], "at a time");
const CONCURRENCY_SIZES: ([usize; 3], &str) = ([1, 64, 640], "at a time");
