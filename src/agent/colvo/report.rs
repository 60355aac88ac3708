use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Receipt;
use crate::agent::impl_redacted_debug;

/// The result of a turn or a probe.
///
/// Its serialised form is safe to show the customer: secrets are masked, and the receipts are left
/// out. It can be deserialised, for example from a queue, and then has no receipts.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct Report {
    /// [`Outcome::Ok`], or the specific error.
    pub outcome: Outcome,
    /// What went wrong, in a sentence.
    pub message: Option<String>,
    /// The status of the last response.
    pub status: Option<u16>,
    /// The total time of the turn's HTTP calls in milliseconds, each from its start to its last
    /// byte. Time spent waiting for a concurrency permit is not counted.
    pub latency_ms: u64,
    /// The agent's reply. It is present if and only if the outcome is [`Outcome::Ok`].
    pub reply: Option<String>,
    /// The JSON path where the reply was found. It is `None` if the whole body was the reply.
    pub path: Option<String>,
    /// Whether the agent completed the turn. It is false after any failure, if the body has a
    /// top-level `"done": false`, and if Voiceflow's last response has no `end` trace.
    pub done: bool,
    /// The top-level `notes`, if they are a string.
    pub notes: Option<String>,
    /// The text of Voiceflow's response to the launch action.
    pub greeting: Option<String>,
    /// The first 4,096 bytes of the last body's text, kept on failure too.
    pub preview: String,
    /// If no reply was found, a path at which the body does have text.
    pub suggested_path: Option<String>,
    /// The target of a redirect that was not followed, without its credentials or query.
    pub location: Option<String>,
    /// Signs that a reply which the contract accepts may not be the agent's real reply.
    pub warnings: Vec<Warning>,
    /// A receipt for each HTTP call, for operators.
    #[serde(skip)]
    pub receipts: Vec<Receipt>,
}

impl Report {
    pub(super) fn new() -> Self {
        Self {
            outcome: Outcome::Ok,
            message: None,
            status: None,
            latency_ms: 0,
            reply: None,
            path: None,
            done: true,
            notes: None,
            greeting: None,
            preview: String::new(),
            suggested_path: None,
            location: None,
            warnings: Vec::new(),
            receipts: Vec::new(),
        }
    }

    pub(super) fn into_failure(self, outcome: Outcome, message: String) -> Self {
        Self {
            outcome,
            message: Some(message),
            done: false,
            ..self
        }
    }
}

impl_redacted_debug!(Report {
    outcome,
    message,
    status,
    warnings
});

/// How a turn ended. It displays as the contract's error name, and serialises in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// There is a reply.
    Ok,
    /// The policy blocked the endpoint or a redirect, or the name does not exist.
    EgressBlocked,
    /// `timeout` or `turn_timeout` expired.
    Timeout,
    /// The status was not 2xx, or a redirect was not followed.
    #[serde(rename = "non_2xx")]
    Non2xx,
    /// The body is binary, a web page, a stream or invalid JSON, or it could not be read.
    NotJsonOrText,
    /// The body has no text where the reply should be.
    NoReplyText,
    /// The reply is over 4,000 characters, or the body is over `max_response_bytes`.
    ReplyTooLong,
    /// DNS, the connection or TLS failed, the response was not HTTP, or the request was only partly
    /// sent. The contract does not have this outcome.
    ConnectionFailed,
    /// The client's own concurrency limit was reached. This is not the agent's fault, so do not
    /// score the turn.
    Overloaded,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::EgressBlocked => "egress blocked",
            Self::Timeout => "timeout",
            Self::Non2xx => "non-2xx",
            Self::NotJsonOrText => "body not JSON and not text",
            Self::NoReplyText => "no reply text at the path",
            Self::ReplyTooLong => "reply too long",
            Self::ConnectionFailed => "connection failed",
            Self::Overloaded => "overloaded",
        })
    }
}

/// A problem with an accepted reply. It displays as a hint, and serialises in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Warning {
    /// The reply is one of n8n's default responses, such as "Workflow was started".
    StockAnswer,
    /// The reply was found in a message whose `role` is `customer`, so it is probably an echo.
    Echo,
    /// `done` is neither a boolean nor null, so it counted as true.
    DoneNotBoolean,
    /// Part of the reply matched a secret, and is now `[masked]`.
    SecretMasked,
    /// The whole reply is a template expression, such as `{{ $json.output }}`.
    UnevaluatedTemplate,
    /// Voiceflow sent an `end` trace before the turn's last message was sent.
    EndedEarly,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::StockAnswer => {
                "this is n8n's default response, not the agent's; end the flow with a Respond to \
                 Webhook node"
            }
            Self::Echo => "this is the customer's own message; the endpoint echoed the request",
            Self::DoneNotBoolean => "`done` is not true or false, so it counted as true",
            Self::SecretMasked => "part of the reply matched a secret and was masked",
            Self::UnevaluatedTemplate => "the reply is a `{{ }}` expression that was not evaluated",
            Self::EndedEarly => "the assistant ended the conversation before the last message",
        })
    }
}
