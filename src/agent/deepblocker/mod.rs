#![doc = include_str!("../../../docs/deepblocker.md")]

use std::time::{Duration, SystemTime};

use http::header::{ACCEPT, CONTENT_TYPE, LOCATION};
use serde::Serialize;

pub use self::failure::{Failure, FailureKind};
pub use self::reply::Reply;
pub use self::signature::{BadSignature, SigningKey};
use super::call_result::CallResult;
use super::{InvalidInput, text};
use crate::{Client, Error, IntoTarget, Redirects, Response, Retry, Target};

mod failure;
mod reply;
mod signature;

/// The header that carries the signature.
pub const SIGNATURE_HEADER: &str = "x-db-signature";

const MAX_MESSAGE_CHARACTERS: usize = 16_000;
const MAX_RESPONSE_BYTES: usize = 262_144;
/// The longest message is 96,000 bytes when every character is escaped.
const MAX_REQUEST_BYTES: usize = 1 << 20;

/// A customer's web agent: its URL and its signing key.
#[derive(Clone, Debug)]
#[must_use]
pub struct Agent {
    client: Client,
    target: Target,
    key: SigningKey,
    timeout: Duration,
    queue_timeout: Duration,
    retry: Retry,
}

impl Agent {
    /// An agent at `url`, called under the client's policy. It uses the contract's settings: 3
    /// tries of 60 s each, a response limit of 262,144 bytes, and no redirects.
    pub fn new(
        client: &Client,
        url: impl IntoTarget,
        key: SigningKey,
    ) -> Result<Self, InvalidInput> {
        Ok(Self {
            client: client.clone(),
            target: url.into_target().map_err(InvalidInput::new)?,
            key,
            timeout: Duration::from_secs(60),
            queue_timeout: Duration::from_secs(60),
            retry: Retry::even_if_sent(3),
        })
    }

    /// Replaces the contract's 60 s for each try.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets how long each try may wait for a permit from the client's concurrency limits. The default
    /// is 60 s.
    ///
    /// The wait does not count towards the [`timeout`](Self::timeout). If no permit is free in time,
    /// the try fails as `overloaded`.
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.queue_timeout = timeout;
        self
    }

    /// Replaces the contract's `Retry::even_if_sent(3)`, under which the agent may get a message
    /// more than once. [`Retry::until_read`] is always added, because a 2xx whose body is truncated
    /// has no usable reply.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = retry;
        self
    }

    /// A warning to show the customer when they save the URL. It is `Some` if the path has a
    /// percent-escape or ends in a bare `?`, which breaks receivers that verify a decoded path.
    pub fn address_warning(&self) -> Option<&'static str> {
        let path_and_query = self.target.path_and_query();
        let (path, query) = path_and_query.split_once('?').unzip();
        (path.unwrap_or(path_and_query).contains('%') || query == Some("")).then_some(
            "The path contains a percent-escape or ends in a bare `?`. Check the signature against the raw \
             request target: frameworks such as Flask provide a decoded path.",
        )
    }

    /// Sends one message of a conversation, and reads the reply.
    pub async fn send(&self, conversation_id: &str, message: &str) -> Result<Reply, Failure> {
        validate_message(conversation_id, message)
            .map_err(|reason| Failure::new(FailureKind::InvalidMessage, reason))?;
        let key = self.key.clone();
        let request = self
            .client
            .post(&self.target)
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json")
            .json(&Payload {
                v: 1,
                conversation_id,
                message,
            })
            .before_send(move |outgoing| {
                let target = outgoing.target().path_and_query();
                let signature = key.sign(target, outgoing.body(), SystemTime::now());
                outgoing.set_header(SIGNATURE_HEADER, signature)
            })
            .timeout(self.timeout)
            .queue_timeout(self.queue_timeout)
            .retry(self.retry.clone().until_read())
            .redirects(Redirects::refuse())
            .max_request_bytes(MAX_REQUEST_BYTES)
            .max_response_bytes(MAX_RESPONSE_BYTES);

        let result = CallResult(request.send().await);
        let parsed = result.parse(&self.client, &self.target, &[], |result, secrets| {
            parse_response(&result.0).map_err(|failure| {
                failure.with_call_details(result.create_preview(secrets), result.receipt())
            })
        });
        parsed.await
    }
}

fn parse_response(result: &Result<Response, Error>) -> Result<Reply, Failure> {
    let response = result.as_ref().map_err(Failure::from_error)?;
    if !response.status().is_success() {
        let location = response.headers().get(LOCATION);
        let location = location.and_then(|location| response.target().join(location).ok());
        return Err(Failure::from_status(response.status(), location));
    }
    Reply::parse(response.bytes(), response.receipt())
        .map_err(|reason| Failure::new(FailureKind::BadReply, format!("bad reply: {reason}")))
}

/// The fields are in the contract's order.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Payload<'a> {
    v: u8,
    conversation_id: &'a str,
    message: &'a str,
}

fn validate_message(conversation_id: &str, message: &str) -> Result<(), &'static str> {
    if conversation_id.is_empty() {
        Err("the conversation id is empty")
    } else if text::is_blank(message) {
        Err("the message is blank")
    } else if message.chars().count() > MAX_MESSAGE_CHARACTERS {
        Err("the message is longer than 16,000 characters")
    } else {
        Ok(())
    }
}
