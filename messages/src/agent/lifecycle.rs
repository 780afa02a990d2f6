//! The events of an agent's life outside its turns.

use std::time::Duration;

use derive_new::new;
use troupe_kernel::{Emit, Parallel};

use super::{Agent, Guard};
#[cfg(doc)]
use super::{AgentHandle, Agents, Resume};
use crate::records::Cause;

/// Leaves room for a user's hook, which may take 10 minutes by default, and for a server to start.
const LISTENER_DEADLINE: Duration = Duration::from_secs(15 * 60);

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
    /// Register through its [`AgentHandle::ctx`].
    pub agent: Agent,
    /// Whether unfinished work should go on.
    pub reason: Reason,
}

impl Parallel for Setup {
    const NAME: &'static str = "agent/setup";
    const DEADLINE: Duration = LISTENER_DEADLINE;
}

/// An agent began running, or went idle. It follows the log events that led to it.
#[derive(new)]
#[non_exhaustive]
pub struct StatusChanged {
    /// The agent whose status changed.
    pub agent: Agent,
    /// False once it is idle.
    pub running: bool,
}

impl Emit for StatusChanged {
    const NAME: &'static str = "agent/status";
}

/// An agent has ended its turns, and still counts as busy: the moment to give it more, or to report.
#[derive(new)]
#[non_exhaustive]
pub struct Idle {
    /// The agent that has nothing left to do.
    pub agent: Agent,
}

impl Parallel for Idle {
    const NAME: &'static str = "agent/idle";
    const DEADLINE: Duration = LISTENER_DEADLINE;
}

/// An agent was told to cancel, whether or not it was running. Plugins stop what they run for it.
#[derive(new)]
#[non_exhaustive]
pub struct Cancelled {
    /// So that whoever cancels and then waits for quiet waits for the listeners too.
    #[new(value = "agent.busy()")]
    _busy: Guard,
    /// The agent that was told. Each one below it gets a notice of its own.
    pub agent: Agent,
    /// Who or what told it.
    pub cause: Cause,
}

impl Emit for Cancelled {
    const NAME: &'static str = "agent/cancelled";
}
