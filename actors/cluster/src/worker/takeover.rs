//! Taking over a session that Temporal has given this worker, with all that its agent needs in order to load.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::sync::{broadcast, oneshot};
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Cell, Ctx, Entry, Fault, describe};
use troupe_messages::agent::ExternalParent;
use troupe_messages::content::Message;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Header;
use troupe_messages::policy::ApprovalAsked;
use troupe_messages::session::Sessions;
use troupe_messages::store::Store;
use troupe_messages::subagent::ChildAdded;

use super::hosted::{HostedSession, SlotHolder};
use super::lease::Lease;
use super::run::Run;
use super::{Worker, proxy};
use crate::git::Checkout;
use crate::records::{Approval, Handled, Taken, TaskSpec};
use crate::task::{RunResult, Signal, SignalKind, Task};
use crate::temporal::WorkflowId;
use crate::{Permanent, classify};

/// How long a session waits for a slot here before it goes back to the queue.
const SLOT_DEADLINE: Duration = Duration::from_secs(1);
/// How often a workspace that no worker has had yet is tried for.
const WORKSPACE_ATTEMPTS: u32 = 6;
/// More than a session's signals between two of its moves.
const VERDICTS_KEPT: usize = 256;
const EVICTED: &str = "Temporal has given it to another attempt";

/// What Temporal handed out.
pub(super) struct Attempt {
    pub(super) task: Task,
    pub(super) number: u32,
    pub(super) signals: BoxStream<'static, Vec<Signal>>,
    pub(super) lease: Arc<Lease>,
}

/// The one attempt at a session that may act on this worker.
struct Claim {
    session: SessionId,
    evicted: CancellationToken,
    cell: Cell,
}

impl Entry for Claim {
    fn name(&self) -> &str {
        self.session.as_str()
    }
}

/// The whole attempt, in a cell of its own. `has_slot` is told once it has one.
pub(super) async fn host(
    ctx: Ctx,
    worker: Arc<Worker>,
    attempt: Attempt,
    has_slot: oneshot::Sender<()>,
) -> Result<RunResult, Fault> {
    let Attempt { task, number, mut signals, lease } = attempt;
    let moved = RunResult { moved: true, ..RunResult::default() };
    let holder = SlotHolder::top(&task.session);
    // The slot that was free when the worker polled may have gone to an agent that was waiting.
    let Ok(slot) = tokio::time::timeout(SLOT_DEADLINE, worker.slots.acquire(holder.clone())).await else {
        return Ok(moved);
    };
    ctx.keep(slot?);
    let _ = has_slot.send(());

    let takeover = async { tokio::join!(take_over(&ctx, &worker, &task.session, &lease, number), signals.next()) };
    let (taken, first_signals) = tokio::select! {
        biased;
        () = lease.evicted.cancelled() => return Err(EVICTED.into()),
        () = worker.draining.cancelled() => return Ok(moved),
        done = takeover => done,
    };
    let (session, handled) = taken?;
    let unread = task.signals.into_iter().chain(first_signals.into_iter().flatten()).collect();
    // Never cut short, as the agent would load all the same and have nobody to close it.
    let run = Run::begin(&ctx, worker.clone(), session, handled, unread).await?;
    let log = run.agent.session();
    drop(log.append(Taken { worker: worker.name.clone(), attempt: number }));
    worker.slots.release_if(holder, move || !log.state().has_work());
    lease.evicted.run_until_cancelled(run.finish(signals, &lease.cancelled)).await.ok_or(EVICTED)?
}

/// All that comes before the agent is loaded. Also gives the ids of the signals that its log has.
async fn take_over(
    ctx: &Ctx,
    worker: &Arc<Worker>,
    id: &SessionId,
    lease: &Lease,
    attempt: u32,
) -> Result<(HostedSession, HashSet<String>), Fault> {
    let spec: Arc<TaskSpec> = Arc::new(worker.values.read(&TaskSpec::key(id)).await?.unwrap_or_default());
    let store = ctx.await_service::<dyn Store>().await?;
    let sessions = ctx.await_service::<dyn Sessions>().await?;
    claim(ctx, id, lease).await?;
    store.take_over(id).await.map_err(classify)?;
    let (header, state) = tokio::try_join!(sessions.header(id), sessions.inspect(id, None)).map_err(classify)?;

    let checkout = match find_workspace(ctx, worker, &spec, &header.cwd).await {
        // It may be this worker's trouble, or this moment's. If it has never worked, it is likely a mistake.
        Err(fault) if attempt >= WORKSPACE_ATTEMPTS && state.events::<Taken>().is_empty() => {
            return Err(Permanent(describe(&*fault)).into());
        }
        found => found?,
    };
    let workspace = checkout.as_ref().map(|_| &*header.cwd);
    match proxy::build(ctx, &spec.above, workspace, forwarder(worker, &spec)).await? {
        Some(parent) => ctx.register(ExternalParent::new(id.clone(), parent))?,
        None if header.owner().is_some() => return Err(Permanent(format!("no parent has placed subagent {id}")).into()),
        None => {}
    }
    // Its own requests, or those of children beside it, may have been open when its last worker died.
    if !state.events::<ApprovalAsked>().is_empty() || !state.events::<ChildAdded>().is_empty() {
        let root = spec.above.first().map_or(id, |root| &root.header.id);
        let id = id.clone();
        let withdraw = move |open: &mut Vec<Approval>| open.retain(|approval| approval.session != id);
        worker.values.update(Approval::key(root), withdraw).await?;
    }
    let session = HostedSession {
        id: id.clone(),
        spec,
        checkout,
        slots: worker.slots.clone(),
        verdicts: broadcast::Sender::new(VERDICTS_KEPT),
        begun: CancellationToken::new(),
        leaving: worker.draining.child_token(),
        evicted: lease.evicted.clone(),
    };
    ctx.register(session.clone())?;
    Ok((session, state.own::<Handled>().map(|handled| handled.id).collect()))
}

/// Waits until an earlier attempt on this worker has left, and takes its place for the life of `ctx`.
async fn claim(ctx: &Ctx, id: &SessionId, lease: &Lease) -> Result<(), Fault> {
    // The last wait before the takeover. A worker that was frozen or cut off must oust nobody.
    while lease.renew().await {
        let claim = Claim { session: id.clone(), evicted: lease.evicted.clone(), cell: ctx.cell().clone() };
        if ctx.register(claim).is_ok() {
            return Ok(());
        }
        if let Some(earlier) = ctx.entries::<Claim>().named(id.as_str()) {
            earlier.evicted.cancel();
            earlier.cell.finished().await;
        }
    }
    Err(EVICTED.into())
}

async fn find_workspace(ctx: &Ctx, worker: &Worker, spec: &TaskSpec, path: &Path) -> Result<Option<Checkout>, Fault> {
    if let Some(source) = &spec.git {
        return Checkout::make(ctx, source.clone(), path).await.map(Some);
    }
    if tokio::fs::try_exists(path).await? {
        return Ok(None);
    }
    let remedy = "mount it on every worker, or submit with --git";
    Err(format!("the workspace {} does not exist on worker {}; {remedy}", path.display(), worker.name).into())
}

fn forwarder(worker: &Arc<Worker>, spec: &Arc<TaskSpec>) -> proxy::Forward {
    let worker = worker.clone();
    let spec = spec.clone();
    Arc::new(move |to: &Header, message: Message| {
        let worker = worker.clone();
        let spec = spec.clone();
        let to = WorkflowId::of(to);
        let signal = Signal { id: message.id.to_string(), kind: SignalKind::Steer };
        async move { worker.signal(&to, &spec, signal, Some(&message)).await }.boxed()
    })
}
