//! What a run came to, read from its log.

use serde_json::Value;
use troupe_messages::agent::{OutputSchema, StructuredOutput};
use troupe_messages::ids::Seq;
use troupe_messages::records::Ending;
use troupe_messages::session::State;

use crate::work::last_words;

/// The answer of a run, and why it is not a success if it is not.
pub(super) struct Verdict {
    pub(super) text: String,
    pub(super) value: Option<Value>,
    pub(super) problem: Option<Problem>,
}

pub(super) enum Problem {
    /// Running the same again would not help.
    Failed(String),
    /// It can be continued once the cause is mended.
    Halted(String),
    OutOfBudget(String),
}

impl Verdict {
    /// Judges the work from event `from` on. Only a completed turn with all that was asked for succeeds.
    pub(super) fn of(state: &State, from: Seq) -> Self {
        let wants_value = state.latest::<OutputSchema>().is_some_and(|output| output.schema.is_some());
        let given = state.events::<StructuredOutput>().last().filter(|event| wants_value && event.seq >= from);
        let value = given.and_then(|event| event.parse::<StructuredOutput>()).map(|output| output.value);
        let failed = |text: &str| Some(Problem::Failed(text.to_owned()));
        let problem = match &state.ending {
            _ if state.open.is_some() => Some(Problem::Halted("INTERRUPTED: the agent stopped in mid-turn".to_owned())),
            None => failed("NO_TASK: this session has never been given a task"),
            Some(Ending::Completed) if wants_value && value.is_none() => {
                failed("NO_STRUCTURED_OUTPUT: the model ended without a value that fits the schema")
            }
            Some(Ending::Completed) => None,
            Some(Ending::MaxTokens) => failed("MAX_TOKENS: a reply was cut off at the model's output limit"),
            Some(Ending::Budget { error }) => Some(Problem::OutOfBudget(error.to_string())),
            Some(Ending::Error { error }) => Some(Problem::Halted(error.to_string())),
            Some(other) => failed(&format!("{}: the turn ended as {other}", other.kind().to_uppercase())),
        };
        let text = value.as_ref().map_or_else(|| last_words(state, from), Value::to_string);
        Self { text, value, problem }
    }
}
