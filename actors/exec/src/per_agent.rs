//! What a plugin holds for an agent, for as long as that agent stays loaded.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;

type Values<T> = Mutex<HashMap<SessionId, Arc<T>>>;

/// Values made on first use, so that an agent that never needs one pays nothing.
pub(crate) struct PerAgent<T>(Arc<Values<T>>);

impl<T> Default for PerAgent<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Default + Send + Sync + 'static> PerAgent<T> {
    pub(crate) fn get(&self, agent: &Agent) -> Option<Arc<T>> {
        self.0.lock().get(agent.id()).cloned()
    }

    pub(crate) fn get_or_default(&self, agent: &Agent) -> Arc<T> {
        let mut values = self.0.lock();
        if let Some(value) = values.get(agent.id()) {
            return value.clone();
        }
        let value = Arc::<T>::default();
        values.insert(agent.id().clone(), value.clone());
        drop(values);
        agent.ctx().keep(Removal(Arc::downgrade(&self.0), agent.id().clone()));
        value
    }

    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().values().cloned().collect()
    }
}

struct Removal<T>(Weak<Values<T>>, SessionId);

impl<T> Drop for Removal<T> {
    fn drop(&mut self) {
        // The value is dropped after the lock is released.
        let _removed = self.0.upgrade().and_then(|values| values.lock().remove(&self.1));
    }
}
