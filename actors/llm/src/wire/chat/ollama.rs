//! Ollama's own chat API, the only one in which it can be asked for a window and not to cut the prompt.
//!
//! Its tools and its list of messages are laid out as Chat's. Its stream is one JSON object to a line.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use troupe_messages::content::Message;
use troupe_messages::llm::{BlockType, CallConfig, Failure, Usage};

use super::decode::CallDelta;
use crate::wire::history::{self, Called, identifier};
use crate::wire::reply::{Reply, Stop};
use crate::wire::{Dialect, Reader, Target, Text, errors, parse, text};

pub(in crate::wire) fn settings(dialect: Dialect, config: &CallConfig, set: &mut impl FnMut(&str, Value)) {
    // Otherwise it drops old messages from a long prompt, and old tokens during a long reply.
    set("truncate", false.into());
    set("shift", false.into());
    let options = [("num_ctx", dialect.window), ("num_predict", config.max_tokens)];
    set("options", options.into_iter().filter_map(|(name, value)| Some((name, value?))).collect());
    match config.reasoning_effort.as_deref() {
        None => {}
        Some("off") => set("think", false.into()),
        Some("minimal" | "low") => set("think", "low".into()),
        Some("medium") => set("think", "medium".into()),
        Some(_) => set("think", "high".into()),
    }
}

pub(super) fn reply(message: &Message, target: &Target<'_>) -> Value {
    let mut wire = json!({"role": "assistant", "content": history::reply_text(message)});
    let thinking = history::reasoning(message);
    if !thinking.is_empty() && history::is_own(message, target) {
        wire["thinking"] = thinking.into();
    }
    let calls = message.calls().map(|call| {
        let function = json!({"name": identifier(&call.name, 64), "arguments": history::arguments(call)});
        json!({"id": call.id, "function": function})
    });
    let calls: Vec<_> = calls.collect();
    if !calls.is_empty() {
        wire["tool_calls"] = calls.into();
    }
    wire
}

pub(super) fn result(message: &Message, Called { call, .. }: Called<'_>, _: &Target<'_>) -> Value {
    let name = identifier(&call.name, 64);
    json!({"role": "tool", "tool_call_id": call.id, "tool_name": name, "content": history::paragraphs(message)})
}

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
