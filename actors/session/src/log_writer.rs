//! The session's child that takes its events to the store, and then to its listeners.
//!
//! The session publishes a [`Backlog`], and the writer its [`Progress`]. The writer keeps nothing else, so after a
//! crash it goes on from those two. One batch is in flight at a time, and whatever arrives meanwhile shares the next.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use troupe_kernel::{Ctx, describe, panic_text};
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::Event;
use troupe_messages::records::AssistantChunk;
use troupe_messages::session::{Durability, Logged};
use troupe_messages::store::{Batch, ListStatus, Paused, WriteError, Writer};

const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_secs(1))
    .without_max_times();

/// What the session has accepted. Here and in [`Progress`], a seq is that of the first event to which it does not apply.
#[derive(Default)]
pub(crate) struct Backlog {
    /// The runs that are not written yet, and maybe some before them.
    pub(crate) runs: VecDeque<Run>,
    /// How the session stands after them.
    pub(crate) status: ListStatus,
    /// How far somebody waits for a write.
    pub(crate) write_to: Seq,
    /// How far somebody waits for a sync.
    pub(crate) sync_to: Option<Seq>,
}

/// The events of one append.
pub(crate) struct Run {
    pub(crate) events: Arc<[Event]>,
    pub(crate) end: Seq,
    pub(crate) bytes: usize,
    /// When it is written at the latest.
    pub(crate) due: Instant,
    /// The session has told listeners of it already.
    pub(crate) is_announced: bool,
}

/// How far the writer has come.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) written: Seq,
    /// Nothing at first, since the log's last writer may have died before its sync.
    pub(crate) synced: Option<Seq>,
    pub(crate) announced: Seq,
    /// The store is failing, and is tried again and again.
    pub(crate) paused: bool,
    /// Why nothing more can be written.
    pub(crate) failure: Option<String>,
    /// A crash must not cut this short, or nobody could tell whether its events were stored.
    in_flight: Option<StoreCall>,
}

#[derive(Clone)]
struct StoreCall {
    batch: Arc<Batch>,
    end: Seq,
    outcome: Shared<BoxFuture<'static, Result<(), Arc<WriteError>>>>,
}

#[derive(Clone)]
pub(crate) struct LogWriter {
    /// The session's, whose scope hears the events.
    pub(crate) ctx: Ctx,
    pub(crate) id: SessionId,
    pub(crate) store: Arc<dyn Writer>,
    pub(crate) backlog: watch::Receiver<Backlog>,
    pub(crate) progress: watch::Sender<Progress>,
    pub(crate) on_written: Arc<dyn Fn() + Send + Sync>,
}

impl LogWriter {
    /// Starts it on a log that has `next_seq` events. What is left is written out when the session's life ends.
    pub(crate) fn spawn(self, next_seq: Seq) {
        self.progress.send_replace(Progress { written: next_seq, announced: next_seq, ..Progress::default() });
        let session = self.ctx.clone();
        let last = self.clone();
        // A task of its own, since a slow store may outlast the deadline of a cleanup. It holds the log's lock.
        session.defer(async move { _ = tokio::spawn(last.write_out()).await });
        session.task("log-writer", move |_| self.clone().run().map(Ok));
    }

    async fn run(mut self) {
        while self.progress.borrow().failure.is_none() {
            match self.due() {
                Some(due) if due <= Instant::now() => Box::pin(self.write(false, RETRIES.build())).await,
                Some(due) => _ = timeout_at(due, self.backlog.changed()).await,
                None if self.backlog.changed().await.is_err() => return,
                None => {}
            }
        }
    }

    /// Does not wait for a full disk.
    async fn write_out(self) {
        if self.progress.borrow().in_flight.is_some() {
            self.write(false, [Duration::ZERO]).await;
        }
        self.write(true, []).await;
    }

    /// When the next batch is to be written, if there is one.
    fn due(&mut self) -> Option<Instant> {
        let backlog = self.backlog.borrow_and_update();
        let progress = self.progress.borrow();
        if progress.in_flight.is_some() || backlog.sync_to > progress.synced || backlog.write_to > progress.written {
            return Some(Instant::now());
        }
        backlog.runs.iter().filter(|run| run.end > progress.written).map(|run| run.due).min()
    }

    /// Stores the next batch. While the store's failure may pass, it tries again after each of the `delays`.
    async fn write(&self, must_sync: bool, delays: impl IntoIterator<Item = Duration>) {
        let in_flight = self.progress.borrow().in_flight.clone();
        let Some(mut call) = in_flight.or_else(|| self.next_batch(must_sync).map(|(batch, end)| self.call(batch, end)))
        else {
            return;
        };
        let mut delays = delays.into_iter();
        while let Err(error) = call.outcome.clone().await {
            let cause = describe(&*error);
            let Some(delay) = delays.next().filter(|_| matches!(*error, WriteError::Transient(_))) else {
                return self.fail(&cause);
            };
            self.set_paused(Some(cause));
            sleep(delay).await;
            call = self.call(call.batch, call.end);
        }
        self.set_paused(None);
        // Listeners hear of the events before whoever waits for them goes on.
        let announced = self.announce(call.end);
        self.progress.send_modify(|progress| {
            progress.in_flight = None;
            progress.written = call.end;
            progress.announced = announced;
            if call.batch.durability == Durability::Synced {
                progress.synced = Some(call.end);
            }
        });
        (self.on_written)();
    }

    fn next_batch(&self, must_sync: bool) -> Option<(Arc<Batch>, Seq)> {
        let backlog = self.backlog.borrow();
        let progress = self.progress.borrow();
        let end = backlog.runs.back().map_or(progress.written, |run| run.end);
        if progress.failure.is_some() || progress.synced == Some(end) {
            return None;
        }
        let syncs = must_sync || backlog.sync_to > progress.synced;
        let durability = if syncs { Durability::Synced } else { Durability::Buffered };
        let runs = backlog.runs.iter().filter(|run| run.end > progress.written).map(|run| run.events.clone());
        Some((Arc::new(Batch::new(runs.collect(), backlog.status.clone(), durability)), end))
    }

    fn call(&self, batch: Arc<Batch>, end: Seq) -> StoreCall {
        let store = self.store.clone();
        let given = batch.clone();
        let outcome = async move {
            let outcome = AssertUnwindSafe(store.append(given)).catch_unwind().await;
            let panicked = |panic| Err(WriteError::Permanent(format!("the store {}", panic_text(panic)).into()));
            outcome.unwrap_or_else(panicked).map_err(Arc::new)
        };
        let call = StoreCall { batch, end, outcome: outcome.boxed().shared() };
        self.progress.send_if_modified(|progress| {
            progress.in_flight = Some(call.clone());
            false // Nobody waits for this.
        });
        call
    }

    fn fail(&self, cause: &str) {
        let failure = format!("the latest events of session {} were not stored: {cause}", self.id);
        tracing::error!("{failure}");
        self.progress.send_modify(|progress| {
            progress.in_flight = None;
            progress.failure = Some(failure);
        });
    }

    fn set_paused(&self, cause: Option<String>) {
        if self.progress.borrow().paused == cause.is_some() {
            return;
        }
        match &cause {
            Some(cause) => tracing::warn!("session {} is paused until its log can be written: {cause}", self.id),
            None => tracing::warn!("session {} continues: its log can be written again", self.id),
        }
        self.progress.send_modify(|progress| progress.paused = cause.is_some());
        self.ctx.emit(Paused::new(self.id.clone(), cause));
    }

    /// Tells listeners of the `written` runs, and of the chunks that waited behind them. Gives how far that is.
    fn announce(&self, written: Seq) -> Seq {
        let mut announced = self.progress.borrow().announced;
        for run in self.backlog.borrow().runs.iter().take_while(|run| run.end <= written || are_chunks(&run.events)) {
            if run.end > announced && !run.is_announced {
                self.ctx.emit(Logged::new(self.id.clone(), run.events.clone()));
            }
            announced = announced.max(run.end);
        }
        announced
    }
}

pub(crate) fn are_chunks(events: &[Event]) -> bool {
    events.iter().all(Event::is::<AssistantChunk>)
}
