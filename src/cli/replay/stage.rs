//! The listeners that stand in for the model and the user, and keep agents in the recorded order.
//!
//! The loop, the tools and the sandbox are the real ones. What the replay cannot cause, such as a cancel,
//! a crash or a provider's error, is taken from the recording.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use troupe::kernel::Next;
use troupe::messages::agent::{
    Agent, Agents, NewAgent, PreStep, Recovery, RequestError, Resume, Setup, StatusChanged, StepDecision, TurnStopping,
};
use troupe::messages::command::Commands;
use troupe::messages::content::{Block, Message};
use troupe::messages::llm::{Adapter, Chunk, Chunks, Failure, Finish, FinishKind, Purpose, Request, Route, Usage};
use troupe::messages::log::Draft;
use troupe::messages::policy::{Answer, ApprovalRequest, Ceiling, Mode, QuestionRequest, Verdict};
use troupe::messages::prompt::Assembly;
use troupe::messages::records::Ending;
use troupe::messages::session::Logged;
use troupe::messages::tools::{Call, Execute, Output};
use troupe::messages::workflow::Workflows;
use troupe::{Ctx, Fault, Troupe};

use super::progress::Progress;
use super::script::{Action, Kind};

/// An agent stops waiting for its place in the order once nothing has happened for this long.
const STALL: Duration = Duration::from_secs(10);
/// The code of the failure with which a request is answered where the recorded turn ends.
const TURN_ENDS: &str = "REPLAY_TURN_ENDS";
/// Results that a cancel or a crash gave, and no tool.
const CUT_SHORT: [&str; 4] = ["ABORTED", "ABORTED_BEFORE_DISPATCH", "TOOL_NOT_STARTED", "TOOL_OUTCOME_UNKNOWN"];

#[derive(Clone)]
pub(super) struct Stage(Arc<Shared>);

struct Shared {
    ctx: Ctx,
    workspace: std::path::PathBuf,
    progress: Mutex<Progress>,
    changed: watch::Sender<()>,
}

/// Lets a provider be named that only the recording program had. No request gets this far.
struct Absent;

impl Adapter for Absent {
    fn stream(&self, _: Request) -> Chunks {
        failed(Failure::new(TURN_ENDS, "a replay asks no model"))
    }
}

impl Stage {
    pub(super) fn new(troupe: &Troupe, progress: Progress) -> Self {
        let (ctx, workspace) = (troupe.ctx().clone(), troupe.host().cwd.clone());
        Self(Arc::new(Shared { ctx, workspace, progress: Mutex::new(progress), changed: watch::Sender::new(()) }))
    }

    /// The difference, if there is one, and how many steps and agents were alike.
    pub(super) fn verdict(&self) -> (Option<String>, (usize, usize)) {
        let progress = self.0.progress.lock();
        (progress.difference.clone(), (progress.steps, progress.scripts.len()))
    }

    /// Plays the user's part, until the runs differ or both have ended.
    pub(super) async fn play(&self, ceiling: Option<Mode>) -> anyhow::Result<()> {
        self.listen(ceiling)?;
        let (agents, mut changed) = (self.0.ctx.service::<dyn Agents>()?, self.0.changed.subscribe());
        let new = self.read(|progress| {
            let mut new = NewAgent::new(progress.scripts[0].header.id.clone(), &self.0.workspace);
            new.options = progress.scripts[0].options.clone();
            new
        });
        let mut root = agents.create(new).await?;
        let (mut _loaded, mut continued) = (root.pin(), None);
        loop {
            changed.mark_unchanged();
            let cut_short = |progress: &Progress| progress.scripts.iter().any(|script| script.cut_short);
            if self.read(|progress| progress.difference.is_some() || (progress.is_complete() && cut_short(progress))) {
                return Ok(());
            }
            if self.act(&root).await.map_err(anyhow::Error::from_boxed)? {
                continue;
            }
            tokio::select! {
                biased;
                _ = changed.changed() => continue,
                () = root.quiet() => self.catch_up(&root).await.map_err(anyhow::Error::from_boxed)?,
            }
            let (horizon, awaits_message) = self.read(|it| (it.scripts[0].horizon(), !it.has_its_input(root.id())));
            if changed.has_changed()?
                || (awaits_message && tokio::time::timeout(STALL, changed.changed()).await.is_ok())
            {
                continue;
            }
            // A step without input: the recorded session was continued after an error or a crash.
            if matches!(self.next(&root), Some(Kind::Step)) && continued.replace(horizon) != Some(horizon) {
                root = agents.resume(root.id(), Resume::Continue, Vec::new()).await?;
                _loaded = root.pin();
                continue;
            }
            self.change(Progress::conclude);
            return Ok(());
        }
    }

    /// Does the next thing that came from outside, if it is due.
    async fn act(&self, root: &Agent) -> Result<bool, Fault> {
        let due = self.read(|progress| {
            let script = &progress.scripts[0];
            let first_arrival = script.arrivals.front().map_or(u64::MAX, |(seq, _)| *seq);
            let due = script.actions.front().filter(|(seq, _)| *seq < script.horizon().min(first_arrival));
            due.map(|(_, action)| action.clone())
        });
        let live = |text: &str| self.read(|progress| progress.names.to_live(text));
        match due {
            None => return Ok(false),
            Some(Action::Send(delivery, message)) => drop(root.send(delivery, self.to_live(&message)).await?),
            Some(Action::Setting(event)) => {
                let data: serde_json::Value = serde_json::from_str(&live(event.data.get()))?;
                let mut setting = Draft::raw(event.kind, &data);
                setting.ignorable = event.ignorable;
                root.session().append(setting).await?;
            }
            Some(Action::Command(line)) => {
                // A turn's end is in the log a moment before the agent counts as idle, which has no event.
                while root.is_running() && root.session().state().open.is_none() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                self.0.ctx.service::<dyn Commands>()?.run(root, &live(&line)).await;
            }
            Some(Action::Run(mut workflow)) => {
                workflow.args = serde_json::from_str(&live(&workflow.args.to_string()))?;
                workflow.script = live(&workflow.script);
                self.0.ctx.service::<dyn Workflows>()?.start(root, workflow).await?;
            }
        }
        self.change(|progress| drop(progress.scripts[0].actions.pop_front()));
        Ok(true)
    }

    fn listen(&self, ceiling: Option<Mode>) -> anyhow::Result<()> {
        let ctx = &self.0.ctx;
        for provider in
            self.read(|it| it.scripts.iter().flat_map(|script| script.providers.clone()).collect::<Vec<_>>())
        {
            if ctx.entries::<Route>().named(&provider).is_none() {
                ctx.register(Route::new(provider, Absent))?;
            }
        }
        ctx.register(Ceiling::new("a replay without --full-access", move |_| ceiling))?;
        let stage = self.clone();
        ctx.on(move |logged: &Logged| {
            stage.change(|progress| logged.events.iter().for_each(|event| progress.hear(&logged.session, event)));
        });
        let stage = self.clone();
        ctx.on(move |_: &StatusChanged| stage.change(|_| {}));
        let stage = self.clone();
        ctx.on_parallel(move |setup: Arc<Setup>| {
            stage.change(|progress| progress.enter(setup.agent.id(), setup.agent.header().owner()));
            async { Ok(()) }
        });
        let stage = self.clone();
        ctx.on_serial(move |asked: Arc<ApprovalRequest>| {
            let recorded = |it: &Progress| it.script(asked.call.agent.id())?.approvals.get(&asked.call.id).copied();
            std::future::ready(Ok(stage.read(recorded)))
        });
        // Calls whose question was declined are not run, so what is asked here was agreed to.
        ctx.on_serial(|asked: Arc<QuestionRequest>| async move {
            let agree = asked.questions.iter().map(|question| {
                Answer::new(&question.id, question.options.iter().take(1).map(|choice| choice.label.clone()).collect())
            });
            Ok(Some(agree.collect()))
        });
        let stage = self.clone();
        ctx.last().on_serial(move |stopping: Arc<TurnStopping>| stage.clone().stopping(stopping));
        self.around(&ctx.first(), Self::assemble);
        self.around(&ctx.first(), Self::pre_step);
        self.around(&ctx.last(), Self::request);
        self.around(&ctx.first(), Self::recover);
        self.around(&ctx.last(), Self::execute);
        Ok(())
    }

    fn around<E: troupe::kernel::Waterfall, F>(&self, ctx: &Ctx, handler: fn(Self, E, Next<E>) -> F)
    where
        F: Future<Output = Result<E::Output, Fault>> + Send + 'static,
    {
        let stage = self.clone();
        ctx.around(move |event, next| handler(stage.clone(), event, next));
    }

    /// The last moment before a step claims its input.
    async fn assemble(self, assembly: Assembly, next: Next<Assembly>) -> Result<Assembly, Fault> {
        self.gate(&assembly.agent).await?;
        next.run(assembly).await
    }

    async fn pre_step(self, step: PreStep, next: Next<PreStep>) -> Result<StepDecision, Fault> {
        match self.next(&step.agent) {
            Some(Kind::End(ending)) if !is_natural(&ending) => {
                Ok(StepDecision::Reject(self.end(&step.agent, ending).await))
            }
            _ => next.run(step).await,
        }
    }

    async fn stopping(self, stopping: Arc<TurnStopping>) -> Result<Option<()>, Fault> {
        self.gate(&stopping.agent).await?;
        if let Some(Kind::End(ending)) = self.next(&stopping.agent) {
            self.end(&stopping.agent, ending).await;
        }
        Ok(None)
    }

    async fn request(self, request: Request, _: Next<Request>) -> Result<Chunks, Fault> {
        let agent = request.agent.ok_or("a replay has no answer for a request without an agent")?;
        if request.purpose != Purpose::Step {
            return Ok(self.summary(&agent));
        }
        self.gate(&agent).await?;
        self.until("other agents", |progress| progress.is_its_turn(agent.id())).await;
        Ok(match self.next(&agent) {
            Some(Kind::Reply(reply)) => {
                let message = self.to_live(&reply.message);
                let usual = if message.calls().next().is_some() { FinishKind::ToolCalls } else { FinishKind::Stop };
                // dsh does not log a reply's finish, only the end of its turn.
                let cut = self.read(|it| {
                    let after = it.script(agent.id()).and_then(|script| script.points.get(1));
                    after.is_some_and(|point| matches!(point.kind, Kind::End(Ending::MaxTokens)))
                });
                stream(
                    message.content,
                    reply.usage,
                    reply.finish.unwrap_or(if cut { FinishKind::MaxTokens } else { usual }),
                )
            }
            Some(Kind::Overflow(failure)) => failed(failure),
            Some(Kind::End(ending)) if !is_natural(&ending) => failed(Failure::new(TURN_ENDS, ending.to_string())),
            _ => {
                self.change(|progress| progress.unexpected_request(agent.id()));
                futures::stream::pending().boxed()
            }
        })
    }

    async fn recover(self, error: RequestError, next: Next<RequestError>) -> Result<Recovery, Fault> {
        self.catch_up(&error.agent).await?;
        match self.next(&error.agent) {
            Some(Kind::End(ending)) => Ok(Recovery::End(self.end(&error.agent, ending).await)),
            _ => next.run(error).await,
        }
    }

    async fn execute(self, execute: Execute, next: Next<Execute>) -> Result<Output, Fault> {
        let Call { agent, id, .. } = &execute.call;
        self.catch_up(agent).await?;
        let Some(recorded) = self.read(|progress| progress.script(agent.id())?.results.get(id).cloned()) else {
            // The recording stops here, so nobody knows what this call did.
            execute.call.cancel.cancelled().await;
            return Ok(Output::default());
        };
        let (code, name) = (recorded.error.map(|error| error.code), execute.call.name());
        let verdict = self.read(|progress| progress.script(agent.id())?.approvals.get(id).copied());
        let refused = verdict.is_some_and(|verdict| verdict != Verdict::AllowedOnce);
        let from_a_person = refused || name == "ask_user_question" || (name == "exit_plan_mode" && code.is_some());
        // What a server does cannot be kept to the copy of the workspace.
        let from_a_server = name.starts_with("mcp__") || name.contains("_mcp_resource");
        if from_a_person || from_a_server || code.as_deref().is_some_and(|code| CUT_SHORT.contains(&code)) {
            let mut output = Output::default();
            (output.content, output.error) = (self.to_live(&recorded.message).content, code);
            output.concludes_turn = recorded.concludes_turn;
            return Ok(output);
        }
        if name == "send_message" {
            self.until("a subagent's parent", |progress| progress.may_report(agent.id())).await;
        }
        next.run(execute).await
    }

    /// The recorded summary for the compaction that is under way.
    fn summary(&self, agent: &Agent) -> Chunks {
        let done = {
            let session = agent.session();
            let state = session.state();
            let all = state.records.get("compaction/summary").into_iter().flatten();
            all.filter(|event| event.seq >= state.own_from).count()
        };
        let recorded = self.read(|progress| progress.script(agent.id())?.summaries.get(done).cloned());
        match recorded.and_then(|summary| serde_json::from_value(summary["summary"].clone()).ok()) {
            Some(blocks) => stream(self.blocks_to_live(blocks), None, FinishKind::Stop),
            None => failed(Failure::new(TURN_ENDS, "the recording has no summary here")),
        }
    }

    /// Brings about a recorded ending. A subagent's must reach its parent at the recorded place.
    async fn end(&self, agent: &Agent, ending: Ending) -> Ending {
        if let Ending::Aborted { reason } = &ending {
            if agent.parent().is_some() {
                // Its parent or its deadline will cancel it again, which drops this future.
                self.until("a subagent to be stopped", |_| false).await;
            } else {
                self.until("other agents", |progress| progress.is_its_turn(agent.id())).await;
            }
            agent.cancel(reason.clone());
        }
        self.until("a subagent's parent", |progress| progress.may_report(agent.id())).await;
        ending
    }

    /// Waits until the agent has the input that it had at this place. Never returns if it is to go no further.
    async fn gate(&self, agent: &Agent) -> Result<(), Fault> {
        self.catch_up(agent).await?;
        self.until("an agent's input", |progress| progress.has_its_input(agent.id())).await;
        let at_the_cut =
            |it: &Progress| it.script(agent.id()).is_some_and(|own| own.cut_short && own.points.is_empty());
        if self.read(|progress| progress.difference.is_some() || at_the_cut(progress)) {
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    /// Waits until all that the agent has logged has been compared.
    async fn catch_up(&self, agent: &Agent) -> Result<(), Fault> {
        agent.session().sync().await?;
        self.0.ctx.drain().await;
        Ok(())
    }

    async fn until(&self, what: &str, holds: impl Fn(&Progress) -> bool) {
        let mut changed = self.0.changed.subscribe();
        while !self.read(&holds) {
            if tokio::time::timeout(STALL, changed.changed()).await.is_err() {
                return tracing::warn!("after {STALL:?}, the replay no longer waits for {what}");
            }
        }
    }

    fn next(&self, agent: &Agent) -> Option<Kind> {
        self.read(|progress| Some(progress.script(agent.id())?.points.front()?.kind.clone()))
    }

    fn to_live(&self, recorded: &Message) -> Message {
        let mut message = recorded.clone();
        message.content = self.blocks_to_live(message.content);
        message
    }

    fn blocks_to_live(&self, mut blocks: Vec<Block>) -> Vec<Block> {
        for block in &mut blocks {
            let text = match block {
                Block::Text { text } => text,
                Block::ToolCall(call) => &mut call.arguments,
                _ => continue,
            };
            *text = self.read(|progress| progress.names.to_live(text));
        }
        blocks
    }

    fn read<T>(&self, read: impl FnOnce(&Progress) -> T) -> T {
        read(&self.0.progress.lock())
    }

    fn change(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.0.progress.lock());
        self.0.changed.send_replace(());
    }
}

/// Whether the loop comes to this ending by itself.
fn is_natural(ending: &Ending) -> bool {
    matches!(ending, Ending::Completed | Ending::MaxTokens)
}

fn stream(blocks: Vec<Block>, usage: Option<Usage>, finish: FinishKind) -> Chunks {
    let blocks = blocks.into_iter().zip(0..).map(|(block, index)| Chunk::BlockEnd { index, block });
    let finish = Chunk::Finish { reason: Finish::new(finish), replay_state: None };
    futures::stream::iter(blocks.chain(usage.map(|usage| Chunk::Usage { usage })).chain([finish]).map(Ok)).boxed()
}

fn failed(failure: Failure) -> Chunks {
    futures::stream::iter([Err(failure)]).boxed()
}
