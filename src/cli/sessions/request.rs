//! `troupe sessions show --request N`: what the model saw, derived as the loop derives it.

use std::num::NonZeroUsize;

use anyhow::Context;
use troupe::messages::ids::{Seq, SessionId};
use troupe::messages::log::Event;
use troupe::messages::records::{StepEnd, StepStart};
use troupe::messages::store::Detail;
use troupe_client::transcript::ends_request;

use super::Archive;
use super::text::{count, safe_json};
use crate::cli::print;

/// For each request, the last event that went into it.
fn requests(events: &[Event]) -> Vec<Seq> {
    let mut requests: Vec<_> =
        events.iter().filter(|event| ends_request(event)).map(|end| end.seq.saturating_sub(1)).collect();
    let latest = events.iter().rfind(|event| ends_request(event) || event.is::<StepStart>() || event.is::<StepEnd>());
    if latest.is_some_and(Event::is::<StepStart>) {
        requests.extend(events.last().map(|last| last.seq));
    }
    requests
}

pub(super) async fn show(archive: &Archive, id: &SessionId, number: NonZeroUsize) -> anyhow::Result<()> {
    let requests = requests(&archive.read(id, Detail::WithoutChunks).await?.events);
    let missing = || format!("session {id} made {}, so there is no request {number}", count(requests.len(), "request"));
    let through = *requests.get(number.get() - 1).with_context(missing)?;
    let request = archive.client.model_request(id, through).await?;
    print(safe_json(&format!("{request:#}")))
}
