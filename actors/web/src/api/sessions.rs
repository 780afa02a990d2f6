//! Listing, making, naming, forking and deleting sessions.

use std::path::PathBuf;

use actix_web::web;
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use troupe_messages::agent::NewAgent;
use troupe_messages::content::{Role, Source};
use troupe_messages::frontend::new_session_id;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::Usage;
use troupe_messages::log::Draft;
use troupe_messages::session::{Query, SessionError, Sessions, Summary};
use troupe_messages::store::Title;
use troupe_messages::subagent::Budget;

use super::{Answer, Id, Shared, answer, done, setup};
use crate::error::{Problem, Result};
use crate::hub::Hub;

const LISTED: usize = 100;
/// A search looks inside so many of the newest sessions, and at the titles of all.
const SEARCHED: usize = 500;
const MAX_TITLE_CHARS: usize = 200;

#[derive(Deserialize)]
pub(super) struct Search {
    #[serde(default)]
    q: String,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct New {
    #[serde(default)]
    cwd: PathBuf,
    model: Option<String>,
    preset: Option<String>,
    budget: Option<Budget>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rename {
    title: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    turn: Option<u32>,
}

pub(super) async fn list(hub: Shared, search: web::Query<Search>) -> Answer {
    let (sessions, agents) = (hub.sessions().await?, hub.agents().await?);
    let (wanted, limit) = (search.q.trim().to_lowercase(), search.limit.unwrap_or(LISTED));
    let mut query = Query::default();
    query.limit = wanted.is_empty().then(|| limit.saturating_add(1));
    let (all, sessions, wanted) = (sessions.list(query).await?, &*sessions, &wanted);
    let checked = stream::iter(all.into_iter().enumerate()).map(|(rank, summary)| async move {
        (is_named(&summary, wanted) || (rank < SEARCHED && says(sessions, &summary, wanted).await)).then_some(summary)
    });
    let found: Vec<_> =
        checked.buffered(4).filter_map(std::future::ready).take(limit.saturating_add(1)).collect().await;
    let asks = hub.asks.pending();
    let line = |summary: &Summary| {
        let (id, mut line) = (&summary.header.id, json!(summary));
        line["state"] = json!(match agents.get(id) {
            _ if asks.iter().any(|ask| ask.root() == id) => "asking",
            Some(agent) if agent.is_running() || !agent.children().is_empty() => "running",
            None if summary.unfinished => "unfinished",
            _ => "idle",
        });
        line
    };
    answer(json!({"sessions": found.iter().take(limit).map(line).collect::<Vec<_>>(), "more": found.len() > limit}))
}

fn is_named(Summary { header, title, .. }: &Summary, wanted: &str) -> bool {
    let names = [title.as_deref().unwrap_or_default(), &header.cwd.to_string_lossy()];
    header.id.as_str() == wanted || names.iter().any(|name| name.to_lowercase().contains(wanted))
}

/// Whether the person or the model said it, in what is left after compaction.
async fn says(sessions: &dyn Sessions, summary: &Summary, wanted: &str) -> bool {
    let Ok(state) = sessions.inspect(&summary.header.id, None).await else { return false };
    let messages = state.history.iter().map(|node| &node.message);
    let mut said = messages.filter(|message| message.role == Role::Assistant || message.source.kind == "user");
    said.any(|message| message.text().to_lowercase().contains(wanted))
}

pub(super) async fn create(hub: Shared, body: web::Json<New>) -> Answer {
    let New { cwd, model, preset, budget } = body.into_inner();
    let (mut new, model) =
        (new_agent(setup::directory(&hub, &cwd).await?), setup::model(&hub, model.as_deref()).await?);
    if let Some(budget) = budget {
        setup::check_budget(&hub, &budget, &model)?;
        new.records.push(budget.into());
    }
    if let Some(preset) = preset {
        new.options.preset = Some(setup::check_preset(&hub, preset).await?);
    }
    new.options.model = Some(model);
    admit(&hub, new).await
}

pub(super) async fn fork(hub: Shared, id: Id, body: web::Json<Fork>) -> Answer {
    let mut new = new_agent(hub.sessions().await?.header(&id).await?.cwd);
    let title = hub.digest(&id).await?.title.clone();
    new.records.extend(title.map(|title| Draft::from(Title::new(format!("{title} (fork)"), Source::new("user")))));
    new.fork = Some((id.into_inner(), body.turn));
    admit(&hub, new).await
}

fn new_agent(cwd: PathBuf) -> NewAgent {
    NewAgent::new(new_session_id(), cwd)
}

async fn admit(hub: &Hub, new: NewAgent) -> Answer {
    let agent = hub.agents().await?.create(new).await?;
    agent.session().sync().await?;
    answer(json!({"id": agent.id()}))
}

pub(super) async fn show(hub: Shared, id: Id) -> Answer {
    hub.settle(&id).await?;
    let header = hub.header(&id).await?;
    let (digest, tree) = (hub.digest(&id).await?, hub.tree(&id).await?);
    let mut owners = Vec::new();
    for id in hub.owners(&header).await? {
        let owner = hub.digest(&id).await?;
        owners.push(json!({"id": id, "title": owner.options.label.as_ref().or(owner.title.as_ref())}));
    }
    let mut usage = Usage::default();
    tree.iter().for_each(|member| usage += member.usage);
    let texts = |queue: &[Option<String>]| queue.iter().flatten().cloned().collect::<Vec<_>>();
    let window = digest.context.as_ref().and_then(|context| context.context_window);
    answer(json!({
        "id": header.id,
        "cwd": header.cwd.to_string_lossy(),
        "title": digest.options.label.as_ref().filter(|_| !owners.is_empty()).or(digest.title.as_ref()),
        "owners": owners,
        "state": tree.first().map(|top| top.state),
        "ending": digest.ending,
        "paused": hub.paused.lock().get(&*id),
        "model": digest.model(),
        "preset": digest.options.preset,
        "permission": digest.permission,
        "planning": digest.planning,
        "queued": texts(&digest.next_turn),
        "steering": texts(&digest.next_step),
        "context": {"tokens": digest.context_tokens, "window": window},
        "usage": usage,
        "cost": tree.iter().fold(0.0, |sum, member| sum + member.cost),
        "unpriced": tree.iter().any(|member| member.unpriced),
        "budget": digest.own.budget,
        "agents": tree.len(),
        "workflows": digest.own.runs.len(),
    }))
}

pub(super) async fn rename(hub: Shared, id: Id, body: web::Json<Rename>) -> Answer {
    let title = body.title.split_whitespace().collect::<Vec<_>>().join(" ");
    if !(1..=MAX_TITLE_CHARS).contains(&title.chars().count()) {
        return Err(Problem::invalid(format!("a title has 1 to {MAX_TITLE_CHARS} characters")));
    }
    let (title, sessions) = (Title::new(title, Source::new("user")), hub.sessions().await?);
    match hub.agents().await?.get(&id) {
        Some(agent) => agent.session().commit(title).await?,
        // The log alone is opened, since loading the agent would continue or repair its work.
        None => {
            hub.ctx.run("rename", |ctx| async move { sessions.open(&ctx, &id).await?.commit(title).await }).await??
        }
    };
    done()
}

pub(super) async fn remove(hub: Shared, id: Id) -> Answer {
    let sessions = hub.sessions().await?;
    if let Some(owner) = sessions.header(&id).await?.owner() {
        return Err(Problem::conflict(format!("a subagent is deleted with the session that owns it, {owner}")));
    }
    if let Some(agent) = hub.agents().await?.get(&id) {
        agent.close().await;
    }
    // The root goes first: if another process has it, so may it have the rest, and nothing is removed.
    for (place, member) in stored_tree(&hub, &id).await?.iter().enumerate() {
        match sessions.remove(member).await {
            Err(SessionError::NotFound(_)) if place > 0 => {}
            removed => removed?,
        }
        hub.digests.forget(member);
    }
    hub.touch();
    done()
}

/// The ids of an agent and all below it, with all that its log says by now.
pub(super) async fn stored_tree(hub: &Hub, id: &SessionId) -> Result<Vec<SessionId>> {
    hub.settle(id).await?;
    hub.digests.forget(id);
    Ok(hub.tree(id).await?.into_iter().map(|member| member.id).collect())
}
