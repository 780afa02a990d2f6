//! Failing closed. A policy plugin keeps a slot in its scope even while its listeners are away, so
//! that a crash can never read as consent.

use std::any::TypeId;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::lasting::Lasting;
use crate::outage::Absence;
use crate::scope::Registration;
use crate::{Cell, Ctx, Entries, Entry, Error, Fault, Scope, State};

/// A row's place among the policies. It outlives each of the row's cells.
pub(crate) struct Slot {
    name: String,
    row: String,
    scope: Scope,
    cell: watch::Sender<Option<Cell>>,
    reservation: Mutex<Option<Registration>>,
    /// The registries that the row has added to or restricted, in any of its lives.
    shaped: Mutex<Vec<TypeId>>,
    /// Those that it has given lasting entries.
    lasted: Mutex<Vec<TypeId>>,
    pub(crate) lasting: Lasting,
    /// For a group, the rows in it.
    members: Vec<Arc<Slot>>,
}

impl Entry for Slot {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Slot {
    pub(crate) fn new(row: &str, scope: &Scope, members: Vec<Arc<Slot>>) -> Arc<Self> {
        Arc::new_cyclic(|slot| Self {
            name: format!("{:p}", slot.as_ptr()),
            row: row.to_owned(),
            scope: scope.clone(),
            cell: watch::Sender::new(None),
            reservation: Mutex::default(),
            shaped: Mutex::default(),
            lasted: Mutex::default(),
            lasting: Lasting::default(),
            members,
        })
    }

    pub(crate) fn reserve(self: &Arc<Self>) {
        let mut reservation = self.reservation.lock();
        if reservation.is_none() {
            *reservation = self.scope.insert(self.clone()).ok();
        }
    }

    pub(crate) fn release(&self) {
        let reservation = self.reservation.lock().take();
        drop(reservation);
        self.cell.send_modify(|_| {}); // Wakes whoever waits for the row.
    }

    /// Takes over from the slot of a row that is being replaced.
    pub(crate) fn succeed(self: &Arc<Self>, earlier: &Self) {
        self.shaped.lock().clone_from(&earlier.shaped.lock());
        self.lasted.lock().clone_from(&earlier.lasted.lock());
        self.cell.send_replace(earlier.cell.borrow().clone());
        if earlier.reservation.lock().is_some() {
            self.reserve();
        }
    }

    /// Tells whether the row has had a cell before.
    pub(crate) fn fill(&self, cell: Cell) -> bool {
        self.cell.send_replace(Some(cell)).is_some()
    }

    pub(crate) fn note_shaping(&self, scope: &Scope, registry: TypeId) {
        if self.is_in(scope) && !self.shapes(registry, Absence::Crashed) {
            self.shaped.lock().push(registry);
        }
    }

    pub(crate) fn note_lasting(&self, registry: TypeId) {
        if !self.lasted.lock().contains(&registry) {
            self.lasted.lock().push(registry);
        }
    }

    pub(crate) fn is_in(&self, scope: &Scope) -> bool {
        scope.is(&self.scope)
    }

    /// Whether that registry looks different while the row is away.
    pub(crate) fn shapes(&self, registry: TypeId, absence: Absence) -> bool {
        self.shaped.lock().contains(&registry)
            || (absence == Absence::Unloaded && self.lasted.lock().contains(&registry))
            || self.members.iter().any(|member| member.shapes(registry, Absence::Unloaded))
    }

    /// The life that is running now, if one is.
    fn running(&self) -> Option<(Cell, u32)> {
        let cell = self.cell.borrow().clone()?;
        let status = cell.status();
        (status.state == State::Running).then_some((cell, status.epoch))
    }

    /// Waits for the row to run, or to be unloaded. False if it has failed for good.
    async fn comes_up(&self) -> bool {
        let mut cells = self.cell.subscribe();
        loop {
            let cell = cells.borrow_and_update().clone();
            match cell {
                _ if self.reservation.lock().is_none() => return true,
                None => {}
                Some(cell) => match cell.wait_for(|status| status.state == State::Running).await.state {
                    State::Running => return true,
                    State::Failed => return false,
                    _ => {} // Its group may be restarting, and will mount it again.
                },
            }
            let _ = cells.changed().await;
        }
    }
}

impl Ctx {
    /// The slot of the row whose cell this is.
    pub(crate) fn own_slot(&self) -> Option<&Arc<Slot>> {
        self.place.slot.as_ref().filter(|slot| slot.cell.borrow().as_ref() == Some(self.cell()))
    }

    /// Whether this is the cell of a row that holds a slot.
    pub(crate) fn is_policy(&self) -> bool {
        self.own_slot().is_some_and(|slot| slot.reservation.lock().is_some())
    }

    /// Gives this row a slot if it listens to a policy event without having declared itself a policy.
    pub(crate) fn declare_policy_if(&self, policy: bool) {
        if let Some(slot) = self.place.slot.as_ref().filter(|_| policy) {
            slot.reserve();
        }
    }

    /// Runs `dispatch` on a snapshot of the listeners; for a policy, one that is known to be complete.
    pub(crate) async fn dispatch<L: Entry, T, F: Future<Output = Result<T, Fault>>>(
        &self,
        event: &'static str,
        policy: bool,
        dispatch: impl FnOnce(Entries<L>) -> F,
    ) -> Result<T, Fault> {
        if !policy {
            return dispatch(self.await_entries().await).await;
        }
        let limit = self.cell().0.workers.deadlines.policy;
        let deadline = tokio::time::Instant::now() + limit;
        let listeners = loop {
            let slots = self.entries::<Slot>();
            let lives = || slots.iter().map(|slot| slot.running()).collect::<Vec<_>>();
            let (before, listeners) = (lives(), self.entries());
            match before.iter().position(Option::is_none) {
                // The same lives before and after: none was part-way through adding or removing listeners.
                None if before == lives() => break listeners,
                None => {}
                Some(down) => {
                    let up = Box::pin(tokio::time::timeout_at(deadline, slots[down].comes_up())).await;
                    if up != Ok(true) {
                        return Err(Error::PolicyDown { row: slots[down].row.clone() }.into());
                    }
                }
            }
        };
        let too_slow = |_| Error::TimedOut { what: format!("the policy on `{event}`"), limit };
        tokio::time::timeout_at(deadline, dispatch(listeners)).await.map_err(too_slow)?
    }
}
