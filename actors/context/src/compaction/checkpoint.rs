//! What stands in for summarised messages: the summary, and what is restored from state beside it.

use troupe_messages::agent::Agent;
use troupe_messages::compaction::Restore;
use troupe_messages::content::{Block, Message, Node, Role, Source};

use crate::meter::estimate;

const SOURCE: &str = "compact-checkpoint";
/// A detail of its source: the position from which its blocks are the user's latest request.
const REQUEST_FROM: &str = "requestFrom";

const PREAMBLE: &str = "The earlier part of this conversation was replaced by the summary below. Take it as what has \
                        happened, and go on from there.\n\n<compacted-summary>\n";
const REQUEST: &str = "The user's latest request, word for word; the summary says how much of it is done:";

pub(super) fn is_request(message: &Message) -> bool {
    message.role == Role::User && message.source.kind == "user"
}

/// All that comes back after a summary, whatever the summary says.
pub(super) struct RestoredContext<'a> {
    request: &'a [Block],
    pub(super) messages: Vec<Message>,
    /// The loop appends the runtime context again by itself, but it counts all the same.
    context_tokens: u64,
}

impl<'a> RestoredContext<'a> {
    /// For a summary of `history[..cut]`. With `superseded`, a newer request is about to enter.
    pub(super) fn gather(agent: &Agent, history: &'a [Node], cut: usize, superseded: bool) -> Self {
        let latest_if_lost = |wanted: &dyn Fn(&Message) -> bool| {
            history
                .iter()
                .rposition(|node| wanted(&node.message))
                .filter(|at| *at < cut)
                .map(|at| &*history[at].message)
        };
        let request = latest_if_lost(&|message| !request_in(message).is_empty()).filter(|_| !superseded);
        let context = latest_if_lost(&|message| message.source.kind == "runtime-context");
        let restorers = agent.ctx().entries::<Restore>();
        Self {
            request: request.map(request_in).unwrap_or_default(),
            messages: restorers.iter().flat_map(|restore| restore.recall(agent, &history[..cut])).collect(),
            context_tokens: context.map_or(0, estimate),
        }
    }

    pub(super) fn checkpoint(&self, compaction_id: &str, summary: &str) -> Message {
        let mut source = Source::new(SOURCE).with("compactionId", compaction_id);
        let mut content = vec![Block::text([PREAMBLE, summary, "\n</compacted-summary>"].concat())];
        if !self.request.is_empty() {
            content.push(Block::text(REQUEST));
            source = source.with(REQUEST_FROM, content.len());
            content.extend_from_slice(self.request);
        }
        Message::new(Role::User, content, source)
    }

    /// The size of all that would take the place of the summarised messages.
    pub(super) fn tokens_with(&self, summary: &str) -> u64 {
        estimate(&self.checkpoint("", summary)) + self.messages.iter().map(estimate).sum::<u64>() + self.context_tokens
    }
}

/// A request's content, or the request that an earlier checkpoint carries.
fn request_in(message: &Message) -> &[Block] {
    let carried = || message.source.details.get(REQUEST_FROM)?.as_u64().filter(|_| message.source.kind == SOURCE);
    let from = if is_request(message) { Some(0) } else { carried() };
    from.and_then(|from| message.content.get(from as usize..)).unwrap_or_default()
}
