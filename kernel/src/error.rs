//! What can go wrong in the kernel.

use std::any::Any;
use std::time::Duration;

/// Any failure of a plugin, listener or actor. `?` makes one from an error, `.into()` from a string.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

/// A failure that the kernel itself detected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The actor stopped or crashed before it replied. The message may or may not have taken effect.
    #[error("`{actor}` stopped before it replied")]
    Gone {
        /// Its name or path.
        actor: String,
    },
    /// The actor panicked or returned an error.
    #[error("`{actor}` failed: {cause}")]
    Crashed {
        /// Its name or path.
        actor: String,
        /// The panic or error, in words.
        cause: String,
    },
    /// A wait ran out.
    #[error("{what} took longer than {limit:?}")]
    TimedOut {
        /// What was waited for.
        what: String,
        /// How long it was given.
        limit: Duration,
    },
    /// No plugin provides the service.
    #[error("no plugin provides the service `{key}`; enable or insert a row that does")]
    NoService {
        /// Its [`Service::KEY`](crate::Service::KEY).
        key: String,
    },
    /// The name is taken in this scope.
    #[error("`{name}` is registered twice in one scope; disable one of the two rows")]
    Duplicate {
        /// The entry's name, or the service's key.
        name: String,
    },
    /// A listener that could refuse is down, so the answer is no.
    #[error("`{row}` is not running, so nothing that it checks is allowed")]
    PolicyDown {
        /// The id of its row, or the name of its actor.
        row: String,
    },
    /// A change to a row would restart a service that must not be restarted.
    #[error("the service `{key}` rests on row `{row}`, so that row can only change at the next start")]
    Pinned {
        /// The id of the row that would change.
        row: String,
        /// The service that rests on it.
        key: String,
    },
    /// Rows that still wait after every other has started, each with the services that it lacks.
    #[error("no active row provides a service that others need; enable or insert one:{}", list_waiting(rows))]
    NeverActivated {
        /// Each row's id, and the keys that it waits for.
        rows: Vec<(String, Vec<String>)>,
    },
}

fn list_waiting(rows: &[(String, Vec<String>)]) -> String {
    rows.iter().map(|(row, missing)| format!("\n  row `{row}` needs `{}`", missing.join("`, `"))).collect()
}

/// An error and its causes on one line.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// What a caught panic said, as the end of a sentence.
#[doc(hidden)]
pub fn panic_text(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    format!("panicked: {}", text.unwrap_or("(no message)"))
}
