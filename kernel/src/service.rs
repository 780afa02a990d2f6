//! Services by key, and the plugins that wait for them.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::Notify;

use crate::{Cell, Ctx, Error, State};

/// How long a caller waits for a provider that is restarting.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

/// A capability that one plugin provides and others find by key. Implement it for a trait object:
/// `impl Service for dyn Clock { const KEY: &'static str = "clock"; }`.
pub trait Service: Send + Sync + 'static {
    /// The name that `inject` and `isolate` use.
    const KEY: &'static str;
}

/// Where services live. A subtree that isolates some keys gets a realm of its own for those.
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

    /// The cells that cannot stop without taking the service along.
    pub(crate) fn foundation_of(&self, key: &str) -> Vec<Cell> {
        let provider = |realm: &Self, key: &str| Some(realm.home_of(key).provided.read().get(key)?.provider.clone());
        let (mut found, mut pending) = (Vec::new(), Vec::from_iter(provider(self, key)));
        while let Some(cell) = pending.pop() {
            if !found.contains(&cell) {
                if let Some(needs) = cell.0.needs.get() {
                    pending.extend(needs.keys.iter().filter_map(|key| provider(&needs.realm, key)));
                }
                pending.extend(cell.parent());
                found.push(cell);
            }
        }
        found
    }

    async fn wait_until<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready() {
                return value;
            }
            changed.await;
        }
    }
}

/// The services that a plugin injects.
pub(crate) struct Needs {
    pub(crate) realm: Arc<Realm>,
    pub(crate) keys: Vec<String>,
}

impl Needs {
    pub(crate) fn missing(&self) -> Vec<String> {
        let absent = |key: &&String| !self.realm.home_of(key).provided.read().contains_key(key.as_str());
        self.keys.iter().filter(absent).cloned().collect()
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

impl Ctx {
    /// Provides a service until the cell's present life ends. Plugins that injected it unload first.
    pub fn provide<S: Service + ?Sized>(&self, service: Arc<S>) -> Result<(), Error> {
        let realm = self.place.realm.clone();
        {
            let mut provided = realm.home_of(S::KEY).provided.write();
            if provided.contains_key(S::KEY) {
                return Err(Error::Duplicate { name: S::KEY.to_owned() });
            }
            let provider = self.cell().clone();
            provided.insert(S::KEY, Provided { value: Box::new(service), provider, dependants: Vec::new() });
        }
        realm.changed.notify_waiters();
        self.defer(async move {
            let withdrawn = realm.home_of(S::KEY).provided.write().remove(S::KEY);
            let dependants = withdrawn.iter().flat_map(|service| service.dependants.iter().rev());
            futures::future::join_all(dependants.map(|(cell, epoch)| cell.reload(*epoch))).await;
        });
        Ok(())
    }

    /// The service, if it is there now. It always is for a plugin that injects it.
    pub fn service<S: Service + ?Sized>(&self) -> Result<Arc<S>, Error> {
        let provided = self.place.realm.home_of(S::KEY).provided.read();
        let service = provided.get(S::KEY).and_then(|service| service.value.downcast_ref::<Arc<S>>());
        service.cloned().ok_or_else(|| Error::NoService { key: S::KEY.to_owned() })
    }

    /// The service, waiting up to 15 s for its provider to start. For actors that must outlive a
    /// restart of the provider, which injecting it would not let them.
    pub async fn await_service<S: Service + ?Sized>(&self) -> Result<Arc<S>, Error> {
        match self.service() {
            Ok(service) => Ok(service),
            Err(missing) => {
                let provided = self.place.realm.wait_until(|| self.service().ok());
                Box::pin(tokio::time::timeout(PATIENCE, provided)).await.map_err(|_| missing)
            }
        }
    }
}
