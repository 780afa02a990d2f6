//! Other agents as subagents, when those misbehave. `tests/delegates/run` has the real ones.

use std::path::Path;

use serde_json::{Value, json};
use troupe_lab::{Provider, Reply, World, eventually, script};

/// Answers the handshake, and saves the prompt.
const GREETING: &str = r#"
echo 'a banner'
read -r _; echo '{"jsonrpc":"2.0","id":"initialize","result":{"protocolVersion":1}}'
read -r _; echo '{"jsonrpc":"2.0","id":"session/new","result":{"sessionId":"s"}}'
read -r prompt; printf '%s\n' "$prompt" >> prompts
say() { echo '{"method":"session/update","params":{"update":{"sessionUpdate":"agent_message_chunk","content":{"text":"'"$1"'"}}}}'; }
finish() { echo '{"id":"session/prompt","result":{"stopReason":"end_turn"}}'; }
"#;

/// A world whose tool `other` starts a shell script that speaks ACP.
fn world(then: &str) -> (Provider, World) {
    let (provider, mut world) = crate::world();
    world.patch(rows(then));
    (provider, world)
}

fn rows(then: &str) -> String {
    let config = json!({"command": "sh", "args": ["-c", format!("{GREETING}{then}")], "disposeGraceMs": 1500});
    let rows = json!([{"insert": [
        {"id": "acp-agent", "name": "subagent-acp", "config": config},
        {"id": "other", "name": "tool-subagent", "config": {"provider": "acp", "toolName": "other"}},
    ]}]);
    rows.to_string()
}

fn start() -> Reply {
    Reply::call("other", json!({"description": "Other", "prompt": "the task"}))
}

fn task() -> String {
    script("root", [start(), Reply::call("wait_agents", json!({}))])
}

fn outcome(world: &World) -> Value {
    world.root_log().data("subagent/settled").last().map(|settled| settled["outcome"].clone()).unwrap_or_default()
}

#[test]
fn it_is_held_to_the_sandbox_and_gets_no_key_and_no_permission() {
    let (_provider, world) = world(
        r#"echo '{"id":7,"method":"session/request_permission","params":{"options":[
             {"kind":"allow_once","optionId":"yes"},{"kind":"reject_once","optionId":"no"}]}}' | tr -d '\n'; echo
           read -r answer; echo "$answer" > answer; touch ../outside; say "key=$DEEPSEEK_API_KEY."; finish"#,
    );

    world.headless([task()]).success();

    assert_eq!(
        outcome(&world),
        json!({"ending": {"kind": "completed"}, "content": [{"type": "text", "text": "key=."}]})
    );
    assert!(world.read("prompts").contains(r#""text":"the task""#));
    assert!(world.read("answer").contains(r#""optionId":"no""#));
    assert!(!world.path("../outside").exists());
}

#[test]
fn what_troupe_does_not_know_is_refused_or_passed_over() {
    let (_provider, world) = world(
        r#"echo '{"jsonrpc":"2.0","id":7,"method":"fs/read_text_file","params":{"sessionId":"s","path":"/a"}}'
           read -r refusal; echo "$refusal" > refusal
           update() { echo '{"method":"session/update","params":{"update":'"$1"'}}'; }
           say before; update '{"sessionUpdate":"not_invented_yet"}'
           update '{"sessionUpdate":"tool_call","toolCallId":"c","title":"Look"}'; say after; finish"#,
    );

    world.headless([task()]).success();

    assert!(world.read("refusal").contains("-32601"));
    assert_eq!(outcome(&world)["content"][0]["text"], "before\n\nafter");
}

#[test]
fn its_death_is_a_failure_with_the_cause_and_is_not_retried() {
    let (_provider, world) = world("say 'half done'; echo 'out of luck' >&2; exit 3");

    world.headless([task()]);

    let error = &outcome(&world)["ending"]["error"];
    let expected =
        "acp: it ended without an answer (exit status: 3)\nIts last words: half done\nIts error output: out of luck";
    assert_eq!(error, &json!({"code": "DELEGATE_FAILED", "message": expected}));
    assert_eq!(world.read("prompts").lines().count(), 1);
}

#[test]
fn a_cancel_is_passed_on_and_one_that_ignores_it_is_killed() {
    let (_provider, mut world) =
        world("trap '' TERM; echo $$ > pid; read -r cancel; echo \"$cancel\" > cancel; sleep 600");
    world.set_env("DSH_PERMISSION_MODE", "danger-full-access");
    let sdk = world.sdk();
    sdk.prompt("top", &task());
    let process = format!("/proc/{}", world.wait_file("pid").trim());

    sdk.call("session/cancel", json!({"sessionId": "top"}));
    sdk.call("session/wait", json!({"sessionId": "top"}));

    assert!(!Path::new(&process).exists());
    assert!(world.read("cancel").contains("session/cancel"));
    eventually("the child to settle", || outcome(&world)["ending"]["kind"] == "aborted");
}

#[test]
fn a_task_that_a_crash_cut_short_is_reported_and_not_run_again() {
    let (_provider, mut world) = crate::world();
    let patch = world.patch(rows("sleep 600"));
    let running = world.spawn_headless([task()]);
    world.wait_file("prompts");
    running.kill();

    world.run(["resume", "--patch", &patch.to_string_lossy()]);

    assert!(outcome(&world)["ending"]["error"]["message"].to_string().contains("was not run again"));
    assert_eq!(world.read("prompts").lines().count(), 1);
}

#[test]
fn a_later_message_comes_with_the_earlier_exchange() {
    let (_provider, world) = world("say 'first answer'; finish");
    let (sdk, wait) = (world.sdk(), || Reply::call("wait_agents", json!({})));
    sdk.prompt("top", &task());
    sdk.call("session/wait", json!({"sessionId": "top"}));
    let child = world.root_log().data("subagent/settled")[0]["childId"].clone();

    let send = Reply::call("send_message", json!({"agent_id": child, "message": "and more"}));
    sdk.prompt("top", &script("again", [send, wait()]));
    sdk.call("session/wait", json!({"sessionId": "top"}));

    let prompts = world.read("prompts");
    let second = prompts.lines().nth(1).unwrap_or_default();
    assert!(["the task", "first answer", "and more"].iter().all(|part| second.contains(part)), "{prompts}");
}

#[test]
fn what_it_cannot_be_held_to_is_refused_before_it_starts() {
    let (provider, mut world) = world("finish");
    world.set_env("DSH_PERMISSION_MODE", "read-only");
    let typed =
        Reply::call("other", json!({"description": "Other", "prompt": "p", "output_schema": {"type": "object"}}));

    world.headless([script("root", [typed, start(), Reply::call("wait_agents", json!({}))])]);

    assert!(provider.request("root", 1).results()[0].contains("takes no output_schema"));
    assert!(outcome(&world)["ending"]["error"]["message"].to_string().contains("needs the network"));
}
