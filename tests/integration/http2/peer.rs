//! A server that the test drives frame by frame.

use std::collections::HashMap;

use egress_guard::Client;
use egress_guard::testing::{Network, ServerStream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::*;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const ACK: u8 = 1;
pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;
pub const PADDED: u8 = 8;

pub const NO_ERROR: u32 = 0;
pub const INTERNAL_ERROR: u32 = 2;
pub const REFUSED_STREAM: u32 = 7;
pub const CANCEL: u32 = 8;
pub const ENHANCE_YOUR_CALM: u32 = 11;
pub const HTTP_1_1_REQUIRED: u32 = 13;

/// `:status 200` in HPACK.
pub const STATUS_200: u8 = 0x88;
/// The client's flow-control window for each stream.
pub const STREAM_WINDOW: usize = 256 * 1024;
pub const MAX_FRAME_SIZE: usize = 16 * 1024;

pub fn encode_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Encodes the headers of a 200, without END_STREAM.
pub fn encode_response_head(stream: u32) -> Vec<u8> {
    encode_frame(HEADERS, END_HEADERS, stream, &[STATUS_200])
}

/// Encodes a complete 200 with no body.
pub fn encode_empty_response(stream: u32) -> Vec<u8> {
    encode_frame(HEADERS, END_HEADERS | END_STREAM, stream, &[STATUS_200])
}

/// The headers of a 200 with these encoded fields, in as many frames as they need.
pub fn encode_response_head_with(stream: u32, fields: &[u8]) -> Vec<u8> {
    let block = [&[STATUS_200], fields].concat();
    let last = (block.len() - 1) / MAX_FRAME_SIZE;
    let frames = block
        .chunks(MAX_FRAME_SIZE)
        .enumerate()
        .map(|(index, part)| {
            let kind = if index == 0 { HEADERS } else { CONTINUATION };
            let flags = if index == last { END_HEADERS } else { 0 };
            encode_frame(kind, flags, stream, part)
        });
    frames.flatten().collect()
}

/// A literal header field. The name and the value must each be under 127 bytes.
pub fn encode_field(name: &str, value: &str) -> Vec<u8> {
    let (name, value) = (name.as_bytes(), value.as_bytes());
    [&[0, name.len() as u8], name, &[value.len() as u8], value].concat()
}

pub fn encode_end_stream(stream: u32) -> Vec<u8> {
    encode_frame(DATA, END_STREAM, stream, &[])
}

pub fn encode_ping() -> Vec<u8> {
    encode_frame(PING, 0, 0, &[0; 8])
}

pub fn encode_reset(stream: u32, code: u32) -> Vec<u8> {
    encode_frame(RST_STREAM, 0, stream, &code.to_be_bytes())
}

pub fn encode_goaway(last_stream: u32, code: u32) -> Vec<u8> {
    let payload = [
        &last_stream.to_be_bytes(),
        &code.to_be_bytes(),
        DEBUG_TEXT.as_bytes(),
    ];
    encode_frame(GOAWAY, 0, 0, &payload.concat())
}

pub const DEBUG_TEXT: &str = "goaway-debug-data";

pub fn encode_window_update(stream: u32, bytes: usize) -> Vec<u8> {
    encode_frame(WINDOW_UPDATE, 0, stream, &(bytes as u32).to_be_bytes())
}

pub fn encode_settings(stream_limit: Option<u32>) -> Vec<u8> {
    let entry = stream_limit.map(|limit| [&[0, 3][..], &limit.to_be_bytes()].concat());
    encode_frame(SETTINGS, 0, 0, &entry.unwrap_or_default())
}

#[derive(Debug)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl Frame {
    /// The error code of an RST_STREAM, or the increment of a WINDOW_UPDATE.
    pub fn parse_u32_payload(&self) -> u32 {
        u32::from_be_bytes(self.payload[..4].try_into().unwrap())
    }
}

/// A server for `a.example` that passes each accepted connection to the test.
pub struct Server {
    pub network: Network,
    connections: mpsc::UnboundedReceiver<ServerStream>,
}

impl Server {
    pub fn new() -> (Self, Client) {
        let (network, (sender, connections)) = (create_network(), mpsc::unbounded_channel());
        network.serve_raw_http2(parse_ip(PUBLIC_IP), move |stream| {
            std::future::ready(sender.send(stream))
        });
        let client = create_http2_client(&network);
        (
            Self {
                network,
                connections,
            },
            client,
        )
    }

    pub async fn accept_stream(&mut self) -> ServerStream {
        let next = timeout(secs(1), self.connections.recv()).await;
        next.expect("the client should have connected").unwrap()
    }

    pub async fn accept(&mut self, stream_limit: Option<u32>) -> Peer {
        Peer::handshake(self.accept_stream().await, stream_limit)
            .await
            .unwrap()
    }

    /// Returns a connection that has served one request and is idle.
    pub async fn open_idle_connection(
        &mut self,
        client: &Client,
        stream_limit: Option<u32>,
    ) -> Peer {
        let request = spawn_request(client.get(URL));
        let mut peer = self.accept(stream_limit).await;
        peer.respond_to_next_request().await;
        request.await.unwrap().unwrap();
        peer
    }

    pub fn count_dials(&self) -> usize {
        self.network.dials().len()
    }
}

pub struct Peer<S = ServerStream> {
    pub stream: S,
    unread: Vec<u8>,
    /// For each stream, and 0 for the connection: what WINDOW_UPDATE has added, less what was sent.
    credit: HashMap<u32, i64>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Peer<S> {
    pub async fn handshake(mut stream: S, stream_limit: Option<u32>) -> Option<Self> {
        stream.read_exact(&mut [0; 24]).await.ok()?;
        write_and_flush(&mut stream, &encode_settings(stream_limit)).await?;
        Some(Self {
            stream,
            unread: Vec::new(),
            credit: HashMap::new(),
        })
    }

    pub async fn try_send(&mut self, bytes: &[u8]) -> Option<()> {
        write_and_flush(&mut self.stream, bytes).await
    }

    pub async fn send(&mut self, bytes: &[u8]) {
        self.try_send(bytes).await.expect("the client has closed");
    }

    /// Reads the next frame without acknowledging it. Returns `None` once the client has closed.
    pub async fn read_frame(&mut self) -> Option<Frame> {
        loop {
            if let [high, middle, low, kind, flags, a, b, c, d, ref rest @ ..] = self.unread[..]
                && let Some(payload) =
                    rest.get(..u32::from_be_bytes([0, high, middle, low]) as usize)
            {
                let (stream, payload) = (u32::from_be_bytes([a, b, c, d]), payload.to_vec());
                self.unread.drain(..9 + payload.len());
                return Some(Frame {
                    kind,
                    flags,
                    stream,
                    payload,
                });
            }
            self.unread.reserve(4096);
            self.stream
                .read_buf(&mut self.unread)
                .await
                .ok()
                .filter(|&count| count > 0)?;
        }
    }

    /// Reads the next frame, acknowledges SETTINGS and PING, and applies WINDOW_UPDATE.
    pub async fn process_next_frame(&mut self) -> Option<Frame> {
        let next = self.read_frame().await?;
        match (next.kind, next.flags) {
            (SETTINGS, 0) => self.try_send(&encode_frame(SETTINGS, ACK, 0, &[])).await?,
            (PING, 0) => {
                self.try_send(&encode_frame(PING, ACK, 0, &next.payload))
                    .await?
            }
            (WINDOW_UPDATE, _) => {
                *self.credit.entry(next.stream).or_default() += i64::from(next.parse_u32_payload())
            }
            _ => {}
        }
        Some(next)
    }

    pub async fn find_frame(&mut self, kind: u8) -> Option<Frame> {
        loop {
            let next = self.process_next_frame().await?;
            if next.kind == kind {
                return Some(next);
            }
        }
    }

    pub async fn expect_frame(&mut self, kind: u8) -> Frame {
        let found = timeout(secs(1), self.find_frame(kind)).await;
        found
            .expect("timed out waiting for the frame")
            .expect("the client has closed")
    }

    /// The id of the next request's stream.
    pub async fn read_request_stream_id(&mut self) -> u32 {
        self.expect_frame(HEADERS).await.stream
    }

    pub async fn respond_to_next_request(&mut self) {
        let stream = self.read_request_stream_id().await;
        self.send(&encode_empty_response(stream)).await;
    }

    /// Sends a DATA frame as soon as flow control allows it.
    pub async fn send_data(&mut self, stream: u32, flags: u8, payload: &[u8]) {
        let length = payload.len() as i64;
        for (id, initial) in [(0, 65_535), (stream, STREAM_WINDOW as i64)] {
            while *self.credit.entry(id).or_default() + initial < length {
                self.expect_frame(WINDOW_UPDATE).await;
            }
            *self.credit.entry(id).or_default() -= length;
        }
        self.send(&encode_frame(DATA, flags, stream, payload)).await;
    }

    pub async fn fill_window(&mut self, stream: u32) {
        for _ in 0..STREAM_WINDOW / MAX_FRAME_SIZE {
            self.send_data(stream, 0, &[0; MAX_FRAME_SIZE]).await;
        }
    }

    /// Keeps the connection alive for up to `seconds`. Returns whether the client closed it.
    pub async fn wait_for_close(&mut self, seconds: u64) -> bool {
        let closed = async { while self.process_next_frame().await.is_some() {} };
        timeout(secs(seconds), closed).await.is_ok()
    }
}
