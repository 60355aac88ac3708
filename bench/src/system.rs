//! Linux and glibc interfaces: CPU affinity, clocks and memory usage.

use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use malloc_info::info::{SystemType, TotalType};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};

/// The kind of Tokio runtime under a client.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, clap::ValueEnum)]
pub enum RuntimeFlavor {
    CurrentThread,
    TwoWorkers,
}

impl RuntimeFlavor {
    pub fn build_runtime(self) -> io::Result<Runtime> {
        match self {
            Self::CurrentThread => Builder::new_current_thread().enable_all().build(),
            Self::TwoWorkers => Builder::new_multi_thread()
                .worker_threads(2)
                .enable_all()
                .build(),
        }
    }
}

/// Pins this thread, and those it spawns, to the last core.
pub fn pin_server() -> Result<()> {
    set_affinity(get_allowed_cores()?.into_iter().rev().take(1))
}

/// Pins this thread, and those it spawns, to the client's cores.
pub fn pin_client(flavor: RuntimeFlavor) -> Result<()> {
    set_affinity(select_client_cores(flavor)?.into_iter())
}

/// Returns one core for each worker, excluding the server's unless it is the only one.
///
/// A client on the server's core avoids cross-core wakeups. That cuts the cost of a small request
/// to a third, in whichever runs the scheduler places them together.
pub fn select_client_cores(flavor: RuntimeFlavor) -> Result<Vec<usize>> {
    let workers = match flavor {
        RuntimeFlavor::CurrentThread => 1,
        RuntimeFlavor::TwoWorkers => 2,
    };
    let mut cores = get_allowed_cores()?;
    cores.truncate((cores.len() - 1).clamp(1, workers));
    Ok(cores)
}

/// The cores that this thread may use.
pub fn get_allowed_cores() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&core| allowed.is_set(core))
        .collect())
}

fn set_affinity(cores: impl Iterator<Item = usize>) -> Result<()> {
    let mut set = CpuSet::new();
    cores.for_each(|core| set.set(core));
    Ok(sched_setaffinity(None, &set)?)
}

/// The usual soft limit of 1,024 files is below the pools measured here.
pub fn raise_file_limit() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// User and system time of all this process's threads.
pub fn get_cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Returns the bytes allocated by `malloc` and not yet freed, in Rust and C code.
///
/// Unlike the resident size, this grows even when memory freed earlier is reused. It comes from
/// glibc's own statistics, so it adds no overhead while a client runs.
pub fn get_heap_bytes() -> Result<f64> {
    let info = malloc_info::malloc_info()?;
    let mut bytes = 0.0;
    for arenas in info.system {
        if arenas.r#type == SystemType::Current {
            bytes += arenas.size as f64;
        }
    }
    for total in info.total {
        match total.r#type {
            TotalType::Mmap => bytes += total.size as f64,
            TotalType::Fast | TotalType::Rest => bytes -= total.size as f64,
            TotalType::Other => {}
        }
    }
    Ok(bytes)
}

/// Bytes of heap and stack in physical memory.
pub fn read_resident_bytes() -> Result<f64> {
    let field = read_proc_field("/proc/self/smaps_rollup", "Anonymous")?;
    Ok(field.trim_end_matches(" kB").parse::<f64>()? * 1024.0)
}

pub fn read_cpu_model() -> String {
    read_proc_field("/proc/cpuinfo", "model name").unwrap_or_else(|_| "an unnamed CPU".into())
}

fn read_proc_field(path: &str, name: &str) -> Result<String> {
    fs::read_to_string(path)?
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim().to_owned())
        .with_context(|| format!("{path} has no {name}"))
}
