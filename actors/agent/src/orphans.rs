//! Root agents that were at work when an actor above them crashed. Each is loaded again into the
//! same [`Live`], so that whoever holds or awaits it notices nothing.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use troupe_kernel::Cell;
use troupe_messages::ids::SessionId;

use crate::live::Live;

#[derive(Default)]
pub(crate) struct Orphans(Mutex<HashMap<SessionId, Arc<Live>>>);

impl Orphans {
    pub(crate) fn add(&self, live: Arc<Live>) {
        self.0.lock().insert(live.id().clone(), live);
    }

    pub(crate) fn get(&self, id: &SessionId) -> Option<Arc<Live>> {
        self.0.lock().get(id).cloned()
    }

    pub(crate) fn ids(&self) -> Vec<SessionId> {
        self.0.lock().keys().cloned().collect()
    }

    /// Takes one out, unless it has been closed meanwhile.
    pub(crate) fn adopt(&self, id: &SessionId) -> Option<Arc<Live>> {
        let live = self.0.lock().remove(id)?;
        if live.activity.is_closing() {
            live.retire();
            return None;
        }
        Some(live)
    }

    /// Gives up on all once `row` has ended for good, or its arbiter has.
    pub(crate) fn retire_with(self: &Arc<Self>, row: &Cell) {
        struct RetireAll(Arc<Orphans>);

        impl Drop for RetireAll {
            fn drop(&mut self) {
                let all = std::mem::take(&mut *self.0.0.lock());
                all.values().for_each(|live| live.retire());
            }
        }

        let (row, retire) = (row.clone(), RetireAll(self.clone()));
        tokio::spawn(async move {
            row.finished().await;
            drop(retire);
        });
    }
}
