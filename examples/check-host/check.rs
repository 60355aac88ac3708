//! Checking or fetching one target.

use egress_guard::{Client, Error, ErrorKind, HeaderMap, Method, Receipt, Response, decode_text};

use crate::input;
use crate::options::Options;

const PREVIEW_BYTES: usize = 4096;

pub struct CheckResult {
    pub target: String,
    pub result: Result<Receipt, CheckError>,
    /// Under `--fetch`: the size of the body and its start. The rest is not kept.
    pub body: Option<(usize, String)>,
}

pub enum CheckError {
    NotUnicode,
    Request(Error),
}

impl CheckResult {
    pub async fn check_target(target: String, client: &Client, options: &Options) -> Self {
        let url = input::to_url(&target);
        let mut body = None;
        let result = if target.contains(char::REPLACEMENT_CHARACTER) {
            Err(CheckError::NotUnicode)
        } else if options.fetch {
            let fetched = fetch_url(&url, client, options).await;
            let (headers, bytes) = match &fetched {
                Ok(response) => (Some(response.headers()), response.bytes()),
                Err(error) => (error.headers(), error.partial_body()),
            };
            body = Some((bytes.len(), create_preview(headers, bytes)));
            fetched
                .map(|response| response.receipt().clone())
                .map_err(CheckError::Request)
        } else {
            client.check(url).await.map_err(CheckError::Request)
        };
        Self {
            target,
            result,
            body,
        }
    }

    pub fn error_kind(&self) -> Option<ErrorKind> {
        Some(match self.result.as_ref().err()? {
            CheckError::NotUnicode => ErrorKind::InvalidUrl,
            CheckError::Request(error) => error.kind(),
        })
    }

    pub fn outcome(&self) -> &'static str {
        self.error_kind().map_or("ok", ErrorKind::code)
    }

    pub fn message(&self) -> Option<String> {
        Some(match self.result.as_ref().err()? {
            CheckError::NotUnicode => {
                "invalid URL: it is not UTF-8; save the list as UTF-8".to_owned()
            }
            CheckError::Request(error) => error.to_string(),
        })
    }

    pub fn error(&self) -> Option<&Error> {
        match &self.result {
            Err(CheckError::Request(error)) => Some(error),
            _ => None,
        }
    }

    pub fn receipt(&self) -> Option<&Receipt> {
        self.result
            .as_ref()
            .ok()
            .or(self.error().map(Error::receipt))
    }
}

async fn fetch_url(url: &str, client: &Client, options: &Options) -> Result<Response, Error> {
    let method = options.method.clone().unwrap_or(match options.data {
        Some(_) => Method::POST,
        None => Method::GET,
    });
    let body = options.data.clone().unwrap_or_default();
    client.request(method, url).body(body).send().await
}

fn create_preview(headers: Option<&HeaderMap>, body: &[u8]) -> String {
    // Enough to fill the preview from UTF-16 too, so that the truncation below splits no character.
    let start = &body[..body.len().min(4 * PREVIEW_BYTES)];
    let mut text = decode_text(headers.unwrap_or(&HeaderMap::new()), start).into_owned();
    while text.len() > PREVIEW_BYTES {
        text.pop();
    }
    text
}
