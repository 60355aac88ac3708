"""`run` as a command wrapper: identity, streams, signals and exit status."""

import os
import pty
import signal
import unittest

import fixture
from fixture import NOBODY, ROOT, build_run_command, run_confined


class ProcessTest(unittest.TestCase):
    def test_streams_and_exit_status_pass_through(self):
        result = run_confined(["sh", "-c", "cat; echo error >&2; exit 7"], input="input")
        self.assertEqual((result.returncode, result.stdout, result.stderr), (7, "input", "error\n"))

    def test_ids_limits_descriptors_and_signal_state_match_env(self):
        for command in (["sh", "-c", "id; ulimit -n; ls /proc/self/fd"], ["env", "--list-signal-handling", "true"]):
            for user in (ROOT, NOBODY):
                prefix = ["prlimit", "--nofile=512:", "env", "--ignore-signal=HUP,CHLD"]
                expected = fixture.run_process([*prefix, *command], user=user)
                result = fixture.run_process([*prefix, *build_run_command(command)], user=user)
                self.assertEqual(
                    (result.returncode, result.stdout, result.stderr), (0, expected.stdout, expected.stderr)
                )

    def test_root_keeps_access_to_files_of_other_users(self):
        script = f"touch file && chown {NOBODY} file && chmod 600 file && cat file && stat -c %u file"
        self.assertEqual(run_confined(["sh", "-c", script], user=ROOT).stdout, f"{NOBODY}\n")

    def test_failures_have_shell_exit_statuses(self):
        self.assertEqual(run_confined(["no-such-program"]).returncode, 127)
        self.assertEqual(run_confined([fixture.certificate]).returncode, 126)
        for flag in ("--no-such-flag", "--log=/no/such/directory", "--ca=/no/such/file"):
            result = run_confined(["echo", "started"], flag)
            self.assertEqual((result.returncode, result.stdout), (125, ""), flag)

    def test_command_is_not_started_without_namespaces(self):
        for kind in ("user", "net", "mnt"):
            script = f'echo 0 >/proc/sys/user/max_{kind}_namespaces && exec "$@"'
            wrapper = ["unshare", "--map-root-user", "sh", "-c", script, "sh"]
            result = fixture.run_process([*wrapper, *build_run_command(["echo", "started"])])
            self.assertEqual((result.returncode, result.stdout), (125, ""))
            self.assertIn("user.max_user_namespaces", result.stderr)

    def test_signal_is_forwarded_and_reraised(self):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL):
            command = ["env", "--default-signal", *build_run_command(["sh", "-c", "echo ready; exec sleep 100"])]
            with fixture.start_process(command) as process:
                process.stdout.readline()
                process.send_signal(number)
                # This reads to end of file, so it also waits for the command to exit.
                process.communicate(timeout=30)
                self.assertEqual(process.returncode, -number)

    def test_terminal_interrupt_is_delivered_once(self):
        script = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(os.isatty(0), flush=True)
signal.sigwait([signal.SIGINT])
print(signal.sigtimedwait([signal.SIGINT], 0.5))
"""
        controller, terminal = pty.openpty()
        command = ["setsid", "--ctty", *build_run_command(["python3", "-c", script])]
        with fixture.start_process(command, stdin=terminal) as process:
            self.assertEqual(process.stdout.readline(), "True\n")
            os.write(controller, b"\x03")
            self.assertEqual((process.stdout.read(), process.wait(30)), ("None\n", 0))
        os.close(controller)
        os.close(terminal)
