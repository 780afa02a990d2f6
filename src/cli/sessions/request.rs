//! `troupe sessions show --request N`: what the model saw, derived as the loop derives it.

use std::num::NonZeroUsize;

use anyhow::Context;
use serde_json::json;
use troupe::messages::ids::{Seq, SessionId};
use troupe::messages::log::{Event, SurfaceOp};
use troupe::messages::records::{AssistantAttempt, AssistantMessage, StepEnd, StepStart};
use troupe::messages::store::Detail;

use super::Archive;
use super::text::{count, safe_json};
use crate::cli::print;

/// Whether `event` is the outcome of a request.
pub(super) fn ends_one(event: &Event) -> bool {
    event.is::<AssistantAttempt>() || (event.is::<AssistantMessage>() && event.surface_op == Some(SurfaceOp::Append))
}

/// For each request, the last event that went into it.
fn requests(events: &[Event]) -> Vec<Seq> {
    let mut requests: Vec<_> =
        events.iter().filter(|event| ends_one(event)).map(|end| end.seq.saturating_sub(1)).collect();
    let latest = events.iter().rfind(|event| ends_one(event) || event.is::<StepStart>() || event.is::<StepEnd>());
    if latest.is_some_and(Event::is::<StepStart>) {
        requests.extend(events.last().map(|last| last.seq));
    }
    requests
}

pub(super) async fn show(archive: &Archive, id: &SessionId, number: NonZeroUsize) -> anyhow::Result<()> {
    let requests = requests(&archive.read(id, Detail::WithoutChunks).await?.events);
    let missing = || format!("session {id} made {}, so there is no request {number}", count(requests.len(), "request"));
    let through = *requests.get(number.get() - 1).with_context(missing)?;
    let state = archive.sessions.inspect(id, Some(through)).await?;
    let request = json!({
        "config": state.prefix.as_ref().map(|prefix| &prefix.config),
        "system": state.system.map(|node| node.message.text()),
        "tools": state.prefix.as_ref().map(|prefix| &prefix.tools),
        "messages": state.history.iter().map(|node| &node.message).collect::<Vec<_>>(),
    });
    print(safe_json(&format!("{request:#}")))
}
