//! One client's connection: HTTP through hyper, until it ends or becomes a tunnel.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::access_log::AccessLogRecord;
use crate::activity::ConnectionActivity;
use crate::authorization::authorize_request;
use crate::client_io::{ClientIo, close_gracefully};
use crate::error_response::ErrorResponse;
use crate::eviction::EvictionEntry;
use crate::forward::{ForwardedBody, forward_request};
use crate::state::ProxyState;
use crate::sync::lock;
use crate::tunnel::Tunnel;

/// What the requests on a connection share with its task.
struct ConnectionState {
    state: Arc<ProxyState>,
    client: SocketAddr,
    activity: Arc<ConnectionActivity>,
    tunnel: Mutex<Option<Box<Tunnel>>>,
}

/// Why hyper stopped serving a connection that is still open.
enum Transition {
    Tunnel(Box<Tunnel>),
    /// `head_timeout` has passed since the last response. Holds any bytes of the next request.
    KeepAlive(Bytes),
}

pub(crate) async fn serve_connection(
    mut stream: TcpStream,
    client: SocketAddr,
    eviction: Arc<EvictionEntry>,
    state: Arc<ProxyState>,
) {
    stream.set_nodelay(true).ok();
    let socket = SockRef::from(&stream);
    socket.set_tcp_keepalive(&TCP_KEEPALIVE).ok();
    let connection = Arc::new(ConnectionState {
        state,
        client: SocketAddr::new(client.ip().to_canonical(), client.port()),
        activity: Arc::new(ConnectionActivity::new(eviction)),
        tunnel: Mutex::default(),
    });
    let mut unparsed = Bytes::new();
    // Boxed, so that hyper's state is freed while the connection is a tunnel or is idle.
    while let Some(open) = Box::pin(serve_http(stream, unparsed, &connection)).await {
        (stream, unparsed) = match open {
            (stream, Transition::Tunnel(mut tunnel)) => return tunnel.run(stream).await,
            (stream, Transition::KeepAlive(unparsed)) => (stream, unparsed),
        };
        if unparsed.is_empty() && !wait_for_request(&stream, &connection.state).await {
            return;
        }
    }
}

/// Waits on an idle keep-alive connection. Returns false if the connection should be closed.
///
/// The connection has already been idle for `head_timeout`, so it outlasts the time announced in
/// `Keep-Alive` by that margin.
async fn wait_for_request(stream: &TcpStream, state: &ProxyState) -> bool {
    let mut first_byte = [0];
    tokio::select! {
        biased;
        result = stream.peek(&mut first_byte) => result.is_ok(),
        () = sleep(state.config.limits.idle_timeout) => false,
        _ = state.wait_for_shutdown() => false,
    }
}

/// Serves requests until the connection closes, or until the returned transition.
async fn serve_http(
    stream: TcpStream,
    unparsed: Bytes,
    connection: &Arc<ConnectionState>,
) -> Option<(TcpStream, Transition)> {
    let (state, limits) = (&connection.state, &connection.state.config.limits);
    let client_io = ClientIo::new(
        stream,
        unparsed,
        connection.activity.clone(),
        limits.idle_timeout,
    );
    let has_seen_request = AtomicBool::new(false);
    let service = service_fn(|request: Request<Incoming>| {
        has_seen_request.store(true, Relaxed);
        if request.method() == Method::CONNECT {
            connection.activity.has_seen_connect.store(true, Relaxed);
        }
        Box::pin(handle_request(request, connection.clone()))
    });
    let mut http = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.head_timeout)
        .max_header_size(limits.max_head_bytes)
        .max_buf_size(limits.max_head_bytes.max(BUFFER_BYTES))
        .auto_date_header(false)
        .serve_connection(TokioIo::new(client_io), service);

    let result = tokio::select! {
        biased;
        result = poll_fn(|cx| http.poll_without_shutdown(cx)) => result,
        _ = state.wait_for_shutdown() => {
            std::pin::Pin::new(&mut http).graceful_shutdown();
            poll_fn(|cx| http.poll_without_shutdown(cx)).await
        }
    };
    let parts = http.into_parts();
    let is_flushed = !parts.io.inner().is_write_blocked();
    let stream = parts.io.into_inner().into_stream();
    connection.activity.release_unused_permit();
    let tunnel = lock(&connection.tunnel).take();
    match (result, tunnel) {
        (Ok(()), Some(mut tunnel)) => {
            tunnel.queue_early_data(&parts.read_buf);
            return Some((stream, Transition::Tunnel(tunnel)));
        }
        (Ok(()), None) => close_gracefully(stream).await,
        (Err(error), _) if error.is_parse() => {
            AccessLogRecord::new(state, connection.client, None)
                .log_rejection(ErrorResponse::from_parse_error(&error));
            close_gracefully(stream).await;
        }
        // hyper's timer also runs between requests, where it must not close the connection.
        (Err(error), _) if error.is_timeout() && is_flushed => {
            // Some clients send an empty line after a body (RFC 9112 section 2.2).
            let unparsed = Bytes::copy_from_slice(parts.read_buf.trim_ascii_start());
            let transition = Transition::KeepAlive(unparsed);
            return has_seen_request
                .load(Relaxed)
                .then_some((stream, transition));
        }
        // Reset the connection. A normal close would look like the end of a body that has no
        // `Content-Length`.
        (Err(_), _) => drop(stream.set_zero_linger()),
    }
    None
}

async fn handle_request(
    request: Request<Incoming>,
    connection: Arc<ConnectionState>,
) -> Result<Response<Either<ForwardedBody, Full<Bytes>>>, Infallible> {
    let record = AccessLogRecord::new(&connection.state, connection.client, Some(request.method()));
    if request.method() != Method::CONNECT {
        let mut response = match forward_request(request, record, &connection.activity).await {
            Ok(response) => response.map(Either::Left),
            Err(response) => response.into_response().map(Either::Right),
        };
        let seconds = connection.state.config.limits.idle_timeout.as_secs();
        let value = HeaderValue::try_from(format!("timeout={seconds}")).expect("it is ASCII");
        response.headers_mut().insert("keep-alive", value);
        return Ok(response);
    }
    let activity = &connection.activity;
    let authorize = move |record: &mut _| authorize_request(&request, record, activity);
    let response = match Tunnel::open(record, authorize).await {
        Ok(tunnel) => {
            *lock(&connection.tunnel) = Some(tunnel);
            Response::default()
        }
        Err(response) => {
            // Close the connection: any bytes after CONNECT were meant for the tunnel, and must not
            // be parsed as another request.
            let (mut response, close) =
                (response.into_response(), HeaderValue::from_static("close"));
            response.headers_mut().insert(CONNECTION, close);
            response
        }
    };
    Ok(response.map(Either::Right))
}

/// The most that hyper buffers in each direction, unless `max_head_bytes` is larger.
const BUFFER_BYTES: usize = 128 * 1024;
/// Detects an unreachable client within a minute, as the library does for a server.
const TCP_KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(15))
    .with_retries(3);
