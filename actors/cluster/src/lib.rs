//! Agents and workflows on a fleet of workers, placed by Temporal.
//!
//! Every session that runs on the fleet, a task's or a child's, is one Temporal workflow (`task`)
//! around one activity, in which a `worker` takes the session over and continues it from its log.
//! Temporal carries ids alone: what a worker must know besides the log is in a `brief` beside it.

mod brief;
mod cli;
mod desk;
mod git;
mod link;
mod task;
mod worker;

use troupe_kernel::Definition;

pub use self::cli::Command;

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<worker::Settings>()]
}

/// A failure that another attempt, on this worker or any other, would only repeat.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Lasting(String);
