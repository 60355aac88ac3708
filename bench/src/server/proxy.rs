//! A CONNECT proxy that connects every tunnel to `server_address`, ignoring the request target.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

pub async fn serve(listener: TcpListener, server_address: SocketAddr) -> Result<()> {
    loop {
        let (client, _) = listener.accept().await?;
        tokio::spawn(serve_tunnel(client, server_address));
    }
}

async fn serve_tunnel(client: TcpStream, server_address: SocketAddr) -> Result<()> {
    client.set_nodelay(true)?;
    let mut client = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(
            client.read_line(&mut head).await? > 0,
            "the request head is truncated"
        );
    }
    ensure!(
        head.starts_with("CONNECT "),
        "the request method is not CONNECT"
    );

    let mut upstream = TcpStream::connect(server_address).await?;
    upstream.set_nodelay(true)?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    copy_bidirectional(&mut client, &mut upstream).await?;
    Ok(())
}
