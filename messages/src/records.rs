//! The log events of a turn. A seam's own events stand in that seam's module.

use std::fmt;
use std::sync::Arc;

use derive_new::new;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::content::Message;
use crate::ids::{CallId, MessageId};
use crate::log::{Record, required};
use crate::model::{CallConfig, Chunk, Failure, FinishKind, ToolSet, Usage};

/// A step's place in its session. Both count from 1.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct At {
    /// Within the session.
    pub turn: u32,
    /// Within the turn.
    pub step: u32,
}

/// A turn opens, before any input is claimed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct TurnStart {
    /// One more than the last, from 1.
    pub turn: u32,
}
required!(TurnStart, "turn/start");

/// A turn closes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct TurnEnd {
    /// As in its [`TurnStart`].
    pub turn: u32,
    /// Why it ended.
    pub reason: Ending,
}
required!(TurnEnd, "turn/end");

/// Why a turn ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Ending {
    /// The model answered, and nothing is owed.
    Completed,
    /// A reply in it was cut off at the output limit.
    MaxTokens,
    /// A plugin refused its input.
    Blocked,
    /// The process died, and a plain resume closed it.
    Interrupted,
    /// It was cancelled.
    Aborted {
        /// By whom.
        reason: Cause,
    },
    /// A request failed for good, or the agent kept crashing.
    Error {
        /// The last failure.
        error: Failure,
    },
    /// A budget ran out. With more, the work can be continued.
    Budget {
        /// Which budget, and whose.
        error: Failure,
    },
}

impl Ending {
    /// Its `kind` in the log.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::MaxTokens => "max-tokens",
            Self::Blocked => "blocked",
            Self::Interrupted => "interrupted",
            Self::Aborted { .. } => "aborted",
            Self::Error { .. } => "error",
            Self::Budget { .. } => "budget",
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error { error } | Self::Budget { error } => error.fmt(f),
            Self::Aborted { reason } => write!(f, "aborted ({})", reason.kind),
            other => f.write_str(other.kind()),
        }
    }
}

/// Who or what cancelled a turn.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Cause {
    /// `user`, `parent`, or a plugin's own word such as `timeout`.
    #[new(into)]
    pub kind: String,
}

impl Cause {
    /// A person did.
    pub fn user() -> Self {
        Self::new("user")
    }

    /// The agent above did, or was itself cancelled.
    pub fn parent() -> Self {
        Self::new("parent")
    }
}

/// A step opens: one model request, and the tools that it calls.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepStart(pub At);
required!(StepStart, "step/start");

/// A step closes. Every call in it has its result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepEnd(pub At);
required!(StepEnd, "step/end");

/// One of an agent's two input queues.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Queue {
    /// Each message gets a turn of its own.
    NextTurn,
    /// The next step takes all of them.
    NextStep,
}

/// An input queue changes, as by `Vec::splice`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct InboxSpliced {
    /// The queue.
    pub target: Queue,
    /// The index at which it changes.
    pub start: usize,
    /// How many messages leave from there.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub removed_count: usize,
    /// What takes their place.
    pub inserted: Vec<Arc<Message>>,
    /// The inserted messages wait for a turn, and start none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[new(default)]
    pub quiet: bool,
}
required!(InboxSpliced, "agent/inbox/spliced");

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// The system prompt, from here on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct SystemMessage {
    /// The turn that it belongs to.
    pub turn: u32,
    /// The step within that turn.
    pub step: u32,
    /// The whole prompt.
    pub message: Arc<Message>,
}
required!(SystemMessage, "system/message", surface: true);

/// Input enters the conversation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UserMessage(pub Arc<Message>);
required!(UserMessage, "user/message", surface: true);

/// The settings and tools of requests, from here on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct RequestHeader {
    /// All of them, not only what changed.
    pub header: RequestPrefix,
    /// `initial` or `change`; imported logs have others.
    #[new(into)]
    pub reason: String,
}
required!(RequestHeader, "request/header");

/// What a request holds besides messages.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct RequestPrefix {
    /// The model and its settings, with defaults filled in.
    pub config: CallConfig,
    /// What the model is offered.
    #[serde(default)]
    pub tools: Arc<ToolSet>,
}

/// The model in use, from here on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RequestContext {
    /// The name of its route.
    pub provider: String,
    /// As the provider names it.
    pub model: String,
    /// In tokens, if known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context_window: Option<u64>,
}
required!(RequestContext, "request/context");

/// One piece of a model's stream.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct AssistantChunk {
    /// The turn that it belongs to.
    pub turn: u32,
    /// The step within that turn.
    pub step: u32,
    /// As the `llm/stream` waterfall gave it.
    pub chunk: Chunk,
}
required!(AssistantChunk, "assistant/chunk");

/// The model's reply.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct AssistantMessage {
    /// The turn that it belongs to.
    pub turn: u32,
    /// The step within that turn.
    pub step: u32,
    /// Its text, reasoning and calls.
    pub message: Arc<Message>,
    /// What the provider counted for this request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub usage: Option<Usage>,
    /// Why the model stopped, if it did so by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub finish: Option<FinishKind>,
    /// The user cut it short.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[new(default)]
    pub interrupted: bool,
}
required!(AssistantMessage, "assistant/message", surface: true);

/// A request that failed or was lost. The model never sees what it streamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct AssistantAttempt {
    /// The turn that it belongs to.
    pub turn: u32,
    /// The step within that turn.
    pub step: u32,
    /// What went wrong, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// What the provider had counted by then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub usage: Option<Usage>,
}
required!(AssistantAttempt, "assistant/attempt");

/// A call is about to run. For a tool with effects this is on disk first.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ToolCalled {
    /// The turn that it belongs to.
    pub turn: u32,
    /// The step within that turn.
    pub step: u32,
    /// As in the reply that made the call.
    pub call_id: CallId,
    /// The tool.
    pub name: String,
    /// As the model wrote them, which may not be valid JSON.
    pub arguments: String,
}
required!(ToolCalled, "tool/call");

/// A call's one result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ToolResult {
    /// The turn that it belongs to.
    pub turn: u32,
    /// The step within that turn.
    pub step: u32,
    /// What the model sees. It names the call.
    pub message: Arc<Message>,
    /// Set if the call failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub error: Option<ErrorCode>,
    /// For front ends, such as a diff. The model does not see it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub meta: Option<Value>,
    /// The turn ends with this step, without another request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[new(default)]
    pub concludes_turn: bool,
}
required!(ToolResult, "tool/result", surface: true);

/// The kind of a failed call.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct ErrorCode {
    /// `ToolError`; imported logs have others.
    #[new(value = r#""ToolError".to_owned()"#)]
    pub name: String,
    /// Such as `FS_NOT_FOUND`.
    #[new(into)]
    pub code: String,
}

/// What came before was resumed, or inherited by a fork.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct EndSeed {
    /// The events before it are another session's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inherited: bool,
}
required!(EndSeed, "session/end-seed");

/// An actor that this agent relies on failed and was restarted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct ActorRestarted {
    /// Its path in the actor tree.
    pub actor: String,
    /// Its panic or error.
    pub cause: String,
}

impl Record for ActorRestarted {
    const TYPE: &'static str = "actor/restarted";
}

/// Input crashed the agent every time, and was taken out of the inbox unanswered.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct InputSetAside {
    /// The messages that were taken out.
    pub message_ids: Vec<MessageId>,
    /// The last crash.
    pub cause: String,
}

impl Record for InputSetAside {
    const TYPE: &'static str = "agent/input-set-aside";
}
