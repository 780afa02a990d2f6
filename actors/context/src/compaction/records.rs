//! The log events of a compaction. None of them changes the history; the replacements beside them do.

use serde::{Deserialize, Serialize};
use troupe_messages::content::{Block, Node};
use troupe_messages::ids::Seq;
use troupe_messages::llm::Usage;
use troupe_messages::log::{Draft, Record};
use troupe_messages::session::State;

use crate::meter::estimate_all;

/// A summary is being written.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Start {
    pub(super) compaction_id: String,
    /// None between turns.
    pub(super) turn: Option<u32>,
}

impl Record for Start {
    const TYPE: &'static str = "compaction/start";
}

/// A summary has been written, or has failed.
#[derive(Serialize, Deserialize)]
pub(super) struct End {
    #[serde(flatten)]
    pub(super) start: Start,
    /// Why the history was left as it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<String>,
}

impl Record for End {
    const TYPE: &'static str = "compaction/end";
}

impl Start {
    /// The event that ends it with an error, unless it has ended.
    pub(super) fn abandon(self, state: &State, error: String) -> Option<Draft> {
        let mut ends = state.events::<End>().iter().rev().filter_map(|event| event.parse::<End>());
        let ended = ends.any(|end| end.start.compaction_id == self.compaction_id);
        (!ended).then(|| End { start: self, error: Some(error) }.into())
    }
}

/// The nodes that the next event replaces.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Shadowed {
    pub(super) shadowed_range: Span,
    pub(super) shadowed_seqs: Vec<Seq>,
    shadowed_token_count: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Span {
    pub(super) start: Seq,
    pub(super) end: Seq,
}

impl Shadowed {
    pub(super) fn of(nodes: &[Node]) -> Self {
        let [start, end] = [nodes.first(), nodes.last()].map(|node| node.map_or(0, |node| node.seq));
        let shadowed_seqs = nodes.iter().map(|node| node.seq).collect();
        Self { shadowed_range: Span { start, end }, shadowed_seqs, shadowed_token_count: estimate_all(nodes) }
    }
}

/// The `tool/result` after this replaces a larger one.
#[derive(Serialize, Deserialize)]
pub(super) struct Prune(pub(super) Shadowed);

impl Record for Prune {
    const TYPE: &'static str = "compaction/prune";
}

/// A summary. The `user/message` after this is the replacement.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Summary {
    pub(super) compaction_id: String,
    pub(super) summary: Vec<Block>,
    #[serde(flatten)]
    pub(super) shadowed: Shadowed,
    pub(super) provider: String,
    pub(super) model: String,
    pub(super) max_tokens: Option<u64>,
    /// Of all its requests together.
    pub(super) usage: Usage,
}

impl Record for Summary {
    const TYPE: &'static str = "compaction/summary";
}
