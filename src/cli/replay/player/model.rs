//! The model's part: recorded replies, failures and summaries.

use futures::StreamExt;
use troupe::Fault;
use troupe::kernel::{Error, Next};
use troupe::messages::agent::{Agent, Recovery, RequestError};
use troupe::messages::compaction::CompactionSummary;
use troupe::messages::content::Block;
use troupe::messages::llm::{Adapter, Chunk, Chunks, Failure, Finish, FinishKind, Purpose, Request, Route, Usage};
use troupe::messages::records::Ending;

use super::{Player, is_natural};
use crate::cli::replay::recording::Kind;
use crate::cli::replay::tracker::Update;

/// The code of the failure with which a request is answered where the recorded turn ends.
const TURN_ENDS: &str = "REPLAY_TURN_ENDS";

/// Lets a provider be named that only the recording program had. No request gets this far.
struct Absent;

impl Adapter for Absent {
    fn stream(&self, _: Request) -> Chunks {
        failed(Failure::new(TURN_ENDS, "a replay asks no model"))
    }
}

impl Player {
    /// Gives a route to each recorded provider that this profile lacks.
    pub(super) fn fill_in_routes(&self) -> Result<(), Error> {
        let providers: Vec<_> =
            self.read(|it| it.recordings.iter().flat_map(|recording| recording.providers.clone()).collect());
        for provider in providers {
            if self.ctx.entries::<Route>().named(&provider).is_none() {
                self.ctx.register(Route::new(provider, Absent))?;
            }
        }
        Ok(())
    }

    pub(super) async fn request(self, request: Request, _: Next<Request>) -> Result<Chunks, Fault> {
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
                    let after = it.recording(agent.id()).and_then(|recording| recording.points.get(1));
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
                self.tracker.tell(Update::UnexpectedRequest(agent.id().clone()));
                futures::stream::pending().boxed()
            }
        })
    }

    pub(super) async fn recover(self, error: RequestError, next: Next<RequestError>) -> Result<Recovery, Fault> {
        self.catch_up(&error.agent).await?;
        match self.next(&error.agent) {
            Some(Kind::End(ending)) => Ok(Recovery::End(self.end(&error.agent, ending).await)),
            _ => next.run(error).await,
        }
    }

    /// The recorded summary for the compaction that is under way.
    fn summary(&self, agent: &Agent) -> Chunks {
        let done = agent.session().state().own::<CompactionSummary>().count();
        match self.read(|progress| progress.recording(agent.id())?.summaries.get(done).cloned()) {
            Some(blocks) => stream(self.blocks_to_live(blocks), None, FinishKind::Stop),
            None => failed(Failure::new(TURN_ENDS, "the recording has no summary here")),
        }
    }
}

fn stream(blocks: Vec<Block>, usage: Option<Usage>, finish: FinishKind) -> Chunks {
    let blocks = blocks.into_iter().zip(0..).map(|(block, index)| Chunk::BlockEnd { index, block });
    let finish = Chunk::Finish { reason: Finish::new(finish), replay_state: None };
    futures::stream::iter(blocks.chain(usage.map(|usage| Chunk::Usage { usage })).chain([finish]).map(Ok)).boxed()
}

fn failed(failure: Failure) -> Chunks {
    futures::stream::iter([Err(failure)]).boxed()
}
