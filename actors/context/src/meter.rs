//! About how many tokens an agent's next request will hold.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::Agent;
use troupe_messages::compaction::last_rewrite;
use troupe_messages::content::{Block, Message, Node};
use troupe_messages::llm::BYTES_PER_TOKEN;
use troupe_messages::session::State;

/// What a message or block costs besides its text.
const FRAMING: u64 = 4;
/// A guess for a block that is no text, such as an image.
const OPAQUE_BLOCK: u64 = 1500;

/// Counts tokens: what the provider last reported, plus an estimate of what came since.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TokenMeter {}

impl Service for TokenMeter {
    const KEY: &'static str = "tokenMeter";
}

impl Plugin for TokenMeter {
    const NAME: &'static str = "token-meter";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide(Arc::new(self))?)
    }
}

impl TokenMeter {
    pub(crate) fn tokens(&self, agent: &Agent) -> u64 {
        let session = agent.session();
        let state = session.state();
        match state.last_usage {
            Some((seq, usage)) if Some(seq) > last_rewrite(&state) && usage.total_tokens > usage.output_tokens => {
                let since = state.history.iter().rev().take_while(|node| node.seq > seq);
                usage.total_tokens.saturating_add(estimate_all(since))
            }
            _ => overhead(&state) + estimate_all(state.history.iter()),
        }
    }
}

fn of_bytes(bytes: usize) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN) as u64 + FRAMING
}

pub(crate) fn estimate(message: &Message) -> u64 {
    let block = |block: &Block| match block {
        Block::Text { text } | Block::Reasoning { text } => of_bytes(text.len()),
        Block::ToolCall(call) => of_bytes(call.name.len() + call.arguments.len()),
        _ => OPAQUE_BLOCK,
    };
    FRAMING + message.content.iter().map(block).sum::<u64>()
}

pub(crate) fn estimate_all<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> u64 {
    nodes.into_iter().map(|node| estimate(&node.message)).sum()
}

/// The system prompt and the tools, which no compaction can shrink.
pub(crate) fn overhead(state: &State) -> u64 {
    let tools = state.prefix.as_ref().and_then(|prefix| serde_json::to_vec(&prefix.tools).ok());
    estimate_all(&state.system) + of_bytes(tools.map_or(0, |json| json.len()))
}
