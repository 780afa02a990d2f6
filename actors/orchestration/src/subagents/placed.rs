//! A child that any worker of a fleet may run. Its session is made here, with the prompt in its
//! inbox; the fleet has it continued; and its result is read from its log.

use std::sync::Arc;
use std::time::Duration;

use troupe_kernel::{Fault, describe};
use troupe_messages::agent::{Agent, AgentError, Agents};
use troupe_messages::fleet::{Errand, Fleet, Order, Returned};
use troupe_messages::records::{Cause, Ending, InboxSpliced, Queue};
use troupe_messages::session::{SessionError, Sessions, State};
use troupe_messages::subagent::Budgets;

use super::child::Child;
use super::creation;
use super::records::{Queued, Work};
use super::runner::STOP_DEADLINE;
use crate::{budget, local};

const OUTAGE_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Placed<'a> {
    fleet: Arc<dyn Fleet>,
    parent: &'a Agent,
    child: &'a Child,
}

/// A placed child at its end.
pub(super) struct Back {
    pub(super) state: State,
    pub(super) returned: Returned,
}

impl Back {
    pub(super) fn ending(&self) -> Ending {
        let stopped = self.returned.stopped.clone().map(|reason| Ending::Aborted { reason });
        stopped.or_else(|| self.state.ending.clone()).unwrap_or(Ending::Interrupted)
    }
}

impl<'a> Placed<'a> {
    pub(super) fn of(parent: &'a Agent, child: &'a Child) -> Option<Self> {
        let fleet = child.terms.placed.then(|| local::fleet(parent))??;
        Some(Self { fleet, parent, child })
    }

    /// Hands the child all that it is owed, also what comes meanwhile. Tells how much that was.
    pub(super) async fn serve(&self, agents: &dyn Agents) -> Result<(Back, usize), AgentError> {
        self.outwait(|| self.store(agents)).await?;
        // Asking starts the clocks above the child, which its own requests would do on one machine.
        drop(self.parent.ctx().service::<dyn Budgets>().map(|budgets| budgets.time_up(self.parent)));
        let mut delivered = 0;
        loop {
            let (before, fresh) = {
                let progress = self.child.progress.borrow();
                (progress.through() + delivered, progress.owed[delivered..].to_vec())
            };
            delivered += fresh.len();
            let order = |(place, queued): (usize, Queued)| match queued.work {
                Work::Prompt => None,
                Work::Message { message } => Some((format!("work-{place}"), Order::Steer(message))),
                Work::Continue => Some((format!("work-{place}"), Order::Continue)),
            };
            let orders = (before..).zip(fresh).filter_map(order).collect();
            let back = self.fleet.send(self.parent, self.errand(orders)).await?;
            tokio::select! {
                biased;
                () = self.child.until(|progress| progress.owed.len() > delivered) => {}
                returned = back => {
                    // No worker will load it again, so what it had reserved would keep the others waiting for ever.
                    let returned = returned.inspect_err(|_| budget::write_off(self.parent, &self.child.id))?;
                    return Ok((self.receive(returned).await?, delivered));
                }
            }
        }
    }

    /// Cancels the first `owed` pieces of work. Gives nothing for a child that never started.
    pub(super) async fn halt(&self, cause: &Cause, owed: usize) -> Result<Option<Back>, Fault> {
        if self.outwait(|| self.stored()).await?.is_none() {
            return Ok(None);
        }
        let name = format!("cancel-{}", self.child.progress.borrow().through() + owed);
        let back = self.fleet.send(self.parent, self.errand(vec![(name, Order::Cancel(cause.clone()))])).await?;
        // The order cannot be lost, so a child that has found no slot yet will do nothing when it does.
        let returned = tokio::time::timeout(STOP_DEADLINE, back).await.ok().and_then(Result::ok);
        Ok(Some(self.receive(returned.unwrap_or_default()).await?))
    }

    fn errand(&self, orders: Vec<(String, Order)>) -> Errand {
        Errand::new(self.child.id.clone(), orders, self.child.terms.timeout_ms.map(Duration::from_millis))
    }

    /// Makes the session without running it. One that has its prompt may be open elsewhere, and is left alone.
    async fn store(&self, agents: &dyn Agents) -> Result<(), AgentError> {
        let prompt = creation::prompt(self.parent, self.child);
        if self.stored().await?.is_some_and(|state| state.seen.contains(&prompt.id)) {
            return Ok(());
        }
        let agent = creation::load(agents, self.parent, self.child).await?;
        let queued = agent.session().commit(InboxSpliced::new(Queue::NextTurn, 0, 0, vec![prompt.into()])).await;
        agent.close().await;
        Ok(queued.map(drop)?)
    }

    async fn stored(&self) -> Result<Option<State>, AgentError> {
        let sessions = self.parent.ctx().await_service::<dyn Sessions>().await.map_err(Fault::from)?;
        match sessions.inspect(&self.child.id, None).await {
            Err(SessionError::NotFound(_)) => Ok(None),
            state => Ok(Some(state?)),
        }
    }

    async fn receive(&self, returned: Returned) -> Result<Back, AgentError> {
        budget::catch_up(self.parent).await;
        Ok(Back { state: self.outwait(|| self.stored()).await?.unwrap_or_default(), returned })
    }

    /// An outage of the store fails no child.
    async fn outwait<T, F>(&self, work: impl Fn() -> F) -> Result<T, AgentError>
    where
        F: Future<Output = Result<T, AgentError>>,
    {
        loop {
            match work().await {
                Err(AgentError::Session(outage @ SessionError::Store(_))) => {
                    tracing::warn!("subagent {} waits for the store: {}", self.child.id, describe(&outage));
                    tokio::time::sleep(OUTAGE_PAUSE).await;
                }
                done => return done,
            }
        }
    }
}
