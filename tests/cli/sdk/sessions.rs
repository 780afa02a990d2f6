//! The methods that act on sessions.

use serde_json::{Value, json};
use troupe_lab::{Provider, Reply, Role, Sdk, World, script};

use super::{ask, code, saying, session, setup, world};

/// Leaves session `s` killed in the middle of a reply.
fn kill_in_mid_turn(provider: &Provider, world: &World) {
    let sdk = world.sdk();
    sdk.prompt("s", &script("t", [Reply::text("finished").held("go")]));
    provider.wait_held(1);
    sdk.kill();
    provider.open("go");
}

#[test]
fn a_stored_session_must_be_resumed_once_and_its_repair_is_not_notified() {
    let (provider, world) = world();
    kill_in_mid_turn(&provider, &world);
    let sdk = world.sdk();
    sdk.call("initialize", setup(&world, json!({"model": "another"})));

    assert_eq!(code(&sdk, "session/prompt", saying("hi", Value::Null)), -32002);
    assert_eq!(sdk.call("session/resume", session("s")), json!({}));
    assert_eq!(code(&sdk, "session/resume", session("s")), -32003);
    ask(&sdk, "s", &script("next", []));

    assert_eq!(sdk.events("s")[0]["type"], "agent/inbox/spliced");
    assert_eq!(sdk.wait_turns("s", 1), ["completed"]);
    assert_eq!((provider.attempts("t", 0), provider.last_request().model.as_str()), (1, "another"));
}

#[test]
fn a_resume_with_bad_settings_leaves_the_work_unfinished() {
    let (provider, world) = world();
    kill_in_mid_turn(&provider, &world);
    let sdk = world.sdk();

    assert_eq!(code(&sdk, "session/resume", json!({"sessionId": "s", "outputSchema": {"type": 5}})), -32602);

    assert_eq!(sdk.call("session/list", json!({"unfinished": true}))["sessions"][0]["id"], "s");
}

#[test]
fn a_model_without_a_price_is_refused_under_a_limit_on_cost() {
    let (_provider, world) = world();
    let sdk = world.sdk();
    sdk.call("session/create", json!({"sessionId": "s", "budget": {"maxCost": 1}}));

    assert_eq!(code(&sdk, "session/configure", json!({"sessionId": "s", "model": "openai/unknown"})), -32006);
}

#[test]
fn resume_can_continue_the_open_turn() {
    let (provider, world) = world();
    kill_in_mid_turn(&provider, &world);
    let sdk = world.sdk();

    sdk.call("session/resume", json!({"sessionId": "s", "continue": true}));

    assert_eq!(sdk.call("session/wait", session("s"))["text"], "finished");
}

#[test]
fn a_server_continues_unfinished_work_at_start_only_if_told_to() {
    let (provider, mut world) = world();
    kill_in_mid_turn(&provider, &world);
    let plain = world.sdk();
    assert_eq!(plain.call("session/list", json!({"unfinished": true}))["sessions"][0]["open"], false);
    let elsewhere = setup(&world, json!({"cwd": world.root(), "continueUnfinished": "workspace"}));
    assert_eq!(plain.call("initialize", elsewhere)["continued"], json!([]));

    world.patch("- id: sdk-jsonrpc-server\n  config: {continueUnfinished: workspace}\n");
    let eager = Sdk::spawn(&mut world.profile("sdk"));

    assert_eq!(eager.initialize(&world.workspace())["continued"], json!(["s"]));
    assert_eq!(eager.call("session/wait", session("s"))["text"], "finished");
}

#[test]
fn a_resend_with_the_same_key_is_harmless_even_after_a_kill() {
    let (provider, world) = world();
    let prompt = saying("once", json!({"idempotencyKey": "k"}));
    let sdk = world.sdk();
    let first = sdk.call("session/prompt", prompt.clone());
    let duplicate = json!({"messageId": first["messageId"], "duplicate": true});
    assert_eq!(sdk.call("session/prompt", prompt.clone()), duplicate);
    sdk.call("session/wait", session("s"));
    sdk.kill();

    let sdk = world.sdk();
    sdk.call("session/resume", session("s"));
    assert_eq!(sdk.call("session/prompt", prompt), duplicate);
    sdk.call("session/wait", session("s"));

    assert_eq!(provider.traffic().received, 1);
}

#[test]
fn steering_joins_the_running_turn_and_injecting_starts_none() {
    let (provider, world) = world();
    let sdk = world.sdk();
    sdk.call("session/create", session("s"));
    sdk.call("session/inject", saying("a fact", Value::Null));
    assert_eq!(sdk.call("session/wait", session("s"))["reason"], Value::Null);

    sdk.prompt("s", &script("t", [Reply::text("first").held("go"), Reply::text("second")]));
    provider.wait_held(1);
    sdk.call("session/steer", saying("turn left", Value::Null));
    provider.open("go");

    assert_eq!(sdk.call("session/wait", session("s"))["text"], "second");
    assert!(provider.request("t", 0).texts(Role::User).contains(&"a fact"));
    assert!(provider.request("t", 1).texts(Role::User).contains(&"turn left"));
    assert_eq!(world.log("s").data("turn/start").len(), 1);
}

#[test]
fn a_fork_goes_its_own_way_and_can_be_prompted_without_waiting() {
    let (provider, world) = world();
    let sdk = world.sdk();
    ask(&sdk, "s", &script("a", [Reply::text("one")]));
    ask(&sdk, "s", &script("b", [Reply::text("two")]));

    sdk.send("session/fork", json!({"sessionId": "s", "newSessionId": "f", "turn": 1}));
    ask(&sdk, "f", &script("c", []));

    assert_eq!(provider.last_request().texts(Role::Assistant), ["one"]);
    assert_eq!(code(&sdk, "session/fork", json!({"sessionId": "nope"})), -32001);
}

#[test]
fn a_closed_session_is_listed_and_free_for_another_process() {
    let (_provider, world) = world();
    let sdk = world.sdk();
    ask(&sdk, "closed", "hi");
    ask(&sdk, "open", "hi");

    sdk.call("session/close", session("closed"));

    let listed = sdk.call("session/list", json!({"cwd": "."}))["sessions"].take();
    let lines: Value = listed.as_array().unwrap().iter().map(|line| json!([line["id"], line["open"]])).collect();
    assert_eq!(lines, json!([["open", true], ["closed", false]]));
    assert_eq!(code(&sdk, "session/close", session("closed")), -32008);
    world.sdk().call("session/resume", session("closed"));
}

#[test]
fn an_idle_session_leaves_the_actor_tree_and_comes_back_for_a_prompt() {
    let (provider, mut world) = world();
    world.patch("- id: agent\n  config: {idleUnloadMs: 1}\n");
    let sdk = world.sdk();
    sdk.prompt("s", &script("t", [Reply::text("one").held("go")]));
    provider.wait_held(1);
    assert_eq!(sdk.call("actors/tree", session("s"))["tree"]["name"], "agent:s");
    provider.open("go");

    troupe_lab::eventually("the agent to unload", || {
        !sdk.call("actors/tree", Value::Null).to_string().contains("agent:s")
    });
    ask(&sdk, "s", &script("next", []));

    assert_eq!(provider.last_request().texts(Role::Assistant), ["one"]);
}

#[test]
fn the_working_directory_can_be_moved_and_recovers_when_it_is_deleted() {
    let (_provider, world) = world();
    world.write("sub/file", "");
    let sdk = world.sdk();
    let set = |path| sdk.try_call("session/working-directory/set", json!({"sessionId": "s", "path": path}));

    assert_eq!(set("sub"), Ok(json!({"cwd": world.path("sub")})));
    assert_eq!([set("file"), set("nope")].map(|refused| refused.unwrap_err().code), [-32602; 2]);
    let answer = ask(&sdk, "s", &script("t", [Reply::bash("pwd"), Reply::text("$RESULT")]));
    assert_eq!(answer["text"].as_str().unwrap().trim_end(), world.path("sub").to_str().unwrap());

    std::fs::remove_dir_all(world.path("sub")).unwrap();
    assert_eq!(sdk.call("session/working-directory/get", session("s")), json!({"cwd": world.workspace()}));
}

#[test]
fn a_command_never_reaches_the_model_and_a_prompt_is_never_a_command() {
    let (provider, world) = world();
    let sdk = world.sdk();
    let names = sdk.call("session/commands", Value::Null)["commands"].take();
    assert!(names.as_array().unwrap().iter().any(|command| command["name"] == "model"), "{names}");

    sdk.send("session/command", json!({"sessionId": "s", "line": "/model openai/other"}));
    ask(&sdk, "s", "/compact");

    let request = provider.last_request();
    assert_eq!((request.model.as_str(), request.texts(Role::User)[0]), ("other", "/compact"));
    assert_eq!(code(&sdk, "session/command", json!({"sessionId": "s", "line": "/nope"})), -32602);
}

#[test]
fn a_preset_can_change_only_before_the_first_step() {
    let (provider, world) = world();
    let sdk = world.sdk();
    sdk.call("session/create", session("s"));

    sdk.call("session/configure", json!({"sessionId": "s", "preset": "minimal"}));
    ask(&sdk, "s", "hi");

    assert!(!provider.last_request().tools.contains(&"subagent".to_owned()));
    assert_eq!(code(&sdk, "session/configure", json!({"sessionId": "s", "preset": "standard"})), -32006);
}

#[test]
fn a_budget_ends_the_turn_and_a_larger_one_continues_it() {
    let (_provider, world) = world();
    let sdk = world.sdk();
    sdk.call("initialize", setup(&world, json!({"budget": {"maxSteps": 1}})));

    assert_eq!(ask(&sdk, "s", &script("t", [Reply::bash("true"), Reply::text("done")]))["reason"]["kind"], "budget");
    sdk.call("session/resume", json!({"sessionId": "s", "continue": true, "budget": {"maxSteps": 2}}));

    assert_eq!(sdk.call("session/wait", session("s"))["text"], "done");
}

#[test]
fn an_output_schema_gives_a_value_until_it_is_taken_away() {
    let (provider, world) = world();
    let sdk = world.sdk();
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let task = script("t", [Reply::call("structured_output", json!({"n": 7}))]);

    sdk.call("session/prompt", saying(&task, json!({"outputSchema": schema})));
    assert_eq!(sdk.call("session/wait", session("s"))["value"], json!({"n": 7}));
    sdk.call("session/prompt", saying("talk", json!({"outputSchema": null})));

    assert_eq!(sdk.call("session/wait", session("s")).get("value"), None);
    assert!(!provider.last_request().tools.contains(&"structured_output".to_owned()));
}

#[test]
fn a_workflow_gives_its_report_and_survives_a_kill() {
    let (provider, world) = world();
    let source = "return [await agent(args.quick), await agent(args.slow)]";
    let args =
        json!({"quick": script("quick", [Reply::text("q")]), "slow": script("slow", [Reply::text("s").held("go")])});
    let sdk = world.sdk();
    assert_eq!(code(&sdk, "workflow/run", json!({"sessionId": "s", "name": "nope"})), -32602);
    let report = sdk.call("workflow/run", json!({"sessionId": "sum", "script": "return args.n + 1", "args": {"n": 1}}));
    assert_eq!((&report["stopReason"], &report["value"]), (&json!("completed"), &json!(2)));
    sdk.call("workflow/run", json!({"sessionId": "s", "script": source, "args": args, "wait": false}));
    provider.wait_held(1);
    sdk.kill();
    provider.open("go");

    let last = world.run(["resume", "--json"]).success().json_lines().pop().unwrap();

    assert_eq!((&last["value"], provider.attempts("quick", 0)), (&json!(["q", "s"]), 1));
    let sdk = world.sdk();
    sdk.call("session/resume", session("s"));
    assert_eq!(sdk.call("session/wait", session("s"))["workflow"]["value"], json!(["q", "s"]));
}
