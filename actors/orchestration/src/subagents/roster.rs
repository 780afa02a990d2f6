//! An agent's children. The roster mirrors the agent's log, and is rebuilt from it after any restart.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use troupe_messages::agent::Agent;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::Draft;
use troupe_messages::records::Cause;
use troupe_messages::session::{Durability, SessionError};
use troupe_messages::subagent::Budget;

use super::child::{Child, Phase, Stop};
use super::records::{Catalog, Queued, Settled, Work};
use super::seat::Seat;
use super::{notice, runner};
use crate::local::{self, and_above, own_events};

/// Resolves once what was queued is on disk.
pub(super) type Stored = BoxFuture<'static, Result<Seq, SessionError>>;

pub(crate) struct Roster {
    pub(super) parent: Agent,
    /// Fires when the parent's scope ends, and its runners with it.
    pub(super) ended: CancellationToken,
    /// How often the parent has been cancelled.
    pub(super) cancels: AtomicU64,
    pub(super) concurrency: usize,
    slots: Arc<Semaphore>,
    children: Mutex<Children>,
    /// The time of the newest budget that [`Roster::revive`] has acted on.
    revived: Mutex<Option<u64>>,
}

#[derive(Default)]
struct Children {
    by_id: HashMap<SessionId, Arc<Child>>,
    oldest_first: Vec<Arc<Child>>,
}

/// A tree's slots. Its root holds them.
struct Slots(Arc<Semaphore>);

impl Roster {
    pub(super) fn of(parent: &Agent, concurrency: usize) -> Arc<Self> {
        local::get_or(parent, || {
            let slots = local::get_or(parent.root(), || Arc::new(Slots(Arc::new(Semaphore::new(concurrency)))));
            let ended = CancellationToken::new();
            parent.ctx().keep(ended.clone().drop_guard());
            Arc::new(Self {
                children: Mutex::new(Children::read(parent, &slots.0)),
                parent: parent.clone(),
                ended,
                cancels: AtomicU64::new(0),
                concurrency,
                slots: slots.0.clone(),
                revived: Mutex::default(),
            })
        })
    }

    /// The roster of an agent that has, or is about to have, children. Most have none, and pay nothing.
    pub(super) fn if_any(parent: &Agent, concurrency: usize) -> Option<Arc<Self>> {
        let any = !own_events::<Catalog>(&parent.session().state()).is_empty();
        if any { Some(Self::of(parent, concurrency)) } else { local::get(parent) }
    }

    /// The seat of an agent that a runner watches over.
    pub(super) fn seat_of(agent: &Agent) -> Option<Arc<Seat>> {
        let child = local::get::<Self>(agent.parent()?)?.get(agent.id())?;
        (child.phase() != Phase::Inactive).then(|| child.seat.clone())
    }

    /// While the result lives, the agent holds neither a slot of its tree nor one of its worker.
    pub(super) fn step_aside(agent: &Agent) -> impl Send + use<> {
        (Self::seat_of(agent).map(|seat| seat.wait()), local::fleet(agent).map(|fleet| fleet.step_aside(agent)))
    }

    pub(super) fn get(&self, id: &SessionId) -> Option<Arc<Child>> {
        self.children.lock().by_id.get(id).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Child>> {
        self.children.lock().oldest_first.clone()
    }

    pub(super) fn active(&self) -> Vec<Arc<Child>> {
        self.children.lock().oldest_first.iter().filter(|child| child.phase() != Phase::Inactive).cloned().collect()
    }

    /// Whether any child is queued or running.
    pub(crate) fn is_active(&self) -> bool {
        self.children.lock().oldest_first.iter().any(|child| child.phase() != Phase::Inactive)
    }

    /// Waits for the children that are queued or running now.
    pub(crate) async fn inactive(&self) {
        for child in self.active() {
            child.inactive().await;
        }
    }

    /// Takes on a child and logs its prompt as owed, unless it is known already.
    pub(super) fn add(&self, catalog: Catalog, notify: bool) -> (Arc<Child>, Stored) {
        let mut children = self.children.lock();
        if let Some(child) = children.by_id.get(&catalog.child_id) {
            return (child.clone(), self.parent.session().sync());
        }
        let child = children.insert(catalog.clone(), &self.slots);
        let stored = self.owe(&child, Work::Prompt, notify, vec![catalog.into()]);
        (child, stored)
    }

    /// Logs more work for a child, and has it done.
    pub(super) fn queue(self: &Arc<Self>, child: &Arc<Child>, work: Work, notify: bool) -> Stored {
        let stored = self.owe(child, work, notify, Vec::new());
        self.launch(child);
        stored
    }

    fn owe(&self, child: &Child, work: Work, notify: bool, mut events: Vec<Draft>) -> Stored {
        let queued = Queued { child_id: child.id.clone(), work, notify };
        events.push(queued.clone().into());
        // Under the lock, so that the log and the roster agree on the order.
        child.progress.send_modify(|progress| {
            progress.owed.push(queued);
            drop(self.parent.session().append_all(Durability::Buffered, events));
        });
        self.parent.session().sync()
    }

    /// Gives the child a runner, if it needs one and has none.
    pub(super) fn launch(self: &Arc<Self>, child: &Arc<Child>) {
        let last = child.progress.borrow().last.clone();
        let unreported = last.is_some_and(|last| notice::is_owed(&self.parent, &last));
        let needed = child.progress.send_if_modified(|progress| {
            let needed = progress.phase == Phase::Inactive && (unreported || progress.wanted());
            if needed {
                progress.phase = Phase::Queued;
            }
            needed
        });
        if needed {
            runner::spawn(self.clone(), child.clone());
        }
    }

    /// Picks up what the log shows as unfinished, and children that a newer budget lets go on.
    pub(super) fn revive(self: &Arc<Self>) {
        let set_at = |agent: &Agent| own_events::<Budget>(&agent.session().state()).last().map(|event| event.time);
        let newest_budget = and_above(&self.parent).filter_map(set_at).max().unwrap_or(0);
        if self.revived.lock().replace(newest_budget) == Some(newest_budget) {
            return;
        }
        for child in self.all() {
            match child.end() {
                Some(end) if end.notify && end.lacked_shared_budget() && end.settled_at <= newest_budget => {
                    drop(self.queue(&child, Work::Continue, true));
                }
                _ => self.launch(&child),
            }
        }
    }

    /// Ends what the child owes now. Tells whether that was anything.
    pub(super) fn stop(self: &Arc<Self>, child: &Arc<Child>, cause: Cause) -> bool {
        let owing = child.progress.send_if_modified(|progress| {
            let owed = progress.owed.len();
            if owed > 0 {
                progress.stop = Some(Stop { cause, owed });
            }
            owed > 0
        });
        if owing {
            self.launch(child);
        }
        owing
    }

    pub(super) fn stop_all(self: &Arc<Self>) {
        self.cancels.fetch_add(1, Ordering::SeqCst);
        // Newest first, or a slot that a running child frees would admit a queued one.
        for child in self.all().iter().rev() {
            self.stop(child, Cause::parent());
        }
    }
}

impl Children {
    fn read(parent: &Agent, slots: &Arc<Semaphore>) -> Self {
        let session = parent.session();
        let (state, mut children) = (session.state(), Self::default());
        for catalog in state.own::<Catalog>() {
            children.insert(catalog, slots);
        }
        for queued in state.own::<Queued>() {
            if let Some(child) = children.by_id.get(&queued.child_id) {
                child.progress.send_modify(|progress| progress.owed.push(queued));
            }
        }
        for settled in state.own::<Settled>() {
            if let Some(child) = children.by_id.get(&settled.child_id) {
                child.progress.send_modify(|progress| progress.settle(Arc::new(settled)));
            }
        }
        children
    }

    fn insert(&mut self, catalog: Catalog, slots: &Arc<Semaphore>) -> Arc<Child> {
        let child = Child::new(catalog, Seat::new(slots.clone()));
        self.by_id.insert(child.id.clone(), child.clone());
        self.oldest_first.push(child.clone());
        child
    }
}
