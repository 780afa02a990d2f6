//! Writes a Messages request.

use bytes::Bytes;
use serde_json::{Value, json};
use troupe_messages::content::{Block, Message};
use troupe_messages::llm::{CallConfig, Request};

use crate::wire::body::json_inside;
use crate::wire::history::{self, Called, Context, NO_TEXT, Part, Piece, identifier};
use crate::wire::spans::{self, Span};
use crate::wire::{Dialect, Prompt, Target, Vendor};

/// The wire requires a cap.
const DEFAULT_CAP: u64 = 32_000;
const SMALLEST_BUDGET: u64 = 1024;
/// Models from before adaptive thinking, which take a budget instead.
const BUDGETED: [&str; 5] = ["claude-3", "-4-0", "-4-1", "-4-2025", "-4-5"];
const BEFORE_CLAUDE_5: [&str; 2] = ["claude-3", "-4"];

pub(in crate::wire) fn settings(dialect: Dialect, config: &CallConfig, body: &mut Value) {
    let cap = config.max_tokens.unwrap_or(DEFAULT_CAP);
    body["max_tokens"] = cap.into();
    match config.reasoning_effort.as_deref() {
        // These think unasked, and by default keep that from us, together with their remarks between calls.
        None if is_claude(config) && !BEFORE_CLAUDE_5.iter().any(|mark| config.model.contains(mark)) => {
            body["thinking"] = json!({"type": "adaptive", "display": "summarized"});
        }
        None => {}
        Some("off") => body["thinking"] = json!({"type": "disabled"}),
        Some(effort) if BUDGETED.iter().any(|mark| config.model.contains(mark)) => {
            let wanted = match effort {
                "minimal" | "low" => 2048,
                "medium" => 8192,
                _ => 16_384,
            };
            if cap >= 2 * SMALLEST_BUDGET {
                body["thinking"] = json!({"type": "enabled", "budget_tokens": u64::min(wanted, cap / 2)});
            }
        }
        Some(effort) => {
            let thinking = match dialect.vendor {
                Vendor::DeepSeek => json!({"type": "enabled"}),
                _ if is_claude(config) => json!({"type": "adaptive", "display": "summarized"}),
                _ => json!({"type": "adaptive"}),
            };
            body["thinking"] = thinking;
            body["output_config"] = json!({"effort": if effort == "minimal" { "low" } else { effort }});
        }
    }
    if let Some(control) = cache_control(dialect) {
        // At the top level the breakpoint moves with the conversation, and no message is rewritten.
        body["cache_control"] = control;
    }
}

fn is_claude(config: &CallConfig) -> bool {
    config.model.contains("claude")
}

/// Claude checks signatures wherever it is served.
fn checks_signatures(target: &Target<'_>) -> bool {
    target.dialect.vendor == Vendor::Anthropic || is_claude(target.config) && target.dialect.vendor != Vendor::DeepSeek
}

/// DeepSeek caches without being asked.
fn cache_control(dialect: Dialect) -> Option<Value> {
    (dialect.vendor != Vendor::DeepSeek).then(|| dialect.cache_control())?
}

pub(in crate::wire) fn prompt(target: &Target<'_>, request: &Request, prompt: &mut Prompt) {
    let Prompt { segments: out, binding, .. } = prompt;
    let system = target.system(request, |text| match cache_control(target.dialect) {
        // A breakpoint of its own lets every agent with these tools and this prompt share them.
        Some(control) => json!([{"type": "text", "text": text, "cache_control": control}]),
        None => text.into(),
    });
    if let Some(system) = system {
        out.extend([r#","system":"#.into(), system]);
    }
    target.write_tools(
        request,
        out,
        |tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters}),
    );
    if checks_signatures(target) {
        *binding = Some(history::fingerprint(out.iter().map(|segment| &segment[..])));
    }

    out.push(r#","messages":["#.into());
    let binding = binding.as_deref();
    spans::write(request, (target.cache_key, binding), out, |span, out| messages(span, target, binding, out));
    out.push("]".into());
}

fn messages(span: Span, target: &Target<'_>, binding: Option<&str>, out: &mut Vec<Bytes>) {
    let mut in_reply = None;
    history::walk(span, |part| {
        let is_reply = matches!(part, Part::Reply(..));
        out.push(Bytes::from(match (in_reply.replace(is_reply), is_reply) {
            (None, false) => r#"{"role":"user","content":["#,
            (None, true) => r#"{"role":"assistant","content":["#,
            (Some(true), false) => r#"]},{"role":"user","content":["#,
            (Some(false), true) => r#"]},{"role":"assistant","content":["#,
            (Some(_), _) => ",",
        }));
        let part = judge_context(part, target, binding);
        out.push(part.encoded(target, || {
            json_inside(&match part {
                Part::Input(message) => input(message, target),
                Part::Reply(message, context) => reply(message, context, target),
                Part::Result(message, call) => vec![result(message, call, target)],
            })
        }));
    });
    out.extend(in_reply.map(|_| "]}".into()));
}

/// Claude binds reasoning to the system prompt, tools and messages before it. Others do not care.
fn judge_context<'a>(part: Part<'a>, target: &Target<'_>, binding: Option<&str>) -> Part<'a> {
    let Part::Reply(message, context) = part else { return part };
    let rebound = |now| history::notes(message, target)["response"]["binding"].as_str().is_some_and(|it| it != now);
    let edited = binding.is_some_and(|now| context == Context::Edited || rebound(now));
    Part::Reply(message, if edited { Context::Edited } else { Context::Intact })
}

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn blocks(message: &Message, target: &Target<'_>) -> Vec<Value> {
    let blocks = message.content.iter().filter_map(|block| Piece::of(block, target)).map(|piece| match piece {
        Piece::Text(text) => text_block(text),
        Piece::Image { media_type, base64 } => {
            json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": base64}})
        }
    });
    blocks.collect()
}

fn input(message: &Message, target: &Target<'_>) -> Vec<Value> {
    let blocks = blocks(message, target);
    if blocks.is_empty() { vec![text_block(NO_TEXT)] } else { blocks }
}

fn result(message: &Message, call: Called<'_>, target: &Target<'_>) -> Value {
    let is_error = message.is_error == Some(true);
    let content = if is_error { input(message, target) } else { blocks(message, target) };
    json!({"type": "tool_result", "tool_use_id": call.wire_id(target), "content": content, "is_error": is_error})
}

fn reply(message: &Message, context: Context, target: &Target<'_>) -> Vec<Value> {
    let notes = &history::notes(message, target)["blocks"];
    let is_deepseek = target.dialect.vendor == Vendor::DeepSeek || target.config.model.starts_with("deepseek-");
    let takes_unsigned = is_deepseek || !checks_signatures(target) && history::is_own(message, target);
    let blocks = message.content.iter().enumerate().filter_map(|(index, block)| match block {
        Block::Text { text } if !text.trim().is_empty() => Some(text_block(text)),
        Block::Reasoning { text } if context == Context::Intact => {
            match (notes[index]["redacted"].as_str(), notes[index]["signature"].as_str()) {
                (Some(data), _) if !is_deepseek => Some(json!({"type": "redacted_thinking", "data": data})),
                (_, Some(signature)) => Some(json!({"type": "thinking", "thinking": text, "signature": signature})),
                (_, None) => takes_unsigned.then(|| json!({"type": "thinking", "thinking": text})),
            }
        }
        Block::ToolCall(call) => {
            let id = Called { reply: message, call }.wire_id(target);
            let input = history::arguments(call).unwrap_or_default();
            Some(json!({"type": "tool_use", "id": id, "name": identifier(&call.name, 64), "input": input}))
        }
        _ => None,
    });
    let mut blocks: Vec<_> = blocks.collect();
    if message.calls().next().is_none() && blocks.last().is_none_or(|last| last["type"] != "text") {
        blocks.push(text_block(NO_TEXT));
    }
    // DeepSeek refuses a request with tools while any reply lacks reasoning, even one that was written without.
    if is_deepseek && !blocks.iter().any(|block| block["type"] == "thinking") {
        blocks.insert(0, json!({"type": "thinking", "thinking": ""}));
    }
    blocks
}
