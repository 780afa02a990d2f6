//! The few threads that append to every session's log, a group of batches at a time.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use troupe_messages::session::Durability;
use troupe_messages::store::{Batch, WriteError, Writer};

use super::disk;
use super::format::Encoder;
use super::index::Index;
use super::log::Log;

/// The most threads that sync, and the most batches that one takes at a time.
const THREADS: usize = 4;
const GROUP: usize = 16;

struct Job {
    /// Shared with the writer, so that the lock is held until the last write has ended.
    log: Arc<Mutex<Log>>,
    batch: Arc<Batch>,
    reply: oneshot::Sender<io::Result<()>>,
}

impl Job {
    /// Whether the index must hear of it before the log does.
    fn starts_work(&self) -> bool {
        self.batch.standing.unfinished && !self.log.lock().listed.as_ref().is_some_and(|listed| listed.unfinished)
    }

    fn finish(self, outcome: io::Result<()>) {
        self.log.lock().conclude(outcome.is_ok());
        // Whoever hears may drop the writer, and expect the lock to be free at once.
        drop(self.log);
        let _ = self.reply.send(outcome);
    }
}

pub(crate) struct Pool {
    runtime: Handle,
    index: Arc<Index>,
    /// Batches that wait for a sync, and those that need none. A reply is among the latter, so it
    /// does not sit in memory behind a slow disk.
    lanes: [Mutex<Lane>; 2],
    spare_encoders: Mutex<Vec<Encoder>>,
    /// The projects whose own entry in the root is known to be durable.
    anchored: Mutex<HashSet<PathBuf>>,
}

#[derive(Default)]
struct Lane {
    jobs: VecDeque<Job>,
    threads: usize,
}

impl Pool {
    pub(crate) fn new(runtime: Handle, index: Arc<Index>) -> Arc<Self> {
        let (lanes, spare_encoders, anchored) = Default::default();
        Arc::new(Self { runtime, index, lanes, spare_encoders, anchored })
    }

    pub(crate) fn writer(self: &Arc<Self>, log: Log) -> Box<dyn Writer> {
        Box::new(FileWriter { pool: self.clone(), log: Arc::new(Mutex::new(log)) })
    }

    /// Lends out an encoder. Its compressor is too large to make for each use or keep for each session.
    pub(crate) fn encode<T>(&self, work: impl FnOnce(&mut Encoder) -> T) -> T {
        let mut encoder = self.spare_encoders.lock().pop().unwrap_or_default();
        let outcome = work(&mut encoder);
        let mut spare = self.spare_encoders.lock();
        if spare.len() < THREADS {
            spare.push(encoder);
        }
        outcome
    }

    fn submit(self: &Arc<Self>, job: Job) {
        let syncs = job.batch.durability == Durability::Synced || job.starts_work();
        let (lane, most) = if syncs { (0, THREADS) } else { (1, 1) };
        let mut queue = self.lanes[lane].lock();
        queue.jobs.push_back(job);
        if queue.threads < most {
            queue.threads += 1;
            drop(queue);
            let pool = self.clone();
            self.runtime.spawn_blocking(move || {
                while let Some(group) = pool.next_group(lane) {
                    pool.commit(group);
                }
            });
        }
    }

    fn next_group(&self, lane: usize) -> Option<Vec<Job>> {
        let mut queue = self.lanes[lane].lock();
        let count = queue.jobs.len().min(GROUP);
        queue.threads -= usize::from(count == 0);
        (count > 0).then(|| queue.jobs.drain(..count).collect())
    }

    /// Sends every batch on its way to the disk before it waits for any, which halves the cost of a sync.
    ///
    /// The index errs toward unfinished, so that no work is overlooked after a crash: it hears of new
    /// work before the log does, and durably; and of finished work only once the log is synced.
    fn commit(&self, group: Vec<Job>) {
        let (mut starting, mut group): (Vec<_>, Vec<_>) = group.into_iter().partition(Job::starts_work);
        match self.relist(&starting, File::sync_data) {
            Ok(()) => group.append(&mut starting),
            Err(error) => {
                starting.into_iter().for_each(|job| job.finish(Err(io::Error::new(error.kind(), error.to_string()))))
            }
        }

        let (mut to_sync, mut to_list, alone) = (Vec::new(), Vec::new(), group.len() == 1);
        self.encode(|encoder| {
            for job in group {
                let outcome = job.log.lock().append(&job.batch, encoder);
                match outcome {
                    Ok(Some(file)) if alone => to_sync.push((job, Some(file))),
                    // Closed meanwhile, or threads that wait for a descriptor could be holding the last ones.
                    Ok(Some(file)) => {
                        disk::start_sync(&file);
                        to_sync.push((job, None));
                    }
                    Ok(None) if job.log.lock().listed.is_none() => to_list.push(job),
                    outcome => job.finish(outcome.map(drop)),
                }
            }
        });
        let mut synced_projects = HashSet::new();
        for (job, file) in to_sync {
            let outcome = job.log.lock().sync(file, |folder| self.anchor(folder, &mut synced_projects));
            match outcome {
                Ok(()) if job.log.lock().listed.as_ref() != Some(&job.batch.standing) => to_list.push(job),
                outcome => job.finish(outcome),
            }
        }
        // The batches are stored whatever happens to the index, which hears again with their next sync.
        let _ = self.relist(&to_list, |_| Ok(()));
        to_list.into_iter().for_each(|job| job.finish(Ok(())));
    }

    /// Makes the path to a session's log durable. One sync of a project serves a whole group.
    fn anchor(&self, folder: &Path, synced_projects: &mut HashSet<PathBuf>) -> io::Result<()> {
        disk::sync(folder)?;
        let Some(project) = folder.parent().filter(|project| !synced_projects.contains(*project)) else {
            return Ok(());
        };
        disk::sync(project)?;
        if !self.anchored.lock().contains(project) {
            project.parent().map_or(Ok(()), disk::sync)?;
            self.anchored.lock().insert(project.to_owned());
        }
        synced_projects.insert(project.to_owned());
        Ok(())
    }

    fn relist(&self, jobs: &[Job], then: fn(&File) -> io::Result<()>) -> io::Result<()> {
        let mut lines = Vec::new();
        jobs.iter().try_for_each(|job| job.log.lock().line(&job.batch.standing).write_to(&mut lines))?;
        if !lines.is_empty() {
            then(&self.index.add(&lines)?)?;
        }
        jobs.iter().for_each(|job| job.log.lock().listed = Some(job.batch.standing.clone()));
        Ok(())
    }
}

struct FileWriter {
    pool: Arc<Pool>,
    log: Arc<Mutex<Log>>,
}

#[async_trait]
impl Writer for FileWriter {
    async fn append(&self, batch: Arc<Batch>) -> Result<(), WriteError> {
        let (reply, outcome) = oneshot::channel();
        self.pool.submit(Job { log: self.log.clone(), batch, reply });
        match outcome.await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) if error.kind() == ErrorKind::NotFound => Err(WriteError::Permanent(error.into())),
            Ok(Err(error)) => Err(WriteError::Transient(error.into())),
            Err(_) => Err(WriteError::Permanent("the store's threads have stopped".into())),
        }
    }
}
