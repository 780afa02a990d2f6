//! What a panic or a crash costs: at most the one call or turn that it hit.

use std::sync::Arc;

use anyhow::Result;
use troupe::kernel::{Cell, Next};
use troupe::messages::agent::PreStep;
use troupe::messages::records::{ActorRestarted, Ending, InputSetAside};
use troupe::messages::tools::{CheckCall, Effects};
use troupe::testing::{Gate, Reply};
use troupe::{AgentRef, ToolError};

use super::{Probe, Stage, call, fixed};

fn find(cell: &Cell, name: &str) -> Option<Cell> {
    if cell.name() == name { Some(cell.clone()) } else { cell.children().iter().find_map(|child| find(child, name)) }
}

/// Another agent, in the middle of a stream that takes the script's first reply.
async fn bystander(stage: &Stage, gate: &Gate) -> Result<AgentRef> {
    let other = stage.troupe.agent().create().await?;
    other.prompt("wait").await?;
    gate.holding(1).await;
    Ok(other)
}

#[tokio::test]
async fn a_panicking_tool_fails_its_call_alone() -> Result<()> {
    let gate = Gate::new();
    let replies = [Reply::say("unharmed").held(&gate), call("bomb"), Reply::say("done")];
    let stage = Stage::new(replies, |builder| builder.tool(fixed("bomb", || async { panic!("boom") }))).await?;
    let other = bystander(&stage, &gate).await?;

    assert_eq!(stage.agent.ask("go").await?, "done");
    assert_eq!(stage.results().await?, ["TOOL_CRASHED"]);
    gate.release();
    assert_eq!(other.reply().await?, "unharmed");
    Ok(())
}

#[tokio::test]
async fn input_that_always_crashes_a_listener_is_set_aside_and_all_else_goes_on() -> Result<()> {
    let gate = Gate::new();
    let stage = Stage::new([Reply::say("unharmed").held(&gate), Reply::say("fine")], |builder| {
        builder.setup("touchy", |ctx| {
            ctx.around(|step: PreStep, next: Next<PreStep>| async move {
                assert!(step.messages.iter().all(|message| message.text() != "poison"), "boom");
                next.run(step).await
            });
            Ok(())
        })
    })
    .await?;
    let other = bystander(&stage, &gate).await?;
    let poison = stage.agent.prompt("poison").await?;
    assert_eq!(stage.agent.ask("harmless").await?, "fine");

    let set_aside = stage.records::<InputSetAside>().await?.remove(0);
    assert!(set_aside.message_ids == [poison] && set_aside.cause.contains("boom"), "{set_aside:?}");
    assert!(
        matches!(&stage.endings().await?[..], [Ending::Error { error }, Ending::Completed] if error.code == "CRASHED")
    );
    assert_eq!(stage.records::<ActorRestarted>().await?.len(), 4);
    gate.release();
    assert_eq!(other.reply().await?, "unharmed");
    Ok(())
}

#[tokio::test]
async fn a_crash_of_any_service_leaves_the_turn_running() -> Result<()> {
    for row in ["llm", "tools", "system-prompt", "agent-loop", "sandbox-policy"] {
        let probe = Probe::default();
        let stage = Stage::new([call("act"), Reply::say("done")], |builder| builder.tool(probe.tool("act"))).await?;
        stage.agent.prompt("go").await?;
        probe.starts(1).await;
        let service = find(stage.troupe.ctx().cell(), row).unwrap();
        service.crash("test");
        service.wait_for(|status| status.restarts == 1).await;
        probe.release(0);

        assert_eq!(stage.agent.reply().await?, "done", "{row}");
        assert_eq!((stage.results().await?, stage.model.requests().len()), (vec!["0".to_owned()], 2), "{row}");
    }
    Ok(())
}

#[tokio::test]
async fn a_crash_during_a_tool_runs_it_again_only_if_that_is_safe() -> Result<()> {
    for actor in ["driver", "scope", "session", "children", "agent:a"] {
        for (effects, result, runs) in [(Effects::Once, "TOOL_OUTCOME_UNKNOWN", 1), (Effects::Repeatable, "0", 2)] {
            let probe = Probe::default();
            let tool = probe.tool("act").effects(effects);
            let mut stage = Stage::new([call("act"), Reply::say("done")], |builder| builder.tool(tool)).await?;
            stage.agent = stage.troupe.agent().id("a").create().await?;
            stage.agent.prompt("go").await?;
            probe.starts(1).await;
            let agent = find(stage.troupe.ctx().cell(), "agent:a").unwrap();
            let execution = find(&agent, "tool:act").unwrap();
            find(&agent, actor).unwrap().crash("test");
            execution.finished().await;
            probe.release(0);

            assert_eq!(stage.agent.reply().await?, "done", "{actor}");
            assert_eq!(
                (stage.results().await?, probe.starts(runs).await.len()),
                (vec![result.to_owned()], runs),
                "{actor}"
            );
            let restarts = stage.records::<ActorRestarted>().await?;
            assert!(
                restarts.iter().any(|restart| restart.actor.ends_with(actor) && restart.cause == "test"),
                "{actor}: {restarts:?}"
            );
            assert_eq!(stage.model.requests().len(), 2, "{actor}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn no_call_gets_past_a_guard_that_keeps_crashing() -> Result<()> {
    let probe = Probe::default();
    probe.release(0);
    let calls = (0..6).map(|n| Reply::call("act", serde_json::json!({"round": n})));
    let stage = Stage::new(calls.chain([Reply::say("done")]), |builder| {
        builder.tool(probe.tool("act")).setup("guard", |ctx| {
            let cell = ctx.cell().clone();
            ctx.on_serial(move |check: Arc<CheckCall>| {
                // It dies right after each answer, or instead of giving one.
                cell.crash("test");
                async move {
                    assert!(check.call.arguments["round"] != 1, "boom");
                    Ok(Some(ToolError::new("GUARDED", "no")))
                }
            });
            Ok(())
        })
    })
    .await?;
    // The sixth crash would pass the restart limit of an ordinary plugin.
    assert_eq!(stage.agent.ask("go").await?, "done");

    let results = stage.results().await?;
    assert!(
        results.len() == 6 && results.iter().all(|code| code == "GUARDED" || code == "POLICY_UNAVAILABLE"),
        "{results:?}"
    );
    assert_eq!(probe.starts(0).await, [0; 0]);
    Ok(())
}
