//! What a run came to, read from its log.

use serde_json::Value;
use troupe_messages::agent::StructuredOutput;
use troupe_messages::ids::Seq;
use troupe_messages::records::Ending;
use troupe_messages::session::State;
use troupe_messages::workflow::{Report, StopReason};

use crate::work::{output_schema, persons_run};

/// The answer of a run, and why it is not a success if it is not.
pub(super) struct Verdict {
    pub(super) text: String,
    pub(super) value: Option<Value>,
    pub(super) problem: Option<Problem>,
    /// What to say on stderr although the run succeeded.
    pub(super) remark: Option<String>,
}

pub(super) enum Problem {
    /// Running the same again would not help.
    Failed(String),
    /// It can be continued once the cause is mended.
    Halted(String),
    OutOfBudget(String),
}

impl Verdict {
    /// Judges the work from event `from` on.
    pub(super) fn of(state: &State, from: Seq) -> Self {
        match persons_run(state).filter(|(start, _)| *start >= from) {
            Some((_, report)) => Self::of_workflow(report),
            None => Self::of_turns(state, from),
        }
    }

    fn of_workflow(report: Option<Report>) -> Self {
        let Some(report) = report else {
            let problem = Problem::Halted("INTERRUPTED: the workflow did not go on; is its row disabled?".to_owned());
            return Self { text: String::new(), value: None, problem: Some(problem), remark: None };
        };
        let summary = report.to_string();
        let (problem, remark) = match report.stop_reason {
            _ if report.succeeded() => (None, Some(summary)),
            StopReason::Budget => (Some(Problem::OutOfBudget(summary)), None),
            _ => (Some(Problem::Failed(summary)), None),
        };
        let value = (report.stop_reason == StopReason::Completed).then_some(report.value);
        let text = value.as_ref().map(|value| value.as_str().map_or_else(|| format!("{value:#}"), str::to_owned));
        Self { text: text.unwrap_or_default(), value, problem, remark }
    }

    /// Only a completed turn with all that was asked for succeeds.
    fn of_turns(state: &State, from: Seq) -> Self {
        let wants_value = output_schema(state).is_some();
        let given = state.events::<StructuredOutput>().last().filter(|event| wants_value && event.seq >= from);
        let value = given.and_then(|event| event.parse::<StructuredOutput>()).map(|output| output.value);
        let failed = |text: &str| Some(Problem::Failed(text.to_owned()));
        let problem = match &state.ending {
            _ if state.open.is_some() => Some(Problem::Halted("INTERRUPTED: the agent stopped in mid-turn".to_owned())),
            None => failed("NO_TASK: this session has never been given a task"),
            Some(Ending::Completed) if wants_value && value.is_none() => {
                failed("NO_STRUCTURED_OUTPUT: the model ended without a value that fits the schema")
            }
            Some(Ending::Completed) => blocked_goal(state, from).map(Problem::Failed),
            Some(Ending::MaxTokens) => failed("MAX_TOKENS: a reply was cut off at the model's output limit"),
            Some(Ending::Budget { error }) => Some(Problem::OutOfBudget(error.to_string())),
            Some(Ending::Error { error }) => Some(Problem::Halted(error.to_string())),
            Some(other) => failed(&format!("{}: the turn ended as {other}", other.kind().to_uppercase())),
        };
        let text = value.as_ref().map_or_else(|| state.last_words(from).unwrap_or_default(), Value::to_string);
        Self { text, value, problem, remark: None }
    }
}

/// Why the session's goal was given up, if that happened from event `from` on.
fn blocked_goal(state: &State, from: Seq) -> Option<String> {
    let change = state.records.get("goal/change")?.last().filter(|event| event.seq >= from)?;
    let goal = serde_json::from_str::<Value>(change.data.get()).ok()?.get_mut("goal")?.take();
    let reason = goal["blockedReason"]["message"].as_str().unwrap_or("no reason was given");
    (goal["phase"] == "blocked").then(|| format!("GOAL_BLOCKED: {reason}"))
}
