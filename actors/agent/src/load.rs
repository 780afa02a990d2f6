//! Building an agent's actors, at first and after a restart of them all.
//!
//! ```text
//! agent:<id>        rest-for-one: each needs those above it
//! ├─ children       the agents that it owns; first, so that it stops before they do
//! ├─ session
//! ├─ scope          what plugins registered for this agent alone
//! └─ driver         its turns, and their tool executions
//! ```

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use troupe_kernel::{Cell, Ctx, Fault, OnLimit, Spec, State, Strategy};
use troupe_messages::agent::{AgentError, NewAgent, Options, Reason, Setup};
use troupe_messages::content::Role;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{CallConfig, DefaultModel};
use troupe_messages::log::{Draft, Header};
use troupe_messages::records::{ActorRestarted, EndSeed, Ending};
use troupe_messages::session::{self, Durability, Session, Sessions};

use crate::activity::Kind;
use crate::closing::close_turn;
use crate::driver;
use crate::live::{Live, Parts};
use crate::presets::Generation;
use crate::registry::{Exclusive, Registry};
use crate::specialty;

pub(crate) const CELL_PREFIX: &str = "agent:";

pub(crate) enum How {
    Create(Box<NewAgent>),
    Repair(Vec<Draft>),
    Continue(Vec<Draft>),
    Wake,
}

/// Shared by the lives of an agent's top cell, and dropped when the last has ended.
struct Tenancy {
    registry: Arc<Registry>,
    id: SessionId,
    parent: Option<Arc<Live>>,
    live: Mutex<Option<Arc<Live>>>,
    /// Keeps the agent's preset mounted.
    generation: Mutex<Option<Arc<Generation>>>,
}

/// Loads an agent. The work goes on, and keeps the id to itself, even if the caller stops waiting.
pub(crate) async fn load(
    registry: &Arc<Registry>,
    exclusive: Exclusive,
    parent: Option<Arc<Live>>,
    how: How,
) -> Result<Arc<Live>, AgentError> {
    let id = exclusive.id().clone();
    let owner = parent.as_ref().map_or_else(|| registry.pool.clone(), |parent| parent.parts.read().children.clone());
    let spec = Spec::new(format!("{CELL_PREFIX}{id}")).strategy(Strategy::RestForOne).on_limit(OnLimit::Fail).spread();
    let (live, generation) = Default::default();
    let tenancy = Arc::new(Tenancy { registry: registry.clone(), id: id.clone(), parent, live, generation });
    let (reply, loaded) = oneshot::channel();
    let mut first = Some((how, reply, exclusive));
    let top = owner.in_scope(&registry.ctx.scope().child()).supervisor(spec, move |ctx| {
        let (tenancy, first) = (tenancy.clone(), first.take());
        async move {
            let Some((how, reply, _exclusive)) = first else {
                return Ok(tenancy.build(&ctx, How::Wake).await.map(drop)?);
            };
            let built = tenancy.build(&ctx, how).await;
            if built.is_err() {
                ctx.cell().request_stop();
            }
            let _ = reply.send(built);
            Ok(())
        }
    });
    let loaded = loaded.await.unwrap_or(Err(AgentError::Closed(id)));
    if loaded.is_err() {
        top.cell().stop().await; // So that its session is free again.
    }
    loaded
}

impl Tenancy {
    async fn build(&self, ctx: &Ctx, how: How) -> Result<Arc<Live>, AgentError> {
        let children = ctx.supervisor(Spec::new("children").strategy(Strategy::Pool), |_| async { Ok(()) });
        let (reason, proceed) = match how {
            How::Create(_) => (Reason::Created, false),
            How::Repair(_) => (Reason::Repaired, false),
            How::Continue(_) => (Reason::Continued, true),
            How::Wake => (Reason::Continued, false),
        };
        let session = self.open_session(ctx, how).await?;
        let preset = session.state().latest::<Options>().and_then(|options| options.preset);
        let own = self.live.lock().clone();
        let familiar: Vec<_> = own.iter().chain(&self.parent).map(|live| live.parts.read().preset.clone()).collect();
        let generation = self.registry.presets.join(preset.as_deref(), &familiar).await?;
        ctx.scope().join(generation.scope());
        let preset = Arc::downgrade(&generation);
        *self.generation.lock() = Some(generation);

        let parts = Parts { cell: ctx.cell().clone(), session: session.clone(), scope: ctx.clone(), children, preset };
        let earlier = self.live.lock().clone().or_else(|| self.registry.orphans.adopt(&self.id));
        let live = match earlier {
            Some(live) => {
                *live.parts.write() = parts;
                *self.live.lock() = Some(live.clone());
                let mut above = std::iter::successors(Some(ctx.cell().clone()), Cell::parent);
                let crash =
                    above.find_map(|cell| Some(ActorRestarted::new(cell.path(), cell.status().fault?.to_string())));
                session.append_all(Durability::Buffered, crash.into_iter().map(Draft::from).collect()).await?;
                live
            }
            None => Live::new(self.parent.clone(), self.registry.stand_in(session.header()), parts, reason),
        };
        *self.live.lock() = Some(live.clone());
        if let Some(parent) = &self.parent {
            parent.children.lock().insert(self.id.clone(), Arc::downgrade(&live));
        }
        start_scope(ctx, &live).await?;
        if live.control.lock().reason == Reason::Continued {
            continue_work(&live, proceed);
        }
        driver::spawn(ctx, live.clone(), self.registry.clone());
        self.registry.live.insert(self.id.clone(), live.clone());
        live.control.lock().restoring = None;
        ctx.keep(StayBusy(live.clone()));
        Ok(live)
    }

    async fn open_session(&self, ctx: &Ctx, how: How) -> Result<Session, AgentError> {
        let sessions = ctx.await_service::<dyn Sessions>().await.map_err(Fault::from)?;
        let (mut wanted, mut records, mut repair) = (None, Vec::new(), false);
        let session = match how {
            How::Create(new) => {
                // Before the session exists, so that a wrong name leaves nothing behind.
                self.registry.presets.join(new.options.preset.as_deref(), &[]).await?;
                let session = self.create_session(ctx, &*sessions, &new).await?;
                (wanted, records) = (Some(new.options), new.records);
                session
            }
            How::Repair(given) => {
                (records, repair) = (given, true);
                sessions.open(ctx, &self.id).await?
            }
            How::Continue(given) => {
                records = given;
                sessions.open(ctx, &self.id).await?
            }
            How::Wake => sessions.open(ctx, &self.id).await?,
        };
        let mut events = Vec::new();
        if repair {
            events = close_turn(&session.state(), Ending::Interrupted);
            events.push(EndSeed::new(false).into());
        }
        // A session that dsh wrote has no options yet.
        if wanted.is_some() || session.state().events::<Options>().is_empty() {
            events.push(self.fill_in(ctx, wanted.unwrap_or_default(), &session).await?.into());
        }
        events.append(&mut records);
        session.append_all(Durability::Buffered, events).await?;
        Ok(session)
    }

    async fn create_session(&self, ctx: &Ctx, sessions: &dyn Sessions, new: &NewAgent) -> Result<Session, AgentError> {
        let mut header = Header::new(new.id.clone(), new.cwd.clone());
        header.parent_session = new.fork.as_ref().map(|(from, _)| from.clone());
        if let Some(parent) = &new.parent {
            header.parent_session = Some(parent.id().clone());
            header.origin = Some("subagent".into());
            header.delegation_depth = parent.header().delegation_depth + 1;
        }
        let Some((from, turn)) = &new.fork else { return Ok(sessions.create(ctx, header).await?) };
        header.is_seeded = true;
        sessions.fork(from, *turn, header).await?;
        Ok(sessions.open(ctx, &new.id).await?)
    }

    /// Pins what `options` leaves open, so that the agent stays the same when defaults change.
    async fn fill_in(&self, ctx: &Ctx, mut options: Options, session: &Session) -> Result<Options, Fault> {
        let inherited = session.state().latest::<Options>().or_else(|| Some(self.parent.as_ref()?.agent().options()));
        let inherited = inherited.unwrap_or_default();
        let last_used = session.state().prefix.as_ref().map(|prefix| {
            let mut model = CallConfig::new(&prefix.config.provider, &prefix.config.model);
            model.reasoning_effort.clone_from(&prefix.config.reasoning_effort);
            model
        });
        options.preset = options.preset.or(inherited.preset).or_else(|| Some(self.registry.presets.default.clone()));
        options.model = match options.model.or(inherited.model).or(last_used) {
            None => Some(ctx.await_service::<DefaultModel>().await?.config.clone()),
            chosen => chosen,
        };
        Ok(options)
    }
}

async fn start_scope(top: &Ctx, live: &Arc<Live>) -> Result<(), Fault> {
    let live = live.clone();
    let scope = top.supervisor("scope", move |ctx| {
        live.parts.write().scope = ctx.clone();
        let mut control = live.control.lock();
        let setup = Setup::new(live.agent(), control.reason);
        if control.reason == Reason::Created {
            control.reason = Reason::Continued;
        }
        async move {
            specialty::apply(&setup.agent)?;
            ctx.parallel(setup).await
        }
    });
    let status = scope.cell().wait_for(|status| status.state == State::Running || status.fault.is_some()).await;
    status.fault.map_or(Ok(()), |fault| Err(format!("a plugin could not set the agent up: {fault}").into()))
}

/// Wakes the agent if its log shows unfinished work; with `proceed`, also for a turn that was cut short.
pub(crate) fn continue_work(live: &Live, proceed: bool) {
    let (owed, has_work) = {
        let session = live.session();
        let state = session.state();
        (proceed && was_cut_short(&state), state.has_work())
    };
    live.control.lock().proceed |= owed;
    if owed || has_work {
        live.wake();
    }
}

fn was_cut_short(state: &session::State) -> bool {
    let unanswered = state.history.last().is_some_and(|node| node.message.role != Role::Assistant);
    unanswered && matches!(state.ending, Some(Ending::Error { .. } | Ending::Budget { .. } | Ending::Interrupted))
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let Some(live) = self.live.get_mut().take() else { return };
        self.registry.live.remove_if(&self.id, |_, other| Arc::ptr_eq(other, &live));
        if let Some(parent) = &self.parent {
            parent.children.lock().remove(&self.id);
        }
        // A child is brought back by its parent.
        let at_work = self.parent.is_none() && !live.activity.is_quiet() && !live.activity.is_closing();
        if at_work && self.registry.is_restarting() { self.registry.orphans.add(live) } else { live.retire() }
    }
}

/// Undone first as a life of the top cell ends, while the agent's work still holds it.
struct StayBusy(Arc<Live>);

impl Drop for StayBusy {
    fn drop(&mut self) {
        let Self(live) = self;
        if !live.activity.is_quiet() {
            live.control.lock().restoring = Some(live.activity.hold(Kind::Busy));
        }
    }
}
