//! Reads a Responses stream.

use serde_json::{Value, json};
use troupe_messages::llm::{BlockType, Failure};

use crate::wire::reply::{Draft, Reply, Stop};
use crate::wire::{Reader, errors, field, parse, usage};

/// How an event names its item: by index, or on some servers only by id.
#[derive(Clone, Copy)]
struct Place<'a> {
    index: Option<i64>,
    id: &'a str,
}

#[derive(Default)]
pub(in crate::wire) struct Responses {
    /// The id of each block's item.
    ids: Vec<String>,
}

impl Reader for Responses {
    fn event(&mut self, data: &str, reply: &mut Reply) -> Result<(), Failure> {
        if data == "[DONE]" {
            return Ok(());
        }
        let event: Value = parse(data)?;
        let place = Place { index: event["output_index"].as_i64(), id: field(&event, "item_id") };
        let kind = match field(&event, "type") {
            "response.output_text.delta" | "response.refusal.delta" => BlockType::Text,
            "response.reasoning_text.delta" | "response.reasoning_summary_text.delta" => BlockType::Reasoning,
            "response.function_call_arguments.delta" => BlockType::ToolCall,
            "response.reasoning_summary_part.added" if event["summary_index"].as_u64() > Some(0) => {
                return self.extend(place, BlockType::Reasoning, "\n\n", reply);
            }
            "response.output_item.added" => return self.added(place.index, &event["item"], reply),
            "response.output_item.done" => return self.done(place.index, &event["item"], reply),
            kind @ ("response.completed" | "response.incomplete" | "response.failed") => {
                return self.ended(kind, &event["response"], reply);
            }
            kind if kind == "error" || !event["error"].is_null() => return Err(errors::classify(None, data)),
            _ => return Ok(()),
        };
        match &event["delta"] {
            Value::String(piece) => self.extend(place, kind, piece, reply),
            Value::Null => Ok(()),
            _ => Err(errors::malformed("its delta is no string", data)),
        }
    }

    fn whole(&mut self, body: &str, reply: &mut Reply) -> Result<(), Failure> {
        let response: Value = parse(body)?;
        match response["status"].as_str().unwrap_or("completed") {
            status @ ("completed" | "incomplete" | "failed") if response["output"].is_array() => {
                self.ended(&format!("response.{status}"), &response, reply)
            }
            _ => Ok(()),
        }
    }
}

impl Responses {
    fn find(&self, place: Place<'_>, kind: BlockType, reply: &Reply) -> Option<usize> {
        reply.blocks.iter().zip(&self.ids).rposition(|(block, id)| match place {
            _ if block.kind != kind => false,
            Place { index: None, id: "" } => !block.complete,
            Place { index: None, .. } => id == place.id,
            Place { index, .. } => block.index == index,
        })
    }

    fn start(&mut self, place: Place<'_>, kind: BlockType, reply: &mut Reply) -> Result<usize, Failure> {
        self.ids.push(place.id.to_owned());
        reply.start(kind, place.index)
    }

    fn extend(&mut self, place: Place<'_>, kind: BlockType, piece: &str, reply: &mut Reply) -> Result<(), Failure> {
        if piece.is_empty() {
            return Ok(());
        }
        let known = self.find(place, kind, reply).or_else(|| open_call(reply).filter(|_| kind == BlockType::ToolCall));
        let block = known.map_or_else(|| self.start(place, kind, reply), Ok)?;
        reply.extend(block, piece)
    }

    /// The call that a finished item ends, unless none of it has come.
    fn finished_call(&self, place: Place<'_>, item: &Value, reply: &Reply) -> Option<usize> {
        let blocks = &reply.blocks;
        let has_id = |call: &Draft| !call.id.as_str().is_empty() && call.id.as_str() == field(item, "call_id");
        let begins =
            |call: &Draft| call.name == field(item, "name") && field(item, "arguments").starts_with(&call.content);
        let placed = self.find(place, BlockType::ToolCall, reply).filter(|call| !blocks[*call].complete);
        let by_id = placed.filter(|call| has_id(&blocks[*call])).or_else(|| blocks.iter().rposition(has_id));
        by_id.or(placed).or_else(|| open_call(reply).filter(|call| begins(&blocks[*call])))
    }

    /// A message gets its block only with its first text, so that an empty one leaves none.
    fn added(&mut self, index: Option<i64>, item: &Value, reply: &mut Reply) -> Result<(), Failure> {
        if let Some(kind) = kind_of(item).filter(|kind| *kind != BlockType::Text) {
            let block = self.start(Place { index, id: item_id(item) }, kind, reply)?;
            reply.identify(block, field(item, "call_id"), field(item, "name"));
        }
        Ok(())
    }

    /// The finished item has all of its content, which counts if no deltas came.
    fn done(&mut self, index: Option<i64>, item: &Value, reply: &mut Reply) -> Result<(), Failure> {
        let Some(kind) = kind_of(item) else { return Ok(()) };
        let place = Place { index, id: item_id(item) };
        let parts = ["summary", "content"].into_iter().filter_map(|key| item[key].as_array()).flatten();
        let mut whole: String = parts.flat_map(|part| [field(part, "text"), field(part, "refusal")]).collect();
        whole.push_str(field(item, "arguments"));
        let known = match kind {
            BlockType::ToolCall => self.finished_call(place, item, reply),
            _ => self.find(place, kind, reply),
        };
        let block = match known {
            Some(block) if reply.blocks[block].complete => return Ok(()),
            Some(block) => block,
            None if kind == BlockType::Text && whole.is_empty() => return Ok(()),
            None => self.start(place, kind, reply)?,
        };
        reply.identify(block, field(item, "call_id"), field(item, "name"));
        if let Some(rest) = whole.strip_prefix(&reply.blocks[block].content) {
            reply.extend(block, rest)?;
        }
        if let Some(phase) = item["phase"].as_str() {
            reply.blocks[block].notes.insert("phase".into(), phase.into());
        }
        if kind == BlockType::Reasoning
            && let Some(again) = reasoning_to_resend(item)
        {
            reply.grow(again.to_string().len())?;
            reply.blocks[block].notes.insert("item".into(), again);
        }
        reply.complete(block);
        Ok(())
    }

    fn ended(&mut self, kind: &str, response: &Value, reply: &mut Reply) -> Result<(), Failure> {
        reply.usage = response["usage"].is_object().then(|| usage::of_responses(&response["usage"]));
        if kind == "response.failed" {
            let error = response.get("error").filter(|error| !error.is_null());
            return Err(errors::classify(None, &error.map_or("the response failed".into(), Value::to_string)));
        }
        if reply.blocks.is_empty() {
            for (index, item) in (0..).zip(response["output"].as_array().into_iter().flatten()) {
                self.done(Some(index), item, reply)?;
            }
        }
        reply.finish(match kind {
            _ if response["incomplete_details"]["reason"] == "content_filter" => Stop::Filtered,
            "response.incomplete" => Stop::OutOfTokens,
            _ => Stop::Done,
        })
    }
}

/// The latest call that is not done. Some servers change a call's id or index midway.
fn open_call(reply: &Reply) -> Option<usize> {
    reply.blocks.iter().rposition(|block| block.kind == BlockType::ToolCall && !block.complete)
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
