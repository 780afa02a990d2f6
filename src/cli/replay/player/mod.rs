//! The listeners that stand in for the model and the user, and keep agents in the recorded order.
//!
//! The loop, the tools and the sandbox are the real ones. What the replay cannot cause, such as a cancel,
//! a crash or a provider's error, is taken from the recording.

mod model;
mod tools;
mod user;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use troupe::kernel::{Address, Next};
use troupe::messages::agent::{Agent, PreStep, Setup, StatusChanged, StepDecision, TurnStopping};
use troupe::messages::content::{Block, Message};
use troupe::messages::policy::{Ceiling, Mode};
use troupe::messages::prompt::Assembly;
use troupe::messages::records::Ending;
use troupe::messages::session::Logged;
use troupe::{Ctx, Fault};

use super::progress::Progress;
use super::recording::Kind;
use super::tracker::{Tracker, Update};
use crate::cli::sessions::text::count;

/// An agent stops waiting for its place in the order once nothing has happened for this long.
const STALL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Player {
    ctx: Ctx,
    tracker: Address<Tracker>,
    progress: watch::Receiver<Progress>,
}

impl Player {
    pub(super) fn new(ctx: &Ctx, progress: Progress) -> Self {
        let (tracker, progress) = Tracker::start(ctx, progress);
        Self { ctx: ctx.clone(), tracker, progress }
    }

    /// What was alike, or else the first difference.
    pub(super) fn verdict(&self) -> Result<String, String> {
        let progress = self.progress.borrow();
        let steps = count(progress.steps, "step");
        let agents = count(progress.recordings.len(), "agent");
        progress.difference.clone().map_or_else(|| Ok(format!("No difference in {steps} of {agents}.\n")), Err)
    }

    fn listen(&self, ceiling: Option<Mode>) -> anyhow::Result<()> {
        let ctx = &self.ctx;
        self.fill_in_routes()?;
        ctx.register(Ceiling::new("a replay without --full-access", move |_| ceiling))?;
        let tracker = self.tracker.clone();
        ctx.on(move |logged: &Logged| tracker.tell(Update::Logged(logged.session.clone(), logged.events.clone())));
        let tracker = self.tracker.clone();
        ctx.on(move |_: &StatusChanged| tracker.tell(Update::StatusChanged));
        let tracker = self.tracker.clone();
        ctx.on_parallel(move |setup: Arc<Setup>| {
            let header = setup.agent.header();
            tracker.tell(Update::Created { agent: header.id.clone(), parent: header.owner().cloned() });
            async { Ok(()) }
        });
        self.answer_asks();
        let player = self.clone();
        ctx.last().on_serial(move |stopping: Arc<TurnStopping>| player.clone().stopping(stopping));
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
        let player = self.clone();
        ctx.around(move |event, next| handler(player.clone(), event, next));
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
            |it: &Progress| it.recording(agent.id()).is_some_and(|own| own.cut_short && own.points.is_empty());
        if self.read(|progress| progress.difference.is_some() || at_the_cut(progress)) {
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    /// Waits until all that the agent has logged has been compared.
    async fn catch_up(&self, agent: &Agent) -> Result<(), Fault> {
        agent.session().sync().await?;
        self.ctx.drain().await;
        Ok(self.tracker.ask(Update::Flush).await?)
    }

    async fn until(&self, what: &str, holds: impl Fn(&Progress) -> bool) {
        let mut progress = self.progress.clone();
        while !holds(&progress.borrow_and_update()) {
            if !matches!(tokio::time::timeout(STALL, progress.changed()).await, Ok(Ok(()))) {
                return tracing::warn!("after {STALL:?}, the replay no longer waits for {what}");
            }
        }
    }

    fn next(&self, agent: &Agent) -> Option<Kind> {
        self.read(|progress| Some(progress.recording(agent.id())?.points.front()?.kind.clone()))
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
        read(&self.progress.borrow())
    }
}

/// Whether the loop comes to this ending by itself.
fn is_natural(ending: &Ending) -> bool {
    matches!(ending, Ending::Completed | Ending::MaxTokens)
}
