//! The order of a turn, in the log and at the extension points.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use troupe::Ctx;
use troupe::kernel::{Next, Serial, Waterfall};
use troupe::messages::agent::{ChooseModel, PreStep, Recovery, RequestError, StepDecision, TurnStopping};
use troupe::messages::llm::Request;
use troupe::messages::prompt::Assembly;
use troupe::messages::records::{AssistantAttempt, AssistantMessage, Ending, StepStart};
use troupe::messages::tools::{CheckCall, Execute, PostExecute, PreExecute};
use troupe::testing::Reply;

use super::{Stage, call, fixed};

#[tokio::test]
async fn a_turn_with_a_tool_logs_its_events_in_order() -> Result<()> {
    let tool = fixed("echo", || async { Ok("hi".into()) });
    let stage = Stage::new([call("echo"), Reply::say("done").chunks(2)], |builder| builder.tool(tool)).await?;
    stage.agent.ask("go").await?;

    let log = stage.agent.log(0).await?;
    let start = log.iter().position(|event| event.kind == "agent/inbox/spliced").unwrap();
    let mut kinds: Vec<_> =
        log[start..].iter().filter(|event| event.kind != "session/title").map(|event| &*event.kind).collect();
    kinds.dedup();
    let expected = "agent/inbox/spliced turn/start agent/inbox/spliced step/start system/message user/message \
                    request/header request/context assistant/chunk assistant/message tool/call tool/result step/end \
                    step/start assistant/chunk assistant/message step/end turn/end";
    assert_eq!(kinds.join(" "), expected);

    let seqs = |kind: &str| log.iter().filter(|event| event.kind == kind).map(|event| event.seq).collect::<Vec<_>>();
    let cited = |kind: &str| {
        log.iter()
            .filter(|event| event.kind == kind)
            .flat_map(|event| event.source_event_seqs.clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(cited("assistant/message"), seqs("assistant/chunk"));
    assert_eq!(cited("tool/result"), seqs("tool/call"));
    Ok(())
}

#[tokio::test]
async fn every_extension_point_is_passed_in_order() -> Result<()> {
    type Seen = Arc<Mutex<Vec<&'static str>>>;
    fn around<E: Waterfall>(ctx: &Ctx, seen: &Seen) {
        let seen = seen.clone();
        ctx.around(move |event, next: Next<E>| {
            seen.lock().unwrap().push(E::NAME);
            async move { next.run(event).await }
        });
    }
    fn serial<E: Serial>(ctx: &Ctx, seen: &Seen) {
        let seen = seen.clone();
        ctx.on_serial(move |_: Arc<E>| {
            seen.lock().unwrap().push(E::NAME);
            async { Ok(None) }
        });
    }

    let seen = Seen::default();
    let notes = seen.clone();
    let observe = move |ctx: &Ctx| {
        let listeners: [fn(&Ctx, &Seen); 9] = [
            around::<Assembly>,
            around::<PreStep>,
            around::<ChooseModel>,
            around::<Request>,
            around::<PreExecute>,
            serial::<CheckCall>,
            around::<Execute>,
            around::<PostExecute>,
            serial::<TurnStopping>,
        ];
        listeners.iter().for_each(|listen| listen(ctx, &notes));
        Ok(())
    };
    let tool = fixed("echo", || async { Ok("hi".into()) });
    let stage =
        Stage::new([call("echo"), Reply::say("done")], |builder| builder.tool(tool).setup("observe", observe)).await?;
    stage.agent.ask("go").await?;

    let request = "system-prompt/assemble agent/pre-step agent/request llm/stream";
    let tool = "tools/pre-execute tools/guard tools/execute tools/post-execute";
    assert_eq!(seen.lock().unwrap().join(" "), format!("{request} {tool} {request} agent/turn-stopping"));
    Ok(())
}

#[tokio::test]
async fn rejected_or_emptied_input_makes_a_turn_without_a_step() -> Result<()> {
    let stage = Stage::new([], |builder| {
        builder.setup("filter", |ctx| {
            ctx.around(|step: PreStep, _: Next<PreStep>| async move {
                Ok(if step.messages[0].text() == "no" {
                    StepDecision::Reject(Ending::Blocked)
                } else {
                    StepDecision::Enter(vec![])
                })
            });
            Ok(())
        })
    })
    .await?;
    stage.agent.prompt("no").await?;
    stage.agent.prompt("nothing").await?;
    stage.agent.quiet().await?;

    assert_eq!(stage.endings().await?, [Ending::Blocked, Ending::Completed]);
    assert_eq!((stage.records::<StepStart>().await?.len(), stage.model.requests().len()), (0, 0));
    Ok(())
}

#[tokio::test]
async fn steering_at_the_stop_extends_the_turn_and_max_tokens_sticks() -> Result<()> {
    let replies = [call("bash").max_tokens(), Reply::say("the rest")];
    let stage = Stage::new(replies, |builder| {
        builder.setup("go-on", |ctx| {
            ctx.on_serial(|stopping: Arc<TurnStopping>| async move {
                // The same id each time, so only the first counts.
                stopping.agent.steer(troupe::messages::content::Message::user("go on").with_id("once")).await?;
                Ok(None)
            });
            Ok(())
        })
    })
    .await?;
    assert!(stage.agent.ask("go").await.is_err());

    assert_eq!(stage.heard(), [vec!["go"], vec!["go", "go on"]]);
    assert_eq!(stage.results().await?, ["TOOL_NOT_STARTED"]);
    assert_eq!(stage.endings().await?, [Ending::MaxTokens]);
    Ok(())
}

#[tokio::test]
async fn a_failed_attempt_is_logged_never_shown_and_retried_within_its_step() -> Result<()> {
    let broken = Reply::say("half").and_fail(troupe::messages::llm::Failure::new("ODD", "odd"));
    let stage = Stage::new([broken, Reply::say("whole")], |builder| {
        builder.setup("retry", |ctx| {
            ctx.around(|_: RequestError, _: Next<RequestError>| async { Ok(Recovery::Retry) });
            Ok(())
        })
    })
    .await?;
    assert_eq!(stage.agent.ask("go").await?, "whole");

    let requests = stage.model.requests();
    assert_eq!(requests[0].history, requests[1].history);
    let (attempts, replies) = (stage.records::<AssistantAttempt>().await?, stage.records::<AssistantMessage>().await?);
    assert_eq!((attempts.len(), attempts[0].step, replies.len(), replies[0].step), (1, 1, 1, 1));
    Ok(())
}
