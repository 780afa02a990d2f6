//! Background jobs. An agent that has any gets an actor, `jobs`, below which each runs in a task.

mod actor;
mod records;
mod recovery;
pub(crate) mod tools;

use std::num::NonZeroUsize;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::{Agent, Cancelled, Setup};
use troupe_messages::jobs::{Jobs, Work};
use troupe_messages::log::Draft;
use troupe_messages::tools::{Call, ToolError};

use self::actor::{AgentJobs, Message};
pub(crate) use self::actor::{Finished, NewJob, Notice};
use self::records::Detached;
pub(crate) use self::records::{COMMAND, Outcome, Registered, Status};

/// Holds a job's id in the environment of its processes.
pub(crate) const JOB_VARIABLE: &str = "TROUPE_JOB_ID";
/// The source of notices about jobs.
const NOTICE_KIND: &str = "tool-jobs";

/// Runs background jobs in this process.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct JobsLocal {
    /// How many jobs an agent may have running. Default: 10.
    max_concurrent_jobs_per_owner: Option<NonZeroUsize>,
    /// How much unread output a job keeps of each stream. Default: 262,144.
    retain_bytes: Option<NonZeroUsize>,
}

impl Plugin for JobsLocal {
    const NAME: &'static str = "jobs-local";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let service = Arc::new(JobService { config: self, ctx: ctx.clone() });
        ctx.provide(service.clone())?;
        ctx.provide::<dyn Jobs>(service)?;
        ctx.on_parallel(|setup: Arc<Setup>| async move { recovery::after_agent_stopped(&setup.agent).await });
        ctx.on(|cancelled: &Cancelled| {
            if let Some(jobs) = cancelled.agent.ctx().find::<AgentJobs>() {
                jobs.tell(Message::KillAll { reason: "its agent was cancelled" });
            }
        });
        Ok(())
    }
}

/// Hands jobs to their agents' actors.
pub(crate) struct JobService {
    config: JobsLocal,
    ctx: Ctx,
}

impl Service for JobService {
    const KEY: &'static str = "jobTable";
}

impl JobService {
    pub(crate) fn retain_bytes(&self) -> usize {
        self.config.retain_bytes.map_or(256 * 1024, NonZeroUsize::get)
    }

    pub(crate) async fn check_room(&self, agent: &Agent) -> Result<(), ToolError> {
        let limit = self.config.max_concurrent_jobs_per_owner.map_or(10, NonZeroUsize::get);
        if actor::list(agent).await?.iter().filter(|job| job.outcome.is_none()).count() >= limit {
            let message = format!(
                "the limit of {limit} running background jobs is reached; wait for one, or end one with job_kill"
            );
            return Err(ToolError::new("JOB_LIMIT_REACHED", message));
        }
        Ok(())
    }

    /// Lets a job go on after its call, and gives its id. `records` are those of its start that the log lacks.
    pub(crate) async fn adopt(&self, agent: &Agent, job: NewJob, mut records: Vec<Draft>) -> Result<String, ToolError> {
        let id = job.record.job_id.clone();
        if job.notice != Notice::Never {
            records.push(Detached { job_id: id.clone() }.into());
        }
        let jobs = AgentJobs::find_or_spawn(agent, &self.ctx);
        jobs.ask(|reply| Message::Start { job: Box::new(job), records, reply }).await??;
        Ok(id)
    }

    /// Starts a job whose only output is its result.
    async fn run(&self, call: &Call, record: Registered, work: Work, notice: Notice) -> Result<String, ToolError> {
        self.check_room(&call.agent).await?;
        let body = async move |stop: CancellationToken| {
            let (outcome, unread) = match work(stop.clone()).await {
                Ok(text) => (Outcome::new(Status::Completed, ""), text),
                Err(text) if stop.is_cancelled() => (Outcome::new(Status::Killed, "cancelled"), text),
                Err(text) => (Outcome::new(Status::Failed, ""), text),
            };
            Finished { outcome, unread }
        };
        let job = NewJob { record: record.clone(), body: Box::new(|stop| body(stop).boxed()), reads: None, notice };
        self.adopt(&call.agent, job, vec![record.into()]).await
    }
}

#[async_trait]
impl Jobs for JobService {
    async fn start(&self, call: &Call, kind: &str, label: &str, work: Work) -> Result<String, ToolError> {
        self.run(call, Registered::new(call, kind, label), work, Notice::OfEnd).await
    }

    async fn follow(&self, call: &Call, kind: &str, label: &str, work: Work) -> Result<String, ToolError> {
        self.run(call, Registered::new(call, kind, label), work, Notice::Never).await
    }
}
