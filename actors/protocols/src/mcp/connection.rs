//! The supervised task that keeps one server connected, and the handle through which agents share it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{ClientRequest, CustomRequest};
use rmcp::{Peer, RoleClient, ServiceError};
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use troupe_kernel::{Cell, Ctx, Entry, Fault, OnLimit, Spec, describe};
use troupe_messages::tools::ToolError;
use troupe_text::plain;

use super::config::{Settings, Timing};
use super::listing::Listing;
use super::session::{self, Client, Program};
use crate::project::shorten;

/// For the handshake, which may include a download by `npx`, and for listing the tools.
const CONNECT_LIMIT: Duration = Duration::from_secs(120);
const PING_LIMIT: Duration = Duration::from_secs(5);
const MAX_TOOLS: usize = 1000;
const MAX_PAGES: usize = 1000;
const MAX_CAUSE_CHARS: usize = 2500;

#[derive(Clone)]
enum Phase {
    /// Nobody has needed the server yet.
    Idle,
    /// The first attempt. Steps wait for it until this time.
    Starting(Instant),
    Up(Peer<RoleClient>),
    /// It will be tried again. With the cause.
    Down(String),
    /// It is tried again only when the user says so. With the cause.
    GivenUp(String),
}

/// A server as its callers see it. As an entry, it makes the server known by name in a scope.
#[derive(Clone)]
pub(super) struct Connection {
    shared: Arc<Shared>,
    phase: watch::Receiver<Phase>,
    listing: watch::Receiver<Arc<Listing>>,
    cell: Cell,
}

/// The connection's config, and the signals from its handles to its task.
struct Shared {
    settings: Settings,
    timing: Timing,
    start: Notify,
    reconnect: Notify,
    ping: Notify,
}

/// The task, which alone publishes the phase and the listing.
#[derive(Clone)]
struct Task {
    shared: Arc<Shared>,
    phase: watch::Sender<Phase>,
    /// It outlasts an outage, so that requests keep their prefix.
    listing: watch::Sender<Arc<Listing>>,
}

impl Entry for Connection {
    fn name(&self) -> &str {
        &self.shared.settings.server.name
    }
}

impl Connection {
    /// Starts the task as a child of `owner`. It connects once it is told to [`Connection::start`].
    pub(super) fn spawn(owner: &Ctx, settings: Settings, timing: Timing) -> Self {
        let spec = Spec::new(format!("mcp:{}", settings.server.name)).on_limit(OnLimit::Persist);
        let shared = Shared { settings, timing, start: Notify::new(), reconnect: Notify::new(), ping: Notify::new() };
        let task = Task { shared: shared.into(), phase: watch::Sender::new(Phase::Idle), listing: Default::default() };
        Self {
            shared: task.shared.clone(),
            phase: task.phase.subscribe(),
            listing: task.listing.subscribe(),
            cell: owner.task(spec, move |ctx| task.clone().run(ctx)),
        }
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub(super) fn cell(&self) -> &Cell {
        &self.cell
    }

    pub(super) fn listing(&self) -> Arc<Listing> {
        self.listing.borrow().clone()
    }

    /// Starts connecting, unless it has.
    pub(super) fn start(&self) {
        self.shared.start.notify_one();
    }

    /// Waits until it has connected or failed to.
    pub(super) async fn first_attempt(&self) -> Result<(), String> {
        self.start();
        match self.phase_when(|phase| !matches!(phase, Phase::Idle | Phase::Starting(_))).await {
            Phase::Down(cause) | Phase::GivenUp(cause) => Err(cause),
            _ => Ok(()),
        }
    }

    /// Waits for the first attempt to end, but only while the server is new.
    pub(super) async fn wait_briefly(&self) {
        self.start();
        if let Phase::Starting(deadline) = self.phase_when(|phase| !matches!(phase, Phase::Idle)).await
            && Instant::now() < deadline
            && timeout_at(deadline, self.first_attempt()).await.is_err()
        {
            let name = plain(self.name());
            tracing::warn!("MCP server `{name}` is slow to start; its tools will be added when it is ready");
        }
    }

    /// How it is doing, for a person.
    pub(super) fn status(&self) -> String {
        match &*self.phase.borrow() {
            Phase::Idle | Phase::Starting(_) => "starting".to_owned(),
            Phase::Up(_) => format!("connected, {} tools", self.listing().tools.len()),
            Phase::Down(cause) => format!("reconnecting: {cause}"),
            Phase::GivenUp(cause) => format!("failed: {cause}"),
        }
    }

    /// Tries again now, if it is not connected.
    pub(super) async fn reconnect(&self) {
        let mut phase = self.phase.clone();
        let is_down = matches!(*phase.borrow_and_update(), Phase::Down(_) | Phase::GivenUp(_));
        if is_down {
            self.shared.reconnect.notify_one();
            // From then on, calls wait for the new attempt.
            let _ = timeout(PING_LIMIT, phase.changed()).await;
        }
    }

    /// Sends one request, and never again: it may have had its effect. During an outage it waits.
    pub(super) async fn request<T, F>(&self, send: impl FnOnce(Peer<RoleClient>) -> F) -> Result<T, ToolError>
    where
        F: Future<Output = Result<T, ServiceError>>,
    {
        let name = self.name();
        let limit = self.shared.timing.call;
        let settled = self.phase_when(|phase| match phase {
            Phase::Up(peer) => !peer.is_transport_closed(),
            phase => matches!(phase, Phase::GivenUp(_)),
        });
        let Ok(Phase::Up(peer)) = timeout(limit, settled).await else {
            return Err(ToolError::new("MCP_UNAVAILABLE", format!("server `{name}` is not there ({})", self.status())));
        };
        let (code, what) = match timeout(limit, send(peer)).await {
            Ok(Ok(answer)) => return Ok(answer),
            Err(_) => ("TOOL_TIMEOUT", format!("gave no answer within {limit:?}, so the call was cancelled")),
            Ok(Err(ServiceError::McpError(error))) => ("MCP_ERROR", format!("refused: {}", error.message)),
            Ok(Err(ServiceError::ResponseTooLarge { max_line_length })) => {
                ("MCP_ERROR", format!("answered with more than {} MiB; ask for less", max_line_length >> 20))
            }
            Ok(Err(error)) => {
                self.shared.ping.notify_one();
                ("MCP_UNAVAILABLE", format!("gave no usable answer, so the outcome is unknown: {}", cause(error)))
            }
        };
        Err(ToolError::new(code, self.shared.sanitize(format!("server `{name}` {what}"))))
    }

    async fn phase_when(&self, test: impl FnMut(&Phase) -> bool) -> Phase {
        let stopped = |_| Phase::GivenUp("it was stopped".to_owned());
        self.phase.clone().wait_for(test).await.map_or_else(stopped, |phase| phase.clone())
    }
}

impl Shared {
    /// One line that is safe to show.
    fn sanitize(&self, text: String) -> String {
        let text = session::redact(text, &self.settings.server.transport);
        shorten(&plain(&text.split_whitespace().collect::<Vec<_>>().join(" ")), MAX_CAUSE_CHARS)
    }
}

impl Task {
    async fn run(self, ctx: Ctx) -> Result<(), Fault> {
        let Shared { settings, timing, start, reconnect, .. } = &*self.shared;
        let is_idle = matches!(*self.phase.borrow(), Phase::Idle);
        if is_idle {
            start.notified().await;
            self.phase.send_replace(Phase::Starting(Instant::now() + timing.startup_wait));
        } else {
            self.phase.send_replace(Phase::Down("its connection was restarted".to_owned()));
        }

        let name = plain(&settings.server.name);
        let mut failures = 0;
        loop {
            let task = self.clone();
            let ended = ctx.run("session", move |ctx| async move { task.session(&ctx).await }).await;
            let (cause, uptime) = ended.unwrap_or_else(|crash| (crash.to_string(), Duration::ZERO));
            if uptime >= timing.reconnect.longest() {
                failures = 0;
            }
            if let Some(pause) = timing.reconnect.pause(failures) {
                if failures == 0 {
                    tracing::warn!("MCP server `{name}` is down, and will be tried again: {cause}");
                }
                self.phase.send_replace(Phase::Down(cause.clone()));
                failures += 1;
                let _ = timeout(pause, reconnect.notified()).await;
            } else {
                tracing::warn!("MCP server `{name}` has failed; `/mcp reconnect` tries again: {cause}");
                self.phase.send_replace(Phase::GivenUp(cause.clone()));
                reconnect.notified().await;
                failures = 0;
            }
            self.phase.send_replace(Phase::Down(cause));
        }
    }

    /// Connects and serves. Gives why that ended, and how long the server was up.
    async fn session(&self, ctx: &Ctx) -> (String, Duration) {
        let tools_changed = Arc::new(Notify::new());
        let mut program = Program::default();
        let open = async {
            let session =
                session::open(ctx, &self.shared.settings, Client(tools_changed.clone()), &mut program).await?;
            self.list(session.peer()).await.map(|()| session)
        };
        let opened = timeout(CONNECT_LIMIT, open).await;
        let since = Instant::now();
        let cause = match opened {
            Err(_) => format!("it did not answer within {CONNECT_LIMIT:?}"),
            Ok(Err(fault)) => describe(&*fault),
            Ok(Ok(session)) => {
                let peer = session.peer().clone();
                self.phase.send_replace(Phase::Up(peer.clone()));
                let cause = tokio::select! {
                    _ = session.waiting() => "it closed the connection".to_owned(),
                    () = program.exit() => "it ended".to_owned(),
                    cause = self.watch(&peer, &tools_changed) => cause,
                };
                self.phase.send_replace(Phase::Down(self.shared.sanitize(cause.clone())));
                cause
            }
        };
        let uptime = since.elapsed();
        (self.shared.sanitize(program.exit_report().await.unwrap_or(cause)), uptime)
    }

    /// Follows changes to the tools, until the server is found to be gone.
    async fn watch(&self, peer: &Peer<RoleClient>, tools_changed: &Notify) -> String {
        let follow = async {
            loop {
                tools_changed.notified().await;
                if !matches!(timeout(CONNECT_LIMIT, self.list(peer)).await, Ok(Ok(()))) {
                    self.shared.ping.notify_one();
                }
                // A server may announce a change with every listing.
                sleep(Duration::from_millis(200)).await;
            }
        };
        // HTTP has no connection to lose, and one failed request must not end the others.
        let probe = async {
            loop {
                self.shared.ping.notified().await;
                match timeout(PING_LIMIT, ask(peer, "ping", json!({}))).await {
                    Ok(Ok(_) | Err(ServiceError::McpError(_))) => {}
                    Ok(Err(error)) => break cause(error),
                    Err(_) => break "it does not answer".to_owned(),
                }
            }
        };
        futures::future::select(pin!(follow), pin!(probe)).await.factor_first().0
    }

    /// Reads the tools as plain JSON, so that one which is malformed costs no other its place.
    async fn list(&self, peer: &Peer<RoleClient>) -> Result<(), Fault> {
        let info = peer.peer_info().ok_or("it did not introduce itself")?;
        let mut tools = Vec::new();
        let mut next = info.capabilities.tools.as_ref().map(|_| json!({}));
        for page in 1.. {
            let Some(params) = next else { break };
            let mut answer = ask(peer, "tools/list", params).await?;
            tools.append(answer.get_mut("tools").and_then(Value::as_array_mut).ok_or("it sent no list of tools")?);
            next = answer["nextCursor"].as_str().filter(|cursor| !cursor.is_empty()).map(|at| json!({"cursor": at}));
            if tools.len() > MAX_TOOLS || page > MAX_PAGES {
                return Err(format!("it lists more than {MAX_TOOLS} tools, or never ends the list").into());
            }
        }
        let name = self.shared.settings.server.name.clone();
        let has_resources = info.capabilities.resources.is_some();
        let read = move || Listing::new(&name, tools, info.instructions.as_deref(), has_resources);
        let listing = tokio::task::spawn_blocking(read).await?;
        if **self.listing.borrow() != listing {
            listing.warn_of_dropped(&self.shared.settings.server.name);
            self.listing.send_replace(Arc::new(listing));
        }
        Ok(())
    }
}

fn cause(error: ServiceError) -> String {
    match error {
        ServiceError::TransportSend(failure) => describe(&*failure.error),
        error => error.to_string(),
    }
}

/// Any request, with its answer as plain JSON.
pub(super) async fn ask(peer: &Peer<RoleClient>, method: &str, params: Value) -> Result<Value, ServiceError> {
    let answer = peer.send_request(ClientRequest::CustomRequest(CustomRequest::new(method, Some(params)))).await?;
    serde_json::to_value(answer).map_err(|_| ServiceError::UnexpectedResponse)
}
