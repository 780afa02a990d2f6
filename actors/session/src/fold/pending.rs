//! Whether continuing a session would do anything. An agent may be idle while work goes on for it.

use std::collections::HashMap;

use troupe_messages::goal::{GoalActivation, GoalChanged, Phase};
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::{Event, Record};
use troupe_messages::records::Ending;
use troupe_messages::session::State;
use troupe_messages::subagent::{self, ChildQueued, ChildSettled};
use troupe_messages::workflow::{self, RunStart, has_open_run};

/// The notices that a session waits for. It reads each event once, and only while the session is idle.
#[derive(Default)]
pub(crate) struct PendingWork {
    /// How many events of each type have been read.
    read: HashMap<&'static str, usize>,
    /// How many pieces of work each child has been given.
    given: HashMap<SessionId, usize>,
    /// For children at work, the last piece whose end is to be reported.
    awaited: HashMap<SessionId, usize>,
    notices: Vec<MessageId>,
}

/// `pending` belongs to this session, and is made once the session needs one.
pub(crate) fn is_unfinished(state: &State, pending: &mut Option<Box<PendingWork>>) -> bool {
    if state.has_work() || has_open_run(state) || goal_is_due(state) {
        return true;
    }
    let delegates = !state.events::<ChildQueued>().is_empty() || !state.events::<RunStart>().is_empty();
    delegates && pending.get_or_insert_default().any(state)
}

impl PendingWork {
    fn any(&mut self, state: &State) -> bool {
        for queued in self.unread::<ChildQueued>(state) {
            let given = self.given.entry(queued.child_id.clone()).or_default();
            *given += 1;
            if queued.notify {
                self.awaited.insert(queued.child_id, *given);
            }
        }
        for settled in self.unread::<ChildSettled>(state) {
            if self.awaited.get(&settled.child_id).is_some_and(|piece| *piece <= settled.through) {
                self.awaited.remove(&settled.child_id);
            }
            if settled.notify {
                self.notices.push(subagent::notice_id(&settled.child_id, settled.through));
            }
        }
        let runs = self.unread::<RunStart>(state);
        self.notices.extend(runs.iter().filter(|run| run.background).map(|run| workflow::notice_id(&run.run_id)));
        self.notices.retain(|id| !state.seen.contains(id));
        !self.awaited.is_empty() || !self.notices.is_empty()
    }

    fn unread<R: Record>(&mut self, state: &State) -> Vec<R> {
        let events = state.events::<R>();
        let from = self.read.insert(R::TYPE, events.len()).unwrap_or(0);
        events[from..].iter().filter(|event| event.seq >= state.own_from).filter_map(Event::parse).collect()
    }
}

/// Whether an armed goal is between two rounds.
fn goal_is_due(state: &State) -> bool {
    let Some(activation) = state.own::<GoalActivation>().next_back().filter(|it| it.armed) else { return false };
    let goal = state.latest::<GoalChanged>().and_then(|change| change.goal);
    let ended_well = matches!(state.ending, None | Some(Ending::Completed | Ending::MaxTokens));
    goal.is_some_and(|goal| goal.phase == Phase::Active) && (ended_well || activation.turns == state.at.turn)
}
