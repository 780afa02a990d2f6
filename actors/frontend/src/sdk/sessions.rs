//! The methods that open, set up and close sessions.

use std::path::PathBuf;

use serde_json::json;
use troupe_messages::agent::{Agent, AgentError, NewAgent, Options, Resume, WorkingDirectory};
use troupe_messages::content::{Message, Source};
use troupe_messages::frontend::new_session_id;
use troupe_messages::ids::SessionId;
use troupe_messages::session::SessionError;

use super::error::{Code, Result};
use super::server::{Answer, Server, directory, not_open};
use super::settings::Settings;
use super::wire::Params;

/// Makes a session, with `initialize`'s choices for what `settings` leave open.
pub(super) async fn make(
    server: &Server,
    id: SessionId,
    cwd: Option<PathBuf>,
    mut settings: Settings,
) -> Result<Agent> {
    let defaults = server.defaults()?;
    let cwd = match cwd {
        Some(cwd) => directory(server, &defaults.cwd, &cwd).await?,
        None => defaults.cwd.clone(),
    };
    settings.model = settings.model.or_else(|| Some(defaults.model.clone()));
    settings.preset = settings.preset.or_else(|| defaults.preset.clone());
    settings.budget = settings.budget.or_else(|| defaults.budget.clone());
    server.check_budget(settings.budget.as_ref(), settings.model.as_ref())?;
    admit(server, settings.fill(NewAgent::new(id, cwd))).await
}

async fn admit(server: &Server, new: NewAgent) -> Result<Agent> {
    let agent = server.agents().await?.create(new).await.map_err(|error| match error {
        AgentError::Session(SessionError::Exists(id)) => {
            Code::Exists.because(format!("session {id} already exists; use `session/resume`, or choose another id"))
        }
        other => other.into(),
    })?;
    server.open.insert(agent.id());
    Ok(agent)
}

/// The agent of an open session. As in dsh, a new id makes one.
pub(super) async fn open_or_make(server: &Server, id: SessionId) -> Result<Agent> {
    if server.open.contains(&id) { server.agent(&id).await } else { make(server, id, None, Settings::default()).await }
}

pub(super) async fn create(server: &Server, mut params: Params) -> Result<Answer> {
    let (id, cwd) = (params.optional("sessionId")?.unwrap_or_else(new_session_id), params.optional("cwd")?);
    let settings = Settings::take(server, &mut params).await?;
    params.finish()?;
    let agent = make(server, id, cwd, settings).await?;
    agent.session().sync().await?;
    Answer::of(json!({"sessionId": agent.id()}))
}

pub(super) async fn configure(server: &Server, mut params: Params) -> Result<Answer> {
    let (id, settings) = (params.required("sessionId")?, Settings::take(server, &mut params).await?);
    params.finish()?;
    settings.apply(server, server.agent(&id).await?).await?;
    Answer::done()
}

pub(super) async fn resume(server: &Server, mut params: Params) -> Result<Answer> {
    let (id, go_on): (SessionId, _) = (params.required("sessionId")?, params.optional("continue")?);
    let mut settings = Settings::take(server, &mut params).await?;
    let (agents, sessions) = (server.agents().await?, server.sessions().await?);
    if let Some(owner) = sessions.header(&id).await?.owner() {
        return Err(Code::Refused.because(format!("session {id} is a subagent's; resume its parent, {owner}")));
    }
    if go_on == Some(true) {
        if settings.preset.is_some() {
            return Err(Code::InvalidParams.because("work is continued under the preset that it began with"));
        }
        let mut records = settings.records();
        if settings.model.is_some() {
            let mut options: Options = sessions.inspect(&id, None).await?.latest().unwrap_or_default();
            options.model = settings.model;
            records.push(options.into());
        }
        agents.resume(&id, Resume::Continue, records).await?;
        server.open.insert(&id);
        return Answer::done();
    }
    if server.open.contains(&id) {
        return Err(AgentError::AlreadyOpen(id).into());
    }
    // As in dsh, the session takes this client's model, and the repair of its log is not notified.
    settings.model = settings.model.or(Some(server.defaults()?.model.clone()));
    let hold = server.feed.hold(&id);
    let agent = agents.resume(&id, Resume::Repair, Vec::new()).await?;
    if let Err(error) = settings.apply(server, agent.clone()).await {
        agent.close().await;
        return Err(error);
    }
    server.ctx.drain().await;
    hold.discard();
    server.open.insert(&id);
    Answer::done()
}

pub(super) async fn fork(server: &Server, mut params: Params) -> Result<Answer> {
    let (from, turn): (SessionId, _) = (params.required("sessionId")?, params.optional("turn")?);
    let id = params.optional("newSessionId")?.unwrap_or_else(new_session_id);
    let mut settings = Settings::take(server, &mut params).await?;
    params.finish()?;
    settings.budget = settings.budget.or(server.defaults()?.budget.clone());
    let mut new = settings.fill(NewAgent::new(id, server.sessions().await?.header(&from).await?.cwd));
    new.fork = Some((from, turn));
    let agent = admit(server, new).await?;
    agent.session().sync().await?;
    Answer::of(json!({"sessionId": agent.id()}))
}

pub(super) async fn close(server: &Server, mut params: Params) -> Result<Answer> {
    let id = params.required("sessionId")?;
    params.finish()?;
    let agents = server.agents().await?;
    if !server.open.remove(&id) {
        return Err(not_open(&id));
    }
    if let Some(agent) = agents.get(&id) {
        agent.close().await;
    }
    server.ctx.drain().await;
    Answer::done()
}

pub(super) async fn get_directory(server: &Server, mut params: Params) -> Result<Answer> {
    let agent = open_or_make(server, params.required("sessionId")?).await?;
    let (_loaded, workspace) = (agent.pin(), &agent.header().cwd);
    match directory(server, workspace, &agent.cwd()).await {
        Ok(_) => Answer::of(json!({"cwd": agent.cwd().to_string_lossy()})),
        Err(_) => enter(&agent, directory(server, workspace, workspace).await?).await,
    }
}

pub(super) async fn set_directory(server: &Server, mut params: Params) -> Result<Answer> {
    let path: PathBuf = params.required("path")?;
    let agent = open_or_make(server, params.required("sessionId")?).await?;
    let _loaded = agent.pin();
    let base =
        directory(server, &agent.header().cwd, &agent.cwd()).await.unwrap_or_else(|_| agent.header().cwd.clone());
    enter(&agent, directory(server, &base, &path).await?).await
}

async fn enter(agent: &Agent, cwd: PathBuf) -> Result<Answer> {
    if cwd != agent.cwd() {
        agent.session().append(WorkingDirectory::new(cwd.clone())).await?;
        let notice = format!("The working directory is now {}.", cwd.display());
        agent.inject(Message::notice(Source::new("working-directory"), notice)).await?;
    }
    Answer::of(json!({"cwd": cwd.to_string_lossy()}))
}
