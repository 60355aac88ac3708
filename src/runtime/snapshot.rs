//! System state that a background thread reloads periodically, for all clients of the process.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fs, io, process, thread};

use super::lock;

/// The latest value that `load` returned. Reading it never waits for I/O.
///
/// It is refreshed by a thread, so it stays current while no tokio runtime is polled.
pub(crate) struct PeriodicSnapshot<T> {
    value: Mutex<T>,
    /// Locked during a refresh, so that an older value cannot overwrite a newer one.
    load: Mutex<LoadFn<T>>,
    thread_scope: ThreadScope,
    /// Dropping the sender stops the thread.
    _shutdown: mpsc::Sender<()>,
}

/// Loads the current value. The argument is the previous value, if there is one.
type LoadFn<T> = Box<dyn FnMut(Option<T>) -> io::Result<T> + Send>;

impl<T: Clone + Send + 'static> PeriodicSnapshot<T> {
    /// Returns the snapshot that `shared` points to, or starts one that calls `load` every
    /// `interval`. In both cases the value is loaded before this returns.
    pub(crate) fn get_or_start(
        shared: &Mutex<Weak<Self>>,
        interval: Duration,
        mut load: impl FnMut(Option<T>) -> io::Result<T> + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let (mut shared, thread_scope) = (lock(shared), ThreadScope::current());
        if let Some(snapshot) = shared.upgrade()
            && snapshot.thread_scope == thread_scope
        {
            return snapshot.refresh().map(|()| snapshot);
        }

        let (sender, shutdown) = mpsc::channel();
        let snapshot = Arc::new(Self {
            value: Mutex::new(load(None)?),
            load: Mutex::new(Box::new(load)),
            thread_scope,
            _shutdown: sender,
        });
        let weak = Arc::downgrade(&snapshot);
        let thread = thread::Builder::new().name("egress-refresh".into());
        thread.spawn(move || {
            while shutdown.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                // After an error, such as `EMFILE`, the previous value stays in use.
                weak.upgrade().map(|snapshot| snapshot.refresh());
            }
        })?;
        *shared = Arc::downgrade(&snapshot);
        Ok(snapshot)
    }

    pub(crate) fn get(&self) -> T {
        lock(&self.value).clone()
    }

    fn refresh(&self) -> io::Result<()> {
        let (mut load, previous) = (lock(&self.load), self.get());
        // `previous` outlives the lock on `value`, so readers do not wait while it is freed.
        *lock(&self.value) = load(Some(previous.clone()))?;
        Ok(())
    }
}

/// A process ID and a Linux network namespace. A refresh thread serves only callers in its own
/// scope, because it does not survive `fork` and does not see another namespace's addresses.
#[derive(PartialEq)]
struct ThreadScope(u32, Option<PathBuf>);

impl ThreadScope {
    fn current() -> Self {
        let namespace = fs::read_link("/proc/thread-self/ns/net");
        Self(process::id(), namespace.ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refresh_does_not_block_readers_and_stops_on_drop() {
        let ((value_sender, values), (call_sender, calls)) = (mpsc::channel(), mpsc::channel());
        let load = move |_| {
            call_sender.send(()).ok();
            values.recv().map_err(io::Error::other)?
        };
        value_sender.send(Ok(1)).unwrap();
        let interval = Duration::from_millis(1);
        let snapshot = PeriodicSnapshot::get_or_start(&Mutex::default(), interval, load).unwrap();

        assert_eq!(calls.iter().take(2).count(), 2);
        for (result, expected) in [(Err(io::ErrorKind::Other.into()), 1), (Ok(2), 2)] {
            assert_eq!(snapshot.get(), 1);
            value_sender.send(result).unwrap();
            calls.recv().unwrap();
            assert_eq!(snapshot.get(), expected);
        }

        drop((snapshot, value_sender));
        assert!(calls.iter().take(100).count() < 100, "thread still runs");
    }

    #[test]
    fn second_caller_shares_and_refreshes_snapshot() {
        let shared = Mutex::default();
        let count_loads = |previous: Option<u32>| Ok(previous.unwrap_or(0) + 1);
        let acquire = || PeriodicSnapshot::get_or_start(&shared, Duration::MAX, count_loads);
        let (first, second) = (acquire().unwrap(), acquire().unwrap());
        assert_eq!((first.get(), second.get()), (2, 2));
    }
}
