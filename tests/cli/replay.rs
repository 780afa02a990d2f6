//! `troupe replay`: the log as the model, real tools, and the first difference.

use std::fs;

use serde_json::json;
use troupe_lab::{Call, Fault, Output, Provider, Reply, Role, Sdk, World, script};

use crate::world;

/// Replays without a key, and checks that no model was asked.
fn replay(provider: &Provider, world: &mut World, arguments: &[&str]) -> Output {
    let before = provider.requests().len();
    let output = world.unset_env("DEEPSEEK_API_KEY").run(["replay"].iter().chain(arguments));
    assert_eq!(provider.requests().len(), before);
    assert!(!output.stderr.contains("no longer waits"), "{output:?}");
    output
}

fn replay_root(provider: &Provider, world: &mut World, flags: &[&str]) -> Output {
    let id = world.root_log().id().to_owned();
    replay(provider, world, &[&[id.as_str()], flags].concat())
}

fn read(path: impl serde::Serialize) -> Reply {
    Reply::call("read", json!({"file_path": path}))
}

/// The recording pins what the tools tell the model. To record it anew after a deliberate change, run
/// this test with `TROUPE_RECORD_SNAPSHOTS=1`.
#[test]
fn the_tools_still_give_the_recorded_results() {
    let snapshot = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/snapshots/tools.jsonl");
    let (provider, mut world) = world();
    let project = |world: &World| world.write("src/greet.py", "def greet():\n    return 'helo'\n");
    project(&world);
    if std::env::var_os("TROUPE_RECORD_SNAPSHOTS").is_some() {
        let fix = json!({"file_path": "src/greet.py", "old_string": "helo", "new_string": "hello"});
        let replies = [
            Reply::calls([
                Call::new("glob", json!({"pattern": "**/*.py"})),
                Call::new("grep", json!({"pattern": "helo"})),
            ]),
            Reply::call("edit", fix.clone()),
            read("src/greet.py"),
            Reply::call("edit", fix),
            Reply::call("write", json!({"file_path": "NOTES.md", "content": "Fixed.\n"})),
            Reply::bash("grep -c hello src/greet.py; echo warning >&2; exit 3"),
            Reply::text("Fixed."),
        ];
        world.headless([script("fix", replies)]).success();
        let log = world.run(["sessions", "export", world.root_log().id()]).success().stdout;
        let unread = [r#"{"type":"assistant/chunk""#, r#"{"type":"request/header""#, r#"{"type":"system/message""#];
        let lines = log.split_inclusive('\n').filter(|line| !unread.iter().any(|start| line.starts_with(start)));
        let log = lines.collect::<String>().replace(world.workspace().to_str().unwrap(), "/project");
        fs::write(snapshot, log).unwrap();
        project(&world);
        fs::remove_file(world.path("NOTES.md")).unwrap();
    }
    // A recording of a broken harness would replay just as well. Only the edit before any read may fail.
    let recorded = fs::read_to_string(snapshot).unwrap();
    let failures: Vec<_> = recorded.lines().filter(|line| line.contains(r#""isError":true"#)).collect();
    assert!(matches!(failures[..], [only] if only.contains("FS_NOT_OBSERVED")), "{failures:?}");
    let replayed = replay(&provider, &mut world, &["--file", snapshot, "--workspace", ".", "--results-only"]);
    assert_eq!(replayed.success().stdout, "No difference in 7 steps of 1 agent.\n");
}

#[test]
fn it_changes_nothing_and_names_the_first_difference() {
    let (provider, mut world) = world();
    let notes = world.write("notes.txt", "one\ntwo\n");
    let append = format!("echo ran >> {}; pwd", world.path("effects").display());
    let replies = [Reply::bash(&append).after([Fault::Truncate]), read(&notes), Reply::text("done")];
    world.headless([script("t", replies)]).success();
    let log = fs::read(world.root_log().path).unwrap();

    assert_eq!(replay_root(&provider, &mut world, &[]).success().stdout, "No difference in 3 steps of 1 agent.\n");
    assert_eq!(
        (world.read("effects"), world.logs().len(), fs::read(world.root_log().path).unwrap()),
        ("ran\n".into(), 1, log)
    );

    world.write("notes.txt", "one\n2\n");
    let report = replay_root(&provider, &mut world, &[]).exits(1).stdout;
    let lines: Vec<_> = report.lines().collect();
    assert!(
        lines[0].ends_with("(turn 1, step 2).") && lines[1].starts_with("recorded: the result of `read`"),
        "{report}"
    );
    assert!(lines[2] == "  - 2: two" && lines.contains(&"  + 2: 2"), "{report}");

    let before = world.write(world.root().join("before/notes.txt"), "one\ntwo\n");
    replay_root(&provider, &mut world, &["--workspace", before.parent().unwrap().to_str().unwrap()]).success();
}

#[test]
fn a_changed_prompt_is_a_difference_unless_only_results_count() {
    let (provider, mut world) = world();
    world.headless([script("t", [Reply::text("done")])]).success();
    world.write(world.home().join("cordis.patch.yml"), "- id: system-prompt\n  config: {personaPrefix: Be terse.}\n");
    let report = replay_root(&provider, &mut world, &[]).exits(1).stdout;
    assert!(report.contains("replayed: the system prompt") && report.contains("+ Be terse."), "{report}");
    replay_root(&provider, &mut world, &["--results-only"]).success();
}

#[test]
fn another_profile_is_replayed_under_its_name() {
    let (provider, mut world) = world();
    let sdk = Sdk::spawn(&mut world.profile("sdk-minimal"));
    sdk.initialize(&world.workspace());
    sdk.prompt("s", &script("t", [Reply::call("bash", json!({"command": "pwd"}))]));
    sdk.wait_turns("s", 1);
    sdk.shutdown();
    replay(&provider, &mut world, &["s", "--profile", "sdk-minimal", "--full-access"]).success();
}

#[test]
fn steering_cancels_errors_commands_and_a_kill_are_replayed_in_place() {
    let (provider, mut world) = world();
    let (sdk, session) = (world.sdk(), json!({"sessionId": "s"}));
    sdk.prompt("s", &script("steered", [Reply::bash("true").held("steer")]));
    provider.request("steered", 0);
    sdk.call("session/steer", json!({"sessionId": "s", "contentBlocks": [{"type": "text", "text": "faster"}]}));
    sdk.prompt("s", &script("queued", [Reply::bash("echo up > started; sleep 600")]));
    provider.open("steer");
    world.wait_file("started");
    sdk.call("session/cancel", session.clone());
    sdk.wait_turns("s", 2);
    sdk.prompt("s", &script("cut", [Reply::text("half").held("never")]));
    provider.request("cut", 0);
    sdk.call("session/cancel", session.clone());
    sdk.call("session/wait", session.clone());
    sdk.call("session/command", json!({"sessionId": "s", "line": "/permission read-only"}));
    sdk.prompt(
        "s",
        &script("failed", [Reply::bash("touch denied"), Reply::text("at last").after([Fault::status(400)])]),
    );
    assert_eq!(sdk.wait_turns("s", 4), ["completed", "aborted", "aborted", "error"]);
    sdk.call("session/resume", json!({"sessionId": "s", "continue": true}));
    sdk.wait_turns("s", 5);
    sdk.prompt("s", &script("killed", [Reply::text("never").held("never")]));
    provider.request("killed", 0);
    sdk.kill();

    assert_eq!(replay(&provider, &mut world, &["s"]).success().stdout, "No difference in 8 steps of 1 agent.\n");
}

#[test]
fn a_compaction_gets_its_recorded_summary() {
    let (provider, mut world) = world();
    let asks_for_one = |text: &&str| text.contains("summary of the conversation");
    provider.respond_with(move |request| {
        request.texts(Role::User).last().copied().filter(asks_for_one).map(|_| Reply::text("Gist."))
    });
    let sdk = world.sdk();
    for turn in 1..=3 {
        if turn == 3 {
            sdk.call("session/command", json!({"sessionId": "s", "line": "/compact"}));
        }
        sdk.prompt("s", &script("t", [Reply::text("done").filler(500)]));
        sdk.call("session/wait", json!({"sessionId": "s"}));
    }
    sdk.shutdown();
    assert_eq!(world.log("s").data("compaction/summary").len(), 1);
    replay(&provider, &mut world, &["s"]).success();
}

#[test]
fn a_tree_of_subagents_and_a_workflow_is_replayed_whole() {
    let (provider, mut world) = world();
    world.write("deep.txt", "treasure");
    let spawn = |label: &str, prompt: String| Call::new("subagent", json!({"description": label, "prompt": prompt}));
    let wait = || Reply::call("wait_agents", json!({}));
    let leaf = script("leaf", [read("deep.txt"), Reply::text("read it")]);
    let middle = script("middle", [Reply::calls([spawn("leaf", leaf)]), wait(), Reply::text("delegated")]);
    let slow = script("slow", [Reply::bash("sleep 0.2"), Reply::text("late")]);
    let failing = script("failing", [Reply::empty().after([Fault::status(400)])]);
    let worker = json!(script("worker", [Reply::bash("echo worked"), Reply::text("$RESULT")]));
    let source = format!("return await parallel([1, 2, 3].map(() => () => agent({worker})))");
    let workflow = Reply::call("workflow", json!({"script": source, "meta": {"name": "w", "description": "three"}}));
    let children = Reply::calls([spawn("middle", middle), spawn("failing", failing)]);
    let root = script("root", [children, wait(), workflow, Reply::calls([spawn("slow", slow)]), Reply::text("bye")]);
    world.headless([root]).success();

    assert!(replay_root(&provider, &mut world, &[]).success().stdout.ends_with(" of 8 agents.\n"));

    world.write("deep.txt", "gone");
    let leaf = world.logs().into_iter().find(|log| log.header["delegationDepth"] == 2).unwrap();
    let report = replay_root(&provider, &mut world, &[]).exits(1).stdout;
    assert!(
        report.starts_with(&format!("Session {} first differs", leaf.id())) && report.contains("+ 1: gone"),
        "{report}"
    );
    assert!(replay(&provider, &mut world, &[leaf.id()]).exits(1).stderr.contains("replay its parent"));
}

#[test]
fn a_subagent_works_in_a_worktree_of_the_copy() {
    let (provider, mut world) = world();
    world.write("a.txt", "old\n");
    world.git_init();
    let child = script("child", [Reply::bash("cat a.txt; echo new > a.txt"), Reply::text("changed")]);
    let spawn = Reply::call("subagent", json!({"description": "editor", "prompt": child, "worktree": true}));
    world.headless([script("root", [spawn, Reply::call("wait_agents", json!({})), Reply::text("ok")])]).success();
    let branches = world.git(&["show-ref"]);
    assert_eq!(branches.lines().count(), 2);

    replay_root(&provider, &mut world, &[]).success();
    assert_eq!(world.git(&["show-ref"]), branches);
}

#[test]
fn jobs_keep_their_names_and_approvals_their_answers() {
    let (provider, mut world) = world();
    world.set_env("TROUPE_PERMISSION_MODE", "read-only");
    provider.respond_with(|request| {
        let started = request.results().first()?.split_whitespace().find(|word| word.starts_with("bash-"))?;
        let wait = json!({"job_id": started[..21], "wait": true});
        (request.results().len() == 1).then(|| Reply::call("job_output", wait))
    });
    let bash = |command, key: &str, value: serde_json::Value| {
        Reply::call("bash", json!({"description": "d", "command": command, "justification": "j", key: value}))
    };
    let background = bash("sleep 0.5; echo out", "run_in_background", json!(true));
    let escalated = bash("touch made && ls", "sandbox_permissions", json!("workspace-write"));
    let sdk = world.sdk();
    let asks = json!({"approvals": true});
    let model = json!({"cwd": world.workspace(), "provider": "deepseek-official", "model": "m", "capabilities": asks});
    sdk.call("initialize", model);
    sdk.prompt("s", &script("t", [background, Reply::empty(), escalated, Reply::text("done")]));
    sdk.respond(&sdk.server_request(), json!({"outcome": "allowed-once"}));
    sdk.call("session/wait", json!({"sessionId": "s"}));
    sdk.shutdown();
    assert!(provider.last_request().results()[1].starts_with("out\n"));

    fs::remove_file(world.path("made")).unwrap();
    replay(&provider, world.unset_env("TROUPE_PERMISSION_MODE"), &["s"]).success();
}

#[test]
fn a_refused_escalation_is_refused_in_the_same_words() {
    let (provider, mut world) = world();
    let wider = "danger-full-access";
    let ask = json!({"description": "d", "command": "true", "sandbox_permissions": wider, "justification": "j"});
    world.headless([script("t", [Reply::call("bash", ask)])]).success();
    assert_eq!(replay_root(&provider, &mut world, &[]).success().stderr, "");
}

#[test]
fn full_access_is_not_granted_again_unasked() {
    let (provider, mut world) = world();
    let outside = world.root().join("outside");
    world.set_env("TROUPE_PERMISSION_MODE", "danger-full-access");
    world.headless([script("t", [Reply::bash(&format!("echo ran >> {}", outside.display()))])]).success();

    assert!(replay_root(&provider, &mut world, &[]).exits(1).stderr.contains("--full-access"));
    assert_eq!(world.read(&outside), "ran\n");
    replay_root(&provider, &mut world, &["--full-access"]).success();
    assert_eq!(world.read(&outside), "ran\nran\n");
}
