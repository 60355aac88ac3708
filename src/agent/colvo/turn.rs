use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::agent::{InvalidInput, impl_redacted_debug, text};

const CUSTOMER_ROLE: &str = "customer";

/// The body of COLVO's request. `Debug` leaves out the key, the customer and the conversation.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(expecting = "a JSON object with the fields of a turn")]
pub struct Turn {
    /// The same for every turn of one attempt.
    pub attempt_id: String,
    /// The customer in the conversation.
    pub customer: Customer,
    /// Their `subscriptions` and `payments`, with money in integer minor units.
    pub context: Value,
    /// The whole conversation so far, oldest first.
    pub messages: Vec<Message>,
    /// What the agent needs to propose an operation.
    pub colvo: Mandate,
    /// Fields that the contract does not define. They are sent unchanged.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Turn {
    /// The sample turn that a probe sends. Its agent key and operations URL are not real.
    pub fn sample() -> Self {
        Self {
            attempt_id: format!("probe_{:016x}", fastrand::u64(..)),
            customer: Customer {
                id: "cus_sample".into(),
                email: Some("sample@example.com".into()),
                name: Some("Sample Customer".into()),
                extra: Map::new(),
            },
            context: json!({
                "subscriptions": [{
                    "id": "sub_sample", "plan": "basic", "status": "active",
                    "current_period_end": "2030-01-31T00:00:00Z",
                    "cancel_at_period_end": false, "pending_invoice_minor": 0,
                }],
                "payments": [{
                    "id": "pi_sample", "amount_minor": 1900, "currency": "eur",
                    "subscription_id": "sub_sample",
                }],
            }),
            messages: vec![Message::customer("Hello, when does my plan renew?")],
            colvo: Mandate {
                operations_url: "https://colvo.invalid/v1/operations".into(),
                agent_key: "cak_sample_key".into(),
                mandate_id: "mandate_sample".into(),
                source_request_id: "probe".into(),
                extra: Map::new(),
            },
            extra: Map::new(),
        }
    }

    /// Validates the turn. Returns the customer's last consecutive messages that are not blank, and
    /// whether they are the customer's first.
    pub(super) fn select_new_messages(&self) -> Result<(Vec<&str>, bool), InvalidInput> {
        let groups = self.messages.split(|message| message.role != CUSTOMER_ROLE);
        let mut groups = groups.filter(|group| !group.is_empty());
        let messages = groups.next_back().unwrap_or_default();
        let reason = match messages.last() {
            _ if self.attempt_id.is_empty() => "the turn's `attempt_id` is empty",
            _ if !self.context.is_object() => "the turn's `context` is not a JSON object",
            None => "the turn has no message with the role `customer`",
            Some(last) if text::is_blank(&last.content) => "the customer's last message is blank",
            Some(_) => {
                let texts = messages.iter().map(|message| message.content.as_str());
                let texts = texts.filter(|content| !text::is_blank(content));
                return Ok((texts.collect(), groups.next().is_none()));
            }
        };
        Err(InvalidInput::new(reason))
    }
}

/// The customer in a [`Turn`].
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Customer {
    /// The billing provider's id.
    pub id: String,
    /// Their email address, if it is known.
    pub email: Option<String>,
    /// Their name, if it is known.
    pub name: Option<String>,
    /// Fields that the contract does not define. They are sent unchanged.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

/// One message of a conversation.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// `customer`, or any name for the agent's side.
    pub role: String,
    /// The text of the message.
    pub content: String,
    /// Fields that the contract does not define. They are sent unchanged.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    /// A message from the customer.
    pub fn customer(content: impl Into<String>) -> Self {
        Self {
            role: CUSTOMER_ROLE.into(),
            content: content.into(),
            extra: Map::new(),
        }
    }
}

/// The `colvo` part of a [`Turn`].
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mandate {
    /// Where the agent POSTs a proposal.
    pub operations_url: String,
    /// The bearer token for proposals. It is a secret, and is masked in reports.
    pub agent_key: String,
    /// The mandate that a proposal falls under.
    pub mandate_id: String,
    /// The ticket or request that started the conversation. Idempotency keys are derived from it.
    pub source_request_id: String,
    /// Fields that the contract does not define. They are sent unchanged.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl_redacted_debug!(Turn { attempt_id });
impl_redacted_debug!(Customer { id });
impl_redacted_debug!(Message { role });
impl_redacted_debug!(Mandate { mandate_id });
