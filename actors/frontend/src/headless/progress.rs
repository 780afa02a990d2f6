//! Log events, in words for a person who is watching.

use troupe_messages::frontend::{fresh, headline, remark};
use troupe_messages::log::Event;
use troupe_messages::records::{AssistantMessage, ToolCalled, ToolResult};
use troupe_text::glimpse;

/// A line about `event`, if it deserves one.
pub(super) fn describe(event: &Event) -> Option<String> {
    if let Some(ToolCalled { name, arguments, .. }) = event.parse() {
        return Some(headline(&name, &serde_json::from_str(&arguments).unwrap_or_default()));
    }
    if let Some(ToolResult { message, .. }) = fresh(event) {
        return (message.is_error == Some(true)).then(|| format!("  {}", glimpse(&message.text())));
    }
    if let Some(AssistantMessage { message, .. }) = fresh(event) {
        // A reply without calls is the answer, which goes to stdout.
        return message.calls().next().map(|_| glimpse(&message.text())).filter(|text| !text.is_empty());
    }
    remark(event)
}
