//! `job_list`, `job_output` and `job_kill`, and the notice of a job's end.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::{Agent, Delivery};
use troupe_messages::content::{Message, Source};
use troupe_messages::prompt::Section;
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use super::records::{Registered, Settled};
use super::{Ended, Job, JobTable, NOTICE_KIND};
use crate::shell::push_line;

const GUIDANCE: &str = "You are told when a background job ends, so do not poll. Before your final answer, read the jobs \
    that matter and kill the rest.";
/// How long `job_kill` waits to see the job end.
const KILL_WAIT: Duration = Duration::from_secs(10);

/// Lets the model follow its background jobs.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct ToolJobs {
    /// How long `job_output` waits unless it says otherwise. Default: 30,000.
    wait_timeout_ms: NonZeroU64,
    /// The longest that it may wait. Default: 600,000.
    max_wait_timeout_ms: NonZeroU64,
    /// Whether the end of a job starts a turn in an idle agent. Default: `wakeup`.
    completion_delivery: Completion,
    /// How many turns jobs may start with no word from the user in between. Default: 16.
    max_consecutive_wakes: usize,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Completion {
    Wakeup,
    Quiet,
}

impl Default for ToolJobs {
    fn default() -> Self {
        Self {
            wait_timeout_ms: const { NonZeroU64::new(30_000).unwrap() },
            max_wait_timeout_ms: const { NonZeroU64::new(600_000).unwrap() },
            completion_delivery: Completion::Wakeup,
            max_consecutive_wakes: 16,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct List {}

#[derive(Deserialize, JsonSchema)]
struct Read {
    job_id: String,
    /// Wait for the job to end. If the time runs out first, it keeps running.
    wait: Option<bool>,
    /// How long to wait, in milliseconds.
    timeout_ms: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
struct Kill {
    job_id: String,
    /// Why, for the log.
    reason: Option<String>,
}

impl Plugin for ToolJobs {
    const NAME: &'static str = "tool-jobs";
    const INJECT: &'static [&'static str] = &[JobTable::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let tools = Arc::new(JobTools { config: self, table: ctx.service()? });
        let (lister, reader, killer) = (tools.clone(), tools.clone(), tools.clone());
        let list = move |List {}, call: Call| std::future::ready(Ok(lister.list(&call.agent)));
        ctx.register(Tool::new("job_list", "List your background jobs.", list).effects(Effects::None))?;
        let read = move |arguments, call| reader.clone().read(arguments, call);
        let description = "Read what a background job has printed since the last read, and its status.";
        ctx.register(Tool::new("job_output", description, read).effects(Effects::None))?;
        let kill = move |arguments, call| killer.clone().kill(arguments, call);
        let description = "End a background job and every process that it started.";
        ctx.register(Tool::new("job_kill", description, kill).effects(Effects::Repeatable))?;
        ctx.register(Section::new("tool:jobs", 106, GUIDANCE).for_tool("job_output"))?;
        ctx.on_parallel(move |ended| tools.clone().announce(ended));
        Ok(())
    }
}

struct JobTools {
    config: ToolJobs,
    table: Arc<JobTable>,
}

impl JobTools {
    fn list(&self, agent: &Agent) -> String {
        let line = |job: &Arc<Job>| {
            let Registered { job_id, kind, label, .. } = &job.record;
            let status = job.outcome().map_or("running".to_owned(), |outcome| outcome.status.to_string());
            format!("{job_id} [{kind}] {status} — {}", label.replace('\n', " "))
        };
        let lines: Vec<_> = self.table.of(agent).iter().map(line).collect();
        if lines.is_empty() { "(no background jobs)".to_owned() } else { lines.join("\n") }
    }

    fn find(&self, agent: &Agent, id: &str) -> Option<Arc<Job>> {
        self.table.of(agent).into_iter().find(|job| job.record.job_id == id)
    }

    async fn read(self: Arc<Self>, arguments: Read, call: Call) -> Result<String, ToolError> {
        let Some(job) = self.find(&call.agent, &arguments.job_id) else {
            return from_log(&call.agent, &arguments.job_id);
        };
        if arguments.wait == Some(true) {
            let ToolJobs { wait_timeout_ms, max_wait_timeout_ms, .. } = self.config;
            let limit = crate::wait_limit("timeout_ms", arguments.timeout_ms, wait_timeout_ms, max_wait_timeout_ms)?;
            let _ = call
                .cancel
                .run_until_cancelled(tokio::time::timeout(limit, job.ended()))
                .await
                .ok_or_else(crate::aborted)?;
        }
        // The status first: if it says that the job has ended, the read that follows is complete.
        let status = job.outcome().map_or("[status: running]".to_owned(), |outcome| outcome.to_string());
        let mut text =
            Some((job.read)()).filter(|text| !text.is_empty()).unwrap_or_else(|| "(no new output)".to_owned());
        push_line(&mut text, &status);
        Ok(text)
    }

    async fn kill(self: Arc<Self>, Kill { job_id, reason }: Kill, call: Call) -> Result<String, ToolError> {
        let Some(job) = self.find(&call.agent, &job_id) else { return from_log(&call.agent, &job_id) };
        if let Some(outcome) = job.outcome() {
            return Ok(format!("job {job_id} had already ended {outcome}"));
        }
        job.kill(reason.as_deref().unwrap_or_default());
        // The next command may need the port or the lock that the job holds.
        call.cancel.run_until_cancelled(tokio::time::timeout(KILL_WAIT, job.ended())).await;
        Ok(format!("requested cancellation of job {job_id}"))
    }

    async fn announce(self: Arc<Self>, ended: Arc<Ended>) -> Result<(), Fault> {
        let Ended { agent, job: Registered { job_id, kind, label, .. }, outcome } = &*ended;
        let wakes = self.config.completion_delivery == Completion::Wakeup
            && wakes_in_a_row(agent) < self.config.max_consecutive_wakes;
        let source = Source::new(NOTICE_KIND).with("woke", wakes && !agent.is_running());
        let text = format!("Background job {job_id} ({kind}: {label}) has ended {outcome}. job_output has its output.");
        // The id makes one notice of it, even if a preset mounts this plugin a second time.
        let notice = Message::notice(source, text).with_id(format!("{job_id}-ended"));
        agent.send(if wakes { Delivery::Steer } else { Delivery::Inject }, notice).await?;
        Ok(())
    }
}

/// How many turns jobs have started since the user last spoke. Each can start another job.
fn wakes_in_a_row(agent: &Agent) -> usize {
    let session = agent.session();
    let state = session.state();
    let sources =
        state.history.iter().rev().map(|node| &node.message.source).take_while(|source| source.kind != "user");
    sources.filter(|source| source.kind == NOTICE_KIND && source.details.get("woke") == Some(&true.into())).count()
}

/// What is still known of a job that is no longer in memory.
fn from_log(agent: &Agent, id: &str) -> Result<String, ToolError> {
    let settled = agent.session().state().own::<Settled>().rfind(|settled| settled.job.job_id == id);
    let unknown =
        || ToolError::new("JOB_NOT_FOUND", format!("you have no job {id}; job_list shows those that you have"));
    Ok(format!("(its output is no longer held)\n{}", settled.ok_or_else(unknown)?.outcome))
}
