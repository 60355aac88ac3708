//! Interprets the response to one call according to the contract.

use serde_json::Value;

use super::path::ReplyPath;
use super::report::{Outcome, Report, Warning};
use super::{body, detect};
use crate::agent::call_result::CallResult;
use crate::agent::secrets::Secrets;
use crate::agent::{is_blocked, text};
use crate::{Error, ErrorKind, StatusCode};

const MAX_REPLY_CHARACTERS: usize = 4000;
const N8N_DEFAULT_RESPONSES: [&str; 4] = [
    "Workflow was started",
    "Webhook call received",
    "Workflow executed successfully but no data was returned",
    "Workflow executed successfully but the last node did not return any data",
];

/// Records the result of one call in the report.
pub(super) struct ResponseParser<'a> {
    pub(super) result: &'a CallResult,
    pub(super) secrets: &'a Secrets,
    pub(super) report: &'a mut Report,
}

/// The outcome and message of a turn that ends without a reply.
pub(super) struct Failure(pub(super) Outcome, pub(super) String);

impl ResponseParser<'_> {
    pub(super) fn check_status(&mut self) -> Result<(), Failure> {
        match &self.result.0 {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => Err(create_status_failure(response.status())),
            Err(error) => Err(self.classify_error(error)),
        }
    }

    /// Stores the preview, and requires a 2xx whose body is JSON or plain text.
    fn parse_body(&mut self) -> Result<Value, Failure> {
        self.report.preview = self.result.create_preview(self.secrets);
        self.check_status()?;
        body::parse_body(self.result).map_err(|reason| Failure(Outcome::NotJsonOrText, reason))
    }

    /// Takes the reply from `path` or, if there is none, from the contract's default paths.
    pub(super) fn extract_reply(&mut self, path: Option<&ReplyPath>) -> Result<(), Failure> {
        let json = &self.parse_body()?;
        let detected = match path {
            Some(path) => {
                (path.find(json).and_then(detect::extract_text)).map(|text| (Some(path), text))
            }
            None => detect::detect_reply(json),
        };
        let (path, reply_text) = detected.ok_or_else(|| self.report_missing_reply(path, json))?;

        self.report.path = path.map(ReplyPath::to_string);
        self.report.done = json["done"] != false;
        self.report.notes = json["notes"]
            .as_str()
            .map(|notes| self.secrets.mask_all(notes));
        let is_default_response = N8N_DEFAULT_RESPONSES.contains(&reply_text.trim());
        self.warn_if(is_default_response, Warning::StockAnswer);
        let parent = path.and_then(|path| ReplyPath(path.0.split_last()?.1.to_vec()).find(json));
        let is_echo = parent.is_some_and(|message| message["role"] == "customer");
        self.warn_if(is_echo, Warning::Echo);
        let is_done_invalid = !matches!(json["done"], Value::Null | Value::Bool(_));
        self.warn_if(is_done_invalid, Warning::DoneNotBoolean);
        self.set_reply(&reply_text)
    }

    /// Sets `done` from Voiceflow's `end` trace. Returns the text traces joined or, if there are
    /// none, the speak traces.
    pub(super) fn parse_traces(&mut self) -> Result<Option<String>, Failure> {
        let json = self.parse_body()?;
        let Some(traces) = json.as_array().or(json["traces"].as_array()) else {
            let message = "the body is not a list of traces";
            return Err(Failure(Outcome::NoReplyText, message.into()));
        };
        self.warn_if(self.report.done, Warning::EndedEarly);
        self.report.done = traces.iter().any(|trace| trace["type"] == "end");

        let join_messages = |predicate: fn(&&Value) -> bool| {
            let traces = traces.iter().filter(predicate);
            detect::join_strings(traces.map(|trace| &trace["payload"]["message"]))
        };
        Ok(join_messages(|trace| trace["type"] == "text").or_else(|| {
            join_messages(|trace| trace["type"] == "speak" && trace["payload"]["type"] == "message")
        }))
    }

    pub(super) fn set_reply(&mut self, reply_text: &str) -> Result<(), Failure> {
        check_reply_length(reply_text)?;
        self.warn_if(text::is_template(reply_text), Warning::UnevaluatedTemplate);
        let reply = self.secrets.mask_distinctive(reply_text);
        self.warn_if(reply != reply_text, Warning::SecretMasked);
        self.report.reply = Some(reply);
        Ok(())
    }

    fn warn_if(&mut self, condition: bool, warning: Warning) {
        if condition && !self.report.warnings.contains(&warning) {
            self.report.warnings.push(warning);
        }
    }

    fn classify_error(&mut self, error: &Error) -> Failure {
        let location = error.location();
        self.report.location = location.map(|target| {
            let url = target.to_url();
            self.secrets.mask_all(url.split('?').next().unwrap_or(&url))
        });
        let source_scheme = error.receipt().hops.last().map(|hop| hop.origin.scheme());
        let is_downgrade = source_scheme == Some("https")
            && location.is_some_and(|to| to.origin().scheme() == "http");
        let outcome = match (error.kind(), error.status()) {
            _ if is_blocked(error) || is_downgrade => Outcome::EgressBlocked,
            (ErrorKind::Redirect, _) => Outcome::Non2xx,
            (_, Some(status)) if !status.is_success() => return create_status_failure(status),
            (ErrorKind::Timeout, _) => Outcome::Timeout,
            (ErrorKind::Overloaded, _) => Outcome::Overloaded,
            // The agent did not receive the whole turn, so its response does not count.
            _ if error.upload_was_cut_short() => Outcome::ConnectionFailed,
            (ErrorKind::TooLarge, Some(_)) => Outcome::ReplyTooLong,
            (_, Some(_)) => Outcome::NotJsonOrText,
            (_, None) => Outcome::ConnectionFailed,
        };
        let message = self.secrets.mask_distinctive(&error.to_string());
        // A streamed response often exceeds the size limit or the timeout, so add a hint.
        match body::detect_stream(self.result, &self.result.decode_body()) {
            Some(hint) => Failure(outcome, format!("{message}; {hint}")),
            None => Failure(outcome, message),
        }
    }

    fn report_missing_reply(&mut self, path: Option<&ReplyPath>, json: &Value) -> Failure {
        self.report.suggested_path =
            detect::suggest_path(json).map(|path| self.secrets.mask_distinctive(&path.to_string()));
        let mut message = match path {
            _ if json.is_null() => "the body is empty".to_owned(),
            Some(path) => format!("there is no text at `{path}`"),
            None => "there is no text under any of the default paths".to_owned(),
        };
        if self.report.suggested_path.is_some() {
            message += "; the body has text at the suggested path";
        }
        Failure(Outcome::NoReplyText, message)
    }
}

fn create_status_failure(status: StatusCode) -> Failure {
    let message = format!("the agent responded with status {}", status.as_u16());
    Failure(Outcome::Non2xx, message)
}

pub(super) fn check_reply_length(reply_text: &str) -> Result<(), Failure> {
    let length = reply_text.chars().count();
    if length > MAX_REPLY_CHARACTERS {
        let message = format!("the reply has {length} characters; the limit is 4,000");
        return Err(Failure(Outcome::ReplyTooLong, message));
    }
    Ok(())
}
