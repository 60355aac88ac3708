"""Moves this process into a new network namespace with no route out, and starts servers in it.

Importing this module needs root. PROXY_BINARY names the program under test.
"""

import atexit
import ctypes
import functools
import http.server
import os
import shutil
import socket
import ssl
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

PUBLIC, PUBLIC_V6 = "11.0.0.10", "2a0f:1111::10"
PRIVATE, PRIVATE_V6 = "10.77.0.9", "fd77::9"
DNS_RECORDS = {"a.example.com": PUBLIC, "b.example.com": PUBLIC, "inside.example.com": PRIVATE}
CANARY_PORT = 8443
ROOT, NOBODY = 0, 65534
TIMEOUT_SECONDS = 120
CLONE_NEWNS, CLONE_NEWNET = 0x00020000, 0x40000000

directory = Path(tempfile.mkdtemp())
binary = str(directory / "egress-guard-proxy")
certificate = str(directory / "certificate.pem")
dns_queries = []
# The kind ("tcp" or "udp") of each packet or connection that reached a forbidden listener.
canary_hits = []


def run_shell(script):
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True, stdout=subprocess.DEVNULL)


def start_thread(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


def get_family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def write_file(name, text):
    path = directory / name
    path.write_text(text)
    return str(path)


def build_run_command(command, *flags, policy="version = 1"):
    return [binary, "run", "--policy", write_file("policy.toml", policy), *flags, "--", *command]


def start_process(command, user=NOBODY, **options):
    home = tempfile.mkdtemp(dir=directory)
    os.chown(home, user, user)
    environment = {"PATH": "/usr/bin:/bin:/usr/sbin:/usr/local/bin", "HOME": home, "TMPDIR": home}
    for name in ("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"):
        environment[name] = certificate
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        command, user=user, group=user, extra_groups=[], cwd=home, env=environment, text=True, **streams | options
    )


def run_process(command, input="", **options):
    with start_process(command, **options) as process:
        try:
            stdout, stderr = process.communicate(input, TIMEOUT_SECONDS)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def run_confined(command, *flags, policy="version = 1", **options):
    return run_process(build_run_command(command, *flags, policy=policy), **options)


def remove_proxy_variables(command):
    names = ("http_proxy", "https_proxy", "all_proxy")
    return ["env", *(f"-u{variant}" for name in names for variant in (name, name.upper())), *command]


class RequestHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/redirect":
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", f"https://{PRIVATE}:{CANARY_PORT}/")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class WebServer(http.server.ThreadingHTTPServer):
    def __init__(self, address, port):
        self.address_family = get_family(address)
        super().__init__((address, port), functools.partial(RequestHandler, directory=directory))
        if port != 80:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, directory / "key.pem")
            # Clients send no key share for this group, so each handshake has a HelloRetryRequest.
            context.set_ecdh_curve("secp384r1")
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def handle_error(self, *arguments):
        pass


def serve_dns(server):
    while True:
        query, client = server.recvfrom(512)
        labels, index = [], 12
        while length := query[index]:
            labels.append(query[index + 1 : index + 1 + length].decode().lower())
            index += 1 + length
        name = ".".join(labels)
        dns_queries.append(name)
        answer = b""
        if name in DNS_RECORDS and query[index + 1 : index + 3] == b"\0\1":
            answer = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(DNS_RECORDS[name])
        header = struct.pack(">5H", 0x8180 if name in DNS_RECORDS else 0x8183, 1, bool(answer), 0, 0)
        server.sendto(query[:2] + header + query[12 : index + 5] + answer, client)


def bind_udp_socket(address, port):
    server = socket.socket(get_family(address), socket.SOCK_DGRAM)
    server.bind((address, port))
    return server


def record_connections(listener):
    while True:
        with listener.accept()[0]:
            canary_hits.append("tcp")


def record_datagrams(server):
    while True:
        server.recv(1)
        canary_hits.append("udp")


def start_network():
    if ctypes.CDLL(None).unshare(CLONE_NEWNS | CLONE_NEWNET) != 0:
        raise PermissionError("these tests need root, to create a network namespace")
    os.umask(0o022)
    directory.chmod(0o1777)
    shutil.copy(os.environ["PROXY_BINARY"], binary)
    write_file("hello", "hello")
    write_file("resolv.conf", "search corp.example\nnameserver 127.0.0.1\noptions ndots:5\n")
    write_file("hosts", f"127.0.0.1 localhost\n{PUBLIC} static.example.com\n")
    # Local routes, because the policy blocks the addresses of interfaces. WebRTC needs a default
    # route, and both ends of its veth pair are in this namespace.
    run_shell(f"""
        mount --make-rprivate /
        mount --bind resolv.conf /etc/resolv.conf
        mount --bind hosts /etc/hosts
        ip link set lo up
        ip link add veth0 type veth peer name veth1
        ip link set veth0 up
        ip link set veth1 up
        ip address add 10.77.0.2/24 dev veth0
        ip route add default dev veth0
        for address in {PUBLIC} {PUBLIC_V6} {PRIVATE} {PRIVATE_V6}; do ip route add local $address dev lo; done
        echo 1 >/proc/sys/net/ipv6/ip_nonlocal_bind
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-384 -nodes -subj /CN=test \
            -addext 'subjectAltName=DNS:*.example.com,IP:{PUBLIC},IP:{PUBLIC_V6}' -keyout key.pem \
            -out {certificate} 2>/dev/null
    """)
    start_thread(serve_dns, bind_udp_socket("127.0.0.1", 53))
    for address, port in ((PUBLIC, 80), (PUBLIC, 443), (PUBLIC, 9443), (PUBLIC_V6, 443)):
        start_thread(WebServer(address, port).serve_forever)
    for address in (PRIVATE, PRIVATE_V6, "127.0.0.1", "::1"):
        for port in (443, CANARY_PORT):
            listener = socket.create_server((address, port), family=get_family(address))
            start_thread(record_connections, listener)
    for address in (PUBLIC, PUBLIC_V6, PRIVATE, PRIVATE_V6, "127.0.0.1"):
        start_thread(record_datagrams, bind_udp_socket(address, CANARY_PORT))


atexit.register(shutil.rmtree, directory)
start_network()
