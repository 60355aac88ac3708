//! Promise 4 at the TLS layer: record bytes that carry no response data are bounded too.

use egress_guard::ErrorKind;
use rustls::ConnectionTrafficSecrets::{Aes128Gcm, Aes256Gcm, Chacha20Poly1305};
use rustls::crypto::cipher::OutboundPlainMessage;
use rustls::{ContentType, ProtocolVersion, ServerConnection};
use tokio::io::AsyncReadExt;

use super::helpers::*;

/// The maximum number of socket bytes before the end of the response headers.
fn get_socket_read_limit() -> usize {
    select_by_version(2 << 20, 256 << 10)
}

/// A 200 whose headers take over 400 bytes.
fn encode_long_head() -> Vec<u8> {
    let field = [&[0, 1, b'x', 100][..], &[b'y'; 100]].concat();
    let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    let headers = [0, 1, 161, 1, 5, 0, 0, 0, 1, 0x88];
    select_by_version(
        encode_response(&["x: y"; 70], b""),
        [&settings[..], &headers, &field.repeat(4)].concat(),
    )
}

async fn wait_for_request(stream: &mut impl Duplex) -> Option<()> {
    read_head(stream).await?;
    if select_by_version(false, true) {
        // The rest of the preface, and then frames up to HEADERS.
        let (mut header, mut length) = ([0; 9], 6);
        while header[3] != 1 {
            stream.read_exact(&mut vec![0; length]).await.ok()?;
            stream.read_exact(&mut header).await.ok()?;
            length = u16::from_be_bytes([header[1], header[2]]).into();
        }
    }
    Some(())
}

/// One TLS 1.3 record for each of `bytes`. The first 256 records share the `padding`.
fn encrypt_padded_records(session: ServerConnection, bytes: &[u8], padding: usize) -> Vec<u8> {
    let suite = session.negotiated_cipher_suite().unwrap().tls13().unwrap();
    let (first, secrets) = session.dangerous_extract_secrets().unwrap().tx;
    let (Aes128Gcm { key, iv } | Aes256Gcm { key, iv } | Chacha20Poly1305 { key, iv }) = secrets
    else {
        panic!("an unknown cipher");
    };
    let mut encrypter = suite.aead_alg.encrypter(key, iv);
    let records = bytes.iter().zip(0..).map(|(&byte, index)| {
        // rustls cannot pad. So the true type goes in the payload, and the one it appends is zero.
        let mut payload = vec![0; 2 + if index < 256 { padding / 256 } else { 0 }];
        (payload[0], payload[1]) = (byte, ContentType::ApplicationData.into());
        let message = OutboundPlainMessage {
            typ: ContentType::Unknown(0),
            version: ProtocolVersion::TLSv1_2,
            payload: payload[..].into(),
        };
        encrypter.encrypt(message, first + index).unwrap().encode()
    });
    records.collect::<Vec<_>>().concat()
}

#[tokio::test]
async fn padded_tls_records_hit_read_limit() {
    let loopback = LoopbackFixture::new().await;
    // The count is checked between reads, and one read may take 512 KiB from the socket.
    for (percent, expected) in [(90, Ok(200)), (150, Err(ErrorKind::TooLarge))] {
        let mut config = loopback.create_server_config();
        config.enable_secret_extraction = true;
        // aws-lc's encrypter must begin at the first record, so no ticket may come before ours.
        config.send_tls13_tickets = 0;
        let server = serve_connections(config, move |mut stream| async move {
            wait_for_request(&mut stream).await?;
            let (mut socket, session) = stream.into_inner();
            let records = encrypt_padded_records(
                session,
                &encode_long_head(),
                get_socket_read_limit() * percent / 100,
            );
            write_and_flush(&mut socket, &records).await?;
            read_until_closed(&mut socket).await;
            Some(())
        });
        let client = loopback.client_builder().build().unwrap();
        let result = client.get(server.await.url()).send().await;
        let status = result.map(|response| response.status().as_u16());
        assert_eq!(status.map_err(|error| error.kind()), expected);
    }
}
