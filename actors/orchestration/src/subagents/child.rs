//! One child, as its parent's log and its runner know it.

use std::sync::Arc;

use tokio::sync::watch;
use troupe_messages::ids::SessionId;
use troupe_messages::records::{Cause, Ending};
use troupe_messages::subagent::TREE_BUDGET_EXHAUSTED;

use super::records::{Catalog, Queued, Settled, Terms};
use super::seat::Seat;

pub(super) struct Child {
    pub(super) id: SessionId,
    pub(super) label: String,
    pub(super) terms: Terms,
    pub(super) seat: Arc<Seat>,
    pub(super) progress: watch::Sender<Progress>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// It has no runner.
    #[default]
    Inactive,
    Queued,
    Running,
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) phase: Phase,
    /// The work that no end has covered yet, oldest first.
    pub(super) owed: Vec<Queued>,
    pub(super) last: Option<Arc<Settled>>,
    pub(super) stop: Option<Stop>,
    /// How many calls of `Subagents::run` await it.
    pub(super) callers: usize,
}

/// An order to give up the first `owed` pieces of work. What was sent after it still runs.
#[derive(Clone)]
pub(super) struct Stop {
    pub(super) cause: Cause,
    pub(super) owed: usize,
}

/// Counts as a caller until it is dropped.
pub(super) struct Caller(Arc<Child>);

impl Child {
    pub(super) fn new(catalog: Catalog, seat: Arc<Seat>) -> Arc<Self> {
        let Catalog { child_id: id, label, terms, .. } = catalog;
        Arc::new(Self { id, label, terms, seat, progress: watch::Sender::default() })
    }

    pub(super) fn phase(&self) -> Phase {
        self.progress.borrow().phase
    }

    /// Its latest end, unless it has had more to do since.
    pub(super) fn end(&self) -> Option<Arc<Settled>> {
        let progress = self.progress.borrow();
        progress.last.clone().filter(|_| progress.owed.is_empty())
    }

    pub(super) async fn until(&self, test: impl FnMut(&Progress) -> bool) {
        let _ = self.progress.subscribe().wait_for(test).await;
    }

    /// Waits until its runner has reported its end.
    pub(super) async fn inactive(&self) {
        self.until(|progress| progress.phase == Phase::Inactive).await;
    }

    pub(super) fn caller(self: &Arc<Self>) -> Caller {
        self.progress.send_modify(|progress| progress.callers += 1);
        Caller(self.clone())
    }
}

impl Progress {
    /// Whether it owes work that someone waits to hear about.
    pub(super) fn wanted(&self) -> bool {
        let heard = self.callers > 0 || self.stop.is_some() || self.owed.iter().any(|work| work.notify);
        heard && !self.owed.is_empty()
    }

    pub(super) fn through(&self) -> usize {
        self.last.as_ref().map_or(0, |last| last.through)
    }

    pub(super) fn settle(&mut self, settled: Arc<Settled>) {
        let done = settled.through.saturating_sub(self.through()).min(self.owed.len());
        self.owed.drain(..done);
        self.stop =
            self.stop.take().filter(|stop| stop.owed > done).map(|stop| Stop { owed: stop.owed - done, ..stop });
        self.last = Some(settled);
    }
}

impl Settled {
    /// Whether a larger budget further up would let the child go on.
    pub(super) fn lacked_shared_budget(&self) -> bool {
        matches!(&self.outcome.ending, Ending::Budget { error } if error.code == TREE_BUDGET_EXHAUSTED)
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.0.progress.send_modify(|progress| progress.callers -= 1);
    }
}
