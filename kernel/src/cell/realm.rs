//! Where services live, and the rows that wait for them.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::Notify;

use super::{Cell, State};
use crate::error::Error;

/// Services by key. A subtree that isolates some keys gets a realm of its own for those.
#[derive(Default)]
pub(crate) struct Realm {
    /// The outer realm, and the keys that are kept from it.
    outer: Option<(Arc<Realm>, Vec<String>)>,
    provided: RwLock<HashMap<&'static str, Provided>>,
    changed: Arc<Notify>,
}

struct Provided {
    value: Box<dyn Any + Send + Sync>,
    provider: Cell,
    /// The plugins that injected it, each with the life in which it did.
    dependants: Vec<(Cell, u32)>,
}

impl Realm {
    pub(crate) fn isolating(self: &Arc<Self>, keys: &[String]) -> Arc<Self> {
        if keys.is_empty() {
            return self.clone();
        }
        Arc::new(Self {
            outer: Some((self.clone(), keys.to_vec())),
            provided: RwLock::default(),
            changed: self.changed.clone(),
        })
    }

    fn home_of(&self, key: &str) -> &Self {
        match &self.outer {
            Some((outer, keys)) if !keys.iter().any(|own| own == key) => outer.home_of(key),
            _ => self,
        }
    }

    pub(crate) fn insert(
        &self,
        key: &'static str,
        value: Box<dyn Any + Send + Sync>,
        provider: Cell,
    ) -> Result<(), Error> {
        let mut provided = self.home_of(key).provided.write();
        if provided.contains_key(key) {
            return Err(Error::Duplicate { name: key.to_owned() });
        }
        provided.insert(key, Provided { value, provider, dependants: Vec::new() });
        drop(provided);
        self.changed.notify_waiters();
        Ok(())
    }

    pub(crate) fn get<T: Any + Clone>(&self, key: &str) -> Option<T> {
        self.home_of(key).provided.read().get(key)?.value.downcast_ref().cloned()
    }

    /// Removes the service, and waits for the plugins that injected it to unload.
    pub(crate) async fn withdraw(&self, key: &str) {
        let withdrawn = self.home_of(key).provided.write().remove(key);
        let dependants = withdrawn.iter().flat_map(|service| service.dependants.iter().rev());
        futures::future::join_all(dependants.map(|(cell, epoch)| cell.reload(*epoch))).await;
    }

    fn provider_of(&self, key: &str) -> Option<Cell> {
        Some(self.home_of(key).provided.read().get(key)?.provider.clone())
    }

    /// The cells that cannot stop without taking the service along.
    pub(crate) fn foundation_of(&self, key: &str) -> Vec<Cell> {
        let mut found = Vec::new();
        let mut pending = Vec::from_iter(self.provider_of(key));
        while let Some(cell) = pending.pop() {
            if found.contains(&cell) {
                continue;
            }
            if let Some(needs) = cell.0.needs.get() {
                pending.extend(needs.keys.iter().filter_map(|key| needs.realm.provider_of(key)));
            }
            pending.extend(cell.parent());
            found.push(cell);
        }
        found
    }

    pub(crate) async fn wait_until<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready() {
                return value;
            }
            changed.await;
        }
    }
}

/// The services that a row injects.
pub(crate) struct Needs {
    pub(crate) realm: Arc<Realm>,
    pub(crate) keys: Vec<String>,
}

impl Needs {
    pub(crate) fn missing(&self) -> Vec<String> {
        self.keys.iter().filter(|key| self.realm.provider_of(key).is_none()).cloned().collect()
    }

    /// Keeps `cell` pending until all exist, and arranges for it to unload when one goes.
    pub(crate) async fn satisfy(&self, cell: &Cell) {
        let epoch = cell.status().epoch;
        let depend_on = |key: &String| {
            let mut provided = self.realm.home_of(key).provided.write();
            let dependants = &mut provided.get_mut(key.as_str())?.dependants;
            dependants.retain(|(other, epoch)| other != cell && other.status().epoch == *epoch);
            dependants.push((cell.clone(), epoch));
            Some(())
        };
        cell.set_state(State::Pending);
        self.realm.wait_until(|| self.keys.iter().try_for_each(depend_on)).await;
        cell.set_state(State::Starting);
    }
}
