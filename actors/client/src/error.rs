//! Why a session could not be opened or given work.

use troupe_messages::agent::AgentError;
use troupe_messages::session::SessionError;

/// A result with the client's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on the client failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A value that the caller gave is wrong: a model, a preset, a schema or a directory.
    #[error("{0}")]
    Invalid(String),
    /// The request is refused, or the agent or its log cannot be reached.
    #[error(transparent)]
    Agent(#[from] AgentError),
    /// A service is missing, or a wait ran out.
    #[error(transparent)]
    Kernel(#[from] troupe_kernel::Error),
}

impl Error {
    pub(crate) fn refused(reason: impl Into<String>) -> Self {
        AgentError::Refused(reason.into()).into()
    }
}

impl From<SessionError> for Error {
    fn from(error: SessionError) -> Self {
        Self::Agent(error.into())
    }
}
