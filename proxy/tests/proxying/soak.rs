//! Seeded valid and invalid traffic from several tenants, under constant reloads.

use std::io::Write;
use std::net::SocketAddr;
use std::{env, fs, mem, thread};

use crate::process::{LOOPBACK_POLICY, ProxyProcess, create_tenant_header, create_token_file};
use crate::sockets::*;

const TENANTS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

#[test]
fn short_soak_leaks_nothing() {
    run_soak(800);
}

#[test]
#[ignore = "takes minutes"]
fn long_soak_leaks_nothing() {
    run_soak(env::var("SOAK_REQUESTS").map_or(200_000, |count| count.parse().unwrap()));
}

fn run_soak(count: u64) {
    let mut proxy = ProxyProcess::start(
        "",
        &[
            ("policy", LOOPBACK_POLICY),
            ("tokens", &create_token_file(&TENANTS)),
        ],
    );
    let log = mem::replace(&mut proxy.log, std::sync::mpsc::channel().1);
    let reader = thread::spawn(|| {
        let lines = log
            .into_iter()
            .map(|line| line.parse::<serde_json::Value>().unwrap());
        lines.filter(|line| line["outcome"].is_string()).count() as u64
    });
    let (address, echo, body_echo) = (proxy.address, start_echo_server(), start_body_echo_server());
    let process = format!("/proc/{}", proxy.child.id());
    let sockets = || fs::read_dir(format!("{process}/fd")).unwrap().count();
    let (baseline_count, steps_per_worker) = (sockets(), count / 2 / TENANTS.len() as u64);

    let [first_half, second_half] = [0, 1].map(|half| {
        thread::scope(|scope| {
            let workers = Vec::from_iter((0..).zip(TENANTS).map(|(index, tenant)| {
                let seeds = (0..steps_per_worker).map(move |step| half << 60 | index << 40 | step);
                scope.spawn(move || {
                    seeds.for_each(|seed| run_scenario(address, tenant, seed, echo, body_echo))
                })
            }));
            while !workers.iter().all(|worker| worker.is_finished()) {
                assert!(
                    !proxy
                        .reload("policy", LOOPBACK_POLICY)
                        .contains("not reloaded")
                );
            }
        });
        wait_until(|| proxy.get_metric("open") == 0);
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let resident = status
            .split("RssAnon:")
            .nth(1)
            .unwrap()
            .split_whitespace()
            .next();
        resident.unwrap().parse::<u64>().unwrap()
    });
    println!("{count} scenarios: {first_half} KiB after half, {second_half} KiB at the end");
    assert!(second_half < first_half + (16 << 10));
    // The pool may keep a connection or two for each worker.
    wait_until(|| sockets() <= baseline_count + 2 * TENANTS.len());

    let scenario_count = steps_per_worker * 2 * TENANTS.len() as u64;
    assert_eq!(proxy.get_metric("decisions_total"), scenario_count);
    assert_eq!(
        proxy.get_metric(r#"tunnels_closed_total{end="revoked"}"#),
        0
    );
    let lost = proxy.get_metric("log_lines_lost_total");
    proxy.send_signal("TERM");
    assert_eq!(proxy.wait_for_exit(), Some(0));
    assert!(
        (scenario_count.saturating_sub(lost)..=scenario_count).contains(&reader.join().unwrap())
    );
}

/// Sends one random tunnel or request, and checks the status or the echoed bytes.
fn run_scenario(
    proxy: SocketAddr,
    tenant: &str,
    seed: u64,
    echo: SocketAddr,
    body_echo: SocketAddr,
) {
    let mut random = fastrand::Rng::with_seed(seed);
    let longest = 1 << random.usize(1..20);
    let (login, bytes) = (
        create_tenant_header(tenant),
        generate_bytes(seed, random.usize(1..longest)),
    );
    let connect = |target| format!("CONNECT {target} HTTP/1.1\r\n{login}\r\n").into_bytes();
    let post = |path| {
        let length = format!("content-length: {}", bytes.len());
        let head = format!("POST http://{body_echo}/{path} HTTP/1.1\r\n{login}{length}\r\n\r\n");
        connect_and_write(proxy, [head.as_bytes(), &bytes].concat())
    };
    match random.u8(..10) {
        0..3 => {
            let (early, late) = bytes.split_at(random.usize(..bytes.len().min(2000)));
            let response = send_raw_request(proxy, [&connect(echo), early].concat());
            assert!(
                send_and_read_to_end(&response.stream, late) == [&bytes[..], b"bye"].concat(),
                "{seed}"
            );
        }
        3..5 => {
            let mut response = RawResponse::read(post("whole"));
            assert!(
                read_body(&mut response.stream, &response.head).unwrap() == bytes,
                "{seed}"
            );
        }
        5 => {
            let mut stream = post("cut");
            let whole = read_head(&mut stream).and_then(|head| read_body(&mut stream, &head));
            assert!(whole.is_err(), "{seed}");
        }
        // These two disconnect early, with bytes unread.
        6 => drop(send_raw_request(
            proxy,
            [&connect(echo), &bytes[..bytes.len().min(2000)]].concat(),
        )),
        7 => assert_eq!(RawResponse::read(post("whole")).status, 200, "{seed}"),
        8 => assert_eq!(
            send_raw_request(proxy, connect(proxy)).status,
            403,
            "{seed}"
        ),
        _ => assert_eq!(
            send_raw_request(proxy, [b"\0", &bytes[..]].concat()).status,
            400,
            "{seed}"
        ),
    }
}

/// Responds with the request's body, or for `/cut` with all but its last byte.
fn start_body_echo_server() -> SocketAddr {
    start_tcp_server(|mut stream| {
        loop {
            let head = read_head(&mut stream)?;
            let body = read_body(&mut stream, &head)?;
            let response = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len());
            stream.write_all(response.as_bytes())?;
            if head.starts_with("POST /cut") {
                return stream.write_all(&body[..body.len() - 1]);
            }
            stream.write_all(&body)?;
        }
    })
}
