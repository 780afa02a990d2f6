//! What the library can fail with.

use std::io;

use troupe_messages::agent::AgentError;
use troupe_messages::records::Ending;
use troupe_messages::session::SessionError;
use troupe_messages::workflow::Report;
use troupe_profiles::Problem;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on the library failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A profile, patch or preset is wrong. The message gives the file and line.
    #[error(transparent)]
    Profile(#[from] Problem),
    /// A plugin failed to start, or a service is missing.
    #[error(transparent)]
    Kernel(#[from] troupe_kernel::Error),
    /// An agent could not be made, found or reached.
    #[error(transparent)]
    Agent(AgentError),
    /// A session could not be opened, read or written.
    #[error(transparent)]
    Session(#[from] SessionError),
    /// The operating system refused something.
    #[error("cannot {doing}")]
    #[non_exhaustive]
    Io {
        /// What was tried.
        doing: String,
        /// Why it failed.
        source: io::Error,
    },
    /// The turn ended without completing, as by a cancel, a budget or a failed request.
    #[error("the turn did not complete: {ending}")]
    #[non_exhaustive]
    Unfinished {
        /// How it ended.
        ending: Ending,
        /// What the model had said by then.
        text: String,
    },
    /// A reload was refused or undone.
    #[error("{0}")]
    Reload(String),
    /// A workflow run failed, was cancelled or ran out of budget.
    #[error("{0}")]
    Workflow(Box<Report>),
    /// The turn completed without a value of the type that was asked for.
    #[error("the agent gave no result of the type asked for: {0}")]
    NoResult(String),
}

impl From<AgentError> for Error {
    fn from(error: AgentError) -> Self {
        match error {
            AgentError::Session(error) => Self::Session(error),
            other => Self::Agent(other),
        }
    }
}

impl Error {
    pub(crate) fn io(doing: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { doing: doing.into(), source }
    }
}
