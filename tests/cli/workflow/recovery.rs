//! Runs that are killed, and go on.

use serde_json::{Value, json};
use troupe_lab::{Reply, Role, Signal, script};

use super::{broken, in_background, spawn, task, value};
use crate::world;

const TWO_WAVES: &str = "const all = prompts => pipeline(prompts, p => agent(p)); return [...await all(args.a), ...await all(args.b)].join('')";

/// Three agents that finish, then three that run a command and are held in their last reply.
fn two_waves() -> Value {
    let quick = ["a", "b", "c"].map(|word| script("quick", [Reply::text(word)]));
    let slow = ["d", "e", "f"].map(|word| script("slow", [Reply::bash("echo x >> ran"), Reply::text(word).held("go")]));
    json!({"a": quick, "b": slow})
}

#[test]
fn a_killed_call_gets_one_result_and_repeats_no_child() {
    let (provider, world) = world();
    let process = world.spawn_headless([task(TWO_WAVES, two_waves())]);
    provider.wait_held(3);
    process.kill();
    provider.wait_held(0);
    provider.open("go");

    assert!(world.run(["resume"]).success().stdout.ends_with("(6 agents, 0 failed).\nReturn value:\n\"abcdef\"\n"));
    let asked = [("root", 0), ("quick", 0), ("slow", 0), ("slow", 1)].map(|(name, step)| provider.attempts(name, step));
    assert_eq!((asked, world.read("ran").lines().count()), ([1, 3, 3, 6], 3));
    let log = world.root_log();
    let counts = ["tool/result", "tool-workflow/run-start", "tool-workflow/agent-start", "tool-workflow/agent-end"];
    assert_eq!(counts.map(|kind| log.data(kind).len()), [1, 1, 6, 6]);
}

#[test]
fn a_persons_run_stops_on_a_signal_and_says_how_to_go_on() {
    let (provider, world) = world();
    let process = spawn(&world, TWO_WAVES, two_waves(), &[]);
    provider.wait_held(3);
    process.signal(Signal::TERM);
    let stopped = process.wait().exits(143);
    let (_, id) = stopped.stderr.trim_end().rsplit_once("troupe resume ").unwrap();
    // The script is in the journal, so the file no longer matters.
    world.write("flow.js", "return 'edited'");
    provider.open("go");

    assert_eq!(world.run(["resume", id]).success().stdout, "abcdef\n");
    assert_eq!((provider.attempts("quick", 0), world.read("ran").lines().count()), (3, 3));
}

#[test]
fn a_replay_sees_the_same_order_time_and_randomness() {
    let (provider, world) = world();
    let args = json!(["one", "two", "last"].map(|name| script(name, [Reply::text(name).held(name)])));
    let source = "const seen = [Date.now(), Math.random()];
        await pipeline(args.slice(0, 2), p => agent(p), async name => {
            seen.push(name, Date.now(), Math.random());
            await agent('after ' + name);
        });
        await sleep(5);
        seen.push(Date.now());
        await agent(args[2] + ' seen ' + JSON.stringify(seen));
        return seen";
    let process = spawn(&world, source, args, &[]);
    provider.wait_held(2);
    provider.open("two");
    provider.request("", 0);
    provider.open("one");
    let before = provider.request("last", 0).texts(Role::User)[0].to_owned();
    process.kill();
    provider.open("last");

    let seen = value(&world.run(["resume"]).success());
    assert_eq!((&seen[2], &seen[5]), (&json!("two"), &json!("one")));
    assert_eq!(serde_json::from_str::<Value>(before.split_once(" seen ").unwrap().1).unwrap(), seen);
    assert_eq!(provider.attempts("", 0), 2);
}

#[test]
fn a_run_killed_while_it_sleeps_is_found_and_sleeps_on() {
    let (_provider, world) = world();
    let source = "const t = Date.now(); await agent('hi'); const nap = sleep(1500); log('asleep'); await nap; return Date.now() - t";
    let process = spawn(&world, source, json!({}), &[]);
    process.wait_stderr("asleep");
    process.kill();
    assert!(value(&world.run(["resume"]).success()).as_u64() >= Some(1500));
    assert_eq!(world.root_log().data("tool-workflow/sleep-end").len(), 1);
}

#[test]
fn a_replay_that_takes_another_path_is_refused() {
    let (provider, mut world) = world();
    world.set_env("TZ", "UTC0");
    let child = script("child", [Reply::text("x").held("never")]);
    let process = spawn(&world, "return agent(args + ' at ' + new Date(0).getHours())", json!(child), &[]);
    provider.wait_held(1);
    process.kill();
    world.set_env("TZ", "JST-9");
    assert!(world.run(["resume"]).exits(1).stderr.contains("REPLAY_DIVERGED: call 1"));
    assert_eq!(provider.attempts("child", 0), 1);
    assert!(world.run(["resume"]).exits(1).stderr.contains("no session"), "its child is left unfinished");
}

#[test]
fn a_retry_that_is_killed_keeps_its_count() {
    let (provider, world) = world();
    let child = script("child", [Reply::text("x").after([broken()]).held("go")]);
    let process = spawn(&world, "return (await agent(args, {retries: 1, details: true})).attempts", json!(child), &[]);
    provider.wait_held(1);
    process.kill();
    provider.open("go");
    assert_eq!(world.run(["resume"]).success().stdout, "2\n");
    assert_eq!((provider.attempts("child", 0), world.logs().len()), (3, 3));
}

#[test]
fn a_background_run_survives_a_kill_and_still_reports() {
    let (provider, world) = world();
    let sdk = world.sdk();
    sdk.prompt(
        "s",
        &script("root", [in_background(TWO_WAVES, two_waves()), Reply::text("waiting"), Reply::text("noted")]),
    );
    sdk.wait_turns("s", 1);
    provider.wait_held(3);
    sdk.kill();
    provider.open("go");

    assert_eq!(world.run(["resume", "s"]).success().stdout, "noted\n");
    let request = provider.request("root", 2);
    assert_eq!(request.texts(Role::User).iter().filter(|text| text.ends_with("\"abcdef\"")).count(), 1);
    assert_eq!(provider.attempts("quick", 0), 3);
}

#[test]
fn a_plain_resume_ends_a_called_run_with_a_cause() {
    let (provider, world) = world();
    let sdk = world.sdk();
    sdk.prompt("s", &task(TWO_WAVES, two_waves()));
    provider.wait_held(3);
    sdk.kill();

    world.headless(["--session-id", "s", &script("next", [Reply::text("on")])]).success();
    assert_eq!(world.log("s").data("tool-workflow/run-end")[0]["error"]["code"], "INTERRUPTED");
    assert_eq!(provider.attempts("slow", 1), 3);
    assert!(world.run(["resume"]).exits(1).stderr.contains("no session"), "its children are left unfinished");
}

#[test]
fn a_called_run_out_of_budget_reports_by_message_after_a_resume() {
    let (provider, world) = world();
    let source = "let all = ''; for (let n = 0; n < 4; n++) all += await agent(args.child); return all";
    let args = json!({"child": script("child", [Reply::text("x")])});
    world.headless(["--max-steps", "3", &task(source, args)]).exits(3);
    assert_eq!(provider.attempts("child", 0), 2);

    world.run(["resume", "--last", "--max-steps", "20"]).success();
    assert_eq!(provider.attempts("child", 0), 4);
    assert!(provider.last_request().texts(Role::User).iter().any(|text| text.ends_with("\"xxxx\"")));
}

#[test]
fn running_out_of_time_pauses_a_run_whether_it_works_or_sleeps() {
    let (provider, world) = world();
    let args = json!({"child": script("child", [Reply::text("late").held("go")])});
    world.headless(["--max-time", "3", &task("return agent(args.child)", args)]).exits(3);
    provider.open("go");
    world.run(["resume", "--last", "--max-time", "1h"]).success();
    assert_eq!(world.root_log().data("tool-workflow/run-end")[0]["value"], "late");

    let asleep = spawn(&world, "await sleep(1e9)", json!({}), &["--max-time", "0.2"]).wait().exits(3);
    assert!(asleep.stderr.contains("is paused"), "{asleep:?}");
}

#[test]
fn a_paused_run_goes_on_in_the_same_server() {
    let (_provider, world) = world();
    let sdk = world.sdk();
    let run =
        json!({"sessionId": "s", "script": "return await agent('a') + await agent('b')", "budget": {"maxSteps": 1}});
    assert_eq!(sdk.call("workflow/run", run)["stopReason"], "budget");
    sdk.call("session/resume", json!({"sessionId": "s", "continue": true, "budget": {"maxSteps": 2}}));
    assert_eq!(sdk.call("session/wait", json!({"sessionId": "s"}))["workflow"]["value"], "okok");
}
