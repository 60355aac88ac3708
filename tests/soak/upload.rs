//! A planned upload, as the caller produces it and as the server reads it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use egress_guard::{Body, Bytes};
use futures_util::future::BoxFuture;
use http_body::{Frame, SizeHint};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio::task::yield_now;
use tokio::time::sleep;

use crate::plan::{FramePlan, RequestPlan, Upload};
use crate::recorder::{EventRecorder, RequestFlag};
use crate::support::ms;

pub fn create_body(plan: &RequestPlan, recorder: &Arc<EventRecorder>) -> Body {
    let Some(frames) = plan.frames() else {
        return plan.body().into();
    };
    Body::stream(PlannedBody {
        remaining: plan.body().into(),
        frames,
        position: 0,
        is_declared: matches!(plan.upload, Some(Upload::Declared(_))),
        pause: Some(match plan.has_early_response() {
            true => Box::pin(wait_until_responded(plan.id, recorder.clone())),
            false => Box::pin(yield_now()),
        }),
        tag: plan.tag(),
    })
}

/// Appends the upload to `received` incrementally. Returns `None` if it is truncated.
pub async fn read_body(
    stream: &mut (impl AsyncBufRead + Unpin),
    plan: &RequestPlan,
    received: &mut Vec<u8>,
) -> Option<()> {
    match plan.upload {
        None => Some(()),
        Some(Upload::Bytes | Upload::Declared(_)) => {
            read_exact_into(stream, plan.body().len(), received).await
        }
        Some(Upload::Chunked(_)) => loop {
            let mut line = String::new();
            stream.read_line(&mut line).await.ok()?;
            let size = usize::from_str_radix(line.strip_suffix("\r\n")?, 16).ok()?;
            read_exact_into(stream, size, received).await?;
            stream.read_exact(&mut [0; 2]).await.ok()?;
            if size == 0 {
                return Some(());
            }
        },
    }
}

/// Verifies that `received` is a prefix of the planned body, or all of it if `is_complete`.
pub fn verify_received(
    plan: &RequestPlan,
    received: &[u8],
    is_complete: bool,
    recorder: &EventRecorder,
) {
    let Some(upload) = plan.upload else { return };
    let body = plan.body();
    if !body.starts_with(received) || (is_complete && received.len() < body.len()) {
        recorder.corrupt_request_count.fetch_add(1, Relaxed);
    }
    if is_complete {
        recorder.record_event("upload arrived", upload.name());
        recorder.set_flag(plan.id, RequestFlag::UploadComplete);
    }
}

async fn read_exact_into(
    stream: &mut (impl AsyncBufRead + Unpin),
    size: usize,
    received: &mut Vec<u8>,
) -> Option<()> {
    let count = stream.take(size as u64).read_to_end(received).await.ok()?;
    (count == size).then_some(())
}

/// Delays an upload until the client has been able to read the early response.
async fn wait_until_responded(id: usize, recorder: Arc<EventRecorder>) {
    while !recorder.has_flag(id, RequestFlag::RespondedEarly) {
        sleep(ms(2)).await;
    }
    // The runtime polls its sockets before it fires a timer.
    sleep(ms(5)).await;
}

struct PlannedBody {
    remaining: Bytes,
    frames: FramePlan,
    position: usize,
    is_declared: bool,
    pause: Option<BoxFuture<'static, ()>>,
    tag: String,
}

impl http_body::Body for PlannedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        if this.frames.pause_at == Some(this.position)
            && let Some(pause) = &mut this.pause
        {
            ready!(pause.as_mut().poll(cx));
            this.pause = None;
        }
        if this.frames.fail_at == Some(this.position) {
            let message = format!("the upload of {} failed", this.tag);
            return Poll::Ready(Some(Err(io::Error::other(message))));
        }

        let remaining_frames = this.frames.count - this.position;
        if remaining_frames == 0 {
            return Poll::Ready(None);
        }
        this.position += 1;
        let data = this
            .remaining
            .split_to(this.remaining.len() / remaining_frames);
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn size_hint(&self) -> SizeHint {
        match self.is_declared {
            true => SizeHint::with_exact(self.remaining.len() as u64),
            false => SizeHint::default(),
        }
    }
}
