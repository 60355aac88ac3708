//! How each proxy is configured, started and stopped.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tempfile::TempDir;

use super::namespace::TEMP_DIRECTORY;
use super::origin::{ECHO_PORT, HTTP_PORT, SOURCE_PORT};
use super::processes::ProcessTree;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    EgressGuard,
    Squid,
    Tinyproxy,
}

impl Program {
    pub const ALL: [Self; 3] = [Self::EgressGuard, Self::Squid, Self::Tinyproxy];

    pub fn name(self) -> &'static str {
        match self {
            Self::EgressGuard => "egress-guard-proxy",
            Self::Squid => "squid",
            Self::Tinyproxy => "tinyproxy",
        }
    }

    /// tinyproxy closes a client's connection after one request, with no `Connection: close`
    /// header.
    pub fn supports_keep_alive(self) -> bool {
        self != Self::Tinyproxy
    }

    fn render_configuration(self, directory: &Path) -> String {
        let (directory, port) = (directory.display(), PROXY_ADDRESS.port());
        match self {
            Self::EgressGuard => "allow_loopback = true\nallow_http = true\n".to_owned(),
            // The ICMP helper needs a raw socket, and is of use only with cache peers.
            Self::Squid => format!(
                "http_port {PROXY_ADDRESS}\n\
                 acl SSL_ports port {ECHO_PORT} {SOURCE_PORT}\n\
                 acl Safe_ports port {HTTP_PORT} {ECHO_PORT} {SOURCE_PORT}\n\
                 http_access deny !Safe_ports\n\
                 http_access deny CONNECT !SSL_ports\n\
                 http_access allow localhost\n\
                 http_access deny all\n\
                 access_log daemon:{directory}/{TRAFFIC_LOG} squid\n\
                 cache_log {directory}/cache.log\n\
                 pid_filename none\n\
                 visible_hostname localhost\n\
                 pinger_enable off\n"
            ),
            Self::Tinyproxy => format!(
                "Listen 127.0.0.1\n\
                 Port {port}\n\
                 Timeout 600\n\
                 MaxClients 10000\n\
                 LogFile \"{directory}/{TRAFFIC_LOG}\"\n"
            ),
        }
    }
}

/// A proxy that listens on [`PROXY_ADDRESS`] until this value is dropped.
pub struct ProxyProcess {
    pub program: Program,
    child: Child,
    directory: TempDir,
}

impl ProxyProcess {
    pub fn start(program: Program, egress_guard_binary: &Path, core: usize) -> Result<Self> {
        let directory = TempDir::new_in(TEMP_DIRECTORY)?;
        let file = directory.path().join("configuration");
        fs::write(&file, program.render_configuration(directory.path()))?;

        // As root, Squid would switch to a user that this namespace does not have.
        let mut command = Command::new("unshare");
        command.args(["--map-user=1", "--map-group=1"]);
        command.args(["taskset", "--cpu-list", &core.to_string()]);
        match program {
            Program::EgressGuard => command
                .arg(egress_guard_binary)
                .env_remove("EGRESS_GUARD_UPSTREAM")
                .stdout(File::create(directory.path().join(TRAFFIC_LOG))?)
                .args(["--listen", &PROXY_ADDRESS.to_string(), "--policy"]),
            Program::Squid => command.args(["squid", "-N", "-f"]),
            Program::Tinyproxy => command.args(["tinyproxy", "-d", "-c"]),
        };
        let errors = File::create(directory.path().join(ERROR_LOG))?;
        let child = command.arg(file).stderr(errors).spawn()?;

        let mut running = Self {
            program,
            child,
            directory,
        };
        running.wait_until_listening()?;
        Ok(running)
    }

    pub fn read_process_tree(&self) -> Result<ProcessTree> {
        ProcessTree::for_root(self.child.id())
    }

    /// Fails unless the proxy logged its traffic, so that every measurement includes that cost.
    pub fn check_log(&self) -> Result<()> {
        let log = fs::read_to_string(self.directory.path().join(TRAFFIC_LOG))?;
        ensure!(
            log.contains(crate::server::DOMAIN),
            "the proxy's log contains no request"
        );
        Ok(())
    }

    fn wait_until_listening(&mut self) -> Result<()> {
        for _ in 0..1000 {
            if TcpStream::connect(PROXY_ADDRESS).is_ok() {
                return Ok(());
            }
            if self.child.try_wait()?.is_some() {
                break;
            }
            thread::sleep(Duration::from_millis(10));
        }
        let errors = fs::read_to_string(self.directory.path().join(ERROR_LOG))?;
        bail!("{} did not start: {errors}", self.program.name())
    }
}

impl Drop for ProxyProcess {
    fn drop(&mut self) {
        if let Ok(tree) = self.read_process_tree() {
            tree.kill();
            let _ = self.child.wait();
        }
    }
}

pub const PROXY_ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 3128));

const TRAFFIC_LOG: &str = "traffic.log";
const ERROR_LOG: &str = "errors.log";
