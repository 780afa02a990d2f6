//! What a task that is no longer running came to, read from its log.

use serde::Serialize;
use troupe_messages::records::Ending;
use troupe_messages::session::State;
use troupe_messages::workflow::{Report, RunStart, StopReason};

use crate::brief;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Phase {
    Queued,
    Running,
    Completed,
    Failed,
    Cancelled,
    OutOfBudget,
    /// It has work left, and no workflow.
    Halted,
}

pub(super) struct Outcome {
    pub(super) phase: Phase,
    pub(super) answer: Option<String>,
    /// The cause, or a workflow's counts.
    pub(super) remark: Option<String>,
}

impl Outcome {
    pub(super) fn of(state: &State) -> Self {
        let prompted = state.history.iter().rfind(|node| node.message.source.kind == "user").map(|node| node.seq);
        let runs = state.events::<RunStart>().iter().rev().take_while(|event| Some(event.seq) > prompted);
        let outcome = match runs.filter_map(|event| event.parse::<RunStart>()).find(|run| run.call_id.is_none()) {
            Some(run) => Report::of(state, &run.run_id).map_or_else(Self::halted, Self::of_workflow),
            None => Self::of_turn(state, prompted.unwrap_or_default()),
        };
        match brief::stopped(state) {
            Some(_) => Self { phase: Phase::Cancelled, remark: Some("the task was cancelled".to_owned()), ..outcome },
            None => outcome,
        }
    }

    fn halted() -> Self {
        Self {
            phase: Phase::Halted,
            answer: None,
            remark: Some("the task has work left, and is not running".to_owned()),
        }
    }

    fn of_workflow(report: Report) -> Self {
        let phase = match report.stop_reason {
            _ if report.succeeded() => Phase::Completed,
            StopReason::Budget => Phase::OutOfBudget,
            StopReason::Cancelled => Phase::Cancelled,
            _ => Phase::Failed,
        };
        let value = Some(&report.value).filter(|_| report.stop_reason == StopReason::Completed);
        let answer = value.map(|value| value.as_str().map_or_else(|| format!("{value:#}"), str::to_owned));
        Self { phase, answer, remark: Some(report.to_string()) }
    }

    fn of_turn(state: &State, prompted: u64) -> Self {
        let Some(ending) = state.ending.as_ref().filter(|_| !state.has_work()) else { return Self::halted() };
        let (phase, remark) = match ending {
            Ending::Completed => (Phase::Completed, None),
            Ending::Budget { error } => (Phase::OutOfBudget, Some(error.to_string())),
            Ending::Error { error } => (Phase::Halted, Some(error.to_string())),
            other => (Phase::Failed, Some(format!("the turn ended as {other}"))),
        };
        Self { phase, answer: state.last_words(prompted), remark }
    }
}
