//! The methods that only look.

use std::num::NonZeroUsize;

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use troupe_client::Page;
use troupe_kernel::Cell;
use troupe_messages::command;
use troupe_messages::host::Host;
use troupe_messages::ids::SessionId;
use troupe_messages::session::{Query, Summary};

use super::{Answer, Api};
use crate::sdk::error::{Code, Result};
use crate::sdk::feed::encode;
use crate::sdk::server::Message;
use crate::sdk::wire::Params;

const DEFAULT_LIST_LIMIT: usize = 100;

#[derive(Serialize)]
struct List {
    sessions: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    summary: Summary,
    open: bool,
    running: bool,
}

pub(super) async fn list(api: &Api, mut params: Params) -> Result<Answer> {
    let workspace = api.defaults()?.cwd;
    let mut query = Query::default();
    query.cwd = params.optional::<String>("cwd")?.map(|cwd| workspace.join(cwd).components().collect());
    query.children = params.optional("children")?.unwrap_or_default();
    query.unfinished = params.optional("unfinished")?.unwrap_or_default();
    query.limit = Some(params.optional("limit")?.map_or(DEFAULT_LIST_LIMIT, NonZeroUsize::get));
    params.finish()?;
    let stored = api.client.sessions().await?.list(query).await?;
    let ids = stored.iter().map(|summary| summary.header.id.clone()).collect();
    let open = api.server.ask(|reply| Message::AreOpen(ids, reply)).await?;
    let sessions = stored.into_iter().zip(open).map(|(summary, open)| {
        let running = api.client.loaded(&summary.header.id).is_some_and(|agent| agent.is_running());
        Listed { summary, open, running }
    });
    Answer::of(List { sessions: sessions.collect() })
}

/// Stored events, up to exactly the point in the live stream at which the response stands.
pub(super) async fn events(api: &Api, mut params: Params) -> Result<Answer> {
    let id: SessionId = params.required("sessionId")?;
    let from = params.optional("fromSeq")?.unwrap_or(0);
    let limit = params.optional("limit")?.map_or(usize::MAX, NonZeroUsize::get);
    params.finish()?;
    let hold = api.feed.hold(&id);
    // All that was sent before the hold is stored before the read, so there is no gap.
    api.client.flush(&id).await;
    let mut events = api.client.sessions().await?.read(&id, from).await?;
    // All that was read has reached the hold or passed it, so there is no repeat.
    api.client.flush(&id).await;
    api.client.ctx().drain().await;
    if let Some(held) = hold.first_seq().await {
        events.retain(|event| event.seq < held);
    }
    let page = Page::new(events, from, limit);
    Ok(Answer::Before(encode_off_arbiter(|| page).await?, hold))
}

pub(super) async fn commands(api: &Api, mut params: Params) -> Result<Answer> {
    let id = params.optional("sessionId")?;
    params.finish()?;
    let commands = match id {
        Some(id) => {
            let agent = api.agent(&id).await?;
            command::list(&agent.ctx(), &agent.header().cwd).await
        }
        None => command::list(api.client.ctx(), &api.client.ctx().service::<Host>()?.cwd).await,
    };
    Answer::of(json!({"commands": commands}))
}

pub(super) async fn tree(api: &Api, mut params: Params) -> Result<Answer> {
    let id = params.optional("sessionId")?;
    params.finish()?;
    let top = match id {
        // An agent's scope is one of the children of its own cell.
        Some(id) => api.agent(&id).await?.ctx().cell().parent(),
        None => Some(api.client.ctx().cell().root()),
    };
    Ok(Answer::Now(encode_off_arbiter(move || json!({"tree": top.as_ref().map(Cell::tree)})).await?))
}

/// For a result that grows with a log, or with the number of agents.
async fn encode_off_arbiter<T: Serialize>(result: impl FnOnce() -> T + Send + 'static) -> Result<Box<RawValue>> {
    let encoded = tokio::task::spawn_blocking(|| encode(result())).await;
    encoded.map_err(|error| Code::Internal.because(error.to_string()))?
}
