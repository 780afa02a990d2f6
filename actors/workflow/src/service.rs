//! The workflow engine as a plugin: its limits, and the runs that no tool call waits for.

use std::collections::HashSet;
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Cell, Ctx, Fault, OnLimit, Plugin, Restart, Service, Spec, describe};
use troupe_messages::agent::{Agent, AgentError, Cancelled, Reason, Setup};
use troupe_messages::content::{Message, Source};
use troupe_messages::ids::RunId;
use troupe_messages::llm::Failure;
use troupe_messages::log::{Event, now};
use troupe_messages::workflow::{Report, RunEnd, RunStart, StopReason, Workflow, Workflows, notice_id};

use crate::engine::Limits;
use crate::journal::{self, Journal};
use crate::{child, render, run};

const MAX_SCRIPT_BYTES: usize = 4 << 20;
const MAX_ARGS_BYTES: usize = 16 << 20;
const MAX_NAME_CHARS: usize = 200;
/// Each has a thread and a heap, so a session may not start them without end.
const MAX_OPEN_RUNS: usize = 32;
/// How often a run's actor may restart within a minute before the run ends with the cause.
const RESTARTS: u32 = 5;

const SHIPPED: [(&str, &str); 3] = [
    ("best-of-n", include_str!("../scripts/best-of-n.js")),
    ("fix-tests", include_str!("../scripts/fix-tests.js")),
    ("review-files", include_str!("../scripts/review-files.js")),
];

/// Runs workflow scripts on QuickJS.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct Settings {
    /// The subagent provider: `spawn` starts children empty, `fork` with the parent's turns.
    pub(crate) provider: String,
    /// How many of a run's agents may work at once. 0 stands for 64.
    max_concurrent_agents: u16,
    /// How many agents a run may start.
    max_total_agents: NonZeroUsize,
    /// How many items `parallel` and `pipeline` take.
    max_items_per_call: NonZeroUsize,
    /// CPU time that a script may use before it next waits.
    sync_timeout_ms: NonZeroU64,
    /// CPU time that a script may use in all.
    cpu_limit_ms: NonZeroU64,
    /// Memory that a script may hold, in MiB.
    memory_limit_mb: NonZeroUsize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            provider: "spawn".to_owned(),
            max_concurrent_agents: 0,
            max_total_agents: const { NonZeroUsize::new(1000).unwrap() },
            max_items_per_call: const { NonZeroUsize::new(4096).unwrap() },
            sync_timeout_ms: const { NonZeroU64::new(5000).unwrap() },
            cpu_limit_ms: const { NonZeroU64::new(60_000).unwrap() },
            memory_limit_mb: const { NonZeroUsize::new(256).unwrap() },
        }
    }
}

impl Settings {
    pub(crate) fn concurrency(&self) -> usize {
        if self.max_concurrent_agents == 0 { 64 } else { self.max_concurrent_agents.into() }
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits {
            step_cpu: Duration::from_millis(self.sync_timeout_ms.get()),
            total_cpu: Duration::from_millis(self.cpu_limit_ms.get()),
            memory_mb: self.memory_limit_mb.get(),
            agents: self.max_total_agents.get(),
            items: self.max_items_per_call.get(),
        }
    }
}

impl Plugin for Settings {
    const NAME: &'static str = "workflow-ptc";

    // It injects nothing, and runs belong to their agents, so they outlive any plugin's restart.
    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let runner = Runner(Arc::new(self));
        ctx.provide(Arc::new(runner.clone()))?;
        ctx.provide::<dyn Workflows>(Arc::new(runner.clone()))?;
        ctx.on_parallel(move |setup: Arc<Setup>| runner.clone().recover(setup));
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) struct Runner(pub(crate) Arc<Settings>);

impl Service for Runner {
    const KEY: &'static str = "workflowRunner";
}

#[async_trait]
impl Workflows for Runner {
    async fn start(&self, agent: &Agent, workflow: Workflow) -> Result<RunId, AgentError> {
        let start = admit(agent, workflow).map_err(AgentError::Refused)?;
        let id = start.run_id.clone();
        // Queued first and awaited last, so that a caller who hangs up leaves no run without an actor.
        let stored = agent.session().commit(start.clone());
        self.launch(agent, start, CancellationToken::new());
        stored.await?;
        Ok(id)
    }

    fn shipped(&self) -> Vec<Workflow> {
        SHIPPED.iter().map(|(name, script)| Workflow::new(*name, *script)).collect()
    }
}

/// Checks a workflow, and gives it an id.
pub(crate) fn admit(agent: &Agent, workflow: Workflow) -> Result<RunStart, String> {
    let Workflow { name, script, args, .. } = &workflow;
    if name.trim().is_empty() || name.chars().count() > MAX_NAME_CHARS || name.contains(char::is_control) {
        return Err(format!("a workflow needs a name of 1 to {MAX_NAME_CHARS} characters, on one line"));
    }
    if script.trim_start_matches('\u{feff}').trim().is_empty() {
        return Err("the script is empty; write the body of an async function, such as `return agent('hi')`".into());
    }
    journal::check_depth(args).map_err(|reason| format!("args: {reason}"))?;
    if script.len() > MAX_SCRIPT_BYTES || args.to_string().len() > MAX_ARGS_BYTES {
        let (script, args) = (MAX_SCRIPT_BYTES >> 20, MAX_ARGS_BYTES >> 20);
        return Err(format!(
            "a script may be {script} MiB and its args {args} MiB; let agents read large data from files"
        ));
    }
    let session = agent.session();
    let state = session.state();
    let own = |events: &[Event]| events.len() - events.partition_point(|event| event.seq < state.own_from);
    if own(state.events::<RunStart>()) >= own(state.events::<RunEnd>()) + MAX_OPEN_RUNS {
        return Err(format!("this session has {MAX_OPEN_RUNS} workflow runs under way; wait for one to end"));
    }
    Ok(RunStart::new(RunId::random(), workflow, now()))
}

impl Runner {
    /// Runs `start` in an actor of the agent's scope, which keeps the agent busy.
    pub(crate) fn launch(&self, agent: &Agent, start: RunStart, cancel: CancellationToken) -> Cell {
        let (owner, stop) = (agent.id().clone(), cancel.clone());
        let (settings, parent, busy) = (self.0.clone(), agent.clone(), agent.busy());
        let name = Spec::new(format!("workflow:{}", start.run_id)).restart(Restart::Temporary);
        let keeper = agent.ctx().supervisor(name, |_| async { Ok(()) });
        // Heard above the run's actor, so that a cancel is not lost while that starts or restarts.
        keeper.on(move |cancelled: &Cancelled| {
            if *cancelled.agent.id() == owner {
                stop.cancel();
            }
        });
        let spec = Spec::new("run").limit(RESTARTS, Duration::from_secs(60)).on_limit(OnLimit::Fail);
        let (run, runner, same_cancel) = (start.clone(), self.clone(), cancel.clone());
        let cell = keeper.task(spec, move |ctx| {
            let (agent, start, settings, cancel) = (parent.clone(), run.clone(), settings.clone(), cancel.clone());
            async move { run::live(&ctx, &agent, start, &settings, &cancel).await.map(drop) }
        });
        let (agent, actor) = (agent.clone(), cell.clone());
        agent.ctx().detach(async move {
            let _busy = busy;
            let status = actor.finished().await;
            keeper.cell().request_stop();
            if keeper.cell().status().fault.is_some() {
                return drop(runner.launch(&agent, start, same_cancel));
            }
            let crash = status.fault.filter(|_| status.state == troupe_kernel::State::Failed);
            let failure =
                crash.map(|cause| Failure::new("WORKFLOW_CRASHED", format!("the run kept crashing: {cause}")));
            if let Err(fault) = conclude(&agent, &start, failure).await {
                tracing::warn!("cannot report the end of workflow {}: {}", start.run_id, describe(&*fault));
            }
        });
        cell
    }

    /// Deals with the runs that an earlier life of the agent left unfinished.
    async fn recover(self, setup: Arc<Setup>) -> Result<(), Fault> {
        let (agent, session) = (&setup.agent, setup.agent.session());
        let mut unfinished = Vec::new();
        {
            let state = session.state();
            let ended: HashSet<RunId> = state.own().map(|RunEnd(report)| report.run_id).collect();
            for start in state.own::<RunStart>() {
                let mut unanswered = state.open.iter().flat_map(|turn| &turn.unanswered);
                let awaited = unanswered.any(|owed| Some(&owed.call.id) == start.call_id.as_ref());
                let paused = || Report::of(&state, &start.run_id).is_some();
                if ended.contains(&start.run_id) {
                    if start.background && !state.seen.contains(&notice_id(&start.run_id)) {
                        unfinished.push((start, Next::Report));
                    }
                } else if awaited && !start.background {
                    // The loop repeats the call, and the call continues the run.
                } else if start.call_id.is_some() && !start.background && !paused() {
                    unfinished.push((start, Next::Abandon));
                } else {
                    unfinished.push((start, Next::Continue));
                }
            }
        }
        for (mut start, next) in unfinished {
            match next {
                Next::Abandon => {
                    let failure = Failure::new("INTERRUPTED", "the call that awaited the run was closed without it");
                    conclude(agent, &start, Some(failure)).await?;
                }
                _ if setup.reason == Reason::Repaired => {}
                Next::Report | Next::Continue => {
                    // A paused run's call has been answered, so its result can only come as a notice.
                    start.background = start.call_id.is_some();
                    self.launch(agent, start, CancellationToken::new());
                }
            }
        }
        Ok(())
    }
}

enum Next {
    Continue,
    /// It ended, but the model was not told.
    Report,
    Abandon,
}

/// Ends a run with `failure` if there is one, and tells the model the result of a background run.
pub(crate) async fn conclude(agent: &Agent, start: &RunStart, failure: Option<Failure>) -> Result<(), Fault> {
    let session = agent.session();
    if let Some(failure) = failure {
        let mut report = Report::new(start.run_id.clone(), start.workflow.name.clone(), StopReason::Error);
        report.error = Some(failure);
        let journal = Journal::read(&session.state(), &start.run_id);
        child::dismiss(agent, &start.run_id, &journal.attempts);
        session.commit(RunEnd(report)).await?;
    }
    let report = Report::of(&session.state(), &start.run_id);
    let Some(report) = report.filter(|report| start.background && report.stop_reason != StopReason::Budget) else {
        return Ok(());
    };
    let source = Source::new("tool-workflow").with("runId", start.run_id.as_str());
    let text = format!("Background {}", render(&report, crate::tool::DEFAULT_RESULT_CHARS));
    let notice = Message::notice(source, text).with_id(notice_id(&start.run_id));
    // Whoever cancelled the run does not want a new turn about it.
    match report.stop_reason {
        StopReason::Cancelled => agent.inject(notice).await?,
        _ => agent.steer(notice).await?,
    };
    Ok(())
}
