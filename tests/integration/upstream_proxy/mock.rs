//! An in-memory CONNECT and SOCKS5 proxy, which also acts as the target server.

use std::net::{IpAddr, SocketAddr};

use egress_guard::testing::{Network, ServerStream};
use egress_guard::{ClientBuilder, Policy};
use tokio::io::AsyncReadExt;

use crate::support::*;

pub const SCHEMES: [&str; 2] = ["http", "socks5"];
/// A SOCKS5 server's choice of no authentication, and then its reply of success.
pub const SOCKS_SUCCESS: &[u8] = b"\x05\x00\x05\x00\x00\x01\0\0\0\0\0\0";

pub struct MockProxy {
    pub network: Network,
    /// Each tunnel's target, as `host:port`. A SOCKS5 login comes first, as `user password`.
    pub targets: Log<String>,
}

impl MockProxy {
    /// The proxy is at [`PRIVATE_IP`]. Its targets redirect `/?URL` to that URL.
    pub fn new() -> Self {
        let (network, targets) = (create_network(), Log::new());
        let log = targets.clone();
        network.serve_raw(parse_ip(PRIVATE_IP), move |stream| {
            serve(stream, log.clone())
        });
        Self { network, targets }
    }

    pub fn client_builder(&self, scheme: &str) -> ClientBuilder {
        let builder = self.network.client().policy(create_http_policy());
        builder.proxy(format!("{scheme}://{PRIVATE_IP}:3128"))
    }
}

pub fn create_http_policy() -> Policy {
    Policy::default().allow_http()
}

/// Returns a network whose server at [`PRIVATE_IP`] writes `proxy_reply` on each connection.
pub fn create_fixed_reply_proxy(proxy_reply: &[u8]) -> Network {
    let (network, proxy_reply) = (create_network(), proxy_reply.to_vec());
    network.serve_raw(parse_ip(PRIVATE_IP), move |mut stream| {
        let proxy_reply = proxy_reply.clone();
        async move {
            write_and_flush(&mut stream, &proxy_reply).await;
            read_until_closed(&mut stream).await;
        }
    });
    network
}

async fn serve(mut stream: ServerStream, targets: Log<String>) -> Option<()> {
    if stream.read_u8().await.ok()? == 5 {
        socks_handshake(&mut stream, &targets).await?;
    } else {
        targets.push(read_head(&mut stream).await?.split(' ').nth(1)?.to_owned());
        write_and_flush(&mut stream, b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    loop {
        let request = read_request(&mut stream).await?;
        let proxy_reply = match request.split(' ').nth(1)?.strip_prefix("/?") {
            Some(url) => format!("HTTP/1.1 302 F\r\nlocation: {url}\r\ncontent-length: 0\r\n\r\n")
                .into_bytes(),
            None => OK_RESPONSE.to_owned(),
        };
        write_and_flush(&mut stream, &proxy_reply).await?;
    }
}

async fn socks_handshake(stream: &mut ServerStream, targets: &Log<String>) -> Option<()> {
    if read_length_prefixed(stream).await?.contains('\x02') {
        write_and_flush(stream, &[5, 2]).await?;
        stream.read_u8().await.ok()?;
        let (user, password) = (
            read_length_prefixed(stream).await?,
            read_length_prefixed(stream).await?,
        );
        targets.push(format!("{user} {password}"));
        write_and_flush(stream, &[1, 0]).await?;
    } else {
        write_and_flush(stream, &SOCKS_SUCCESS[..2]).await?;
    }

    let address = match stream.read_u32().await.ok()? {
        0x0501_0001 => IpAddr::V4(stream.read_u32().await.ok()?.into()),
        0x0501_0004 => IpAddr::V6(stream.read_u128().await.ok()?.into()),
        0x0501_0003 => {
            let name = read_length_prefixed(stream).await?;
            targets.push(format!("{name}:{}", stream.read_u16().await.ok()?));
            return write_and_flush(stream, &SOCKS_SUCCESS[2..]).await;
        }
        _ => return None,
    };
    targets.push(SocketAddr::new(address, stream.read_u16().await.ok()?).to_string());
    write_and_flush(stream, &SOCKS_SUCCESS[2..]).await
}

/// Reads a length, and then that many bytes.
async fn read_length_prefixed(stream: &mut ServerStream) -> Option<String> {
    let mut bytes = vec![0; stream.read_u8().await.ok()?.into()];
    stream.read_exact(&mut bytes).await.ok()?;
    String::from_utf8(bytes).ok()
}
