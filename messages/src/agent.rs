//! Agents: the handle, the registry, the loop seam, and the events of a turn.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use derive_new::new;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Emit, Fault, Parallel, Serial, Service, Waterfall};

use crate::content::Message;
use crate::ids::{MessageId, SessionId};
use crate::llm::{CallConfig, Failure};
use crate::log::{Draft, Header, Record, required};
use crate::records::{At, Cause, Ending};
use crate::session::{Session, SessionError};

/// Why an agent could not be made, found or reached.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AgentError {
    #[error(transparent)]
    Session(#[from] SessionError),
    #[error("session {0} is already open")]
    AlreadyOpen(SessionId),
    /// The handle is stale. [`Agents::wake`] gives a live one.
    #[error("agent {0} has been closed")]
    Closed(SessionId),
    /// The request cannot be met, for the reason given.
    #[error("{0}")]
    Refused(String),
    /// A plugin or service failed.
    #[error(transparent)]
    Fault(#[from] Fault),
}

/// An agent's settings. They are a log event, so they hold after a resume; append one to change them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Options {
    /// Default: the profile's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<CallConfig>,
    /// Default: the profile's. Change it through [`Agents::switch_preset`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preset: Option<String>,
    /// What people call this agent, such as in a request for approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}
required!(Options, "agent/options");

/// From here on the agent has a `structured_output` tool with this JSON Schema, or none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct OutputSchema {
    pub schema: Option<Value>,
}

impl Record for OutputSchema {
    const TYPE: &'static str = "agent/output-schema";
}

/// The agent gave a value that fits its schema, which concluded that turn.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct StructuredOutput {
    pub turn: u32,
    pub value: Value,
}

impl Record for StructuredOutput {
    const TYPE: &'static str = "agent/structured-output";
}

/// Relative paths start here from now on. The sandbox's root does not move.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct WorkingDirectory {
    pub cwd: PathBuf,
}
required!(WorkingDirectory, "working-directory/change");

/// How a message reaches an agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// As a turn of its own, after those that are queued.
    Followup,
    /// At the next step; an idle agent starts a turn.
    Steer,
    /// At the next step, whenever there is one.
    Inject,
}

/// Holds until it is dropped.
#[derive(new)]
#[must_use]
pub struct Guard(#[expect(dead_code, reason = "held for its drop")] Box<dyn Send + Sync>);

/// What the provider of agents implements. Callers use [`Agent`].
#[async_trait]
pub trait AgentHandle: Send + Sync {
    /// What was fixed at its session's creation.
    fn header(&self) -> &Header;

    /// Its log.
    fn session(&self) -> Session;

    /// Its scope. What is registered or spawned here is this agent's alone, and ends when it unloads
    /// or its scope restarts; [`Setup`] is the place to do so.
    fn ctx(&self) -> Ctx;

    /// The agent that owns it.
    fn parent(&self) -> Option<&Agent>;

    /// The agents that it owns and that are loaded.
    fn children(&self) -> Vec<Agent>;

    /// Whether it is in a turn or about to be.
    fn is_running(&self) -> bool;

    /// Puts a message in its inbox, and returns once that is on disk. A message whose id it has seen
    /// before is dropped as a resend. The agent counts as busy from before this returns.
    async fn send(&self, delivery: Delivery, message: Message) -> Result<MessageId, AgentError>;

    /// Ends the running turn as aborted and drops the queued input, here and in all agents below.
    /// It does not wait; see [`AgentHandle::quiet`].
    fn cancel(&self, cause: Cause);

    /// Keeps this agent and those above it loaded, and from being quiet: for work that will wake it.
    fn busy(&self) -> Guard;

    /// Keeps it loaded, though it may be quiet: for a background process, say.
    fn pin(&self) -> Guard;

    /// Waits until neither it nor any agent below is running or busy, or until it is closed.
    async fn quiet(&self);

    /// Unloads it and all below, and waits. An open turn stays open in the log, to be continued.
    /// Never await this from inside the agent: one of its tools, or a listener of its events.
    async fn close(&self);
}

/// A loaded agent. Idle agents unload, so keep the id and use [`Agents::wake`], or hold a guard.
#[derive(Clone, new)]
pub struct Agent(Arc<dyn AgentHandle>);

impl Agent {
    /// Its session's id.
    pub fn id(&self) -> &SessionId {
        &self.header().id
    }

    /// The agent at the top of its tree, which may be itself.
    pub fn root(&self) -> &Agent {
        self.parent().map_or(self, Agent::root)
    }

    /// Its settings now.
    pub fn options(&self) -> Options {
        self.session().state().latest().unwrap_or_default()
    }

    /// Where its relative paths start.
    pub fn cwd(&self) -> PathBuf {
        let changed = self.session().state().own::<WorkingDirectory>().next_back();
        changed.map_or_else(|| self.header().cwd.clone(), |changed| changed.cwd)
    }

    /// Sends with [`Delivery::Followup`].
    pub async fn followup(&self, message: impl Into<Message>) -> Result<MessageId, AgentError> {
        self.send(Delivery::Followup, message.into()).await
    }

    /// Sends with [`Delivery::Steer`].
    pub async fn steer(&self, message: impl Into<Message>) -> Result<MessageId, AgentError> {
        self.send(Delivery::Steer, message.into()).await
    }

    /// Sends with [`Delivery::Inject`].
    pub async fn inject(&self, message: impl Into<Message>) -> Result<MessageId, AgentError> {
        self.send(Delivery::Inject, message.into()).await
    }
}

impl Deref for Agent {
    type Target = dyn AgentHandle;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Agent({})", self.id())
    }
}

/// An agent to be made.
#[derive(new)]
#[non_exhaustive]
pub struct NewAgent {
    pub id: SessionId,
    /// Its workspace: the root of its sandbox.
    #[new(into)]
    pub cwd: PathBuf,
    /// What is unset comes from the session that it forks, else from its parent.
    #[new(default)]
    pub options: Options,
    /// The agent that will own it.
    #[new(default)]
    pub parent: Option<Agent>,
    /// A session whose closed turns it starts with, up to and including the given one if any.
    #[new(default)]
    pub fork: Option<(SessionId, Option<u32>)>,
    /// Events for its log before anything runs, such as an [`OutputSchema`] or a budget.
    #[new(default)]
    pub records: Vec<Draft>,
}

/// What loading a stored agent does about unfinished work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// Closes an open turn as interrupted. Nothing runs until the next message.
    Repair,
    /// Goes on with an open turn and queued input, and with a turn that an error, a budget or a
    /// repair ended before the model had answered.
    Continue,
}

/// The registry of loaded agents.
#[async_trait]
pub trait Agents: Send + Sync {
    /// Makes an agent, which is idle until it gets a message.
    async fn create(&self, new: NewAgent) -> Result<Agent, AgentError>;

    /// Loads a stored agent, and those above it that are not loaded. With [`Resume::Continue`] it
    /// may be loaded already. `records` go into its log first, such as a larger budget.
    async fn resume(&self, id: &SessionId, how: Resume, records: Vec<Draft>) -> Result<Agent, AgentError>;

    /// The agent, loaded if need be. An open turn and queued input then go on.
    async fn wake(&self, id: &SessionId) -> Result<Agent, AgentError>;

    /// Wakes the agent and sends to it, even if it unloads just then.
    async fn send(&self, id: &SessionId, delivery: Delivery, message: Message) -> Result<MessageId, AgentError>;

    /// The agent, if it is loaded.
    fn get(&self, id: &SessionId) -> Option<Agent>;

    /// Every loaded agent.
    fn loaded(&self) -> Vec<Agent>;

    /// Reloads an agent under another preset. Refused once it has taken a step.
    async fn switch_preset(&self, id: &SessionId, preset: &str) -> Result<Agent, AgentError>;
}

impl Service for dyn Agents {
    const KEY: &'static str = "agents";
}

/// An open turn, for a loop to run.
#[derive(Clone, new)]
#[non_exhaustive]
pub struct Turn {
    pub agent: Agent,
    pub number: u32,
    /// The actor that runs the turn, in the agent's scope. It owns the turn's tool executions.
    pub ctx: Ctx,
    /// Fires on a cancel. The loop then returns soon; what it returns is replaced by `aborted`.
    pub cancel: CancellationToken,
}

/// What runs the inside of a turn. Provide it to replace the shipped loop.
#[async_trait]
pub trait Loop: Send + Sync {
    /// Runs from `turn/start`, or after a crash from wherever the log stands, until nothing is owed.
    /// It must take the input that it answers out of the inbox. The caller answers any call left
    /// without a result, closes the step and logs `turn/end`. A fault restarts the agent.
    async fn run(&self, turn: Turn) -> Result<Ending, Fault>;
}

impl Service for dyn Loop {
    const KEY: &'static str = "agentLoop";
}

/// Why an agent's scope is starting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// It is new.
    Created,
    /// It was loaded with [`Resume::Repair`]: nothing may start by itself.
    Repaired,
    /// It was loaded with [`Resume::Continue`], woken, or restarted: unfinished work should go on.
    Continued,
}

/// An agent's scope is starting, and no turn runs yet. Plugins register what is this agent's alone,
/// from what its log says. It comes again after each restart or reload.
///
/// The agent is not in the registry until every listener is done: to reach it, or to load its
/// children, through [`Agents`], take a [`AgentHandle::busy`] guard and detach that work.
#[derive(new)]
#[non_exhaustive]
pub struct Setup {
    pub agent: Agent,
    pub reason: Reason,
}

impl Parallel for Setup {
    const NAME: &'static str = "agent/setup";
}

/// An agent began running, or went idle. It follows the log events that led to it.
#[derive(new)]
#[non_exhaustive]
pub struct StatusChanged {
    pub agent: Agent,
    pub running: bool,
}

impl Emit for StatusChanged {
    const NAME: &'static str = "agent/status";
}

/// An agent has ended its turns, and still counts as busy: the moment to give it more, or to report.
#[derive(new)]
#[non_exhaustive]
pub struct Idle {
    pub agent: Agent,
}

impl Parallel for Idle {
    const NAME: &'static str = "agent/idle";
}

/// An agent was told to cancel, whether or not it was running. Plugins stop what they run for it.
#[derive(new)]
#[non_exhaustive]
pub struct Cancelled {
    /// So that whoever cancels and then waits for quiet waits for the listeners too.
    #[new(value = "agent.busy()")]
    _busy: Guard,
    pub agent: Agent,
    pub cause: Cause,
}

impl Emit for Cancelled {
    const NAME: &'static str = "agent/cancelled";
}

/// A step is about to open with these messages. A listener may change them, or end the turn.
///
/// The messages leave the inbox in the same batch that logs the step, so a crash here loses none.
#[derive(new)]
#[non_exhaustive]
pub struct PreStep {
    pub agent: Agent,
    pub at: At,
    pub messages: Vec<Arc<Message>>,
}

/// The outcome of [`PreStep`].
#[non_exhaustive]
pub enum StepDecision {
    /// Open the step with these messages. With none, and nothing owed, the turn ends without a step.
    Enter(Vec<Arc<Message>>),
    /// Drop the claimed messages and end the turn, usually as [`Ending::Blocked`].
    Reject(Ending),
}

impl Waterfall for PreStep {
    const NAME: &'static str = "agent/pre-step";
    type Output = StepDecision;
}

/// Chooses the model and settings of one attempt. It cannot change messages.
#[derive(new)]
#[non_exhaustive]
pub struct ChooseModel {
    pub agent: Agent,
    pub at: At,
    pub config: CallConfig,
    /// The failures of this step's earlier attempts, oldest first.
    pub failures: Vec<Failure>,
}

impl Waterfall for ChooseModel {
    const NAME: &'static str = "agent/request";
    type Output = CallConfig;
}

/// An attempt failed. A listener that can mend or outwait the cause does so, and answers with a retry.
#[derive(new)]
#[non_exhaustive]
pub struct RequestError {
    pub agent: Agent,
    pub at: At,
    pub config: CallConfig,
    pub failure: Failure,
    /// The failures of this step's earlier attempts, oldest first.
    pub earlier: Vec<Failure>,
    /// When the first of them, or else this one, came.
    pub since: std::time::Instant,
}

/// The outcome of [`RequestError`]. Unless a listener says otherwise, the turn ends with the error.
#[non_exhaustive]
pub enum Recovery {
    /// Build the request anew from the log, and try again within the step.
    Retry,
    End(Ending),
}

impl Waterfall for RequestError {
    const NAME: &'static str = "agent/request-error";
    type Output = Recovery;
}

/// A turn owes nothing and is about to end. To keep it going, steer the agent.
#[derive(new)]
#[non_exhaustive]
pub struct TurnStopping {
    pub agent: Agent,
    pub turn: u32,
}

impl Serial for TurnStopping {
    const NAME: &'static str = "agent/turn-stopping";
    type Bail = ();
}
