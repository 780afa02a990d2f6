//! Serving an editor: ACP version 1 on standard input and output.

mod asks;
mod feed;
mod prompt;
mod sessions;
mod settings;
mod transport;
mod updates;

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::schema::{
    AgentCapabilities, AuthenticateResponse, CancelNotification, ClientRequest, Implementation, InitializeResponse,
    McpCapabilities, PromptCapabilities, SessionCapabilities, SessionCloseCapabilities, SessionListCapabilities,
    SessionResumeCapabilities,
};
use agent_client_protocol::v1::{ConnectionTo, Responder};
use agent_client_protocol::{Client, Error, ErrorCode, Result, on_receive_notification, on_receive_request};
use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::future::OptionFuture;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Plugin, describe};
use troupe_messages::agent::{Agent, Agents, Setup};
use troupe_messages::attachments::Attachments;
use troupe_messages::frontend::{Stop, run_app, signalled, take_asks};
use troupe_messages::host::App;
use troupe_messages::ids::SessionId;
use troupe_messages::mcp::{self, Mcp};

use self::feed::Feed;

const HELP: &str = "Serve the Agent Client Protocol on standard input and output, for an editor such as Zed.\n\n\
                    Usage: troupe --profile acp [--model PROVIDER/MODEL] [--patch FILE]...";
/// How many requests may wait to be read before the client has to.
const WAITING: usize = 256;

/// Serves the Agent Client Protocol on standard input and output.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct AcpServer {
    /// The provider of new sessions, unless `--model` is given. Default: the profile's.
    provider: Option<String>,
    /// Their model, likewise.
    model: Option<String>,
}

impl Plugin for AcpServer {
    const NAME: &'static str = "acp";

    // It injects nothing, so that the connection outlives the restart of any service.
    async fn start(self, ctx: Ctx) -> std::result::Result<(), Fault> {
        Ok(ctx.provide::<dyn App>(Arc::new(Runner(ctx.clone(), self)))?)
    }
}

struct Runner(Ctx, AcpServer);

#[async_trait]
impl App for Runner {
    async fn run(&self, arguments: Vec<String>, signal: BoxFuture<'static, i32>) -> u8 {
        let config = self.1.clone();
        run_app(&self.0, signal, move |ctx, stop| async move {
            match arguments.first().map(String::as_str) {
                None => serve(ctx, config, stop).await,
                Some("-h" | "--help") => Ok(writeln!(std::io::stdout(), "{HELP}").map(|()| 0)?),
                Some(word) => Err(format!("the ACP server takes no arguments, but was given `{word}`").into()),
            }
        })
        .await
    }
}

enum Incoming {
    Request(Box<(ClientRequest, Responder)>),
    Cancel(SessionId),
}

struct Server {
    ctx: Ctx,
    config: AcpServer,
    feed: Arc<Feed>,
    open: Mutex<HashMap<SessionId, Open>>,
}

/// A session that this client has opened.
#[derive(Default)]
struct Open {
    servers: Vec<mcp::Server>,
    /// Cancels the prompt that is being answered.
    prompt: Option<CancellationToken>,
}

async fn serve(ctx: Ctx, config: AcpServer, stop: Stop) -> std::result::Result<u8, Fault> {
    let (requests, mut incoming) = mpsc::channel(WAITING);
    let cancels = requests.clone();
    let connection = agent_client_protocol::Agent
        .v1()
        .name("troupe")
        .on_receive_request(
            async move |request: ClientRequest, responder, _| {
                requests
                    .send(Incoming::Request(Box::new((request, responder))))
                    .await
                    .map_err(|_| Error::internal_error())
            },
            on_receive_request!(),
        )
        .on_receive_notification(
            async move |cancel: CancelNotification, _| {
                cancels.send(Incoming::Cancel(ours(&cancel.session_id))).await.map_err(|_| Error::internal_error())
            },
            on_receive_notification!(),
        )
        .connect_with(transport::standard_streams()?, async |client: ConnectionTo<Client>| {
            let server = Server::start(ctx, config, client.clone());
            // In the client's order, so that a cancel finds the prompt before it. Only a prompt takes long,
            // and that waits elsewhere.
            loop {
                tokio::select! {
                    biased;
                    Some(message) = incoming.recv() => server.handle(message).await,
                    () = client.incoming_closed() => return Ok(()),
                }
            }
        });
    tokio::select! {
        served = connection => Ok(served.map(|()| 0).map_err(|error| format!("the connection failed: {error}"))?),
        signal = stop => Ok(signalled(signal)),
    }
}

impl Server {
    fn start(ctx: Ctx, config: AcpServer, client: ConnectionTo<Client>) -> Arc<Self> {
        let feed = Feed::start(&ctx, client);
        take_asks(&ctx, &feed);
        let server = Arc::new(Self { ctx, config, feed, open: Mutex::default() });
        let equipping = server.clone();
        server.ctx.on_parallel(move |setup: Arc<Setup>| {
            let server = equipping.clone();
            async move { server.equip(&setup.agent).await }
        });
        server
    }

    /// Gives an agent the client's MCP servers, at each load.
    async fn equip(&self, agent: &Agent) -> std::result::Result<(), Fault> {
        let servers = self.open.lock().get(agent.id()).map(|open| open.servers.clone()).unwrap_or_default();
        if servers.is_empty() {
            return Ok(());
        }
        self.ctx.await_service::<dyn Mcp>().await?.attach(agent, servers)
    }

    async fn handle(self: &Arc<Self>, message: Incoming) {
        let (request, responder) = match message {
            Incoming::Request(request) => *request,
            Incoming::Cancel(session) => return self.cancel(&session),
        };
        let mut opened = None;
        let outcome = match request {
            ClientRequest::PromptRequest(request) => return self.prompt(request, responder).await,
            ClientRequest::InitializeRequest(_) => json(self.capabilities()),
            ClientRequest::AuthenticateRequest(_) => json(AuthenticateResponse::new()),
            ClientRequest::NewSessionRequest(request) => {
                self.create(request).await.and_then(|new| new.answer(&mut opened))
            }
            ClientRequest::LoadSessionRequest(request) => {
                self.load(request).await.and_then(|old| old.answer(&mut opened))
            }
            ClientRequest::ResumeSessionRequest(request) => {
                self.resume(request).await.and_then(|old| old.answer(&mut opened))
            }
            ClientRequest::ListSessionsRequest(request) => self.list(request).await.and_then(json),
            ClientRequest::CloseSessionRequest(request) => self.close(request).await.and_then(json),
            ClientRequest::SetSessionModeRequest(request) => self.set_mode(request).await.and_then(json),
            ClientRequest::SetSessionConfigOptionRequest(request) => self.set_option(request).await.and_then(json),
            _ => Err(Error::method_not_found()),
        };
        let commands = OptionFuture::from(opened.as_ref().map(updates::commands)).await;
        // If the client has gone, the connection is about to end.
        let _ = responder.respond_with_result(outcome);
        // A client only takes updates for a session whose id it has been told.
        if let Some((agent, commands)) = opened.zip(commands) {
            self.feed.send(agent.id(), commands);
        }
    }

    fn capabilities(&self) -> InitializeResponse {
        let sessions = SessionCapabilities::new()
            .close(SessionCloseCapabilities::new())
            .list(SessionListCapabilities::new())
            .resume(SessionResumeCapabilities::new());
        let takes_images = self.ctx.service::<dyn Attachments>().is_ok();
        let capabilities = AgentCapabilities::new()
            .load_session(true)
            .prompt_capabilities(PromptCapabilities::new().embedded_context(true).image(takes_images))
            .mcp_capabilities(McpCapabilities::new().http(self.ctx.service::<dyn Mcp>().is_ok()))
            .session_capabilities(sessions);
        let about = Implementation::new("troupe", env!("CARGO_PKG_VERSION"));
        InitializeResponse::new(ProtocolVersion::V1).agent_capabilities(capabilities).agent_info(about)
    }

    async fn agents(&self) -> Result<Arc<dyn Agents>> {
        self.ctx.await_service().await.map_err(failed)
    }

    /// The agent of a session that this client has opened.
    async fn agent(&self, id: &SessionId) -> Result<Agent> {
        if !self.open.lock().contains_key(id) {
            return Err(invalid(format!("session {id} is not open; use session/new, session/load or session/resume")));
        }
        self.agents().await?.wake(id).await.map_err(failed)
    }
}

fn ours(id: &agent_client_protocol::v1::schema::SessionId) -> SessionId {
    (*id.0).into()
}

fn json(response: impl Serialize) -> Result<Value> {
    serde_json::to_value(response).map_err(failed)
}

/// The client asked for something that cannot be.
fn invalid(why: impl Into<Fault>) -> Error {
    Error::new(ErrorCode::INVALID_PARAMS, describe(&*why.into()))
}

/// Something went wrong on this side.
fn failed(why: impl Into<Fault>) -> Error {
    Error::new(ErrorCode::INTERNAL_ERROR, describe(&*why.into()))
}
