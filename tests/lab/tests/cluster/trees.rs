//! Trees of agents that span workers: slots, messages, policy, budgets and rate limits.

use std::time::{Duration, Instant};

use serde_json::json;
use troupe_lab::{Call, Fault, Process, Reply, Role, eventually, script};

use crate::fleet::{Fleet, sender};

fn subagent(prompt: &str) -> Reply {
    Reply::call("subagent", json!({"description": "helper", "prompt": prompt}))
}

fn wait() -> Reply {
    Reply::call("wait_agents", json!({}))
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn one_slot_is_enough_for_a_tree_of_any_depth() {
    let fleet = Fleet::start(&["a"], 1);
    let above =
        |name: &str, child: String| script(name, [subagent(&child), wait(), Reply::text(format!("{name} is done"))]);
    let task = fleet.submit(&[&above("root", above("child", script("grandchild", [Reply::text("the leaf is done")])))]);

    assert_eq!(fleet.answer(&task), "root is done");
    assert!(fleet.provider.request("child", 2).texts(Role::User).concat().contains("the leaf is done"));
    assert_eq!(fleet.provider.traffic().peak_streaming, 1);
    assert_eq!(fleet.sql("SELECT count(*) FROM events WHERE type = 'cluster/taken'"), ["3"]);
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn a_child_on_another_worker_has_its_parents_ceiling_and_exchanges_messages() {
    let mut fleet = Fleet::start(&[], 1);
    fleet.add("strict", 1, |worker| _ = worker.env("TROUPE_PERMISSION_MODE", "read-only"));
    let child = script("child", [Reply::bash("touch made"), Reply::text("first report")]);
    // The root keeps the one slot of its worker, so the child must go to the other.
    let task = fleet.submit(&[&script("root", [subagent(&child), wait().held("placed"), Reply::text("heard")])]);
    fleet.provider.wait_held(1);
    fleet.add("lax", 1, |worker| _ = worker.env("TROUPE_PERMISSION_MODE", "danger-full-access"));

    let denied = fleet.provider.request("child", 1);
    assert_eq!(sender(&denied), "lax");
    assert!(!fleet.world.path("made").exists(), "{:?}", denied.results());
    fleet.provider.open("placed");
    assert_eq!(fleet.answer(&task), "heard");

    let id = fleet.sql("SELECT header::json ->> 'id' FROM sessions WHERE owner IS NOT NULL").remove(0);
    let message = |to: &str, text: &str| Reply::call("send_message", json!({"agent_id": to, "message": text}));
    let reply = script("woken", [message(&task, "a word from below"), Reply::text("second report")]);
    fleet.run(&["send", &task, &script("again", [message(&id, &reply), wait(), Reply::text("heard again")])]).success();
    fleet.answer(&task);
    let heard = fleet.provider.last_request().texts(Role::User).concat();
    assert!(heard.contains("a word from below") && heard.contains("second report"), "{heard}");
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn a_parents_background_job_outlives_the_placing_of_its_child() {
    let fleet = Fleet::start(&["a"], 2);
    let job = "until [ -e go ]; do sleep 0.05; done; echo alive > job";
    let job = Reply::call("bash", json!({"command": job, "description": "Wait", "run_in_background": true}));
    let child = script("child", [Reply::bash("touch go"), Reply::text("done")]);

    fleet.submit(&[&script("root", [job, subagent(&child), wait().held("never")])]);

    assert_eq!(fleet.world.wait_file("job"), "alive\n");
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn a_projects_hooks_bind_a_placed_child() {
    let mut fleet = Fleet::start(&[], 1);
    let deny = json!({"type": "command", "command": "echo not today >&2; exit 2"});
    let hooks = json!({"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [deny]}]}});
    fleet.world.write(".claude/settings.json", hooks.to_string());
    Process::spawn(fleet.world.command().arg("trust").env("TROUPE_HOME", fleet.world.root().join("a")))
        .wait()
        .success();
    fleet.add("a", 1, |_| {});

    let task = fleet.fan_out([script("child", [Reply::bash("touch made"), Reply::text("$RESULT")])], &[]);

    assert!(fleet.answer(&task).contains("not today"));
    assert!(!fleet.world.path("made").exists());
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn a_fork_is_placed_with_its_parents_turns_and_gives_a_typed_result() {
    let fleet = Fleet::start(&["a"], 1);
    let task = fleet.submit(&[&script("first", [Reply::text("remember the milk")])]);
    fleet.answer(&task);
    let prompt = script("fork", [Reply::call("structured_output", json!({"litres": 2}))]);
    let schema = json!({"type": "object", "properties": {"litres": {"type": "integer"}}});
    let fork = Reply::call("subagent_fork", json!({"description": "shop", "prompt": prompt, "output_schema": schema}));

    fleet.run(&["send", &task, &script("second", [fork, wait(), Reply::text("done")])]).success();

    fleet.answer(&task);
    assert_eq!(fleet.provider.request("fork", 0).texts(Role::Assistant), ["remember the milk"]);
    assert!(fleet.provider.last_request().texts(Role::User).concat().contains(r#"{"litres":2}"#));
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn a_workflow_with_many_signals_continues_as_new_and_delivers_each_once() {
    const MESSAGES: usize = 210;
    let fleet = Fleet::start(&["a"], 2);
    let task = fleet.submit(&[&script("first", [Reply::text("ready")])]);
    fleet.answer(&task);
    let note = |number| Call::new("send_message", json!({"agent_id": task, "message": format!("note {number}.")}));
    let child = script("child", [Reply::calls((0..MESSAGES).map(note)), Reply::text("sent")]);

    fleet.run(&["send", &task, &script("root", [subagent(&child), wait(), Reply::text("heard")])]).success();

    fleet.provider.request("child", 1);
    fleet.answer(&task);
    let heard = fleet.provider.last_request().texts(Role::User).concat();
    assert!((0..MESSAGES).all(|number| heard.matches(&format!("\nnote {number}.")).count() == 1), "{heard}");
    let history = fleet.temporal("show", &task);
    assert!(history.contains("continuedExecutionRunId") && history.matches("EXECUTION_SIGNALED").count() < 100);
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn a_budget_holds_across_workers_and_a_larger_one_continues_the_run() {
    let fleet = Fleet::start(&["a", "b", "c"], 4);
    let child = |number: usize| script(&number.to_string(), [Reply::call("list_agents", json!({})), Reply::text("ok")]);
    let task = fleet.fan_out((0..20).map(child), &["--max-steps", "25"]);

    assert!(fleet.run(&["watch", &task]).exits(3).stderr.contains("25 of 25 steps are spent"));
    let requests = fleet.provider.requests();
    assert_eq!(requests.len(), 25);
    assert!(requests.iter().any(|request| sender(request) != sender(&requests[0])));
    assert_eq!(fleet.status(&task)["state"], "out-of-budget");

    fleet.run(&["resume", &task, "--max-steps", "40"]).success();
    assert_eq!(fleet.answer(&task), ["ok"; 20].join(" "));
    assert_eq!(fleet.provider.requests().len(), 40);
    let logged =
        "SELECT event::json #>> '{data,steps}' FROM events WHERE type = 'budget/spent' ORDER BY seq DESC LIMIT 1";
    assert_eq!(fleet.sql(logged), ["40"]);
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn what_a_dead_worker_had_reserved_is_charged_and_holds_nobody_up() {
    let mut fleet = Fleet::start(&["a"], 1);
    // There is room for one reservation of a full reply at a time.
    let prompts = ["lost", "next"].map(|name| script(name, [Reply::text(name).held("kill")]));
    let task = fleet.fan_out(prompts, &["--max-tokens-total", "60000"]);
    fleet.provider.wait_held(1);

    fleet.remove("a").kill();
    fleet.provider.open("kill");
    fleet.add("b", 1, |_| {});

    assert_eq!(fleet.answer(&task), "lost next");
    let logged = "SELECT max((event::json #>> '{data,tokens}')::int) FROM events WHERE type = 'budget/spent'";
    let tokens: u64 = fleet.sql(logged)[0].parse().expect("a number");
    assert!((32_768..=60_000).contains(&tokens), "{tokens}");
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn what_a_child_had_reserved_is_charged_when_the_fleet_gives_it_up() {
    let mut fleet = Fleet::start(&["a"], 1);
    let child = script("child", [Reply::text("late").held("never")]);
    // The root keeps the one slot of its worker, so the child must go to the other.
    let root = script("root", [subagent(&child), wait().held("gone"), Reply::text("heard")]);
    let task = fleet.submit(&["--failover-after", "1h", "--max-tokens-total", "500000", &root]);
    fleet.provider.wait_held(1);
    fleet.add("b", 1, |_| {});
    assert_eq!(sender(&fleet.provider.request("child", 0)), "b");

    fleet.remove("b").kill();
    let id = fleet.sql("SELECT header::json ->> 'id' FROM sessions WHERE owner IS NOT NULL").remove(0);
    fleet.servers.temporal("cli", &["workflow", "terminate", "--workflow-id", &format!("agent:{id}")]);
    fleet.provider.open("gone");

    assert_eq!(fleet.answer(&task), "heard");
    let pages = "SELECT convert_from(text, 'UTF8')::json AS page FROM notes";
    let charged = "json_array_length(page -> 'reserved'), (page #>> '{spent,tokens}')::int >= 32768";
    assert_eq!(fleet.sql(&format!("SELECT {charged} FROM ({pages}) pages WHERE page -> 'spent' IS NOT NULL")), ["0|t"]);
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn limits_on_time_reach_children_on_other_workers() {
    let fleet = Fleet::start(&["a", "b"], 1);
    let stuck = script("stuck", [Reply::text("late").held("never")]);
    fleet.world.write("timeout.js", "return (await agent(args.prompt, {timeout: 500, details: true})).error.code");
    let timed = fleet.submit(&["--workflow", "timeout.js", "--args", &json!({"prompt": stuck}).to_string()]);
    assert_eq!(fleet.run(&["watch", &timed]).stdout.trim(), "TIMEOUT");

    let budgeted = fleet.fan_out([stuck.clone(), stuck], &["--max-time", "2s"]);
    assert!(fleet.run(&["watch", &budgeted]).exits(3).stderr.contains("of its time are spent"));
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn one_workers_rate_limit_pauses_the_others() {
    const PAUSE: Duration = Duration::from_secs(5);
    let mut fleet = Fleet::start(&["a"], 1);
    let before = Instant::now();
    let limited =
        fleet.submit(&[&script("limited", [Reply::text("one").after([Fault::rate_limit(PAUSE)]).held("end")])]);
    eventually("the pause is shared", || fleet.sql("SELECT count(*) FROM notes WHERE session IS NULL") == ["1"]);

    fleet.add("b", 1, |_| {});
    let other = fleet.submit(&[&script("other", [Reply::text("two")])]);

    assert_eq!(sender(&fleet.provider.request("other", 0)), "b");
    assert!(before.elapsed() >= PAUSE, "worker b asked after {:?}", before.elapsed());
    fleet.provider.open("end");
    assert_eq!([fleet.answer(&limited), fleet.answer(&other)], ["one", "two"]);
}
