//! Capabilities that one plugin provides and others find by key.

use std::sync::Arc;

use crate::ctx::Ctx;
use crate::error::Error;

/// A capability that one plugin provides and others find by key. Implement it for a trait object:
/// `impl Service for dyn Clock { const KEY: &'static str = "clock"; }`.
pub trait Service: Send + Sync + 'static {
    /// The name that `inject` and `isolate` use.
    const KEY: &'static str;
}

impl Ctx {
    /// Provides a service until the cell's present life ends. Plugins that injected it unload first.
    pub fn provide<S: Service + ?Sized>(&self, service: Arc<S>) -> Result<(), Error> {
        let realm = self.place.realm.clone();
        realm.insert(S::KEY, Box::new(service), self.cell().clone())?;
        self.defer(async move { realm.withdraw(S::KEY).await });
        Ok(())
    }

    /// The service, if it is there now. It always is for a plugin that injects it.
    pub fn service<S: Service + ?Sized>(&self) -> Result<Arc<S>, Error> {
        self.place.realm.get(S::KEY).ok_or_else(|| Error::NoService { key: S::KEY.to_owned() })
    }

    /// The service, waiting up to 15 s for its provider to start. For actors that must outlive a
    /// restart of the provider, which injecting it would not let them.
    pub async fn await_service<S: Service + ?Sized>(&self) -> Result<Arc<S>, Error> {
        let missing = match self.service() {
            Ok(service) => return Ok(service),
            Err(missing) => missing,
        };
        let workers = self.workers();
        let provided = self.place.realm.wait_until(|| self.service().ok());
        Box::pin(workers.timeout(workers.deadlines.restart, provided)).await.ok_or(missing)
    }
}
