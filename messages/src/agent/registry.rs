//! Making, finding and loading agents.

use std::path::PathBuf;

use async_trait::async_trait;
use derive_new::new;
use troupe_kernel::{Entry, Service};

use super::{Agent, AgentError, Delivery, Options};
use crate::content::Message;
use crate::ids::{MessageId, SessionId};
use crate::log::Draft;

/// An agent to be made.
#[derive(new)]
#[non_exhaustive]
pub struct NewAgent {
    /// No stored session may have it.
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
    /// Events for its log before anything runs, such as an [`OutputSchema`](super::OutputSchema) or a budget.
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

/// Lets a subagent be loaded without its parent, which runs in another process. Register it in the global scope
/// before the child is loaded, and keep it for as long as the child may be.
#[derive(new)]
#[non_exhaustive]
pub struct ExternalParent {
    /// The subagent.
    pub child: SessionId,
    /// What its [`parent`](super::AgentHandle::parent) gives.
    pub parent: Agent,
}

impl Entry for ExternalParent {
    fn name(&self) -> &str {
        self.child.as_str()
    }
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
