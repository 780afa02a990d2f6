//! A long history in a few large segments, so that a request costs the same however many messages it has.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Bytes;
use troupe_messages::content::{Node, Role};
use troupe_messages::ids::Seq;
use troupe_messages::llm::{Purpose, Request};

/// The fewest messages that are kept as one segment.
const SHORTEST: usize = 16;

/// Messages that every wire can write without a look at their neighbours.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub(super) nodes: &'a [Node],
    /// The greatest seq before them.
    pub(super) newest: Seq,
}

/// Adds the history to `out`, as the items of a JSON array. `items` does so for one span, and `cache_key`
/// stands for all else that its output depends on.
pub(super) fn write(
    request: &Request,
    cache_key: impl Hash,
    out: &mut Vec<Bytes>,
    items: impl Fn(Span, &mut Vec<Bytes>),
) {
    let mut rest = Span { nodes: &request.history, newest: 0 };
    // Only in a step does a seq vouch for its message, since the log invariant has checked that history.
    while request.purpose == Purpose::Step
        && let Some(closed) = rest.take_closed()
    {
        closed.write_as_one(&cache_key, out, &items);
        out.push(",".into());
    }
    items(rest, out);
}

impl Span<'_> {
    /// Splits off a start that later messages cannot change: it ends where a reply follows something else.
    fn take_closed(&mut self) -> Option<Self> {
        let is_reply = |at: usize| self.nodes[at].message.role == Role::Assistant;
        let end = (SHORTEST..self.nodes.len()).find(|at| is_reply(*at) && !is_reply(at - 1))?;
        let (nodes, rest) = self.nodes.split_at(end);
        let closed = Self { nodes, newest: self.newest };
        *self = Self { nodes: rest, newest: nodes.iter().map(|node| node.seq).fold(self.newest, Seq::max) };
        Some(closed)
    }

    /// The bytes are kept with the last message, in place of those of each.
    fn write_as_one(self, cache_key: impl Hash, out: &mut Vec<Bytes>, items: impl Fn(Span, &mut Vec<Bytes>)) {
        let [first, .., last] = self.nodes else { return items(self, out) };
        let mut key = DefaultHasher::new();
        (cache_key, self.newest, &first.message.id).hash(&mut key);
        self.nodes.iter().for_each(|node| node.seq.hash(&mut key));
        if let Some(kept) = last.message.encoded.get(key.finish()) {
            return out.push(kept);
        }
        let start = out.len();
        items(self, out);
        if self.nodes.iter().all(|node| node.message.images().next().is_none()) {
            let joined = out.split_off(start).concat();
            self.nodes.iter().for_each(|node| node.message.encoded.clear());
            out.push(last.message.encoded.get_or(key.finish(), || joined.into()));
        }
    }
}
