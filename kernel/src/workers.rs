//! The arbiters that actors run on, and the watchdog that names one that stalls.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread::{self, ThreadId};
use std::time::Duration;

use actix::{Arbiter, ArbiterHandle};
use parking_lot::Mutex;

use crate::Cell;

/// Blocking work is mostly disk waits; more threads than this only cost memory.
const BLOCKING_THREADS: usize = 32;
const STALL: Duration = Duration::from_secs(2);

/// Arbiter 0 runs plugins and shared services; the others run what is spread.
pub(crate) struct Workers {
    all: Box<[Worker]>,
    turn: AtomicUsize,
    /// How many outages of rows have begun.
    pub(crate) outages: AtomicU64,
    pub(crate) deadlines: Deadlines,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Deadlines {
    pub(crate) undo: Duration,
    pub(crate) policy: Duration,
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
        Ok((
            Arc::new(Self { all: all.into(), turn: AtomicUsize::new(0), outages: AtomicU64::new(0), deadlines }),
            arbiters,
        ))
    }

    pub(crate) fn get(&self, index: usize) -> &Worker {
        &self.all[index]
    }

    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    /// The worker that the caller runs on; 0 for any other thread.
    pub(crate) fn current(&self) -> usize {
        let id = thread::current().id();
        self.all.iter().position(|worker| worker.thread == id).unwrap_or(0)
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
