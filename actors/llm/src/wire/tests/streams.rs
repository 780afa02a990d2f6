//! What real servers send, and what it must decode to.

use serde_json::{Value, json};
use troupe_messages::content::Block;
use troupe_messages::llm::{FinishKind, Usage};

use super::{Outcome, Wire, call, events, reasoning};

fn delta(delta: Value) -> Value {
    json!({"choices": [{"index": 0, "delta": delta, "finish_reason": null}], "usage": null, "error": null})
}

fn finish(reason: &str) -> Value {
    json!({"choices": [{"delta": {}, "finish_reason": reason}]})
}

fn chat(deltas: impl IntoIterator<Item = Value>, reason: &str) -> Outcome {
    Outcome::of(Wire::Chat, &(events(deltas.into_iter().map(delta).chain([finish(reason)])) + "data: [DONE]\n\n"))
}

fn block(index: u32, start: Value, deltas: &[Value]) -> Vec<Value> {
    let mut events = vec![json!({"type": "content_block_start", "index": index, "content_block": start})];
    events.extend(deltas.iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})));
    events.push(json!({"type": "content_block_stop", "index": index}));
    events
}

fn messages(blocks: &[Vec<Value>], reason: &str) -> Outcome {
    let usage = json!({"input_tokens": 5, "output_tokens": 1, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20});
    let start = [json!({"type": "message_start", "message": {"usage": usage}}), json!({"type": "ping"})];
    let usage = json!({"output_tokens": 9, "input_tokens": null});
    let end = [
        json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}),
        json!({"type": "message_stop"}),
    ];
    Outcome::of(Wire::Messages, &events(start.into_iter().chain(blocks.concat()).chain(end)))
}

#[test]
fn messages_keeps_signatures_in_line_with_blocks_and_passes_over_what_is_new() {
    let blocks = [
        block(
            0,
            json!({"type": "thinking", "thinking": "", "signature": ""}),
            &[json!({"type": "signature_delta", "signature": "s1"})],
        ),
        block(1, json!({"type": "redacted_thinking", "data": "sealed"}), &[]),
        block(2, json!({"type": "text", "text": ""}), &[]),
        block(
            3,
            json!({"type": "server_tool_use", "input": {}}),
            &[json!({"type": "input_json_delta", "partial_json": "{}"})],
        ),
        vec![json!({"type": "progress", "delta": "of a new shape", "index": "x"})],
        block(4, json!({"type": "tool_use", "id": "a", "name": "list", "input": {}}), &[]),
        block(5, json!({"type": "tool_use", "id": "b", "name": "read", "input": {"path": "x"}}), &[]),
    ];
    let outcome = messages(&blocks, "end_turn");
    assert_eq!(
        outcome.blocks,
        [reasoning(""), reasoning(""), call("a", "list", "{}"), call("b", "read", r#"{"path":"x"}"#)]
    );
    assert_eq!((outcome.end, outcome.usage), (Ok(FinishKind::ToolCalls), Some(Usage::new(5, 9, 70, 20))));
    let notes = json!([
        {"type": "reasoning", "signature": "s1"}, {"type": "reasoning", "redacted": "sealed"}, {"type": "tool-call"}, {"type": "tool-call"},
    ]);
    assert_eq!(outcome.replay["blocks"], notes);
}

#[test]
fn each_stop_reason_has_its_ending() {
    let ending = |outcome: Outcome| outcome.end.map_or_else(|failure| failure.code, |kind| format!("{kind:?}"));
    let said = [block(0, json!({"type": "text", "text": "hi"}), &[])];
    for (reason, expected) in [
        ("pause_turn", "Stop"),
        ("max_tokens", "MaxTokens"),
        ("model_context_window_exceeded", "MaxTokens"),
        ("refusal", "CONTENT_FILTER"),
    ] {
        assert_eq!(ending(messages(&said, reason)), expected);
    }
    for (reason, expected) in [
        ("tool_calls", "Stop"),
        ("length", "MaxTokens"),
        ("content_filter", "CONTENT_FILTER"),
        ("insufficient_system_resource", "SERVER"),
        ("aborted", "SERVER"),
        ("error", "SERVER"),
    ] {
        assert_eq!(ending(chat([json!({"content": "hi"})], reason)), expected);
    }
    for (reason, expected) in [("max_output_tokens", "MaxTokens"), ("content_filter", "CONTENT_FILTER")] {
        let event = json!({"type": "response.incomplete", "response": {"incomplete_details": {"reason": reason}}});
        assert_eq!(ending(Outcome::of(Wire::Responses, &events([event]))), expected);
    }
    assert_eq!(ending(messages(&[], "end_turn")), "EMPTY_RESPONSE");
    assert_eq!(ending(chat([json!({"content": "", "reasoning_content": ""})], "stop")), "EMPTY_RESPONSE");
}

#[test]
fn chat_tells_calls_apart_however_a_server_labels_them() {
    let piece = |index: Value, id: Value, name: Value, arguments: Value| json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]});
    let cases = [
        (
            "interleaved",
            json!([[0, "a", "f", ""], [1, "b", "g", "{\"y\""], [0, null, null, "{\"x\":1}"], [1, null, null, ":2}"]]),
            ["a", "b"],
        ),
        ("index always 0", json!([[0, "a", "f", "{\"x\":1}"], [0, "b", "g", "{\"y\":2}"]]), ["a", "b"]),
        (
            "no index",
            json!([[null, "a", "f", "{\"x\""], [null, null, null, ":1}"], [null, "b", "g", "{\"y\":2}"]]),
            ["a", "b"],
        ),
        ("blank repeats", json!([[0, "a", "f", "{\"x\""], [0, "", "", ":1}"], [1, "b", "g", "{\"y\":2}"]]), ["a", "b"]),
        (
            "full repeats",
            json!([[0, "a", "f", "{\"x\""], [0, "a", "f", ":1}"], [0, "a", "f", ""], [1, "b", "g", "{\"y\":2}"]]),
            ["a", "b"],
        ),
        (
            "late id and name",
            json!([[0, null, null, "{\"x\":1}"], [0, "a", "f", null], [1, "b", "g", "{\"y\":2}"]]),
            ["a", "b"],
        ),
        ("one id twice", json!([[0, "a", "f", "{\"x\":1}"], [1, "a", "g", "{\"y\":2}"]]), ["a", "a"]),
        ("no index or id", json!([[null, "", "f", "{\"x\":1}"], [null, "", "g", "{\"y\":2}"]]), ["", ""]),
        (
            "the id changes",
            json!([[0, "a", "f", "{\"x\":"], [0, "a2", null, "1}"], [1, "b", "g", ""], [1, "b2", null, "{\"y\":2}"]]),
            ["a", "b"],
        ),
        (
            "a new id with each repeat of the name",
            json!([[0, "a", "f", "{\"x\""], [0, "a2", "f", ":1}"], [0, "b", "g", ""], [0, "b2", "g", "{\"y\":2}"]]),
            ["a", "b"],
        ),
        (
            "the index changes",
            json!([[0, "a", "f", ""], [1, null, null, "{\"x\""], [2, null, null, ":1}"], [3, "b", "g", "{\"y\":2}"]]),
            ["a", "b"],
        ),
        (
            "both change",
            json!([[0, "a", "f", "{\"x\":"], [1, "a2", null, "1}"], [2, "b", "g", "{\"y\""], [0, "b", null, ":2}"]]),
            ["a", "b"],
        ),
        (
            "interleaved under one index",
            json!([[0, "a", "f", "{\"x\""], [0, "b", "g", "{\"y\""], [0, "a", null, ":1}"], [0, "b", null, ":2}"]]),
            ["a", "b"],
        ),
        (
            "announced before they are named",
            json!([[0, "a", null, ""], [1, "b", null, ""], [0, null, "f", "{\"x\":1}"], [1, null, "g", "{\"y\":2}"]]),
            ["a", "b"],
        ),
        ("objects", json!([[0, "a", "f", {"x": 1}], [1, "b", "g", {"y": 2}]]), ["a", "b"]),
    ];
    for (case, pieces, [first, second]) in cases {
        let pieces: Vec<[Value; 4]> = serde_json::from_value(pieces).unwrap();
        let outcome =
            chat(pieces.into_iter().map(|[index, id, name, arguments]| piece(index, id, name, arguments)), "stop");
        assert_eq!(outcome.blocks, [call(first, "f", r#"{"x":1}"#), call(second, "g", r#"{"y":2}"#)], "{case}");
        assert_eq!(outcome.end, Ok(FinishKind::ToolCalls), "{case}");
    }
    for pieces in [
        json!([[0, "a", "f", ""], [0, null, null, "{\"x\":1}"], [0, "b", "f", ""], [0, null, null, "{\"y\":2}"]]),
        json!([[0, "a", "f", ""], [1, "b", "f", ""], [0, null, null, "{\"x\":1}"], [1, null, null, "{\"y\":2}"]]),
        json!([
            [null, null, "f", ""],
            [null, null, null, "{\"x\":1}"],
            [null, null, "f", ""],
            [null, null, null, "{\"y\":2}"]
        ]),
    ] {
        let pieces: Vec<[Value; 4]> = serde_json::from_value(pieces).unwrap();
        let deltas = pieces.iter().cloned().map(|[index, id, name, arguments]| piece(index, id, name, arguments));
        let calls = chat(deltas, "stop").blocks.into_iter().map(|block| match block {
            Block::ToolCall(call) => format!("{} {}", call.name, call.arguments),
            other => panic!("{other:?}"),
        });
        assert_eq!(Vec::from_iter(calls), [r#"f {"x":1}"#, r#"f {"y":2}"#], "one tool twice: {pieces:?}");
    }
    let unlabelled = piece(Value::Null, "".into(), "f".into(), "{}".into());
    assert_eq!(chat([unlabelled.clone(), unlabelled], "stop").blocks, [call("", "f", "{}"), call("", "f", "{}")]);
}

#[test]
fn chat_keeps_what_gemini_and_openrouter_want_back() {
    let outcome = chat(
        [
            json!({"reasoning": "a", "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "a"}]}),
            json!({"reasoning": "b", "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "b"}]}),
            json!({"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": null, "signature": "s"}]}),
            json!({"reasoning_details": [{"type": "reasoning.encrypted", "data": "d"}]}),
            json!({"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}),
            json!({"tool_calls": [{"extra_content": {"google": {"thought_signature": "g"}}}]}),
        ],
        "stop",
    );
    assert_eq!(outcome.blocks, [reasoning("ab"), call("a", "f", "{}")]);
    let details = json!([
        {"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}, {"type": "reasoning.encrypted", "data": "d"},
    ]);
    assert_eq!(outcome.replay["response"]["reasoningDetails"], details);
    assert_eq!(outcome.replay["blocks"][1]["signature"], "g");
}

#[test]
fn chat_counts_cached_tokens_apart_and_needs_no_last_blank_line() {
    let openai = json!({"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}});
    let deepseek = json!({"prompt_tokens": 100, "completion_tokens": 7, "prompt_cache_hit_tokens": 64, "prompt_cache_miss_tokens": 36});
    for (usage, expected) in [(openai, Usage::new(10, 7, 60, 30)), (deepseek, Usage::new(36, 7, 64, 0))] {
        let body = events([delta(json!({"content": "hi"})), finish("stop"), json!({"choices": [], "usage": usage})]);
        let outcome = Outcome::of(Wire::Chat, body.trim_end());
        assert_eq!((outcome.end, outcome.usage), (Ok(FinishKind::Stop), Some(expected)));
    }
}

#[test]
fn responses_takes_sealed_reasoning_and_whole_items_from_their_ends() {
    let item = |event: &str, index: u32, item: Value| json!({"type": format!("response.output_item.{event}"), "output_index": index, "item": item});
    let usage = json!({"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 64}});
    let body = events([
        item("added", 0, json!({"type": "reasoning", "id": "rs", "encrypted_content": "partial"})),
        item("done", 0, json!({"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "whole"})),
        item(
            "done",
            1,
            json!({"type": "message", "phase": "commentary", "content": [{"type": "output_text", "text": "hi"}]}),
        ),
        json!({"type": "response.something_new.delta", "delta": {"of": "a new shape"}}),
        item("added", 2, json!({"type": "function_call", "id": "fc", "call_id": "a", "name": "f", "arguments": ""})),
        json!({"type": "response.function_call_arguments.delta", "item_id": "fc", "delta": "{\"x\""}),
        item(
            "done",
            2,
            json!({"type": "function_call", "id": "fc", "call_id": "a", "name": "f", "arguments": "{\"x\":1}"}),
        ),
        json!({"type": "response.completed", "response": {"usage": usage, "incomplete_details": null}}),
    ]);
    let outcome = Outcome::of(Wire::Responses, &body);
    assert_eq!(outcome.blocks, [reasoning(""), Block::text("hi"), call("a", "f", r#"{"x":1}"#)]);
    assert_eq!(outcome.usage, Some(Usage::new(36, 7, 64, 0)));
    assert_eq!(
        outcome.replay["blocks"][0]["item"],
        json!({"type": "reasoning", "summary": [], "encrypted_content": "whole"})
    );
    assert_eq!(outcome.replay["blocks"][1]["phase"], "commentary");
}

#[test]
fn an_error_or_a_bad_event_inside_a_success_fails_the_attempt() {
    let cases = [
        (Wire::Messages, r#"data: {"type":"error","error":{"type":"overloaded_error","message":"busy"}}"#, "SERVER"),
        (Wire::Messages, r#"data: {"type":"error","message":"busy"}"#, "SERVER"),
        (Wire::Messages, r#"data: {"type":"content_block_delta","delta":{"text":7}}"#, "MALFORMED_RESPONSE"),
        (
            Wire::Chat,
            r#"data: {"error":{"code":429,"message":"slow"},"choices":[{"finish_reason":"error"}]}"#,
            "RATE_LIMIT",
        ),
        (Wire::Chat, r#"data: {"choices":[{"error":{"code":"server_error","message":"upstream"}}]}"#, "SERVER"),
        (Wire::Chat, r#"error: {"code":400,"type":"exceed_context_size_error"}"#, "CONTEXT_WINDOW_EXCEEDED"),
        (Wire::Chat, "data: {not json", "MALFORMED_RESPONSE"),
        (Wire::Chat, r#"data: {"choices":[{"delta":{"content":7}}]}"#, "MALFORMED_RESPONSE"),
        (Wire::Responses, r#"data: {"type":"response.output_text.delta","delta":7}"#, "MALFORMED_RESPONSE"),
        (Wire::Chat, r#"{"error":{"message":"Insufficient Balance"}}"#, "QUOTA"),
        (Wire::Chat, "<!doctype html>\n<title>Sign in</title>", "INVALID_REQUEST"),
        (Wire::Responses, r#"data: {"type":"error","code":"rate_limit_exceeded","message":"slow"}"#, "RATE_LIMIT"),
        (
            Wire::Responses,
            r#"data: {"type":"response.failed","response":{"error":{"code":"context_length_exceeded"}}}"#,
            "CONTEXT_WINDOW_EXCEEDED",
        ),
    ];
    for (wire, line, code) in cases {
        assert_eq!(Outcome::of(wire, &format!("{line}\n\n")).code(), code, "{line}");
    }
}

#[test]
fn a_failed_attempt_still_reports_its_tokens() {
    let outcome = Outcome::of(
        Wire::Messages,
        &events([json!({"type": "message_start", "message": {"usage": {"input_tokens": 5}}})]),
    );
    assert_eq!((outcome.code(), outcome.usage), ("STREAM_CLOSED", Some(Usage::new(5, 0, 0, 0))));
}

#[test]
fn one_phrase_without_end_is_aborted_and_a_long_list_is_not() {
    let looping = ["Let ", "me ", "check ", "again. "].into_iter().cycle().take(4000);
    assert_eq!(chat(looping.map(|word| json!({"reasoning": word})), "stop").code(), "REPETITION");
    let list = (0..4000).map(|n| json!({"content": format!("- item {n}\n")}));
    assert_eq!(chat(list, "stop").end, Ok(FinishKind::Stop));
}

#[test]
fn an_endless_line_is_refused() {
    let megabyte = vec![b'x'; 1 << 20];
    let outcome = Outcome::from_chunks(super::decode(Wire::Chat, std::iter::repeat_n(&megabyte[..], 33)));
    assert_eq!(outcome.code(), "MALFORMED_RESPONSE");
}

#[test]
fn a_call_survives_a_change_of_label_on_the_other_wires() {
    let arguments = |index, piece| json!({"type": "content_block_delta", "index": index, "delta": {"type": "input_json_delta", "partial_json": piece}});
    let mut moved = block(0, json!({"type": "tool_use", "id": "a", "name": "f", "input": {}}), &[]);
    moved.splice(1..1, [arguments(0, "{\"x\""), arguments(1, ":"), arguments(1, "1}")]);
    assert_eq!(messages(&[moved], "tool_use").blocks, [call("a", "f", r#"{"x":1}"#)]);

    let item = |event: &str, index: u32, id: &str, arguments: &str| {
        let item = json!({"type": "function_call", "id": id, "call_id": id, "name": "f", "arguments": arguments});
        json!({"type": format!("response.output_item.{event}"), "output_index": index, "item": item})
    };
    let body = events([
        item("added", 0, "a", ""),
        json!({"type": "response.function_call_arguments.delta", "item_id": "other", "delta": "{\"x\""}),
        item("done", 1, "a2", r#"{"x":1}"#),
        item("done", 0, "b", r#"{"y":2}"#),
        json!({"type": "response.completed", "response": {}}),
    ]);
    assert_eq!(
        Outcome::of(Wire::Responses, &body).blocks,
        [call("a", "f", r#"{"x":1}"#), call("b", "f", r#"{"y":2}"#)]
    );
}

#[test]
fn chat_reads_content_as_a_list_of_parts() {
    let thinking = json!({"type": "thinking", "thinking": [{"type": "text", "text": "hm"}, {"type": "reference"}]});
    let parts = json!([{"type": "thinking", "thinking": "m"}, {"type": "text", "text": "Fix"}]);
    let outcome = chat([json!({"content": [thinking]}), json!({"content": parts}), json!({"content": " it"})], "stop");
    assert_eq!(outcome.blocks, [reasoning("hmm"), Block::text("Fix it")]);
}

#[test]
fn a_json_body_stands_for_a_stream_on_every_wire() {
    let said = (0..2000).map(|n| format!("{n} ")).collect::<String>();
    let calls =
        |arguments: Value| ["a", "b"].map(|id| json!({"id": id, "function": {"name": "f", "arguments": arguments}}));
    let uses = ["a", "b"].map(|id| json!({"type": "tool_use", "id": id, "name": "f", "input": {}}));
    let items = ["a", "b"].map(|id| json!({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}));
    let usage = json!({"input_tokens": 5, "output_tokens": 2, "prompt_tokens": 5, "completion_tokens": 2});
    let thought = json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]});
    let message = json!({"type": "message", "content": [{"type": "output_text", "text": said}]});
    let content = json!([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": said}, uses[0], uses[1]]);
    let chosen = json!({"content": said, "reasoning_content": "hm", "tool_calls": calls("".into())});
    let piece = json!({"content": said, "thinking": "hm", "tool_calls": calls(json!({}))});
    for (wire, body) in [
        (Wire::Messages, json!({"content": content, "stop_reason": "tool_use", "usage": usage})),
        (Wire::Chat, json!({"choices": [{"message": chosen}], "usage": usage})),
        (Wire::Responses, json!({"output": [thought, message, items[0], items[1]], "error": null, "usage": usage})),
        (Wire::Ollama, json!({"message": piece, "done": true, "prompt_eval_count": 5, "eval_count": 2})),
    ] {
        for body in [format!("{body}"), format!("\u{feff}\n{body:#}\n")] {
            let outcome = Outcome::of(wire, &body);
            let expected = [reasoning("hm"), Block::text(&said), call("a", "f", "{}"), call("b", "f", "{}")];
            assert_eq!(outcome.blocks, expected, "{wire:?}");
            assert_eq!((outcome.end, outcome.usage), (Ok(FinishKind::ToolCalls), Some(Usage::new(5, 2, 0, 0))));
            assert_eq!(Outcome::of(wire, &body[..100]).code(), "STREAM_CLOSED", "{wire:?}");
        }
        assert!(Outcome::of(wire, r#"{"status":"ok"}"#).end.is_err(), "{wire:?}");
    }
}

#[test]
fn ollama_ends_at_its_cap_or_with_an_error_but_never_by_falling_silent() {
    let after_a_word =
        |line: &str| Outcome::of(Wire::Ollama, &format!("{{\"message\":{{\"content\":\"a\"}}}}\n{line}"));
    assert_eq!(after_a_word(r#"{"done":true,"done_reason":"length"}"#).end, Ok(FinishKind::MaxTokens));
    assert_eq!(after_a_word(r#"{"error":"the runner stopped"}"#).code(), "SERVER");
    assert_eq!(after_a_word("").code(), "STREAM_CLOSED");
}

#[test]
fn the_cost_that_a_gateway_reports_is_kept() {
    let upstream = json!({"upstream_inference_cost": 2.0});
    for (usage, cost) in [
        (json!({"cost": 0.25, "cost_details": upstream, "is_byok": false}), Some(0.25)),
        (json!({"cost": 0.25, "cost_details": upstream, "is_byok": true}), Some(2.25)),
        (json!({"cost": {"total_cost": 1}}), None),
        (json!({"cost": -1}), None),
    ] {
        let body = events([delta(json!({"content": "hi"})), finish("stop"), json!({"usage": usage})]);
        assert_eq!(Outcome::of(Wire::Chat, &body).usage.unwrap().cost(None), cost, "{usage}");
    }
}
