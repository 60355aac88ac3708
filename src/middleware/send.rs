use http::Extensions;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use reqwest::{Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{Error, Middleware, Next, Result};
use sync_wrapper::SyncStream;

use crate::{Body, Client, ResponseStream};

/// The last middleware. It sends every request through the `Client`, and never calls the next.
pub(super) struct GuardMiddleware(pub(super) Client);

#[async_trait::async_trait]
impl Middleware for GuardMiddleware {
    async fn handle(
        &self,
        mut original: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> Result<Response> {
        let mut request = self
            .0
            .request(original.method().clone(), original.url().as_str());
        if let Some(body) = original.body_mut().take() {
            request = request.body(convert_request_body(body).await?);
        }
        if let Some(&timeout) = original.timeout() {
            request = request.timeout(timeout);
        }
        let request = request.headers(std::mem::take(original.headers_mut()));
        convert_response(request.stream().await.map_err(wrap_error)?)
    }
}

/// Keeps an in-memory body as bytes, so that a retry or a redirect can send it again.
async fn convert_request_body(body: reqwest::Body) -> Result<Body> {
    Ok(match body.as_bytes() {
        Some(_) => body.collect().await?.to_bytes().into(),
        None => Body::stream(body),
    })
}

fn convert_response(stream: ResponseStream) -> Result<Response> {
    let target = stream.target().clone();
    // reqwest prints the response's URL in its errors, and a path or query may be a secret. A
    // success or a redirect keeps the full URL, because it is the base for relative references.
    let url = match stream.status().as_u16() {
        400.. => target.origin().to_string(),
        _ => target.to_url(),
    };
    let url = Url::parse(&url).map_err(Error::middleware)?;
    // reqwest requires a body that is `Sync`, and takes a URL only through a builder.
    let mut response = http::Response::from(stream)
        .map(|body| reqwest::Body::wrap(StreamBody::new(SyncStream::new(BodyStream::new(body)))));
    let with_url = http::Response::builder().url(url).body(());
    let (head, ()) = with_url.map_err(Error::middleware)?.into_parts();
    response.extensions_mut().extend(head.extensions);
    response.extensions_mut().insert(target);
    Ok(response.into())
}

/// Adds the message as context, so that `error` is in the `source` chain. Otherwise a transparent
/// wrapper, such as reqwest-retry's, skips it and [`find_error`](super::find_error) fails.
fn wrap_error(error: crate::Error) -> Error {
    let message = error.to_string();
    match Error::middleware(error) {
        Error::Middleware(inner) => Error::Middleware(inner.context(message)),
        other => other,
    }
}
