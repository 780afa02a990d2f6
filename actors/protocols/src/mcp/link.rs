//! The actor that keeps one server connected, and the handle through which agents share it.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rmcp::model::{ClientRequest, CustomRequest};
use rmcp::{Peer, RoleClient, ServiceError};
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use troupe_kernel::{Cell, Ctx, Entry, Fault, OnLimit, Spec, describe};
use troupe_messages::tools::ToolError;
use troupe_text::plain;

use super::config::Settings;
use super::connect::{self, Client, Program};
use super::tools::Listing;
use crate::project::shorten;

/// For the handshake, which may include a download by `npx`, and for listing the tools.
const CONNECT_LIMIT: Duration = Duration::from_secs(120);
const PING_LIMIT: Duration = Duration::from_secs(5);
const MAX_TOOLS: usize = 1000;
const MAX_PAGES: usize = 1000;

#[derive(Clone)]
enum Phase {
    Starting,
    Up(Peer<RoleClient>),
    /// It will be tried again. With the cause.
    Down(String),
    /// It is tried again only when the user says so. With the cause.
    GivenUp(String),
}

/// A server as its callers see it.
pub(super) struct Line {
    pub(super) settings: Settings,
    phase: watch::Sender<Phase>,
    /// What it offered last. This outlasts an outage, so that requests keep their prefix.
    listing: watch::Sender<Arc<Listing>>,
    suspect: Notify,
    retry: Notify,
}

/// Owns a server's actor, which starts on first use and stops when this is dropped.
pub(super) struct Link {
    owner: Ctx,
    pub(super) line: Arc<Line>,
    started: OnceLock<(Cell, Instant)>,
}

impl Link {
    pub(super) fn new(owner: &Ctx, settings: Settings) -> Arc<Self> {
        let (phase, listing) = (watch::Sender::new(Phase::Starting), watch::Sender::default());
        let line = Arc::new(Line { settings, phase, listing, suspect: Notify::new(), retry: Notify::new() });
        Arc::new(Self { owner: owner.clone(), line, started: OnceLock::new() })
    }

    /// Starts connecting unless it has, and tells when that was.
    pub(super) fn start(&self) -> Instant {
        let launch = || {
            let (line, spec) = (self.line.clone(), Spec::new(format!("mcp:{}", self.line.name())));
            (self.owner.task(spec.on_limit(OnLimit::Persist), move |ctx| line.clone().run(ctx)), Instant::now())
        };
        self.started.get_or_init(launch).1
    }

    /// Whether its owner has unloaded, and taken it along.
    pub(super) fn has_stopped(&self) -> bool {
        self.started.get().is_some_and(|(cell, _)| cell.status().state.is_final())
    }

    /// Waits for the first attempt to end, but only while the server is new.
    pub(super) async fn wait_briefly(&self) {
        let deadline = self.start() + self.line.settings.timing.startup_wait;
        if matches!(*self.line.phase.borrow(), Phase::Starting) && Instant::now() < deadline {
            let late = timeout_at(deadline, self.line.first_attempt()).await.is_err();
            if late {
                let name = plain(self.line.name());
                tracing::warn!("MCP server `{name}` is slow to start; its tools will be added when it is ready");
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some((cell, _)) = self.started.get() {
            cell.request_stop();
        }
    }
}

/// Makes a server known by name in a scope.
pub(super) struct Known(pub(super) Arc<Line>);

impl Entry for Known {
    fn name(&self) -> &str {
        self.0.name()
    }
}

impl Line {
    pub(super) fn name(&self) -> &str {
        &self.settings.server.name
    }

    pub(super) fn listing(&self) -> Arc<Listing> {
        self.listing.borrow().clone()
    }

    /// Waits until it has connected or failed to.
    pub(super) async fn first_attempt(&self) -> Result<(), String> {
        match self.phase_when(|phase| !matches!(phase, Phase::Starting)).await {
            Phase::Down(cause) | Phase::GivenUp(cause) => Err(cause),
            _ => Ok(()),
        }
    }

    /// How it is doing, for a person.
    pub(super) fn status(&self) -> String {
        match &*self.phase.borrow() {
            Phase::Starting => "starting".to_owned(),
            Phase::Up(_) => format!("connected, {} tools", self.listing().len()),
            Phase::Down(cause) => format!("reconnecting: {cause}"),
            Phase::GivenUp(cause) => format!("failed: {cause}"),
        }
    }

    /// Tries again now, if it is not connected.
    pub(super) fn reconnect(&self) {
        let phase = self.phase.borrow().clone();
        if let Phase::Down(cause) | Phase::GivenUp(cause) = phase {
            self.phase.send_replace(Phase::Down(cause));
            self.retry.notify_one();
        }
    }

    /// Sends one request, and never again: it may have had its effect. During an outage it waits.
    pub(super) async fn request<T, F>(&self, send: impl FnOnce(Peer<RoleClient>) -> F) -> Result<T, ToolError>
    where
        F: Future<Output = Result<T, ServiceError>>,
    {
        let (name, limit) = (self.name(), self.settings.timing.call);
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
                self.suspect.notify_one();
                ("MCP_UNAVAILABLE", format!("gave no usable answer, so the outcome is unknown: {}", cause(error)))
            }
        };
        Err(ToolError::new(code, self.tidy(format!("server `{name}` {what}"))))
    }

    async fn phase_when(&self, test: impl FnMut(&Phase) -> bool) -> Phase {
        self.phase.subscribe().wait_for(test).await.map_or(Phase::Starting, |phase| phase.clone())
    }

    fn tidy(&self, text: String) -> String {
        let text = connect::redact(text, &self.settings.server.transport);
        shorten(&plain(&text.split_whitespace().collect::<Vec<_>>().join(" ")), 2000)
    }

    async fn run(self: Arc<Self>, ctx: Ctx) -> Result<(), Fault> {
        let (policy, name, mut failures) = (self.settings.timing.reconnect, plain(self.name()).to_string(), 0);
        loop {
            let line = self.clone();
            let lived = ctx.run("session", move |ctx| async move { line.session(&ctx).await }).await;
            let (cause, uptime) = lived.unwrap_or_else(|crash| (crash.to_string(), Duration::ZERO));
            if uptime >= policy.longest() {
                failures = 0;
            }
            if let Some(pause) = policy.pause(failures) {
                if failures == 0 {
                    tracing::warn!("MCP server `{name}` is down, and will be tried again: {cause}");
                }
                self.phase.send_replace(Phase::Down(cause));
                failures += 1;
                tokio::select! {
                    () = sleep(pause) => {}
                    () = self.retry.notified() => {}
                }
            } else {
                tracing::warn!("MCP server `{name}` has failed; `/mcp reconnect` tries again: {cause}");
                self.phase.send_replace(Phase::GivenUp(cause));
                self.retry.notified().await;
                failures = 0;
            }
        }
    }

    /// Connects and serves. Gives why that ended, and how long the server was up.
    async fn session(&self, ctx: &Ctx) -> (String, Duration) {
        let (changed, mut program) = (Arc::new(Notify::new()), Program::default());
        let opened = timeout(CONNECT_LIMIT, async {
            let session = connect::open(ctx, &self.settings, Client(changed.clone()), &mut program).await?;
            self.list(session.peer()).await.map(|()| session)
        });
        let (opened, since) = (opened.await, Instant::now());
        let cause = match opened {
            Err(_) => format!("it did not answer within {CONNECT_LIMIT:?}"),
            Ok(Err(fault)) => describe(&*fault),
            Ok(Ok(session)) => {
                let peer = session.peer().clone();
                self.phase.send_replace(Phase::Up(peer.clone()));
                let cause = tokio::select! {
                    _ = session.waiting() => "it closed the connection".to_owned(),
                    () = program.exit() => "it ended".to_owned(),
                    cause = self.watch(&peer, &changed) => cause,
                };
                self.phase.send_replace(Phase::Down(self.tidy(cause.clone())));
                cause
            }
        };
        let uptime = since.elapsed();
        (self.tidy(program.epitaph().await.unwrap_or(cause)), uptime)
    }

    /// Follows changes to the tools, until the server is found to be gone.
    async fn watch(&self, peer: &Peer<RoleClient>, changed: &Notify) -> String {
        let follow = async {
            loop {
                changed.notified().await;
                if !matches!(timeout(CONNECT_LIMIT, self.list(peer)).await, Ok(Ok(()))) {
                    self.suspect.notify_one();
                }
                // A server may announce a change with every listing.
                sleep(Duration::from_millis(200)).await;
            }
        };
        // HTTP has no connection to lose, and one failed request must not end the others.
        let probe = async {
            loop {
                self.suspect.notified().await;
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
        let (name, has_resources) = (self.name().to_owned(), info.capabilities.resources.is_some());
        let mend = move || Listing::new(&name, tools, info.instructions.as_deref(), has_resources);
        let listing = tokio::task::spawn_blocking(mend).await?;
        if *self.listing() != listing {
            listing.warn_of_dropped(self.name());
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
