use std::thread;

use egress_guard::{ErrorKind, http};

use crate::support::{assert_private_host_blocked, create_network};

recipe!("blocking");

#[test]
fn threads_without_runtime_share_connection() {
    let network = create_network();
    network.host("a.example", async |_| http::Response::new("ok"));
    let blocking = Blocking::new(network.client().build().unwrap()).unwrap();
    let get = || assert_eq!(blocking.get("https://a.example/").unwrap().text(), "ok");

    get();
    thread::scope(|scope| scope.spawn(get).join().unwrap());
    assert_eq!(network.dials().len(), 1);

    let error = blocking.get("https://private.example/").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Blocked);
    assert_private_host_blocked(&network);
}
