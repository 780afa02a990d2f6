//! Writes a request to Ollama. Its tools and its list of messages are laid out as Chat's.

use serde_json::{Value, json};
use troupe_messages::content::Message;
use troupe_messages::llm::CallConfig;

use crate::wire::history::{self, Called, identifier};
use crate::wire::{Dialect, Target};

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

pub(in crate::wire) fn reply(message: &Message, target: &Target<'_>) -> Value {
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

pub(in crate::wire) fn result(message: &Message, Called { call, .. }: Called<'_>, _: &Target<'_>) -> Value {
    let name = identifier(&call.name, 64);
    json!({"role": "tool", "tool_call_id": call.id, "tool_name": name, "content": history::paragraphs(message)})
}
