//! Blocking work that is usually over in microseconds.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::error::{Error, panic_text};

/// How long a job waits behind others before one more thread is called.
const PATIENCE: Duration = Duration::from_millis(3);

/// A queue of short blocking jobs, such as a look at a file.
///
/// `spawn_blocking` wakes or starts a thread for each job, which costs more than such a job does. Here
/// one thread takes them in turn, and others join only while it falls behind or is stuck.
#[derive(Clone, Default)]
pub struct BlockingPool(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(Instant, Box<dyn FnOnce() + Send>)>,
    /// How many have ever been taken from `waiting`.
    taken: u64,
    threads: usize,
    last_called: Option<Instant>,
}

impl BlockingPool {
    /// Runs `work` on the calling runtime's blocking pool. Dropping the future does not stop it.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
        let (reply, mut answer) = oneshot::channel();
        let job = Box::new(|| drop(reply.send(catch_unwind(AssertUnwindSafe(work)))));
        let place = {
            let mut queue = self.0.lock();
            queue.waiting.push_back((Instant::now(), job));
            queue.taken + queue.waiting.len() as u64
        };
        let mut pause = PATIENCE;
        let answer = loop {
            let Some(position) = self.attend_to(place) else { break answer.await };
            // Those near the front keep looking, or each stuck job of a burst would double the wait of the rest.
            if let Ok(answer) = tokio::time::timeout(pause.min(PATIENCE * position), &mut answer).await {
                break answer;
            }
            pause = pause.saturating_mul(2);
        };
        let actor = || "blocking job".to_owned();
        let outcome = answer.map_err(|_| Error::Gone { actor: actor() })?;
        outcome.map_err(|panic| Error::Crashed { actor: actor(), cause: panic_text(panic) })
    }

    /// Calls a thread if one is needed. Gives the position, from 1, of the job at `place` if it still waits.
    fn attend_to(&self, place: u64) -> Option<u32> {
        let mut queue = self.0.lock();
        let position = place.checked_sub(queue.taken).filter(|position| *position > 0)?;
        let (since, _) = queue.waiting.front()?;
        let is_behind = queue.last_called.map_or(*since, |called| called.max(*since)).elapsed() >= PATIENCE;
        if queue.threads == 0 || is_behind {
            queue.threads += 1;
            queue.last_called = Some(Instant::now());
            drop(queue);
            let pool = self.clone();
            tokio::task::spawn_blocking(move || std::iter::from_fn(|| pool.next()).for_each(|job| job()));
        }
        Some(position.try_into().unwrap_or(u32::MAX))
    }

    fn next(&self) -> Option<Box<dyn FnOnce() + Send>> {
        let mut queue = self.0.lock();
        let next = queue.waiting.pop_front();
        match next {
            Some(_) => queue.taken += 1,
            None => queue.threads -= 1,
        }
        next.map(|(_, job)| job)
    }
}
