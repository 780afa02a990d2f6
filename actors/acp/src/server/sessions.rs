//! The methods that open, list and close sessions.

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use agent_client_protocol::Result;
use agent_client_protocol::v1::schema::{
    CloseSessionRequest, CloseSessionResponse, ListSessionsRequest, ListSessionsResponse, LoadSessionRequest,
    LoadSessionResponse, McpServer, NewSessionRequest, NewSessionResponse, ResumeSessionRequest, ResumeSessionResponse,
    SessionInfo,
};
use serde::Serialize;
use serde_json::Value;
use troupe_messages::agent::{Agent, NewAgent, Resume};
use troupe_messages::host::Host;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{CallConfig, DefaultModel};
use troupe_messages::mcp::{self, Mcp, Transport};
use troupe_messages::remote;
use troupe_messages::session::{Query, Sessions};
use troupe_messages::store::{Detail, Store};

use super::{Open, Server, failed, invalid, json, ours, settings};

/// A session that is now open, and the response that says so.
pub(super) struct Opened<R>(Agent, R);

impl<R: Serialize> Opened<R> {
    pub(super) fn answer(self, opened: &mut Option<Agent>) -> Result<Value> {
        *opened = Some(self.0);
        json(self.1)
    }
}

impl Server {
    pub(super) async fn create(&self, request: NewSessionRequest) -> Result<Opened<NewSessionResponse>> {
        let cwd = workspace(self, &request.cwd, &request.additional_directories).await?;
        let mut new = NewAgent::new(SessionId::random(), cwd);
        new.options.model = self.configured_model()?;
        let (id, agents) = (new.id.clone(), self.agents().await?);
        self.admit(&id, request.mcp_servers)?;
        let agent = agents.create(new).await.map_err(failed).inspect_err(|_| drop(self.open.lock().remove(&id)))?;
        agent.session().sync().await.map_err(failed)?;
        self.follow(&agent).await;
        let response = NewSessionResponse::new(id.to_string()).modes(settings::modes(&agent));
        let response = response.config_options(settings::options(&agent).await);
        Ok(Opened(agent, response))
    }

    pub(super) async fn load(&self, request: LoadSessionRequest) -> Result<Opened<LoadSessionResponse>> {
        let (id, cwd) =
            (ours(&request.session_id), workspace(self, &request.cwd, &request.additional_directories).await?);
        let agent = self.reopen(&id, &cwd, request.mcp_servers).await?;
        let store = self.ctx.await_service::<dyn Store>().await.map_err(failed)?;
        self.feed.replay(&id, &store.read(&id, Detail::WithoutChunks).await.map_err(failed)?.events);
        let response = LoadSessionResponse::new().modes(settings::modes(&agent));
        let response = response.config_options(settings::options(&agent).await);
        Ok(Opened(agent, response))
    }

    pub(super) async fn resume(&self, request: ResumeSessionRequest) -> Result<Opened<ResumeSessionResponse>> {
        let (id, cwd) =
            (ours(&request.session_id), workspace(self, &request.cwd, &request.additional_directories).await?);
        let agent = self.reopen(&id, &cwd, request.mcp_servers).await?;
        let response = ResumeSessionResponse::new().modes(settings::modes(&agent));
        let response = response.config_options(settings::options(&agent).await);
        Ok(Opened(agent, response))
    }

    /// Loads a stored session. A turn that was cut short is closed, since ACP has no turn without a prompt.
    async fn reopen(&self, id: &SessionId, cwd: &Path, servers: Vec<McpServer>) -> Result<Agent> {
        let sessions = self.ctx.await_service::<dyn Sessions>().await.map_err(failed)?;
        let header = sessions.header(id).await.map_err(invalid)?;
        if let Some(owner) = header.owner() {
            return Err(invalid(format!("session {id} is a subagent's; open its parent, {owner}")));
        }
        if remote::disk(&self.ctx).await.canonicalize(&header.cwd).await.ok().as_deref() != Some(cwd) {
            return Err(invalid(format!("session {id} belongs to {}; open it there", header.cwd.display())));
        }
        if self.open.lock().get(id).is_some_and(|open| open.prompt.is_some()) {
            return Err(invalid(format!("session {id} is answering a prompt; cancel that first")));
        }
        self.unload(id).await?;
        self.admit(id, servers)?;
        let resumed = self.agents().await?.resume(id, Resume::Repair, Vec::new()).await;
        let agent = resumed.map_err(invalid).inspect_err(|_| drop(self.open.lock().remove(id)))?;
        agent.session().sync().await.map_err(failed)?;
        self.follow(&agent).await;
        Ok(agent)
    }

    /// Sends the session's updates from here on, and none of what opening it logged.
    async fn follow(&self, agent: &Agent) {
        self.ctx.drain().await;
        self.feed.follow(agent);
    }

    fn admit(&self, id: &SessionId, servers: Vec<McpServer>) -> Result<()> {
        let servers = servers.into_iter().map(server).collect::<Result<Vec<_>>>()?;
        if !servers.is_empty() && self.ctx.service::<dyn Mcp>().is_err() {
            return Err(invalid("this profile cannot connect to MCP servers; enable the row `mcp`"));
        }
        self.open.lock().insert(id.clone(), Open { servers, prompt: None });
        Ok(())
    }

    fn configured_model(&self) -> Result<Option<CallConfig>> {
        let (provider, model) = (self.config.provider.as_ref(), self.config.model.as_ref());
        if provider.or(model).is_none() || self.ctx.service::<Host>().map_err(failed)?.model.is_some() {
            return Ok(None);
        }
        let default = &self.ctx.service::<DefaultModel>().map_err(failed)?.config;
        Ok(Some(CallConfig::new(provider.unwrap_or(&default.provider), model.unwrap_or(&default.model))))
    }

    pub(super) async fn list(&self, request: ListSessionsRequest) -> Result<ListSessionsResponse> {
        let mut query = Query::default();
        if let Some(cwd) = request.cwd {
            query.cwd = Some(remote::disk(&self.ctx).await.canonicalize(&cwd).await.unwrap_or(cwd));
        }
        let stored =
            self.ctx.await_service::<dyn Sessions>().await.map_err(failed)?.list(query).await.map_err(failed)?;
        let open = self.open.lock();
        // As in dsh, the list is of what can be resumed.
        let closed = stored.into_iter().filter(|summary| !open.contains_key(&summary.header.id));
        let sessions = closed.map(|summary| {
            let updated = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(summary.updated_at));
            let info = SessionInfo::new(summary.header.id.to_string(), summary.header.cwd);
            info.title(summary.title).updated_at(updated.to_string())
        });
        Ok(ListSessionsResponse::new(sessions.collect()))
    }

    pub(super) async fn close(&self, request: CloseSessionRequest) -> Result<CloseSessionResponse> {
        let id = ours(&request.session_id);
        let agent = self.agent(&id).await?;
        self.cancel(&id);
        agent.quiet().await;
        self.unload(&id).await.map(|()| CloseSessionResponse::new())
    }

    async fn unload(&self, id: &SessionId) -> Result<()> {
        if let Some(agent) = self.agents().await?.get(id) {
            agent.close().await;
        }
        self.ctx.drain().await;
        self.open.lock().remove(id);
        self.feed.forget(id);
        Ok(())
    }
}

async fn workspace(server: &Server, cwd: &Path, additional: &[PathBuf]) -> Result<PathBuf> {
    if !additional.is_empty() {
        return Err(invalid("additionalDirectories is not supported: a session has one workspace"));
    }
    if !cwd.is_absolute() {
        return Err(invalid(format!("cwd must be an absolute path, not {}", cwd.display())));
    }
    // The trailing separator makes anything but a folder an error.
    let resolved = remote::disk(&server.ctx).await.canonicalize(&cwd.join("")).await;
    resolved.map_err(|error| invalid(format!("cannot use {} as cwd: {error}", cwd.display())))
}

fn server(server: McpServer) -> Result<mcp::Server> {
    match server {
        McpServer::Stdio(server) => {
            let env = server.env.into_iter().map(|variable| (variable.name, variable.value)).collect();
            Ok(mcp::Server::new(server.name, Transport::Stdio { command: server.command, args: server.args, env }))
        }
        McpServer::Http(server) => {
            let headers = server.headers.into_iter().map(|header| (header.name, header.value)).collect();
            Ok(mcp::Server::new(server.name, Transport::Http { url: server.url, headers }))
        }
        _ => Err(invalid("an MCP server must use stdio or streamable HTTP; SSE is not supported")),
    }
}
