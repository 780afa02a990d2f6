//! Reads Ollama's stream, which is one JSON object to a line.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use troupe_messages::llm::{BlockType, Failure, Usage};

use crate::wire::chat::decode::CallDelta;
use crate::wire::reply::{Reply, Stop};
use crate::wire::{Reader, Text, errors, parse, text};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    message: Option<Piece<'a>>,
    #[serde(default)]
    done: bool,
    done_reason: Option<Text<'a>>,
    prompt_eval_count: Option<u64>,
    eval_count: Option<u64>,
    error: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Piece<'a> {
    #[serde(borrow)]
    thinking: Option<Text<'a>>,
    content: Option<Text<'a>>,
    /// They have Chat's shape, and always come whole.
    tool_calls: Option<Vec<CallDelta<'a>>>,
}

pub(in crate::wire) struct Ollama;

impl Reader for Ollama {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        let event: Event<'_> = parse(data)?;
        if event.error.is_some() {
            return Err(errors::classify(None, data));
        }
        let piece = event.message.unwrap_or_default();
        reply.write(BlockType::Reasoning, text(&piece.thinking))?;
        reply.write(BlockType::Text, text(&piece.content))?;
        for CallDelta { id, function, .. } in piece.tool_calls.into_iter().flatten() {
            let function = function.unwrap_or_default();
            reply.end_text();
            let block = reply.start(BlockType::ToolCall)?;
            reply.identify(block, text(&id), text(&function.name));
            reply.extend(block, function.arguments.map_or("", RawValue::get))?;
            reply.complete(block);
        }
        if !event.done {
            return Ok(());
        }
        reply.usage = Some(Usage::new(event.prompt_eval_count.unwrap_or(0), event.eval_count.unwrap_or(0), 0, 0));
        reply.finish(if text(&event.done_reason) == "length" { Stop::OutOfTokens } else { Stop::Done })
    }

    fn whole(&mut self, body: &str, reply: &mut Reply) -> Result<(), Failure> {
        self.event(body, reply)
    }
}
