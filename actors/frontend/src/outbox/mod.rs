//! Output that never blocks its sender, however slowly it is read.
//!
//! A spooler thread owns the [`Renderer`] and the [`Backlog`], and takes messages in order, as an actor would. It is
//! a thread because it writes to disk. It hands batches to a second thread, which is the one that a reader can stall.

mod backlog;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Thread};
use std::time::Duration;

use serde::Serialize;
use tokio::sync::{oneshot, watch};

use self::backlog::Backlog;

/// How long the spooler rests once it has caught up, so that a busy sender does not wake it for each line.
const LINGER: Duration = Duration::from_millis(2);
/// This much is written without waiting for a pause in the messages.
const BATCH: u64 = 64 << 10;
/// How far a reader may fall behind by default, in bytes.
pub(crate) const BACKLOG_LIMIT: u64 = 4 << 30;

/// Turns messages into bytes. It holds whatever state that takes.
pub(crate) trait Renderer: Send + 'static {
    type Message: Send + 'static;

    fn render(&mut self, message: Self::Message, out: &mut Vec<u8>);
}

/// A queue of messages to one reader. Its threads end when it is dropped.
pub(crate) struct Outbox<R: Renderer> {
    commands: Sender<Command<R::Message>>,
    spooler: Thread,
    failure: watch::Receiver<Option<String>>,
}

enum Command<M> {
    Render(M),
    Flush(oneshot::Sender<()>),
    Written(io::Result<()>),
    Close,
}

impl<R: Renderer> Outbox<R> {
    /// A reader that falls more than `limit` bytes behind fails the outbox. Until then its backlog waits in `home`.
    pub(crate) fn new(stream: impl AsFd, renderer: R, home: &Path, limit: u64) -> io::Result<Self> {
        // A descriptor of our own, since a standard handle's lock would hold up the exit while the reader stalls.
        let mut sink = File::from(stream.as_fd().try_clone_to_owned()?);
        let (commands, mailbox) = channel();
        let (writer, batches) = channel::<Vec<u8>>();
        let done = commands.clone();
        thread::Builder::new().name("troupe-output".into()).spawn(move || {
            for batch in batches {
                let _ = done.send(Command::Written(sink.write_all(&batch)));
            }
        })?;

        let backlog = Backlog::new(home.to_owned());
        let mut spooler = Spooler { renderer, backlog, limit, writer, writing: 0, flushes: Vec::new() };
        let (fail, failure) = watch::channel(None);
        let spooler = thread::Builder::new().name("troupe-spool".into()).spawn(move || {
            fail.send_replace(spooler.run(&mailbox).err());
        })?;
        Ok(Self { commands, spooler: spooler.thread().clone(), failure })
    }

    pub(crate) fn send(&self, message: R::Message) {
        // Whoever awaits `failed` or `flush` learns why the spooler has gone.
        let _ = self.commands.send(Command::Render(message));
    }

    /// Waits until all that was sent is written.
    pub(crate) async fn flush(&self) -> Result<(), String> {
        let (flush, flushed) = oneshot::channel();
        let _ = self.commands.send(Command::Flush(flush));
        self.spooler.unpark();
        match flushed.await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.failed().await),
        }
    }

    /// Waits until output has become impossible, and says why.
    pub(crate) async fn failed(&self) -> String {
        let mut failure = self.failure.clone();
        let reason = failure.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        reason.unwrap_or_else(|| "the thread that writes the output has panicked".to_owned())
    }
}

impl<R: Renderer> Drop for Outbox<R> {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Close);
    }
}

struct Spooler<R> {
    renderer: R,
    backlog: Backlog,
    limit: u64,
    writer: Sender<Vec<u8>>,
    /// The size of the batch that the writer has in hand.
    writing: u64,
    flushes: Vec<oneshot::Sender<()>>,
}

impl<R: Renderer> Spooler<R> {
    fn run(&mut self, mailbox: &Receiver<Command<R::Message>>) -> Result<(), String> {
        while let Ok(first) = mailbox.recv() {
            let mut was_sent_more = false;
            for command in std::iter::once(first).chain(mailbox.try_iter()) {
                match command {
                    Command::Render(message) => {
                        was_sent_more = true;
                        self.render(message)?;
                    }
                    Command::Flush(flush) => self.flushes.push(flush),
                    Command::Written(Ok(())) => self.writing = 0,
                    Command::Written(Err(error)) => return Err(format!("cannot write the output: {error}")),
                    Command::Close => return Ok(()),
                }
                if self.backlog.len() >= BATCH {
                    self.write_next()?;
                }
            }
            self.write_next()?;
            if self.writing == 0 && !self.flushes.is_empty() {
                self.flushes.drain(..).for_each(|flush| _ = flush.send(()));
            } else if was_sent_more && self.flushes.is_empty() {
                thread::park_timeout(LINGER);
            }
        }
        Ok(())
    }

    fn render(&mut self, message: R::Message) -> Result<(), String> {
        let behind = self.backlog.len() + self.writing;
        if behind > self.limit || !self.backlog.make_room() {
            return Err(format!("the reader of the output is {behind} bytes behind, which is too far"));
        }
        self.renderer.render(message, self.backlog.tail());
        Ok(())
    }

    fn write_next(&mut self) -> Result<(), String> {
        if self.writing == 0 && self.backlog.len() > 0 {
            let batch = self.backlog.take().map_err(|error| format!("cannot read the output's backlog: {error}"))?;
            self.writing = batch.len() as u64;
            let _ = self.writer.send(batch);
        }
        Ok(())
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

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    struct Verbatim;

    impl Renderer for Verbatim {
        type Message = String;

        fn render(&mut self, text: String, out: &mut Vec<u8>) {
            assert_ne!(text, "poison");
            out.extend(text.into_bytes());
        }
    }

    fn outbox(limit: u64) -> (Outbox<Verbatim>, io::PipeReader) {
        let (reader, writer) = io::pipe().unwrap();
        (Outbox::new(writer, Verbatim, &std::env::temp_dir(), limit).unwrap(), reader)
    }

    #[tokio::test]
    async fn a_stalled_reader_loses_nothing() {
        let (outbox, mut reader) = outbox(BACKLOG_LIMIT);
        let line = |number: u32| format!("{number:01023}\n");
        (0..20_000).for_each(|number| outbox.send(line(number)));

        let reading = thread::spawn(move || {
            let mut all = String::new();
            reader.read_to_string(&mut all).map(|_| all)
        });
        (20_000..30_000).for_each(|number| outbox.send(line(number)));
        outbox.flush().await.unwrap();
        drop(outbox);

        assert!(reading.join().unwrap().unwrap() == (0..30_000).map(line).collect::<String>());
    }

    #[tokio::test]
    async fn a_reader_past_the_limit_fails_the_outbox() {
        let (outbox, _reader) = outbox(1 << 20);
        (0..40).for_each(|_| outbox.send("x".repeat(100_000)));

        assert!(outbox.failed().await.contains("too far"));
        assert!(outbox.flush().await.is_err());
    }

    #[tokio::test]
    async fn a_reader_that_has_gone_fails_the_flush() {
        let (outbox, reader) = outbox(BACKLOG_LIMIT);
        drop(reader);
        outbox.send("hello".into());

        assert!(outbox.flush().await.unwrap_err().contains("cannot write"));
    }

    #[tokio::test]
    async fn a_panic_in_the_renderer_fails_the_flush() {
        let (outbox, _reader) = outbox(BACKLOG_LIMIT);
        outbox.send("poison".into());

        assert!(outbox.flush().await.unwrap_err().contains("panicked"));
    }
}
