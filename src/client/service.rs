use std::pin::Pin;
use std::task::{Context, Poll};

use super::api::Client;
use super::stream::ResponseStream;
use crate::message::Body;
use crate::report::Error;

/// Sends an `http::Request` with the client's settings, like
/// [`stream`](crate::RequestBuilder::stream).
///
/// The URI must be absolute, and any `Host` or `Content-Length` header must [match the
/// request](crate::RequestBuilder::header). If the body's type does not convert into a [`Body`],
/// wrap it with [`Body::stream`].
///
/// `poll_ready` is always ready. A request waits for the client's limits inside `call`, under its
/// deadline.
impl<B: Into<Body>> tower_service::Service<http::Request<B>> for Client {
    type Response = http::Response<ResponseStream>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let (head, body) = request.into_parts();
        let request = self.request(head.method, head.uri);
        let request = request.headers(head.headers).body(body);
        Box::pin(async move { Ok(request.stream().await?.into()) })
    }
}
