//! The report as Markdown tables.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::Result;

use super::{Table, format_number};
use crate::clients::ClientKind;
use crate::get_value_name;
use crate::sampling::Sample;
use crate::suite::Results;
use crate::system::{self, RuntimeFlavor};
use crate::workload::{ROUND_TRIP, Unit, Workload};

pub fn render_tables(results: &Results) -> Result<String> {
    let (model, cores) = (system::read_cpu_model(), system::get_allowed_cores()?.len());
    let mut report = format!("Measured on {cores} cores of {model}. Lower is better.\n");

    let single = RuntimeFlavor::CurrentThread;
    let all = results.workloads(single);
    let [cpu, lost, memory] = [Unit::Cpu, Unit::Requests, Unit::Memory].map(|unit| {
        Vec::from_iter(
            all.iter()
                .copied()
                .filter(|workload| workload.unit() == unit),
        )
    });
    let threaded = results.workloads(RuntimeFlavor::TwoWorkers);
    let section = |workloads, flavor| Section {
        results,
        workloads,
        flavor,
    };

    let title = "Client CPU, µs per request, current-thread runtime";
    section(&cpu[..], single).write_measurements(&mut report, title)?;
    section(&lost[..], single).write_measurements(&mut report, "Requests lost")?;
    write_latencies(&mut report, results)?;

    let title = match system::select_client_cores(RuntimeFlavor::TwoWorkers)?.len() {
        1 => "Client CPU, µs per request, two workers sharing a core",
        _ => "Client CPU, µs per request, two workers",
    };
    section(&threaded[..], RuntimeFlavor::TwoWorkers).write_measurements(&mut report, title)?;
    let title = "Heap in use, KB each (resident growth in brackets)";
    section(&memory[..], single).write_measurements(&mut report, title)?;
    section(&[&cpu[..], &memory].concat(), single).write_counters(&mut report)?;
    Ok(report)
}

fn write_latencies(report: &mut String, results: &Results) -> Result<()> {
    if results.latencies().next().is_none() {
        return Ok(());
    }

    let mut table = Table::new([
        "workload",
        "client",
        "requests",
        "new connections",
        "resumed",
        "median ms",
        "99th percentile ms",
    ]);
    for (workload, client, Sample { counters, lost, .. }, latency) in results.latencies() {
        let mut row = vec![get_value_name(workload), get_value_name(client)];
        row.extend(
            [
                counters.requests + lost,
                counters.connections,
                counters.resumed,
            ]
            .map(|count| count.to_string()),
        );
        row.extend([latency.median, latency.p99].map(format_number));
        table.push(row);
    }
    let title = format!("Latency, with {ROUND_TRIP:?} added to each round trip");
    Ok(write!(report, "\n### {title}\n\n{table}")?)
}

/// Only a count of lost requests can be zero, and make a ratio infinite.
fn format_ratio(value: f64) -> String {
    match value.is_finite() {
        true => format_number(value),
        false => "none lost".to_owned(),
    }
}

struct Section<'a> {
    results: &'a Results,
    workloads: &'a [Workload],
    flavor: RuntimeFlavor,
}

impl Section<'_> {
    fn write_measurements(&self, report: &mut String, title: &str) -> Result<()> {
        if self.workloads.is_empty() {
            return Ok(());
        }

        let ratios = match self.flavor {
            RuntimeFlavor::CurrentThread => ["reqwest / ours", "must reach", "goal", "spread"],
            RuntimeFlavor::TwoWorkers => ["reqwest / ours", "one thread", "change", "spread"],
        };
        let mut table = Table::new(self.format_header().chain(ratios.map(String::from)));
        for &workload in self.workloads {
            let mut row = self.format_row(workload, |sample| match sample.resident {
                Some(resident) => format!(
                    "{} ({})",
                    format_number(sample.value),
                    format_number(resident)
                ),
                None if workload.unit() == Unit::Requests => sample.value.to_string(),
                None => format_number(sample.value),
            });
            row.extend(self.format_ratios(workload).map(Option::unwrap_or_default));
            row.push(self.format_spread(workload).unwrap_or_default());
            table.push(row);
        }

        let samples = self
            .workloads
            .iter()
            .flat_map(|&workload| self.samples(workload));
        let runs = samples.map(<[_]>::len).max().unwrap_or(0);
        let runs = match runs {
            1 => "one run".to_owned(),
            _ => format!("median of up to {runs}"),
        };
        Ok(write!(report, "\n### {title}, {runs}\n\n{table}")?)
    }

    fn write_counters(&self, report: &mut String) -> Result<()> {
        if self.workloads.is_empty() {
            return Ok(());
        }

        let mut table = Table::new(self.format_header());
        for &workload in self.workloads {
            table.push(self.format_row(workload, |Sample { counters, .. }| {
                format!(
                    "{} / {} / {} / {}",
                    counters.requests, counters.connections, counters.resumed, counters.dns_queries
                )
            }));
        }
        let title = "Seen by the server: requests / new connections / resumed / DNS queries";
        write!(report, "\n### {title}\n\n{table}\nKey exchange:\n\n")?;

        for client in self.clients() {
            let groups = self
                .workloads
                .iter()
                .flat_map(|&workload| self.results.samples(workload, self.flavor, client))
                .flat_map(|sample| sample.counters.groups.iter().map(String::as_str));
            let groups = Vec::from_iter(groups.collect::<BTreeSet<_>>()).join(", ");
            writeln!(report, "- {}: {groups}", get_value_name(client))?;
        }
        Ok(())
    }

    /// The clients that have a sample in this section.
    fn clients(&self) -> Vec<ClientKind> {
        let mut clients = self.results.clients();
        clients.retain(|&client| {
            let mut workloads = self.workloads.iter();
            workloads.any(|&workload| self.results.median(workload, self.flavor, client).is_some())
        });
        clients
    }

    fn format_header(&self) -> impl Iterator<Item = String> {
        let clients = self.clients().into_iter().map(get_value_name);
        ["workload".to_owned()].into_iter().chain(clients)
    }

    fn format_row(&self, workload: Workload, cell: impl Fn(&Sample) -> String) -> Vec<String> {
        let mut row = vec![get_value_name(workload)];
        for client in self.clients() {
            let sample = self.results.median(workload, self.flavor, client);
            row.push(sample.map(&cell).unwrap_or_default());
        }
        row
    }

    /// Formats the ratio to reqwest, and the two values that it is compared with.
    fn format_ratios(&self, workload: Workload) -> [Option<String>; 3] {
        let ratio_on = |flavor| {
            self.results
                .compute_ratio(workload, flavor, ClientKind::Reqwest)
        };
        let ratio = ratio_on(self.flavor);
        match self.flavor {
            RuntimeFlavor::CurrentThread => {
                let (required, goal) = workload.targets().unzip();
                [ratio, required, goal].map(|value| value.map(format_ratio))
            }
            RuntimeFlavor::TwoWorkers => {
                let single = ratio_on(RuntimeFlavor::CurrentThread);
                let change = ratio
                    .zip(single)
                    .map(|(two, one)| 100.0 * (two / one - 1.0));
                let change = change.map(|percent| format!("{percent:+.0}%"));
                [ratio.map(format_number), single.map(format_number), change]
            }
        }
    }

    /// The widest range of any one client's samples, relative to their median.
    fn format_spread(&self, workload: Workload) -> Option<String> {
        let widest = self
            .samples(workload)
            .filter_map(|samples| match samples {
                [low, .., high] => {
                    Some((high.value - low.value) / samples[samples.len() / 2].value)
                }
                _ => None,
            })
            .max_by(f64::total_cmp)?;
        Some(format!("{:.0}%", 100.0 * widest))
    }

    fn samples(&self, workload: Workload) -> impl Iterator<Item = &[Sample]> {
        let clients = self.results.clients().into_iter();
        clients.map(move |client| self.results.samples(workload, self.flavor, client))
    }
}
