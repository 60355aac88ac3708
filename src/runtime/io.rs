use std::future::poll_fn;
use std::mem;
use std::task::Poll;

/// Implements tokio's or hyper's write trait by handing every call to the writer `$inner`.
macro_rules! forward_writes {
    ($write:path, $type:ty, |$this:ident| $inner:expr) => {
        impl $write for $type {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                buf: &[u8],
            ) -> Poll<io::Result<usize>> {
                let $this = self.get_mut();
                Pin::new($inner).poll_write(cx, buf)
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[io::IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                let $this = self.get_mut();
                Pin::new($inner).poll_write_vectored(cx, bufs)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                let $this = self.get_mut();
                Pin::new($inner).poll_flush(cx)
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                let $this = self.get_mut();
                Pin::new($inner).poll_shutdown(cx)
            }
        }
    };
}
pub(crate) use forward_writes;

/// Polls `future` once, ignoring tokio's task budget, which could make a ready future look pending.
pub(crate) fn poll_once<F: Future>(future: F) -> Option<F::Output> {
    futures_util::FutureExt::now_or_never(tokio::task::unconstrained(future))
}

/// Lets other ready tasks run first. Unlike tokio's `yield_now`, it does not wait for an I/O poll.
pub(crate) async fn yield_task() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
