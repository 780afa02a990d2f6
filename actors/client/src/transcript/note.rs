//! What a person should know of that is no part of the exchange itself.

use troupe_messages::compaction::{CompactionStart, CompactionSummary};
use troupe_messages::llm::RetryScheduled;
use troupe_messages::log::{Event, Record};
use troupe_messages::records::{ActorRestarted, EndSeed, InputSetAside};
use troupe_messages::store::Salvaged;
use troupe_messages::workflow::{AgentEnd, AgentOutcome, AgentRetry, Request, ScriptCall};
use troupe_text::glimpse;

/// A line beside the conversation.
#[derive(Debug, PartialEq)]
pub struct Note {
    /// What it is about, by which a front end chooses whether and how to show it.
    pub topic: Topic,
    /// In lower case. It quotes text from elsewhere, so it is not safe to print as it is.
    pub text: String,
}

/// What a [`Note`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    /// A wait before another attempt. Even a log file needs it, or an outage is minutes of silence.
    Retry,
    /// An actor crashed, or the log was damaged.
    Fault,
    /// A summary is being written.
    Compacting,
    /// What came before was summarised, or inherited from another session.
    History,
    /// A workflow's phase, its log, or the failure of one of its agents.
    Workflow,
}

impl Note {
    /// The note that `event` deserves, if any.
    pub fn of(event: &Event) -> Option<Self> {
        let (topic, text) = match &*event.kind {
            RetryScheduled::TYPE => {
                let RetryScheduled { failure, delay_ms, .. } = event.parse()?;
                let cause = glimpse(&failure.to_string());
                (Topic::Retry, format!("retrying in {:.1} s after {cause}", delay_ms as f64 / 1000.0))
            }
            ActorRestarted::TYPE => {
                let ActorRestarted { actor, cause, .. } = event.parse()?;
                (Topic::Fault, format!("restarted {actor}: {}", glimpse(&cause)))
            }
            InputSetAside::TYPE => {
                let InputSetAside { cause, .. } = event.parse()?;
                (Topic::Fault, format!("input was set aside: {cause}"))
            }
            Salvaged::TYPE => {
                let Salvaged { damage, original, .. } = event.parse()?;
                (Topic::Fault, format!("the log was damaged: {damage}; see {original}"))
            }
            CompactionStart::TYPE => (Topic::Compacting, "summarising the conversation".to_owned()),
            CompactionSummary::TYPE => (Topic::History, "earlier messages were summarised, to make room".to_owned()),
            EndSeed::TYPE if event.parse::<EndSeed>()?.inherited => (Topic::History, "forked here".to_owned()),
            _ => (Topic::Workflow, workflow_line(event)?),
        };
        Some(Self { topic, text })
    }

    /// Whether it tells of trouble.
    pub fn is_warning(&self) -> bool {
        matches!(self.topic, Topic::Retry | Topic::Fault)
    }
}

fn workflow_line(event: &Event) -> Option<String> {
    let line = if let Some(AgentRetry { child_id, error, .. }) = event.parse() {
        format!("retrying as agent {child_id:.8} after {error}")
    } else if let Some(AgentEnd { outcome: AgentOutcome::Failed, child_id, error, .. }) = event.parse() {
        format!("agent {child_id:.8} failed: {}", error?)
    } else {
        match event.parse::<ScriptCall>()?.request {
            // What a script says on purpose is shown whole.
            Request::Log { text } => return Some(text),
            Request::Phase { title } => format!("phase: {title}"),
            Request::Thrown { text } => format!("an item threw {text}"),
            _ => return None,
        }
    };
    Some(glimpse(&line))
}
