//! The agent's child that runs one turn. What happens inside the turn is the loop's affair.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use troupe_kernel::{ActorCtx, Address, Fault, OnLimit, Spec, Status};
use troupe_messages::agent::{Agent, Loop, Turn};
use troupe_messages::ids::MessageId;
use troupe_messages::llm::{Failure, code};
use troupe_messages::log::Draft;
use troupe_messages::records::{At, Cause, Ending, InputSetAside};
use troupe_messages::session::{Durability, Session, SessionError, State};

use super::{AgentActor, Environment, Message};
use crate::closing::close_turn;
use crate::inbox;

/// The running turn, as its agent sees it.
pub(super) struct Driver {
    /// The input that the turn is there to take.
    input: Vec<MessageId>,
    cancel: CancellationToken,
    cancelled_by: Arc<OnceLock<Cause>>,
}

/// Dropped as the driver's cell ends for good, after its tools.
struct EndGuard {
    agent: Address<AgentActor>,
    session: Session,
    outcome: Arc<OnceLock<TurnOutcome>>,
    cancelled_by: Arc<OnceLock<Cause>>,
}

impl Drop for EndGuard {
    fn drop(&mut self) {
        // An agent that is going down reads no more messages, and must not continue a cancelled turn later.
        if let Some(reason) = self.cancelled_by.get().cloned() {
            let abort = |state: &State| close_turn(state, Ending::Aborted { reason });
            drop(self.session.update(Durability::Buffered, Box::new(abort)));
        }
        self.agent.tell(Message::TurnEnded(self.outcome.get().cloned()));
    }
}

#[derive(Clone)]
pub(super) enum TurnOutcome {
    Ended(Ending),
    /// It kept crashing, and this was the last cause.
    GaveUp(Arc<str>),
}

impl Driver {
    /// Runs the open turn, and sends the agent [`Message::TurnEnded`] once its tools have stopped too.
    pub(super) fn start(ctx: &ActorCtx<AgentActor>, agent: Agent, environment: &Environment) -> Self {
        let session = agent.session();
        let (turn, input) = {
            let state = session.state();
            (state.at.turn, if state.at.step == 0 { inbox::ids(&inbox::claimable(&state)) } else { Vec::new() })
        };
        let cancel = CancellationToken::new();
        let mut crashes = CrashCount::new(environment);
        let cancelled_by = Arc::new(OnceLock::new());
        let guard = EndGuard {
            agent: ctx.address().clone(),
            session,
            outcome: Arc::default(),
            cancelled_by: cancelled_by.clone(),
        };
        let token = cancel.clone();
        // The limit is on input, not on the agent: past it the turn fails and the agent lives on.
        ctx.task(Spec::new("driver").on_limit(OnLimit::Persist), move |ctx| {
            let EndGuard { session, outcome, .. } = &guard;
            let fatal = crashes.note(ctx.cell().status(), session.state().at);
            let turn = Turn::new(agent.clone(), turn, ctx, token.clone());
            let outcome = outcome.clone();
            async move {
                let _ = outcome.set(match fatal {
                    Some(cause) => TurnOutcome::GaveUp(cause),
                    None => TurnOutcome::Ended(run(turn).await?),
                });
                Ok(())
            }
        });
        Self { input, cancel, cancelled_by }
    }

    /// The first cause stands.
    pub(super) fn cancel(&self, reason: Cause) {
        let _ = self.cancelled_by.set(reason);
        self.cancel.cancel();
    }

    /// The events that close the turn. Without an outcome it stays open, for another driver.
    pub(super) fn close_turn(self, state: &State, outcome: Option<TurnOutcome>) -> Vec<Draft> {
        let (mut events, ending) = match (self.cancelled_by.get().cloned(), outcome) {
            (Some(reason), _) => (Vec::new(), Ending::Aborted { reason }),
            (None, None) => return Vec::new(),
            // Else input that a loop never claims would start turn after turn.
            (None, Some(TurnOutcome::Ended(ending))) => {
                (set_aside(state, self.input, "the loop ended its turn without taking it"), ending)
            }
            (None, Some(TurnOutcome::GaveUp(cause))) => {
                // Within a step the input is already in the conversation, and what is queued is blameless.
                let in_step = state.open.as_ref().is_none_or(|open| open.in_step);
                let input = if in_step { Vec::new() } else { inbox::ids(&inbox::claimable(state)) };
                let text = format!("the agent kept crashing, so this turn was given up: {cause}");
                (set_aside(state, input, &cause), Ending::Error { error: Failure::new(code::CRASHED, text) })
            }
        };
        events.extend(close_turn(state, ending));
        events
    }
}

async fn run(turn: Turn) -> Result<Ending, Fault> {
    // A turn may be opened while the scope restarts.
    let scope = turn.agent.ctx().cell().clone();
    let is_set_up = |status: &Status| status.state == troupe_kernel::State::Running;
    let is_cancelled = turn.cancel.run_until_cancelled(Box::pin(scope.wait_for(is_set_up))).await.is_none();
    // Any ending will do for these two: the agent puts `aborted` in its place, or finds that it cannot write.
    if is_cancelled || (turn.ctx.cell().status().restarts > 0 && has_lost_its_log(&turn.agent).await) {
        return Ok(Ending::Interrupted);
    }
    turn.ctx.await_service::<dyn Loop>().await?.run(turn).await
}

async fn has_lost_its_log(agent: &Agent) -> bool {
    matches!(agent.session().append_all(Durability::Buffered, Vec::new()).await, Err(SessionError::Store(_)))
}

fn set_aside(state: &State, mut input: Vec<MessageId>, cause: &str) -> Vec<Draft> {
    let queued = || state.next_step.iter().chain(&state.next_turn);
    input.retain(|id| queued().any(|queued| !queued.quiet && queued.message.id == *id));
    if input.is_empty() {
        return Vec::new();
    }
    let mut events = inbox::claim(state, input.clone());
    events.push(InputSetAside::new(input, cause.to_owned()).into());
    events
}

/// Crashes in a row at one step.
struct CrashCount {
    limit: u32,
    window: Duration,
    count: u32,
    restarts_seen: u32,
    last: Option<(At, Instant)>,
}

impl CrashCount {
    fn new(environment: &Environment) -> Self {
        let Environment { max_restarts, restart_window, .. } = *environment;
        Self { limit: max_restarts, window: restart_window, count: 0, restarts_seen: 0, last: None }
    }

    /// Counts the crash that a new life follows, if any. Past the limit, gives its cause.
    fn note(&mut self, status: Status, at: At) -> Option<Arc<str>> {
        if std::mem::replace(&mut self.restarts_seen, status.restarts) == status.restarts {
            return None;
        }
        let is_repeat = self.last.is_some_and(|(last, when)| last == at && when.elapsed() < self.window);
        self.count = if is_repeat { self.count + 1 } else { 1 };
        self.last = Some((at, Instant::now()));
        status.fault.filter(|_| self.count > self.limit)
    }
}
