//! How a task went. This is the one place that decides it.

mod facts;

use std::fmt;

use troupe_messages::llm::Failure;
use troupe_messages::records::{Cause, Ending};
use troupe_messages::session::State;
use troupe_messages::workflow::{Report, StopReason};

pub(crate) use self::facts::why_blocked;
pub use self::facts::{Answer, Facts, Task, persons_run};

/// How a task went, or why it is not going on in this process. Only `Done` is a success.
#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    /// It ended with all that was asked for, even if tools or subagents failed on the way.
    Done(Answer),
    /// It ended without that.
    Failed(FailCause, Answer),
    /// It was cut short from outside.
    Stopped(StopCause, Answer),
    /// A budget ran out. With more, it can be continued.
    OutOfBudget(Failure, Answer),
    /// A call waits for approval.
    WaitingForPerson {
        /// The tool that is called.
        tool: String,
    },
    /// Another process is at work on it.
    RunningElsewhere {
        /// Which one, in words.
        holder: String,
    },
}

/// Why a task failed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum FailCause {
    /// A request failed for good, or the agent kept crashing. Once that is mended, the task can be continued.
    #[error("{0}")]
    Error(Failure),
    /// A reply was cut off.
    #[error("MAX_TOKENS: a reply was cut off at the model's output limit")]
    MaxTokens,
    /// A plugin refused the input.
    #[error("BLOCKED: the turn ended as blocked")]
    Refused,
    /// The agent gave its goal up, for this reason.
    #[error("GOAL_BLOCKED: {0}")]
    GoalBlocked(String),
    /// The turn completed without the value that its schema asks for.
    #[error("NO_STRUCTURED_OUTPUT: the model ended without a value that fits the schema")]
    NoStructuredOutput,
    /// The script threw, or every one of its agents failed. This is the report, in words.
    #[error("{0}")]
    Workflow(String),
}

/// What cut a task short.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum StopCause {
    /// It was cancelled.
    #[error("ABORTED: the work was cancelled ({})", .0.kind)]
    Cancelled(Cause),
    /// Its agent was closed, or its process ended. It can be continued.
    #[error("INTERRUPTED: the agent stopped in the middle of its work")]
    Interrupted,
}

/// Who is at work on a session.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Holder {
    /// Nobody, though it may be loaded.
    Nobody,
    /// This process.
    Here,
    /// Another process, in words.
    Elsewhere(String),
}

impl Outcome {
    /// Judges one task in a log. There is no outcome if the session has had no task, or is at work here.
    pub fn of(state: &State, task: &Task, holder: &Holder) -> Option<Self> {
        Self::judge(Facts::of(state, task), holder)
    }

    /// Judges the latest task in a log.
    pub fn latest(state: &State, holder: &Holder) -> Option<Self> {
        Self::of(state, &Task::Latest, holder)
    }

    /// The judgement itself, for a caller that keeps the facts of many logs and not their states.
    pub fn judge(facts: Facts, holder: &Holder) -> Option<Self> {
        match (holder, &facts.awaiting_approval) {
            (Holder::Here | Holder::Elsewhere(_), Some(tool)) => Some(Self::WaitingForPerson { tool: tool.clone() }),
            (Holder::Here, None) => None,
            (Holder::Elsewhere(holder), None) if facts.unfinished => {
                Some(Self::RunningElsewhere { holder: holder.clone() })
            }
            _ if facts.is_workflow => Some(Self::of_workflow(facts.report)),
            _ => Self::of_turns(facts),
        }
    }

    /// Judges a workflow run by its report. One without a report was cut short.
    pub fn of_workflow(report: Option<Report>) -> Self {
        let Some(report) = report else { return Self::Stopped(StopCause::Interrupted, Answer::default()) };
        let value = (report.stop_reason == StopReason::Completed).then(|| report.value.clone());
        let answer = Answer { text: String::new(), value, report: Some(Box::new(report.clone())) };
        match (report.stop_reason, &report.error) {
            _ if report.succeeded() => Self::Done(answer),
            (StopReason::Budget, Some(error)) => Self::OutOfBudget(error.clone(), answer),
            (StopReason::Cancelled, _) => Self::Stopped(StopCause::Cancelled(Cause::user()), answer),
            _ => Self::Failed(FailCause::Workflow(report.to_string()), answer),
        }
    }

    fn of_turns(facts: Facts) -> Option<Self> {
        let Facts { unfinished, ending, blocked_goal, lacks_value, answer, .. } = facts;
        if unfinished {
            return Some(Self::Stopped(StopCause::Interrupted, answer));
        }
        Some(match ending? {
            Ending::Completed => match blocked_goal {
                Some(reason) => Self::Failed(FailCause::GoalBlocked(reason), answer),
                None if lacks_value => Self::Failed(FailCause::NoStructuredOutput, answer),
                None => Self::Done(answer),
            },
            Ending::MaxTokens => Self::Failed(FailCause::MaxTokens, answer),
            Ending::Blocked => Self::Failed(FailCause::Refused, answer),
            Ending::Error { error } => Self::Failed(FailCause::Error(error), answer),
            Ending::Budget { error } => Self::OutOfBudget(error, answer),
            Ending::Aborted { reason } => Self::Stopped(StopCause::Cancelled(reason), answer),
            _ => Self::Stopped(StopCause::Interrupted, answer),
        })
    }

    /// Its name in protocols and lists.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Done(_) => "done",
            Self::Failed(..) => "failed",
            Self::Stopped(..) => "stopped",
            Self::OutOfBudget(..) => "out-of-budget",
            Self::WaitingForPerson { .. } => "waiting-for-person",
            Self::RunningElsewhere { .. } => "running-elsewhere",
        }
    }

    /// What the task has given, if it has stopped.
    pub fn answer(&self) -> Option<&Answer> {
        match self {
            Self::Done(answer) | Self::Failed(_, answer) | Self::Stopped(_, answer) | Self::OutOfBudget(_, answer) => {
                Some(answer)
            }
            Self::WaitingForPerson { .. } | Self::RunningElsewhere { .. } => None,
        }
    }

    /// Whether the work was left in the middle.
    pub fn is_interrupted(&self) -> bool {
        matches!(self, Self::Stopped(StopCause::Interrupted, _))
    }
}

/// The cause, or a workflow's report, for a person.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(report) = self.answer().and_then(|answer| answer.report.as_ref()) {
            return report.fmt(f);
        }
        match self {
            Self::Done(_) => f.write_str("done"),
            Self::Failed(cause, _) => cause.fmt(f),
            Self::Stopped(cause, _) => cause.fmt(f),
            Self::OutOfBudget(cause, _) => cause.fmt(f),
            Self::WaitingForPerson { tool } => write!(f, "a call of `{tool}` waits for approval"),
            Self::RunningElsewhere { holder } => write!(f, "the session is in use by {holder}"),
        }
    }
}
