//! Child processes, for tests that depend on process-wide state.

use std::process::Command;
use std::{env, thread};

const CHILD_VARIABLE: &str = "EGRESS_GUARD_TEST_CHILD";

/// Whether this process was started by [`rerun_test_in_child_process`].
pub fn is_child_process() -> bool {
    env::var_os(CHILD_VARIABLE).is_some()
}

/// Runs the current test alone in a child process, with the additional environment `variables`.
///
/// The test's name is that of the calling thread. The returned future panics unless the child ran
/// exactly one test and it passed.
pub fn rerun_test_in_child_process(variables: &[(&str, &str)]) -> impl Future<Output = ()> + use<> {
    let thread = thread::current();
    let test_name = thread.name().expect("libtest names each test's thread");
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--include-ignored", "--exact", test_name])
        .env(CHILD_VARIABLE, "1")
        .envs(variables.iter().copied());
    async move {
        let output = tokio::task::spawn_blocking(move || command.output());
        let output = output.await.unwrap().unwrap();
        let report = [output.stdout, output.stderr].concat();
        let report = String::from_utf8_lossy(&report);
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
}
