//! Prometheus metrics. Every label value is a constant, so none can contain text from a client.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::limiter::{ConcurrencyLimiter, TrafficKind};
use crate::log::Log;
use crate::sync::lock;

#[derive(Default)]
pub(crate) struct Metrics(Mutex<Counts>);

#[derive(Clone, Default)]
struct Counts {
    decisions: BTreeMap<(&'static str, &'static str), u64>,
    tunnels_closed: BTreeMap<&'static str, u64>,
    would_refuse: u64,
}

impl Metrics {
    pub(crate) fn record_decision(
        &self,
        kind: TrafficKind,
        outcome: &'static str,
        would_refuse: bool,
    ) {
        let mut counts = lock(&self.0);
        *counts.decisions.entry((kind.name(), outcome)).or_default() += 1;
        counts.would_refuse += u64::from(would_refuse);
    }

    pub(crate) fn record_tunnel_close(&self, end: &'static str) {
        *lock(&self.0).tunnels_closed.entry(end).or_default() += 1;
    }

    pub(crate) fn render(&self, limiter: &ConcurrencyLimiter, log: Option<&Log>) -> String {
        let counts = lock(&self.0).clone();
        let decisions = (counts.decisions.into_iter()).map(|((kind, outcome), count)| {
            (format!(r#"{{kind="{kind}",outcome="{outcome}"}}"#), count)
        });
        let closed = (counts.tunnels_closed.into_iter())
            .map(|(end, count)| (format!(r#"{{end="{end}"}}"#), count));
        let open = [TrafficKind::Tunnel, TrafficKind::Request].map(|kind| {
            (
                format!(r#"{{kind="{}"}}"#, kind.name()),
                limiter.count_open(kind) as u64,
            )
        });
        let without_labels = |count| [(String::new(), count)];
        [
            format_metric_family("decisions_total", "counter", decisions),
            format_metric_family("tunnels_closed_total", "counter", closed),
            format_metric_family("open", "gauge", open),
            format_metric_family(
                "would_refuse_total",
                "counter",
                without_labels(counts.would_refuse),
            ),
            format_metric_family(
                "log_lines_lost_total",
                "counter",
                without_labels(log.map_or(0, Log::lost_count)),
            ),
        ]
        .concat()
    }
}

fn format_metric_family(
    name: &str,
    kind: &str,
    samples: impl IntoIterator<Item = (String, u64)>,
) -> String {
    let name = format!("egress_guard_proxy_{name}");
    let mut text = format!("# TYPE {name} {kind}\n");
    text.extend((samples.into_iter()).map(|(labels, value)| format!("{name}{labels} {value}\n")));
    text
}
