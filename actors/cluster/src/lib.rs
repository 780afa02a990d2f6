//! Agents and workflows on a fleet of workers, placed by Temporal.
//!
//! Every session that runs on the fleet, a task's or a child's, is one Temporal workflow (`task`)
//! around one activity, in which a `worker` takes the session over and continues it from its log.
//! Temporal carries ids alone: what a worker must know besides the log is in `shared` values beside it.

mod cli;
mod git;
mod records;
mod shared;
mod task;
mod temporal;
mod worker;

use std::time::Duration;

use troupe_kernel::{Definition, Fault, Spec, describe};
use troupe_messages::agent::AgentError;
use troupe_messages::session::SessionError;

pub use self::cli::Command;

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<worker::Settings>()]
}

/// A failure that another attempt, on this worker or any other, would only repeat.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Permanent(String);

/// Marks such failures as [`Permanent`].
fn classify(error: impl Into<AgentError>) -> Fault {
    match error.into() {
        AgentError::Session(SessionError::NotFound(id)) => {
            Permanent(format!("a worker's store has no session {id}; give all of a queue's workers one database"))
                .into()
        }
        error @ (AgentError::Refused(_)
        | AgentError::Session(SessionError::Unreadable { .. } | SessionError::Invalid(_))) => {
            Permanent(describe(&error)).into()
        }
        transient => transient.into(),
    }
}

/// For an actor that cannot be rebuilt alone. Its owner fails with it, and Temporal hands the sessions out anew.
fn escalating(name: impl Into<Spec>) -> Spec {
    name.into().limit(0, Duration::ZERO)
}
