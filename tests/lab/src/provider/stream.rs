//! A reply as server-sent events, on each wire.

use std::fmt::{Display, Write};

use serde_json::{Value, json};

use super::request::{Request, Wire, call_id};
use crate::script::{Reply, Stop, Usage};

/// A response in two parts, so that a gate or a fault can come between them.
#[derive(Default)]
pub(super) struct Stream {
    pub(super) content: String,
    pub(super) ending: String,
}

/// A reply with its placeholders and ids filled in.
struct Answer<'a> {
    serial: usize,
    model: &'a str,
    reasoning: Option<&'a str>,
    deltas: Vec<String>,
    calls: Vec<FilledCall<'a>>,
    stop: Option<&'a Stop>,
    usage: Usage,
}

struct FilledCall<'a> {
    id: String,
    name: &'a str,
    arguments: String,
}

pub(super) fn render(request: &Request, reply: &Reply, serial: usize) -> Stream {
    let fill = |text: &str| text.replace("$STEP", &request.step.to_string());
    let newest_result = request.messages.iter().rev().find_map(|message| message.results.last());
    let text = reply.text.as_deref().map(|text| fill(text).replace("$RESULT", newest_result.map_or("", |r| &r.text)));
    let calls = reply.calls.iter().enumerate().map(|(index, call)| FilledCall {
        id: call.id.clone().unwrap_or_else(|| call_id(request.step, serial, index)),
        name: &call.tool,
        arguments: fill(&call.arguments),
    });
    let answer = Answer {
        serial,
        model: &request.model,
        reasoning: reply.reasoning.as_deref(),
        deltas: (0..reply.filler.unwrap_or(0)).map(|n| format!("f{n} ")).chain(text).collect(),
        calls: calls.collect(),
        stop: reply.stop.as_ref(),
        usage: reply.usage.unwrap_or(Usage { input: 100, output: 10, ..Usage::default() }),
    };
    match request.wire {
        Wire::Messages => answer.messages(),
        Wire::Chat => answer.chat(),
        Wire::Responses => answer.responses(),
        Wire::Ollama => answer.ollama(),
    }
}

/// An error event inside a successful response.
pub(super) fn error(wire: Wire, message: &str) -> String {
    let mut out = String::new();
    match wire {
        Wire::Messages => {
            event(&mut out, json!({"type": "error", "error": {"type": "overloaded_error", "message": message}}))
        }
        Wire::Chat => data(&mut out, json!({"error": {"type": "server_error", "message": message}})),
        Wire::Responses => event(&mut out, json!({"type": "error", "code": "server_error", "message": message})),
        Wire::Ollama => out = format!("{}\n", json!({"error": message})),
    }
    out
}

impl Answer<'_> {
    fn stop_reason<'a>(&'a self, done: &'a str, calling: &'a str, cut: &'a str) -> &'a str {
        match self.stop {
            Some(Stop::Verbatim(reason)) => reason,
            Some(Stop::MaxTokens) => cut,
            None if self.calls.is_empty() => done,
            None => calling,
        }
    }

    fn total_input(&self) -> u64 {
        self.usage.input + self.usage.cache_read + self.usage.cache_write
    }

    fn messages(&self) -> Stream {
        let mut blocks = Vec::new();
        if let Some(text) = self.reasoning {
            let deltas = vec![
                ("thinking_delta", "thinking", text.into()),
                ("signature_delta", "signature", format!("signed:{text}")),
            ];
            blocks.push((json!({"type": "thinking", "thinking": ""}), deltas));
        }
        if !self.deltas.is_empty() {
            let deltas = self.deltas.iter().map(|text| ("text_delta", "text", text.clone()));
            blocks.push((json!({"type": "text", "text": ""}), deltas.collect()));
        }
        for call in &self.calls {
            let deltas = halves(&call.arguments).map(|part| ("input_json_delta", "partial_json", part.into()));
            blocks.push((json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}), deltas.into()));
        }

        let Stream { mut content, mut ending } = Stream::default();
        let usage = json!({
            "input_tokens": self.usage.input, "output_tokens": 0,
            "cache_read_input_tokens": self.usage.cache_read, "cache_creation_input_tokens": self.usage.cache_write,
        });
        let id = format!("msg_{}", self.serial);
        let message = json!({"id": id, "type": "message", "role": "assistant", "model": self.model, "content": [], "usage": usage});
        event(&mut content, json!({"type": "message_start", "message": message}));
        for (index, (start, deltas)) in blocks.into_iter().enumerate() {
            event(&mut content, json!({"type": "content_block_start", "index": index, "content_block": start}));
            for (kind, field, text) in deltas {
                // Deltas are most of the traffic, so they skip building a tree.
                content.push_str("event: content_block_delta\n");
                let text = Value::String(text);
                data(
                    &mut content,
                    format_args!(
                        r#"{{"type":"content_block_delta","index":{index},"delta":{{"type":"{kind}","{field}":{text}}}}}"#
                    ),
                );
            }
            event(&mut content, json!({"type": "content_block_stop", "index": index}));
        }
        let delta = json!({"stop_reason": self.stop_reason("end_turn", "tool_use", "max_tokens")});
        event(
            &mut ending,
            json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": self.usage.output}}),
        );
        event(&mut ending, json!({"type": "message_stop"}));
        Stream { content, ending }
    }

    fn chat(&self) -> Stream {
        let chunk = |choices: Value, usage: Value| {
            let id = format!("chatcmpl-{}", self.serial);
            json!({"id": id, "object": "chat.completion.chunk", "model": self.model, "choices": choices, "usage": usage})
        };
        let Stream { mut content, mut ending } = Stream::default();
        let mut delta = |delta: Value| data(&mut content, chunk(json!([{"index": 0, "delta": delta}]), Value::Null));
        delta(json!({"role": "assistant"}));
        self.reasoning.iter().for_each(|text| delta(json!({"reasoning_content": text})));
        self.deltas.iter().for_each(|text| delta(json!({"content": text})));
        for (index, call) in self.calls.iter().enumerate() {
            let [head, tail] = halves(&call.arguments);
            let function = json!({"name": call.name, "arguments": head});
            delta(json!({"tool_calls": [{"index": index, "id": call.id, "type": "function", "function": function}]}));
            delta(json!({"tool_calls": [{"index": index, "function": {"arguments": tail}}]}));
        }
        let reason = self.stop_reason("stop", "tool_calls", "length");
        data(&mut ending, chunk(json!([{"index": 0, "delta": {}, "finish_reason": reason}]), Value::Null));
        let usage = json!({
            "prompt_tokens": self.total_input(), "completion_tokens": self.usage.output,
            "total_tokens": self.total_input() + self.usage.output,
            "prompt_tokens_details": {"cached_tokens": self.usage.cache_read, "cache_write_tokens": self.usage.cache_write},
        });
        data(&mut ending, chunk(json!([]), usage));
        data(&mut ending, "[DONE]");
        Stream { content, ending }
    }

    fn ollama(&self) -> Stream {
        let thinking = self.reasoning.map(|text| json!({"thinking": text}));
        let said = self.deltas.iter().map(|text| json!({"content": text}));
        let calls = self.calls.iter().map(|call| {
            let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
            json!({"tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": arguments}}]})
        });
        let pieces = thinking.into_iter().chain(said).chain(calls);
        let end = json!({
            "done": true, "done_reason": self.stop_reason("stop", "stop", "length"),
            "prompt_eval_count": self.total_input(), "eval_count": self.usage.output,
        });
        // An empty HTTP chunk would end the body.
        let lines = pieces.chain([json!({})]).map(|piece| format!("{}\n", json!({"message": piece, "done": false})));
        Stream { content: lines.collect(), ending: format!("{end}\n") }
    }

    fn responses(&self) -> Stream {
        let serial = self.serial;
        // Each item as it starts, the fields that it ends with, and the deltas in between.
        let mut items: Vec<(Value, Value, &str, Vec<&str>)> = Vec::new();
        if let Some(text) = self.reasoning {
            let start = json!({"type": "reasoning", "id": format!("rs_{serial}"), "summary": []});
            let end = json!({"summary": [{"type": "summary_text", "text": text}], "encrypted_content": format!("signed:{text}")});
            items.push((start, end, "response.reasoning_summary_text.delta", vec![text]));
        }
        if !self.deltas.is_empty() {
            let start = json!({"type": "message", "id": format!("msg_{serial}"), "role": "assistant", "content": []});
            let end = json!({"content": [{"type": "output_text", "text": self.deltas.concat()}]});
            items.push((start, end, "response.output_text.delta", self.deltas.iter().map(String::as_str).collect()));
        }
        for (index, call) in self.calls.iter().enumerate() {
            let id = format!("fc_{serial}_{index}");
            let start =
                json!({"type": "function_call", "id": id, "call_id": call.id, "name": call.name, "arguments": ""});
            let end = json!({"arguments": call.arguments});
            items.push((start, end, "response.function_call_arguments.delta", halves(&call.arguments).into()));
        }

        let Stream { mut content, mut ending } = Stream::default();
        let id = format!("resp_{serial}");
        event(&mut content, json!({"type": "response.created", "response": {"id": id, "model": self.model}}));
        let mut output = Vec::new();
        for (index, (mut item, end, kind, deltas)) in items.into_iter().enumerate() {
            event(&mut content, json!({"type": "response.output_item.added", "output_index": index, "item": item}));
            for delta in deltas {
                event(
                    &mut content,
                    json!({"type": kind, "output_index": index, "item_id": item["id"], "delta": delta}),
                );
            }
            for (key, value) in end.as_object().into_iter().flatten() {
                item[key] = value.clone();
            }
            event(&mut content, json!({"type": "response.output_item.done", "output_index": index, "item": item}));
            output.push(item);
        }
        let (status, details) = match self.stop_reason("", "", "max_output_tokens") {
            "" => ("completed", Value::Null),
            reason => ("incomplete", json!({"reason": reason})),
        };
        let usage = json!({
            "input_tokens": self.total_input(), "output_tokens": self.usage.output,
            "total_tokens": self.total_input() + self.usage.output,
            "input_tokens_details": {"cached_tokens": self.usage.cache_read, "cache_write_tokens": self.usage.cache_write},
        });
        let response =
            json!({"id": id, "status": status, "incomplete_details": details, "output": output, "usage": usage});
        event(&mut ending, json!({"type": format!("response.{status}"), "response": response}));
        Stream { content, ending }
    }
}

/// Arguments arrive in pieces from real providers, so they do here.
fn halves(text: &str) -> [&str; 2] {
    text.split_at(text.floor_char_boundary(text.len() / 2)).into()
}

fn event(out: &mut String, payload: Value) {
    let _ = writeln!(out, "event: {}", payload["type"].as_str().unwrap_or_default());
    data(out, payload);
}

fn data(out: &mut String, payload: impl Display) {
    let _ = writeln!(out, "data: {payload}\n");
}
