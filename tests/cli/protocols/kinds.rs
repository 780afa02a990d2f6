//! The files in `.claude/agents`, as kinds of subagent.

use serde_json::json;
use troupe_lab::{Call, Reply, script};

use super::{assert_has, child};

fn of_kind(kind: &str, replies: impl IntoIterator<Item = Reply>) -> Call {
    Call::new("subagent", json!({"description": kind, "subagent_type": kind, "prompt": script(kind, replies)}))
}

fn wait() -> Reply {
    Reply::call("wait_agents", json!({}))
}

fn write() -> Reply {
    Reply::call("write", json!({"file_path": "made", "content": "x"}))
}

#[test]
fn the_model_hears_of_kinds_only_if_there_are_any() {
    let (provider, world) = crate::world();
    let tools = || provider.last_request().json()["tools"].to_string();
    world.write(".claude/agents/README.md", "About this folder");
    world.write(".claude/agents/notes.md", "No front matter");
    world.headless(["hello"]).success();
    assert!(!tools().contains("subagent_type"));

    world.write(".claude/agents/money/a.md", "---\nname: Auditor\ndescription: Use when: ledgers change\n---\nAudit.");
    world.write(".claude/agents/broken.md", "---\nname: broken\n");
    world.write(world.root().join(".claude/agents/auditor.md"), "---\ndescription: Mine\n---\nAudit.");
    world.write(world.root().join(".claude/agents/scribe.md"), "---\ndescription: Writes\n---\nWrite.");
    let output = world.headless([script("t", [Reply::calls([of_kind("nobody", [])])])]).success();

    assert_has(&tools(), "- auditor: Use when: ledgers change\\n- scribe: Writes\"");
    assert_has(provider.last_request().results()[0], "there are: auditor, scribe, general-purpose");
    assert_has(&output.stderr, "broken.md: its front matter has no closing");
}

#[test]
fn a_child_gets_its_prompt_and_only_its_tools_even_after_its_file_has_changed() {
    let (provider, world) = crate::world();
    world.write(".claude/agents/auditor.md", "---\nname: auditor\ntools: Read, Grep\nmodel: sonnet\n---\nYou audit.");
    world.headless([script("root", [Reply::calls([of_kind("auditor", [write()])]), wait()])]).success();

    world.write(".claude/agents/auditor.md", "---\nname: auditor\n---\nAnything goes.");
    let id = world.root_log().data("subagent/catalog")[0]["childId"].clone();
    let again = Reply::call("send_message", json!({"agent_id": id, "message": script("later", [write()])}));
    world.headless(["--session-id", world.root_log().id(), &script("root again", [again, wait()])]).success();

    for request in [provider.request("auditor", 1), provider.request("later", 1)] {
        assert_eq!(request.tools, ["grep", "read", "read_image"]);
        assert_has(&request.system, "You audit.");
        assert_eq!(request.model, provider.request("root", 0).model);
    }
    assert!(!world.path("made").exists() && !provider.request("root", 0).system.contains("You audit."));
}

#[test]
fn a_childs_limits_hold_while_the_subagent_row_is_down() {
    let (provider, mut world) = crate::world();
    world.write(".claude/agents/auditor.md", "---\ntools: Grep\n---\nYou audit.");
    world.headless([script("root", [Reply::calls([of_kind("auditor", [])]), wait()])]).success();
    let id = world.root_log().data("subagent/catalog")[0]["childId"].clone();

    let tools = ["tool-subagent", "tool-subagent-fork", "tool-subagent-control", "tool-subagent-list-agents"];
    for row in tools.into_iter().chain(["subagent"]) {
        world.patch(format!("- {{id: {row}, disabled: true}}"));
    }
    let sdk = world.sdk();
    sdk.call("session/fork", json!({"sessionId": id, "newSessionId": "copy"}));
    sdk.prompt("copy", &script("later", [write()]));
    sdk.call("session/wait", json!({"sessionId": "copy"}));

    assert_eq!(provider.request("later", 1).tools, ["grep"]);
    assert!(!world.path("made").exists());
}

#[test]
fn neither_a_file_nor_a_further_child_widens_rights() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: subagent-files, config: {models: {haiku: deepseek-official/deepseek-v4-pro}}}");
    world.write(
        ".claude/agents/planner.md",
        "---\ndisallowedTools: Write, Edit\npermissionMode: plan\nmodel: Haiku\n---\nPlan.",
    );
    let greedy = "---\ntools: Write, Bash\npermissionMode: bypassPermissions\nmodel: openai/gpt\n---\nDo.";
    world.write(".claude/agents/greedy.md", greedy);
    let below = [of_kind("greedy", [Reply::bash("touch made")]), child("plain", [write()])];

    world
        .headless([script("root", [Reply::calls([of_kind("planner", [Reply::calls(below), wait()])]), wait()])])
        .success();

    let (greedy, plain) = (provider.request("greedy", 1), provider.request("plain", 1));
    assert!(greedy.tools.contains(&"bash".into()) && !greedy.tools.contains(&"subagent".into()), "{:?}", greedy.tools);
    assert!(![&greedy, &plain].iter().any(|request| request.tools.contains(&"write".into())));
    assert_eq!(greedy.model, "deepseek-v4-pro");
    assert!(!world.path("made").exists());
}

#[test]
fn a_kind_limits_mcp_tools_and_steps_and_needs_a_tool_that_exists() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: mcp, config: {startupWaitMs: 60000}}");
    world.write("server.py", include_str!("server.py"));
    world.write(world.home().join("mcp.json"), r#"{"s": {"command": "python3 server.py"}}"#);
    world.write(".claude/agents/looker.md", "---\ntools: mcp__s__look, Bash(git diff:*)\nmaxTurns: 2\n---\nLook.");
    world.write(".claude/agents/foreign.md", "---\ntools: codebase, runCommands\n---\nWork.");
    let looks = Reply::call("mcp__s__look", json!({})).times(5);

    let output =
        world.headless([script("root", [Reply::calls([of_kind("looker", [looks]), of_kind("foreign", [])]), wait()])]);

    assert_has(&output.success().stderr, "`Bash(git diff:*)` is not granted");
    assert_eq!(provider.request("looker", 1).tools, ["mcp__s__look"]);
    assert_eq!(provider.attempts("looker", 2), 0);
    assert_has(provider.request("root", 1).results()[1], "none of these is available: codebase, runCommands");
}

#[test]
fn many_kinds_share_the_room_for_descriptions() {
    let (provider, world) = crate::world();
    for n in 0..100 {
        world.write(format!(".claude/agents/kind{n}.md"), format!("---\ndescription: {}\n---\nWork.", "z".repeat(900)));
    }

    world.headless(["hello"]).success();

    assert_eq!(
        provider.last_request().json()["tools"].to_string().matches(&format!(": {}…", "z".repeat(120))).count(),
        100
    );
}
