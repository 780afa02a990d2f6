//! What the fleet stores of a session: how to run it, its open approvals, and its own events in the log.

use serde::{Deserialize, Serialize};
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::{Event, Header, Record};
use troupe_messages::notes::NoteKey;
use troupe_messages::records::Cause;
use troupe_messages::session::State;

pub(crate) const DEFAULT_QUEUE: &str = "troupe";
pub(crate) const DEFAULT_FAILOVER_MS: u64 = 15_000;

/// How a session is to be run, which whoever places it writes first.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct TaskSpec {
    pub(crate) queue: String,
    pub(crate) failover_ms: u64,
    pub(crate) timeout_ms: Option<u64>,
    /// Without one, the workspace is a path that every worker has.
    pub(crate) git: Option<Source>,
    /// The agents above it, root first.
    pub(crate) above: Vec<Ancestor>,
}

impl Default for TaskSpec {
    fn default() -> Self {
        Self {
            queue: DEFAULT_QUEUE.to_owned(),
            failover_ms: DEFAULT_FAILOVER_MS,
            timeout_ms: None,
            git: None,
            above: Vec::new(),
        }
    }
}

impl TaskSpec {
    pub(crate) fn key(session: &SessionId) -> NoteKey {
        NoteKey::new(Some(session.clone()), "brief")
    }
}

/// Where a session's files come from, and where they go.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Source {
    pub(crate) url: String,
    /// What to fetch while `branch` does not exist.
    pub(crate) from: String,
    /// The commit in there to start at. Default: its tip.
    pub(crate) base: Option<String>,
    pub(crate) branch: String,
}

/// As much of an agent as binds those below it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Ancestor {
    pub(crate) header: Header,
    pub(crate) own_from: Seq,
    /// The newest record of each setting: its mode, budget and the like.
    pub(crate) settings: Vec<Event>,
}

/// A request for approval that waits for a person. A shared value of the task lists those of its whole tree.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Approval {
    pub(crate) id: String,
    /// The session whose workflow takes the answer.
    pub(crate) session: SessionId,
    pub(crate) tool: String,
    pub(crate) arguments: String,
    pub(crate) reason: String,
}

impl Approval {
    pub(crate) fn key(root: &SessionId) -> NoteKey {
        NoteKey::new(Some(root.clone()), "asks")
    }
}

/// Where the message or budget of a signal waits.
pub(crate) fn payload_key(session: &SessionId, signal: &str) -> NoteKey {
    NoteKey::new(Some(session.clone()), format!("letter/{signal}"))
}

/// A worker has the session from here on.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Taken {
    pub(crate) worker: String,
    /// Above 1, an earlier attempt failed or fell silent.
    pub(crate) attempt: u32,
}

impl Record for Taken {
    const TYPE: &'static str = "cluster/taken";
}

/// A signal has had its effect, and has none if it is read again.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Handled {
    pub(crate) id: String,
    /// It cancelled work that was under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stopped: Option<Cause>,
}

impl Record for Handled {
    const TYPE: &'static str = "cluster/letter";
}

/// The workspace is about to be pushed as this commit.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saving {
    pub(crate) branch: String,
    pub(crate) commit: String,
}

impl Record for Saving {
    const TYPE: &'static str = "cluster/commit";
}

/// Why the session's work was cancelled, unless it has been given more since.
pub(crate) fn stopped(state: &State) -> Option<Cause> {
    state.own::<Handled>().next_back()?.stopped
}
