//! Spawned tasks that end with their owner.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tokio::task::{JoinError, JoinHandle};

use super::lock;

pub(crate) struct AbortOnDrop<T>(JoinHandle<T>);

impl<T: Send + 'static> AbortOnDrop<T> {
    pub(crate) fn spawn(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(future))
    }
}

impl<T> Future for AbortOnDrop<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx)
    }
}

impl<T> Drop for AbortOnDrop<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A task whose future is dropped as soon as this is. tokio would drop an aborted task's future
/// when the runtime next runs, which may be never.
pub(crate) struct OwnedTask {
    _task: AbortOnDrop<()>,
    _future: Arc<Mutex<BoxFuture<'static, ()>>>,
}

impl OwnedTask {
    pub(crate) fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Self {
        let future = Arc::new(Mutex::new(Box::pin(future) as BoxFuture<'static, ()>));
        let weak_future = Arc::downgrade(&future);
        let task = AbortOnDrop::spawn(poll_fn(move |cx| match weak_future.upgrade() {
            Some(future) => lock(&future).as_mut().poll(cx),
            None => Poll::Ready(()),
        }));
        Self {
            _task: task,
            _future: future,
        }
    }
}
