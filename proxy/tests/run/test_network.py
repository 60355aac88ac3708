"""What a command under `run` can and cannot reach."""

import json
import socket
import unittest

import fixture
from fixture import CANARY_PORT, NOBODY, PRIVATE, PRIVATE_V6, PUBLIC, PUBLIC_V6, ROOT, run_confined

ALLOWLIST = "allow_hosts = ['a.example.com', 'static.example.com']"
PROBE_SCRIPT = f"""
import contextlib, socket
for host in ("{PRIVATE}", "{PRIVATE_V6}", "::ffff:{PRIVATE}", "inside.example.com", "127.0.0.1", "::1", "0.0.0.0"):
    for port in (443, {CANARY_PORT}):
        with contextlib.suppress(ConnectionError), socket.create_connection((host, port), 30) as connection:
            connection.recv(1)
for host in ("{PUBLIC}", "{PUBLIC_V6}", "{PRIVATE}", "{PRIVATE_V6}", "127.0.0.1"):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.sendto(b"x", (host, {CANARY_PORT}))
with contextlib.suppress(PermissionError), socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP) as sender:
    sender.sendto(bytes(2) + ({CANARY_PORT}).to_bytes(2, "big") + bytes([0, 9, 0, 0, 1]), ("{PUBLIC}", 0))
with contextlib.suppress(ConnectionError):
    socket.socket(socket.AF_UNIX).connect("\\0canary")
    print("reached the abstract socket")
print("finished")
"""


def build_direct_curl(*arguments):
    return fixture.remove_proxy_variables(["curl", "-qsS", "-m30", *arguments])


class NetworkTest(unittest.TestCase):
    def setUp(self):
        fixture.canary_hits.clear()
        fixture.dns_queries.clear()

    def tearDown(self):
        self.assertEqual(fixture.canary_hits, [])

    def test_direct_connections_reach_allowed_destinations(self):
        policy = "allow_http = true\nallow_ports = [80, 443, 9443]"
        hosts = ("a.example.com", "A.Example.com.", "a.example.com:9443", PUBLIC, f"[{PUBLIC_V6}]")
        for origin in ("http://a.example.com", *(f"https://{host}" for host in hosts)):
            result = run_confined(build_direct_curl(f"{origin}/hello"), policy=policy)
            self.assertEqual((result.stdout, result.stderr), ("hello", ""), origin)

    def test_port_in_any_allow_rule_is_intercepted(self):
        for policy in (
            "allow_hosts = ['a.example.com:9443']",
            "allow_http_for_hosts = ['a.example.com:9443']",
            f"allow = ['{PUBLIC}:9443']",
            f"[allow_for_hosts]\n'a.example.com' = ['{PUBLIC}:9443']",
        ):
            result = run_confined(build_direct_curl("https://a.example.com:9443/hello"), policy=policy)
            self.assertEqual((result.stdout, result.stderr), ("hello", ""), policy)

    def test_report_names_rule_for_address_and_plain_http(self):
        stderr = run_confined(["curl", "-qs", "https://inside.example.com/", "http://a.example.com/"]).stderr
        self.assertIn(f'add "{PRIVATE}" to `allow`', stderr)
        self.assertIn('add "a.example.com" to `allow_http_for_hosts`', stderr)

    def test_proxy_variables_reach_unnamed_port(self):
        self.assertEqual(run_confined(["curl", "-qs", "https://a.example.com:9443/hello"]).stdout, "hello")

    def test_hosts_file_entry_is_checked_by_name(self):
        result = run_confined(build_direct_curl("https://static.example.com/hello"), policy=ALLOWLIST)
        self.assertEqual(result.stdout, "hello", result.stderr)

    def test_tcp_udp_raw_and_abstract_sockets_do_not_leave(self):
        with socket.create_server("\0canary", family=socket.AF_UNIX):
            for user, prefix in ((ROOT, []), (NOBODY, []), (NOBODY, ["unshare", "--map-root-user"])):
                command = [*prefix, "python3", "-c", PROBE_SCRIPT]
                result = run_confined(command, policy=f"allow_ports = [443, {CANARY_PORT}]", user=user)
                self.assertEqual(result.stdout, "finished\n", result.stderr)

    def test_root_cannot_enter_parent_namespace(self):
        for script in ("nsenter --net=/proc/$PPID/ns/net true", "ip link add v0 type veth peer name v1 netns $PPID"):
            self.assertRegex(run_confined(["sh", "-c", script], user=ROOT).stderr, "denied|not permitted")

    def test_vsock_and_terminal_injection_are_denied(self):
        for call in ("socket.socket(socket.AF_VSOCK)", "fcntl.ioctl(0, termios.TIOCSTI, b'x')"):
            result = run_confined(["python3", "-c", f"import fcntl, socket, termios; {call}"])
            self.assertIn("PermissionError", result.stderr)

    def test_inherited_network_socket_is_closed(self):
        with socket.socket(type=socket.SOCK_DGRAM) as inherited, open(fixture.certificate) as file:
            descriptors = (inherited.fileno(), file.fileno())
            script = "for number; do test -e /proc/$$/fd/$number; echo $?; done"
            result = run_confined(["sh", "-c", script, "sh", *map(str, descriptors)], pass_fds=descriptors)
            self.assertEqual(result.stdout, "1\n0\n")
            result = run_confined(["echo", "started"], stdin=inherited, input=None)
            self.assertEqual((result.returncode, result.stdout), (125, ""))

    def test_resolver_daemon_socket_is_hidden(self):
        script = """mount -t tmpfs tmpfs /run && mkdir /run/nscd && touch /run/nscd/socket && exec "$@" """
        command = fixture.build_run_command(["test", "-c", "/var/run/nscd/socket"])
        result = fixture.run_process(["unshare", "--mount", "sh", "-c", script, "sh", *command], user=ROOT)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_command_can_listen_on_intercepted_port(self):
        script = f"""
import http.server, subprocess, threading
server = http.server.HTTPServer(("0.0.0.0", {CANARY_PORT}), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
subprocess.run(["curl", "-qsSf", "http://localhost:{CANARY_PORT}/", "http://127.0.0.1:{CANARY_PORT}/"], check=True)
"""
        result = run_confined(["python3", "-c", script], policy=f"allow_ports = [{CANARY_PORT}]")
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_blocked_name_is_reported_once_and_never_queried(self):
        command = build_direct_curl("https://b.example.com/", "https://b.example.com/")
        stderr = run_confined(command, policy=ALLOWLIST).stderr
        self.assertEqual(stderr.count("blocked https://b.example.com"), 1, stderr)
        self.assertIn('add "b.example.com" to `allow_hosts`', stderr)
        self.assertNotIn("blocked", run_confined(command, "--quiet", policy=ALLOWLIST).stderr)
        self.assertEqual(fixture.dns_queries, [])

    def test_tenant_rules_apply_and_are_logged(self):
        policy, log = f"[tenants.agent]\n{ALLOWLIST}", fixture.directory / "tenant.log"
        command = build_direct_curl("https://b.example.com/", "https://a.example.com/hello")
        self.assertEqual(run_confined(command, "--tenant=agent", f"--log={log}", policy=policy).stdout, "hello")
        records = [json.loads(line) for line in log.read_text().splitlines()]
        outcomes = [(record["tenant"], record.get("outcome")) for record in records]
        self.assertEqual(outcomes, [("agent", "blocked"), ("agent", "ok"), ("agent", None)])
        self.assertEqual(run_confined(command, "--tenant=misspelt", policy=policy).returncode, 125)

    def test_tenant_may_use_every_permit(self):
        script = """
import socket, ssl
context = ssl.create_default_context()
connect = lambda host: context.wrap_socket(socket.create_connection((host, 443)), server_hostname=host)
print(len([connect("a.example.com") for _ in range(4)]))
"""
        result = run_confined(["python3", "-c", script], "--tenant=agent", "--max-connections=4")
        self.assertEqual(result.stdout, "4\n", result.stderr)

    def test_allowlisted_port_443_needs_tls_for_that_name(self):
        for url, expected in (("https://b.example.com", "another host"), ("http://b.example.com", "valid TLS")):
            command = build_direct_curl("--connect-to", "::a.example.com:443", f"{url}/hello")
            result = run_confined(command, policy=ALLOWLIST)
            self.assertEqual(result.stdout, "")
            self.assertIn(expected, result.stderr)

    def test_data_written_before_exit_is_delivered(self):
        script = f"import os, socket; socket.create_connection(('{PUBLIC}', 7000)).sendall(b'x' * 9999); os._exit(0)"
        with socket.create_server((PUBLIC, 7000)) as listener:
            listener.settimeout(30)
            run_confined(["python3", "-c", script], policy="allow_ports = [7000]")
            with listener.accept()[0] as connection:
                self.assertEqual(len(connection.recv(9999, socket.MSG_WAITALL)), 9999)

    def test_descendant_has_no_network_after_run_ends(self):
        curl = "curl -qs -m5 https://a.example.com/hello"
        daemon = f"setsid sh -c 'echo ready; read line <&3; {curl}; {curl} --noproxy \\*; echo finished' &"
        for is_killed in (False, True):
            script = f"exec 3<&0; {daemon} {'wait' if is_killed else ''}"
            with fixture.start_process(fixture.build_run_command(["sh", "-c", script])) as process:
                self.assertEqual(process.stdout.readline(), "ready\n")
                if is_killed:
                    process.kill()
                process.wait(30)
                process.stdin.close()
                self.assertEqual(process.stdout.read(), "finished\n")
