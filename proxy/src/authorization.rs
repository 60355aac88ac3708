//! Authentication and concurrency limits, which run before the `Client` checks the destination.

use std::sync::Arc;

use egress_guard::{Client, Target};
use hyper::body::{Body, Incoming};
use hyper::header::{HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, Uri};

use crate::access_log::AccessLogRecord;
use crate::activity::ConnectionActivity;
use crate::error_response::ErrorResponse;
use crate::limiter::{Permit, TrafficKind};
use crate::tokens::Credentials;

/// An authorized tunnel or request. Its destination has not been checked against the policy yet.
pub(crate) struct AuthorizedRequest {
    pub(crate) credentials: Option<Credentials>,
    pub(crate) target: Target,
    /// The tenant's client, restricted so that it also blocks the proxy's own listeners.
    pub(crate) client: Client,
    pub(crate) permit: Arc<Permit>,
}

/// Authenticates the client, parses the destination, and acquires a concurrency permit.
pub(crate) fn authorize_request(
    request: &Request<Incoming>,
    record: &mut AccessLogRecord,
    activity: &ConnectionActivity,
) -> Result<AuthorizedRequest, ErrorResponse> {
    let target = match record.kind {
        TrafficKind::Tunnel if !request.body().is_end_stream() => {
            Err(ErrorResponse::invalid_request(CONNECT_BODY_MESSAGE))
        }
        TrafficKind::Tunnel => parse_tunnel_target(request.uri()),
        TrafficKind::Request => parse_request_target(request.uri()),
    };
    let header = request.headers().get(PROXY_AUTHORIZATION);
    authorize_target(target, header, record, activity)
}

/// `header` is the client's `Proxy-Authorization`. An invalid `target` is reported only to an
/// authenticated client.
pub(crate) fn authorize_target(
    target: Result<Target, ErrorResponse>,
    header: Option<&HeaderValue>,
    record: &mut AccessLogRecord,
    activity: &ConnectionActivity,
) -> Result<AuthorizedRequest, ErrorResponse> {
    let state = record.state.clone();
    record.origin = target.as_ref().ok().map(|target| target.origin().clone());
    if !state.config.allows_client(record.client.ip()) {
        return Err(ErrorResponse::client_not_allowed());
    }

    let credentials = match &state.rules.borrow().tokens {
        Some(tokens) => {
            let credentials = header.and_then(|value| Credentials::parse(value.to_str().ok()?));
            let credentials = credentials.filter(|credentials| tokens.verify(credentials));
            Some(credentials.ok_or_else(ErrorResponse::unauthenticated)?)
        }
        None => None,
    };
    let tenant = credentials.as_ref().filter(|_| !state.is_local_proxy);
    record.tenant = tenant
        .map(|credentials| &credentials.tenant)
        .or(state.tenant_without_token.as_ref())
        .cloned();

    let target = target?;
    let permit =
        state
            .limiter
            .acquire_permit(&state.config.limits, record.tenant.as_ref(), record.kind)?;
    let mut client = match &record.tenant {
        Some(tenant) => state.client.tenant(tenant),
        None => state.client.clone(),
    };
    if let Some(deny_policy) = state.listeners.build_deny_policy(target.origin().port()) {
        client = client.narrow(deny_policy);
    }
    Ok(AuthorizedRequest {
        credentials,
        target,
        client,
        permit: activity.begin_request(permit),
    })
}

fn parse_tunnel_target(uri: &Uri) -> Result<Target, ErrorResponse> {
    let authority = uri.authority().filter(|_| uri.scheme().is_none());
    let authority = authority.filter(|authority| !authority.as_str().contains('@'));
    match (authority, uri.port_u16()) {
        (Some(authority), Some(port)) => parse_tunnel_authority(authority.as_str(), port),
        _ => Err(ErrorResponse::invalid_url(
            "CONNECT needs a host and a port, such as example.com:443",
        )),
    }
}

/// Reads `authority`, which ends in `port`, as https, or as http for port 80.
pub(crate) fn parse_tunnel_authority(authority: &str, port: u16) -> Result<Target, ErrorResponse> {
    let scheme = if port == 80 { "http" } else { "https" };
    parse_target(&format!("{scheme}://{authority}"))
}

fn parse_request_target(uri: &Uri) -> Result<Target, ErrorResponse> {
    match uri.scheme() {
        Some(_) => parse_target(&uri.to_string()),
        None => Err(ErrorResponse::invalid_url(
            "this is a proxy, so the request line needs an absolute URL",
        )),
    }
}

fn parse_target(url: &str) -> Result<Target, ErrorResponse> {
    Target::parse(url).map_err(|error| ErrorResponse::from_error(&error))
}

const CONNECT_BODY_MESSAGE: &str = "a CONNECT request cannot have a body";
