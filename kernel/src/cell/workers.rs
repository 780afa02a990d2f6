//! The arbiters that actors run on, and the watchdog that names one that stalls.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};
use std::time::Duration;

use actix::{Arbiter, ArbiterHandle};
use parking_lot::Mutex;

use super::Cell;

/// Blocking work is mostly disk waits; more threads than this only cost memory.
const BLOCKING_THREADS: usize = 32;
const STALL: Duration = Duration::from_secs(2);

/// Arbiter 0 runs plugins and shared services; the others run what is spread.
pub(crate) struct Workers {
    all: Box<[Worker]>,
    turn: AtomicUsize,
    pub(crate) deadlines: Deadlines,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Deadlines {
    pub(crate) undo: Duration,
    pub(crate) policy: Duration,
    pub(crate) restart: Duration,
}

pub(crate) struct Worker {
    pub(crate) arbiter: ArbiterHandle,
    thread: ThreadId,
    /// How many polls have begun, and the cell inside one now.
    polling: Mutex<(u64, Option<Cell>)>,
}

impl Workers {
    /// Must run on the thread of a `System`, outside its runtime.
    pub(crate) fn start(spread: usize, deadlines: Deadlines) -> std::io::Result<(Arc<Self>, Vec<Arbiter>)> {
        let (mut all, mut arbiters) = (Vec::new(), Vec::new());
        for _ in 0..=spread {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .max_blocking_threads(BLOCKING_THREADS)
                .thread_name("troupe-blocking")
                .build()?;
            let (send_id, id) = std::sync::mpsc::channel();
            let arbiter = Arbiter::with_tokio_rt(move || {
                let _ = send_id.send(thread::current().id());
                runtime
            });
            let thread = id.recv().map_err(std::io::Error::other)?;
            all.push(Worker { arbiter: arbiter.handle(), thread, polling: Mutex::default() });
            arbiters.push(arbiter);
        }
        let workers = Self { all: all.into(), turn: AtomicUsize::new(0), deadlines };
        Ok((Arc::new(workers), arbiters))
    }

    pub(crate) fn get(&self, index: usize) -> &Worker {
        &self.all[index]
    }

    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    /// The worker that the caller runs on, if it runs on one.
    pub(crate) fn current(&self) -> Option<usize> {
        let id = thread::current().id();
        self.all.iter().position(|worker| worker.thread == id)
    }

    /// The cell whose code is calling, if any.
    pub(crate) fn caller(&self) -> Option<Cell> {
        self.get(self.current()?).polling.lock().1.clone()
    }

    /// Gives up on `work` after `limit`. Unlike tokio's own, it works under an embedder's executor too.
    pub(crate) async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = self.sleep(limit) => None,
        }
    }

    async fn sleep(&self, length: Duration) {
        if self.current().is_some() {
            return tokio::time::sleep(length).await;
        }
        let (mut alarm, rung) = tokio::sync::oneshot::channel::<()>();
        self.get(0).arbiter.spawn(async move { _ = tokio::time::timeout(length, alarm.closed()).await });
        let _ = rung.await;
    }

    pub(crate) fn next_in_turn(&self) -> usize {
        1 + self.turn.fetch_add(1, Ordering::Relaxed) % (self.all.len() - 1)
    }

    /// Warns of each poll that outlasts a whole period. Never returns.
    pub(crate) async fn watchdog(&self) {
        let mut seen = vec![0; self.all.len()];
        loop {
            tokio::time::sleep(STALL).await;
            for (worker, seen) in self.all.iter().zip(&mut seen) {
                let (polls, cell) = worker.polling.lock().clone();
                if let Some(cell) = cell.filter(|_| polls == *seen) {
                    tracing::warn!(
                        "`{}` has blocked its arbiter for over {STALL:?}; move that work to a pool",
                        cell.path()
                    );
                }
                *seen = polls;
            }
        }
    }
}

impl Worker {
    /// Awaits `future`, telling the watchdog whose code is running. The future must catch its panics.
    pub(crate) async fn watch<F: Future>(&self, cell: &Cell, mut future: Pin<&mut F>) -> F::Output {
        poll_fn(|task| {
            {
                let mut polling = self.polling.lock();
                *polling = (polling.0 + 1, Some(cell.clone()));
            }
            let poll = future.as_mut().poll(task);
            self.polling.lock().1 = None;
            poll
        })
        .await
    }
}
