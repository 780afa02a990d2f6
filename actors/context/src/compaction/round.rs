//! One round of compaction. It changes the history in one batch of the log, or not at all.

use std::sync::Arc;

use troupe_messages::agent::Agent;
use troupe_messages::compaction::{CompactionPrune, CompactionStart, CompactionSummary, Shadowed};
use troupe_messages::content::{Block, History, Message, Node};
use troupe_messages::ids::MessageId;
use troupe_messages::llm::{Failure, Llm, Usage};
use troupe_messages::log::Draft;
use troupe_messages::records::{ToolResult, UserMessage};
use troupe_messages::session::{Durability, Session, State};

use super::checkpoint::RestoredContext;
use super::plan::{self, Target};
use super::policy::Policy;
use super::prune::Pruner;
use super::records::{CompactionEnd, abandon, shadowed};
use super::summary::Summariser;
use super::window::Model;
use super::{CANCELLED, FAILED};
use crate::meter::{estimate_all, overhead};

/// A summary cannot be expected to be shorter than this.
const SHORTEST_SUMMARY: u64 = 50;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trigger {
    /// The next request is near the window. `superseded`: it brings a new request from the user.
    Pressure { superseded: bool },
    /// The provider has refused a request as too large.
    Overflow,
    /// A person asked, between turns.
    Command,
}

pub(super) struct Round<'a> {
    pub(super) agent: &'a Agent,
    pub(super) llm: &'a dyn Llm,
    pub(super) model: &'a Model,
    pub(super) policy: &'a Policy,
    pub(super) pruner: Option<&'a Pruner>,
    pub(super) trigger: Trigger,
    /// The size of the next request.
    pub(super) tokens: u64,
}

impl Round<'_> {
    /// Gives the tokens saved, which are 0 if there is nothing worth doing.
    pub(super) async fn run(&self) -> Result<u64, Failure> {
        let session = self.agent.session();
        let history = session.state().history.clone();
        let overhead = overhead(&session.state());
        // Plans are made in estimates, so limits are scaled by how far off the estimate of the whole is.
        let whole = overhead + estimate_all(history.iter());
        let scale = self.tokens.max(1) as f64 / whole as f64;
        let estimated = |tokens: u64| (tokens as f64 / scale) as u64;
        let window = self.model.window.unwrap_or(self.tokens);
        let target = match self.trigger {
            Trigger::Command => Target { keep: 0, goal: (whole - overhead) / 2, urgent: true },
            _ => Target {
                keep: estimated(self.policy.retain(window)),
                // Well below the threshold, since each round voids the provider's cache.
                goal: estimated(self.policy.threshold(window) / 4 * 3).saturating_sub(overhead),
                urgent: self.tokens >= window,
            },
        };
        let plan = plan::plan(&history, &target, self.pruner);

        let worthwhile = |cut: &usize| {
            let gain =
                estimate_all(&history[..*cut]).saturating_sub(self.restored_context(&history, *cut).tokens_with(""));
            let cannot_fit = self.model.window.is_some_and(|window| estimate_all(&history[*cut..]) > window);
            !cannot_fit && gain >= if target.urgent { SHORTEST_SUMMARY } else { SHORTEST_SUMMARY.max(whole / 10) }
        };
        let saved = match plan.summarise.filter(worthwhile) {
            Some(cut) => self.summarise(&session, &history, cut, scale).await?,
            None if plan.pruned.is_empty() => 0,
            None => self.prune(&session, &history, plan.pruned).await?,
        };
        Ok((saved as f64 * scale).ceil() as u64)
    }

    fn restored_context<'h>(&self, history: &'h [Node], cut: usize) -> RestoredContext<'h> {
        RestoredContext::gather(self.agent, history, cut, self.trigger == Trigger::Pressure { superseded: true })
    }

    async fn prune(&self, session: &Session, history: &History, pruned: Vec<(usize, Message)>) -> Result<u64, Failure> {
        let saved = plan::saving(history, &pruned);
        let now = session.state().at;
        let events = pruned.into_iter().flat_map(|(at, short)| {
            let seq = history[at].seq;
            let result = Draft::from(ToolResult::new(now.turn, now.step, Arc::new(short)));
            [CompactionPrune(shadowed(&history[at..=at])).into(), result.replacing(seq, seq).citing([seq])]
        });
        let events = events.collect();
        self.commit(session, history, |_| events).await.map(|()| saved)
    }

    async fn summarise(&self, session: &Session, history: &History, cut: usize, scale: f64) -> Result<u64, Failure> {
        let turn = (self.trigger != Trigger::Command).then(|| session.state().at.turn);
        let start = CompactionStart::new(MessageId::random().to_string(), turn);
        let mut end_on_drop = EndOnDrop { session: session.clone(), start: start.clone(), error: CANCELLED.to_owned() };
        let summarised = async {
            let start_seq = session.append(start.clone()).await.map_err(failed)?;
            let mut summariser = self.summariser(scale)?;
            let text = summariser.summarise(&history[..cut]).await?;

            // Gathered only now, as children may have ended while the model wrote.
            let restored_context = self.restored_context(history, cut);
            let saved = estimate_all(&history[..cut]).saturating_sub(restored_context.tokens_with(&text));
            if saved == 0 {
                return Err(Failure::new(FAILED, "the summary is no shorter than what it would replace"));
            }
            let checkpoint = Draft::from(UserMessage(restored_context.checkpoint(&start.compaction_id, &text).into()));
            let Summariser { config, usage, .. } = summariser;
            let summary = CompactionSummary::new(
                start.compaction_id.clone(),
                vec![Block::text(text)],
                shadowed(&history[..cut]),
                config.provider,
                config.model,
                config.max_tokens,
                usage,
            );
            let restored = restored_context.messages;
            let events = move |state: &State| {
                let Shadowed { shadowed_range: range, shadowed_seqs, .. } = &summary.shadowed;
                let sources = [start_seq, state.next_seq].into_iter().chain(shadowed_seqs.iter().copied());
                let checkpoint = checkpoint.replacing(range.start, range.end).citing(sources);
                let restored = restored.into_iter().map(|message| UserMessage(message.into()).into());
                let end = CompactionEnd { start, error: None }.into();
                [summary.into(), checkpoint].into_iter().chain(restored).chain([end]).collect()
            };
            self.commit(session, history, events).await.map(|()| saved)
        };
        let outcome = summarised.await;
        if let Err(failure) = &outcome {
            end_on_drop.error = failure.to_string();
        }
        outcome
    }

    fn summariser(&self, scale: f64) -> Result<Summariser<'_>, Failure> {
        let mut config = self.policy.summariser.as_ref().unwrap_or(&self.model.config).clone();
        // The agent's own output limit is no limit on a summary; the model's is.
        config.max_tokens = None;
        let Model { mut config, window } = Model::resolve(self.agent, self.llm, config)?;
        let limits = [config.max_tokens, window.map(|window| window / 4)];
        let output = limits.into_iter().flatten().fold(self.policy.summary_tokens, u64::min).max(1);
        config.max_tokens = Some(output);
        // An overflow may have set the size by a window that is not the true one, so it is trusted only so far.
        let capacity =
            window.map_or(u64::MAX, |window| (window.saturating_sub(output) as f64 / scale.clamp(1.0, 2.0)) as u64);
        let own_model = self.policy.summariser.is_none();
        Ok(Summariser { agent: self.agent, llm: self.llm, config, capacity, own_model, usage: Usage::default() })
    }

    /// Appends `events`, unless the conversation has moved on since it was `planned_on`.
    async fn commit(
        &self,
        session: &Session,
        planned_on: &History,
        events: impl FnOnce(&State) -> Vec<Draft> + Send + 'static,
    ) -> Result<(), Failure> {
        let seqs: Vec<_> = planned_on.iter().map(|node| node.seq).collect();
        let between_turns = self.trigger == Trigger::Command;
        let (done, was_done) = tokio::sync::oneshot::channel();
        let update = move |state: &State| {
            if !state.history.iter().map(|node| node.seq).eq(seqs) || (between_turns && state.open.is_some()) {
                return Vec::new();
            }
            let _ = done.send(());
            events(state)
        };
        session.update(Durability::Synced, Box::new(update)).await.map_err(failed)?;
        was_done.await.map_err(|_| Failure::new(FAILED, "the conversation moved on meanwhile"))
    }
}

fn failed(error: impl ToString) -> Failure {
    Failure::new(FAILED, error.to_string())
}

/// Ends a `compaction/start` that nothing else has ended, also when the round is dropped.
struct EndOnDrop {
    session: Session,
    start: CompactionStart,
    error: String,
}

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        let start = self.start.clone();
        let error = std::mem::take(&mut self.error);
        let end = move |state: &State| abandon(start, state, error).into_iter().collect();
        drop(self.session.update(Durability::Buffered, Box::new(end)));
    }
}
