//! Notifications: their order, catching up, and a client that is slow to read them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};
use troupe_lab::{Reply, World, script};

use super::{ask, saying, session, setup, world};

/// A server whose output is read only when the test says so, in its exact order.
struct Raw {
    server: Child,
    output: BufReader<ChildStdout>,
}

impl Raw {
    fn start(world: &World) -> anyhow::Result<Self> {
        let mut server =
            world.profile("sdk").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let output = BufReader::new(server.stdout.take().expect("it is piped"));
        let mut raw = Self { server, output };
        raw.send("initialize", setup(world, Value::Null))?;
        Ok(raw)
    }

    fn send(&mut self, method: &str, params: Value) -> std::io::Result<()> {
        let line = format!("{}\n", json!({"id": method, "method": method, "params": params}));
        self.server.stdin.as_mut().expect("it is piped").write_all(line.as_bytes())
    }

    /// The frames up to and including the next response to `method`.
    fn until(&mut self, method: &str) -> anyhow::Result<Vec<Value>> {
        let mut frames: Vec<Value> = Vec::new();
        while frames.last().is_none_or(|frame| frame["id"] != method) {
            let mut line = String::new();
            self.output.read_line(&mut line)?;
            frames.push(serde_json::from_str(&line)?);
        }
        Ok(frames)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

fn seqs(frames: &[Value]) -> Vec<u64> {
    frames.iter().filter_map(|frame| frame["params"]["event"]["seq"].as_u64()).collect()
}

#[test]
fn a_turn_is_notified_in_the_order_that_the_python_sdk_needs() -> anyhow::Result<()> {
    let (_provider, world) = world();
    let mut raw = Raw::start(&world)?;
    raw.send("session/prompt", saying("hi", Value::Null))?;
    raw.send("session/wait", session("s"))?;

    let frames = raw.until("session/wait")?;

    let marks = frames.iter().map(|frame| &frame["params"]).filter_map(|params| {
        let (event, kind) = (&params["event"], params["event"]["type"].as_str());
        let receipt = event["data"]["inserted"][0]["id"].as_str();
        params["status"].as_str().or(receipt).or(kind.filter(|kind| ["assistant/message", "turn/end"].contains(kind)))
    });
    let id = frames.iter().find_map(|frame| frame["result"]["messageId"].as_str()).unwrap();
    assert_eq!(
        marks.filter(|mark| *mark != "running").collect::<Vec<_>>(),
        [id, "assistant/message", "turn/end", "idle"]
    );
    Ok(())
}

#[test]
fn chunks_come_while_the_reply_is_still_open() {
    let (_provider, world) = world();
    let sdk = world.sdk();

    sdk.prompt("s", &script("t", [Reply::text("x").filler(3).held("never")]));

    assert_eq!(sdk.wait_events("s", "assistant/chunk", 4)[3]["chunk"]["text"], "f2 ");
}

#[test]
fn stored_events_join_the_live_stream_without_gap_or_repeat() -> anyhow::Result<()> {
    let (_provider, world) = world();
    let mut raw = Raw::start(&world)?;
    let step = Reply::call("todo_write", json!({"todos": [{"content": "$STEP", "status": "pending"}]})).filler(100);
    raw.send("session/prompt", saying(&script("t", [step.times(30)]), Value::Null))?;
    let (mut frames, mut from) = (Vec::new(), 0);

    while !frames.iter().any(|frame: &Value| frame["params"]["status"] == "idle") {
        raw.send("session/events", json!({"sessionId": "s", "fromSeq": from}))?;
        frames.extend(raw.until("session/events")?);
        let page = &frames[frames.len() - 1]["result"];
        let next = seqs(&frames).len() as u64;
        let stored: Vec<_> = page["events"].as_array().unwrap().iter().map(|event| event["seq"].clone()).collect();
        assert_eq!((stored, &page["nextSeq"]), ((from..next).map(Value::from).collect(), &json!(next)));
        from = next;
    }

    assert_eq!(seqs(&frames), (0..from).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn events_of_a_session_that_is_not_open_come_in_pages() {
    let (_provider, world) = world();
    let writer = world.sdk();
    ask(&writer, "s", "hi");

    let page = world.sdk().call("session/events", json!({"sessionId": "s", "fromSeq": 2, "limit": 3}));

    assert_eq!(page, json!({"events": writer.events("s")[2..5], "nextSeq": 5, "more": true}));
}

/// A task whose events are several times what a pipe and the server's buffer hold.
fn flood() -> Value {
    saying(&script("t", [Reply::bash("echo yes > finished").filler(25_000), Reply::text("done")]), Value::Null)
}

#[test]
fn a_client_that_does_not_read_stalls_no_agent_and_misses_nothing() -> anyhow::Result<()> {
    let (_provider, world) = world();
    let mut raw = Raw::start(&world)?;
    raw.send("session/prompt", flood())?;
    raw.send("session/wait", session("s"))?;

    world.wait_file("finished");

    let seqs = seqs(&raw.until("session/wait")?);
    assert!(seqs.len() > 25_000 && seqs.iter().copied().eq(0..seqs.len() as u64));
    Ok(())
}

#[test]
fn a_client_too_far_behind_ends_the_server_with_a_failure() -> anyhow::Result<()> {
    let (_provider, mut world) = world();
    world.patch("- id: sdk-jsonrpc-server\n  config: {maxBacklogBytes: 100000}\n");
    let mut raw = Raw::start(&world)?;
    raw.send("session/prompt", flood())?;
    let _input = raw.server.stdin.take();

    troupe_lab::eventually("the server to end", || raw.server.try_wait().unwrap().is_some());

    assert_eq!(raw.server.wait()?.code(), Some(1));
    Ok(())
}

#[test]
fn a_subagents_start_and_end_are_notified() {
    let (_provider, world) = world();
    let sdk = world.sdk();
    let spawn =
        Reply::call("subagent", json!({"description": "look", "prompt": script("child", [Reply::text("found")])}));

    ask(&sdk, "s", &script("root", [spawn]));

    let child =
        sdk.wait_notification("subagent.started", |params| params["parentSessionId"] == "s")["childSessionId"].take();
    let expected = json!({
        "parentSessionId": "s", "childSessionId": child, "provider": "spawn", "agentId": child, "status": "ok",
        "stopReason": "completed", "reason": {"kind": "completed"}, "lastAssistantMessage": [{"type": "text", "text": "found"}],
    });
    assert_eq!(sdk.wait_notification("subagent.finished", |_| true), expected);
    assert_eq!(sdk.wait_turns(child.as_str().unwrap(), 1), ["completed"]);
}
