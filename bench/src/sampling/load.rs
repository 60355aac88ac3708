//! Keeps a fixed number of requests in flight, to hosts in round-robin order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::clients::Sender;
use crate::exchange::{Exchange, ExchangeSpec};

pub struct LoadGenerator<S> {
    client: Arc<S>,
    exchanges: Arc<[Exchange]>,
    concurrency: usize,
    /// Persists across runs, so that the next host is always the least recently used.
    next_host_index: Arc<AtomicUsize>,
}

impl<S: Sender> LoadGenerator<S> {
    pub fn new(
        client: Arc<S>,
        server_address: SocketAddr,
        spec: ExchangeSpec,
        host_count: usize,
        concurrency: usize,
    ) -> Result<Self> {
        Ok(Self {
            client,
            exchanges: Exchange::for_hosts(host_count, server_address, spec)?,
            concurrency,
            next_host_index: Arc::default(),
        })
    }

    /// Sends one request to each host, and at least `concurrency` requests in total.
    pub async fn send_to_each_host(&self) -> Result<u64> {
        self.send_to_next_hosts(self.exchanges.len().max(self.concurrency))
            .await
    }

    /// Sends one request to each of the next `requests` hosts.
    pub async fn send_to_next_hosts(&self, requests: usize) -> Result<u64> {
        let started = Arc::new(AtomicUsize::new(0));
        self.run(move || started.fetch_add(1, Ordering::Relaxed) < requests)
            .await
    }

    /// Returns the number of requests made, which is at least `concurrency`.
    pub async fn run_for(&self, duration: Duration) -> Result<u64> {
        let end = Instant::now() + duration;
        let (started, concurrency) = (Arc::new(AtomicUsize::new(0)), self.concurrency);
        self.run(move || {
            started.fetch_add(1, Ordering::Relaxed) < concurrency || Instant::now() < end
        })
        .await
    }

    async fn run(&self, should_send: impl Fn() -> bool + Clone + Send + 'static) -> Result<u64> {
        let mut workers = JoinSet::new();
        for _ in 0..self.concurrency {
            let (client, exchanges) = (self.client.clone(), self.exchanges.clone());
            let (next_host_index, should_send) =
                (self.next_host_index.clone(), should_send.clone());
            let worker = async move {
                let mut requests = 0;
                while should_send() {
                    let host = next_host_index.fetch_add(1, Ordering::Relaxed) % exchanges.len();
                    client.send(&exchanges[host]).await?;
                    requests += 1;
                }
                anyhow::Ok(requests)
            };
            match S::IS_BLOCKING {
                true => workers.spawn_blocking(|| Handle::current().block_on(worker)),
                false => workers.spawn(worker),
            };
        }

        let mut requests = 0;
        while let Some(worker) = workers.join_next().await {
            requests += worker?.context("a request failed")?;
        }
        Ok(requests)
    }
}
