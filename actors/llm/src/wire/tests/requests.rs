//! What each wire makes of a history.

use std::sync::Arc;

use serde_json::{Value, json};
use troupe_messages::content::{Block, Message, Node, Role, Source};
use troupe_messages::llm::{CallConfig, Purpose, Request, ToolSet, ToolSpec};

use super::{call, reasoning};
use crate::wire::{Dialect, Vendor, Wire};

const DEEPSEEK: (Wire, Vendor) = (Wire::Messages, Vendor::DeepSeek);
const ANTHROPIC: (Wire, Vendor) = (Wire::Messages, Vendor::Anthropic);
const CHAT: (Wire, Vendor) = (Wire::Chat, Vendor::Other);
const RESPONSES: (Wire, Vendor) = (Wire::Responses, Vendor::OpenAi);

fn dialect((wire, vendor): (Wire, Vendor)) -> Dialect {
    Dialect { wire, vendor, ..Dialect::default() }
}

/// A reply of the model `p/m`, with notes on its blocks.
fn reply(content: Vec<Block>, notes: Value) -> Message {
    let source = Source::new("model").with("provider", "p").with("model", "m");
    Message::new(Role::Assistant, content, source.with("replayState", json!({"blocks": notes})))
}

fn result(id: &str, text: &str) -> Message {
    Message::tool_result(&id.into(), vec![Block::text(text)], false)
}

fn request(history: impl IntoIterator<Item = Message>) -> Request {
    let history = (1..).zip(history).map(|(seq, message)| Node::new(seq, Arc::new(message)));
    Request::new(Purpose::Side, CallConfig::new("p", "m"), Arc::new(history.collect()))
}

fn bytes(target: (Wire, Vendor), request: &Request) -> Vec<u8> {
    dialect(target).body(&request.config, &dialect(target).prompt(request), []).concat()
}

fn body(target: (Wire, Vendor), request: &Request) -> Value {
    serde_json::from_slice(&bytes(target, request)).unwrap()
}

/// A tool turn with signed reasoning, a system prompt and one tool.
fn exchange() -> Request {
    let sealed = json!({"type": "reasoning", "summary": [], "encrypted_content": "e"});
    let notes = json!([{"signature": "s", "field": "reasoning", "item": sealed}, {"phase": "commentary"}]);
    let reply = reply(vec![reasoning("hm"), Block::text("on it"), call("a", "read", r#"{"x": 1}"#)], notes);
    let mut request = request(["go \"now\"".into(), "context".into(), reply, result("a", "out"), "note".into()]);
    request.system = Some(Arc::new("be brief".into()));
    request.tools = Arc::new(ToolSet::new(vec![Arc::new(ToolSpec::new("read", "Reads.", json!({"type": "object"})))]));
    request.config.max_tokens = Some(9000);
    request.config.reasoning_effort = Some("high".into());
    request
}

#[test]
fn deepseek_gets_the_body_that_dsh_sends() {
    let text = |text| json!({"type": "text", "text": text});
    let expected = json!({
        "model": "m", "stream": true, "max_tokens": 9000, "thinking": {"type": "enabled"}, "output_config": {"effort": "high"},
        "system": "be brief",
        "tools": [{"name": "read", "description": "Reads.", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": [text("go \"now\""), text("context")]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "hm", "signature": "s"},
                text("on it"),
                {"type": "tool_use", "id": "a", "name": "read", "input": {"x": 1}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [text("out")], "is_error": false},
                text("note"),
            ]},
        ],
    });
    assert_eq!(body(DEEPSEEK, &exchange()), expected);
}

#[test]
fn anthropic_is_asked_to_cache_and_to_think_as_each_model_can() {
    let mut request = exchange();
    let sent = body(ANTHROPIC, &request);
    let control = json!({"type": "ephemeral"});
    assert_eq!([&sent["cache_control"], &sent["system"][0]["cache_control"]], [&control, &control]);
    assert_eq!(sent["thinking"], json!({"type": "adaptive"}));
    request.config.model = "claude-haiku-4-5".into();
    assert_eq!(body(ANTHROPIC, &request)["thinking"], json!({"type": "enabled", "budget_tokens": 4500}));
}

#[test]
fn chat_gets_alternating_roles_and_its_reasoning_under_the_name_that_it_used() {
    let expected = json!({
        "model": "m", "stream": true, "stream_options": {"include_usage": true}, "max_tokens": 9000, "reasoning_effort": "high",
        "tools": [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": {"type": "object"}}}],
        "messages": [
            {"role": "system", "content": "be brief"},
            {"role": "user", "content": "go \"now\"\n\ncontext"},
            {"role": "assistant", "content": "on it", "reasoning": "hm", "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{\"x\": 1}"}},
            ]},
            {"role": "tool", "tool_call_id": "a", "content": "out"},
            {"role": "user", "content": "note"},
        ],
    });
    assert_eq!(body(CHAT, &exchange()), expected);
}

#[test]
fn chat_follows_the_rules_of_the_model_behind_it() {
    let to = |vendor, model: &str| {
        let mut request = exchange();
        request.config.model = model.into();
        body((Wire::Chat, vendor), &request)
    };
    assert_eq!(to(Vendor::Other, "o3")["max_completion_tokens"], 9000);
    assert_eq!(to(Vendor::Other, "deepseek-flash")["messages"][2]["reasoning_content"], "hm");
    let signature = &to(Vendor::Other, "gemini-3-pro")["messages"][2]["tool_calls"][0]["extra_content"];
    assert_eq!(signature["google"]["thought_signature"], "skip_thought_signature_validator");
    let routed = to(Vendor::OpenRouter, "anthropic/claude-opus-5");
    assert_eq!([&routed["reasoning"]["effort"], &routed["cache_control"]["type"]], ["high", "ephemeral"]);
}

#[test]
fn responses_gets_sealed_reasoning_and_phase_back_and_stores_nothing() {
    let user = |text| json!({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]});
    let expected = json!({
        "model": "m", "stream": true, "store": false, "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 9000, "reasoning": {"effort": "high"}, "instructions": "be brief",
        "tools": [{"type": "function", "name": "read", "description": "Reads.", "parameters": {"type": "object"}, "strict": false}],
        "input": [
            user("go \"now\""),
            user("context"),
            {"type": "reasoning", "summary": [], "encrypted_content": "e"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "on it"}], "phase": "commentary"},
            {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{\"x\": 1}"},
            {"type": "function_call_output", "call_id": "a", "output": "out"},
            user("note"),
        ],
    });
    assert_eq!(body(RESPONSES, &exchange()), expected);
}

#[test]
fn every_call_is_paired_and_a_stray_result_becomes_text() {
    let calls = reply(vec![call("a", "f", "{}"), call("lost", "f", "{}"), call("b", "f", "{}")], Value::Null);
    let sent =
        body(CHAT, &request([result("gone", "stray"), calls, "note".into(), result("b", "B"), result("a", "A")]));
    let messages = sent["messages"].as_array().unwrap().iter();
    let order: Vec<_> = messages.map(|message| message.get("tool_call_id").unwrap_or(&message["content"])).collect();
    assert_eq!(order, ["stray", "", "a", "lost", "b", "note"]);
    assert!(sent["messages"][3]["content"].as_str().unwrap().contains("outcome is unknown"));
}

#[test]
fn broken_arguments_and_names_are_replayed_in_a_form_that_is_accepted() {
    for broken in [r#"{"x":"#, "", "[1]", "null", r#"{"x":"\ud800"}"#] {
        let request =
            request(["go".into(), reply(vec![call("a", "no such.tool", broken)], Value::Null), result("a", "")]);
        let sent = &body(ANTHROPIC, &request)["messages"][1]["content"][0];
        assert_eq!(sent["input"], json!({}));
        assert!(sent["name"].as_str().unwrap().starts_with("nosuchtool_"));
        assert_eq!(body(CHAT, &request)["messages"][1]["tool_calls"][0]["function"]["arguments"], "{}");
        assert_eq!(body(RESPONSES, &request)["input"][1]["arguments"], "{}");
    }
}

#[test]
fn an_empty_or_reasoning_only_reply_is_given_text() {
    let notes = json!([{"signature": "s", "item": {"type": "reasoning"}}]);
    for content in [vec![], vec![Block::text(" ")], vec![reasoning("hm")]] {
        let request = request(["".into(), reply(content, notes.clone()), "well?".into()]);
        let sent = body(ANTHROPIC, &request);
        assert_eq!(sent["messages"][0]["content"][0]["text"], "(no text)");
        assert_eq!(sent["messages"][1]["content"].as_array().unwrap().last().unwrap()["text"], "(no text)");
        assert_eq!(body(CHAT, &request)["messages"][1]["content"], "(no text)");
        assert_eq!(body(RESPONSES, &request)["input"][1]["type"], "message");
    }
}

#[test]
fn another_model_gets_no_foreign_signature_and_ids_that_it_accepts() {
    let mut request = exchange();
    body(ANTHROPIC, &request);
    request.config.provider = "other".into();
    assert_eq!(body(ANTHROPIC, &request)["messages"][1]["content"][0]["type"], "text");
    assert_eq!(body(DEEPSEEK, &request)["messages"][1]["content"][0], json!({"type": "thinking", "thinking": "hm"}));
    assert_eq!(body(CHAT, &request)["messages"][2].get("reasoning"), None);
    assert_eq!(body(RESPONSES, &request)["input"][2]["type"], "message");

    let ids = ["functions.read:0", "functions.read.0"];
    let calls = reply(ids.map(|id| call(id, "read", "{}")).into(), Value::Null);
    let sent = body(ANTHROPIC, &self::request([calls, result(ids[0], ""), result(ids[1], "")]));
    let mapped = [0, 1].map(|n| sent["messages"][0]["content"][n]["id"].as_str().unwrap());
    assert_eq!(mapped, [0, 1].map(|n| sent["messages"][1]["content"][n]["tool_use_id"].as_str().unwrap()));
    assert!(mapped[0] != mapped[1] && !mapped.concat().contains(['.', ':']), "{mapped:?}");
}

#[test]
fn anthropic_loses_only_the_reasoning_that_an_edit_invalidated() {
    let thinks = |target, request: &Request| {
        let sent = body(target, request);
        [1, 3, 5].map(|n| sent["messages"][n]["content"][0]["type"] == "thinking")
    };
    let turn = || ["go".into(), reply(vec![reasoning("hm"), Block::text("ok")], json!([{"signature": "s"}]))];
    let mut request = request([turn(), turn(), turn()].into_iter().flatten());
    assert_eq!(thinks(ANTHROPIC, &request), [true, true, true]);

    // The second prompt is replaced between the second reply and the third.
    let history = Arc::make_mut(&mut request.history);
    [(2, 10), (4, 11), (5, 12)].into_iter().for_each(|(position, seq)| history[position].seq = seq);
    assert_eq!(thinks(ANTHROPIC, &request), [true, false, true]);
    assert_eq!(thinks(DEEPSEEK, &request), [true, true, true]);
}

#[test]
fn anthropic_loses_reasoning_when_the_tools_change() {
    let mut request = exchange();
    let binding = dialect(ANTHROPIC).prompt(&request).binding;
    let reply = Arc::make_mut(&mut Arc::make_mut(&mut request.history)[2].message);
    reply.source.details["replayState"]["response"] = json!({"binding": binding});
    assert_eq!(body(ANTHROPIC, &request)["messages"][1]["content"][0]["type"], "thinking");
    request.tools = Arc::default();
    assert_eq!(body(ANTHROPIC, &request)["messages"][1]["content"][0]["type"], "text");
}

#[test]
fn a_prefix_is_encoded_once_and_is_the_same_bytes_after_a_reload() {
    for target in [DEEPSEEK, ANTHROPIC, CHAT, RESPONSES] {
        let mut request = exchange();
        let (before, first) = (bytes(target, &request), dialect(target).prompt(&request));
        let long = Message::user("x".repeat(100_000));
        Arc::make_mut(&mut request.history).push(Node::new(9, Arc::new(long)));
        let second = dialect(target).prompt(&request);
        let (shared, _closing) = first.segments.split_last_chunk::<2>().unwrap();
        assert!(shared.iter().zip(&second.segments).all(|(old, new)| old.as_ptr() == new.as_ptr()));
        assert!(bytes(target, &request).starts_with(&before[..before.len() - 4]));
        assert_eq!(bytes(target, &exchange()), before);
    }
}

#[test]
fn a_long_history_is_the_same_bytes_in_few_segments_however_it_grows_or_is_edited() {
    for target in [DEEPSEEK, ANTHROPIC, CHAT, RESPONSES] {
        let (mut random, mut history) = (fastrand::Rng::with_seed(7), Vec::new());
        for seq in 0..400 {
            let id = format!("call-{}", seq / 3);
            let thought = || json!([{"signature": "s"}]);
            let message = match random.u8(..4) {
                0 => Message::user(format!("input {seq}")),
                1 => result(&id, "found"),
                2 => reply(vec![reasoning("hm"), call(&id, "read", "{}")], thought()),
                _ => reply(vec![reasoning("so"), Block::text(format!("reply {seq}"))], thought()),
            };
            match Node::new(seq, Arc::new(message)) {
                node if seq % 50 == 49 => history[random.usize(..40)] = node,
                node => history.push(node),
            }
            let copy = history.iter().map(|node| Node::new(node.seq, Arc::new((*node.message).clone())));
            let plain = Request::new(Purpose::Side, CallConfig::new("p", "m"), Arc::new(copy.collect()));
            let step = Request::new(Purpose::Step, plain.config.clone(), Arc::new(history.clone()));
            if seq % 7 == 0 {
                assert!(bytes(target, &step) == bytes(target, &plain), "{target:?} differs at {seq}");
            }
            assert!(dialect(target).prompt(&step).segments.len() < 160);
        }
    }
}

fn addressed_to(model: &str, mut request: Request) -> Request {
    request.config.model = model.into();
    request
}

#[test]
fn deepseek_gets_reasoning_with_every_reply() {
    let (called, said) = (vec![call("a", "f", "{}")], vec![Block::text("done")]);
    let history = ["go".into(), reply(called, Value::Null), result("a", ""), reply(said, Value::Null), "more".into()];
    let sent = body(DEEPSEEK, &request(history));
    for position in [1, 3] {
        assert_eq!(sent["messages"][position]["content"][0], json!({"type": "thinking", "thinking": ""}));
    }
}

#[test]
fn claude_keeps_its_rules_on_any_route() {
    let (gateway, model) = ((Wire::Messages, Vendor::Other), "us.anthropic.claude-opus-5-5");
    let thought = |notes| {
        let mut reply = reply(vec![reasoning("hm"), Block::text("ok")], notes);
        reply.source = reply.source.with("model", model);
        reply
    };
    let history = ["go".into(), thought(json!([{"signature": "s"}])), "on".into(), thought(Value::Null), "on".into()];
    let mut request = addressed_to(model, request(history));
    let first_blocks =
        |request: &Request| [1, 3].map(|n| body(gateway, request)["messages"][n]["content"][0]["type"].clone());
    assert_eq!(first_blocks(&request), ["thinking", "text"]);
    Arc::make_mut(&mut request.history)[0].seq = 9;
    assert_eq!(first_blocks(&request), ["text", "text"]);

    assert_eq!(body(gateway, &request)["thinking"], json!({"type": "adaptive", "display": "summarized"}));
    assert_eq!(body(ANTHROPIC, &addressed_to("claude-opus-4-8", request)).get("thinking"), None);
}

#[test]
fn mistral_gets_its_ids_and_its_order_of_roles() {
    let sent = body((Wire::Chat, Vendor::Mistral), &exchange());
    let messages = sent["messages"].as_array().unwrap();
    let roles: Vec<_> = messages.iter().map(|message| &message["role"]).collect();
    assert_eq!(roles, ["system", "user", "assistant", "tool", "assistant", "user"]);
    let id = messages[2]["tool_calls"][0]["id"].as_str().unwrap();
    assert!(id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()), "{id}");
    assert_eq!((&messages[3]["tool_call_id"], sent.get("stream_options")), (&json!(id), None));
    assert_eq!(body(CHAT, &addressed_to("Devstral-Small", exchange()))["messages"][3]["tool_call_id"], id);
}

#[test]
fn roles_alternate_and_no_text_is_blank() {
    let (said, called) = (|| vec![Block::text("a")], vec![Block::text("\n\n"), call("a", "f", "{}")]);
    let replies = [said(), called, said()].map(|content| reply(content, Value::Null));
    let sent = body(CHAT, &request(["go".into()].into_iter().chain(replies)));
    let roles: Vec<_> = sent["messages"].as_array().unwrap().iter().map(|message| &message["role"]).collect();
    assert_eq!(roles, ["user", "assistant", "user", "assistant", "tool", "assistant", "user"]);
    assert_eq!(sent["messages"][3]["content"], "");
}

#[test]
fn ollama_is_asked_for_a_window_and_to_cut_nothing() {
    let mut request = exchange();
    let image = troupe_messages::attachments::Image::new("picture".to_owned(), "image/png", 1, 1, 1);
    Arc::make_mut(&mut Arc::make_mut(&mut request.history)[3].message).content.push(Block::image(image));
    request.images.insert("picture".into(), "AAAA".into());
    let dialect = Dialect { window: Some(20_000), ..dialect((Wire::Ollama, Vendor::Ollama)) };
    let body = dialect.body(&request.config, &dialect.prompt(&request), []);
    let sent: Value = serde_json::from_slice(&body.concat()).unwrap();
    let expected = json!({
        "model": "m", "stream": true, "truncate": false, "shift": false, "think": "high",
        "options": {"num_ctx": 20_000, "num_predict": 9000},
        "tools": [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": {"type": "object"}}}],
        "messages": [
            {"role": "system", "content": "be brief"},
            {"role": "user", "content": "go \"now\"\n\ncontext"},
            {"role": "assistant", "content": "on it", "thinking": "hm", "tool_calls": [
                {"id": "a", "function": {"name": "read", "arguments": {"x": 1}}},
            ]},
            {"role": "tool", "tool_call_id": "a", "tool_name": "read", "content": "out"},
            {"role": "user", "content": "note", "images": ["AAAA"]},
        ],
    });
    assert_eq!(sent, expected);
}
