//! Rows that are down and due back. Readers wait for what such a row had registered, so that a
//! restart never looks like an unload.

use std::any::TypeId;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio_util::sync::CancellationToken;

use crate::policy::Slot;
use crate::service::PATIENCE;
use crate::{Ctx, Entries, Entry, State};

/// Why a row is away. Its lasting entries stay only through its own crash.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Absence {
    Crashed,
    Unloaded,
}

/// It stands in the row's scope until the row runs again, ends for good, or has taken too long.
struct Outage {
    name: String,
    row: Arc<Slot>,
    absence: Absence,
    over: CancellationToken,
}

impl Entry for Outage {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Ctx {
    /// As [`Ctx::entries`], but first waits for any restarting row that had added or hidden entries
    /// of this type. A row that has been down for 15 s is no longer waited for.
    pub async fn await_entries<T: Entry>(&self) -> Entries<T> {
        let begun = &self.cell().0.workers.outages;
        let is_own = |row: &Arc<_>| self.place.slot.as_ref().is_some_and(|own| Arc::ptr_eq(own, row));
        loop {
            let before = begun.load(Ordering::SeqCst);
            let (outages, entries) = (self.entries::<Outage>(), self.entries());
            let matters =
                |outage: &&Arc<Outage>| outage.row.shapes(TypeId::of::<T>(), outage.absence) && !is_own(&outage.row);
            match outages.iter().find(matters).map(|outage| outage.over.clone()) {
                Some(over) => Box::pin(over.cancelled_owned()).await,
                None if before == begun.load(Ordering::SeqCst) => return entries,
                None => {}
            }
        }
    }

    /// Whether a row that this scope sees is down and due back.
    pub(crate) fn sees_outage(&self) -> bool {
        !self.entries::<Outage>().is_empty()
    }

    /// Announces that this row is down. Its cell must not be running, and must not have undone anything yet.
    pub(crate) fn begin_outage(&self, absence: Absence) {
        let Some(row) = self.place.slot.clone() else { return };
        let (cell, over) = (self.cell().clone(), CancellationToken::new());
        let outage =
            Arc::new_cyclic(|own| Outage { name: format!("{:p}", own.as_ptr()), row, absence, over: over.clone() });
        // A tuple drops in order, so whoever is woken finds it gone.
        let standing = (self.scope().insert(outage), over.drop_guard());
        cell.0.workers.outages.fetch_add(1, Ordering::SeqCst);
        self.cell().worker().arbiter.spawn(async move {
            let _standing = standing;
            let _ = tokio::time::timeout(PATIENCE, cell.wait_for(|status| status.state == State::Running)).await;
        });
    }

    /// Notes that this context's row adds or hides entries of type `T` in the row's own scope.
    pub(crate) fn note_shaping<T: Entry>(&self) {
        if let Some(row) = &self.place.slot {
            row.note_shaping(self.scope(), TypeId::of::<T>());
        }
    }
}
