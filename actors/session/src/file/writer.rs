//! Appending to log files. No file stays open between batches, and a few threads serve all sessions.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use troupe_messages::log::{Header, now};
use troupe_messages::session::Durability;
use troupe_messages::store::{Batch, Standing, WriteError, Writer};

use super::disk::{self, Context};
use super::format::Encoder;
use super::index::{Index, Line};
use super::layout::LogFile;
use super::lock::Lock;

/// The most threads at work, and the most batches that one takes at a time.
const THREADS: usize = 4;
const GROUP: usize = 16;
/// A log is synced unasked once this many bytes are not, since they are held in memory until then.
const UNSYNCED_LIMIT: usize = 64 << 10;

/// A log that is open for writing.
pub(crate) struct Log {
    file: LogFile,
    header: Header,
    /// Bytes before this are durable, or were there when the log was opened.
    settled: u64,
    /// The bytes after them. A failed sync leaves unknown what reached the disk, and a second sync
    /// would report success regardless, so these are then written again.
    unsynced: Vec<u8>,
    /// How many of `unsynced` are known to be in the file.
    written: usize,
    /// A write failed, and may have left part of a batch behind.
    ragged: bool,
    exists: bool,
    /// The folders that lead to the file have been synced.
    anchored: bool,
    /// What this writer last told the index.
    listed: Option<Standing>,
    _lock: Lock,
}

impl Log {
    /// A log that has `length` good bytes on disk, to which `unsynced` is to be added.
    pub(crate) fn new(file: LogFile, header: Header, length: u64, unsynced: Vec<u8>, lock: Lock) -> Self {
        let (written, ragged, exists, anchored, listed) = (0, false, length > 0, false, None);
        Self { file, header, settled: length, unsynced, written, ragged, exists, anchored, listed, _lock: lock }
    }

    /// Writes what the file lacks.
    pub(crate) fn write(&mut self) -> io::Result<File> {
        let path = self.file.path();
        if !self.exists {
            disk::make_folders(&self.file.folder)?;
        }
        let file = disk::open(&path, File::options().write(true).create(!self.exists))?;
        self.exists = true;
        let failed_before = std::mem::replace(&mut self.ragged, true);
        file.write_all_at(&self.unsynced[self.written..], self.settled + self.written as u64).at("write", &path)?;
        if failed_before {
            file.set_len(self.settled + self.unsynced.len() as u64).at("write", &path)?;
        }
        (self.written, self.ragged) = (self.unsynced.len(), false);
        Ok(file)
    }

    fn sync(&mut self, file: File) -> io::Result<()> {
        self.written = 0;
        file.sync_data().at("sync", &self.file.path())?;
        drop(file);
        if !self.anchored {
            self.file.folder.ancestors().take(3).try_for_each(disk::sync)?;
            self.anchored = true;
        }
        self.settled += std::mem::take(&mut self.unsynced).len() as u64;
        Ok(())
    }

    /// Adds a line for the index to `lines`, if it needs one.
    fn relist(&self, standing: &Standing, lines: &mut Vec<u8>) -> io::Result<()> {
        match &self.listed {
            Some(listed) if listed == standing => Ok(()),
            _ => Line::new(&self.header, &self.file.folder, standing, now()).write_to(lines),
        }
    }
}

struct Job {
    /// Shared with the writer, so that the lock is held until the last write has ended.
    log: Arc<Mutex<Log>>,
    batch: Arc<Batch>,
    reply: oneshot::Sender<io::Result<()>>,
    /// How long `unsynced` was before this batch.
    undo: usize,
}

impl Job {
    fn syncs(&self) -> bool {
        self.batch.durability == Durability::Synced
    }

    fn write(&mut self, encoder: &mut Encoder) -> io::Result<Option<File>> {
        let log = &mut *self.log.lock();
        self.undo = log.unsynced.len();
        encoder.events(self.batch.events(), log.file.compression, &mut log.unsynced)?;
        let file = log.write()?;
        Ok((self.syncs() || log.unsynced.len() > UNSYNCED_LIMIT).then_some(file))
    }

    fn finish(self, outcome: io::Result<()>) {
        if outcome.is_err() {
            let log = &mut *self.log.lock();
            log.unsynced.truncate(self.undo);
            (log.written, log.ragged) = (log.written.min(self.undo), true);
        }
        // Whoever hears may drop the writer, and expect the lock to be free at once.
        drop(self.log);
        let _ = self.reply.send(outcome);
    }
}

pub(crate) struct Pool {
    runtime: Handle,
    index: Arc<Index>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
    spare_encoders: Vec<Encoder>,
}

impl Pool {
    pub(crate) fn new(runtime: Handle, index: Arc<Index>) -> Arc<Self> {
        Arc::new(Self { runtime, index, queue: Mutex::default() })
    }

    pub(crate) fn writer(self: &Arc<Self>, log: Log) -> Box<dyn Writer> {
        Box::new(FileWriter { pool: self.clone(), log: Arc::new(Mutex::new(log)) })
    }

    /// Lends out an encoder. Its compressor is too large to make for each use or keep for each session.
    pub(crate) fn encode<T>(&self, work: impl FnOnce(&mut Encoder) -> T) -> T {
        let spare = self.queue.lock().spare_encoders.pop();
        let mut encoder = spare.unwrap_or_default();
        let outcome = work(&mut encoder);
        let spare = &mut self.queue.lock().spare_encoders;
        spare.extend((spare.len() < THREADS).then_some(encoder));
        outcome
    }

    fn submit(self: &Arc<Self>, job: Job) {
        let mut queue = self.queue.lock();
        queue.jobs.push_back(job);
        if queue.threads < THREADS {
            queue.threads += 1;
            drop(queue);
            let pool = self.clone();
            self.runtime.spawn_blocking(move || {
                while let Some(group) = pool.next_group() {
                    pool.commit(group);
                }
            });
        }
    }

    fn next_group(&self) -> Option<Vec<Job>> {
        let mut queue = self.queue.lock();
        let count = queue.jobs.len().min(GROUP);
        queue.threads -= usize::from(count == 0);
        (count > 0).then(|| queue.jobs.drain(..count).collect())
    }

    /// Writes every batch before it syncs any, so that they can share a commit of the file system's journal.
    ///
    /// The index errs toward unfinished, so that no work is overlooked after a crash: it hears of new
    /// work before the log does and durably, and of finished work only once the log is synced.
    fn commit(&self, group: Vec<Job>) {
        let (starting, others): (Vec<_>, Vec<_>) = group.into_iter().partition(|job| {
            job.batch.standing.unfinished && !job.log.lock().listed.as_ref().is_some_and(|listed| listed.unfinished)
        });
        let mut group = others;
        match self.relist(starting.iter()).and_then(|index| index.map_or(Ok(()), |index| index.sync_data())) {
            Ok(()) => group.extend(starting.into_iter().inspect(note_listed)),
            Err(error) => {
                for job in starting {
                    let _ = job.reply.send(Err(io::Error::new(error.kind(), error.to_string())));
                }
            }
        }

        let mut to_sync = Vec::new();
        self.encode(|encoder| {
            for mut job in group {
                match job.write(encoder) {
                    Ok(Some(file)) => to_sync.push((job, file)),
                    Ok(None) if job.log.lock().listed.is_none() => self.finish_listed(vec![job]),
                    outcome => job.finish(outcome.map(drop)),
                }
            }
        });
        let mut synced = Vec::new();
        for (job, file) in to_sync {
            let outcome = job.log.lock().sync(file);
            match outcome {
                Ok(()) if job.log.lock().listed.as_ref() != Some(&job.batch.standing) => synced.push(job),
                outcome => job.finish(outcome),
            }
        }
        self.finish_listed(synced);
    }

    /// The batches are stored whatever happens to the index. It hears again with the next sync.
    fn finish_listed(&self, jobs: Vec<Job>) {
        if self.relist(jobs.iter()).is_ok() {
            jobs.iter().for_each(note_listed);
        }
        jobs.into_iter().for_each(|job| job.finish(Ok(())));
    }

    fn relist<'a>(&self, mut jobs: impl Iterator<Item = &'a Job>) -> io::Result<Option<File>> {
        let mut lines = Vec::new();
        jobs.try_for_each(|job| job.log.lock().relist(&job.batch.standing, &mut lines))?;
        (!lines.is_empty()).then(|| self.index.add(&lines)).transpose()
    }
}

fn note_listed(job: &Job) {
    job.log.lock().listed = Some(job.batch.standing.clone());
}

struct FileWriter {
    pool: Arc<Pool>,
    log: Arc<Mutex<Log>>,
}

#[async_trait]
impl Writer for FileWriter {
    async fn append(&self, batch: Arc<Batch>) -> Result<(), WriteError> {
        let (reply, outcome) = oneshot::channel();
        self.pool.submit(Job { log: self.log.clone(), batch, reply, undo: 0 });
        match outcome.await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) if error.kind() == ErrorKind::NotFound => Err(WriteError::Lasting(error.into())),
            Ok(Err(error)) => Err(WriteError::Passing(error.into())),
            Err(_) => Err(WriteError::Lasting("the store's threads have stopped".into())),
        }
    }
}
