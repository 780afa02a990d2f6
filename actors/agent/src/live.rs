//! A loaded agent, as others see it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Cell, Ctx, State, Status};
use troupe_messages::agent::{Agent, AgentError, AgentHandle, Cancelled, Delivery, Guard, Reason};
use troupe_messages::content::Message;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::Header;
use troupe_messages::records::Cause;
use troupe_messages::session::{Durability, Session};

use crate::activity::{Activity, Hold, Kind};
use crate::inbox;

/// It outlives restarts of each of the agent's actors.
pub(crate) struct Live {
    header: Header,
    parent: Option<Agent>,
    pub(crate) parts: RwLock<Parts>,
    pub(crate) children: Mutex<HashMap<SessionId, Weak<Live>>>,
    pub(crate) activity: Arc<Activity>,
    pub(crate) control: Mutex<Control>,
    pub(crate) woken: Notify,
}

/// Replaced if the agent's top cell restarts, or an actor above it.
pub(crate) struct Parts {
    pub(crate) cell: Cell,
    pub(crate) session: Session,
    pub(crate) scope: Ctx,
    pub(crate) children: Ctx,
    pub(crate) preset: Weak<crate::presets::Generation>,
}

/// What the driver is told from outside.
pub(crate) struct Control {
    /// There may be new work. The driver lets go of `busy` only when this is false.
    pub(crate) pending: bool,
    pub(crate) busy: Option<Hold>,
    /// Stands in for the holds that a restart drops, until `agent/setup` has taken them again.
    pub(crate) restoring: Option<Hold>,
    /// Start a turn even without input, because the model is owed a reply.
    pub(crate) proceed: bool,
    pub(crate) running: bool,
    pub(crate) cancel: CancellationToken,
    pub(crate) cause: Option<Cause>,
    /// What the next `agent/setup` says.
    pub(crate) reason: Reason,
}

impl Live {
    pub(crate) fn new(parent: Option<Arc<Live>>, stand_in: Option<Agent>, parts: Parts, reason: Reason) -> Arc<Self> {
        let cancel = CancellationToken::new();
        let control = Control {
            pending: false,
            busy: None,
            restoring: None,
            proceed: false,
            running: false,
            cancel,
            cause: None,
            reason,
        };
        Arc::new(Self {
            header: parts.session.header().clone(),
            activity: Activity::new(parent.as_ref().map(|parent| parent.activity.clone())),
            parent: parent.as_ref().map(Live::agent).or(stand_in),
            parts: RwLock::new(parts),
            children: Mutex::default(),
            control: Mutex::new(control),
            woken: Notify::new(),
        })
    }

    pub(crate) fn agent(self: &Arc<Self>) -> Agent {
        Agent::new(Arc::new(Handle(self.clone())))
    }

    pub(crate) fn id(&self) -> &SessionId {
        &self.header.id
    }

    pub(crate) fn cell(&self) -> Cell {
        self.parts.read().cell.clone()
    }

    pub(crate) fn session(&self) -> Session {
        self.parts.read().session.clone()
    }

    /// Makes the driver look for work. The agent is busy from now until it has found none.
    pub(crate) fn wake(&self) {
        let mut control = self.control.lock();
        control.pending = true;
        control.busy.get_or_insert_with(|| self.activity.hold(Kind::Busy));
        self.woken.notify_one();
    }

    pub(crate) async fn close(&self) {
        self.activity.close();
        self.cell().stop().await;
    }

    /// It will not run again.
    pub(crate) fn retire(&self) {
        self.activity.close();
        let mut control = self.control.lock();
        (control.busy, control.restoring) = (None, None);
    }
}

struct Handle(Arc<Live>);

#[async_trait]
impl AgentHandle for Handle {
    fn header(&self) -> &Header {
        &self.0.header
    }

    fn session(&self) -> Session {
        self.0.session()
    }

    fn ctx(&self) -> Ctx {
        self.0.parts.read().scope.clone()
    }

    fn parent(&self) -> Option<&Agent> {
        self.0.parent.as_ref()
    }

    fn children(&self) -> Vec<Agent> {
        let children: Vec<_> = self.0.children.lock().values().filter_map(Weak::upgrade).collect();
        children.iter().map(Live::agent).collect()
    }

    fn is_running(&self) -> bool {
        let control = self.0.control.lock();
        control.running || control.pending
    }

    async fn send(&self, delivery: Delivery, message: Message) -> Result<MessageId, AgentError> {
        let hold = self.0.activity.hold(Kind::Pin);
        if !hold.in_time {
            return Err(AgentError::Closed(self.0.id().clone()));
        }
        let id = message.id.clone();
        let insert = Box::new(move |state: &_| inbox::insert(state, delivery, vec![message]).into_iter().collect());
        let stored = self.session().update(Durability::Synced, insert);
        // The turn need not wait for the disk: it syncs before it does anything that counts.
        if delivery != Delivery::Inject {
            self.0.wake();
        }
        stored.await?;
        Ok(id)
    }

    fn cancel(&self, cause: Cause) {
        {
            let mut control = self.0.control.lock();
            control.cause.get_or_insert(cause.clone());
            control.proceed = false;
            control.cancel.cancel();
        }
        drop(
            self.session().update(Durability::Buffered, Box::new(|state| inbox::remove(state, |queued| !queued.quiet))),
        );
        self.ctx().emit(Cancelled::new(self.0.agent(), cause));
        self.children().iter().for_each(|child| child.cancel(Cause::parent()));
    }

    fn busy(&self) -> Guard {
        Guard::new(Box::new(self.0.activity.hold(Kind::Busy)))
    }

    fn pin(&self) -> Guard {
        Guard::new(Box::new(self.0.activity.hold(Kind::Pin)))
    }

    async fn quiet(&self) {
        let running = |status: &Status| status.state == State::Running;
        loop {
            self.0.activity.quiet().await;
            // A restart drops the guards of the work in the scope, and `agent/setup` takes them again.
            let (top, scope) = (self.0.cell(), self.ctx().cell().clone());
            if self.0.activity.is_closing() || (running(&top.status()) && running(&scope.status())) {
                return;
            }
            top.wait_for(running).await;
            self.ctx().cell().wait_for(running).await;
            tokio::task::yield_now().await;
        }
    }

    async fn close(&self) {
        self.0.close().await;
    }
}
