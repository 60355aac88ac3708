//! The tasks and runtimes that share the one client.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};
use tokio::time::timeout;

use crate::fixture::SoakFixture;
use crate::plan::TIMEOUT;
use crate::polling::join_round_robin;
use crate::support::secs;

/// Sends all the requests, and returns once every runtime but the current one has ended.
pub async fn run_all_callers(fixture: &Arc<SoakFixture>) {
    let mut callers = JoinSet::new();
    for _ in 0..SINGLE_CALLER_TASKS {
        let fixture = fixture.clone();
        callers.spawn(async move { send_until_finished(&fixture, "main", 1).await });
    }
    for _ in 0..JOINED_CALLER_TASKS {
        let fixture = fixture.clone();
        callers.spawn(async move {
            send_until_finished(&fixture, "main and joined", CALLERS_PER_JOINED_TASK).await
        });
    }
    for run in THREAD_FUNCTIONS {
        let fixture = fixture.clone();
        callers.spawn_blocking(move || run(&fixture));
    }

    let _stop = StopOnDrop(fixture);
    timeout(RUN_TIMEOUT, callers.join_all()).await.unwrap();
}

fn run_busy_runtime(fixture: &SoakFixture) {
    build_runtime().block_on(send_until_finished(fixture, "second", CALLERS_PER_THREAD));
}

/// Models a blocking wrapper. The runtime is idle for longer than `TIMEOUT`, so a request that
/// depends on one of its tasks times out.
fn run_intermittent_runtime(fixture: &SoakFixture) {
    let runtime = build_runtime();
    while !fixture.is_finished() {
        for _ in 0..4 {
            runtime.block_on(send_one_per_caller(fixture, "often idle"));
        }
        thread::sleep(TIMEOUT * 2);
    }
}

/// Models a suite of `#[tokio::test]`s, each with a new runtime.
fn run_short_lived_runtimes(fixture: &SoakFixture) {
    while !fixture.is_finished() {
        build_runtime().block_on(send_one_per_caller(fixture, "short-lived"));
    }
}

/// The callers are joined, so they share the task's budget and its wake-ups.
async fn send_until_finished(fixture: &SoakFixture, runtime_name: &'static str, callers: usize) {
    let caller = || async {
        while !fixture.is_finished() {
            fixture.send_next_request(runtime_name).await;
        }
    };
    join_round_robin((0..callers).map(|_| caller())).await;
}

async fn send_one_per_caller(fixture: &SoakFixture, runtime_name: &'static str) {
    join_round_robin((0..CALLERS_PER_THREAD).map(|_| fixture.send_next_request(runtime_name)))
        .await;
}

fn build_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// A dedicated thread for servers that callers must not delay. Dropping this stops it.
pub struct ServerThread {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl ServerThread {
    /// Runs `setup` on the new thread, where the tasks that it spawns stay.
    pub async fn start<T: Send + 'static>(
        setup: impl Future<Output = T> + Send + 'static,
    ) -> (T, Self) {
        let ((output_sender, output_receiver), (stop, stopped)) =
            (oneshot::channel(), oneshot::channel());
        let thread = spawn_blocking(|| {
            build_runtime().block_on(async {
                output_sender.send(setup.await).ok();
                stopped.await.ok();
            });
        });
        (output_receiver.await.unwrap(), Self { stop, thread })
    }

    pub async fn stop(self) {
        drop(self.stop);
        self.thread.await.unwrap();
    }
}

/// Threads cannot be aborted, so after a failure they have to be told to stop.
struct StopOnDrop<'a>(&'a SoakFixture);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// The maximum number of requests in flight.
pub const CALLER_COUNT: usize = SINGLE_CALLER_TASKS
    + JOINED_CALLER_TASKS * CALLERS_PER_JOINED_TASK
    + THREAD_FUNCTIONS.len() * CALLERS_PER_THREAD;
const SINGLE_CALLER_TASKS: usize = 64;
const JOINED_CALLER_TASKS: usize = 2;
const CALLERS_PER_JOINED_TASK: usize = 24;
const THREAD_FUNCTIONS: [fn(&SoakFixture); 4] = [
    run_busy_runtime,
    run_intermittent_runtime,
    run_short_lived_runtimes,
    run_short_lived_runtimes,
];
const CALLERS_PER_THREAD: usize = 8;
/// Ends a run that has stopped making progress.
const RUN_TIMEOUT: Duration = secs(900);
