//! The system prompt, the runtime context, and presets.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use troupe::messages::agent::Agents;
use troupe::messages::llm::Request;
use troupe::messages::prompt::{Context, Section, Variable};
use troupe::testing::{Gate, Reply};

use super::{Stage, call, fixed};

fn system(request: &Request) -> String {
    request.system.as_ref().map(|message| message.text()).unwrap_or_default()
}

fn contexts(request: &Request) -> Vec<String> {
    let snapshots = request.history.iter().filter(|node| node.message.source.kind == "runtime-context");
    snapshots.map(|node| node.message.text()).collect()
}

#[tokio::test]
async fn sections_are_ordered_and_changed_context_is_only_appended() -> Result<()> {
    let level = Arc::new(AtomicU32::new(1));
    let (read, raised) = (level.clone(), level.clone());
    let raise = fixed("raise", move || {
        raised.store(2, Ordering::Relaxed);
        async { Ok("ok".into()) }
    });
    let stage = Stage::new([call("raise"), call("raise"), Reply::say("done")], |builder| {
        builder.tool(raise).setup("prompt", move |ctx| {
            ctx.register(Section::new("a-late", 20_000, "Last."))?;
            ctx.register(Section::new("z-early", -200, "First, {{who}} on {{model}}."))?;
            ctx.register(Section::new("unseen", 30_000, "Never.").for_tool("absent"))?;
            ctx.register(Variable::new("who", |_| Some("Ada".into())))?;
            let level = read.clone();
            Ok(ctx
                .register(Context::new("level", move |_| Some(format!("Level {}.", level.load(Ordering::Relaxed)))))?)
        })
    })
    .await?;
    stage.agent.ask("go").await?;

    let requests = stage.model.requests();
    let prompt = system(&requests[0]);
    assert!(prompt.starts_with("First, Ada on model.\n\n") && prompt.ends_with("\n\nLast."), "{prompt}");
    for pair in requests.windows(2) {
        assert!(
            pair[1].history.starts_with(&pair[0].history)
                && pair[0].system == pair[1].system
                && pair[0].tools == pair[1].tools
        );
    }
    let seen = contexts(&requests[2]);
    assert!(seen.len() == 2 && seen[0].contains("Level 1.") && seen[1].contains("Level 2."), "{seen:?}");
    Ok(())
}

#[tokio::test]
async fn the_minimal_preset_is_a_fixed_prompt_and_a_shell_and_is_chosen_before_the_first_step() -> Result<()> {
    let stage = Stage::new([call("read"), Reply::say("done"), Reply::say("done")], |builder| builder).await?;
    let agents = stage.troupe.service::<dyn Agents>().await?;
    assert!(agents.switch_preset(stage.agent.id(), "nonesuch").await.is_err());
    agents.switch_preset(stage.agent.id(), "minimal").await?;
    stage.agent.ask("go").await?;
    stage.troupe.agent().preset("minimal").create().await?.ask("go").await?;

    let requests = stage.model.requests();
    let tools: Vec<_> = requests[0].tools.specs.iter().map(|tool| tool.name.as_str()).collect();
    assert_eq!(tools, ["bash", "read_image", "working_directory"]);
    assert_eq!(system(&requests[0]), "You are a software engineer. Use the shell to do what is asked.");
    assert_eq!(contexts(&requests[0]), [""; 0]);
    assert_eq!(stage.results().await?, ["UNKNOWN_TOOL"]);
    assert!(Arc::ptr_eq(&requests[0].tools, &requests[2].tools), "the preset was mounted twice");
    assert!(agents.switch_preset(stage.agent.id(), "standard").await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_result_must_fit_its_schema_and_the_model_may_try_again() -> Result<()> {
    let hand_in = |value| Reply::call("structured_output", serde_json::json!({"value": value}));
    let replies = [hand_in(serde_json::json!(["one"])), hand_in(serde_json::json!([1, 2])), Reply::say("plain")];
    let stage = Stage::new(replies, |builder| builder).await?;
    assert_eq!(stage.agent.ask_for::<Vec<u8>>("count").await?, [1, 2]);
    assert_eq!(stage.results().await?, ["INVALID_ARGS", "Result accepted."]);

    assert_eq!(stage.agent.ask("talk").await?, "plain");
    assert!(stage.model.requests()[2].tools.specs.iter().all(|tool| tool.name != "structured_output"));
    Ok(())
}

#[tokio::test]
async fn a_long_history_is_shared_between_steps_and_holds_up_no_other_agent() -> Result<()> {
    let (large, gate) = (fixed("large", || async { Ok("x".repeat(10_000).into()) }), Gate::new());
    let replies = std::iter::repeat_n(call("large"), 15).chain([Reply::say("long").held(&gate), Reply::say("short")]);
    let stage =
        Stage::new(replies, |builder| builder.tool(large).kernel(|kernel| kernel.arbiters(NonZeroUsize::MIN))).await?;
    stage.agent.prompt("go").await?;
    gate.holding(1).await;
    assert_eq!(stage.troupe.agent().create().await?.ask("meanwhile").await?, "short");
    gate.release();
    assert_eq!(stage.agent.reply().await?, "long");

    for pair in stage.model.requests()[..16].windows(2) {
        let mut common = pair[0].history.iter().zip(pair[1].history.iter());
        assert!(common.all(|(old, new)| Arc::ptr_eq(&old.message, &new.message)), "a step copied a message");
    }
    Ok(())
}
