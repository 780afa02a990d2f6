//! The methods that only look.

use std::num::NonZeroUsize;

use serde::Serialize;
use serde_json::json;
use troupe_kernel::Cell;
use troupe_messages::agent::Agents;
use troupe_messages::command;
use troupe_messages::frontend::Page;
use troupe_messages::host::Host;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::session::{Query, Summary};

use super::error::{Code, Result};
use super::server::{Answer, Server, encode, off_arbiter};
use super::wire::Params;

const DEFAULT_LIST_LIMIT: usize = 100;

pub(super) async fn list(server: &Server, mut params: Params) -> Result<Answer> {
    #[derive(Serialize)]
    struct Line {
        #[serde(flatten)]
        summary: Summary,
        open: bool,
        running: bool,
    }

    let (workspace, mut query) = (server.defaults()?.cwd.clone(), Query::default());
    query.cwd = params.optional::<String>("cwd")?.map(|cwd| workspace.join(cwd).components().collect());
    query.children = params.optional("children")?.unwrap_or_default();
    query.unfinished = params.optional("unfinished")?.unwrap_or_default();
    query.limit = Some(params.optional("limit")?.map_or(DEFAULT_LIST_LIMIT, NonZeroUsize::get));
    params.finish()?;
    let agents = server.agents().await?;
    let lines = server.sessions().await?.list(query).await?.into_iter().map(|summary| Line {
        open: server.open.contains(&summary.header.id),
        running: agents.get(&summary.header.id).is_some_and(|agent| agent.is_running()),
        summary,
    });
    let lines = serde_json::to_value(lines.collect::<Vec<_>>());
    Answer::of(json!({"sessions": lines.map_err(|error| Code::Internal.because(error.to_string()))?}))
}

/// Stored events, up to exactly the point in the live stream at which the response stands.
pub(super) async fn events(server: &Server, mut params: Params) -> Result<Answer> {
    let (id, from): (SessionId, Seq) = (params.required("sessionId")?, params.optional("fromSeq")?.unwrap_or(0));
    let limit = params.optional("limit")?.map_or(usize::MAX, NonZeroUsize::get);
    params.finish()?;
    let (agents, hold) = (server.agents().await?, server.feed.hold(&id));
    // All that was sent before the hold is stored before the read, so there is no gap.
    settle(&*agents, &id).await;
    let mut events = server.sessions().await?.read(&id, from).await?;
    // All that was read has reached the hold or passed it, so there is no repeat.
    settle(&*agents, &id).await;
    server.ctx.drain().await;
    if let Some(held) = hold.first_seq() {
        events.retain(|event| event.seq < held);
    }
    let page = Page::new(events, from, limit);
    Ok(Answer::Before(off_arbiter(move || encode(page)).await?, hold))
}

/// Waits until a loaded session has stored and broadcast what it has. One that is closing does so itself.
async fn settle(agents: &dyn Agents, id: &SessionId) {
    if let Some(agent) = agents.get(id) {
        let _ = agent.session().sync().await;
    }
}

pub(super) async fn commands(server: &Server, mut params: Params) -> Result<Answer> {
    let id = params.optional("sessionId")?;
    params.finish()?;
    let commands = match id {
        Some(id) => {
            let agent = server.agent(&id).await?;
            command::list(&agent.ctx(), &agent.header().cwd).await
        }
        None => command::list(&server.ctx, &server.ctx.service::<Host>()?.cwd).await,
    };
    Answer::of(json!({"commands": commands}))
}

pub(super) async fn tree(server: &Server, mut params: Params) -> Result<Answer> {
    let id = params.optional("sessionId")?;
    params.finish()?;
    let top = match id {
        // An agent's scope is one of the children of its own cell.
        Some(id) => server.agent(&id).await?.ctx().cell().parent(),
        None => Some(server.ctx.cell().root()),
    };
    Ok(Answer::Now(off_arbiter(move || encode(json!({"tree": top.as_ref().map(Cell::tree)}))).await?))
}
