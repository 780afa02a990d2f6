//! Commands, plan mode, todos, and the limits on a turn that goes round in circles.

use serde_json::{Value, json};
use troupe_lab::{Call, Reply, Role, RpcError, Sdk, script};

fn command(sdk: &Sdk, line: &str) -> Result<Value, RpcError> {
    sdk.try_call("session/command", json!({"sessionId": "s", "line": line})).map(|result| result["text"].clone())
}

fn write(path: &str) -> Call {
    Call::new("write", json!({"file_path": path, "content": "x"}))
}

fn propose() -> Reply {
    Reply::call("exit_plan_mode", json!({"plan": "# Write the file"}))
}

fn codes(sdk: &Sdk, count: usize) -> Vec<String> {
    let results = sdk.wait_events("s", "tool/result", count);
    results.iter().map(|result| result["error"]["code"].as_str().unwrap_or("ok").to_owned()).collect()
}

#[test]
fn the_model_command_changes_the_route_for_good_and_is_never_a_message() {
    let (provider, world) = crate::world();
    let sdk = world.sdk();
    assert!(command(&sdk, "/model nobody/nothing nonsense").is_err());
    assert!(command(&sdk, "/unknown").is_err());
    assert_eq!(command(&sdk, "/model").unwrap(), "The model is deepseek-official/deepseek-flash.");
    assert_eq!(command(&sdk, " /Model  openai/other\r\n").unwrap(), "The model is now openai/other.");
    sdk.kill();

    world.headless(["--session-id", "s", "hello"]).success();

    let request = provider.last_request();
    assert_eq!((&*request.model, request.wire), ("other", troupe_lab::Wire::Responses));
    assert!(!request.texts(Role::User).concat().contains("openai/other"));
}

#[test]
fn plan_mode_refuses_every_change_even_with_full_access_and_after_a_restart() {
    let (provider, mut world) = crate::world();
    world.set_env("TROUPE_PERMISSION_MODE", "danger-full-access");
    world.patch("- {id: tool-str-replace-editor, disabled: false}");
    world.write("notes", "text");
    let sdk = world.sdk();
    command(&sdk, "/plan").unwrap();
    sdk.kill();
    let escalated = json!({
        "description": "Touch", "command": "touch c", "sandbox_permissions": "workspace-write", "justification": "why",
    });
    let calls = [
        write("a"),
        Call::bash("touch b; cat notes"),
        Call::new("bash", escalated),
        Call::new("str_replace_editor", json!({"command": "create", "path": "d", "file_text": "x"})),
    ];

    world
        .headless(["--session-id", "s", &script("s", [Reply::calls(calls), propose(), Reply::calls([write("e")])])])
        .success();

    assert_eq!(std::fs::read_dir(world.workspace()).unwrap().count(), 1);
    let request = provider.last_request();
    assert!(request.texts(Role::User).concat().contains("You are in plan mode"));
    assert!(request.results()[0].contains("plan mode refuses") && request.results()[1].contains("text"));
    assert!(request.results()[4].contains("Plan mode stays on"), "{:?}", request.results());
}

#[test]
fn only_an_approved_plan_ends_plan_mode() {
    let (_provider, world) = crate::world();
    let sdk = Sdk::spawn(&mut world.profile("sdk"));
    let route = json!({
        "cwd": world.workspace(), "provider": "deepseek-official", "model": "deepseek-flash",
        "capabilities": {"questions": true},
    });
    sdk.call("initialize", route);
    let attempt = || [propose(), Reply::calls([write("f")])];
    let task = script("s", [attempt(), attempt(), attempt()].into_iter().flatten().chain([propose()]));

    command(&sdk, &format!("/plan {task}")).unwrap();
    for answer in [
        json!({"id": "plan", "selected": ["Keep planning"]}),
        json!({"id": "plan", "selected": ["Approve"], "custom": "but add tests"}),
        json!({"id": "plan", "selected": ["Approve"]}),
    ] {
        let request = sdk.server_request();
        assert!(request.to_string().contains("# Write the file") && !world.path("f").exists());
        sdk.respond(&request, json!({"answers": [answer]}));
    }

    let refused = ["PLAN_REJECTED", "PLAN_MODE"];
    assert_eq!(codes(&sdk, 7), [&refused[..], &refused, &["ok", "ok", "NOT_IN_PLAN_MODE"]].concat());
    assert_eq!(world.read("f"), "x");
}

#[test]
fn a_person_can_end_plan_mode() {
    let (_provider, world) = crate::world();
    let sdk = world.sdk();
    command(&sdk, "/plan").unwrap();
    command(&sdk, "/plan off").unwrap();

    sdk.prompt("s", &script("s", [Reply::calls([write("f")])]));

    assert_eq!(codes(&sdk, 1), ["ok"]);
}

#[test]
fn a_todo_list_is_logged_whole_and_a_bad_one_is_refused() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: tool-todo, config: {allowParallelInProgress: false}}");
    let list = |items: [(&str, &str); 2]| json!({"todos": items.map(|(content, status)| json!({"content": content, "status": status}))});
    let good = list([("a", "completed"), ("b", "in_progress")]);
    let bad = [
        [("a", "pending"), (" ", "pending")],
        [("a", "pending"), ("a", "pending")],
        [("a", "in_progress"), ("b", "in_progress")],
        [("a", "pending"), ("b", "later")],
    ];
    let calls = [good.clone()].into_iter().chain(bad.map(list)).map(|list| Call::new("todo_write", list));

    world.headless([script("s", [Reply::calls(calls)])]).success();

    let request = provider.last_request();
    assert_eq!(request.results()[0], "Updated todo list: 0 pending, 1 in progress, 1 completed.");
    assert!(request.results()[1..].iter().all(|result| result.contains("invalid arguments")));
    assert_eq!(world.root_log().data("todo/write"), [&good]);
}

#[test]
fn a_call_repeated_for_ever_brings_reminders_and_then_ends_the_turn() {
    let (provider, world) = crate::world();

    let output = world.headless([script("s", [Reply::call("read", json!({"file_path": "f"})).times(99)])]).exits(1);

    assert!(output.stderr.contains("REPEATED_CALL"), "{output:?}");
    let reminders = |step| provider.request("s", step).texts(Role::User).concat().matches("times in a row").count();
    assert_eq!((provider.requests().len(), [2, 3, 5, 8, 19].map(reminders)), (20, [0, 1, 2, 3, 3]));
}

#[test]
fn a_turn_ends_at_the_step_limit_and_can_be_continued() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: step-limit, config: {maxStepsPerTurn: 3}}");
    let task = script("s", [Reply::call("read", json!({"file_path": "f$STEP"})).times(4), Reply::text("done")]);

    let output = world.headless([task]).exits(1);

    assert!(output.stderr.contains("STEP_LIMIT"), "{output:?}");
    assert_eq!(provider.requests().len(), 3);
    assert_eq!(world.headless(["--resume", world.root_log().id()]).success().stdout.trim(), "done");
}

#[test]
fn the_children_of_a_planning_agent_change_nothing_either() {
    let (provider, world) = crate::world();
    let sdk = world.sdk();
    let task = script("child", [Reply::calls([write("a"), Call::bash("touch b")]), propose()]);
    command(&sdk, "/plan").unwrap();

    sdk.prompt("s", &script("s", [Reply::call("subagent", json!({"description": "Try", "prompt": task}))]));
    sdk.call("session/wait", json!({"sessionId": "s"}));

    let request = provider.request("child", 2);
    assert!(
        request.results()[0].contains("plan mode refuses") && request.results()[2].contains("no plan mode of your own")
    );
    assert_eq!(std::fs::read_dir(world.workspace()).unwrap().count(), 0);
}
