//! One task from the command line, or the rest of one that was cut short.

mod arguments;
mod board;
mod console;
mod open;
mod progress;
mod task;
mod verdict;
mod workflow;

use std::sync::Arc;

use async_trait::async_trait;
use clap::Parser;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, describe};
use troupe_messages::agent::{Agent, Agents};
use troupe_messages::frontend::{Stop, run_app, signalled};
use troupe_messages::host::{App, Host};
use troupe_messages::ids::SessionId;
use troupe_messages::session::Logged;
use troupe_messages::subagent::{ChildFinished, ChildStarted};
use troupe_messages::workflow::has_open_run;
use troupe_text::glimpse;

use self::arguments::{Continue, Start};
use self::console::Console;
use self::open::Opened;
use self::verdict::{Problem, Verdict};
use crate::{FAILED, impatience, resume_command};

const OUT_OF_BUDGET: u8 = 3;
/// How often a run reloads an agent that was unloaded under it with work left.
const REVIVALS: usize = 3;

/// Runs one task and exits. The settings are defaults for the command line.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Headless {
    /// The task, when the command line gives none.
    task: Option<String>,
    /// As `--session-id`.
    session_id: Option<String>,
    /// As `--json`.
    json: Option<bool>,
}

impl Plugin for Headless {
    const NAME: &'static str = "headless";

    // It injects nothing, so that a run outlives the restart of any service.
    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn App>(Arc::new(Runner { ctx: ctx.clone(), defaults: self }))?)
    }
}

struct Runner {
    ctx: Ctx,
    defaults: Headless,
}

#[async_trait]
impl App for Runner {
    async fn run(&self, arguments: Vec<String>, signal: BoxFuture<'static, i32>) -> u8 {
        let defaults = self.defaults.clone();
        run_app(&self.ctx, signal, move |ctx, stop| run(ctx, defaults, arguments, stop)).await
    }
}

enum Job {
    Start(Start),
    Continue(Continue),
    Workflow(workflow::Command),
}

impl Job {
    fn parse(arguments: &[String], defaults: Headless) -> Result<Self, clap::Error> {
        if let Some((_, rest)) = arguments.split_first().filter(|(first, _)| *first == "--resume") {
            return Continue::try_parse_from(rest).map(Self::Continue);
        }
        if let Some((_, rest)) = arguments.split_first().filter(|(first, _)| *first == "--workflow") {
            return workflow::Command::try_parse_from(rest).map(Self::Workflow);
        }
        let mut start = Start::try_parse_from(arguments)?;
        start.task.extend(defaults.task.filter(|_| start.task.is_empty()));
        start.session_id = start.session_id.or(defaults.session_id);
        Ok(Self::Start(start))
    }

    fn wants_json(&self) -> bool {
        match self {
            Self::Start(Start { common, .. })
            | Self::Continue(Continue { common, .. })
            | Self::Workflow(workflow::Command::Run(workflow::Run { common, .. })) => common.json,
            Self::Workflow(_) => false,
        }
    }

    /// Gives nothing if the job is done without a session.
    async fn open(&self, ctx: &Ctx, console: &Console) -> Result<Option<Opened>, Fault> {
        match self {
            Self::Start(start) => open::start(ctx, console, start).await.map(Some),
            Self::Continue(resume) => open::resume(ctx, console, resume).await.map(Some),
            Self::Workflow(command) => workflow::open(ctx, console, command).await,
        }
    }
}

async fn run(ctx: Ctx, defaults: Headless, arguments: Vec<String>, stop: Stop) -> Result<u8, Fault> {
    let json = defaults.json == Some(true);
    let job = Job::parse(&arguments, defaults);
    // A script that asked for JSON gets even a bad flag as JSON.
    let json = json || job.as_ref().map_or_else(|_| arguments.iter().any(|word| word == "--json"), Job::wants_json);
    let console = Arc::new(Console::new(&*ctx.service::<Host>()?, json)?);
    let outcome = match job {
        Ok(job) => drive(&ctx, &console, &job, stop.clone()).await,
        Err(error) if error.use_stderr() => Err(error.to_string().trim_start_matches("error: ").trim_end().into()),
        Err(help) => {
            console.print(help.to_string().trim_end());
            Ok(0)
        }
    };
    let code = outcome.unwrap_or_else(|fault| {
        console.refuse(&describe(&*fault));
        FAILED
    });
    Ok(tokio::select! {
        written = console.flush() => if written || code != 0 { code } else { FAILED },
        code = impatience(stop) => code,
    })
}

async fn drive(ctx: &Ctx, console: &Arc<Console>, job: &Job, stop: Stop) -> Result<u8, Fault> {
    listen(ctx, console);
    let opened = tokio::select! {
        opened = job.open(ctx, console) => opened?,
        signal = stop.clone() => {
            console.note("stopped while starting; if the task was stored, `troupe resume` continues it");
            return Ok(signalled(signal));
        }
    };
    let Some(Opened { mut agent, from }) = opened else { return Ok(0) };
    let display = board::show(console, agent.clone());
    let stopped = tokio::select! {
        biased;
        settled = settle(ctx, &mut agent) => settled.map(|()| None)?,
        signal = stop => Some(signalled(signal)),
        _ = console.failed() => Some(FAILED),
        never = display => match never {},
    };
    let resume = resume_command(&*ctx.service::<Host>()?, agent.id());
    if let Some(code) = stopped {
        agent.close().await;
        ctx.drain().await;
        let text = Some(console.partial()).filter(|text| !text.is_empty());
        console.answer(&text.or_else(|| agent.session().state().last_words(from)).unwrap_or_default(), None).await;
        console.note(format_args!("stopped; to continue, run: {resume}"));
        return Ok(code);
    }
    ctx.drain().await;
    let verdict = Verdict::of(&agent.session().state(), from);
    console.answer(&verdict.text, verdict.value.as_ref()).await;
    verdict.remark.into_iter().for_each(|remark| console.note(remark));
    let Some(problem) = verdict.problem else { return Ok(0) };
    let (Problem::Failed(cause) | Problem::Halted(cause) | Problem::OutOfBudget(cause)) = &problem;
    console.note(cause);
    match problem {
        Problem::Failed(_) => {}
        Problem::Halted(_) => console.note(format_args!("once that is mended, to continue, run: {resume}")),
        Problem::OutOfBudget(_) => {
            console.note(format_args!(
                "to continue, give a higher total (--max-cost, --max-tokens-total, --max-steps or --max-time) to: {resume}"
            ));
            return Ok(OUT_OF_BUDGET);
        }
    }
    Ok(FAILED)
}

fn listen(ctx: &Ctx, console: &Arc<Console>) {
    let (events, starts, ends) = (console.clone(), console.clone(), console.clone());
    ctx.on(move |logged: &Logged| events.hear(logged));
    // A workflow's children are on the live display, and far too many for a line each.
    let registry = ctx.clone();
    let unlisted = move |parent: &SessionId| {
        let parent = registry.service::<dyn Agents>().ok().and_then(|agents| agents.get(parent));
        !parent.is_some_and(|parent| has_open_run(&parent.session().state()))
    };
    let also_unlisted = unlisted.clone();
    ctx.on(move |ChildStarted { parent, child, label, .. }: &ChildStarted| {
        if unlisted(parent) {
            starts.progress(format_args!("subagent {child:.8} started: {}", glimpse(label)));
        }
    });
    ctx.on(move |ChildFinished { parent, child, outcome, .. }: &ChildFinished| {
        if also_unlisted(parent) {
            ends.progress(format_args!("subagent {child:.8} {}", glimpse(&outcome.ending.to_string())));
        }
    });
}

/// Waits until the whole tree is quiet. If the registry restarts meanwhile, the work is picked up again.
async fn settle(ctx: &Ctx, agent: &mut Agent) -> Result<(), Fault> {
    for _ in 0..REVIVALS {
        let _loaded = agent.pin();
        agent.quiet().await;
        let agents = ctx.await_service::<dyn Agents>().await?;
        if agents.get(agent.id()).is_some() {
            return Ok(());
        }
        *agent = agents.wake(agent.id()).await?;
    }
    Err(format!("agent {} keeps being stopped; `troupe sessions show` gives the cause", agent.id()).into())
}
