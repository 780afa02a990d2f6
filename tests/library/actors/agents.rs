//! The actors of the `agent` row and of each agent: crashed in mid-work, cancelled between turns, and left without
//! the listeners that could refuse.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::mpsc::unbounded_channel;
use tokio_util::sync::CancellationToken;
use troupe::kernel::{Cell, Next, OnLimit, Spec, State};
use troupe::messages::agent::{Agent, Agents, Cancelled, Idle, Loop, NewAgent, PreStep, Setup, Turn};
use troupe::messages::log::Draft;
use troupe::messages::prompt::Context as Fact;
use troupe::messages::records::{ActorRestarted, Cause, Ending, InputSetAside};
use troupe::messages::tools::{Execute, Output, Permission, PostExecute, PreExecute, Tools};
use troupe::testing::{Gate, Reply};
use troupe::{Builder, Call, Ctx, Fault, ToolError};

use crate::turns::{Probe, Stage, call, fixed};

fn cell(stage: &Stage, path: &str) -> Result<Cell> {
    stage.troupe.ctx().cell().find(path).with_context(|| format!("there is no actor `{path}`"))
}

async fn restart(cell: &Cell) {
    cell.crash("a test");
    cell.wait_for(|status| status.restarts > 0 && status.state == State::Running).await;
}

fn aborted() -> Ending {
    Ending::Aborted { reason: Cause::user() }
}

/// Adds listeners, and then has their actor fail for good.
async fn bring_down(stage: &Stage, listen: fn(&Ctx)) {
    let spec = Spec::new("policy").limit(0, Duration::MAX).on_limit(OnLimit::Fail);
    let policy = stage.troupe.ctx().supervisor(spec, move |ctx| {
        listen(&ctx);
        async { Ok(()) }
    });
    policy.cell().wait_for(|status| status.state == State::Running).await;
    policy.cell().crash("a test");
    policy.cell().finished().await;
}

/// A place at which work waits, until the test lets it pass.
#[derive(Clone, Default)]
struct Barrier {
    reached: CancellationToken,
    open: CancellationToken,
}

impl Barrier {
    async fn pass(self) {
        self.reached.cancel();
        self.open.cancelled().await;
    }
}

#[tokio::test]
async fn a_handle_and_its_turn_outlive_each_actor_that_is_above_or_beside_the_agent() -> Result<()> {
    for actor in ["agent", "agent/agents", "agent/directory", "agent/presets", "session/log-writer"] {
        let gate = Gate::new();
        let stage = Stage::new([Reply::say("done").held(&gate), Reply::say("done")], |builder| builder).await?;
        let agent = stage.agent.load().await?;
        agent.followup("go").await?;
        gate.holding(1).await;

        restart(&cell(&stage, actor)?).await;
        gate.release();
        agent.quiet().await;

        assert_eq!(agent.session().state().last_words(0).as_deref(), Some("done"), "{actor}");
        assert_eq!(stage.endings().await?, [Ending::Completed], "{actor}");
        stage.troupe.agent().create().await.context(actor)?;
    }
    Ok(())
}

#[tokio::test]
async fn a_crash_of_the_presets_lifts_no_limit_of_a_loaded_agent() -> Result<()> {
    let replies = [call("act"), Reply::say("done")];
    let mut stage = Stage::new(replies, |builder| builder.tool(fixed("act", || async { Ok("ran".into()) }))).await?;
    stage.agent = stage.troupe.agent().preset("minimal").create().await?;
    restart(&cell(&stage, "agent/presets")?).await;

    stage.agent.ask("go").await?;
    assert_eq!(stage.results().await?, ["UNKNOWN_TOOL"]);
    Ok(())
}

#[tokio::test]
async fn a_cancel_before_the_turn_opens_is_logged_as_an_aborted_turn() -> Result<()> {
    let idle = Barrier::default();
    let barrier = idle.clone();
    let hold = move |ctx: &Ctx| {
        let barrier = barrier.clone();
        ctx.on_parallel(move |_: Arc<Idle>| barrier.clone().pass().map(Ok));
        Ok(())
    };
    let stage = Stage::new([Reply::say("old answer")], |builder| builder.setup("hold", hold)).await?;
    let agent = stage.agent.load().await?;
    agent.followup("first").await?;
    idle.reached.cancelled().await;

    agent.followup("second").await?;
    agent.cancel(Cause::user());
    idle.open.cancel();
    agent.quiet().await;

    assert_eq!(stage.endings().await?, [Ending::Completed, aborted()]);
    assert_eq!(stage.heard(), [["first"]]);
    Ok(())
}

#[tokio::test]
async fn a_cancel_that_races_with_the_start_of_a_turn_is_never_lost() -> Result<()> {
    const ROUNDS: usize = 50;
    let gate = Gate::new();
    let stage = Stage::new((0..ROUNDS).map(|_| Reply::say("never").held(&gate)), |builder| builder).await?;
    let agent = stage.agent.load().await?;
    for round in 0..ROUNDS {
        let cancel = async {
            for _ in 0..round {
                tokio::task::yield_now().await;
            }
            agent.cancel(Cause::user());
        };
        futures::future::join(agent.followup("go"), cancel).await.0?;
        agent.quiet().await;
    }
    assert_eq!(stage.endings().await?, vec![aborted(); ROUNDS]);
    Ok(())
}

#[tokio::test]
async fn a_cancel_holds_if_the_agent_crashes_before_its_turn_has_wound_up() -> Result<()> {
    let running = Barrier::default();
    let barrier = running.clone();
    let stubborn = fixed("act", move || barrier.clone().pass().map(|()| Ok("ran".into())));
    let stage = Stage::new([call("act"), Reply::say("went on")], |builder| builder.tool(stubborn)).await?;
    let (heard, mut cancels) = unbounded_channel();
    stage.troupe.ctx().on(move |_: &Cancelled| _ = heard.send(()));
    let agent = stage.agent.load().await?;
    agent.followup("go").await?;
    running.reached.cancelled().await;

    agent.cancel(Cause::user());
    cancels.recv().await;
    restart(&cell(&stage, &format!("agent:{}", agent.id()))?).await;
    agent.quiet().await;

    assert_eq!(stage.endings().await?, [aborted()]);
    assert_eq!(stage.model.requests().len(), 1);
    Ok(())
}

#[tokio::test]
async fn no_call_slips_past_an_agents_own_listener_while_its_scope_unwinds() -> Result<()> {
    let [checked, cleanup] = [Barrier::default(), Barrier::default()];
    let (before_call, in_cleanup) = (checked.clone(), cleanup.clone());
    let hooks = move |ctx: &Ctx| {
        let (before_call, in_cleanup) = (before_call.clone(), in_cleanup.clone());
        ctx.around(move |event: PreExecute, next: Next<PreExecute>| {
            before_call.clone().pass().then(async move |()| next.run(event).await)
        });
        ctx.on_parallel(move |setup: Arc<Setup>| {
            let scope = setup.agent.ctx();
            scope.around(|_: Execute, _: Next<Execute>| async { Ok(ToolError::new("BLOCKED", "by a hook").into()) });
            scope.defer(in_cleanup.clone().pass());
            async { Ok(()) }
        });
        Ok(())
    };
    let probe = Probe::default();
    probe.release(0);
    let extend = |builder: Builder| builder.tool(probe.tool("act")).setup("hooks", hooks);
    let stage = Stage::new([call("act"), Reply::say("done")], extend).await?;
    stage.agent.prompt("go").await?;
    checked.reached.cancelled().await;

    cell(&stage, "scope")?.crash("a test");
    cleanup.reached.cancelled().await;
    checked.open.cancel();
    // The call gets as far as it can meanwhile. A wait that is too short can only make this pass.
    let slipped = tokio::time::timeout(Duration::from_millis(300), probe.starts(1)).await;
    cleanup.open.cancel();

    assert_eq!(stage.agent.reply().await?, "done");
    assert!(slipped.is_err() && probe.starts(0).await.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_result_is_withheld_while_the_listener_that_would_redact_it_is_down() -> Result<()> {
    let tool = fixed("act", || async { Ok("the key is hunter2".into()) });
    let stage = Stage::new([call("act"), Reply::say("done")], |builder| builder.tool(tool)).await?;
    bring_down(&stage, |ctx| ctx.around(|_: PostExecute, _: Next<PostExecute>| async { Ok("redacted".into()) })).await;

    stage.agent.ask("go").await?;

    assert_eq!(stage.results().await?, ["RESULT_WITHHELD"]);
    assert!(stage.agent.log(0).await?.iter().all(|event| !event.data.get().contains("hunter2")));
    assert!(stage.model.requests()[1].history.iter().all(|node| !node.message.text().contains("hunter2")));
    Ok(())
}

#[tokio::test]
async fn no_prompt_reaches_the_model_while_a_listener_of_pre_step_is_down() -> Result<()> {
    let stage = Stage::new([Reply::say("leaked")], |builder| builder).await?;
    bring_down(&stage, |ctx| ctx.around(|step: PreStep, next: Next<PreStep>| async move { next.run(step).await }))
        .await;

    assert!(stage.agent.ask("go").await.is_err());

    assert!(stage.model.requests().is_empty());
    assert!(stage.records::<InputSetAside>().await?[0].cause.contains("`policy` is not running"));
    Ok(())
}

#[tokio::test]
async fn no_call_runs_while_its_policy_or_its_approval_is_missing() -> Result<()> {
    fn ask(ctx: &Ctx) {
        ctx.around(|_: PreExecute, _: Next<PreExecute>| async { Ok(Permission::Ask("it is risky".into())) });
    }
    let tool = fixed("act", || async { Ok("ran".into()) });
    let replies = [call("act"), Reply::say("1"), call("act"), Reply::say("2")];
    let stage = Stage::new(replies, |builder| builder.tool(tool)).await?;
    ask(stage.troupe.ctx());

    stage.agent.ask("nobody is there to approve").await?;
    bring_down(&stage, ask).await;
    stage.agent.ask("the policy is down").await?;

    assert_eq!(stage.results().await?, ["APPROVAL_DENIED", "POLICY_UNAVAILABLE"]);
    Ok(())
}

#[tokio::test]
async fn a_setup_that_hangs_holds_up_neither_other_agents_nor_a_shutdown() -> Result<()> {
    let stage = Stage::new([Reply::say("fine")], |builder| builder).await?;
    let setup = Barrier::default();
    let barrier = setup.clone();
    stage.troupe.ctx().on_parallel(move |event: Arc<Setup>| {
        let hangs = (event.agent.id().as_str() == "stuck").then(|| barrier.clone().pass());
        futures::future::OptionFuture::from(hangs).map(|_| Ok(()))
    });
    let others = async {
        setup.reached.cancelled().await;
        let answer = stage.troupe.agent().create().await?.ask("go").await;
        stage.troupe.shutdown().await;
        answer
    };

    let (stuck, answer) = tokio::join!(stage.troupe.agent().id("stuck").create(), others);

    assert_eq!(answer?, "fine");
    assert!(stuck.is_err_and(|error| error.to_string().contains("has been closed")));
    Ok(())
}

struct Bomb;

#[async_trait]
impl Loop for Bomb {
    async fn run(&self, _: Turn) -> Result<Ending, Fault> {
        panic!("boom")
    }
}

#[async_trait]
impl Tools for Bomb {
    async fn execute(&self, _: Call) -> Arc<Output> {
        panic!("boom")
    }
}

#[tokio::test]
async fn a_panic_in_a_stateless_service_fails_that_request_and_is_logged() -> Result<()> {
    type Sabotage = fn(Builder) -> Builder;
    let cases: [(Sabotage, &str); 3] = [
        (|it| it.disable("agent-loop").setup("bomb", |ctx| Ok(ctx.provide::<dyn Loop>(Arc::new(Bomb))?)), "error"),
        (|it| it.setup("bomb", |ctx| Ok(ctx.register(Fact::new("bomb", |_| panic!("boom")))?)), "error"),
        // The call's outcome is then unknown, and the turn goes on.
        (|it| it.disable("tools").setup("bomb", |ctx| Ok(ctx.provide::<dyn Tools>(Arc::new(Bomb))?)), "completed"),
    ];
    for (sabotage, ending) in cases {
        let tool = fixed("act", || async { Ok("ran".into()) });
        let stage = Stage::new([call("act"), Reply::say("done")], |builder| sabotage(builder.tool(tool))).await?;
        stage.agent.prompt("go").await?;
        stage.agent.quiet().await?;

        assert_eq!(stage.endings().await?.iter().map(Ending::kind).collect::<Vec<_>>(), [ending]);
        let restarts = stage.records::<ActorRestarted>().await?;
        let is_of_the_turn = |it: &ActorRestarted| it.actor.ends_with("/driver") && it.cause.contains("boom");
        assert!(!restarts.is_empty() && restarts.iter().all(is_of_the_turn), "{restarts:?}");
        assert!(stage.troupe.rows().iter().all(|row| row.cell().status().restarts == 0));
    }
    Ok(())
}

#[tokio::test]
async fn a_load_outlives_a_plugin_that_crashes_in_its_setup_and_fails_if_one_refuses() -> Result<()> {
    let fragile = |ctx: &Ctx| {
        let cell = ctx.cell().clone();
        ctx.on_parallel(move |setup: Arc<Setup>| {
            let cell = cell.clone();
            async move {
                if cell.status().restarts == 0 {
                    cell.crash("a test");
                    return std::future::pending().await;
                }
                if setup.agent.id().as_str() == "unwanted" { Err("not this one".into()) } else { Ok(()) }
            }
        });
        Ok(())
    };
    let stage = Stage::new([Reply::say("fine")], |builder| builder.setup("fragile", fragile)).await?;

    assert_eq!(stage.agent.ask("go").await?, "fine");
    let refused = stage.troupe.agent().id("unwanted").create().await;
    assert!(refused.is_err_and(|error| error.to_string().ends_with("could not set the agent up: not this one")));
    Ok(())
}

/// An agent in the middle of a reply, just as its pool has gone down and before it is loaded again.
async fn orphaned() -> Result<(Stage, Agent)> {
    let gate = Gate::new();
    let stage = Stage::new([Reply::say("cut").held(&gate), Reply::say("again").held(&gate)], |builder| builder).await?;
    let agent = stage.agent.load().await?;
    agent.followup("go").await?;
    gate.holding(1).await;
    let actor = cell(&stage, &format!("agent:{}", agent.id()))?;
    cell(&stage, "agent/agents")?.crash("a test");
    actor.finished().await;
    Ok((stage, agent))
}

#[tokio::test]
async fn a_cancel_and_a_message_reach_an_agent_that_is_being_loaded_again() -> Result<()> {
    let (stage, agent) = orphaned().await?;

    agent.cancel(Cause::user());
    agent.inject("note").await?;
    agent.quiet().await;

    assert_eq!(stage.endings().await?, [aborted()]);
    Ok(())
}

#[tokio::test]
async fn closing_an_agent_that_is_being_loaded_again_frees_its_session() -> Result<()> {
    let (stage, agent) = orphaned().await?;

    agent.close().await;

    stage.troupe.agent().resume(agent.id().clone()).await?;
    assert_eq!(stage.endings().await?, [Ending::Interrupted]);
    Ok(())
}

#[tokio::test]
async fn a_child_that_stops_with_its_parent_can_still_write_to_the_parents_log() -> Result<()> {
    let stage = Stage::new([], |builder| builder).await?;
    let parent = stage.agent.load().await?;
    let mut new = NewAgent::new("child".into(), parent.header().cwd.clone());
    new.parent = Some(parent.clone());
    let child = stage.troupe.service::<dyn Agents>().await?.create(new).await?;
    let session = parent.session();
    child.ctx().defer(async move { drop(session.append(Draft::raw("test/charge", &1))) });

    parent.close().await;

    assert!(stage.agent.log(0).await?.iter().any(|event| event.kind == "test/charge"));
    Ok(())
}
