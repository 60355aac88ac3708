//! The JSON log. A separate thread writes it in batches, so that traffic never waits for it.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, SystemTime};
use std::{mem, thread};

use serde::Serialize;
use tokio::sync::Notify;

use crate::sync::lock;

pub(crate) struct Log(Arc<LogWriter>);

#[derive(Default)]
struct LogWriter {
    queue: Mutex<Queue>,
    queue_changed: Condvar,
    thread_exited: Notify,
}

#[derive(Default)]
struct Queue {
    text: Vec<u8>,
    lost_count: u64,
    is_closed: bool,
}

#[derive(Serialize)]
struct LogLine<T> {
    time: String,
    event: &'static str,
    #[serde(flatten)]
    fields: T,
}

#[derive(Serialize)]
struct LostLines {
    lines: u64,
}

impl Log {
    pub(crate) fn new(output: impl Write + Send + 'static) -> io::Result<Self> {
        let writer = Arc::<LogWriter>::default();
        let (log, thread) = (Self(writer.clone()), thread::Builder::new());
        thread.name("proxy-log".into()).spawn(move || {
            writer.write_batches(output);
            writer.thread_exited.notify_one();
        })?;
        Ok(log)
    }

    /// Queues a line, or counts it as lost if the queue is full.
    pub(crate) fn write(&self, event: &'static str, fields: impl Serialize) {
        let line = serialize_line(event, fields);
        let mut queue = lock(&self.0.queue);
        if queue.text.len() + line.len() > MAX_QUEUED_BYTES {
            queue.lost_count += 1;
            return;
        }
        if queue.text.is_empty() {
            self.0.queue_changed.notify_one();
        }
        queue.text.extend_from_slice(&line);
    }

    pub(crate) fn lost_count(&self) -> u64 {
        lock(&self.0.queue).lost_count
    }

    /// Waits until what is queued has been written.
    pub(crate) async fn close(&self) {
        self.0.close();
        self.0.thread_exited.notified().await;
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl LogWriter {
    fn write_batches(&self, mut output: impl Write) {
        let (mut batch, mut reported_count) = (Vec::new(), 0);
        loop {
            let is_idle = |queue: &mut Queue| queue.text.is_empty() && !queue.is_closed;
            let queue = self.queue_changed.wait_while(lock(&self.queue), is_idle);
            let mut queue = queue.unwrap_or_else(PoisonError::into_inner);
            mem::swap(&mut batch, &mut queue.text);
            let (lost_count, is_closed) = (queue.lost_count, queue.is_closed);
            drop(queue);

            let length = batch.len();
            if lost_count > reported_count {
                batch.extend(serialize_line(
                    "log_lost",
                    LostLines {
                        lines: lost_count - reported_count,
                    },
                ));
            }
            if output
                .write_all(&batch)
                .and_then(|()| output.flush())
                .is_ok()
            {
                reported_count = lost_count;
            } else {
                let lines = batch[..length].iter().filter(|&&byte| byte == b'\n');
                lock(&self.queue).lost_count += lines.count() as u64;
            }
            if is_closed {
                return;
            }
            batch.clear();
            thread::sleep(BATCH_INTERVAL);
        }
    }

    fn close(&self) {
        lock(&self.queue).is_closed = true;
        self.queue_changed.notify_one();
    }
}

fn serialize_line(event: &'static str, fields: impl Serialize) -> Vec<u8> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let mut text = Vec::with_capacity(1000);
    let line = LogLine {
        time,
        event,
        fields,
    };
    serde_json::to_writer(&mut text, &line).expect("every line is a struct of plain values");
    text.push(b'\n');
    text
}

/// The batch that is being written can be this large too, so the log buffers up to 8 MiB in all.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// The pause after each write, which lets the next batch accumulate.
const BATCH_INTERVAL: Duration = Duration::from_millis(20);
