//! The resource usage of the whole process: descriptors, tasks and memory.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{env, fs};

use tokio::runtime::{Builder, Handle};
use tokio::time::sleep;

use crate::support::{ms, secs};

#[derive(Clone, Copy, Debug)]
pub struct ResourceUsage {
    descriptors: usize,
    tasks: usize,
}

impl ResourceUsage {
    pub fn capture() -> Self {
        Self {
            descriptors: count_open_descriptors(),
            tasks: Handle::current().metrics().num_alive_tasks(),
        }
    }

    /// Waits until usage is at most `self`. It polls, because no event signals a closed descriptor.
    pub async fn wait_until_restored(self) {
        let deadline = Instant::now() + secs(20);
        while let current = Self::capture()
            && (current.descriptors > self.descriptors || current.tasks > self.tasks)
        {
            assert!(
                Instant::now() < deadline,
                "{current:?} did not return to {self:?}"
            );
            sleep(ms(50)).await;
        }
    }
}

pub fn count_open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn read_resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmRSS:"));
    let kib = line.unwrap().split_whitespace().nth(1).unwrap();
    kib.parse::<usize>().unwrap() * 1024
}

/// Serializes the tests, because descriptors and memory are measured for the whole process.
pub fn lock_process() -> MutexGuard<'static, ()> {
    static PROCESS_LOCK: Mutex<()> = Mutex::new(());
    PROCESS_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn run_exclusively(test: impl Future<Output = ()>) {
    let _process_lock = lock_process();
    let runtime = Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build();
    runtime.unwrap().block_on(test);
}

/// Runs the test called `name` in a child process. The heap that it frees would otherwise stay
/// resident, and hide a later test's leaks.
pub fn run_in_child_process(name: &str, test: impl Future<Output = ()>) {
    const IS_CHILD: &str = "SOAK_IS_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        return run_exclusively(test);
    }
    run_exclusively(async {
        let mut child = Command::new(env::current_exe().unwrap());
        let child = child.args([name, "--exact", "--ignored", "--nocapture"]);
        let output = child.env(IS_CHILD, "1").output().unwrap();
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        println!("{stdout}{stderr}");
        assert!(output.status.success() && stdout.contains("1 passed"));
    });
}
