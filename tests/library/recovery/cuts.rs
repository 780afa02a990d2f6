//! The process is killed, or the power cut, after each append to a log. Another runtime goes on.

use std::sync::Arc;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use troupe::messages::ids::{Seq, SessionId};
use troupe::messages::log::Header;
use troupe::messages::records::AssistantMessage;
use troupe::messages::session::{Durability, Query, SessionError, Summary};
use troupe::messages::store::{Batch, Detail, Store, Stored, WriteError, Writer};
use troupe::testing::MemoryStore;

use super::play::{self, Outside, Paid, Play, ROOT};
use super::{promise, sample, seeded};
use crate::support::Scratch;

/// All that is left of a runtime that was lost.
struct Remains {
    store: MemoryStore,
    outside: Outside,
}

/// A store that notes after each append what a loss would leave.
#[derive(Clone)]
struct Tap {
    store: MemoryStore,
    play: Play,
    lose: fn(&MemoryStore) -> MemoryStore,
    /// Nothing until the prompts are acknowledged. Held while the store is written.
    remains: Arc<Mutex<Option<Vec<Remains>>>>,
}

impl Tap {
    fn remains_now(&self) -> Remains {
        Remains { store: (self.lose)(&self.store), outside: self.play.outside() }
    }

    fn writer(&self, inner: Box<dyn Writer>) -> Box<dyn Writer> {
        Box::new(TappedWriter(self.clone(), inner))
    }
}

struct TappedWriter(Tap, Box<dyn Writer>);

#[async_trait]
impl Writer for TappedWriter {
    /// Any append could have been a batch of its own, so each is made one.
    async fn append(&self, batch: Arc<Batch>) -> Result<(), WriteError> {
        let (Self(tap, inner), mut rest) = (self, Batch::clone(&batch));
        let mut status = batch.status.clone();
        status.unfinished = true;
        let early = rest.runs.drain(..rest.runs.len().saturating_sub(1));
        let early: Vec<_> = early.map(|run| Batch::new(vec![run], status.clone(), Durability::Buffered)).collect();
        let mut remains = tap.remains.lock();
        for part in early.into_iter().chain([rest]) {
            inner.append(part.into()).now_or_never().expect("memory never waits")?;
            remains.iter_mut().for_each(|remains| remains.push(tap.remains_now()));
        }
        Ok(())
    }
}

#[async_trait]
impl Store for Tap {
    async fn create(&self, header: Header) -> Result<Box<dyn Writer>, SessionError> {
        Ok(self.writer(self.store.create(header).await?))
    }

    async fn open(&self, id: &SessionId) -> Result<(Stored, Box<dyn Writer>), SessionError> {
        self.store.open(id).await.map(|(stored, writer)| (stored, self.writer(writer)))
    }

    async fn fork(&self, from: &SessionId, inherited: Seq, header: Header, own: Batch) -> Result<(), SessionError> {
        self.store.fork(from, inherited, header, own).await
    }

    async fn header(&self, id: &SessionId) -> Result<Header, SessionError> {
        self.store.header(id).await
    }

    async fn read(&self, id: &SessionId, detail: Detail) -> Result<Stored, SessionError> {
        self.store.read(id, detail).await
    }

    async fn list(&self, query: Query) -> Result<Vec<Summary>, SessionError> {
        self.store.list(query).await
    }

    async fn remove(&self, id: &SessionId) -> Result<(), SessionError> {
        self.store.remove(id).await
    }
}

/// Runs the play undisturbed, and gives what `lose` would have left at each point.
async fn record(scratch: &Scratch, lose: fn(&MemoryStore) -> MemoryStore) -> Result<Vec<Remains>> {
    let (go, cue) = watch::channel(false);
    let wait = move || {
        let mut cue = cue.clone();
        async move { _ = cue.wait_for(|go| *go).await }.boxed()
    };
    let play = Play::new(scratch, Outside::default(), Arc::new(wait))?;
    let tap = Tap { store: MemoryStore::new(), play: play.clone(), lose, remains: Arc::default() };
    let provided = Arc::new(tap.clone());
    let builder = play.builder(scratch).disable("session-persistence-jsonl");
    let troupe = builder.setup("tap", move |ctx| Ok(ctx.provide::<dyn Store>(provided.clone())?)).start().await?;
    let root = play::begin(&troupe).await?;
    tap.remains.lock().get_or_insert_default().push(tap.remains_now());
    go.send_replace(true);
    play::finish(&root).await?;
    promise::check(&troupe, &play, &[]).await?;
    troupe.shutdown().await;
    ensure!(!is_listed(&tap.store).await?, "finished work is listed as unfinished");
    let (remains, replies) = (tap.remains.lock().take().unwrap_or_default(), play.outside().paid.len());
    for (point, remains) in remains.iter().enumerate().filter(|(_, remains)| remains.outside.paid.len() < replies) {
        ensure!(is_listed(&remains.store).await?, "work is left at point {point}, and the root is listed as finished");
    }
    Ok(remains)
}

/// Whether a server that starts on `store` would find the root to continue.
async fn is_listed(store: &MemoryStore) -> Result<bool> {
    let mut query = Query::default();
    query.unfinished = true;
    Ok(!store.list(query).await?.is_empty())
}

/// The replies that are paid for and not in the log. Only an agent's newest may be.
async fn unlogged(Remains { store, outside }: &Remains) -> Result<Vec<Paid>> {
    let mut unlogged: Vec<Paid> = Vec::new();
    for paid in &outside.paid {
        let log = store.read(&paid.agent, Detail::All).await?.events;
        if log.iter().filter(|event| event.is::<AssistantMessage>()).count() <= paid.position {
            ensure!(unlogged.iter().all(|other| other.agent != paid.agent), "the reply before {paid:?} is lost");
            unlogged.push(paid.clone());
        }
    }
    Ok(unlogged)
}

async fn go_on(scratch: &Scratch, remains: &Remains) -> Result<()> {
    let unlogged = unlogged(remains).await?;
    let play = Play::new(scratch, remains.outside.clone(), Arc::new(|| async {}.boxed()))?;
    let troupe = play.builder(scratch).in_memory(remains.store.clone()).start().await?;
    let finished = play::finish(&troupe.agent().continue_from(ROOT).await?).await;
    let kept = promise::check(&troupe, &play, &unlogged).await;
    troupe.shutdown().await;
    finished.and(kept)
}

async fn lose_at_each_point(lose: fn(&MemoryStore) -> MemoryStore) -> Result<()> {
    let scratch = Scratch::new();
    let remains = record(&scratch, lose).await?;
    assert!(remains.len() > 100, "only {} appends were seen", remains.len());
    let (points, mut broken) = (sample(remains.len(), 10, &mut seeded()), Vec::new());
    for point in &points {
        broken.extend(go_on(&scratch, &remains[*point]).await.err().map(|error| format!("point {point}: {error:#}")));
    }
    println!("{} losses kept the promise", points.len() - broken.len());
    assert!(broken.is_empty(), "{} losses broke the promise:\n{}", broken.len(), broken.join("\n"));
    Ok(())
}

#[tokio::test]
async fn the_work_outlives_a_kill() -> Result<()> {
    lose_at_each_point(MemoryStore::after_kill).await
}

#[tokio::test]
async fn the_work_outlives_a_power_cut() -> Result<()> {
    lose_at_each_point(MemoryStore::after_power_loss).await
}
