//! What the agents tell the conversation.

use std::sync::Arc;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::watch;
use troupe_kernel::Ctx;
use troupe_messages::agent::StatusChanged;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Event;
use troupe_messages::session::Logged;
use troupe_messages::subagent::ChildStarted;

use crate::asks;
use crate::dialogs::Dialog;

pub(super) enum Notice {
    Logged { session: SessionId, events: Arc<[Event]> },
    Status { agent: SessionId, running: bool },
    ChildStarted { parent: SessionId, child: SessionId },
}

/// The conversation's listeners. They start before the session opens, since its work may go on at once.
pub(crate) struct Inputs {
    pub(super) notices: UnboundedReceiver<Notice>,
    pub(super) dialogs: UnboundedReceiver<Dialog>,
    /// The one session whose events are wanted.
    pub(super) followed: watch::Sender<Option<SessionId>>,
}

impl Inputs {
    pub(crate) fn listen(ctx: &Ctx) -> Self {
        let (sender, notices) = unbounded_channel();
        let (followed, wanted) = watch::channel(None);
        let logs = sender.clone();
        ctx.on(move |Logged { session, events, .. }: &Logged| {
            if wanted.borrow().as_ref() == Some(session) {
                let _ = logs.send(Notice::Logged { session: session.clone(), events: events.clone() });
            }
        });
        let statuses = sender.clone();
        ctx.on(move |StatusChanged { agent, running, .. }: &StatusChanged| {
            let _ = statuses.send(Notice::Status { agent: agent.id().clone(), running: *running });
        });
        ctx.on(move |ChildStarted { parent, child, .. }: &ChildStarted| {
            let _ = sender.send(Notice::ChildStarted { parent: parent.clone(), child: child.clone() });
        });
        Self { notices, dialogs: asks::listen(ctx), followed }
    }
}
