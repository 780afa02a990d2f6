//! The routes that only look.

use actix_web::web::{self, Bytes};
use actix_web::{HttpResponse, Responder};
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use troupe_messages::frontend::Page;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::FirstLine;
use troupe_messages::records::AssistantChunk;
use troupe_messages::session::SessionError;
use troupe_messages::store::{Detail, Store};

use super::sessions::stored_tree;
use super::{Answer, Id, Shared, answer};
use crate::digest::ends_request;
use crate::error::{Problem, Result};
use crate::hub::Hub;

const PAGE: usize = 1000;

#[derive(Deserialize)]
pub(super) struct Range {
    #[serde(default)]
    from: Seq,
    limit: Option<usize>,
    chunks: Option<bool>,
}

pub(super) async fn health() -> Answer {
    answer(json!({"status": "ok"}))
}

pub(super) async fn metrics(hub: Shared) -> Result<HttpResponse> {
    let report = hub.metrics.report(&hub.agents().await?.loaded(), hub.asks.pending().len());
    Ok(HttpResponse::Ok().content_type("text/plain; version=0.0.4; charset=utf-8").body(report))
}

pub(super) async fn actors(hub: Shared) -> Answer {
    let root = hub.ctx.cell().root();
    answer(web::block(move || json!({"tree": root.tree()})).await?)
}

pub(super) async fn agents(hub: Shared, id: Id) -> Answer {
    hub.header(&id).await?;
    answer(json!({"agents": hub.tree(&id).await?}))
}

pub(super) async fn workflows(hub: Shared, id: Id) -> Answer {
    hub.header(&id).await?;
    answer(json!({"runs": hub.digest(&id).await?.own.runs}))
}

pub(super) async fn events(hub: Shared, id: Id, range: web::Query<Range>) -> Result<impl Responder> {
    hub.settle(&id).await?;
    let mut events = hub.sessions().await?.read(&id, range.from).await?;
    events.retain(|event| range.chunks != Some(false) || !event.is::<AssistantChunk>());
    Ok(web::Json(Page::new(events, range.from, range.limit.unwrap_or(PAGE))))
}

/// What the model was sent, derived from the log as the loop derives it.
pub(super) async fn request(hub: Shared, path: web::Path<(SessionId, Seq)>) -> Answer {
    let (sessions, (id, seq)) = (hub.sessions().await?, path.into_inner());
    hub.settle(&id).await?;
    if !sessions.read(&id, seq).await?.first().is_some_and(ends_request) {
        return Err(Problem::not_found(format!("event {seq} is not an assistant/message or an assistant/attempt")));
    }
    let state = sessions.inspect(&id, Some(seq.saturating_sub(1))).await?;
    let (config, tools) = state.prefix.map(|prefix| (prefix.config, prefix.tools)).unzip();
    let messages: Vec<_> = state.history.iter().map(|node| &node.message).collect();
    let system = state.system.map(|node| node.message.text());
    answer(json!({"config": config, "system": system, "tools": tools, "messages": messages}))
}

/// One log is in memory at a time. A failure cuts the response short, so that it cannot pass for whole.
pub(super) async fn export(hub: Shared, id: Id) -> Result<HttpResponse> {
    hub.sessions().await?.header(&id).await?;
    let logs = stream::iter(stored_tree(&hub, &id).await?).then(move |id| {
        let hub = hub.clone();
        async move { lines_of(&hub, &id).await.map_err(actix_web::Error::from) }
    });
    let logs = logs.filter(|log| std::future::ready(!log.as_ref().is_ok_and(Bytes::is_empty)));
    Ok(HttpResponse::Ok().content_type("application/x-ndjson").streaming(logs))
}

async fn lines_of(hub: &Hub, id: &SessionId) -> Result<Bytes> {
    let stored = match hub.ctx.await_service::<dyn Store>().await?.read(id, Detail::All).await {
        Err(SessionError::NotFound(_)) => return Ok(Bytes::new()),
        stored => stored?,
    };
    let write = move || {
        let first = serde_json::to_string(&FirstLine::new(stored.header));
        let lines = std::iter::once(first).chain(stored.events.iter().map(serde_json::to_string));
        lines.map(|line| Ok(line? + "\n")).collect::<serde_json::Result<String>>()
    };
    Ok(web::block(write).await?.map_err(Problem::internal)?.into())
}
