//! The `agent` row, and the `agents` service: a handle on the [`AgentDirectory`] and its table.
//!
//! ```text
//! agent
//! ├─ agents           the pool of the agents that no other owns
//! ├─ presets
//! ├─ directory
//! └─ preset:<name>    the rows of each mounted preset
//! ```

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::oneshot;
use troupe_kernel::{Address, Cell, Ctx, Fault, OnLimit, Plugin, Restarted, Spec, Stopping, Strategy};
use troupe_messages::agent::{
    Agent, AgentError, AgentHandle, Agents, Delivery, ExternalParent, Guard, NewAgent, Resume,
};
use troupe_messages::content::Message;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::{Draft, Header};
use troupe_messages::records::ActorRestarted;
use troupe_messages::session::{Durability, SessionError, Sessions};

use crate::agent::{Entry, Environment, Handle, How, Load, Table, id_of};
use crate::directory::{self, AgentDirectory};
use crate::presets::{self, Presets};

/// How often a send is tried when the agent unloads or its session restarts just then.
const SEND_ATTEMPTS: usize = 4;

/// Owns every agent. It injects nothing, so that no other plugin's restart unloads them.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct AgentRegistry {
    /// The preset of an agent that names none.
    default_preset: String,
    /// How long an idle agent stays loaded; a tenth of that while over 1,000 agents are.
    idle_unload_ms: u64,
    /// How often an agent restarts at one step before that turn fails and its input is set aside.
    max_restarts: u32,
    /// Crashes further apart than this do not add up.
    restart_window_ms: u64,
    #[serde(skip)]
    table: Arc<Table>,
}

impl Default for AgentRegistry {
    fn default() -> Self {
        Self {
            default_preset: "standard".into(),
            idle_unload_ms: 15_000,
            max_restarts: 3,
            restart_window_ms: 10_000,
            table: Arc::default(),
        }
    }
}

impl Plugin for AgentRegistry {
    const NAME: &'static str = "agent";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let pool = Spec::new("agents").strategy(Strategy::Pool).on_limit(OnLimit::Persist);
        let environment = Arc::new(Environment {
            pool: ctx.supervisor(pool, |_| async { Ok(()) }),
            presets: Presets::spawn(&ctx),
            runtime: tokio::runtime::Handle::current(),
            table: self.table.clone(),
            default_preset: self.default_preset,
            idle_unload: Duration::from_millis(self.idle_unload_ms),
            max_restarts: self.max_restarts,
            restart_window: Duration::from_millis(self.restart_window_ms),
        });
        let directory = AgentDirectory::spawn(&ctx, environment.clone());
        close_agents_after(ctx.cell().clone(), self.table.clone());
        ctx.on(move |restarted: &Restarted| log_restart(&self.table, restarted));
        let pool = environment.pool.cell().clone();
        ctx.on_parallel(move |_: Arc<Stopping>| {
            let pool = pool.clone();
            async move { pool.stop().map(Ok).await }
        });
        Ok(ctx.provide::<dyn Agents>(Arc::new(Service { environment, directory }))?)
    }
}

/// Once the row has ended for good nobody will load its agents again, so whoever waits for one must stop waiting.
/// This is no effect of the row's cell, since it must outlast that.
fn close_agents_after(row: Cell, table: Arc<Table>) {
    struct CloseAll(Arc<Table>);

    impl Drop for CloseAll {
        fn drop(&mut self) {
            self.0.retain(|_, entry| {
                let has_ended = entry.cell.status().state.is_final();
                if has_ended {
                    entry.handle.mark_closed();
                }
                !has_ended
            });
        }
    }

    let close_all = CloseAll(table);
    tokio::spawn(async move {
        row.finished().await;
        drop(close_all);
    });
}

/// Logs a restart in the agent whose actor it was, or for a shared actor in all that are in a turn.
fn log_restart(table: &Table, restarted: &Restarted) {
    let record = ActorRestarted::new(restarted.cell.path(), restarted.cause.to_string());
    let mut cells = std::iter::successors(Some(restarted.cell.clone()), Cell::parent);
    let log = |entry: &Entry| drop(entry.handle.session().append(record.clone()));
    let Some(id) = cells.find_map(|cell| id_of(&cell)) else {
        return table.iter().filter(|entry| entry.handle.is_in_turn()).for_each(|entry| log(&entry));
    };
    // An agent logs the restart of its own cell, once its session is open again.
    if let Some(entry) = table.get(&id).filter(|entry| entry.cell != restarted.cell && entry.handle.has_started()) {
        log(&entry);
    }
}

struct Service {
    environment: Arc<Environment>,
    directory: Address<AgentDirectory>,
}

/// An agent that stays loaded while its finder needs it.
struct Pinned {
    handle: Arc<Handle>,
    _pin: Guard,
}

impl Pinned {
    fn new(handle: Arc<Handle>) -> Self {
        Self { _pin: handle.pin(), handle }
    }
}

enum Opened {
    Loaded(Pinned),
    /// It was loaded already, so this load is unused.
    Found(Pinned, Load),
}

impl Service {
    /// The agent, if it is loaded. A load or an unload that is under way is waited for.
    async fn find(&self, id: &SessionId) -> Option<Pinned> {
        let Entry { handle, cell } = self.environment.table.get(id)?.clone();
        let agent = Pinned::new(handle);
        if agent.handle.wait_until_loaded().await {
            return Some(agent);
        }
        cell.finished().await;
        None
    }

    /// Loads an agent, unless it is loaded. `new` is the header of one that is to be made.
    /// The load goes on even if the caller stops waiting.
    async fn open(&self, id: &SessionId, new: Option<&Header>, mut load: Load) -> Result<Opened, AgentError> {
        loop {
            if let Some(agent) = self.find(id).await {
                return Ok(Opened::Found(agent, load));
            }
            let (agent, _parent) = Box::pin(self.new_handle(id, new)).await?;
            let (loader, mut failure) = oneshot::channel();
            let start = |reply| directory::Message::Start { handle: agent.handle.clone(), load, loader, reply };
            match self.directory.ask(start).await.map_err(Fault::from)? {
                Err(unused) => load = unused,
                Ok(_) if agent.handle.wait_until_loaded().await => return Ok(Opened::Loaded(agent)),
                Ok(cell) => {
                    cell.finished().await; // So that its session is free again.
                    return Err(failure.try_recv().unwrap_or_else(|_| AgentError::Closed(id.clone())));
                }
            }
        }
    }

    /// A handle for an agent to be loaded, and its parent, which is loaded first.
    async fn new_handle(&self, id: &SessionId, new: Option<&Header>) -> Result<(Pinned, Option<Pinned>), AgentError> {
        let ctx = &self.environment.pool;
        let sessions = ctx.await_service::<dyn Sessions>().await.map_err(Fault::from)?;
        let header = match new {
            Some(header) => header.clone(),
            None => sessions.header(id).await?,
        };
        let external = ctx.entries::<ExternalParent>().named(id.as_str()).map(|external| external.parent.clone());
        let parent = match header.owner().filter(|_| external.is_none()) {
            None => None,
            // Depths fall towards the root, so a log cannot lead this round in a circle.
            Some(owner)
                if new.is_some() || sessions.header(owner).await?.delegation_depth < header.delegation_depth =>
            {
                Some(self.wake_pinned(owner).await?)
            }
            Some(owner) => return Err(AgentError::Refused(format!("session {owner} cannot own session {id}"))),
        };
        let local = parent.as_ref().map(|parent| parent.handle.clone());
        Ok((Pinned::new(Handle::new(header, local, external, &self.environment)), parent))
    }

    fn wake_pinned<'a>(&'a self, id: &'a SessionId) -> futures::future::BoxFuture<'a, Result<Pinned, AgentError>> {
        Box::pin(async move {
            let (Opened::Loaded(agent) | Opened::Found(agent, _)) = self.open(id, None, Load::wake()).await?;
            Ok(agent)
        })
    }
}

#[async_trait]
impl Agents for Service {
    async fn create(&self, new: NewAgent) -> Result<Agent, AgentError> {
        let mut header = Header::new(new.id.clone(), new.cwd);
        if let Some((from, _)) = &new.fork {
            header.parent_session = Some(from.clone());
            header.is_seeded = true;
        }
        if let Some(parent) = &new.parent {
            header.parent_session = Some(parent.id().clone());
            header.origin = Some("subagent".into());
            header.delegation_depth = parent.header().delegation_depth + 1;
        }
        let load = Load { how: How::Create { options: Box::new(new.options), fork: new.fork }, records: new.records };
        match self.open(&new.id, Some(&header), load).await? {
            Opened::Loaded(agent) => Ok(agent.handle.agent()),
            Opened::Found(..) => Err(AgentError::AlreadyOpen(new.id)),
        }
    }

    async fn resume(&self, id: &SessionId, resume: Resume, records: Vec<Draft>) -> Result<Agent, AgentError> {
        let continues = resume == Resume::Continue;
        let mut load = Load { how: if continues { How::Continue } else { How::Repair }, records };
        let agent = loop {
            match self.open(id, None, load).await? {
                Opened::Loaded(agent) => break agent,
                Opened::Found(..) if !continues => return Err(AgentError::AlreadyOpen(id.clone())),
                Opened::Found(agent, unused) if agent.handle.is_quiet() => {
                    agent.handle.close().await; // Plugins pick their unfinished work up at `agent/setup`.
                    load = unused;
                }
                Opened::Found(agent, unused) => {
                    agent.handle.session().append_all(Durability::Synced, unused.records).await?;
                    break agent;
                }
            }
        };
        if continues {
            agent.handle.continue_cut_turn().await?;
        }
        Ok(agent.handle.agent())
    }

    async fn wake(&self, id: &SessionId) -> Result<Agent, AgentError> {
        Ok(self.wake_pinned(id).await?.handle.agent())
    }

    async fn send(&self, id: &SessionId, delivery: Delivery, message: Message) -> Result<MessageId, AgentError> {
        // The message keeps its id, so a repeat cannot deliver it twice.
        for _ in 1..SEND_ATTEMPTS {
            match self.wake_pinned(id).await?.handle.send(delivery, message.clone()).await {
                Err(AgentError::Closed(_) | AgentError::Session(SessionError::Gone(_))) => {}
                sent => return sent,
            }
        }
        self.wake_pinned(id).await?.handle.send(delivery, message).await
    }

    fn get(&self, id: &SessionId) -> Option<Agent> {
        self.environment.table.get(id).filter(|entry| entry.handle.is_loaded()).map(|entry| entry.handle.agent())
    }

    fn loaded(&self) -> Vec<Agent> {
        let entries = self.environment.table.iter();
        entries.filter(|entry| entry.handle.is_loaded()).map(|entry| entry.handle.agent()).collect()
    }

    async fn switch_preset(&self, id: &SessionId, preset: &str) -> Result<Agent, AgentError> {
        presets::join(&self.environment.presets, preset, &[]).await?;
        let agent = self.wake(id).await?;
        // Another preset may lack the tools that the history has called.
        if agent.is_running() || !agent.session().state().history.is_empty() {
            let reason =
                format!("agent {id} has already begun, so its preset is fixed; start a new session with `{preset}`");
            return Err(AgentError::Refused(reason));
        }
        let mut options = agent.options();
        options.preset = Some(preset.to_owned());
        agent.session().commit(options).await?;
        agent.close().await;
        self.wake(id).await
    }
}
