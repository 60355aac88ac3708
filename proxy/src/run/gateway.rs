//! Serves the connections that reach the gateway namespace.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use hyper::Method;
use tokio::net::TcpStream;

use super::dns::NameTable;
use super::network::PROXY_ADDRESS;
use crate::access_log::AccessLogRecord;
use crate::activity::ConnectionActivity;
use crate::authorization::{authorize_target, parse_tunnel_authority};
use crate::connection::serve_connection;
use crate::eviction::EvictionEntry;
use crate::state::ProxyState;
use crate::sync::lock;
use crate::tunnel::Tunnel;

/// A connection to [`PROXY_ADDRESS`] is a proxy client. Any other is served as if it had sent
/// `CONNECT` for its destination.
pub(super) async fn serve_gateway_connection(
    stream: TcpStream,
    client: SocketAddr,
    eviction: Arc<EvictionEntry>,
    state: Arc<ProxyState>,
    names: Arc<Mutex<NameTable>>,
) {
    let Ok(destination) = stream.local_addr() else {
        return;
    };
    let [client, destination] =
        [client, destination].map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
    if destination == PROXY_ADDRESS {
        return serve_connection(stream, client, eviction, state).await;
    }
    let authority = match lock(&names).find_name(destination.ip()) {
        Some(name) => format!("{name}:{}", destination.port()),
        None => destination.to_string(),
    };
    let target = parse_tunnel_authority(&authority, destination.port());
    let record = AccessLogRecord::new(&state, client, Some(&Method::CONNECT));
    let activity = ConnectionActivity::new(eviction);
    stream.set_nodelay(true).ok();
    // A reset is the only way to report a failure to this client.
    stream.set_zero_linger().ok();
    let authorize = |record: &mut _| authorize_target(target, None, record, &activity);
    if let Ok(mut tunnel) = Tunnel::open(record, authorize).await {
        tunnel.run(stream).await;
    }
}
