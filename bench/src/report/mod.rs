//! The results as Markdown, JSON lines or a chart.

use serde::Serialize;

use crate::get_value_name;
use crate::suite::Results;
use crate::system::RuntimeFlavor;

mod chart;
mod markdown;
mod tables;

pub use chart::render_chart;
pub use markdown::{Table, format_number};
pub use tables::render_tables;

pub fn format_json_lines(results: &Results) -> String {
    let mut lines = String::new();
    for workload in results.workloads(RuntimeFlavor::CurrentThread) {
        for client in results.clients() {
            if let Some(sample) = results.median(workload, RuntimeFlavor::CurrentThread, client) {
                lines += &format_json_line(
                    &get_value_name(workload),
                    &get_value_name(client),
                    sample.value,
                );
            }
        }
    }
    for (workload, client, sample, latency) in results.latencies() {
        for (row, value) in [
            ("connections", sample.counters.connections as f64),
            ("median-ms", latency.median),
            ("p99-ms", latency.p99),
        ] {
            lines += &format_json_line(
                &format!("{}-{row}", get_value_name(workload)),
                &get_value_name(client),
                value,
            );
        }
    }
    lines
}

pub fn format_json_line(workload: &str, client: &str, value: f64) -> String {
    #[derive(Serialize)]
    struct Line<'a> {
        workload: &'a str,
        client: &'a str,
        value: f64,
    }

    let line = Line {
        workload,
        client,
        value: (value * 1000.0).round() / 1000.0,
    };
    serde_json::to_string(&line).expect("text and numbers serialise") + "\n"
}
