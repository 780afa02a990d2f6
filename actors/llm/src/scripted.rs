//! A model that says what it is told to, in process and without a key: for tests, demos and benchmarks.
//!
//! ```
//! use serde_json::json;
//! use troupe_llm::scripted::{Reply, ScriptedModel};
//!
//! // Replies in order, whoever asks.
//! let model = ScriptedModel::new([
//!     Reply::call("read", json!({"file_path": "notes.txt"})).reasoning("The notes should say."),
//!     Reply::say("The notes are empty."),
//! ]);
//!
//! // Or a reply for each request, which suits many agents at once.
//! let echo = ScriptedModel::from_fn(|request| {
//!     Reply::say(request.history.last().map(|node| node.message.text()).unwrap_or_default())
//! });
//! ```
//!
//! Mount it as a plugin, and choose the model [`ScriptedModel::MODEL`].

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{FutureExt, StreamExt, stream};
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::content::{Block, ToolCall};
use troupe_messages::ids::CallId;
use troupe_messages::llm::{
    Adapter, BlockType, CallConfig, Chunk, Chunks, Failure, Finish, FinishKind, ModelInfo, Price, Request, Route, Usage,
};

/// A scripted model: a [`Plugin`], and also an [`Adapter`] to register by hand. Clones share the script.
#[derive(Clone)]
#[must_use]
pub struct ScriptedModel {
    provider: String,
    info: ModelInfo,
    respond: Arc<dyn Fn(&Request) -> Reply + Send + Sync>,
    #[expect(clippy::disallowed_types, reason = "a test reads this list without awaiting, and after a shutdown")]
    recorded: Option<Arc<parking_lot::Mutex<Vec<Request>>>>,
}

impl ScriptedModel {
    /// The name to choose it by. It answers to any model name under its provider.
    pub const MODEL: &'static str = "scripted/model";

    /// Gives `replies` in order. A request after the last fails with `SCRIPT_ENDED`.
    pub fn new(replies: impl IntoIterator<Item = Reply>) -> Self {
        let replies = Vec::from_iter(replies);
        let next = AtomicUsize::new(0);
        let ended = || Reply::fail("SCRIPT_ENDED", "the scripted model has no reply left; add one to its script");
        Self::from_fn(move |_| replies.get(next.fetch_add(1, Ordering::Relaxed)).cloned().unwrap_or_else(ended))
    }

    /// Answers each request with what `respond` returns.
    pub fn from_fn(respond: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self { provider: "scripted".into(), info: ModelInfo::default(), respond: Arc::new(respond), recorded: None }
    }

    /// Serves another provider name than `scripted`.
    pub fn provider(self, name: impl Into<String>) -> Self {
        Self { provider: name.into(), ..self }
    }

    /// Declares a context window, in tokens.
    pub fn context_window(mut self, tokens: u64) -> Self {
        self.info.context_window = Some(tokens);
        self
    }

    /// Declares a price, so that money budgets apply.
    pub fn price(mut self, price: Price) -> Self {
        self.info.price = Some(price);
        self
    }

    /// Keeps every request for [`ScriptedModel::requests`]. Off by default, since it holds on to each history.
    pub fn recording(self) -> Self {
        Self { recorded: Some(Arc::default()), ..self }
    }

    /// The requests so far, oldest first, each without its `agent`.
    ///
    /// # Panics
    /// If the model is not [recording](ScriptedModel::recording).
    #[track_caller]
    pub fn requests(&self) -> Vec<Request> {
        self.recorded.as_ref().expect("call `.recording()` on the model to keep its requests").lock().clone()
    }
}

impl Plugin for ScriptedModel {
    const NAME: &'static str = "llm-scripted";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.register(Route::new(self.provider.clone(), self))?)
    }
}

impl Adapter for ScriptedModel {
    fn resolve(&self, _: &mut CallConfig) -> Result<ModelInfo, Failure> {
        Ok(self.info.clone())
    }

    fn stream(&self, request: Request) -> Chunks {
        if let Some(recorded) = &self.recorded {
            let mut copy = request.clone();
            copy.agent = None;
            recorded.lock().push(copy);
        }
        (self.respond)(&request).into_stream()
    }
}

/// One scripted reply. The default is an empty one.
#[derive(Clone, Default)]
#[must_use]
pub struct Reply {
    blocks: Vec<Block>,
    chunks: usize,
    usage: Option<Usage>,
    cut_off: bool,
    failure: Option<Failure>,
    gate: Option<Gate>,
}

impl Reply {
    /// Says `text`.
    pub fn say(text: impl Into<String>) -> Self {
        Self::default().and_say(text)
    }

    /// Calls a tool.
    pub fn call(tool: &str, arguments: Value) -> Self {
        Self::default().and_call(tool, arguments)
    }

    /// Fails with one of [`troupe_messages::llm::code`], or a code of your own.
    pub fn fail(code: &str, message: &str) -> Self {
        Self::default().and_fail(Failure::new(code, message))
    }

    /// Goes on to say `text`.
    pub fn and_say(self, text: impl Into<String>) -> Self {
        self.and_block(Block::text(text))
    }

    /// Goes on to call a tool.
    pub fn and_call(self, tool: &str, arguments: Value) -> Self {
        self.and_block(Block::ToolCall(ToolCall::new(CallId::random(), tool, arguments.to_string())))
    }

    /// Goes on with exactly this block, such as a call with a chosen id or with broken arguments.
    pub fn and_block(mut self, block: Block) -> Self {
        self.blocks.push(block);
        self
    }

    /// Fails after streaming its content.
    pub fn and_fail(self, failure: Failure) -> Self {
        Self { failure: Some(failure), ..self }
    }

    /// Reasons before all else.
    pub fn reasoning(mut self, text: impl Into<String>) -> Self {
        self.blocks.insert(0, Block::Reasoning { text: text.into() });
        self
    }

    /// Ends as cut off at the output limit.
    pub fn max_tokens(self) -> Self {
        Self { cut_off: true, ..self }
    }

    /// Streams each block in `count` deltas instead of one; a shorter block, a character at a time.
    pub fn chunks(self, count: usize) -> Self {
        Self { chunks: count, ..self }
    }

    /// Reports these token counts. The default is 100 in and 10 out, and none for a failure.
    pub fn usage(self, input: u64, output: u64) -> Self {
        Self { usage: Some(Usage::new(input, output, 0, 0)), ..self }
    }

    /// Streams its content, and then waits to end until `gate` is released.
    pub fn held(self, gate: &Gate) -> Self {
        Self { gate: Some(gate.clone()), ..self }
    }

    fn into_stream(self) -> Chunks {
        let calls = self.blocks.iter().any(|block| matches!(block, Block::ToolCall(_)));
        let kind = match (self.cut_off, calls) {
            (true, _) => FinishKind::MaxTokens,
            (false, true) => FinishKind::ToolCalls,
            (false, false) => FinishKind::Stop,
        };
        let usage = self.usage.or(self.failure.is_none().then(|| Usage::new(100, 10, 0, 0)));
        let last = self.failure.map_or(Ok(Chunk::Finish { reason: Finish::new(kind), replay_state: None }), Err);
        let content = (0..).zip(self.blocks).flat_map(move |(index, block)| block_chunks(index, block, self.chunks));
        let ending = async move {
            if let Some(gate) = self.gate {
                gate.pass().await;
            }
            stream::iter(usage.map(|usage| Ok(Chunk::Usage { usage })).into_iter().chain([last]))
        };
        stream::iter(content.map(Ok)).chain(ending.flatten_stream()).boxed()
    }
}

fn block_chunks(index: u32, block: Block, count: usize) -> Vec<Chunk> {
    let (block_type, whole) = match &block {
        Block::Text { text } => (BlockType::Text, text.as_str()),
        Block::Reasoning { text } => (BlockType::Reasoning, text.as_str()),
        Block::ToolCall(call) => (BlockType::ToolCall, call.arguments.as_str()),
        _ => (BlockType::Text, ""),
    };
    let mut chunks = vec![Chunk::BlockStart { index, block_type }];
    let mut rest = whole;
    for left in (1..=count.clamp(1, whole.len().max(1))).rev() {
        let (piece, after) = rest.split_at(rest.ceil_char_boundary(rest.len().div_ceil(left)));
        rest = after;
        let text = piece.to_owned();
        chunks.push(match &block {
            Block::ToolCall(call) => {
                let name = (chunks.len() == 1).then(|| call.name.clone());
                Chunk::ToolCallDelta { index, id: call.id.clone(), name, arguments_delta: text }
            }
            Block::Reasoning { .. } => Chunk::ReasoningDelta { index, text },
            _ => Chunk::TextDelta { index, text },
        });
        if rest.is_empty() {
            break;
        }
    }
    chunks.push(Chunk::BlockEnd { index, block });
    chunks
}

/// Holds [replies](Reply::held) open, so that a test can act while requests are in flight.
#[derive(Clone, Default)]
pub struct Gate {
    released: CancellationToken,
    /// Each reply that waits here has a receiver.
    held: watch::Sender<()>,
    arrived: Arc<Notify>,
}

impl Gate {
    /// A closed gate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets every reply go on, now and from now on.
    pub fn release(&self) {
        self.released.cancel();
    }

    /// How many replies wait here now. One that is cancelled leaves the count.
    pub fn held(&self) -> usize {
        self.held.receiver_count()
    }

    /// Waits until at least `count` replies wait here.
    pub async fn holding(&self, count: usize) {
        loop {
            let arrived = self.arrived.notified();
            if self.held() >= count {
                return;
            }
            arrived.await;
        }
    }

    /// Waits until no reply waits here.
    pub async fn emptied(&self) {
        self.held.closed().await;
    }

    async fn pass(&self) {
        let _held = self.held.subscribe();
        self.arrived.notify_waiters();
        self.released.cancelled().await;
    }
}
