#![doc = include_str!("../../../docs/colvo.md")]

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

pub use self::path::ReplyPath;
pub use self::report::{Outcome, Report, Warning};
pub use self::turn::{Customer, Mandate, Message, Turn};
use super::InvalidInput;
use crate::{Client, HeaderMap, IntoTarget, Redirects, Target};

mod body;
mod detect;
mod path;
mod presets;
mod report;
mod response;
mod send;
mod turn;

const MAX_HEADER_BYTES: usize = 16_384;

/// A customer's agent: its URL, the API that it implements, and where to find its reply.
#[derive(Clone)]
#[must_use]
pub struct Agent {
    client: Client,
    target: Target,
    platform: Platform,
    headers: HeaderMap,
    reply_path: Option<ReplyPath>,
    account_facts: Arc<dyn Fn(&Turn) -> String + Send + Sync>,
    timeout: Duration,
    queue_timeout: Duration,
    turn_timeout: Duration,
    max_response_bytes: usize,
    redirects: Redirects,
}

#[derive(Clone, Copy, Debug)]
enum Platform {
    Webhook,
    Flowise,
    Voiceflow,
}

impl Agent {
    /// An endpoint that implements COLVO's own contract, called under the client's policy.
    pub fn new(client: &Client, url: impl IntoTarget) -> Result<Self, InvalidInput> {
        Ok(Self {
            client: client.clone(),
            target: url.into_target().map_err(InvalidInput::new)?,
            platform: Platform::Webhook,
            headers: HeaderMap::new(),
            reply_path: None,
            account_facts: Arc::new(presets::format_account_facts),
            timeout: Duration::from_secs(30),
            queue_timeout: Duration::from_secs(30),
            turn_timeout: Duration::MAX,
            max_response_bytes: 65_536,
            redirects: Redirects::follow(5),
        })
    }

    /// A chatflow on the Flowise server at `base_url`.
    pub fn flowise(
        client: &Client,
        base_url: impl IntoTarget,
        chatflow_id: &str,
    ) -> Result<Self, InvalidInput> {
        let agent = Self::new(client, base_url)?;
        let id = presets::encode_segment("the chatflow id", chatflow_id.trim())?;
        Ok(Self {
            target: presets::append_path(&agent.target, &format!("api/v1/prediction/{id}"))?,
            platform: Platform::Flowise,
            ..agent
        })
    }

    /// A Voiceflow assistant. `base_url` is usually `https://general-runtime.voiceflow.com`, and
    /// the `VF.DM.` key goes in [`Self::auth`].
    pub fn voiceflow(client: &Client, base_url: impl IntoTarget) -> Result<Self, InvalidInput> {
        Ok(Self {
            platform: Platform::Voiceflow,
            ..Self::new(client, base_url)?
        })
    }

    /// Sends `value` verbatim as `authorization`. An empty one sends no header, and one over
    /// 16,384 bytes is rejected.
    pub fn auth(self, value: &str) -> Result<Self, InvalidInput> {
        self.set_header("authorization", "the auth header", value)
    }

    /// Sends Voiceflow's `versionID` header: an environment's alias such as `main`, or `production`
    /// in a project that has not moved to environments. An empty one sends no header.
    ///
    /// Any kind of agent sends the header, so [`Self::new`] can call a relay to Voiceflow.
    pub fn version_id(self, id: &str) -> Result<Self, InvalidInput> {
        self.set_header("versionid", "the version id", id)
    }

    /// Sends Voiceflow's `projectID` header, which its variables call requires. An empty one sends
    /// no header. As with [`Self::version_id`], any kind of agent sends it.
    pub fn project_id(self, id: &str) -> Result<Self, InvalidInput> {
        self.set_header("projectid", "the project id", id)
    }

    /// Looks for the reply at this [path](ReplyPath) and nowhere else. An empty path restores the
    /// default, which for [`Self::new`] is to search the contract's 23 default paths.
    pub fn reply_path(mut self, path: &str) -> Result<Self, InvalidInput> {
        self.reply_path = match (path.trim(), self.platform) {
            ("", _) => None,
            (_, Platform::Voiceflow) => {
                return Err(InvalidInput::new(
                    "a reply path does not apply to Voiceflow",
                ));
            }
            _ => Some(path.parse()?),
        };
        Ok(self)
    }

    /// Replaces the account facts that a preset adds below the customer's message. If `facts`
    /// returns an empty string, nothing is added.
    ///
    /// It has no effect on [`Self::new`], which sends the turn unchanged, with the facts in its
    /// `customer` and `context`.
    pub fn account_facts(
        mut self,
        facts: impl Fn(&Turn) -> String + Send + Sync + 'static,
    ) -> Self {
        self.account_facts = Arc::new(facts);
        self
    }

    /// Makes a preset send the customer's message without account facts.
    pub fn without_account_facts(self) -> Self {
        self.account_facts(|_| String::new())
    }

    /// Replaces the contract's 30 s for each HTTP call, redirects included.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets how long each HTTP call may wait for a concurrency permit. The default is 30 s.
    ///
    /// The wait does not count towards `timeout`, `turn_timeout` or the latency. If no permit is free
    /// in time, the turn ends as [`Outcome::Overloaded`].
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.queue_timeout = timeout;
        self
    }

    /// Sets a timeout for the whole turn, which on Voiceflow is several calls. There is none by
    /// default. Time spent waiting for a concurrency permit is not counted.
    pub fn turn_timeout(mut self, timeout: Duration) -> Self {
        self.turn_timeout = timeout;
        self
    }

    /// Replaces the contract's limit of 65,536 bytes on a response body. A response from a Flowise
    /// Agentflow can exceed that even when the reply in it is short.
    pub fn max_response_bytes(mut self, max: usize) -> Self {
        self.max_response_bytes = max;
        self
    }

    /// Replaces `Redirects::follow(5)`. The request body contains the agent key, so
    /// [`Redirects::send_body_across_origins`] would give that key to any redirect's target.
    pub fn redirects(mut self, redirects: Redirects) -> Self {
        self.redirects = redirects;
        self
    }

    /// Sets the header `name`, or removes it if `text` is empty. Errors call it `description`.
    fn set_header(
        mut self,
        name: &'static str,
        description: &str,
        text: &str,
    ) -> Result<Self, InvalidInput> {
        let reason = match HeaderValue::from_str(text) {
            _ if text.len() > MAX_HEADER_BYTES => "is longer than 16,384 bytes",
            Err(_) => "contains a line break, or a control or non-ASCII character",
            Ok(_) if text.trim() != text => "starts or ends with a space",
            Ok(mut value) => {
                value.set_sensitive(true);
                match value.is_empty() {
                    true => self.headers.remove(name),
                    false => self.headers.insert(name, value),
                };
                return Ok(self);
            }
        };
        Err(InvalidInput::new(format!("{description} {reason}")))
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent")
            .field("origin", self.target.origin())
            .field("platform", &self.platform)
            .finish_non_exhaustive()
    }
}
