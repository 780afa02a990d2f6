//! A job's life in the log.

use std::fmt;

use serde::{Deserialize, Serialize};
use troupe_kernel::describe;
use troupe_messages::agent::Agent;
use troupe_messages::ids::{CallId, MessageId, SessionId};
use troupe_messages::log::{Record, now};
use troupe_messages::tools::Call;

/// The kind of a command. Each is logged, though most never leave the foreground.
pub(crate) const COMMAND: &str = "bash";
/// What a lost job says if it only followed work that survives restarts.
pub(super) const UNFOLLOWED: &str = "it is no longer followed; its work was not stopped, and reports by itself";
/// The most of a label that is kept. The whole command is in the call.
const LABEL_BYTES: usize = 300;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    /// It ran to its end, whatever its exit code.
    Completed,
    Killed,
    Failed,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How a job ended.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(super) status: Status,
    #[serde(default)]
    pub(super) detail: String,
}

impl Outcome {
    pub(crate) fn new(status: Status, detail: impl Into<String>) -> Self {
        Self { status, detail: detail.into() }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.detail.is_empty() { "" } else { ", " };
        write!(f, "[status: {}{separator}{}]", self.status, self.detail)
    }
}

/// A command or another job starts.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Registered {
    pub(crate) job_id: String,
    owner: SessionId,
    pub(super) kind: String,
    pub(super) label: String,
    started_at: u64,
    tool_call: Origin,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Origin {
    call_id: CallId,
    root_call_id: CallId,
}

/// The job goes on after its call, so the model must be told if it is lost.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Detached {
    pub(super) job_id: String,
}

/// A job has ended.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Settled {
    #[serde(flatten)]
    pub(super) job: Registered,
    finished_at: u64,
    #[serde(flatten)]
    pub(super) outcome: Outcome,
    /// `producer`, `kill` or `restart`.
    cause: String,
    producer_reported: bool,
}

impl Settled {
    /// A job that was still running when its owner stopped.
    pub(super) fn lost(job: Registered, detail: &str) -> Self {
        let outcome = Outcome::new(Status::Killed, detail);
        Self { job, finished_at: now(), outcome, cause: "restart".into(), producer_reported: false }
    }
}

impl Record for Registered {
    const TYPE: &'static str = "job/registered";
}

impl Record for Detached {
    const TYPE: &'static str = "job/detached";
}

impl Record for Settled {
    const TYPE: &'static str = "job/settled";
}

impl Registered {
    pub(crate) fn new(call: &Call, kind: &str, label: &str) -> Self {
        let random: String = MessageId::random().as_str().chars().filter(char::is_ascii_hexdigit).take(16).collect();
        let kept = &label[..label.floor_char_boundary(LABEL_BYTES)];
        Self {
            job_id: format!("{kind}-{random}"),
            owner: call.agent.id().clone(),
            kind: kind.to_owned(),
            label: if kept.len() < label.len() { format!("{kept}…") } else { kept.to_owned() },
            started_at: now(),
            tool_call: Origin { call_id: call.id.clone(), root_call_id: call.id.clone() },
        }
    }

    /// Queues the record of its end now. If that is never logged, the job is closed when its agent next starts.
    pub(crate) fn settle(self, agent: &Agent, outcome: Outcome) -> impl Future<Output = ()> + use<> {
        let cause = if outcome.status == Status::Killed { "kill" } else { "producer" }.to_owned();
        let settled = Settled { job: self, finished_at: now(), outcome, cause, producer_reported: true };
        let logged = agent.session().append(settled);
        async {
            if let Err(error) = logged.await {
                tracing::warn!("the end of a job was not logged: {}", describe(&error));
            }
        }
    }
}
