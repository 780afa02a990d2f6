//! What sessions rest on: whichever store is provided, and threads on which to fold its logs.

use std::sync::Arc;

use tokio::runtime::Handle;
use troupe_kernel::{Ctx, Entries};
use troupe_messages::ids::Seq;
use troupe_messages::log::RecordType;
use troupe_messages::session::{SessionError, State};
use troupe_messages::store::{Store, Stored};

use crate::fold::{Fold, Types};

pub(crate) struct Backend {
    ctx: Ctx,
    runtime: Handle,
}

impl Backend {
    pub(crate) fn new(ctx: Ctx) -> Self {
        Self { ctx, runtime: Handle::current() }
    }

    /// Looked up at each use and not injected, so that a restart of the store unloads nothing else.
    pub(crate) async fn store(&self) -> Result<Arc<dyn Store>, SessionError> {
        Ok(self.ctx.await_service::<dyn Store>().await?)
    }

    /// With `registered`, types that nobody knows are refused.
    pub(crate) async fn fold(
        &self,
        stored: Stored,
        through: Option<Seq>,
        registered: Option<Entries<RecordType>>,
    ) -> Result<(Fold, State), SessionError> {
        self.blocking(move || Fold::load(&stored, through, registered.as_ref().map_or(Types::Any, Types::With))).await
    }

    /// Runs `work` off the arbiters.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, SessionError> + Send + 'static,
    ) -> Result<T, SessionError> {
        self.runtime.spawn_blocking(work).await.map_err(|error| SessionError::Store(error.into()))?
    }
}
