//! One agent's jobs. They end with this actor, whose next life closes their records and tells the model.

use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Actor, ActorCtx, Address, Cell, Ctx, Error, Parallel, Reply, State, describe};
use troupe_messages::agent::{Agent, Guard};
use troupe_messages::ids::Seq;
use troupe_messages::log::Draft;
use troupe_messages::session::{Durability, SessionError};

use super::records::{Outcome, Registered, Status};
use super::recovery;

/// How many ended jobs an agent keeps, with their unread output.
const ENDED_KEPT: usize = 32;

/// What a job needs in order to go on by itself.
pub(crate) struct NewJob {
    pub(crate) record: Registered,
    /// The token asks for an end.
    pub(crate) body: Box<dyn FnOnce(CancellationToken) -> BoxFuture<'static, Finished> + Send>,
    /// Where the body takes requests for its unread output, if it has any before its end.
    pub(crate) reads: Option<mpsc::UnboundedSender<Reply<String>>>,
    pub(crate) notice: Notice,
}

/// What a job's body gives.
pub(crate) struct Finished {
    pub(crate) outcome: Outcome,
    pub(crate) unread: String,
}

/// What a job's agent is told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Notice {
    /// That it has ended, or was lost in a restart.
    OfEnd,
    /// Only that it was lost. The end of a daemon that a finished command left is not worth a turn.
    OfLoss,
    /// Nothing: the work behind it survives restarts, and reports by itself.
    Never,
}

/// A job has ended, and its agent neither asked for that nor was waiting for it.
pub(super) struct JobEnded {
    pub(super) agent: Agent,
    pub(super) record: Registered,
    pub(super) outcome: Outcome,
}

impl Parallel for JobEnded {
    const NAME: &'static str = "job/ended";
}

#[derive(Clone)]
pub(super) struct Summary {
    pub(super) record: Registered,
    pub(super) outcome: Option<Outcome>,
}

pub(super) enum Message {
    Start { job: Box<NewJob>, records: Vec<Draft>, reply: Reply<Result<Seq, SessionError>> },
    List(Reply<Vec<Summary>>),
    Read { id: String, reply: Reply<String> },
    Wait { id: String, reply: Reply<()> },
    Kill { id: String, reason: String },
    KillAll { reason: &'static str },
    Ended { id: String, finished: Finished },
}

pub(super) struct AgentJobs {
    ctx: ActorCtx<Self>,
    agent: Agent,
    plugin: Cell,
    /// Oldest first.
    jobs: Vec<Job>,
}

struct Job {
    summary: Summary,
    unread: String,
    running: Option<Running>,
}

struct Running {
    reads: Option<mpsc::UnboundedSender<Reply<String>>>,
    notice: Notice,
    stop: CancellationToken,
    kill_reason: Option<String>,
    waiters: Vec<Reply<()>>,
    /// Keeps the agent loaded.
    pin: Guard,
}

impl Running {
    fn kill(&mut self, reason: &str) {
        self.kill_reason.get_or_insert_with(|| reason.to_owned());
        self.stop.cancel();
    }
}

/// The agent's jobs, oldest first. It starts no actor.
pub(super) async fn list(agent: &Agent) -> Result<Vec<Summary>, Error> {
    match agent.ctx().find::<AgentJobs>() {
        Some(jobs) => jobs.ask(Message::List).await,
        None => Ok(Vec::new()),
    }
}

impl AgentJobs {
    pub(super) fn find_or_spawn(agent: &Agent, plugin: &Ctx) -> Address<Self> {
        let agent = agent.clone();
        let plugin = plugin.clone();
        agent.ctx().find_or_spawn("jobs", move |ctx: ActorCtx<Self>| {
            ctx.stop_with(&plugin);
            let actor = Self { ctx, agent: agent.clone(), plugin: plugin.cell().clone(), jobs: Vec::new() };
            async { recovery::after_jobs_stopped(&actor.agent).await.map(|()| actor) }
        })
    }

    fn job(&mut self, id: &str) -> Option<&mut Job> {
        self.jobs.iter_mut().find(|job| job.summary.record.job_id == id)
    }

    fn running(&mut self, id: &str) -> Option<&mut Running> {
        self.job(id)?.running.as_mut()
    }

    fn start(&mut self, NewJob { record, body, reads, notice }: NewJob) {
        let ended: Vec<_> = (0..self.jobs.len()).filter(|index| self.jobs[*index].running.is_none()).collect();
        if ended.len() >= ENDED_KEPT {
            self.jobs.remove(ended[0]);
        }
        let id = record.job_id.clone();
        let stop = CancellationToken::new();
        let pin = self.agent.pin();
        let running = Running { reads, notice, stop: stop.clone(), kill_reason: None, waiters: Vec::new(), pin };
        let summary = Summary { record, outcome: None };
        self.jobs.push(Job { summary, unread: String::new(), running: Some(running) });

        let ctx = Ctx::clone(&self.ctx);
        self.ctx.pipe(async move {
            let finished = ctx.run(format!("job:{id}"), |_| body(stop)).await.unwrap_or_else(|crash| Finished {
                outcome: Outcome::new(Status::Failed, crash.to_string()),
                unread: String::new(),
            });
            Message::Ended { id, finished }
        });
    }

    fn read(&mut self, id: &str, reply: Reply<String>) {
        let Some(job) = self.job(id) else { return };
        let unanswered = match job.running.as_ref().and_then(|running| running.reads.as_ref()) {
            // A body that has just ended takes no more requests. Its last output comes with `Ended`.
            Some(reads) => reads.send(reply).err().map(|refused| refused.0),
            None => Some(reply),
        };
        if let Some(reply) = unanswered {
            let _ = reply.send(std::mem::take(&mut job.unread));
        }
    }

    /// Logs a job's end, and tells whoever should know.
    fn end(&mut self, id: &str, Finished { mut outcome, unread }: Finished) {
        let agent = self.agent.clone();
        let Some(job) = self.job(id) else { return };
        let Some(Running { notice, kill_reason, waiters, pin, .. }) = job.running.take() else { return };
        if let Some(reason) = kill_reason.as_ref().filter(|it| outcome.status == Status::Killed && !it.is_empty()) {
            outcome.detail = format!("{}; {reason}", outcome.detail);
        }
        job.summary.outcome = Some(outcome.clone());
        job.unread = unread;
        let record = job.summary.record.clone();
        let logged = record.clone().settle(&agent, outcome.clone());

        let mut is_expected = kill_reason.is_some();
        for waiter in waiters {
            is_expected |= waiter.send(()).is_ok();
        }
        // In the agent's scope, so that a crash here cannot lose the notice of a job that the log shows as ended.
        agent.ctx().detach(async move {
            logged.await;
            if notice == Notice::OfEnd
                && !is_expected
                && let Err(fault) = agent.ctx().parallel(JobEnded { agent, record, outcome }).await
            {
                tracing::warn!("the end of a job was not announced: {}", describe(&*fault));
            }
            drop(pin);
        });
    }
}

impl Actor for AgentJobs {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Start { job, records, reply } => {
                // Logged here, so that this actor's start never takes a job in its mailbox for a lost one.
                self.ctx.reply_with(reply, self.agent.session().append_all(Durability::Buffered, records));
                self.start(*job);
            }
            Message::List(reply) => _ = reply.send(self.jobs.iter().map(|job| job.summary.clone()).collect()),
            Message::Read { id, reply } => self.read(&id, reply),
            Message::Wait { id, reply } => match self.running(&id) {
                Some(running) => {
                    running.waiters.retain(|waiter| !waiter.is_closed());
                    running.waiters.push(reply);
                }
                None => _ = reply.send(()),
            },
            Message::Kill { id, reason } => {
                if let Some(running) = self.running(&id) {
                    running.kill(&reason);
                }
            }
            Message::KillAll { reason } => {
                for running in self.jobs.iter_mut().filter_map(|job| job.running.as_mut()) {
                    running.kill(reason);
                }
            }
            Message::Ended { id, finished } => self.end(&id, finished),
        }
    }

    /// An agent that stops closes its jobs at its next start. One that outlives the plugin must hear now.
    async fn stopped(self) {
        if self.plugin.status().state != State::Running
            && let Err(fault) = recovery::after_jobs_stopped(&self.agent).await
        {
            tracing::warn!("the end of a job was not logged: {}", describe(&*fault));
        }
    }
}
