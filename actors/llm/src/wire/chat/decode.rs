//! Reads a Chat Completions stream.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;
use troupe_messages::llm::{BlockType, Failure, code};

use super::calls::{Calls, Piece};
use crate::wire::reply::{REASONING_DETAILS, Reply, Stop};
use crate::wire::usage::{CacheCounts, Charge};
use crate::wire::{Reader, Text, errors, parse, text};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    object: Option<Text<'a>>,
    usage: Option<Counts>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    /// The whole reply, in the place of deltas.
    message: Option<&'a RawValue>,
    finish_reason: Option<Text<'a>>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<Content<'a>>,
    refusal: Option<Text<'a>>,
    reasoning_content: Option<Text<'a>>,
    reasoning: Option<Text<'a>>,
    reasoning_details: Option<&'a RawValue>,
    tool_calls: Option<Vec<CallDelta<'a>>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(#[serde(borrow)] Text<'a>),
    /// Parts of text and of reasoning, as Mistral sends them.
    Parts(Vec<Value>),
}

#[derive(Deserialize)]
pub(super) struct CallDelta<'a> {
    index: Option<i64>,
    #[serde(borrow)]
    pub(super) id: Option<Text<'a>>,
    pub(super) function: Option<Function<'a>>,
    extra_content: Option<Value>,
}

#[derive(Default, Deserialize)]
pub(super) struct Function<'a> {
    #[serde(borrow)]
    pub(super) name: Option<Text<'a>>,
    /// A piece of a string, or from some servers the whole object.
    pub(super) arguments: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Counts {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    total_tokens: Option<u64>,
    prompt_cache_hit_tokens: Option<u64>,
    prompt_tokens_details: Option<CacheCounts>,
    #[serde(flatten)]
    charge: Charge,
}

#[derive(Default)]
pub(in crate::wire) struct Chat {
    calls: Calls,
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
        let event: Event<'_> = parse(data)?;
        if let Some(counts) = event.usage {
            let mut cache = counts.prompt_tokens_details.unwrap_or_default();
            cache.cached_tokens = counts.prompt_cache_hit_tokens.or(cache.cached_tokens);
            // Gemini and xAI charge for reasoning as output, but count it only in the total.
            let after_prompt = counts.total_tokens.zip(counts.prompt_tokens).map(|(all, it)| all.saturating_sub(it));
            let output = counts.completion_tokens.max(after_prompt);
            reply.usage = Some(counts.charge.on(cache.usage(counts.prompt_tokens, output)));
        }
        if event.error.is_some() || text(&event.object) == "error" {
            return Err(errors::classify(None, data));
        }
        let Some(choice) = event.choices.into_iter().flatten().next() else { return Ok(()) };
        if let Some(error) = choice.error {
            return Err(errors::classify(None, error.get()));
        }
        if let Some(delta) = choice.delta {
            self.add(delta, reply)?;
        } else if let Some(message) = choice.message.filter(|_| reply.blocks.is_empty()) {
            self.add_whole(parse(message.get())?, reply)?;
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

    fn whole(&mut self, body: &str, reply: &mut Reply) -> Result<(), Failure> {
        self.event(body, reply)?;
        self.end(reply)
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
    fn add(&mut self, delta: Delta<'_>, reply: &mut Reply) -> Result<(), Failure> {
        // Some servers send the same text under both names.
        let fields = [("reasoning_content", text(&delta.reasoning_content)), ("reasoning", text(&delta.reasoning))];
        if let Some((field, piece)) = fields.into_iter().find(|(_, piece)| !piece.is_empty())
            && let Some(block) = reply.write(BlockType::Reasoning, piece)?
            && reply.blocks[block].notes.is_empty()
        {
            reply.blocks[block].notes.insert("field".into(), field.into());
        }
        if let Some(details) = delta.reasoning_details {
            reply.grow(details.get().len())?;
            for detail in parse::<Vec<Value>>(details.get())? {
                self.add_detail(detail);
            }
        }
        match &delta.content {
            Some(Content::Text(Text(piece))) => _ = reply.write(BlockType::Text, piece)?,
            Some(Content::Parts(parts)) => parts.iter().try_for_each(|part| add_part(part, BlockType::Text, reply))?,
            None => {}
        }
        reply.write(BlockType::Text, text(&delta.refusal))?;
        delta.tool_calls.into_iter().flatten().try_for_each(|call| self.add_call(call, reply))
    }

    fn add_whole(&mut self, mut message: Delta<'_>, reply: &mut Reply) -> Result<(), Failure> {
        let calls = message.tool_calls.take();
        self.add(message, reply)?;
        for call in calls.into_iter().flatten() {
            self.calls = Calls::default();
            self.add_call(call, reply)?;
        }
        self.stop.get_or_insert_default();
        Ok(())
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

    fn add_call(&mut self, delta: CallDelta<'_>, reply: &mut Reply) -> Result<(), Failure> {
        let function = delta.function.unwrap_or_default();
        let id = text(&delta.id);
        let name = text(&function.name);
        let arguments = match function.arguments.map(RawValue::get) {
            Some(quoted) if quoted.starts_with('"') => parse::<Text<'_>>(quoted)?.0,
            other => Cow::from(other.unwrap_or_default()),
        };
        let piece = Piece { index: delta.index, id, name, arguments: &arguments };
        let block = match self.calls.continued_by(&piece, &reply.blocks) {
            Some(block) => block,
            None if id.is_empty() && name.is_empty() && arguments.is_empty() && delta.extra_content.is_none() => {
                return Ok(());
            }
            None => {
                reply.end_text();
                self.calls.add(delta.index, reply.start(BlockType::ToolCall)?);
                reply.blocks.len() - 1
            }
        };
        reply.identify(block, id, name);
        if let Some(signature) =
            delta.extra_content.as_ref().and_then(|extra| extra.pointer("/google/thought_signature"))
        {
            reply.blocks[block].notes.insert("signature".into(), signature.clone());
        }
        reply.extend(block, &arguments)
    }
}

/// Adds a part of a list of content. Reasoning is a string, or a list of such parts again.
fn add_part(part: &Value, kind: BlockType, reply: &mut Reply) -> Result<(), Failure> {
    match part {
        Value::String(text) => reply.write(kind, text).map(drop),
        Value::Array(parts) => parts.iter().try_for_each(|part| add_part(part, kind, reply)),
        Value::Object(_) => {
            let is_reasoning = matches!(part["type"].as_str(), Some("thinking" | "reasoning"));
            add_part(&part["thinking"], BlockType::Reasoning, reply)?;
            add_part(&part["text"], if is_reasoning { BlockType::Reasoning } else { kind }, reply)
        }
        _ => Ok(()),
    }
}
