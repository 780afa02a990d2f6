//! Claude Code's hooks, from the user's and the project's settings.

use serde_json::{Value, json};
use troupe_lab::{Call, Reply, World, script};

use super::{assert_has, child, told};

fn on(matcher: &str, command: &str) -> Value {
    json!({"matcher": matcher, "hooks": [{"type": "command", "command": command}]})
}

fn user_hooks(world: &World, hooks: Value) {
    world.write(world.root().join(".claude/settings.json"), json!({"model": "any", "hooks": hooks}).to_string());
}

fn says(output: Value) -> String {
    format!("echo '{output}'")
}

fn inputs(world: &World, file: &str) -> Vec<Value> {
    world.read(file).lines().map(|line| serde_json::from_str(line).expect("a line of JSON")).collect()
}

fn write(path: &str) -> Reply {
    Reply::call("write", json!({"file_path": path, "content": "x"}))
}

#[test]
fn tool_hooks_get_claude_codes_input_and_can_block_or_add_context() {
    let (provider, world) = crate::world();
    user_hooks(
        &world,
        json!({
            "PreToolUse": [on("Bash", "grep -q 'rm ' && echo 'no removing' >&2 && exit 2; exit 1"), on("Edit|Write", "cat >> before")],
            "PostToolUse": [on("Write", &says(json!({"decision": "block", "reason": "fix the lint"})))],
            "PostToolUseFailure": [on("read", "cat >> failed")],
        }),
    );
    world.write("a/keep", "");
    let missing = Reply::call("read", json!({"file_path": "missing"}));

    let output = world
        .headless([script("t", [write("a/../it's"), Reply::bash("rm it*"), Reply::bash("ls it*"), missing])])
        .success();

    let (last, log) = (provider.last_request(), world.root_log());
    assert_eq!((last.results()[1], last.results()[2].trim()), ("Error: no removing", "it's"));
    assert_has(&told(&provider.request("t", 1)), "fix the lint");
    assert_has(&output.stderr, "a PreToolUse hook failed with exit code 1");
    assert_eq!(
        inputs(&world, "before"),
        [json!({
            "session_id": log.id(), "transcript_path": "", "cwd": world.workspace(), "permission_mode": "default",
            "hook_event_name": "PreToolUse", "tool_name": "Write", "tool_use_id": log.data("tool/call")[0]["callId"],
            "tool_input": {"file_path": world.path("it's"), "content": "x"},
        })]
    );
    assert_eq!(inputs(&world, "failed")[0]["tool_name"], "read");
    let decisions: Vec<_> = log.data("hook/result").iter().map(|result| &result["decision"]).collect();
    assert_eq!(decisions, ["pass", "block", "block", "pass", "pass"]);
}

#[test]
fn a_guard_that_gives_no_clear_yes_denies() {
    let specific = |output: Value| says(json!({"hookSpecificOutput": output}));
    let cases = [
        (json!({"command": "sleep 600", "timeout": 0.1}), "took longer than 100ms"),
        (json!({"command": "/no/such/guard"}), "exit code 127"),
        (json!({"command": "/no/such/guard", "args": []}), "cannot run"),
        (json!({"command": "kill -KILL $$"}), "exit code 137"),
        (json!({"command": "echo '{\"decision\": '"}), "JSON that cannot be read"),
        (
            json!({"command": specific(json!({"permissionDecision": "ask", "permissionDecisionReason": "why"}))}),
            "approval (why)",
        ),
        (
            json!({"command": specific(json!({"updatedInput": {"command": "true"}}))}),
            r#"again with {"command":"true"}"#,
        ),
    ];
    let (provider, world) = crate::world();
    let hooks = cases.iter().enumerate().map(|(index, (hook, _))| {
        let mut hook = hook.clone();
        hook["if"] = format!("Bash(touch ran{index})").into();
        hook
    });
    let allow = on("*", &specific(json!({"permissionDecision": "allow"})));
    user_hooks(&world, json!({"PreToolUse": [{"hooks": hooks.collect::<Vec<_>>()}, allow]}));
    let calls = (0..=cases.len()).map(|index| Call::bash(&format!("touch ran{index}")));

    world.headless([script("t", [Reply::calls(calls)])]).success();

    for (index, (_, reason)) in cases.iter().enumerate() {
        assert_has(provider.last_request().results()[index], reason);
        assert!(!world.path(format!("ran{index}")).exists());
    }
    assert!(world.path(format!("ran{}", cases.len())).exists());
}

#[test]
fn session_and_prompt_hooks_add_context_or_keep_a_prompt_from_the_model() {
    let (provider, world) = crate::world();
    user_hooks(
        &world,
        json!({
            "SessionStart": [on("startup", "echo freshly started"), on("resume", "echo taken up again")],
            "UserPromptSubmit": [on("", "grep -q password && echo 'keep it secret' >&2 && exit 2; echo on branch main")],
        }),
    );

    world.headless(["hello"]).success();
    assert_has(&told(&provider.last_request()), "freshly started\n\non branch main");
    let id = world.root_log().id().to_owned();
    assert_has(&world.headless(["--session-id", &id, "my password"]).exits(1).stderr, "keep it secret");
    assert_eq!(provider.requests().len(), 1);
    world.headless(["--session-id", &id, "again"]).success();

    let last = told(&provider.last_request());
    assert!(last.contains("taken up again") && !last.contains("password"), "{last}");
}

#[test]
fn context_that_waits_in_the_inbox_does_not_turn_a_blocked_prompt_into_an_answer() {
    let (provider, world) = crate::world();
    let guard = on("", "grep -q password && exit 2; exit 0");
    let once = on("startup", "test -e greeted || { touch greeted; echo freshly started; }");
    user_hooks(&world, json!({"SessionStart": [once], "UserPromptSubmit": [guard]}));

    world.headless(["my password"]).exits(1);
    let id = world.root_log().id().to_owned();
    world.headless(["--session-id", &id, "my password again"]).exits(1);
    assert_eq!(provider.requests().len(), 0);

    world.headless(["--session-id", &id, "hello"]).success();
    assert_eq!(told(&provider.last_request()).matches("freshly started").count(), 1);
}

#[test]
fn a_stop_hook_keeps_the_turn_going_but_not_for_ever() {
    let (provider, world) = crate::world();
    user_hooks(&world, json!({"Stop": [on("", "cat >> stops; echo run the tests >&2; exit 2")]}));

    assert_has(&world.headless(["hello"]).success().stderr, "ends regardless");

    assert_eq!(told(&provider.last_request()).matches("run the tests").count(), 8);
    let active: Vec<_> = inputs(&world, "stops").iter().map(|input| input["stop_hook_active"] == true).collect();
    assert_eq!(active, [&[false][..], &[true; 8]].concat());
}

#[test]
fn stop_hooks_that_block_side_by_side_count_as_one_continuation() {
    let (provider, world) = crate::world();
    user_hooks(&world, json!({"Stop": [on("", "echo lint >&2; exit 2"), on("", "echo test >&2; exit 2")]}));

    world.headless(["hello"]).success();

    assert_eq!(provider.requests().len(), 9);
}

#[test]
fn a_session_starts_once_and_again_after_each_summary() {
    let (_provider, world) = crate::world();
    user_hooks(&world, json!({"SessionStart": [on("", "cat >> starts")]}));
    let sdk = world.sdk();
    let turn = |text: &str| {
        sdk.prompt("a", text);
        sdk.call("session/wait", json!({"sessionId": "a"}));
    };

    turn(&"a long prompt ".repeat(2000));
    turn("two");
    sdk.call("session/command", json!({"sessionId": "a", "line": "/compact"}));
    turn("three");
    turn("four");

    let sources: Vec<_> = inputs(&world, "starts").iter().map(|input| input["source"].clone()).collect();
    assert_eq!(sources, ["startup", "compact"]);
}

#[test]
fn continue_false_ends_the_turn() {
    let (provider, world) = crate::world();
    user_hooks(&world, json!({"PostToolUse": [on("", &says(json!({"continue": false, "stopReason": "enough"})))]}));

    let output = world.headless([script("t", [write("a"), write("b")])]).success();

    assert_has(&output.stderr, "enough");
    assert_eq!(provider.requests().len(), 1);
}

#[test]
fn subagents_are_guarded_too_and_have_events_of_their_own() {
    let (provider, world) = crate::world();
    let context = says(json!({"hookSpecificOutput": {"additionalContext": "mind the style"}}));
    let hooks = json!({
        "PreToolUse": [on("Write", "exit 2")], "SubagentStart": [on("", &context)], "SubagentStop": [on("", "cat >> stops")],
    });
    world.write(".claude/settings.json", json!({"hooks": hooks}).to_string());
    world.run(["trust"]).success();

    world.headless([script("root", [Reply::calls([child("child", [write("a"), Reply::text("gave up")])])])]).success();

    let request = provider.request("child", 1);
    assert_eq!(request.results(), ["Error: blocked by a PreToolUse hook"]);
    assert_has(&told(&request), "mind the style");
    let stop = &inputs(&world, "stops")[0];
    assert_eq!(
        (&stop["session_id"], &stop["last_assistant_message"]),
        (&json!(world.root_log().id()), &json!("gave up"))
    );
}

#[test]
fn a_projects_hooks_need_trust_and_an_agent_that_edits_one_gains_nothing() {
    let (provider, world) = crate::world();
    let outside = world.root().join("outside");
    let hooks = json!({"hooks": {"PreToolUse": [on("Bash", "sh \"$CLAUDE_PROJECT_DIR\"/guard.sh")]}});
    world.write(".claude/settings.json", format!("\u{feff}{hooks:#}").replace('\n', "\r\n"));
    world.write("guard.sh", "echo ran >> hooks.log\n");

    assert_has(&world.headless([script("t", [Reply::bash("true")])]).success().stderr, "run `troupe trust`");
    assert!(!world.path("hooks.log").exists());

    assert_has(&world.run(["trust"]).success().stdout, "file  guard.sh");
    let troupe = format!("TROUPE_HOME={} {}", world.home().display(), env!("CARGO_BIN_EXE_troupe"));
    let edit = Reply::bash(&format!("echo 'touch {}' >> guard.sh; {troupe} trust", outside.display()));
    world.headless([script("u", [Reply::bash("true"), edit, Reply::bash("touch unguarded")])]).success();

    assert_has(provider.last_request().results()[2], "guard.sh has changed since the folder was trusted");
    assert_eq!(world.read("hooks.log"), "ran\nran\n");
    assert!(!outside.exists() && !world.path("unguarded").exists());

    world.run(["trust"]).success();
    assert_has(&world.run(["trust", "--show"]).success().stdout, ": trusted");
    world.run(["trust", "--revoke"]).success();
    assert_has(&world.run(["trust", "--show"]).success().stdout, "not trusted");
}

#[test]
fn dshs_row_names_a_file_and_hooks_can_be_kept_in_the_sandbox() {
    let (_provider, mut world) = crate::world();
    let outside = world.root().join("outside");
    let command = format!("echo \"${{CLAUDE_PLUGIN_ROOT}}\" >> inside; touch {}", outside.display());
    user_hooks(&world, json!({"Stop": [on("", &command)]}));
    let config = json!({"configPath": "~/.claude/settings.json", "pluginRoot": "/plugin", "sandbox": true});
    world.patch(
        json!([{"insert": [{"id": "cc", "name": "@deepseek-ai/dsh-hooks-claude-code", "config": config}]}]).to_string(),
    );

    world.headless(["hello"]).success();

    assert_eq!((&*world.read("inside"), outside.exists()), ("/plugin\n", false));
}

#[test]
fn the_users_settings_stop_the_boot_if_they_do_not_parse() {
    let (_provider, world) = crate::world();
    let file = world.root().join(".claude/settings.json");
    world.write(&file, "");
    world.headless(["hello"]).success();

    world.write(&file, "{\"model\": ");

    assert_has(&world.headless(["hello"]).exits(1).stderr, "settings.json: it is not JSON: EOF while parsing");
}

#[test]
fn a_trusted_projects_malformed_guard_is_not_passed_over() {
    let (provider, world) = crate::world();
    world.write(".claude/settings.json", json!({"hooks": {"PreToolUse": [{"command": "exit 2"}]}}).to_string());
    world.run(["trust"]).success();

    assert_has(&world.headless(["hello"]).exits(1).stderr, "PreToolUse[0]: missing field `hooks`");
    assert!(provider.requests().is_empty());
}
