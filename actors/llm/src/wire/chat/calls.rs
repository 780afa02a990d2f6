//! Joins the pieces of tool calls. Servers leave out indexes and ids, repeat them, and change them midway.

use serde::de::IgnoredAny;

use crate::wire::reply::Draft;

/// What one delta says of a call. What it does not say is empty.
pub(super) struct Piece<'a> {
    pub(super) index: Option<i64>,
    pub(super) id: &'a str,
    pub(super) name: &'a str,
    pub(super) arguments: &'a str,
}

/// The calls of a reply so far.
#[derive(Default)]
pub(super) struct Calls(Vec<Call>);

struct Call {
    /// The index that the server last gave it.
    index: Option<i64>,
    block: usize,
}

impl Calls {
    pub(super) fn add(&mut self, index: Option<i64>, block: usize) {
        self.0.push(Call { index, block });
    }

    /// The block of the call that `piece` adds to, unless it starts another.
    pub(super) fn continued_by(&mut self, piece: &Piece<'_>, blocks: &[Draft]) -> Option<usize> {
        let same_id = |call: &Call| !piece.id.is_empty() && blocks[call.block].id.as_str() == piece.id;
        let same_index = |call: &Call| piece.index.is_some() && call.index == piece.index;
        // Of those that match equally well, this is the latest.
        let call = self.0.iter_mut().max_by_key(|call| (same_id(call), same_index(call)))?;
        let draft = &blocks[call.block];
        let new_id = !piece.id.is_empty() && !draft.id.as_str().is_empty() && !same_id(call);
        let new_index = piece.index.is_some() && !same_index(call);
        if starts_another(piece, draft, new_id, new_index) {
            return None;
        }
        call.index = piece.index.or(call.index);
        Some(call.block)
    }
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
