//! The send loop. A request has one or more tries, and all the hops of a try share one deadline.

use std::future::pending;

use bytes::Bytes;
use tokio::time::Instant;

use super::attempt::Attempt;
use super::body::{PREVIEW_BYTES, ResponseBody};
use super::context::RequestContext;
use super::transfer::Transfer;
use crate::message::{Message, ResponseHead, Retry};
use crate::pool::{ConnectOptions, PooledExchange, reclaim_descriptors};
use crate::report::{Cause, Error, Phase};
use crate::runtime::{Deadline, TimedOut, TimedStep, add_duration, yield_task};

/// Whether a try ends with the last byte of the body, or with the response headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BodyMode {
    Collect,
    Stream,
}

/// The retry loop.
pub(super) async fn send_request(
    context: &mut RequestContext,
    message: &mut Message,
    mode: BodyMode,
) -> Result<(ResponseHead, ResponseBody), Error> {
    let mut started_at = Instant::now();
    let last_deadline = add_duration(started_at, context.settings.retry.total_timeout);
    let mut try_number = 0;
    loop {
        try_number += 1;
        let expires_at = add_duration(started_at, context.settings.timeout);
        context.deadline = match expires_at <= last_deadline {
            true => Deadline::at(expires_at),
            false => Deadline::at(last_deadline).with_error(TimedOut::AllTries),
        };
        if let Some(timeout) = context.settings.queue_timeout {
            context.deadline.set_queue_timeout(timeout, last_deadline);
        }
        // The result holds a body, so this block drops it before the backoff.
        let retry_at = {
            let mut result = follow_redirects(context, message, try_number, mode).await;
            let head = result.as_ref().map(|(head, _)| head);
            let retry_at = get_retry_time(&context.settings.retry, try_number, message, head);
            let Some(retry_at) = retry_at.filter(|&retry_at| retry_at < last_deadline) else {
                call_attempt_hook(context, try_number, result.as_ref(), true);
                return result;
            };
            if let (Ok((_, body)), Some(_)) = (&mut result, &context.settings.after_try) {
                body.read_briefly(PREVIEW_BYTES, context).await;
            }
            call_attempt_hook(context, try_number, result.as_ref(), false);
            retry_at
        };
        context.recorder.end_hop();
        // `Deadline` reads the clock itself. A plain `sleep` would never finish on a task whose
        // other futures keep using up tokio's task budget.
        context.deadline = Deadline::at(retry_at);
        context.deadline.run(pending::<()>()).await.ok();
        started_at = Instant::now();
    }
}

/// The redirect loop, which is one try.
async fn follow_redirects(
    context: &mut RequestContext,
    first_message: &mut Message,
    try_number: u32,
    mode: BodyMode,
) -> Result<(ResponseHead, ResponseBody), Error> {
    let (mut redirected_message, mut redirect_count) = (None::<Box<Message>>, 0);
    (context.deadline).set_step_timeout(TimedStep::Headers, context.settings.header_timeout);
    loop {
        let message = redirected_message.as_deref_mut().unwrap_or(first_message);
        context.begin_hop(try_number, message);
        let (head, mut body) = (send_hop(context, message).await)
            .map_err(|cause| context.record_failure(cause, None, Bytes::new()))?;

        let (redirects, shared) = (context.settings.redirects, &context.client.shared);
        let next = redirects.build_next_message(
            message,
            redirect_count,
            &head,
            &shared.cross_origin_headers,
        );
        match next {
            Ok(None) => context.deadline.set_step_timeout(TimedStep::Headers, None),
            _ => body.read_briefly(PREVIEW_BYTES, context).await,
        }
        let result = match next {
            Ok(None) if mode == BodyMode::Collect => body.collect(context).await,
            // Do not wait for a streamed upload to finish if the response has no declared length:
            // the upload may itself be waiting for the caller to read the response.
            Ok(None) if message.body.is_stream() && body.get_remaining().is_none() => Ok(()),
            Ok(None) => body.fill_buffer(0, context).await,
            Ok(Some(next_message)) => {
                context.recorder.end_hop();
                (redirected_message, redirect_count) = (Some(next_message), redirect_count + 1);
                continue;
            }
            Err(cause) => Err(cause),
        };
        let Err(cause) = result else {
            return Ok((head, body));
        };
        body.abort(&cause, context);
        let head = Some((head.status, head.headers));
        return Err(context.record_failure(cause, head, body.buffer.take_bytes()));
    }
}

/// Acquires a permit, sends the request and waits for the response headers.
async fn send_hop(
    context: &mut RequestContext,
    message: &mut Message,
) -> Result<(ResponseHead, ResponseBody), Cause> {
    let mut transfer = Transfer::acquire_permit(message.target.origin(), context).await?;
    let (usage, _) = context.client.shared.dialer.socket_limiter.get_stats(None);
    if usage.requests > 1 {
        // Requests that are ready together then write back to back, which keeps that code in the
        // CPU's cache. Nothing may wait between the pool's liveness probe and the write.
        yield_task().await;
    }
    if message.body.is_stream() && message.body.length() == Some(0) {
        let end_of_body = Box::pin(message.await_end_of_empty_stream());
        context.deadline.run(end_of_body).await??;
    }

    let mut options = ConnectOptions::default();
    options.requires_new_connection = context.requires_new_connection;
    let mut parts = loop {
        let exchange = match start_exchange(context, message, options).await {
            Err(cause) if reclaim_descriptors(&cause).await => continue,
            result => result?,
        };
        match transfer.receive_head(exchange, context).await {
            Ok(parts) => break parts,
            Err(cause) if transfer.prepare_resend(&cause, message, &mut options, context) => {}
            Err(cause) => {
                transfer.abort(&cause, context);
                return Err(cause);
            }
        }
    };
    context.recorder.enter_phase(Phase::Body);
    let body = ResponseBody::new(transfer, &mut parts.headers, context);
    let head = ResponseHead {
        status: parts.status,
        version: parts.version,
        headers: parts.headers,
        target: message.target.clone(),
    };
    Ok((head, body))
}

/// Checks the origin against the policy, and queues the request on a connection that passed.
async fn start_exchange(
    context: &mut RequestContext,
    message: &mut Message,
    options: ConnectOptions,
) -> Result<PooledExchange, Cause> {
    let (client, pool) = (&context.client, &context.client.shared.pool);
    (context.deadline).set_step_timeout(TimedStep::Connect, context.settings.get_connect_timeout());
    let dial = &mut client.create_dial_context(&mut context.deadline, &mut context.recorder);
    let route = dial.check_origin(message.target.origin()).await?;
    let connection = pool.checkout_or_connect(route, options, dial).await?;
    dial.deadline.set_step_timeout(TimedStep::Connect, None);
    (dial.recorder).record_connection(connection.peer(), connection.is_reused());
    dial.recorder.enter_phase(Phase::Request);
    let settings = &context.settings;
    let (max_sent, max_received) = (settings.max_request_bytes, settings.max_response_bytes);
    (connection.send_request(message, max_sent, max_received)).await
}

pub(super) fn call_attempt_hook(
    context: &RequestContext,
    number: u32,
    result: Result<&(ResponseHead, ResponseBody), &Error>,
    is_last: bool,
) {
    if let Some(hook) = &context.settings.after_try {
        (hook.0)(&Attempt {
            number,
            result: result.map(|(head, _)| head),
            body: result.map_or_else(
                |error| &**error.partial_body(),
                |(_, body)| body.buffer.as_prefix(),
            ),
            receipt: context.recorder.receipt(),
            is_last,
        });
    }
}

/// Returns when to start the try after `try_number`, or `None` if there is to be no retry.
fn get_retry_time(
    retry: &Retry,
    try_number: u32,
    message: &Message,
    result: Result<&ResponseHead, &Error>,
) -> Option<Instant> {
    let status = result.map(|head| head.status);
    if message.body.is_taken() || !retry.should_retry(try_number, message.is_get_or_head(), status)
    {
        return None;
    }
    let headers = result.map_or_else(Error::headers, |head| Some(&head.headers));
    let backoff = retry.get_backoff(try_number, headers, fastrand::f64())?;
    Some(add_duration(Instant::now(), backoff))
}
