//! One hop's permit and exchange. They are released when the response ends, when the request is
//! dropped, or when its deadline expires, whether or not the request is being polled.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;

use super::context::RequestContext;
use crate::limits::{Permit, REQUEST};
use crate::message::Message;
use crate::pool::{ConnectOptions, PooledExchange};
use crate::protocol::Exchange;
use crate::report::{Cause, Phase, TransferStats};
use crate::runtime::{Deadline, Expire, TimedOut, lock};
use crate::url::Origin;

pub(super) struct Transfer {
    resources: Arc<Mutex<TransferResources>>,
    /// The exchange's progress at its last poll.
    pub(super) progress: ExchangeProgress,
    read_timeout: Option<Duration>,
    /// While a poll is pending, the bytes sent and received so far, and when the wait times out.
    read_deadline: Option<(u64, Deadline)>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct ExchangeProgress {
    pub(super) stats: TransferStats,
    /// How many undecoded bytes of the body are left, if the server has said.
    pub(super) remaining: Option<u64>,
    /// The server has responded with a 2xx while the request is still being sent.
    pub(super) is_uploading: bool,
}

struct TransferResources {
    /// Released before the permit, so that the next request finds the connection in the pool.
    exchange: Option<PooledExchange>,
    permit: Option<Permit<Origin>>,
    /// Set when the exchange is aborted: its final stats, and whether reuse may have failed it.
    abort_result: Option<(TransferStats, bool)>,
}

impl TransferResources {
    fn set_exchange(&mut self, exchange: Option<PooledExchange>) {
        // The pool counts the socket of an HTTP/2 connection.
        let is_http2 =
            (exchange.as_ref()).is_some_and(|it| !matches!(it.inner, Exchange::Http1(_)));
        self.exchange = exchange;
        if let Some(permit) = &mut self.permit {
            permit.set_units(usize::from(!is_http2));
        }
    }

    fn abort(&mut self, cause: &Cause) {
        if let Some(exchange) = self.exchange.take() {
            self.abort_result = Some((exchange.inner.stats(), exchange.abort(cause)));
        }
        self.permit = None;
    }
}

impl Expire for Mutex<TransferResources> {
    fn expire(&self) {
        lock(self).abort(&TimedOut::Try.into());
    }
}

impl Transfer {
    /// Waits until the limits admit one more request, and its socket.
    pub(super) async fn acquire_permit(
        origin: &Origin,
        context: &mut RequestContext,
    ) -> Result<Self, Cause> {
        let limiter = &context.client.shared.dialer.socket_limiter;
        let resources = Arc::new(Mutex::new(TransferResources {
            exchange: None,
            permit: Some(limiter.create_permit(context.client.tenant.as_ref(), origin.clone())),
            abort_result: None,
        }));
        let (deadline, recorder) = (&mut context.deadline, &mut context.recorder);
        deadline.set_resource(Arc::downgrade(&resources) as _);
        let poll_permit = |cx: &mut Context<'_>| {
            // With no permit, the deadline has expired, and reports that itself.
            let permit = &mut lock(&resources).permit;
            let result = (permit.as_mut()).map_or(Poll::Pending, |it| it.poll_acquire(cx, REQUEST));
            if !matches!(result, Poll::Ready(Ok(()))) {
                recorder.enter_phase(Phase::Queue);
            }
            result
        };
        deadline.wait_in_queue(poll_fn(poll_permit)).await??;
        Ok(Self {
            resources,
            progress: ExchangeProgress::default(),
            read_timeout: context.settings.read_timeout,
            read_deadline: None,
        })
    }

    /// Sends the request, and waits for the response headers.
    pub(super) async fn receive_head(
        &mut self,
        exchange: PooledExchange,
        context: &mut RequestContext,
    ) -> Result<Parts, Cause> {
        self.progress.stats = exchange.inner.stats();
        lock(&self.resources).set_exchange(Some(exchange));
        poll_fn(|cx| {
            let poll_head =
                |cx: &mut Context<'_>| self.poll_exchange(cx, PooledExchange::poll_head);
            let head = context.deadline.poll(cx, poll_head);
            context.record_transfer(self.progress.stats);
            ready!(head)?.into()
        })
        .await
    }

    /// Returns the next undecoded bytes. At the end, the connection returns to the pool.
    pub(super) fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Cause>> {
        let data = ready!(self.poll_exchange(cx, |exchange, cx| exchange.inner.poll_data(cx)))?;
        if data.is_none() {
            let resources = &mut *lock(&self.resources);
            if let Some(exchange) = resources.exchange.take() {
                exchange.finish();
            }
            resources.permit = None;
        }
        Poll::Ready(Ok(data))
    }

    /// After [`Self::receive_head`] has failed, drops the exchange and returns true if the request
    /// can safely be sent on another connection.
    pub(super) fn prepare_resend(
        &self,
        cause: &Cause,
        message: &Message,
        options: &mut ConnectOptions,
        context: &mut RequestContext,
    ) -> bool {
        let mut resources = lock(&self.resources);
        let exchange = resources.exchange.as_ref();
        if exchange.is_some_and(|exchange| exchange.inner.was_refused()) {
            context.recorder.last_hop_mut().times_not_processed += 1;
        }
        let may_resend = exchange.is_some_and(|it| it.prepare_resend(cause, options))
            && !message.body.is_stream();
        if may_resend {
            resources.set_exchange(None);
            context.record_transfer(TransferStats::default());
            context.recorder.record_connection(None, false);
        }
        may_resend
    }

    /// Releases everything after a failure, and records how far the exchange had come.
    pub(super) fn abort(&self, cause: &Cause, context: &mut RequestContext) {
        let mut resources = lock(&self.resources);
        resources.abort(cause);
        if let Some((stats, is_reuse_suspected)) = resources.abort_result {
            context.record_transfer(stats);
            context.requires_new_connection |= is_reuse_suspected;
        }
    }

    fn poll_exchange<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll_inner: impl FnOnce(&mut PooledExchange, &mut Context<'_>) -> Poll<Result<T, Cause>>,
    ) -> Poll<Result<T, Cause>> {
        let mut resources = lock(&self.resources);
        let exchange = resources.exchange.as_mut().ok_or(TimedOut::Try)?;
        let output = poll_inner(exchange, cx);
        self.progress = ExchangeProgress {
            stats: exchange.inner.stats(),
            remaining: exchange.inner.get_remaining(),
            is_uploading: exchange.inner.is_uploading(),
        };
        drop(resources);

        // The read timeout starts again whenever a byte is sent or received.
        let Some(timeout) = self.read_timeout.filter(|_| output.is_pending()) else {
            self.read_deadline = None;
            return output;
        };
        let byte_count = self.progress.stats.bytes_sent + self.progress.stats.bytes_received;
        (self.read_deadline).take_if(|(earlier_count, _)| *earlier_count != byte_count);
        let create_deadline = || {
            (
                byte_count,
                Deadline::after(timeout).with_error(TimedOut::Read),
            )
        };
        let (_, deadline) = self.read_deadline.get_or_insert_with(create_deadline);
        deadline.poll(cx, |_| Poll::Pending).map_err(Cause::from)
    }
}
