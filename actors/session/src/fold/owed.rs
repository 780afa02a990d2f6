//! Whether continuing a session would do anything. An agent may be idle while work goes on for it.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::{Event, Record};
use troupe_messages::records::Ending;
use troupe_messages::session::State;
use troupe_messages::workflow::{RunStart, has_open_run};
use troupe_messages::{subagent, workflow};

/// The notices that a session waits for. It reads each event once, and only while the session is idle.
#[derive(Default)]
pub(crate) struct Owed {
    /// How many events of each type have been read.
    read: HashMap<&'static str, usize>,
    /// How many pieces of work each child has been given.
    given: HashMap<SessionId, usize>,
    /// For children at work, the last piece whose end is to be reported.
    awaited: HashMap<SessionId, usize>,
    notices: Vec<MessageId>,
}

/// What `subagent/queued` and `subagent/settled` say of a child.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Child {
    child_id: SessionId,
    notify: bool,
    #[serde(default)]
    through: usize,
}

/// `owed` belongs to this session, and is made once the session needs one.
pub(crate) fn is_unfinished(state: &State, owed: &mut Option<Box<Owed>>) -> bool {
    if state.has_work() || has_open_run(state) || goal_is_due(state) {
        return true;
    }
    let delegates = [QUEUED, RunStart::TYPE].iter().any(|kind| state.records.contains_key(*kind));
    delegates && owed.get_or_insert_default().any(state)
}

const QUEUED: &str = "subagent/queued";

impl Owed {
    fn any(&mut self, state: &State) -> bool {
        for queued in self.fresh::<Child>(state, QUEUED) {
            let given = self.given.entry(queued.child_id.clone()).or_default();
            *given += 1;
            if queued.notify {
                self.awaited.insert(queued.child_id, *given);
            }
        }
        for settled in self.fresh::<Child>(state, "subagent/settled") {
            if self.awaited.get(&settled.child_id).is_some_and(|piece| *piece <= settled.through) {
                self.awaited.remove(&settled.child_id);
            }
            if settled.notify {
                self.notices.push(subagent::notice_id(&settled.child_id, settled.through));
            }
        }
        let runs = self.fresh::<RunStart>(state, RunStart::TYPE);
        self.notices.extend(runs.iter().filter(|run| run.background).map(|run| workflow::notice_id(&run.run_id)));
        self.notices.retain(|id| !state.seen.contains(id));
        !self.awaited.is_empty() || !self.notices.is_empty()
    }

    fn fresh<T: DeserializeOwned>(&mut self, state: &State, kind: &'static str) -> Vec<T> {
        let events = own(state, kind);
        let from = self.read.insert(kind, events.len()).unwrap_or(0);
        events.iter().skip(from).filter_map(|event| serde_json::from_str(event.data.get()).ok()).collect()
    }
}

fn own<'a>(state: &'a State, kind: &str) -> &'a [Event] {
    let events = state.records.get(kind).map_or(&[][..], Vec::as_slice);
    &events[events.partition_point(|event| event.seq < state.own_from)..]
}

/// Whether an armed goal is between two rounds.
fn goal_is_due(state: &State) -> bool {
    let data = |event: &Event| serde_json::from_str::<serde_json::Value>(event.data.get()).ok();
    let Some(activation) = own(state, "goal/activation").last().and_then(data) else { return false };
    let change = state.records.get("goal/change").and_then(|events| data(events.last()?)).unwrap_or_default();
    let sound = matches!(state.ending, None | Some(Ending::Completed | Ending::MaxTokens));
    activation["armed"] == true
        && change["goal"]["phase"] == "active"
        && (sound || activation["turns"] == state.at.turn)
}
