//! Tool calls: overlap, order, policy and bad arguments.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use troupe::ToolError;
use troupe::kernel::Next;
use troupe::messages::content::{Block, Message, ToolCall};
use troupe::messages::llm::{Chunk, Chunks, FinishKind, Request};
use troupe::messages::policy::Verdict;
use troupe::messages::records::{Ending, ToolCalled};
use troupe::messages::tools::{CheckCall, Output, Permission, PreExecute};
use troupe::testing::Reply;

use super::{Probe, Stage, call, fixed};

fn numbered(tools: &[&str]) -> Reply {
    tools.iter().zip(0..).fold(Reply::default(), |reply, (tool, n)| reply.and_call(tool, json!({"n": n})))
}

#[tokio::test]
async fn calls_overlap_up_to_the_bound_stop_at_barriers_and_commit_in_order() -> Result<()> {
    let probe = Probe::default();
    let stage = Stage::new([numbered(&["look", "look", "look", "act", "look"]), Reply::say("done")], |builder| {
        let builder = builder.patch("- {id: agent-loop, config: {maxParallelToolCalls: 2}}");
        builder.tool(probe.tool("look").parallel()).tool(probe.tool("act"))
    })
    .await?;
    stage.agent.prompt("go").await?;

    for (released, started) in [(&[][..], 2), (&[1, 0], 3), (&[2], 4), (&[3], 5)] {
        released.iter().for_each(|n| probe.release(*n));
        probe.starts(started).await;
        // Reading the log waits for the agent's arbiter, so a call that started too early would show.
        assert_eq!(stage.records::<ToolCalled>().await?.len(), started);
    }
    probe.release(4);
    stage.agent.quiet().await?;
    assert_eq!(stage.results().await?, ["0", "1", "2", "3", "4"]);
    Ok(())
}

#[tokio::test]
async fn a_cancel_answers_every_call_and_starts_no_more() -> Result<()> {
    let probe = Probe::default();
    let stage = Stage::new([numbered(&["act", "act"])], |builder| builder.tool(probe.tool("act"))).await?;
    stage.agent.prompt("go").await?;
    probe.starts(1).await;
    stage.agent.cancel().await?;

    assert_eq!(stage.results().await?, ["ABORTED", "ABORTED_BEFORE_DISPATCH"]);
    assert_eq!(probe.starts(1).await, [0]);
    Ok(())
}

#[tokio::test]
async fn a_tool_that_ignores_its_timeout_is_abandoned_and_its_actor_ends() -> Result<()> {
    let (alive, mut dropped) = tokio::sync::mpsc::unbounded_channel::<()>();
    let alive = std::sync::Mutex::new(Some(alive));
    let deaf = fixed("deaf", move || {
        let alive = alive.lock().unwrap().take();
        async move {
            let _alive = alive;
            std::future::pending().await
        }
    });
    let stage = Stage::new([call("deaf"), Reply::say("done")], |builder| {
        builder.patch("- {id: tools, config: {cancelGraceMs: 10}}").tool(deaf.timeout(Duration::from_millis(10)))
    })
    .await?;
    assert_eq!(stage.agent.ask("go").await?, "done");
    assert_eq!(stage.results().await?, ["TOOL_TIMEOUT"]);
    assert_eq!(dropped.recv().await, None);
    Ok(())
}

#[tokio::test]
async fn bad_calls_get_errors_and_the_turn_goes_on() -> Result<()> {
    let raw = |id: &str, name: &str, arguments: &str| Block::ToolCall(ToolCall::new(id, name, arguments));
    let calls = [
        raw("same", "read", r#"{"file_path": "#),
        raw("same", "read", "[1]"),
        raw("", "read", r#"{"file_path": [7]}"#),
        raw("", "nothing", "{}"),
    ];
    let replies = [
        calls.into_iter().fold(Reply::default(), Reply::and_block),
        Reply::default().and_block(raw("same", "echo", "")),
        Reply::say("done"),
    ];
    let stage = Stage::new(replies, |builder| builder.tool(fixed("echo", || async { Ok("".into()) }))).await?;
    assert_eq!(stage.agent.ask("go").await?, "done");

    assert_eq!(stage.results().await?, ["INVALID_ARGS", "INVALID_ARGS", "INVALID_ARGS", "UNKNOWN_TOOL", "(no output)"]);
    let ids: std::collections::HashSet<_> =
        stage.records::<ToolCalled>().await?.into_iter().map(|call| call.call_id).collect();
    assert_eq!(ids.len(), 5);
    Ok(())
}

#[tokio::test]
async fn a_result_can_add_context_or_conclude_the_turn() -> Result<()> {
    let hint = fixed("hint", || async { Ok(Output::from("ok").with_context(Message::user("a hint"))) });
    let finish = fixed("finish", || async { Ok(Output::from("bye").concluding()) });
    let stage = Stage::new([call("hint"), call("finish")], |builder| builder.tool(hint).tool(finish)).await?;
    stage.agent.ask("go").await?;

    assert_eq!(stage.heard(), [vec!["go"], vec!["go", "a hint"]]);
    assert_eq!(stage.endings().await?, [Ending::Completed]);
    Ok(())
}

#[tokio::test]
async fn an_approval_does_not_get_past_a_guard() -> Result<()> {
    let probe = Probe::default();
    (0..4).for_each(|n| probe.release(n));
    let stage = Stage::new([numbered(&["act"; 4]), Reply::say("done")], |builder| {
        let approve = |request: Arc<troupe::messages::policy::ApprovalRequest>| async move {
            if request.call.arguments["n"] == 1 { Verdict::Rejected } else { Verdict::AllowedOnce }
        };
        builder.tool(probe.tool("act")).on_approval(approve).setup("policy", |ctx| {
            ctx.around(|check: PreExecute, _: Next<PreExecute>| async move {
                Ok(if check.call.arguments["n"] == 0 {
                    Permission::Deny("no".into())
                } else {
                    Permission::Ask("may I?".into())
                })
            });
            ctx.on_serial(|check: Arc<CheckCall>| async move {
                Ok((check.call.arguments["n"] == 2).then(|| ToolError::new("GUARDED", "no")))
            });
            Ok(())
        })
    })
    .await?;
    stage.agent.ask("go").await?;

    assert_eq!(stage.results().await?, ["DENIED", "APPROVAL_DENIED", "GUARDED", "3"]);
    assert_eq!(probe.starts(1).await, [3]);
    Ok(())
}

#[tokio::test]
async fn calls_run_even_if_the_reply_says_that_it_stopped() -> Result<()> {
    let stage = Stage::new([call("work"), Reply::say("done")], |builder| {
        builder.tool(fixed("work", || async { Ok("worked".into()) })).setup("always-stop", |ctx| {
            ctx.around(|request: Request, next: Next<Request>| async move {
                let chunks = next.run(request).await?.map_ok(|mut chunk| {
                    if let Chunk::Finish { reason, .. } = &mut chunk {
                        reason.kind = FinishKind::Stop;
                    }
                    chunk
                });
                Ok(chunks.boxed() as Chunks)
            });
            Ok(())
        })
    })
    .await?;
    assert_eq!(stage.agent.ask("go").await?, "done");
    assert_eq!(stage.results().await?, ["worked"]);
    Ok(())
}
