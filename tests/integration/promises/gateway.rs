//! An HTTP/2 server that relays each stream to a script that speaks HTTP/1.1.
//!
//! The relay is full duplex, with backpressure. A script that writes a truncated or invalid
//! response resets its stream. A stream that ends or is reset closes the script's pipe.

use std::future::{pending, poll_fn};
use std::pin::pin;

use egress_guard::Bytes;
use futures_util::future::maybe_done;
use h2::server::{Builder, SendResponse};
use h2::{RecvStream, SendStream};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Request, Response, StatusCode};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, DuplexStream};

use crate::support::{encode_chunk, read_head, read_until_closed, write_and_flush};

const PIPE_BUFFER: usize = 64 * 1024;
/// Large enough that a script which does not read blocks only its own stream.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub async fn serve<F: Future<Output: Sized> + Send + 'static>(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    script: impl Fn(DuplexStream) -> F,
) {
    let handshake = Builder::new()
        .initial_connection_window_size(CONNECTION_WINDOW)
        .handshake(connection);
    let Ok(mut connection) = handshake.await else {
        return;
    };
    while let Some(Ok((request, respond))) = connection.accept().await {
        let (gateway_end, script_end) = tokio::io::duplex(PIPE_BUFFER);
        let script = script(script_end);
        tokio::spawn(async move { drop(script.await) });
        tokio::spawn(relay(request, respond, gateway_end));
    }
}

/// h2 resets an unfinished stream when its handles are dropped, after sending what is queued.
async fn relay(request: Request<RecvStream>, mut respond: SendResponse<Bytes>, pipe: DuplexStream) {
    let (reader, mut writer) = tokio::io::split(pipe);
    let mut reader = BufReader::new(reader);
    let mut upload = pin!(maybe_done(relay_request(request, &mut writer)));
    let relay_result = tokio::select! {
        biased;
        relay_result = async {
            upload.as_mut().await;
            pending().await
        } => relay_result,
        relay_result = relay_response(&mut reader, &mut respond) => relay_result,
    };
    if relay_result.is_some() {
        tokio::select! {
            biased;
            () = upload => {}
            () = read_until_closed(&mut reader) => {}
        }
    }
}

async fn relay_request(
    request: Request<RecvStream>,
    script: &mut (impl AsyncWrite + Unpin),
) -> Option<()> {
    let (head, mut body) = request.into_parts();
    let (path, host) = (head.uri.path_and_query()?, head.uri.authority()?);
    let mut text = format!("{} {path} HTTP/1.1\r\nhost: {host}\r\n", head.method);
    for (name, value) in &head.headers {
        text += &format!("{name}: {}\r\n", value.to_str().ok()?);
    }
    let is_chunked = !body.is_end_stream() && !head.headers.contains_key(CONTENT_LENGTH);
    if is_chunked {
        text += "transfer-encoding: chunked\r\n";
    }
    write_and_flush(script, (text + "\r\n").as_bytes()).await?;

    while let Some(data) = body.data().await {
        let data = data.ok()?;
        match is_chunked && !data.is_empty() {
            true => write_and_flush(script, &encode_chunk(&data)).await?,
            false => write_and_flush(script, &data).await?,
        }
        body.flow_control().release_capacity(data.len()).ok()?;
    }
    if is_chunked {
        write_and_flush(script, &encode_chunk(b"")).await?;
    }
    Some(())
}

async fn relay_response(
    script: &mut (impl AsyncBufRead + Unpin),
    respond: &mut SendResponse<Bytes>,
) -> Option<()> {
    let mut head = loop {
        let head = tokio::select! {
            biased;
            _ = poll_fn(|cx| respond.poll_reset(cx)) => return None,
            head = read_head(script) => parse_head(&head?)?,
        };
        if !head.status().is_informational() {
            break head;
        }
        respond.send_informational(head).ok()?;
    };
    head.headers_mut().remove(CONNECTION);
    let is_chunked = head.headers_mut().remove(TRANSFER_ENCODING).is_some();
    let length = match head.headers().get(CONTENT_LENGTH) {
        Some(length) => Some(length.to_str().ok()?.parse().ok()?),
        None => (head.status() == StatusCode::NO_CONTENT).then_some(0),
    };

    let mut body = respond.send_response(head, length == Some(0)).ok()?;
    match length {
        Some(0) => return Some(()),
        Some(length) => relay_bytes(script, &mut body, length).await?,
        None if is_chunked => relay_chunks(script, &mut body).await?,
        None => {
            while wait_for_script_output(script, &mut body).await? {
                relay_available_bytes(script, &mut body, usize::MAX).await?;
            }
        }
    }
    body.send_data(Bytes::new(), true).ok()
}

fn parse_head(text: &str) -> Option<Response<()>> {
    let mut lines = text.lines();
    let status = lines.next()?.strip_prefix("HTTP/1.1 ")?.get(..3)?;
    let mut head = Response::builder().status(status);
    for (name, value) in lines.filter_map(|line| line.split_once(": ")) {
        head = head.header(name, value);
    }
    head.body(()).ok()
}

async fn relay_chunks(
    script: &mut (impl AsyncBufRead + Unpin),
    body: &mut SendStream<Bytes>,
) -> Option<()> {
    loop {
        wait_for_script_output(script, body).await?;
        let mut line = String::new();
        script.read_line(&mut line).await.ok()?;
        let size = usize::from_str_radix(line.trim_end(), 16).ok()?;
        relay_bytes(script, body, size).await?;
        script.read_line(&mut line).await.ok()?;
        if size == 0 {
            return Some(());
        }
    }
}

async fn relay_bytes(
    script: &mut (impl AsyncBufRead + Unpin),
    body: &mut SendStream<Bytes>,
    mut count: usize,
) -> Option<()> {
    while count > 0 {
        wait_for_script_output(script, body).await?.then_some(())?;
        count -= relay_available_bytes(script, body, count).await?;
    }
    Some(())
}

/// Sends as much of what the script has written as flow control allows, and returns how much.
async fn relay_available_bytes(
    script: &mut (impl AsyncBufRead + Unpin),
    body: &mut SendStream<Bytes>,
    limit: usize,
) -> Option<usize> {
    let written = script.fill_buf().await.ok()?;
    body.reserve_capacity(written.len().min(limit));
    while body.capacity() == 0 {
        poll_fn(|cx| body.poll_capacity(cx)).await?.ok()?;
    }
    let count = body.capacity().min(written.len()).min(limit);
    let chunk = Bytes::copy_from_slice(&written[..count]);
    body.send_data(chunk, false).ok()?;
    script.consume(count);
    Some(count)
}

/// Waits until the script writes or closes. It gives `None` if the client resets the stream first.
async fn wait_for_script_output(
    script: &mut (impl AsyncBufRead + Unpin),
    body: &mut SendStream<Bytes>,
) -> Option<bool> {
    tokio::select! {
        biased;
        _ = poll_fn(|cx| body.poll_reset(cx)) => None,
        written = script.fill_buf() => Some(!written.ok()?.is_empty()),
    }
}
