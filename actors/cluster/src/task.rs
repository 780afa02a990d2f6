//! The Temporal workflow of a session, and all that passes through Temporal.
//!
//! A run is one activity, and whatever is left over continues as new. Children are workflows of their
//! own that the parent's *activity* starts and awaits, so a history does not grow with their number.
//! Running workflows are replayed against this code, so any change to its steps needs `ctx.patched`.

#![allow(unreachable_pub, reason = "Temporal's macros make public items")]

use std::time::Duration;

use serde::{Deserialize, Serialize};
use temporalio_client::RetryPolicy;
use temporalio_common::ActivityDefinition;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{
    ActivityCancellationType, ActivityOptions, ContinueAsNewOptions, SyncWorkflowContext, WorkflowContext,
    WorkflowResult,
};
use troupe_messages::ids::SessionId;
use troupe_messages::policy::Verdict;
use troupe_messages::records::Cause;

/// Temporal wants a limit on an activity. Heartbeats are what notices a dead worker.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(365 * 24 * 3600);
/// So that a session which kills each worker that takes it is given up in the end.
const MAX_ATTEMPTS: u32 = 100;
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// The input of both the workflow and its activity.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub session: SessionId,
    /// How long a silent worker keeps the session.
    pub failover_ms: u64,
    /// What the run before this one left unread.
    #[serde(default, rename = "letters")]
    pub signals: Vec<Signal>,
}

/// An order to a session. An activity cannot be signalled, so it reads these from its workflow's history.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Signal {
    /// The session's log has the ids that were acted on, and a shared value by this name has any payload.
    pub id: String,
    #[serde(flatten)]
    pub kind: SignalKind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum SignalKind {
    /// The payload is a message, for a turn of its own.
    Prompt,
    /// The payload is a message, for the next step.
    Steer,
    /// Go on with what a budget or an error cut short. A payload, if there is one, is the new budget.
    Continue,
    Cancel {
        cause: Cause,
    },
    Answer {
        ask: String,
        verdict: Verdict,
    },
    /// From a newer troupe. It is counted and carried like any other, and left to a worker that knows it.
    #[serde(untagged)]
    Unknown(serde_json::Map<String, serde_json::Value>),
}

/// The result of both the activity and the workflow. What the agent said is in its log.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunResult {
    /// How many of the run's signals were acted on.
    pub read: usize,
    /// The worker gave the session up with work left.
    pub moved: bool,
    /// Why the work was cancelled, if it was.
    pub stopped: Option<Cause>,
}

/// The one activity, which a worker's poller serves.
pub struct Attend;

impl ActivityDefinition for Attend {
    type Input = Task;
    type Output = RunResult;

    fn name(&self) -> &str {
        "troupe.attend"
    }
}

#[workflow]
#[derive(Default)]
pub struct TaskWorkflow {
    signalled: Vec<Signal>,
}

#[workflow_methods]
impl TaskWorkflow {
    #[run(name = "troupe.task")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, mut task: Task) -> WorkflowResult<RunResult> {
        let retries = RetryPolicy::builder()
            .initial_interval(FIRST_RETRY)
            .maximum_interval(LONGEST_RETRY)
            .maximum_attempts(MAX_ATTEMPTS)
            .build();
        let options = ActivityOptions::with_start_to_close_timeout(LONGEST_ATTEMPT)
            .heartbeat_timeout(Duration::from_millis(task.failover_ms))
            .retry_policy(retries)
            .cancellation_type(ActivityCancellationType::WaitCancellationCompleted)
            .do_not_eagerly_execute(true)
            .build();
        let result: RunResult = ctx.execute_activity(Attend, task.clone(), options).await?;
        task.signals.extend(ctx.state(|workflow| workflow.signalled.clone()));
        task.signals.drain(..result.read.min(task.signals.len()));
        if result.moved || !task.signals.is_empty() {
            ctx.continue_as_new(task, ContinueAsNewOptions::default())?;
        }
        Ok(result)
    }

    #[signal(name = "letter")]
    pub fn signal(&mut self, _: &mut SyncWorkflowContext<Self>, signal: Signal) {
        self.signalled.push(signal);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_running_workflows_hold_is_read_and_written_unchanged() {
        let signals = json!([
            {"id": "1", "kind": "prompt"},
            {"id": "2", "kind": "steer"},
            {"id": "3", "kind": "continue"},
            {"id": "4", "kind": "cancel", "cause": {"kind": "user"}},
            {"id": "5", "kind": "answer", "ask": "a", "verdict": "allowed-once"},
            {"id": "6", "kind": "answer", "ask": "a", "verdict": "allowed-always"},
            {"id": "7", "kind": "pause", "for": 5},
        ]);
        let stored = json!({"session": "s", "failoverMs": 15_000, "letters": signals});

        let task: Task = serde_json::from_value(stored.clone()).unwrap();

        let unknown = task.signals.iter().filter(|signal| matches!(signal.kind, SignalKind::Unknown(_)));
        assert_eq!(unknown.map(|signal| signal.id.as_str()).collect::<Vec<_>>(), ["6", "7"]);
        assert_eq!(json!(task), stored);
    }
}
