//! Background jobs. Each runs in an actor that its agent owns, and keeps that agent loaded.

mod records;
mod recovery;
pub(crate) mod tools;

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Parallel, Plugin, Service, Spec, describe};
use troupe_messages::agent::{Agent, Cancelled, Setup};
use troupe_messages::jobs::{Jobs, Work};
use troupe_messages::tools::{Call, ToolError};

use self::records::{Detached, Registered};
pub(crate) use self::records::{Opened, Outcome, Status};
use crate::per_agent::PerAgent;

/// Holds a job's id in the environment of its processes.
pub(crate) const JOB_VARIABLE: &str = "TROUPE_JOB_ID";
/// The source of notices about jobs.
const NOTICE_KIND: &str = "tool-jobs";
/// How many ended jobs an agent keeps, with their unread output.
const ENDED_KEPT: usize = 32;

/// Runs background jobs in this process.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct JobsLocal {
    /// How many jobs an agent may have running. Default: 10.
    max_concurrent_jobs_per_owner: Option<NonZeroUsize>,
    /// How much unread output a job keeps of each stream. Default: 262,144.
    retain_bytes: Option<NonZeroUsize>,
    /// Has no effect: output is kept until it is read.
    #[serde(rename = "settledRetainBytes")]
    _settled_retain_bytes: Option<u64>,
    /// Has no effect: nothing polls.
    #[serde(rename = "pumpPollMs")]
    _pump_poll_ms: Option<u64>,
}

impl Plugin for JobsLocal {
    const NAME: &'static str = "jobs-local";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let table = Arc::new(JobTable { config: self, owned: PerAgent::default() });
        ctx.defer(table.clone().close());
        ctx.provide(table.clone())?;
        ctx.provide::<dyn Jobs>(table.clone())?;
        ctx.on_parallel(|setup: Arc<Setup>| recovery::close_lost_jobs(setup.agent.clone()));
        ctx.on(move |cancelled: &Cancelled| {
            table.of(&cancelled.agent).iter().for_each(|job| job.kill("its agent was cancelled"));
        });
        Ok(())
    }
}

/// Runs a job. The token asks for an end.
type Body = Box<dyn FnOnce(CancellationToken) -> BoxFuture<'static, Outcome> + Send>;

/// What a job needs in order to go on by itself.
pub(crate) struct Background {
    /// Takes the output that has not been read.
    pub(crate) read: Box<dyn Fn() -> String + Send + Sync>,
    pub(crate) work: Body,
    pub(crate) notice: Notice,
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

struct Job {
    record: Registered,
    read: Box<dyn Fn() -> String + Send + Sync>,
    stop: CancellationToken,
    why_killed: OnceLock<String>,
    /// Its receivers are the calls that wait for it.
    outcome: watch::Sender<Option<Outcome>>,
}

impl Job {
    fn kill(&self, reason: &str) {
        self.why_killed.get_or_init(|| reason.to_owned());
        self.stop.cancel();
    }

    fn outcome(&self) -> Option<Outcome> {
        self.outcome.borrow().clone()
    }

    async fn ended(&self) {
        let _ = self.outcome.subscribe().wait_for(Option::is_some).await;
    }
}

/// A job has ended, and its agent neither asked for that nor was waiting for it.
struct Ended {
    agent: Agent,
    job: Registered,
    outcome: Outcome,
}

impl Parallel for Ended {
    const NAME: &'static str = "job/ended";
}

pub(crate) struct JobTable {
    config: JobsLocal,
    owned: PerAgent<Mutex<Vec<Arc<Job>>>>,
}

impl Service for JobTable {
    const KEY: &'static str = "jobTable";
}

impl JobTable {
    pub(crate) fn retain_bytes(&self) -> usize {
        self.config.retain_bytes.map_or(256 * 1024, NonZeroUsize::get)
    }

    /// The agent's jobs, oldest first.
    fn of(&self, agent: &Agent) -> Vec<Arc<Job>> {
        self.owned.get(agent).map(|jobs| jobs.lock().clone()).unwrap_or_default()
    }

    pub(crate) fn check_room(&self, agent: &Agent) -> Result<(), ToolError> {
        let limit = self.config.max_concurrent_jobs_per_owner.map_or(10, NonZeroUsize::get);
        if self.of(agent).iter().filter(|job| job.outcome().is_none()).count() >= limit {
            let message = format!(
                "the limit of {limit} running background jobs is reached; wait for one, or end one with job_kill"
            );
            return Err(ToolError::new("JOB_LIMIT_REACHED", message));
        }
        Ok(())
    }

    /// Lets a job go on after its call, and gives its id.
    pub(crate) async fn adopt(&self, opened: Opened, background: Background) -> Result<String, ToolError> {
        let Background { read, work, notice } = background;
        let (agent, id) = (opened.agent.clone(), opened.id().to_owned());
        if notice != Notice::Never {
            agent.session().append(Detached { job_id: id.clone() }).await?;
        }
        let job = Arc::new(Job {
            record: opened.job.clone(),
            read,
            stop: CancellationToken::new(),
            why_killed: OnceLock::new(),
            outcome: watch::Sender::new(None),
        });
        {
            let jobs = self.owned.get_or_default(&agent);
            let mut jobs = jobs.lock();
            let ended = || jobs.iter().enumerate().filter(|(_, job)| job.outcome().is_some());
            if let Some((oldest, _)) = ended().next().filter(|_| ended().count() >= ENDED_KEPT) {
                jobs.remove(oldest);
            }
            jobs.push(job.clone());
        }
        let pin = agent.pin();
        agent.ctx().detach(async move {
            if let Err(fault) = live(opened, &job, work, notice).await {
                tracing::warn!("the end of job {} was not announced: {}", job.record.job_id, describe(&*fault));
            }
            drop(pin);
        });
        Ok(id)
    }

    /// Starts a job whose only output is its result.
    async fn start_work(
        &self,
        call: &Call,
        kind: &str,
        label: &str,
        work: Work,
        notice: Notice,
    ) -> Result<String, ToolError> {
        self.check_room(&call.agent)?;
        let result = Arc::new(Mutex::new(String::new()));
        let unread = result.clone();
        let work = move |stop: CancellationToken| {
            async move {
                let (status, text) = match work(stop.clone()).await {
                    Ok(text) => (Status::Completed, text),
                    Err(text) => (if stop.is_cancelled() { Status::Killed } else { Status::Failed }, text),
                };
                *result.lock() = text;
                Outcome::new(status, if status == Status::Killed { "cancelled" } else { "" })
            }
            .boxed()
        };
        let read = Box::new(move || std::mem::take(&mut *unread.lock()));
        self.adopt(Opened::log(call, kind, label).await?, Background { read, work: Box::new(work), notice }).await
    }

    async fn close(self: Arc<Self>) {
        let jobs: Vec<_> = self.owned.all().iter().flat_map(|jobs| jobs.lock().clone()).collect();
        jobs.iter().for_each(|job| job.kill("the jobs plugin was unloaded"));
        join_all(jobs.iter().map(|job| job.ended())).await;
    }
}

/// Runs a job in an actor of its own, logs its end, and tells whoever should know.
async fn live(opened: Opened, job: &Job, work: Body, notice: Notice) -> Result<(), Fault> {
    let (agent, stop) = (opened.agent.clone(), job.stop.clone());
    let ran = agent.ctx().run(Spec::new(format!("job:{}", opened.id())), |_| work(stop)).await;
    let mut outcome = ran.unwrap_or_else(|crash| Outcome::new(Status::Failed, crash.to_string()));
    if let Some(reason) = job.why_killed.get().filter(|reason| outcome.status == Status::Killed && !reason.is_empty()) {
        outcome.detail = format!("{}; {reason}", outcome.detail);
    }
    opened.settle(&outcome).await;
    let expected = job.stop.is_cancelled() || job.outcome.receiver_count() > 0;
    job.outcome.send_replace(Some(outcome.clone()));
    if expected || notice != Notice::OfEnd {
        return Ok(());
    }
    agent.ctx().parallel(Ended { agent: agent.clone(), job: job.record.clone(), outcome }).await
}

#[async_trait]
impl Jobs for JobTable {
    async fn start(&self, call: &Call, kind: &str, label: &str, work: Work) -> Result<String, ToolError> {
        self.start_work(call, kind, label, work, Notice::OfEnd).await
    }

    async fn follow(&self, call: &Call, kind: &str, label: &str, work: Work) -> Result<String, ToolError> {
        self.start_work(call, kind, label, work, Notice::Never).await
    }
}
