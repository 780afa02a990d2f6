//! Ollama's own chat API, the only one in which it can be asked for a window and not to cut the prompt.
//!
//! Its tools and its list of messages are laid out as Chat's. Its stream is one JSON object to a line.

use serde_json::{Value, json};
use troupe_messages::content::Message;
use troupe_messages::llm::{BlockType, CallConfig, Failure, Usage};

use crate::wire::history::{self, Called, identifier};
use crate::wire::reply::{Reply, Stop};
use crate::wire::usage::count;
use crate::wire::{Dialect, Reader, Target, errors, field, parse};

pub(in crate::wire) fn settings(dialect: Dialect, config: &CallConfig, body: &mut Value) {
    // Otherwise it drops old messages from a long prompt, and old tokens during a long reply.
    body["truncate"] = false.into();
    body["shift"] = false.into();
    let options = [("num_ctx", dialect.window), ("num_predict", config.max_tokens)];
    body["options"] = options.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    match config.reasoning_effort.as_deref() {
        None => {}
        Some("off") => body["think"] = false.into(),
        Some("minimal" | "low") => body["think"] = "low".into(),
        Some("medium") => body["think"] = "medium".into(),
        Some(_) => body["think"] = "high".into(),
    }
}

pub(super) fn reply(message: &Message, target: &Target<'_>) -> Value {
    let mut wire = json!({"role": "assistant", "content": history::reply_text(message)});
    let thinking = history::reasoning(message);
    if !thinking.is_empty() && history::is_own(message, target) {
        wire["thinking"] = thinking.into();
    }
    let calls = message.calls().map(|call| {
        let arguments = history::arguments(call).unwrap_or_default();
        json!({"id": call.id, "function": {"name": identifier(&call.name, 64), "arguments": arguments}})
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

pub(in crate::wire) struct Ollama;

impl Reader for Ollama {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        let event: Value = parse(data)?;
        if !event["error"].is_null() {
            return Err(errors::classify(None, data));
        }
        let message = &event["message"];
        reply.write(BlockType::Reasoning, field(message, "thinking"))?;
        reply.write(BlockType::Text, field(message, "content"))?;
        // Calls always come whole.
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            let arguments = &call["function"]["arguments"];
            let block = reply.start(BlockType::ToolCall, None)?;
            reply.identify(block, field(call, "id"), field(&call["function"], "name"));
            if !arguments.is_null() {
                reply.extend(block, &arguments.to_string())?;
            }
            reply.complete(block);
        }
        if event["done"] != true {
            return Ok(());
        }
        reply.usage = Some(Usage::new(count(&event["prompt_eval_count"]), count(&event["eval_count"]), 0, 0));
        reply.finish(if event["done_reason"] == "length" { Stop::OutOfTokens } else { Stop::Done })
    }
}
