//! What the logs say of children. A parent's log alone tells which of them have work left.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use troupe_messages::content::Message;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::CallConfig;
use troupe_messages::log::Record;
use troupe_messages::subagent::{Budget, Outcome, Specialty};

use super::worktree::Worktree;

/// dsh's word for a child that can be sent more after it has ended, as all of ours can.
pub(super) const CONTINUABLE: &str = "continuable";

/// In the parent: it has a new child.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Catalog {
    pub(super) version: u32,
    pub(super) child_id: SessionId,
    pub(super) child_created_at: u64,
    pub(super) mode: String,
    #[serde(default)]
    pub(super) label: String,
    /// Absent in dsh's logs, whose children exist already.
    #[serde(default)]
    pub(super) terms: Terms,
}

/// All that it takes to make the child, however long it waits in the queue.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Terms {
    pub(super) provider: String,
    pub(super) prompt: String,
    /// How many turns the parent had closed.
    pub(super) turns: u32,
    /// The root of its sandbox.
    pub(super) workspace: PathBuf,
    /// Where its relative paths start, if not at the root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) directory: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) model: Option<CallConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) preset: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) schema: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) budget: Option<Budget>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) timeout_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) worktree: Option<Worktree>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) specialty: Option<Specialty>,
    /// Any worker of a fleet may run it. Without a fleet it runs beside its parent all the same.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) placed: bool,
}

/// In the parent: a child has something to do. It is owed until a [`Settled`] counts it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Queued {
    pub(super) child_id: SessionId,
    pub(super) work: Work,
    /// Whether the end reaches the parent as a notice. If not, a caller waits for it.
    pub(super) notify: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(super) enum Work {
    /// The prompt in its [`Terms`].
    Prompt,
    Message {
        message: Box<Message>,
    },
    /// The turn that a budget cut short.
    Continue,
}

/// In the parent: a child has ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Settled {
    pub(super) child_id: SessionId,
    /// How many of the child's [`Queued`] events are done with, counted from its first.
    pub(super) through: usize,
    pub(super) settled_at: u64,
    pub(super) notify: bool,
    pub(super) outcome: Outcome,
}

/// In the root: the tree has one more agent, at whatever depth.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Member {
    pub(super) child_id: SessionId,
    pub(super) parent_id: SessionId,
    pub(super) label: String,
}

/// In the child: how it came to be.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    pub(super) version: u32,
    pub(super) mode: String,
    pub(super) provider: String,
    pub(super) label: String,
    pub(super) agent_provider: Option<String>,
    pub(super) agent_model: Option<String>,
}

impl Record for Catalog {
    const TYPE: &'static str = "subagent/catalog";
}

impl Record for Queued {
    const TYPE: &'static str = "subagent/queued";
}

impl Record for Settled {
    const TYPE: &'static str = "subagent/settled";
}

impl Record for Member {
    const TYPE: &'static str = "subagent/member";
}

impl Record for Descriptor {
    const TYPE: &'static str = "subagent/descriptor";
}
