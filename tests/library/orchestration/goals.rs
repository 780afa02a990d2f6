//! Goals and Ralph runs.

use serde_json::{Value, json};
use troupe::messages::command::Commands;
use troupe::testing::{Gate, MemoryStore, Reply};
use troupe::{AgentRef, Troupe};

use super::{Cast, Cue, data, error_codes, received, spawn};
use crate::support::Scratch;

/// The round whose prompt the model is answering, if it is.
fn round(cue: &Cue) -> Option<u64> {
    let mut latest = cue.request.history.iter().rev().map(|node| &node.message.source);
    latest.find(|source| source.kind != "runtime-context")?.details.get("round")?.as_u64()
}

fn update(cue: &Cue, mut arguments: Value) -> Reply {
    let prompt = cue.request.history.iter().rfind(|node| node.message.source.kind == "goal").expect("a round");
    let details = &prompt.message.source.details;
    (arguments["goal_id"], arguments["revision"]) = (details["goalId"].clone(), details["revision"].clone());
    Reply::call("update_goal", arguments)
}

async fn command(troupe: &Troupe, agent: &AgentRef, line: &str) -> anyhow::Result<String> {
    let answer = troupe.service::<dyn Commands>().await?.run(&agent.load().await?, line).await;
    answer.expect("a known command").map_err(anyhow::Error::from_boxed)
}

#[tokio::test]
async fn a_goal_gets_rounds_until_it_is_met_and_cannot_rewrite_or_excuse_itself() -> anyhow::Result<()> {
    let cast = Cast::new(|cue| match (cue.step, round(cue)) {
        (0, _) => Reply::call("create_goal", json!({"objective": "all green"})),
        (_, Some(1)) => update(cue, json!({"action": "blocked", "blocked_reason": "hard"})),
        (_, Some(2)) => update(cue, json!({"action": "edit", "objective": "less"})),
        (_, Some(3)) => Reply::call("update_goal", json!({"goal_id": "other", "revision": 1, "action": "complete"})),
        (_, Some(4)) => update(cue, json!({"action": "complete", "objective": "", "max_goal_rounds": 0})),
        _ => Reply::say(cue.last_result()),
    });
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, "").await?;
    let root = troupe.agent().create().await?;

    let view: Value = serde_json::from_str(&root.ask("keep at it").await?)?;

    let goal = json!({"id": view["goal"]["id"], "revision": 2, "objective": "all green", "phase": "complete",
                      "maxGoalRounds": 256, "roundsStarted": 4});
    assert_eq!(view, json!({"goal": goal, "activation": "disarmed"}));
    let refusals = ["GOAL_TOOL_BLOCK_THRESHOLD", "GOAL_TOOL_AUTHORITY_REQUIRED", "GOAL_STALE_REVISION"];
    assert_eq!(error_codes(&root).await?, refusals);
    Ok(())
}

#[tokio::test]
async fn the_command_starts_a_goal_and_the_round_limit_blocks_it() -> anyhow::Result<()> {
    let (cast, scratch) = (Cast::new(|_| Reply::say("not yet")), Scratch::new());
    let troupe = cast.start(&scratch, "- {id: goal, config: {defaultMaxGoalRounds: 2}}").await?;
    let root = troupe.agent().create().await?;
    assert!(command(&troupe, &root, "/goal").await?.starts_with("There is no goal"));

    command(&troupe, &root, "/goal pause the cron job").await?;
    root.quiet().await?;

    let shown = command(&troupe, &root, "/goal").await?;
    assert!(shown.starts_with("Goal: pause the cron job\nIt is blocked (round-limit"), "{shown}");
    assert_eq!(cast.total(), 2);
    assert!(command(&troupe, &root, "/goal RESUME").await.is_err_and(|error| error.to_string().contains("2 rounds")));
    assert!(command(&troupe, &root, "/goal another").await.is_err());
    assert!(command(&troupe, &root, "/goal clear").await?.starts_with("There is no goal"));
    Ok(())
}

#[tokio::test]
async fn a_cancel_pauses_a_goal_and_a_failed_round_starts_no_other() -> anyhow::Result<()> {
    let gate = Gate::new();
    let held = gate.clone();
    let cast = Cast::new(move |cue| match round(cue) {
        Some(1) => Reply::say("working").held(&held),
        _ => Reply::fail("AUTH", "bad key"),
    });
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, "").await?;
    let root = troupe.agent().create().await?;
    command(&troupe, &root, "/goal all green").await?;
    gate.holding(1).await;

    root.cancel().await?;
    assert_eq!(data(&root, "goal/change").await?[1]["goal"]["phase"], "paused");

    command(&troupe, &root, "/goal resume").await?;
    root.quiet().await?;
    assert_eq!(cast.total(), 2);
    Ok(())
}

#[tokio::test]
async fn no_round_starts_while_children_work() -> anyhow::Result<()> {
    let gate = Gate::new();
    let held = gate.clone();
    let cast = Cast::new(move |cue| match (cue.who, round(cue)) {
        ("root", Some(1)) => spawn("child", 1),
        ("root", Some(_)) => update(cue, json!({"action": "complete"})),
        ("root", None) => Reply::say("waiting"),
        (_, _) if cue.step < 20 => Reply::call("glob", json!({"pattern": format!("{}", cue.step)})),
        _ => Reply::say("done").held(&held),
    });
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, "").await?;
    let root = troupe.agent().create().await?;
    command(&troupe, &root, "/goal all green").await?;
    gate.holding(1).await;
    assert_eq!(received(&root, "goal").await?.len(), 1);

    gate.release();
    root.quiet().await?;
    assert_eq!(received(&root, "goal").await?.len(), 2);
    Ok(())
}

#[tokio::test]
async fn after_a_kill_continuing_goes_on_with_a_goal_and_repairing_disarms_it() -> anyhow::Result<()> {
    let gate = Gate::new();
    let held = gate.clone();
    let cast = Cast::new(move |cue| match round(cue) {
        Some(3) => update(cue, json!({"action": "complete"})),
        Some(2) => Reply::say("working").held(&held),
        _ => Reply::say("ok"),
    });
    let (scratch, store) = (Scratch::new(), MemoryStore::new());
    let first = cast.start_on(&scratch, "", store.clone()).await?;
    command(&first, &first.agent().id("top").create().await?, "/goal all green").await?;
    gate.holding(1).await;
    let (to_repair, to_continue) = (store.after_power_loss(), store.after_power_loss());
    first.shutdown().await;
    gate.release();

    let troupe = cast.start_on(&scratch, "", to_repair).await?;
    let root = troupe.agent().resume("top").await?;
    root.close().await?;
    root.ask("hello").await?;
    assert!(command(&troupe, &root, "/goal").await?.contains("active but disarmed"));
    assert_eq!(received(&root, "goal").await?.len(), 2);

    let troupe = cast.start_on(&scratch, "", to_continue).await?;
    let root = troupe.agent().continue_from("top").await?;
    root.quiet().await?;
    assert!(command(&troupe, &root, "/goal").await?.contains("complete, after 3 of"));
    Ok(())
}

fn ralph(gate: &Gate, last: Value) -> Cast {
    let gate = gate.clone();
    Cast::new(move |cue| {
        let knows = |word| cue.request.history.iter().any(|node| node.message.text().contains(word));
        let report = |summary| Reply::call("structured_output", json!({"status": "continue", "summary": summary}));
        match (cue.who, cue.step) {
            ("root", 0) => Reply::call("ralph", json!({"objective": "all green", "maxRounds": 3})),
            ("root", _) => Reply::say(cue.last_result()),
            ("Ralph round 1", _) => report("first finding"),
            ("Ralph round 2", _) if knows("first finding") => report("second finding").held(&gate),
            (_, 0) if knows("second finding") && !knows("first finding") => {
                Reply::call("structured_output", last.clone())
            }
            _ => Reply::fail("AUTH", "the handoff was wrong"),
        }
    })
}

#[tokio::test]
async fn ralph_hands_one_report_from_round_to_round_and_repeats_none_after_a_kill() -> anyhow::Result<()> {
    let (scratch, store, gate) = (Scratch::new(), MemoryStore::new(), Gate::new());
    let cast = ralph(&gate, json!({"status": "complete", "summary": "green"}));
    let first = cast.start_on(&scratch, "", store.clone()).await?;
    first.agent().id("top").create().await?.prompt("go").await?;
    gate.holding(1).await;
    let stored = store.after_power_loss();
    first.shutdown().await;
    gate.release();

    let second = cast.start_on(&scratch, "", stored).await?;
    let answer = second.agent().continue_from("top").await?.reply().await?;

    assert!(answer.starts_with("complete: round 3") && answer.contains(r#""summary":"green""#), "{answer}");
    assert_eq!(cast.asked("Ralph round 1"), 1);
    Ok(())
}

#[tokio::test]
async fn ralph_says_when_it_ran_out_of_rounds_and_fails_on_a_report_too_long_to_pass_on() -> anyhow::Result<()> {
    let (scratch, gate) = (Scratch::new(), Gate::new());
    gate.release();
    for (summary, expected) in
        [("short".into(), "budget-limited: round 3"), ("x".repeat(20_000), "Error: round 3 failed")]
    {
        let troupe = ralph(&gate, json!({"status": "continue", "summary": summary})).start(&scratch, "").await?;
        let answer = troupe.agent().create().await?.ask("go").await?;
        assert!(answer.starts_with(expected), "{answer}");
    }
    Ok(())
}
