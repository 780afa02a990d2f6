//! How many tokens an agent's next request will hold, at a cost that does not grow with its history.

use std::sync::Arc;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Plugin, Service};
use troupe_messages::agent::Agent;
use troupe_messages::compaction::last_rewrite;
use troupe_messages::content::{Block, Message, Node};
use troupe_messages::ids::Seq;
use troupe_messages::llm::BYTES_PER_TOKEN;
use troupe_messages::session::State;

/// What a message or block costs besides its text.
const FRAMING: u64 = 4;
/// A guess for a block that is no text, such as an image.
const OPAQUE_BLOCK: u64 = 1500;
/// A history up to this long is summed afresh, so that short-lived agents need no tally.
const SHORT: usize = 32;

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
        let rewritten = last_rewrite(&state);
        match state.last_usage {
            Some((seq, usage)) if Some(seq) > rewritten && usage.total_tokens > usage.output_tokens => {
                let since = state.history.iter().rev().take_while(|node| node.seq > seq);
                usage.total_tokens.saturating_add(estimate_all(since))
            }
            _ if state.history.len() <= SHORT => overhead(&state) + estimate_all(state.history.iter()),
            _ => {
                let ctx = agent.ctx();
                let tally = ctx.entries::<Tally>().first().cloned().unwrap_or_else(|| {
                    let _already_there = ctx.register(Tally::default());
                    Arc::default()
                });
                tally.0.lock().advance(&state, rewritten)
            }
        }
    }
}

/// The running estimate of one agent whose provider reports no usage.
#[derive(Default)]
struct Tally(Mutex<Counted>);

impl Entry for Tally {
    fn name(&self) -> &str {
        "tally"
    }
}

#[derive(Default)]
struct Counted {
    /// The position and seq of the last node counted.
    last: Option<(usize, Seq)>,
    rewritten: Option<Seq>,
    tokens: u64,
}

impl Counted {
    fn advance(&mut self, state: &State, rewritten: Option<Seq>) -> u64 {
        let history = &state.history;
        let holds = |(at, seq): &(usize, Seq)| history.get(*at).is_some_and(|node| node.seq == *seq);
        self.tokens = match self.last.filter(holds) {
            Some((at, _)) if rewritten == self.rewritten => self.tokens + estimate_all(&history[at + 1..]),
            _ => overhead(state) + estimate_all(history.iter()),
        };
        (self.last, self.rewritten) = (history.last().map(|node| (history.len() - 1, node.seq)), rewritten);
        self.tokens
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_counts_each_message_once_and_starts_over_after_a_rewrite() {
        let node = |seq, bytes| Node::new(seq, Message::user("x".repeat(bytes)).into());
        let (mut state, mut counted) = (State::default(), Counted::default());
        state.history = vec![node(1, 400), node(2, 400)].into();
        let before = counted.advance(&state, None);

        // Were old messages counted again, this change to one would show.
        state.history = vec![node(1, 0), node(2, 400), node(3, 40)].into();
        assert_eq!(counted.advance(&state, None), before + estimate(&node(3, 40).message));
        assert_eq!(counted.advance(&state, Some(4)), overhead(&state) + estimate_all(state.history.iter()));
    }
}
