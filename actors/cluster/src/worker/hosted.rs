//! A session that runs on this worker, as the worker's listeners see it. Its own cell registers it, and so it goes
//! when that cell does.

use std::sync::Arc;

use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Entry, Error};
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::policy::Verdict;
use troupe_permits::{Permits, Suspension};

use crate::git::Checkout;
use crate::records::TaskSpec;

#[derive(Clone)]
pub(super) struct HostedSession {
    pub(super) id: SessionId,
    pub(super) spec: Arc<TaskSpec>,
    pub(super) checkout: Option<Checkout>,
    /// The worker's. An agent holds one only while it works, so agents that wait never keep others from running.
    pub(super) slots: Permits<SlotHolder>,
    /// The answers to its agents' requests for approval, each with the id of its request.
    pub(super) verdicts: broadcast::Sender<(String, Verdict)>,
    /// Fires once the signals that came before the worker have been read, since one may be a cancel.
    pub(super) begun: CancellationToken,
    /// Fires when its agents are to stop after their steps, so that it can move.
    pub(super) leaving: CancellationToken,
    /// Fires once Temporal has given it to another attempt.
    pub(super) evicted: CancellationToken,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct SlotHolder {
    pub(super) session: SessionId,
    pub(super) agent: SessionId,
}

impl SlotHolder {
    /// The session's own agent.
    pub(super) fn top(session: &SessionId) -> Self {
        Self { session: session.clone(), agent: session.clone() }
    }
}

impl Entry for HostedSession {
    fn name(&self) -> &str {
        self.id.as_str()
    }
}

impl HostedSession {
    /// The session that `agent` is, or runs below.
    pub(super) fn of(agent: &Agent) -> Option<Arc<Self>> {
        let hosted = agent.ctx().entries::<Self>();
        let mut lineage = std::iter::successors(Some(agent), |agent| agent.parent());
        lineage.find_map(|agent| hosted.named(agent.id().as_str()).cloned())
    }

    /// Waits until work may begin, and then for a slot, unless the agent has one or needs none.
    pub(super) async fn take_slot(&self, agent: &Agent) -> Result<(), Error> {
        self.begun.cancelled().await;
        if let Some(slot) = self.slots.acquire(self.holder(agent)).await? {
            slot.keep_in(&agent.ctx());
        }
        Ok(())
    }

    pub(super) fn release_slot(&self, agent: &Agent) {
        self.slots.release(self.holder(agent));
    }

    /// While the result lives, the agent holds no slot and needs none.
    pub(super) fn suspend(&self, agent: &Agent) -> Suspension {
        self.slots.suspend(self.holder(agent))
    }

    /// Waits until none of its agents holds a slot.
    pub(super) async fn at_rest(&self) -> Result<(), Error> {
        let id = self.id.clone();
        self.slots.released(move |holder| holder.session == id).await
    }

    fn holder(&self, agent: &Agent) -> SlotHolder {
        SlotHolder { session: self.id.clone(), agent: agent.id().clone() }
    }
}
