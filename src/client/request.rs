use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::attempt::{Attempt, AttemptHook};
use super::body::ResponseBody;
use super::context::RequestContext;
use super::handle::ClientHandle;
use super::response::Response;
use super::send::{BodyMode, call_attempt_hook, send_request};
use super::settings::{Settings, for_each_setting};
use super::stream::ResponseStream;
use crate::message::{
    ACCEPTED_CODINGS, Body, IntoPairs, InvalidRequest, Message, Outgoing, Redirect, Redirects,
    ResponseHead, Retry,
};
use crate::report::{Cause, Error};
use crate::runtime::BoxError;
use crate::url::{Target, encode_basic_auth};

/// Builds a request. Any error in it is reported when the request is sent.
///
/// That includes a setting that [`ClientBuilder`](crate::ClientBuilder) would reject, such as a
/// timeout of zero, whether it was set here or on a handle.
#[must_use = "nothing is sent until `send` or `stream` is awaited"]
pub struct RequestBuilder(Box<RequestParts>);

/// Boxed, since every step of building and sending would otherwise copy it.
struct RequestParts {
    client: Arc<ClientHandle>,
    method: Method,
    id: Option<Arc<str>>,
    message: Result<Message, Cause>,
    settings: Settings,
}

macro_rules! define_request_setters {
    ($($(#[$doc:meta])* $name:ident / $with:ident($arg:ident: $type:ty): $field:ty = $default:expr;)*) => {$(
        #[doc = concat!("Replaces the client's [`", stringify!($name), "`](crate::ClientBuilder::", stringify!($name), ").")]
        pub fn $name(mut self, $arg: $type) -> Self {
            self.0.settings.$name = $arg.into();
            self
        }
    )*};
}

impl RequestBuilder {
    pub(super) fn new(
        client: Arc<ClientHandle>,
        method: Method,
        target: Result<Target, Error>,
    ) -> Self {
        let message = target.map(|target| Message::new(method.clone(), target));
        let mut settings = client.settings.clone();
        settings.retry.is_inherited = true;
        Self(Box::new(RequestParts {
            settings,
            client,
            method,
            id: None,
            message: message.map_err(Error::into_cause),
        }))
    }

    /// Adds a header. A second `Authorization`, `Content-Type` or `User-Agent` replaces the first.
    ///
    /// `Host` must match the URL's host and port, and is sent in lower case with no default port.
    /// `Content-Length` must be the body's length. You cannot set `Transfer-Encoding` or `Upgrade`,
    /// and `Connection` may only be `close` or `keep-alive`.
    pub fn header(self, name: impl TryInto<HeaderName>, value: impl TryInto<HeaderValue>) -> Self {
        self.update_message(|message| Ok(message.headers.append(name, value)?))
    }

    /// Adds each of `headers`, like [`Self::header`].
    pub fn headers(self, headers: HeaderMap) -> Self {
        self.update_message(|message| {
            headers
                .iter()
                .try_for_each(|(name, value)| Ok(message.headers.append(name, value)?))
        })
    }

    /// Leaves out all of the client's default headers, including `User-Agent`, `Accept` and
    /// `Accept-Encoding`. Use it to forward a request that someone else wrote.
    pub fn without_default_headers(self) -> Self {
        self.update_message(|message| {
            message.uses_default_headers = false;
            Ok(())
        })
    }

    /// Sets `Authorization: Bearer` with this token.
    pub fn bearer_auth(self, token: impl fmt::Display) -> Self {
        self.header(AUTHORIZATION, format!("Bearer {token}"))
    }

    /// Sets `Authorization: Basic`, in place of any credentials in the URL.
    pub fn basic_auth(self, user: impl fmt::Display, password: Option<impl fmt::Display>) -> Self {
        let password = password.map(|text| text.to_string()).unwrap_or_default();
        let credentials = encode_basic_auth(format!("{user}:{password}").as_bytes());
        self.header(AUTHORIZATION, credentials)
    }

    /// Appends encoded pairs to the URL's query. What is already there stays as it was typed.
    pub fn query<K>(self, pairs: impl IntoPairs<K>) -> Self {
        self.update_message(|message| {
            let added = pairs.encode_pairs().map_err(InvalidRequest::Query)?;
            let current = message.target.path_and_query();
            let separator = match current.split_once('?') {
                _ if added.is_empty() => "",
                None => "?",
                Some((_, query)) if query.is_empty() || query.ends_with('&') => "",
                Some(_) => "&",
            };
            let joined = format!("{current}{separator}{added}");
            message.target = message.target.replace_path_and_query(&joined)?;
            Ok(())
        })
    }

    /// Sets the body.
    pub fn body(self, body: impl Into<Body>) -> Self {
        self.update_message(|message| {
            message.body = body.into();
            Ok(())
        })
    }

    /// Sets a form-encoded body, and its `Content-Type` unless one is set.
    pub fn form<K>(self, pairs: impl IntoPairs<K>) -> Self {
        self.set_typed_body("application/x-www-form-urlencoded", pairs.encode_pairs())
    }

    /// Sets a JSON body, and its `Content-Type` unless one is set.
    #[cfg(feature = "json")]
    pub fn json<T: serde::Serialize + ?Sized>(self, value: &T) -> Self {
        self.set_typed_body(
            "application/json",
            serde_json::to_vec(value).map_err(BoxError::from),
        )
    }

    /// Asks for a response in any coding that can be decoded. The size cap applies to the decoded body.
    pub fn accept_compression(self) -> Self {
        self.header(ACCEPT_ENCODING, ACCEPTED_CODINGS)
    }

    /// Gives the response body as the server sent it, even if it is compressed.
    ///
    /// The `Content-Encoding` and `Content-Length` headers are kept, and the size cap applies to
    /// the undecoded bytes.
    pub fn without_decoding(mut self) -> Self {
        self.0.settings.should_decode = false;
        self
    }

    /// Runs `hook` just before the request is written, so that it can sign exactly what is sent.
    ///
    /// It runs for every try, and for every redirect until the origin changes. If it returns an
    /// error, that hop is not sent and the request fails as
    /// [invalid](crate::ErrorKind::InvalidRequest).
    ///
    /// ```no_run
    /// # fn sign(_: &str, _: &str, _: &[u8]) -> String { String::new() }
    /// # async fn example(client: egress_guard::Client, url: &str) -> Result<(), egress_guard::Error> {
    /// let request = client.post(url).body("{}").before_send(|out| {
    ///     let signature = sign(out.method().as_str(), out.target().path_and_query(), out.body());
    ///     out.set_header("x-signature", signature)
    /// });
    /// request.send().await?;
    /// # Ok(()) }
    /// ```
    pub fn before_send(
        self,
        hook: impl Fn(&mut Outgoing<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.update_message(|message| {
            message.before_send_hook = Some(Arc::new(hook));
            Ok(())
        })
    }

    /// Runs `decide` on each redirect that has a valid `Location`, before it is followed.
    ///
    /// `decide` may [stop](Redirect::stop) there, or [set headers](Redirect::set_header) for the
    /// next hop. If it returns an error, the request fails as
    /// [invalid](crate::ErrorKind::InvalidRequest).
    ///
    /// This needs [`Redirects::follow`], whose limit and rules still apply. The policy still checks
    /// every hop.
    pub fn on_redirect(
        self,
        decide: impl Fn(&mut Redirect<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.update_message(|message| {
            message.redirect_hook = Some(Arc::new(decide));
            Ok(())
        })
    }

    /// Calls `log` after each try, with its error, or the status, headers and start of the body.
    ///
    /// It runs on the request's own task, before the wait for any retry, so it should be quick.
    pub fn after_try(mut self, log: impl Fn(&Attempt<'_>) + Send + Sync + 'static) -> Self {
        self.0.settings.after_try = Some(AttemptHook(Arc::new(log)));
        self
    }

    /// Puts your own id for this request in its receipt and its tracing spans. The id is not sent.
    pub fn id(mut self, id: impl AsRef<str>) -> Self {
        self.0.id = Some(id.as_ref().into());
        self
    }

    for_each_setting!(define_request_setters);

    /// Sends the request and reads the whole response, within the deadline and the size cap.
    ///
    /// Dropping the future cancels the request and closes its connection.
    pub async fn send(self) -> Result<Response, Error> {
        let (head, mut body, mut context) = self.execute(BodyMode::Collect).await?;
        context.recorder.record_success();
        Ok(Response::new(
            head,
            body.buffer.take_bytes(),
            context.recorder.take_receipt(),
        ))
    }

    /// Sends the request and returns as soon as the response's headers have arrived.
    ///
    /// The same deadline and size cap apply while you read the body. A failure then is not retried.
    ///
    /// If a 2xx arrives before the whole request has been sent, this waits for the upload to
    /// finish. The exception is a streaming request body whose response has no declared length,
    /// since each may be waiting for the other. The upload then continues while you read, and the
    /// response body does not end until the upload has.
    pub async fn stream(self) -> Result<ResponseStream, Error> {
        let (head, body, context) = self.execute(BodyMode::Stream).await?;
        Ok(ResponseStream::new(head, body, context))
    }

    async fn execute(
        self,
        mode: BodyMode,
    ) -> Result<(ResponseHead, ResponseBody, Box<RequestContext>), Error> {
        let mut parts = self.validate().0;
        let mut context = Box::new(RequestContext::new(
            parts.client,
            parts.method,
            parts.settings,
        ));
        context.recorder.set_request_id(parts.id);
        match parts.message {
            Ok(ref mut message) => {
                let (head, body) = send_request(&mut context, message, mode).await?;
                Ok((head, body, context))
            }
            Err(cause) => {
                let error = context.record_failure(cause, None, Bytes::new());
                call_attempt_hook(&context, 1, Err(&error), true);
                Err(error)
            }
        }
    }

    /// Completes and validates the request. This is done last, because its parts may be set in any
    /// order.
    fn validate(mut self) -> Self {
        let RequestParts {
            client,
            message,
            settings,
            ..
        } = &mut *self.0;
        let result = message.as_mut().map_or(Ok(()), |message| {
            settings.validate().map_err(InvalidRequest::Setting)?;
            if !settings.retry.is_inherited
                && settings.retry.tries() > 1
                && message.body.is_stream()
            {
                return Err(InvalidRequest::StreamReplayed);
            }
            message.apply_defaults(&client.shared.default_headers);
            message.validate(
                settings.redirects.are_followed(),
                settings.max_request_bytes,
            )
        });
        self.update_message(|_| Ok(result?))
    }

    fn set_typed_body(
        self,
        content_type: &'static str,
        body: Result<impl Into<Body>, BoxError>,
    ) -> Self {
        self.update_message(|message| {
            message.body = body.map_err(InvalidRequest::Body)?.into();
            let content_type = HeaderValue::from_static(content_type);
            message.headers.set_default(CONTENT_TYPE, content_type);
            Ok(())
        })
    }

    fn update_message(mut self, change: impl FnOnce(&mut Message) -> Result<(), Cause>) -> Self {
        if let Ok(message) = &mut self.0.message
            && let Err(cause) = change(message)
        {
            self.0.message = Err(cause);
        }
        self
    }
}

impl fmt::Debug for RequestBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.0.message.as_ref().ok();
        f.debug_struct("RequestBuilder")
            .field("method", &self.0.method)
            .field("origin", &message.map(|message| message.target.origin()))
            .finish_non_exhaustive()
    }
}
