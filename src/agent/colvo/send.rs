//! Sends the HTTP calls of one turn.

use std::mem;
use std::time::Duration;

use http::HeaderValue;
use serde::Serialize;
use serde_json::json;

use super::path::{ReplyPath, Step};
use super::presets::{build_variables, build_voiceflow_urls};
use super::response::{Failure, ResponseParser, check_reply_length};
use super::{Agent, Outcome, Platform, Report, Turn};
use crate::agent::InvalidInput;
use crate::agent::call_result::CallResult;
use crate::{Method, Retry, Target};

impl Agent {
    /// COLVO's "Test connection": sends [`Turn::sample`] exactly as a real turn is sent.
    pub async fn probe(&self) -> Report {
        let turn = Turn::sample();
        self.send(&turn).await.unwrap_or_else(|error| {
            Report::new().into_failure(Outcome::ConnectionFailed, error.to_string())
        })
    }

    /// Sends one turn, without retries. It returns an error only if the turn itself is invalid. Any
    /// failure of the endpoint is described in the [`Report`].
    pub async fn send(&self, turn: &Turn) -> Result<Report, InvalidInput> {
        let (messages, is_first_turn) = turn.select_new_messages()?;
        let mut context = TurnContext {
            agent: self,
            turn,
            latency: Duration::ZERO,
            report: Report::new(),
        };
        let reply_path = self.reply_path.clone();
        let result = match self.platform {
            Platform::Webhook => context.post_for_reply(turn, reply_path).await,
            Platform::Flowise => {
                let body = json!({
                    "question": context.append_account_facts(&messages.join("\n\n")),
                    "overrideConfig": {"sessionId": turn.attempt_id, "vars": build_variables(turn)},
                });
                let path = reply_path.unwrap_or_else(|| ReplyPath(vec![Step::Key("text".into())]));
                context.post_for_reply(&body, Some(path)).await
            }
            Platform::Voiceflow => {
                let urls = build_voiceflow_urls(&self.target, turn)?;
                context
                    .send_voiceflow_turn(&urls, &messages, is_first_turn)
                    .await
            }
        };
        Ok(match result {
            Ok(()) => context.report,
            Err(Failure(outcome, message)) => context.report.into_failure(outcome, message),
        })
    }
}

struct TurnContext<'a> {
    agent: &'a Agent,
    turn: &'a Turn,
    /// The total duration of the calls so far, without the waits for a concurrency permit.
    latency: Duration,
    report: Report,
}

impl TurnContext<'_> {
    /// POSTs `body` to the agent's URL, and extracts the reply from `path` or the default paths.
    async fn post_for_reply(
        &mut self,
        body: &impl Serialize,
        path: Option<ReplyPath>,
    ) -> Result<(), Failure> {
        let parse = move |parser: &mut ResponseParser<'_>| parser.extract_reply(path.as_ref());
        self.send_request(Method::POST, &self.agent.target, body, parse)
            .await
    }

    /// Sends `body` as JSON, and calls `parse` to record the result in the report.
    async fn send_request<T: Send + 'static>(
        &mut self,
        method: Method,
        url: &Target,
        body: &impl Serialize,
        parse: impl FnOnce(&mut ResponseParser<'_>) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let agent = self.agent;
        let remaining_time = agent.turn_timeout.saturating_sub(self.latency);
        let timeout = agent.timeout.min(remaining_time);
        if timeout.is_zero() {
            let message = "timed out before the next call could be sent";
            return Err(Failure(Outcome::Timeout, message.into()));
        }
        let request = (agent.client.request(method, url))
            .json(body)
            .headers(agent.headers.clone())
            .timeout(timeout)
            .queue_timeout(agent.queue_timeout)
            .retry(Retry::none())
            .redirects(agent.redirects)
            .max_response_bytes(agent.max_response_bytes);
        let result = CallResult(request.send().await);

        let receipt = result.receipt();
        self.latency += receipt.elapsed.saturating_sub(receipt.queued());
        let mut report = mem::replace(&mut self.report, Report::new());
        report.latency_ms = self.latency.as_millis().try_into().unwrap_or(u64::MAX);
        report.status = receipt.status().map(u16::from);
        report.receipts.push(receipt.clone());

        let auth = agent.headers.get(http::header::AUTHORIZATION);
        let auth = auth.map(HeaderValue::as_bytes).unwrap_or_default();
        let credentials = &[auth, self.turn.colvo.agent_key.as_bytes()];
        let Agent { client, target, .. } = agent;
        let task = result.parse(client, target, credentials, |result, secrets| {
            let parsed = parse(&mut ResponseParser {
                result,
                secrets,
                report: &mut report,
            });
            (parsed, report)
        });
        let (parsed, report) = task.await;
        self.report = report;
        parsed
    }

    /// Returns `message`, followed by a blank line and the account facts if there are any.
    fn append_account_facts(&self, message: &str) -> String {
        match (self.agent.account_facts)(self.turn) {
            facts if facts.is_empty() => message.to_owned(),
            facts => format!("{message}\n\n{facts}"),
        }
    }

    async fn send_voiceflow_turn(
        &mut self,
        [variables_url, interact_url]: &[Target; 2],
        messages: &[&str],
        is_first_turn: bool,
    ) -> Result<(), Failure> {
        let add_step =
            |step| move |Failure(outcome, message)| Failure(outcome, format!("{step}: {message}"));
        self.report.done = false;
        let result = self.set_voiceflow_variables(variables_url).await;
        result.map_err(add_step("setting the variables"))?;

        // A second launch would restart the flow.
        if is_first_turn {
            let body = json!({"action": {"type": "launch"}});
            let launch = self.send_request(Method::POST, interact_url, &body, |parser| {
                Ok(parser
                    .parse_traces()?
                    .map(|text| parser.secrets.mask_distinctive(&text)))
            });
            self.report.greeting = launch.await.map_err(add_step("launching"))?;
        }

        let mut reply_parts = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            let payload = self.append_account_facts(message);
            let body = json!({"action": {"type": "text", "payload": payload}});
            let is_last = index + 1 == messages.len();
            let request = self.send_request(Method::POST, interact_url, &body, move |parser| {
                reply_parts.extend(parser.parse_traces()?);
                match reply_parts.join("\n") {
                    text if !is_last => check_reply_length(&text),
                    text if !text.is_empty() => parser.set_reply(&text),
                    _ => Err(Failure(Outcome::NoReplyText, "no trace has text".into())),
                }?;
                Ok(reply_parts)
            });
            reply_parts = request.await.map_err(add_step("sending the message"))?;
        }
        Ok(())
    }

    async fn set_voiceflow_variables(&mut self, url: &Target) -> Result<(), Failure> {
        let mut body = build_variables(self.turn);
        body["colvo_customer"] = json!(self.turn.customer).to_string().into();
        body["colvo_context"] = self.turn.context.to_string().into();

        // The response echoes the whole state, including the agent key. Only check its status.
        let parse = |parser: &mut ResponseParser<'_>| parser.check_status();
        let result = self.send_request(Method::PATCH, url, &body, parse).await;
        let may_need_project_id = matches!(self.report.status, Some(400..500))
            && !self.agent.headers.contains_key("projectid");
        match result {
            Err(Failure(Outcome::ReplyTooLong | Outcome::NotJsonOrText, _)) => Ok(()),
            Err(Failure(outcome, message)) if may_need_project_id => Err(Failure(
                outcome,
                format!("{message}; Voiceflow requires a project id, and none is set"),
            )),
            result => result,
        }
    }
}
