//! Log events, as a person is shown them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ids::Seq;
use crate::llm::Failure;
use crate::log::{Event, Record, SurfaceOp};
use crate::records::{ActorRestarted, ToolResult};
use crate::workflow::{AgentEnd, AgentOutcome, AgentRetry, Request, ScriptCall};
use troupe_text::glimpse;

/// The arguments that say most about a call, best first.
const TELLING: [&str; 9] =
    ["command", "file_path", "pattern", "path", "description", "objective", "question", "url", "name"];

/// A part of a log, for a client that reads it bit by bit.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    events: Vec<Event>,
    next_seq: Seq,
    more: bool,
}

impl Page {
    /// The first `limit` of `events`, which were read from `from` on.
    pub fn new(mut events: Vec<Event>, from: Seq, limit: usize) -> Self {
        let more = events.len() > limit;
        events.truncate(limit);
        Self { next_seq: events.last().map_or(from, |event| event.seq + 1), events, more }
    }
}

/// One changed part of a file, with the lines around it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Edit {
    /// The file.
    pub path: PathBuf,
    /// Nothing for a new file.
    pub old_text: Option<String>,
    /// The same stretch after the change.
    pub new_text: String,
}

/// One item of a model's todo list.
#[derive(Debug, Deserialize)]
#[non_exhaustive]
pub struct Todo {
    /// What is to be done.
    pub content: String,
    /// `pending`, `in_progress` or `completed`.
    pub status: String,
}

/// The changes to files that a call reports.
pub fn edits(result: &ToolResult) -> Vec<Edit> {
    result.meta.as_ref().and_then(|meta| Vec::deserialize(meta.get("diffs")?).ok()).unwrap_or_default()
}

/// The whole todo list, if `event` sets it.
pub fn todos(event: &Event) -> Option<Vec<Todo>> {
    let data: Value = (event.kind == "todo/write").then(|| serde_json::from_str(event.data.get()).ok())??;
    Vec::deserialize(data.get("todos")?).ok()
}

/// A call on one short line: the tool, and what it acts on.
pub fn headline(tool: &str, arguments: &Value) -> String {
    let subject = TELLING.iter().find_map(|key| arguments[key].as_str());
    glimpse(&format!("{tool} {}", subject.unwrap_or_default()))
}

/// The record in `event`, unless it is compaction's stand-in for an earlier one.
pub fn fresh<R: Record>(event: &Event) -> Option<R> {
    (event.surface_op == Some(SurfaceOp::Append)).then(|| event.parse())?
}

/// A line about a wait before another attempt. Even a log file needs it, or an outage is minutes of silence.
pub fn retry(event: &Event) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Retry {
        failure: Failure,
        delay_ms: f64,
    }

    let data = (event.kind == "llm/retry").then(|| event.data.get())?;
    let Retry { failure, delay_ms } = serde_json::from_str(data).ok()?;
    Some(format!("retrying in {:.1} s after {}", delay_ms / 1000.0, glimpse(&failure.to_string())))
}

/// A line about a restart or a compaction.
pub fn remark(event: &Event) -> Option<String> {
    if let Some(ActorRestarted { actor, cause }) = event.parse() {
        return Some(format!("restarted {actor}: {}", glimpse(&cause)));
    }
    (event.kind == "compaction/start").then(|| "summarising the conversation".to_owned())
}

/// A line about a workflow's event, if it deserves one.
pub fn workflow_remark(event: &Event) -> Option<String> {
    let line = if let Some(AgentRetry { child_id, error, .. }) = event.parse() {
        format!("retrying as agent {child_id:.8} after {error}")
    } else if let Some(AgentEnd { outcome: AgentOutcome::Failed, child_id, error, .. }) = event.parse() {
        format!("agent {child_id:.8} failed: {}", error?)
    } else {
        match event.parse::<ScriptCall>()?.request {
            // What a script says on purpose is shown whole.
            Request::Log { text } => return Some(text),
            Request::Phase { title } => format!("phase: {title}"),
            Request::Thrown { text } => format!("an item threw {text}"),
            _ => return None,
        }
    };
    Some(glimpse(&line))
}
