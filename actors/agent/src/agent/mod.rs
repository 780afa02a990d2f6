//! The agent's actor. Its one mailbox orders prompts, cancels, and the start and end of each turn.
//!
//! ```text
//! agent:<id>         this actor; rest-for-one, since each child needs those before it
//! ├─ children        the agents that it owns; they stop after its scope and before its session
//! ├─ session         its log
//! ├─ scope           what plugins registered for this agent alone
//! └─ driver          the running turn, if there is one, and its tool executions
//! ```
//!
//! What there is to do is read from the log, so a restart is the same as a resume.

mod driver;
mod handle;
mod load;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::oneshot;
use troupe_kernel::{Actor, ActorCtx, Address, Ctx, Reply, SpawnHandle, describe};
use troupe_messages::agent::{AgentError, AgentHandle, Cancelled, Delivery, Guard, Idle, Reason, StatusChanged};
use troupe_messages::content::{self, Role};
use troupe_messages::ids::Seq;
use troupe_messages::log::Draft;
use troupe_messages::records::{Cause, Ending, TurnStart};
use troupe_messages::session::{Durability, Session, SessionError, State};

use self::driver::{Driver, TurnOutcome};
use self::handle::Stage;
pub(crate) use self::handle::{Entry, Handle, Table, id_of};
pub(crate) use self::load::{How, Load, spawn};
use crate::presets::{Generation, Presets};
use crate::{closing, inbox};

/// With more agents than this loaded, idle ones stay a tenth as long.
const CROWD: usize = 1000;

/// What all agents share.
pub(crate) struct Environment {
    /// The supervisor of the agents that no other owns.
    pub(crate) pool: Ctx,
    /// That of the row, for work that must outlast the row's restart.
    pub(crate) runtime: tokio::runtime::Handle,
    pub(crate) table: Arc<Table>,
    pub(crate) presets: Address<Presets>,
    pub(crate) default_preset: String,
    pub(crate) idle_unload: Duration,
    pub(crate) max_restarts: u32,
    pub(crate) restart_window: Duration,
}

impl Environment {
    /// How long an agent that goes idle now stays loaded.
    fn idle_limit(&self) -> Duration {
        if self.table.len() > CROWD { self.idle_unload / 10 } else { self.idle_unload }
    }
}

/// Completes once a message is on disk.
type Stored = BoxFuture<'static, Result<Seq, SessionError>>;

enum Message {
    /// It gives nothing if the agent is closed.
    Send {
        delivery: Delivery,
        message: Box<content::Message>,
        reply: Reply<Option<Stored>>,
    },
    Cancel(Cause, Reply<()>),
    /// Go on with a turn that was cut short before the model had answered.
    Continue(Reply<()>),
    /// This life's first `agent/setup` is over.
    SetUp,
    SetupFailed(String),
    Logged(Result<Seq, SessionError>),
    /// Without an outcome if the driver was stopped from outside.
    TurnEnded(Option<TurnOutcome>),
    /// The listeners of `agent/idle` are done.
    WentIdle,
    /// Nothing has held the agent for a while.
    Unused,
    /// What the last life held until this one had taken its place.
    Release(Guard),
}

enum Phase {
    /// With the means to tell whoever loads it of a failure.
    SettingUp(Option<oneshot::Sender<AgentError>>),
    BetweenTurns,
    InTurn(Driver),
    GoingIdle,
}

struct AgentActor {
    ctx: ActorCtx<Self>,
    environment: Arc<Environment>,
    handle: Arc<Handle>,
    session: Session,
    phase: Phase,
    /// How many of its updates the session has not answered. Until it has, the state may lag behind.
    pending_updates: usize,
    /// Held for as long as it has anything to do.
    busy: Option<Guard>,
    /// Runs for as long as it has not.
    unload_timer: Option<SpawnHandle>,
    /// Keeps its preset mounted.
    _preset: Arc<Generation>,
}

impl Actor for AgentActor {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Send { reply, .. } if self.handle.is_closed() => _ = reply.send(None),
            Message::Send { delivery, message, reply } => _ = reply.send(Some(self.send(delivery, *message))),
            Message::Cancel(cause, reply) => {
                self.cancel(cause);
                let _ = reply.send(());
            }
            Message::Continue(reply) => {
                self.continue_cut_turn();
                let _ = reply.send(());
            }
            Message::SetUp => self.finish_setup(),
            Message::SetupFailed(fault) => self.fail_setup(&fault),
            Message::Logged(Ok(_)) => self.pending_updates -= 1,
            // No restart mends a log that has failed for good, as one that was taken over has.
            Message::Logged(Err(SessionError::Store(_))) => self.stop(),
            Message::Logged(Err(error)) => self.ctx.cell().crash(describe(&error)),
            Message::TurnEnded(outcome) if matches!(self.phase, Phase::InTurn(_)) => self.end_turn(outcome),
            Message::TurnEnded(_) => {} // That driver was the last life's.
            Message::WentIdle => self.phase = Phase::BetweenTurns,
            Message::Unused if self.handle.may_unload() => self.stop(),
            Message::Unused => self.watch_use(),
            Message::Release(guard) => drop(guard),
        }
        self.advance();
    }
}

impl AgentActor {
    /// Between turns, does the next thing that the log calls for.
    fn advance(&mut self) {
        let is_ready = self.busy.is_some() && self.pending_updates == 0 && matches!(self.phase, Phase::BetweenTurns);
        if !is_ready || self.handle.is_closed() {
            return;
        }
        let (is_open, has_work) = {
            let state = self.session.state();
            (state.open.is_some(), state.has_work())
        };
        if is_open {
            self.set_running(true);
            self.phase = Phase::InTurn(Driver::start(&self.ctx, self.handle.agent(), &self.environment));
        } else if has_work && self.handle.reason() != Reason::Repaired {
            self.wake(open_turn);
        } else {
            self.go_idle();
        }
    }

    fn send(&mut self, delivery: Delivery, message: content::Message) -> Stored {
        let insert = move |state: &State| inbox::insert(state, delivery, vec![message]).into_iter().collect();
        let stored = self.session.update(Durability::Synced, Box::new(insert));
        // The turn need not wait for the disk: it syncs before it does anything that counts.
        if delivery != Delivery::Inject {
            self.wake(|_| Vec::new());
        }
        stored
    }

    fn cancel(&mut self, cause: Cause) {
        let reason = cause.clone();
        if let Phase::InTurn(driver) = &self.phase {
            driver.cancel(reason);
            self.update(Durability::Buffered, inbox::clear);
        } else {
            self.update(Durability::Synced, |state| closing::abort(state, reason));
        }
        self.ctx.emit(Cancelled::new(self.handle.agent(), cause));
        for child in self.handle.children() {
            child.cancel(Cause::parent());
        }
    }

    fn continue_cut_turn(&mut self) {
        let was_cut_short = |state: &State| {
            let is_unanswered = state.history.last().is_some_and(|node| node.message.role != Role::Assistant);
            let was_cut =
                matches!(state.ending, Some(Ending::Error { .. } | Ending::Budget { .. } | Ending::Interrupted));
            state.open.is_none() && is_unanswered && was_cut
        };
        if was_cut_short(&self.session.state()) || self.session.state().has_work() {
            self.wake(move |state| if was_cut_short(state) { open_turn(state) } else { Vec::new() });
        }
    }

    fn end_turn(&mut self, outcome: Option<TurnOutcome>) {
        if let Phase::InTurn(driver) = std::mem::replace(&mut self.phase, Phase::BetweenTurns) {
            self.update(Durability::Synced, |state| driver.close_turn(state, outcome));
        }
    }

    /// The agent stays busy until the listeners of `agent/idle`, which may give it more work, are done.
    fn go_idle(&mut self) {
        self.handle.publish(|snapshot| snapshot.woken = false);
        if !self.set_running(false) {
            self.busy = None;
            return self.watch_use();
        }
        self.phase = Phase::GoingIdle;
        let ctx = Ctx::clone(&self.ctx);
        let agent = self.handle.agent();
        self.ctx.pipe(Box::pin(async move {
            if let Err(fault) = ctx.parallel(Idle::new(agent.clone())).await {
                tracing::warn!("a listener of agent/idle failed for {}: {fault}", agent.id());
            }
            Message::WentIdle
        }));
    }

    /// Has the agent look for work once `update`, and all that was appended before it, is in the state.
    fn wake(&mut self, update: impl FnOnce(&State) -> Vec<Draft> + Send + 'static) {
        self.handle.publish(|snapshot| {
            snapshot.woken = true;
            if snapshot.reason == Reason::Repaired {
                snapshot.reason = Reason::Continued;
            }
        });
        self.update(Durability::Buffered, update);
    }

    /// The session takes updates in the order that this actor sends them.
    fn update(&mut self, durability: Durability, update: impl FnOnce(&State) -> Vec<Draft> + Send + 'static) {
        if let Some(timer) = self.unload_timer.take() {
            timer.cancel();
        }
        self.busy.get_or_insert_with(|| self.handle.busy());
        self.pending_updates += 1;
        let logged = self.session.update(durability, Box::new(update));
        self.ctx.pipe(async { Message::Logged(logged.await) });
    }

    /// Tells whether that was a change.
    fn set_running(&self, running: bool) -> bool {
        let changed = self.handle.is_in_turn() != running;
        if changed {
            self.handle.publish(|snapshot| snapshot.running = running);
            self.ctx.emit(StatusChanged::new(self.handle.agent(), running));
        }
        changed
    }

    fn finish_setup(&mut self) {
        self.phase = Phase::BetweenTurns;
        // First, so that whoever loaded it finds it running.
        self.advance();
        self.handle.publish(|snapshot| {
            snapshot.stage = Stage::Loaded;
            if snapshot.reason == Reason::Created {
                snapshot.reason = Reason::Continued;
            }
        });
    }

    /// Fails the first load. Later on nobody waits, and the scope restarts up to its limit.
    fn fail_setup(&mut self, fault: &str) {
        if let Phase::SettingUp(loader) = &mut self.phase
            && let Some(loader) = loader.take()
        {
            let _ = loader.send(AgentError::Fault(format!("a plugin could not set the agent up: {fault}").into()));
            self.stop();
        }
    }

    fn watch_use(&mut self) {
        let handle = self.handle.clone();
        let environment = self.environment.clone();
        self.unload_timer = Some(self.ctx.pipe(async move {
            handle.unused_for(|| environment.idle_limit()).await;
            Message::Unused
        }));
    }

    fn stop(&self) {
        self.handle.mark_closed();
        self.ctx.cell().request_stop();
    }
}

fn open_turn(state: &State) -> Vec<Draft> {
    vec![TurnStart::new(state.at.turn + 1).into()]
}
