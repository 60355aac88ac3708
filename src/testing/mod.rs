//! An in-memory network, so that your tests never have to switch the guard off.
//!
//! A client from [`Network::client`] runs the real policy, TLS and HTTP, but opens no socket and
//! queries no nameserver, so any address is harmless. It works under tokio's paused time.
//!
//! ```
//! use egress_guard::http::Response;
//! use egress_guard::{ErrorKind, testing::Network};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let network = Network::new();
//! let agent = network.host("agent.example", async |request| Response::new(request.into_body()));
//! network.dns("inside.example", ["10.0.0.7".parse()?]);
//! let client = network.client().build()?;
//!
//! let reply = client.post("https://agent.example/").body("hi").send().await?;
//! assert_eq!(reply.text(), "hi");
//! assert_eq!(network.requests()[0].headers()["host"], "agent.example");
//!
//! let error = client.get("https://inside.example/").send().await.unwrap_err();
//! assert_eq!(error.kind(), ErrorKind::Blocked);
//! assert_eq!(network.dials(), [(agent, 443).into()]);
//! # Ok(()) }
//! ```

use std::collections::HashMap;
use std::future::pending;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::io::DuplexStream;

use self::authority::Authority;
pub use self::server::ServerStream;
use crate::runtime::lock;
use crate::{Client, ClientBuilder, Lookup, Resolve, TlsConfig};

mod authority;
mod server;

/// The buffer size of each direction of a connection. A write waits while the buffer is full.
const SOCKET_BUFFER_BYTES: usize = 64 * 1024;
/// This network opens no files or sockets, so the client's limits ignore the process's limit.
const MAX_DESCRIPTORS: usize = 65_536;
/// [`Network::host`] allocates the addresses that follow this one.
const BASE_HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(45, 1, 0, 0);

/// Scripted names and servers, and a log of every lookup, dial and request. Clones share them.
///
/// A name that is not scripted does not exist, and an address with no server refuses
/// connections. A server answers on every port of its address, over TLS or plain HTTP.
///
/// A panic in a handler only closes its connection, so assert on [`Network::requests`] instead.
#[derive(Clone)]
pub struct Network {
    authority: Arc<Mutex<Authority>>,
    state: Arc<Mutex<NetworkState>>,
}

#[derive(Default)]
struct NetworkState {
    lookup_handlers: HashMap<String, LookupHandler>,
    endpoints: HashMap<IpAddr, Endpoint>,
    host_count: u32,
    lookups: Vec<String>,
    dials: Vec<SocketAddr>,
    requests: Arc<Mutex<Vec<Request<Bytes>>>>,
}

#[derive(Clone)]
struct LookupHandler(Arc<dyn Fn() -> BoxFuture<'static, io::Result<Lookup>> + Send + Sync>);

#[derive(Clone)]
enum Endpoint {
    /// Holds a function that spawns the server's task for one connection.
    Listening(Arc<dyn Fn(DuplexStream) + Send + Sync>),
    Unreachable,
}

impl Network {
    /// The client's own address. It is public, but blocked because it belongs to the client.
    pub const CLIENT_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(45, 0, 0, 1));

    /// An empty network with a certificate authority of its own.
    ///
    /// # Panics
    ///
    /// If neither of the features `aws-lc-rs` and `ring` is on, since it must make keys.
    pub fn new() -> Self {
        let authority = Authority::new().expect("the test network cannot generate certificates");
        Self {
            authority: Arc::new(Mutex::new(authority)),
            state: Arc::default(),
        }
    }

    /// The default client settings, but on this network and trusting only its authority.
    pub fn client(&self) -> ClientBuilder {
        let tls = TlsConfig::builder().without_bundled_roots();
        let tls = tls.add_roots_pem(self.root_pem()).build();
        let mut builder = Client::builder()
            .resolver(self.clone())
            .max_descriptors(MAX_DESCRIPTORS)
            .tls(tls.expect("the network's own root parses"));
        builder.network = Some(self.clone());
        builder
    }

    /// The authority's certificate, for a [`TlsConfig`] of your own.
    pub fn root_pem(&self) -> String {
        lock(&self.authority).root_pem.clone()
    }

    /// Gives `name` a new public address, serves `handler` there, and returns the address.
    ///
    /// A handler that has state is a plain closure that returns a future:
    ///
    /// ```
    /// use std::sync::atomic::{AtomicU16, Ordering};
    /// use egress_guard::{http::Response, testing::Network};
    ///
    /// let next_status = AtomicU16::new(503);
    /// Network::new().host("flaky.example", move |_request| {
    ///     let status = next_status.swap(200, Ordering::Relaxed);
    ///     async move { Response::builder().status(status).body("").unwrap() }
    /// });
    /// ```
    pub fn host<F, B>(
        &self,
        name: &str,
        handler: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> IpAddr
    where
        F: Future<Output = Response<B>> + Send,
        B: Into<Bytes> + Send + 'static,
    {
        let mut state = lock(&self.state);
        state.host_count += 1;
        let address = Ipv4Addr::from_bits(BASE_HOST_ADDRESS.to_bits() + state.host_count).into();
        drop(state);
        self.dns(name, [address]);
        self.serve(address, handler);
        address
    }

    /// Points `name` at `addresses` from now on. The answer is never cached.
    pub fn dns(&self, name: &str, addresses: impl IntoIterator<Item = IpAddr>) {
        let answer = Lookup::new(addresses, Duration::ZERO);
        self.dns_with(name, move || std::future::ready(Ok(answer.clone())));
    }

    /// Answers each lookup of `name` by calling `answer`, which may wait, fail or vary its result.
    pub fn dns_with<F>(&self, name: &str, answer: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = io::Result<Lookup>> + Send + 'static,
    {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        let answer = LookupHandler(Arc::new(move || Box::pin(answer())));
        lock(&self.state).lookup_handlers.insert(name, answer);
    }

    /// Serves HTTP at `address`, to connections made from now on.
    ///
    /// With the feature `http2`, a client that offers HTTP/2 gets it. Its requests then have the
    /// host in their URI, and no `Host` header.
    pub fn serve<F, B>(
        &self,
        address: IpAddr,
        handler: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Response<B>> + Send,
        B: Into<Bytes> + Send + 'static,
    {
        let log = lock(&self.state).requests.clone();
        let handler = Arc::new(handler);
        let handler = Arc::new(move |request: Request<Bytes>| {
            lock(&log).push(request.clone());
            let handler = handler.clone();
            async move { handler(request).await.map(B::into) }
        });
        self.add_listener(address, cfg!(feature = "http2"), move |stream| {
            stream.serve_http(handler.clone())
        });
    }

    /// Passes each new connection to `address` to `handler`, which may write any bytes at any rate.
    pub fn serve_raw<F>(
        &self,
        address: IpAddr,
        handler: impl Fn(ServerStream) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output: Sized> + Send + 'static,
    {
        self.add_listener(address, false, handler);
    }

    /// Like [`Self::serve_raw`], but negotiates HTTP/2 if the client offers it.
    ///
    /// [`ServerStream::is_http2`] says whether it did. If so, `handler` must read and write frames.
    #[cfg(feature = "http2")]
    pub fn serve_raw_http2<F>(
        &self,
        address: IpAddr,
        handler: impl Fn(ServerStream) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output: Sized> + Send + 'static,
    {
        self.add_listener(address, true, handler);
    }

    /// Makes attempts to connect to `address` hang.
    pub fn black_hole(&self, address: IpAddr) {
        lock(&self.state)
            .endpoints
            .insert(address, Endpoint::Unreachable);
    }

    /// Every name that has been looked up, in order.
    pub fn lookups(&self) -> Vec<String> {
        lock(&self.state).lookups.clone()
    }

    /// Every address that has been dialled, in order, whether or not the connection succeeded.
    pub fn dials(&self) -> Vec<SocketAddr> {
        lock(&self.state).dials.clone()
    }

    /// Every request that has reached a handler, in order. Raw servers add nothing here.
    pub fn requests(&self) -> Vec<Request<Bytes>> {
        lock(&lock(&self.state).requests).clone()
    }

    fn add_listener<F>(
        &self,
        address: IpAddr,
        supports_http2: bool,
        handler: impl Fn(ServerStream) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output: Sized> + Send + 'static,
    {
        let (authority, handler) = (self.authority.clone(), Arc::new(handler));
        let endpoint = Endpoint::Listening(Arc::new(move |stream| {
            let (authority, handler) = (authority.clone(), handler.clone());
            tokio::spawn(async move {
                let accepted = ServerStream::accept(stream, address, &authority, supports_http2);
                if let Ok(stream) = accepted.await {
                    handler(stream).await;
                }
            });
        }));
        lock(&self.state).endpoints.insert(address, endpoint);
    }

    pub(crate) async fn connect(&self, peer: SocketAddr) -> io::Result<DuplexStream> {
        lock(&self.state).dials.push(peer);
        let endpoint = lock(&self.state).endpoints.get(&peer.ip()).cloned();
        match endpoint.ok_or(io::ErrorKind::ConnectionRefused)? {
            Endpoint::Listening(spawn_server) => {
                let (client_stream, server_stream) = tokio::io::duplex(SOCKET_BUFFER_BYTES);
                spawn_server(server_stream);
                Ok(client_stream)
            }
            Endpoint::Unreachable => pending().await,
        }
    }
}

impl Resolve for Network {
    async fn resolve(&self, name: &str) -> io::Result<Lookup> {
        lock(&self.state).lookups.push(name.to_owned());
        let lookup_handler = lock(&self.state).lookup_handlers.get(name).cloned();
        match lookup_handler {
            Some(LookupHandler(answer)) => answer().await,
            None => Ok(Lookup::default()),
        }
    }
}

impl Default for Network {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").finish_non_exhaustive()
    }
}
