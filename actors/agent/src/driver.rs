//! The actor that opens and closes an agent's turns. What happens inside one is the loop's affair.
//!
//! It keeps nothing that the log does not hold, so a restart is the same as a resume.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, OnLimit, Spec};
use troupe_messages::agent::{Agent, Idle, Loop, Reason, StatusChanged, Turn};
use troupe_messages::ids::MessageId;
use troupe_messages::llm::{Failure, code};
use troupe_messages::log::Draft;
use troupe_messages::records::{At, Cause, Ending, InputSetAside, TurnStart};
use troupe_messages::session::{Durability, SessionError, State};

use crate::closing::close_turn;
use crate::inbox;
use crate::live::Live;
use crate::registry::Registry;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) max_restarts: u32,
    pub(crate) restart_window: Duration,
}

/// Crashes in a row at one place in the log.
#[derive(Default)]
struct Strikes {
    count: u32,
    restarts_seen: u32,
    last: Option<(At, Instant)>,
}

struct Driver {
    ctx: Ctx,
    live: Arc<Live>,
    agent: Agent,
}

pub(crate) fn spawn(owner: &Ctx, live: Arc<Live>, registry: Arc<Registry>) {
    let strikes = Arc::new(Mutex::new(Strikes::default()));
    // The limit is on input, not on the agent: past it the turn fails and the driver lives on.
    owner.task(Spec::new("driver").on_limit(OnLimit::Persist), move |ctx| {
        let driver = Driver { ctx, agent: live.agent(), live: live.clone() };
        let (strikes, registry) = (strikes.clone(), registry.clone());
        async move {
            // No restart mends a log that has failed for good, as one that was taken over has.
            if driver.ctx.cell().status().restarts > 0 && driver.has_lost_its_log().await {
                driver.live.activity.close();
                driver.live.cell().request_stop();
                return std::future::pending().await;
            }
            if let Some(cause) = driver.struck_out(&strikes, registry.limits) {
                driver.give_up(cause).await?;
            }
            driver.run(&registry).await
        }
    });
}

impl Driver {
    async fn run(&self, registry: &Registry) -> Result<(), Fault> {
        loop {
            if self.live.control.lock().busy.is_some() {
                // Boxed, so that an idle agent does not pay for the size of a turn.
                Box::pin(self.work()).await?;
                continue;
            }
            tokio::select! {
                () = self.live.woken.notified() => {}
                () = self.live.activity.close_when_idle_for(registry.idle_limit()) => {
                    self.live.cell().request_stop();
                    return std::future::pending().await;
                }
            }
        }
    }

    /// Runs turns until none is left, then lets the agent go quiet unless it was woken meanwhile.
    async fn work(&self) -> Result<(), Fault> {
        self.live.control.lock().pending = false;
        while self.open_turn().await? {
            self.set_running(true);
            self.run_turn().await?;
        }
        if self.set_running(false)
            && let Err(fault) = self.ctx.parallel(Idle::new(self.agent.clone())).await
        {
            tracing::warn!("a listener of agent/idle failed for {}: {fault}", self.agent.id());
        }
        let mut control = self.live.control.lock();
        if !control.pending {
            control.busy = None;
        }
        Ok(())
    }

    /// Opens a turn if there is work and none is open. Tells whether one is open now.
    async fn open_turn(&self) -> Result<bool, Fault> {
        let session = self.live.session();
        loop {
            let live = self.live.clone();
            let open = move |state: &State| {
                let mut control = live.control.lock();
                let proceed = std::mem::take(&mut control.proceed);
                if state.open.is_some() || !(proceed || state.has_work()) {
                    return Vec::new();
                }
                // An earlier cancel was meant for earlier work.
                (control.cancel, control.cause) = (CancellationToken::new(), None);
                vec![TurnStart::new(state.at.turn + 1).into()]
            };
            session.update(Durability::Buffered, Box::new(open)).await?;
            // A message may have come since. Going idle now would tell its sender that it was answered.
            let state = session.state();
            if state.open.is_some() || !state.has_work() {
                return Ok(state.open.is_some());
            }
        }
    }

    async fn run_turn(&self) -> Result<(), Fault> {
        let session = self.live.session();
        let (number, input) = {
            let state = session.state();
            (state.at.turn, if state.at.step == 0 { inbox::ids(&inbox::claimable(&state)) } else { Vec::new() })
        };
        let cancel = self.live.control.lock().cancel.clone();
        let turn = Turn::new(self.agent.clone(), number, self.ctx.clone(), cancel.clone());
        let ending = match cancel.is_cancelled() {
            true => Ending::Interrupted,
            false => self.ctx.await_service::<dyn Loop>().await?.run(turn).await?,
        };
        let live = self.live.clone();
        let close = move |state: &State| {
            if cancel.is_cancelled() {
                let reason = live.control.lock().cause.clone().unwrap_or_else(Cause::user);
                return close_turn(state, Ending::Aborted { reason });
            }
            // Else input that a loop never claims would start turn after turn.
            let mut events = set_aside(state, input, "the loop ended its turn without taking it");
            events.extend(close_turn(state, ending));
            events
        };
        session.update(Durability::Synced, Box::new(close)).await?;
        Ok(())
    }

    async fn has_lost_its_log(&self) -> bool {
        matches!(self.live.session().append_all(Durability::Buffered, Vec::new()).await, Err(SessionError::Store(_)))
    }

    /// Tells whether that was a change.
    fn set_running(&self, running: bool) -> bool {
        let changed = {
            let mut control = self.live.control.lock();
            if running {
                control.reason = Reason::Continued;
            }
            std::mem::replace(&mut control.running, running) != running
        };
        if changed {
            self.ctx.emit(StatusChanged::new(self.agent.clone(), running));
        }
        changed
    }

    /// Counts the crash that this life follows, if any. Past the limit, gives its cause.
    fn struck_out(&self, strikes: &Mutex<Strikes>, limits: Limits) -> Option<Arc<str>> {
        let (status, mut strikes) = (self.ctx.cell().status(), strikes.lock());
        if std::mem::replace(&mut strikes.restarts_seen, status.restarts) == status.restarts {
            return None;
        }
        let at = self.live.session().state().at;
        let again = strikes.last.is_some_and(|(last, when)| last == at && when.elapsed() < limits.restart_window);
        strikes.count = if again { strikes.count + 1 } else { 1 };
        strikes.last = Some((at, Instant::now()));
        status.fault.filter(|_| strikes.count > limits.max_restarts)
    }

    async fn give_up(&self, cause: Arc<str>) -> Result<(), Fault> {
        let close = move |state: &State| {
            let Some(open) = &state.open else { return Vec::new() };
            // Within a step the input is already in the conversation, and what is queued is blameless.
            let input = if open.in_step { Vec::new() } else { inbox::ids(&inbox::claimable(state)) };
            let error =
                Failure::new(code::CRASHED, format!("the agent kept crashing, so this turn was given up: {cause}"));
            let mut events = set_aside(state, input, &cause);
            events.extend(close_turn(state, Ending::Error { error }));
            events
        };
        self.live.session().update(Durability::Synced, Box::new(close)).await?;
        Ok(())
    }
}

fn set_aside(state: &State, mut input: Vec<MessageId>, cause: &str) -> Vec<Draft> {
    input.retain(|id| {
        state.next_step.iter().chain(&state.next_turn).any(|queued| !queued.quiet && queued.message.id == *id)
    });
    if input.is_empty() {
        return Vec::new();
    }
    let mut events = inbox::claim(state, input.clone());
    events.push(InputSetAside::new(input, cause.to_owned()).into());
    events
}
