//! The actor that sees one child through: queue, load, deliver, await, unload, report.
//!
//! Each of those is safe to repeat, so a restart simply begins again.

use std::sync::Arc;
use std::time::Duration;

use troupe_kernel::{Ctx, Fault, OnLimit, Spec, describe};
use troupe_messages::agent::{Agent, AgentError, Agents, Delivery, Resume, StructuredOutput};
use troupe_messages::content::{Block, Message};
use troupe_messages::llm::{Failure, code};
use troupe_messages::log::now;
use troupe_messages::records::{Cause, Ending};
use troupe_messages::session::{SessionError, State};
use troupe_messages::subagent::{ChildFinished, ChildStarted, Outcome};

use super::child::{Child, Phase, Stop};
use super::placed::{Back, Placed};
use super::records::{Settled, Work};
use super::roster::Roster;
use super::{creation, notice};
use crate::local::own_events;

/// After so many restarts the child is given up, with the last cause.
const MAX_RESTARTS: u32 = 5;
/// How long a child goes on without a caller, so that one that crashed can come back to it.
const UNWANTED_GRACE: Duration = Duration::from_secs(2);
/// How long a cancelled subtree has to wind down before it is unloaded as it stands.
pub(super) const STOP_DEADLINE: Duration = Duration::from_secs(30);
/// An agent is also closed at shutdown, and then this actor is about to be stopped too.
const CLOSED_PAUSE: Duration = Duration::from_millis(200);

struct Runner {
    ctx: Ctx,
    roster: Arc<Roster>,
    child: Arc<Child>,
}

/// How one run of the child came to an end.
enum Exit {
    /// It did so many of the pieces of work that it owed.
    Quiet(Agent, usize),
    /// Likewise, on another worker.
    Returned(Box<Back>, usize),
    Stopped(Stop),
    Failed(Failure),
    Unwanted,
}

pub(super) fn spawn(roster: Arc<Roster>, child: Arc<Child>) {
    let (owner, busy) = (roster.parent.ctx(), roster.parent.busy());
    owner.task(Spec::new(format!("subagent:{}", child.id)).on_limit(OnLimit::Persist), move |ctx| {
        let _across_restarts = &busy;
        Runner { ctx, roster: roster.clone(), child: child.clone() }.run()
    });
}

impl Runner {
    async fn run(self) -> Result<(), Fault> {
        let mut wakes = true;
        loop {
            let last = self.child.progress.borrow().last.clone();
            notice::deliver(&self.roster.parent, &self.child, last.as_deref(), wakes).await?;
            let mut wanted = false;
            self.child.progress.send_modify(|progress| {
                wanted = progress.wanted();
                progress.phase = if wanted { Phase::Queued } else { Phase::Inactive };
            });
            if !wanted {
                return Ok(());
            }
            let agents = self.ctx.await_service::<dyn Agents>().await?;
            let exit = self.attend(&*agents).await?;
            wakes = Box::pin(self.conclude(&*agents, exit)).await?;
        }
    }

    async fn attend(&self, agents: &dyn Agents) -> Result<Exit, Fault> {
        let status = self.ctx.cell().status();
        if let Some(cause) = status.fault.filter(|_| status.restarts >= MAX_RESTARTS) {
            return Ok(Exit::Failed(Failure::new(code::CRASHED, format!("it could not be kept running: {cause}"))));
        }
        let admitted = async {
            // A child that outlived its last runner is past the queue.
            if self.placed().is_some() || agents.get(&self.child.id).is_none() {
                self.child.seat.take().await;
            }
            self.child.until(|progress| progress.wanted()).await;
        };
        tokio::select! {
            biased;
            exit = self.called_off() => return Ok(exit),
            () = admitted => {}
        }
        // Boxed, so that a queued child does not pay for the size of a running one.
        Box::pin(self.work(agents)).await
    }

    async fn work(&self, agents: &dyn Agents) -> Result<Exit, Fault> {
        let (parent, child) = (&self.roster.parent, &self.child);
        child.progress.send_modify(|progress| progress.phase = Phase::Running);
        self.ctx.emit(ChildStarted::new(parent.id().clone(), child.id.clone(), child.label.clone()));
        if let Some(worktree) = &child.terms.worktree
            && let Err(error) = worktree.check_out(parent).await
        {
            return Ok(Exit::Failed(Failure::new(error.code, error.message)));
        }
        if let Some(placed) = self.placed() {
            return Ok(tokio::select! {
                biased;
                exit = self.called_off() => exit,
                served = Box::pin(placed.serve(agents)) => match served {
                    Ok((back, done)) => Exit::Returned(back.into(), done),
                    Err(error @ (AgentError::Closed(_) | AgentError::Session(SessionError::Gone(_)))) => {
                        return Err(error.into());
                    }
                    Err(lasting) => Exit::Failed(Failure::new("SUBAGENT_NOT_PLACED", describe(&lasting))),
                },
            });
        }
        let timeout = child.terms.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        let error = tokio::select! {
            biased;
            exit = self.called_off() => return Ok(exit),
            () = tokio::time::sleep(timeout) => {
                return Ok(Exit::Stopped(Stop { cause: Cause::new("timeout"), owed: child.progress.borrow().owed.len() }));
            }
            served = self.serve(agents) => match served {
                Ok(exit) => return Ok(exit),
                Err(error) => error,
            },
        };
        match error {
            AgentError::Closed(_) => {
                tokio::time::sleep(CLOSED_PAUSE).await;
                Err(error.into())
            }
            AgentError::Fault(_) | AgentError::Session(SessionError::Gone(_)) => Err(error.into()),
            lasting => Ok(Exit::Failed(Failure::new("SUBAGENT_NOT_STARTED", describe(&lasting)))),
        }
    }

    fn placed(&self) -> Option<Placed<'_>> {
        Placed::of(&self.roster.parent, &self.child)
    }

    /// Waits for an order to stop, or until nobody has wanted the child for a while.
    async fn called_off(&self) -> Exit {
        loop {
            self.child.until(|progress| progress.stop.is_some() || !progress.wanted()).await;
            if let Some(stop) = self.child.progress.borrow().stop.clone() {
                return Exit::Stopped(stop);
            }
            if tokio::time::timeout(UNWANTED_GRACE, self.child.until(|progress| progress.wanted())).await.is_err() {
                return Exit::Unwanted;
            }
        }
    }

    /// Hands the child all that it is owed, also what comes meanwhile, until its subtree is quiet.
    async fn serve(&self, agents: &dyn Agents) -> Result<Exit, AgentError> {
        let child = &self.child;
        let mut agent = creation::load(agents, &self.roster.parent, child).await?;
        let mut _stays = agent.pin();
        // Whatever is owed, since the child may have been stopped in the queue before it had its prompt.
        if !child.terms.prompt.is_empty() {
            send_once(&agent, Delivery::Followup, creation::prompt(&self.roster.parent, child)).await?;
        }
        let mut delivered = 0;
        loop {
            let fresh = child.progress.borrow().owed[delivered..].to_vec();
            delivered += fresh.len();
            for queued in fresh {
                match queued.work {
                    Work::Prompt => {}
                    Work::Message { message } => send_once(&agent, Delivery::Steer, *message).await?,
                    Work::Continue => {
                        // A quiet agent is reloaded for this, which leaves the old handle stale.
                        agent = agents.resume(&child.id, Resume::Continue, Vec::new()).await?;
                        _stays = agent.pin();
                    }
                }
            }
            child.seat.leave_if(|| !agent.is_running());
            tokio::select! {
                biased;
                () = child.until(|progress| progress.owed.len() > delivered) => {}
                () = agent.quiet() => break,
            }
        }
        match agents.get(&child.id) {
            Some(_) => Ok(Exit::Quiet(agent, delivered)),
            None => Err(AgentError::Closed(child.id.clone())),
        }
    }

    /// Unloads the child and logs its end. Tells whether the notice may wake the parent.
    async fn conclude(&self, agents: &dyn Agents, exit: Exit) -> Result<bool, Fault> {
        let (parent, child) = (&self.roster.parent, &self.child);
        let owed = child.progress.borrow().owed.len();
        // A placed child is its own worker's to close, even if that is this one.
        let (placed, mut back) = (self.placed(), None);
        let loaded = || agents.get(&child.id).filter(|_| placed.is_none());
        let (agent, ending, done) = match exit {
            Exit::Quiet(agent, done) => {
                let ending = agent.session().state().ending.clone().unwrap_or(Ending::Interrupted);
                (Some(agent), Some(ending), done)
            }
            Exit::Returned(returned, done) => (None, Some(back.insert(*returned).ending()), done),
            Exit::Stopped(Stop { cause, owed }) => {
                let mut agent = None;
                match &placed {
                    Some(placed) => back = placed.halt(&cause, owed).await?,
                    None => agent = self.halt(agents, &cause).await,
                }
                (agent, Some(Ending::Aborted { reason: cause }), owed)
            }
            Exit::Failed(error) => (loaded(), Some(Ending::Error { error }), owed),
            Exit::Unwanted => (loaded(), None, 0),
        };
        if let Some(agent) = &agent {
            agent.close().await;
        }
        child.seat.leave();
        let Some(ending) = ending else { return Ok(true) };

        let mut outcome = Outcome::new(ending, Vec::new());
        if let Some(agent) = agent {
            self.read_result(&agent.session().state(), &mut outcome);
        }
        if let Some(Back { state, returned }) = back {
            self.read_result(&state, &mut outcome);
            outcome.worktree = returned.worktree;
        }
        if let Some(worktree) = &child.terms.worktree {
            outcome.worktree = worktree.collect(parent, &child.label).await;
        }
        let (through, notify, stopped_by_parent) = {
            let progress = child.progress.borrow();
            let stopped_by_parent = progress.stop.as_ref().is_some_and(|stop| stop.cause == Cause::parent());
            (progress.through() + done, progress.owed[..done].iter().any(|work| work.notify), stopped_by_parent)
        };
        let settled = Settled { child_id: child.id.clone(), through, settled_at: now(), notify, outcome };
        let logged = parent.session().append(settled.clone());
        let provider = child.terms.provider.clone();
        self.ctx.emit(ChildFinished::new(parent.id().clone(), child.id.clone(), provider, settled.outcome.clone()));
        child.progress.send_modify(|progress| progress.settle(Arc::new(settled)));
        logged.await?;
        Ok(!stopped_by_parent)
    }

    /// Cancels the child's subtree and lets it wind down. A stored child is loaded for that, since it
    /// may have an open turn and children of its own. Gives nothing for one that never started.
    async fn halt(&self, agents: &dyn Agents, cause: &Cause) -> Option<Agent> {
        let id = &self.child.id;
        let agent = match agents.resume(id, Resume::Repair, Vec::new()).await {
            Err(AgentError::AlreadyOpen(_)) => agents.get(id),
            loaded => loaded.ok(),
        };
        let agent = agent.filter(|agent| agent.header().owner() == Some(self.roster.parent.id()))?;
        agent.cancel(cause.clone());
        // The listener of the cancel does this too, but the child might look quiet before it has.
        if let Some(roster) = Roster::if_any(&agent, self.roster.concurrency) {
            roster.stop_all();
        }
        if tokio::time::timeout(STOP_DEADLINE, agent.quiet()).await.is_err() {
            tracing::warn!("subagent {id} was still busy {STOP_DEADLINE:?} after its cancel, and is unloaded");
        }
        Some(agent)
    }

    /// Takes what the child said in this run, and nothing from an earlier run or from a forked parent.
    fn read_result(&self, state: &State, outcome: &mut Outcome) {
        let first_message = match self.child.progress.borrow().owed.first().map(|queued| &queued.work) {
            Some(Work::Message { message }) => Some(message.id.clone()),
            _ => None,
        };
        let start = first_message.and_then(|id| state.history.iter().rfind(|node| node.message.id == id));
        let start = start.map_or(state.own_from, |node| node.seq);
        outcome.content.extend(state.last_words(start).map(Block::text));
        let value = own_events::<StructuredOutput>(state).last().filter(|event| event.seq >= start);
        outcome.structured = value.and_then(|event| event.parse::<StructuredOutput>()).map(|output| output.value);
    }
}

/// The inbox would drop a repeat, but the agent would look as if it were about to run and keep its slot.
async fn send_once(agent: &Agent, delivery: Delivery, message: Message) -> Result<(), AgentError> {
    let seen = agent.session().state().seen.contains(&message.id);
    if seen { Ok(()) } else { agent.send(delivery, message).await.map(drop) }
}
