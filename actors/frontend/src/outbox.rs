//! Output that never blocks its sender, however slowly it is read.
//!
//! Senders append to a buffer, and a thread writes it out in batches. When the reader falls behind,
//! a second thread moves the backlog into unnamed files, from which it is written in order.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;
use tokio::sync::{oneshot, watch};

/// After a small write the writer rests this long, so that a busy sender does not wake it for each line.
const LINGER: Duration = Duration::from_millis(2);
const BATCH: usize = 64 << 10;
/// A backlog beyond this goes to disk.
const SPILL_AT: usize = 1 << 20;
/// What may pile up in memory while the disk refuses it.
const MEMORY_LIMIT: usize = 256 << 20;
/// A file is deleted once it is read, so this bounds the disk that is held for what was already sent.
const SEGMENT: u64 = 64 << 20;

/// How far a reader may fall behind by default, in bytes.
pub(crate) const BACKLOG_LIMIT: u64 = 4 << 30;

/// A queue of bytes to one reader. Its threads end when it is dropped.
pub(crate) struct Outbox(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    wake_writer: Condvar,
    wake_spiller: Condvar,
    failure: watch::Sender<Option<String>>,
    spill_directory: PathBuf,
    limit: u64,
}

/// Oldest first: `segments`, then what the spiller has in hand, then `fresh`.
#[derive(Default)]
struct Queue {
    segments: VecDeque<Segment>,
    spilling: bool,
    fresh: Vec<u8>,
    /// Bytes accepted and not yet written.
    backlog: u64,
    flushes: Vec<oneshot::Sender<()>>,
    has_spiller: bool,
    closed: bool,
}

#[derive(Clone)]
struct Segment {
    file: Arc<File>,
    read: u64,
    written: u64,
}

impl Outbox {
    /// Standard output. A reader that falls more than `limit` bytes behind fails the outbox.
    pub(crate) fn stdout(home: &Path, limit: u64) -> io::Result<Self> {
        // A descriptor of our own, since the standard handle's lock would hold up the exit while the reader stalls.
        Self::new(File::from(io::stdout().as_fd().try_clone_to_owned()?), home.to_owned(), limit)
    }

    /// Standard error.
    pub(crate) fn stderr(home: &Path) -> io::Result<Self> {
        Self::new(File::from(io::stderr().as_fd().try_clone_to_owned()?), home.to_owned(), BACKLOG_LIMIT)
    }

    fn new(sink: impl Write + Send + 'static, spill_directory: PathBuf, limit: u64) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            wake_writer: Condvar::new(),
            wake_spiller: Condvar::new(),
            failure: watch::Sender::new(None),
            spill_directory,
            limit,
        });
        let writer = shared.clone();
        thread::Builder::new().name("troupe-output".into()).spawn(move || {
            if let Err(error) = writer.write_out(sink) {
                writer.fail(&mut writer.queue.lock(), format!("cannot write the output: {error}"));
            }
        })?;
        Ok(Self(shared))
    }

    /// Queues `bytes`, which stay together.
    pub(crate) fn push(&self, bytes: &[u8]) {
        let mut queue = self.0.queue.lock();
        if queue.closed {
            return;
        }
        if queue.backlog > self.0.limit || queue.fresh.len() > MEMORY_LIMIT {
            let reason = format!("the reader of the output is {} bytes behind, which is too far", queue.backlog);
            return self.0.fail(&mut queue, reason);
        }
        queue.backlog += bytes.len() as u64;
        queue.fresh.extend_from_slice(bytes);
        if !self.0.wake_writer.notify_one() && queue.fresh.len() > SPILL_AT {
            if !queue.has_spiller {
                let spiller = self.0.clone();
                let thread = thread::Builder::new().name("troupe-spill".into());
                queue.has_spiller = thread.spawn(move || spiller.spill()).is_ok();
            }
            self.0.wake_spiller.notify_one();
        }
    }

    /// Queues `value` as one line of JSON.
    pub(crate) fn push_json(&self, value: &impl Serialize) {
        self.push(&json_line(value));
    }

    /// Waits until nothing is queued.
    pub(crate) async fn flush(&self) -> Result<(), String> {
        let (flushed, wait) = oneshot::channel();
        {
            let mut queue = self.0.queue.lock();
            if !queue.closed && queue.backlog > 0 {
                queue.flushes.push(flushed);
            } else {
                drop(flushed);
            }
        }
        let _ = wait.await;
        self.0.failure.borrow().clone().map_or(Ok(()), Err)
    }

    /// Waits until output has become impossible, and says why.
    pub(crate) async fn failed(&self) -> String {
        let mut failure = self.0.failure.subscribe();
        failure.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone()).unwrap_or_default()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.0.close(&mut self.0.queue.lock());
    }
}

/// `value` as JSON, and a newline.
pub(crate) fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).unwrap_or_else(|error| {
        tracing::error!("a line of output cannot be written as JSON: {error}");
        b"{}".to_vec()
    });
    line.push(b'\n');
    line
}

impl Shared {
    fn fail(&self, queue: &mut Queue, reason: String) {
        self.failure.send_modify(|failure| _ = failure.get_or_insert(reason));
        self.close(queue);
    }

    fn close(&self, queue: &mut Queue) {
        queue.closed = true;
        queue.flushes.clear();
        self.wake_writer.notify_one();
        self.wake_spiller.notify_one();
    }

    fn write_out(&self, mut sink: impl Write) -> io::Result<()> {
        let (mut queue, mut batch) = (self.queue.lock(), Vec::new());
        while !queue.closed {
            if let Some(segment) = queue.segments.front_mut().filter(|segment| segment.read < segment.written) {
                let (file, offset) = (segment.file.clone(), segment.read);
                segment.read = segment.written.min(offset + SPILL_AT as u64);
                batch.resize((segment.read - offset) as usize, 0);
                MutexGuard::unlocked(&mut queue, || file.read_exact_at(&mut batch, offset))?;
            } else if queue.segments.len() > usize::from(queue.spilling) {
                queue.segments.pop_front();
                continue;
            } else if queue.spilling || queue.fresh.is_empty() {
                self.wake_writer.wait(&mut queue);
                continue;
            } else {
                mem::swap(&mut batch, &mut queue.fresh);
            }
            MutexGuard::unlocked(&mut queue, || sink.write_all(&batch).and_then(|()| sink.flush()))?;
            queue.backlog -= batch.len() as u64;
            if queue.backlog == 0 {
                queue.flushes.clear();
            }
            if batch.len() < BATCH && queue.flushes.is_empty() {
                MutexGuard::unlocked(&mut queue, || thread::sleep(LINGER));
            }
            batch.clear();
            batch.shrink_to(4 * BATCH);
        }
        Ok(())
    }

    fn spill(&self) {
        let mut queue = self.queue.lock();
        while !queue.closed {
            if queue.fresh.len() <= SPILL_AT {
                self.wake_spiller.wait(&mut queue);
                continue;
            }
            let mut bytes = mem::take(&mut queue.fresh);
            let last = queue.segments.back().filter(|segment| segment.written < SEGMENT).cloned();
            queue.spilling = true;
            let stored = MutexGuard::unlocked(&mut queue, || self.store(&bytes, last));
            queue.spilling = false;
            self.wake_writer.notify_one();
            match (stored, queue.segments.back_mut()) {
                (Ok(stored), Some(last)) if Arc::ptr_eq(&stored.file, &last.file) => last.written = stored.written,
                (Ok(stored), _) => queue.segments.push_back(stored),
                (Err(error), _) => {
                    bytes.append(&mut queue.fresh);
                    queue.fresh = bytes;
                    MutexGuard::unlocked(&mut queue, || {
                        tracing::debug!("unread output stays in memory, as the disk refuses it: {error}");
                        thread::sleep(Duration::from_secs(1));
                    });
                }
            }
        }
    }

    fn store(&self, bytes: &[u8], last: Option<Segment>) -> io::Result<Segment> {
        let segment = match last {
            Some(segment) => segment,
            None => {
                // The home is tried first because the system's temporary folder may itself be memory.
                let file = tempfile::tempfile_in(&self.spill_directory).or_else(|_| tempfile::tempfile())?;
                Segment { file: Arc::new(file), read: 0, written: 0 }
            }
        };
        segment.file.write_all_at(bytes, segment.written)?;
        Ok(Segment { written: segment.written + bytes.len() as u64, ..segment })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn outbox(limit: u64) -> (Arc<Outbox>, io::PipeReader) {
        let (reader, writer) = io::pipe().unwrap();
        (Arc::new(Outbox::new(writer, std::env::temp_dir(), limit).unwrap()), reader)
    }

    #[tokio::test]
    async fn a_stalled_reader_costs_disk_not_memory_and_loses_nothing() {
        let (outbox, mut reader) = outbox(BACKLOG_LIMIT);
        let line = |number: u32| format!("{number:01023}\n");
        (0..20_000).for_each(|number| outbox.push(line(number).as_bytes()));
        while outbox.0.queue.lock().fresh.len() > SPILL_AT {
            thread::yield_now();
        }

        let reading = thread::spawn(move || {
            let mut all = String::new();
            reader.read_to_string(&mut all).map(|_| all)
        });
        (20_000..30_000).for_each(|number| outbox.push(line(number).as_bytes()));
        outbox.flush().await.unwrap();
        drop(outbox);

        assert!(reading.join().unwrap().unwrap() == (0..30_000).map(line).collect::<String>());
    }

    #[tokio::test]
    async fn a_reader_past_the_limit_fails_the_outbox() {
        let (outbox, _reader) = outbox(1 << 20);
        (0..40).for_each(|_| outbox.push(&[0; 100_000]));

        assert!(outbox.failed().await.contains("too far"));
        assert!(outbox.flush().await.is_err());
    }

    #[tokio::test]
    async fn a_reader_that_has_gone_fails_the_flush() {
        let (outbox, reader) = outbox(BACKLOG_LIMIT);
        drop(reader);
        outbox.push(b"hello");

        assert!(outbox.flush().await.unwrap_err().contains("cannot write"));
    }
}
