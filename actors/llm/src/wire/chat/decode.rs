//! Reads a Chat Completions stream.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use troupe_messages::llm::{BlockType, Failure, code};

use super::calls::{self, Piece};
use crate::wire::reply::{REASONING_DETAILS, Reply, Stop};
use crate::wire::{Reader, errors, parse, text, usage};

#[derive(Deserialize)]
struct Event {
    choices: Option<Vec<Choice>>,
    object: Option<String>,
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Delta>,
    /// The whole reply, in the place of deltas.
    message: Option<Box<RawValue>>,
    finish_reason: Option<String>,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delta {
    /// A string or, from Mistral, a list of parts.
    content: Value,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    reasoning_details: Option<Vec<Value>>,
    tool_calls: Option<Vec<CallDelta>>,
}

#[derive(Deserialize)]
struct CallDelta {
    index: Option<i64>,
    id: Option<String>,
    function: Option<Function>,
    extra_content: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Function {
    name: Option<String>,
    /// A piece of a string, or from some servers the whole object.
    arguments: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Calls {
    InPieces,
    Whole,
}

#[derive(Default)]
pub(in crate::wire) struct Chat {
    reasoning_details: Vec<Value>,
    /// Usage may follow the finish reason, so the reply ends only with the stream.
    stop: Option<Stop>,
}

impl Reader for Chat {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        if data == "[DONE]" {
            self.stop.get_or_insert_default();
            return self.end(reply);
        }
        let event: Event = parse(data)?;
        reply.usage = event.usage.as_ref().map(usage::of_chat).or(reply.usage);
        if event.error.is_some() || text(&event.object) == "error" {
            return Err(errors::classify(None, data));
        }
        let Some(choice) = event.choices.into_iter().flatten().next() else { return Ok(()) };
        if let Some(error) = choice.error {
            return Err(errors::classify(None, &error.to_string()));
        }
        if let Some(delta) = choice.delta {
            self.add(delta, Calls::InPieces, reply)?;
        } else if let Some(message) = choice.message.filter(|_| reply.blocks.is_empty()) {
            self.add(parse(message.get())?, Calls::Whole, reply)?;
            self.stop.get_or_insert_default();
        }
        match text(&choice.finish_reason) {
            "" => {}
            "length" => self.stop = Some(Stop::OutOfTokens),
            "content_filter" => self.stop = Some(Stop::Filtered),
            reason @ ("error" | "aborted" | "insufficient_system_resource") => {
                return Err(Failure::new(code::SERVER, format!("the provider broke off the reply: {reason}")));
            }
            _ => _ = self.stop.get_or_insert_default(),
        }
        Ok(())
    }

    fn end(&mut self, reply: &mut Reply) -> Result<(), Failure> {
        let Some(stop) = self.stop else { return Ok(()) };
        if !self.reasoning_details.is_empty() {
            reply.note(REASONING_DETAILS, std::mem::take(&mut self.reasoning_details));
        }
        reply.finish(stop)
    }
}

impl Chat {
    fn add(&mut self, delta: Delta, calls: Calls, reply: &mut Reply) -> Result<(), Failure> {
        // Some servers send the same text under both names.
        let fields = [("reasoning_content", text(&delta.reasoning_content)), ("reasoning", text(&delta.reasoning))];
        if let Some((field, piece)) = fields.into_iter().find(|(_, piece)| !piece.is_empty())
            && let Some(block) = reply.write(BlockType::Reasoning, piece)?
            && reply.blocks[block].notes.is_empty()
        {
            reply.blocks[block].notes.insert("field".into(), field.into());
        }
        for detail in delta.reasoning_details.into_iter().flatten() {
            reply.grow(detail.to_string().len())?;
            self.add_detail(detail);
        }
        add_part(&delta.content, BlockType::Text, reply)?;
        reply.write(BlockType::Text, text(&delta.refusal))?;
        delta.tool_calls.into_iter().flatten().try_for_each(|call| add_call(call, calls, reply))
    }

    /// A detail's text comes in pieces and its signature last. It must go back whole.
    fn add_detail(&mut self, detail: Value) {
        let is_piece = matches!(detail["type"].as_str(), Some("reasoning.text" | "reasoning.summary"));
        let continued = |last: &&mut Value| {
            let unsigned = last["signature"].as_str().is_none_or(str::is_empty);
            is_piece && unsigned && last["type"] == detail["type"] && last["index"] == detail["index"]
        };
        match (self.reasoning_details.last_mut().filter(continued), detail) {
            (Some(Value::Object(last)), Value::Object(piece)) => {
                for (key, value) in piece.into_iter().filter(|(_, value)| !value.is_null()) {
                    match (last.get_mut(&key), &value) {
                        (Some(Value::String(whole)), Value::String(more)) if key == "text" || key == "summary" => {
                            whole.push_str(more);
                        }
                        _ => drop(last.insert(key, value)),
                    }
                }
            }
            (_, detail) => self.reasoning_details.push(detail),
        }
    }
}

fn add_call(delta: CallDelta, calls: Calls, reply: &mut Reply) -> Result<(), Failure> {
    let CallDelta { index, id, function, extra_content } = delta;
    let function = function.unwrap_or_default();
    let raw = function.arguments.as_deref().map_or("", RawValue::get);
    let arguments: &str = &if raw.starts_with('"') { parse(raw)? } else { raw.to_owned() };
    let piece = Piece { index, id: text(&id), name: text(&function.name), arguments };
    let block = match calls::continued_by(&piece, &reply.blocks) {
        Some(block) if calls == Calls::InPieces => block,
        _ if [piece.id, piece.name, arguments] == [""; 3] && extra_content.is_none() => return Ok(()),
        _ => reply.start(BlockType::ToolCall, index)?,
    };
    reply.identify(block, piece.id, piece.name);
    let call = &mut reply.blocks[block];
    call.index = index.or(call.index);
    if let Some(signature) = extra_content.as_ref().and_then(|extra| extra.pointer("/google/thought_signature")) {
        call.notes.insert("signature".into(), signature.clone());
    }
    reply.extend(block, arguments)
}

/// Adds content or a part of it. Reasoning is a string, or a list of such parts again.
fn add_part(part: &Value, kind: BlockType, reply: &mut Reply) -> Result<(), Failure> {
    match part {
        Value::String(text) => reply.write(kind, text).map(drop),
        Value::Array(parts) => parts.iter().try_for_each(|part| add_part(part, kind, reply)),
        Value::Object(_) => {
            let is_reasoning = matches!(part["type"].as_str(), Some("thinking" | "reasoning"));
            add_part(&part["thinking"], BlockType::Reasoning, reply)?;
            add_part(&part["text"], if is_reasoning { BlockType::Reasoning } else { kind }, reply)
        }
        Value::Null => Ok(()),
        _ => Err(errors::malformed("its content is no text", &part.to_string())),
    }
}
