//! A session that Temporal has given this worker: taking it over, and all that its agent needs in
//! order to load.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, describe};
use troupe_messages::agent::{Agent, AgentError};
use troupe_messages::ids::SessionId;
use troupe_messages::policy::Verdict;
use troupe_messages::session::{SessionError, Sessions};
use troupe_messages::store::Store;

use super::intake::Token;
use super::slots::Seat;
use super::stay::Stay;
use super::{Worker, stand_in};
use crate::Lasting;
use crate::brief::{Brief, Handled, Taken};
use crate::git::Checkout;
use crate::task::{Letter, Ran, Task};

/// How long a session waits for a slot here before it goes back to the queue.
const SLOT_PATIENCE: Duration = Duration::from_secs(1);
/// How often a workspace that no worker has had yet is tried for.
const WORKSPACE_ATTEMPTS: u32 = 6;

/// What Temporal handed out.
pub(super) struct Attempt {
    pub(super) task: Task,
    pub(super) number: u32,
    pub(super) letters: BoxStream<'static, Vec<Letter>>,
    pub(super) token: Arc<Token>,
}

/// What the worker's listeners know of the stay.
pub(super) struct Tenancy {
    pub(super) id: SessionId,
    pub(super) evicted: CancellationToken,
    /// Fires when its agents are to stop after their steps, so that it can move.
    pub(super) leaving: CancellationToken,
    pub(super) answers: Mutex<HashMap<String, oneshot::Sender<Verdict>>>,
    brief: Arc<Brief>,
    parent: OnceLock<Agent>,
    checkout: OnceLock<Arc<Checkout>>,
    slots: Arc<Semaphore>,
    /// Each of its agents that holds a slot holds a receiver.
    pub(super) at_work: watch::Sender<()>,
    /// Fires once the letters that came before the worker have been read, since one may be a cancel.
    pub(super) begun: CancellationToken,
    ended: CancellationToken,
}

impl Tenancy {
    pub(super) fn brief(&self) -> &Brief {
        &self.brief
    }

    pub(super) fn parent(&self) -> Option<Agent> {
        self.parent.get().cloned()
    }

    pub(super) fn checkout(&self) -> Option<&Arc<Checkout>> {
        self.checkout.get()
    }

    /// The agent's seat, once work may begin.
    pub(super) async fn seat(&self, agent: &Agent) -> Arc<Seat> {
        self.begun.cancelled().await;
        self.seat_now(agent)
    }

    pub(super) fn seat_now(&self, agent: &Agent) -> Arc<Seat> {
        Seat::get_or_make(agent, &self.slots, &self.at_work)
    }

    /// Waits until an earlier attempt on this worker has left, and takes its place for the life of `ctx`.
    async fn enter(self: &Arc<Self>, ctx: &Ctx, worker: &Arc<Worker>, token: &Token) -> Result<(), Fault> {
        loop {
            // The last wait before the takeover. A worker that was frozen or cut off must oust nobody.
            if !token.beat().await {
                return Err(lost());
            }
            let present = worker.hosted.lock().entry(self.id.clone()).or_insert_with(|| self.clone()).clone();
            if Arc::ptr_eq(&present, self) {
                break;
            }
            present.evicted.cancel();
            present.ended.cancelled().await;
        }
        let (worker, this) = (worker.clone(), self.clone());
        ctx.defer(async move {
            worker.hosted.lock().remove(&this.id);
            this.ended.cancel();
        });
        Ok(())
    }
}

/// The whole stay. `seated` is told when it has a slot.
pub(super) async fn host(
    ctx: Ctx,
    worker: Arc<Worker>,
    mut attempt: Attempt,
    seated: oneshot::Sender<()>,
) -> Result<Ran, Fault> {
    let moved = Ran { moved: true, ..Ran::default() };
    // The slot that was free when the worker polled may have gone to an agent that was waiting.
    let Ok(slot) = tokio::time::timeout(SLOT_PATIENCE, worker.slots.clone().acquire_owned()).await else {
        return Ok(moved);
    };
    let (slot, _) = (slot?, seated.send(()));
    let prepare = async {
        let (tenancy, first) = tokio::join!(
            prepare(&ctx, &worker, &attempt.task.session, &attempt.token, attempt.number),
            attempt.letters.next()
        );
        Ok::<_, Fault>((tenancy?, first.unwrap_or_default()))
    };
    let ((tenancy, handled), first) = tokio::select! {
        biased;
        () = attempt.token.evicted.cancelled() => return Err(lost()),
        () = worker.draining.cancelled() => return Ok(moved),
        prepared = prepare => prepared?,
    };
    let unread = attempt.task.letters.drain(..).chain(first).collect();
    // Never cut short, as the agent would load all the same and have nobody to close it.
    let stay = Stay::begin(&ctx, worker.clone(), tenancy.clone(), handled, unread).await?;
    drop(stay.agent.session().append(Taken { worker: worker.name.clone(), attempt: attempt.number }));
    tenancy.seat_now(&stay.agent).offer(slot, || stay.agent.session().state().has_work());
    tenancy.evicted.run_until_cancelled(stay.run(attempt)).await.unwrap_or_else(|| Err(lost()))
}

fn lost() -> Fault {
    "Temporal has given it to another attempt".into()
}

/// All that comes before the agent is loaded. Also gives the ids of the letters that its log has.
async fn prepare(
    ctx: &Ctx,
    worker: &Arc<Worker>,
    id: &SessionId,
    token: &Token,
    attempt: u32,
) -> Result<(Arc<Tenancy>, HashSet<String>), Fault> {
    let tenancy = Arc::new(Tenancy {
        brief: Arc::new(worker.desk.read(&Brief::key(id)).await?.unwrap_or_default()),
        id: id.clone(),
        evicted: token.evicted.clone(),
        leaving: worker.draining.child_token(),
        answers: Mutex::default(),
        parent: OnceLock::new(),
        checkout: OnceLock::new(),
        slots: worker.slots.clone(),
        at_work: watch::Sender::default(),
        begun: CancellationToken::new(),
        ended: CancellationToken::new(),
    });
    let (store, sessions) = (ctx.await_service::<dyn Store>().await?, ctx.await_service::<dyn Sessions>().await?);
    tenancy.enter(ctx, worker, token).await?;
    store.take_over(id).await.map_err(|error| classify(error.into()))?;
    let (header, state) =
        tokio::try_join!(sessions.header(id), sessions.inspect(id, None)).map_err(|error| classify(error.into()))?;

    if let Err(fault) = find_workspace(ctx, worker, &tenancy, &header.cwd).await {
        // It may be this worker's trouble, or this moment's. If it has never worked, it is likely a mistake.
        let is_mistake = attempt >= WORKSPACE_ATTEMPTS && state.events::<Taken>().is_empty();
        return Err(if is_mistake { Lasting(describe(&*fault)).into() } else { fault });
    }
    let checkout = tenancy.checkout().map(|_| &*header.cwd);
    match stand_in::build(ctx, worker, &tenancy.brief, checkout).await? {
        Some(parent) => _ = tenancy.parent.set(parent),
        None if header.owner().is_some() => return Err(Lasting(format!("no parent has placed subagent {id}")).into()),
        None => {}
    }
    // Its own requests, or those of children beside it, may have been open when its last worker died.
    if ["approval/asked", "subagent/catalog"].iter().any(|kind| state.records.contains_key(*kind)) {
        let (root, id) = (tenancy.brief.above.first().map_or(id, |root| &root.header.id), id.clone());
        worker.amend_asks(root, move |asks| asks.retain(|ask| ask.session != id)).await?;
    }
    Ok((tenancy, state.own::<Handled>().map(|handled| handled.id).collect()))
}

async fn find_workspace(ctx: &Ctx, worker: &Worker, tenancy: &Tenancy, path: &Path) -> Result<(), Fault> {
    if let Some(source) = &tenancy.brief.git {
        let checkout = Checkout::make(ctx, source.clone(), path).await?;
        tenancy.checkout.get_or_init(|| Arc::new(checkout));
    } else if !tokio::fs::try_exists(path).await? {
        let (path, name, remedy) = (path.display(), &worker.name, "mount it on every worker, or submit with --git");
        return Err(format!("the workspace {path} does not exist on worker {name}; {remedy}").into());
    }
    Ok(())
}

/// Tells the failures that no other worker would be spared.
pub(super) fn classify(error: AgentError) -> Fault {
    match error {
        AgentError::Session(SessionError::NotFound(id)) => {
            Lasting(format!("a worker's store has no session {id}; give all of a queue's workers one database")).into()
        }
        AgentError::Refused(_) | AgentError::Session(SessionError::Unreadable { .. } | SessionError::Invalid(_)) => {
            Lasting(describe(&error)).into()
        }
        passing => passing.into(),
    }
}
