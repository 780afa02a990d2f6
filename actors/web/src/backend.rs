//! What all requests share. None of it changes: the state is the hub's.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use troupe_client::{Client, Member, Outcome, Summary};
use troupe_kernel::{Address, Ctx};
use troupe_messages::ids::SessionId;

use crate::asks::Ask;
use crate::error::Result;
use crate::hub::{Hub, Message, Published, Source};
use crate::view::Markdown;

pub(crate) struct Backend {
    pub(crate) client: Client,
    pub(crate) hub: Address<Hub>,
    /// The approvals and questions that wait for a person, oldest first.
    pub(crate) asks: watch::Receiver<Vec<Arc<Ask>>>,
    /// Marked whenever a list, a meter or a tree may have changed.
    pub(crate) changed: watch::Receiver<()>,
    /// The sessions whose logs cannot be written, and why.
    pub(crate) paused: watch::Receiver<HashMap<SessionId, String>>,
    pub(crate) markdown: Markdown,
}

impl Backend {
    pub(crate) fn start(ctx: &Ctx) -> Self {
        let published = Published::default();
        Self {
            client: Client::new(ctx),
            asks: published.asks.subscribe(),
            changed: published.changed.subscribe(),
            paused: published.paused.subscribe(),
            hub: Hub::start(ctx, published),
            markdown: Markdown::default(),
        }
    }

    pub(crate) fn ctx(&self) -> &Ctx {
        self.client.ctx()
    }

    /// Waits until a loaded session has stored and broadcast all that it has, unless it cannot.
    pub(crate) async fn flush(&self, id: &SessionId) {
        if !self.paused.borrow().contains_key(id) {
            self.client.flush(id).await;
        }
    }

    pub(crate) async fn summary(&self, id: &SessionId, source: Source) -> Result<Arc<Summary>> {
        self.hub.ask(|reply| Message::GetSummary(id.clone(), source, reply)).await?
    }

    /// The agent and all below it, each after its parent.
    pub(crate) async fn tree(&self, top: &SessionId) -> Result<Vec<Member>> {
        self.flush(top).await;
        let summary_of = |id: SessionId| async move {
            let may_run_elsewhere = id == *top && self.client.loaded(top).is_none();
            match self.summary(&id, if may_run_elsewhere { Source::Store } else { Source::Any }).await {
                // One unreadable log does not hide the rest of the tree.
                Err(problem) if problem.is_internal() && id != *top => Ok(Default::default()),
                summary => summary,
            }
        };
        let mut members = self.client.tree_with(top, summary_of).await?;
        // No log tells of a question that waits.
        for ask in self.asks.borrow().iter() {
            if let Some(member) = members.iter_mut().find(|member| member.id == *ask.call().agent.id()) {
                member.status = Outcome::WaitingForPerson { tool: ask.call().name().to_owned() }.into();
            }
        }
        Ok(members)
    }
}
