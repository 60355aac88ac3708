use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, TcpListener};

use egress_guard::http::Response;
use egress_guard::testing::Network;
use egress_guard::{ErrorKind, middleware};

pub const PRIVATE: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 7));

/// A network on which `private.example` is at a private address, where a server is listening.
pub fn create_network() -> Network {
    let network = Network::new();
    network.dns("private.example", [PRIVATE]);
    network.serve(PRIVATE, async |_| Response::new("secret"));
    network
}

pub fn create_json_response(status: u16, body: serde_json::Value) -> Response<String> {
    let response = Response::builder().status(status);
    let response = response.header("content-type", "application/json");
    response.body(body.to_string()).unwrap()
}

pub fn find_error_kind(error: &(dyn Error + 'static)) -> Option<ErrorKind> {
    middleware::find_error(error).map(egress_guard::Error::kind)
}

#[track_caller]
pub fn assert_private_host_blocked(network: &Network) {
    assert!(network.lookups().contains(&"private.example".into()));
    assert!(network.dials().iter().all(|peer| peer.ip() != PRIVATE));
}

/// A listener on loopback that nothing should connect to.
pub struct BlockedListener(TcpListener);

impl BlockedListener {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}/", self.0.local_addr().unwrap())
    }

    #[track_caller]
    pub fn assert_no_connection(&self) {
        assert!(self.0.accept().is_err(), "something connected");
    }
}
