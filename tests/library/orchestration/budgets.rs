//! Budgets of an agent and of its tree.

use std::time::Duration;

use serde_json::json;
use troupe::messages::llm::Price;
use troupe::messages::records::Ending;
use troupe::testing::{Gate, MemoryStore, Reply};

use super::{Cast, data, ending, notices, slots, spawn, spawn_with, wait};
use crate::support::Scratch;

fn busywork(step: usize) -> Reply {
    Reply::call("todo_write", json!({"todos": [{"content": format!("step {step}"), "status": "pending"}]}))
}

/// 500 children that never stop, and use nearly all that each request reserves.
fn greedy() -> Cast {
    let mut cast = Cast::new(|cue| match (cue.who, cue.step) {
        ("root", 0) => spawn("child", 500).usage(1_000, 1_000),
        ("root", _) => wait().usage(1_000, 1_000),
        (_, step) => busywork(step).usage(1_000, 1_000),
    });
    cast.model = cast.model.price(Price::new(1.0, 4.0));
    cast
}

#[tokio::test]
async fn each_kind_of_budget_holds_under_five_hundred_parallel_children() -> anyhow::Result<()> {
    let (scratch, patch) =
        (Scratch::new(), format!("{}\n- {{id: budget, config: {{maxOutputTokens: 1000}}}}", slots(500)));
    for kind in ["tokens", "money", "steps"] {
        let cast = greedy();
        let troupe = cast.start(&scratch, &patch).await?;
        // A request takes 2,000 tokens and half a cent, so each of these allows 300.
        let root = match kind {
            "tokens" => troupe.agent().max_tokens(600_000),
            "money" => troupe.agent().max_cost(1.5),
            _ => troupe.agent().max_steps(300),
        };
        let root = root.create().await?;

        assert!(matches!(ending(root.ask("go").await), Ending::Budget { .. }), "{kind}");

        assert!((285..=300).contains(&cast.total()), "{} requests under a limit on {kind}", cast.total());
        let spent = data(&root, "budget/spent").await?.pop().unwrap_or_default();
        assert_eq!((&spent["steps"], &spent["tokens"]), (&json!(cast.total()), &json!(cast.total() * 2_000)));
        assert_eq!(notices(&root).await?.iter().filter(|notice| notice.contains("ran out of budget")).count(), 500);
        troupe.shutdown().await;
    }
    Ok(())
}

#[tokio::test]
async fn a_childs_own_budget_ends_that_child_alone() -> anyhow::Result<()> {
    let cast = Cast::new(|cue| match (cue.who, cue.step) {
        ("root", 0) => spawn_with("child", json!({"budget": {"maxSteps": 2}})),
        ("root", _) => Reply::say("done"),
        (_, step) => busywork(step),
    });
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, "").await?;
    let root = troupe.agent().max_steps(100).create().await?;

    assert_eq!(root.ask("go").await?, "done");

    assert_eq!(cast.asked("child"), 2);
    assert!(notices(&root).await?[0].contains("2 of 2 steps are spent"));
    Ok(())
}

#[tokio::test]
async fn spending_carries_over_and_a_larger_budget_continues_the_whole_tree() -> anyhow::Result<()> {
    let cast = Cast::new(|cue| match (cue.who, cue.step) {
        ("root", 0) => spawn("upper", 1),
        ("upper", 0) => spawn("leaf", 1),
        ("root" | "upper", 1) => wait(),
        ("leaf", step @ ..10) => busywork(step),
        _ => Reply::say("done"),
    });
    let (scratch, store) = (Scratch::new(), MemoryStore::new());
    let first = cast.start_on(&scratch, "", store.clone()).await?;
    let root = first.agent().id("top").max_steps(9).create().await?;
    assert!(matches!(ending(root.ask("go").await), Ending::Budget { .. }));
    first.shutdown().await;

    let second = cast.start_on(&scratch, "", store.after_power_loss()).await?;
    let root = second.agent().continue_from("top").await?;
    assert!(matches!(ending(root.reply().await), Ending::Budget { .. }));
    assert_eq!(cast.total(), 9);

    let root = second.agent().max_steps(100).continue_from("top").await?;
    assert_eq!(root.reply().await?, "done");
    assert_eq!(cast.asked("leaf"), 11);
    Ok(())
}

#[tokio::test]
async fn running_out_of_time_stops_streams_and_tools_throughout_the_tree() -> anyhow::Result<()> {
    let gate = Gate::new();
    let held = gate.clone();
    let cast = Cast::new(move |cue| match (cue.who, cue.step) {
        ("root", 0) => spawn("child", 3),
        ("root", _) => Reply::call("bash", json!({"description": "hang", "command": "sleep 600"})),
        _ => Reply::say("thinking").held(&held),
    });
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, &slots(2)).await?;
    let root = troupe.agent().max_time(Duration::from_secs(2)).create().await?;

    assert!(ending(root.ask("go").await).to_string().contains("all 2s of its time are spent"));

    assert_eq!(gate.held(), 0);
    let asked = cast.total();
    assert!(matches!(ending(root.ask("more").await), Ending::Budget { .. }));
    assert_eq!(cast.total(), asked);
    Ok(())
}

#[tokio::test]
async fn a_reply_that_the_budget_cut_off_is_not_taken_for_an_answer() -> anyhow::Result<()> {
    let cast = Cast::new(|cue| match cue.request.config.max_tokens {
        _ if cue.step == 0 => busywork(0).usage(1_000, 10),
        Some(..8_192) => Reply::say("half").max_tokens(),
        _ => Reply::say("whole"),
    });
    let scratch = Scratch::new();
    let troupe = cast.start(&scratch, "").await?;
    let root = troupe.agent().id("top").max_tokens(9_000).create().await?;

    assert!(ending(root.ask("go").await).to_string().contains("the reply was cut off at 4096 tokens"));

    assert_eq!(troupe.agent().max_tokens(100_000).continue_from("top").await?.reply().await?, "whole");
    Ok(())
}

#[tokio::test]
async fn a_child_on_a_model_without_a_price_cannot_spend_a_trees_money() -> anyhow::Result<()> {
    let unpriced = Cast::new(|_| Reply::say("free of charge"));
    let cast = Cast::new(|cue| match cue.step {
        0 => spawn_with("child", json!({"model": "unpriced/model"})),
        _ => Reply::say("done"),
    });
    let scratch = Scratch::new();
    let builder = scratch.builder().scripted(cast.model.clone().price(Price::new(1.0, 1.0)));
    let troupe = builder.adapter("unpriced", unpriced.model.clone()).start().await?;
    let root = troupe.agent().max_cost(1.0).create().await?;
    root.ask("go").await?;

    assert!(notices(&root).await?[0].contains("the price of unpriced/model is not known"));
    assert_eq!(unpriced.total(), 0);
    Ok(())
}
