//! Reads a Messages stream.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use troupe_messages::llm::{BlockType, Failure, Usage};

use crate::wire::reply::{Reply, Stop};
use crate::wire::usage::Charge;
use crate::wire::{Reader, Text, errors, parse, text};

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type", borrow)]
    kind: Option<Text<'a>>,
    index: Option<u32>,
    #[serde(borrow, alias = "content_block")]
    delta: Option<Content<'a>>,
    message: Option<Start>,
    usage: Option<Counts>,
    error: Option<&'a RawValue>,
}

/// The start of a block, a piece of one, or the end of the message.
#[derive(Default, Deserialize)]
struct Content<'a> {
    #[serde(rename = "type", borrow)]
    kind: Option<Text<'a>>,
    text: Option<Text<'a>>,
    thinking: Option<Text<'a>>,
    signature: Option<Text<'a>>,
    data: Option<Text<'a>>,
    id: Option<Text<'a>>,
    name: Option<Text<'a>>,
    input: Option<&'a RawValue>,
    partial_json: Option<Text<'a>>,
    stop_reason: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct Kind {
    r#type: String,
}

impl Kind {
    fn is_new(&self) -> bool {
        !["message_", "content_block_"].iter().any(|known| self.r#type.starts_with(known))
    }
}

#[derive(Deserialize)]
struct Start {
    usage: Option<Counts>,
}

#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    #[serde(flatten)]
    charge: Charge,
}

/// A reply that is not streamed.
#[derive(Deserialize)]
struct Whole<'a> {
    #[serde(borrow)]
    content: Option<Vec<Content<'a>>>,
    stop_reason: Option<Text<'a>>,
    usage: Option<Counts>,
}

#[derive(Default)]
pub(in crate::wire) struct Messages {
    /// Our block for each of the provider's open ones. One is made only when it gets content.
    open: BTreeMap<u32, usize>,
    /// The provider's latest call, unless a tool that the server runs itself has started since.
    latest_call: Option<u32>,
    /// The arguments that a call started with, which count unless deltas follow.
    whole_input: Option<(usize, Box<str>)>,
    stop: Stop,
}

impl Reader for Messages {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        let event: Event<'_> = match parse(data) {
            Err(_) if parse::<Kind>(data).is_ok_and(|event| event.r#type == "error") => {
                return Err(errors::classify(None, data));
            }
            // A new kind of event may give the usual names other shapes.
            Err(_) if parse::<Kind>(data).is_ok_and(|event| event.is_new()) => return Ok(()),
            parsed => parsed?,
        };
        let index = event.index.unwrap_or(0);
        let content = event.delta.unwrap_or_default();
        match text(&event.kind) {
            kind if kind == "error" || event.error.is_some() => {
                let mut failure = errors::classify(None, data);
                // Before any content this is a refusal like the HTTP status, and costs nothing to repeat.
                failure.status = (reply.blocks.is_empty() && data.contains("overloaded_error")).then_some(529);
                return Err(failure);
            }
            "message_start" => count(event.message.and_then(|message| message.usage), reply),
            "content_block_start" => {
                self.close(index, reply)?;
                self.latest_call = (text(&content.kind) == "tool_use").then_some(index);
                self.add(index, &content, reply)?;
            }
            "content_block_delta" => self.add(index, &content, reply)?,
            "content_block_stop" => self.close(index, reply)?,
            "message_delta" => {
                count(event.usage, reply);
                self.stop_for(text(&content.stop_reason));
            }
            "message_stop" => {
                self.use_whole_input(reply)?;
                reply.finish(self.stop)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn whole(&mut self, body: &str, reply: &mut Reply) -> Result<(), Failure> {
        let Whole { content: Some(blocks), stop_reason, usage } = parse(body)? else { return Ok(()) };
        for (index, block) in (0..).zip(&blocks) {
            self.add(index, block, reply)?;
            self.close(index, reply)?;
        }
        count(usage, reply);
        self.stop_for(text(&stop_reason));
        reply.finish(self.stop)
    }
}

impl Messages {
    fn stop_for(&mut self, reason: &str) {
        match reason {
            "max_tokens" | "model_context_window_exceeded" => self.stop = Stop::OutOfTokens,
            "refusal" => self.stop = Stop::Filtered,
            _ => {}
        }
    }

    fn add(&mut self, index: u32, content: &Content<'_>, reply: &mut Reply) -> Result<(), Failure> {
        match text(&content.kind) {
            "tool_use" => {
                self.use_whole_input(reply)?;
                let block = self.block(index, BlockType::ToolCall, reply)?;
                reply.identify(block, text(&content.id), text(&content.name));
                self.whole_input =
                    content.input.map(RawValue::get).filter(|input| *input != "{}").map(|input| (block, input.into()));
            }
            "redacted_thinking" => self.note(index, "redacted", text(&content.data), reply)?,
            // Without a call of ours, the arguments are those of a tool that the server runs itself.
            "input_json_delta" => {
                let call_at =
                    |index| self.open.get(&index).filter(|block| reply.blocks[**block].kind == BlockType::ToolCall);
                // Some servers change a call's index midway.
                if let Some(&block) = call_at(index).or_else(|| call_at(self.latest_call?)) {
                    reply.extend(block, text(&content.partial_json))?;
                }
            }
            _ => {
                for (kind, piece) in [(BlockType::Text, &content.text), (BlockType::Reasoning, &content.thinking)] {
                    if !text(piece).is_empty() {
                        let block = self.block(index, kind, reply)?;
                        reply.extend(block, text(piece))?;
                    }
                }
                self.note(index, "signature", text(&content.signature), reply)?;
            }
        }
        Ok(())
    }

    fn block(&mut self, index: u32, kind: BlockType, reply: &mut Reply) -> Result<usize, Failure> {
        if let Some(&block) = self.open.get(&index).filter(|block| reply.blocks[**block].kind == kind) {
            return Ok(block);
        }
        self.close(index, reply)?;
        let block = reply.start(kind)?;
        self.open.insert(index, block);
        Ok(block)
    }

    /// Adds to what a reasoning block must be sent back with.
    fn note(&mut self, index: u32, key: &str, piece: &str, reply: &mut Reply) -> Result<(), Failure> {
        if !piece.is_empty() {
            reply.grow(piece.len())?;
            let block = self.block(index, BlockType::Reasoning, reply)?;
            if let Value::String(note) = reply.blocks[block].notes.entry(key).or_insert_with(|| "".into()) {
                note.push_str(piece);
            }
        }
        Ok(())
    }

    fn use_whole_input(&mut self, reply: &mut Reply) -> Result<(), Failure> {
        match self.whole_input.take() {
            Some((block, input)) if reply.blocks[block].content.is_empty() => reply.extend(block, &input),
            _ => Ok(()),
        }
    }

    fn close(&mut self, index: u32, reply: &mut Reply) -> Result<(), Failure> {
        if let Some(block) = self.open.remove(&index) {
            if self.whole_input.as_ref().is_some_and(|(call, _)| *call == block) {
                self.use_whole_input(reply)?;
            }
            reply.complete(block);
        }
        Ok(())
    }
}

/// Counts are totals so far, and an event may give only some.
fn count(counts: Option<Counts>, reply: &mut Reply) {
    let Some(counts) = counts else { return };
    let known = reply.usage.unwrap_or_default();
    let latest = |new: Option<u64>, old| new.filter(|count| *count > 0).unwrap_or(old);
    let usage = Usage::new(
        latest(counts.input_tokens, known.input_tokens),
        latest(counts.output_tokens, known.output_tokens),
        latest(counts.cache_read_input_tokens, known.cache_read_tokens),
        latest(counts.cache_creation_input_tokens, known.cache_write_tokens),
    );
    reply.usage = Some(counts.charge.on(usage));
}
