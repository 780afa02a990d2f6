//! How far the replay has come through each agent's recording, and where it first left one.

use std::collections::{BTreeSet, HashMap};

use troupe::messages::ids::SessionId;
use troupe::messages::log::Event;

use super::names::Names;
use super::recording::{self, Compare, Kind, Point, PointReader, Recording};
use crate::cli::sessions::text::{indented, one_line};

/// How many lines are shown from the first that differs, and how many characters around the first that does.
const SHOWN_LINES: usize = 6;
const SHOWN_CHARS: usize = 160;

pub(super) struct Progress {
    /// The root's is first.
    pub(super) recordings: Vec<Recording>,
    pub(super) names: Names,
    pub(super) difference: Option<String>,
    pub(super) steps: usize,
    compare: Compare,
    live: HashMap<SessionId, Live>,
    /// By recorded id.
    positions: HashMap<SessionId, usize>,
    /// Which recordings have an agent.
    assigned: Vec<bool>,
    /// Of each recording that has one: the time of its next point, unless that only ends a turn.
    upcoming: BTreeSet<(u64, usize)>,
}

struct Live {
    parent: Option<SessionId>,
    recording: Option<usize>,
    reader: PointReader,
    children: Vec<SessionId>,
}

impl Progress {
    pub(super) fn new(recordings: Vec<Recording>, names: Names, compare: Compare) -> Self {
        let positions =
            recordings.iter().enumerate().map(|(at, recording)| (recording.header.id.clone(), at)).collect();
        let root = recordings[0].header.id.clone();
        let mut progress = Self {
            assigned: vec![false; recordings.len()],
            recordings,
            names,
            difference: None,
            steps: 0,
            compare,
            live: HashMap::new(),
            positions,
            upcoming: BTreeSet::new(),
        };
        progress.add_agent(root.clone(), None);
        progress.assign(&root, 0);
        progress
    }

    pub(super) fn add_agent(&mut self, id: SessionId, parent: Option<SessionId>) {
        let reader = PointReader::new(self.compare);
        self.live.entry(id).or_insert(Live { parent, recording: None, reader, children: Vec::new() });
    }

    pub(super) fn recording(&self, id: &SessionId) -> Option<&Recording> {
        Some(&self.recordings[self.live.get(id)?.recording?])
    }

    pub(super) fn compare(&mut self, id: &SessionId, event: &Event) {
        let Some(live) = self.live.get_mut(id).filter(|_| self.difference.is_none()) else { return };
        live.children.extend(recording::children_named(std::slice::from_ref(event)));
        let point = live.reader.point(event);
        let Some(at) = live.recording.or_else(|| self.recognise(id, &recording::task(event)?)) else { return };
        for _ in recording::arrivals(event) {
            self.recordings[at].arrivals.pop_front();
        }
        let Some(point) = point else { return };
        self.set_upcoming(at, false);
        match self.recordings[at].points.pop_front() {
            Some(expected) if expected.what == point.what && self.names.alike(&expected.text, &point.text) => {
                self.names.learn(&expected.text, &point.text);
                self.steps += usize::from(matches!(point.kind, Kind::Step));
            }
            None if self.recordings[at].cut_short => {}
            expected => self.difference = Some(self.describe(at, expected.as_ref(), Some(&point))),
        }
        self.set_upcoming(at, true);
    }

    /// Gives a new child the recording of the recorded one that had its task, and if possible its place in line.
    fn recognise(&mut self, id: &SessionId, task: &str) -> Option<usize> {
        let parent = self.live.get(self.live.get(id)?.parent.as_ref()?)?;
        let recorded = &self.recordings[parent.recording?];
        let same_place = parent.children.iter().position(|child| child == id).and_then(|at| recorded.children.get(at));
        let same_place = same_place.and_then(|child| self.positions.get(child)).copied();
        let found = same_place.into_iter().chain(0..self.recordings.len()).find(|at| {
            let child = &self.recordings[*at];
            !self.assigned[*at]
                && child.header.owner() == Some(&recorded.header.id)
                && child.task.as_ref().is_some_and(|recorded| self.names.alike(recorded, task))
        });
        let Some(at) = found else {
            let parent = one_line(recorded.header.id.as_str());
            let task = indented(&excerpt(&self.names.to_recorded(task), 0), "  + ");
            self.difference = Some(format!("Session {parent} starts a subagent that the recording lacks:\n{task}"));
            return None;
        };
        self.assign(id, at);
        Some(at)
    }

    fn assign(&mut self, id: &SessionId, at: usize) {
        if self.names.alike(self.recordings[at].header.id.as_str(), id.as_str()) {
            self.names.learn(self.recordings[at].header.id.as_str(), id.as_str());
        }
        self.live.entry(id.clone()).and_modify(|live| live.recording = Some(at));
        self.assigned[at] = true;
        self.set_upcoming(at, true);
    }

    fn set_upcoming(&mut self, at: usize, listed: bool) {
        if let Some(next) = self.recordings[at].points.front().filter(|next| !matches!(next.kind, Kind::End(_))) {
            _ = if listed { self.upcoming.insert((next.time, at)) } else { self.upcoming.remove(&(next.time, at)) };
        }
    }

    /// Whether all that reached this agent from outside before its next point has done so again.
    pub(super) fn has_its_input(&self, id: &SessionId) -> bool {
        self.recording(id).is_none_or(|recording| {
            let next = [recording.actions.front().map(|it| it.0), recording.arrivals.front().map(|it| it.0)];
            next.into_iter().flatten().all(|seq| seq > recording.next_point_seq())
        })
    }

    /// Whether the other agents have done all that they had when this one's next point was logged.
    pub(super) fn is_its_turn(&self, id: &SessionId) -> bool {
        let next = self.recording(id).and_then(|recording| recording.points.front());
        next.zip(self.upcoming.first()).is_none_or(|(next, (earliest, _))| *earliest >= next.time)
    }

    /// Whether its parent is where it was when this agent's next message to it arrived.
    pub(super) fn may_report(&self, id: &SessionId) -> bool {
        let Some((recording, parent)) =
            self.recording(id).and_then(|own| Some((own, self.positions.get(own.header.owner()?)?)))
        else {
            return true;
        };
        let parent = &self.recordings[*parent];
        let place = parent.arrivals.iter().position(|(_, sender)| sender.as_ref() == Some(&recording.header.id));
        place.is_none_or(|place| place == 0 && parent.arrivals[0].0 < parent.next_point_seq())
    }

    pub(super) fn is_complete(&self) -> bool {
        self.recordings.iter().all(|recording| recording.points.is_empty())
    }

    /// The replay has come to rest. What the recording has beyond that is the difference.
    pub(super) fn conclude(&mut self) {
        let next =
            self.recordings.iter().enumerate().filter_map(|(at, recording)| Some((at, recording.points.front()?)));
        let missing = next.min_by_key(|(_, point)| point.time).map(|(at, point)| self.describe(at, Some(point), None));
        self.difference = self.difference.take().or(missing);
    }

    /// The agent asks the model where the recording does not.
    pub(super) fn unexpected_request(&mut self, id: &SessionId) {
        let Some(at) = self.live.get(id).and_then(|live| live.recording) else { return };
        let recording = &self.recordings[at];
        let what = "a request to the model".to_owned();
        let request = Point { seq: 0, time: 0, at: Default::default(), what, text: String::new(), kind: Kind::Other };
        let difference = self.describe(at, recording.points.front(), Some(&request));
        self.difference.get_or_insert(difference);
    }

    fn describe(&self, at: usize, recorded: Option<&Point>, live: Option<&Point>) -> String {
        let id = one_line(self.recordings[at].header.id.as_str());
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
        let old = side("recorded", recorded, &old, "  - ");
        let new = side("replayed", live, &new, "  + ");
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
