//! The actors of budgets and subagents.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use troupe::Troupe;
use troupe::kernel::{Cell, Next, State};
use troupe::messages::llm::Request;
use troupe::messages::log::Draft;
use troupe::messages::records::{Cause, Ending};
use troupe::messages::subagent::Subagents;
use troupe::testing::{Gate, MemoryStore, Reply};

use crate::orchestration::{Cast, data, ending, notices, slots, spawn};
use crate::support::Scratch;

fn find(troupe: &Troupe, path: &str) -> Result<Cell> {
    troupe.ctx().cell().find(path).with_context(|| format!("there is no actor {path}"))
}

async fn restart(cell: &Cell) {
    cell.crash("injected");
    cell.wait_for(|status| status.restarts > 0 && status.state == State::Running).await;
}

/// The root starts five children and ends its turn. They wait at the gate.
fn five_children(gate: &Gate) -> Cast {
    let gate = gate.clone();
    Cast::new(move |cue| match (cue.who, cue.step) {
        ("root", 0) => spawn("child", 5),
        ("root", _) => Reply::say("noted"),
        _ => Reply::say("done").held(&gate),
    })
}

#[tokio::test]
async fn requests_in_flight_keep_their_reservations_through_a_crash_and_are_charged_once() -> Result<()> {
    for path in ["agent:top/scope/budget", "agent:top/scope"] {
        let gate = Gate::new();
        let held = gate.clone();
        let cast = Cast::new(move |cue| match (cue.who, cue.step) {
            ("root", 0) => spawn("child", 10),
            _ => Reply::say("done").held(&held),
        });
        let scratch = Scratch::new();
        let troupe = cast.start(&scratch, "").await?;
        let root = troupe.agent().id("top").max_steps(6).create().await?;
        root.prompt("go").await?;
        gate.holding(5).await;

        restart(&find(&troupe, path)?).await;
        gate.release();

        assert!(matches!(ending(root.reply().await), Ending::Budget { .. }), "{path}");
        let spent = data(&root, "budget/spent").await?.pop().unwrap_or_default();
        assert_eq!((cast.total(), &spent["steps"]), (6, &json!(6)), "{path}");
        assert_eq!(notices(&root).await?.len(), 10, "{path}");
        troupe.shutdown().await;
    }
    Ok(())
}

#[tokio::test]
async fn a_request_is_charged_though_its_keeper_goes_down_while_an_outer_listener_has_it() -> Result<()> {
    for name in ["budget", "budget-next-step"] {
        let cast = Cast::new(|_| Reply::say("done").usage(70, 7));
        let scratch = Scratch::new();
        let builder = scratch.builder().scripted(cast.model.clone()).in_memory(MemoryStore::new());
        let builder = builder.setup("saboteur", move |ctx| {
            let top = ctx.cell().root();
            ctx.around(move |request: Request, next: Next<Request>| {
                let own = request.agent.as_ref().and_then(|agent| agent.ctx().cell().find(name));
                let row = top.children().into_iter().find(|row| row.name() == name);
                async move {
                    let victim = row.or(own).ok_or("there is no such actor")?;
                    victim.crash("injected");
                    victim.wait_for(|status| status.restarts > 0).await;
                    next.run(request).await
                }
            });
            Ok(())
        });
        let troupe = builder.start().await?;
        let root = troupe.agent().max_steps(1).create().await?;

        assert_eq!(root.ask("go").await?, "done", "{name}");

        let spent = data(&root, "budget/spent").await?.pop().unwrap_or_default();
        assert_eq!((&spent["steps"], &spent["tokens"]), (&json!(1), &json!(77)), "{name}");
        assert_eq!(troupe.rows().iter().any(|row| row.cell().status().restarts > 0), name == "budget");
        troupe.shutdown().await;
    }
    Ok(())
}

#[tokio::test]
async fn time_still_runs_out_after_its_clock_crashes() -> Result<()> {
    let gate = Gate::new();
    let held = gate.clone();
    let cast = Cast::new(move |_| Reply::say("thinking").held(&held));
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, "").await?;
    let root = troupe.agent().max_time(Duration::from_secs(2)).create().await?;
    root.prompt("go").await?;
    gate.holding(1).await;

    restart(&find(&troupe, "scope/budget-clock")?).await;

    assert!(ending(root.reply().await).to_string().contains("all 2s of its time are spent"));
    assert!(matches!(ending(root.ask("more").await), Ending::Budget { .. }));
    assert_eq!(cast.total(), 1);
    Ok(())
}

#[tokio::test]
async fn totals_that_cannot_be_read_are_refused_and_not_taken_for_none() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = Cast::new(|_| Reply::say("done")).start(&scratch, "").await?;
    let session = troupe.agent().max_steps(1).create().await?.load().await?.session();

    assert!(session.append(Draft::raw("budget/spent", &json!({"steps": "many"}))).await.is_err());
    session.append(Draft::raw("budget/spent", &json!({"steps": 1}))).await?;
    Ok(())
}

#[tokio::test]
async fn each_child_runs_and_reports_once_through_a_crash_and_their_parent_never_looks_quiet() -> Result<()> {
    for path in ["scope/subagents", "scope/subagent-permits"] {
        let gate = Gate::new();
        let cast = five_children(&gate);
        let scratch = Scratch::new();
        let troupe = cast.start(&scratch, &slots(2)).await?;
        let root = troupe.agent().create().await?;
        root.prompt("go").await?;
        gate.holding(2).await;
        let victim = find(&troupe, path)?;
        let reported = async {
            root.quiet().await?;
            notices(&root).await
        };
        let crash = async {
            restart(&victim).await;
            gate.release();
        };

        let (reported, ()) = tokio::join!(reported, crash);

        assert_eq!(reported?.iter().filter(|notice| notice.contains("finished")).count(), 5, "{path}");
        assert_eq!(cast.asked("child"), 5, "{path}");
        troupe.shutdown().await;
    }
    Ok(())
}

#[tokio::test]
async fn a_cancel_stops_every_child_though_their_actor_is_down() -> Result<()> {
    let gate = Gate::new();
    let cast = five_children(&gate);
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, &slots(2)).await?;
    let root = troupe.agent().create().await?;
    let mut events = root.events();
    root.prompt("go").await?;
    while futures::StreamExt::next(&mut events).await.context("the turn ends")??.event.kind != "turn/end" {}
    gate.holding(2).await;

    find(&troupe, "scope/subagents")?.crash("injected");
    root.cancel().await?;

    assert_eq!(gate.held(), 0);
    assert_eq!(notices(&root).await?.iter().filter(|notice| notice.contains("stopped by its parent")).count(), 5);
    Ok(())
}

/// Makes every later write to the log of the agent `top` fail for good.
fn remove_top_log(scratch: &Scratch) -> Result<()> {
    let project =
        std::fs::read_dir(scratch.home().join("sessions"))?.flatten().find(|it| it.path().join("top").exists());
    Ok(std::fs::remove_dir_all(project.context("the log exists")?.path().join("top"))?)
}

#[tokio::test]
async fn children_stop_spending_once_their_charges_can_no_longer_be_logged() -> Result<()> {
    let gate = Gate::new();
    let held = gate.clone();
    let cast = Cast::new(move |cue| match (cue.who, cue.step) {
        ("root", 0) => spawn("child", 1),
        ("root", _) => Reply::say("noted"),
        (_, step @ ..30) => Reply::call("list_agents", json!({})).and_say(step.to_string()).held(&held),
        _ => Reply::say("done"),
    });
    let scratch = Scratch::new();
    let troupe = scratch.builder().scripted(cast.model.clone()).start().await?;
    let root = troupe.agent().id("top").max_steps(10).create().await?;
    let agent = root.load().await?;
    let mut events = root.events();
    root.prompt("go").await?;
    while futures::StreamExt::next(&mut events).await.context("the turn ends")??.event.kind != "turn/end" {}
    gate.holding(1).await;

    remove_top_log(&scratch)?;
    gate.release();

    agent.quiet().await;
    assert!(cast.total() <= 10, "{} requests", cast.total());
    Ok(())
}

#[tokio::test]
async fn a_call_that_waits_for_a_child_fails_once_its_agents_log_has() -> Result<()> {
    let gate = Gate::new();
    let held = gate.clone();
    let cast = Cast::new(move |cue| match cue.who {
        "root" => Reply::call(
            "workflow",
            json!({"script": "return agent('work')", "meta": {"name": "w", "description": "w"}}),
        ),
        _ => Reply::say("done").held(&held),
    });
    let scratch = Scratch::new();
    let troupe = scratch.builder().scripted(cast.model.clone()).start().await?;
    let root = troupe.agent().id("top").create().await?;
    let sabotage = async {
        gate.holding(1).await;
        let removed = remove_top_log(&scratch);
        gate.release();
        removed
    };

    let (answer, removed) = tokio::join!(root.ask("go"), sabotage);

    removed?;
    assert!(answer.is_err());
    Ok(())
}

#[tokio::test]
async fn a_child_whose_stop_keeps_crashing_is_given_up() -> Result<()> {
    let gate = Gate::new();
    let held = gate.clone();
    let cast = Cast::new(move |cue| match (cue.who, cue.step) {
        ("root", 0) => spawn("child", 1),
        ("root", _) => Reply::say("noted"),
        _ => Reply::say("done").held(&held),
    });
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, "").await?;
    let root = troupe.agent().create().await?;
    root.prompt("go").await?;
    gate.holding(1).await;
    let parent = root.load().await?;
    let child = parent.children().pop().context("it has a child")?;
    let runner = find(&troupe, &format!("subagent:{}", child.id()))?;
    let never_winds_down = child.busy();
    troupe.service::<dyn Subagents>().await?.interrupt(&parent, child.id(), Cause::user());
    gate.emptied().await;

    for crashes in 1..=5 {
        runner.crash("injected");
        runner.wait_for(|status| status.restarts == crashes && status.state == State::Running).await;
    }
    runner.finished().await;
    drop(never_winds_down);

    root.quiet().await?;
    assert!(notices(&root).await?[0].contains("it could not be kept running: injected"));
    Ok(())
}

#[tokio::test]
async fn an_agent_without_children_or_a_budget_has_none_of_these_actors() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = Cast::new(|_| Reply::say("done")).start(&scratch, "").await?;
    let root = troupe.agent().create().await?;
    root.ask("go").await?;

    let scope = root.load().await?.ctx().cell().tree();

    let names: Vec<_> = scope.children.iter().map(|actor| actor.name.as_str()).collect();
    assert!(!names.iter().any(|name| name.starts_with("budget") || name.starts_with("subagent")), "{names:?}");
    Ok(())
}
