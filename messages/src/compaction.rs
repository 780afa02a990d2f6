//! What other plugins need to know of compaction.

use troupe_kernel::Entry;

use crate::agent::Agent;
use crate::content::{Message, Node, Source};
use crate::ids::Seq;
use crate::session::State;

/// The events that go with a change to the history.
const REWRITES: [&str; 2] = ["compaction/prune", "compaction/summary"];

/// When compaction last changed the history. The model may have lost whatever it was shown before.
pub fn last_rewrite(state: &State) -> Option<Seq> {
    REWRITES.into_iter().filter_map(|kind| state.records.get(kind)?.last()).map(|event| event.seq).max()
}

type Recall = Box<dyn Fn(&Agent, &[Node]) -> Vec<Message> + Send + Sync>;

/// Something that the model must still know after a summary, such as its todos or live children.
/// It is appended from state, so it does not depend on the summary. Register it with `Ctx::register`.
pub struct Restore {
    name: String,
    recall: Recall,
}

impl Restore {
    /// One notice, if `text` gives any. `name` is also the kind of its source.
    pub fn text(name: &str, text: impl Fn(&Agent) -> Option<String> + Send + Sync + 'static) -> Self {
        let source = Source::new(name);
        Self::messages(name, move |agent, _| {
            text(agent).map(|text| Message::notice(source.clone(), text)).into_iter().collect()
        })
    }

    /// Any messages in the user's role. `recall` also gets the start of the history, which is about to go.
    pub fn messages(name: &str, recall: impl Fn(&Agent, &[Node]) -> Vec<Message> + Send + Sync + 'static) -> Self {
        Self { name: name.to_owned(), recall: Box::new(recall) }
    }

    /// What to append for this agent when a summary replaces `lost`.
    pub fn recall(&self, agent: &Agent, lost: &[Node]) -> Vec<Message> {
        (self.recall)(agent, lost)
    }
}

impl Entry for Restore {
    fn name(&self) -> &str {
        &self.name
    }
}
