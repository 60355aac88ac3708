//! Addresses that are not loopback appear only here, on the in-memory network.

use std::io;
use std::net::{IpAddr, SocketAddr};

use egress_guard::Policy;
use egress_guard::testing::Network;
use egress_guard_proxy::{Config, Rules, Server, SetupError};
use tokio::runtime::Runtime;

use crate::process::ProxyProcess;
use crate::sockets::*;

#[test]
fn blocked_and_unknown_hosts_get_same_response() {
    let policy = Policy::default().deny_hosts(["denied.example"]).unwrap();
    let (network, server, _runtime) = start_server(policy);
    network.dns("inside.example", [IpAddr::from([10, 1, 2, 3])]);
    for form in ["CONNECT HOST:443", "GET https://HOST/"] {
        let hosts = [
            "nowhere.example",
            "inside.example",
            "denied.example",
            "169.254.169.254",
            "0x7f.1",
        ];
        let responses = hosts.map(|host| {
            let mut response = send_request_line(&server, &form.replace("HOST", host));
            (response.status, response.read_text(), response.head)
        });
        assert!(
            responses[0].0 == 403 && responses.iter().all(|response| *response == responses[0])
        );
    }
    assert_eq!(network.dials(), []);
}

#[test]
fn connect_to_port_80_is_checked_as_http() {
    let (network, server, _runtime) = start_server(Policy::default());
    network.dns("a.example", [IpAddr::from([45, 1, 2, 3])]);
    let status = |port| send_request_line(&server, &format!("CONNECT a.example:{port}")).status;
    // Nothing listens there, so a port that is allowed gives 502.
    assert_eq!([80, 25, 443].map(status), [403, 403, 502]);
    assert_eq!(network.dials(), [SocketAddr::from(([45, 1, 2, 3], 443))]);
}

#[test]
fn host_and_port_rules_apply_to_tunnels_and_forwarded_requests() {
    let policy = Policy::default()
        .allow_hosts([".a.example:443", "lan*.example:80"])
        .and_then(|policy| policy.allow_http_for_hosts(["lan1.example"]))
        .unwrap()
        .allow_on_port("10.1.2.3/32".parse().unwrap(), 80);
    let (network, server, _runtime) = start_server(policy);
    network.dns("a.example", [IpAddr::from([45, 1, 2, 3])]);
    for name in ["lan1.example", "lan2.example", "lan.a.example"] {
        network.dns(name, [IpAddr::from([10, 1, 2, 3])]);
    }
    // Nothing listens there, so a destination that is allowed gives 502.
    for (line, expected) in [
        ("CONNECT a.example:443", 502),
        ("CONNECT lan1.example:80", 502),
        ("GET http://lan1.example/", 502),
        ("CONNECT a.example:8443", 403),
        ("CONNECT lan.a.example:443", 403),
        ("CONNECT lan2.example:80", 403),
        ("GET http://lan2.example/", 403),
    ] {
        assert_eq!(send_request_line(&server, line).status, expected, "{line}");
    }
}

#[test]
fn listener_address_is_blocked_in_every_notation() {
    let all_networks = ["0.0.0.0/0", "::/0"].map(|network| network.parse().unwrap());
    let policy = all_networks
        .into_iter()
        .fold(Policy::default().allow_http(), Policy::allow);
    let (network, server, _runtime) = start_server(policy);
    network.dns("self.example", [IpAddr::from([127, 0, 0, 1])]);
    for port in [
        server.address().port(),
        server.admin_address().unwrap().port(),
    ] {
        for host in [
            "127.0.0.1",
            "self.example",
            "0.0.0.0",
            "[::]",
            "[::ffff:127.0.0.1]",
            "[::ffff:0:0]",
        ] {
            for line in [
                format!("CONNECT {host}:{port}"),
                format!("GET http://{host}:{port}/"),
            ] {
                assert_eq!(send_request_line(&server, &line).status, 403, "{line}");
            }
        }
    }
    assert_eq!(network.dials(), []);
    let other_address = format!("CONNECT 45.1.2.3:{}", server.address().port());
    assert_eq!(send_request_line(&server, &other_address).status, 502);
}

#[test]
fn proxy_binary_blocks_own_listeners() {
    let proxy = ProxyProcess::start_with_loopback("");
    assert_eq!(proxy.connect(proxy.address, "").status, 403);
    assert_eq!(
        proxy
            .send_request(&format!("GET http://{}/metrics", proxy.admin), "")
            .status,
        403
    );
}

#[test]
fn open_proxy_fails_to_start() {
    let mut config = Config::default();
    config.listen = "192.0.2.1:0".parse().unwrap();
    let started = Server::start(
        config,
        Network::new().client(),
        Rules::default(),
        io::sink(),
    );
    assert!(matches!(started, Err(SetupError::OpenToAll(_))));
}

#[test]
fn reload_and_report_only_policy_block_interface_address() {
    let own = SocketAddr::new(Network::CLIENT_ADDRESS, 443);
    let allowing = Policy::default().allow(own.ip().into());
    let (network, server, _runtime) = start_server(Policy::default());
    network.serve_raw(own.ip(), |mut stream| async move {
        tokio::io::copy(&mut stream, &mut tokio::io::sink())
            .await
            .map(drop)
    });
    let mut rules = Rules::default();
    (rules.policy, rules.report_only) = (allowing, Some(Policy::default()));
    server.reload(rules).unwrap();

    let tunnel = send_request_line(&server, &format!("CONNECT {own}"));
    assert_eq!(tunnel.status, 200);
    let admin = server.admin_address().unwrap();
    let metrics = send_raw_request(admin, "GET /metrics HTTP/1.1\r\n\r\n").read_text();
    assert!(metrics.contains("would_refuse_total 1\n"), "{metrics}");
    server.reload(Rules::default()).unwrap();
    assert!(is_reset(&tunnel.stream));
}

fn start_server(policy: Policy) -> (Network, Server, Runtime) {
    let (runtime, network) = (Runtime::new().unwrap(), Network::new());
    let (mut config, mut rules) = (Config::default(), Rules::default());
    config.listen.set_port(0);
    (config.admin, rules.policy) = (Some(config.listen), policy);
    let server =
        runtime.block_on(async { Server::start(config, network.client(), rules, io::sink()) });
    (network, server.unwrap(), runtime)
}

fn send_request_line(server: &Server, line: &str) -> RawResponse {
    send_raw_request(server.address(), format!("{line} HTTP/1.1\r\n\r\n"))
}
