//! Third-party servers, each on loopback with no upstream, in its own temporary directory.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;
use std::{env, fs, io, thread};

use crate::support::loopback::ALLOWED_IP;
use crate::support::pki::CertificateAuthority;
use crate::support::{ms, secs};

/// Serializes spawning and port probing. Until `exec`, a child holds copies of this process's
/// sockets, which would keep a probed port in use.
static SPAWN_LOCK: Mutex<()> = Mutex::new(());

const NGINX_ARGUMENTS: [&str; 6] = ["-p", "./", "-c", "nginx.conf", "-e", "stderr"];

/// A running server. Dropping it, as a panic does, stops it and removes its directory.
pub struct Daemon {
    pub address: SocketAddr,
    pub directory: PathBuf,
    process: Child,
    /// Workers would outlive a master that was killed.
    has_workers: bool,
    output: Receiver<String>,
}

impl Daemon {
    /// Serves TLS for `a.test`. Each response describes the connection in `x-` headers.
    pub fn start_nginx(authority: &CertificateAuthority, directives: &str) -> Self {
        Self::start_nginx_process(authority, directives, "off")
    }

    /// Like [`Self::start_nginx`], with the master process that a reload or a graceful stop needs.
    pub fn start_nginx_with_workers(authority: &CertificateAuthority, directives: &str) -> Self {
        let mut nginx = Self::start_nginx_process(authority, directives, "on");
        nginx.has_workers = true;
        nginx.wait_for_log_line("start worker process ");
        nginx
    }

    fn start_nginx_process(
        authority: &CertificateAuthority,
        directives: &str,
        master_process: &str,
    ) -> Self {
        let address = find_free_address();
        let config = format!(
            r#"
            daemon off;
            master_process {master_process};
            user root; # Ignored for other users. Root would otherwise change the owner of the directories.
            pid nginx.pid;
            error_log stderr notice;
            events {{}}
            http {{
                access_log off;
                client_body_temp_path temp;
                fastcgi_temp_path temp;
                proxy_temp_path temp;
                scgi_temp_path temp;
                uwsgi_temp_path temp;
                ssl_protocols TLSv1.2 TLSv1.3;
                server {{
                    listen {address} ssl http2;
                    ssl_certificate chain.pem;
                    ssl_certificate_key key.pem;
                    root .;
                    add_header x-tls $ssl_protocol;
                    add_header x-sni $ssl_server_name;
                    add_header x-host $http_host;
                    add_header x-session $ssl_session_reused;
                    add_header x-client $ssl_client_s_dn;
                    add_header x-connection $connection;
                    add_header x-proxy-authorization $http_proxy_authorization;
                    location = / {{ return 200 ok; }}
                    {directives}
                }}
            }}"#
        );
        let leaf = authority.issue_leaf(&["a.test"]);
        let files = [
            ("nginx.conf", &*config),
            ("chain.pem", &leaf.chain),
            ("key.pem", &leaf.key),
            ("authority.pem", &authority.to_pem()),
        ];
        Self::start("nginx", &NGINX_ARGUMENTS, &files, address, "event method")
    }

    /// Runs `nginx -s`, which finds this server by the pid file in its directory.
    pub fn signal_nginx(&self, signal: &str) -> bool {
        let mut command = Command::new(find_executable("nginx"));
        command.args(NGINX_ARGUMENTS).args(["-s", signal]);
        let _guard = SPAWN_LOCK.lock();
        let output = command.current_dir(&self.directory).output();
        output.is_ok_and(|output| output.status.success())
    }

    /// Serves TLS for `a.test`. `node.js` describes the paths, and the `options`, which are JSON.
    pub fn start_node(authority: &CertificateAuthority, options: &str) -> Self {
        let address = find_free_address();
        let (ip, port) = (address.ip().to_string(), address.port().to_string());
        let leaf = authority.issue_leaf(&["a.test"]);
        let files = [
            ("server.cjs", include_str!("node.js")),
            ("chain.pem", &leaf.chain),
            ("key.pem", &leaf.key),
        ];
        let arguments = ["server.cjs", &ip, &port, options];
        Self::start("node", &arguments, &files, address, "listening")
    }

    /// Answers for `.test` from `records`, and forwards nothing.
    pub fn start_dnsmasq(records: &str) -> Self {
        let address = find_free_address();
        let (ip, port) = (address.ip(), address.port());
        let config = format!(
            "no-resolv\nno-hosts\nlocal=/test/\nbind-interfaces\nlisten-address={ip}\n\
             port={port}\nlog-queries\nlog-facility=-\n{records}\n"
        );
        // The empty values keep it from changing user and from writing outside its directory.
        let arguments = [
            "--keep-in-foreground",
            "--conf-file=dnsmasq.conf",
            "--user=",
            "--group=",
            "--pid-file=",
        ];
        let files = [("dnsmasq.conf", &*config)];
        Self::start("dnsmasq", &arguments, &files, address, "started, version")
    }

    /// Tunnels to `origin`'s port and no other. The filter `test-hosts` lists `a.test` and `b.test`.
    pub fn start_tinyproxy(origin: &Self, directives: &str) -> Self {
        let address = find_free_address();
        let (ip, port, origin) = (address.ip(), address.port(), origin.address.port());
        let config = format!(
            "Listen {ip}\nPort {port}\nConnectPort {origin}\nTimeout 30\nLogLevel Info\n\
             {directives}\n"
        );
        let arguments = ["-d", "-c", "tinyproxy.conf"];
        let files = [
            ("tinyproxy.conf", &*config),
            ("test-hosts", "^[ab]\\.test$\n"),
        ];
        Self::start("tinyproxy", &arguments, &files, address, "main loop")
    }

    pub fn start_microsocks(user: &str, password: &str) -> Self {
        let address = find_free_address();
        let (ip, port) = (address.ip().to_string(), address.port().to_string());
        let arguments = ["-i", &ip, "-p", &port, "-u", user, "-P", password];
        let daemon = Self::spawn("microsocks", &arguments, &[], address);
        // It logs nothing when it is ready, so watch the kernel's table for a listening socket.
        let listening = format!(":{:04X} 00000000:0000 0A", address.port());
        for _ in 0..2000 {
            if fs::read_to_string("/proc/net/tcp")
                .unwrap()
                .contains(&listening)
            {
                return daemon;
            }
            thread::sleep(ms(10));
        }
        panic!("microsocks never listened");
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://a.test:{}{path}", self.address.port())
    }

    /// Waits for the next line of the server's log that holds `text`.
    #[track_caller]
    pub fn wait_for_log_line(&self, text: &str) -> String {
        let deadline = Instant::now() + secs(20);
        let mut skipped_lines = Vec::new();
        while let Some(remaining_time) = deadline.checked_duration_since(Instant::now())
            && let Ok(line) = self.output.recv_timeout(remaining_time)
        {
            if line.contains(text) {
                return line;
            }
            skipped_lines.push(line);
        }
        panic!("the server never logged {text:?}, only {skipped_lines:#?}");
    }

    /// Waits for `ready_text` in the log, because a connection probe could reach another process
    /// that had bound the port.
    fn start(
        program: &str,
        arguments: &[&str],
        files: &[(&str, &str)],
        address: SocketAddr,
        ready_text: &str,
    ) -> Self {
        let daemon = Self::spawn(program, arguments, files, address);
        daemon.wait_for_log_line(ready_text);
        daemon
    }

    fn spawn(
        program: &str,
        arguments: &[&str],
        files: &[(&str, &str)],
        address: SocketAddr,
    ) -> Self {
        let executable = find_executable(program);
        let name = format!("egress-guard-{program}-{:x}", fastrand::u64(..));
        let directory = env::temp_dir().join(name);
        fs::create_dir(&directory).unwrap();
        for (name, contents) in files {
            fs::write(directory.join(name), contents).unwrap();
        }

        let (reader, writer) = io::pipe().unwrap();
        let (sender, output) = channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        let guard = SPAWN_LOCK.lock();
        let process = Command::new(executable)
            .args(arguments)
            .current_dir(&directory)
            .stdin(Stdio::null())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        drop(guard);
        Self {
            address,
            directory,
            process,
            has_workers: false,
            output,
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if !(self.has_workers && self.signal_nginx("stop")) {
            self.process.kill().ok();
        }
        self.process.wait().ok();
        fs::remove_dir_all(&self.directory).ok();
    }
}

fn find_executable(program: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain([Path::new("/usr/sbin").into()]);
    let mut candidates = directories.map(|directory| directory.join(program));
    candidates.find(|file| file.is_file()).unwrap_or_else(|| {
        panic!(
            "{program} is missing: install nginx-light, nodejs, dnsmasq-base, tinyproxy-bin and microsocks"
        )
    })
}

/// A port that is free for TCP and UDP.
///
/// It lies below the ephemeral range, so that no other test's socket is given it before the
/// server binds it, and above every port that the default policy refuses.
fn find_free_address() -> SocketAddr {
    let _guard = SPAWN_LOCK.lock();
    let mut candidates =
        (0..100).map(|_| SocketAddr::new(ALLOWED_IP, fastrand::u16(11_000..32_000)));
    let is_free = |address: &SocketAddr| {
        TcpListener::bind(address).is_ok() && UdpSocket::bind(address).is_ok()
    };
    candidates.find(is_free).expect("no port is free")
}
