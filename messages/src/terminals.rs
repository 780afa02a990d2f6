//! Terminals that last from call to call. Each belongs to one agent, and ends with that agent's scope.

use std::path::PathBuf;
use std::process::ExitStatus;

use async_trait::async_trait;
use derive_new::new;
use tokio_util::sync::CancellationToken;
use troupe_kernel::Service;

use crate::agent::Agent;
use crate::subprocess::Signal;
use crate::tools::ToolError;

/// A terminal to be opened.
#[derive(Debug, Clone, new)]
#[non_exhaustive]
pub struct NewTerminal {
    /// What runs in it, such as `shell`.
    pub kind: String,
    /// What the model calls it.
    pub name: Option<String>,
    /// Where it starts.
    pub cwd: PathBuf,
}

/// An open terminal.
#[derive(Debug, Clone, PartialEq, Eq, new)]
#[non_exhaustive]
pub struct Opened {
    /// What the other methods take.
    pub id: String,
    /// As in [`NewTerminal::name`].
    pub name: Option<String>,
    /// How its shell ended, if it has.
    pub exit: Option<ExitStatus>,
}

/// Why a wait for output ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pause {
    /// The shell is ready for a command.
    Prompt,
    /// A program stopped in the middle of a line, as one does that asks for input.
    Input,
    /// Nothing has been printed for a while.
    Silence,
    /// The wait ran out, and the program goes on.
    Timeout,
    /// The shell has ended.
    Exit(ExitStatus),
}

/// The output since the last reply.
#[derive(Debug, Clone, PartialEq, Eq, new)]
#[non_exhaustive]
pub struct Reply {
    /// As a screen would show it, without escape sequences.
    pub text: String,
    /// Why no more was waited for.
    pub pause: Pause,
}

/// How long to wait after typing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Patience {
    /// Until any [`Pause`].
    Brief,
    /// Through silence, and without a time limit.
    Unlimited,
}

/// Keeps terminals. To an agent, those of others do not exist.
#[async_trait]
pub trait Terminals: Send + Sync {
    /// Opens one within the agent's sandbox, and waits for its first prompt.
    async fn open(&self, agent: &Agent, new: NewTerminal) -> Result<(Opened, Reply), ToolError>;

    /// Types `text` and waits. A cancel interrupts the foreground program.
    async fn send(
        &self,
        agent: &Agent,
        id: &str,
        text: &str,
        patience: Patience,
        cancel: &CancellationToken,
    ) -> Result<Reply, ToolError>;

    /// Up to `count` lines that end `offset` lines before the newest, and how many are kept in all.
    async fn read(&self, agent: &Agent, id: &str, offset: usize, count: usize) -> Result<(String, usize), ToolError>;

    /// Signals the foreground program.
    async fn signal(&self, agent: &Agent, id: &str, signal: Signal) -> Result<(), ToolError>;

    /// The agent's terminals, oldest first.
    async fn list(&self, agent: &Agent) -> Vec<Opened>;

    /// Ends all that runs in it, and waits.
    async fn close(&self, agent: &Agent, id: &str) -> Result<(), ToolError>;
}

impl Service for dyn Terminals {
    const KEY: &'static str = "terminals";
}
