//! Prints results as text or as JSON.

use std::error::Error as _;
use std::io::{self, Write};
use std::net::IpAddr;

use anstyle::{AnsiColor, Style};
use egress_guard::http::Version;
use egress_guard::{AddressRange, Error, ErrorKind, Hop, Phase, Receipt, Refusal};
use serde::Serialize;
use serde_json::json;

use crate::check::CheckResult;
use crate::common::to_printable_text;
use crate::options::Options;

const OK_STYLE: Style = AnsiColor::Green.on_default().bold();
const BLOCKED_STYLE: Style = AnsiColor::Red.on_default().bold();
const ERROR_STYLE: Style = AnsiColor::Yellow.on_default().bold();
const DIM_STYLE: Style = Style::new().dimmed();
const MAX_LINE_CHARACTERS: usize = 200;

pub fn print_result(
    out: &mut impl Write,
    check: &CheckResult,
    options: &Options,
) -> io::Result<()> {
    match options.common.json {
        true => print_json_line(out, &JsonLine::new(check)),
        false => print_text(out, check, options.fetch),
    }
}

pub fn print_valid_policy(out: &mut impl Write, options: &Options) -> io::Result<()> {
    let path = options.common.policy.clone().unwrap_or_default();
    let path = path.to_string_lossy();
    match options.common.json {
        true => print_json_line(out, &json!({"policy": path, "outcome": "ok"})),
        false => writeln!(
            out,
            "{OK_STYLE}ok{OK_STYLE:#} {} is a valid policy",
            format_one_line(&path)
        ),
    }
}

pub fn print_ranges(out: &mut impl Write, as_json: bool) -> io::Result<()> {
    for range in AddressRange::all() {
        if as_json {
            print_json_line(out, range)?;
            continue;
        }
        let (network, class) = (range.network().to_string(), range.class());
        let (name, source) = (range.name(), range.source());
        writeln!(out, "{network:24} {class:15} {name:28} {source}")?;
    }
    Ok(())
}

#[derive(Serialize)]
struct JsonLine<'a> {
    target: &'a str,
    outcome: &'static str,
    message: Option<String>,
    addresses: Vec<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    http_version: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    preview: Option<&'a str>,
    rule: Option<Refusal>,
    remedy: Option<&'static str>,
    receipt: Option<&'a Receipt>,
}

impl<'a> JsonLine<'a> {
    fn new(check: &'a CheckResult) -> Self {
        let receipt = check.receipt();
        let last_hop = receipt.and_then(|receipt| receipt.hops.last());
        let verdicts = last_hop.iter().flat_map(|hop| &hop.addresses);
        let rule = check.error().and_then(Error::refusal);
        Self {
            target: &check.target,
            outcome: check.outcome(),
            message: check.message(),
            addresses: verdicts.map(|verdict| verdict.address).collect(),
            status: receipt.and_then(Receipt::status).map(u16::from),
            http_version: last_hop.and_then(get_http_version),
            bytes: check.body.as_ref().map(|(bytes, _)| *bytes),
            preview: check.body.as_ref().map(|(_, text)| text.as_str()),
            rule,
            remedy: rule.as_ref().map(Refusal::remedy),
            receipt,
        }
    }
}

fn print_json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}

fn print_text(out: &mut impl Write, check: &CheckResult, fetched: bool) -> io::Result<()> {
    let style = match check.error_kind() {
        None => OK_STYLE,
        Some(ErrorKind::Blocked) => BLOCKED_STYLE,
        Some(_) => ERROR_STYLE,
    };
    let (outcome, target) = (check.outcome(), format_one_line(&check.target));
    writeln!(out, "{style}{outcome}{style:#} {target}")?;

    for hop in check.receipt().iter().flat_map(|receipt| &receipt.hops) {
        for verdict in &hop.addresses {
            let (address, class, range) = (verdict.address, verdict.range.class(), verdict.range);
            let label = verdict.refusal.map_or("allowed", |_| "refused");
            writeln!(
                out,
                "  {label} {address}: {class}, {DIM_STYLE}{range}{DIM_STYLE:#}"
            )?;
        }
        if hop.proxy_chooses_address {
            writeln!(
                out,
                "  not resolved: the proxy chooses and checks the address"
            )?;
        }
        if let Some(reason) = &hop.proxy_error {
            writeln!(out, "  {DIM_STYLE}{reason}{DIM_STYLE:#}")?;
        }
        if fetched {
            print_hop(out, hop)?;
        }
    }

    if let Some(rule) = check.error().and_then(Error::refusal) {
        writeln!(out, "  rule: {rule}\n  remedy: {}", rule.remedy())?;
    } else if let Some(message) = check.message() {
        writeln!(out, "  {message}")?;
    }
    if let Some(source) = check.error().and_then(Error::source) {
        writeln!(
            out,
            "  {DIM_STYLE}cause: {}{DIM_STYLE:#}",
            format_one_line(&source.to_string())
        )?;
    }
    match &check.body {
        Some((bytes @ 1.., preview)) => {
            writeln!(out, "  {bytes} bytes: {}", format_one_line(preview))
        }
        _ => Ok(()),
    }
}

fn print_hop(out: &mut impl Write, hop: &Hop) -> io::Result<()> {
    write!(out, "  {}", hop.origin)?;
    if let Some(peer) = hop.peer {
        write!(
            out,
            " at {peer}{}",
            if hop.reused { " (reused)" } else { "" }
        )?;
    }
    if let Some(status) = hop.status {
        write!(out, " answered {}", status.as_u16())?;
    }
    if let Some(version) = get_http_version(hop) {
        write!(out, " over HTTP/{version}")?;
    }
    let phases = hop
        .timings
        .iter()
        .filter(|(phase, _)| *phase > Phase::Queue);
    let times: Vec<_> = phases
        .map(|(phase, time)| format!("{phase} {:.1} ms", time.as_secs_f64() * 1000.0))
        .collect();
    writeln!(out, ": {DIM_STYLE}{}{DIM_STYLE:#}", times.join(", "))
}

/// The version of HTTP, as a receipt writes it, if the server responded.
fn get_http_version(hop: &Hop) -> Option<&'static str> {
    Some(match hop.status.and(hop.version)? {
        Version::HTTP_10 => "1.0",
        Version::HTTP_2 => "2",
        _ => "1.1",
    })
}

fn format_one_line(text: &str) -> String {
    let start: String = text.chars().take(MAX_LINE_CHARACTERS).collect();
    let ellipsis = if start.len() < text.len() { "…" } else { "" };
    to_printable_text(&start).replace('\n', "\\n") + ellipsis
}
