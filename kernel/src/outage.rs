//! The one rule for an actor that is down: it keeps its place until it is unloaded, and a call that needs it
//! waits to a deadline and then fails.
//!
//! As a life ends, its cell puts an [`Outage`] in each registry that it had added to, so a reader's snapshot
//! says what is missing from it. Those marks make up a `Vacancy`, which waits in the cell's `Slot` and is dropped
//! when the cell runs again. A child that only stops because its parent goes down leaves its vacancies to the parent.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

/// One spell of being down. It stands in each registry that the actor had added to, in place of its entries.
pub(crate) struct Outage {
    /// The actor's name.
    pub(crate) actor: String,
    /// When the deadline starts to count.
    due: Instant,
    over: AtomicBool,
    /// Cancelled once waiting is of no use: the outage is over, or the actor has been given up on.
    pub(crate) settled: CancellationToken,
}

impl Outage {
    /// `planned` is how long it may take before it counts as late at all.
    pub(crate) fn begin(actor: &str, planned: Duration) -> Self {
        Self {
            actor: actor.to_owned(),
            due: Instant::now() + planned,
            over: AtomicBool::new(false),
            settled: CancellationToken::new(),
        }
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
        deadline.checked_sub(self.due.elapsed())
    }
}
