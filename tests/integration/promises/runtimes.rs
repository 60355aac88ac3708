//! One client on several tokio runtimes.

use egress_guard::{Client, ErrorKind};
use tokio::runtime::{Builder, Runtime};

use super::helpers::*;

/// Servers on a runtime of their own, and a client that was built outside any.
struct Fixture {
    client: Client,
    server: Server,
    _server_runtime: Runtime,
}

impl Fixture {
    fn new() -> Self {
        let server_runtime = Runtime::new().unwrap();
        let loopback = server_runtime.block_on(LoopbackFixture::new());
        Self {
            client: loopback.client_builder().timeout(secs(10)).build().unwrap(),
            server: server_runtime.block_on(loopback.start_ok_server()),
            _server_runtime: server_runtime,
        }
    }

    /// The name's TTL is zero, so this also needs a lookup.
    fn send_and_check_reuse(&self, runtime: &Runtime) -> bool {
        let response = runtime.block_on(self.client.post(self.server.url()).body("x").send());
        response.unwrap().receipt().hops[0].reused
    }
}

fn create_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn each_runtime_keeps_own_connections_while_others_are_idle() {
    let (fixture, runtimes) = (
        Fixture::new(),
        [create_runtime(), create_runtime(), create_runtime()],
    );
    assert!(
        runtimes
            .iter()
            .all(|runtime| !fixture.send_and_check_reuse(runtime))
    );
    assert!(
        runtimes
            .iter()
            .all(|runtime| fixture.send_and_check_reuse(runtime))
    );
}

#[test]
fn runtime_shutdown_closes_only_its_connections() {
    let (fixture, long_lived, short_lived) = (Fixture::new(), create_runtime(), create_runtime());
    assert!(
        !fixture.send_and_check_reuse(&short_lived) && !fixture.send_and_check_reuse(&long_lived)
    );
    drop(short_lived);
    assert_eq!(fixture.client.stats().idle_connections, 1);
    assert!(fixture.send_and_check_reuse(&long_lived));
}

#[test]
fn short_lived_runtimes_on_many_threads_lose_no_request() {
    let fixture = Fixture::new();
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| {
                assert!((0..20).all(|_| !fixture.send_and_check_reuse(&create_runtime())))
            });
        }
    });
    assert_eq!(fixture.server.accepted.len(), 80);
}

#[test]
fn stream_deadline_fires_on_other_runtime() {
    let (server_runtime, opening_runtime, reading_runtime) =
        (Runtime::new().unwrap(), create_runtime(), create_runtime());
    let loopback = server_runtime.block_on(LoopbackFixture::new());
    let server = server_runtime.block_on(
        loopback.start_tls_server(|stream| serve_fixed_response(stream, CHUNKED_HEAD.into())),
    );
    let client = loopback.client_builder().timeout(secs(2)).build().unwrap();
    let mut stream = opening_runtime
        .block_on(client.get(server.url()).stream())
        .unwrap();

    let read = reading_runtime.block_on(async {
        tokio::select! {
            biased;
            () = tokio::time::sleep(secs(10)) => panic!("the deadline did not fire"),
            read = stream.chunk() => read,
        }
    });
    assert_error_kind(read, ErrorKind::Timeout);
}
