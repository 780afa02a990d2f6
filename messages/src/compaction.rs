//! The records of compaction, and what other plugins restore after it.
//!
//! None of these records changes the history; the replacements beside them do.

use derive_new::new;
use serde::{Deserialize, Serialize};
use troupe_kernel::Entry;

use crate::agent::Agent;
use crate::content::{Block, Message, Node, Source};
use crate::ids::Seq;
use crate::llm::Usage;
use crate::log::Record;
use crate::session::State;

/// A summary is being written.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CompactionStart {
    /// Its summary and its end repeat this.
    pub compaction_id: String,
    /// None between turns.
    pub turn: Option<u32>,
}

impl Record for CompactionStart {
    const TYPE: &'static str = "compaction/start";
}

/// The `tool/result` after this replaces a larger one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CompactionPrune(pub Shadowed);

impl Record for CompactionPrune {
    const TYPE: &'static str = "compaction/prune";
}

/// A summary. The `user/message` after this is the replacement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CompactionSummary {
    /// As in its [`CompactionStart`].
    pub compaction_id: String,
    /// What the model wrote.
    pub summary: Vec<Block>,
    /// What it replaces.
    #[serde(flatten)]
    pub shadowed: Shadowed,
    /// The route that wrote it.
    pub provider: String,
    /// The model that wrote it.
    pub model: String,
    /// The output limit of its requests.
    pub max_tokens: Option<u64>,
    /// Of all its requests together.
    #[serde(default)]
    pub usage: Usage,
}

impl Record for CompactionSummary {
    const TYPE: &'static str = "compaction/summary";
}

/// The nodes that the next event replaces.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Shadowed {
    /// The first and the last.
    pub shadowed_range: SeqRange,
    /// All of them.
    pub shadowed_seqs: Vec<Seq>,
    /// An estimate of their size.
    pub shadowed_token_count: u64,
}

/// A run of nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SeqRange {
    /// The first.
    pub start: Seq,
    /// The last, included.
    pub end: Seq,
}

/// When compaction last changed the history. The model may have lost whatever it was shown before.
pub fn last_rewrite(state: &State) -> Option<Seq> {
    let rewrites = [state.events::<CompactionPrune>().last(), state.events::<CompactionSummary>().last()];
    rewrites.into_iter().flatten().map(|event| event.seq).max()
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
