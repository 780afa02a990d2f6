//! The placement that holds unless a plugin provides another: every child runs in its parent's process.

use std::sync::Arc;

use async_trait::async_trait;
use troupe_kernel::Fault;
use troupe_messages::agent::{Agent, Guard};
use troupe_messages::ids::SessionId;
use troupe_messages::placement::{ChildPlacement, Location, RemoteChild, RemoteTask};

pub(super) fn of(agent: &Agent) -> Arc<dyn ChildPlacement> {
    agent.ctx().service::<dyn ChildPlacement>().unwrap_or_else(|_| Arc::new(InProcess))
}

struct InProcess;

#[async_trait]
impl ChildPlacement for InProcess {
    fn locate(&self, _: &Agent, _: &SessionId, _: bool) -> Location {
        Location::Local
    }

    async fn admit(&self, _: &Agent, logged: usize, limit: usize) -> Result<bool, Fault> {
        Ok(logged < limit)
    }

    fn suspend(&self, _: &Agent) -> Guard {
        Guard::new(Box::new(()))
    }

    fn remote(&self, _: RemoteTask) -> Option<Box<dyn RemoteChild>> {
        None
    }
}
