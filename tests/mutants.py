#!/usr/bin/env python3
"""Tests the mutants that cargo-mutants lists, with one build in place of one for each mutant.

In a copy of the checkout, every function gets a mutated copy of its body for each of its mutants,
and an environment variable chooses one. A mutant is then run against the tests that reach its
function, until one fails. See docs/testing.md.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CRATE_ROOTS = ["src/lib.rs", "proxy/src/lib.rs"]
# These build programs of their own, or read the source.
SKIPPED_TEST_MODULES = ("examples::", "layers::")
ADDRESS_SPACE_LIMIT = 16 << 30

SWITCH = """
/// The chosen mutant. With none, it logs each function that is reached.
fn mutant(function: usize) -> usize {
    use std::io::Write;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static CHOSEN: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::env::var("MUTANT").map_or(0, |id| id.parse().unwrap()));
    static REACHED: [AtomicBool; 8192] = [const { AtomicBool::new(false) }; 8192];
    if *CHOSEN == 0 && !REACHED[function].swap(true, Relaxed) {
        if let Ok(Ok(mut log)) = std::env::var("REACHED").map(|path| std::fs::File::options().append(true).open(path)) {
            log.write_all(format!("{function}\\n").as_bytes()).unwrap();
        }
    }
    *CHOSEN
}
"""


@dataclass
class Function:
    id: int
    file: str
    body_start: int
    mutants: list["Mutant"] = field(default_factory=list)


@dataclass
class Mutant:
    id: int
    name: str
    function: Function
    body: str


@dataclass
class Test:
    program: str
    directory: Path
    name: str
    seconds: float = 0.0
    reached_functions: set[int] = field(default_factory=set)

    @property
    def module(self) -> str:
        """The test's binary and module path."""
        return f"{self.program}::{self.name.rpartition('::')[0]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("copy", type=Path, help="a directory for the copy and its build")
    parser.add_argument("--only", type=Path, help="a file of mutants' names, such as an earlier missed.txt")
    parser.add_argument("--seconds", type=float, default=10, help="the test time budget for each mutant")
    options = parser.parse_args()
    root, copy = Path(__file__).resolve().parent.parent, options.copy.resolve()

    shutil.copytree(root, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns("target", ".git"))
    functions = list_mutants(root, options.only)
    listed = sum(len(function.mutants) for function in functions)
    while drop_mutants_that_do_not_compile(root, copy, functions):
        pass
    mutants = [mutant for function in functions for mutant in function.mutants]
    print(f"{listed} listed, {len(mutants)} compiled", flush=True)

    outcomes: Counter[str] = Counter()
    catch_counts: Counter[tuple[str, str]] = Counter()
    with ThreadPoolExecutor((os.cpu_count() or 1) + 1) as workers, open(copy / "missed.txt", "w") as missed:
        tests = [test for test in workers.map(measure_test, build_tests(copy)) if test]
        print(f"{len(tests)} tests take {sum(test.seconds for test in tests):.0f} s", flush=True)
        # Tests are run in batches, which pay only once for starting a process.
        startup = min(test.seconds for test in tests)
        for test in tests:
            test.seconds -= startup
        results = workers.map(lambda mutant: evaluate_mutant(mutant, tests, catch_counts, options.seconds), mutants)
        for mutant, outcome in zip(mutants, results, strict=True):
            outcomes[outcome] += 1
            print(outcome, mutant.name, flush=True)
            if outcome == "missed":
                print(mutant.name, file=missed, flush=True)
    print(dict(outcomes))


def list_mutants(root: Path, only: Path | None) -> list[Function]:
    """Mutants outside any function, such as those of constants, are left out."""
    command = ["cargo", "mutants", "--workspace", "--list", "--json"]
    listing = json.loads(subprocess.run(command, cwd=root, check=True, capture_output=True).stdout)
    selected_names = {strip_position(name) for name in only.read_text().splitlines()} if only else set()
    functions: dict[tuple[str, int], Function] = {}
    for id, entry in enumerate(listing, 1):
        if not entry["function"] or (only and strip_position(entry["name"]) not in selected_names):
            continue
        text = (root / entry["file"]).read_text()
        start, end = get_offsets(text, entry["function"]["span"])
        signature = re.compile(r"^[^/\n]*\bfn [^{]*", re.MULTILINE).search(text, text.rfind("\n", 0, start) + 1)
        assert signature
        body_start, (cut_from, cut_to) = signature.end(), get_offsets(text, entry["span"])
        function = Function(len(functions), entry["file"], body_start)
        function = functions.setdefault((entry["file"], body_start), function)
        body = text[body_start:cut_from] + entry["replacement"] + text[cut_to:end]
        function.mutants.append(Mutant(id, entry["name"], function, body))
    return list(functions.values())


def strip_position(name: str) -> str:
    return re.sub(r":\d+:\d+", "", name)


def get_offsets(text: str, span: dict[str, dict[str, int]]) -> tuple[int, int]:
    lines = text.split("\n")
    start, end = (
        sum(len(line) + 1 for line in lines[: span[edge]["line"] - 1]) + span[edge]["column"] - 1
        for edge in ("start", "end")
    )
    return start, end


def drop_mutants_that_do_not_compile(root: Path, copy: Path, functions: list[Function]) -> bool:
    """Writes the mutated copy, and returns whether any mutant had to be dropped."""
    # Where each mutant's arm, and then the rest of its function, ends in its file.
    ends: dict[str, list[tuple[int, Function, Mutant | None]]] = defaultdict(list)
    for file in {function.file for function in functions}:
        text, written, done = (root / file).read_text(), "", 0
        own = sorted((it for it in functions if it.file == file), key=lambda it: it.body_start)
        for function in own:
            written += text[done : function.body_start + 1]
            done = function.body_start + 1
            if function.mutants:
                written += f"\nmatch crate::mutant({function.id}) {{\n"
                ends[file].append((written.count("\n") - 1, function, None))
                for mutant in function.mutants:
                    written += f"{mutant.id} => return {mutant.body},\n"
                    ends[file].append((written.count("\n"), function, mutant))
                written += "_ => {}}\n"
        (copy / file).write_text(written + text[done:])
    for file in CRATE_ROOTS:
        (copy / file).write_text((root / file).read_text() + SWITCH)

    errors = [
        span
        for message in run_cargo(copy, "check", "--lib")
        if message.get("message", {}).get("level") == "error"
        for span in message["message"]["spans"]
        if span["is_primary"]
    ]
    before = sum(len(function.mutants) for function in functions)
    for span in errors:
        while span["expansion"]:
            span = span["expansion"]["span"]
        marks = ends[span["file_name"]]
        earlier = [mark for mark in marks if mark[0] < span["line_start"]]
        following = marks[len(earlier) :][:1]
        if following and (broken := following[0][2]):
            broken.function.mutants = [it for it in broken.function.mutants if it is not broken]
        elif earlier:
            # A function that is const, or returns a closure, cannot have two bodies.
            earlier[-1][1].mutants = []
    has_dropped = sum(len(function.mutants) for function in functions) < before
    assert has_dropped or not errors, errors
    return has_dropped


def run_cargo(copy: Path, *arguments: str) -> list[dict[str, Any]]:
    command = ["cargo", *arguments, "--all-features", "--message-format=json"]
    # Collecting jitter entropy takes longer than most tests.
    environment = {**os.environ, "AWS_LC_SYS_NO_JITTER_ENTROPY": "1"}
    output = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def build_tests(copy: Path) -> list[Test]:
    messages = run_cargo(copy, "test", "--no-run")
    assert messages[-1]["success"], "the mutated copy does not build"
    tests = []
    for message in messages:
        program = message.get("executable")
        if program and message["profile"]["test"]:
            names = subprocess.check_output([program, "--list", "--format=terse"], text=True).splitlines()
            directory = Path(message["manifest_path"]).parent
            tests += [
                Test(program, directory, name.removesuffix(": test"))
                for name in names
                if not name.startswith(SKIPPED_TEST_MODULES)
            ]
    return tests


def measure_test(test: Test) -> Test | None:
    """Runs a test with no mutant. One that fails even so would catch every mutant, and is left out."""
    with tempfile.NamedTemporaryFile("r") as log:
        started = time.monotonic()
        outcome = run_batch([test], {"REACHED": log.name}, 120)
        test.seconds, test.reached_functions = time.monotonic() - started, set(map(int, log))
    if outcome:
        print("left out:", test.name, flush=True)
    return None if outcome else test


def evaluate_mutant(mutant: Mutant, tests: list[Test], catch_counts: Counter[tuple[str, str]], seconds: float) -> str:
    """Runs first the tests that caught mutants in the same file, then their modules, then the fastest tests."""
    file = mutant.function.file
    reaching = [test for test in tests if mutant.function.id in test.reached_functions]
    reaching.sort(key=lambda test: (-catch_counts[file, test.name], not catch_counts[file, test.module], test.seconds))
    batches: dict[tuple[bool, str], list[Test]] = defaultdict(list)
    for test in reaching:
        if test.seconds <= seconds:
            seconds -= test.seconds
            batches[catch_counts[file, test.name] > 0, test.module].append(test)
    for batch in batches.values():
        timeout = 3 + 4 * sum(test.seconds for test in batch)
        if outcome := run_batch(batch, {"MUTANT": str(mutant.id)}, timeout):
            catch_counts.update([(file, outcome), (file, batch[0].module)])
            return "hung" if outcome == "hung" else "caught"
    return "missed"


def run_batch(batch: list[Test], variables: dict[str, str], timeout: float) -> str | None:
    """Returns the name of the first test that fails, "crashed" or "hung", or None if all pass."""
    # A network namespace with loopback alone, because these guards are broken on purpose.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    limited = ["prlimit", f"--as={ADDRESS_SPACE_LIMIT}"]
    command = [*isolated, *limited, batch[0].program, "--test-threads=1", "--exact", *(test.name for test in batch)]
    environment = {**os.environ, **variables, "RUST_MIN_STACK": str(32 << 20), "RUST_BACKTRACE": "0"}
    process = subprocess.Popen(
        command, cwd=batch[0].directory, env=environment, text=True, errors="replace", start_new_session=True,
        stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
    )  # fmt: skip
    assert process.stdout
    timer = threading.Timer(timeout, os.killpg, [process.pid, signal.SIGKILL])
    timer.start()
    failures = (re.match(r"test (\S+) .*FAILED", line) for line in process.stdout)
    failure = next(filter(None, failures), None)
    timer.cancel()
    if failure:
        os.killpg(process.pid, signal.SIGKILL)
    status = process.wait()
    process.stdout.close()
    if failure:
        return failure[1]
    return {0: None, -signal.SIGKILL: "hung"}.get(status, "crashed")


if __name__ == "__main__":
    main()
