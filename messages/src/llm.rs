//! The model seam: requests, streams, and the adapters that turn one into the other.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use derive_new::new;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use troupe_kernel::{Ctx, Entry, Fault, Service, Waterfall};

use crate::agent::Agent;
use crate::content::{Block, Encoded, History, Message};
use crate::ids::CallId;

/// Which model to ask, and how. What is unset takes the route's default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CallConfig {
    #[new(into)]
    pub provider: String,
    #[new(into)]
    pub model: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub max_tokens: Option<u64>,
    /// Such as `off`, `low`, `high` or `max`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub reasoning_effort: Option<String>,
}

/// A tool as the model is told of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct ToolSpec {
    #[new(into)]
    pub name: String,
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
    pub specs: Vec<Arc<ToolSpec>>,
    #[serde(skip)]
    #[new(default)]
    pub encoded: Encoded,
}

/// What a request is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// A step of an agent's turn. It is refused unless the agent's log explains all of it.
    Step,
    /// A job on the side, such as a summary or a title.
    Side,
}

/// The `llm/stream` waterfall. It runs once per request; a listener may wrap the stream that it gets.
#[derive(Clone, new)]
#[non_exhaustive]
pub struct Request {
    pub purpose: Purpose,
    pub config: CallConfig,
    pub history: History,
    #[new(default)]
    pub system: Option<Arc<Message>>,
    #[new(default)]
    pub tools: Arc<ToolSet>,
    /// Whose request it is: who pays, and which tree waits its turn at the route.
    #[new(default)]
    pub agent: Option<Agent>,
    /// For the adapter: the history's images in base64, by attachment id. Any that is lost is missing.
    #[new(default)]
    pub images: BTreeMap<String, Arc<str>>,
}

impl Waterfall for Request {
    const NAME: &'static str = "llm/stream";
    type Output = Chunks;
}

/// A reply as it arrives. It ends with one [`Chunk::Finish`] or one failure. Dropping it cancels the request.
pub type Chunks = BoxStream<'static, Result<Chunk, Failure>>;

/// One piece of a reply. Every block is started, and ended with its whole content, before the finish.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Chunk {
    BlockStart {
        index: u32,
        block_type: BlockType,
    },
    TextDelta {
        index: u32,
        text: String,
    },
    ReasoningDelta {
        index: u32,
        text: String,
    },
    ToolCallDelta {
        index: u32,
        id: CallId,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        arguments_delta: String,
    },
    BlockEnd {
        index: u32,
        block: Block,
    },
    /// The totals so far.
    Usage {
        usage: Usage,
    },
    Finish {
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
    Text,
    Reasoning,
    ToolCall,
}

/// How a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Finish {
    pub kind: FinishKind,
}

/// Why the model stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FinishKind {
    Stop,
    ToolCalls,
    MaxTokens,
}

/// Tokens of one or more requests. The kinds do not overlap: `input_tokens` leaves out cached ones.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    /// The sum of the four.
    pub total_tokens: u64,
}

impl Usage {
    /// These counts, and their total.
    pub fn new(input_tokens: u64, output_tokens: u64, cache_read_tokens: u64, cache_write_tokens: u64) -> Self {
        let total_tokens =
            [output_tokens, cache_read_tokens, cache_write_tokens].into_iter().fold(input_tokens, u64::saturating_add);
        Self { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, total_tokens }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        *self = Self::new(
            self.input_tokens.saturating_add(more.input_tokens),
            self.output_tokens.saturating_add(more.output_tokens),
            self.cache_read_tokens.saturating_add(more.cache_read_tokens),
            self.cache_write_tokens.saturating_add(more.cache_write_tokens),
        );
    }
}

/// Why a request or a turn failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new, thiserror::Error)]
#[error("{code}: {message}")]
#[non_exhaustive]
pub struct Failure {
    /// One of [`code`], or a plugin's own.
    #[new(into)]
    pub code: String,
    #[new(into)]
    pub message: String,
    /// The HTTP status, if there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub status: Option<u16>,
    /// How long the provider asked us to wait.
    #[serde(skip)]
    #[new(default)]
    pub retry_after: Option<Duration>,
}

/// The codes of a [`Failure`] that more than one plugin acts on.
pub mod code {
    pub const AUTH: &str = "AUTH";
    pub const QUOTA: &str = "QUOTA";
    pub const RATE_LIMIT: &str = "RATE_LIMIT";
    pub const SERVER: &str = "SERVER";
    pub const TRANSPORT: &str = "TRANSPORT";
    pub const TIMEOUT: &str = "TIMEOUT";
    pub const STREAM_CLOSED: &str = "STREAM_CLOSED";
    pub const EMPTY_RESPONSE: &str = "EMPTY_RESPONSE";
    pub const INVALID_REQUEST: &str = "INVALID_REQUEST";
    pub const CONTEXT_WINDOW_EXCEEDED: &str = "CONTEXT_WINDOW_EXCEEDED";
    /// The request holds something that the log does not.
    pub const UNLOGGED_REQUEST: &str = "UNLOGGED_REQUEST";
    /// An actor crashed, or the process died, during the attempt.
    pub const CRASHED: &str = "CRASHED";
}

/// What is known of a model.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelInfo {
    pub context_window: Option<u64>,
    pub price: Option<Price>,
}

/// US dollars per million tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema, new)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Price {
    pub input: f64,
    pub output: f64,
    /// Default: as `input`.
    #[new(default)]
    pub cache_read: Option<f64>,
    /// Default: as `input`.
    #[new(default)]
    pub cache_write: Option<f64>,
}

impl Price {
    /// What `usage` costs, in US dollars.
    pub fn of(&self, usage: &Usage) -> f64 {
        let parts = [
            (usage.input_tokens, self.input),
            (usage.output_tokens, self.output),
            (usage.cache_read_tokens, self.cache_read.unwrap_or(self.input)),
            (usage.cache_write_tokens, self.cache_write.unwrap_or(self.input)),
        ];
        parts.iter().map(|(tokens, price)| *tokens as f64 * price / 1e6).sum()
    }
}

/// One provider of models. Register it with `ctx.register(Route::new(name, adapter))`.
pub trait Adapter: Send + Sync + 'static {
    /// Fills in the defaults that `config` leaves open, or refuses it.
    fn resolve(&self, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        let _ = config;
        Ok(ModelInfo::default())
    }

    /// Makes one attempt. Retries and rate limits are not its concern.
    fn stream(&self, request: Request) -> Chunks;
}

/// An adapter under its provider name.
#[non_exhaustive]
pub struct Route {
    pub provider: String,
    pub adapter: Arc<dyn Adapter>,
}

impl Route {
    /// Serves `provider` with `adapter`.
    pub fn new(provider: impl Into<String>, adapter: impl Adapter) -> Self {
        Self { provider: provider.into(), adapter: Arc::new(adapter) }
    }
}

impl Entry for Route {
    fn name(&self) -> &str {
        &self.provider
    }
}

/// Sends requests to the routes that `ctx`'s scope sees.
#[async_trait]
pub trait Llm: Send + Sync {
    /// Reads `provider/model`, or a bare model name as one of `current`'s provider.
    fn parse_model(&self, ctx: &Ctx, name: &str, current: &CallConfig) -> CallConfig;

    /// Fills in the defaults that `config` leaves open, or refuses it.
    fn resolve(&self, ctx: &Ctx, config: &mut CallConfig) -> Result<ModelInfo, Failure>;

    /// Runs the `llm/stream` waterfall, then the log invariant, the route's scheduler and its adapter.
    /// The model's failures come in the stream; a fault here means that an actor broke.
    async fn stream(&self, ctx: &Ctx, request: Request) -> Result<Chunks, Fault>;
}

impl dyn Llm {
    /// As [`Llm::resolve`], but waits for a route whose plugin is restarting.
    pub async fn await_resolve(&self, ctx: &Ctx, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        if let Ok(info) = self.resolve(ctx, config) {
            return Ok(info);
        }
        ctx.await_entries::<Route>().await;
        self.resolve(ctx, config)
    }
}

impl Service for dyn Llm {
    const KEY: &'static str = "llm";
}

/// The model of an agent that names none.
#[derive(Debug, Clone, new)]
#[non_exhaustive]
pub struct DefaultModel {
    pub config: CallConfig,
}

impl Service for DefaultModel {
    const KEY: &'static str = "agentDefaultModel";
}
