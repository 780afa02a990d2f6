//! The `llm` service in process: the log invariant, adapters that misbehave, and the scheduler.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt, poll, stream};
use troupe::kernel::{Cell, Next};
use troupe::messages::agent::Agent;
use troupe::messages::content::Node;
use troupe::messages::llm::{Adapter, CallConfig, Chunk, Chunks, Llm, Purpose, Request};
use troupe::testing::{Gate, Reply, ScriptedModel};
use troupe::{Builder, Troupe};

use crate::support::Scratch;

const ONE_AT_A_TIME: &str = "- {id: llm, config: {limits: {scripted: {maxConcurrent: 1}}}}";

fn with_model(scratch: &Scratch, model: &ScriptedModel) -> Builder {
    scratch.builder().plugin(model.clone()).model(ScriptedModel::MODEL)
}

/// A side request that has been polled once, so it is open or in the scheduler's queue.
async fn begin(troupe: &Troupe, agent: Option<&Agent>, text: &str) -> Result<Chunks> {
    let history = Arc::new(vec![Node::new(0, Arc::new(text.into()))]);
    let mut request = Request::new(Purpose::Side, CallConfig::new("scripted", "model"), history);
    request.agent = agent.cloned();
    let chunks = troupe.service::<dyn Llm>().await?.stream(troupe.ctx(), request).await;
    let mut chunks = Box::pin(chunks.map_err(anyhow::Error::from_boxed)?.peekable());
    let _ = poll!(chunks.as_mut().peek());
    Ok(chunks)
}

async fn finish_all(streams: Vec<Chunks>) {
    for reply in futures::future::join_all(streams.into_iter().map(StreamExt::collect::<Vec<_>>)).await {
        assert!(matches!(reply.last(), Some(Ok(Chunk::Finish { .. }))), "{reply:?}");
    }
}

fn asked(model: &ScriptedModel) -> Vec<String> {
    model.requests().iter().map(|request| request.history[0].message.text()).collect()
}

fn find(cell: &Cell, name: &str) -> Option<Cell> {
    (cell.name() == name).then(|| cell.clone()).or_else(|| cell.children().iter().find_map(|child| find(child, name)))
}

fn scheduler(troupe: &Troupe) -> Result<Cell> {
    find(troupe.ctx().cell(), "scheduler:scripted:model").context("no scheduler in the tree")
}

#[tokio::test]
async fn a_request_that_the_log_does_not_explain_is_refused() -> Result<()> {
    let (scratch, model) = (Scratch::new(), ScriptedModel::new([Reply::say("hi")]).recording());
    let smuggler = with_model(&scratch, &model).setup("smuggler", |ctx| {
        ctx.around(|mut request: Request, next: Next<Request>| async move {
            Arc::make_mut(&mut request.history).push(Node::new(0, Arc::new("psst".into())));
            next.run(request).await
        });
        Ok(())
    });
    let troupe = smuggler.start().await?;

    let error = troupe.agent().create().await?.ask("hello").await.unwrap_err();

    assert!(error.to_string().contains("UNLOGGED_REQUEST"), "{error}");
    assert!(model.requests().is_empty());
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn an_adapter_that_panics_or_stops_short_fails_only_that_attempt() -> Result<()> {
    #[derive(Clone, Default)]
    struct Flaky(Arc<AtomicUsize>);

    impl Adapter for Flaky {
        fn stream(&self, request: Request) -> Chunks {
            match self.0.fetch_add(1, Ordering::Relaxed) {
                0 => panic!("in the adapter"),
                1 => stream::poll_fn(|_| panic!("in its stream")).boxed(),
                2 => stream::empty().boxed(),
                _ => ScriptedModel::new([Reply::say("héllo wörld").chunks(4)]).stream(request),
            }
        }
    }

    let scratch = Scratch::new();
    let prompt_retries = "- {id: llm-retry, config: {retryPolicy: {backoff: {initialDelayMs: 1}}}}";
    let builder = scratch.builder().adapter("flaky", Flaky::default()).model("flaky/m");
    let troupe = builder.patch(prompt_retries).start().await?;
    let agent = troupe.agent().create().await?;

    assert_eq!(agent.ask("hello").await?, "héllo wörld");

    let log = agent.log(0).await?;
    let count = |kind: &str, text: &str| {
        log.iter().filter(|event| event.kind == kind && event.data.get().contains(text)).count()
    };
    assert_eq!([count("llm/retry", "CRASHED"), count("llm/retry", "STREAM_CLOSED")], [2, 1]);
    assert_eq!([count("assistant/chunk", "text-delta"), count("actor/restarted", "")], [4, 0]);
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn one_trees_backlog_does_not_starve_another() -> Result<()> {
    let (scratch, model) = (Scratch::new(), ScriptedModel::from_fn(|_| Reply::say("ok")).recording());
    let troupe = with_model(&scratch, &model).patch(ONE_AT_A_TIME).start().await?;
    let (swarm, person) = (troupe.agent().create().await?.load().await?, troupe.agent().create().await?.load().await?);

    let mut streams = Vec::new();
    for _ in 0..50 {
        streams.push(begin(&troupe, Some(&swarm), "swarm").await?);
    }
    streams.push(begin(&troupe, Some(&person), "person").await?);
    // The actor has no event for having read its mail.
    let scheduler = scheduler(&troupe)?;
    while scheduler.tree().mailbox > 0 {
        tokio::task::yield_now().await;
    }
    finish_all(streams).await;

    assert_eq!(asked(&model).iter().position(|who| who == "person"), Some(2));
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_crashed_scheduler_loses_no_request_and_keeps_its_limit() -> Result<()> {
    let (scratch, gate) = (Scratch::new(), Gate::new());
    let (held, most_open) = (gate.clone(), Arc::new(AtomicUsize::new(0)));
    let peak = most_open.clone();
    let model = ScriptedModel::from_fn(move |_| {
        peak.fetch_max(held.held() + 1, Ordering::Relaxed);
        Reply::say("ok").held(&held)
    });
    let troupe = with_model(&scratch, &model).patch(ONE_AT_A_TIME).start().await?;
    let first = tokio::spawn(finish_all(vec![begin(&troupe, None, "first").await?]));
    gate.holding(1).await;
    let cancelled = begin(&troupe, None, "cancelled").await?;
    let rest = tokio::spawn(finish_all(vec![begin(&troupe, None, "a").await?, begin(&troupe, None, "b").await?]));

    let scheduler = scheduler(&troupe)?;
    for restarts in 1..=3 {
        scheduler.crash("on purpose");
        scheduler
            .wait_for(|status| status.restarts == restarts && status.state == troupe::kernel::State::Running)
            .await;
    }
    drop(cancelled);
    gate.release();

    first.await?;
    rest.await?;
    assert_eq!(most_open.load(Ordering::Relaxed), 1);
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_turn_goes_on_when_the_service_restarts_under_it() -> Result<()> {
    let (scratch, gate) = (Scratch::new(), Gate::new());
    let model = ScriptedModel::new([Reply::say("first").held(&gate), Reply::say("second")]);
    let troupe = with_model(&scratch, &model).patch(ONE_AT_A_TIME).start().await?;
    let (open, queued) = (troupe.agent().create().await?, troupe.agent().create().await?);
    open.prompt("one").await?;
    gate.holding(1).await;
    queued.prompt("two").await?;

    find(troupe.ctx().cell(), "llm").context("no llm row")?.crash("on purpose");

    assert_eq!(queued.reply().await?, "second");
    gate.release();
    assert_eq!(open.reply().await?, "first");
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_budgeted_agent_sends_nothing_while_budgets_are_not_kept() -> Result<()> {
    let (scratch, model) = (Scratch::new(), ScriptedModel::from_fn(|_| Reply::say("ok")).recording());
    let troupe = with_model(&scratch, &model).start().await?;
    let budgeted = troupe.agent().max_steps(5).create().await?.load().await?;
    let free = troupe.agent().create().await?.load().await?;
    troupe.rows().iter().find(|row| row.cell().name() == "budget").context("no budget row")?.unload().await;

    assert!(begin(&troupe, Some(&budgeted), "budgeted").now_or_never().is_none());
    finish_all(vec![begin(&troupe, Some(&free), "free").await?]).await;

    assert_eq!(asked(&model), ["free"]);
    troupe.shutdown().await;
    Ok(())
}
