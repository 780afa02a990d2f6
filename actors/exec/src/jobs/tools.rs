//! `job_list`, `job_output` and `job_kill`, and the notice of a job's end.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Address, Ctx, Fault, Plugin, Service};
use troupe_messages::agent::{Agent, Delivery};
use troupe_messages::content::{Message, Source};
use troupe_messages::prompt::Section;
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use super::actor::{self, AgentJobs, JobEnded, Message as Request, Summary};
use super::records::{Registered, Settled, UNFOLLOWED};
use super::{JobService, NOTICE_KIND};
use crate::push_line;

const GUIDANCE: &str = "You are told when a background job ends, so do not poll. Before your final answer, read the jobs \
    that matter and kill the rest.";
/// How long `job_kill` waits to see the job end.
const KILL_WAIT: Duration = Duration::from_secs(10);

/// Lets the model follow its background jobs.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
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
    const INJECT: &'static [&'static str] = &[JobService::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.register(Tool::new("job_list", "List your background jobs.", list).effects(Effects::None))?;
        let read = move |arguments, call| self.read(arguments, call);
        let description = "Read what a background job has printed since the last read, and its status.";
        ctx.register(Tool::new("job_output", description, read).effects(Effects::None))?;
        let description = "End a background job and every process that it started.";
        ctx.register(Tool::new("job_kill", description, kill).effects(Effects::Repeatable))?;
        ctx.register(Section::new("tool:jobs", 106, GUIDANCE).for_tool("job_output"))?;
        ctx.on_parallel(move |ended| self.announce(ended));
        Ok(())
    }
}

async fn list(_: List, call: Call) -> Result<String, ToolError> {
    let line = |Summary { record: Registered { job_id, kind, label, .. }, outcome }| {
        let status = outcome.map_or("running".to_owned(), |outcome| outcome.status.to_string());
        format!("{job_id} [{kind}] {status} — {}", label.replace('\n', " "))
    };
    let lines: Vec<_> = actor::list(&call.agent).await?.into_iter().map(line).collect();
    Ok(if lines.is_empty() { "(no background jobs)".to_owned() } else { lines.join("\n") })
}

/// A job that is still in memory, and the actor that has it.
async fn find(agent: &Agent, id: &str) -> Result<Option<(Summary, Address<AgentJobs>)>, ToolError> {
    let job = actor::list(agent).await?.into_iter().find(|job| job.record.job_id == id);
    Ok(job.zip(agent.ctx().find()))
}

/// Waits for a job's end, for at most `limit`. What became of it is for the caller to ask.
async fn wait(call: &Call, id: &str, limit: Duration) -> Result<(), ToolError> {
    let Some(jobs) = call.agent.ctx().find::<AgentJobs>() else { return Ok(()) };
    let ended = jobs.ask_within(limit, |reply| Request::Wait { id: id.to_owned(), reply });
    call.cancel.run_until_cancelled(ended).await.map(drop).ok_or_else(crate::aborted)
}

async fn kill(Kill { job_id, reason }: Kill, call: Call) -> Result<String, ToolError> {
    let Some((job, jobs)) = find(&call.agent, &job_id).await? else { return from_log(&call.agent, &job_id) };
    if let Some(outcome) = job.outcome {
        return Ok(format!("job {job_id} had already ended {outcome}"));
    }
    jobs.tell(Request::Kill { id: job_id.clone(), reason: reason.unwrap_or_default() });
    // The next command may need the port or the lock that the job holds. A cancel does not undo the kill.
    let _ = wait(&call, &job_id, KILL_WAIT).await;
    Ok(format!("requested cancellation of job {job_id}"))
}

impl ToolJobs {
    async fn read(self, arguments: Read, call: Call) -> Result<String, ToolError> {
        let id = arguments.job_id;
        if arguments.wait == Some(true) {
            let limit =
                crate::wait_limit("timeout_ms", arguments.timeout_ms, self.wait_timeout_ms, self.max_wait_timeout_ms)?;
            wait(&call, &id, limit).await?;
        }
        // The status first: if it says that the job has ended, the read that follows is complete.
        let Some((job, jobs)) = find(&call.agent, &id).await? else { return from_log(&call.agent, &id) };
        let mut text = jobs.ask(|reply| Request::Read { id, reply }).await?;
        if text.is_empty() {
            text.push_str("(no new output)");
        }
        push_line(&mut text, &job.outcome.map_or("[status: running]".to_owned(), |outcome| outcome.to_string()));
        Ok(text)
    }

    async fn announce(self, ended: Arc<JobEnded>) -> Result<(), Fault> {
        let JobEnded { agent, record: Registered { job_id, kind, label, .. }, outcome } = &*ended;
        let wakes =
            self.completion_delivery == Completion::Wakeup && wakes_in_a_row(agent) < self.max_consecutive_wakes;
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
    let outcome = settled.ok_or_else(unknown)?.outcome;
    if outcome.detail == UNFOLLOWED {
        return Err(ToolError::new(
            "JOB_NOT_FOLLOWED",
            format!("job {id} can be neither read nor killed: {UNFOLLOWED}"),
        ));
    }
    Ok(format!("(its output is no longer held)\n{outcome}"))
}
