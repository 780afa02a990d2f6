//! How far the replay has come through each agent's script, and where it first left one.

use std::collections::{BTreeSet, HashMap};

use troupe::messages::ids::SessionId;
use troupe::messages::log::Event;

use super::names::Names;
use super::script::{self, Compare, Kind, Observer, Point, Script};
use crate::cli::sessions::text::{indented, one_line};

/// How many lines are shown from the first that differs, and how many characters around the first that does.
const SHOWN_LINES: usize = 6;
const SHOWN_CHARS: usize = 160;

pub(super) struct Progress {
    /// The root's is first.
    pub(super) scripts: Vec<Script>,
    pub(super) names: Names,
    pub(super) difference: Option<String>,
    pub(super) steps: usize,
    compare: Compare,
    live: HashMap<SessionId, Live>,
    /// By recorded id.
    positions: HashMap<SessionId, usize>,
    /// Which scripts have an agent.
    cast: Vec<bool>,
    /// Of each script that has one: the time of its next point, unless that only ends a turn.
    upcoming: BTreeSet<(u64, usize)>,
}

struct Live {
    parent: Option<SessionId>,
    script: Option<usize>,
    observer: Observer,
    children: Vec<SessionId>,
}

impl Progress {
    pub(super) fn new(scripts: Vec<Script>, names: Names, compare: Compare) -> Self {
        let positions = scripts.iter().enumerate().map(|(at, script)| (script.header.id.clone(), at)).collect();
        let (cast, live, upcoming) = (vec![false; scripts.len()], HashMap::new(), BTreeSet::new());
        let mut progress =
            Self { scripts, names, difference: None, steps: 0, compare, live, positions, cast, upcoming };
        let root = progress.scripts[0].header.id.clone();
        progress.enter(&root, None);
        progress.assign(&root, 0);
        progress
    }

    /// An agent has been made.
    pub(super) fn enter(&mut self, id: &SessionId, parent: Option<&SessionId>) {
        let (parent, observer) = (parent.cloned(), Observer::new(self.compare));
        self.live.entry(id.clone()).or_insert(Live { parent, script: None, observer, children: Vec::new() });
    }

    pub(super) fn script(&self, id: &SessionId) -> Option<&Script> {
        Some(&self.scripts[self.live.get(id)?.script?])
    }

    pub(super) fn hear(&mut self, id: &SessionId, event: &Event) {
        let Some(live) = self.live.get_mut(id).filter(|_| self.difference.is_none()) else { return };
        live.children.extend(script::children_named(std::slice::from_ref(event)));
        let point = live.observer.point(event);
        let Some(at) = live.script.or_else(|| self.recognise(id, &script::task(event)?)) else { return };
        script::arrivals(event).iter().for_each(|_| drop(self.scripts[at].arrivals.pop_front()));
        let Some(point) = point else { return };
        self.set_upcoming(at, false);
        match self.scripts[at].points.pop_front() {
            Some(expected) if expected.what == point.what && self.names.alike(&expected.text, &point.text) => {
                self.names.learn(&expected.text, &point.text);
                self.steps += usize::from(matches!(point.kind, Kind::Step));
            }
            None if self.scripts[at].cut_short => {}
            expected => self.difference = Some(self.describe(at, expected.as_ref(), Some(&point))),
        }
        self.set_upcoming(at, true);
    }

    /// Gives a new child the script of the recorded one that had its task, and if possible its place in line.
    fn recognise(&mut self, id: &SessionId, task: &str) -> Option<usize> {
        let parent = self.live.get(self.live.get(id)?.parent.as_ref()?)?;
        let recorded = &self.scripts[parent.script?];
        let same_place = parent.children.iter().position(|child| child == id).and_then(|at| recorded.children.get(at));
        let same_place = same_place.and_then(|child| self.positions.get(child)).copied();
        let found = same_place.into_iter().chain(0..self.scripts.len()).find(|at| {
            let child = &self.scripts[*at];
            !self.cast[*at]
                && child.header.owner() == Some(&recorded.header.id)
                && child.task.as_ref().is_some_and(|recorded| self.names.alike(recorded, task))
        });
        let Some(at) = found else {
            let (parent, task) = (one_line(recorded.header.id.as_str()), self.names.to_recorded(task));
            let task = indented(&excerpt(&task, 0), "  + ");
            self.difference = Some(format!("Session {parent} starts a subagent that the recording lacks:\n{task}"));
            return None;
        };
        self.assign(id, at);
        Some(at)
    }

    fn assign(&mut self, id: &SessionId, at: usize) {
        if self.names.alike(self.scripts[at].header.id.as_str(), id.as_str()) {
            self.names.learn(self.scripts[at].header.id.as_str(), id.as_str());
        }
        self.live.entry(id.clone()).and_modify(|live| live.script = Some(at));
        self.cast[at] = true;
        self.set_upcoming(at, true);
    }

    fn set_upcoming(&mut self, at: usize, listed: bool) {
        if let Some(next) = self.scripts[at].points.front().filter(|next| !matches!(next.kind, Kind::End(_))) {
            _ = if listed { self.upcoming.insert((next.time, at)) } else { self.upcoming.remove(&(next.time, at)) };
        }
    }

    /// Whether all that reached this agent from outside before its next point has done so again.
    pub(super) fn has_its_input(&self, id: &SessionId) -> bool {
        self.script(id).is_none_or(|script| {
            let next = [script.actions.front().map(|it| it.0), script.arrivals.front().map(|it| it.0)];
            next.into_iter().flatten().all(|seq| seq > script.horizon())
        })
    }

    /// Whether the other agents have done all that they had when this one's next point was logged.
    pub(super) fn is_its_turn(&self, id: &SessionId) -> bool {
        let next = self.script(id).and_then(|script| script.points.front());
        next.zip(self.upcoming.first()).is_none_or(|(next, (earliest, _))| *earliest >= next.time)
    }

    /// Whether its parent is where it was when this agent's next message to it arrived.
    pub(super) fn may_report(&self, id: &SessionId) -> bool {
        let Some((script, parent)) =
            self.script(id).and_then(|own| Some((own, self.positions.get(own.header.owner()?)?)))
        else {
            return true;
        };
        let parent = &self.scripts[*parent];
        let place = parent.arrivals.iter().position(|(_, sender)| sender.as_ref() == Some(&script.header.id));
        place.is_none_or(|place| place == 0 && parent.arrivals[0].0 < parent.horizon())
    }

    pub(super) fn is_complete(&self) -> bool {
        self.scripts.iter().all(|script| script.points.is_empty())
    }

    /// The replay has come to rest. What the recording has beyond that is the difference.
    pub(super) fn conclude(&mut self) {
        let next = self.scripts.iter().enumerate().filter_map(|(at, script)| Some((at, script.points.front()?)));
        let missing = next.min_by_key(|(_, point)| point.time).map(|(at, point)| self.describe(at, Some(point), None));
        self.difference = self.difference.take().or(missing);
    }

    /// The agent asks the model where the recording does not.
    pub(super) fn unexpected_request(&mut self, id: &SessionId) {
        let Some(at) = self.live.get(id).and_then(|live| live.script) else { return };
        let script = &self.scripts[at];
        let (what, place) = ("a request to the model".to_owned(), Default::default());
        let request = Point { seq: 0, time: 0, at: place, what, text: String::new(), kind: Kind::Other };
        let difference = self.describe(at, script.points.front(), Some(&request));
        self.difference.get_or_insert(difference);
    }

    fn describe(&self, at: usize, recorded: Option<&Point>, live: Option<&Point>) -> String {
        let id = one_line(self.scripts[at].header.id.as_str());
        let place = recorded.map_or("after its last event".to_owned(), |point| {
            format!("at event {} (turn {}, step {})", point.seq, point.at.turn, point.at.step)
        });
        let old = recorded.map_or("", |point| &point.text);
        let new = live.map(|point| self.names.to_recorded(&point.text)).unwrap_or_default();
        let same = old.lines().zip(new.lines()).take_while(|(old, new)| self.names.alike(old, new)).count();
        let [old, new] = [old, &new].map(|text| text.split_inclusive('\n').skip(same).collect::<String>());
        let column = old.chars().zip(new.chars()).take_while(|(old, new)| old == new && *old != '\n').count();
        let side = |name: &str, point: Option<&Point>, text: &str, margin| {
            let what = point.map_or("nothing more".to_owned(), |point| one_line(&point.what));
            let from = if same > 0 { format!(", from line {}", same + 1) } else { String::new() };
            format!("{name}: {what}{from}\n{}", indented(&excerpt(text, column), margin))
        };
        let (old, new) = (side("recorded", recorded, &old, "  - "), side("replayed", live, &new, "  + "));
        format!("Session {id} first differs {place}.\n{old}{new}")
    }
}

/// The first lines of `text`, with `column` of the first one in view.
fn excerpt(text: &str, column: usize) -> String {
    let lines = text.lines().take(SHOWN_LINES).enumerate().map(|(number, line)| {
        let skipped = if number == 0 { column.saturating_sub(SHOWN_CHARS / 2) } else { 0 };
        let shown: String = line.chars().skip(skipped).take(SHOWN_CHARS).collect();
        let [before, after] =
            [skipped > 0, line.chars().count() > skipped + SHOWN_CHARS].map(|cut| if cut { "…" } else { "" });
        format!("{before}{shown}{after}\n")
    });
    lines.collect()
}
