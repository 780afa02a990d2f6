//! A loaded agent, as others see it: the address of its actor, and the snapshot which that actor publishes.
//!
//! Guards are reference counts, as actix's own addresses are. They are held outside the actor, so they still
//! count after it has restarted.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::{Notify, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use troupe_kernel::{Address, Cell, Ctx, Error, Reply, State};
use troupe_messages::agent::{Agent, AgentError, AgentHandle, Delivery, Guard, Reason};
use troupe_messages::content;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::Header;
use troupe_messages::records::Cause;
use troupe_messages::session::{Session, SessionError};

use super::{AgentActor, Environment, Message};
use crate::presets::Generation;

pub(super) const CELL_PREFIX: &str = "agent:";

/// The agents that are loaded, or are being loaded.
#[expect(clippy::disallowed_types, reason = "a directory of actors' addresses")]
pub(crate) type Table = dashmap::DashMap<SessionId, Entry>;

#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) handle: Arc<Handle>,
    pub(crate) cell: Cell,
}

/// The agent whose actor runs in `cell`, if one does.
pub(crate) fn id_of(cell: &Cell) -> Option<SessionId> {
    cell.name().strip_prefix(CELL_PREFIX).map(SessionId::from)
}

pub(crate) struct Handle {
    header: Header,
    parent: Option<Agent>,
    /// The same, unless the parent runs in another process.
    pub(super) local_parent: Option<Arc<Handle>>,
    table: Weak<Table>,
    runtime: tokio::runtime::Handle,
    /// Nothing until its session is first open.
    pub(super) snapshot: watch::Sender<Option<Snapshot>>,
    /// The guards that keep it from being quiet: its own, and those of the agents below.
    busy: TaskTracker,
    /// The guards that keep it loaded. Each loaded child holds one.
    pins: TaskTracker,
    /// Rung for each new pin.
    used: Notify,
    closed: CancellationToken,
}

/// What the agent's actor publishes.
pub(super) struct Snapshot {
    /// Another one, after a crash of an actor above the agent.
    pub(super) actor: Address<AgentActor>,
    pub(super) session: Session,
    pub(super) scope: Ctx,
    pub(super) children: Ctx,
    pub(super) preset: Weak<Generation>,
    pub(super) stage: Stage,
    /// What the next `agent/setup` says.
    pub(super) reason: Reason,
    /// It may have work, and has not found otherwise.
    pub(super) woken: bool,
    /// What `agent/status` last said.
    pub(super) running: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// Its first `agent/setup` is under way.
    Loading,
    Loaded,
    Unloading,
}

impl Handle {
    /// The handle of an agent that is yet to be loaded.
    pub(crate) fn new(
        header: Header,
        local_parent: Option<Arc<Self>>,
        external_parent: Option<Agent>,
        environment: &Environment,
    ) -> Arc<Self> {
        let handle = Self {
            header,
            parent: local_parent.as_ref().map(Self::agent).or(external_parent),
            local_parent,
            table: Arc::downgrade(&environment.table),
            runtime: environment.runtime.clone(),
            snapshot: watch::Sender::new(None),
            busy: TaskTracker::new(),
            pins: TaskTracker::new(),
            used: Notify::new(),
            closed: CancellationToken::new(),
        };
        // A tracker can only be waited for once it is closed. It still counts.
        handle.busy.close();
        handle.pins.close();
        Arc::new(handle)
    }

    pub(crate) fn agent(self: &Arc<Self>) -> Agent {
        Agent::new(self.clone())
    }

    /// Whether it has been set up, and has not been closed since.
    pub(crate) fn is_loaded(&self) -> bool {
        self.stage() == Stage::Loaded && !self.is_closed()
    }

    /// Waits for a load or a reload that is under way. False if the agent is closed instead.
    pub(crate) async fn wait_until_loaded(&self) -> bool {
        let has_actor = |snapshot: &Option<Snapshot>| {
            snapshot.as_ref().is_some_and(|it| it.stage != Stage::Loading && !it.actor.cell().status().state.is_final())
        };
        let mut snapshots = self.snapshot.subscribe();
        self.closed.run_until_cancelled(async { _ = snapshots.wait_for(has_actor).await }).await;
        !self.is_closed()
    }

    /// Whether it, or an agent above it, will not run again.
    pub(crate) fn is_closed(&self) -> bool {
        self.and_above().any(|handle| handle.stage() == Stage::Unloading || handle.closed.is_cancelled())
    }

    pub(crate) fn mark_closed(&self) {
        self.closed.cancel();
    }

    pub(super) fn close_on_drop(&self) -> DropGuard {
        self.closed.clone().drop_guard()
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.busy.is_empty()
    }

    pub(crate) fn is_in_turn(&self) -> bool {
        self.snapshot.borrow().as_ref().is_some_and(|snapshot| snapshot.running)
    }

    /// Whether its session has been opened. Only then do the methods of [`AgentHandle`] work.
    pub(crate) fn has_started(&self) -> bool {
        self.snapshot.borrow().is_some()
    }

    /// Goes on with a turn that an error, a budget or a repair ended before the model had answered.
    pub(crate) async fn continue_cut_turn(&self) -> Result<(), AgentError> {
        Ok(self.ask(Message::Continue).await.map_err(SessionError::from)?)
    }

    pub(super) fn reason(&self) -> Reason {
        self.view(|snapshot| snapshot.reason)
    }

    /// For the agent's actor alone.
    pub(super) fn publish(&self, change: impl FnOnce(&mut Snapshot)) {
        self.snapshot.send_if_modified(|snapshot| snapshot.as_mut().map(change).is_some());
    }

    /// Waits until nothing has held the agent for `limit`.
    pub(super) async fn unused_for(&self, limit: impl Fn() -> Duration) {
        loop {
            self.pins.wait().await;
            if tokio::time::timeout(limit(), self.used.notified()).await.is_err() {
                return;
            }
        }
    }

    /// The check is part of publishing its result. So whoever pins the agent, and then finds it loaded, keeps it so.
    pub(super) fn may_unload(&self) -> bool {
        self.publish(|snapshot| {
            if self.pins.is_empty() && self.used.notified().now_or_never().is_none() {
                snapshot.stage = Stage::Unloading;
            }
        });
        self.stage() == Stage::Unloading
    }

    pub(super) fn view<T>(&self, read: impl FnOnce(&Snapshot) -> T) -> T {
        read(self.snapshot.borrow().as_ref().expect("no handle is given out before its first snapshot"))
    }

    /// Queues a message now. If the actor goes down before it answers, the one that takes its place is asked.
    fn ask<T, M>(&self, message: M) -> impl Future<Output = Result<T, Error>> + Send + use<T, M>
    where
        T: Send,
        M: Fn(Reply<T>) -> Message + Clone + Send,
    {
        let mut answer = self.view(|snapshot| snapshot.actor.ask(message.clone()));
        let mut snapshots = self.snapshot.subscribe();
        let closed = self.closed.clone();
        async move {
            loop {
                let lost = match answer.await {
                    Err(lost @ Error::Gone { .. }) => lost,
                    answered => return answered,
                };
                let Some(Some(actor)) = closed.run_until_cancelled(running_actor(&mut snapshots)).await else {
                    return Err(lost);
                };
                answer = actor.ask(message.clone());
            }
        }
    }

    fn stage(&self) -> Stage {
        self.snapshot.borrow().as_ref().map_or(Stage::Loading, |snapshot| snapshot.stage)
    }

    fn and_above(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |handle| handle.local_parent.as_deref())
    }

    /// Its own cell or its scope's, if one of them is not running.
    fn cell_that_is_down(&self) -> Option<Cell> {
        let cells = self.view(|snapshot| [snapshot.actor.cell().clone(), snapshot.scope.cell().clone()]);
        cells.into_iter().find(|cell| cell.status().state != State::Running)
    }
}

/// Waits for a restart or a reload to end.
async fn running_actor(snapshots: &mut watch::Receiver<Option<Snapshot>>) -> Option<Address<AgentActor>> {
    loop {
        let actor = snapshots.borrow_and_update().as_ref()?.actor.clone();
        if actor.cell().wait_for(|status| status.state == State::Running).await.state == State::Running {
            return Some(actor);
        }
        snapshots.changed().await.ok()?;
    }
}

#[async_trait]
impl AgentHandle for Handle {
    fn header(&self) -> &Header {
        &self.header
    }

    fn session(&self) -> Session {
        self.view(|snapshot| snapshot.session.clone())
    }

    fn ctx(&self) -> Ctx {
        self.view(|snapshot| snapshot.scope.clone())
    }

    fn parent(&self) -> Option<&Agent> {
        self.parent.as_ref()
    }

    fn children(&self) -> Vec<Agent> {
        let Some(table) = self.table.upgrade() else { return Vec::new() };
        let cells = self.view(|snapshot| snapshot.children.cell().clone()).children();
        let children = cells.iter().filter_map(|cell| Some(table.get(&id_of(cell)?)?.handle.clone()));
        children.filter(|child| child.has_started()).map(|child| child.agent()).collect()
    }

    fn is_running(&self) -> bool {
        self.view(|snapshot| snapshot.running || snapshot.woken) && !self.closed.is_cancelled()
    }

    async fn send(&self, delivery: Delivery, message: content::Message) -> Result<MessageId, AgentError> {
        let _loaded = self.pin();
        let id = message.id.clone();
        match self.ask(move |reply| Message::Send { delivery, message: Box::new(message.clone()), reply }).await {
            Ok(Some(stored)) => Ok(stored.await.map(|_| id)?),
            Err(error) if !self.is_closed() => Err(SessionError::from(error).into()),
            _ => Err(AgentError::Closed(self.header.id.clone())),
        }
    }

    fn cancel(&self, cause: Cause) {
        // So that whoever cancels and then waits for quiet waits for the message too.
        let busy = self.busy();
        let handled = self.ask(move |reply| Message::Cancel(cause.clone(), reply));
        self.runtime.spawn(handled.map(|_| drop(busy)));
    }

    fn busy(&self) -> Guard {
        let tokens: Vec<_> = self.and_above().map(|handle| handle.busy.token()).collect();
        Guard::new(Box::new((tokens, self.pin())))
    }

    fn pin(&self) -> Guard {
        let token = self.pins.token();
        self.used.notify_one();
        Guard::new(Box::new(token))
    }

    async fn quiet(&self) {
        let mut snapshots = self.snapshot.subscribe();
        let quiet = async {
            loop {
                self.busy.wait().await;
                // A restart drops the guards of the work in the scope, and `agent/setup` takes them again.
                let Some(cell) = self.cell_that_is_down() else {
                    if self.is_quiet() {
                        return;
                    }
                    continue;
                };
                if cell.wait_for(|status| status.state == State::Running).await.state.is_final() {
                    let _ = snapshots.changed().await;
                }
            }
        };
        self.closed.run_until_cancelled(quiet).await;
    }

    async fn close(&self) {
        self.mark_closed();
        // The table has the cell of a reload before that has published a snapshot.
        let entry = self.table.upgrade().and_then(|table| Some(table.get(&self.header.id)?.clone()));
        if let Some(entry) = entry.filter(|entry| std::ptr::eq(&*entry.handle, self)) {
            entry.cell.stop().await;
        }
    }
}
