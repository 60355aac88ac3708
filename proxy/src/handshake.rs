//! Checks the server name in a tunnel's TLS handshake. Without this, a client could connect to an
//! allowed host and ask for any other site that shares its address.

use std::io::{self, Cursor};

use egress_guard::Origin;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::relay::Relay;

#[derive(Debug, thiserror::Error)]
pub(crate) enum HandshakeError {
    #[error("the TLS ClientHello names another host, {0}")]
    NameMismatch(String),
    #[error("the TLS ClientHello has no server name")]
    MissingName,
    #[error("the tunnel does not begin with a valid TLS handshake")]
    Invalid,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Relays the start of a tunnel, and forwards a ClientHello only if it names the host of `origin`.
/// It returns once no further plaintext ClientHello can follow, and `relay` then takes over.
pub(crate) async fn check_handshake(
    origin: &Origin,
    relay: &mut Relay,
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    server: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<(), HandshakeError> {
    let requires_tls = origin.port() == 443;
    let mut early_data = relay.upload.take_unsent();
    if early_data.is_empty() {
        tokio::select! {
            biased;
            first_byte = client.read_u8() => match first_byte {
                // The client has half-closed, so it can never send a ClientHello.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                first_byte => early_data = vec![first_byte?].into(),
            },
            first_byte = server.read_u8() => {
                // A TLS server never sends first.
                relay.download.queue_unsent(&[first_byte?]);
                return if requires_tls { Err(HandshakeError::Invalid) } else { Ok(()) };
            }
        }
    }
    if !is_record_type(early_data[0]) {
        relay.upload.queue_unsent(&early_data);
        return (!requires_tls).then_some(()).ok_or(HandshakeError::Invalid);
    }

    let mut early_data = Cursor::new(early_data);
    let (sent, received) = (&mut relay.upload.byte_count, &mut relay.download.byte_count);
    for is_retry in [false, true] {
        let mut source = (&mut early_data).chain(&mut *client);
        // ChangeCipherSpec and 0-RTT records may precede the second ClientHello.
        let hello = read_message(&mut source, server, sent, is_retry).await?;
        check_server_name(&hello.payload, origin.host())?;
        forward_bytes(&hello.records, server, sent).await?;

        let response = read_message(server, client, received, true).await?;
        forward_bytes(&response.records, client, received).await?;
        if response.payload.get(6..38) != Some(&HELLO_RETRY_REQUEST_RANDOM) {
            let unread = &early_data.get_ref()[early_data.position() as usize..];
            relay.upload.queue_unsent(unread);
            return Ok(());
        }
    }
    // RFC 8446 section 4.1.4 forbids a second HelloRetryRequest.
    Err(HandshakeError::Invalid)
}

#[derive(Default)]
struct HandshakeMessage {
    /// The records that carried the message, as they were received.
    records: Vec<u8>,
    /// Their payloads, concatenated.
    payload: Vec<u8>,
}

/// Reads records from `source` up to the end of one handshake message. With `allows_other_records`,
/// records of other types that precede the message are forwarded to `sink`.
async fn read_message(
    source: &mut (impl AsyncRead + Unpin),
    sink: &mut (impl AsyncWrite + Unpin),
    byte_count: &mut u64,
    allows_other_records: bool,
) -> Result<HandshakeMessage, HandshakeError> {
    let mut message = HandshakeMessage::default();
    loop {
        let mut record = vec![0; RECORD_HEADER_BYTES];
        source.read_exact(&mut record).await?;
        let length = usize::from(u16::from_be_bytes([record[3], record[4]]));
        let is_handshake = record[0] == HANDSHAKE_RECORD;
        let may_forward = allows_other_records && message.payload.is_empty();
        if length == 0 || !(is_handshake || may_forward && is_record_type(record[0])) {
            return Err(HandshakeError::Invalid);
        }
        record.resize(RECORD_HEADER_BYTES + length, 0);
        let payload = &mut record[RECORD_HEADER_BYTES..];
        source.read_exact(payload).await?;
        if !is_handshake {
            forward_bytes(&record, sink, byte_count).await?;
            continue;
        }
        message.payload.extend_from_slice(payload);
        message.records.extend(record);
        match message.payload[..] {
            // The high byte of the 24-bit length must be 0, which limits a message to 64 KiB.
            [_, 1..=255, ..] => return Err(HandshakeError::Invalid),
            [_, _, high, low, ref body @ ..]
                if body.len() >= usize::from(u16::from_be_bytes([high, low])) =>
            {
                return Ok(message);
            }
            _ => {}
        }
    }
}

/// `payload` must be exactly one ClientHello, so that no second one can pass unchecked behind it.
fn check_server_name(payload: &[u8], host: &str) -> Result<(), HandshakeError> {
    let [_, _, high, low, ref body @ ..] = *payload else {
        return Err(HandshakeError::Invalid);
    };
    if body.len() != usize::from(u16::from_be_bytes([high, low])) {
        return Err(HandshakeError::Invalid);
    }
    let (mut acceptor, mut accepted) = (Acceptor::default(), None);
    // Full-size records, so that the client's fragmentation cannot exhaust rustls's buffer.
    for fragment in payload.chunks(MAX_FRAGMENT_BYTES) {
        let length = (fragment.len() as u16).to_be_bytes();
        let record = [&[HANDSHAKE_RECORD, 3, 1], &length[..], fragment].concat();
        let mut unread = &record[..];
        while !unread.is_empty() {
            (acceptor.read_tls(&mut unread)).map_err(|_| HandshakeError::Invalid)?;
            accepted = acceptor.accept().map_err(|_| HandshakeError::Invalid)?;
        }
    }
    let accepted = accepted.ok_or(HandshakeError::Invalid)?;
    // rustls has validated the name and converted it to lower case.
    match accepted.client_hello().server_name() {
        Some(name) if name.strip_suffix('.').unwrap_or(name) == host => Ok(()),
        Some(name) => Err(HandshakeError::NameMismatch(name.to_owned())),
        None => Err(HandshakeError::MissingName),
    }
}

async fn forward_bytes(
    bytes: &[u8],
    sink: &mut (impl AsyncWrite + Unpin),
    byte_count: &mut u64,
) -> io::Result<()> {
    sink.write_all(bytes).await?;
    *byte_count += bytes.len() as u64;
    Ok(())
}

/// Includes ChangeCipherSpec, alerts and application data, because some servers skip such records
/// before a ClientHello.
fn is_record_type(byte: u8) -> bool {
    matches!(byte, 20..=23)
}

const HANDSHAKE_RECORD: u8 = 22;
const RECORD_HEADER_BYTES: usize = 5;
const MAX_FRAGMENT_BYTES: usize = 1 << 14;
/// The `random` field that marks a ServerHello as a HelloRetryRequest (RFC 8446 section 4.1.3).
const HELLO_RETRY_REQUEST_RANDOM: [u8; 32] = *b"\xcf\x21\xad\x74\xe5\x9a\x61\x11\xbe\x1d\x8c\x02\
    \x1e\x65\xb8\x91\xc2\xa2\x11\x16\x7a\xbb\x8c\x5e\x07\x9e\x09\xe2\xc8\xa8\x33\x9c";
