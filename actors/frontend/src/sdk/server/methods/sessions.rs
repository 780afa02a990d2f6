//! The methods that open, set up and close sessions.

use std::path::PathBuf;

use serde_json::json;
use troupe_client::{BudgetChange, Model, OpenOptions, Settings, new_session_id};
use troupe_messages::agent::{Agent, AgentError, Resume, WorkingDirectory};
use troupe_messages::content::{self, Source};
use troupe_messages::ids::SessionId;

use super::{Answer, Api, not_open, settings};
use crate::sdk::error::Result;
use crate::sdk::server::Message;
use crate::sdk::wire::Params;

/// Opens a session for the client.
pub(super) async fn open(api: &Api, options: OpenOptions) -> Result<Agent> {
    let agent = api.client.open(options).await?;
    api.server.tell(Message::Opened(agent.id().clone()));
    Ok(agent)
}

/// Makes a session, with `initialize`'s choices for what `settings` leave open.
pub(super) async fn make(api: &Api, id: SessionId, cwd: Option<PathBuf>, mut settings: Settings) -> Result<Agent> {
    let defaults = api.defaults()?;
    let cwd = match cwd {
        Some(cwd) => api.client.directory(&defaults.cwd, &cwd).await?,
        None => defaults.cwd,
    };
    settings.model = settings.model.or(Some(Model::Config(defaults.model)));
    settings.preset = settings.preset.or(defaults.preset);
    settings.budget = settings.budget.or(defaults.budget.map(BudgetChange::Replace));
    open(api, OpenOptions::create(id).workspace(cwd).settings(settings)).await
}

/// The agent of an open session. As in dsh, a new id makes one.
pub(super) async fn open_or_make(api: &Api, id: SessionId) -> Result<Agent> {
    if api.is_open(&id).await? { api.agent(&id).await } else { make(api, id, None, Settings::default()).await }
}

pub(super) async fn create(api: &Api, mut params: Params) -> Result<Answer> {
    let id = params.optional("sessionId")?.unwrap_or_else(new_session_id);
    let cwd = params.optional("cwd")?;
    let settings = settings::take(api, &mut params).await?;
    params.finish()?;
    stored(make(api, id, cwd, settings).await?).await
}

pub(super) async fn fork(api: &Api, mut params: Params) -> Result<Answer> {
    let from = params.required("sessionId")?;
    let turn = params.optional("turn")?;
    let id = params.optional("newSessionId")?.unwrap_or_else(new_session_id);
    let mut settings = settings::take(api, &mut params).await?;
    params.finish()?;
    settings.budget = settings.budget.or(api.defaults()?.budget.map(BudgetChange::Replace));
    stored(open(api, OpenOptions::fork(id, from, turn).settings(settings)).await?).await
}

/// Answers with a new session's id, once it is on disk.
async fn stored(agent: Agent) -> Result<Answer> {
    agent.session().sync().await?;
    Answer::of(json!({"sessionId": agent.id()}))
}

pub(super) async fn configure(api: &Api, mut params: Params) -> Result<Answer> {
    let id = params.required("sessionId")?;
    let settings = settings::take(api, &mut params).await?;
    params.finish()?;
    api.client.configure(api.agent(&id).await?, settings).await?;
    Answer::done()
}

pub(super) async fn resume(api: &Api, mut params: Params) -> Result<Answer> {
    let id: SessionId = params.required("sessionId")?;
    let mut settings = settings::take(api, &mut params).await?;
    if params.optional("continue")? == Some(true) {
        open(api, OpenOptions::resume(id, Resume::Continue).settings(settings)).await?;
        return Answer::done();
    }
    if api.is_open(&id).await? {
        return Err(AgentError::AlreadyOpen(id).into());
    }
    // As in dsh, the session takes this client's model, and the repair of its log is not notified.
    settings.model = settings.model.or(Some(Model::Config(api.defaults()?.model)));
    let hold = api.feed.hold(&id);
    open(api, OpenOptions::resume(id, Resume::Repair).settings(settings)).await?;
    api.client.ctx().drain().await;
    hold.discard();
    Answer::done()
}

pub(super) async fn close(api: &Api, mut params: Params) -> Result<Answer> {
    let id = params.required("sessionId")?;
    params.finish()?;
    if !api.is_open(&id).await? {
        return Err(not_open(&id));
    }
    if let Some(agent) = api.client.agents().await?.get(&id) {
        agent.close().await;
    }
    api.server.tell(Message::Closed(id));
    api.client.ctx().drain().await;
    Answer::done()
}

pub(super) async fn get_directory(api: &Api, mut params: Params) -> Result<Answer> {
    let agent = open_or_make(api, params.required("sessionId")?).await?;
    let _loaded = agent.pin();
    let workspace = &agent.header().cwd;
    match api.client.directory(workspace, &agent.cwd()).await {
        Ok(_) => Answer::of(json!({"cwd": agent.cwd().to_string_lossy()})),
        Err(_) => enter(&agent, api.client.directory(workspace, workspace).await?).await,
    }
}

pub(super) async fn set_directory(api: &Api, mut params: Params) -> Result<Answer> {
    let path: PathBuf = params.required("path")?;
    let agent = open_or_make(api, params.required("sessionId")?).await?;
    let _loaded = agent.pin();
    let workspace = &agent.header().cwd;
    let base = api.client.directory(workspace, &agent.cwd()).await.unwrap_or_else(|_| workspace.clone());
    enter(&agent, api.client.directory(&base, &path).await?).await
}

async fn enter(agent: &Agent, cwd: PathBuf) -> Result<Answer> {
    if cwd != agent.cwd() {
        agent.session().append(WorkingDirectory::new(cwd.clone())).await?;
        let notice = format!("The working directory is now {}.", cwd.display());
        agent.inject(content::Message::notice(Source::new("working-directory"), notice)).await?;
    }
    Answer::of(json!({"cwd": cwd.to_string_lossy()}))
}
