//! Tests of the wires, as data fed to a few helpers.

mod errors;
mod requests;
mod splits;
mod streams;
mod tags;

use serde_json::Value;
use troupe_messages::content::{Block, ToolCall};
use troupe_messages::llm::{Chunk, Failure, FinishKind, Usage};

use super::{Wire, decode};

/// A response body with one event for each value.
fn events(values: impl IntoIterator<Item = Value>) -> String {
    values.into_iter().map(|value| format!("data: {value}\n\n")).collect()
}

fn call(id: &str, name: &str, arguments: &str) -> Block {
    Block::ToolCall(ToolCall::new(id, name, arguments))
}

fn reasoning(text: &str) -> Block {
    Block::Reasoning { text: text.into() }
}

/// What a reply's chunks amount to.
#[derive(Debug, PartialEq)]
struct Outcome {
    blocks: Vec<Block>,
    usage: Option<Usage>,
    replay: Value,
    end: Result<FinishKind, Failure>,
}

impl Outcome {
    fn of(wire: Wire, body: &str) -> Self {
        Self::from_chunks(decode(wire, [body.as_bytes()]))
    }

    /// Also checks the contract of a stream: one ending, and blocks that start, grow and end in order.
    fn from_chunks(mut chunks: Vec<Result<Chunk, Failure>>) -> Self {
        let (end, replay) = match chunks.pop().unwrap() {
            Ok(Chunk::Finish { reason, replay_state }) => (Ok(reason.kind), replay_state.unwrap_or_default()),
            other => (Err(other.unwrap_err()), Value::Null),
        };
        let (mut streamed, mut blocks, mut usage) = (Vec::<String>::new(), Vec::new(), None);
        for chunk in chunks {
            match chunk.unwrap() {
                Chunk::BlockStart { index, .. } => {
                    assert_eq!(index as usize, streamed.len());
                    streamed.push(String::new());
                }
                Chunk::TextDelta { index, text }
                | Chunk::ReasoningDelta { index, text }
                | Chunk::ToolCallDelta { index, arguments_delta: text, .. } => {
                    assert!(index as usize >= blocks.len(), "a delta after its block's end");
                    streamed[index as usize].push_str(&text);
                }
                Chunk::BlockEnd { index, block } => {
                    assert_eq!(index as usize, blocks.len());
                    let deltas = &streamed[index as usize];
                    match &block {
                        Block::Text { text } | Block::Reasoning { text } => assert_eq!(text, deltas),
                        Block::ToolCall(call) => assert!(call.arguments == *deltas || deltas.trim().is_empty()),
                        other => panic!("{other:?}"),
                    }
                    blocks.push(block);
                }
                Chunk::Usage { usage: total } => usage = Some(total),
                other => panic!("{other:?} before the end"),
            }
        }
        assert!(end.is_err() || blocks.len() == streamed.len(), "a block never ended");
        Self { blocks, usage, replay, end }
    }

    fn code(&self) -> &str {
        &self.end.as_ref().unwrap_err().code
    }
}
