//! The few threads that append to every session's log, a group of batches at a time.
//!
//! They are no actors: they block, and a session's writer must outlive a restart of its store.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::runtime::Handle;
use tokio::sync::{OwnedMutexGuard, oneshot};
use troupe_messages::session::Durability;
use troupe_messages::store::{Batch, WriteError, Writer};

use super::disk;
use super::format::Encoder;
use super::index::Index;
use super::log::Log;

/// The most threads that sync.
const THREADS: usize = 4;
/// The most batches that a thread takes at a time.
const GROUP: usize = 16;

struct Job {
    /// The job has the log to itself, and keeps the session locked until it has ended.
    log: OwnedMutexGuard<Log>,
    batch: Arc<Batch>,
    reply: oneshot::Sender<io::Result<()>>,
}

impl Job {
    /// Whether the index must hear of it before the log does.
    fn starts_work(&self) -> bool {
        self.batch.status.unfinished && !self.log.listed.as_ref().is_some_and(|listed| listed.unfinished)
    }

    fn finish(mut self, outcome: io::Result<()>) {
        self.log.conclude(outcome.is_ok());
        // Whoever hears may drop the writer, and expect the session to be free at once.
        drop(self.log);
        let _ = self.reply.send(outcome);
    }
}

pub(crate) struct WriterPool {
    synced: Arc<JobQueue>,
    /// For batches that need no sync. A reply is among them, so it does not sit in memory behind a slow disk.
    buffered: Arc<JobQueue>,
}

impl WriterPool {
    pub(crate) fn new(runtime: &Handle, index: &Arc<Index>) -> Arc<Self> {
        let queue = |threads| {
            let worker = || Worker { index: index.clone(), encoder: Encoder::default(), durable: HashSet::new() };
            let waiting =
                Waiting { jobs: VecDeque::new(), workers: std::iter::repeat_with(worker).take(threads).collect() };
            Arc::new(JobQueue { runtime: runtime.clone(), waiting: waiting.into() })
        };
        Arc::new(Self { synced: queue(THREADS), buffered: queue(1) })
    }

    pub(crate) fn writer(self: &Arc<Self>, log: Log) -> Box<dyn Writer> {
        Box::new(FileWriter { pool: self.clone(), log: Arc::new(log.into()) })
    }
}

struct JobQueue {
    runtime: Handle,
    #[expect(clippy::disallowed_types, reason = "the queue of a pool of blocking threads")]
    waiting: parking_lot::Mutex<Waiting>,
}

struct Waiting {
    jobs: VecDeque<Job>,
    /// Those that are on no thread.
    workers: Vec<Worker>,
}

impl JobQueue {
    fn submit(self: &Arc<Self>, job: Job) {
        let mut waiting = self.waiting.lock();
        waiting.jobs.push_back(job);
        let Some(worker) = waiting.workers.pop() else { return };
        drop(waiting);
        let queue = self.clone();
        self.runtime.spawn_blocking(move || queue.serve(worker));
    }

    fn serve(&self, mut worker: Worker) {
        loop {
            let mut waiting = self.waiting.lock();
            let count = waiting.jobs.len().min(GROUP);
            if count == 0 {
                return waiting.workers.push(worker);
            }
            let group = waiting.jobs.drain(..count).collect();
            drop(waiting);
            worker.commit(group);
        }
    }
}

/// What a thread needs to write with. A compressor is too large to keep for each session.
struct Worker {
    index: Arc<Index>,
    encoder: Encoder,
    /// The projects whose own entry in the root is known to be durable.
    durable: HashSet<PathBuf>,
}

impl Worker {
    /// Sends every batch on its way to the disk before it waits for any, which halves the cost of a sync.
    ///
    /// The index errs toward unfinished, so that no work is overlooked after a crash: it hears of new
    /// work before the log does, and durably; and of finished work only once the log is synced.
    fn commit(&mut self, group: Vec<Job>) {
        let (mut starting, mut group): (Vec<_>, Vec<_>) = group.into_iter().partition(Job::starts_work);
        match self.update_index(&mut starting, File::sync_data) {
            Ok(()) => group.append(&mut starting),
            Err(error) => {
                for job in starting {
                    job.finish(Err(io::Error::new(error.kind(), error.to_string())));
                }
            }
        }

        let is_alone = group.len() == 1;
        let mut to_sync = Vec::new();
        let mut to_index = Vec::new();
        for mut job in group {
            match job.log.append(&job.batch, &mut self.encoder) {
                Ok(Some(file)) if is_alone => to_sync.push((job, Some(file))),
                // Closed meanwhile, or threads that wait for a descriptor could be holding the last ones.
                Ok(Some(file)) => {
                    disk::start_sync(&file);
                    to_sync.push((job, None));
                }
                Ok(None) if job.log.listed.is_none() => to_index.push(job),
                outcome => job.finish(outcome.map(drop)),
            }
        }
        let mut synced_projects = HashSet::new();
        for (mut job, file) in to_sync {
            match job.log.sync(file, |folder| self.sync_path(folder, &mut synced_projects)) {
                Ok(()) if job.log.listed.as_ref() != Some(&job.batch.status) => to_index.push(job),
                outcome => job.finish(outcome),
            }
        }
        // The batches are stored whatever happens to the index, which hears again with their next sync.
        let _ = self.update_index(&mut to_index, |_| Ok(()));
        for job in to_index {
            job.finish(Ok(()));
        }
    }

    /// Makes the path to a session's log durable. One sync of a project serves a whole group.
    fn sync_path(&mut self, folder: &Path, synced_projects: &mut HashSet<PathBuf>) -> io::Result<()> {
        disk::sync(folder)?;
        let Some(project) = folder.parent().filter(|project| !synced_projects.contains(*project)) else {
            return Ok(());
        };
        disk::sync(project)?;
        if !self.durable.contains(project) {
            project.parent().map_or(Ok(()), disk::sync)?;
            self.durable.insert(project.to_owned());
        }
        synced_projects.insert(project.to_owned());
        Ok(())
    }

    fn update_index(&self, jobs: &mut [Job], then: fn(&File) -> io::Result<()>) -> io::Result<()> {
        if jobs.is_empty() {
            return Ok(());
        }
        let mut lines = Vec::new();
        jobs.iter().try_for_each(|job| job.log.line(&job.batch.status).write_to(&mut lines))?;
        then(&self.index.add(&lines)?)?;
        for job in jobs {
            job.log.listed = Some(job.batch.status.clone());
        }
        Ok(())
    }
}

struct FileWriter {
    pool: Arc<WriterPool>,
    #[expect(
        clippy::disallowed_types,
        reason = "it lends the log to a thread, and gets it back if the caller hangs up"
    )]
    log: Arc<tokio::sync::Mutex<Log>>,
}

#[async_trait]
impl Writer for FileWriter {
    async fn append(&self, batch: Arc<Batch>) -> Result<(), WriteError> {
        let (reply, outcome) = oneshot::channel();
        let job = Job { log: self.log.clone().lock_owned().await, batch, reply };
        let syncs = job.batch.durability == Durability::Synced || job.starts_work();
        let queue = if syncs { &self.pool.synced } else { &self.pool.buffered };
        queue.submit(job);
        match outcome.await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) if error.kind() == ErrorKind::NotFound => Err(WriteError::Permanent(error.into())),
            Ok(Err(error)) => Err(WriteError::Transient(error.into())),
            Err(_) => Err(WriteError::Permanent("the store's threads have stopped".into())),
        }
    }
}
