//! What goes to a model and comes back, as plain data. Logs and agents hold these, so they stand below the
//! [seam](crate::llm) that exports them.

mod failure;
mod usage;

use std::sync::Arc;

use derive_new::new;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::failure::{Failure, code};
pub use self::usage::{Price, Tier, Usage};
use crate::content::{Block, Encoded};
use crate::ids::CallId;

/// Which model to ask, and how. What is unset takes the route's default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CallConfig {
    /// The name of a [`Route`](crate::llm::Route).
    #[new(into)]
    pub provider: String,
    /// As the provider names it.
    #[new(into)]
    pub model: String,
    /// The longest reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub max_tokens: Option<u64>,
    /// Such as `off`, `low`, `high` or `max`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub reasoning_effort: Option<String>,
}

impl CallConfig {
    /// Reads `provider/model`, or a bare name as a model of this provider. Settings carry over only where
    /// they still apply.
    ///
    /// Whatever precedes the first slash is the provider, so a misspelt one is refused by name instead of
    /// being sent to another as part of a model's name.
    pub fn switched_to(&self, name: &str) -> Self {
        let name = name.trim();
        let (provider, model) = name.split_once('/').unwrap_or((&self.provider, name));
        let mut config = Self::new(provider, model);
        if provider == self.provider {
            config.reasoning_effort.clone_from(&self.reasoning_effort);
            config.max_tokens = self.max_tokens.filter(|_| model == self.model);
        }
        config
    }
}

/// A tool as the model is told of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct ToolSpec {
    /// What the model calls it by.
    #[new(into)]
    pub name: String,
    /// What it does and when to use it, in words for the model.
    #[new(into)]
    pub description: String,
    /// A JSON Schema.
    pub parameters: Value,
}

/// The tools of a request, sorted by name. Agents that see the same tools share one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, new)]
#[serde(transparent)]
#[non_exhaustive]
pub struct ToolSet {
    /// Sorted, so that the request's prefix stays the same.
    pub specs: Vec<Arc<ToolSpec>>,
    /// A cache for adapters.
    #[serde(skip)]
    #[new(default)]
    pub encoded: Encoded,
}

/// One piece of a reply. Every block is started, and ended with its whole content, before the finish.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Chunk {
    /// A block begins.
    BlockStart {
        /// Its place in the reply, which its later chunks repeat.
        index: u32,
        /// Which deltas follow.
        block_type: BlockType,
    },
    /// More of a text block.
    TextDelta {
        /// The block.
        index: u32,
        /// What to append.
        text: String,
    },
    /// More of a reasoning block.
    ReasoningDelta {
        /// The block.
        index: u32,
        /// What to append.
        text: String,
    },
    /// More of a call.
    ToolCallDelta {
        /// The block.
        index: u32,
        /// The call.
        id: CallId,
        /// The tool; at least one delta of a call has it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        /// What to append to its JSON.
        arguments_delta: String,
    },
    /// A block is complete.
    BlockEnd {
        /// The block.
        index: u32,
        /// All of it. The message is made from this, not from the deltas.
        block: Block,
    },
    /// The totals so far.
    Usage {
        /// It replaces any earlier one in this reply.
        usage: Usage,
    },
    /// The reply is complete.
    Finish {
        /// Why the model stopped.
        reason: Finish,
        /// What the adapter needs to send this reply back, such as signatures. It goes into the
        /// message's source; its `blocks` line up with the message's content.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        replay_state: Option<Value>,
    },
}

/// The kind of a block that is starting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum BlockType {
    /// A [`Block::Text`].
    Text,
    /// A [`Block::Reasoning`].
    Reasoning,
    /// A [`Block::ToolCall`].
    ToolCall,
}

/// How a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Finish {
    /// Why the model stopped.
    pub kind: FinishKind,
}

/// Why the model stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FinishKind {
    /// It had said all that it wanted to.
    Stop,
    /// It waits for the results of its calls.
    ToolCalls,
    /// It was cut off at the output limit.
    MaxTokens,
}
