//! What a log may hold: turns nest steps, calls pair with results, and replacements fit the surface.

use std::ops::Range;

use troupe_messages::content::{Message, Node, Role};
use troupe_messages::ids::{CallId, Seq};
use troupe_messages::log::{Event, Replace, SurfaceOp};
use troupe_messages::records::{At, Queue};

use super::fact::{Fact, SurfaceMessage, in_history};

#[derive(Default)]
pub(super) struct Rules {
    position: Position,
    /// Every node, those that the history leaves out included: a replacement may name them.
    surface: Vec<Node>,
    /// While a batch is being judged: the surface before its first replacement.
    undo: Option<Option<Vec<Node>>>,
}

/// The part that is cheap to copy.
#[derive(Default, Clone)]
struct Position {
    next_seq: Seq,
    at: At,
    in_turn: bool,
    in_step: bool,
    /// Each with its `tool/call` event, if it has one.
    unanswered: Vec<(CallId, Option<Seq>)>,
    next_turn: usize,
    next_step: usize,
    /// The chunks that no reply or attempt has cited yet.
    chunks: Vec<Range<Seq>>,
}

fn require(holds: bool, why: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| why.to_owned())
}

impl Rules {
    pub(super) fn next_seq(&self) -> Seq {
        self.position.next_seq
    }

    /// Runs `judge`, and takes back all that it admitted if it fails.
    pub(super) fn all_or_none<T>(&mut self, judge: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, String> {
        let position = self.position.clone();
        let nodes = self.surface.len();
        self.undo = Some(None);
        let outcome = judge(self);
        let earlier = self.undo.take().flatten();
        if outcome.is_err() {
            self.position = position;
            if let Some(earlier) = earlier {
                self.surface = earlier;
            }
            self.surface.truncate(nodes);
        }
        outcome
    }

    /// Accounts for chunks up to `seq`, which a store may leave out.
    pub(super) fn skip_chunks_to(&mut self, seq: Seq) {
        let position = &mut self.position;
        match position.chunks.last_mut() {
            _ if seq <= position.next_seq => return,
            Some(run) if run.end == position.next_seq => run.end = seq,
            _ => position.chunks.push(position.next_seq..seq),
        }
        position.next_seq = seq;
    }

    /// What a new event cites unless it says otherwise.
    pub(super) fn sources(&self, event: &Event, fact: &Fact) -> Vec<Seq> {
        let chunks = || self.position.chunks.iter().cloned().flatten().collect();
        match fact {
            Fact::Attempt(_) => chunks(),
            Fact::Surface(shown) if event.surface_op == Some(SurfaceOp::Append) => match shown.message.role {
                Role::Assistant => chunks(),
                _ => {
                    self.answered_by(&shown.message).and_then(|at| self.position.unanswered[at].1).into_iter().collect()
                }
            },
            _ => Vec::new(),
        }
    }

    /// The one rule that stored logs are spared, since dsh does not enforce it: nothing comes between
    /// a call and its result. A request made from such a log is paired up when it is encoded.
    pub(super) fn check_new(&self, event: &Event, fact: &Fact) -> Result<(), String> {
        let moves_on = match fact {
            Fact::StepStart(_) | Fact::StepEnd(_) | Fact::TurnEnd(..) => true,
            Fact::Surface(shown) if event.surface_op == Some(SurfaceOp::Append) => {
                matches!(shown.message.role, Role::User | Role::Assistant)
            }
            _ => false,
        };
        match self.position.unanswered.first() {
            Some((call, _)) if moves_on => Err(format!("call {call:?} has no result yet", call = call.as_str())),
            _ => Ok(()),
        }
    }

    /// Moves past `event`, or says which rule it breaks.
    pub(super) fn admit(&mut self, event: &Event, mut fact: Fact) -> Result<Fact, String> {
        require(event.seq == self.position.next_seq, "it is out of order")?;
        require(event.source_event_seqs.iter().all(|source| *source < event.seq), "it cites a later event")?;
        let position = &mut self.position;
        match &mut fact {
            Fact::Chunk => self.skip_chunks_to(event.seq.saturating_add(1)),
            Fact::TurnStart(turn) => {
                require(!position.in_turn, "a turn is still open")?;
                require(*turn > position.at.turn, "that turn has been before")?;
                position.at = At::new(*turn, 0);
                position.in_turn = true;
            }
            Fact::TurnEnd(turn, _) => {
                require(position.in_turn && *turn == position.at.turn, "that turn is not open")?;
                require(!position.in_step, "a step is still open")?;
                position.in_turn = false;
                position.unanswered.clear();
            }
            Fact::StepStart(at) => {
                require(position.in_turn && at.turn == position.at.turn, "its turn is not open")?;
                require(!position.in_step, "a step is still open")?;
                require(at.step > position.at.step, "that step has been before")?;
                position.at = *at;
                position.in_step = true;
                position.unanswered.clear();
                position.chunks.clear();
            }
            Fact::StepEnd(at) => {
                require(position.in_step && *at == position.at, "that step is not open")?;
                position.in_step = false;
                position.unanswered.clear();
            }
            Fact::Splice(splice) => {
                let queued =
                    if splice.target == Queue::NextTurn { &mut position.next_turn } else { &mut position.next_step };
                require(splice.start.saturating_add(splice.removed_count) <= *queued, "it reaches past the queue")?;
                *queued = *queued - splice.removed_count + splice.inserted.len();
            }
            Fact::Attempt(_) => position.chunks.clear(),
            Fact::Call(id) => {
                let call = position.unanswered.iter_mut().find(|(call, _)| call == id);
                call.ok_or("the latest reply has no such unanswered call")?.1 = Some(event.seq);
            }
            Fact::Surface(shown) => match event.surface_op {
                Some(SurfaceOp::Replace(range)) => self.replace(event.seq, shown, range)?,
                _ => self.append(event.seq, shown)?,
            },
            Fact::Inherited => require(!position.in_turn, "a turn is still open")?,
            Fact::Prefix(_) | Fact::Other => {}
        }
        self.position.next_seq = event.seq.saturating_add(1);
        Ok(fact)
    }

    fn answered_by(&self, result: &Message) -> Option<usize> {
        self.position.unanswered.iter().position(|(call, _)| Some(call) == result.tool_call_id.as_ref())
    }

    fn append(&mut self, seq: Seq, shown: &SurfaceMessage) -> Result<(), String> {
        match shown.message.role {
            Role::Assistant => {
                require(self.position.in_turn, "no turn is open")?;
                self.position.unanswered = shown.message.calls().map(|call| (call.id.clone(), None)).collect();
                self.position.chunks.clear();
            }
            Role::Tool => {
                let call = self.answered_by(&shown.message).ok_or("the latest reply has no such unanswered call")?;
                self.position.unanswered.remove(call);
            }
            _ => {}
        }
        self.surface.push(Node::new(seq, shown.message.clone()));
        Ok(())
    }

    fn replace(&mut self, seq: Seq, shown: &mut SurfaceMessage, range: Replace) -> Result<(), String> {
        let find = |seq| {
            let position = self.surface.iter().position(|node| node.seq == seq);
            position.ok_or_else(|| format!("event {seq} is not on the surface"))
        };
        let first = find(range.start_seq)?;
        let last = find(range.end_seq)?;
        require(first <= last, "its range runs backwards")?;
        let shadowed = &self.surface[first..=last];
        let (results, mut calls) = unpaired(shadowed.iter().map(|node| &*node.message));
        // A call that an imported log never answered may go, unless its result lies outside the range.
        let later = &self.surface[last + 1..];
        let exchange = &later[..later.iter().take_while(|node| node.message.role != Role::Assistant).count()];
        let awaited = exchange.len() == later.len() && !self.position.unanswered.is_empty();
        calls.retain(|call| awaited || exchange.iter().any(|node| node.message.tool_call_id.as_ref() == Some(call)));
        require((results, calls) == unpaired([&*shown.message]), "it would part a call from its result")?;

        let visible = |nodes: &[Node]| nodes.iter().filter(|node| in_history(&node.message)).count();
        let start = visible(&self.surface[..first]);
        shown.replaces = Some(start..start + visible(shadowed));
        if let Some(earlier) = &mut self.undo {
            earlier.get_or_insert_with(|| self.surface.clone());
        }
        self.surface.splice(first..=last, [Node::new(seq, shown.message.clone())]);
        Ok(())
    }
}

/// The ids of the results whose call is not among `messages`, and of the calls whose result is not.
fn unpaired<'a>(messages: impl IntoIterator<Item = &'a Message>) -> (Vec<&'a CallId>, Vec<&'a CallId>) {
    let mut results = Vec::new();
    let mut calls = Vec::new();
    for message in messages {
        if let Some(answered) = &message.tool_call_id {
            match calls.iter().position(|call| *call == answered) {
                Some(call) => drop(calls.remove(call)),
                None => results.push(answered),
            }
        } else if message.role == Role::Assistant {
            calls = message.calls().map(|call| &call.id).collect();
        }
    }
    (results, calls)
}
