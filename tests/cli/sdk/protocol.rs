//! Framing, errors, and starting and stopping the server.

use serde_json::{Value, json};
use troupe_lab::{Process, Reply, Role, Sdk, Signal, script};

use super::{ask, code, saying, session, setup, world};

#[test]
fn initialize_comes_first_is_checked_and_may_be_repeated() {
    let (provider, world) = world();
    let sdk = Sdk::spawn(&mut world.profile("sdk"));
    assert_eq!(code(&sdk, "session/prompt", saying("hi", Value::Null)), -32000);
    let file = world.write("file", "");
    let bad = [
        json!({"provider": "nobody"}),
        json!({"reasoningEffort": "heroic"}),
        json!({"maxTokens": 0}),
        json!({"model": null}),
        json!({"cwd": file}),
        json!({"preset": "nope"}),
        json!({"budget": {"maxStep": 1}}),
    ];
    for more in bad {
        assert_eq!(sdk.try_call("initialize", setup(&world, more.clone())).map_err(|e| e.code), Err(-32602), "{more}");
    }

    let info = sdk.initialize(&world.workspace())["serverInfo"].take();
    sdk.call("initialize", setup(&world, json!({"model": "deepseek-v4-flash", "maxTokens": 77, "future": true})));
    ask(&sdk, "s", "hi");

    assert_eq!(info, json!({"name": "deepseek-harness-sdk-runtime", "version": "0.0.1"}));
    let request = provider.last_request().json();
    assert_eq!((&request["model"], &request["max_tokens"]), (&json!("deepseek-v4-flash"), &json!(77)));
}

#[test]
fn bad_lines_get_their_codes_and_the_server_lives_on() {
    let (_provider, mut world) = world();
    world.patch("- id: sdk-jsonrpc-server\n  config: {maxLineBytes: 1000}\n");
    let sdk = world.sdk();

    sdk.send_line(b"\xff not json");
    sdk.send_line("[]");
    assert_eq!(code(&sdk, "session/prompt", saying(&"x".repeat(100_000), Value::Null)), -32007);
    assert_eq!(code(&sdk, "session/dance", Value::Null), -32601);
    assert_eq!(code(&sdk, "session/prompt", session("s")), -32602);
    assert_eq!(code(&sdk, "session/prompt", saying("", json!({"contentBlocks": [{"type": "text"}]}))), -32602);
    assert_eq!(code(&sdk, "session/prompt", saying("hi", json!({"sessionId": ""}))), -32602);
    assert_eq!(code(&sdk, "session/create", json!({"budgets": {}})), -32602);
    assert_eq!(code(&sdk, "session/create", json!({"outputSchema": {"type": "banana"}})), -32602);
    assert_eq!(code(&sdk, "session/cancel", session("s")), -32008);
    assert_eq!(code(&sdk, "session/resume", session("s")), -32001);

    assert_eq!(ask(&sdk, "s", "hi")["text"], "ok");
    let strays: Vec<_> =
        sdk.wait("strays", |heard| Some(heard.strays.iter().map(|f| f["error"]["code"].clone()).collect()));
    assert_eq!((strays, world.logs().len()), (vec![json!(-32700), json!(-32600)], 1));
}

#[test]
fn requests_for_one_session_keep_their_order_while_others_go_on() {
    let (provider, world) = world();
    let sdk = world.sdk();
    sdk.prompt("slow", &script("slow", [Reply::text("late").held("go")]));
    let waiting = sdk.send("session/wait", session("slow"));

    let texts: Vec<_> = (0..20).map(|number| format!("prompt {number}")).collect();
    texts.iter().for_each(|text| _ = sdk.send_prompt("s", text));
    sdk.call("session/wait", session("s"));

    let request = provider.requests().into_iter().rfind(|request| request.script != "slow").unwrap();
    assert_eq!(request.texts(Role::User).into_iter().filter(|t| t.starts_with("prompt")).collect::<Vec<_>>(), texts);
    sdk.call("session/cancel", session("slow"));
    assert_eq!(sdk.response(waiting).unwrap()["reason"], json!({"kind": "aborted", "reason": {"kind": "user"}}));
}

#[test]
fn piped_requests_are_all_answered_and_nothing_waits_for_an_approval() {
    let (_provider, world) = world();
    let frames = [
        ("initialize", setup(&world, json!({"capabilities": {"approvals": true}}))),
        ("session/prompt", saying(&super::asks::escalating("out"), Value::Null)),
        ("session/wait", session("s")),
    ];
    let lines = frames.map(|(method, params)| json!({"id": method, "method": method, "params": params}).to_string());

    let last = Process::feed(&mut world.profile("sdk"), lines.join("\r\n")).success().json_lines().pop().unwrap();

    assert_eq!((&last["id"], &last["result"]["text"]), (&json!("session/wait"), &json!("ok")));
    assert!(!world.root().join("out").exists());
}

#[test]
fn sessions_are_free_as_soon_as_shutdown_is_answered() {
    let (provider, world) = world();
    let (first, second) = (world.sdk(), world.sdk());
    first.prompt("s", &script("t", [Reply::text("late").held("never")]));
    provider.wait_held(1);
    let waiting = first.send("session/wait", session("s"));
    assert_eq!(code(&second, "session/resume", session("s")), -32004);

    first.call("shutdown", Value::Null);

    second.call("session/resume", session("s"));
    assert_eq!(first.response(waiting).unwrap_err().code, -32008);
    first.wait_exit().success();
}

#[test]
fn sigterm_is_not_success_and_says_how_to_resume() {
    let (provider, world) = world();
    let sdk = world.sdk();
    sdk.prompt("a b", &script("t", [Reply::text("late").held("never")]));
    provider.wait_held(1);

    sdk.signal(Signal::TERM);

    assert!(sdk.wait_exit().exits(143).stderr.contains("troupe resume 'a b'"));
    assert!(!world.log("a b").types().contains(&"turn/end"));
}

#[test]
fn sdk_minimal_has_a_lasting_shell_its_own_prompt_and_a_plain_log() {
    let (provider, mut world) = world();
    world.set_env("DSH_SYSTEM_PROMPT", "Be brief.");
    let sdk = Sdk::spawn(&mut world.profile("sdk-minimal"));
    sdk.initialize(&world.workspace());
    let shell = |command| Reply::call("bash", json!({"command": command}));

    let task = script("t", [shell("X=42; touch ../outside"), shell("echo $X"), Reply::text("$RESULT")]);
    let answer = ask(&sdk, "s", &task);

    assert!(answer["text"].as_str().unwrap().starts_with("42\n"), "{answer}");
    let request = provider.last_request();
    assert_eq!((request.system.as_str(), request.texts(Role::User)), ("Be brief.", vec![task.as_str()]));
    assert_eq!(request.tools, ["bash", "read_image", "working_directory"]);
    assert!(world.root().join("outside").exists() && world.log("s").path.ends_with("session.v1.jsonl"));
}
