//! Follow-ups, steering, injection, cancelling and unloading.

use anyhow::Result;
use troupe::messages::agent::{Agents, NewAgent};
use troupe::messages::records::{AssistantMessage, Cause, Ending};
use troupe::testing::{Gate, Reply};

use super::Stage;

#[tokio::test]
async fn each_kind_of_message_enters_at_its_own_point() -> Result<()> {
    let gate = Gate::new();
    let stage = Stage::new([Reply::say("1").held(&gate), Reply::say("2"), Reply::say("3")], |builder| builder).await?;
    stage.agent.inject("note").await?;
    stage.agent.quiet().await?;
    assert_eq!(stage.endings().await?, [], "an injection started a turn");

    stage.agent.prompt("first").await?;
    gate.holding(1).await;
    stage.agent.prompt("second").await?;
    stage.agent.steer("steer").await?;
    gate.release();
    stage.agent.quiet().await?;

    let all = ["note", "first", "steer", "second"];
    assert_eq!(stage.heard(), [&all[..2], &all[..3], &all[..]]);
    assert_eq!(stage.endings().await?, [Ending::Completed, Ending::Completed]);
    Ok(())
}

#[tokio::test]
async fn a_cancel_keeps_the_text_so_far_and_drops_the_queue() -> Result<()> {
    let gate = Gate::new();
    let cut = Reply::say("so far").reasoning("hm").and_call("bash", serde_json::json!({})).held(&gate);
    let stage = Stage::new([cut, Reply::say("fine")], |builder| builder).await?;
    stage.agent.prompt("first").await?;
    gate.holding(1).await;
    stage.agent.prompt("queued").await?;
    stage.agent.cancel().await?;
    assert_eq!(stage.agent.ask("next").await?, "fine");

    let kept = stage.records::<AssistantMessage>().await?.remove(0);
    assert_eq!((kept.interrupted, kept.message.content.len(), kept.message.text().as_str()), (true, 1, "so far"));
    assert_eq!(stage.endings().await?, [Ending::Aborted { reason: Cause::user() }, Ending::Completed]);
    assert_eq!(stage.heard()[1], ["first", "next"]);
    Ok(())
}

#[tokio::test]
async fn a_busy_child_keeps_its_parent_from_being_quiet_and_hears_its_cancel() -> Result<()> {
    let gate = Gate::new();
    let stage = Stage::new([Reply::say("child").held(&gate)], |builder| builder).await?;
    let parent = stage.agent.load().await?;
    let mut new = NewAgent::new("child".into(), parent.header().cwd.clone());
    new.parent = Some(parent.clone());
    let child = stage.troupe.service::<dyn Agents>().await?.create(new).await?;
    child.followup("work").await?;
    gate.holding(1).await;
    assert!(futures::FutureExt::now_or_never(parent.quiet()).is_none());

    stage.agent.cancel().await?;
    assert_eq!(child.session().state().ending, Some(Ending::Aborted { reason: Cause::parent() }));
    Ok(())
}

#[tokio::test]
async fn an_idle_agent_unloads_and_wakes_with_its_history() -> Result<()> {
    let replies = (0..20).map(|n| Reply::say(n.to_string()));
    let stage = Stage::new(replies, |builder| builder.patch("- {id: agent, config: {idleUnloadMs: 0}}")).await?;
    for round in 0..20 {
        assert_eq!(stage.agent.ask(format!("round {round}")).await?, round.to_string());
        // Every other prompt races with the unloading.
        if round % 2 == 0 {
            stage.agent.load().await?.ctx().cell().finished().await;
        }
    }
    assert_eq!(stage.heard()[19].len(), 20);
    Ok(())
}
