//! Joins the pieces of tool calls. Servers leave out indexes and ids, repeat them, and change them midway.

use serde::de::IgnoredAny;
use troupe_messages::llm::BlockType;

use crate::wire::reply::Draft;

/// What one delta says of a call. What it does not say is empty.
pub(super) struct Piece<'a> {
    pub(super) index: Option<i64>,
    pub(super) id: &'a str,
    pub(super) name: &'a str,
    pub(super) arguments: &'a str,
}

/// The position of the call that `piece` adds to, unless it starts another.
pub(super) fn continued_by(piece: &Piece<'_>, blocks: &[Draft]) -> Option<usize> {
    let same_id = |call: &Draft| !piece.id.is_empty() && call.id.as_str() == piece.id;
    let same_index = |call: &Draft| piece.index.is_some() && call.index == piece.index;
    let calls = blocks.iter().enumerate().filter(|(_, block)| block.kind == BlockType::ToolCall);
    // Of those that match equally well, this is the latest.
    let (position, call) = calls.max_by_key(|(_, call)| (same_id(call), same_index(call)))?;
    let new_id = !piece.id.is_empty() && !call.id.as_str().is_empty() && !same_id(call);
    let new_index = piece.index.is_some() && !same_index(call);
    (!starts_another(piece, call, new_id, new_index)).then_some(position)
}

fn starts_another(piece: &Piece<'_>, call: &Draft, new_id: bool, new_index: bool) -> bool {
    let named_again = !piece.name.is_empty() && !call.name.is_empty();
    if named_again && piece.name != call.name {
        return true;
    }
    if !(named_again || new_id || new_index) {
        return false;
    }
    let so_far = call.content.trim();
    let more = piece.arguments.trim_start();
    let is_whole = || so_far.ends_with('}') && serde_json::from_str::<IgnoredAny>(so_far).is_ok();
    // Calls that are streamed side by side each announce themselves under an index of their own.
    let announced = new_index && (named_again || new_id) && (new_id || so_far.is_empty() || piece.id.is_empty());
    match more.chars().next() {
        Some('{') => is_whole() || announced && named_again,
        // Only broken arguments start so.
        Some(_) => named_again && (is_whole() || announced && !so_far.starts_with('{')),
        None if new_id || new_index => announced || named_again && (so_far.is_empty() || is_whole()),
        // Without ids, the name alone opens each call. With them, this is only a repeat.
        None => call.id.as_str().is_empty() && is_whole(),
    }
}
