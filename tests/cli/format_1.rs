//! A home that version 0.1.0 wrote still opens, reads the same and goes on.
//! `tests/fixtures/format-1/README.md` says what is in it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use troupe_lab::{Process, Provider, Reply, Sdk, World, script};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
/// The workspace that the logs name. It is shared by every run of these tests, so none writes to it.
const WORKSPACE: &str = "/tmp/troupe-fixture";

/// A world with a copy of the old home.
fn old_world() -> (Provider, World) {
    let (provider, world) = crate::world();
    Process::spawn(world.program("cp").arg("-R").arg(format!("{FIXTURE}/home")).arg(world.home())).wait().success();
    fs::create_dir_all(WORKSPACE).expect("/tmp is writable");
    provider.open("resumed");
    (provider, world)
}

fn expected() -> Value {
    let file = fs::File::open(format!("{FIXTURE}/expected.json.zstd")).expect("the fixture is there");
    serde_json::from_slice(&zstd::decode_all(file).expect("it is zstd")).expect("it is JSON")
}

/// The sessions of a listing by id, with the fields that 0.1.0 had, less `skipped`.
fn by_id(sessions: &[Value], skipped: &[&str]) -> Value {
    let fields = ["createdAt", "cwd", "isSeeded", "parentSession", "title", "unfinished", "updatedAt"];
    let kept = fields.iter().filter(|field| !skipped.contains(field));
    let entry = |session: &Value| kept.clone().map(|field| (*field, session[field].clone())).collect::<Value>();
    sessions.iter().map(|session| (session["id"].as_str().expect("a session has an id"), entry(session))).collect()
}

fn list(world: &World) -> Vec<Value> {
    world.run(["sessions", "list", "--all", "--children", "--json"]).success().json_lines()
}

#[test]
fn the_sessions_are_listed_as_before_with_the_old_index_and_without_it() {
    let (_provider, world) = old_world();
    let expected = expected();
    let before = expected["list"].as_array().unwrap();
    assert_eq!(before.len(), 19);

    assert_eq!(by_id(&list(&world), &[]), by_id(before, &[]));
    fs::remove_file(world.home().join("sessions/index.jsonl")).unwrap();
    assert_eq!(by_id(&list(&world), &["updatedAt"]), by_id(before, &["updatedAt"]));
}

#[test]
fn each_log_verifies_and_exports_as_before() {
    let (_provider, world) = old_world();
    world.run(["sessions", "verify"]).success();

    for (id, before) in expected()["exports"].as_object().unwrap() {
        assert_eq!(&json!(world.run(["sessions", "export", id]).success().json_lines()), before, "{id}");
    }
}

#[test]
fn each_log_derives_the_same_requests() {
    let (_provider, world) = old_world();

    for (id, requests) in expected()["requests"].as_object().unwrap() {
        for (number, before) in (1..).zip(requests.as_array().unwrap()) {
            let shown = world.run(["sessions", "show", id, "--request", &format!("{number}")]).success();
            assert_eq!(&serde_json::from_str::<Value>(&shown.stdout).unwrap(), before, "request {number} of {id}");
        }
    }
}

#[test]
fn a_new_turn_sends_the_old_history_unchanged_on_each_wire() {
    let (provider, world) = old_world();
    let sdk = Sdk::spawn(&mut world.profile("sdk"));
    sdk.initialize(Path::new(WORKSPACE));
    // A later version may word its system prompt anew.
    let history = |body: &Value| -> Vec<Value> {
        let items = body.get("messages").unwrap_or(&body["input"]).as_array().unwrap();
        let mut items: Vec<_> = items.iter().filter(|item| item["role"] != "system").cloned().collect();
        // DeepSeek needs this with a reply that had no reasoning.
        let stand_in = json!({"type": "thinking", "thinking": ""});
        let contents = items.iter_mut().filter_map(|item| item.get_mut("content")?.as_array_mut());
        contents.for_each(|blocks| blocks.retain(|block| *block != stand_in));
        items
    };

    for (id, before) in expected()["lastRequests"].as_object().unwrap() {
        sdk.call("session/resume", json!({"sessionId": id, "continue": true}));
        sdk.prompt(id, &script(id, [Reply::text("Welcome back.")]));
        assert_eq!(sdk.call("session/wait", json!({"sessionId": id}))["text"], "Welcome back.", "{id}");

        let (before, now) = (history(before), history(&provider.request(id, 0).json()));
        assert_eq!(now[..before.len()], before, "{id}");
    }
    let again =
        json!({"sessionId": "tools", "contentBlocks": [{"type": "text", "text": "x"}], "idempotencyKey": "first"});
    assert_eq!(sdk.call("session/prompt", again)["duplicate"], true);
    sdk.shutdown();
    world.run(["sessions", "verify"]).success();
}

#[test]
fn a_command_that_was_caught_in_flight_does_not_run_again_and_the_queued_prompt_does() {
    let (provider, world) = old_world();

    assert_eq!(world.run(["resume", "killed"]).success().stdout, "The queued prompt ran.\n");

    assert!(provider.request("killed", 1).results()[0].contains("outcome is unknown"));
    assert_eq!(provider.traffic().received, 2);
    world.run(["sessions", "verify", "killed"]).success();
}

#[test]
fn a_tree_goes_on_without_its_finished_child() {
    let (provider, world) = old_world();

    assert_eq!(world.run(["resume", "tree"]).success().stdout, "All reported.\n");

    assert_eq!((provider.attempts("quick child", 0), provider.attempts("slow child", 0)), (0, 1));
}

#[test]
fn a_workflow_replays_its_journal() {
    let (provider, world) = old_world();

    let output = world.run(["resume", "workflow"]).success();

    assert_eq!(serde_json::from_str::<Value>(&output.stdout).unwrap(), json!(["one", "two", "three"]));
    assert_eq!((provider.attempts("slow step", 0), provider.traffic().received), (1, 1));
}

#[test]
fn a_goal_gets_the_rounds_that_it_had_left() {
    let (provider, world) = old_world();

    assert!(world.run(["resume", "goal"]).exits(1).stderr.contains("not met within its 3 rounds"));

    assert_eq!(provider.traffic().received, 2);
}

#[test]
fn a_trusted_folder_is_still_trusted() {
    let (_provider, world) = old_world();
    let folder = "/tmp/troupe-fixture-trusted";
    let file = Path::new(folder).join(".mcp.json");
    if !file.exists() {
        world.write(file, fs::read(format!("{FIXTURE}/trusted/.mcp.json")).unwrap());
    }

    let shown = world.run(["trust", "--show", folder]).success().stdout;

    assert!(shown.starts_with(&format!("{folder}: trusted\n")), "{shown}");
}
