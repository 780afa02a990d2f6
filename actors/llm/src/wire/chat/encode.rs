//! Writes a Chat Completions request, and the like parts of Ollama's.

use bytes::Bytes;
use serde_json::{Value, json};
use troupe_messages::content::{Block, Message};
use troupe_messages::llm::{CallConfig, Request};

use super::ollama;
use crate::wire::body::{json, json_inside};
use crate::wire::history::{self, Called, Part, Piece, Replay, identifier};
use crate::wire::reply::REASONING_DETAILS;
use crate::wire::spans::{self, Span};
use crate::wire::{CapField, Dialect, Target, Vendor, Wire};

const LONGEST_ID: usize = 40;
/// Mistral's models refuse a user's message straight after a result.
const AFTER_RESULTS: &str = r#"{"role":"assistant","content":"I have the results."}"#;
/// What Gemini takes in place of a signature, on calls that it did not make.
const NO_SIGNATURE: &str = "skip_thought_signature_validator";

pub(in crate::wire) fn settings(dialect: Dialect, config: &CallConfig, set: &mut impl FnMut(&str, Value)) {
    let Dialect { vendor, compat, .. } = dialect;
    if compat.supports_usage_in_streaming.unwrap_or(vendor != Vendor::Mistral) {
        set("stream_options", json!({"include_usage": true}));
    }
    if let Some(cap) = config.max_tokens {
        // OpenAI's own models refuse the old name, and other servers may not know the new one.
        let from_openai = vendor == Vendor::OpenAi
            || ["gpt-5", "gpt-6", "o1", "o3", "o4"].iter().any(|family| config.model.starts_with(family));
        match compat.max_tokens_field.or(from_openai.then_some(CapField::MaxCompletionTokens)) {
            Some(CapField::MaxCompletionTokens) => set("max_completion_tokens", cap.into()),
            _ => set("max_tokens", cap.into()),
        }
    }
    if let Some(effort) = config.reasoning_effort.as_deref().filter(|_| compat.supports_reasoning_effort != Some(false))
    {
        let level = if effort == "off" { "none" } else { effort };
        match vendor {
            Vendor::OpenRouter => set("reasoning", json!({"effort": level})),
            _ if effort == "off" && thinks_like_deepseek(dialect, config) => {
                set("thinking", json!({"type": "disabled"}))
            }
            _ => set("reasoning_effort", level.into()),
        }
    }
    if let Some(control) =
        dialect.cache_control().filter(|_| vendor == Vendor::OpenRouter && config.model.starts_with("anthropic/"))
    {
        set("cache_control", control);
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
    let is_mistral = !is_ollama && is_mistral(target);
    let mut messages = Messages { out, is_ollama, separator: "", input: None, images: Vec::new(), before_input: None };
    history::walk(span, |part| match part {
        Part::Input(message) => {
            messages.push_input(part.encoded(target, || json_inside(&history::paragraphs(message))));
            messages.show(message, target);
        }
        Part::Reply(message, _) => {
            messages.end_input();
            messages.before_input = None;
            let write = if is_ollama { ollama::reply } else { reply };
            messages.push(part.encoded(target, || json(&write(message, target))));
        }
        Part::Result(message, call) => {
            let write = if is_ollama { ollama::result } else { result };
            messages.push(part.encoded(target, || json(&write(message, call, target))));
            messages.before_input = is_mistral.then_some(AFTER_RESULTS);
            messages.show(message, target);
        }
    });
    messages.end_input();
    messages.out.extend((messages.separator == AFTER_TEXT).then(|| r#""}"#.into()));
}

/// Closes a user's message of plain text, before another message.
const AFTER_TEXT: &str = r#""},"#;

/// The list of messages, as it is written.
struct Messages<'a> {
    out: &'a mut Vec<Bytes>,
    is_ollama: bool,
    separator: &'static str,
    /// A message that must come first, if the next one is the user's.
    before_input: Option<&'static str>,
    /// Where the open user's message starts in `out`.
    input: Option<usize>,
    /// Only a user's message can show images, so those of results wait here for the next.
    images: Vec<Bytes>,
}

impl Messages<'_> {
    fn push(&mut self, message: Bytes) {
        self.out.extend([std::mem::replace(&mut self.separator, ",").into(), message]);
    }

    /// Inputs in a row become one message, as many chat templates demand that roles alternate.
    fn push_input(&mut self, text: Bytes) {
        if self.input.is_some() {
            self.out.push(r"\n\n".into());
        } else {
            if let Some(message) = self.before_input.take() {
                self.push(message.into());
            }
            self.push(r#"{"role":"user","content":""#.into());
            self.input = Some(self.out.len() - 1);
        }
        self.out.push(text);
    }

    fn show(&mut self, message: &Message, target: &Target<'_>) {
        for image in message.images() {
            let part = match Piece::of(image, target) {
                // Its list holds nothing but images.
                Piece::Text(_) if self.is_ollama => continue,
                Piece::Image(image) if self.is_ollama => image.base64.into(),
                Piece::Text(text) => json!({"type": "text", "text": text}),
                Piece::Image(image) => json!({"type": "image_url", "image_url": {"url": image.url()}}),
            };
            self.images.extend([",".into(), json(&part)]);
        }
    }

    fn end_input(&mut self) {
        if self.input.is_none() && !self.images.is_empty() {
            self.push_input("The images of the results above:".into());
        }
        let Some(start) = self.input.take() else { return };
        if self.images.is_empty() {
            self.separator = AFTER_TEXT;
        } else if self.is_ollama {
            self.images[0] = r#"","images":["#.into();
            self.out.extend(self.images.drain(..).chain(["]}".into()]));
        } else {
            self.out.push(r#""}"#.into());
            self.out[start] = r#"{"role":"user","content":[{"type":"text","text":""#.into();
            self.out.extend(self.images.drain(..).chain(["]}".into()]));
        }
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
    let replay = Replay::of(message, target);
    let model = &target.config.model;
    let details = Some(replay.response(REASONING_DETAILS)).filter(|details| details.is_array());
    let signed =
        details.is_some() || (0..message.content.len()).any(|index| replay.block(index, "signature").is_string());
    let unsigned = (model.contains("gemini") && !signed).then_some(NO_SIGNATURE);
    let blocks = || message.content.iter().enumerate();
    let reasoning = history::reasoning(message);
    let field = blocks().find_map(|(index, _)| replay.block(index, "field").as_str());
    let mut calls = Vec::new();
    for (index, block) in blocks() {
        let Block::ToolCall(call) = block else { continue };
        let function = json!({"name": identifier(&call.name, 64), "arguments": history::arguments(call).get()});
        let id = call_id(Called { reply: message, call }, target);
        let mut call = json!({"id": id, "type": "function", "function": function});
        if let Some(signature) = replay.block(index, "signature").as_str().or(unsigned) {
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
    } else if let Some(field) = field {
        wire[field] = reasoning.into();
    }
    if !calls.is_empty() {
        wire["tool_calls"] = calls.into();
    }
    wire
}
