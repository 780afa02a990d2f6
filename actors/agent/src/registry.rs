//! The `agents` service: which agents are loaded, and loading those that are not.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use dashmap::DashMap;
use futures::FutureExt;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::OwnedMutexGuard;
use troupe_kernel::{Cell, Ctx, Fault, OnLimit, Plugin, Restarted, Spec, State, Stopping, Strategy};
use troupe_messages::agent::{Agent, AgentError, Agents, Delivery, ExternalParent, NewAgent, Resume};
use troupe_messages::content::Message;
use troupe_messages::host::Reloaded;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::{Draft, Header};
use troupe_messages::records::ActorRestarted;
use troupe_messages::session::{Durability, SessionError, Sessions};

use crate::activity::{Hold, Kind};
use crate::driver::Limits;
use crate::live::Live;
use crate::load::{CELL_PREFIX, How, continue_work, load};
use crate::orphans::Orphans;
use crate::presets::Presets;

/// How often a send is repeated when the agent unloads or its session restarts just then.
const SEND_ATTEMPTS: usize = 4;
/// With more agents than this loaded, idle ones stay a tenth as long.
const CROWD: usize = 1000;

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
    /// Shared by this plugin's lives.
    #[serde(skip)]
    orphans: Arc<Orphans>,
}

impl Default for AgentRegistry {
    fn default() -> Self {
        Self {
            default_preset: "standard".into(),
            idle_unload_ms: 15_000,
            max_restarts: 3,
            restart_window_ms: 10_000,
            orphans: Arc::default(),
        }
    }
}

impl Plugin for AgentRegistry {
    const NAME: &'static str = "agent";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        self.orphans.retire_with(ctx.cell());
        let registry = Arc::new_cyclic(|registry: &Weak<Registry>| {
            let registry = registry.clone();
            let spec = Spec::new("agents").strategy(Strategy::Pool).on_limit(OnLimit::Persist);
            Registry {
                pool: ctx.supervisor(spec, move |_| {
                    registry.upgrade().into_iter().for_each(revive);
                    async { Ok(()) }
                }),
                presets: Presets::new(ctx.clone(), self.default_preset),
                ctx: ctx.clone(),
                idle: Duration::from_millis(self.idle_unload_ms),
                limits: Limits {
                    max_restarts: self.max_restarts,
                    restart_window: Duration::from_millis(self.restart_window_ms),
                },
                live: DashMap::new(),
                loading: DashMap::new(),
                orphans: self.orphans,
                stopping: AtomicBool::new(false),
            }
        });
        let listener = registry.clone();
        ctx.on(move |restarted: &Restarted| listener.log_restart(restarted));
        let listener = registry.clone();
        ctx.on_parallel(move |_: Arc<Reloaded>| {
            let registry = listener.clone();
            async move { registry.presets.renew().await }
        });
        let listener = registry.clone();
        ctx.on_parallel(move |_: Arc<Stopping>| {
            listener.stopping.store(true, Ordering::Relaxed);
            let pool = listener.pool.cell().clone();
            async move { pool.stop().map(Ok).await }
        });
        Ok(ctx.provide::<dyn Agents>(Arc::new(Service(registry)))?)
    }
}

pub(crate) struct Registry {
    pub(crate) ctx: Ctx,
    pub(crate) pool: Ctx,
    pub(crate) presets: Presets,
    idle: Duration,
    pub(crate) limits: Limits,
    pub(crate) live: DashMap<SessionId, Arc<Live>>,
    loading: DashMap<SessionId, Arc<tokio::sync::Mutex<()>>>,
    pub(crate) orphans: Arc<Orphans>,
    stopping: AtomicBool,
}

/// The sole right to load one id.
pub(crate) struct Exclusive {
    registry: Arc<Registry>,
    id: SessionId,
    guard: Option<OwnedMutexGuard<()>>,
}

impl Exclusive {
    pub(crate) fn id(&self) -> &SessionId {
        &self.id
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        self.guard = None;
        self.registry.loading.remove_if(&self.id, |_, lock| Arc::strong_count(lock) == 1);
    }
}

/// A loaded agent, kept loaded while its finder needs it.
type Found = (Arc<Live>, Hold);

fn revive(registry: Arc<Registry>) {
    for id in registry.orphans.ids() {
        let registry = registry.clone();
        registry.pool.clone().detach(async move {
            if let Err(error) = registry.wake(&id).await {
                tracing::error!("agent {id} could not be continued: {error}");
                registry.orphans.adopt(&id).inspect(|live| live.retire());
            }
        });
    }
}

impl Registry {
    /// Whether agents are being taken down by a crash above them.
    pub(crate) fn is_restarting(&self) -> bool {
        let is_down = |ctx: &Ctx| ctx.cell().status().state != State::Running;
        !self.stopping.load(Ordering::Relaxed) && (is_down(&self.pool) || is_down(&self.ctx))
    }

    /// How long an agent that goes idle now stays loaded.
    pub(crate) fn idle_limit(&self) -> Duration {
        if self.live.len() > CROWD { self.idle / 10 } else { self.idle }
    }

    fn find(&self, id: &SessionId) -> Option<Found> {
        let live = self.live.get(id)?.clone();
        let hold = live.activity.hold(Kind::Pin);
        hold.in_time.then_some((live, hold))
    }

    /// Takes the right to load `id`, once an agent by that id that is unloading has gone.
    async fn exclusive(self: &Arc<Self>, id: &SessionId) -> Result<(Exclusive, Option<Found>), AgentError> {
        let mut exclusive = Exclusive { registry: self.clone(), id: id.clone(), guard: None };
        let lock = self.loading.entry(id.clone()).or_default().clone();
        exclusive.guard = Some(lock.lock_owned().await);
        if self.stopping.load(Ordering::Relaxed) {
            return Err(AgentError::Closed(id.clone()));
        }
        let found = self.find(id);
        let unloading = self.live.get(id).filter(|_| found.is_none()).map(|live| live.cell());
        if let Some(cell) = unloading {
            cell.finished().await;
        }
        Ok((exclusive, found))
    }

    fn wake<'a>(self: &'a Arc<Self>, id: &'a SessionId) -> BoxFuture<'a, Result<Arc<Live>, AgentError>> {
        Box::pin(async move {
            if let Some((live, _)) = self.find(id) {
                return Ok(live);
            }
            match self.exclusive(id).await? {
                (_, Some((live, _))) => Ok(live),
                (exclusive, None) => self.load_stored(exclusive, How::Wake).await,
            }
        })
    }

    async fn load_stored(self: &Arc<Self>, exclusive: Exclusive, how: How) -> Result<Arc<Live>, AgentError> {
        let sessions = self.ctx.await_service::<dyn Sessions>().await.map_err(Fault::from)?;
        let header = sessions.header(exclusive.id()).await?;
        let parent = match header.owner() {
            _ if self.stand_in(&header).is_some() => None,
            // Depths fall towards the root, so a log cannot lead this round in a circle.
            Some(owner) if sessions.header(owner).await?.delegation_depth < header.delegation_depth => {
                Some(self.wake(owner).await?)
            }
            Some(owner) => {
                return Err(AgentError::Refused(format!("session {owner} cannot own session {}", header.id)));
            }
            None => None,
        };
        let _parent_stays = parent.as_ref().map(|parent| parent.activity.hold(Kind::Pin));
        load(self, exclusive, parent, how).await
    }

    /// What takes the place of a parent that is on another worker, and so must not be loaded here.
    pub(crate) fn stand_in(&self, child: &Header) -> Option<Agent> {
        child.owner()?;
        self.ctx.entries::<ExternalParent>().named(child.id.as_str()).map(|external| external.parent.clone())
    }

    /// Logs a restart in the agent whose actor it was, or for a shared actor in all that are at work.
    fn log_restart(&self, restarted: &Restarted) {
        let record = ActorRestarted::new(restarted.cell.path(), restarted.cause.to_string());
        let mut above = std::iter::successors(Some(restarted.cell.clone()), Cell::parent);
        let affected: Vec<_> = match above.find_map(|cell| cell.name().strip_prefix(CELL_PREFIX).map(SessionId::from)) {
            // An agent's top cell logs its own restart, once its session is open again.
            Some(id) => self
                .live
                .get(&id)
                .map(|live| live.clone())
                .into_iter()
                .filter(|live| live.cell() != restarted.cell)
                .collect(),
            None => self
                .live
                .iter()
                .map(|live| live.clone())
                .collect::<Vec<_>>()
                .into_iter()
                .filter(|live| live.control.lock().running)
                .collect(),
        };
        affected.iter().for_each(|live| drop(live.session().append(record.clone())));
    }
}

struct Service(Arc<Registry>);

#[async_trait]
impl Agents for Service {
    async fn create(&self, new: NewAgent) -> Result<Agent, AgentError> {
        let (exclusive, None) = self.0.exclusive(&new.id).await? else { return Err(AgentError::AlreadyOpen(new.id)) };
        let parent = match &new.parent {
            Some(parent) => Some(self.0.wake(parent.id()).await?),
            None => None,
        };
        Ok(load(&self.0, exclusive, parent, How::Create(Box::new(new))).await?.agent())
    }

    async fn resume(&self, id: &SessionId, how: Resume, records: Vec<Draft>) -> Result<Agent, AgentError> {
        let (exclusive, found) = self.0.exclusive(id).await?;
        let how = match (how, found) {
            (Resume::Continue, None) => How::Continue(records),
            (Resume::Continue, Some((live, _))) if live.activity.is_quiet() => {
                live.close().await; // Plugins pick their unfinished work up at `agent/setup`.
                How::Continue(records)
            }
            (Resume::Continue, Some((live, _hold))) => {
                live.session().append_all(Durability::Synced, records).await?;
                continue_work(&live, true);
                return Ok(live.agent());
            }
            (_, None) => How::Repair(records),
            (_, Some(_)) => return Err(AgentError::AlreadyOpen(id.clone())),
        };
        Ok(self.0.load_stored(exclusive, how).await?.agent())
    }

    async fn wake(&self, id: &SessionId) -> Result<Agent, AgentError> {
        Ok(self.0.wake(id).await?.agent())
    }

    async fn send(&self, id: &SessionId, delivery: Delivery, message: Message) -> Result<MessageId, AgentError> {
        // The message keeps its id, so a repeat cannot deliver it twice.
        for _ in 1..SEND_ATTEMPTS {
            match self.wake(id).await?.send(delivery, message.clone()).await {
                Err(AgentError::Closed(_) | AgentError::Session(SessionError::Gone(_))) => {}
                sent => return sent,
            }
        }
        self.wake(id).await?.send(delivery, message).await
    }

    fn get(&self, id: &SessionId) -> Option<Agent> {
        let live = self.0.live.get(id).map(|live| live.clone()).or_else(|| self.0.orphans.get(id));
        live.filter(|live| !live.activity.is_closing()).map(|live| live.agent())
    }

    fn loaded(&self) -> Vec<Agent> {
        self.0.live.iter().map(|live| live.agent()).collect()
    }

    async fn switch_preset(&self, id: &SessionId, preset: &str) -> Result<Agent, AgentError> {
        self.0.presets.join(Some(preset), &[]).await?;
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
