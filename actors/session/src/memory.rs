//! A store in memory, for tests and for sessions that need not outlive their process.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::MutexGuard;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::{Event, Header, now};
use troupe_messages::session::{Durability, Query, SessionError, Summary};
use troupe_messages::store::{Batch, Detail, ListStatus, Store, Stored, WriteError, Writer};

use crate::listing::{matches, summary};

/// Keeps session logs in memory. It is a plugin: mount it in place of `session-persistence-jsonl`.
///
/// Clones share their logs, so one runtime can resume what another wrote.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MemoryStore {
    #[serde(skip)]
    #[expect(clippy::disallowed_types, reason = "it stands for a disk, which outlives every actor and runtime")]
    disk: Arc<parking_lot::Mutex<Disk>>,
}

#[derive(Default)]
struct Disk {
    logs: HashMap<SessionId, Log>,
    full: bool,
    /// Counts writes, which orders sessions more finely than a clock does.
    writes: u64,
}

#[derive(Clone)]
struct Log {
    header: Header,
    events: Vec<Arc<Event>>,
    status: ListStatus,
    /// The number of events and the status at the latest sync.
    synced: Option<(usize, ListStatus)>,
    written: u64,
    updated_at: u64,
    locked: bool,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// A separate store with what the next process would find if this one were killed now.
    pub fn after_kill(&self) -> Self {
        self.copy(Some)
    }

    /// A separate store with what the next process would find after a power cut now: only what was synced.
    pub fn after_power_loss(&self) -> Self {
        self.copy(|mut log| {
            let (events, status) = log.synced.clone()?;
            log.events.truncate(events);
            Some(Log { status, ..log })
        })
    }

    /// Makes appends fail as on a full disk, or succeed again.
    pub fn set_full(&self, full: bool) {
        self.disk().full = full;
    }

    fn disk(&self) -> MutexGuard<'_, Disk> {
        self.disk.lock()
    }

    fn copy(&self, survive: impl Fn(Log) -> Option<Log>) -> Self {
        let disk = self.disk();
        let logs = disk.logs.values().filter_map(|log| survive(Log { locked: false, ..log.clone() }));
        let logs = logs.map(|log| (log.header.id.clone(), log)).collect();
        Self { disk: Arc::new(Disk { logs, full: false, writes: disk.writes }.into()) }
    }

    fn writer(&self, log: &mut Log) -> Box<dyn Writer> {
        log.locked = true;
        Box::new(MemoryWriter { store: self.clone(), id: log.header.id.clone() })
    }
}

impl Plugin for MemoryStore {
    const NAME: &'static str = "session-persistence-memory";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Store>(Arc::new(self))?)
    }
}

impl Disk {
    fn log(&mut self, id: &SessionId) -> Result<&mut Log, SessionError> {
        self.logs.get_mut(id).ok_or_else(|| SessionError::NotFound(id.clone()))
    }

    fn unlocked(&mut self, id: &SessionId) -> Result<&mut Log, SessionError> {
        match self.log(id)? {
            log if log.locked => Err(SessionError::InUse { id: id.clone(), holder: "this process".into() }),
            log => Ok(log),
        }
    }

    fn insert(&mut self, header: Header, events: Vec<Arc<Event>>) -> Result<&mut Log, SessionError> {
        if self.logs.contains_key(&header.id) {
            return Err(SessionError::Exists(header.id));
        }
        self.writes += 1;
        let status = ListStatus::default();
        let log = Log { header, events, status, synced: None, written: self.writes, updated_at: now(), locked: false };
        Ok(self.logs.entry(log.header.id.clone()).or_insert(log))
    }
}

impl Log {
    fn append(&mut self, batch: &Batch) {
        self.events.extend(batch.events().cloned().map(Arc::new));
        self.status = batch.status.clone();
        self.updated_at = now();
        if batch.durability == Durability::Synced {
            self.synced = Some((self.events.len(), self.status.clone()));
        }
    }

    fn stored(&self) -> Stored {
        let events = self.events.iter().map(|event| Event::clone(event)).collect();
        Stored::new(self.header.clone(), events, self.events.len() as Seq)
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn create(&self, header: Header) -> Result<Box<dyn Writer>, SessionError> {
        Ok(self.writer(self.disk().insert(header, Vec::new())?))
    }

    async fn open(&self, id: &SessionId) -> Result<(Stored, Box<dyn Writer>), SessionError> {
        let mut disk = self.disk();
        let log = disk.unlocked(id)?;
        Ok((log.stored(), self.writer(log)))
    }

    async fn fork(&self, from: &SessionId, inherited: Seq, header: Header, own: Batch) -> Result<(), SessionError> {
        let mut disk = self.disk();
        let events = disk.log(from)?.events.iter().take_while(|event| event.seq < inherited).cloned().collect();
        disk.insert(header, events)?.append(&own);
        Ok(())
    }

    async fn header(&self, id: &SessionId) -> Result<Header, SessionError> {
        Ok(self.disk().log(id)?.header.clone())
    }

    async fn read(&self, id: &SessionId, _: Detail) -> Result<Stored, SessionError> {
        Ok(self.disk().log(id)?.stored())
    }

    async fn list(&self, query: Query) -> Result<Vec<Summary>, SessionError> {
        let disk = self.disk();
        let mut logs: Vec<_> = disk.logs.values().collect();
        logs.sort_unstable_by_key(|log| std::cmp::Reverse(log.written));
        let all = logs.into_iter().map(|log| summary(log.header.clone(), log.updated_at, &log.status));
        Ok(all.filter(|summary| matches(&query, summary)).take(query.limit.unwrap_or(usize::MAX)).collect())
    }

    async fn remove(&self, id: &SessionId) -> Result<(), SessionError> {
        let mut disk = self.disk();
        disk.unlocked(id)?;
        disk.logs.remove(id);
        Ok(())
    }
}

struct MemoryWriter {
    store: MemoryStore,
    id: SessionId,
}

#[async_trait]
impl Writer for MemoryWriter {
    async fn append(&self, batch: Arc<Batch>) -> Result<(), WriteError> {
        let mut disk = self.store.disk();
        if disk.full {
            return Err(WriteError::Transient("the store is full".into()));
        }
        disk.writes += 1;
        let written = disk.writes;
        let log = disk.log(&self.id).map_err(|error| WriteError::Permanent(error.into()))?;
        log.append(&batch);
        log.written = written;
        Ok(())
    }
}

impl Drop for MemoryWriter {
    fn drop(&mut self) {
        if let Ok(log) = self.store.disk().log(&self.id) {
            log.locked = false;
        }
    }
}
