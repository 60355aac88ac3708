//! Adds a simulated round-trip time to a loopback connection.
//!
//! The whole delay is applied from server to client, to data and to the FIN. A request that the
//! client writes while a FIN is in transit is therefore lost, as it would be on a network.

use std::time::Duration;

use anyhow::Result;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::TcpStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, sleep, sleep_until};

use crate::payload::KB;

/// Returns the server's end of `stream`, after one `round_trip` for the TCP handshake.
pub async fn add_latency(stream: TcpStream, round_trip: Duration) -> DuplexStream {
    sleep(round_trip).await;
    let (server_end, relay_end) = io::duplex(BUFFER_SIZE);
    let (from_client, to_client) = stream.into_split();
    let (from_server, to_server) = io::split(relay_end);
    let (packet_sender, packet_receiver) = mpsc::unbounded_channel();

    tokio::spawn(forward_to_server(from_client, to_server));
    tokio::spawn(schedule_packets(from_server, packet_sender, round_trip));
    tokio::spawn(deliver_packets(packet_receiver, to_client));
    server_end
}

/// Data from the server. Empty `bytes` represents its FIN.
struct Packet {
    arrival_time: Instant,
    bytes: Vec<u8>,
}

async fn forward_to_server(
    mut reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
) -> Result<()> {
    // An error means that one side has closed. The shutdown propagates that to the other.
    let _ = io::copy(&mut reader, &mut writer).await;
    Ok(writer.shutdown().await?)
}

async fn schedule_packets(
    mut reader: impl AsyncRead + Unpin,
    packet_sender: UnboundedSender<Packet>,
    round_trip: Duration,
) -> Result<()> {
    loop {
        let mut bytes = Vec::with_capacity(BUFFER_SIZE);
        let length = reader.read_buf(&mut bytes).await?;
        let arrival_time = Instant::now() + round_trip;
        packet_sender.send(Packet {
            arrival_time,
            bytes,
        })?;
        if length == 0 {
            return Ok(());
        }
    }
}

async fn deliver_packets(
    mut packet_receiver: UnboundedReceiver<Packet>,
    mut writer: impl AsyncWrite + Unpin,
) -> Result<()> {
    while let Some(packet) = packet_receiver.recv().await {
        sleep_until(packet.arrival_time).await;
        writer.write_all(&packet.bytes).await?;
    }
    Ok(writer.shutdown().await?)
}

const BUFFER_SIZE: usize = 16 * KB;
