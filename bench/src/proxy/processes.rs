//! The CPU time and memory of a process and all its descendants, read from /proc.

use std::fs;

use anyhow::{Context, Result};
use rustix::param::clock_ticks_per_second;
use rustix::process::{Pid, Signal, kill_process};

pub struct ProcessTree(Vec<Process>);

impl ProcessTree {
    pub fn for_root(root: u32) -> Result<Self> {
        let mut unvisited = Vec::new();
        for entry in fs::read_dir("/proc")? {
            let id = entry?.file_name().to_string_lossy().parse().ok();
            unvisited.extend(id.and_then(Process::read));
        }

        let mut members = vec![Process::read(root).context("the proxy process has exited")?];
        let mut next = 0;
        while let Some(&Process { id, .. }) = members.get(next) {
            members.extend(unvisited.extract_if(.., |process| process.parent == id));
            next += 1;
        }
        Ok(Self(members))
    }

    /// User and system time, including that of threads and children that have ended.
    pub fn cpu_seconds(&self) -> f64 {
        let ticks: u64 = self.0.iter().map(|process| process.ticks).sum();
        ticks as f64 / clock_ticks_per_second() as f64
    }

    /// Bytes of heap and stack in physical memory.
    pub fn read_resident_bytes(&self) -> Result<f64> {
        let mut kibibytes = 0.0;
        for process in &self.0 {
            let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", process.id))?;
            let mut fields = rollup.split_whitespace();
            fields.find(|&word| word == "Anonymous:");
            kibibytes += fields
                .next()
                .context("smaps_rollup has no `Anonymous` field")?
                .parse::<f64>()?;
        }
        Ok(kibibytes * 1024.0)
    }

    pub fn kill(&self) {
        for pid in self
            .0
            .iter()
            .filter_map(|process| Pid::from_raw(process.id as i32))
        {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

struct Process {
    id: u32,
    parent: u32,
    ticks: u64,
}

impl Process {
    fn read(id: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        // The name may hold spaces and brackets. Fields are numbered as in proc(5).
        let after_name = stat.rsplit_once(')')?.1;
        let field = |number: usize| after_name.split_whitespace().nth(number - 3);
        let times = (14..=17).map(|number| field(number)?.parse::<u64>().ok());
        Some(Self {
            id,
            parent: field(4)?.parse().ok()?,
            ticks: times.sum::<Option<u64>>()?,
        })
    }
}
