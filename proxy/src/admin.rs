//! `/healthz` and `/metrics`.

use std::future::ready;
use std::sync::Arc;

use http_body_util::Full;
use hyper::Response;
use hyper::body::Bytes;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::state::ProxyState;

/// Serves one request. The whole exchange must finish within `head_timeout`.
pub(crate) async fn serve_admin_connection(stream: TcpStream, state: Arc<ProxyState>) {
    let service = service_fn(|request| ready(render_page(request.uri().path(), &state)));
    let http = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    timeout(state.config.limits.head_timeout, http).await.ok();
}

fn render_page(path: &str, state: &ProxyState) -> hyper::http::Result<Response<Full<Bytes>>> {
    let (status, text) = match path {
        "/healthz" if state.grace_period.borrow().is_some() => (503, "stopping\n".to_owned()),
        "/healthz" => (200, "ok\n".to_owned()),
        "/metrics" => (
            200,
            state.metrics.render(&state.limiter, state.log.as_ref()),
        ),
        _ => (404, "try /healthz or /metrics\n".to_owned()),
    };
    Response::builder()
        .status(status)
        .header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
        .body(text.into())
}
