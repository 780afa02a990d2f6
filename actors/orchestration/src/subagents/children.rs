//! The handle of an agent's [`Subagents`] actor. Each request is safe to repeat, so none is lost in a restart.

use std::collections::HashMap;
use std::time::Instant;

use futures::future::try_join_all;
use troupe_kernel::{Address, Error, Reply};
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::records::Cause;
use troupe_messages::subagent::{ChildAdded, Work};
use troupe_messages::tools::ToolError;

use super::actor::{Message, Subagents};
use super::child::Child;
use super::permits;
use super::spec::CONTINUABLE;
use crate::log::own_events;
use crate::text::child_id;
use crate::tree::retry;

#[derive(Clone)]
pub(crate) struct Children {
    parent: Agent,
    max_active: usize,
}

impl Children {
    pub(super) fn new(parent: &Agent, max_active: usize) -> Self {
        Self { parent: parent.clone(), max_active }
    }

    /// Whether the agent has, or is about to have, children. Most have none, and get no actor.
    pub(crate) fn exist(parent: &Agent) -> bool {
        !own_events::<ChildAdded>(&parent.session().state()).is_empty() || parent.ctx().find::<Subagents>().is_some()
    }

    pub(super) async fn get(&self, id: &SessionId) -> Result<Option<Child>, ToolError> {
        self.ask(|reply| Message::Get { id: id.clone(), reply }).await
    }

    /// Parallel calls reach the actor in any order, so their children are put in the model's.
    pub(super) async fn list(&self) -> Result<Vec<Child>, ToolError> {
        let mut children = self.ask(Message::List).await?;
        let session = self.parent.session();
        let state = session.state();
        let calls = state.history.iter().flat_map(|node| node.message.calls());
        let places: HashMap<_, _> = calls.map(|call| child_id(self.parent.id(), &call.id, 0)).zip(0..).collect();
        children.sort_by_key(|child| places.get(&child.id).copied());
        Ok(children)
    }

    pub(super) async fn start(&self, child: Child, notify: bool, asked_at: Instant) -> Result<(), ToolError> {
        let terms = serde_json::value::to_raw_value(&*child.spec)?;
        let added = ChildAdded::new(child.id.clone(), CONTINUABLE, child.label.clone(), Some(terms));
        self.ask(|reply| Message::Start { child: child.clone(), added: added.clone(), notify, asked_at, reply }).await
    }

    /// Gives a child that exists more work, and returns once that is on disk.
    pub(super) async fn queue(&self, id: &SessionId, work: Work) -> Result<(), ToolError> {
        self.ask(|reply| Message::Queue { id: id.clone(), work: work.clone(), reply }).await?;
        self.parent.session().sync().await?;
        Ok(())
    }

    /// Has a child that exists do its pending work, and gives it once it has.
    pub(super) async fn run(&self, id: &SessionId) -> Result<Child, ToolError> {
        self.ask(|reply| Message::Wait { id: id.clone(), needs_outcome: true, reply }).await
    }

    /// Gives a child that exists once it is inactive.
    pub(super) async fn wait(&self, id: &SessionId) -> Result<Child, ToolError> {
        self.ask(|reply| Message::Wait { id: id.clone(), needs_outcome: false, reply }).await
    }

    /// Waits until no child is queued or running.
    pub(crate) async fn wait_for_all(&self) -> Result<(), ToolError> {
        loop {
            let active: Vec<_> = self.list().await?.into_iter().filter(Child::is_active).collect();
            if active.is_empty() {
                return Ok(());
            }
            try_join_all(active.iter().map(|child| self.wait(&child.id))).await?;
        }
    }

    /// Gives up a child's pending work, and tells whether it had any.
    pub(super) async fn stop(&self, id: &SessionId, cause: &Cause) -> Result<bool, ToolError> {
        self.ask(|reply| Message::Stop { id: id.clone(), cause: cause.clone(), reply }).await
    }

    /// Stops one child, or all, without waiting. The parent is busy until that is done.
    pub(super) fn interrupt(self, id: Option<SessionId>, cause: Cause) {
        let busy = self.parent.busy();
        self.parent.ctx().detach(async move {
            let _busy = busy;
            // It fails only if the parent is closed, and its children with it.
            let _ = match id {
                Some(id) => self.stop(&id, &cause).await.map(drop),
                None => self.ask(Message::StopAll).await,
            };
        });
    }

    /// Picks up what the log shows as unfinished.
    pub(super) fn revive(&self) {
        if Self::exist(&self.parent) {
            self.actor().tell(Message::Revive(self.parent.busy()));
        }
    }

    /// Runs a wait for children, during which the parent holds no permit.
    pub(super) async fn without_permit<T>(&self, wait: impl Future<Output = T>) -> T {
        permits::suspended(&self.parent, self.max_active, wait).await
    }

    fn actor(&self) -> Address<Subagents> {
        let Self { parent, max_active } = self.clone();
        self.parent.ctx().find_or_spawn("subagents", move |ctx| Subagents::start(ctx, parent.clone(), max_active))
    }

    async fn ask<T: Send>(&self, message: impl Fn(Reply<T>) -> Message) -> Result<T, ToolError> {
        retry(&self.parent, &self.parent, || self.actor().ask(&message)).await.map_err(|error| match error {
            Error::Gone { .. } => ToolError::new("ABORTED", format!("agent {} has been closed", self.parent.id())),
            other => other.into(),
        })
    }
}
