//! The scripted provider, seen from a bare socket.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use troupe_lab::{Fault, Provider, Reply, script};

fn post(provider: &Provider, path: &str, body: &Value) -> TcpStream {
    let mut socket = TcpStream::connect(provider.url().trim_start_matches("http://")).expect("it listens");
    let body = body.to_string();
    let request = format!("POST {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    socket.write_all(request.as_bytes()).expect("it reads");
    socket
}

/// Reads one response: a stream to its last chunk, or a refusal to the end of its JSON.
fn response(mut socket: TcpStream) -> String {
    let (mut text, mut buffer) = (String::new(), [0; 4096]);
    while !text.ends_with(if text.contains(" Refused") { "}" } else { "0\r\n\r\n" }) {
        let Ok(count @ 1..) = socket.read(&mut buffer) else { break };
        text.push_str(&String::from_utf8_lossy(&buffer[..count]));
    }
    text
}

fn ask(provider: &Provider, prompt: &str) -> TcpStream {
    post(provider, "/v1/messages", &json!({"messages": [{"role": "user", "content": prompt}]}))
}

#[test]
fn every_wire_reaches_the_step_after_a_result() {
    let provider = Provider::start();
    let prompt = json!({"role": "user", "content": script("s", [Reply::bash("true"), Reply::text("$STEP:$RESULT")])});
    let bodies = [
        (
            "/v1/messages",
            json!({"messages": [prompt,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "bash"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "out"}]}]}),
        ),
        (
            "/v1/chat/completions",
            json!({"messages": [prompt,
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "bash"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "out"}]}),
        ),
        (
            "/v1/responses",
            json!({"input": [prompt,
            {"type": "function_call", "call_id": "a", "name": "bash"},
            {"type": "function_call_output", "call_id": "a", "output": "out"}]}),
        ),
    ];
    for (path, body) in &bodies {
        assert!(response(post(&provider, path, body)).contains("\"1:out\""), "{path}");
    }
    let requests = provider.requests();
    assert!(requests.iter().all(|request| request.messages == requests[0].messages));
    assert_eq!(provider.traffic().answers("s", 1), 3);
}

#[test]
fn a_call_without_a_result_is_refused() {
    let provider = Provider::start();
    let body = json!({"messages": [{"role": "assistant", "content": [{"type": "tool_use", "id": "a"}]}]});
    assert!(response(post(&provider, "/v1/messages", &body)).starts_with("HTTP/1.1 400"));
    assert_eq!(provider.take_invalid(), [r#"calls ["a"] have no results"#]);
}

#[test]
fn faults_come_in_order_and_then_the_answer() {
    let provider = Provider::start();
    let prompt = script("s", [Reply::text("hi").after([Fault::status(503), Fault::Reset, Fault::Truncate])]);
    let seen = [(); 4].map(|()| response(ask(&provider, &prompt)));
    assert!(seen[0].starts_with("HTTP/1.1 503"));
    assert_eq!(seen.each_ref().map(|text| text.ends_with("0\r\n\r\n")), [false, false, true, true]);
    assert_eq!(seen.each_ref().map(|text| text.contains("message_stop")), [false, false, false, true]);
    assert_eq!((provider.attempts("s", 0), provider.traffic().answers("s", 0)), (4, 1));
}

#[test]
fn a_gate_holds_streams_and_notices_a_hang_up() {
    let provider = Provider::start();
    provider.limit_streams(2);
    let prompt = script("s", [Reply::text("hi").held("go")]);
    let [stays, leaves] = [(); 2].map(|()| ask(&provider, &prompt));
    provider.wait_held(2);
    assert!(response(ask(&provider, &prompt)).starts_with("HTTP/1.1 429"));

    drop(leaves);
    provider.wait_held(1);
    provider.open("go");
    assert!(response(stays).contains("message_stop"));
    assert_eq!(provider.traffic().answers("s", 0), 1);
}

#[test]
fn a_nested_script_keeps_its_placeholders() {
    let provider = Provider::start();
    let child = script("child", [Reply::text("$STEP")]);
    let answer = response(ask(&provider, &script("parent", [Reply::text(&child)])));
    assert!(answer.contains(&json!(child).to_string()), "{answer}");
}
