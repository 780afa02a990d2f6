//! Writes a Chat Completions request, and the like parts of Ollama's.

use bytes::Bytes;
use serde_json::{Value, json};
use troupe_messages::content::{Block, Message};
use troupe_messages::llm::{CallConfig, Request};

use super::ollama;
use crate::wire::body::{json, json_inside};
use crate::wire::history::{self, Called, Part, Piece, identifier};
use crate::wire::reply::REASONING_DETAILS;
use crate::wire::spans::{self, Span};
use crate::wire::{CapField, Dialect, Target, Vendor, Wire};

const LONGEST_ID: usize = 40;
/// Mistral's models refuse a user's message straight after a result.
const AFTER_RESULTS: &str = r#"{"role":"assistant","content":"I have the results."},"#;
/// What Gemini takes in place of a signature, on calls that it did not make.
const NO_SIGNATURE: &str = "skip_thought_signature_validator";

pub(in crate::wire) fn settings(dialect: Dialect, config: &CallConfig, body: &mut Value) {
    let Dialect { vendor, compat, .. } = dialect;
    if compat.supports_usage_in_streaming.unwrap_or(vendor != Vendor::Mistral) {
        body["stream_options"] = json!({"include_usage": true});
    }
    if let Some(cap) = config.max_tokens {
        // OpenAI's own models refuse the old name, and other servers may not know the new one.
        let from_openai = vendor == Vendor::OpenAi
            || ["gpt-5", "gpt-6", "o1", "o3", "o4"].iter().any(|family| config.model.starts_with(family));
        match compat.max_tokens_field.or(from_openai.then_some(CapField::MaxCompletionTokens)) {
            Some(CapField::MaxCompletionTokens) => body["max_completion_tokens"] = cap.into(),
            _ => body["max_tokens"] = cap.into(),
        }
    }
    let takes_effort = compat.supports_reasoning_effort != Some(false);
    if let Some(effort) = config.reasoning_effort.as_deref().filter(|_| takes_effort) {
        let level = if effort == "off" { "none" } else { effort };
        match vendor {
            Vendor::OpenRouter => body["reasoning"] = json!({"effort": level}),
            _ if effort == "off" && thinks_like_deepseek(dialect, config) => {
                body["thinking"] = json!({"type": "disabled"})
            }
            _ => body["reasoning_effort"] = level.into(),
        }
    }
    let must_ask_to_cache = vendor == Vendor::OpenRouter && config.model.starts_with("anthropic/");
    if let Some(control) = dialect.cache_control().filter(|_| must_ask_to_cache) {
        body["cache_control"] = control;
    }
}

/// Whether `thinking` turns the model's reasoning off, and each reply must come back with `reasoning_content`.
fn thinks_like_deepseek(dialect: Dialect, config: &CallConfig) -> bool {
    !matches!(dialect.vendor, Vendor::Ollama | Vendor::Mistral)
        && ["deepseek-", "kimi-", "glm-"].iter().any(|family| config.model.starts_with(family))
}

/// Its rules are in its models' chat templates too, so they hold on any server.
fn is_mistral(target: &Target<'_>) -> bool {
    let model = target.config.model.to_lowercase();
    target.dialect.vendor == Vendor::Mistral || ["stral", "mixtral", "pixtral"].iter().any(|mark| model.contains(mark))
}

pub(in crate::wire) fn prompt(target: &Target<'_>, request: &Request, out: &mut Vec<Bytes>) {
    target.write_tools(request, out, |tool| json!({"type": "function", "function": tool}));
    out.push(r#","messages":["#.into());
    // Not `developer`, which gateways refuse.
    if let Some(system) = target.system(request, |text| json!({"role": "system", "content": text})) {
        out.push(system);
        out.extend(request.history.first().map(|_| ",".into()));
    }
    spans::write(request, target.cache_key, out, |span, out| messages(span, target, out));
    out.push("]".into());
}

fn messages(span: Span, target: &Target<'_>, out: &mut Vec<Bytes>) {
    let is_ollama = target.dialect.wire == Wire::Ollama;
    let mut input = Input::default();
    history::walk(span, |part| match part {
        Part::Input(message) => {
            input.texts.push(part.encoded(target, || json_inside(&history::paragraphs(message))));
            input.add_images(message, target);
        }
        Part::Reply(message, _) => {
            std::mem::take(&mut input).write(target, out);
            let write = if is_ollama { ollama::reply } else { reply };
            out.extend([part.encoded(target, || json(&write(message, target))), ",".into()]);
        }
        Part::Result(message, call) => {
            let write = if is_ollama { ollama::result } else { result };
            out.extend([part.encoded(target, || json(&write(message, call, target))), ",".into()]);
            input.follows_results = true;
            input.add_images(message, target);
        }
    });
    input.write(target, out);
    out.pop_if(|last| *last == ",");
}

/// The user's message between two replies. It is one, as many chat templates demand that roles alternate.
#[derive(Default)]
struct Input {
    texts: Vec<Bytes>,
    /// Only a user's message can show images, so those of results are here too.
    images: Vec<Value>,
    follows_results: bool,
}

impl Input {
    fn add_images(&mut self, message: &Message, target: &Target<'_>) {
        let is_ollama = target.dialect.wire == Wire::Ollama;
        for block in message.content.iter().filter(|block| matches!(block, Block::Image { .. })) {
            self.images.push(match Piece::of(block, target) {
                Some(Piece::Image { base64, .. }) if is_ollama => base64.into(),
                Some(Piece::Image { media_type, base64 }) => {
                    json!({"type": "image_url", "image_url": {"url": history::data_url(media_type, base64)}})
                }
                // Ollama's list holds nothing but images.
                Some(Piece::Text(text)) if !is_ollama => json!({"type": "text", "text": text}),
                _ => continue,
            });
        }
    }

    fn write(self, target: &Target<'_>, out: &mut Vec<Bytes>) {
        if self.texts.is_empty() && self.images.is_empty() {
            return;
        }
        let is_ollama = target.dialect.wire == Wire::Ollama;
        if self.follows_results && !is_ollama && is_mistral(target) {
            out.push(AFTER_RESULTS.into());
        }
        let (before_text, before_images, end) = match (self.images.is_empty(), is_ollama) {
            (true, _) => (r#"{"role":"user","content":""#, "", r#""}"#),
            (false, true) => (r#"{"role":"user","content":""#, r#"","images":["#, "]}"),
            (false, false) => (r#"{"role":"user","content":[{"type":"text","text":""#, r#""},"#, "]}"),
        };
        let mut texts = self.texts.into_iter();
        out.extend([before_text.into(), texts.next().unwrap_or_else(|| "The images of the results above:".into())]);
        out.extend(texts.flat_map(|text| [r"\n\n".into(), text]));
        if !self.images.is_empty() {
            out.extend([before_images.into(), json_inside(&self.images)]);
        }
        out.extend([end.into(), ",".into()]);
    }
}

/// Some servers read meaning into their own ids, such as `functions.read:0`, so those are kept where they can be.
fn call_id(called: Called<'_>, target: &Target<'_>) -> String {
    let id = called.id(target);
    if is_mistral(target) {
        return history::plain_id(&id);
    }
    // A gateway hands the id on to Claude as it is.
    let fits = (1..=LONGEST_ID).contains(&id.len()) && !target.config.model.contains("claude");
    if fits { id.into_owned() } else { identifier(&id, LONGEST_ID).into_owned() }
}

fn result(message: &Message, call: Called<'_>, target: &Target<'_>) -> Value {
    json!({"role": "tool", "tool_call_id": call_id(call, target), "content": history::paragraphs(message)})
}

fn reply(message: &Message, target: &Target<'_>) -> Value {
    let notes = history::notes(message, target);
    let noted = |key: &str| notes["blocks"].as_array()?.iter().find_map(|block| block[key].as_str());
    let model = &target.config.model;
    let details = Some(&notes["response"][REASONING_DETAILS]).filter(|details| details.is_array());
    let is_signed = details.is_some() || noted("signature").is_some();
    let unsigned = (model.contains("gemini") && !is_signed).then_some(NO_SIGNATURE);
    let reasoning = history::reasoning(message);
    let mut calls = Vec::new();
    for (index, block) in message.content.iter().enumerate() {
        let Block::ToolCall(call) = block else { continue };
        let function = json!({"name": identifier(&call.name, 64), "arguments": history::arguments_text(call)});
        let id = call_id(Called { reply: message, call }, target);
        let mut call = json!({"id": id, "type": "function", "function": function});
        if let Some(signature) = notes["blocks"][index]["signature"].as_str().or(unsigned) {
            call["extra_content"] = json!({"google": {"thought_signature": signature}});
        }
        calls.push(call);
    }
    // Never null, which DeepSeek refuses.
    let mut wire = json!({"role": "assistant", "content": history::reply_text(message)});
    let required = target.dialect.compat.requires_reasoning_content_on_assistant_messages;
    if let Some(details) = details {
        wire["reasoning_details"] = details.clone();
    } else if required.unwrap_or_else(|| thinks_like_deepseek(target.dialect, target.config)) {
        // Kimi takes an empty one for none.
        wire["reasoning_content"] =
            if reasoning.is_empty() && model.starts_with("kimi-") { " " } else { &reasoning }.into();
    } else if let Some(field) = noted("field") {
        wire[field] = reasoning.into();
    }
    if !calls.is_empty() {
        wire["tool_calls"] = calls.into();
    }
    wire
}
