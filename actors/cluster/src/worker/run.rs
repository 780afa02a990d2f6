//! One run of a loaded agent on this worker: it acts on its signals until it is quiet or wanted elsewhere.

use std::collections::{HashSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault};
use troupe_messages::agent::{Agent, AgentError, Agents, Delivery, Guard, Resume};
use troupe_messages::budget::Budget;
use troupe_messages::content::Message;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::Draft;
use troupe_messages::records::Cause;
use troupe_messages::session::{Durability, SessionError};

use super::Worker;
use super::hosted::HostedSession;
use crate::classify;
use crate::records::{self, Handled, payload_key};
use crate::task::{RunResult, Signal, SignalKind};

/// How often an agent that writes nothing is checked for a log that has failed for good.
const LOG_CHECK: Duration = Duration::from_secs(1);
/// After so many signals the workflow continues as new, far below Temporal's limits on a history.
const MAX_SIGNALS: usize = 200;
/// How long a cancel or a move waits for the last push.
const PUSH_DEADLINE: Duration = Duration::from_secs(4);
/// How long a cancelled tree has to wind down before it is unloaded as it stands.
const STOP_DEADLINE: Duration = Duration::from_secs(30);

pub(super) struct Run {
    worker: Arc<Worker>,
    session: HostedSession,
    agents: Arc<dyn Agents>,
    pub(super) agent: Agent,
    _pin: Guard,
    /// The ids of the signals that the log has.
    handled: HashSet<String>,
    unread: VecDeque<Signal>,
    read: usize,
}

impl Run {
    /// Loads the agent, which is closed with `ctx` at the latest.
    pub(super) async fn begin(
        ctx: &Ctx,
        worker: Arc<Worker>,
        session: HostedSession,
        mut handled: HashSet<String>,
        unread: VecDeque<Signal>,
    ) -> Result<Self, Fault> {
        let agents = ctx.service::<dyn Agents>()?;
        // A larger budget must be in the log before anything goes on under the old one.
        let first = unread.iter().find(|signal| !handled.contains(&signal.id));
        let continued_by = first.filter(|signal| signal.kind == SignalKind::Continue).map(|signal| signal.id.clone());
        handled.extend(continued_by.clone());
        let load = {
            let worker = worker.clone();
            let agents = agents.clone();
            let id = session.id.clone();
            async move {
                match continued_by {
                    Some(signal) => resume(&worker, &*agents, &id, &signal).await,
                    None => agents.wake(&id).await.map_err(classify),
                }
            }
        };
        let directory = agents.clone();
        let id = session.id.clone();
        let close = async move {
            if let Some(agent) = directory.get(&id) {
                agent.close().await;
            }
        };
        let agent = with_cleanup(ctx, load, close).await??;
        Ok(Self { worker, session, agents, _pin: agent.pin(), agent, handled, unread, read: 0 })
    }

    pub(super) async fn finish(
        mut self,
        mut signals: BoxStream<'static, Vec<Signal>>,
        cancelled: &CancellationToken,
    ) -> Result<RunResult, Fault> {
        let worker = self.worker.clone();
        let session = self.session.clone();
        let timeout = session.spec.timeout_ms.map_or(Duration::MAX, Duration::from_millis);
        let mut timed_out = pin!(tokio::time::sleep(timeout).fuse());
        let mut cancelled = pin!(cancelled.cancelled().fuse());
        let (moved, saved) = loop {
            while let Some(signal) = self.unread.pop_front() {
                self.act_on(signal).await?;
                self.read += 1;
            }
            session.begun.cancel();
            if self.read >= MAX_SIGNALS {
                session.leaving.cancel();
            }
            let agent = self.agent.clone();
            let done = async {
                agent.quiet().await;
                let is_stopped = records::stopped(&agent.session().state()).is_some();
                save(&session, &agent, if is_stopped { PUSH_DEADLINE } else { Duration::MAX }).await
            };
            let wanted_elsewhere = async {
                session.leaving.cancelled().await;
                worker.overdue.run_until_cancelled(session.at_rest()).await;
            };
            tokio::select! {
                biased;
                () = &mut cancelled => self.stop(MessageId::random().to_string(), Cause::user()).await?,
                saved = done => break (false, saved?),
                () = &mut timed_out => self.stop(MessageId::random().to_string(), Cause::new("timeout")).await?,
                () = wanted_elsewhere => break (true, save(&session, &agent, PUSH_DEADLINE).await?),
                Some(more) = signals.next() => self.unread.extend(more),
                failure = log_failure(&agent) => return Err(failure.into()),
            }
        };
        self.leave(moved, saved).await
    }

    async fn act_on(&mut self, Signal { id, kind }: Signal) -> Result<(), Fault> {
        let key = payload_key(&self.session.id, &id);
        let has_payload = matches!(kind, SignalKind::Prompt | SignalKind::Steer | SignalKind::Continue);
        match kind {
            _ if self.handled.contains(&id) => {}
            // One that is no longer open was withdrawn, and is asked anew under another id.
            SignalKind::Answer { ask, verdict } => _ = self.session.verdicts.send((ask, verdict)),
            SignalKind::Cancel { cause } => self.stop(id, cause).await?,
            SignalKind::Unknown(_) => return Err(format!("signal {id} needs a newer troupe than this worker's").into()),
            SignalKind::Continue => {
                let agent = resume(&self.worker, &*self.agents, &self.session.id, &id).await?;
                self.replace(agent);
                self.handled.insert(id);
            }
            SignalKind::Prompt | SignalKind::Steer => {
                let delivery = if kind == SignalKind::Prompt { Delivery::Followup } else { Delivery::Steer };
                if let Some(message) = self.worker.values.read::<Message>(&key).await? {
                    self.agent.send(delivery, message).await?;
                }
                self.mark(id, None).await?;
            }
        }
        if has_payload {
            self.agent.session().sync().await?;
            self.worker.values.remove(&key).await?;
        }
        Ok(())
    }

    /// Cancels the whole tree, and lets it wind down before any later signal gives it new work.
    async fn stop(&mut self, signal: String, cause: Cause) -> Result<(), Fault> {
        let is_pushing = self.session.checkout.as_ref().is_some_and(|checkout| checkout.is_busy());
        let had_work = is_pushing || self.agent.quiet().now_or_never().is_none();
        if !cancel_within(STOP_DEADLINE, &self.agent, cause.clone()).await? {
            let id = &self.session.id;
            tracing::warn!("session {id} was still busy {STOP_DEADLINE:?} after its cancel, and is unloaded");
            self.agent.close().await;
            let repaired = self.agents.resume(id, Resume::Repair, Vec::new()).await.map_err(classify)?;
            self.replace(repaired);
        }
        let earlier = records::stopped(&self.agent.session().state());
        self.mark(signal, had_work.then_some(cause).or(earlier)).await
    }

    /// A reload leaves the old handle stale.
    fn replace(&mut self, agent: Agent) {
        self._pin = agent.pin();
        self.agent = agent;
    }

    async fn mark(&mut self, id: String, stopped: Option<Cause>) -> Result<(), Fault> {
        self.handled.insert(id.clone());
        self.agent.session().commit(Handled { id, stopped }).await?;
        Ok(())
    }

    async fn leave(self, moved: bool, saved: bool) -> Result<RunResult, Fault> {
        let agent = &self.agent;
        if self.agents.get(agent.id()).is_none() {
            return Err(AgentError::Closed(agent.id().clone()).into());
        }
        agent.session().sync().await?;
        let stopped = records::stopped(&agent.session().state());
        agent.close().await;
        match &self.session.checkout {
            Some(checkout) if saved && checkout.is_whole() => checkout.remove().await,
            Some(_) => tracing::warn!("{} is kept, as not all of it was pushed", agent.header().cwd.display()),
            None => {}
        }
        Ok(RunResult { read: self.read, moved, stopped })
    }
}

/// Runs `load`, and `close` when the life of `ctx` ends. A load goes on though its caller is stopped, so `close` waits
/// for it: the agent would otherwise run with nobody to host it.
async fn with_cleanup<T: Send + 'static>(
    ctx: &Ctx,
    load: impl Future<Output = T> + Send + 'static,
    close: impl Future<Output = ()> + Send + 'static,
) -> Result<T, JoinError> {
    let loaded = CancellationToken::new();
    let loading = loaded.clone().drop_guard();
    ctx.defer(loaded.cancelled_owned().then(|()| close));
    tokio::spawn(async move {
        let _loading = loading;
        load.await
    })
    .await
}

/// Continues the session as a signal asks, with the budget that came with it.
async fn resume(worker: &Worker, agents: &dyn Agents, session: &SessionId, signal: &str) -> Result<Agent, Fault> {
    let budget = worker.values.read::<Budget>(&payload_key(session, signal)).await?;
    let handled = Handled { id: signal.to_owned(), stopped: None };
    let records = budget.map(Draft::from).into_iter().chain([handled.into()]);
    agents.resume(session, Resume::Continue, records.collect()).await.map_err(classify)
}

/// Cancels the agent's tree, and tells whether it was quiet in time.
async fn cancel_within(limit: Duration, agent: &Agent, cause: Cause) -> Result<bool, SessionError> {
    agent.cancel(cause);
    tokio::select! {
        quiet = tokio::time::timeout(limit, agent.quiet()) => Ok(quiet.is_ok()),
        failure = log_failure(agent) => Err(failure),
    }
}

/// Pushes what is left in the checkout, if there is one. Tells whether that was done in time.
async fn save(session: &HostedSession, agent: &Agent, limit: Duration) -> Result<bool, Fault> {
    let Some(checkout) = &session.checkout else { return Ok(true) };
    let saved = tokio::time::timeout(limit, checkout.save(agent, "the last step")).await;
    Ok(saved.ok().transpose()?.is_some())
}

/// Resolves once the agent's log can never be written again, as after another worker took it over.
async fn log_failure(agent: &Agent) -> SessionError {
    loop {
        tokio::time::sleep(LOG_CHECK).await;
        let probe = agent.session().append_all(Durability::Buffered, Vec::new());
        if let Err(failure @ SessionError::Store(_)) = probe.await {
            return failure;
        }
    }
}

#[cfg(test)]
mod tests {
    use troupe_kernel::Kernel;

    use super::*;
    use crate::worker::tests::idle_proxy;

    #[tokio::test]
    async fn a_stop_in_mid_load_closes_the_agent_once_it_is_loaded() -> Result<(), Fault> {
        let kernel = Kernel::builder().start()?;
        let attempt = kernel.root().supervisor("attempt", |_| async { Ok(()) });
        let (events, mut seen) = tokio::sync::mpsc::unbounded_channel();
        let closing = events.clone();
        let cell = attempt.cell().clone();
        let load = async move {
            cell.wait_for(|status| status.state == troupe_kernel::State::Stopping).await;
            events.send("loaded").unwrap();
        };
        attempt.cell().wait_for(|status| status.state == troupe_kernel::State::Running).await;
        assert!(with_cleanup(&attempt, load, async move { closing.send("closed").unwrap() }).now_or_never().is_none());

        attempt.cell().stop().await;

        assert_eq!([seen.recv().await, seen.recv().await], [Some("loaded"), Some("closed")]);
        kernel.shutdown().await;
        Ok(())
    }

    #[tokio::test]
    async fn a_cancel_gives_up_on_an_agent_that_never_goes_quiet() -> Result<(), Fault> {
        let kernel = Kernel::builder().start()?;
        let agent = idle_proxy(kernel.root()).await?;

        assert!(!cancel_within(Duration::from_millis(1), &agent, Cause::user()).await?);
        kernel.shutdown().await;
        Ok(())
    }
}
