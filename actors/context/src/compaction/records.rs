//! Writing the records of a compaction.

use serde::{Deserialize, Serialize};
use troupe_messages::compaction::{CompactionStart, SeqRange, Shadowed};
use troupe_messages::content::Node;
use troupe_messages::log::{Draft, Record};
use troupe_messages::session::State;

use crate::meter::estimate_all;

/// A summary has been written, or has failed.
#[derive(Serialize, Deserialize)]
pub(super) struct CompactionEnd {
    #[serde(flatten)]
    pub(super) start: CompactionStart,
    /// Why the history was left as it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) error: Option<String>,
}

impl Record for CompactionEnd {
    const TYPE: &'static str = "compaction/end";
}

/// The event that ends `start` with an error, unless it has ended.
pub(super) fn abandon(start: CompactionStart, state: &State, error: String) -> Option<Draft> {
    let mut ends = state.events::<CompactionEnd>().iter().rev().filter_map(|event| event.parse::<CompactionEnd>());
    let ended = ends.any(|end| end.start.compaction_id == start.compaction_id);
    (!ended).then(|| CompactionEnd { start, error: Some(error) }.into())
}

pub(super) fn shadowed(nodes: &[Node]) -> Shadowed {
    let [start, end] = [nodes.first(), nodes.last()].map(|node| node.map_or(0, |node| node.seq));
    Shadowed::new(SeqRange { start, end }, nodes.iter().map(|node| node.seq).collect(), estimate_all(nodes))
}
