//! Subagents and budgets.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use derive_new::new;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use troupe_kernel::{Emit, Service};

use crate::agent::Agent;
use crate::content::Block;
use crate::ids::SessionId;
use crate::llm::CallConfig;
use crate::log::required;
use crate::records::{Cause, Ending};
use crate::tools::ToolError;

/// The most that an agent and all below it may spend. It is a log event; the latest one holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Budget {
    /// Tokens, input and output together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    /// US dollars.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cost: Option<f64>,
    /// Model requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_steps: Option<u64>,
    /// Milliseconds of work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_time_ms: Option<u64>,
}
required!(Budget, "budget/set");

/// A child to be started.
#[derive(Debug, Clone, new)]
#[non_exhaustive]
pub struct NewChild {
    /// Starting an id that the parent has started before reattaches to that child.
    pub id: SessionId,
    #[new(into)]
    pub label: String,
    #[new(into)]
    pub prompt: String,
    /// `spawn` starts it empty, `fork` with the parent's closed turns.
    #[new(value = r#""spawn".to_owned()"#)]
    pub provider: String,
    #[new(default)]
    pub cwd: Option<PathBuf>,
    #[new(default)]
    pub model: Option<CallConfig>,
    #[new(default)]
    pub preset: Option<String>,
    /// A JSON Schema for its result.
    #[new(default)]
    pub schema: Option<Value>,
    #[new(default)]
    pub budget: Option<Budget>,
    /// Counted from when it leaves the queue.
    #[new(default)]
    pub timeout: Option<Duration>,
    /// Gives it a git worktree of its own.
    #[new(default)]
    pub worktree: bool,
}

/// How a child ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Outcome {
    pub ending: Ending,
    /// Its last words, which after a failure are its partial work.
    pub content: Vec<Block>,
    /// Its value, if it had a schema and gave one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub structured: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub worktree: Option<WorktreeResult>,
}

/// What a child left in its worktree.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct WorktreeResult {
    pub branch: String,
    /// Against the commit that it started from, cut to a bound.
    pub diff: String,
    /// Where the worktree still is, if it was kept.
    pub path: Option<PathBuf>,
}

/// Starts and awaits children.
#[async_trait]
pub trait Subagents: Send + Sync {
    /// Queues a child and returns once that is on disk. Its end reaches the parent as a notice.
    async fn start(&self, parent: &Agent, child: NewChild) -> Result<(), ToolError>;

    /// Queues a child and waits for its end, with no notice. The parent holds no slot meanwhile.
    /// After a crash, the same id gives the stored outcome or continues the child; it never starts
    /// over. Dropping the future leaves the child's log as it is, to be continued.
    async fn run(&self, parent: &Agent, child: NewChild) -> Result<Outcome, ToolError>;

    /// Cancels a child, whether queued or running.
    fn interrupt(&self, parent: &Agent, child: &SessionId, cause: Cause);
}

impl Service for dyn Subagents {
    const KEY: &'static str = "subagents";
}

/// A child has left the queue.
#[derive(Debug, new)]
#[non_exhaustive]
pub struct ChildStarted {
    pub parent: SessionId,
    pub child: SessionId,
    pub label: String,
}

impl Emit for ChildStarted {
    const NAME: &'static str = "subagent/start";
}

/// A child has ended.
#[derive(Debug, new)]
#[non_exhaustive]
pub struct ChildFinished {
    pub parent: SessionId,
    pub child: SessionId,
    pub provider: String,
    pub outcome: Outcome,
}

impl Emit for ChildFinished {
    const NAME: &'static str = "subagent/end";
}
