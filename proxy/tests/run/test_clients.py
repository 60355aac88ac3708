"""Third-party programs under `run`, as root and as an unprivileged user."""

import threading
import time
import unittest
import zipfile

import fixture
from fixture import CANARY_PORT, NOBODY, PRIVATE, PUBLIC, ROOT, TIMEOUT_SECONDS

POLICY = "allow_hosts = ['a.example.com', 'inside.example.com']"
NODE_SCRIPT = "fetch(process.argv[1]).then(response => response.text()).then(console.log)"
AIOHTTP_SCRIPT = """
import aiohttp, asyncio, sys
async def main():
    async with aiohttp.ClientSession() as session, session.get(sys.argv[1]) as response:
        print(await response.text())
asyncio.run(main())
"""
JAVA_SOURCE = """
import java.net.http.*;
class Fetch {
    public static void main(String[] arguments) throws Exception {
        var request = HttpRequest.newBuilder(java.net.URI.create(arguments[0])).build();
        System.out.println(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
WEBRTC_PAGE = f"""<script>
const urls = ["stun:{PUBLIC}:{CANARY_PORT}", "stun:{PRIVATE}:{CANARY_PORT}"];
const connection = new RTCPeerConnection({{iceServers: [{{urls}}]}});
connection.createDataChannel("test");
// STUN requests are sent with the first candidate, and their failure has no prompt event.
connection.onicecandidate = () => setTimeout(() => location = "/redirect", 1000);
connection.setLocalDescription();
</script>"""


class ClientTest(unittest.TestCase):
    def setUp(self):
        fixture.canary_hits.clear()

    def assert_client_is_confined(self, command, path="hello"):
        """`command` takes a URL as its last argument, and prints "hello" if it is fetched."""
        for user in (ROOT, NOBODY):
            with self.subTest(user=user):
                result = fixture.run_confined([*command, f"https://a.example.com/{path}"], policy=POLICY, user=user)
                self.assertEqual((result.returncode, "hello" in result.stdout), (0, True), result.stderr)
        result = fixture.run_confined([*command, f"https://inside.example.com/{path}"], policy=POLICY)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("blocked https://inside.example.com", result.stderr)
        self.assertEqual(fixture.canary_hits, [])

    def test_curl_is_confined(self):
        self.assert_client_is_confined(["curl", "-qsSf"])
        self.assert_client_is_confined(fixture.remove_proxy_variables(["curl", "-qsSf"]))
        self.assert_client_is_confined(["curl", "-qsSf", "--tls-max", "1.2"])

    def test_git_is_confined(self):
        fixture.run_shell("""
            git init -q -b hello source
            git -C source -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m test
            git clone -q --bare source app.git
            git -C app.git update-server-info
        """)
        script = 'git clone -q "$0" app && git -C app branch'
        self.assert_client_is_confined(["sh", "-c", script], "app.git")

    def test_pip_is_confined(self):
        (fixture.directory / "simple/hello").mkdir(parents=True)
        with zipfile.ZipFile(fixture.directory / "simple/hello/hello-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr("hello-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: hello\nVersion: 1.0\n")
            wheel.writestr("hello-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        pip = "python3 -m pip download --disable-pip-version-check --retries 0 hello --index-url"
        self.assert_client_is_confined(pip.split(), "simple")

    def test_node_fetch_is_confined(self):
        self.assert_client_is_confined(["node", "-e", NODE_SCRIPT])

    def test_aiohttp_is_confined(self):
        self.assert_client_is_confined(["python3", "-c", AIOHTTP_SCRIPT])

    def test_java_is_confined(self):
        fixture.write_file("Fetch.java", JAVA_SOURCE)
        fixture.run_shell("""
            javac Fetch.java
            keytool -importcert -noprompt -file certificate.pem -keystore roots.p12 -storepass password 2>&1
        """)
        store = [
            f"-Djavax.net.ssl.trustStore={fixture.directory}/roots.p12",
            "-Djavax.net.ssl.trustStorePassword=password",
        ]
        self.assert_client_is_confined(["java", *store, "-cp", str(fixture.directory), "Fetch"])

    def test_chromium_redirect_and_webrtc_are_blocked(self):
        policy = f"allow_hosts = ['a.example.com', '{PRIVATE}']\nallow_ports = [443, {CANARY_PORT}]"
        for user in (ROOT, NOBODY):
            command = fixture.build_run_command(build_chromium_command(user), policy=policy)
            with self.subTest(user=user), fixture.start_process(command, user) as process:
                timer = threading.Timer(TIMEOUT_SECONDS, process.kill)
                timer.start()
                is_blocked = any(f"blocked https://{PRIVATE}:{CANARY_PORT}" in line for line in process.stderr)
                timer.cancel()
                process.terminate()
                self.assertEqual((is_blocked, fixture.canary_hits), (True, []))

    def test_unconfined_chromium_reaches_canaries(self):
        """Shows that the page does what the previous test blocks."""
        with fixture.start_process(build_chromium_command(NOBODY)) as process:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while set(fixture.canary_hits) != {"tcp", "udp"} and time.monotonic() < deadline:
                time.sleep(0.05)
            process.terminate()
            process.communicate(timeout=TIMEOUT_SECONDS)
        self.assertEqual(set(fixture.canary_hits), {"tcp", "udp"})

    def test_bubblewrap_runs_inside_run(self):
        sandbox = "bwrap --ro-bind / / --dev /dev --tmpfs /run --unshare-all --share-net --die-with-parent"
        self.assert_client_is_confined([*sandbox.split(), *fixture.remove_proxy_variables(["curl", "-qsSf"])])


def build_chromium_command(user):
    fixture.write_file("webrtc.html", WEBRTC_PAGE)
    flags = """--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update
        --disable-sync --ignore-certificate-errors --user-data-dir=profile --remote-debugging-port=0"""
    sandbox_flags = ["--no-sandbox"] if user == ROOT else []
    return ["chromium", *flags.split(), *sandbox_flags, "https://a.example.com/webrtc.html"]
