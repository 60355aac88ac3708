//! The origin servers. Tunnels carry plaintext, since no proxy inspects them.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use bytes::Bytes;
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Request, Response};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

use crate::payload::{self, KB};

pub async fn start(nameserver: SocketAddr) -> Result<()> {
    listen(ECHO_PORT, echo)?;
    listen(SOURCE_PORT, send_blocks)?;
    listen(HTTP_PORT, serve_http)?;

    let client_socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 53)).await?;
    let upstream_socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    upstream_socket.connect(nameserver).await?;
    tokio::spawn(relay_queries(client_socket, upstream_socket));
    Ok(())
}

/// Returns a message that depends on `number`, so that a misrouted or cached response is detected.
pub fn create_message(number: usize) -> Bytes {
    let start = number % (BLOCK_SIZE - MESSAGE_SIZE);
    payload::get_prefix(BLOCK_SIZE).slice(start..start + MESSAGE_SIZE)
}

fn listen<F>(port: u16, serve: fn(TcpStream) -> F) -> io::Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let socket = TcpSocket::new_v4()?;
    socket.set_nodelay(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    let listener = socket.listen(4096)?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    Ok(())
}

async fn echo(mut stream: TcpStream) -> Result<()> {
    let mut buffer = [0; 2 * MESSAGE_SIZE];
    while let length @ 1.. = stream.read(&mut buffer).await? {
        stream.write_all(&buffer[..length]).await?;
    }
    Ok(())
}

async fn send_blocks(mut stream: TcpStream) -> Result<()> {
    loop {
        stream.write_all(&payload::get_prefix(BLOCK_SIZE)).await?;
    }
}

/// Responds to `GET /N` with `create_message(N)`.
async fn serve_http(stream: TcpStream) -> Result<()> {
    let service = service_fn(|request: Request<_>| async move {
        let number = request.uri().path().trim_start_matches('/').parse();
        let mut response = Response::new(Full::new(number.map(create_message).unwrap_or_default()));
        let no_store = HeaderValue::from_static("no-store");
        response.headers_mut().insert(CACHE_CONTROL, no_store);
        Ok::<_, Infallible>(response)
    });
    let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    Ok(connection.await?)
}

/// Puts the benchmark's nameserver on port 53, because resolv.conf cannot name another.
async fn relay_queries(client_socket: UdpSocket, upstream_socket: UdpSocket) -> Result<()> {
    let mut buffer = [0; 1500];
    loop {
        let (length, client) = client_socket.recv_from(&mut buffer).await?;
        upstream_socket.send(&buffer[..length]).await?;
        let length = upstream_socket.recv(&mut buffer).await?;
        client_socket.send_to(&buffer[..length], client).await?;
    }
}

pub const HTTP_PORT: u16 = 80;
pub const ECHO_PORT: u16 = 443;
/// Sends the same block repeatedly, until the client disconnects.
pub const SOURCE_PORT: u16 = 8443;

pub const MESSAGE_SIZE: usize = 300;
pub const BLOCK_SIZE: usize = 250 * KB;
