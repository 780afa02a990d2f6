//! `troupe resume`: continuing work that a signal, a kill, an error or a budget cut short.

use serde_json::json;
use troupe_lab::{Fault, Process, Provider, Reply, Signal, World, script};

use crate::world;

/// Starts a task whose command has run and whose answer is streaming.
fn half_done(provider: &Provider, world: &World, name: &str) -> Process {
    let run = world.spawn_headless([script(name, [Reply::bash("echo ran >> effects"), Reply::text(name).held("go")])]);
    provider.request(name, 1);
    run
}

#[test]
fn the_printed_command_finishes_the_work_under_the_same_patches() {
    let (provider, mut world) = world();
    let patch = world.write("it's mine.yml", "- id: system-prompt\n  config: {personaPrefix: Patched.}\n");
    let task = script("t", [Reply::bash("echo ran >> effects"), Reply::text("done").held("go")]);
    let run = world.spawn(["headless", "--patch", patch.to_str().unwrap(), &task]);
    provider.wait_held(1);
    run.signal(Signal::TERM);
    let stderr = run.wait().exits(143).stderr;
    provider.open("go");

    let (_, arguments) = stderr.rsplit_once("run: troupe ").unwrap();
    world.set_env("TROUPE", env!("CARGO_BIN_EXE_troupe"));
    let resumed = Process::spawn(world.program("sh").args(["-c", &format!("\"$TROUPE\" {arguments}")])).wait();

    assert_eq!((resumed.success().stdout, world.read("effects")), ("done\n".into(), "ran\n".into()));
    assert!(provider.last_request().system.contains("Patched."));
}

#[test]
fn without_an_id_it_takes_the_only_unfinished_session_and_never_guesses() {
    let (provider, world) = world();
    assert!(world.run(["resume", "--last"]).exits(1).stderr.contains("no session"));
    half_done(&provider, &world, "older").kill();
    half_done(&provider, &world, "newer").kill();
    provider.open("go");

    let ambiguous = world.run(["resume"]).exits(1);
    assert!(world.logs().iter().all(|log| ambiguous.stderr.contains(log.id())), "{ambiguous:?}");
    assert_eq!(world.run(["resume", "--last"]).success().stdout, "newer\n");
    assert_eq!(world.run(["resume"]).success().stdout, "older\n");
    assert!(world.run(["resume"]).exits(1).stderr.contains("--last"));
}

#[test]
fn a_finished_session_gives_its_answer_again_for_free() {
    let (provider, world) = world();
    world.headless([script("t", [Reply::text("done")])]).success();

    assert_eq!(world.run(["resume", "--last"]).success().stdout, "done\n");
    assert_eq!(provider.traffic().received, 1);
}

#[test]
fn a_session_that_is_running_elsewhere_is_refused() {
    let (provider, world) = world();
    let _running = half_done(&provider, &world, "t");

    assert!(world.run(["resume", "--last"]).exits(1).stderr.contains("in use"));
}

#[test]
fn a_turn_that_failed_goes_on_once_the_cause_is_mended() {
    let (_provider, world) = world();
    let failed = world.headless([script("t", [Reply::text("done").after([Fault::status(401)])])]).exits(1);
    assert!(failed.stderr.contains("troupe resume session-"), "{failed:?}");

    let lines = world.run(["resume", "--json", world.root_log().id()]).success().json_lines();

    assert_eq!((&lines[0]["type"], lines.last()), (&json!("session"), Some(&json!({"type": "final", "text": "done"}))));
}

#[test]
fn a_budget_has_its_own_exit_code_and_holds_until_it_is_raised() {
    let (provider, world) = world();
    let task = script("t", [Reply::bash("echo $STEP >> effects").times(3), Reply::text("done")]);

    let stopped = world.headless(["--max-steps", "2", &task]).exits(3);
    assert!(stopped.stderr.contains("--max-steps") && stopped.stderr.contains("troupe resume"), "{stopped:?}");
    world.run(["resume", "--last", "--max-time", "1h"]).exits(3);
    assert_eq!(provider.traffic().received, 2);

    assert_eq!(world.run(["resume", "--last", "--max-steps", "4"]).success().stdout, "done\n");
    assert_eq!(world.read("effects"), "0\n1\n2\n");
}

#[test]
fn a_child_that_was_killed_is_continued_with_its_idle_parent() {
    let (provider, world) = world();
    let child = script("child", [Reply::text("found").held("go")]);
    let spawn = Reply::call("subagent", json!({"description": "look", "prompt": child}));
    let run = world.spawn_headless(["--json", &script("root", [spawn, Reply::text("sent"), Reply::text("all done")])]);
    run.wait_stdout("turn_end");
    provider.wait_held(1);
    run.kill();
    provider.open("go");

    assert_eq!(world.run(["resume"]).success().stdout, "all done\n");
    assert_eq!((provider.attempts("root", 1), world.logs().len()), (1, 2));
}
