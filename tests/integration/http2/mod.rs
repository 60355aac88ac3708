//! Behaviour specific to HTTP/2. The promises that hold for both versions are in `promises/`.

use std::sync::Mutex;

use egress_guard::testing::Network;
use egress_guard::{Client, Error, RequestBuilder, Response};
use futures_util::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::support::*;

mod floods;
mod messages;
mod peer;
mod refusals;
mod sharing;
mod small_frames;
mod sockets;
mod streams;

fn create_http2_client(network: &Network) -> Client {
    network.client().offer_http2().build().unwrap()
}

/// Sends `request` from a new task, so that the test can drive the server.
fn spawn_request(request: RequestBuilder) -> JoinHandle<Result<Response, Error>> {
    tokio::spawn(request.send())
}

/// Sends `count` requests at once, each from a task of its own. All of them must succeed.
async fn send_concurrently(client: &Client, count: usize) {
    for result in join_all((0..count).map(|_| spawn_request(client.get(URL)))).await {
        result.unwrap().unwrap();
    }
}

/// Sends `request` with a body. `hook` runs once, after checkout and before the first write.
async fn post_with_hook(
    request: RequestBuilder,
    hook: impl FnOnce() + Send + 'static,
) -> Result<Response, Error> {
    let hook = Mutex::new(Some(hook));
    let request = request.body("hi").before_send(move |_| {
        hook.lock()
            .unwrap()
            .take()
            .into_iter()
            .for_each(|run| run());
        Ok(())
    });
    request.send().await
}

/// Paused time advances only when every task is idle.
async fn wait_until_tasks_idle() {
    sleep(ms(1)).await;
}

/// `a.example` responds to each request after 1 s.
fn create_slow_network() -> Network {
    let network = create_network();
    for address in [PUBLIC_IP, PUBLIC_IP_2] {
        network.serve(parse_ip(address), async |_| {
            sleep(secs(1)).await;
            build_response(200, "ok")
        });
    }
    network
}

fn count_alive_tasks() -> usize {
    let metrics = tokio::runtime::Handle::current().metrics();
    metrics.num_alive_tasks()
}
