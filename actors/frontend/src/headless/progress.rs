//! Log events, in words for a person who is watching.

use serde::Deserialize;
use serde_json::Value;
use troupe_messages::llm::Failure;
use troupe_messages::log::{Event, Record, SurfaceOp};
use troupe_messages::records::{ActorRestarted, AssistantMessage, ToolCalled, ToolResult};

use crate::terminal::glimpse;

/// The arguments that say most about a call, best first.
const TELLING: [&str; 7] = ["command", "file_path", "pattern", "path", "description", "objective", "question"];

/// The record in `event`, unless it is compaction's stand-in for an earlier one.
pub(super) fn fresh<R: Record>(event: &Event) -> Option<R> {
    (event.surface_op == Some(SurfaceOp::Append)).then(|| event.parse())?
}

/// A line about a wait before another attempt. Even a log file needs it, or an outage is minutes of silence.
pub(super) fn retry(event: &Event) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Retry {
        failure: Failure,
        delay_ms: f64,
    }

    let data = (event.kind == "llm/retry").then(|| event.data.get())?;
    let Retry { failure, delay_ms } = serde_json::from_str(data).ok()?;
    Some(format!("retrying in {:.1} s after {}", delay_ms / 1000.0, glimpse(&failure.to_string())))
}

/// A line about `event`, if it deserves one.
pub(super) fn describe(event: &Event) -> Option<String> {
    if let Some(ToolCalled { name, arguments, .. }) = event.parse() {
        let arguments: Value = serde_json::from_str(&arguments).unwrap_or_default();
        let subject = TELLING.iter().find_map(|key| arguments[key].as_str());
        return Some(glimpse(&format!("{name} {}", subject.unwrap_or_default())));
    }
    if let Some(ToolResult { message, .. }) = fresh(event) {
        return (message.is_error == Some(true)).then(|| format!("  {}", glimpse(&message.text())));
    }
    if let Some(AssistantMessage { message, .. }) = fresh(event) {
        // A reply without calls is the answer, which goes to stdout.
        return message.calls().next().map(|_| glimpse(&message.text())).filter(|text| !text.is_empty());
    }
    if let Some(ActorRestarted { actor, cause, .. }) = event.parse() {
        return Some(format!("restarted {actor}: {}", glimpse(&cause)));
    }
    (event.kind == "compaction/start").then(|| "summarising the conversation".to_owned())
}
