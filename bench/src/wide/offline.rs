//! The rows that do no I/O. Their addresses and names are never dialled or resolved.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use egress_guard::{IpNet, Policy, Target, classify, decode_text};
use encoding_rs::{Encoding, UTF_16LE, WINDOWS_1252};
use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::OperationJob;
use crate::payload::{KB, hash_index};
use crate::system::get_cpu_time;

pub fn measure_classify_v4(job: &OperationJob) -> Result<f64> {
    let addresses = Vec::from_iter((0..job.size).map(generate_ipv4));
    Ok(measure_operation(job, &addresses, |&address| {
        classify(address)
    }))
}

pub fn measure_classify_v6(job: &OperationJob) -> Result<f64> {
    let addresses = Vec::from_iter((0..job.size).map(generate_ipv6));
    Ok(measure_operation(job, &addresses, |&address| {
        classify(address)
    }))
}

/// `Policy::judge` under deny rules of both families and many lengths.
pub fn measure_network_rules(job: &OperationJob) -> Result<f64> {
    let mut policy = Policy::default();
    for rule in 0..job.size {
        let length = match generate_address(rule) {
            IpAddr::V4(_) => 20 + rule % 13,
            IpAddr::V6(_) => 32 + rule % 33,
        };
        policy = policy.deny(IpNet::new(generate_address(rule), length as u8)?.trunc());
    }
    ensure!(
        !policy.judge(generate_address(0)).is_allowed(),
        "a rule is ignored"
    );

    let addresses = Vec::from_iter(generate_input_indices(job.size).map(generate_address));
    Ok(measure_operation(job, &addresses, |&address| {
        policy.judge(address)
    }))
}

/// `Policy::judge_origin` under exact and wildcard deny rules.
pub fn measure_host_rules(job: &OperationJob, generate_rule: fn(usize) -> String) -> Result<f64> {
    let mut policy = Policy::default();
    for rule in 0..job.size {
        policy = policy.deny_hosts([generate_rule(rule)])?;
    }

    let targets = generate_input_indices(job.size)
        .map(generate_target)
        .collect::<Result<Vec<_>>>()?;
    let evaluate = |target: &Target| policy.judge_origin(target.origin());
    ensure!(evaluate(&targets[0]).is_err(), "a rule is ignored");
    ensure!(
        evaluate(&targets[1]).is_ok(),
        "a host that matches no deny rule is refused"
    );
    Ok(measure_operation(job, &targets, evaluate))
}

/// `Policy::judge_for` on a private address, which exact and wildcard hosts have exceptions for.
pub fn measure_host_exceptions(job: &OperationJob) -> Result<f64> {
    let mut policy = Policy::default();
    for rule in 0..job.size {
        policy = policy.allow_for_hosts(
            [generate_host_rule(rule)],
            [generate_private_address(rule).into()],
        )?;
    }

    let cases = generate_input_indices(job.size)
        .map(|index| Ok((generate_target(index)?, generate_private_address(index))))
        .collect::<Result<Vec<_>>>()?;
    let evaluate =
        |(target, address): &(Target, IpAddr)| policy.judge_for(None, target.origin(), *address);
    ensure!(evaluate(&cases[0]).is_allowed(), "an exception is ignored");
    ensure!(
        !evaluate(&cases[1]).is_allowed(),
        "a private address with no exception is allowed"
    );
    Ok(measure_operation(job, &cases, evaluate))
}

/// The same, where each tenant has an exception of its own.
pub fn measure_tenant_exceptions(job: &OperationJob) -> Result<f64> {
    let name = |index| format!("tenant-{index}");
    let mut policy = Policy::default();
    for tenant in 0..job.size {
        policy = policy.tenant(
            name(tenant),
            Policy::default().allow(generate_private_address(tenant).into()),
        )?;
    }

    let target = generate_target(0)?;
    let cases = Vec::from_iter(
        generate_input_indices(job.size)
            .map(|index| (name(index), generate_private_address(index))),
    );
    let evaluate = |(tenant, address): &(String, IpAddr)| {
        policy.judge_for(Some(tenant), target.origin(), *address)
    };
    ensure!(evaluate(&cases[0]).is_allowed(), "an exception is ignored");
    ensure!(
        !evaluate(&cases[1]).is_allowed(),
        "a private address with no exception is allowed"
    );
    Ok(measure_operation(job, &cases, evaluate))
}

/// `decode_text`, which is all that `Response::text` does, on text that is partly not ASCII.
pub fn measure_text(job: &OperationJob, charset: &str) -> Result<f64> {
    let encoding = Encoding::for_label(charset.as_bytes()).context("no such charset")?;
    let line = match encoding == WINDOWS_1252 {
        true => "Your café order of 12 € is on its way.\n",
        false => "Order 1042: ご注文の品を発送しました。\n",
    };
    let encoded = match encoding == UTF_16LE {
        // encoding_rs reads UTF-16, but does not write it.
        true => line.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        false => encoding.encode(line).0.into_owned(),
    };

    let lines = job.size.div_ceil(encoded.len());
    let body = encoded.repeat(lines);
    let media_type = format!("text/plain; charset={charset}").try_into()?;
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, media_type)]);
    ensure!(
        decode_text(&headers, &body) == line.repeat(lines),
        "the decoded {charset} text differs from the input"
    );

    let passes = (KB * KB).div_ceil(body.len());
    Ok(measure_passes(job, passes, &[&body], |body| {
        decode_text(&headers, body)
    }))
}

pub fn measure_parse(job: &OperationJob) -> Result<f64> {
    let urls = Vec::from_iter((0..INPUT_COUNT).map(|index| {
        let start = format!("https://hooks-{index}.example.com/v1/in?");
        let query = format!("key={:x}&", hash_index(index));
        let url = start.chars().chain(query.chars().cycle());
        url.take(job.size).collect::<String>()
    }));
    for url in &urls {
        ensure!(Target::parse(url)?.to_url() == *url, "a URL was changed");
    }
    Ok(measure_operation(job, &urls, |url| Target::parse(url)))
}

/// Nanoseconds of CPU per call, over the inputs in turn.
fn measure_operation<I, O>(job: &OperationJob, inputs: &[I], operation: impl Fn(&I) -> O) -> f64 {
    // Enough calls between clock reads to make their overhead negligible.
    measure_passes(job, 10_000usize.div_ceil(inputs.len()), inputs, operation)
}

/// The same, reading the clock after each `passes` over the inputs.
fn measure_passes<I, O>(
    job: &OperationJob,
    passes: usize,
    inputs: &[I],
    operation: impl Fn(&I) -> O,
) -> f64 {
    let batch = || {
        for _ in 0..passes {
            for input in inputs {
                black_box(operation(black_box(input)));
            }
        }
        passes * inputs.len()
    };
    batch();

    let (end, start) = (Instant::now() + job.duration, get_cpu_time());
    let mut calls = batch();
    while Instant::now() < end {
        calls += batch();
    }
    (get_cpu_time() - start).as_nanos() as f64 / calls as f64
}

/// Returns `INPUT_COUNT` indices, of which 10% are below `rules` and so match a rule.
fn generate_input_indices(rules: usize) -> impl Iterator<Item = usize> {
    (0..INPUT_COUNT).map(move |index| match index % 10 {
        0 => (hash_index(index) >> 32) as usize % rules,
        _ => rules + index,
    })
}

/// Exact and wildcard rules in turn, each of which matches the [`generate_target`] of its index.
pub fn generate_host_rule(index: usize) -> String {
    let label = ["hooks", "*"][index % 2];
    format!("{label}.{:x}.example", hash_index(index))
}

/// Like [`generate_host_rule`], with a `*` inside a label.
pub fn generate_wildcard_rule(index: usize) -> String {
    format!("h*s.{:x}.example", hash_index(index))
}

fn generate_target(index: usize) -> Result<Target> {
    Ok(Target::parse(&format!(
        "https://hooks.{:x}.example/",
        hash_index(index)
    ))?)
}

fn generate_private_address(index: usize) -> IpAddr {
    Ipv4Addr::from_bits(10 << 24 | index as u32).into()
}

/// Three IPv4 addresses to each IPv6 one.
fn generate_address(index: usize) -> IpAddr {
    match index % 4 {
        3 => generate_ipv6(index),
        _ => generate_ipv4(index),
    }
}

fn generate_ipv4(index: usize) -> IpAddr {
    Ipv4Addr::from_bits((hash_index(index) >> 32) as u32).into()
}

/// Mostly global unicast, with some IPv4-mapped and unique local addresses.
fn generate_ipv6(index: usize) -> IpAddr {
    let bits = u128::from(hash_index(index)) << 64 | u128::from(hash_index(index + 1));
    Ipv6Addr::from_bits(match (bits >> 32) % 10 {
        0 => 0xffff << 32 | bits >> 96,
        1 => 0xfd << 120 | bits >> 8,
        _ => 0x2 << 124 | bits >> 4,
    })
    .into()
}

const INPUT_COUNT: usize = 4096;
