//! One response's part of the memory that bodies share while they are being read.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use super::limiter::{Limiter, Permit};
use super::rules::Usage;

/// This much of each body is not counted, so that a small response never waits.
const UNCOUNTED_BODY_BYTES: usize = 64 << 10;
/// Enough for the gzip or zstd decoder of such a response.
const UNCOUNTED_DECODER_BYTES: usize = 384 << 10;

#[derive(Default)]
pub(crate) struct MemoryReservation(Option<Permit<u64>>);

impl MemoryReservation {
    /// Makes the reservation cover a buffered body and its decoder. That may have to wait.
    pub(crate) fn poll_grow_to(
        &mut self,
        cx: &mut Context<'_>,
        limiter: &Limiter<u64>,
        tenant: Option<&Arc<str>>,
        body_bytes: usize,
        decoder_bytes: usize,
    ) -> Poll<()> {
        static NEXT_RESPONSE_ID: AtomicU64 = AtomicU64::new(0);
        let bytes = count_bytes(body_bytes, decoder_bytes);
        if bytes <= self.0.as_ref().map_or(0, Permit::units) {
            return Poll::Ready(());
        }
        let permit = self.0.get_or_insert_with(|| {
            limiter.create_permit(tenant, NEXT_RESPONSE_ID.fetch_add(1, Ordering::Relaxed))
        });
        // Only a limiter that has `RequestCaps` returns an error.
        (permit.poll_acquire(cx, Usage::from_units(bytes - permit.units()))).map(drop)
    }

    pub(crate) fn shrink_to(&mut self, body_bytes: usize, decoder_bytes: usize) {
        if let Some(permit) = &mut self.0 {
            permit.set_units(permit.units().min(count_bytes(body_bytes, decoder_bytes)));
        }
    }
}

fn count_bytes(body_bytes: usize, decoder_bytes: usize) -> usize {
    body_bytes.saturating_sub(UNCOUNTED_BODY_BYTES)
        + decoder_bytes.saturating_sub(UNCOUNTED_DECODER_BYTES)
}
