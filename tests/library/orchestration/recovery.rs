//! Trees whose actors crash, or whose process loses its power.

use troupe::kernel::State;
use troupe::testing::{Gate, MemoryStore, Reply};
use troupe::{AgentRef, Troupe};

use super::{Cast, cells, loaded, notices, slots, spawn, wait};
use crate::support::Scratch;

/// Under `top`: one finished child, and one that has two leaves at the gate and three in the queue.
async fn half_done(scratch: &Scratch, store: &MemoryStore, gate: &Gate) -> anyhow::Result<(Cast, Troupe, AgentRef)> {
    let held = gate.clone();
    let cast = Cast::new(move |cue| match (cue.who, cue.step) {
        ("root", 0) => spawn("quick", 1),
        ("root", 1) => wait(),
        ("root", 2) => spawn("upper", 1),
        ("upper", 0) => spawn("leaf", 5),
        ("upper", 1) => wait(),
        ("upper", _) => {
            let reports = cue.request.history.iter().filter(|node| node.message.text().contains("leaf done"));
            Reply::say(format!("{} leaves reported", reports.count()))
        }
        ("leaf", _) => Reply::say("leaf done").held(&held),
        _ => Reply::say("done"),
    });
    let troupe = cast.start_on(scratch, &slots(2), store.clone()).await?;
    let root = troupe.agent().id("top").max_steps(1_000).create().await?;
    root.prompt("go").await?;
    gate.holding(2).await;
    Ok((cast, troupe, root))
}

async fn assert_finished(cast: &Cast, troupe: &Troupe, root: &AgentRef, case: &str) -> anyhow::Result<()> {
    let notices = notices(root).await?;
    assert!(matches!(&notices[..], [_, upper] if upper.ends_with("\n5 leaves reported")), "{case}: {notices:?}");
    assert_eq!((cast.asked("quick"), loaded(troupe).await?), (1, 1), "{case}");
    Ok(())
}

#[tokio::test]
async fn a_tree_finishes_whichever_actor_crashes() -> anyhow::Result<()> {
    let scratch = Scratch::new();
    let rows = ["subagent", "subagent-spawn-in-process", "tool-subagent", "tool-subagent-control", "budget"];
    let of_agents = ["subagent:", "agent:", "children", "session", "scope"];
    let cases = rows
        .map(|row| (row, None))
        .into_iter()
        .chain(of_agents.into_iter().flat_map(|name| [1, 2].map(|depth| (name, Some(depth)))))
        // The root is idle by then, and so has no driver.
        .chain([("driver", Some(2))]);
    for (name, depth) in cases {
        let gate = Gate::new();
        let (cast, troupe, root) = half_done(&scratch, &MemoryStore::new(), &gate).await?;
        let victim = cells(&troupe).into_iter().find(|cell| match depth {
            Some(depth) => cell.name().starts_with(name) && cell.path().matches("/agent:").count() == depth,
            None => cell.name() == name,
        });
        let (victim, case) = (victim.expect("the actor exists"), format!("{name} at depth {depth:?}"));

        victim.crash("injected");
        victim.wait_for(|status| status.restarts > 0 && status.state == State::Running).await;
        gate.release();

        assert_eq!(root.reply().await?, "done", "{case}");
        assert_finished(&cast, &troupe, &root, &case).await?;
        troupe.shutdown().await;
    }
    Ok(())
}

#[tokio::test]
async fn after_a_power_cut_repairing_starts_nothing_and_continuing_finishes_the_tree() -> anyhow::Result<()> {
    let (scratch, store, gate) = (Scratch::new(), MemoryStore::new(), Gate::new());
    let (cast, first, _) = half_done(&scratch, &store, &gate).await?;
    let stored = store.after_power_loss();
    first.shutdown().await;
    gate.release();

    let (troupe, asked) = (cast.start_on(&scratch, &slots(2), stored).await?, cast.total());
    troupe.agent().resume("top").await?.quiet().await?;
    assert_eq!((cast.total(), loaded(&troupe).await?), (asked, 1));

    let root = troupe.agent().continue_from("top").await?;
    root.quiet().await?;
    assert_finished(&cast, &troupe, &root, "continued").await?;
    assert_eq!(cast.asked("leaf"), 7, "only the two requests that were cut short are made again");
    Ok(())
}

#[tokio::test]
async fn a_resumed_child_that_only_waits_for_its_own_holds_no_slot() -> anyhow::Result<()> {
    let (scratch, store, gate) = (Scratch::new(), MemoryStore::new(), Gate::new());
    let held = gate.clone();
    let cast = Cast::new(move |cue| match (cue.who, cue.step) {
        ("root", 0) => spawn("upper", 1),
        ("upper", 0) => spawn("leaf", 2),
        ("leaf", _) => Reply::say("done").held(&held),
        _ => Reply::say("done"),
    });
    let first = cast.start_on(&scratch, &slots(1), store.clone()).await?;
    first.agent().id("top").create().await?.prompt("go").await?;
    gate.holding(1).await;
    first.shutdown().await;
    gate.release();

    let second = cast.start_on(&scratch, &slots(1), store.after_kill()).await?;
    second.agent().continue_from("top").await?.quiet().await?;

    assert_eq!(cast.asked("leaf"), 3);
    Ok(())
}

#[tokio::test]
async fn a_cancel_reaches_children_that_are_only_on_disk() -> anyhow::Result<()> {
    let (scratch, store, gate) = (Scratch::new(), MemoryStore::new(), Gate::new());
    let (cast, first, _) = half_done(&scratch, &store, &gate).await?;
    first.shutdown().await;
    gate.release();
    let troupe = cast.start_on(&scratch, "", store.after_kill()).await?;

    troupe.agent().resume("top").await?.cancel().await?;

    let root = troupe.agent().continue_from("top").await?;
    root.quiet().await?;
    assert!(notices(&root).await?[1].contains("(upper) was stopped by its parent"));
    assert_eq!(cast.asked("leaf"), 2);
    Ok(())
}
