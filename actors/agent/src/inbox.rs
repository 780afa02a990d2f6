//! The durable inbox, as pure functions from a session's state to the splices that change it.

use std::sync::Arc;

use troupe_messages::agent::Delivery;
use troupe_messages::content::Message;
use troupe_messages::ids::MessageId;
use troupe_messages::log::Draft;
use troupe_messages::records::{InboxSpliced, Queue};
use troupe_messages::session::{Queued, State};

/// Queues the messages whose ids have not been seen before.
pub(crate) fn insert(state: &State, delivery: Delivery, mut messages: Vec<Message>) -> Option<Draft> {
    let (queue, end) = match delivery {
        Delivery::Followup => (Queue::NextTurn, state.next_turn.len()),
        _ => (Queue::NextStep, state.next_step.len()),
    };
    messages.retain(|message| !state.seen.contains(&message.id));
    (!messages.is_empty()).then(|| {
        let mut splice = InboxSpliced::new(queue, end, 0, messages.into_iter().map(Arc::new).collect());
        splice.quiet = delivery == Delivery::Inject;
        splice.into()
    })
}

/// What the next step takes: all that waits for a step, and at the start of a turn one follow-up.
pub(crate) fn claimable(state: &State) -> Vec<Arc<Message>> {
    let followup = state.next_turn.first().filter(|_| state.at.step == 0);
    state.next_step.iter().chain(followup).map(|queued| queued.message.clone()).collect()
}

pub(crate) fn ids(messages: &[Arc<Message>]) -> Vec<MessageId> {
    messages.iter().map(|message| message.id.clone()).collect()
}

/// Takes out the messages that `picks` accepts, in one splice for each run of them.
fn remove(state: &State, picks: impl Fn(&Queued) -> bool) -> Vec<Draft> {
    let mut splices = Vec::new();
    for (queue, messages) in [(Queue::NextStep, &state.next_step), (Queue::NextTurn, &state.next_turn)] {
        let mut kept = 0;
        for run in messages.chunk_by(|a, b| picks(a) == picks(b)) {
            if picks(&run[0]) {
                splices.push(InboxSpliced::new(queue, kept, run.len(), Vec::new()).into());
            } else {
                kept += run.len();
            }
        }
    }
    splices
}

/// Takes out all that would start a turn or keep one going. Injected context stays.
pub(crate) fn clear(state: &State) -> Vec<Draft> {
    remove(state, |queued| !queued.quiet)
}

/// Takes out the messages with these ids, as far as they are still there.
pub(crate) fn claim(state: &State, ids: Vec<MessageId>) -> Vec<Draft> {
    let ids: std::collections::HashSet<_> = ids.into_iter().collect();
    remove(state, |queued| ids.contains(&queued.message.id))
}
