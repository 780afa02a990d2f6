//! Writes a Responses request.

use bytes::Bytes;
use serde_json::{Value, json};
use troupe_messages::content::{Block, Message};
use troupe_messages::llm::{CallConfig, Request};

use crate::wire::Target;
use crate::wire::body::{json, json_inside};
use crate::wire::history::{self, Called, NO_TEXT, Part, Piece, identifier};
use crate::wire::spans::{self, Span};

const SMALLEST_CAP: u64 = 16;

pub(in crate::wire) fn settings(config: &CallConfig, body: &mut Value) {
    // The log is the only state, so reasoning must come back to us, from the models that have any.
    body["store"] = false.into();
    if !config.model.starts_with("gpt-4") {
        body["include"] = json!(["reasoning.encrypted_content"]);
    }
    if let Some(cap) = config.max_tokens {
        body["max_output_tokens"] = cap.max(SMALLEST_CAP).into();
    }
    if let Some(effort) = config.reasoning_effort.as_deref() {
        body["reasoning"] = json!({"effort": if effort == "off" { "none" } else { effort }});
    }
}

pub(in crate::wire) fn prompt(target: &Target<'_>, request: &Request, out: &mut Vec<Bytes>) {
    if let Some(system) = target.system(request, Value::String) {
        out.extend([r#","instructions":"#.into(), system]);
    }
    // Strict mode would make every optional parameter required.
    target.write_tools(request, out, |tool| {
        json!({
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": false,
        })
    });
    out.push(r#","input":["#.into());
    spans::write(request, target.cache_key, out, |span, out| items(span, target, out));
    out.push("]".into());
}

fn items(span: Span, target: &Target<'_>, out: &mut Vec<Bytes>) {
    let mut separator = "";
    history::walk(span, |part| {
        out.push(std::mem::replace(&mut separator, ",").into());
        out.push(part.encoded(target, || match part {
            Part::Input(message) => {
                let text = || json!([{"type": "input_text", "text": history::paragraphs(message)}]);
                let content = with_images(message, target).unwrap_or_else(text);
                json(&json!({"type": "message", "role": "user", "content": content}))
            }
            Part::Reply(message, _) => json_inside(&reply(message, target)),
            Part::Result(message, call) => {
                let output = with_images(message, target).unwrap_or_else(|| history::paragraphs(message).into());
                let id = call.wire_id(target);
                json(&json!({"type": "function_call_output", "call_id": id, "output": output}))
            }
        }));
    });
}

/// The content of a message that shows images.
fn with_images(message: &Message, target: &Target<'_>) -> Option<Value> {
    message.images().next()?;
    let parts = message.content.iter().filter_map(|block| Piece::of(block, target)).map(|piece| match piece {
        Piece::Text(text) => json!({"type": "input_text", "text": text}),
        Piece::Image { media_type, base64 } => {
            json!({"type": "input_image", "image_url": history::data_url(media_type, base64), "detail": "auto"})
        }
    });
    Some(parts.collect())
}

/// Items go without their ids, which would refer to what the server did not store.
fn reply(message: &Message, target: &Target<'_>) -> Vec<Value> {
    let notes = &history::notes(message, target)["blocks"];
    let text_item = |text: &str| {
        let content = json!([{"type": "output_text", "text": text}]);
        json!({"type": "message", "role": "assistant", "content": content})
    };
    let items = message.content.iter().enumerate().filter_map(|(index, block)| match block {
        Block::Reasoning { .. } => Some(notes[index]["item"].clone()).filter(Value::is_object),
        Block::Text { text } if !text.trim().is_empty() => {
            let mut item = text_item(text);
            if let Some(phase) = notes[index]["phase"].as_str() {
                item["phase"] = phase.into();
            }
            Some(item)
        }
        Block::ToolCall(call) => Some(json!({
            "type": "function_call",
            "call_id": Called { reply: message, call }.wire_id(target),
            "name": identifier(&call.name, 64),
            "arguments": history::arguments_text(call),
        })),
        _ => None,
    });
    let mut items: Vec<_> = items.collect();
    // Reasoning without the item that followed it is refused.
    while items.pop_if(|item| item["type"] == "reasoning").is_some() {}
    if items.is_empty() {
        items.push(text_item(NO_TEXT));
    }
    items
}
