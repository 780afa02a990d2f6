//! The one rule for an actor that is down: it keeps its place until it is unloaded, and a call that needs it
//! waits to a deadline and then fails.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

/// One spell of being down. It stands in each registry that the actor had added to, in place of its entries.
pub(crate) struct Outage {
    /// The actor's name.
    pub(crate) actor: String,
    began: Instant,
    over: AtomicBool,
    /// Cancelled once waiting is of no use: the outage is over, or the actor has been given up on.
    pub(crate) settled: CancellationToken,
}

impl Outage {
    pub(crate) fn begin(actor: &str) -> Self {
        let (over, settled) = Default::default();
        Self { actor: actor.to_owned(), began: Instant::now(), over, settled }
    }

    /// The actor is running again, or has been unloaded.
    pub(crate) fn end(&self) {
        self.over.store(true, Ordering::SeqCst);
        self.settled.cancel();
    }

    pub(crate) fn is_over(&self) -> bool {
        self.over.load(Ordering::SeqCst)
    }

    /// How much longer the actor is worth waiting for. The deadline counts from when it went down, so a long
    /// outage does not hold up each call anew.
    pub(crate) fn time_left(&self, deadline: Duration) -> Option<Duration> {
        if self.settled.is_cancelled() {
            return None;
        }
        deadline.checked_sub(self.began.elapsed())
    }
}
