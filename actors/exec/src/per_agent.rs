//! What a plugin holds for an agent, for as long as that agent stays loaded.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use troupe_kernel::Cell;
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;

/// On a fleet, an agent and its stand-ins share an id, and are told apart by their cells.
type Values<T> = Mutex<HashMap<SessionId, Vec<(Cell, Arc<T>)>>>;

/// Values made on first use, so that an agent that never needs one pays nothing.
pub(crate) struct PerAgent<T>(Arc<Values<T>>);

impl<T> Default for PerAgent<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Default + Send + Sync + 'static> PerAgent<T> {
    pub(crate) fn get(&self, agent: &Agent) -> Option<Arc<T>> {
        find(self.0.lock().get(agent.id())?, agent.ctx().cell())
    }

    pub(crate) fn get_or_default(&self, agent: &Agent) -> Arc<T> {
        let (ctx, mut values) = (agent.ctx(), self.0.lock());
        let namesakes = values.entry(agent.id().clone()).or_default();
        if let Some(value) = find(namesakes, ctx.cell()) {
            return value;
        }
        let value = Arc::<T>::default();
        namesakes.push((ctx.cell().clone(), value.clone()));
        drop(values);
        ctx.keep(Removal(Arc::downgrade(&self.0), agent.id().clone(), ctx.cell().clone()));
        value
    }

    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().values().flatten().map(|(_, value)| value.clone()).collect()
    }
}

fn find<T>(namesakes: &[(Cell, Arc<T>)], cell: &Cell) -> Option<Arc<T>> {
    namesakes.iter().find(|(owner, _)| owner == cell).map(|(_, value)| value.clone())
}

struct Removal<T>(Weak<Values<T>>, SessionId, Cell);

impl<T> Drop for Removal<T> {
    fn drop(&mut self) {
        let Self(values, id, cell) = self;
        // The value is dropped after the lock is released.
        let _removed = values.upgrade().and_then(|values| {
            let mut values = values.lock();
            let namesakes = values.get_mut(id)?;
            let removed = namesakes.extract_if(.., |(owner, _)| owner == cell).next();
            if namesakes.is_empty() {
                values.remove(id);
            }
            removed
        });
    }
}
