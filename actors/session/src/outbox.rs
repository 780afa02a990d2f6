//! Events on their way from a session's state to its store and its listeners.
//!
//! The outbox outlives a crash of the session's actor, so an event that was accepted is never taken
//! back. One batch is in flight at a time, and whatever arrives meanwhile shares the next.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};
use troupe_kernel::{Ctx, Reply, describe};
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::Event;
use troupe_messages::records::AssistantMessage;
use troupe_messages::session::{Durability, Logged, SessionError};
use troupe_messages::store::{Batch, Paused, Standing, WriteError, Writer};

use crate::fold::CHUNK;

/// How long an event waits for a sync to share a write with. Listeners wait that long too.
const LINGER: Duration = Duration::from_millis(20);
/// The same for chunks, which listeners have had already.
const CHUNK_LINGER: Duration = Duration::from_millis(500);
/// A reply has been paid for, so it waits only for a sync that is all but under way.
const REPLY_LINGER: Duration = Duration::from_millis(3);
/// This many waiting bytes are written at once.
const WRITE_AT: usize = 32 << 10;
/// Past this many, even a buffered append is not acknowledged until it is written.
const HOLD_AT: usize = 8 << 20;
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

pub(crate) type Ack = Reply<Result<Seq, SessionError>>;

pub(crate) struct Outbox {
    id: SessionId,
    /// Whose scope hears the events.
    audience: Ctx,
    queue: Mutex<Queue>,
    hurry: Notify,
}

#[derive(Default)]
struct Queue {
    /// Gone once the session is closed, or its store has failed for good.
    writer: Option<Arc<dyn Writer>>,
    failure: Option<String>,
    next: Pending,
    standing: Standing,
    /// Runs that listeners have not had, because they or one before them are not written yet.
    unheard: VecDeque<Arc<[Event]>>,
    /// Every event is synced or in a batch that will be. Not so at first: the last writer may have died.
    synced: bool,
    writing: bool,
    paused: bool,
}

/// The batch that is being gathered.
#[derive(Default)]
struct Pending {
    runs: Vec<Arc<[Event]>>,
    bytes: usize,
    sync: bool,
    due: Option<Instant>,
    acks: Vec<(Ack, Seq)>,
}

impl Outbox {
    pub(crate) fn new(id: SessionId, audience: Ctx, writer: Box<dyn Writer>, standing: Standing) -> Arc<Self> {
        let queue = Mutex::new(Queue { writer: Some(writer.into()), standing, ..Queue::default() });
        Arc::new(Self { id, audience, queue, hurry: Notify::new() })
    }

    /// Why nothing more can be written, if that is so.
    pub(crate) fn failure(&self) -> Option<SessionError> {
        self.queue.lock().failure.as_deref().map(|failure| SessionError::Store(failure.into()))
    }

    /// Takes events that the state has accepted, and answers `ack` with `first` as `durability` demands.
    /// Must run on the session's arbiter.
    pub(crate) fn push(
        self: &Arc<Self>,
        events: Vec<Event>,
        restand: impl FnOnce(&mut Standing),
        durability: Durability,
        (ack, first): (Ack, Seq),
    ) {
        let mut queue = self.queue.lock();
        restand(&mut queue.standing);
        let mut wait = None;
        if !events.is_empty() {
            let run = Arc::<[Event]>::from(events);
            let chunks = run.iter().all(|event| event.kind == CHUNK);
            let replies = run.iter().any(Event::is::<AssistantMessage>);
            // A chunk must not queue behind an event that lingers.
            let held_up = chunks && !queue.unheard.is_empty();
            queue.next.bytes += run.iter().map(|event| size_of::<Event>() + event.data.get().len()).sum::<usize>();
            queue.next.runs.push(run.clone());
            queue.synced = false;
            if chunks && queue.unheard.is_empty() {
                self.audience.emit(Logged::new(self.id.clone(), run));
            } else {
                queue.unheard.push_back(run);
            }
            wait = Some(match chunks {
                true if held_up || queue.next.bytes >= WRITE_AT => Duration::ZERO,
                true => CHUNK_LINGER,
                false if replies => REPLY_LINGER,
                false => LINGER,
            });
        }
        let sync = durability == Durability::Synced;
        if (sync && (!queue.synced || queue.writing)) || queue.next.bytes >= HOLD_AT {
            queue.next.sync |= sync && !mem::replace(&mut queue.synced, true);
            queue.next.acks.push((ack, first));
            wait = Some(Duration::ZERO);
        } else {
            let _ = ack.send(Ok(first));
        }
        if let Some(wait) = wait {
            self.schedule(&mut queue, wait);
        }
    }

    /// Waits until all that was accepted is written. Must run on the session's arbiter.
    pub(crate) async fn flush(self: &Arc<Self>, durability: Durability) -> Result<(), SessionError> {
        let (ack, flushed) = tokio::sync::oneshot::channel();
        {
            let mut queue = self.queue.lock();
            queue.next.sync |= durability == Durability::Synced && !mem::replace(&mut queue.synced, true);
            if queue.writing || queue.next.sync {
                queue.next.acks.push((ack, 0));
                self.schedule(&mut queue, Duration::ZERO);
            } else {
                drop(ack);
            }
        }
        let _ = flushed.await;
        self.failure().map_or(Ok(()), Err)
    }

    /// Completes once the store is failing. Whoever must not wait for disk space races a flush with it.
    pub(crate) async fn paused(&self) {
        while !self.queue.lock().paused {
            sleep(LONGEST_RETRY / 10).await;
        }
    }

    /// Gives up the writer: at once if nothing is on its way, else after one more try.
    pub(crate) fn close(&self) {
        let mut queue = self.queue.lock();
        queue.writer = None;
        queue.next.due = queue.next.due.map(|_| Instant::now());
        self.hurry.notify_one();
    }

    fn schedule(self: &Arc<Self>, queue: &mut Queue, wait: Duration) {
        let Some(writer) = queue.writer.clone() else { return queue.next.acks.clear() };
        let due = Instant::now() + wait;
        if queue.next.due.is_some_and(|earlier| earlier <= due) {
            return;
        }
        queue.next.due = Some(due);
        if mem::replace(&mut queue.writing, true) {
            self.hurry.notify_one();
        } else {
            // Not an effect of the actor's cell, which would cut it short at a crash. `close` ends it.
            tokio::spawn(self.clone().write_while_due(writer));
        }
    }

    async fn write_while_due(self: Arc<Self>, writer: Arc<dyn Writer>) {
        let mut answered = Vec::new();
        let ended = loop {
            let due = {
                let mut queue = self.queue.lock();
                let Some(due) = queue.next.due else {
                    queue.writing = false;
                    break None;
                };
                due
            };
            answer(&mut answered, None);
            if due > Instant::now() && timeout_at(due, self.hurry.notified()).await.is_ok() {
                continue;
            }
            let (next, standing, covered) = {
                let mut queue = self.queue.lock();
                (mem::take(&mut queue.next), queue.standing.clone(), queue.unheard.len())
            };
            answered = next.acks;
            if next.sync || !next.runs.is_empty() {
                let durability = if next.sync { Durability::Synced } else { Durability::Buffered };
                if let Err(failure) = self.write(&*writer, Batch::new(next.runs, standing, durability)).await {
                    break Some(failure);
                }
            }
            self.announce(covered);
        };
        // Whoever hears of the last write may close the session and open it again at once.
        drop(writer);
        if let Some(failure) = &ended {
            tracing::error!("{failure}");
            let mut queue = self.queue.lock();
            answered.append(&mut queue.next.acks);
            *queue = Queue { failure: Some(failure.clone()), ..Queue::default() };
        }
        answer(&mut answered, ended.as_deref());
    }

    /// Tries until the batch is stored, the failure proves lasting or the session is closed.
    async fn write(&self, writer: &dyn Writer, batch: Batch) -> Result<(), String> {
        let (batch, mut pause) = (Arc::new(batch), FIRST_RETRY);
        loop {
            let Err(error) = writer.append(batch.clone()).await else {
                self.set_paused(None);
                return Ok(());
            };
            let cause = describe(&error);
            if !matches!(error, WriteError::Transient(_)) || self.queue.lock().writer.is_none() {
                return Err(format!("the latest events of session {} were not stored: {cause}", self.id));
            }
            self.set_paused(Some(cause));
            let _ = timeout_at(Instant::now() + pause, self.hurry.notified()).await;
            pause = LONGEST_RETRY.min(pause * 2);
        }
    }

    fn set_paused(&self, cause: Option<String>) {
        if mem::replace(&mut self.queue.lock().paused, cause.is_some()) == cause.is_some() {
            return;
        }
        match &cause {
            Some(cause) => tracing::warn!("session {} is paused until its log can be written: {cause}", self.id),
            None => tracing::warn!("session {} continues: its log can be written again", self.id),
        }
        self.audience.emit(Paused::new(self.id.clone(), cause));
    }

    /// Tells listeners of the first `written` unheard runs, and of the chunks that waited behind them.
    fn announce(&self, written: usize) {
        let mut queue = self.queue.lock();
        let chunks = queue.unheard.iter().skip(written).take_while(|run| run.iter().all(|event| event.kind == CHUNK));
        let ready = written + chunks.count();
        for run in queue.unheard.drain(..ready) {
            self.audience.emit(Logged::new(self.id.clone(), run));
        }
    }
}

fn answer(acks: &mut Vec<(Ack, Seq)>, failure: Option<&str>) {
    for (ack, first) in acks.drain(..) {
        let _ = ack.send(failure.map_or(Ok(first), |failure| Err(SessionError::Store(failure.into()))));
    }
}
