//! Runs the proxy binary as a child process, with a temporary directory.

use std::io::{BufRead, BufReader, Read};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};
use std::{fs, thread};

use base64::Engine;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::sockets::{RawResponse, TEST_TIMEOUT, send_raw_request, wait_until};

pub const PROXY_BINARY: &str = env!("CARGO_BIN_EXE_egress-guard-proxy");
pub const LOOPBACK_POLICY: &str = "allow_http = true\nallow_loopback = true\n";

pub struct ProxyProcess {
    pub address: SocketAddr,
    pub admin: SocketAddr,
    pub child: Child,
    pub files: TempDirectory,
    /// It is read only on demand, so the proxy's writes to standard output can block.
    pub log: Receiver<String>,
    stderr: Receiver<String>,
}

impl ProxyProcess {
    /// A proxy that needs no token and may reach loopback.
    pub fn start_with_loopback(flags: &str) -> Self {
        Self::start(flags, &[("policy", LOOPBACK_POLICY)])
    }

    /// Each file is given with the flag of its name.
    pub fn start(flags: &str, files: &[(&str, &str)]) -> Self {
        Self::start_with_command(Command::new(PROXY_BINARY), flags, files)
    }

    pub fn start_with_descriptor_limit(limit: usize, flags: &str, files: &[(&str, &str)]) -> Self {
        let script = format!(r#"ulimit -n {limit} && exec "$0" "$@""#);
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, PROXY_BINARY]);
        Self::start_with_command(shell, flags, files)
    }

    pub fn start_with_command(
        mut command: Command,
        flags: &str,
        contents: &[(&str, &str)],
    ) -> Self {
        let files = TempDirectory::new();
        for (name, text) in contents {
            command
                .arg(format!("--{name}"))
                .arg(files.write(name, text));
        }
        command.args(["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        command
            .args(flags.split_whitespace())
            .env_remove("EGRESS_GUARD_UPSTREAM");
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = spawn_line_reader(child.stderr.take().unwrap());
        let [address, admin] = [(); 2].map(|()| {
            let line = stderr.recv_timeout(TEST_TIMEOUT).unwrap();
            let address = line.split([' ', ',']).find_map(|word| word.parse().ok());
            address.unwrap_or_else(|| panic!("{line}"))
        });
        let log = spawn_line_reader(child.stdout.take().unwrap());
        Self {
            address,
            admin,
            child,
            files,
            log,
            stderr,
        }
    }

    pub fn send_request(&self, line: &str, headers: &str) -> RawResponse {
        send_raw_request(self.address, format!("{line} HTTP/1.1\r\n{headers}\r\n"))
    }

    pub fn connect(&self, target: SocketAddr, headers: &str) -> RawResponse {
        self.send_request(&format!("CONNECT {target}"), headers)
    }

    #[track_caller]
    pub fn open_tunnel(&self, target: SocketAddr, headers: &str) -> TcpStream {
        let response = self.connect(target, headers);
        assert_eq!(response.status, 200, "{}", response.head);
        response.stream
    }

    /// The next line of the log that has this `event`.
    pub fn wait_for_log_event(&self, event: &str) -> Value {
        loop {
            let line: Value = self
                .log
                .recv_timeout(TEST_TIMEOUT)
                .unwrap()
                .parse()
                .unwrap();
            if line["event"] == event {
                return line;
            }
        }
    }

    /// The sum of the samples whose name starts like this, after the common prefix.
    pub fn get_metric(&self, name: &str) -> u64 {
        let page = send_raw_request(self.admin, "GET /metrics HTTP/1.1\r\n\r\n").read_text();
        let name = format!("egress_guard_proxy_{name}");
        let samples = page.lines().filter(|line| line.starts_with(&name));
        samples
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum()
    }

    pub fn send_signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .status()
                .unwrap()
                .success()
        );
    }

    /// Rewrites a file, and returns the first line of the reload's status message.
    pub fn reload(&self, name: &str, text: &str) -> String {
        self.files.write(name, text);
        self.send_signal("HUP");
        loop {
            match self.stderr.recv_timeout(TEST_TIMEOUT).unwrap() {
                line if line.contains("reloaded") => return line,
                _ => {}
            }
        }
    }

    pub fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for ProxyProcess {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub struct TempDirectory(PathBuf);

impl TempDirectory {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("proxy-{}-{number}", std::process::id());
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&directory).unwrap();
        Self(directory)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.0.join(name);
        fs::write(&path, contents).unwrap();
        path.display().to_string()
    }
}

impl Drop for TempDirectory {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).ok();
    }
}

/// A token file in which each tenant's token is its name followed by `-token`.
pub fn create_token_file(tenants: &[&str]) -> String {
    let hash = |name| hex::encode(Sha256::digest(format!("{name}-token")));
    String::from_iter(
        tenants
            .iter()
            .map(|name| format!("{name}:{}\n", hash(name))),
    )
}

pub fn create_tenant_header(tenant: &str) -> String {
    create_auth_header(&format!("{tenant}:{tenant}-token"))
}

pub fn create_auth_header(pair: &str) -> String {
    let encoded = base64::engine::general_purpose::STANDARD.encode(pair);
    format!("proxy-authorization: Basic {encoded}\r\n")
}

fn spawn_line_reader(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = sync_channel(16);
    let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
    thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    receiver
}
