//! The accept loop, which evicts connections so that it can always accept another.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::eviction::{EvictionEntry, EvictionQueue};

/// Spawns a task for each connection, and never returns. It evicts a connection while more than
/// `max_connections` are open, and whenever `accept` fails.
pub(crate) async fn accept_connections<T, F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    max_connections: usize,
    tasks: &mut JoinSet<()>,
    serve: impl Fn(TcpStream, SocketAddr, Arc<EvictionEntry>) -> F + Clone + Send + 'static,
) -> T {
    let queue = Arc::<EvictionQueue>::default();
    let min_candidates = SPARE_CONNECTIONS.min(max_connections);
    let (mut next_id, mut overloaded_at) = (0, None);
    loop {
        while tasks.try_join_next().is_some() {}
        if tasks.len() <= max_connections / 2 {
            overloaded_at = None;
        }
        if tasks.len() <= max_connections || queue.count_candidates() <= min_candidates {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(_) = tasks.join_next() => continue,
            };
            match accepted {
                Ok((stream, client)) => {
                    next_id += 1;
                    let entry = Arc::new(EvictionEntry::new(queue.clone(), next_id));
                    let serve = serve.clone();
                    tasks.spawn(async move {
                        tokio::select! {
                            biased;
                            () = serve(stream, client, entry.clone()) => {}
                            () = entry.wait_for_eviction() => {}
                        }
                    });
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                // Most likely no descriptor is free.
                Err(_) => {}
            }
        }
        queue.request_eviction(overloaded_at.get_or_insert_with(Instant::now).elapsed());
        tokio::select! {
            Some(_) = tasks.join_next() => {}
            () = sleep(RETRY_INTERVAL) => {}
        }
    }
}

/// How many connections without a permit are always allowed, so that a full proxy can still respond
/// with 503.
pub(crate) const SPARE_CONNECTIONS: usize = 32;
/// The time between attempts to evict or to accept, if no connection closes.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
