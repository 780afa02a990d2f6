//! One session's stay on this worker: take it over, continue it from its log, act on its letters,
//! and let it go when it is quiet, lost or wanted elsewhere.

use std::collections::{HashMap, HashSet, VecDeque};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, describe};
use troupe_messages::agent::{Agent, AgentError, Agents, Delivery, Guard, Resume};
use troupe_messages::content::Message;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::Draft;
use troupe_messages::policy::Verdict;
use troupe_messages::records::Cause;
use troupe_messages::session::{Durability, SessionError, Sessions};
use troupe_messages::store::Store;
use troupe_messages::subagent::Budget;

use super::slots::Seat;
use super::{Worker, stand_in};
use crate::Lasting;
use crate::brief::{self, Brief, Handled, Taken, letter_key};
use crate::git::Checkout;
use crate::task::{Kind, Letter, Ran, Task};

/// How often an agent that writes nothing is checked for a log that has failed for good.
const LOG_CHECK: Duration = Duration::from_secs(1);
/// How long a session waits for a slot here before it goes back to the queue.
const SLOT_PATIENCE: Duration = Duration::from_secs(1);
/// After so many letters the workflow continues as new, far below Temporal's limits on a history.
const MAX_LETTERS: usize = 200;

/// What Temporal handed out.
pub(super) struct Attempt {
    pub(super) task: Task,
    pub(super) number: u32,
    pub(super) letters: BoxStream<'static, Vec<Letter>>,
    /// Fires once this is no longer the current attempt.
    pub(super) evicted: CancellationToken,
    /// Fires if the workflow is cancelled with Temporal's own tools.
    pub(super) cancelled: CancellationToken,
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
    at_work: watch::Sender<()>,
    /// Fires once the letters that came before the worker have been read, since one may be a cancel.
    begun: CancellationToken,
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
    async fn enter(self: &Arc<Self>, ctx: &Ctx, worker: &Arc<Worker>) {
        loop {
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
        let (tenancy, first) =
            tokio::join!(prepare(&ctx, &worker, &attempt.task.session, &attempt.evicted), attempt.letters.next());
        Ok::<_, Fault>((tenancy?, first.unwrap_or_default()))
    };
    let ((tenancy, handled), first) = tokio::select! {
        biased;
        () = attempt.evicted.cancelled() => return Err(lost()),
        () = worker.draining.cancelled() => return Ok(moved),
        prepared = prepare => prepared?,
    };
    let unread = attempt.task.letters.drain(..).chain(first).collect();
    let agents = ctx.service::<dyn Agents>()?;
    let mut mail = Mail { worker, tenancy, agents, handled, unread, read: 0 };
    // Never cut short, as the agent would load all the same and have nobody to close it.
    let agent = mail.load().await?;
    let (agents, id) = (mail.agents.clone(), agent.id().clone());
    ctx.defer(async move {
        if let Some(agent) = agents.get(&id) {
            agent.close().await;
        }
    });
    drop(agent.session().append(Taken { worker: mail.worker.name.clone(), attempt: attempt.number }));
    mail.tenancy.seat_now(&agent).offer(slot, || agent.session().state().has_work());
    let evicted = attempt.evicted.clone();
    let stay = Stay { mail, _pin: agent.pin(), agent };
    evicted.run_until_cancelled(stay.run(attempt)).await.unwrap_or_else(|| Err(lost()))
}

fn lost() -> Fault {
    "Temporal has given it to another attempt".into()
}

/// All that comes before the agent is loaded. Also gives the ids of the letters that its log has.
async fn prepare(
    ctx: &Ctx,
    worker: &Arc<Worker>,
    id: &SessionId,
    evicted: &CancellationToken,
) -> Result<(Arc<Tenancy>, HashSet<String>), Fault> {
    let tenancy = Arc::new(Tenancy {
        brief: Arc::new(worker.desk.read(&Brief::key(id)).await?.unwrap_or_default()),
        id: id.clone(),
        evicted: evicted.clone(),
        leaving: worker.draining.child_token(),
        answers: Mutex::default(),
        parent: OnceLock::new(),
        checkout: OnceLock::new(),
        slots: worker.slots.clone(),
        at_work: watch::Sender::default(),
        begun: CancellationToken::new(),
        ended: CancellationToken::new(),
    });
    tenancy.enter(ctx, worker).await;
    let (store, sessions) = (ctx.await_service::<dyn Store>().await?, ctx.await_service::<dyn Sessions>().await?);
    store.take_over(id).await.map_err(|error| classify(error.into()))?;
    let (header, state) =
        tokio::try_join!(sessions.header(id), sessions.inspect(id, None)).map_err(|error| classify(error.into()))?;

    if let Some(source) = &tenancy.brief.git {
        let checkout = Checkout::make(ctx, source.clone(), &header.cwd).await?;
        tenancy.checkout.get_or_init(|| Arc::new(checkout));
    } else if !tokio::fs::try_exists(&header.cwd).await? {
        let (path, name) = (header.cwd.display(), &worker.name);
        return Err(Lasting(format!(
            "the workspace {path} does not exist on worker {name}; mount it on every worker, or submit with --git"
        ))
        .into());
    }
    let checkout = tenancy.checkout().map(|_| &*header.cwd);
    match stand_in::build(ctx, worker, &tenancy.brief, checkout).await? {
        Some(parent) => _ = tenancy.parent.set(parent),
        None if header.owner().is_some() => return Err(Lasting(format!("no parent has placed subagent {id}")).into()),
        None => {}
    }
    if state.records.contains_key("approval/asked") {
        let (root, id) = (tenancy.brief.above.first().map_or(id, |root| &root.header.id), id.clone());
        worker.amend_asks(root, move |asks| asks.retain(|ask| ask.session != id)).await?;
    }
    Ok((tenancy, state.own::<Handled>().map(|handled| handled.id).collect()))
}

/// Tells the failures that no other worker would be spared.
fn classify(error: AgentError) -> Fault {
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

/// The session's letters, and how far they have been acted on.
struct Mail {
    worker: Arc<Worker>,
    tenancy: Arc<Tenancy>,
    agents: Arc<dyn Agents>,
    handled: HashSet<String>,
    unread: VecDeque<Letter>,
    read: usize,
}

impl Mail {
    /// A larger budget must be in the log before anything goes on under the old one.
    async fn load(&mut self) -> Result<Agent, Fault> {
        match self.unread.iter().find(|letter| !self.handled.contains(&letter.id)).cloned() {
            Some(Letter { id, kind: Kind::Continue }) => self.proceed(id).await,
            _ => self.agents.wake(&self.tenancy.id).await.map_err(classify),
        }
    }

    async fn proceed(&mut self, letter: String) -> Result<Agent, Fault> {
        let budget = self.worker.desk.read::<Budget>(&letter_key(&self.tenancy.id, &letter)).await?;
        self.handled.insert(letter.clone());
        let records = budget.map(Draft::from).into_iter().chain([Handled { id: letter, stopped: None }.into()]);
        self.agents.resume(&self.tenancy.id, Resume::Continue, records.collect()).await.map_err(classify)
    }
}

/// A stay whose agent is loaded.
struct Stay {
    mail: Mail,
    agent: Agent,
    _pin: Guard,
}

impl Stay {
    async fn run(mut self, mut attempt: Attempt) -> Result<Ran, Fault> {
        let (worker, tenancy) = (self.mail.worker.clone(), self.mail.tenancy.clone());
        let timeout = tenancy.brief.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        let mut timed_out = pin!(tokio::time::sleep(timeout).fuse());
        let mut cancelled = pin!(attempt.cancelled.cancelled().fuse());
        let moved = loop {
            while let Some(letter) = self.mail.unread.pop_front() {
                self.act_on(letter).await?;
                self.mail.read += 1;
            }
            tenancy.begun.cancel();
            if self.mail.read >= MAX_LETTERS {
                tenancy.leaving.cancel();
            }
            let agent = self.agent.clone();
            let wanted_elsewhere = async {
                tenancy.leaving.cancelled().await;
                worker.overdue.run_until_cancelled(tenancy.at_work.closed()).await;
            };
            tokio::select! {
                biased;
                () = &mut cancelled => self.stop(MessageId::random().to_string(), Cause::user()).await?,
                () = agent.quiet() => break false,
                () = &mut timed_out => self.stop(MessageId::random().to_string(), Cause::new("timeout")).await?,
                () = wanted_elsewhere => break true,
                Some(letters) = attempt.letters.next() => self.mail.unread.extend(letters),
                failure = log_failure(&agent) => return Err(failure.into()),
            }
        };
        self.leave(moved).await
    }

    async fn act_on(&mut self, Letter { id, kind }: Letter) -> Result<(), Fault> {
        let (desk, key) = (self.mail.worker.desk.clone(), letter_key(self.agent.id(), &id));
        let has_note = matches!(kind, Kind::Prompt | Kind::Steer | Kind::Continue);
        match kind {
            _ if self.mail.handled.contains(&id) => {}
            Kind::Answer { ask, verdict } => {
                // One that is no longer open was withdrawn, and is asked anew under another id.
                self.mail.tenancy.answers.lock().remove(&ask).map(|answer| answer.send(verdict));
            }
            Kind::Cancel { cause } => self.stop(id, cause).await?,
            Kind::Continue => {
                // A quiet agent is reloaded for this, which leaves the old handle stale.
                self.agent = self.mail.proceed(id).await?;
                self._pin = self.agent.pin();
            }
            Kind::Prompt | Kind::Steer => {
                let delivery = if kind == Kind::Prompt { Delivery::Followup } else { Delivery::Steer };
                if let Some(message) = desk.read::<Message>(&key).await? {
                    self.agent.send(delivery, message).await?;
                }
                self.mark(id, None).await?;
            }
        }
        if has_note {
            self.agent.session().sync().await?;
            desk.remove(&key).await?;
        }
        Ok(())
    }

    /// Cancels the whole tree, and lets it wind down before any later letter gives it new work.
    async fn stop(&mut self, letter: String, cause: Cause) -> Result<(), Fault> {
        let had_work = self.agent.quiet().now_or_never().is_none();
        self.agent.cancel(cause.clone());
        tokio::select! {
            () = self.agent.quiet() => {}
            failure = log_failure(&self.agent) => return Err(failure.into()),
        }
        let earlier = brief::stopped(&self.agent.session().state());
        self.mark(letter, had_work.then_some(cause).or(earlier)).await
    }

    async fn mark(&mut self, id: String, stopped: Option<Cause>) -> Result<(), Fault> {
        self.mail.handled.insert(id.clone());
        Ok(self.agent.session().commit(Handled { id, stopped }).await.map(drop)?)
    }

    async fn leave(self, moved: bool) -> Result<Ran, Fault> {
        let Self { mail, agent, .. } = &self;
        if mail.agents.get(agent.id()).is_none() {
            return Err(AgentError::Closed(agent.id().clone()).into());
        }
        if let Some(checkout) = mail.tenancy.checkout() {
            checkout.save(agent, "the last step").await?;
        }
        agent.session().sync().await?;
        let stopped = brief::stopped(&agent.session().state());
        agent.close().await;
        if let Some(checkout) = mail.tenancy.checkout() {
            checkout.remove().await;
        }
        Ok(Ran { read: mail.read, moved, stopped })
    }
}

/// Resolves once the agent's log can never be written again, as after another worker took it over.
async fn log_failure(agent: &Agent) -> SessionError {
    loop {
        tokio::time::sleep(LOG_CHECK).await;
        if let Err(failure @ SessionError::Store(_)) =
            agent.session().append_all(Durability::Buffered, Vec::new()).await
        {
            return failure;
        }
    }
}
