//! The agents above a placed child, as its worker sees them. Policy, budgets, hooks and MCP servers
//! all go by an agent's lineage, so with these in place none of them need know of the fleet.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::{RwLock, RwLockReadGuard};
use troupe_kernel::{Ctx, Entry, Fault};
use troupe_messages::agent::{Agent, AgentError, AgentHandle, Delivery, Guard, Reason, Setup};
use troupe_messages::content::Message;
use troupe_messages::ids::{MessageId, Seq};
use troupe_messages::log::{Event, Header};
use troupe_messages::records::Cause;
use troupe_messages::session::{Durability, Session, SessionError, SessionLog, State, Update};

use super::Worker;
use crate::brief::{Ancestor, Brief};
use crate::link::Address;
use crate::task::Kind;

/// How the types of the records that bind an agent's children begin. A stand-in gets no others, or
/// plugins would take the real agent's work for lost, and end its jobs.
const SETTINGS: [&str; 7] =
    ["agent/options", "approval/policy", "budget/", "permission/", "plan/", "sandbox/", "working-directory/"];

/// `agent` and those above it, root first.
pub(super) fn lineage(agent: &Agent) -> Vec<Ancestor> {
    let describe = |agent: &Agent| {
        let session = agent.session();
        let state = session.state();
        let is_setting = |event: &&Event| SETTINGS.iter().any(|kind| event.kind.starts_with(kind));
        let settings = state.records.values().filter_map(|events| events.last()).filter(is_setting).cloned().collect();
        Ancestor { header: agent.header().clone(), own_from: state.own_from, settings }
    };
    let mut above: Vec<_> = std::iter::successors(Some(agent), |agent| agent.parent()).map(describe).collect();
    above.reverse();
    above
}

/// Makes the stand-ins of a brief, which `owner` owns, and gives the nearest. With a `checkout`, that
/// is their workspace here, or the child would lie outside it and be read-only.
pub(super) async fn build(
    owner: &Ctx,
    worker: &Arc<Worker>,
    brief: &Arc<Brief>,
    checkout: Option<&Path>,
) -> Result<Option<Agent>, Fault> {
    let mut parent = None;
    for Ancestor { header, own_from, settings } in &brief.above {
        let (mut header, mut state) = (header.clone(), State::default());
        checkout.inspect(|path| header.cwd = path.to_path_buf());
        state.own_from = *own_from;
        state.records = settings.iter().map(|event| (event.kind.to_string(), vec![event.clone()])).collect();
        let ctx = owner.in_scope(&owner.scope().child());
        ctx.register(Mark)?;
        let session = Session::new(Arc::new(Snapshot { header, state: RwLock::new(state) }));
        let agent =
            Agent::new(Arc::new(StandIn { session, ctx, parent, worker: worker.clone(), brief: brief.clone() }));
        // Children inherit hooks and MCP servers from what this registers.
        agent.ctx().parallel(Setup::new(agent.clone(), Reason::Repaired)).await?;
        parent = Some(agent);
    }
    Ok(parent)
}

pub(super) fn is_stand_in(agent: &Agent) -> bool {
    !agent.ctx().entries::<Mark>().is_empty()
}

struct Mark;

impl Entry for Mark {
    fn name(&self) -> &str {
        "stand-in"
    }
}

struct StandIn {
    session: Session,
    ctx: Ctx,
    parent: Option<Agent>,
    worker: Arc<Worker>,
    brief: Arc<Brief>,
}

#[async_trait]
impl AgentHandle for StandIn {
    fn header(&self) -> &Header {
        self.session.header()
    }

    fn session(&self) -> Session {
        self.session.clone()
    }

    fn ctx(&self) -> Ctx {
        self.ctx.clone()
    }

    fn parent(&self) -> Option<&Agent> {
        self.parent.as_ref()
    }

    fn children(&self) -> Vec<Agent> {
        Vec::new()
    }

    fn is_local(&self) -> bool {
        false
    }

    fn is_running(&self) -> bool {
        false
    }

    async fn send(&self, delivery: Delivery, message: Message) -> Result<MessageId, AgentError> {
        // The rest is what plugins tell an agent of its own past, which the real one has heard.
        if delivery == Delivery::Steer {
            let (to, id) = (Address::of(self.header()), message.id.to_string());
            self.worker.post(&to, &self.brief, id, Kind::Steer, Some(&message)).await?;
        }
        Ok(message.id)
    }

    fn cancel(&self, _: Cause) {}

    fn busy(&self) -> Guard {
        Guard::new(Box::new(()))
    }

    fn pin(&self) -> Guard {
        self.busy()
    }

    /// The real one is busy for as long as its child runs.
    async fn quiet(&self) {
        std::future::pending().await
    }

    async fn close(&self) {}
}

/// The log has one writer, and that is the real agent's worker.
struct Snapshot {
    header: Header,
    state: RwLock<State>,
}

impl SessionLog for Snapshot {
    fn header(&self) -> &Header {
        &self.header
    }

    fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    /// `update` still runs, since its caller may wait for what it decides.
    fn update(&self, _: Durability, update: Update) -> BoxFuture<'static, Result<Seq, SessionError>> {
        drop(update(&self.state()));
        std::future::ready(Ok(0)).boxed()
    }
}
