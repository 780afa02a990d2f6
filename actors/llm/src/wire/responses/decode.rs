//! Reads a Responses stream.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use troupe_messages::llm::{BlockType, Failure};

use crate::wire::reply::{Reply, Stop};
use crate::wire::usage::{CacheCounts, Charge};
use crate::wire::{Reader, Text, errors, parse, text};

/// Payloads stay raw until the type is known, as new kinds of event reuse their names.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type", borrow)]
    kind: Option<Text<'a>>,
    output_index: Option<u32>,
    item_id: Option<Text<'a>>,
    summary_index: Option<u32>,
    delta: Option<&'a RawValue>,
    item: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Response<'a> {
    status: Option<String>,
    usage: Option<Counts>,
    incomplete_details: Option<Value>,
    #[serde(borrow)]
    output: Option<Vec<&'a RawValue>>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    input_tokens_details: Option<CacheCounts>,
    #[serde(flatten)]
    charge: Charge,
}

/// An output item that has a block.
struct Item {
    index: Option<u32>,
    id: String,
    block: usize,
    done: bool,
}

/// How an event names its item: by index, or on some servers only by id.
#[derive(Clone, Copy)]
struct Place<'a> {
    index: Option<u32>,
    id: &'a str,
}

#[derive(Default)]
pub(in crate::wire) struct Responses {
    items: Vec<Item>,
}

impl Reader for Responses {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        if data == "[DONE]" {
            return Ok(());
        }
        let event: Event<'_> = parse(data)?;
        let place = Place { index: event.output_index, id: text(&event.item_id) };
        let payload = |raw: Option<_>| raw.map_or("null", RawValue::get);
        let kind = match text(&event.kind) {
            "response.output_text.delta" | "response.refusal.delta" => BlockType::Text,
            "response.reasoning_text.delta" | "response.reasoning_summary_text.delta" => BlockType::Reasoning,
            "response.function_call_arguments.delta" => BlockType::ToolCall,
            "response.reasoning_summary_part.added" if event.summary_index > Some(0) => {
                return self.extend(place, BlockType::Reasoning, "\n\n", reply);
            }
            "response.output_item.added" => return self.added(place.index, &parse(payload(event.item))?, reply),
            "response.output_item.done" => return self.done(place.index, payload(event.item), reply),
            kind @ ("response.completed" | "response.incomplete" | "response.failed") => {
                return self.ended(kind, parse(event.response.map_or("{}", RawValue::get))?, reply);
            }
            kind if kind == "error" || event.error.is_some() => return Err(errors::classify(None, data)),
            _ => return Ok(()),
        };
        self.extend(place, kind, text(&parse(payload(event.delta))?), reply)
    }

    fn whole(&mut self, body: &str, reply: &mut Reply) -> Result<(), Failure> {
        let response: Response<'_> = parse(body)?;
        match response.status.as_deref().unwrap_or("completed") {
            status @ ("completed" | "incomplete" | "failed") if response.output.is_some() => {
                self.ended(&format!("response.{status}"), response, reply)
            }
            _ => Ok(()),
        }
    }
}

impl Responses {
    fn find(&self, place: Place<'_>, kind: BlockType, reply: &Reply) -> Option<usize> {
        self.items.iter().rposition(|item| {
            let same = match place.index {
                Some(_) => item.index == place.index,
                None => place.id.is_empty() && !item.done || item.id == place.id && !item.id.is_empty(),
            };
            same && reply.blocks[item.block].kind == kind
        })
    }

    fn start(&mut self, place: Place<'_>, kind: BlockType, reply: &mut Reply) -> Result<usize, Failure> {
        self.items.push(Item { index: place.index, id: place.id.to_owned(), block: reply.start(kind)?, done: false });
        Ok(self.items.len() - 1)
    }

    fn extend(&mut self, place: Place<'_>, kind: BlockType, piece: &str, reply: &mut Reply) -> Result<(), Failure> {
        if piece.is_empty() {
            return Ok(());
        }
        let known = self.find(place, kind, reply).or_else(|| self.open_call(kind, reply));
        let position = known.map_or_else(|| self.start(place, kind, reply), Ok)?;
        reply.extend(self.items[position].block, piece)
    }

    /// The latest call that is not done. Some servers change a call's id or index midway.
    fn open_call(&self, kind: BlockType, reply: &Reply) -> Option<usize> {
        let is_open = |item: &Item| !item.done && reply.blocks[item.block].kind == kind;
        self.items.iter().rposition(is_open).filter(|_| kind == BlockType::ToolCall)
    }

    /// The call that a finished item ends, unless none of it has come.
    fn finished_call(&self, place: Place<'_>, item: &Value, reply: &Reply) -> Option<usize> {
        let draft = |position: usize| &reply.blocks[self.items[position].block];
        let id = field(item, "call_id");
        let has_id = |position: &usize| !id.is_empty() && draft(*position).id.as_str() == id;
        let placed = self.find(place, BlockType::ToolCall, reply).filter(|position| !self.items[*position].done);
        let is_start = |position: &usize| {
            draft(*position).name == field(item, "name")
                && field(item, "arguments").starts_with(&draft(*position).content)
        };
        let by_id = placed.filter(has_id).or_else(|| (0..self.items.len()).rev().find(has_id));
        by_id.or(placed).or_else(|| self.open_call(BlockType::ToolCall, reply).filter(is_start))
    }

    /// A message gets its block only with its first text, so that an empty one leaves none.
    fn added(&mut self, index: Option<u32>, item: &Value, reply: &mut Reply) -> Result<(), Failure> {
        if let Some(kind) = kind_of(item).filter(|kind| *kind != BlockType::Text) {
            let position = self.start(Place { index, id: item_id(item) }, kind, reply)?;
            reply.identify(self.items[position].block, field(item, "call_id"), field(item, "name"));
        }
        Ok(())
    }

    /// The finished item has all of its content, which counts if no deltas came.
    fn done(&mut self, index: Option<u32>, raw: &str, reply: &mut Reply) -> Result<(), Failure> {
        let item: Value = parse(raw)?;
        let Some(kind) = kind_of(&item) else { return Ok(()) };
        let place = Place { index, id: item_id(&item) };
        let parts = ["summary", "content"].into_iter().filter_map(|key| item[key].as_array()).flatten();
        let mut whole: String = parts.flat_map(|part| [field(part, "text"), field(part, "refusal")]).collect();
        whole.push_str(field(&item, "arguments"));
        if kind == BlockType::Text && whole.is_empty() && self.find(place, kind, reply).is_none() {
            return Ok(());
        }
        let position = match kind {
            BlockType::ToolCall => self.finished_call(place, &item, reply),
            _ => self.find(place, kind, reply),
        };
        let position = position.map_or_else(|| self.start(place, kind, reply), Ok)?;
        let known = &mut self.items[position];
        if std::mem::replace(&mut known.done, true) {
            return Ok(());
        }
        let block = known.block;
        reply.identify(block, field(&item, "call_id"), field(&item, "name"));
        if let Some(rest) = whole.strip_prefix(&reply.blocks[block].content) {
            reply.extend(block, rest)?;
        }
        if let Some(phase) = item["phase"].as_str() {
            reply.blocks[block].notes.insert("phase".into(), phase.into());
        }
        if kind == BlockType::Reasoning
            && let Some(again) = reasoning_to_resend(&item)
        {
            reply.grow(raw.len())?;
            reply.blocks[block].notes.insert("item".into(), again);
        }
        reply.complete(block);
        Ok(())
    }

    fn ended(&mut self, kind: &str, response: Response<'_>, reply: &mut Reply) -> Result<(), Failure> {
        reply.usage = response.usage.map(|counts| {
            let cache = counts.input_tokens_details.unwrap_or_default();
            counts.charge.on(cache.usage(counts.input_tokens, counts.output_tokens))
        });
        if kind == "response.failed" {
            return Err(errors::classify(None, response.error.map_or("the response failed", RawValue::get)));
        }
        if self.items.is_empty() {
            let mut output = (0..).zip(response.output.into_iter().flatten());
            output.try_for_each(|(index, item)| self.done(Some(index), item.get(), reply))?;
        }
        reply.finish(match response.incomplete_details {
            Some(details) if details["reason"] == "content_filter" => Stop::Filtered,
            _ if kind == "response.incomplete" => Stop::OutOfTokens,
            _ => Stop::Done,
        })
    }
}

fn field<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}

/// llama.cpp names a call only by its `call_id`.
fn item_id(item: &Value) -> &str {
    item["id"].as_str().unwrap_or_else(|| field(item, "call_id"))
}

fn kind_of(item: &Value) -> Option<BlockType> {
    match field(item, "type") {
        "message" => Some(BlockType::Text),
        "reasoning" => Some(BlockType::Reasoning),
        "function_call" => Some(BlockType::ToolCall),
        _ => None,
    }
}

/// The item without its id, if it holds the reasoning itself, sealed or in the clear.
fn reasoning_to_resend(item: &Value) -> Option<Value> {
    let mut again = json!({"type": "reasoning", "summary": item["summary"].as_array().unwrap_or(&Vec::new())});
    let key = if field(item, "encrypted_content").is_empty() { "content" } else { "encrypted_content" };
    (key != "content" || item[key].get(0).is_some()).then(|| {
        again[key] = item[key].clone();
        again
    })
}
