//! A bar chart of each client's cost, with stock reqwest's as 100%.

use std::fmt::Write;

use anyhow::{Result, ensure};

use crate::clients::ClientKind;
use crate::get_value_name;
use crate::suite::Results;
use crate::system::RuntimeFlavor;
use crate::workload::{Unit, Workload};

pub fn render_chart(results: &Results) -> Result<String> {
    let mut clients = results.clients();
    clients.retain(|&client| client != ClientKind::Reqwest);
    let workloads = results.workloads(RuntimeFlavor::CurrentThread).into_iter();
    let mut groups = Vec::from_iter(
        workloads.map(|workload| (workload, compute_percentages(results, workload, &clients))),
    );
    groups.retain(|(_, bars)| !bars.is_empty());
    ensure!(
        !groups.is_empty(),
        "the chart needs current-thread figures of reqwest and another client"
    );

    let heights = groups
        .iter()
        .map(|(_, bars)| bars.len() * BAR_HEIGHT + GROUP_GAP);
    let bottom = TOP_MARGIN + heights.sum::<usize>();
    let height = bottom + 24;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#24292f">
<title>{TITLE}</title>
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-size="14" font-weight="bold">{TITLE}</text>
"##
    );
    write_legend(&mut svg, &clients)?;
    write_grid(&mut svg, bottom)?;

    let mut top = TOP_MARGIN + GROUP_GAP / 2;
    for (workload, bars) in groups {
        let unit_label = match workload.unit() {
            Unit::Cpu => "CPU",
            Unit::Memory => "memory",
            Unit::Requests => "requests",
        };
        writeln!(
            svg,
            r##"<text x="{}" y="{}" text-anchor="end">{} <tspan fill="#6e7781">{unit_label}</tspan></text>"##,
            LEFT_MARGIN - 8.0,
            top + bars.len() * BAR_HEIGHT / 2 + 4,
            get_value_name(workload),
        )?;

        for (client, percent) in bars {
            write_bar(&mut svg, top, percent, client)?;
            top += BAR_HEIGHT;
        }
        top += GROUP_GAP;
    }
    Ok(svg + "</svg>\n")
}

/// The cost of each client that ran the workload, with stock reqwest's as 100.
fn compute_percentages(
    results: &Results,
    workload: Workload,
    clients: &[ClientKind],
) -> Vec<(ClientKind, f64)> {
    let baseline =
        get_median_value(results, workload, ClientKind::Reqwest).filter(|&baseline| baseline > 0.0);
    let percentage = |&client| {
        Some((
            client,
            100.0 * get_median_value(results, workload, client)? / baseline?,
        ))
    };
    clients.iter().filter_map(percentage).collect()
}

fn write_legend(svg: &mut String, clients: &[ClientKind]) -> Result<()> {
    for (index, &client) in clients.iter().enumerate() {
        let x = 12.0 + 110.0 * index as f64;
        writeln!(
            svg,
            r#"<rect x="{x}" y="36" width="10" height="10" fill="{}"/><text x="{}" y="45">{}</text>"#,
            get_colour(client),
            x + 15.0,
            get_value_name(client),
        )?;
    }
    Ok(())
}

fn write_grid(svg: &mut String, bottom: usize) -> Result<()> {
    for (percent, label, stroke) in [
        (0.0, "0", "#d0d7de"),
        (50.0, "50%", "#d0d7de"),
        (100.0, "reqwest", "#24292f"),
        (MAX_PERCENT, "150%", "#d0d7de"),
    ] {
        let x = LEFT_MARGIN + percent * PIXELS_PER_PERCENT;
        writeln!(
            svg,
            r#"<path d="M{x} {TOP_MARGIN}V{bottom}" stroke="{stroke}"/><text x="{x}" y="{}" text-anchor="middle">{label}</text>"#,
            bottom + 15,
        )?;
    }
    Ok(())
}

/// A bar that would leave the chart ends in an arrowhead; its label has the true value.
fn write_bar(svg: &mut String, y: usize, percent: f64, client: ClientKind) -> Result<()> {
    let length = percent.clamp(0.0, MAX_PERCENT) * PIXELS_PER_PERCENT;
    let tip = if percent > MAX_PERCENT { 6.0 } else { 0.0 };
    let half = (BAR_HEIGHT - 1) as f64 / 2.0;
    writeln!(
        svg,
        r##"<path d="M{LEFT_MARGIN} {y}h{length:.1}l{tip} {half}l-{tip} {half}H{LEFT_MARGIN}z" fill="{}"/><text x="{:.1}" y="{}" font-size="9" stroke="#fff" stroke-width="2" paint-order="stroke">{percent:.0}%</text>"##,
        get_colour(client),
        LEFT_MARGIN + length + tip + 3.0,
        y + BAR_HEIGHT - 2,
    )?;
    Ok(())
}

fn get_median_value(results: &Results, workload: Workload, client: ClientKind) -> Option<f64> {
    let sample = results.median(workload, RuntimeFlavor::CurrentThread, client)?;
    Some(sample.value)
}

fn get_colour(client: ClientKind) -> &'static str {
    match client {
        ClientKind::EgressGuard => "#0969da",
        ClientKind::Reqwest | ClientKind::ReqwestTuned => "#e69f00",
        ClientKind::SsrfGuard => "#d8a7c4",
        ClientKind::Pingora => "#009e73",
        ClientKind::Ureq => "#8c6d31",
        ClientKind::Floor => "#afb8c1",
    }
}

const TITLE: &str = "Cost relative to reqwest with its defaults (shorter is better)";

// Layout, in pixels.
const WIDTH: usize = 680;
const LEFT_MARGIN: f64 = 165.0;
const TOP_MARGIN: usize = 56;
const BAR_HEIGHT: usize = 10;
const GROUP_GAP: usize = 10;
const PIXELS_PER_PERCENT: f64 = 3.0;
/// The percentage at which bars are truncated.
const MAX_PERCENT: f64 = 150.0;
