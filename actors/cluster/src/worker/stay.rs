//! A loaded agent's stay on this worker: it acts on its letters until it is quiet or wanted elsewhere.

use std::collections::{HashSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use troupe_kernel::{Ctx, Fault};
use troupe_messages::agent::{Agent, AgentError, Agents, Delivery, Guard, Resume};
use troupe_messages::content::Message;
use troupe_messages::ids::MessageId;
use troupe_messages::log::Draft;
use troupe_messages::records::Cause;
use troupe_messages::session::{Durability, SessionError};
use troupe_messages::subagent::Budget;

use super::Worker;
use super::tenancy::{Attempt, Tenancy, classify};
use crate::brief::{self, Handled, letter_key};
use crate::task::{Kind, Letter, Ran};

/// How often an agent that writes nothing is checked for a log that has failed for good.
const LOG_CHECK: Duration = Duration::from_secs(1);
/// After so many letters the workflow continues as new, far below Temporal's limits on a history.
const MAX_LETTERS: usize = 200;
/// How long a cancel or a move waits for the last push.
const PUSH_PATIENCE: Duration = Duration::from_secs(4);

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
pub(super) struct Stay {
    mail: Mail,
    pub(super) agent: Agent,
    _pin: Guard,
}

impl Stay {
    /// Loads the agent, which is closed with `ctx` at the latest. `handled` are the letters that its log has.
    pub(super) async fn begin(
        ctx: &Ctx,
        worker: Arc<Worker>,
        tenancy: Arc<Tenancy>,
        handled: HashSet<String>,
        unread: VecDeque<Letter>,
    ) -> Result<Self, Fault> {
        let (agents, id) = (ctx.service::<dyn Agents>()?, tenancy.id.clone());
        let mut mail = Mail { worker, tenancy, agents: agents.clone(), handled, unread, read: 0 };
        let agent = mail.load().await?;
        ctx.defer(async move {
            if let Some(agent) = agents.get(&id) {
                agent.close().await;
            }
        });
        Ok(Self { mail, _pin: agent.pin(), agent })
    }

    pub(super) async fn run(mut self, mut attempt: Attempt) -> Result<Ran, Fault> {
        let (worker, tenancy) = (self.mail.worker.clone(), self.mail.tenancy.clone());
        let timeout = tenancy.brief().timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        let mut timed_out = pin!(tokio::time::sleep(timeout).fuse());
        let mut cancelled = pin!(attempt.token.cancelled.cancelled().fuse());
        let (moved, saved) = loop {
            while let Some(letter) = self.mail.unread.pop_front() {
                self.act_on(letter).await?;
                self.mail.read += 1;
            }
            tenancy.begun.cancel();
            if self.mail.read >= MAX_LETTERS {
                tenancy.leaving.cancel();
            }
            let agent = self.agent.clone();
            let done = async {
                agent.quiet().await;
                let is_stopped = brief::stopped(&agent.session().state()).is_some();
                save(&tenancy, &agent, if is_stopped { PUSH_PATIENCE } else { Duration::MAX }).await
            };
            let wanted_elsewhere = async {
                tenancy.leaving.cancelled().await;
                worker.overdue.run_until_cancelled(tenancy.at_work.closed()).await;
            };
            tokio::select! {
                biased;
                () = &mut cancelled => self.stop(MessageId::random().to_string(), Cause::user()).await?,
                saved = done => break (false, saved?),
                () = &mut timed_out => self.stop(MessageId::random().to_string(), Cause::new("timeout")).await?,
                () = wanted_elsewhere => break (true, save(&tenancy, &agent, PUSH_PATIENCE).await?),
                Some(letters) = attempt.letters.next() => self.mail.unread.extend(letters),
                failure = log_failure(&agent) => return Err(failure.into()),
            }
        };
        self.leave(moved, saved).await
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
            Kind::Unknown(_) => return Err(format!("letter {id} needs a newer troupe than this worker's").into()),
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
        let is_pushing = self.mail.tenancy.checkout().is_some_and(|checkout| checkout.is_busy());
        let had_work = is_pushing || self.agent.quiet().now_or_never().is_none();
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

    async fn leave(self, moved: bool, saved: bool) -> Result<Ran, Fault> {
        let Self { mail, agent, .. } = &self;
        if mail.agents.get(agent.id()).is_none() {
            return Err(AgentError::Closed(agent.id().clone()).into());
        }
        agent.session().sync().await?;
        let stopped = brief::stopped(&agent.session().state());
        agent.close().await;
        match mail.tenancy.checkout() {
            Some(checkout) if saved && checkout.is_whole() => checkout.remove().await,
            Some(_) => tracing::warn!("{} is kept, as not all of it was pushed", agent.header().cwd.display()),
            None => {}
        }
        Ok(Ran { read: mail.read, moved, stopped })
    }
}

/// Pushes what is left in the checkout, if there is one. Tells whether that was done in time.
async fn save(tenancy: &Tenancy, agent: &Agent, patience: Duration) -> Result<bool, Fault> {
    let Some(checkout) = tenancy.checkout() else { return Ok(true) };
    let saved = tokio::time::timeout(patience, checkout.save(agent, "the last step")).await;
    Ok(saved.ok().transpose()?.is_some())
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
