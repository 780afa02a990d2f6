//! What the library can fail with.

use std::io;

use troupe_client::{Answer, FailCause, Outcome, StopCause};
use troupe_messages::agent::AgentError;
use troupe_messages::llm::Failure;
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
    /// The turn ended without completing, as by a cancel, a budget or a failed request, or its goal is blocked.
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

impl From<troupe_client::Error> for Error {
    fn from(error: troupe_client::Error) -> Self {
        match error {
            troupe_client::Error::Invalid(reason) => Self::refused(reason),
            troupe_client::Error::Agent(error) => error.into(),
            troupe_client::Error::Kernel(error) => error.into(),
        }
    }
}

impl Error {
    pub(crate) fn io(doing: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { doing: doing.into(), source }
    }

    pub(crate) fn refused(reason: impl Into<String>) -> Self {
        Self::Agent(AgentError::Refused(reason.into()))
    }

    pub(crate) fn unanswered(ending: Ending) -> Self {
        Self::Unfinished { ending, text: String::new() }
    }
}

/// The answer of a task that is done. Every other outcome is an error. An agent that has had no task has said nothing.
pub(crate) fn into_answer(outcome: Option<Outcome>) -> Result<Answer> {
    let Some(outcome) = outcome else { return Ok(Answer::default()) };
    let Answer { text, report, .. } = outcome.answer().cloned().unwrap_or_default();
    let ending = match (outcome, report) {
        (Outcome::Done(answer), _) => return Ok(answer),
        (_, Some(report)) => return Err(Error::Workflow(report)),
        (Outcome::Failed(FailCause::NoStructuredOutput, _), _) => {
            return Err(Error::NoResult(format!("it said {text:?}")));
        }
        (Outcome::Failed(FailCause::Error(error), _), _) => Ending::Error { error },
        (Outcome::Failed(FailCause::GoalBlocked(why), _), _) => {
            Ending::Error { error: Failure::new("GOAL_BLOCKED", why) }
        }
        (Outcome::Failed(FailCause::MaxTokens, _), _) => Ending::MaxTokens,
        (Outcome::Failed(FailCause::Refused, _), _) => Ending::Blocked,
        (Outcome::OutOfBudget(error, _), _) => Ending::Budget { error },
        (Outcome::Stopped(StopCause::Cancelled(reason), _), _) => Ending::Aborted { reason },
        _ => Ending::Interrupted,
    };
    Err(Error::Unfinished { ending, text })
}
