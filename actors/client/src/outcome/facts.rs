//! What a log says of one task.

use std::collections::HashMap;
use std::fmt;

use serde_json::Value;
use troupe_messages::agent::{OutputSchema, StructuredOutput};
use troupe_messages::goal::{GoalChanged, Phase};
use troupe_messages::ids::{MessageId, RunId, Seq, SessionId};
use troupe_messages::log::{Event, Record};
use troupe_messages::policy::{ApprovalAsked, ApprovalDecided};
use troupe_messages::records::{Cause, Ending};
use troupe_messages::session::State;
use troupe_messages::subagent::{ChildQueued, ChildSettled};
use troupe_messages::workflow::{Report, RunEnd, RunStart, StopReason, has_open_run};

/// Something that a person asked of an agent. It names a place in the log, so no earlier answer can pass for its own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Task {
    /// A prompt, and all the turns that follow from it.
    Prompt {
        /// No earlier event is part of it.
        from: Seq,
        /// The first turn that can answer it, or 0 for any.
        turn: u32,
    },
    /// A run of a workflow.
    Workflow(RunId),
    /// Whichever prompt or run is the newest when the log is judged.
    Latest,
}

impl Task {
    /// The task of a message that is about to be sent.
    pub fn of_prompt(state: &State, message: &MessageId) -> Self {
        // A resend starts no turn, so the answer that is there stands.
        if state.seen.contains(message) {
            return Self::Latest;
        }
        Self::Prompt { from: state.next_seq, turn: state.at.turn + 1 }
    }
}

/// The newest workflow run that a person started in this session, and the seq of its first event.
pub fn persons_run(state: &State) -> Option<(Seq, RunId)> {
    let own = state.events::<RunStart>().iter().rev().take_while(|event| event.seq >= state.own_from);
    let mut starts = own.filter_map(|event| Some((event.seq, event.parse::<RunStart>()?)));
    starts.find(|(_, start)| start.call_id.is_none()).map(|(seq, start)| (seq, start.run_id))
}

/// What a task has given. Unless it is done, this is partial work.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Answer {
    /// The model's last words on this task. Never those on an earlier one.
    pub text: String,
    /// The value that fits the output schema, or that the workflow returned.
    pub value: Option<Value>,
    /// The run's report, if the task is a workflow.
    pub report: Option<Box<Report>>,
}

/// The answer as a command prints it: the value if there is one, or else the text.
impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.value, &self.report) {
            (Some(Value::String(text)), Some(_)) => f.write_str(text),
            (Some(value), Some(_)) => write!(f, "{value:#}"),
            (Some(value), None) => write!(f, "{value}"),
            (None, _) => f.write_str(&self.text),
        }
    }
}

/// All that an outcome depends on, besides who holds the session.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    /// A turn is open, or input waits for one. For a workflow: a run is open.
    pub unfinished: bool,
    /// The tool whose call waits for approval in the open turn.
    pub awaiting_approval: Option<String>,
    /// The task is a workflow run.
    pub is_workflow: bool,
    /// That run's report, once it has ended or paused.
    pub report: Option<Report>,
    /// How the task's last turn ended.
    pub ending: Option<Ending>,
    /// Why the goal was given up during the task.
    pub blocked_goal: Option<String>,
    /// The task has an output schema, and no value that fits it.
    pub lacks_value: bool,
    /// The text and value of its turns.
    pub answer: Answer,
}

impl Facts {
    pub(super) fn of(state: &State, task: &Task) -> Self {
        match task {
            Task::Prompt { from, turn } => Self::of_prompt(state, *from, *turn),
            Task::Workflow(run) => Self::of_workflow(state, run),
            Task::Latest => match persons_run(state) {
                Some((start, run)) if Some(start) > state.last_prompt && !state.has_work() => {
                    Self::of_workflow(state, &run)
                }
                _ => Self::of_prompt(state, state.last_prompt.unwrap_or(0), 0),
            },
        }
    }

    fn of_workflow(state: &State, run: &RunId) -> Self {
        Self { unfinished: has_open_run(state), is_workflow: true, report: Report::of(state, run), ..Self::default() }
    }

    fn of_prompt(state: &State, from: Seq, turn: u32) -> Self {
        // If it was queued behind another prompt, that one's answer lies between.
        let answered_from = state.last_prompt.unwrap_or(0).max(from);
        let value = since::<StructuredOutput>(state, answered_from).map(|output| output.value);
        let ending = match &state.ending {
            // A cancel took the prompt out of the inbox before its turn began.
            _ if state.at.turn < turn => Some(cancelled()),
            Some(Ending::Completed) => {
                children_cut_short(state, from).or_else(|| runs_cut_short(state, from)).or(Some(Ending::Completed))
            }
            other => other.clone(),
        };
        Self {
            unfinished: state.has_work(),
            awaiting_approval: awaiting_approval(state),
            ending,
            blocked_goal: since(state, from).and_then(why_blocked),
            lacks_value: value.is_none() && had_schema(state),
            answer: Answer { text: state.last_words(answered_from).unwrap_or_default(), value, report: None },
            ..Self::default()
        }
    }
}

fn cancelled() -> Ending {
    Ending::Aborted { reason: Cause::user() }
}

/// The records of one type that this session wrote, each with its seq.
fn own_records<R: Record>(state: &State) -> impl Iterator<Item = (Seq, R)> {
    let own = state.events::<R>().iter().filter(|event| event.seq >= state.own_from);
    own.filter_map(|event| Some((event.seq, event.parse()?)))
}

/// Whether the model has taken a step since event `seq`.
fn was_heard(state: &State, seq: Seq) -> bool {
    state.history.last().is_some_and(|node| node.seq > seq)
}

/// A turn may complete while subagents work on for it. If the model never got their reports, this is why.
fn children_cut_short(state: &State, from: Seq) -> Option<Ending> {
    let mut given = HashMap::<SessionId, usize>::new();
    let mut awaited = HashMap::new();
    for (seq, queued) in own_records::<ChildQueued>(state) {
        let count = given.entry(queued.child_id.clone()).or_default();
        *count += 1;
        if queued.notify && seq >= from {
            awaited.insert(queued.child_id, *count);
        }
    }
    if awaited.is_empty() {
        return None;
    }
    for (seq, settled) in own_records::<ChildSettled>(state) {
        if awaited.get(&settled.child_id).is_none_or(|count| settled.through < *count) {
            continue;
        }
        if was_heard(state, seq) {
            awaited.remove(&settled.child_id);
        } else if matches!(settled.outcome.ending, Ending::Aborted { .. }) {
            return Some(cancelled());
        }
    }
    (!awaited.is_empty()).then_some(Ending::Interrupted)
}

/// Likewise for the workflows that the model started in the background.
fn runs_cut_short(state: &State, from: Seq) -> Option<Ending> {
    let mut runs = own_records::<RunStart>(state).filter(|(seq, start)| *seq >= from && start.background);
    runs.find_map(|(_, start)| {
        let ended = own_records::<RunEnd>(state).find(|(_, RunEnd(report))| report.run_id == start.run_id);
        match Report::of(state, &start.run_id) {
            _ if ended.is_some_and(|(seq, _)| was_heard(state, seq)) => None,
            Some(Report { stop_reason: StopReason::Budget, error: Some(error), .. }) => Some(Ending::Budget { error }),
            Some(Report { stop_reason: StopReason::Cancelled, .. }) => Some(cancelled()),
            _ => Some(Ending::Interrupted),
        }
    })
}

/// The newest record of one type, unless it is older than `from`.
fn since<R: Record>(state: &State, from: Seq) -> Option<R> {
    state.events::<R>().last().filter(|event| event.seq >= from)?.parse()
}

/// Whether a schema was in force at the model's last step. One that was set later is for the next task.
fn had_schema(state: &State) -> bool {
    let during = state.own_from..state.history.last().map_or(0, |node| node.seq);
    let set = state.events::<OutputSchema>().iter().rfind(|event| during.contains(&event.seq));
    set.and_then(Event::parse::<OutputSchema>).is_some_and(|set| set.schema.is_some())
}

/// Why the goal was given up, if this change does that.
pub(crate) fn why_blocked(change: GoalChanged) -> Option<String> {
    let goal = change.goal.filter(|goal| goal.phase == Phase::Blocked)?;
    Some(goal.blocked_reason.map_or_else(|| "no reason was given".to_owned(), |reason| reason.message))
}

fn awaiting_approval(state: &State) -> Option<String> {
    let started = state.open.as_ref()?.unanswered.iter().filter_map(|call| call.started).min()?;
    let is_decided = |asked: &ApprovalAsked| state.own::<ApprovalDecided>().rev().any(|decided| decided.id == asked.id);
    let recent = state.events::<ApprovalAsked>().iter().rev().take_while(|event| event.seq > started);
    recent.filter_map(Event::parse::<ApprovalAsked>).find(|asked| !is_decided(asked)).map(|asked| asked.tool_name)
}
