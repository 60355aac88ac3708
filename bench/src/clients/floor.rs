//! The lower bound set by TLS and the kernel: writes a prebuilt request, and verifies the response
//! in rustls's buffer.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{self, Waker};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::{Sender, build_tls_config_with_resumption};
use crate::exchange::{Exchange, ResponseMode};
use crate::payload::Verifier;
use crate::server::Endpoints;
use crate::workload::HOST_COUNT;

pub struct FloorClient {
    server_address: SocketAddr,
    connector: TlsConnector,
    /// Idle streams, by host index.
    pools: Vec<Mutex<Vec<Stream>>>,
}

impl FloorClient {
    pub fn new(endpoints: &Endpoints, server_address: SocketAddr) -> Result<Self> {
        Ok(Self {
            server_address,
            connector: Arc::new(build_tls_config_with_resumption(&endpoints.roots)?).into(),
            pools: (0..=HOST_COUNT).map(|_| Mutex::default()).collect(),
        })
    }

    fn lock_pool(&self, host: usize) -> MutexGuard<'_, Vec<Stream>> {
        self.pools[host].lock().expect("pooling does not panic")
    }

    async fn connect(&self, exchange: &Exchange) -> Result<Stream> {
        let socket = TcpStream::connect(self.server_address).await?;
        socket.set_nodelay(true)?;
        let name = exchange.server_name.clone();
        Ok(Stream(Box::new(
            self.connector.connect(name, socket).await?,
        )))
    }
}

impl Sender for FloorClient {
    async fn send(&self, exchange: &Exchange) -> Result<()> {
        let is_keep_alive = exchange.spec.response_mode != ResponseMode::Close;
        let idle = is_keep_alive
            .then(|| self.lock_pool(exchange.host).pop())
            .flatten();
        let mut stream = match idle {
            Some(stream) => stream,
            // Boxed, so that the handshake state does not enlarge the future of every request.
            None => Box::pin(self.connect(exchange)).await?,
        };

        stream.0.write_all(&exchange.raw_request).await?;
        stream.0.flush().await?;
        stream.skip_head().await?;
        stream.verify_body(exchange.spec.response_length).await?;

        if exchange.spec.response_length > RUSTLS_READ_SIZE {
            stream.shrink_receive_buffer();
        }
        if is_keep_alive {
            self.lock_pool(exchange.host).push(stream);
        }
        Ok(())
    }
}

/// Boxed, because a pool's spare capacity would otherwise be whole streams.
struct Stream(Box<TlsStream<TcpStream>>);

impl Stream {
    /// The server puts the whole head in its first record.
    async fn skip_head(&mut self) -> Result<()> {
        let record = self.0.fill_buf().await?;
        ensure!(
            record.starts_with(b"HTTP/1.1 200 "),
            "the status is not 200"
        );
        let end = record.windows(4).position(|bytes| bytes == b"\r\n\r\n");
        self.0
            .consume(end.context("the response head spans TLS records")? + 4);
        Ok(())
    }

    async fn verify_body(&mut self, length: usize) -> Result<()> {
        let mut verifier = Verifier::new(length);
        while !verifier.is_complete() {
            let record = self.0.fill_buf().await?;
            ensure!(!record.is_empty(), "the body is truncated");
            verifier.feed(record)?;
            let read = record.len();
            self.0.consume(read);
        }
        Ok(())
    }

    /// rustls shrinks its receive buffer only on the next read attempt.
    fn shrink_receive_buffer(&mut self) {
        let mut cx = task::Context::from_waker(Waker::noop());
        let _ = Pin::new(&mut *self.0).poll_fill_buf(&mut cx);
    }
}

/// The size of rustls's receive buffer until a larger record grows it.
const RUSTLS_READ_SIZE: usize = 4096;
